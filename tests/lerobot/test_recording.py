"""lerobot loads and resumes what `DatasetWriter` records, and the reverse."""

import json

import numpy as np
import pytest

import garage_batches as gb
from tests.lerobot import reference
from tests.recording.demos import (
    SPEC,
    assert_holds,
    observation,
    open_writer,
    record,
    spec_of,
    step,
)
from tests.recording.kills import LENGTH, after_every_change, kill_while_recording

CAMERA = "observation.images.top"
SQUARE = spec_of((64, 64, 3))  # which AV1 takes in every version


def their_frame(demo, t, spec, features):
    frame = {f"observation.{key}": x for key, x in observation(demo, t, spec).items()}
    frame |= {"action": step(demo, t, spec)[0], "task": f"Task {demo % 2}."}
    extra = {"next.reward": np.float32([t / 2]), "next.success": np.array([t == 1])}
    extra |= dict.fromkeys(["next.done", "next.truncated"], np.array([False]))
    return frame | {name: x for name, x in extra.items() if name in features}


def resume(folder, demo, length, spec=SPEC):
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets import LeRobotDataset

    info = json.loads((folder / "meta/info.json").read_text("utf-8"))["features"][CAMERA]
    codec = "libsvtav1" if info.get("info", {}).get("video.codec") == "av1" else "h264"
    recording = LeRobotDataset.resume(
        "local/set", folder, rgb_encoder=RGBEncoderConfig(vcodec=codec)
    )
    for t in range(length):
        recording.add_frame(their_frame(demo, t, spec, recording.meta.features))
    recording.save_episode(parallel_encoding=False)
    recording.finalize()


def assert_loads(folder, lengths, spec=SPEC, *, exact=False, decoder="torchcodec"):
    """Every row, as lerobot gives it. `lengths` is by demonstration."""
    theirs = reference.load(folder, {"action": [0, 1]}, decoder=decoder)
    rows = [(i, demo, t) for i, (demo, length) in enumerate(lengths.items()) for t in range(length)]
    assert (len(theirs), theirs.num_episodes) == (len(rows), len(lengths))
    assert len(theirs.meta.episodes) == len(lengths)
    for index, (episode, demo, t) in enumerate(rows):
        item, following = theirs[index], min(t + 1, lengths[demo] - 1)
        assert [item[x] for x in ("index", "episode_index", "frame_index")] == [index, episode, t]
        assert item["action"].tolist() == [[demo, -t], [demo, -following]]
        assert item["task"] == f"Task {demo % 2}."
        wanted = observation(demo, t, spec)["images.top"].astype(float)
        assert abs(reference.as_bytes(item[CAMERA]) - wanted).mean() <= (0 if exact else 3)
    actions = np.array([[demo, -t] for _, demo, t in rows])
    for key in ("min", "max", "mean", "std"):
        wanted = getattr(actions, key)(0)
        np.testing.assert_allclose(theirs.meta.stats["action"][key], wanted, atol=1e-4)


@pytest.mark.parametrize("decoder", reference.DECODERS)
@pytest.mark.parametrize("compression", [None, "h264", "av1", "jpeg"])
def test_the_two_take_turns_in_a_folder_of_ours(tmp_path, compression, decoder):
    with open_writer(tmp_path, "lerobot", SQUARE, compression=compression) as writer:
        record(writer, 0, 5, infos={"private": 1})
        record(writer, 1, 1, "cut")
    assert_loads(tmp_path, {0: 5, 1: 1}, SQUARE, exact=not compression, decoder=decoder)
    resume(tmp_path, 2, 3, SQUARE)
    with gb.DatasetWriter(tmp_path, SQUARE, compression=compression) as writer:
        record(writer, 3, 4)
    assert_loads(tmp_path, {0: 5, 1: 1, 2: 3, 3: 4}, SQUARE, decoder=decoder)
    assert_holds(gb.Dataset(tmp_path)[[0, 1, 3]], {0: 5, 1: 1, 3: 4}, exact=not compression)


def their_folder(folder, kind, lengths):
    vector = {"dtype": "float32", "shape": (2,), "names": ["pan", "lift"]}
    features = {
        CAMERA: {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]},
        "observation.state": vector,
        "action": vector,
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    episodes = [[their_frame(x, t, SQUARE, features) for t in range(n)] for x, n in lengths.items()]
    return reference.record(folder, features, episodes, robot_type="arm")


@pytest.mark.parametrize("lengths", [{}, {0: 3, 1: 2}])
@pytest.mark.parametrize(("kind", "compression"), [("video", "av1"), ("image", None)])
def test_the_two_take_turns_in_a_folder_of_lerobots(tmp_path, kind, compression, lengths):
    from lerobot.datasets import dataset_tools

    folder = their_folder(tmp_path / "set", kind, lengths)
    if lengths and compression:
        with pytest.raises(gb.StorageError, match=r"are av1, so .* Pass compression='av1'"):
            gb.DatasetWriter(folder, SQUARE)
    with gb.DatasetWriter(folder, SQUARE, compression=compression) as writer:
        record(writer, 2, 4, infos={"next.success": True, "private": 1})
        record(writer, 3, 1, infos={"next.success": False})
    assert_loads(folder, lengths := lengths | {2: 4, 3: 1}, SQUARE)
    assert_holds(ours := gb.Dataset(folder)[-2:], {2: 4, 3: 1}, exact=not compression)
    assert (ours.unknown, ours.terminals.sum()) == (frozenset(), 2)
    assert ours.env_infos["next.success"].tolist() == [True] * 4 + [False]
    resume(folder, 4, 2, SQUARE)
    assert_loads(folder, lengths := lengths | {4: 2}, SQUARE)
    if 0 in lengths:
        sets = [reference.load(x) for x in (folder, their_folder(tmp_path / "other", kind, {5: 2}))]
        dataset_tools.merge_datasets(sets, "local/merged", tmp_path / "merged")
        assert_loads(tmp_path / "merged", lengths | {5: 2}, SQUARE)


def test_lerobot_deletes_an_episode_of_a_recording(tmp_path):
    from lerobot.datasets import dataset_tools

    with open_writer(tmp_path / "set", "lerobot", compression="h264") as writer:
        for demo in range(3):
            record(writer, demo, 2 + demo)
    dataset_tools.delete_episodes(reference.load(tmp_path / "set"), [1], tmp_path / "less")
    assert_loads(tmp_path / "less", {0: 2, 2: 4})


def assert_recovers(folder, stored, lengths):
    with open_writer(folder, "lerobot") as writer:
        assert len(writer) in (stored, stored + 1)
        found = dict(enumerate(lengths[: len(writer)]))
        record(writer, 50, 1)
    assert_loads(folder, found | {50: 1}, exact=True)
    resume(folder, 51, 2)
    assert_loads(folder, found | {50: 1, 51: 2})


def test_whatever_a_kill_leaves_is_continued_loaded_and_resumed(tmp_path):
    for folder, stored in after_every_change(tmp_path, "lerobot", [2, 3]):
        assert_recovers(folder, stored, [2, 3])


def test_with_no_writer_to_mend_it_lerobot_is_right_or_refuses(tmp_path):
    outcomes = set()
    for folder, stored in after_every_change(tmp_path, "lerobot", [2, 3]):
        if not stored:
            continue
        info = json.loads((folder / "meta/info.json").read_text("utf-8"))
        outcomes.add(outcome := info["codebase_version"] == "v3.0" and info["total_episodes"])
        if outcome:
            assert_loads(folder, found := dict(enumerate([2, 3][:outcome])), exact=True)
            resume(folder, 51, 2)
            assert_loads(folder, found | {51: 2})
            continue
        for use in (reference.load, lambda x: resume(x, 51, 2)):
            with pytest.raises(ValueError, match=r"Open it with garage_batches\.DatasetWriter"):
                use(folder)
    assert outcomes == {False, 1, 2}


@pytest.mark.parametrize("seconds", [0, 0.03, 0.11, 0.2])
def test_so_is_what_a_real_kill_leaves(tmp_path, seconds):
    stored = kill_while_recording(tmp_path, "lerobot", seconds)
    assert_recovers(tmp_path, stored, [LENGTH] * (stored + 1))
