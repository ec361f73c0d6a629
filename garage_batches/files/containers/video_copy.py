"""Copying some frames of a video to a new file, packet for packet, with every pixel the same.

A packet can be copied only with all that it rests on, and no frame that was left out may stay in
the file. So where a cut falls between key frames, the frames beside it become *patches*: lossless
key frames in the video's own codec, which carry their own headers. Sound is cut with the frames.
"""

import contextlib
import math
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require
from garage_batches.files.containers.video import Video, VideoColumn
from garage_batches.files.containers.video_encoder import LOSSLESS, Encoder
from garage_batches.files.errors import failing_as
from garage_batches.files.file import File

_BLOCK_BYTES = 1 << 20
_SECONDS_OFF = 2e-5  # a fifth of what lerobot allows
# The encoder of patches, by codec. Sizes precede their NAL units, as in an MP4 file.
_PATCHES = {
    "av1": ("libsvtav1", {"preset": "10", "svtav1-params": "lossless=1:keyint=1:lp=1"}),
    # FFmpeg's decoder sets up for lossless coding only if the size or the aspect of pixels changes.
    "h264": (
        "libx264",
        {"preset": "veryfast", "qp": "0", "x264-params": "keyint=1:annexb=0:sar=10001/10000"},
    ),
    "hevc": (
        "libx265",
        {"preset": "ultrafast", "x265-params": "lossless=1:keyint=1:annexb=0:log-level=none"},
    ),
}
# For the codecs that have NAL units: the first bytes of those of an IDR picture.
_IDR_BYTES = {"h264": range(5, 128, 32), "hevc": range(19 << 1, 21 << 1)}


class Stored(NamedTuple):
    """Rows that are frames of one video.

    Attributes:
        video: The video.
        frames: The frame of each row.
        levels: Those of a video of depths.
    """

    video: Video
    frames: Rows
    levels: NDArray[Any] | None


def stored_frames(column: Column, rows: Rows) -> Stored | None:
    """Where some rows of a leaf column are, if all are in one video."""
    if not isinstance(column, VideoColumn):
        return None
    files, frames = column._files[rows], column._frames[rows]
    if (files != files[0]).any() or frames.min() < 0:
        return None
    return Stored(column._videos[files[0]], frames, column._levels)


def coding_of(video: Video) -> tuple[str, str]:
    """The names of a video's codec and of its pixel format."""
    with video.open(decoding=True) as container:
        context = container.streams.video[0].codec_context
        return context.codec.canonical_name, context.pix_fmt


def keeps_pace(video: Video, rate: float | Fraction) -> bool:
    """Whether a copy at this rate can have a video's sound."""
    return math.isclose(video.rate, rate, rel_tol=0.01)


class _Piece(NamedTuple):
    """Consecutive frames: patches, or packets that come at most `delay` places after their time."""

    frames: range
    is_patch: bool
    delay: int = 0


class VideoCopy:
    """A new MP4 file of frames of one video, at a steady rate. `close` writes it.

    Attributes:
        video: The source.
        count: The number of frames so far.
    """

    def __init__(self, path: Path, first: Stored, rate: Fraction) -> None:
        self._av, self._path, self._rate = require("av", "video"), path, rate
        self.video, self._levels, self.count = first.video, first.levels, 0
        self._stretches: list[range] = []

    def add(self, frames: Rows) -> None:
        """Append frames, by their numbers."""
        for part in np.split(frames, np.flatnonzero(np.diff(frames) != 1) + 1):
            start, stop = int(part[0]), int(part[-1]) + 1
            if self._stretches and self._stretches[-1].stop == start:
                start = self._stretches.pop().start
            self._stretches.append(range(start, stop))
        self.count += len(frames)

    def close(self) -> None:
        """Write the file. Patches are read back, and if one is not exact, all is encoded again."""
        ticks, tick, _ = self.video.timeline
        if (last := max(x.stop for x in self._stretches)) > len(ticks):
            raise StorageError(f"{self.video.path} has {len(ticks):,} frames, and not {last:,}.")
        is_whole = self._stretches == [range(len(ticks))] and self.video.count == len(ticks)
        off = abs(ticks * tick - np.arange(len(ticks)) / float(self._rate)).max()
        with failing_as("write", self._path):
            if is_whole and off < _SECONDS_OFF:
                _copy_file(self.video._file, self._path)
            elif not self._spliced():
                self._encode()
        self.video._file.check()

    def _spliced(self) -> bool:
        """Whether packets and patches gave an exact file."""
        try:
            with self.video.open(decoding=True) as container:
                source = _Source(self.video, container)
                pieces = [x for part in self._stretches for x in source.pieces(part) if x.frames]
                if any(x.is_patch for x in pieces) and not source.takes_patches:
                    return False
                self._mux(source, pieces)
            return self._is_exact(pieces)
        except (self._av.FFmpegError, ValueError, StorageError) as error:
            if isinstance(error, OSError):
                raise
            return False  # if the source is at fault, decoding it will say where

    def _mux(self, source: "_Source", pieces: Sequence[_Piece]) -> None:
        patched = [number for x in pieces if x.is_patch for number in x.frames]
        # Files can be joined with no encoding only if the later has no more delay than the earlier.
        delay, position, tick = max(source.delay(), *(x.delay for x in pieces)), 0, 1 / self._rate
        with (
            self._av.open(f"file:{self._path}", "w", format="mp4") as container,
            contextlib.closing(source.patches(patched, self._rate)) as patches,
        ):
            stream = container.add_stream_from_template(source.stream, opaque=True)
            stream.time_base = tick
            tracks = {
                x.index: container.add_stream_from_template(x, opaque=True)
                for x in source.sounds(container.supported_codecs)
                if keeps_pace(self.video, self._rate)
            }
            for frames, is_patch, _ in pieces:
                shift = position - frames.start
                copied = source.packets(frames, with_headers=bool(patched))
                for number, packet in zip(frames, patches, strict=False) if is_patch else copied:
                    packet.stream, packet.time_base, packet.duration = stream, tick, 1
                    packet.pts, packet.dts = number + shift, position - delay
                    container.mux(packet)
                    position += 1
            next(patches, None)  # which ends the encoder
            for packet in source.sound(tracks, self._stretches, self._rate) if tracks else ():
                container.mux(packet)
        if position != self.count:
            raise StorageError("Some packets are missing.")

    def _is_exact(self, pieces: Sequence[_Piece]) -> bool:
        """Whether each patch, and the copied frame on either side of it, decodes as its source."""
        is_patch = np.repeat([x.is_patch for x in pieces], [len(x.frames) for x in pieces])
        if not is_patch.any():
            return True
        rows = np.flatnonzero(np.convolve(is_patch, [1, 1, 1])[1:-1])
        with contextlib.closing(File(self._path)) as file:
            before, after = self._source(), self._column(Video(file), np.arange(self.count))
            return all(np.array_equal(before.take(x), after.take(x)) for x in rows[:, None])

    def _encode(self) -> None:
        if self._levels is not None:
            raise StorageError(f"{self.video.path} has depths that cannot be cut without loss.")
        source = self._source()
        encoder = Encoder(self._path, self.video.size, self._rate, LOSSLESS)
        with contextlib.closing(encoder):
            for row in range(0, self.count, 2):
                encoder.add(source.take(slice(row, row + 2)))

    def _source(self) -> VideoColumn:
        frames = np.concatenate([np.arange(x.start, x.stop) for x in self._stretches])
        return self._column(self.video, frames)

    def _column(self, video: Video, frames: Rows) -> VideoColumn:
        return VideoColumn([video], 0 * frames, frames, video.size, levels=self._levels)


def _copy_file(file: File, path: Path) -> None:
    if isinstance(local := file.source(), str):
        shutil.copyfile(local, path)
        return
    with file.stream() as source, open(path, "wb") as copy:
        shutil.copyfileobj(source, copy, _BLOCK_BYTES)


class _Source:
    """An open video, from which packets are taken."""

    def __init__(self, video: Video, container: Any) -> None:
        self._av, self._video, self._container = require("av", "video"), video, container
        self.stream = container.streams.video[0]
        self._codec = self.stream.codec_context.codec.canonical_name
        self._length_bytes, self._headers = _headers(self._codec, self.stream.codec_context)
        self.takes_patches = self._codec in _PATCHES and self._length_bytes == 4
        self._ticks, _, self._keys = video.timeline
        self._numbers = {tick: number for number, tick in enumerate(self._ticks.tolist())}

    def delay(self) -> int:
        """By how many frames the file's times of decoding lead those of showing."""
        for _, packet in self._from(0):
            lead = 0 if packet.dts is None else packet.pts - packet.dts
            return round(float(lead * packet.time_base) * self._video.rate)
        return 0

    def pieces(self, frames: range) -> list[_Piece]:
        """Patches, then as many packets as rest on no other frame and hide none, then patches."""
        first = stop = frames.stop
        count = latest = delay = 0
        keys = self._keys[slice(*self._keys.searchsorted([frames.start, frames.stop]))].tolist()
        for number, packet in self._from(keys[0]) if keys else ():
            if not count and number < frames.stop:
                if number < frames.start or not self._starts_afresh(packet):
                    continue
                first = number
            if not first <= number < frames.stop:
                break
            delay, latest = max(delay, first + count - number), max(latest, number)
            count += 1
            if latest + 1 == first + count:
                stop = latest + 1
        # In other codecs a packet may hold, unshown, any later frame before the next key frame.
        ends_group = stop == len(self._ticks) or stop in self._keys
        if count and self._codec not in _IDR_BYTES and not ends_group:
            stop = max(key for key in keys if key < stop) + 1
        return [
            _Piece(range(frames.start, first), True),
            _Piece(range(first, stop), False, delay),
            _Piece(range(stop, frames.stop), True),
        ]

    def packets(self, frames: range, *, with_headers: bool) -> Iterator[tuple[int, Any]]:
        """Those of a piece. Key frames may get the file's headers, which a patch's replace."""
        for _, (number, packet) in zip(frames, self._from(frames.start), strict=False):
            if with_headers and self._headers and packet.is_keyframe:
                headed = self._av.Packet(self._headers + bytes(packet))
                headed.is_keyframe = True
                yield number, headed
            else:
                yield number, packet

    def sounds(self, codecs: Collection[str]) -> list[Any]:
        """The audio streams that are in one of these codecs."""
        streams = self._container.streams.audio
        return [
            x for x in streams if x.codec_context and x.codec_context.codec.canonical_name in codecs
        ]

    def sound(
        self, tracks: Mapping[int, Any], stretches: Sequence[range], rate: Fraction
    ) -> Iterator[Any]:
        """The packets that lie wholly within the stretches, moved to their times in the copy.

        `tracks` has the copy's stream for each of those to take, by its index.
        """
        for index, track in tracks.items():
            stream, position = self._container.streams[index], 0
            for frames in stretches:
                start = int(self._ticks[frames.start]) * self.stream.time_base
                stop, shift = start + len(frames) / rate, position / rate - start
                self._container.seek(int(start / stream.time_base), stream=stream)
                for packet in self._container.demux(stream):
                    if not packet.size or packet.pts is None:
                        continue
                    if (packet.pts + (packet.duration or 1)) * packet.time_base > stop:
                        break
                    if packet.pts * packet.time_base >= start:
                        packet.pts = packet.dts = packet.pts + int(shift / packet.time_base)
                        packet.stream = track
                        yield packet
                position += len(frames)

    def patches(self, numbers: Sequence[int], rate: Fraction) -> Any:
        """A generator of the patch for each of these frames."""
        if not numbers:
            return
        os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every file
        encoder: Any = None
        with self._video.decoder() as decoder:
            for position, number in enumerate(numbers):
                frame = decoder.frame(number)
                if frame.format.name == "gbrp":
                    frame = self._av.VideoFrame.from_ndarray(decoder.rgb(), "rgb24")
                encoder = encoder or self._encoder(frame, rate)
                frame.pts, frame.time_base = position, 1 / rate
                frame.pict_type = self._av.video.frame.PictureType.I
                yield from encoder.encode(frame)
        yield from encoder.encode(None)

    def _encoder(self, frame: Any, rate: Fraction) -> Any:
        name, options = _PATCHES[self._codec]
        encoder = self._av.CodecContext.create(name + "rgb" * frame.format.is_rgb, "w")
        encoder.width, encoder.height = frame.width, frame.height
        encoder.pix_fmt, encoder.time_base, encoder.framerate = frame.format.name, 1 / rate, rate
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(encoder, tag, getattr(self.stream.codec_context, tag))
        encoder.options = dict(options)
        return encoder

    def _from(self, key: int) -> Iterator[tuple[int, Any]]:
        """The packets from a key frame on, each with its frame's number, or -1 if it has none."""
        self._container.seek(int(self._ticks[key]), stream=self.stream)
        has_come = False
        for packet in self._container.demux(self.stream):
            if packet.is_corrupt:
                raise StorageError("It is cut short.")
            number = -1 if packet.is_discard else self._numbers.get(packet.pts, -1)
            if packet.size and (has_come := has_come or number == key):
                yield number, packet

    def _starts_afresh(self, packet: Any) -> bool:
        """Whether this key frame can follow any other video. One of an open group cannot."""
        if not packet.is_keyframe or self._codec not in _IDR_BYTES:
            return bool(packet.is_keyframe)
        data, size, at = bytes(packet), self._length_bytes, 0
        while at + size < len(data):
            if data[at + size] in _IDR_BYTES[self._codec]:
                return True
            at += size + int.from_bytes(data[at : at + size])
        return False


def _headers(codec: str, context: Any) -> tuple[int, bytes]:
    """The bytes in the size of a NAL unit, and a stream's parameter sets as such units."""
    record: bytes = context.extradata or b""
    units: list[bytes] = []

    def read(at: int, count: int) -> int:
        for _ in range(count):
            size = int.from_bytes(record[at : at + 2])
            units.append(size.to_bytes(4) + record[at + 2 : at + 2 + size])
            at += 2 + size
        return at

    if codec == "h264" and len(record) > 6:  # an AVCDecoderConfigurationRecord
        at = read(6, record[5] & 31)
        read(at + 1, int.from_bytes(record[at : at + 1]))
        return (record[4] & 3) + 1, b"".join(units)
    if codec == "hevc" and len(record) > 22:  # an HEVCDecoderConfigurationRecord
        at = 23
        for _ in range(record[22]):
            at = read(at + 3, int.from_bytes(record[at + 1 : at + 3]))
        return (record[21] & 3) + 1, b"".join(x for x in units if x[4:5] < b"\x46")  # with no SEI
    return 4, b""
