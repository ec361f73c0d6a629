"""Record files: the frames or strings of one leaf of a shard, each encoded alone, end to end.

The leaf's `.npy` file then holds *spans*: where each record starts and stops.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.errors import StorageError
from garage_batches.store import system
from garage_batches.store.codecs import TEXT, RecordError
from garage_batches.store.files import ArrayFile

# Records of about this decoded size are read together, which is faster than reading each in turn.
_READ_BYTES = 1 << 22


def write_records(path: Path, file: ArrayFile, arrays: Iterable[NDArray[Any]]) -> Rows:
    """Encode the rows of these arrays into a durable file, one at a time, and give the spans."""
    sizes: list[int] = []

    def pieces() -> Iterator[bytes]:
        for x in arrays:
            for record in records_of(file, x, len(sizes)):
                sizes.append(len(record))
                yield record

    system.write_file(path, pieces())
    offsets = offsets_of(np.array(sizes, np.int64))
    return np.stack([offsets[:-1], offsets[1:]], 1)


def records_of(file: ArrayFile, x: NDArray[Any], first: int) -> Iterator[bytes]:
    """The records of some rows of a file, the first of which has the number `first`."""
    assert file.codec
    values: Iterable[Any] = x.flat
    if file.codec is not TEXT:
        indices = np.ndindex(x.shape[: 1 + file.outer_axes])
        values = (np.asarray(x[index], file.stored.dtype) for index in indices)
    return (file.codec.encode(value, number) for number, value in enumerate(values, first))


def read_records(
    path: str, file: ArrayFile, size: int, rows: Rows, spans: Rows, x: NDArray[Any], slots: Rows
) -> None:
    """Decode rows of a record file of `size` bytes into `x[slots]`. `x` must be contiguous."""
    assert file.codec
    if x.dtype != file.row_type.dtype:  # the data set's other shards need a wider one
        own = np.empty((len(rows), *file.stored.shape), file.row_type.dtype)
        read_records(path, file, size, rows, spans, own, np.arange(len(rows)))
        x[slots] = own
        return
    record_type = file.record_type
    count = math.prod(file.stored.shape[: file.outer_axes])  # the records in a row
    if file.outer_axes:
        x = x.reshape(len(x) * count, *record_type.shape)
        rows, slots = ((y[:, None] * count + np.arange(count)).ravel() for y in (rows, slots))
    # No codec makes a frame nearly so much larger. An unsound span is read as an empty record.
    longest = size if file.codec is TEXT else 16 * record_type.row_bytes + 4096
    step, spans = _READ_BYTES // (record_type.row_bytes + 256) + 1, spans.reshape(-1, 2)
    for first in range(0, len(rows), step):
        at = slice(first, first + step)
        sound = [
            x if 0 <= x[0] < x[1] <= size and x[1] - x[0] <= longest else [0, 0]
            for x in spans[at].tolist()
        ]
        records = system.read_spans(path, sound)
        try:
            file.codec.decode_into(records, rows[at].tolist(), x, slots[at].tolist())
        except RecordError as error:
            raise StorageError(
                f"{path} is damaged, or else its offsets in {file.name} are: row "
                f"{rows[first + error.index] // count} {error}."
            ) from None
