"""The column of video frames: the right frame or an error, however it is asked."""

import os
import re
import sys
from fractions import Fraction

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.files import pool
from garage_batches.files.containers import video, video_encoder
from garage_batches.files.file import File
from tests.formats.lerobot_files import SIZE, frames_of, numbers_in, save_video

av = pytest.importorskip("av")


def column_of(*paths, count=40):
    """So many frames of each file."""
    videos, frames = (
        [video.Video(File(path)) for path in paths],
        np.tile(np.arange(count), len(paths)),
    )
    return video.VideoColumn(videos, np.arange(len(paths)).repeat(count), frames, videos[0].size)


def open_files(folder):
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return sum(link.startswith(str(folder)) for link in links)


@pytest.fixture
def column(tmp_path):
    return column_of(*(save_video(tmp_path / f"{i}.mp4", range(i, i + 40)) for i in (0, 40)))


@pytest.fixture
def work(monkeypatch):
    """The number of frames that are decoded, and of seeks."""
    counts = {"frames": 0, "seeks": 0}

    class Counted:
        def __init__(self, container):
            self.streams, self.close, self._container = (
                container.streams,
                container.close,
                container,
            )

        def seek(self, *args, **options):
            counts["seeks"] += 1
            self._container.seek(*args, **options)

        def decode(self, stream):
            for frame in self._container.decode(stream):
                counts["frames"] += 1
                yield frame

    real = video.Video.open

    def counted(self, *, decoding):
        return Counted(real(self, decoding=True)) if decoding else real(self, decoding=False)

    monkeypatch.setattr(video.Video, "open", counted)
    return counts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b-frames.mp4", {}),
        ("one-key-frame.mp4", {"g": "250", "sc_threshold": "0"}),
        ("open-groups.mp4", {"x264-params": "open-gop=1:b-adapt=0:bframes=3:scenecut=0"}),
        ("uneven.mp4", {"times": np.cumsum(np.arange(40) % 3 + 1).tolist()}),
        ("late.mp4", {"times": range(7, 47)}),
        ("ntsc.mp4", {"rate": Fraction(30000, 1001)}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("mpeg4.mp4", {"codec": "mpeg4"}),
        ("av1.mp4", {"codec": "libsvtav1", "g": "2", "size": (64, 96), "preset": "12"}),
        ("matroska.mkv", {"rate": 30}),
    ],
)
def test_every_row_has_its_frame_in_any_order(tmp_path, name, options):
    column = column_of(save_video(tmp_path / name, range(40), **options))
    assert numbers_in(column.take(slice(None))) == list(range(40))
    for row in [*range(39, -1, -1), *np.random.default_rng(0).integers(40, size=40).tolist()]:
        assert numbers_in(column.take(np.array([row]))) == [row]


def test_rows_of_any_shape_come_as_a_new_array(column):
    rows = np.array([[79, 3, 3], [41, 0, 79]])
    frames = column.take(rows)
    assert numbers_in(frames) == rows.tolist()
    frames[...] = 0
    assert numbers_in(column.take(rows)) == rows.tolist()
    assert column.take(rows[:0]).shape == (0, 3, *SIZE, 3)


def test_a_take_decodes_each_frame_once_and_seeks_only_past_a_key_frame(tmp_path, work):
    column = column_of(save_video(tmp_path / "a.mp4", range(40), sc_threshold="0"))
    assert work == {"frames": 0, "seeks": 0}
    column.take(np.array([9, 2, 9, 7, 2]))
    assert work == {"frames": 10, "seeks": 0}
    column.take(slice(10, 20))
    assert work == {"frames": 20, "seeks": 0}
    column.take(np.array([34]))  # from the key frame at 32
    assert work == {"frames": 23, "seeks": 1}


def test_decoders_stay_open_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN", 6)  # a decoder counts twice
    column = column_of(*(save_video(tmp_path / f"{i}.mp4", [i, i]) for i in range(6)), count=2)
    assert open_files(tmp_path) == 0
    assert numbers_in(column.take(slice(None))) == np.arange(6).repeat(2).tolist()
    assert open_files(tmp_path) == 3
    for opened in column._videos:
        opened._file.close()
    assert open_files(tmp_path) == 0


def test_a_row_past_the_end_names_the_file_and_the_row(tmp_path):
    column = column_of(save_video(tmp_path / "a.mp4", range(38)))
    with pytest.raises(gb.StorageError, match=r"a\.mp4: The frame for row 38 .* 38 frames"):
        column.take(slice(30, 40))
    assert numbers_in(column.take(slice(36, 38))) == [36, 37]


@pytest.mark.parametrize("damage", ["cut", "zeros"])
def test_damage_never_gives_another_frame(tmp_path, damage):
    path = save_video(tmp_path / "a.mp4", range(40), movflags="faststart", sc_threshold="0")
    with av.open(str(path)) as container:
        packet = list(container.demux())[17]
        start, stop = packet.pos, packet.pos + packet.size
    data = path.read_bytes()
    path.write_bytes(data[:start] + (bytes(stop - start) + data[stop:]) * (damage == "zeros"))
    column, failed = column_of(path), []
    for row in range(40):
        try:
            assert numbers_in(column.take(np.array([row]))) == [row]
        except gb.StorageError as error:
            assert re.match(rf".*a\.mp4: The frame for row {row} ", str(error))
            failed.append(row)
    assert 21 in failed
    assert min(failed) > 8
    assert (39 in failed) == (damage == "cut")


def test_a_file_that_was_replaced_is_refused(tmp_path):
    column = column_of(save_video(tmp_path / "a.mp4", range(40)))
    save_video(tmp_path / "a.mp4", range(1, 60))
    with pytest.raises(gb.StorageError, match=r"row 0 .* has changed"):
        column.take(slice(0, 1))


def test_a_playlist_is_not_followed(tmp_path):
    save_video(tmp_path / "other.mp4", range(4))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(gb.StorageError, match=r"a\.mp4"):
        video.Video(File(tmp_path / "a.mp4"))


@pytest.mark.parametrize(("size", "count"), [(SIZE, 1), (SIZE, 6), ((17, 49), 5)])
@pytest.mark.parametrize("rate", [Fraction(30), Fraction(30000, 1001), Fraction(1, 2)])
def test_the_encoder_shows_every_frame_at_its_time(tmp_path, size, count, rate):
    encoder = video_encoder.Encoder(tmp_path / "a.mp4", size, rate)
    for frames in np.array_split(frames_of(range(count), size), 2):
        encoder.add(frames)
    encoder.close()
    with av.open(str(tmp_path / "a.mp4")) as container:
        shown = list(container.decode(video=0))
    assert [frame.pts * frame.time_base * rate for frame in shown] == list(range(count))
    assert [numbers_in(frame.to_ndarray(format="rgb24")) for frame in shown] == list(range(count))


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    encoder = video_encoder.Encoder(path := tmp_path / "a.mp4", (16, 32), Fraction(10))
    encoder.add(np.zeros((3, 16, 32, 3), np.uint8))
    encoder.close()
    data = path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert video.Video(File(path)).size == (16, 32)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_colours_follow_the_streams_matrix_and_range(
    tmp_path, codec, matrix, red, blue, full_range
):
    """The planes are worked out from the definitions in BT.709, BT.601 and BT.2020."""
    r, g, b = colour = np.array([200, 30, 60])
    luma = red * r + (1 - red - blue) * g + blue * b
    chroma = np.array([(b - luma) / (2 - 2 * blue), (r - luma) / (2 - 2 * red)])
    if not full_range:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    planes = np.uint8(np.rint([luma, *(128 + chroma)])).repeat([4096, 1024, 1024]).reshape(96, 64)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream(codec, 10, {"crf": "1"})
        context = stream.codec_context
        context.height = context.width = 64
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for tagged in (context, frame):
            tagged.colorspace, tagged.color_range = matrix, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    pixels = column_of(tmp_path / "a.mp4", count=1).take(slice(None))
    assert abs(pixels - colour).max() <= 3


@pytest.mark.parametrize("size", [SIZE, (17, 49)])
def test_the_lossless_codec_keeps_noise(tmp_path, size):
    frames = np.random.default_rng(0).integers(256, size=(5, *size, 3), dtype=np.uint8)
    encoder = video_encoder.Encoder(tmp_path / "a.mp4", size, Fraction(10), video_encoder.LOSSLESS)
    encoder.add(frames)
    encoder.close()
    np.testing.assert_array_equal(column_of(tmp_path / "a.mp4", count=5).take(slice(None)), frames)
