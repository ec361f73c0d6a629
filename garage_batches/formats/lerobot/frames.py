"""Writing a camera's frames, and finding their statistics. What can be copied is not decoded."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column, origin, row_bytes
from garage_batches.files.containers.images import Images, encode_image
from garage_batches.files.containers.video_copy import Stored, coding_of, stored_frames
from garage_batches.files.containers.video_encoder import AV1, H264, LOSSLESS, Codec
from garage_batches.formats.lerobot.cameras import IMAGE_FORMATS
from garage_batches.formats.lerobot.series import Videos
from garage_batches.formats.lerobot.statistics import MOMENTS, QUANTILES, Statistics, Summary
from garage_batches.store.columns import RecordColumn
from garage_batches.tables.errors import check_interrupt

_CODECS = {"h264": H264, "av1": AV1}
_BLOCK_BYTES = 1 << 23
_SAMPLED_FRAMES = 16


def codec_for(compression: str | None) -> Codec:
    """That of the videos that a writer encodes."""
    return _CODECS.get(compression or "", LOSSLESS)


class Frames:
    """Some rows of a camera's column, which may have its channels first.

    Attributes:
        shape: The height, width and channels of a frame.
        stored: Where they are, if that is a video that gives these very frames.
    """

    def __init__(self, column: Column, rows: Rows, channels_first: bool) -> None:
        self._column, self._rows = column, rows
        self._axes = (0, 2, 3, 1) if channels_first else (0, 1, 2, 3)
        self.shape = tuple(column.shape[axis] for axis in self._axes[1:])
        self._leaf, self._within = origin(column, rows)
        is_same = self._leaf.dtype == column.dtype and self._leaf.shape[1:] == self.shape
        if not (is_same or isinstance(self._leaf, RecordColumn)):
            self._leaf = None
        self.stored: Stored | None = stored_frames(self._leaf, self._within)

    def __len__(self) -> int:
        return len(self._rows)

    def blocks(self, chosen: slice | Rows = slice(None)) -> Iterator[NDArray[Any]]:
        """The pixels, channel-last, a few frames at a time."""
        # An even number keeps every other frame of a video a key frame.
        rows, size = self._rows[chosen], 2 * max(_BLOCK_BYTES // 2 // row_bytes(self._column), 1)
        for start in range(0, len(rows), size):
            check_interrupt()
            yield self._column.take(rows[start : start + size]).transpose(self._axes)

    def files(self, *, jpeg: bool = False) -> list[bytes | None]:
        """The image file in which each is stored, if there is one that will do."""
        if isinstance(self._leaf, Images):
            return self._leaf.files(self._within, ("JPEG",) if jpeg else IMAGE_FORMATS)
        if isinstance(self._leaf, RecordColumn) and self._leaf.dtype == self._column.dtype:
            forms = self._leaf.stored_forms(self._within)
            return [x if isinstance(x, bytes) else None for x in forms]
        return [None] * len(self)

    def image_files(
        self, see: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray, *, jpeg: bool = False
    ) -> tuple[list[bytes], bool]:
        """Each one's file, and whether any was copied. The others' pixels pass through `see`."""
        files = self.files(jpeg=jpeg)
        lacking = np.flatnonzero([x is None for x in files])
        blocks = map(see, self.blocks(lacking))
        encoded = (encode_image(x, "lerobot", jpeg=jpeg) for block in blocks for x in block)
        return [x or next(encoded) for x in files], len(lacking) < len(files)

    def stated_statistics(self) -> Summary | None:
        """Those that their source states."""
        find, rows = getattr(self._leaf, "statistics", None), self._within
        found = find(rows[0], rows[-1] + 1) if find and (np.diff(rows) == 1).all() else None
        if not found or len(found["max"]) != self.shape[2]:
            return None
        return None if self._column.dtype == np.uint8 and found["max"].max() > 1.001 else found


class Camera:
    """Writes one camera's episodes, as images or in `videos`.

    Attributes:
        encoding: How the first episode is in its video: its codec, or where it was copied from.
    """

    def __init__(
        self, videos: Videos, rate: Fraction, compression: str | None, channels_first: bool
    ) -> None:
        self._videos, self._rate, self._compression = videos, rate, compression
        self._frames = functools.partial(Frames, channels_first=channels_first)
        self.encoding: Codec | Stored | None = None
        self._has_quantiles: bool | None = None
        self._last_coding: tuple[object, Any] = (None, None)
        self._encoded: Statistics | None = None
        self._has_copied = False
        self._places: list[Mapping[str, float]] = []
        self._summaries: list[Summary] = []

    def video(self, column: Column, start: int, stop: int) -> None:
        """Write an episode."""
        frames = self._frames(column, np.arange(start, stop))
        if frames.stored and self._is_as_asked(frames.stored):
            self.encoding, self._has_copied = self.encoding or frames.stored, True
            place = self._videos.copy(frames.stored, self._rate)
        else:
            codec, blocks = codec_for(self._compression), map(self._counted, frames.blocks())
            self.encoding = self.encoding or codec
            place = self._videos.encode(blocks, len(frames), frames.shape[:2], self._rate, codec)
        self._places.append(place)
        self._end(frames)

    def images(self, column: Column, rows: slice) -> list[bytes]:
        """The image files of an episode's next rows."""
        frames = self._frames(column, np.arange(rows.start, rows.stop))
        files, copied = frames.image_files(self._counted, jpeg=self._compression == "jpeg")
        self._has_copied |= copied
        return files

    def end_images(self, column: Column, start: int, stop: int) -> None:
        """End the episode whose rows `images` was given."""
        self._end(self._frames(column, np.arange(start, stop)))

    def records(self) -> tuple[dict[str, NDArray[Any]], Summary]:
        """Where each episode since the last call is in the videos, and its statistics."""
        found = _stacked(self._places), _stacked(self._summaries)
        self._places, self._summaries = [], []
        return found

    def _counted(self, block: NDArray[Any]) -> NDArray[Any]:
        self._encoded = self._encoded or Statistics(camera=True)
        self._encoded.add(block)
        return block

    def _end(self, frames: Frames) -> None:
        """Every episode has quantiles, or none has. Sets of v2.1 state none."""
        encoded = None if self._has_copied else self._encoded
        found = encoded.summary() if encoded else self._of_copied(frames)
        self._encoded, self._has_copied = None, False
        if self._has_quantiles is None:
            self._has_quantiles = found.keys() >= QUANTILES.keys()
        keys = (*MOMENTS, "count", *(QUANTILES if self._has_quantiles else ()))
        self._summaries.append({key: found[key] for key in keys})

    def _is_as_asked(self, stored: Stored) -> bool:
        """With `compression`, only a video that is just what the encoder would make is copied."""
        if self._compression is None:
            return True
        video, frames, _ = stored
        if self._last_coding[0] is not video:
            self._last_coding = video, coding_of(video)
        (codec, pixel_format), (ticks, _, keys) = self._last_coding[1], video.timeline
        if codec != self._compression or pixel_format == "gbrp" or 2 * len(keys) < len(ticks):
            return False
        return frames[0] in keys and bool((np.diff(frames) == 1).all())

    def _of_copied(self, frames: Frames) -> Summary:
        """The statistics that the source states, or else those of a few frames."""
        found = frames.stated_statistics()
        if not found or (self._has_quantiles and not found.keys() >= QUANTILES.keys()):
            statistics, count = Statistics(camera=True), min(len(frames), _SAMPLED_FRAMES)
            for block in frames.blocks((2 * np.arange(count) + 1) * len(frames) // (2 * count)):
                statistics.add(block)
            found = statistics.summary() | {"count": np.array([len(frames)])}
        return found


def _stacked(rows: Sequence[Mapping[str, Any]]) -> dict[str, NDArray[Any]]:
    return {key: np.array([row[key] for row in rows]) for key in (rows[0] if rows else ())}
