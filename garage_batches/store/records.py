"""Record files: the frames or strings of one leaf of a shard, each encoded alone, end to end.

The leaf's `.npy` file then holds *spans*: where each record starts and stops.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import RowType
from garage_batches.files import writing
from garage_batches.files.file import File
from garage_batches.files.paths import is_url
from garage_batches.files.remote.ranges import forget_fetched
from garage_batches.store.codecs import TEXT, RecordError, is_sound
from garage_batches.store.fetching import Range, read_ranges
from garage_batches.store.files import ArrayFile
from garage_batches.store.spooled import SpooledFrames

# Records of about this decoded size are read together, which is faster than reading each in turn.
_READ_BYTES = 1 << 22


def write_records(
    path: Path, file: ArrayFile, arrays: Iterable[NDArray[Any]], encoded: Iterable[Any]
) -> Rows:
    """Encode the rows of these arrays into a durable file, one at a time, and give the spans.

    `encoded` has an entry of a `Part`'s for each array, or None.
    """
    sizes: list[int] = []

    def pieces() -> Iterator[bytes]:
        for x, ready in zip(arrays, encoded, strict=True):
            for record in _records_of(file, x, len(sizes), ready):
                sizes.append(len(record))
                yield record

    writing.write_file(path, pieces())
    offsets = offsets_of(np.array(sizes, np.int64))
    return np.stack([offsets[:-1], offsets[1:]], 1)


def _records_of(file: ArrayFile, x: Any, first: int, encoded: Any) -> Iterator[bytes]:
    """The records of some rows of a file, the first of which has the number `first`."""
    assert file.codec
    if isinstance(x, SpooledFrames):
        yield from x.records(first)
        return
    values: Iterable[Any] = x.flat
    if file.codec is not TEXT:
        indices = np.ndindex(x.shape[: 1 + file.outer_axes])
        values = (np.asarray(x[index], file.stored.dtype) for index in indices)
    for row, value in enumerate(values):
        if encoded is not None and isinstance(encoded[row], bytes):
            yield file.codec.record_of(encoded[row], first + row)
        else:
            yield file.codec.encode(value, first + row)


class RecordFile:
    """A record file of `size` bytes, to decode rows from. `mapped` views it, if it is mapped."""

    def __init__(
        self, folder: Path, file: ArrayFile, size: int, mapped: memoryview | None = None
    ) -> None:
        self._path, self._file, self._size = folder / file.records_name, file, size
        self._mapped, record_bytes = mapped, file.record_type.row_bytes
        self._remote = File(self._path) if is_url(folder) else None
        self._per_row = math.prod(file.stored.shape[: file.outer_axes])
        self._per_read = _READ_BYTES // (record_bytes + 256) + 1
        # No codec makes a frame nearly so much larger.
        self._longest = size if file.codec is TEXT else 16 * record_bytes + 4096

    def decode(
        self,
        rows: Rows,
        spans: Rows,
        x: NDArray[Any],
        slots: Rows,
        fetched: Iterator[bytes] | None = None,
    ) -> None:
        """Decode rows, whose records lie at these spans, into `x[slots]`. `x` is contiguous.

        `fetched` gives the bytes of their `ranges` next, if the caller is reading those.
        """
        file, count = self._file, self._per_row
        assert file.codec
        if RowType.of(x) != file.row_type:  # the data set's other shards need a wider one
            own = np.empty((len(rows), *file.stored.shape), file.row_type.dtype)
            self.decode(rows, self._own(spans), own, np.arange(len(rows)), fetched)
            x[slots] = RowType.of(x).cast(own)
            return
        if self._remote and fetched is None:
            fetched = read_ranges(self.ranges(spans))
        if file.outer_axes:
            x, spans = x.reshape(len(x) * count, *file.record_type.shape), spans.reshape(-1, 2)
            rows, slots = ((y[:, None] * count + np.arange(count)).ravel() for y in (rows, slots))
        for first in range(0, len(rows), self._per_read):
            at = slice(first, first + self._per_read)
            records = list(islice(fetched, len(rows[at]))) if fetched else self._read(spans[at])
            try:
                file.codec.decode_into(records, rows[at].tolist(), x, slots[at].tolist())
            except RecordError as error:
                raise self._damaged(rows[first + error.index] // count, error) from None

    def contents(self, rows: Rows, spans: Rows) -> NDArray[np.object_]:
        """The encoded bytes of rows of one record each, which lie at these spans."""
        records = self._read(spans)
        for row, record in zip(rows.tolist(), records, strict=True):
            if not is_sound(record, row):
                raise self._damaged(row, "does not match its checksum")
        return np.array([bytes(record[:-4]) for record in records], object)

    def _damaged(self, row: int, reason: object) -> StorageError:
        forget_fetched(self._path)
        offsets = f"its offsets in {self._file.name}"
        return StorageError(f"{self._path} is damaged, or else {offsets} are: row {row} {reason}.")

    def ranges(self, spans: Rows) -> list[Range]:
        """Where the records at these spans are, in a file at a URL."""
        assert self._remote
        return [(self._remote, start, stop) for start, stop in self._possible(self._own(spans))]

    def _own(self, spans: Rows) -> Rows:
        """Spans without the padding for other shards' wider rows."""
        return spans[(slice(None), *map(slice, self._file.stored.shape[: self._file.outer_axes]))]

    def _read(self, spans: Rows) -> Sequence[bytes | memoryview]:
        if (mapped := self._mapped) is not None:
            return [mapped[a:b] if 0 <= a < b <= self._size else b"" for a, b in spans.tolist()]
        # Records have checksums, so a file that was touched since the last read is still good.
        return (self._remote or File(self._path)).read_ranges(self._possible(spans))

    def _possible(self, spans: Rows) -> list[tuple[int, int]]:
        """A span that cannot be right gives an empty record."""
        size, longest, pairs = self._size, self._longest, spans.reshape(-1, 2).tolist()
        return [(a, b) if 0 <= a < b <= min(size, a + longest) else (0, 0) for a, b in pairs]
