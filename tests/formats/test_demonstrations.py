"""robomimic, ManiSkill and ALOHA, on files built from their specifications."""

import json

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT
from tests.formats import builders
from tests.formats.builders import frames, set_attributes
from tests.formats.files import endings, read_warned, save_keys

h5py = pytest.importorskip("h5py")

SEEN, FINAL = [0, 1, 2, 10, 11], [3, 12]
NO_NEXT = {"next_obs/state": None, "next_obs/image": None}
NO_OBS = NO_NEXT | {"obs/state": None, "obs/image": None}


def flat(x):
    return x.ravel().tolist()


def test_robomimic_demos_come_by_number_and_never_split_at_dones(tmp_path):
    batch = gb.read(builders.robomimic(tmp_path))
    assert flat(batch.observations["state"]) == SEEN
    assert np.array_equal(batch.last_observations["image"], frames(FINAL))
    assert flat(batch.actions) == [0.5, 1.5, 2.5, 10.5, 11.5]
    assert flat(batch.rewards) == [1, 2, 3, 11, 12]
    assert endings(batch) == [MID, MID]
    assert set(batch.env_infos) == {"states", "dones"}
    assert flat(batch.env_infos["dones"]) == [0, 1, 1, 0, 1]
    assert gb.read(tmp_path) == batch


def test_split_names_a_mask(tmp_path):
    path = builders.robomimic(tmp_path, masks={"valid": ["demo_10"], "old": ["demo_2", "demo_3"]})
    assert flat(gb.read(path, split="valid").observations["state"]) == [10, 11]
    batch, warned = read_warned(path, split="old")
    assert len(batch) == 1 and "lacks: ['demo_3']" in warned
    with pytest.raises(gb.StorageError, match=r"no mask 'test'.*\['old', 'valid'\]"):
        gb.read(path, split="test")


def test_next_obs_follows_the_columns_that_are_chosen(tmp_path):
    columns = {"observations": ["obs/state"], "actions": "states"}
    batch = gb.read(builders.robomimic(tmp_path), columns=columns)
    assert (flat(batch.observations), flat(batch.last_observations)) == (SEEN, FINAL)
    assert flat(-batch.actions) == SEEN
    assert set(batch.env_infos) == {"actions", "dones"}


def test_next_obs_with_other_keys_is_left_out(tmp_path):
    batch, warned = read_warned(builders.robomimic(tmp_path, {"next_obs/image": None}))
    assert "next_obs has other keys" in warned
    assert batch.episode_infos_by_episode["last_observation_missing"].all()


def test_raw_robosuite_observes_its_states_and_keeps_every_row(tmp_path):
    path = builders.robomimic(tmp_path, NO_OBS | {"rewards": None, "dones": None})
    batch = gb.read(path)
    assert (flat(-batch.observations), flat(-batch.last_observations)) == (SEEN, [2, 11])
    assert not batch.rewards.any()
    assert batch.episode_infos_by_episode["last_observation_missing"].all()
    assert read_warned(path, missing_final="drop")[0].lengths.tolist() == [2, 1]


def test_libero_keeps_its_pairing_and_says_so(tmp_path):
    sparse = {"rewards": lambda s: np.uint8(s[1:, 0] == s[-1])}
    path = builders.robomimic(tmp_path, NO_NEXT | sparse)
    set_attributes(path, "data", problem_info=json.dumps({"language_instruction": "open it"}))
    batch, warned = read_warned(path, unknown_ending="terminated")
    assert "recorded after its action" in warned and "\n" not in warned
    assert flat(batch.observations["state"] + 0.5) == flat(batch.actions)
    assert (flat(batch.rewards), endings(batch)) == ([0, 0, 1, 0, 1], [TERMINAL, TERMINAL])
    assert batch.episode_infos_by_episode["task"].tolist() == ["open it"] * 2


def test_isaac_lab_has_an_initial_state_and_a_success_for_each_demo(tmp_path):
    changes = {"states": None, "states/arm": lambda s: s[1:], "initial_state/arm": lambda s: s[:1]}
    path = builders.robomimic(tmp_path, NO_NEXT | changes)
    set_attributes(path, "data/demo_2", success=True)
    set_attributes(path, "data/demo_10", success=False)
    batch = gb.read(path)
    infos = batch.episode_infos_by_episode
    assert (flat(infos["initial_state"]["arm"]), flat(infos["success"])) == ([0, 10], [True, False])
    assert flat(batch.env_infos["states"]["arm"]) == [1, 2, 3, 11, 12]


def test_a_stale_total_is_a_warning(tmp_path):
    set_attributes(path := builders.robomimic(tmp_path), "data", total=9)
    batch, warned = read_warned(path)
    assert batch.num_steps == 5 and "total is 9, but there are 5 rows" in warned


def test_a_demo_whose_arrays_disagree_can_be_skipped(tmp_path):
    path = builders.robomimic(tmp_path, {"rewards": lambda s: np.ones(3)})
    with pytest.raises(gb.BatchError, match="rewards has the wrong number of rows"):
        gb.read(path)
    assert read_warned(path, on_invalid="skip")[0].lengths.tolist() == [3]


def test_without_actions_the_error_shows_what_to_pass(tmp_path):
    with pytest.raises(gb.StorageError, match=r"'obs/state'.*columns=\{\"actions\""):
        gb.read(builders.robomimic(tmp_path, {"actions": None}))


def test_maniskill_has_final_observations_endings_and_a_limit(tmp_path):
    batch = gb.read(builders.maniskill(tmp_path))
    assert flat(batch.observations["agent"]["qpos"]) == SEEN
    assert np.array_equal(batch.last_observations["rgb"], frames(FINAL))
    assert (endings(batch), batch.env_spec.max_episode_length) == ([TIMEOUT, TERMINAL], 3)
    assert flat(-batch.env_infos["env_states"]["cube"]) == [1, 2, 3, 11, 12]
    assert flat(-batch.episode_infos_by_episode["env_states"]["cube"]) == [0, 10]
    assert flat(batch.env_infos["success"]) == [0, 0, 0, 0, 1]


def test_maniskill_flags_in_mid_episode_end_nothing(tmp_path):
    changes = {"terminated": lambda s: s[1:, 0] % 10 == 1, "truncated": lambda s: s[1:, 0] < 0}
    batch, warned = read_warned(builders.maniskill(tmp_path, changes))
    assert (batch.lengths.tolist(), endings(batch)) == ([3, 2], [MID, MID])
    assert "middle of an episode" in warned and "episode 1 step 0 (row 3)" in warned


@pytest.mark.parametrize("obs", [None, lambda s: s[:, :0]], ids=["absent", "empty"])
def test_maniskill_2_without_observations_gives_its_states(tmp_path, obs):
    gone = dict.fromkeys(["obs/agent/qpos", "obs/rgb", "rewards", "terminated", "truncated"])
    batch = gb.read(builders.maniskill(tmp_path, gone | {"obs": obs}))
    assert flat(-batch.last_observations["cube"]) == FINAL
    assert endings(batch) == [TIMEOUT, MID]
    assert set(batch.env_infos) == {"success"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, ""),
        ("[", "cannot be read"),
        ('{"episodes": [{"episode_id": 0}]}', "lists 1 episodes"),
    ],
)
def test_maniskill_data_wins_over_its_json(tmp_path, text, message):
    path = builders.maniskill(tmp_path)
    path.with_suffix(".json").unlink()
    if text:
        path.with_suffix(".json").write_text(text)
    batch, warned = read_warned(path)
    assert batch.num_steps == 5 and message in warned and bool(warned) == bool(text)


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_frames_are_what_the_camera_gave(tmp_path, compress):
    batch = gb.read(builders.aloha(tmp_path, compress))
    assert flat(batch.observations["qpos"]) == SEEN
    error = batch.observations["images"]["top"].astype(int) - frames(SEEN)
    assert abs(error).max() <= 2 * compress
    assert set(batch.env_infos) == {"base_action"}
    assert gb.read(tmp_path / "episode_10.hdf5") == batch[1:]


def test_aloha_can_stack_the_base_onto_the_arms(tmp_path):
    batch = gb.read(builders.aloha(tmp_path), columns={"actions": ["action", "base_action"]})
    assert batch.actions[-1].tolist() == [11.5, -11]


def test_other_files_in_an_aloha_folder(tmp_path):
    builders.aloha(tmp_path)
    (tmp_path / "metadata.json").write_text("{}")
    (tmp_path / "._episode_2.hdf5").write_text("a resource fork")
    assert len(gb.read(tmp_path)) == 2
    (tmp_path / "mirror_episode_2.hdf5").touch()
    assert "['mirror_episode_2.hdf5'] are left out" in read_warned(tmp_path)[1]
    (tmp_path / "episode_3.hdf5").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(gb.StorageError, match=r"episode_3.hdf5.*git lfs pull"):
        gb.read(tmp_path)


def test_a_d4rl_file_with_the_keys_of_others_is_still_d4rl(tmp_path):
    keys = dict.fromkeys(["observations/qpos", "actions", "action", "rewards"], np.ones(2))
    keys |= {"terminals": [0, 1], "data/demo_0": np.ones(2), "traj_0": np.ones(2)}
    batch = read_warned(save_keys(tmp_path / "episode_0.hdf5", **keys))[0]
    assert endings(batch) == [TERMINAL]
    assert set(batch.env_infos) == {"action", "data", "traj_0"}
