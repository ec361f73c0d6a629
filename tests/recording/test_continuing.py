"""Continuing a LeRobot folder, whoever wrote it, or refusing to."""

import json
import pickle
import shutil

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.recording.demos import (
    SPEC,
    assert_holds,
    observation,
    open_writer,
    record,
    spec_of,
    step,
)

pq = pytest.importorskip("pyarrow.parquet")


def read_json(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text("utf-8"))


def edit_info(folder, **entries):
    (folder / "meta/info.json").write_text(json.dumps(read_json(folder) | entries), "utf-8")


def files_in(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name[0] != "."}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with open_writer(folder := tmp_path_factory.mktemp("recorded"), "lerobot") as writer:
        record(writer, 0, 2)
        record(writer, 1, 3)
    return folder


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "set")


def test_the_format_and_the_rate_are_the_folders(folder):
    features = read_json(folder)["features"]
    with gb.DatasetWriter(folder, SPEC, metadata={"robot_type": "arm", "lab": 3}) as writer:
        assert (len(writer), writer.num_steps) == (2, 5)
        with pytest.raises(gb.StorageError, match="in use by another writer"):
            gb.DatasetWriter(folder, SPEC)
        record(writer, 2, 4, infos={"new": 1.5})
    assert_holds(runs := gb.read(folder), {0: 2, 1: 3, 2: 4})
    assert runs.env_infos["_new"].tolist() == [False] * 5 + [True] * 4
    info = read_json(folder)
    assert (info["features"], info["splits"], info["total_tasks"]) == (
        features,
        {"train": "0:3"},
        2,
    )
    assert [gb.Dataset(folder).metadata[x] for x in ("fps", "robot_type", "lab")] == [10, "arm", 3]
    statistics = read_json(folder, "stats")
    for name, x in (("action", runs.actions), ("observation.state", runs.observations["state"])):
        for key in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(statistics[name][key], getattr(x, key)(0), 1e-6)
    camera, pixels = statistics["observation.images.top"], runs.observations["images.top"] / 255
    assert camera["count"] == [9]
    np.testing.assert_allclose(np.ravel(camera["mean"]), pixels.mean(), atol=1e-3)


def test_a_whole_rate_is_an_integer_as_lerobots_encoder_needs(tmp_path):
    with open_writer(tmp_path, "lerobot", metadata={"fps": 10.0}) as writer:
        record(writer, 0, 1)
    assert repr(read_json(tmp_path)["fps"]) == "10"


def test_quantiles_are_of_all_that_one_writer_records(recorded):
    assert read_json(recorded, "stats")["action"]["q50"] == [1, -1]  # of 0 0 1 1 1, and 0 0 1 1 2


def test_quantiles_are_of_the_earlier_writers_rows_too(folder):
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 50, 4)
    rows = [(demo, -t) for demo, length in ((0, 2), (1, 3), (50, 4)) for t in range(length)]
    found = read_json(folder, "stats")["action"]
    for key in ("q01", "q10", "q50", "q90", "q99"):
        np.testing.assert_allclose(found[key], np.quantile(rows, int(key[1:]) / 100, axis=0))
    assert found["count"] == [9]


def test_a_feature_too_large_to_read_again_has_its_quantiles_averaged(folder, monkeypatch):
    monkeypatch.setattr("garage_batches.formats.lerobot.continuing._MOST_MEASURED", 9)
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 51, 5)
    assert read_json(folder, "stats")["action"]["q50"] == [26, -1.5]  # of [1, -1] and [51, -2]


def test_a_folder_that_was_written_whole_goes_on_with_its_features(tmp_path):
    with open_writer(tmp_path / "ours", "dataset") as writer:
        record(writer, 0, 2, infos={"grip": 1, "rare": {"x": 2.0}})
        record(writer, 1, 1, infos={"grip": 1})
    gb.write(
        gb.load(tmp_path / "ours"),
        folder := tmp_path / "set",
        format="lerobot",
        metadata={"fps": 5},
    )
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 2, 1, infos={"grip": 3.0})
        record(writer, 3, 1, "open", {"grip": 4, "rare": {"x": 5}})
        for infos, problem in [
            (None, "is missing"),
            ({"grip": 0.5}, "has other values"),
            ({"grip": "a"}, "has other values"),
            ({"grip": [1, 2]}, r"has the shape \(2,\)"),
        ]:
            with pytest.raises(gb.BatchError, match=rf"needs env_infos\['grip'\].*It {problem}"):
                writer.add(*step(3, 1), infos)
    assert_holds(runs := gb.read(folder), {0: 2, 1: 1, 2: 1, 3: 1})
    assert runs.env_infos["grip"].tolist() == [1, 1, 1, 3, 4]
    assert runs.env_infos["rare"]["x"].tolist() == [2, 2, 0, 0, 5]
    assert runs.env_infos["_rare"].tolist() == [True, True, False, False, True]


def test_the_metadata_names_joints_and_declares_features(tmp_path):
    depth = {"dtype": "image", "shape": [48, 64, 1], "info": {"is_depth_map": True}}
    features = {
        "action": {"names": ["pan", "lift"]},
        "next.success": {"dtype": "bool", "shape": [1], "names": None},
        "observation.depth": depth,
    }
    spec = gb.EnvSpec(
        spaces.Dict(depth=spaces.Box(0, 9, (48, 64, 1), np.uint16)), SPEC.action_space
    )
    frames = np.random.default_rng(0).integers(10, size=(2, 48, 64, 1))
    with open_writer(tmp_path, "lerobot", spec, metadata={"features": features}) as writer:
        writer.start({"depth": frames[0]})
        writer.add([0, 0], {"depth": frames[1]}, 0, True, False, {"next.success": 1, "other": 2})
    found = gb.Dataset(tmp_path).metadata["features"]
    assert found == read_json(tmp_path)["features"]
    assert (found["action"]["names"], found["observation.depth"]["dtype"]) == (
        ["pan", "lift"],
        "image",
    )
    assert "other" not in found
    assert pq.read_table(next(tmp_path.glob("data/*/*")))["next.success"].to_pylist() == [True]
    runs = gb.read(tmp_path)
    assert (runs.observations["depth"] == frames[:1]).all()
    assert (runs.last_observations["depth"] == frames[1:]).all()
    assert runs.env_infos["other"].tolist() == [2]


def test_an_info_that_could_not_be_read_with_the_others_is_refused(folder):
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 2, 1, infos={"x": 1})
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 3, 1, infos={"x": 0.5})
    for value in ("text", [1, 2], {"y": 1}, 2**60 + 1):
        with gb.DatasetWriter(folder, SPEC) as writer:
            with pytest.raises(gb.StorageError, match=r"The info x(\.y)? has another type"):
                record(writer, 4, 1, infos={"x": value})
            writer.discard()
    assert gb.read(folder).env_infos["x"].tolist()[-2:] == [1, 0.5]


def test_what_is_unknown_is_never_stored_as_known(folder, tmp_path):
    shutil.rmtree((bare := shutil.copytree(folder, tmp_path / "bare")) / "meta/garage_batches")
    for path in bare.glob("data/*/*"):
        table = pq.read_table(path)
        pq.write_table(table.select([x for x in table.schema.names if "next." not in x]), path)
    features = read_json(bare)["features"]
    edit_info(bare, features={name: x for name, x in features.items() if "next." not in name})
    runs = gb.read(bare, env_spec=SPEC)
    assert {"rewards", "endings"} <= runs.unknown
    with gb.DatasetWriter(folder, SPEC) as writer, pytest.raises(gb.BatchError, match="Adding it"):
        writer.append(runs)
    with open_writer(tmp_path / "new", "lerobot") as writer:
        writer.append(runs)
        record(writer, 2, 2)
    assert not any(name.startswith("next.") for name in read_json(tmp_path / "new")["features"])
    dataset = gb.Dataset(tmp_path / "new")
    assert dataset[:2].unknown == runs.unknown
    assert_holds(dataset[2:], {2: 2})


def foreign(folder):
    shutil.rmtree(folder / "meta/garage_batches")


def stray_data(folder):
    shutil.copy(
        folder / "data/chunk-000/file-001.parquet", folder / "data/chunk-000/file-002.parquet"
    )


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (None, {"metadata": {"fps": 30}}, "has 10 fps, not 30"),
        (
            None,
            {"compression": "h264"},
            "are exact, so new ones must be too. Pass compression=None",
        ),
        (None, {"compression": "jpeg"}, r"as image\[48, 64, 3\], but .* has video"),
        (None, {"compression": "zstd"}, "compression must be"),
        (None, {"format": "lerobot", "overwrite": True}, "overwrite is for our own format"),
        (None, {"env_spec": spec_of((48, 48, 3))}, "can hold only one spec"),
        (foreign, {"env_spec": spec_of((48, 48, 3))}, r"as video\[48, 48, 3\], but"),
        (foreign, {"env_spec": spec_of(cameras=())}, "not the feature observation.images.top"),
        (foreign, {"env_spec": spec_of(cameras=("top", "arm"))}, "has nothing under that name"),
        (lambda x: edit_info(x, total_episodes=3), {}, "does not list just those"),
        (lambda x: edit_info(x, codebase_version="v2.1"), {}, "earlier layout"),
        (lambda x: edit_info(x, data_path="{file_index}.parquet"), {}, "not lerobot's usual"),
        (lambda x: next(x.rglob("*.mp4")).unlink(), {}, "files in videos/.* are not those"),
        (lambda x: next(x.rglob("runs-*")).unlink(), {}, "runs-001.parquet"),
        (stray_data, {}, "files in data are not those"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_at_once(folder, damage, options, message):
    if damage:
        damage(folder)
    before = files_in(folder)
    with pytest.raises((gb.StorageError, ValueError), match=message):
        gb.DatasetWriter(folder, **{"env_spec": SPEC, **options})
    assert files_in(folder) == before


def test_a_new_folder_is_refused_before_it_is_made(tmp_path):
    vectors = gb.EnvSpec(SPEC.observation_space, SPEC.action_space, reward_shape=(2,))
    with pytest.raises(ValueError, match="needs the steps a second"):
        gb.DatasetWriter(tmp_path / "new", SPEC, format="lerobot")
    with pytest.raises(gb.StorageError, match="one reward for each step"):
        open_writer(tmp_path / "new", "lerobot", vectors)
    with pytest.raises(ValueError, match="'h264' is for LeRobot"):
        gb.DatasetWriter(tmp_path / "new", SPEC, compression="h264")
    for features in ({"x": {"dtype": "no", "shape": [1]}}, {"x": {"dtype": "bool"}}):
        with pytest.raises(gb.StorageError, match="The feature x needs a dtype and a shape"):
            open_writer(tmp_path / "new", "lerobot", metadata={"features": features})
    assert not (tmp_path / "new").exists()
    open_writer(tmp_path, "dataset").close()
    with pytest.raises(gb.StorageError, match="neither empty nor a LeRobot folder"):
        open_writer(tmp_path, "lerobot")


def test_a_recording_can_be_edited_and_copied(folder, tmp_path):
    with gb.DatasetWriter(folder, SPEC) as writer:
        writer.start(observation(2, 0), {"task": "Task 0.", "seed": 5})
        writer.add(*step(2, 0))
    gb.write(gb.Dataset(folder).select([2, 0]), tmp_path / "copy", format="lerobot")
    with gb.DatasetWriter(tmp_path / "copy", SPEC) as writer:
        record(writer, 3, 1)
    assert_holds(gb.read(tmp_path / "copy"), {2: 1, 0: 2, 3: 1})


@pytest.mark.parametrize(("name", "compression"), [("video", "av1"), ("image", None)])
def test_a_real_set_goes_on(tmp_path, real_data, name, compression):
    folder = shutil.copytree(real_data / f"lerobot/derived-v30-{name}", tmp_path / "set")
    before, features = gb.read(folder), read_json(folder)["features"]
    seen = {key: x[0] for key, x in before.observations.items()}
    infos = {key: x[0] for key, x in before.env_infos.items() if "index" not in key}
    with gb.DatasetWriter(folder, before.env_spec, compression=compression) as writer:
        writer.start(seen, {"task": "New."})
        writer.add(before.actions[0], seen, 2, True, False, infos)
    assert read_json(folder)["features"] == features
    after = gb.read(folder)
    for key, x in before.observations.items():
        np.testing.assert_array_equal(after.observations[key][:-1], x)
    assert (after[-1:].unknown, after[-1:].rewards.tolist()) == (frozenset(), [2])
    assert after[:-1].unknown == before.unknown
    assert after[:-1].env_infos.keys() == before.env_infos.keys()
    for key, x in before.env_infos.items():
        np.testing.assert_array_equal(after.env_infos[key][:-1], x)


def test_lerobots_episodes_read_as_before_once_the_folder_goes_on(folder, tmp_path):
    foreign(folder)
    table = pq.read_table(path := folder / "data/chunk-000/file-001.parquet")
    early = table.schema.get_field_index("next.done"), "next.done", [[False, True, True]]
    pq.write_table(table.set_column(*early), path)
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 2, 2)
        with pytest.raises(gb.StorageError, match=r"The info info\.index has another type"):
            record(writer, 3, 1, infos={"index": "text"})
        writer.discard()
    infos = gb.read(folder).env_infos
    np.testing.assert_allclose(infos["timestamp"], [0, 0.1, 0, 0.1, 0.2, 0, 0.1])
    assert infos["episode_index"].tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert infos["next.done"][:5].tolist() == [False, True, False, True, True]

    gb.write(gb.Dataset(folder).select([1, 2]), copy := tmp_path / "copy", format="lerobot")
    with gb.DatasetWriter(copy, SPEC) as writer:
        record(writer, 3, 1)
    assert read_json(copy)["features"].keys() == read_json(folder)["features"].keys()
    infos = gb.read(copy).env_infos
    assert infos["frame_index"].tolist() == [0, 1, 2, 0, 1, 0]
    assert "_frame_index" not in infos


def test_infos_that_were_recorded_beside_the_features_stay_there_in_a_copy(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 2, 1, infos={"grip": {"force": 1.5}})
        writer.start(observation(3, 0), {"task": "Task 1."})
        writer.add(*step(3, 0), agent_infos={"value": 2})
    joined = gb.Dataset.concatenate(gb.Dataset(other), gb.Dataset(folder), fill_missing=True)
    gb.write(joined, tmp_path / "copy", format="lerobot")
    assert read_json(tmp_path / "copy")["features"] == read_json(folder)["features"]
    copy = gb.Dataset(tmp_path / "copy")
    assert copy[:] == joined[:]

    copy = copy.with_agent_infos(progress=np.zeros(copy.num_steps))
    gb.write(copy, tmp_path / "more", format="lerobot")
    added = read_json(tmp_path / "more")["features"].keys() - read_json(folder)["features"].keys()
    assert added == {"agent_infos.progress"}


def test_lerobots_task_stays_an_info_if_the_metadata_gives_the_same(tmp_path):
    with open_writer(tmp_path, "lerobot") as writer:
        record(writer, 0, 1)
    foreign(tmp_path)
    with gb.DatasetWriter(tmp_path, SPEC, metadata={"task": "Task 0."}) as writer:
        writer.start(observation(0, 0))
        writer.add(*step(0, 0))
    assert gb.read(tmp_path).episode_infos_by_episode["task"].tolist() == ["Task 0."] * 2


def test_a_join_keeps_tasks_that_were_given_in_the_metadata(folder, tmp_path):
    for task in ("Push.", "Pull."):
        with open_writer(tmp_path / task[:-1], "lerobot", metadata={"task": task}) as writer:
            writer.start(observation(0, 0))
            writer.add(*step(0, 0))
    push, pull, named = map(gb.Dataset, (tmp_path / "Push", tmp_path / "Pull", folder))
    assert gb.Dataset.concatenate(push, push).metadata["task"] == "Push."
    for other, tasks in ((pull, ["Pull."]), (named, ["Task 0.", "Task 1."])):
        joined = pickle.loads(pickle.dumps(gb.Dataset.concatenate(push, other)))
        gb.write(joined, copy := tmp_path / str(len(tasks)), format="lerobot")
        listed = pq.read_table(next(copy.glob("meta/episodes/*/*")))["tasks"].to_pylist()
        assert listed == [[task] for task in ("Push.", *tasks)]


def test_statistics_of_the_new_episodes_do_not_pass_for_the_folders(folder):
    statistics = read_json(folder, "stats")
    del statistics["action"]
    (folder / "meta/stats.json").write_text(json.dumps(statistics), "utf-8")
    with gb.DatasetWriter(folder, SPEC) as writer:
        record(writer, 2, 1)
        record(writer, 3, 1)
    assert read_json(folder, "stats").keys() == statistics.keys()
    assert read_json(folder, "stats")["observation.state"]["count"] == [7]


def test_an_info_that_has_no_column_is_refused_before_the_episode_is_over(folder):
    with gb.DatasetWriter(folder, SPEC) as writer:
        with pytest.raises(gb.BatchError, match=r"episode_infos\['day'\] is neither"):
            writer.start(observation(2, 0), {"day": np.datetime64("2020-01-01")})
        record(writer, 2, 1, "open")
        with pytest.raises(gb.BatchError, match=r"env_infos\['a'\]\['b'\] is neither"):
            writer.add(*step(2, 1), {"a": {"b": b"raw"}})
    assert_holds(gb.read(folder), {0: 2, 1: 3, 2: 1})
