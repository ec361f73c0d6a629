"""Offsets by key, `max_padding`, weights, `draw`, and joining windows."""

import attrs
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.columns import Column
from garage_batches.core.nest import map_leaves
from garage_batches.core.table import RunSource
from tests.builders import SCALAR_SPEC, assert_frozen, two_episodes
from tests.sampling.plain import chi_square, numbered, segment

pytestmark = pytest.mark.filterwarnings("ignore:.*shorter than the window")
LINE = SCALAR_SPEC.observation_space


def keyed(batch):
    """Observations of `image`, the old ones, and of `arm` with `state`, their negatives."""
    space = spaces.Dict(image=LINE, arm=spaces.Dict(state=LINE))
    seen = {
        name: {"image": (x := getattr(batch, name)), "arm": {"state": -x}}
        for name in ("observations", "last_observations")
    }
    return batch.evolve(env_spec=gb.EnvSpec(space, spaces.Discrete(2)), **seen)


class Frames(Column):
    """An encoded column that lists the rows which it decodes."""

    encoded = True

    def __init__(self, x):
        self.shape, self.dtype, self._x, self.decoded = x.shape, x.dtype, x, []

    def take(self, rows):
        self.decoded += np.unique(rows).tolist()
        return self._x[rows]


class Encoded(RunSource):
    def __init__(self, batch):
        self.env_spec, self.frames = batch.env_spec, map_leaves(Frames, batch.observations)
        steps = batch._table.steps | {"observations": self.frames}
        self._table = attrs.evolve(batch._table, steps=steps)


def test_each_key_has_its_own_offsets(device):
    batch = keyed(
        two_episodes(env_infos={"a": range(7), "b": range(7)}, episode_infos={"id": [5, 6]})
    )
    offsets = {
        "observations": {"arm": {"state": range(-2, 1)}, "image": [0]},
        "next_observations": {"image": [0, 1]},
        "env_infos": {"b": [1]},
        "episode_infos": {"id": [0, 9]},
    }
    window = gb.WindowSampler(batch, offsets=offsets, padding="zero")[[3, 5]]
    assert window.observations["arm"]["state"].tolist() == [[-2, -3, -4], [0, -101, -102]]
    assert window.valids["observations"]["arm"]["state"].tolist() == [[1, 1, 1], [0, 1, 1]]
    assert window.observations["image"].tolist() == [[4], [102]]
    assert {k: x.tolist() for k, x in window.next_observations.items()} == {
        "image": [[5, 0], [103, 104]]
    }
    assert {k: x.tolist() for k, x in window.env_infos.items()} == {"b": [[0], [6]]}
    assert window.episode_infos["id"].tolist() == [[5, 0], [6, 0]]
    assert (window.actions, len(window)) == (None, 2)
    assert "observations['image'] 1" in repr(window)
    assert gb.WindowBatch.concatenate(window[0], window[1]) == window
    assert gb.WindowSampler(batch.to(device), offsets=offsets, padding="zero")[[3, 5]] == window.to(
        device
    )
    assert_frozen(window)


def test_a_key_that_is_not_named_is_not_read_and_a_frame_is_decoded_once():
    batch = keyed(numbered([6, 3]))
    source = Encoded(batch)
    offsets = {"observations": {"image": [-1, 0]}, "next_observations": {"image": [0]}}
    windows = [
        gb.WindowSampler(x, offsets=offsets, padding="repeat")[[1, 2, 8]] for x in (source, batch)
    ]
    assert windows[0] == windows[1]
    assert source.frames["image"].decoded == [0, 1, 2, 3, 7, 8]
    assert source.frames["arm"]["state"].decoded == []
    source = Encoded(batch)
    assert gb.TransitionSampler(source)[[1, 2, 5]] == gb.TransitionSampler(batch)[[1, 2, 5]]
    assert source.frames["image"].decoded == [1, 2, 3, 5]
    source = Encoded(batch)
    source._table.steps["observations"] = source.frames | {"arm": batch.observations["arm"]}
    gb.TransitionSampler(source)[[1, 2]]
    assert source.frames["image"].decoded == [1, 2, 3]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (
            {"observations": {"imag": [0]}},
            r"offsets\['observations'\] names 'imag'.*'image', 'arm'",
        ),
        (
            {"observations": {"arm": {"stat": [0]}}},
            r"observations\['arm'\] has the keys \['state'\]",
        ),
        ({"observations": {}}, "no key"),
        ({"actions": {"x": [0]}}, "actions has no keys"),
        ({"observations": {"image": [0.5]}}, r"offsets\['observations'\]\['image'\] must list"),
    ],
)
def test_a_key_that_is_not_in_the_space_is_refused(offsets, message):
    with pytest.raises(ValueError, match=message):
        gb.WindowSampler(keyed(two_episodes()), offsets=offsets)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.lists(st.integers(-5, 5), min_size=1, max_size=4),
    st.tuples(st.integers(0, 4), st.integers(0, 4)),
)
def test_max_padding_keeps_the_windows_that_reach_no_further(lengths, offsets, most):
    expected = [
        [1000 * run + 1 + min(max(t + k, 0), length - 1) for k in offsets]
        for run, length in enumerate(lengths)
        for t in range(length)
        if t + min(offsets) >= -most[0] and t + max(offsets) < length + most[1]
    ]
    assume(expected)
    sampler = gb.WindowSampler(
        numbered(lengths), offsets={"rewards": offsets}, padding="repeat", max_padding=most
    )
    assert sampler[:].rewards.tolist() == expected


@pytest.mark.parametrize("most", [3, (1,), (1, -1), (1, 0.5)])
def test_bad_max_padding(most):
    with pytest.raises(ValueError, match="max_padding must be two integers"):
        gb.WindowSampler(two_episodes(), 2, padding="zero", max_padding=most)


def test_max_padding_needs_padding_and_a_run_that_is_long_enough():
    with pytest.raises(ValueError, match="max_padding needs padding"):
        gb.WindowSampler(two_episodes(), 2, max_padding=(0, 1))
    with pytest.raises(ValueError, match=r"longest run has 4\. Without max_padding"):
        gb.WindowSampler(two_episodes(), 9, padding="zero", max_padding=(0, 1))


def test_a_window_has_the_weight_of_its_anchor():
    weights, offsets = [99, 1, 2, 99, 99, 5, 99], {"observations": [0, -1], "actions": [1]}
    sampler = gb.WindowSampler(two_episodes(), offsets=offsets, weights=weights, seed=0)
    assert chi_square(sampler.sample(8000).observations[:, 0], {2: 1, 3: 2, 102: 5}) < 4
    rows = gb.WindowSampler(segment(), 1, weights=[[0, 0, 9, 1], [0] * 4], seed=0)
    assert rows.sample(4).observations.tolist() == [[11]] * 4


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([0, 0, 0, 1, 0, 0, 1], "all zero where"),
        ([1] * 6 + [-1], "-1 at row 6"),
        ([1] * 5, "7 steps"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        gb.WindowSampler(two_episodes(), 2, weights=weights)


@given(gbst.trajectory_batches(min_size=1))
def test_a_draw_says_where_each_item_is_from(batch):
    width = int(batch.lengths.max())
    for make in (
        lambda x, **seed: gb.TransitionSampler(x, **seed),
        lambda x, **seed: gb.WindowSampler(x, offsets={"rewards": range(1 - width, 1)}, **seed),
    ):
        draw = make(batch, seed=0).draw(5)
        assert draw.batch == make(batch, seed=0).sample(5)
        assert (draw.weights.tolist(), draw.weights.dtype) == ([1] * 5, np.float32)
        found = [batch[int(r)].rewards[t] for r, t in zip(draw.runs, draw.steps, strict=True)]
        assert draw.batch.rewards.reshape(5, -1)[:, -1].tolist() == found
        assert len(set(draw.ids.tolist())) == len(set(zip(draw.runs, draw.steps, strict=True)))


def test_unordered_transitions_are_runs_of_one_step():
    draw = gb.TransitionSampler(numbered([9]).to_time_steps(), seed=0).draw(6)
    assert (draw.runs + 1).tolist() == draw.batch.rewards.tolist()
    assert draw.steps.tolist() == [0] * 6


@given(gbst.window_batches(), st.data())
def test_windows_join_as_they_split(windows, data):
    at = data.draw(st.integers(0, len(windows)))
    assert gb.WindowBatch.concatenate(windows[:at], windows[at:]) == windows


def test_unlike_windows_are_not_joined():
    plain = gb.WindowSampler(two_episodes(), 2)[:1]
    rich = gb.WindowSampler(two_episodes(env_infos={"cost": range(7)}), 2)[1]
    with pytest.raises(gb.BatchError, match="fill_missing"):
        gb.WindowBatch.concatenate(plain, rich)
    infos = gb.WindowBatch.concatenate(plain, rich, fill_missing=True).env_infos
    assert (infos["cost"].tolist(), infos["_cost"].tolist()) == ([[0, 0], [1, 2]], [[0, 0], [1, 1]])
    with pytest.raises(gb.BatchError, match=r"'observations': 2.*'observations': 3"):
        gb.WindowBatch.concatenate(plain, gb.WindowSampler(two_episodes(), 3)[:1])
    with pytest.raises(TypeError, match="argument 1 is of type EpisodeBatch"):
        gb.WindowBatch.concatenate(plain, two_episodes())


def test_joining_on_an_instance_is_refused():
    windows = gb.WindowSampler(two_episodes(), 2)
    with pytest.raises(gb.BatchError, match="leaves out a"):
        windows[0].concatenate(windows[1])
