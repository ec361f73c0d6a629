"""Files that state a fact twice, after another tool has changed one of the two."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, runs, two_episodes
from tests.formats.files import d4rl, endings, minari_set, read_warned, save_keys, seen

h5py = pytest.importorskip("h5py")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def edited_parquet(folder, batch, rows=None, **columns):
    """Keeps some rows, and then replaces or adds columns. None drops one."""
    gb.write(batch, path := folder / "a.parquet", format="parquet")
    table = pq.read_table(path)
    table = table if rows is None else table.take(rows)
    for name, values in columns.items():
        if name in table.column_names:
            table = table.drop_columns([name])
        if values is not None:
            table = table.append_column(name, pa.array(values))
    pq.write_table(table, path)
    return path


def test_a_gap_in_the_steps_cuts_the_run(tmp_path):
    batch = runs([[0, 1, 2, 3, 4, 5]], [TERMINAL])
    path = edited_parquet(tmp_path, batch, [0, 1, 3, 4], next_observations=None)
    back, warned = read_warned(path)
    assert (seen(back), endings(back)) == ([[0, 1, 1], [3, 4, 4]], [MID, TERMINAL])
    assert back.from_reset.tolist() == [True, False]
    assert "rows are missing. The run is cut there. At episode 0 step 1 (row 1)." in warned


def test_observations_that_never_change_do_not_hide_a_gap(tmp_path):
    back, warned = read_warned(edited_parquet(tmp_path, runs([[7] * 6], [TERMINAL]), [0, 1, 3, 4]))
    assert (back.lengths.tolist(), endings(back)) == ([2, 2], [MID, TERMINAL])
    assert "rows are missing" in warned


@pytest.mark.parametrize("step", [[0, 2, 4, 6, 0, 2, 4], [1, 2, 3, 4, 1, 2, 3]])
def test_renumbered_steps_whose_observations_join_up_are_whole(tmp_path, step):
    batch = two_episodes().to_trajectories()
    assert gb.read(edited_parquet(tmp_path, batch, step=step)) == batch


def test_a_d4rl_file_that_lost_its_first_rows_does_not_begin_at_a_reset(tmp_path):
    gb.write(two_episodes(), path := tmp_path / "a", format="d4rl")
    with h5py.File(path, "a") as file:
        names = []
        file.visit(names.append)
        for name in (name for name in names if getattr(file[name], "shape", ())):
            file[name] = file.pop(name)[1:]
    assert gb.read(path).from_reset.tolist() == [False, True]


@pytest.mark.parametrize("format", ["parquet", "d4rl"])
def test_a_new_time_out_flag_wins_over_the_step_types(tmp_path, format):
    timeouts = np.isin(np.arange(7), [1, 6])
    if format == "parquet":
        path = edited_parquet(tmp_path, two_episodes(), timeouts=timeouts)
    else:
        gb.write(two_episodes(), path := tmp_path / "a", format="d4rl")
        with h5py.File(path, "a") as file:
            file["timeouts"][:] = timeouts
    back, warned = read_warned(path)
    assert back.step_types.tolist() == [FIRST, TIMEOUT, MID, TERMINAL, FIRST, MID, TIMEOUT]
    assert back.from_reset.tolist() == [True, False, True]
    assert warned.endswith("The flags are used. At episode 0 step 1 (row 1).")


def test_edited_step_types_are_not_passed_over_in_silence(tmp_path):
    types = np.int8([FIRST, MID, MID, TIMEOUT, FIRST, MID, TIMEOUT])
    back, warned = read_warned(edited_parquet(tmp_path, two_episodes(), step_types=types))
    assert endings(back) == [TERMINAL, TIMEOUT]
    assert "step_types contradicts the end flags" in warned


def test_a_new_minari_flag_wins_over_the_step_types(tmp_path):
    batch = runs([[0, 1, 2]], [MID]).evolve(
        from_reset=np.array([False]), step_types=np.full(2, MID)
    )
    gb.write(batch, tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file["episode_0/truncations"][1] = True
    back, warned = read_warned(tmp_path)
    assert (back.step_types.tolist(), back.from_reset.tolist()) == ([MID, TIMEOUT], [False])
    assert "The flags are used" in warned


def test_a_value_of_a_run_that_changes_within_it_is_reported(tmp_path):
    batch = two_episodes(episode_infos={"seed": [5, 6]})
    path = edited_parquet(tmp_path, batch, **{"episode_infos/seed": [5, 5, 5, 9, 6, 6, 6]})
    back, warned = read_warned(path)
    assert back.episode_infos_by_episode["seed"].tolist() == [5, 6]
    assert "episode_infos['seed'] changes within a run" in warned
    assert warned.endswith("At episode 0 step 3 (row 3).")


def test_episodes_that_share_a_number_keep_their_own_values(tmp_path):
    batch = runs([[0, 1, 2], [10, 11, 12]], [MID, TERMINAL], episode_infos={"seed": [5, 6]})
    back, _ = read_warned(edited_parquet(tmp_path, batch, episode=[0] * 4))
    assert back == batch


def test_a_run_cut_from_a_marked_episode_has_a_real_final_observation(tmp_path):
    batch = runs([[0, 1, 2, 3, 3]], [TERMINAL], episode_infos={"last_observation_missing": [True]})
    back, _ = read_warned(edited_parquet(tmp_path, batch, [0, 2, 3]))
    assert back.episode_infos_by_episode["last_observation_missing"].tolist() == [False, True]


def test_an_info_may_be_added_where_there_were_none(tmp_path):
    path = edited_parquet(tmp_path, two_episodes(), **{"env_infos/x": range(7)})
    assert gb.read(path).env_infos["x"].tolist() == list(range(7))


def test_a_file_without_a_field_that_has_a_default_reads(tmp_path):
    path = edited_parquet(tmp_path, two_episodes(), from_reset=None, step_types=None, step=None)
    assert gb.read(path) == two_episodes().to_trajectories()


def test_no_flipped_bit_in_the_footer_changes_a_parquet_file_in_silence(tmp_path):
    batch = two_episodes().to_trajectories()
    gb.write(batch, path := tmp_path / "a", format="parquet")
    data, rng = path.read_bytes(), np.random.default_rng(0)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for at in rng.integers(footer, len(data), 300):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :])
        with pytest.raises(gb.StorageError):
            gb.read(path)


def edit_metadata(folder, **changes):
    path = folder / "data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_minaris_spaces_and_limit_win_over_our_copy(tmp_path):
    batch = two_episodes()
    spec = gb.EnvSpec(batch.env_spec.observation_space, spaces.Discrete(2), 4, strict_bounds=True)
    gb.write(batch.evolve(env_spec=spec), tmp_path, format="minari")
    edit_metadata(tmp_path, action_space='{"n": 2, "type": "Discrete"}')
    assert gb.read(tmp_path).env_spec == spec
    edit_metadata(
        tmp_path, action_space='{"type": "Discrete", "n": 5}', env_spec='{"max_episode_steps": 9}'
    )
    back, warned = read_warned(tmp_path)
    wider = gb.EnvSpec(spec.observation_space, spaces.Discrete(5), 9, strict_bounds=True)
    assert back.env_spec == wider
    assert "Minari's action_space contradicts" in warned
    assert "Minari's max_episode_length contradicts" in warned


def test_minaris_row_for_the_reset_wins_over_our_copy(tmp_path):
    batch = two_episodes(env_infos={"x": np.arange(7)}, episode_infos={"x": [-1, -2]})
    gb.write(batch, tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file["episode_1/infos/x"][0] = 0
        file["episode_0/infos/y"], file["episode_1/infos/y"] = np.full(5, 8), np.full(4, 9)
    back, warned = read_warned(tmp_path)
    infos = back.episode_infos_by_episode
    assert (infos["x"].tolist(), infos["y"].tolist()) == ([-1, 0], [8, 9])
    assert warned.endswith("The row is used. At episode 1 step 0 (row 4).")


def test_our_fields_follow_a_minari_episode_that_is_renumbered(tmp_path):
    batch = two_episodes(agent_infos={"x": np.arange(7)}).to_trajectories()
    gb.write(batch, tmp_path, format="minari")
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file.move("episode_0", "episode_2")
    assert gb.read(tmp_path) == batch[[1, 0]]
    (tmp_path / "data/garage_batches.hdf5").unlink()
    back, warned = read_warned(tmp_path)
    assert back == batch[[1, 0]].evolve(agent_infos={})
    assert "garage_batches.hdf5 is missing" in warned


def test_an_edited_export_of_the_first_release_follows_the_edit(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/minari", tmp_path / "a")
    with h5py.File(tmp_path / "a/data/main_data.hdf5", "a") as file:
        file["episode_2/truncations"][-1] = True
    back, warned = read_warned(tmp_path / "a")
    assert endings(back) == [TERMINAL, TIMEOUT, TIMEOUT]
    assert "The flags are used" in warned


def test_stale_counts_are_reported_and_all_the_data_is_read(tmp_path):
    back, warned = read_warned(minari_set(tmp_path, {}, {}, total_episodes=1, total_steps=3))
    assert back.lengths.tolist() == [3, 3]
    assert "total_episodes is 1, but there are 2" in warned
    assert "total_steps is 3, but there are 6" in warned
    episode = {"observations": [0.0], "actions": [0], "rewards": [1.0], "terminated": True}
    keys = {f"{name}_{i}": x for name, x in episode.items() for i in range(2)}
    back, warned = read_warned(save_keys(tmp_path / "a.h5", num_episodes=1, **keys))
    assert len(back) == 2
    assert "num_episodes is 1, but there are 2" in warned


def test_an_array_that_an_info_of_its_name_hides_is_reported(file):
    back, warned = read_warned(d4rl(file, [0], [1], [0], **{"x": [1], "infos/x": [2]}))
    assert back.env_infos["x"].tolist() == [2]
    assert "x is left out" in warned


def test_nulls_in_an_integer_info_are_marked_and_the_rest_stays_exact(tmp_path):
    ids = [2**62 + 1, None, 3, 4, 5, 6, 7]
    back, warned = read_warned(edited_parquet(tmp_path, two_episodes(), **{"env_infos/id": ids}))
    assert back.env_infos["id"].tolist() == [2**62 + 1, 0, 3, 4, 5, 6, 7]
    assert back.env_infos["_id"].tolist() == [True, False] + [True] * 5
    assert "env_infos['id'] holds nulls" in warned


def test_a_null_action_spoils_only_its_own_episode(tmp_path):
    path = edited_parquet(tmp_path, two_episodes(), actions=[0, 1, None, 1, 0, 1, 0])
    with pytest.raises(gb.BatchError, match=r"actions holds nulls\. At episode 0 step 2"):
        gb.read(path)
    back, _ = read_warned(path, on_invalid="skip")
    assert (seen(back), back.actions.tolist()) == ([[101, 102, 103, 104]], [0, 1, 0])


@pytest.mark.parametrize("name", ["terminals", "episode"])
def test_nulls_that_hide_where_episodes_end_are_refused(tmp_path, name):
    with pytest.raises(gb.StorageError, match=name):
        gb.read(edited_parquet(tmp_path, two_episodes(), **{name: [0, 0, None, 1, 0, 0, 0]}))


@pytest.mark.parametrize("values", [[[1]] * 6 + [[1, 2]], ["a"] * 6 + [None]])
def test_a_ragged_info_is_left_out_with_a_warning(tmp_path, values):
    back, warned = read_warned(edited_parquet(tmp_path, two_episodes(), **{"env_infos/x": values}))
    assert back.env_infos == {}
    assert "env_infos['x'] holds objects" in warned
