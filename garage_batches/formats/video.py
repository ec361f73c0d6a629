"""Video files: a column of their frames, the decoders that stay open for it, and an encoder.

Frames are numbered in the order in which they are shown.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError, require
from garage_batches.formats.errors import as_storage_error

MAX_DECODERS = 32
"""The most decoders that a process keeps open, besides one for each thread that is decoding."""

NO_FRAME = -1
"""The frame number of a row that its video does not reach."""

_LONGEST_RETRY = 2000

# FFmpeg would otherwise follow a playlist under a video's name to the files that it lists.
_PLAIN_FILES = {"format_whitelist": "mov,matroska", "protocol_whitelist": "file"}


class Timeline(NamedTuple):
    """When a video shows its frames.

    Attributes:
        ticks: The time of each frame, in ascending order.
        tick: The unit of those times, in seconds.
        keys: The numbers of the frames at which decoding can start.
    """

    ticks: Rows
    tick: float
    keys: Rows


class Video:
    """An MP4 or Matroska file. Only its header is read, and it is not kept open.

    Attributes:
        path: Where it is.
        size: The height and width of its frames.
        count: The number of frames that its header states, or 0.
        rate: The mean frames a second that its header states, or 0.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with as_storage_error(self.path):
            self._identity = _identity(self.path)
            for decoding in (False, True):  # MPEG-4 Part 2 has its size only in its frames
                with self.open(decoding=decoding) as container:
                    stream = container.streams.video[0]
                    context = stream.codec_context
                    self.size: tuple[int, int] = context.height, context.width
                    self.count, self.rate = int(stream.frames), float(stream.average_rate or 0)
                if all(self.size):
                    return
            raise StorageError("Its frames have no size.")

    def open(self, *, decoding: bool) -> Any:
        """PyAV's container. Unless it is for `decoding`, FFmpeg may not try out a frame."""
        if _identity(self.path) != self._identity:
            raise StorageError("It has changed since the data set was opened.")
        options = _PLAIN_FILES if decoding else _PLAIN_FILES | {"codec_whitelist": "none"}
        # Before version 19, a tag that is not UTF-8 would be an error.
        tags = {"metadata_errors": "ignore"} if _av_version() < 19 else {}
        av = require("av", "video")
        container = av.open(f"file:{self.path}", container_options=options, **tags)
        if not container.streams.video or container.streams.video[0].codec_context is None:
            container.close()
            raise StorageError("It has no video that PyAV can decode.")
        return container

    @property
    def timeline(self) -> Timeline:
        """Its timeline, which is found once and with no decoding."""
        # Not a cached_property, whose lock in Python 3.11 could be held at a fork.
        if "_timeline" not in vars(self):
            with as_storage_error(self.path), self.open(decoding=False) as container:
                stream = container.streams.video[0]
                self._timeline = _steady_timeline(stream) or _scanned_timeline(container, stream)
        return self._timeline


def _av_version() -> int:
    return int(require("av", "video").__version__.partition(".")[0])


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _steady_timeline(stream: Any) -> Timeline | None:
    """The timeline by the file's index, if that shows a constant rate.

    The index has the times of decoding, which say nothing more about those of showing. Older
    versions of PyAV do not expose it.
    """
    index = getattr(stream, "index_entries", ())
    entries = np.array([(e.timestamp, e.is_keyframe, e.is_discard) for e in index], np.int64)
    if not 1 < len(entries) == stream.frames or entries[:, 2].any():
        return None
    steps = np.diff(entries[:, 0])
    if steps[0] <= 0 or (steps != steps[0]).any():
        return None
    ticks = (stream.start_time or 0) + steps[0] * np.arange(len(entries))
    return Timeline(ticks, float(stream.time_base), np.union1d(0, entries[:, 1].nonzero()[0]))


def _scanned_timeline(container: Any, stream: Any) -> Timeline:
    """The timeline by a pass over the whole file."""
    shown = (p for p in container.demux(stream) if p.pts is not None and not p.is_discard)
    packets = np.array(sorted((p.pts, p.is_keyframe) for p in shown), np.int64).reshape(-1, 2)
    ticks = packets[:, 0].copy()
    if not len(ticks) or not np.diff(ticks).all():
        raise StorageError("It has no frames, or two with the same time.")
    return Timeline(ticks, float(stream.time_base), np.union1d(0, packets[:, 1].nonzero()[0]))


class VideoColumn:
    """A `Column` of RGB frames. Row i is frame `frames[i]` of `videos[files[i]]`."""

    encoded = True
    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        videos: Sequence[Video],
        files: Rows,
        frames: Rows,
        size: tuple[int, int],
        *,
        channels_first: bool = False,
    ) -> None:
        self._videos, self._files, self._frames = videos, files, frames
        self._size, self._channels_first = size, channels_first
        self.shape = (len(frames), 3, *size) if channels_first else (len(frames), *size, 3)

    def take(self, rows: slice | Rows, /) -> NDArray[np.uint8]:
        """These rows. Each frame is decoded once, in the order of the files."""
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        flat = rows.ravel()
        pixels = np.empty((len(flat), *self.shape[1:]), self.dtype)
        if len(flat):
            files, frames = self._files[flat], self._frames[flat]
            order = np.lexsort((frames, files))
            slots = pixels.transpose(0, 2, 3, 1) if self._channels_first else pixels
            for group in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
                self._decode(self._videos[files[group[0]]], flat, group, slots)
        return pixels.reshape(*rows.shape, *self.shape[1:])

    def _decode(self, video: Video, rows: Rows, group: Rows, slots: NDArray[np.uint8]) -> None:
        """Fill the slots of a group, whose rows have ascending frames of one video."""
        row = int(rows[group[0]])
        try:
            with _pool.borrow(video) as decoder:
                for slot, row in zip(group.tolist(), rows[group].tolist(), strict=True):
                    frame = decoder.frame(int(self._frames[row]))
                    if frame.shape[:2] != self._size:
                        raise StorageError(f"Its size is {frame.shape[:2]}, and not {self._size}.")
                    slots[slot] = frame
        except (StorageError, OSError, require("av", "video").FFmpegError) as error:
            reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{video.path}: ")
            message = f"{video.path}: The frame for row {row:,} cannot be read. {reason}"
            raise StorageError(message) from error


class _Decoder:
    """An open video, and how far it has been decoded. It starts no threads, which a fork loses."""

    def __init__(self, video: Video) -> None:
        av = require("av", "video")
        self._timeline, self._invalid_data = video.timeline, av.InvalidDataError
        self._container = video.open(decoding=True)
        self._stream = self._container.streams.video[0]
        self._stream.codec_context.thread_count = 1
        # A decoder would otherwise patch a damaged frame with parts of its neighbours.
        self._stream.codec_context.options = {"err_detect": "explode"}
        one_thread = {"threads": 1} if _av_version() >= 17 else {}
        reformat = av.video.reformatter.VideoReformatter().reformat
        self._to_rgb = functools.partial(reformat, format="rgb24", **one_thread)
        self._decoded: Any = self._container.decode(self._stream)
        self._position = -1
        self._pixels: NDArray[np.uint8] = np.empty(0, np.uint8)

    def frame(self, number: int) -> NDArray[np.uint8]:
        """The pixels of a frame, which the caller must not change."""
        ticks, _, keys = self._timeline
        if not 0 <= number < len(ticks):
            raise StorageError(f"The video's {len(ticks):,} frames do not reach it.")
        if number != self._position:
            key = int(keys.searchsorted(number, "right")) - 1
            if not keys[key] - 1 <= self._position < number:
                self._seek(key)
            frame = self._advance(number)
            # In an open group of pictures, a frame rests on some before its key frame.
            for earlier in (key - 1, 0):
                if frame is None and 0 <= earlier < key and number - keys[earlier] < _LONGEST_RETRY:
                    self._seek(earlier)
                    frame = self._advance(number)
            if frame is None:
                raise StorageError(f"The video is damaged or cut short at frame {number:,}.")
            self._position, self._pixels = number, self._to_rgb(frame).to_ndarray()
        return self._pixels

    def _seek(self, key: int) -> None:
        ticks, _, keys = self._timeline
        self._decoded.close()
        self._container.seek(int(ticks[keys[key]]), stream=self._stream)
        self._decoded = self._container.decode(self._stream)

    def _advance(self, number: int) -> Any:
        """Decode up to a frame. None if it does not come, or one that it may rest on is damaged."""
        tick = int(self._timeline.ticks[number])
        with contextlib.suppress(self._invalid_data):
            for frame in self._decoded:
                if frame.is_corrupt or frame.pts is None or frame.pts > tick:
                    break
                if frame.pts == tick:
                    return frame
        return None

    def close(self) -> None:
        self._decoded.close()
        self._container.close()


class _Pool:
    """The process's idle decoders, the least recently used first."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[tuple[Video, _Decoder]] = []

    @contextlib.contextmanager
    def borrow(self, video: Video) -> Iterator[_Decoder]:
        """A decoder that no other thread has. After an error it is not used again."""
        with self._lock:
            found = [i for i, (other, _) in enumerate(self._idle) if other is video]
            decoder = self._idle.pop(found[-1])[1] if found else None
        decoder = decoder or _Decoder(video)
        try:
            yield decoder
        except BaseException:
            decoder.close()
            raise
        with self._lock:
            self._idle.append((video, decoder))
            while len(self._idle) > MAX_DECODERS:
                self._idle.pop(0)[1].close()

    def close(self, videos: Sequence[Video]) -> None:
        with self._lock:
            for entry in [entry for entry in self._idle if entry[0] in videos]:
                self._idle.remove(entry)
                entry[1].close()

    def after_fork(self) -> None:
        """A child shares its open files' positions with its parent, so it opens its own."""
        self._lock = threading.RLock()
        while self._idle:
            self._idle.pop()[1].close()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.after_fork)


def close_decoders(videos: Sequence[Video]) -> None:
    """Close what is open of these videos. Reading one opens it again."""
    _pool.close(videos)


def pixel_format(size: tuple[int, ...]) -> str:
    """How `Encoder` stores colour: at half the resolution, which needs even sides, or in full."""
    return "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"


class Encoder:
    """Writes RGB frames of one size as H.264 in a new MP4 file. It must be closed.

    Attributes:
        count: The number of frames so far.
    """

    def __init__(self, path: Path, size: tuple[int, ...], rate: Fraction) -> None:
        self._av, self._path = require("av", "video"), path
        self.count, self._format = 0, pixel_format(size)
        # Every other frame is a key frame, so any can be reached quickly.
        options = {"crf": "20", "preset": "veryfast", "g": "2", "bf": "0"}
        with self._failing():
            self._container = self._av.open(f"file:{path}", "w", format="mp4")
            self._stream = self._container.add_stream("libx264", rate, options)
        context = self._stream.codec_context
        (context.height, context.width), context.pix_fmt = size, self._format
        self._reformatter = self._av.video.reformatter.VideoReformatter()

    def add(self, frames: NDArray[np.uint8]) -> None:
        """Append [N, H, W, 3] frames. The first becomes a key frame."""
        types = self._av.video.frame.PictureType
        with self._failing():
            for i, pixels in enumerate(frames):
                frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame = self._reformatter.reformat(frame, format=self._format)
                frame.pts, frame.pict_type = self.count, types.NONE if i else types.I
                self._mux(self._stream.encode(frame))
                self.count += 1

    def close(self) -> None:
        """Finish the file."""
        with self._failing(), self._container:
            if self.count:
                self._mux(self._stream.encode())

    def _mux(self, packets: Sequence[Any]) -> None:
        for packet in packets:
            packet.duration = 1  # or the last frame would take no time, and might not be shown
            self._container.mux(packet)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise StorageError(f"Cannot write {self._path.name}: {error.strerror}.") from error
