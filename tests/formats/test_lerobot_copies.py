"""A LeRobot copy equals its source. tests/lerobot has lerobot's loader say the same."""

import pickle
import shutil
import warnings

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from tests.builders import MID, TERMINAL, TIMEOUT, runs
from tests.formats.files import endings, read_warned
from tests.formats.lerobot_files import (
    CAMERA,
    MODALITY,
    SIZE,
    TASKS,
    annotated_set,
    data_file,
    depth_set,
    edit_info,
    edit_table,
    language,
    lerobot_set,
    png,
)
from tests.formats.test_lerobot_writer import in_small_files, meta  # noqa: F401

pq, _, _ = map(pytest.importorskip, ("pyarrow.parquet", "av", "PIL"))

REAL_SETS = {
    "d3rlpy/cartpole_replay_old.h5": {},
    "d3rlpy/cartpole_v1.1.0.h5": {},
    "d4rl/door-v0_demos_clipped.hdf5": {"ends": "terminals"},
    "d4rl/flow-ring-v0-idm.hdf5": {},
    "d4rl/guda-physical/10_episodes.hdf5": {},
    "episode-npz/ivideogpt-door-lock": {},
    "imitation/cartpole_0_final.npz": {},
    "lerobot/derived-v30-image": {},
    "lerobot/derived-v30-video": {},
    "lerobot/v20-gr00t": {},
    "lerobot/v21-cr5-part": {"on_invalid": "skip"},
    "lerobot/v30-rerun-novideo": {},
    "maniskill/ms2-pickcube/trajectory.h5": {},
    "maniskill/ms3-pickcube/trajectory.h5": {},
    "minari/door-human-v2": {},
    "rlds/bridge": {},
    "robomimic/robosuite-lift/demo.hdf5": {},
    "sb2/expert_cartpole.npz": {},
    "zarr/pusht-v2": {},
}
"""The options that open each set that has valid runs, in a format that we read."""


def opened(path, **options):
    with warnings.catch_warnings(action="ignore", category=gb.DataWarning):
        return gb.Dataset(path, **options)


def copy_of_real_set(real_data, name, folder):
    """Write a few episodes, or the shortest of a set with a large camera, and return them."""
    source = opened(real_data / name, **REAL_SETS[name])
    is_large = name in ("lerobot/v20-gr00t", "lerobot/v21-cr5-part", "rlds/bridge")
    source = source.select([source.lengths.argmin()] if is_large else slice(3))
    gb.write(source, folder, format="lerobot", metadata={"fps": source.metadata.get("fps", 10)})
    return source


def copied(source, folder):
    source = source if isinstance(source, gb.Dataset) else opened(source)
    gb.write(source, folder, format="lerobot")
    assert gb.read(folder) == source[:]
    return folder


def columns_of(folder):
    tables = map(pq.ParquetFile, sorted(folder.glob("data/*/*.parquet")))
    rows = [row for table in tables for row in table.read().to_pylist()]
    return {name: [row[name] for row in rows] for name in rows[0]}


def texts_of(folder, name="task_index"):
    """By the format's own files."""
    tasks = pq.read_table(folder / "meta/tasks.parquet")["task"].to_pylist()
    return [tasks[number] for number in columns_of(folder)[name]]


def without_ours(folder):
    shutil.rmtree(folder / "meta/garage_batches")
    return folder


@pytest.mark.parametrize("name", REAL_SETS)
def test_a_copy_of_a_real_set_equals_it(real_data, tmp_path, name):
    for module in ("h5py", "zarr", "google_crc32c"):
        pytest.importorskip(module)
    source = copy_of_real_set(real_data, name, tmp_path)
    with gb.Dataset(tmp_path) as copy:
        assert (copy.env_spec, copy.unknown) == (source.env_spec, source.unknown)
        assert copy[:] == source[:]
        keys = source.metadata.keys() - {"codebase_version", "splits", "features"}
        assert {key: copy.metadata[key] for key in keys} == {
            key: source.metadata[key] for key in keys
        }
        stated = source.metadata["features"] if name.startswith("lerobot") else {}
        for key, feature in copy.metadata["features"].items():
            if key in stated:
                same = ("dtype", "shape", "names") if key != "timestamp" else ("shape",)
                assert [feature.get(x) for x in same] == [stated[key].get(x) for x in same]
            else:
                assert not stated or key == "frame_index"  # which lerobot requires


@pytest.mark.parametrize("camera", ["video", "image"])
def test_a_copy_has_its_sources_features_and_no_more(tmp_path, camera):
    splits, tools = {"train": "0:2", "test": "2:3"}, [{"type": "function"}]
    source = lerobot_set(tmp_path / "a", camera=camera, rows=language, splits=splits, tools=tools)
    edit_info(source, lambda info: info["features"]["action"].update(names=[*"xyz"]))
    copy = copied(copied(source, tmp_path / "b"), tmp_path / "c")
    before, after = meta(source, "info"), meta(copy, "info")
    after["features"][CAMERA].pop("info", None)
    for name in ("language_persistent", "language_events"):
        before["features"][name]["dtype"] = "language"
    for key in ("features", "splits", "tools", "robot_type", "fps"):
        assert after[key] == before[key]
    assert meta(copied(opened(source).select([2, 1, 0]), tmp_path / "d"), "info")["splits"] == {
        "train": "0:3"
    }


def test_messages_keep_their_moments_when_an_episode_loses_its_start(tmp_path):
    source = opened(lerobot_set(tmp_path / "a", camera=None, rows=language))
    rows = columns_of(copied(source.crop([2, 0, 3]), tmp_path / "b"))["language_persistent"]
    assert [row[-1]["timestamp"] for row in rows] == pytest.approx([0.3] * 3 + [0.5] * 3 + [0.2])


def test_names_without_prefixes_are_kept(tmp_path):
    def rows(_, n):
        absent = dict.fromkeys(("observation.state", "action"))
        return absent | {"state": n * 1.0, "actions": n * 2.0, "reward": n * 3.0}

    source = lerobot_set(tmp_path / "a", camera=None, rows=rows)
    assert columns_of(copied(source, tmp_path / "b")) == columns_of(source)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"done": [4, 102, 203]},
        {"done": [3, 4, 203]},
        {"truncated": [203]},
        {"done": [4], "truncated": [102]},
        {"terminated": [4], "truncated": [102]},
        {"done": [3, 4, 102], "terminated": [4], "truncated": [102]},
    ],
)
def test_a_copy_has_its_sources_flags_and_takes_the_same_arguments(tmp_path, flags):
    def rows(_, n):
        return {f"next.{key}": np.isin(n, at) for key, at in flags.items()}

    source = lerobot_set(tmp_path / "a", camera=None, rows=rows)
    copy = copied(source, tmp_path / "b")
    assert columns_of(copy) == columns_of(source)
    for options in (
        {"unknown_ending": "timeout"},
        {"max_episode_length": 5},
        {"columns": {"rewards": None}},
        {"missing_final": "drop", "unknown_ending": "timeout"},
    ):
        assert read_warned(copy, **options)[0] == read_warned(source, **options)[0]


@pytest.mark.parametrize("flags", [[], ["next.done"], ["next.terminated"]])
def test_trimming_adds_no_flags(tmp_path, flags):
    def rows(_, n):
        return dict.fromkeys(flags, np.isin(n, [4, 102, 203]))

    source = lerobot_set(tmp_path / "a", camera=None, rows=rows)
    for name, stops in {"all": 2, "some": [2, 3, 4]}.items():
        copy = copied(opened(source).crop(1, stops), tmp_path / name)
        assert columns_of(copy).keys() == columns_of(source).keys()


def test_columns_settle_a_copy_as_they_do_its_source(tmp_path):
    def rows(_, n):
        return {"won": n == 4, "late": n == 102}

    copy = copied(lerobot_set(tmp_path / "a", camera=None, rows=rows), tmp_path / "b")
    columns = {"rewards": "won", "terminals": "won", "timeouts": "late"}
    back = gb.read(copy, columns=columns)
    assert (endings(back), back.total_rewards.tolist()) == ([TERMINAL, TIMEOUT, MID], [1, 0, 0])
    edit_table(data_file(copy, 0), lambda table: table.append_column("next.reward", [[2.0] * 12]))
    assert read_warned(copy)[0].total_rewards.tolist() == [10, 6, 8]


def test_numbers_that_are_only_named_like_annotations_gain_no_text(tmp_path):
    batch = runs([[1, 2]], [MID]).evolve(env_infos={"annotation.score": np.zeros(1, int)})
    gb.write(batch, tmp_path, format="lerobot", metadata={"fps": 1})
    assert gb.read(tmp_path) == batch


def test_settled_endings_and_rewards_are_stated(tmp_path):
    source = opened(lerobot_set(tmp_path / "a", camera=None), max_episode_length=5)
    copy = without_ours(copied(source.with_rewards(np.ones(12)), tmp_path / "b"))
    assert endings(back := gb.read(copy)) == [TIMEOUT, TERMINAL, TERMINAL]
    assert back.total_rewards.tolist() == [5, 3, 4]


@pytest.mark.usefixtures("in_small_files")
def test_what_is_unknown_of_one_episode_is_not_stated_for_any(tmp_path):
    def rows(_, n):
        return {
            "next.reward": n * 1.0,
            "next.done": np.isin(n, [4, 102]),
            "next.truncated": n == 102,
        }

    known = opened(lerobot_set(tmp_path / "a", camera=None, rows=rows))
    both = gb.Dataset.concatenate(known, opened(lerobot_set(tmp_path / "b", camera=None)))
    gb.save(both[:], tmp_path / "saved")
    # The command finds out only at the fourth run.
    assert (
        main(
            [
                "convert",
                str(tmp_path / "saved"),
                str(tmp_path / "c"),
                "--to",
                "lerobot",
                "--fps",
                "5",
            ]
        )
        == 0
    )
    for copy in (tmp_path / "c", copied(both, tmp_path / "d")):
        assert not [name for name in columns_of(copy) if name.startswith("next.")]
        back = gb.read(copy)
        assert endings(back[:3]) == [TERMINAL, TIMEOUT, MID]
        assert back[:3].total_rewards.tolist() == [10, 303, 806]
        assert back[3:].unknown == {"endings", "rewards", "final_observations"}
        assert gb.read(without_ours(copy))[0].unknown == back[3:].unknown


def test_cut_runs_stay_cut_without_our_subfolder(tmp_path):
    gb.write(runs([[1, 2]], [MID]), tmp_path, format="lerobot", metadata={"fps": 1})
    assert endings(gb.read(without_ours(tmp_path))) == [MID]


@pytest.mark.parametrize("through", ["a Dataset", "a batch", "our format"])
def test_annotations_keep_their_numbers_and_their_meaning(tmp_path, through):
    source = annotated_set(tmp_path / "a", ["wipe", "valid", "pick", "pour"], [3, 0, 2])
    if through == "a batch":
        gb.write(gb.read(source), tmp_path / "b", format="lerobot", metadata={"fps": 10})
    else:
        if through == "our format":
            assert main(["convert", str(source), str(tmp_path / "saved")]) == 0
        copied(tmp_path / "saved" if through == "our format" else source, tmp_path / "b")
        assert meta(tmp_path / "b", "modality") == MODALITY
    assert columns_of(tmp_path / "b") == columns_of(source)
    assert texts_of(tmp_path / "b", "annotation.task")[::2] == ["pour", "wipe", "pick"]
    assert texts_of(tmp_path / "b", "annotation.validity") == ["valid"] * 6


def test_annotations_of_joined_sets_keep_their_meaning(tmp_path):
    first = opened(annotated_set(tmp_path / "a", ["wipe", "valid", "unused", "pick"], [3, 0]))
    second = opened(annotated_set(tmp_path / "b", ["valid", "pour", "wipe"], [1, 2]))
    gb.write(gb.Dataset.concatenate(first, second), copy := tmp_path / "c", format="lerobot")
    expected = np.repeat(["pick", "wipe", "pour", "wipe"], 2).tolist()
    assert texts_of(copy, "annotation.task") == texts_of(copy) == expected
    assert gb.read(copy).env_infos["annotation.task.text"].tolist() == expected
    assert texts_of(copy, "annotation.validity") == ["valid"] * 8


def test_tasks_by_step_joined_with_tasks_by_episode(tmp_path):
    changing = lerobot_set(
        tmp_path / "a", "v2.1", [3], None, rows=lambda _, n: {"task_index": n // 2}
    )
    steady = lerobot_set(tmp_path / "b", "v2.1", [1, 2], None)
    both = gb.Dataset.concatenate(opened(changing), opened(steady), fill_missing=True)
    copy = copied(both, tmp_path / "c")
    assert texts_of(copy) == [TASKS[i] for i in (0, 0, 1, 0, 1, 1)]
    assert columns_of(copy).keys() == columns_of(steady).keys()
    newer = opened(lerobot_set(tmp_path / "newer", "v3.0", [1, 2], None))
    both = gb.Dataset.concatenate(opened(changing), newer, fill_missing=True)
    relabelled = pickle.loads(pickle.dumps(both.with_episode_infos(task=["A", "B", "C"])))
    assert texts_of(copied(relabelled, tmp_path / "d")) == [*"AAABCC"]


@pytest.mark.parametrize("unit", ["mm", "m"])
@pytest.mark.parametrize("compression", [None, "jpeg", "h264"])
def test_decoded_depths_stay_exact_and_keep_their_unit(tmp_path, unit, compression):
    source = opened(depth_set(tmp_path / "a", [1000, 1050, 1100], unit))
    options = {"metadata": source.metadata, "compression": compression}
    gb.write(source[:], tmp_path / "b", format="lerobot", **options)
    assert gb.read(tmp_path / "b") == source[:]
    feature = meta(tmp_path / "b", "info")["features"][CAMERA]
    assert (feature["dtype"], feature["info"]) == (
        "image",
        {"is_depth_map": True, "depth_unit": unit},
    )
    mean = meta(tmp_path / "b", "stats")[CAMERA]["mean"]
    np.testing.assert_allclose(mean, [[[1050 if unit == "mm" else 1.05]]], 1e-3)


@pytest.mark.parametrize("shape", [SIZE, (*SIZE, 4), (5, 5, 3)])
def test_images_of_any_mode_stay_images(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    rows = {CAMERA: list(map(png, pixels))}
    copy = copied(
        lerobot_set(tmp_path / "a", "v3.0", [2], "image", rows=lambda *_: rows), tmp_path / "b"
    )
    assert meta(copy, "info")["features"][CAMERA]["dtype"] == "image"
