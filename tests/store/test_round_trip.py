"""What is saved comes back."""

import tempfile
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.datasets import saving as writer
from tests.builders import TERMINAL, runs, two_episodes
from tests.store.samples import assert_identical, everything, shard_names


def round_trip(batch):
    with tempfile.TemporaryDirectory() as folder:
        gb.save(batch, folder)
        return gb.load(folder)


def observing(space, observations):
    """Two transitions that see these observations."""
    return gb.TimeStepBatch.from_arrays(
        env_spec=gb.EnvSpec(space, spaces.Discrete(1)),
        observations=observations,
        next_observations=observations,
        actions=[0, 0],
        rewards=[0, 0],
        step_types=[1, 1],
    )


@pytest.mark.parametrize("kind", ["episode", "trajectory", "time_step", "segment"])
@given(data=st.data())
def test_any_batch_comes_back_identical(kind, data):
    batch = data.draw(getattr(gbst, f"{kind}_batches")())
    loaded = round_trip(batch)
    assert_identical(loaded, batch)
    assert loaded.env_spec.observation_space == batch.env_spec.observation_space
    assert loaded.env_spec.action_space == batch.env_spec.action_space


def test_one_step_keeps_its_final_observation():
    loaded = round_trip(runs([[10, 11]], [TERMINAL], cls=gb.EpisodeBatch))
    assert (loaded.num_steps, loaded.rewards.tolist(), loaded.terminals.tolist()) == (
        1,
        [1],
        [True],
    )
    assert (loaded.observations.tolist(), loaded.last_observations.tolist()) == ([10], [11])


def test_orders_that_equality_ignores_are_kept():
    loaded = round_trip(everything())
    assert_identical(loaded, everything())
    assert list(loaded.env_spec.observation_space) == ["word", "body"]
    assert loaded.env_spec.observation_space["word"].character_list == ("b", "é", "a")
    assert loaded.rewards[0] == 16777217


def test_discounts_are_kept():
    batch = two_episodes().to_time_steps().evolve(discounts=np.full(7, 0.5))
    assert_identical(round_trip(batch), batch)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(7) * 1j,
        np.arange(7).astype("m8[ms]"),
        np.arange(7).astype("S3"),
        np.arange(7, dtype=np.longdouble) / 3,
        np.ones(7, [("é", "i1"), ("b", [("c", ">f4", (2,))])]),
        np.ones(7, np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        np.asfortranarray(np.arange(21).reshape(7, 3)),
        np.arange(14)[::-2],
        np.broadcast_to(3, (7, 2)),
        np.zeros((7, 0, 2)),
    ],
    ids=lambda x: f"{x.dtype.char}{x.strides}",
)
def test_unusual_infos_come_back_and_numpy_reads_their_files(x, tmp_path):
    batch = two_episodes(env_infos={"x": x}).evolve(agent_infos={"x": x})
    gb.save(batch, tmp_path)
    assert_identical(gb.load(tmp_path), batch)
    assert_identical(gb.Dataset(tmp_path)[:], batch)
    (file,) = tmp_path.glob("*/agent_infos.0.npy")
    assert np.array_equal(np.load(file), x)


def test_variable_width_strings_come_back_as_such():
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs numpy 2")
    batch = two_episodes(env_infos={"x": np.array(["a", "bb", "", "ü", "e", "f", "g"], "T")})
    assert_identical(round_trip(batch), batch)


@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (spaces.Box(0, 2**64 - 1, (), np.uint64), np.uint64([0, 2**64 - 1])),
        (spaces.Box(-np.inf, np.inf, (), np.int64), [-(2**63), 2**63 - 1]),
        (spaces.Box(0, 1, (), np.bool_), [True, False]),
        (spaces.Box(0, np.longdouble(1) / 3, (), np.longdouble), [0.0, 0.25]),
        (spaces.Box(1e-7, 0.1, (), np.float16), [0.05, 0.05]),
        (spaces.MultiBinary(1), [[0], [1]]),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), np.zeros((2, 2, 2), int)),
        (
            spaces.Dict([(1, spaces.Discrete(2)), ("1", spaces.Discrete(3))]),
            {1: [0, 1], "1": [2, 2]},
        ),
        (spaces.Dict({np.int64(4): spaces.Discrete(2)}), {4: [0, 1]}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_unusual_spaces_come_back(space, observations):
    batch = observing(space, observations)
    loaded = round_trip(batch)
    assert_identical(loaded, batch)
    assert loaded.env_spec.observation_space == space


def test_the_deepest_nests_come_back():
    space, observations, infos = spaces.Discrete(2), np.array([0, 1]), np.array([0, 1])
    for _ in range(64):
        space, observations, infos = spaces.Tuple([space]), (observations,), {"in": infos}
    batch = observing(space, observations).evolve(env_infos=infos)
    assert_identical(round_trip(batch), batch)


@pytest.mark.parametrize("library", ["akro", "gym.spaces"])
def test_older_spaces_come_back_as_those_of_gymnasium(library):
    old = pytest.importorskip(library)
    members = {"a": old.Box(0, 9, (1,)), "b": old.Tuple([old.Discrete(3)])}
    wanted = {"a": spaces.Box(0, 9, (1,)), "b": spaces.Tuple([spaces.Discrete(3)])}
    observations = {"a": [[1.0], [2.0]], "b": ([0, 2],)}
    if library != "akro":
        for name, arguments in {"MultiDiscrete": [2], "MultiBinary": 1, "Text": 2}.items():
            members[name], wanted[name] = (getattr(x, name)(arguments) for x in (old, spaces))
            observations[name] = ["a", "bc"] if name == "Text" else [[0], [1]]
    batch = observing(old.Dict(members), observations)
    loaded = round_trip(batch)
    assert_identical(loaded, batch)
    assert loaded.env_spec.observation_space == spaces.Dict(wanted)


def test_a_large_batch_is_stored_in_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    batch = everything().evolve(agent_infos={})
    gb.save(batch, tmp_path)
    assert len(shard_names(tmp_path)) == 2
    assert_identical(gb.load(tmp_path), batch)


def test_arrays_longer_than_one_read_come_back():
    batch = two_episodes(env_infos={"x": np.arange(7 * 100_001).reshape(7, -1)})
    assert_identical(round_trip(batch), batch)


def test_tensors_are_checked_again_and_come_back_as_arrays(device):
    on_device = two_episodes().to(device)
    assert_identical(round_trip(on_device), two_episodes())
    on_device.rewards[2] = np.nan
    with pytest.raises(gb.BatchError, match="NaN at row 2"):
        round_trip(on_device)


def test_only_load_warns_of_values_out_of_bounds(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        spec = gb.EnvSpec(spaces.Box(0, 9, ()), spaces.Discrete(2))
        batch = two_episodes().evolve(env_spec=spec)
    gb.save(batch, tmp_path)
    assert gb.Dataset(tmp_path)[:] == batch
    with pytest.warns(gb.BoundsWarning) as caught:
        assert gb.load(tmp_path) == batch
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            two_episodes(env_infos={"a": {"b": [None] * 7}}),
            r"env_infos\['a'\]\['b'\] has dtype obj",
        ),
        (two_episodes(env_infos={"a": np.zeros(7, [("x", "O")])}), "without pickle"),
        (two_episodes(env_infos={"a": np.array(["a", 1] * 3 + ["b"], object)}), "str or bytes"),
        (observing(spaces.Dict({(1,): spaces.Discrete(1)}), {(1,): [0, 0]}), "keys must be"),
    ],
)
def test_what_would_not_come_back_is_refused_before_anything_is_written(batch, message, tmp_path):
    with pytest.raises(gb.StorageError, match=message):
        gb.save(batch, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_a_space_that_was_changed_after_its_spec_is_refused():
    space = spaces.Discrete(3)
    batch = observing(space, [2, 2])
    space.n = 2
    with pytest.raises(gb.StorageError, match="changed after"):
        round_trip(batch)


def test_swapped_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="batch first"):
        gb.save(tmp_path, two_episodes())
