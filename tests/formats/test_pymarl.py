"""PyMARL's padded episodes."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.formats import pymarl
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT
from tests.formats.files import save_keys


def padded(lengths, terminated, width=4):
    """Two agents. Row t of episode e holds 10 e + t + 1, padding included."""
    time, lengths = np.arange(width), np.array(lengths)[:, None]
    x = (10 * np.arange(len(lengths))[:, None] + time + 1).astype(np.float32)
    actions = np.broadcast_to((time % 2)[:, None, None], (*x.shape, 2, 1)).copy()
    return {
        "obs": np.stack([x, -x], 2)[..., None],
        "state": x[..., None],
        "avail_actions": np.ones((*x.shape, 2, 3), np.int32),
        "actions": actions,
        "actions_onehot": np.float32(actions == np.arange(3)),
        "reward": x[..., None],
        "terminated": np.uint8((time == lengths - 1) & np.c_[terminated])[..., None],
        "filled": np.int64(time <= lengths)[..., None],
    }


def test_the_last_filled_row_is_the_final_observation():
    batch = gb.read(padded([2, 3, 1, 3], [1, 0, 1, 1]))
    assert not batch.unknown
    assert batch.lengths.tolist() == [2, 3, 1, 3]
    assert batch.step_types.tolist()[:6] == [FIRST, TERMINAL, FIRST, MID, TIMEOUT, TERMINAL]
    assert batch.terminals[-1]
    assert batch.rewards.tolist() == [1, 2, 11, 12, 13, 21, 31, 32, 33]
    assert batch.observations["obs"][2].tolist() == [[11], [-11]]
    assert batch.last_observations["state"].tolist() == [[3], [14], [22], [34]]
    assert batch.env_spec.action_space == spaces.MultiDiscrete([3, 3])
    assert batch.actions[:3].tolist() == [[0, 0], [1, 1], [0, 0]]
    assert (list(batch.agent_infos), batch.env_infos) == (["actions_onehot"], {})


def test_a_flag_at_the_full_width_may_be_a_time_out_unless_the_data_has_those():
    keys = padded([2, 3], [1, 1])
    assert [run.unknown for run in gb.read(keys)] == [set(), {"endings"}]
    assert gb.read(keys, max_episode_length=3).step_types[[1, 4]].tolist() == [TERMINAL, TIMEOUT]
    assert gb.read(keys, unknown_ending="terminated").terminals.sum() == 2


def test_a_reward_for_each_agent_is_a_vector():
    keys = padded([2, 1], [1, 1])
    batch = gb.read(keys | {"reward": keys["obs"][..., 0]})
    assert batch.total_rewards.tolist() == [[3, -3], [11, -11]]


def test_columns_choose_and_other_arrays_are_infos():
    keys = padded([2, 1], [1, 1]) | {"won": np.array([True, False]), "odd": np.ones(7)}
    del keys["reward"]
    with pytest.warns(gb.DataWarning, match="odd is not an array of"):
        batch = gb.read(keys, columns={"observations": "obs"})
    assert batch.observations.shape == (3, 2, 1)
    assert batch.env_infos["state"].tolist() == [[1], [2], [11]]
    assert batch.episode_infos_by_episode["won"].tolist() == [True, False]
    assert batch.unknown == {"rewards"}


def test_a_folders_parts_are_read_in_order_and_a_little_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(pymarl, "block_rows", lambda _: 2)
    save_keys(tmp_path / "part_2.h5", **padded([3, 1, 2], [1, 1, 1]))
    save_keys(tmp_path / "part_10.h5", **padded([5], [0], width=6))
    batch = gb.read(tmp_path)
    assert batch.total_rewards.tolist() == [6, 11, 43, 15]
    assert batch.terminals.sum() == 3
    with gb.Dataset(tmp_path) as dataset:
        assert dataset[[3, 1]] == batch[[3, 1]]


def test_slots_that_were_never_filled_are_left_out():
    with pytest.warns(gb.DataWarning, match="no steps"):
        batch = gb.read(padded([2, -1, 1], [1, 1, 1]))
    assert batch.rewards.tolist() == [1, 2, 21]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"filled": [[1, 0, 1, 0]]}, "gap at row 1 of episode 0"),
        ({"filled": [[1, 1, 0, 0]]}, "terminated only on its last filled row"),
        ({"filled": [[1, 1, np.nan, 0]]}, "only 0 and 1"),
        ({"filled": [[1, 1, 1]]}, r"filled is \[1, 3\], terminated \[1, 4\]"),
        ({"terminated": np.zeros((1, 4, 2))}, r"terminated must be \[episodes, time, 1\]"),
        ({"reward": np.zeros((1, 3, 1))}, r"reward is not an array of \[1, 4\] rows"),
    ],
)
def test_other_layouts_are_refused(changes, message):
    with pytest.raises(gb.StorageError, match=message):
        gb.read(padded([2], [1]) | {name: np.array(x) for name, x in changes.items()})


def test_real_episodes_equal_what_h5py_reads(real_data):
    h5py, folder = pytest.importorskip("h5py"), real_data / "pymarl/odis-cn2"
    batch = gb.read(folder)
    assert (len(batch), batch.num_steps, batch.rewards.sum()) == (2000, 3984, 2000)
    assert (batch.terminals.sum(), batch.unknown) == (2000, set())
    with h5py.File(folder / "part_0.h5") as file:
        keys = {name: x[:] for name, x in file.items()}
    lengths = keys["terminated"][..., 0].argmax(1) + 1
    steps = np.arange(51) < lengths[:, None]
    assert np.array_equal(batch.actions, keys["actions"][steps][..., 0])
    for name in ("obs", "state", "avail_actions"):
        assert np.array_equal(batch.observations[name], keys[name][steps])
        assert np.array_equal(batch.last_observations[name], keys[name][range(2000), lengths])
