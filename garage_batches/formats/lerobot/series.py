"""The numbered files of a folder that is being written."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import require
from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.video_copy import Stored, VideoCopy
from garage_batches.files.containers.video_encoder import LOSSLESS, Codec, Encoder
from garage_batches.files.paths import exists, size_of

FILES_IN_CHUNK, DATA_MB, VIDEO_MB = 1000, 100, 200
# lerobot looks a frame up by its time in float32, which misses its tolerance after 1,024 seconds.
_VIDEO_SECONDS = 400
_GROUP_BYTES, _MOST_WAITING = 1 << 20, 128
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

    def _next_path(self) -> Path:
        self.close()
        self._number += 1
        self.path = self._root / self._template.format(**self.place)
        writing.make_folder(self.path.parent, parents=True)
        return self.path


class Tables(Series):
    """Parquet files. Small tables wait for others, with which they make a row group."""

    _waiting: tuple[Any, ...] = ()
    _waiting_bytes = 0

    def turn(self, megabytes: float) -> None:
        """Have the next rows begin a new file, if this one has passed a size."""
        if self._file and size_of(self.path) + self._waiting_bytes > megabytes * 2**20:
            self.close()

    def write(self, table: Any) -> None:
        """Append rows."""
        if self._file is None:
            created = parquet.create(self._next_path(), table.schema, "lerobot")
            self._file = self._opened.enter_context(created)
            self._opened.push(lambda error, *_: None if error else self._write_group())
        self._waiting += (table,)
        self._waiting_bytes += table.get_total_buffer_size() + _COLUMN_BYTES * table.num_columns
        if self._waiting_bytes > _GROUP_BYTES or len(self._waiting) == _MOST_WAITING:
            self._write_group()

    def _write_group(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, (), 0
        if waiting:
            table = require("pyarrow", "lerobot").concat_tables(waiting)
            # Encoding a group takes several times its size.
            groups = max(table.get_total_buffer_size() // (2 * _GROUP_BYTES), 1)
            self._file.write_table(table, -(-len(table) // groups) or None)


class Records(Tables):
    """meta/episodes, in one file. Its columns are many, so their rows wait as arrays."""

    _parts: tuple[dict[str, Any], ...] = ()
    _parts_bytes = 0

    def add(self, columns: Mapping[str, Any], data: Mapping[str, int]) -> None:
        """Append episodes whose rows are in one data file. An array's axes become lists."""
        count = len(columns["length"])
        self._parts += ({**columns, **{f"data/{k}": np.full(count, x) for k, x in data.items()}},)
        self._parts_bytes += sum(getattr(x, "nbytes", 0) for x in columns.values())
        if self._parts_bytes > _GROUP_BYTES or len(self._parts) == _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        """Write what waits."""
        pa, parts, self._parts, self._parts_bytes = (
            require("pyarrow", "lerobot"),
            self._parts,
            (),
            0,
        )
        if parts:
            columns = {key: _joined([part[key] for part in parts], pa) for key in parts[0]}
            own = divmod(self._number + (self._file is None), FILES_IN_CHUNK)
            for key, number in zip(self.place, own, strict=True):
                columns[f"meta/episodes/{key}"] = np.full(len(columns["length"]), number)
            self.write(pa.table(columns))


def _joined(parts: Sequence[Any], pa: Any) -> Any:
    if isinstance(parts[0], list):
        return pa.array([row for part in parts for row in part])
    x = np.concatenate(parts)
    column = pa.array(x.reshape(-1))
    for size in reversed(x.shape[1:]):
        column = pa.ListArray.from_arrays(
            np.arange(0, len(column) + 1, size, dtype=np.int32), column
        )
    return column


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
        goes_on = isinstance(self._file, Encoder) and not self._is_large()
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

    def _is_large(self) -> bool:
        return exists(self.path) and size_of(self.path) > VIDEO_MB * 2**20

    def _span(self, count: int, rate: Fraction) -> dict[str, float]:
        stop = self._file.count
        span = {"from_timestamp": (stop - count) / rate, "to_timestamp": stop / rate}
        return self.place | {key: float(time) for key, time in span.items()}
