"""Dropping, trimming, relabelling and merging LeRobot episodes, with the frames as stored."""

import shutil

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.files.containers import images, video
from tests.formats.lerobot_files import (
    EPISODES,
    edit_table,
    filmed_runs,
    lerobot_set,
    noisy_runs,
    numbers_in,
    row_numbers,
    save_video,
    video_file,
)
from tests.formats.test_lerobot_copies import columns_of, copied, opened
from tests.formats.test_lerobot_writer import meta, write

pq, av, _ = map(pytest.importorskip, ("pyarrow.parquet", "av", "PIL"))

SIZE = (64, 96)
_X265 = "log-level=none:pools=none:keyint=8"
CODINGS = {
    "B-frames": {},
    "open groups": {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "lerobot's h264": {"g": "2"},
    "lerobot's av1": {"codec": "libsvtav1", "g": "2", "preset": "12"},
    "hidden frames": {"codec": "libsvtav1", "g": "16", "preset": "12"},
    "hevc": {"codec": "libx265", "x265-params": _X265},
    "closed hevc": {"codec": "libx265", "x265-params": f"{_X265}:open-gop=0"},
    "bt709": {"colorspace": "bt709", "color_range": "pc"},
    "mpeg4": {"codec": "mpeg4", "bf": "2"},
}
"""By name, the options of `save_video`."""


def filmed_set(folder, lengths=(11, 26), **options):
    """Two episodes in a video that was encoded in one go, so the second starts at no key frame."""
    lerobot_set(folder, lengths=lengths)
    save_video(video_file(folder, 0), row_numbers(lengths), size=SIZE, **options)
    return folder


def packets_in(folder):
    found = []
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(str(path)) as container:
            found += [bytes(x) for x in container.demux(video=0) if x.size]
    return found


def frames_in(folder):
    """All that a player gets from the videos, even if it ignores what their headers hide."""
    found = []
    for path in sorted(folder.rglob("*.mp4")):
        with av.open(str(path), options={"ignore_editlist": "1"}) as container:
            found += [x.to_ndarray(format="rgb24") for x in container.decode(video=0)]
    return np.array(found)


def coding_in(folder):
    with av.open(str(video_file(folder, 0))) as container:
        context = container.streams.video[0].codec_context
        return context.name, context.pix_fmt


def count_copied(source, copy):
    """The packets of a copy that are its source's, perhaps after some headers."""
    originals = tuple(packets_in(source))
    return sum(packet.endswith(originals) for packet in packets_in(copy))


@pytest.fixture
def decoded(monkeypatch):
    """Has an entry for each frame that is decoded."""
    calls = []

    def counted(method):
        return lambda *arguments: calls.append(arguments) or method(*arguments)

    for owner, name in ((video._Decoder, "frame"), (images.Images, "_decode")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    return calls


def recorded(folder, compression):
    """A set as lerobot leaves it: episodes start on key frames, and have statistics."""
    batch, metadata = noisy_runs([5, 3, 4, 7], (*SIZE, 3)), {"fps": 10}
    gb.write(batch, folder, format="lerobot", metadata=metadata, compression=compression)
    shutil.rmtree(folder / "meta/garage_batches")
    return folder


EDITS = {
    "drop": (lambda x: x.select([0, 2, 3]), [0, 2, 3]),
    "shuffle": (lambda x: x.select([3, 1, 1, 0]), [3, 1, 1, 0]),
    "relabel": (lambda x: x.with_episode_infos(task=[*"abca"]), [0, 1, 2, 3]),
    "merge": (lambda x: gb.Dataset.concatenate(x, opened(x.path).select([1])), [0, 1, 2, 3, 1]),
}


@pytest.mark.parametrize("compression", [None, "h264", "av1", "jpeg"])
def test_edits_of_whole_episodes_decode_nothing(tmp_path, decoded, compression):
    source = recorded(tmp_path / "source", compression)
    frames = gb.read(source).observations["top"]
    rows, name = np.split(np.arange(19), [5, 8, 12]), "observation.top"
    for edit, (change, episodes) in EDITS.items():
        decoded.clear()
        gb.write(change(opened(source)), copy := tmp_path / edit, format="lerobot")
        assert not decoded
        kept = np.concatenate([rows[episode] for episode in episodes]).tolist()
        np.testing.assert_array_equal(gb.read(copy).observations["top"], frames[kept])
        assert meta(copy, "info")["features"] == meta(source, "info")["features"]
        before, after = (packets_in(x) or columns_of(x)[name] for x in (source, copy))
        assert after == [before[row] for row in kept]
        pixels, found = frames[kept] / 255, meta(copy, "stats")[name]
        assert found["count"] == [len(kept)]
        assert np.ravel(found["mean"]) == pytest.approx(pixels.mean((0, 1, 2)), abs=0.02)


def test_the_command_copies_whole_videos(tmp_path, decoded):
    source = recorded(tmp_path / "a", "h264")
    assert main(["convert", str(source), str(tmp_path / "b"), "--to", "lerobot"]) == 0
    assert not decoded
    before, after = (next(x.rglob("*.mp4")).read_bytes() for x in (source, tmp_path / "b"))
    assert before == after


def test_a_cameras_statistics_are_those_of_the_episodes_that_are_kept(tmp_path):
    batch = filmed_runs([2, 6, 3])
    levels = np.repeat(np.uint8([255, 51, 102]), batch.lengths)[:, None, None, None]
    seen = {"top": 0 * batch.observations["top"] + levels}
    batch = batch.evolve(observations=seen, last_observations=batch.last_observations)
    source = write(batch, tmp_path / "a")
    found = meta(copied(opened(source).select([1, 2]), tmp_path / "b"), "stats")["observation.top"]
    expected = {"min": 0.2, "max": 0.4, "mean": 0.8 / 3, "std": 0.2 * 2**0.5 / 3}
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], np.full((3, 1, 1), value), 1e-6)


def test_statistics_that_cannot_be_true_are_found_again(tmp_path):
    def flattened(table):
        name = "stats/observation.top/std"
        return table.drop(name).append_column(name, [[[[[0.0]]] * 3] * len(table)])

    edit_table((source := write(noisy_runs([3, 4]), tmp_path / "a")) / EPISODES, flattened)
    found = meta(copied(source, tmp_path / "b"), "stats")["observation.top"]
    assert np.ravel(found["std"]) == pytest.approx([12**-0.5] * 3, abs=0.02)


@pytest.mark.parametrize("coding", CODINGS)
def test_a_dropped_episode_is_gone_though_the_next_starts_at_no_key_frame(tmp_path, coding):
    source = filmed_set(tmp_path / "a", **CODINGS[coding])
    for episode, length in enumerate((11, 26)):
        copy = copied(opened(source).select([episode]), tmp_path / str(episode))
        assert numbers_in(frames_in(copy)) == row_numbers({episode: length})
        if coding != "mpeg4":  # which has no lossless mode
            assert coding_in(copy) == coding_in(source)
