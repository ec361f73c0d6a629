"""Any chain of views equals the same edits done plainly in memory."""

import copy
import importlib.util
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT
from tests.datasets import plain
from tests.store.samples import assert_identical

FPS = 60
OBSERVATIONS = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), state=spaces.Box(-9, 9, (3,), np.float32)
)
NEEDS = {"zstd": "zstandard", "lerobot": "av", "parquet": "pyarrow", "minari": "h5py"}
FORMS = ["plain", *(form for form, module in NEEDS.items() if importlib.util.find_spec(module))]


# Each of these works on one row as on many.
def flipped(x):
    return x[..., ::-1]


def padded(x):
    return np.concatenate([x, np.zeros_like(x[..., :1])], -1)


def rotated_keys(observations):
    keys = list(observations)
    return {new: observations[old] for new, old in zip(keys, [*keys[1:], keys[0]], strict=True)}


def select(draw, view, runs):
    picks = draw(st.lists(st.integers(0, len(runs) - 1), min_size=1, max_size=4))
    return view.select(picks), [runs[i] for i in picks]


def join(draw, view, runs):
    other, other_runs = draw(st.sampled_from([select, crop]))(draw, view, runs)
    return gb.Dataset.concatenate(other, view), other_runs + runs


def crop(draw, view, runs):
    starts, stops = [], []
    for length in (len(run["steps"]) for run in runs):
        start = draw(st.integers(0, length // 2))
        stop = draw(st.sampled_from([length, 99, max(length - 2, start + 1), start + 1]))
        starts.append(start - length * draw(st.booleans()))
        stops.append(stop)
    return view.crop(starts, stops), list(map(plain.crop, runs, starts, stops))


def resample(draw, view, runs):
    old = view.metadata["fps"]
    fps = max(1, draw(st.sampled_from([old // 2, old * 2 // 3, old - 1, old // 3, old])))
    actions = draw(st.sampled_from(["sum", "first", "last"]))
    return view.resample(fps, actions=actions), [plain.resample(x, old, fps, actions) for x in runs]


def rename(draw, view, runs):
    keys = list(runs[0]["steps"][0]["observation"])
    names = dict(zip(keys, draw(st.permutations(["camera", "state", "a.b"])), strict=False))

    def renamed(observation):
        return {names[key]: x for key, x in observation.items()}

    return view.rename(names), [plain.each_observation(run, renamed) for run in runs]


def keep_a_key(draw, view, runs):
    key = draw(st.sampled_from(list(runs[0]["steps"][0]["observation"])))
    kept = [plain.each_observation(run, lambda x: {key: x[key]}) for run in runs]
    return view.select(observations=[key]), kept


def map_a_key(draw, view, runs):
    key = draw(st.sampled_from(list(runs[0]["steps"][0]["observation"])))
    f = draw(st.sampled_from([flipped, padded]))
    edited = [plain.each_observation(run, lambda x: x | {key: f(x[key])}) for run in runs]
    return view.map(observations={key: f}), edited


def map_everything(draw, view, runs):
    edited = [plain.each_observation(run, rotated_keys) for run in runs]
    edited = [plain.each_step(run, "action", padded) for run in edited]
    return view.map(observations=rotated_keys, actions=padded), edited


def double_rewards(draw, view, runs):
    runs = [plain.each_step(run, "reward", lambda x: x + x) for run in runs]
    rewards = np.array([step["reward"] for run in runs for step in run["steps"]])
    return view.with_rewards(rewards), runs


EDITS = [
    crop,
    resample,
    map_a_key,
    select,
    join,
    rename,
    map_everything,
    double_rewards,
    keep_a_key,
]


def opened(batch, form, folder):
    if form in ("plain", "zstd"):
        codec = None if form == "plain" else form
        gb.save(batch, folder, compression=codec, metadata={"fps": FPS})
    else:
        gb.write(batch, folder, format=form, metadata={"fps": FPS})
    return gb.Dataset(folder)


def check_a_chain(data, depth):
    draw = data.draw
    rng, form = np.random.default_rng(draw(st.integers(0, 9))), draw(st.sampled_from(FORMS))
    shape = draw(st.sampled_from([(), (2,)])) if form == "plain" else ()
    runs = [
        plain.make_run(
            rng,
            draw(st.sampled_from([7, 12, 1, 4])),
            draw(st.sampled_from([TERMINAL, TIMEOUT, MID])),
            from_reset=draw(st.booleans()) or form == "minari",
            has_final=draw(st.booleans()) or form == "minari",
            reward_shape=shape,
        )
        for _ in range(draw(st.integers(2, 3)))
    ]
    spec = gb.EnvSpec(OBSERVATIONS, spaces.Box(-1, 1, (2,), np.float32), 12, reward_shape=shape)
    marked = any(run["final"] is None for run in runs)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        view = opened(plain.as_batch(runs, spec, marked=marked), form, Path(folder, "source"))
        for edit in draw(st.lists(st.sampled_from(EDITS), min_size=2, max_size=depth)):
            view, runs = edit(draw, view, runs)
        batch = plain.as_batch(runs, view.env_spec, marked=marked)
        gb.save(view, Path(folder, "copy"))
        twins = pickle.loads(pickle.dumps(view)), copy.deepcopy(view), gb.Dataset(f"{folder}/copy")
        for shown in (view, *twins):
            assert shown[:] == batch
            assert (shown.unknown, shown.metadata) == (batch.unknown, view.metadata)
        assert list(view) == batch.split()
        np.testing.assert_equal(dict(view.observations), dict(batch.observations))
        if form == "plain":
            assert_identical(view[:], batch)
        makers = [lambda x: gb.WindowSampler(x, 3, padding="repeat", seed=0)]
        if any(x["final"] or len(x["steps"]) > 1 for x in runs):
            stack = gb.FrameStack(2) if batch.from_reset.all() else None
            makers += [
                lambda x: gb.TransitionSampler(x, n_steps=2, gamma=0.5, frames=stack, seed=0)
            ]
        for make in makers:
            wanted = make(batch).sample(16)
            assert make(view).sample(16) == wanted
            assert pickle.loads(pickle.dumps(make(view))).sample(16) == wanted


@pytest.mark.filterwarnings("ignore:No transition spans")
@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data())
def test_a_chain_of_views_equals_the_plain_edits(data):
    check_a_chain(data, depth=5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No transition spans")
@settings(max_examples=400, phases=[Phase.generate])
@given(data=st.data())
def test_many_long_chains_equal_the_plain_edits(data):
    check_a_chain(data, depth=10)
