"""Files that other libraries' own writers made give back the values that went in.

The scripts in `written/` made them, of episodes that see 0, 1, 2, 3 and 10, 11, 12.
"""

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT
from tests.formats.builders import WRITTEN, frames
from tests.formats.files import endings

SEEN, FINAL = [0, 1, 2, 10, 11], [3, 12]


def flat(x):
    return x.ravel().tolist()


def read(name, needs, **options):
    pytest.importorskip(needs)
    batch = gb.read(WRITTEN / name, **options)
    with gb.Dataset(WRITTEN / name, **options) as dataset:
        assert dataset[:] == batch
    return batch


@pytest.mark.parametrize(
    ("name", "needs", "key", "unknown"),
    [
        ("d3rlpy.h5", "h5py", lambda x: -x[1], {"final_observations"}),
        ("imitation_monitor", "pyarrow", lambda x: x, set()),
        ("maniskill.h5", "h5py", lambda x: x["agent"]["qpos"], set()),
        ("robomimic.hdf5", "h5py", lambda x: x["position"], {"endings"}),
        (
            "robomimic_no_next.hdf5",
            "h5py",
            lambda x: x["position"],
            {"endings", "final_observations"},
        ),
    ],
)
def test_steps_endings_and_final_observations(name, needs, key, unknown):
    batch = read(name, needs)
    assert (flat(key(batch.observations)), batch.lengths.tolist()) == (SEEN, [3, 2])
    assert flat(batch.actions - 0.5) == flat(batch.rewards - 1) == SEEN
    assert batch.unknown == unknown
    if "final_observations" not in unknown:
        assert flat(key(batch.last_observations)) == FINAL
    if "endings" in unknown:
        batch = read(name, needs, max_episode_length=3, unknown_ending="terminated")
    assert endings(batch) == [TIMEOUT, TERMINAL]


@pytest.mark.parametrize(
    ("name", "seen"), [("rlds_padded", SEEN), ("rlds_open_x", [0, 1, 2, 3, 10, 11, 12])]
)
def test_rlds(name, seen):
    pytest.importorskip("PIL")
    batch = read(name, "google_crc32c")
    observations = batch.observations
    assert flat(observations["state"]) == flat(4 * observations["depth"][:, 1, 1]) == seen
    assert observations["force"].tolist() == [[state, 0.1] for state in seen]
    assert np.array_equal(observations["image"], frames(seen))
    assert flat(batch.actions["move"] - 0.5) == flat(-batch.actions["grip"]) == seen
    assert (batch.total_rewards.tolist(), endings(batch)) == ([1, 1], [TIMEOUT, TERMINAL])
    infos = batch.episode_infos_by_episode
    assert (flat(infos["id"]), flat(infos["task"])) == ([7, 8], ["lift"] * 2)
    if name == "rlds_padded":
        assert (batch.unknown, flat(batch.last_observations["state"])) == (set(), FINAL)
    else:
        assert batch.unknown == {"final_observations"}


def test_maniskills_flags_states_and_seeds():
    batch = read("maniskill.h5", "h5py")
    assert (
        flat(batch.env_infos["terminated"]) == flat(batch.env_infos["success"]) == [1, 0, 0, 0, 1]
    )
    assert flat(-batch.env_infos["env_states"]["actors"]["cube"]) == [1, 2, 3, 11, 12]
    with gb.Dataset(WRITTEN / "maniskill.h5") as dataset:
        assert (dataset.metadata["episode_seeds"], dataset.env_spec.max_episode_length) == (
            [0, 10],
            3,
        )


def test_robomimics_dones_and_masks():
    assert flat(read("robomimic.hdf5", "h5py").env_infos["dones"]) == [0, 1, 1, 0, 1]
    assert flat(read("robomimic.hdf5", "h5py", split="valid").observations["position"]) == [10, 11]


def test_imitations_infos():
    infos = read("imitation_monitor", "pyarrow").env_infos
    assert flat(infos["phase"]) == ["reach", "", "", "reach", ""]
    assert (flat(infos["episode"]["l"]), flat(infos["episode"]["_l"])) == (
        [0, 0, 3, 0, 2],
        [0, 0, 1, 0, 1],
    )
