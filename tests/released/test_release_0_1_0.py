"""Everything that users may have stored with 0.1.0 (commit 04e9398) opens, whole."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import assert_frozen
from tests.released import examples

FOLDER = Path(__file__).parent / "0.1.0"
STATES = json.loads((FOLDER / "states.json").read_text())


def pickled(name):
    """The Dataset's pickle has a stand-in where the path of its folder belongs."""
    data = (FOLDER / f"{name}.pickle").read_bytes()
    return data.replace(b"Vdataset\n", b"V%s\n" % bytes(FOLDER.resolve() / "dataset"))


def unpickled(name):
    if np.__version__ < "2":
        pytest.skip("numpy 1 cannot read the pickles of numpy 2")
    return pickle.loads(pickled(name))


@pytest.mark.parametrize("name", examples.values())
def test_a_pickle_equals_what_was_pickled(name):
    value = unpickled(name)
    assert value == examples.values()[name]
    if name in (*examples.batches(), "windows"):
        assert_frozen(value)
        assert value[1] == examples.values()[name][1]


def test_a_pickle_loads_before_the_package_is_imported():
    unpickled("windows")
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    for name, length in {"windows": 9, "replay_2": 7, "dataset": 3}.items():
        printed = subprocess.check_output([sys.executable, "-c", code], input=pickled(name))
        assert int(printed) == length


def test_pickled_tensors(torch):
    assert unpickled("tensors") == examples.trajectories().to("cpu")
    rewards = unpickled("replay_tensors").sample_timesteps(8).rewards
    assert isinstance(rewards, torch.Tensor)
    assert rewards.tolist() == STATES["replay"]["first"]


@pytest.mark.parametrize("adds", range(3))
def test_a_pickled_replay_buffer_goes_on_as_it_would_have(adds):
    old, new = unpickled(f"replay_{adds}"), examples.replay_buffer(adds)
    assert (len(old), old.capacity, old.env_spec) == ([0, 7, 7][adds], 7, examples.NESTED_SPEC)
    for part in examples.trajectories():
        for buffer in (old, new):
            buffer.add(part.evolve(rewards=part.rewards + 100))
        assert old.sample_timesteps(32) == new.sample_timesteps(32)


def test_a_pickled_replay_buffer_holds_its_latest_steps():
    assert unpickled("replay_2").sample_timesteps(8).rewards.tolist() == STATES["replay"]["first"]
    held = unpickled("replay_2").sample_timesteps(200)
    steps = examples.trajectories().to_time_steps()
    assert held == steps[(held.rewards * 2).astype(int)]
    assert set(held.rewards * 2) == set(range(2, 9))


@pytest.mark.parametrize("name", examples.samplers())
def test_seeds_and_state_dicts_give_the_same_samples(name):
    sampler, draw = examples.samplers()[name]
    assert draw(8).rewards.tolist() == STATES[name]["first"]
    draw(3)
    sampler.load_state_dict(STATES[name]["state"])
    assert draw(8).rewards.tolist() == STATES[name]["next"]


def test_a_loader_gives_the_same_epochs(torch):
    assert [x.rewards.tolist() for x in examples.loader()] == STATES["loader"]["first"]
    dataset = examples.loader()
    dataset.load_state_dict(STATES["loader"]["state"])
    assert [x.rewards.tolist() for x in dataset] == STATES["loader"]["next"]


def test_seeded_functions_give_the_same_order():
    assert examples.draws() == STATES["draws"]


def test_normalizer_json():
    normalizer = gb.Normalizer.from_json((FOLDER / "normalizer.json").read_text())
    numbers = [1, 2, 3, 11, 12, 13, 14, 21, 22]
    scaled = normalizer.normalize(examples.seen(numbers, True))["seen"][:, 0]
    np.testing.assert_allclose(scaled, (np.array(numbers) - 11) / np.std(numbers), rtol=1e-6)
    assert normalizer == examples.values()["normalizer"]


@pytest.mark.parametrize("format", examples.EXPORTS)
def test_an_export_reads_back(format):
    pytest.importorskip("pyarrow" if format == "parquet" else "h5py")
    assert gb.read(FOLDER / examples.EXPORTS[format]) == examples.trajectories(format != "d4rl")


def test_a_folder_whose_shards_differ():
    runs = examples.trajectories()
    hidden = np.where(np.arange(9)[:, None] < 7, runs.agent_infos["hidden"], 0)
    expected = runs.evolve(agent_infos={"hidden": hidden, "_hidden": np.arange(9) < 7})
    assert gb.load(FOLDER / "dataset") == expected
    with unpickled("dataset") as dataset:
        assert dataset[:] == expected
