"""Folders of `.npz` episodes, OGBench's files, and the folders that imitation writes."""

import json

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT
from tests.formats import builders
from tests.formats.builders import WRITTEN, episode_npz, frames, stated_endings
from tests.formats.files import endings, read_warned

DRQ = dict.fromkeys(["state", "image", "is_first", "is_last", "is_terminal"]) | {
    "observation": lambda s: s,
    "discount": lambda s: np.float32(s != 12),
    "physics": lambda s: -s,
}


def test_a_row_has_the_action_that_led_to_it(tmp_path):
    batch = gb.read(episode_npz(tmp_path, {"log_success": lambda s: s[:, 0]}))
    assert batch.observations["state"].ravel().tolist() == [0, 1, 2, 10, 11]
    assert np.array_equal(batch.last_observations["image"], frames([3, 12]))
    assert batch.actions.ravel().tolist() == [0.5, 1.5, 2.5, 10.5, 11.5]
    assert (batch.rewards.tolist(), endings(batch)) == ([1, 2, 3, 11, 12], [TIMEOUT, TERMINAL])
    assert batch.env_infos["log_success"].tolist() == [1, 2, 3, 11, 12]
    assert gb.read(tmp_path / "20240101T000000_10_3.npz") == batch[1:]


def test_a_discount_of_zero_terminates(tmp_path):
    batch = gb.read(episode_npz(tmp_path, DRQ))
    assert batch.last_observations.ravel().tolist() == [3, 12]
    assert stated_endings(batch) == ["UNKNOWN", "TERMINATED"]
    assert batch.env_infos["discount"].ravel().tolist() == [1, 1, 1, 1, 0]
    assert list(batch.episode_infos_by_episode) == ["physics"]
    assert endings(gb.read(tmp_path, unknown_ending="timeout")) == [TIMEOUT, TERMINAL]


DONE = {"discount": lambda s: np.float32(s[:, 0] != s[-1])}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (DONE, ["TIMED_OUT", "TERMINATED"]),
        (DONE | {"is_last": None}, ["TIMED_OUT", "TERMINATED"]),
        ({"is_last": lambda s: s[:, 0] < 0}, ["CUT", "TERMINATED"]),
        ({"is_terminal": None, "discount": DRQ["discount"]}, ["TIMED_OUT", "TERMINATED"]),
        ({"is_terminal": None}, ["COMPLETE", "COMPLETE"]),
        ({"is_terminal": None, "is_last": None}, ["UNKNOWN", "UNKNOWN"]),
    ],
)
def test_is_terminal_overrules_the_discount(tmp_path, changes, expected):
    assert stated_endings(gb.read(episode_npz(tmp_path, changes))) == expected


def test_a_terminal_flag_before_the_last_row_is_an_info(tmp_path):
    batch, warned = read_warned(episode_npz(tmp_path, {"is_terminal": lambda s: s[:, 0] == 1}))
    assert batch.env_infos["is_terminal"].tolist() == [True] + [False] * 4
    assert endings(batch) == [TIMEOUT, TIMEOUT] and "ends nothing" in warned


def test_actions_with_no_row_for_the_reset_are_not_moved(tmp_path):
    plain = {"action": lambda s: s[:-1] + 0.5, "reward": lambda s: s[:-1, 0] + 1}
    batch = gb.read(episode_npz(tmp_path, DRQ | plain | {"discount": None}))
    assert batch.actions.tolist() == (batch.observations + 0.5).tolist()
    assert batch.rewards.tolist() == [1, 2, 3, 11, 12]


@pytest.mark.parametrize(
    "changes",
    [{"action": lambda s: s + 0.5}, {"is_first": None, "done": lambda s: s[:, 0] == 12}],
    ids=["by its values", "by its keys"],
)
def test_a_table_in_each_file_is_refused(tmp_path, changes):
    with pytest.raises(gb.StorageError, match=r"_2_4.npz: Row 0 must be the reset"):
        gb.read(episode_npz(tmp_path, changes))


def test_dreamer_v3_chunks_are_refused(tmp_path):
    first = episode_npz(tmp_path) / "20240101T000000_2_4.npz"
    chunk = first.rename(tmp_path / f"20240101T000000F123456-{'a' * 22}-{'0' * 22}-4.npz")
    for path in (tmp_path, chunk):
        with pytest.raises(gb.StorageError, match="DreamerV3"):
            gb.read(path)
    chunk.rename(tmp_path / f"20240101T000000-{'a' * 32}-4.npz")
    assert len(gb.read(tmp_path)) == 2
    with pytest.raises(gb.StorageError, match="DreamerV3"):
        gb.read(episode_npz(tmp_path, {"is_first": lambda s: s[:, 0] % 2 == 0}))


def test_objects_in_an_episode_are_never_unpickled(tmp_path):
    batch, warned = read_warned(episode_npz(tmp_path, DRQ | {"info": lambda s: [{}] * len(s)}))
    assert "info" not in batch.env_infos and "never unpickled" in warned


def test_ogbench_gives_the_transitions_of_its_own_loader():
    batch = gb.read(WRITTEN / "ogbench.npz", format="ogbench")
    with np.load(WRITTEN / "ogbench_loaded.npz") as loaded:
        for name in ("observations", "actions", "next_observations"):
            assert np.array_equal(getattr(batch, name), loaded[name])
        assert np.array_equal(batch.env_infos["qpos"], loaded["qpos"])
    assert (batch.lengths.tolist(), batch.unknown) == ([3, 2], {"endings", "rewards"})


@pytest.mark.parametrize("limit", [3, 4])
def test_ogbenchs_time_limit_may_count_the_flagged_row(limit):
    batch = gb.read(WRITTEN / "ogbench.npz", format="ogbench", max_episode_length=limit)
    assert endings(batch) == [TIMEOUT, TERMINAL]


def test_ogbench_is_never_guessed():
    with pytest.raises(gb.StorageError, match="rewards"):
        gb.read(WRITTEN / "ogbench.npz")


def test_a_folder_that_imitation_saved(tmp_path):
    batch, warned = read_warned(builders.imitation(tmp_path))
    assert batch.observations[:, 0].tolist() == [0, 1, 2, 10, 11]
    assert batch.last_observations.tolist() == [[3, -3], [12, 8]]
    assert (batch.actions.tolist(), batch.rewards.tolist()) == ([0, 1, 0, 0, 1], [0, 1, 2, 0, 1])
    assert stated_endings(batch) == ["COMPLETE", "CUT"]
    assert {key: x.tolist() for key, x in batch.env_infos.items()} == {"lives": [3, 2, 1, 3, 2]}
    assert "infos['at'] is not plain numbers" in warned


def test_imitation_pixels_with_no_rewards():
    pytest.importorskip("pyarrow")
    batch = gb.read(WRITTEN / "imitation_pixels", unknown_ending="timeout")
    assert batch.observations.dtype == np.uint8
    assert batch.last_observations.ravel().tolist() == list(range(96, 144))
    assert (batch.unknown, endings(batch)) == ({"rewards"}, [TIMEOUT])


def rewrite(folder, **columns):
    pa = pytest.importorskip("pyarrow")
    (path,) = folder.glob("*.arrow")
    table = pa.ipc.open_stream(path.read_bytes()).read_all()
    kept = {name: table[name] for name in table.column_names} | columns
    table = pa.table({name: x for name, x in kept.items() if x is not None})
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)
    return folder


def test_the_time_limit_info_says_why_an_imitation_episode_ended(tmp_path):
    infos = [[json.dumps({"TimeLimit.truncated": x}) for x in run] for run in ([0, 0, 1], [0, 0])]
    folder = rewrite(builders.imitation(tmp_path), infos=infos, terminal=[True, True])
    batch = gb.read(folder)
    rewrite(folder, rews=None)  # what was read does not lie in the file
    assert (endings(batch), batch.rewards.sum()) == ([TIMEOUT, TERMINAL], 4)


def test_infos_that_only_some_steps_have_are_marked(tmp_path):
    first = [{"cost": 7, "pose": [1, 2]}, {"cost": None}, {"cost": 0.5, "mode": 1}]
    second = [{"mode": "a number before"}, {"pose": [3, 4], "ragged": [[1], [2, 3]]}]
    texts = [list(map(json.dumps, run)) for run in (first, second)]
    batch, warned = read_warned(rewrite(builders.imitation(tmp_path), infos=texts))
    infos = {key: x.tolist() for key, x in batch.env_infos.items()}
    assert (infos["cost"], infos["_cost"]) == ([7, 0, 0.5, 0, 0], [1, 0, 1, 0, 0])
    assert (infos["pose"][::4], infos["_pose"]) == ([[1, 2], [3, 4]], [1, 0, 0, 0, 1])
    assert infos["_mode"] == [0, 0, 1, 0, 0]
    assert "['mode'] is not" in warned and "['ragged'] is not" in warned


def test_an_absent_arrow_file_is_refused_or_skipped(tmp_path):
    folder = rewrite(builders.imitation(tmp_path), infos=None)
    state = json.loads((folder / "state.json").read_text())
    state["_data_files"].append({"filename": "second.arrow"})
    (folder / "state.json").write_text(json.dumps(state))
    with pytest.raises(gb.StorageError, match=r"'second.arrow'.*on_invalid='skip'"):
        gb.read(folder)
    assert len(read_warned(folder, on_invalid="skip")[0]) == 2


def test_infos_that_name_code_are_left_out(tmp_path):
    marker = tmp_path / "marker"
    call = {"py/reduce": [{"py/function": "builtins.open"}, {"py/tuple": [str(marker), "w"]}]}
    infos = [[json.dumps(call)] * 3, ["not JSON", None]]
    batch, warned = read_warned(rewrite(builders.imitation(tmp_path), infos=infos))
    assert not batch.env_infos and not marker.exists() and "['py/reduce'] is not" in warned


def test_another_huggingface_set_is_refused_with_its_columns(tmp_path):
    with pytest.raises(gb.StorageError, match=r"HuggingFace data set with the columns \['obs'"):
        gb.read(rewrite(builders.imitation(tmp_path), acts=None))


def test_state_json_cannot_name_a_file_elsewhere(tmp_path):
    folder = builders.imitation(tmp_path)
    next(folder.glob("*.arrow")).rename(tmp_path / "outside.arrow")
    state = {"_data_files": [{"filename": "../outside.arrow"}]}
    (folder / "state.json").write_text(json.dumps(state))
    with pytest.raises(gb.StorageError, match="not in the folder"):
        gb.read(folder)
