"""What we keep in a LeRobot folder's subfolder, after choices of columns and others' edits."""

import json
import shutil

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT, runs
from tests.formats.files import endings, read_warned
from tests.formats.lerobot_files import (
    EPISODES,
    data_file,
    edit_info,
    edit_table,
    filmed_runs,
    numbers_in,
    rich_runs,
)
from tests.formats.test_lerobot_writer import in_small_files, write  # noqa: F401

pa, _, _ = map(pytest.importorskip, ("pyarrow", "av", "PIL"))


def four_runs():
    batch = runs([[i, i + 1, i + 2] for i in (0, 10, 20, 30)], [TIMEOUT, TERMINAL] * 2)
    return batch.with_episode_infos(goal=np.arange(4))


def replace(table, name, values):
    return table.set_column(
        table.schema.names.index(name), name, pa.array(values, table[name].type)
    )


def keep_episodes(folder, order):
    """Choose episodes and number them from 0, as another program would."""

    def renumbered(table):
        numbers = table["episode_index"].to_numpy()
        rows = [np.flatnonzero(numbers == episode) for episode in order]
        new = np.arange(len(order)).repeat(list(map(len, rows)))
        return replace(table.take(np.concatenate(rows)), "episode_index", new)

    edit_table(data_file(folder, 0), renumbered)
    edit_table(folder / EPISODES, renumbered)
    edit_info(folder, lambda x: x.update(total_episodes=len(order), total_frames=None, splits={}))
    return folder


def test_info_json_holds_nothing_of_ours(tmp_path):
    assert "garage_batches" not in (write(rich_runs(), tmp_path) / "meta/info.json").read_text()


@pytest.mark.parametrize("order", [[1, 2, 3], [3, 2, 1, 0], [0, 1, 2], [2]])
def test_episodes_keep_their_own_fields_when_renumbered(tmp_path, order):
    batch = four_runs()
    with gb.Dataset(
        keep_episodes(write(batch, tmp_path, episode_seeds=[*range(4)]), order)
    ) as back:
        assert back[:] == batch[order]
        assert back.metadata["episode_seeds"] == order


def test_episodes_that_differ_only_in_their_frames_are_not_guessed_at(tmp_path):
    batch = filmed_runs([2] * 3)
    batch = batch.evolve(actions=0 * batch.actions)
    assert gb.read(write(batch, tmp_path)) == batch
    back, warned = read_warned(keep_episodes(tmp_path, [1, 2]))
    assert "cannot be told from another" in warned
    assert numbers_in(back.observations["top"]) == [100, 101, 200, 201]
    assert back.episode_infos_by_episode["last_observation_missing"].all()


def test_only_a_changed_episode_loses_its_own_fields(tmp_path):
    batch = four_runs()
    states = [0, 1, 10, 15, 20, 21, 30, 31]
    edit_table(
        data_file(write(batch, tmp_path), 0), lambda x: replace(x, "observation.state", states)
    )
    back, warned = read_warned(tmp_path)
    assert "At episode 1 step 0" in warned
    assert back.last_observations.tolist() == [2, 15, 22, 32]
    assert endings(back) == endings(batch)
    infos = back.episode_infos_by_episode
    assert infos["last_observation_missing"].tolist() == (~infos["_goal"]).tolist() == [0, 1, 0, 0]


def test_edited_rewards_flags_and_tasks_are_read_as_edited(tmp_path):
    def change(table):
        table = replace(table, "next.reward", np.arange(8))
        return replace(table, "next.truncated", np.zeros(8, bool))

    edit_table(data_file(write(four_runs(), tmp_path), 0), change)
    edit_table(tmp_path / "meta/tasks.parquet", lambda x: replace(x, "task", ["walk"]))
    back = gb.read(tmp_path)
    assert (back.rewards.tolist(), endings(back)) == ([*range(8)], [TERMINAL] * 4)
    assert back.last_observations.tolist() == [2, 12, 22, 32]
    assert back.episode_infos_by_episode["task"].tolist() == ["walk"] * 4


@pytest.mark.usefixtures("in_small_files")
def test_a_part_of_what_was_written_keeps_its_own_fields(tmp_path):
    batch = rich_runs()
    data_file(write(batch, tmp_path), 0).unlink()
    assert read_warned(tmp_path, on_invalid="skip")[0] == batch[1:]


@pytest.mark.parametrize("name", ["layout.json", "runs.parquet", "steps.parquet"])
def test_the_loss_of_one_of_our_files_is_reported(tmp_path, name):
    (write(four_runs(), tmp_path) / "meta/garage_batches" / name).unlink()
    back, warned = read_warned(tmp_path)
    assert "read as any other LeRobot folder" in warned
    assert back.unknown == {"final_observations"}


def test_a_later_layout_is_refused(tmp_path):
    path = write(four_runs(), tmp_path) / "meta/garage_batches/layout.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(gb.StorageError, match="later release"):
        gb.read(tmp_path)


def test_columns_keep_the_fields_that_they_do_not_name(tmp_path):
    batch = rich_runs()
    back = gb.read(write(batch, tmp_path), columns={"rewards": "info.index"})
    assert back.rewards.tolist() == [50, 51, 52, 53, 54]
    assert back.last_observations["a_b"].tolist() == batch.last_observations["a_b"].tolist()
    assert back.evolve(rewards=batch.rewards, env_infos=batch.env_infos) == batch
    assert not gb.read(tmp_path, columns={"rewards": None}).rewards.any()


def test_chosen_observations_have_their_true_finals(tmp_path):
    names = ["observation.a_b", "observation.arm.1"]
    back = gb.read(write(rich_runs(), tmp_path / "a"), columns={"observations": names})
    assert back.last_observations.tolist() == [[3, 3], [5, 5], [8, 8]]
    assert not back.unknown
    assert (back.episode_infos_by_episode["goal"] == np.eye(3)).all()
    write(filmed_runs([2, 3], channels_first=True), tmp_path / "b")
    back = gb.Dataset(tmp_path / "b", columns={"observations": "observation.top"})[:]
    assert numbers_in(back.last_observations) == [2, 103]
    back = gb.read(tmp_path / "b", columns={"observations": "action"})
    assert back.unknown == {"final_observations"}


def test_the_other_observations_keep_their_finals_when_a_camera_is_gone(tmp_path):
    batch = filmed_runs([2, 3])
    box = batch.env_spec.action_space
    seen = type(batch.env_spec.observation_space)({**batch.env_spec.observation_space, "arm": box})
    batch = batch.evolve(
        env_spec=gb.EnvSpec(seen, box),
        observations={**batch.observations, "arm": batch.actions},
        last_observations={**batch.last_observations, "arm": np.float32([[7, 7], [8, 8]])},
    )
    shutil.rmtree(write(batch, tmp_path) / "videos")
    back, warned = read_warned(tmp_path)
    assert "has no files" in warned
    assert {key: x.tolist() for key, x in back.last_observations.items()} == {
        "arm": [[7, 7], [8, 8]]
    }
