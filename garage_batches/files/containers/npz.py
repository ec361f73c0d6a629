"""`.npz` archives as nests of columns, read as a stream and never unpickled."""

import contextlib
import functools
import math
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import RangeColumn, row_bytes
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.files.handles import Handle
from garage_batches.tables.columns import nested

SIGNATURE = b"PK"
# Deflate cannot shrink data further than this.
_MAX_RATIO = 1032
_SKIP_BYTES = 1 << 20
# A member's header, which ends with the sizes of the two fields that follow it.
_HEADER = struct.Struct("<26xHH")


class _Archive:
    """An open archive, and how far each of its members has been read."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self.file = stack.enter_context(Path(path).open("rb"))  # noqa: SIM115
        self.zip = stack.enter_context(zipfile.ZipFile(self.file))
        self.member = functools.cache(lambda entry: stack.enter_context(self.zip.open(entry)))


def open_npz(path: Path, stack: contextlib.ExitStack) -> dict[str, Nest]:
    """The archive's arrays by name. A slash in a name makes a group."""
    handle, columns = Handle(path, _Archive, stack), {}
    with handle.opened() as archive:
        for entry in archive.zip.infolist():
            if entry.filename.endswith(".npy"):
                columns[entry.filename[:-4]] = _Column(handle, entry, archive.member(entry))
    return nested(columns)


class _Column(RangeColumn):
    def __init__(self, handle: Handle[_Archive], entry: zipfile.ZipInfo, member: Any) -> None:
        self._handle, self._entry = handle, entry
        most = min(entry.compress_size, handle.size) * (_MAX_RATIO if entry.compress_type else 1)
        size = min(entry.file_size, most)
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

    def gather(self, rows: Rows) -> NDArray[Any]:
        """Rows at indices are read from where they lie, unless the member is compressed."""
        is_plain = not (self._entry.compress_type or self._fortran) and self.dtype.kind in "biuf"
        if not is_plain or rows[-1] - rows[0] + 1 == len(rows) > 1:
            return super().gather(rows)
        x = np.empty((rows.size, *self.shape[1:]), self.dtype)
        with self._handle.opened() as archive:
            archive.file.seek(self._entry.header_offset)
            skipped = sum(_HEADER.unpack(archive.file.read(_HEADER.size)))
            start, size = archive.file.tell() + skipped + self._start, row_bytes(self)
            for i, row in enumerate(rows.tolist()):
                archive.file.seek(start + row * size)
                x[i] = np.frombuffer(archive.file.read(size), self.dtype).reshape(self.shape[1:])
        return x

    def _values(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        # Readers go through a column in order, and zipfile checks its CRC on reaching the end.
        position = self._start + start * self.dtype.itemsize
        with self._handle.opened() as archive:
            member = archive.member(self._entry)
            if position < member.tell():
                member.seek(0)
            while member.read(min(position - member.tell(), _SKIP_BYTES)):
                pass
            data = member.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)
