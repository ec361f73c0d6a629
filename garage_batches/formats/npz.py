"""`.npz` archives as nests of columns, read as a stream and never unpickled."""

import contextlib
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.formats.columns import FileColumn, nested

SIGNATURE = b"PK"
# Deflate cannot shrink data further than this.
_MAX_RATIO = 1032


def open_npz(path: Path, stack: contextlib.ExitStack) -> dict[str, Nest]:
    """The archive's arrays by name. A slash in a name makes a group."""
    archive = stack.enter_context(zipfile.ZipFile(path))
    columns = {}
    for entry in archive.infolist():
        if entry.filename.endswith(".npy"):
            most = min(entry.compress_size, path.stat().st_size)
            most *= _MAX_RATIO if entry.compress_type else 1
            member = stack.enter_context(archive.open(entry))
            columns[entry.filename[:-4]] = _Column(member, min(entry.file_size, most))
    return nested(columns)


class _Column(FileColumn):
    def __init__(self, member: Any, size: int) -> None:
        self._member = member
        old = np.lib.format.read_magic(member) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(member)
        self._start = member.tell()
        self._whole: NDArray[Any] | None = None
        claimed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and claimed != size - self._start:
            raise StorageError(
                f"{member.name} claims {claimed:,} bytes for the shape {self.shape}, but holds "
                f"{size - self._start:,}."
            )

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self._fortran or not self.shape:
            if self._whole is None:
                self._whole = self._values(0, self.shape[::-1]).T
            return np.array(self._whole[start:stop] if self.shape else self._whole, order="C")
        return self._values(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _values(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        # Readers go through a column in order, and zipfile checks its CRC on reaching the end.
        position = self._start + start * self.dtype.itemsize
        if position < self._member.tell():
            self._member.seek(0)
        self._member.read(position - self._member.tell())
        data = self._member.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)
