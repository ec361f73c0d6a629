"""Dropping, trimming, relabelling and merging LeRobot episodes, with the frames as stored."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.cli import main
from garage_batches.files.containers import images, video, video_copy
from tests.formats.lerobot_files import (
    CAMERA,
    EPISODES,
    FPS,
    depth_set,
    edit_info,
    edit_table,
    filmed_runs,
    frames_of,
    lerobot_set,
    noisy_runs,
    numbers_in,
    png,
    row_numbers,
    save_video,
    video_file,
)
from tests.formats.test_lerobot_copies import REAL_SETS, columns_of, copied, opened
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
    save_video(video_file(folder, 0), row_numbers(lengths), size=SIZE, grain=63, **options)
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


@pytest.mark.parametrize(
    ("coding", "copies"),
    # Rows 3 to 8, and 14 to 33, are kept. Key frames are every 2, or else every 8 or 16.
    [("lerobot's av1", 5 + 20), ("lerobot's h264", 5 + 20), ("hidden frames", 1 + 16 + 1)],
)
def test_trimming_encodes_only_the_frames_beside_a_cut(tmp_path, coding, copies):
    source = filmed_set(tmp_path / "a", **CODINGS[coding])
    copy = copied(opened(source).crop([3, 3], [9, 23]), tmp_path / "b")
    assert numbers_in(frames_in(copy)) == [*range(3, 9), *range(103, 123)]
    assert count_copied(source, copy) == copies - (coding == "hidden frames")


def cut_at_random(tmp_path, coding, rounds):
    source, rng = opened(filmed_set(tmp_path / "a", **CODINGS[coding])), np.random.default_rng(0)
    for number in range(rounds):
        view = source.select(rng.integers(2, size=3))
        starts, stops = np.sort([rng.choice(n + 1, 2, replace=False) for n in view.lengths]).T
        view = view.crop(starts, stops).resample(10 / rng.choice([1, 1, 2, 3]), actions="first")
        copy = copied(view, tmp_path / str(number))
        frames = view[:].observations["images.top"]
        np.testing.assert_array_equal(frames_in(copy), frames)
        with gb.Dataset(copy) as dataset:  # each frame is also reached by seeking
            backwards = np.arange(len(frames))[::-1, None]
            column = dataset._table.steps["observations"]["images.top"]
            np.testing.assert_array_equal([column.take(x)[0] for x in backwards], frames[::-1])
        assert coding == "mpeg4" or coding_in(copy) == coding_in(source.path)
        if number < 2:  # a copy that has patches is cut again
            again = opened(copy).crop(view.lengths // 2)
            copied(again, tmp_path / f"{number} again")


def test_any_cut_is_exact(tmp_path):
    cut_at_random(tmp_path, "B-frames", 2)


@pytest.mark.slow
@pytest.mark.parametrize("coding", CODINGS)
def test_any_cut_of_any_video_is_exact(tmp_path, coding):
    cut_at_random(tmp_path, coding, 15)


def test_a_patch_that_is_not_exact_is_noticed(tmp_path, monkeypatch):
    lossy = ("libx264", {"qp": "40", "x264-params": "keyint=1:annexb=0"})
    monkeypatch.setitem(video_copy._PATCHES, "h264", lossy)
    copy = copied(opened(filmed_set(tmp_path / "a")).select([1]), tmp_path / "b")
    assert coding_in(copy) == ("h264", "gbrp")


def test_our_lossless_videos_are_trimmed(tmp_path):
    source = write(noisy_runs([6, 5]), tmp_path / "a")
    copy = copied(opened(source).crop(1, 4), tmp_path / "b")
    assert (len(packets_in(copy)), count_copied(source, copy)) == (6, 4)


@pytest.mark.parametrize("start", [0, 1])
def test_depths_stay_video(tmp_path, start):
    source = depth_set(tmp_path / "a", [1000, 1050, 1100, 1150])
    view = opened(source).crop(start, start + 3)
    gb.write(view, copy := tmp_path / "b", format="lerobot", compression="jpeg")
    assert gb.read(copy) == view[:]
    assert len(packets_in(copy)) == 3
    before, after = (meta(x, "info")["features"][CAMERA]["info"] for x in (source, copy))
    assert after.items() >= before.items()


def test_depths_of_sets_that_were_encoded_differently_stay_depths(tmp_path):
    first, second = (depth_set(tmp_path / name, [1000, 1100], "m") for name in "ab")
    edit_info(second, lambda x: x["features"][CAMERA]["info"].update({"video.g": 5}))
    copy = copied(gb.Dataset.concatenate(opened(first), opened(second)), tmp_path / "c")
    assert packets_in(copy) == packets_in(first) + packets_in(second)
    assert meta(copy, "info")["features"][CAMERA]["info"]["depth_unit"] == "m"


def test_a_video_that_is_replaced_meanwhile_is_refused(tmp_path):
    source = opened(filmed_set(tmp_path / "a"))
    save_video(video_file(tmp_path / "a", 0), range(37), size=SIZE)
    with pytest.raises(gb.StorageError, match="has changed"):
        gb.write(source, tmp_path / "b", format="lerobot")
    assert not (tmp_path / "b").exists()


def test_a_video_of_uneven_rate_gets_the_times_by_which_lerobot_looks(tmp_path):
    times = [0, 9, 21, 30, 41, 50]
    source = filmed_set(tmp_path / "a", (2, 4), rate=100, times=times)
    copy = copied(source, tmp_path / "b")
    assert packets_in(copy) == packets_in(source)
    with av.open(str(video_file(copy, 0))) as container:
        assert [x.time for x in container.decode(video=0)] == pytest.approx(np.arange(6) / 10)


def test_only_the_camera_that_an_edit_changes_is_encoded(tmp_path):
    batch = noisy_runs([4, 3])
    space = spaces.Dict(dict.fromkeys(("a", "b"), batch.env_spec.observation_space["top"]))
    batch = batch.evolve(
        env_spec=gb.EnvSpec(space, batch.env_spec.action_space),
        observations=dict.fromkeys(space, batch.observations["top"]),
        last_observations=dict.fromkeys(space, batch.last_observations["top"]),
    )
    gb.write(batch, tmp_path / "a", format="lerobot", metadata={"fps": 10}, compression="h264")
    view = opened(tmp_path / "a").map(observations={"a": lambda x: 255 - x}).rename({"b": "c"})
    copy = copied(view, tmp_path / "b")
    videos = copy / "videos/observation.c", tmp_path / "a/videos/observation.b"
    assert packets_in(videos[0]) == packets_in(videos[1])
    before, after = meta(tmp_path / "a", "info")["features"], meta(copy, "info")["features"]
    assert after["observation.c"] == before["observation.b"]
    assert after["observation.a"]["info"]["video.crf"] == 0


def test_compression_encodes_what_is_not_as_it_asks(tmp_path):
    source = opened(filmed_set(tmp_path / "a"))
    gb.write(source, tmp_path / "b", format="lerobot", compression="h264")
    gb.write(opened(tmp_path / "b"), tmp_path / "c", format="lerobot", compression="h264")
    assert count_copied(source.path, tmp_path / "b") == 0  # since it had few key frames
    assert packets_in(tmp_path / "c") == packets_in(tmp_path / "b")


def test_jpegs_of_our_format_are_copied(tmp_path):
    pytest.importorskip("simplejpeg")
    gb.save(filmed_runs([3, 2], channels_first=True), tmp_path / "a", compression="jpeg")
    copy = copied(opened(tmp_path / "a").with_metadata(fps=10), tmp_path / "b")
    records = b"".join(x.read_bytes() for x in (tmp_path / "a").rglob("*") if x.is_file())
    assert [row["bytes"] in records for row in columns_of(copy)["observation.top"]] == [True] * 5


def test_an_image_that_is_not_like_the_others_is_encoded_again(tmp_path):
    frames = frames_of([1, 2])
    rows = {CAMERA: [png(frames[0]), png(frames[1, ..., 0])]}
    source = lerobot_set(tmp_path / "a", "v3.0", [2], "image", rows=lambda *_: rows)
    copied(opened(source).select([0]).crop(1), tmp_path / "b")


@pytest.mark.parametrize(
    ("shape", "stated"),
    [((48, 64), (1, 1)), ((48, 64, 1), (1, 1, 1)), ((2, 48, 64), (2, 1, 1)), ((999, 3), (1, 3))],
)
def test_a_large_array_has_statistics_by_channel(tmp_path, shape, stated):
    batch, rng = filmed_runs([9, 21]), np.random.default_rng(0)
    depths = rng.integers(500, 1500, (30, *shape), np.uint16)
    depths.flat[777] = 9000
    found = meta(write(batch.evolve(env_infos={"depth": depths}), tmp_path), "stats")["depth"]
    assert (tmp_path / "meta/stats.json").stat().st_size < 10_000
    assert (np.shape(found["mean"]), np.max(found["max"]), found["count"]) == (stated, 9000, [30])
    np.testing.assert_allclose(found["mean"], 1000, 0.02)
    np.testing.assert_allclose(found["q10"], 600, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REAL_SETS if name.startswith("lerobot")])
def test_real_sets_are_dropped_from_and_trimmed(real_data, tmp_path, decoded, name):
    source = opened(real_data / name, **REAL_SETS[name])
    kept = source.select([len(source) - 1, 0])
    decoded.clear()
    gb.write(kept, tmp_path / "less", format="lerobot")
    # These two have false statistics of their frames, and v2.0 has none.
    is_sampled = name.startswith(("lerobot/derived", "lerobot/v20"))
    assert len(decoded) == 2 * 16 * is_sampled
    assert gb.read(tmp_path / "less") == kept[:]
    assert len(packets_in(tmp_path / "less")) == kept.num_steps * bool(packets_in(source.path))
    trimmed = kept.crop(5, kept.lengths - 7)
    copy = copied(trimmed, tmp_path / "trimmed")
    assert len(packets_in(copy)) == trimmed.num_steps * bool(packets_in(source.path))


def sounding_set(folder):
    """Each of the video's four seconds has its own pitch: 400, 800, 1,200 and 1,600 Hz."""
    filmed_set(folder, (FPS, 3 * FPS), g="2")
    times = np.arange(4 * 16000) / 16000
    waves = np.sin(2 * np.pi * 400 * (1 + times // 1) * times).astype(np.float32)[None] / 2
    silent = video_file(folder, 0).rename(folder / "silent.mp4")
    with av.open(str(silent)) as source, av.open(str(video_file(folder, 0)), "w") as container:
        pictures = container.add_stream_from_template(source.streams.video[0], opaque=True)
        track = container.add_stream("aac", 16000, layout="mono")
        for packet in (x for x in source.demux() if x.size):
            packet.stream = pictures
            container.mux(packet)
        frame = av.AudioFrame.from_ndarray(waves, "fltp", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*track.encode(frame), *track.encode()])
    silent.unlink()
    edit_info(folder, lambda x: x["features"][CAMERA].update(info={"has_audio": True}))
    return folder


def pitches_in(folder):
    """The time and the pitch of each packet of sound."""
    found = {}
    with av.open(str(video_file(folder, 0))) as container:
        for frame in container.decode(audio=0) if container.streams.audio else ():
            if (spectrum := abs(np.fft.rfft(frame.to_ndarray()[0], 16000))).max() > 50:
                found[frame.time] = round(spectrum.argmax() / 400) * 400
    return found


def test_sound_is_cut_with_the_frames(tmp_path):
    source = opened(sounding_set(tmp_path / "set"))
    copy = copied(source.crop([0, FPS], [FPS, 2 * FPS]).select([1, 0]), tmp_path / "copy")
    heard = pitches_in(copy)
    assert {*heard.values()} == {400, 1200}
    assert {x for time, x in heard.items() if time < 0.95} == {1200}
    assert {x for time, x in heard.items() if time > 1.05} == {400}  # as packets overlap
    assert 1.8 < max(heard) < 2


def test_a_copy_at_another_rate_says_that_it_has_no_sound(tmp_path):
    source = opened(sounding_set(tmp_path / "set"))
    copy = copied(source.resample(FPS / 2, actions="last"), tmp_path / "copy")
    assert pitches_in(copy) == {}
    assert meta(copy, "info")["features"][CAMERA]["info"]["has_audio"] is False
