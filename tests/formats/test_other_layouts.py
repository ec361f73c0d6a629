"""d3rlpy, imitation, Stable-Baselines and the package's own folders."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import MID, TERMINAL, TIMEOUT, two_episodes
from tests.formats.builders import stated_endings
from tests.formats.files import endings, flags, read_warned, save_keys, seen


def d3rlpy_1(path, **keys):
    return save_keys(
        path,
        observations=np.float32([0, 1, 2, 10, 11, 12]),
        actions=np.int32([0, 1, 2, 3, 4, 5]),
        rewards=np.float32([0, 1, 2, 0, 3, 4]),
        episode_terminals=np.float32([0, 0, 1, 0, 0, 1]),
        discrete_action=True,
        **keys,
    )


def test_d3rlpy_splits_at_episode_terminals_alone(tmp_path):
    path = d3rlpy_1(tmp_path / "a.h5", terminals=np.float32([0, 1, 1, 0, 0, 0]), version="1.0")
    batch, warned = read_warned(path)
    assert (batch.lengths.tolist(), batch.rewards.tolist()) == ([3, 3], [0, 1, 2, 0, 3, 4])
    assert (endings(batch), batch.unknown) == ([TERMINAL, TIMEOUT], {"final_observations"})
    assert "ignored. At episode 0 step 1 (row 1)." in warned
    assert seen(read_warned(path, missing_final="drop")[0]) == [[0, 1, 2, 2], [10, 11, 12]]
    assert read_warned(path, ends="both")[0].lengths.tolist() == [2, 1, 3]


def test_d3rlpy_without_a_version_has_its_rewards_one_row_late(tmp_path):
    batch, warned = read_warned(d3rlpy_1(tmp_path / "a.h5", terminals=np.float32(flags(6, 2))))
    assert seen(batch) == [[0, 1, 2], [10, 11, 12]]
    assert (batch.actions.tolist(), batch.rewards.tolist()) == ([0, 1, 3, 4], [1, 2, 3, 4])
    assert endings(batch) == [TERMINAL, TIMEOUT]
    assert warned.endswith("At episode 0 step 2 (row 2), episode 1 step 2 (row 5): 2 in all.")


def d3rlpy_unmarked(path, terminals, version="1.0"):
    keys = dict.fromkeys(["observations", "actions", "rewards"], np.ones(len(terminals)))
    return save_keys(
        path / "a.h5", terminals=terminals, discrete_action=False, version=version, **keys
    )


@pytest.mark.parametrize(("version", "steps"), [("1.0", 4), (None, 3)])
def test_d3rlpy_terminals_alone_may_be_time_limits(tmp_path, version, steps):
    path = d3rlpy_unmarked(tmp_path, np.arange(20) % 4 == 3, version)
    assert stated_endings(read_warned(path)[0]) == ["COMPLETE"] * 5
    batch, _ = read_warned(path, max_episode_length=steps)
    assert (batch.lengths.tolist(), endings(batch)) == ([steps] * 5, [TIMEOUT] * 5)


def test_d3rlpy_terminals_alone_may_mark_success(tmp_path):
    path = d3rlpy_unmarked(tmp_path, flags(5, 2, 3, 4))
    with pytest.raises(gb.UnknownError, match="ends="):
        _ = gb.read(path).total_rewards
    assert gb.read(path, ends="both").total_rewards.tolist() == [3, 1, 1]


def test_d3rlpy_2_has_entries_by_episode_and_tuple_member(tmp_path):
    keys = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
    for i in range(11):
        keys |= {
            f"observations_{i}_0": np.float32([[i], [i + 0.5]]),
            f"observations_{i}_1": np.zeros((2, 3), np.uint8),
            f"actions_{i}": [[i], [0]],
            f"rewards_{i}": np.float32([[1], [2]]),
            f"terminated_{i}": i == 10,
        }
    batch = gb.read(save_keys(tmp_path / "a.h5", num_episodes=11, **keys))
    assert batch.observations[0].ravel().tolist() == [i / 2 for i in range(22)]
    assert batch.env_spec.action_space == spaces.Discrete(11)
    assert batch.total_rewards.tolist() == [3] * 11
    assert endings(batch) == [TIMEOUT] * 10 + [TERMINAL]
    kept = {key: x for key, x in keys.items() if key.split("_")[1:2] != ["4"]}
    with pytest.raises(gb.StorageError, match=r"is 11, but there are 10.*on_invalid='skip'"):
        gb.read(path := save_keys(tmp_path / "a.h5", num_episodes=11, **kept))
    assert endings(read_warned(path, on_invalid="skip")[0]) == [TIMEOUT] * 9 + [TERMINAL]


def imitation(path, **changes):
    keys = {
        "obs": np.float32([0, 1, 2, 3, 10, 11, 20, 21]),
        "acts": [0, 1, 0, 1, 0],
        "rews": np.arange(5.0),
        "indices": [3, 4],
        "terminal": [True, True, False],
    }
    return save_keys(path / "rollouts.npz", **keys | changes)


def test_imitation_says_only_that_an_episode_is_complete(tmp_path):
    batch = gb.read(path := imitation(tmp_path))
    assert seen(batch) == [[0, 1, 2, 3], [10, 11], [20, 21]]
    assert stated_endings(batch) == ["COMPLETE", "COMPLETE", "CUT"]
    assert endings(gb.read(path, max_episode_length=3)) == [TIMEOUT, TERMINAL, MID]


def test_imitation_may_lack_rewards(tmp_path):
    assert gb.read(imitation(tmp_path, rews=None)).unknown == {"endings", "rewards"}


@pytest.mark.parametrize("indices", [[4, 3], [3], [3, 9], [-1, 3], [2.5, 4]])
def test_imitation_indices_must_divide_the_steps(tmp_path, indices):
    with pytest.raises(gb.StorageError, match="indices must divide the 5 rows"):
        gb.read(imitation(tmp_path, indices=indices))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def test_objects_are_skipped_or_refused_and_never_unpickled(tmp_path):
    batch, warned = read_warned(imitation(tmp_path, infos=np.array([Trap()] * 5)))
    assert (batch.num_steps, batch.env_infos) == (5, {})
    assert "env_infos['infos'] holds objects" in warned
    for spec in (None, batch.env_spec):
        with pytest.raises(gb.StorageError, match="never unpickled"):
            gb.read(imitation(tmp_path, obs=np.array([Trap()] * 8)), env_spec=spec)


def sb2(path, obs, returns=(3, 2)):
    keys = {"actions": np.zeros((5, 1), int), "rewards": np.ones(5), "episode_returns": returns}
    return save_keys(path / "expert.npz", obs=obs, episode_starts=flags(5, 0, 3), **keys)


def test_stable_baselines_has_a_return_for_each_episode_that_ended(tmp_path):
    obs = np.float32([0, 1, 2, 10, 11])
    for returns in (None, [3]):
        assert stated_endings(gb.read(sb2(tmp_path, obs, returns))) == ["COMPLETE", "UNKNOWN"]
    with pytest.raises(gb.StorageError, match=r"has 3 episodes, but there are 2.*on_invalid"):
        gb.read(sb2(tmp_path, obs, [3, 2, 7]))


def test_stable_baselines_endings_are_unknown_unless_the_limit_is_known(tmp_path):
    batch = gb.read(path := sb2(tmp_path, np.float32([0, 1, 2, 10, 11])))
    assert (batch.total_rewards.tolist(), stated_endings(batch)) == ([3, 2], ["COMPLETE"] * 2)
    batch, _ = read_warned(path, max_episode_length=3, missing_final="drop")
    assert (seen(batch), endings(batch)) == ([[0, 1, 2], [10, 11, 11]], [TIMEOUT, TERMINAL])
    with pytest.raises(ValueError, match="ends is for flat"):
        gb.read(path, ends="terminals")


def test_stable_baselines_image_names_are_not_followed(tmp_path):
    with pytest.raises(gb.StorageError, match="file names are never followed"):
        gb.read(sb2(tmp_path, ["0.jpg"] * 5))


@given(gbst.trajectory_batches() | gbst.episode_batches() | gbst.segment_batches())
def test_saved_runs_and_segments_read_as_trajectories(tmp_path_factory, batch):
    gb.save(batch, path := tmp_path_factory.mktemp("saved"))
    assert gb.read(path) == (
        batch if type(batch) is gb.TrajectoryBatch else batch.to_trajectories()
    )


def test_saved_transitions_become_runs_of_one_step(tmp_path):
    steps = two_episodes().to_time_steps()[[3, 0, 5]]
    gb.save(steps, tmp_path)
    batch, warned = read_warned(tmp_path)
    assert seen(batch) == [[4, 5], [1, 2], [102, 103]]
    assert batch.to_time_steps() == steps
    assert "run of one step" in warned
