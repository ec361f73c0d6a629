"""On any spaces, everything sampled equals what a plain loop over one run alone gives."""

import warnings

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import map_leaves
from tests.builders import TERMINAL
from tests.sampling.plain import assert_same, numbered, row

pytestmark = pytest.mark.filterwarnings("ignore:No transition spans")

FIELDS = [
    *("observations", "actions", "rewards", "next_observations", "step_types"),
    *("env_infos", "agent_infos", "episode_infos"),
]
batches = gbst.trajectory_batches(min_size=1, reward_shapes=gbst.reward_shapes())
paddings = st.sampled_from([None, "zero", "repeat"])
offset_dicts = st.dictionaries(
    st.sampled_from(FIELDS), st.lists(st.integers(-2, 2), min_size=1, max_size=3), min_size=1
)


def each_step(batch):
    return [(run, t) for run in batch.split() for t in range(run.num_steps)]


def quiet_windows(source, offsets, padding):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.DataWarning)
        return gb.WindowSampler(source, offsets=offsets, padding=padding)


@given(batches, st.integers(1, 7), st.sampled_from([0, 0.5, 0.9, 1]))
def test_transitions(batch, n_steps, gamma):
    got = gb.TransitionSampler(batch, n_steps=n_steps, gamma=gamma)[:]
    assert len(got) == batch.num_steps
    for i, (run, t) in enumerate(each_step(batch)):
        last = min(t + n_steps, run.num_steps) - 1
        for name in FIELDS:
            at = last if name in ("next_observations", "step_types") else t
            if name != "rewards":
                assert_same(row(getattr(got, name), i), row(getattr(run, name), at))
        total = sum(gamma**k * r.astype(float) for k, r in enumerate(run.rewards[t : last + 1]))
        discount = 0 if run.step_types[last] == TERMINAL else gamma ** (last - t + 1)
        assert got.rewards[i] == pytest.approx(total, abs=1e-2)
        assert got.discounts[i] == pytest.approx(discount, rel=1e-6)


@given(batches, offset_dicts, paddings)
def test_windows(batch, offsets, padding):
    reach = [(k, name == "observations") for name, steps in offsets.items() for k in steps]
    anchors = [
        (run, t)
        for run, t in each_step(batch)
        if padding or all(0 <= t + k < run.num_steps + final for k, final in reach)
    ]
    assume(anchors)
    got = quiet_windows(batch, offsets, padding)[:]
    assert len(got) == len(anchors)
    for i, (run, t) in enumerate(anchors):
        for name, steps in offsets.items():
            for j, k in enumerate(steps):
                if t + k == run.num_steps and not padding:
                    assert got.valids[name][i, j]
                    assert_same(row(got.observations, i, j), row(run.last_observations, 0))
                    continue
                nearest, nest = min(max(t + k, 0), run.num_steps - 1), getattr(run, name)
                if nearest != t + k and padding == "zero":
                    nest = map_leaves(lambda x: np.zeros(x.shape, x.dtype), nest)
                assert got.valids[name][i, j] == (nearest == t + k)
                assert_same(row(getattr(got, name), i, j), row(nest, nearest))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 5), st.integers(1, 4))
def test_random_stacks(lengths, size, n_steps):
    frames = gb.FrameStack(size, padding="repeat")
    sampler = gb.TransitionSampler(
        numbered(lengths), frames=frames, n_steps=n_steps, gamma=1, seed=0
    )
    sample = sampler.sample(30)
    for stack, following in zip(sample.observations, sample.next_observations, strict=True):
        run, t = divmod(int(stack[-1]) - 1, 1000)
        for got, end in ((stack, t), (following, min(t + n_steps, lengths[run]))):
            assert got.tolist() == [1000 * run + 1 + max(end - k, 0) for k in range(size)][::-1]


def everything(source, offsets):
    """Samples of each kind, which are the same from any source of the same runs."""
    return [
        gb.TransitionSampler(source, seed=0).sample(9),
        gb.TransitionSampler(source, seed=0, n_steps=2, gamma=0.5).sample(9),
        gb.WindowSampler(source, offsets=offsets, padding="zero", seed=0).sample(9),
        gb.WindowSampler(source, 1, seed=0).sample(9),
    ]


def test_a_batch_on_a_device_gives_the_same_samples(torch, device):
    from garage_batches.torch import to_numpy

    @given(batches, offset_dicts)
    def check(batch, offsets):
        samples = everything(batch.to(device), offsets)
        assert samples[1].discounts.device == samples[3].valids["actions"].device == device
        assert [to_numpy(sample) for sample in samples] == everything(batch, offsets)

    check()


def test_a_data_set_of_several_shards_gives_the_same_samples(tmp_path):
    batch = numbered([3, 1, 4, 2], episode_infos={"task": [5, 6, 7, 8]})
    with gb.DatasetWriter(tmp_path / "data", batch.env_spec) as writer:
        for part in (batch[:1], batch[1:3], batch[3:]):
            writer.append(part)
            writer.flush()
    dataset, offsets = gb.Dataset(tmp_path / "data"), dict.fromkeys(FIELDS, (-1, 0, 2))
    assert everything(dataset, offsets) == everything(batch, offsets)
    stacked = [gb.TransitionSampler(x, frames=gb.FrameStack(3))[:] for x in (dataset, batch)]
    assert stacked[0] == stacked[1]
    assert gb.n_step(dataset, 2, gamma=0.5) == gb.n_step(batch, 2, gamma=0.5)
    assert gb.Normalizer.fit(dataset) == gb.Normalizer.fit(batch)
    assert gb.train_val_split(dataset, 0.5, seed=0) == gb.train_val_split(batch, 0.5, seed=0)
