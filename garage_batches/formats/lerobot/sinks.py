"""Encoding a camera's frames as they are recorded, into columns that the writer copies."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.columns import Column
from garage_batches.core.layout import RowType
from garage_batches.files.containers.images import Images, encode_image
from garage_batches.files.containers.video import Video, VideoColumn
from garage_batches.files.containers.video_encoder import Codec, Encoder
from garage_batches.files.file import File
from garage_batches.files.spool import Spool
from garage_batches.formats.lerobot.cameras import IMAGE_FORMATS
from garage_batches.formats.lerobot.own import channels_first
from garage_batches.formats.lerobot.statistics import Statistics


class _CameraSink:
    """One run of one camera, whose frames are of `row_type`."""

    def __init__(self, row_type: RowType, is_channels_first: bool) -> None:
        self._axes = (1, 2, 0) if is_channels_first else (0, 1, 2)
        self._shape = tuple(row_type.shape[axis] for axis in self._axes)
        self._dtype, self._statistics = row_type.dtype, Statistics(camera=True)

    def add(self, frame: NDArray[Any]) -> None:
        frame = frame.transpose(self._axes)
        self._statistics.add(frame[None])
        self._encode(frame)

    def column(self) -> Column:
        column, summary = self._encoded(), self._statistics.summary()
        column.statistics = lambda start, stop: summary
        return channels_first(column) if self._axes[0] else column

    def _encode(self, frame: NDArray[Any]) -> None:
        raise NotImplementedError

    def _encoded(self) -> Column:
        raise NotImplementedError


class VideoSink(_CameraSink):
    """Writes a video at `path`."""

    def __init__(
        self, row_type: RowType, is_channels_first: bool, path: Path, rate: Fraction, codec: Codec
    ) -> None:
        super().__init__(row_type, is_channels_first)
        self._path, self._encoder = path, Encoder(path, self._shape[:2], rate, codec)
        self._waiting: Sequence[NDArray[Any]] = ()

    def _encode(self, frame: NDArray[Any]) -> None:
        self._waiting = (*self._waiting, frame)
        if len(self._waiting) == 2:  # the first of each call becomes a key frame
            self._flush()

    def _flush(self) -> None:
        frames: Any = self._waiting
        self._waiting = ()
        self._encoder.add(frames)

    def close(self) -> None:
        """Finish the file."""
        try:
            self._flush()
        finally:
            self._encoder.close()

    def _encoded(self) -> Column:
        frames, (height, width, _) = np.arange(self._encoder.count), self._shape
        return VideoColumn([Video(File(self._path))], 0 * frames, frames, (height, width))


class ImageSink(_CameraSink):
    """Keeps an image file of each frame, on the disk of `folder`."""

    def __init__(
        self, row_type: RowType, is_channels_first: bool, folder: Path, *, jpeg: bool
    ) -> None:
        super().__init__(row_type, is_channels_first)
        self._spool, self._jpeg = Spool(folder), jpeg

    def _encode(self, frame: NDArray[Any]) -> None:
        self._spool.add(encode_image(frame, "lerobot", jpeg=self._jpeg))

    def close(self) -> None:
        """Nothing is left to do."""

    def _encoded(self) -> Column:
        return Images(
            self._spool,
            "a camera",
            "lerobot",
            self._shape,
            dtype=self._dtype,
            formats=IMAGE_FORMATS,
        )
