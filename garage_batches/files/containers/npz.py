"""`.npz` archives as nests of columns, read as a stream and never unpickled."""

import math
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import RangeColumn, as_rows, row_bytes
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, nested
from garage_batches.files.containers.zips import Archive
from garage_batches.files.file import File

# Deflate cannot shrink data further than this.
_MAX_RATIO = 1032
_SKIP_BYTES = 1 << 20
# A member's header, which ends with the sizes of the two fields that follow it.
_HEADER = struct.Struct("<26xHH")


def open_npz(file: File) -> dict[str, Nest]:
    """The archive's arrays by name. A slash in a name makes a group."""
    with file.opened(Archive) as archive:
        entries = [entry for name, entry in archive.entries.items() if name.endswith(".npy")]
        columns = {e.filename[:-4]: _Column(file, e, archive.member(e.filename)) for e in entries}
    return nested(columns)


class _Column(RangeColumn):
    def __init__(self, file: File, entry: zipfile.ZipInfo, member: Any) -> None:
        self._file, self._entry = file, entry
        most = min(entry.compress_size, file.size) * (_MAX_RATIO if entry.compress_type else 1)
        size = min(entry.file_size, most)
        member.seek(0)
        old = np.lib.format.read_magic(member) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(member)
        self._start = member.tell()
        self._is_plain = not (entry.compress_type or self._fortran) and self.dtype.kind in "biuf"
        self.remote = file.is_remote and self._is_plain and bool(self.shape)
        self._offset: int | None = None  # of its first row, in the archive
        self._whole: NDArray[Any] | None = None
        claimed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and claimed != size - self._start:
            raise StorageError(
                f"{member.name} claims {claimed:,} bytes for the shape {self.shape}, but holds "
                f"{size - self._start:,}."
            )

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self._fortran or not self.shape:
            self._file.check()
            if self._whole is None:
                self._whole = self._values(0, self.shape[::-1]).T
            return np.array(self._whole[start:stop] if self.shape else self._whole, order="C")
        return self._values(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def gather(self, rows: Rows) -> NDArray[Any]:
        """Rows at indices are read from where they lie, unless the member is compressed."""
        if not self._is_plain or rows[-1] - rows[0] + 1 == len(rows) > 1:
            return super().gather(rows)
        data = self._file.read_ranges(self._spans(rows))
        return np.frombuffer(bytearray().join(data), self.dtype).reshape(len(rows), *self.shape[1:])

    def prefetch(self, rows: slice | Rows) -> None:
        self._file.prefetch(self._spans(as_rows(rows)))

    def _spans(self, rows: Rows) -> Iterator[tuple[int, int]]:
        if self._offset is None:
            first = self._entry.header_offset
            skipped = sum(_HEADER.unpack(self._file.read(first, first + _HEADER.size)))
            self._offset = first + _HEADER.size + skipped + self._start
        starts = self._offset + rows.astype(np.int64) * (size := row_bytes(self))
        return ((start, start + size) for start in starts.tolist())

    def _values(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        # Readers go through a column in order, and zipfile checks its CRC on reaching the end.
        position = self._start + start * self.dtype.itemsize
        with self._file.opened(Archive) as archive:
            member = archive.member(self._entry.filename)
            if position < member.tell():
                member.seek(0)
            while member.read(min(position - member.tell(), _SKIP_BYTES)):
                pass
            data = member.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)
