"""Array files, and the checksums by which any of their blocks can be checked alone.

A *mark* is the file's running CRC-32 at the end of a block. So any stretch of blocks is checked by
one call, from the mark before it to the mark after it. See docs/reference/format.md.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError
from garage_batches.files.errors import damaged, failing_as
from garage_batches.files.file import File
from garage_batches.store.fetching import Range, prefetch, read_ranges, rounds
from garage_batches.store.files import ArrayFile

BLOCK_BYTES = 4096
"""A block has as many rows as fit in this, and at least one. It is part of the format."""

PIECE_BYTES = 1 << 20
"""So much stays in cache while its checksum is taken."""

Bytes = bytes | memoryview


def block_rows(row_bytes: int) -> int:
    """The number of rows in a block."""
    return max(BLOCK_BYTES // row_bytes, 1) if row_bytes else 1 << 62


def trailer_bytes(rows: int, row_bytes: int) -> int:
    """The size of what follows the rows of a file that has marks. One block needs none."""
    blocks = -(-rows // block_rows(row_bytes))
    return 4 * blocks if blocks > 1 else 0


class Marker:
    """Takes the marks of a file as its rows go by.

    Attributes:
        crc32: The checksum of the header and the rows so far.
    """

    def __init__(self, header: bytes, row_bytes: int) -> None:
        self.crc32, self._marks = zlib.crc32(header), list[int]()
        self._block = self._left = block_rows(row_bytes) * row_bytes

    def add(self, piece: memoryview) -> memoryview:
        """Note the next bytes, and give them back."""
        crc32, left, start, size = self.crc32, self._left, 0, len(piece)
        while size - start > left:  # a mark is taken only if something follows it
            self._marks.append(crc32 := zlib.crc32(piece[start : start + left], crc32))
            start, left = start + left, self._block
        self.crc32, self._left = zlib.crc32(piece[start:], crc32), left - (size - start)
        return piece

    def trailer(self) -> bytes:
        """The marks, tied to this one file by its checksum, and then a checksum of their own."""
        marks = (np.array(self._marks, np.uint32) ^ np.uint32(self.crc32)).astype("<u4").tobytes()
        return marks and marks + zlib.crc32(marks, self.crc32).to_bytes(4, "little")


def check_size(path: Path | str, found: int, size: int) -> None:
    """Refuse a file whose size is not the one that the manifest calls for."""
    if found != size:
        raise StorageError(
            f"{path} is damaged: it has {found:,} bytes, but the manifest calls for a file of "
            f"{size:,}."
        )


class StoredArray:
    """The `.npy` file of one leaf of one shard, as the manifest describes it.

    Attributes:
        marked: Whether its marks follow its rows. Before version 3 they did not.
        blocks: The number of its blocks.
        end: Where its rows end.
        trailer: Its marks, once they are known.
    """

    def __init__(self, folder: Path, file: ArrayFile, rows: int, crc32: int, marked: bool) -> None:
        self.path, self.file, self.rows = folder / file.name, file, rows
        self.marked, self._crc32, self._header = marked, crc32, file.header(rows)
        self._row_bytes = row_bytes = file.stored.row_bytes
        self.block_rows = block_rows(row_bytes)
        self.blocks = -(-rows // self.block_rows)
        self.end = len(self._header) + rows * row_bytes
        self.size = self.end + (trailer_bytes(rows, row_bytes) if marked else 0)
        self.trailer: Bytes | None = None
        self._remote: File | None = None

    def source(self) -> File:
        """The file, if it has the right size. Checksums tell whether it has changed."""
        file = self._remote or File(self.path)
        check_size(self.path, file.size, self.size)
        self._remote = file if file.is_remote else None
        return file

    @contextlib.contextmanager
    def stream(self) -> Iterator[BufferedReader]:
        """The file at its first row, if its size and header are the ones expected."""
        with failing_as("read", self.path), self.source().stream() as opened:
            self._check_header(opened.read(len(self._header)))
            yield opened

    def read_into(self, out: memoryview) -> None:
        """Fill `out` with all the rows, and check them."""
        crc32 = zlib.crc32(self._header)
        with self.stream() as opened:
            while out and (count := opened.readinto(out[:PIECE_BYTES])):
                crc32, out = zlib.crc32(out[:count], crc32), out[count:]
            self._require(crc32 == self._crc32)
            self._check_trailer(opened.read(self.size - self.end))

    def find_marks(self) -> None:
        """Check the whole of a file that has no marks, and keep in memory those it would have."""
        marker = Marker(self._header, self._row_bytes)
        with self.stream() as opened:
            while piece := opened.read(PIECE_BYTES):
                marker.add(memoryview(piece))
        self._require(marker.crc32 == self._crc32)
        self.trailer = marker.trailer()

    def is_whole(self, first: int, stop: int) -> bool:
        """Whether these blocks are all that it has."""
        return stop - first == self.blocks

    def byte_range(self, first: int, stop: int) -> tuple[int, int]:
        """Where these blocks are. The first comes with the header, and all with the trailer."""
        if self.is_whole(first, stop):
            return 0, self.size
        header, block = len(self._header), self.block_rows * self._row_bytes
        return first and header + first * block, min(header + stop * block, self.end)

    def checked(self, data: Bytes, first: int, stop: int) -> memoryview:
        """The rows in the `byte_range` of these blocks. For less than all, it needs its trailer."""
        data = memoryview(data)
        if self.is_whole(first, stop):
            self._check_trailer(data[self.end :])
            data = data[: self.end]
        if not first:
            self._check_header(data[: len(self._header)])
        self._require(zlib.crc32(data, first and self._mark(first)) == self._mark(stop))
        return data if first else data[len(self._header) :]

    def check_blocks(self, memory: memoryview, blocks: Rows) -> None:
        """Check sorted blocks of the whole file in `memory`. For many, `checked` is far slower."""
        if len(blocks) == self.blocks:
            self.checked(memory, 0, self.blocks)
            return
        header, size, crc32 = len(self._header), self.block_rows * self._row_bytes, self._crc32
        rows, stored = memory[header : self.end], np.frombuffer(memory[self.end :], "<u4")
        before, after = (stored.take([blocks - 1, blocks]) ^ np.uint32(crc32)).tolist()
        if blocks[0] == 0:
            before[0] = zlib.crc32(self._header)
        if blocks[-1] == self.blocks - 1:
            after[-1] = crc32
        each = zip((blocks * size).tolist(), before, strict=True)
        self._require([zlib.crc32(rows[at : at + size], mark) for at, mark in each] == after)

    def _mark(self, block: int) -> int:
        """The checksum of all that comes before a block."""
        if block == self.blocks:
            return self._crc32
        assert self.trailer is not None
        return int.from_bytes(self.trailer[4 * block - 4 : 4 * block], "little") ^ self._crc32

    def _check_trailer(self, trailer: Bytes) -> None:
        if self.size > self.end:
            crc32 = zlib.crc32(trailer[:-4], self._crc32)
            self._require(crc32.to_bytes(4, "little") == trailer[-4:])

    def _check_header(self, found: Bytes) -> None:
        if found != self._header:
            stored = self.file.stored
            raise damaged(
                self.path,
                f"its header does not describe the {stored.dtype} array of shape "
                f"{(self.rows, *stored.shape)} that the manifest calls for",
            )

    def _require(self, is_sound: bool) -> None:
        if not is_sound:
            raise damaged(self.path, "it does not match its checksum")


def fetched_ahead(arrays: Sequence[StoredArray]) -> Iterator[StoredArray]:
    """Files at a URL that are to be read whole, each once it and some more are on their way."""
    remaining = iter(arrays)
    for some in rounds((array.source(), 0, array.size) for array in arrays):
        prefetch(some)
        yield from itertools.islice(remaining, len(some))


class Stretch(NamedTuple):
    """Consecutive blocks of one file, which is that of the shard with the number `shard`."""

    shard: int
    array: StoredArray
    first: int
    stop: int

    @property
    def rows(self) -> range:
        """Its rows in the file."""
        size = self.array.block_rows
        return range(self.first * size, min(self.stop * size, self.array.rows))


def ranges_of(stretches: Sequence[Stretch]) -> tuple[list[StoredArray], list[Range]]:
    """The files whose trailers these stretches still need. Then where those are, and the rows."""
    sources = {array: array.source() for array in dict.fromkeys(x.array for x in stretches)}
    partial = dict.fromkeys(x.array for x in stretches if not x.array.is_whole(x.first, x.stop))
    lacking = [array for array in partial if array.trailer is None]
    return lacking, [
        *((sources[array], array.end, array.size) for array in lacking),
        *((sources[x.array], *x.array.byte_range(x.first, x.stop)) for x in stretches),
    ]


def read_stretches(stretches: Sequence[Stretch]) -> Iterator[NDArray[Any]]:
    """The rows of each stretch, checked, in the dtype that they were saved from."""
    lacking, ranges = ranges_of(stretches)
    found = read_ranges(ranges)
    for array, trailer in zip(lacking, found, strict=False):
        if array.marked:
            array.trailer = trailer
        else:
            array.find_marks()
    for stretch, data in zip(stretches, found, strict=True):
        _, array, first, stop = stretch
        stored, rows = array.file.stored, array.checked(data, first, stop)
        x: NDArray[Any] = np.ndarray((len(stretch.rows), *stored.shape), stored.dtype, rows)
        yield array.file.restore(x, array.path)
