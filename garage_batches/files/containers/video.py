"""Video files: a column of their frames, and its decoders.

Frames are numbered in the order in which they are shown.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column, as_rows, positions
from garage_batches.core.errors import StorageError, require
from garage_batches.files.containers import mp4
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File, merged

NO_FRAME = -1
"""The frame number of a row that its video does not reach."""

_LONGEST_RETRY = 2000
_DECODER_WEIGHT = 2  # in the pool, since a decoder holds several frames
_SKIPPED_BYTES = 36 << 10  # FFmpeg reads through a gap of this size, rather than seek
_PROBED_FRAMES = 10  # which it may decode to open a video whose frames are reordered

# FFmpeg's numbers for colour matrices and ranges. A stream that states no matrix has BT.601's.
_BT709, _FCC, _BT601, _SMPTE240M, _BT2020 = 1, 4, 5, 7, 9
_LIMITED_RANGE, _FULL_RANGE = 1, 2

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
        is_cut_short: Whether its index lists a frame past the file's end. Older versions of PyAV
            do not show that.
        is_remote: Whether it is at a URL.
    """

    def __init__(self, file: File) -> None:
        self._file, self.path, self.is_remote = file, file.path, file.is_remote
        self._is_probed = False
        with as_storage_error(self.path):
            self._index = mp4.read_index(file) if file.is_remote else None
            for decoding in (False, True):  # MPEG-4 Part 2 has its size only in its frames
                with self.open(decoding=decoding) as container:
                    stream = container.streams.video[0]
                    context = stream.codec_context
                    self.size: tuple[int, int] = context.height, context.width
                    self.count, self.rate = int(stream.frames), float(stream.average_rate or 0)
                    index = getattr(stream, "index_entries", ())
                    last = index[len(index) - 1] if len(index) else None
                    self.is_cut_short = last is not None and last.pos + last.size > file.size
                if all(self.size):
                    return
            raise StorageError("Its frames have no size.")

    def open(self, *, decoding: bool) -> Any:
        """PyAV's container. Unless it is for `decoding`, FFmpeg may not try out a frame."""
        options = _PLAIN_FILES if decoding else _PLAIN_FILES | {"codec_whitelist": "none"}
        # Before version 19, a tag that is not UTF-8 would be an error.
        tags = {"metadata_errors": "ignore"} if _av_version() < 19 else {}
        av = require("av", "video")
        if isinstance(source := self._file.source(short=True), str):
            source = f"file:{source}"
        elif self._index and not decoding:  # or it would fetch seconds of video, to no purpose
            options = options | {"probesize": "2048"}
        container = av.open(source, "r", container_options=options, **tags)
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
                self._timeline = (
                    _indexed_timeline(self._index, stream)
                    or _steady_timeline(stream)
                    or _indexed_timeline(self._local_index(), stream)
                    or _scanned_timeline(container, stream)
                )
        return self._timeline

    def _local_index(self) -> mp4.Index | None:
        """That of a file on disk, if all the frames that it lists are there."""
        index = None if self.is_remote else mp4.read_index(self._file)
        return index if index and index.stops.max() <= self._file.size else None

    def prefetch(self, frames: Rows) -> None:
        """Start to fetch what it takes to decode these frames, if it is remote."""
        if (index := self._index) is not None:
            if not self._is_probed:
                self._is_probed = True
                frames = np.append(frames, _PROBED_FRAMES * bool(index.delay))
            self._file.prefetch(merged(*index.spans(frames), _SKIPPED_BYTES))

    def decoder(self) -> contextlib.AbstractContextManager["_Decoder"]:
        """A decoder that no other thread has. After an error it is not used again."""
        return self._file.opened(self._new_decoder, _DECODER_WEIGHT)

    def _new_decoder(self, _: File, stack: contextlib.ExitStack) -> "_Decoder":
        return stack.enter_context(contextlib.closing(_Decoder(self)))


def _av_version() -> int:
    return int(require("av", "video").__version__.partition(".")[0])


def _indexed_timeline(index: mp4.Index | None, stream: Any) -> Timeline | None:
    """The timeline by our own reading of the index, which spares a pass over the file."""
    if index is None or not index.is_whole or len(index.ticks) != stream.frames:
        return None
    if not np.diff(ticks := np.sort(index.ticks)).all():
        return None
    keys = np.union1d(0, ticks.searchsorted(index.ticks[index.keys]))
    return Timeline((stream.start_time or 0) + ticks, float(stream.time_base), keys)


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


class VideoColumn(Column):
    """A `Column` of RGB frames. Row i is frame `frames[i]` of `videos[files[i]]`.

    With `levels`, the videos hold 12-bit codes, and a frame has one channel: each code's level.
    """

    encoded = any_order = True

    def __init__(
        self,
        videos: Sequence[Video],
        files: Rows,
        frames: Rows,
        size: tuple[int, int],
        *,
        levels: NDArray[Any] | None = None,
    ) -> None:
        self._videos, self._files, self._frames = videos, files, frames
        self._size, self._levels = size, levels
        self.shape = (len(frames), *size, 3 if levels is None else 1)
        self.dtype: np.dtype[Any] = np.dtype(np.uint8) if levels is None else levels.dtype
        self.remote = any(video.is_remote for video in videos)

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch these rows' packets, from their key frames on."""
        rows = as_rows(rows)
        for file, group in positions(self._files[rows]):
            self._videos[file].prefetch(self._frames[rows[group]])

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows. Each frame is decoded once, in the order of the files."""
        if self.remote:
            self.prefetch(rows)
        pixels = np.empty((len(rows), *self.shape[1:]), self.dtype)
        order = self._frames[rows].argsort(kind="stable")
        for file, group in positions(self._files[rows[order]]):
            self._decode(self._videos[file], rows, order[group], pixels)
        return pixels

    def _decode(self, video: Video, rows: Rows, group: Rows, slots: NDArray[Any]) -> None:
        """Fill the slots of a group, whose rows have ascending frames of one video."""
        row = int(rows[group[0]])
        try:
            with video.decoder() as decoder:
                for slot, row in zip(group.tolist(), rows[group].tolist(), strict=True):
                    frame = decoder.frame(int(self._frames[row]))
                    if (size := (frame.height, frame.width)) != self._size:
                        raise StorageError(f"Its size is {size}, and not {self._size}.")
                    levels = self._levels
                    slots[slot] = decoder.rgb() if levels is None else levels[_codes(frame)]
        except (StorageError, OSError, require("av", "video").FFmpegError) as error:
            reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{video.path}: ")
            message = f"{video.path}: The frame for row {row:,} cannot be read. {reason}"
            raise StorageError(message) from error


def _codes(frame: Any) -> NDArray[Any]:
    """The first plane of a frame as it is stored, which a conversion would rescale."""
    if not frame.format.name.endswith("12le"):
        raise StorageError(f"It is in {frame.format.name}, but depth codes have 12 bits.")
    plane = frame.planes[0]
    codes = np.frombuffer(plane, "<u2", frame.height * plane.line_size // 2)
    return np.asarray(codes.reshape(frame.height, -1)[:, : frame.width, None] & 0xFFF)


def _colour_options(frame: Any) -> dict[str, Any]:
    """The arguments with which PyAV before 17 obeys a frame's colour matrix and range."""
    matrix = frame.colorspace if frame.colorspace in (_BT709, _FCC, _SMPTE240M, _BT2020) else _BT601
    if frame.format.is_rgb or (matrix == _BT601 and frame.color_range != _FULL_RANGE):
        return {}
    return {
        "src_colorspace": matrix,
        "src_color_range": frame.color_range or _LIMITED_RANGE,
        # RGB has no matrix, but nothing is passed on to swscale unless the two differ.
        "dst_colorspace": _BT709 if matrix == _BT601 else _BT601,
        "dst_color_range": _FULL_RANGE,
    }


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
        self._obeys_tags = _av_version() >= 17
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._decoded: Any = self._container.decode(self._stream)
        self._position = -1
        self._frame: Any = None
        self._pixels: NDArray[np.uint8] | None = None

    def frame(self, number: int) -> Any:
        """Move to a frame, and return it as PyAV decodes it."""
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
            self._position, self._frame, self._pixels = number, frame, None
        return self._frame

    def rgb(self) -> NDArray[np.uint8]:
        """The pixels of the current frame, which the caller must not change."""
        if self._pixels is None:
            options = {"threads": 1} if self._obeys_tags else _colour_options(self._frame)
            converted = self._reformatter.reformat(self._frame, format="rgb24", **options)
            self._pixels = np.asarray(converted.to_ndarray())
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
