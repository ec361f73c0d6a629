"""The numbered files of a folder that is being written."""

import contextlib
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from garage_batches.core.errors import require
from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.video import LOSSLESS, Codec, Encoder
from garage_batches.files.containers.video_copy import Stored, VideoCopy
from garage_batches.files.paths import exists, size_of

FILES_IN_CHUNK, DATA_MB, VIDEO_MB = 1000, 100, 200
# lerobot looks a frame up by its time in float32, which misses its tolerance after 1,024 seconds.
_VIDEO_SECONDS = 400
_GROUP_MB = 1
_COLUMN_BYTES = 512  # what arrow keeps beside the values


class Series:
    """The files of one template, numbered from `first`. No episode is split between two."""

    def __init__(self, root: Path, template: str, first: int, stack: contextlib.ExitStack) -> None:
        self._root, self._template, self._number = root, template, first - 1
        self._file: Any = None
        self.path = root
        self._opened = stack.enter_context(contextlib.ExitStack())

    @property
    def place(self) -> dict[str, int]:
        """The numbers of the current file."""
        chunk, file = divmod(self._number, FILES_IN_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def close(self) -> None:
        """Finish the current file."""
        self._opened.close()
        self._file = None

    def _is_over(self, megabytes: int) -> bool:
        return exists(self.path) and size_of(self.path) > megabytes * 2**20

    def _next_path(self) -> Path:
        self.close()
        self._number += 1
        self.path = self._root / self._template.format(**self.place)
        writing.make_folder(self.path.parent, parents=True)
        return self.path


class Tables(Series):
    """Parquet files. Small tables wait for others, with which they make a row group."""

    def write(self, table: Any, megabytes: int = 1 << 40) -> None:
        """Append rows, in a new file if this one has passed a size."""
        if self._file is None or (not self._waiting and self._is_over(megabytes)):
            created = parquet.create(self._next_path(), table.schema, "lerobot")
            self._file = self._opened.enter_context(created)
            self._waiting: list[Any] = []
            self._waiting_bytes = 0
            self._opened.callback(self._flush)
        self._waiting.append(table)
        self._waiting_bytes += table.get_total_buffer_size() + _COLUMN_BYTES * table.num_columns
        if self._waiting_bytes > min(_GROUP_MB, megabytes) * 2**20:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            self._file.write_table(require("pyarrow", "lerobot").concat_tables(waiting))


class Videos(Series):
    """A camera's videos. Each method appends an episode's frames, and returns where they are."""

    def encode(
        self,
        blocks: Iterable[NDArray[Any]],
        count: int,
        size: tuple[int, ...],
        rate: Fraction,
        codec: Codec,
    ) -> dict[str, float]:
        """Encode `count` frames of one size, which come in blocks."""
        goes_on = isinstance(self._file, Encoder) and not self._is_over(VIDEO_MB)
        # To delete an episode, lerobot encodes the rest of its file again, with some loss.
        if not goes_on or codec is LOSSLESS or self._file.count + count > _VIDEO_SECONDS * rate:
            self._file = Encoder(self._next_path(), size, rate, codec)
            self._opened.callback(self._file.close)
        for block in blocks:
            self._file.add(block)
        return self._span(count, rate)

    def copy(self, stored: Stored, rate: Fraction) -> dict[str, float]:
        """Copy frames as they are stored. Episodes that shared a file go on sharing one."""
        video, count = stored.video, len(stored.frames)
        goes_on = isinstance(self._file, VideoCopy) and self._file.video is video
        if not goes_on or self._file.count + count > max(_VIDEO_SECONDS * rate, video.count):
            self._file = copy = VideoCopy(self._next_path(), stored, rate)
            self._opened.push(lambda error, *_: None if error else copy.close())
        self._file.add(stored.frames)
        return self._span(count, rate)

    def _span(self, count: int, rate: Fraction) -> dict[str, float]:
        stop = self._file.count
        span = {"from_timestamp": (stop - count) / rate, "to_timestamp": stop / rate}
        return self.place | {key: float(time) for key, time in span.items()}
