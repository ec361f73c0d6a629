"""Byte strings and rows that wait on the disk instead of in memory."""

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.layout import RowType
from garage_batches.files.errors import failing_as


class Spool(Column):
    """A column of `bytes` that grows, for one thread at a time.

    Its file has no name, so it is gone with this object, or with the process however that ends.

    Args:
        folder: A folder on the disk that is to hold it. By default, the system's temporary one.
    """

    dtype = np.dtype(object)
    any_order = True

    def __init__(self, folder: Path | None) -> None:
        self._where = folder or tempfile.gettempdir()
        with failing_as("write in", self._where):
            # With no buffer, which a forked process would write again.
            self._file = tempfile.TemporaryFile(buffering=0, prefix=".", dir=folder)  # noqa: SIM115
        self._offsets, self.shape = [0], (0,)
        # A writer that is closed at the program's end still has to read it.
        weakref.finalize(self, self._file.close).atexit = False

    def add(self, data: bytes) -> None:
        """Append a row."""
        rest = memoryview(data)
        with failing_as("write in", self._where):
            self._file.seek(self._offsets[-1])
            while rest:
                rest = rest[self._file.write(rest) :]
        self._offsets.append(self._offsets[-1] + len(data))
        self.shape = (len(self._offsets) - 1,)

    def row(self, number: int) -> bytes:
        """One row."""
        with failing_as("read in", self._where):
            self._file.seek(self._offsets[number])
            return self._file.read(self._offsets[number + 1] - self._offsets[number])

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        return np.array(list(map(self.row, rows.tolist())), object)

    def map(self) -> mmap.mmap:
        """All the rows end to end, which must not be empty, in a new map."""
        with failing_as("read in", self._where):
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)


class MappedRows(Column):
    """The bytes of a finished spool, as rows of one type.

    Rows in order, as a pass asks for them, are read through a map of their own, which takes its
    pages with it. Those that a sampler draws stay mapped.
    """

    any_order = mapped = True

    def __init__(self, spool: Spool, row_type: RowType) -> None:
        self._spool, self._row_shape, self.dtype = spool, row_type.shape, row_type.dtype
        self._drawn = self._map()
        self.shape = self._drawn.shape

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        return (self._map() if (rows[1:] >= rows[:-1]).all() else self._drawn).take(rows, 0)

    def _map(self) -> NDArray[Any]:
        return np.frombuffer(self._spool.map(), self.dtype).reshape(-1, *self._row_shape)
