"""Everything that users may have stored with 0.2.0 (commit 0b59af1) opens, whole."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.schema import contents, trusted
from tests.builders import assert_frozen
from tests.released import examples_0_2_0 as examples
from tests.released.examples import (
    FIRST,
    MID,
    NESTED_SPEC,
    TERMINAL,
    TIMEOUT,
    replay_buffer,
    seen,
    trajectories,
)
from tests.released.examples_0_2_0 import METADATA, four_runs, rewards

FOLDER = Path(__file__).parent / "0.2.0"
STATES = json.loads((FOLDER / "states.json").read_text())
NEEDS = {
    "compressed": ["zstandard"],
    "d4rl": ["h5py"],
    "foreign": ["pyarrow"],
    "jpeg": ["PIL", "zstandard"],
    "lerobot": ["av", "pyarrow"],
    "minari": ["h5py"],
    "parquet": ["pyarrow"],
    "states": ["zstandard"],
    "zstd": ["zstandard"],
}


def require(name):
    for module in NEEDS.get(name, ()):
        pytest.importorskip(module)


def unpickled(name, folder=FOLDER, release=FOLDER):
    """A Dataset's pickle has a stand-in where the path of the fixtures belongs."""
    if np.__version__ < "2":
        pytest.skip("numpy 1 cannot read the pickles of numpy 2")
    data = (release / f"pickles/{name}.pickle").read_bytes()
    return pickle.loads(data.replace(b"VFOLDER/", b"V%s/" % folder.resolve().as_posix().encode()))


def as_it_was(value):
    """Windows did not record what their source lacked."""
    is_windows = isinstance(value, gb.WindowBatch)
    return trusted(gb.WindowBatch, value.env_spec, contents(value)) if is_windows else value


def assert_equal_but_for_loss(found, expected):
    """The greys of two frames differ by 5 or more, so each frame is the right one."""
    for name in ("observations", "last_observations"):
        a, b = getattr(found, name), getattr(expected, name)
        np.testing.assert_allclose(a["images.top"].astype(int), b["images.top"], atol=2)
        np.testing.assert_array_equal(a["state"], b["state"])
    exact = {name: getattr(expected, name) for name in ("observations", "last_observations")}
    assert found.evolve(**exact) == expected


@pytest.mark.parametrize("name", examples.folders())
def test_a_folder_loads(name):
    require(name)
    expected, arguments = examples.folders()[name]
    found = gb.load(FOLDER / name)
    if name == "jpeg":
        assert_equal_but_for_loss(found, expected)
    else:
        assert found == expected
    if isinstance(expected, gb.RunBatch):
        with gb.Dataset(FOLDER / name) as dataset:
            dataset.verify()
            assert dataset[:] == found
            assert dataset.metadata == arguments.get("metadata", {})


def test_a_folder_can_be_continued(tmp_path):
    runs = four_runs(True)
    shutil.copytree(FOLDER / "missing", tmp_path / "more")
    with gb.DatasetWriter(tmp_path / "more", runs.env_spec) as writer:
        writer.append(runs[1:3])
    assert gb.load(tmp_path / "more") == runs[[0, 1, 2, 3, 1, 2]]


@pytest.mark.parametrize("name", examples.exports())
def test_an_export_reads_back(name):
    format, expected = examples.exports()[name]
    require(format)
    found = gb.read(FOLDER / name)
    if format == "lerobot":
        assert_equal_but_for_loss(found, expected)
    else:
        assert found == expected
    with gb.Dataset(FOLDER / name) as dataset:
        assert dataset[:] == found
        assert {key: dataset.metadata[key] for key in METADATA} == METADATA


@pytest.mark.parametrize("name", [x for x in examples.exports() if "missing" in x] + ["missing"])
def test_no_stand_in_is_a_bootstrap(name):
    require(examples.exports().get(name, [name])[0])
    with gb.Dataset(FOLDER / name) as dataset:
        steps = gb.TransitionSampler(dataset, gamma=0.5)[:]
    assert steps.rewards.tolist() == [0, 1, 2, 3, 5, 7, 8]
    assert steps.discounts.tolist() == [0.5, 0, 0.5, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("format", ["", "minari", "d4rl", "parquet", "lerobot"])
def test_what_was_guessed_then_is_known_now(format):
    require(format)
    runs = gb.read(FOLDER / f"guessed_{format}".rstrip("_"))
    assert runs.step_types.tolist() == [FIRST, TERMINAL, FIRST, TERMINAL, FIRST, MID]
    assert runs.observations.tolist() == [0, 1, 10, 11, 20, 21]
    assert runs.actions.tolist() == [0, 1] * 3
    assert runs.rewards.tolist() == [0] * 6
    assert runs.unknown == {"final_observations"}  # that of the run that was cut
    assert runs.episode_infos_by_episode[examples.MISSING].tolist() == [True] * 3
    assert gb.TransitionSampler(runs, gamma=0.5)[:].discounts.tolist() == [0.5, 0, 0.5, 0, 0.5]


def test_a_buffer_that_had_wrapped_round_goes_on_with_its_open_run():
    buffer = gb.TrajectoryBuffer.load(FOLDER / "buffer_single")
    runs = buffer.to_trajectories()
    assert runs.observations[:, 0].tolist() == [2, 3, 11, 12]
    assert runs.last_observations[:, 0].tolist() == [4, 13]
    assert runs.step_types.tolist() == [MID, TERMINAL, FIRST, MID]
    assert runs.actions.tolist() == [-1, 0, -1, 0]
    assert runs.rewards.tolist() == [3, 4, 12, 13]
    assert runs.env_infos["cost"].tolist() == [1.5, 2, 6, 6.5]
    buffer.add(0, seen(14, False), 14.0, False, True, {"cost": 7.0})
    runs = buffer.to_trajectories()
    assert runs.rewards.tolist() == [4, 12, 13, 14]
    assert runs.step_types.tolist() == [TERMINAL, FIRST, MID, TIMEOUT]


@pytest.mark.parametrize("name", ["vector", "compressed"])
def test_a_buffer_of_two_environments_goes_on_with_its_pending_reset(name):
    require(name)
    buffer = gb.TrajectoryBuffer.load(FOLDER / f"buffer_{name}")
    for t in (5, 6):
        examples.vector_step(buffer, t)
    runs = buffer.to_trajectories()
    played, given = runs[:4], runs[4:]
    assert played.lengths.tolist() == [2, 3, 4, 1]
    for found, numbers in (
        (played.observations, [0, 1, 3, 4, 5, 20, 21, 22, 23, 25]),
        (played.last_observations, [2, 6, 24, 26]),
        (given.observations, [1, 2, 11, 12, 13] if name == "compressed" else []),
        (given.last_observations, [3, 14] if name == "compressed" else []),
    ):
        np.testing.assert_equal(dict(found), examples.filmed(numbers))
    assert played.actions[:, 0].tolist() == [1, 2, 4, 5, 6, -1, -2, -3, -4, -6]
    assert played.env_infos["t"].tolist() == [1, 2, 4, 5, 6, 1, 2, 3, 4, 6]
    assert np.flatnonzero(played.terminals).tolist() == [1]
    assert np.flatnonzero(played.timeouts).tolist() == [8]
    if name == "compressed":
        assert given.episode_infos_by_episode["task"].tolist() == ["wipe", "pick"]
        assert given.step_types.tolist() == [FIRST, TERMINAL, FIRST, MID, TIMEOUT]


def test_a_buffer_of_runs_with_missing_finals():
    buffer = gb.TrajectoryBuffer.load(FOLDER / "buffer_extended")
    assert buffer.to_trajectories() == four_runs(True)
    assert gb.TransitionSampler(buffer)[:].rewards.tolist() == [0, 1, 2, 3, 5, 7, 8]


@pytest.mark.parametrize("name", examples.samplers())
def test_a_samplers_state_goes_on(name):
    sampler = examples.samplers()[name]
    sampler.load_state_dict(STATES[name]["state"])
    assert sampler.sample(8).rewards.tolist() == STATES[name]["next"]


@pytest.mark.parametrize("name", ["prioritized", "prioritized_buffer"])
def test_priorities_load(name):
    source = gb.TrajectoryBuffer.load(FOLDER / "buffer_single") if "buffer" in name else None
    sampler = examples.prioritized(source)
    sampler.load_state_dict(STATES[name]["state"])
    assert sampler.sample(8).rewards.tolist() == STATES[name]["next"]
    draw = sampler.draw(32, beta=1)  # each step's priority is its reward
    np.testing.assert_allclose(draw.weights, draw.batch.rewards.min() / draw.batch.rewards, 1e-6)


def test_a_mixtures_state_leaves_the_priorities_that_were_loaded_beside_it():
    member = examples.prioritized()
    member.load_state_dict(STATES["prioritized"]["state"])
    mixture = gb.Mixture([member], [1])
    mixture.load_state_dict(STATES["prioritized_mixture"]["state"])
    assert mixture.sample(8).rewards.tolist() == STATES["prioritized_mixture"]["next"]


def test_a_replay_buffers_state_goes_on():
    buffer = replay_buffer()
    buffer.load_state_dict(STATES["replay"]["state"])
    assert buffer.sample_timesteps(8).rewards.tolist() == STATES["replay"]["next"]


@pytest.mark.parametrize("rank", [None, 0, 1])
def test_a_loader_finishes_the_epoch_that_it_was_in(torch, rank):
    saved = STATES["loader" if rank is None else f"loader_{rank}"]
    dataset = examples.loader() if rank is None else examples.loader(rank=rank, world_size=2)
    dataset.load_state_dict(saved["state"])
    assert rewards(dataset) == saved["next"]


def test_a_pickled_loader_finishes_the_epoch_that_it_was_in(torch):
    dataset = unpickled("loader")
    assert rewards(dataset) == STATES["loader"]["next"]
    assert sorted(sum(rewards(dataset), [])) == [x / 2 for x in range(9)]  # noqa: RUF017


def test_a_stateful_loader_finishes_the_epoch_that_it_was_in(torch):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(examples.loader(), batch_size=None)
    loader.load_state_dict(STATES["stateful"]["state"])
    assert rewards(loader) == STATES["stateful"]["next"]


@pytest.mark.parametrize("kind", ["json", "pickle"])
def test_normalizers(kind):
    def stored(name):
        if kind == "pickle":
            return unpickled(f"normalizer_{name}")
        return gb.Normalizer.from_json((FOLDER / f"normalizer_{name}.json").read_text())

    x = np.array([1, 2, 3, 11, 12, 13, 14, 21, 22])
    scales = {"standard": (11, x.std()), "minmax": (11.5, 10.5), "quantile": (11.5, 10.42)}
    for method, (middle, scale) in scales.items():
        scaled = stored(method).normalize(seen(x, True))
        np.testing.assert_allclose(scaled["seen"][:, 0], (x - middle) / scale, atol=1e-6)
        np.testing.assert_allclose(stored(method).invert(scaled)["seen"], seen(x, False), 1e-5)
    x, runs = np.array([1, 2, 11, 12, 13, 21, 22, 31, 32]), four_runs(False, True)
    scaled = stored("keys").apply(runs).observations
    np.testing.assert_allclose(scaled["state"][:, 0], (x - x.mean()) / x.std(), atol=1e-6)
    np.testing.assert_array_equal(scaled["images.top"], runs.observations["images.top"])
    assert stored("actions").normalize(np.float32([[0.5]])).tolist() == [[0.5]]


@pytest.mark.parametrize("name", examples.values())
def test_a_pickle_equals_what_was_pickled(name):
    value, expected = unpickled(name), as_it_was(examples.values()[name])
    assert value == expected
    if name in examples.batches():
        assert_frozen(value)
        assert value[1] == expected[1]
        assert pickle.loads(pickle.dumps(value)) == expected
        assert repr(value) == repr(expected)


@pytest.mark.parametrize("name", examples.batches())
def test_pickled_tensors(torch, name):
    assert unpickled(f"tensor_{name}") == as_it_was(examples.batches()[name]).to("cpu")


@pytest.mark.parametrize("name", examples.samplers())
def test_a_pickled_sampler_goes_on(name):
    sampler = unpickled(f"sampler_{name}")
    assert as_it_was(sampler[:]) == as_it_was(examples.samplers()[name][:])
    sampler.draw(3)
    assert sampler.sample(8).rewards.tolist() == STATES[name]["next"]


def test_a_pickled_draw():
    draw = unpickled("draw")
    assert draw.batch == trajectories().to_time_steps()[[4, 4]]
    assert (draw.runs.tolist(), draw.steps.tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize("adds", range(3))
def test_a_pickled_replay_buffer_goes_on_as_it_would_have(adds):
    old, new = unpickled(f"replay_{adds}"), replay_buffer(adds)
    assert (len(old), old.capacity, old.env_spec) == ([0, 7, 7][adds], 7, NESTED_SPEC)
    for part in trajectories():
        for buffer in (old, new):
            buffer.add(part.evolve(rewards=part.rewards + 100))
        assert old.sample_timesteps(32) == new.sample_timesteps(32)


def test_a_pickled_replay_buffer_of_tensors(torch):
    expected = replay_buffer().sample_timesteps(8).to("cpu")
    assert unpickled("replay_tensors").sample_timesteps(8) == expected


def test_a_pickled_dataset_and_its_views():
    runs = four_runs(True)
    assert unpickled("dataset")[:] == runs
    assert unpickled("selected")[:] == runs[[3, 0, 1]]
    assert unpickled("selected").metadata == METADATA | {"episode_seeds": [10, 7, None]}
    assert unpickled("joined")[:] == runs[[1, 2, 0, 1, 2, 3]]
    edited = runs.evolve(rewards=np.ones(9, np.float32), agent_infos={"value": np.arange(9)})
    assert unpickled("edited")[:] == edited.with_episode_infos(level=[0, 1, 2, 3])
    assert unpickled("dataset_sampler")[:].rewards.tolist() == [0, 1, 2, 3, 5, 7, 8]


def test_a_pickled_view_of_some_keys():
    require("states")
    observations = unpickled("states")[:].observations
    np.testing.assert_equal(dict(observations), {"state": four_runs(False).observations})


def test_a_pickled_dataset_of_another_format(tmp_path):
    require("foreign")
    os.utime(shutil.copy(FOLDER / "steps.parquet", tmp_path), (examples.MTIME, examples.MTIME))
    assert unpickled("foreign", tmp_path)[:] == trajectories()
