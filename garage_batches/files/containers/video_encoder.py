"""Encoding RGB frames as an MP4 file, and the codecs for that."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError, require


class Codec(NamedTuple):
    """How to encode a video.

    Attributes:
        name: The codec, as a video's header states it.
        encoder: FFmpeg's encoder.
        options: The encoder's. Every other frame is a key frame, so any can be reached quickly.
        pixel_formats: That for frames whose sides are even, and that for the others.
    """

    name: str
    encoder: str
    options: Mapping[str, str]
    pixel_formats: tuple[str, str]

    def pixel_format(self, size: tuple[int, ...]) -> str:
        """How frames of this height and width are stored."""
        return self.pixel_formats[size[0] % 2 or size[1] % 2]


H264 = Codec(
    "h264",
    "libx264",
    {"g": "2", "crf": "20", "preset": "veryfast", "bf": "0"},
    ("yuv420p", "yuv444p"),
)
AV1 = Codec("av1", "libsvtav1", {"g": "2", "crf": "30", "preset": "12"}, ("yuv420p", "yuv420p"))
# A slower preset saves a sixth of the size, and takes three times as long to decode.
LOSSLESS = Codec(
    "h264", "libx264rgb", {"g": "2", "crf": "0", "preset": "ultrafast"}, ("rgb24", "rgb24")
)


class Encoder:
    """Writes RGB frames of one size in a new MP4 file. It must be closed.

    Attributes:
        count: The number of frames so far.
    """

    def __init__(
        self, path: Path, size: tuple[int, ...], rate: Fraction, codec: Codec = H264
    ) -> None:
        self._av, self._path = require("av", "video"), path
        self.count, self._format = 0, codec.pixel_format(size)
        if codec is AV1:
            os.environ.setdefault("SVT_LOG", "1")  # or it prints its settings for every file
        with self._failing():
            self._container = self._av.open(f"file:{path}", "w", format="mp4")
            self._stream = self._container.add_stream(codec.encoder, rate, dict(codec.options))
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
