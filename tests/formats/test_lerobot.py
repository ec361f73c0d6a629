"""Reading LeRobot folders, with the oddities that real ones have."""

import gc
import itertools
import json
import pickle
import shutil
import tracemalloc
import warnings

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import Streamed
from garage_batches.files.containers import video
from garage_batches.files.pool import POOL
from garage_batches.formats.lerobot import rows as lerobot_rows
from tests.builders import MID, TERMINAL, TIMEOUT
from tests.formats.files import endings, read_warned
from tests.formats.lerobot_files import (
    CAMERA,
    EPISODES,
    MODALITY,
    SIZE,
    TASKS,
    annotated_set,
    data_file,
    depth_set,
    edit_info,
    edit_table,
    filmed_runs,
    language,
    lerobot_set,
    numbers_in,
    png,
    row_numbers,
    save_video,
    video_file,
)

pa, pq, av, _ = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet", "av", "PIL"))

V2, V3 = "v2.1", "v3.0"
ROWS = row_numbers([5, 3, 4])
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def shown(batch):
    return numbers_in(batch.observations["images.top"])


def assert_rows(batch, numbers):
    assert batch.observations["state"][:, 0].tolist() == numbers
    assert batch.actions[:, 0].tolist() == numbers
    assert shown(batch) == numbers


def findings(path, **options):
    with Reader(path, **options) as reader:
        list(reader.pieces(lambda column: False))
    return {finding.kind: finding for finding in reader.findings}


@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", V2, V3])
def test_every_version_reads_without_a_warning(tmp_path, version, camera):
    batch = gb.read(lerobot_set(tmp_path, version, camera=camera))
    assert_rows(batch, ROWS)
    assert batch.lengths.tolist() == [5, 3, 4]
    assert batch.observations["images.top"].shape == (12, *SIZE, 3)
    assert numbers_in(batch.last_observations["images.top"]) == [4, 102, 203]
    assert batch.unknown == {"endings", "rewards", "final_observations"}
    assert batch.episode_infos_by_episode["task"].tolist() == [*TASKS, TASKS[0]]
    assert batch.episode_infos_by_episode["last_observation_missing"].all()
    assert batch.env_infos["index"].tolist() == list(range(12))
    assert batch.evolve() == batch


def test_the_shared_options_apply(tmp_path):
    lerobot_set(tmp_path)
    batch = gb.read(tmp_path, max_episode_length=5, unknown_ending="terminated")
    assert endings(batch) == [TIMEOUT, TERMINAL, TERMINAL]
    batch, _ = read_warned(tmp_path, missing_final="drop")
    assert_rows(batch, row_numbers([4, 2, 3]))


def test_metadata_has_what_a_subset_would_not_outdate(tmp_path):
    with Reader(lerobot_set(tmp_path, camera=None, lab=float("nan"))) as reader:
        assert reader.metadata.keys() == {
            "codebase_version",
            "fps",
            "robot_type",
            "features",
            "lab",
            "tasks",
        }
        assert (reader.metadata["fps"], reader.metadata["lab"]) == (10, None)
        assert reader.metadata["tasks"] == TASKS


# Columns


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"done": [4, 102, 203]}, [None] * 3),
        ({"done": [4]}, [None] * 3),
        ({"done": [], "success": [4]}, [None] * 3),
        ({"truncated": [203]}, [None, None, TIMEOUT]),
        ({"terminated": [4]}, [TERMINAL, None, None]),
        ({"done": [4, 102], "truncated": [102]}, [TERMINAL, TIMEOUT, MID]),
        ({"done": [4, 102], "terminated": [4]}, [TERMINAL, TIMEOUT, MID]),
        ({"terminated": [4], "truncated": [4, 102]}, [TERMINAL, TIMEOUT, MID]),
        ({"done": [4, 102], "terminated": [4], "truncated": []}, [TERMINAL, None, MID]),
    ],
)
def test_an_ending_is_known_only_where_the_flags_tell(tmp_path, flags, expected):
    def rows(_, n):
        return {"next.reward": n / 2} | {f"next.{key}": np.isin(n, at) for key, at in flags.items()}

    batch = gb.read(lerobot_set(tmp_path, camera=None, rows=rows))
    assert (2 * batch.rewards).tolist() == ROWS
    assert [None if "endings" in run.unknown else endings(run)[0] for run in batch] == expected
    assert ("next.success" in batch.env_infos) == ("success" in flags)
    settled = gb.read(tmp_path, unknown_ending="timeout")
    assert endings(settled) == [TIMEOUT if x is None else x for x in expected]


def test_a_flag_in_mid_episode_ends_nothing_and_is_kept(tmp_path):
    def rows(_, n):
        return {"next.done": np.isin(n, [3, 4]), "next.truncated": n < 0}

    batch, warned = read_warned(lerobot_set(tmp_path, camera=None, rows=rows))
    assert endings(batch) == [TERMINAL, MID, MID]
    assert "ignored" in warned
    assert np.flatnonzero(batch.env_infos["next.done"]).tolist() == [3, 4]


def test_rewards_and_flags_that_are_all_nan_stay_infos(tmp_path):
    names = ("next.reward", "next.done")
    lerobot_set(tmp_path, camera=None, rows=lambda _, n: dict.fromkeys(names, n * np.nan))
    batch = gb.read(tmp_path)
    assert batch.unknown >= {"rewards", "endings"}
    assert batch.env_infos.keys() > set(names)


def test_a_task_that_changes_in_an_episode_is_a_step_info(tmp_path):
    batch = gb.read(lerobot_set(tmp_path, V2, [3], None, rows=lambda _, n: {"task_index": n // 2}))
    assert batch.env_infos["task"].tolist() == [TASKS[0], TASKS[0], TASKS[1]]
    assert "task" not in batch.episode_infos_by_episode


def test_text_takes_memory_for_each_value_and_not_for_each_row(tmp_path):
    steps, long = 20_000, "wipe " * 400

    def rows(_, n):
        return {"task_index": np.int64(n == 7), "note": ["a"] * (steps - 1) + [long]}

    lerobot_set(tmp_path, V2, [steps], None, rows=rows)
    (tmp_path / "meta/tasks.jsonl").write_text(f'{{"task": "go"}}\n{{"task": "{long}"}}')
    tracemalloc.start()
    dataset = gb.Dataset(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < steps * len(long) / 4  # an array of either would take 16 times that
    sampler = gb.WindowSampler(dataset, offsets={"env_infos": [0]})
    assert [sampler[i].env_infos["task"].item() for i in (6, 7)] == ["go", long]
    assert sampler[steps - 1].env_infos["note"].item() == long


def test_infos_of_varying_size_and_null_text_are_kept(tmp_path):
    columns = {"contacts": [[1], [], [2, 3]], "said": ["go", None, ""]}
    batch, warned = read_warned(lerobot_set(tmp_path, V2, [3], None, rows=lambda *_: columns))
    assert not warned
    assert list(map(json.loads, batch.env_infos["contacts"])) == columns["contacts"]
    assert batch.env_infos["said"].tolist() == ["go", "", ""]
    assert batch.env_infos["_said"].tolist() == [True, False, True]


def test_language_columns_are_json(tmp_path):
    batch = gb.read(lerobot_set(tmp_path, camera=None, rows=language))
    for name in ("language_persistent", "language_events"):
        rows = [language(e, np.arange(length))[name] for e, length in enumerate([5, 3, 4])]
        assert list(map(json.loads, batch.env_infos[name])) == [*itertools.chain(*rows)]


def test_annotations_come_with_their_text(tmp_path):
    with gb.Dataset(
        annotated_set(tmp_path, ["valid", "wipe", "pick", "pour"], [3, 1, 2])
    ) as dataset:
        infos = dataset.env_infos
        assert infos["annotation.task"].tolist() == [3, 3, 1, 1, 2, 2]
        assert infos["annotation.task.text"][::2].tolist() == ["pour", "wipe", "pick"]
        assert dataset.metadata["modality"] == MODALITY


def test_tasks_from_elsewhere(tmp_path):
    def tasks(folder):
        batch, warned = read_warned(folder)
        return batch.episode_infos_by_episode["task"].tolist(), warned

    named = lerobot_set(tmp_path / "named", V3, [1, 1], None)
    edit_table(named / "meta/tasks.parquet", lambda _: pa.table({"x": TASKS, "task_index": [1, 0]}))
    assert tasks(named) == (TASKS[::-1], "")
    stated = lerobot_set(
        tmp_path / "stated", V2, [1, 1], None, rows=lambda *_: {"task_index": None}
    )
    assert tasks(stated) == (TASKS, "")
    column = {"task_index": None, "task": ["go"]}
    assert tasks(lerobot_set(tmp_path / "text", V2, [1], None, rows=lambda *_: column))[0] == ["go"]
    unknown = lerobot_set(
        tmp_path / "unknown", V2, [1], None, rows=lambda _, n: {"task_index": n + 7}
    )
    assert tasks(unknown)[0] == [""]
    assert "lack task_index 7" in tasks(unknown)[1]


def test_names_without_prefixes_and_actions_in_parts(tmp_path):
    def rows(_, n):
        absent = dict.fromkeys(("observation.state", "action"))
        parts = {"action.arm": n[:, None] * [1.0, 2], "action.grip": n * 1.0}
        return absent | parts | {"state": n[:, None] * [1.0, 2], "observation.note": ["a"] * len(n)}

    batch = gb.read(lerobot_set(tmp_path, rows=rows))
    assert batch.observations.keys() == {"state", "images.top"}
    assert {key: x.shape for key, x in batch.actions.items()} == {"arm": (12, 2), "grip": (12, 1)}
    assert batch.env_infos["observation.note"].tolist() == ["a"] * 12


def test_vectors_as_lists_and_stale_features(tmp_path):
    def rows(_, n):
        lists = {"action": (n[:, None] * [1.0, 1, 1]).tolist(), "next.reward": n[:, None] * 1.0}
        return lists | {"observation.grid": n[:, None] * np.ones(6), "extra": n[:, None]}

    def make_stale(info):
        info["features"]["action"] = {"dtype": "float32", "shape": [3]}
        info["features"]["observation.grid"]["shape"] = [2, 3]
        info["features"][CAMERA]["shape"] = [3, 64, 64]
        info["features"]["gone"] = info["features"].pop("extra")
        info.update(total_frames=99, splits={"train": "0:50"})

    edit_info(lerobot_set(tmp_path, rows=rows), make_stale)
    batch, warned = read_warned(tmp_path)
    assert_rows(batch, ROWS)
    assert batch.rewards.tolist() == batch.env_infos["extra"].tolist() == ROWS
    assert batch.observations["grid"].shape == (12, 2, 3)
    assert "\n" not in warned
    for text in ("action is float64", "(32, 48)", "'extra'", "no column gone", "is 99", "0:50"):
        assert text in warned


def test_a_channel_first_shape_is_not_stale(tmp_path):
    edit_info(lerobot_set(tmp_path), lambda x: x["features"][CAMERA].update(shape=[3, *SIZE]))
    assert_rows(gb.read(tmp_path), ROWS)


def test_columns_choose_and_spare_the_other_cameras(tmp_path):
    video_file(lerobot_set(tmp_path), 0).write_text(POINTER)
    batch = gb.read(tmp_path, columns={"observations": ["observation.state", "index"]})
    assert batch.observations[5].tolist() == [100, -100, 5]
    assert CAMERA not in batch.env_infos


def test_no_actions_or_ragged_ones_say_what_to_pass(tmp_path):
    for name, action in (("none", None), ("ragged", [[1.0], [1.0, 2.0]])):
        folder = lerobot_set(
            tmp_path / name, V2, [2], None, rows=lambda *_, a=action: {"action": a}
        )
        with pytest.raises(gb.StorageError, match=r'columns=\{"actions".*observation\.state'):
            gb.read(folder)
        assert read_warned(folder, columns={"actions": "index"})[0].actions.tolist() == [0, 1]


def test_rows_out_of_order_keep_their_images(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_rows, "_CACHE_BYTES", 1)
    edit_table(data_file(lerobot_set(tmp_path, camera="image"), 0), lambda rows: rows[::-1])
    batch, warned = read_warned(tmp_path)
    assert_rows(batch, ROWS)
    assert "out of order" in warned


def test_an_episode_in_two_files_is_refused(tmp_path):
    shutil.copy(data_file(lerobot_set(tmp_path, camera=None), 0), data_file(tmp_path, 2))
    with pytest.raises(gb.StorageError, match="episode_index 0 is in two places"):
        gb.read(tmp_path)


def test_a_column_whose_type_changes_names_the_file(tmp_path):
    lerobot_set(tmp_path, V2, camera=None, rows=lambda e, n: {"x": ["a"] * len(n) if e else n})
    with pytest.raises(gb.StorageError, match=r"episode_000001\.parquet.*Field x"):
        gb.read(tmp_path)


def test_a_files_name_wins_over_its_episode_index(tmp_path):
    lerobot_set(tmp_path, V2, rows=lambda _, n: {"episode_index": 0 * n})
    assert_rows(gb.read(tmp_path), ROWS)


def test_embedded_depth_images_keep_their_values(tmp_path):
    def rows(_, numbers):
        return {CAMERA: [png(np.full(SIZE, 300 * n, np.uint16)) for n in numbers]}

    depths = gb.read(lerobot_set(tmp_path, camera="image", rows=rows)).observations["images.top"]
    assert depths[:, 0, 0].tolist() == [[300 * n] for n in ROWS]


@pytest.mark.parametrize("depths", [np.uint16([1000, 1050, 65535]), np.float32([1, 1.05, 1e-3])])
def test_depths_in_tiff_images_keep_their_values(tmp_path, depths):
    rows = {CAMERA: [png(np.full(SIZE, depth), "TIFF") for depth in depths]}
    batch = gb.read(lerobot_set(tmp_path, V3, [3], "image", rows=lambda *_: rows))
    frames = batch.observations["images.top"]
    assert (frames.dtype, frames.shape) == (depths.dtype, (3, *SIZE, 1))
    assert (frames == depths[:, None, None, None]).all()


@pytest.mark.parametrize("use_log", [True, False])
@pytest.mark.parametrize(
    ("unit", "dtype", "scale"), [("mm", np.uint16, 1), ("m", np.float32, 1000)]
)
def test_depths_in_a_video_are_in_the_sets_unit(tmp_path, unit, dtype, scale, use_log):
    with gb.Dataset(depth_set(tmp_path, [1000, 1050, 1100], unit, use_log)) as dataset:
        frames = dataset[:].observations["images.top"]
    assert (frames.dtype, frames.shape) == (dtype, (3, 64, 72, 1))
    assert abs(frames * float(scale) - np.reshape([1000, 1050, 1100], (3, 1, 1, 1))).max() <= 1


def test_a_video_that_only_shows_depths_is_refused_unless_it_is_named(tmp_path):
    stated = {"video.is_depth_map": True, "video.pix_fmt": "yuv420p"}
    edit_info(lerobot_set(tmp_path), lambda x: x["features"][CAMERA].update(video_info=stated))
    with pytest.raises(gb.StorageError, match=r"depth map.*Name it in columns"):
        gb.read(tmp_path)
    assert numbers_in(gb.read(tmp_path, columns={"observations": CAMERA}).observations) == ROWS


def test_a_camera_is_not_left_out_for_an_episode_without_images(tmp_path):
    def rows(episode, n):
        return {} if episode else {CAMERA: [{"bytes": b"", "path": "a.png"}] * len(n)}

    with pytest.raises(gb.StorageError, match=f"Row 0 of {CAMERA} holds no image"):
        gb.read(lerobot_set(tmp_path, camera="image", rows=rows))


def test_images_that_are_only_file_names_are_left_out(tmp_path):
    rows = {CAMERA: pa.array([{"bytes": b"", "path": "../a.png"}])}
    batch, warned = read_warned(lerobot_set(tmp_path, V2, [1], "image", rows=lambda *_: rows))
    assert batch.observations.keys() == {"state"}
    assert f"{CAMERA} has no files or embedded images" in warned


# Absent files


@pytest.mark.parametrize("file", [data_file, video_file])
@pytest.mark.parametrize(("version", "left"), [(V2, {1: 3, 2: 4}), (V3, {2: 4})])
def test_episodes_whose_files_are_absent_are_refused_or_skipped(tmp_path, version, left, file):
    file(lerobot_set(tmp_path, version), 0, version).unlink()
    for open_it in (gb.read, gb.Dataset):
        with pytest.raises(
            gb.StorageError, match=r"of (the )?3 episodes.*index 0.*on_invalid='skip'"
        ):
            open_it(tmp_path)
    batch, warned = read_warned(tmp_path, on_invalid="skip")
    assert_rows(batch, row_numbers(left))
    assert "stale" not in warned


def test_episodes_that_only_the_total_declares_are_missed_too(tmp_path):
    with pytest.raises(gb.StorageError, match=r"3 of the 5 episodes.*on_invalid='skip'"):
        gb.read(lerobot_set(tmp_path, camera=None, total_episodes=5))


@pytest.mark.parametrize(
    ("name", "column", "field"),
    [
        ("observation.points", lambda n: [[1.0] * (i + 1) for i in range(len(n))], "observations"),
        ("next.reward", lambda n: [[1.0] * (i + 1) for i in range(len(n))], "rewards"),
        ("next.reward", lambda n: ["good"] * len(n), "rewards"),
        (CAMERA, lambda n: [{"bytes": b"GIF89a", "path": ""}] * len(n), "observations"),
    ],
)
def test_what_cannot_be_decoded_is_refused_or_left_out(tmp_path, name, column, field):
    camera = "image" if name == CAMERA else None
    lerobot_set(tmp_path, camera=camera, rows=lambda _, n: {name: column(n)})
    with pytest.raises(gb.StorageError, match=f"{name}.*on_invalid='skip'"):
        gb.read(tmp_path)
    batch, _ = read_warned(tmp_path, on_invalid="skip")
    assert (list(batch.observations), batch.num_steps) == (["state"], 12)
    assert "rewards" in batch.unknown
    assert read_warned(tmp_path, columns={field: "index"})[0].num_steps == 12


@pytest.mark.parametrize("source", [gb.read, gb.Dataset])
def test_a_reward_may_be_a_vector(tmp_path, source):
    lerobot_set(tmp_path, camera=None, rows=lambda _, n: {"next.reward": n[:, None] * [1.0, 2]})
    with warnings.catch_warnings(action="ignore", category=gb.DataWarning):
        found = source(tmp_path)
    assert found.env_spec.reward_shape == (2,)
    assert found.rewards[3:7].tolist() == [[3, 6], [4, 8], [100, 200], [101, 202]]


def test_a_camera_whose_videos_are_all_damaged_is_refused_or_left_out(tmp_path):
    video_file(lerobot_set(tmp_path, V2, [3]), 0, V2).write_bytes(bytes(100))
    with pytest.raises(gb.StorageError, match=r"episode_000000\.mp4.*on_invalid='skip'"):
        gb.read(tmp_path)
    assert list(read_warned(tmp_path, on_invalid="skip")[0].observations) == ["state"]


@pytest.mark.parametrize("version", [V2, V3])
@pytest.mark.parametrize(
    "stray",
    [{"note": ["a"]}, {"episode_index": [0], "action": ["a"]}, {"episode_index": [9]}, None],
)
def test_stray_files_are_reported_and_not_read(tmp_path, version, stray):
    path = data_file(lerobot_set(tmp_path, version), 7, version)
    if stray is None:
        path.write_text("not Parquet")
    else:
        pq.write_table(pa.table(stray), path)
    shutil.copy(path, path.with_name("backup.parquet"))
    batch, warned = read_warned(tmp_path)
    assert_rows(batch, ROWS)
    assert path.name in warned
    assert "backup.parquet" in warned


def test_a_file_that_the_metadata_misplaces_is_no_stray(tmp_path):
    lerobot_set(
        tmp_path, camera=None, rows=lambda e, n: {"index": n.astype("i4" if e > 1 else "i8")}
    )
    data_file(tmp_path, 1).rename(data_file(tmp_path, 5))
    assert read_warned(tmp_path)[0].actions[:, 0].tolist() == ROWS


def test_a_camera_with_no_files_is_left_out(tmp_path):
    shutil.rmtree(lerobot_set(tmp_path) / "videos")
    batch, warned = read_warned(tmp_path)
    assert (batch.num_steps, list(batch.observations)) == (12, ["state"])
    assert f"The camera {CAMERA} has no files" in warned


def test_episodes_that_the_metadata_lacks_are_read(tmp_path):
    (lerobot_set(tmp_path, V2) / "meta/episodes.jsonl").write_text('{"episode_index":0,"length":9}')
    batch, warned = read_warned(tmp_path)
    assert_rows(batch, ROWS)
    assert "lacks episode_index 1, 2; the length is wrong for episode_index 0" in warned


@pytest.mark.parametrize("version", [V2, V3])
def test_a_pointer_in_place_of_any_file_says_how_to_fetch_it(tmp_path, version):
    for path in filter(lambda path: path.is_file(), [*lerobot_set(tmp_path, version).rglob("*")]):
        data = path.read_bytes()
        path.write_text(POINTER)
        with pytest.raises(gb.StorageError, match=f"{path.name}: .*git lfs pull"):
            gb.read(tmp_path)
        path.write_bytes(data)


@pytest.mark.posix("symbolic links without a privilege")
def test_a_cache_of_links_is_ordinary(tmp_path):
    folder = lerobot_set(tmp_path / "snap[shot]")
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / str(number)))
    assert_rows(gb.read(folder), ROWS)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("../other/data/chunk-000/file-{file_index:03d}.parquet", "out of the folder"),
        ("OTHER/data/chunk-000/file-{file_index:03d}.parquet", "out of the folder"),
        ("data/{file_index.__class__}", "unknown field"),
        ("data/{}", "unknown field"),
        ("{file_index}" * 9, "over 8 fields"),
        ("*/*/*.parquet", "no data files"),
    ],
)
def test_a_template_stays_in_its_folder(tmp_path, template, message):
    template = template.replace("OTHER", str(lerobot_set(tmp_path / "other", camera=None)))
    with pytest.raises(gb.StorageError, match=message):
        gb.read(lerobot_set(tmp_path / "set", camera=None, data_path=template))


def test_a_cameras_name_stays_in_its_folder(tmp_path):
    edit_info(lerobot_set(tmp_path), lambda x: x["features"].update({"../..": {"dtype": "video"}}))
    with pytest.raises(gb.StorageError, match="out of the folder"):
        gb.read(tmp_path)


@pytest.mark.parametrize(
    ("info", "message"),
    [({"codebase_version": "v4.0"}, "version v4.0"), ({"fps": 0}, "fps must be a positive")],
)
def test_an_unusable_info_file_is_named(tmp_path, info, message):
    with pytest.raises(gb.StorageError, match=rf"info\.json.*{message}"):
        gb.read(lerobot_set(tmp_path, camera=None, **info))


# Rows and frames


@pytest.mark.parametrize("stamp", [lambda t: t + 0.1, lambda t: 1.15 * t, lambda t: t + 1.7e9])
def test_frames_go_by_row_where_the_counts_agree(tmp_path, stamp):
    lerobot_set(tmp_path, V2, [9], rows=lambda _, n: {"timestamp": stamp(n / 10)})
    assert shown(gb.read(tmp_path)) == list(range(9))
    assert findings(tmp_path)["timestamp-drift"].severity == "note"


@pytest.mark.parametrize(
    ("rate", "count", "expected"),
    [(30, 18, [0, 3, 6, 9, 12, 15]), (5, 3, [0, 0, 1, 1, 2, 2]), (10, 8, [0, 1, 2, 3, 4, 5])],
)
def test_frames_go_by_time_where_they_do_not(tmp_path, rate, count, expected):
    save_video(video_file(lerobot_set(tmp_path, V2, [6]), 0, V2), range(count), rate=rate)
    batch, warned = read_warned(tmp_path)
    assert shown(batch) == expected
    assert f"has {count} frames for 6 rows" in warned


def test_a_shared_video_at_another_rate(tmp_path):
    save_video(video_file(lerobot_set(tmp_path, V3, [3, 2]), 0), range(10), rate=20)
    assert shown(read_warned(tmp_path)[0]) == [0, 2, 4, 6, 8]


def test_a_shared_video_that_only_states_another_rate(tmp_path):
    save_video(video_file(lerobot_set(tmp_path), 0), ROWS[:8], rate=30)
    assert_rows(gb.read(tmp_path), ROWS)


def test_an_episode_that_was_deleted_from_the_rows_but_not_from_the_video(tmp_path):
    lerobot_set(tmp_path, V3, [5, 3], total_episodes=1, total_frames=3)
    edit_table(data_file(tmp_path, 0), lambda rows: rows[5:])
    edit_table(tmp_path / EPISODES, lambda episodes: episodes[1:])
    assert_rows(gb.read(tmp_path), [100, 101, 102])


@pytest.mark.parametrize("starts", ["absent", "zero", "nothing of the videos"])
def test_episodes_that_do_not_say_where_their_frames_start(tmp_path, starts):
    def change(table):
        end = "" if starts == "nothing of the videos" else "timestamp"
        names = [n for n in table.schema.names if n.startswith("videos/") and n.endswith(end)]
        table = table.drop_columns(names)
        return table.append_column(names[0], [[0.0] * 3]) if starts == "zero" else table

    edit_table(lerobot_set(tmp_path) / EPISODES, change)
    assert_rows(gb.read(tmp_path), ROWS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: save_video(path, [100, 101]), r"no frame .* episode 1 step 2 \(row 7\)"),
        (lambda path: save_video(path, range(3), size=(48, 48)), r"frames of \(48, 48\)"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"episode 1 step 0 \(row 5\)"),
    ],
)
def test_an_episode_with_a_short_or_damaged_video_is_refused_or_skipped(tmp_path, spoil, message):
    spoil(video_file(lerobot_set(tmp_path, V2), 1, V2))
    with pytest.raises(gb.StorageError, match=rf"episode_000001\.mp4.*{message}"):
        gb.read(tmp_path)
    assert_rows(read_warned(tmp_path, on_invalid="skip")[0], row_numbers({0: 5, 2: 4}))


def test_a_short_shared_video_does_not_lend_a_neighbours_frames(tmp_path):
    save_video(video_file(lerobot_set(tmp_path), 0), ROWS[:7])
    assert_rows(read_warned(tmp_path, on_invalid="skip")[0], row_numbers({0: 5, 2: 4}))


@pytest.mark.parametrize("counter", ["frame_index", "index"])
def test_a_run_is_cut_where_frames_are_missing(tmp_path, counter):
    steps = np.array([0, 1, 2, 50, 51, 52])
    columns = {"frame_index": None, counter: steps, "timestamp": np.float32(steps / 10)}
    with pytest.warns(gb.DataWarning, match="The run is cut there"):
        dataset = gb.Dataset(lerobot_set(tmp_path, V3, [6], rows=lambda *_: columns))
    assert dataset.lengths.tolist() == [3, 3]
    assert dataset[:].from_reset.tolist() == [True, False]
    assert dataset.episode_infos_by_episode["task"].tolist() == [TASKS[0]] * 2
    assert_rows(dataset[:], list(range(6)))
    windows = gb.WindowSampler(dataset, offsets={"actions": [0, 1]}, seed=0).sample(50)
    assert [2, 3] not in windows.actions[..., 0].tolist()


def test_a_frame_index_that_never_advances_cuts_nothing(tmp_path):
    lerobot_set(tmp_path, camera=None, rows=lambda _, n: {"frame_index": 0 * n})
    assert gb.read(tmp_path).lengths.tolist() == [5, 3, 4]


def test_frames_that_no_episode_claims_are_a_finding(tmp_path):
    save_video(video_file(lerobot_set(tmp_path, V3, [4, 3]), 0), range(10))
    found = findings(tmp_path)["unclaimed-frames"]
    assert found.severity == "warning"
    assert "file-000.mp4 has 10 frames, but its episodes claim 7" in found.message
    assert shown(read_warned(tmp_path)[0]) == list(range(7))


def test_uneven_timestamps_and_frame_numbers_are_findings(tmp_path):
    columns = {
        "timestamp": np.float32([0, 0.2, 0.4, 1.4, 1.6, 1.5]),
        "frame_index": np.array([0, 5, 6, 7, 8, 9]),
    }
    found = findings(lerobot_set(tmp_path, V2, [6], None, rows=lambda *_: columns))
    kinds = ("timestamp-gap", "timestamp-order", "step-gap")
    assert [found[kind].places[:, 1].tolist() for kind in kinds] == [[2], [4], [0]]
    assert "fps is 10, but the timestamps show 5 rows" in found["stale-metadata"].message


@pytest.mark.parametrize("version", [V2, V3])
def test_opening_reads_only_the_videos_headers(tmp_path, monkeypatch, version):
    lerobot_set(tmp_path, version)
    monkeypatch.delattr(video, "_Decoder")
    monkeypatch.delattr(video.Video, "timeline")
    with Reader(tmp_path) as reader:
        assert reader.env_spec.observation_space["images.top"].shape == (*SIZE, 3)


# Data sets that other people recorded


@pytest.mark.parametrize(
    ("name", "lengths", "actions", "rewards", "warnings"),
    [
        (
            "v20-gr00t",
            [416, 470, 470, 412, 328],
            -17347.7965,
            5,
            {"missing-files", "stale-metadata"},
        ),
        ("v21-cr5-part", [197, 215], 144.0989, 0, {"incomplete", "timestamp-gap"}),
        ("v30-rerun-novideo", [299, 300, 300], 2095.7728, 0, {"missing-files", "stale-metadata"}),
        ("derived-v30-video", [137, 145, 231], 339108, 0, set()),
        ("derived-v30-image", [137, 145, 231], 339108, 0, set()),
    ],
)
def test_real_sets(real_data, name, lengths, actions, rewards, warnings):
    path = real_data / "lerobot" / name
    with Reader(path) as reader:
        batch = Streamed(reader, "skip").read(slice(0, 1))
    assert {f.kind for f in reader.findings if f.severity != "note"} == warnings
    assert reader.metadata["fps"] == json.loads((path / "meta/info.json").read_text())["fps"]
    for file in sorted(path.rglob("*.mp4"))[:1]:
        (frames,) = (x for key, x in batch.observations.items() if key != "state")
        with av.open(str(file)) as container:
            for row, frame in zip(range(len(frames)), container.decode(video=0), strict=False):
                assert row % 17 or (frames[row] == frame.to_ndarray(format="rgb24")).all()
    batch, _ = read_warned(path, on_invalid="skip", columns={"observations": "observation.state"})
    assert batch.lengths.tolist() == lengths
    assert batch.actions.sum(dtype=float) == pytest.approx(actions, abs=1e-4)
    assert batch.rewards.sum() == rewards if rewards else "rewards" in batch.unknown
    assert "endings" in batch.unknown


def test_a_real_partial_download_is_refused(real_data):
    with pytest.raises(gb.StorageError, match=r"2 of the 81 episodes.*on_invalid='skip'"):
        gb.Dataset(real_data / "lerobot/v21-cr5-part")


# In place


@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_folder_is_sampled_in_place_and_closed(tmp_path, camera):
    with gb.Dataset(lerobot_set(tmp_path, camera=camera), unknown_ending="cut") as dataset:
        assert dataset[:] == gb.read(tmp_path, unknown_ending="cut")
        steps = gb.TransitionSampler(pickle.loads(pickle.dumps(dataset)), seed=0).sample(32)
        assert shown(steps) == steps.actions[:, 0].tolist()
        assert numbers_in(steps.next_observations["images.top"]) == [n + 1 for n in shown(steps)]
    del steps
    gc.collect()
    assert not [h for h in POOL._idle.values() if h.file.path.is_relative_to(tmp_path)]


def test_opening_a_dataset_decodes_no_frame(tmp_path, monkeypatch):
    gb.write(filmed_runs([2, 3]), tmp_path / "ours", format="lerobot", metadata={"fps": 5})
    monkeypatch.delattr(video, "_Decoder")
    for folder in (lerobot_set(tmp_path / "theirs"), tmp_path / "ours"):
        with gb.Dataset(folder) as dataset:
            gb.WindowSampler(dataset, offsets={"actions": [0, 1]}).sample(4)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_read_the_right_frames(torch, tmp_path, start):
    from garage_batches.torch import BatchDataset, to_numpy

    with gb.Dataset(lerobot_set(tmp_path)) as dataset:
        sampler = gb.TransitionSampler(dataset, seed=0)
        options = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
        sampler.sample(16)  # so that decoders are open at the fork
        loader = torch.utils.data.DataLoader(BatchDataset(sampler, 8), batch_size=None, **options)
        for steps in itertools.islice(loader, 6):
            for batch in (to_numpy(steps), sampler.sample(8)):
                assert shown(batch) == batch.actions[:, 0].tolist()


@pytest.mark.skipif(not hasattr(av.stream.Stream, "index_entries"), reason="PyAV shows no index")
def test_a_half_copied_video_is_refused_on_opening_and_can_be_skipped(tmp_path):
    path = video_file(lerobot_set(tmp_path, V2), 0, V2)
    save_video(path, row_numbers([5]), movflags="faststart")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(gb.StorageError, match="is cut short"):
        gb.Dataset(tmp_path)
    batch, _ = read_warned(tmp_path, on_invalid="skip")
    assert batch.lengths.tolist() == [3, 4]


def test_videos_that_no_metadata_places_are_not_passed_over(tmp_path):
    shutil.rmtree(lerobot_set(tmp_path) / "meta/episodes")
    with pytest.raises(gb.StorageError, match="meta/episodes places no stored episode"):
        gb.Dataset(tmp_path)
