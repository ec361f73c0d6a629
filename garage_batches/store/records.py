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
    decode, record_type = file.codec.decode, file.record_type
    count = math.prod(file.stored.shape[: file.outer_axes])  # the records in a row
    if file.outer_axes:
        x = x.reshape(len(x) * count, *record_type.shape)
        rows, slots = ((y[:, None] * count + np.arange(count)).ravel() for y in (rows, slots))
    # No codec makes a frame nearly so much larger, so a damaged span is not even read.
    longest = size if file.codec is TEXT else 16 * record_type.row_bytes + 4096
    records = zip(rows.tolist(), spans.reshape(-1, 2).tolist(), slots.tolist(), strict=True)
    with system.reading(path) as read:
        for number, (start, stop), slot in records:
            try:
                if not (0 <= start < stop <= size and stop - start <= longest):
                    raise RecordError(f"cannot lie from byte {start:,} to byte {stop:,}")
                x[slot] = decode(read(stop - start, start), record_type, number)
            except RecordError as error:
                raise StorageError(
                    f"{path} is damaged, or else its offsets in {file.name} are: row "
                    f"{number // count} {error}."
                ) from None
