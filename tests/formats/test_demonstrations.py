"""robomimic, ManiSkill and ALOHA, on files built from their specifications."""

import json

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from tests.builders import MID, TERMINAL, TIMEOUT
from tests.formats import builders
from tests.formats.builders import frames, set_attributes, stated_endings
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
    assert (stated_endings(batch), batch.unknown) == (["UNKNOWN"] * 2, {"endings"})
    assert set(batch.env_infos) == {"states", "dones"}
    assert flat(batch.env_infos["dones"]) == [0, 1, 1, 0, 1]
    assert gb.read(tmp_path) == batch


def test_split_names_a_mask(tmp_path):
    path = builders.robomimic(tmp_path, masks={"valid": ["demo_10"], "old": ["demo_2", "demo_3"]})
    assert flat(gb.read(path, split="valid").observations["state"]) == [10, 11]
    with pytest.raises(gb.StorageError, match=r"lacks: \['demo_3'\].*on_invalid='skip'"):
        gb.read(path, split="old")
    batch, warned = read_warned(path, split="old", on_invalid="skip")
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
    assert batch.unknown == {"endings", "rewards", "final_observations"}
    assert batch.episode_infos_by_episode["last_observation_missing"].all()
    assert read_warned(path, missing_final="drop")[0].lengths.tolist() == [2, 1]


def test_cloning_sees_every_action_and_no_target_is_guessed(tmp_path):
    success = {"rewards": lambda s: np.float32(s[1:, 0] == s[-1])}
    batch = gb.read(path := builders.robomimic(tmp_path, NO_NEXT | success))
    drawn = [x for steps in gb.minibatches(batch, 2, seed=0) for x in flat(steps.actions)]
    assert sorted(drawn) == [0.5, 1.5, 2.5, 10.5, 11.5]
    assert gb.TransitionSampler(gb.Dataset(path), seed=0).sample(64).rewards.any()
    assert batch.total_rewards.tolist() == [1, 1]
    with pytest.raises(gb.UnknownError, match="unknown_ending"):
        gb.TransitionSampler(batch, gamma=0.99).sample(2)
    sampler = gb.TransitionSampler(gb.read(path, unknown_ending="terminated"), gamma=0.5)
    assert flat(sampler[np.arange(5)].discounts) == [0.5, 0.5, 0, 0.5, 0]


def libero(folder, **attributes):
    """x' = x + a from 0, where `obs` is recorded after each action and `states` before it."""
    actions = np.float32([[1], [10], [100], [1000]])
    after = actions.cumsum(0)
    demo = {"obs/x": after, "obs/agentview_rgb": frames(range(4)), "states": after - actions}
    demo |= {"actions": actions, "rewards": np.uint8([0, 0, 0, 1]), "robot_states": after}
    keys = {f"data/demo_{i}/{key}": x for i in range(2) for key, x in demo.items()}
    path = save_keys(folder / "libero.hdf5", **keys)
    problem = json.dumps({"language_instruction": "open it"})
    set_attributes(path, "data", problem_info=problem, **attributes)
    return path


def test_libero_actions_are_beside_the_observations_that_they_were_taken_from(tmp_path):
    batch = gb.read(path := libero(tmp_path))
    assert flat(batch.next_observations["x"] - batch.observations["x"] - batch.actions) == [0] * 6
    assert (flat(batch.actions), flat(batch.rewards)) == ([10, 100, 1000] * 2, [0, 0, 1] * 2)
    assert flat(batch.env_infos["states"]) == flat(batch.observations["x"])
    assert np.array_equal(batch.last_observations["agentview_rgb"], frames([3, 3]))
    assert batch.episode_infos_by_episode["task"].tolist() == ["open it"] * 2
    assert batch.unknown == {"endings"}
    assert gb.Dataset(path)[:] == batch


def test_libero_has_its_baselines_pairing_on_request(tmp_path):
    batch = gb.read(libero(tmp_path), pairing="before")[:1]
    assert flat(batch.observations["x"]) == [1, 11, 111, 1111]
    assert flat(batch.actions) == [1, 10, 100, 1000]


def test_libero_is_shifted_only_for_the_columns_that_are_late(tmp_path):
    path = libero(tmp_path)
    early = gb.read(path, columns={"observations": "states"})[:1]
    assert (flat(early.observations), early.num_steps) == ([0, 1, 11, 111], 4)
    late = gb.read(path, columns={"observations": ["obs/x", "robot_states"]})[:1]
    assert (late.observations[0].tolist(), flat(late.actions)) == ([1, 1], [10, 100, 1000])
    mixed = {"observations": ["obs/x", "states"]}
    with pytest.raises(gb.StorageError, match=r"only \['obs/x'\].*pairing='before'"):
        gb.read(path, columns=mixed)
    assert gb.read(path, columns=mixed, pairing="before").num_steps == 8


@pytest.mark.parametrize("convention", ["opengl", "opencv"])
def test_check_says_if_liberos_frames_are_upside_down(tmp_path, capsys, convention):
    path = libero(tmp_path, macros_image_convention=convention)
    assert gb.Dataset(path).metadata["macros_image_convention"] == convention
    assert main(["check", str(path)]) == 0
    assert ("upside down" in capsys.readouterr().out) == (convention == "opengl")


def test_libero_with_fewer_demos_than_it_declares_is_refused(tmp_path):
    with pytest.raises(gb.StorageError, match=r"num_demos is 50, but there are 2.*on_invalid"):
        gb.read(path := libero(tmp_path, num_demos=50))
    assert len(read_warned(path, on_invalid="skip")[0]) == 2


ISAAC = NO_NEXT | {
    "states": None,
    "states/arm": lambda s: s[1:],
    "initial_state/arm": lambda s: s[:1],
}


def test_isaac_lab_has_an_initial_state_and_a_success_for_each_demo(tmp_path):
    path = builders.robomimic(tmp_path, ISAAC)
    set_attributes(path, "data/demo_2", success=True)
    set_attributes(path, "data/demo_10", success=False)
    batch = gb.read(path)
    infos = batch.episode_infos_by_episode
    assert (flat(infos["initial_state"]["arm"]), flat(infos["success"])) == ([0, 10], [True, False])
    assert flat(batch.env_infos["states"]["arm"]) == [1, 2, 3, 11, 12]


def test_isaac_labs_states_are_observed_from_the_initial_one(tmp_path):
    path = builders.robomimic(tmp_path, ISAAC)
    batch = gb.read(path, columns={"observations": "states/arm"})
    assert (flat(batch.observations), flat(batch.last_observations)) == (SEEN, FINAL)
    assert flat(batch.actions - 0.5) == SEEN
    assert gb.read(builders.robomimic(tmp_path, NO_OBS | ISAAC)).num_steps == 5


def test_isaac_labs_quaternion_order_and_rate_are_metadata(tmp_path):
    path = builders.robomimic(tmp_path, ISAAC)
    set_attributes(path, "/", format_version=1)
    set_attributes(path, "data", env_args=json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}}))
    metadata = gb.Dataset(path).metadata
    assert (metadata["format_version"], metadata["fps"]) == (1, 20)


@pytest.mark.parametrize("name", ["demo_0", "demo_5", "demo_11"])
def test_an_empty_isaac_lab_demo_is_left_out(tmp_path, name):
    path = builders.robomimic(tmp_path, ISAAC)
    with h5py.File(path, "a") as file:
        file[f"data/{name}/initial_state/arm"] = np.float32([[7]])
        file[f"data/{name}"].attrs.update(num_samples=0, seed=5)
        file["data/demo_10"].attrs["seed"] = 6
    with pytest.warns(gb.DataWarning, match=name):
        dataset = gb.Dataset(path)
    assert (dataset.lengths.tolist(), dataset.metadata["episode_seeds"]) == ([3, 2], [None, 6])


def test_isaac_lab_counts_no_samples_if_the_actions_have_another_name(tmp_path):
    renamed = {"actions": None, "processed_actions": lambda s: s[:-1]}
    path = builders.robomimic(tmp_path, ISAAC | renamed)
    for demo in ("data/demo_2", "data/demo_10"):
        set_attributes(path, demo, num_samples=0)
    assert gb.read(path, columns={"actions": "processed_actions"}).num_steps == 5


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
    batch = gb.read(builders.maniskill(tmp_path, changes))
    assert (batch.lengths.tolist(), endings(batch)) == ([3, 2], [MID, MID])
    assert flat(batch.env_infos["terminated"]) == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("obs", [None, lambda s: s[:, :0]], ids=["absent", "empty"])
def test_maniskill_2_without_observations_gives_its_states(tmp_path, obs):
    gone = dict.fromkeys(["obs/agent/qpos", "obs/rgb", "rewards", "terminated", "truncated"])
    batch = gb.read(builders.maniskill(tmp_path, gone | {"obs": obs}))
    assert flat(-batch.last_observations["cube"]) == FINAL
    assert stated_endings(batch) == ["TIMED_OUT", "UNKNOWN"] and "rewards" in batch.unknown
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


def test_maniskill_with_fewer_episodes_than_its_json_is_refused(tmp_path):
    with h5py.File(path := builders.maniskill(tmp_path), "a") as file:
        del file["traj_0"]
    with pytest.raises(gb.StorageError, match=r"lacks \['traj_0'\].*on_invalid='skip'"):
        gb.read(path)
    with pytest.warns(gb.DataWarning, match="traj_0"):
        dataset = gb.Dataset(path, on_invalid="skip")
    assert (dataset.lengths.tolist(), dataset.metadata["episode_seeds"]) == ([2], [8])


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_frames_are_what_the_camera_gave(tmp_path, compress):
    batch = gb.read(builders.aloha(tmp_path, compress))
    assert flat(batch.observations["qpos"]) == SEEN
    error = batch.observations["images"]["top"].astype(int) - frames(SEEN)
    assert abs(error).max() <= 2 * compress
    assert set(batch.env_infos) == {"base_action"}
    assert batch.unknown == {"endings", "rewards", "final_observations"}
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
