"""TFRecord files of `tf.train.Example`s.

The messages are walked here, and not by protobuf, which cannot say where in the file an image lies.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require
from garage_batches.files.file import File
from garage_batches.files.remote.ranges import forget_fetched

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_MAX_RECORD_BYTES = 1 << 31  # protobuf's own limit
_MAX_VARINT_BYTES = 10
# The fields of a Feature, and the sizes of protobuf's fixed-width wire types.
BYTES, FLOATS, INTEGERS = 1, 2, 3
_FIXED_SIZES = {1: 8, 5: 4}

Span = tuple[int, int]


class _Bytes(Protocol):
    def __getitem__(self, span: slice, /) -> bytes: ...


class Record(NamedTuple):
    """Where a record's data lies."""

    file: File
    start: int
    size: int

    def read(self) -> "Example":
        """The whole record, checked against its checksum."""
        stop = self.start + self.size
        data, checksum = self.file.read_ranges([(self.start, stop), (stop, stop + _CHECKSUM_BYTES)])
        if _checksum(data).to_bytes(_CHECKSUM_BYTES, "little") != checksum:
            forget_fetched(self.file.path)
            raise StorageError(
                f"The record at byte {self.start - _HEADER.size:,} of {self.file.path.name} does "
                "not match its checksum. Download the file again."
            )
        return Example(self, data)


def peek(records: Iterable[Record]) -> Iterator["Example"]:
    """Each record in turn. Only the features that are asked for are read, so nothing is checked."""
    for record in records:
        with record.file.stream() as stream:
            yield Example(record, _Unread(stream, record.start))


class _Unread:
    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file, self._start = file, start

    def __getitem__(self, span: slice, /) -> bytes:
        self._file.seek(self._start + span.start)
        return self._file.read(span.stop - span.start)


def records(file: File) -> Iterator[Record]:
    """A file's records, of which only the headers are read."""
    position, end = 0, file.size
    with file.stream() as stream:
        while position < end:
            stream.seek(position)
            header = stream.read(_HEADER.size)
            size, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
            where = f"The record at byte {position:,} of {file.path.name}"
            if checksum != _checksum(header[:8]):
                forget_fetched(file.path)
                raise StorageError(f"{where} has a header that does not match its checksum.")
            if size > _MAX_RECORD_BYTES:
                raise StorageError(f"{where} is over the limit of {_MAX_RECORD_BYTES:,} bytes.")
            yield Record(file, position + _HEADER.size, size)
            position += _HEADER.size + size + _CHECKSUM_BYTES
            if position > end:
                raise StorageError(f"{where} is cut short. Download the file again.")


def _checksum(data: bytes) -> int:
    crc: int = require("google_crc32c", "rlds").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Example:
    """A record's features by key. Each is a flat list, and an absent one is empty."""

    def __init__(self, record: Record, data: _Bytes) -> None:
        self._record, self._data = record, data
        self._features: dict[str, Span] = {}
        for features in self._values((0, record.size), 1):
            for entry in self._values(features, 1):
                key = b"".join(data[a:b] for a, b in self._values(entry, 1))
                for feature in self._values(entry, 2):
                    self._features[key.decode()] = feature

    def strings(self, key: str) -> list[bytes]:
        """A feature's byte strings."""
        return [self._data[a:b] for a, b in self._list(key, BYTES)]

    def column(self, key: str) -> "Strings":
        """A feature's byte strings, left in the file."""
        spans = np.array(self._list(key, BYTES), np.int64).reshape(-1, 2)
        return Strings(self._record.file, spans + self._record.start)

    def floats(self, key: str) -> NDArray[np.float32]:
        """A feature's floats."""
        return np.frombuffer(self._joined(key, FLOATS), "<f4")

    def integers(self, key: str) -> NDArray[np.int64]:
        """A feature's integers, which are stored in groups of 7 bits, the lowest first."""
        data = np.frombuffer(self._joined(key, INTEGERS), np.uint8)
        stops = np.flatnonzero(data < 0x80) + 1
        sizes = np.diff(stops, prepend=0)
        if sizes.sum() != len(data) or sizes.max(initial=0) > _MAX_VARINT_BYTES:
            raise self._malformed()
        values = np.zeros(len(stops), np.uint64)
        for group in range(sizes.max(initial=0)):
            longer = sizes > group
            bits = data[(stops - sizes)[longer] + group] & 0x7F
            values[longer] |= bits.astype(np.uint64) << np.uint64(7 * group)
        return values.view(np.int64)

    def _joined(self, key: str, kind: int) -> bytes:
        """Numbers are packed into one value, or are one value each. The bytes are the same."""
        return b"".join(self._data[a:b] for a, b in self._list(key, kind))

    def _list(self, key: str, kind: int) -> list[Span]:
        lists = self._values(self._features.get(key, (0, 0)), kind)
        return [value for values in lists for value in self._values(values, 1)]

    def _values(self, message: Span, field: int) -> Iterator[Span]:
        """Where each value of one field of a message lies."""
        position, end = message
        while position < end:
            tag, start = self._varint(position)
            if tag & 7 in _FIXED_SIZES:
                position = start + _FIXED_SIZES[tag & 7]
            elif tag & 7 == 0:
                _, position = self._varint(start)
            else:
                size, start = self._varint(start)
                position = start + size
            if position > end or tag & 7 not in (0, 2, *_FIXED_SIZES):
                raise self._malformed()
            if tag >> 3 == field:
                yield start, position

    def _varint(self, position: int) -> tuple[int, int]:
        """The number at a position, and the position after it."""
        value = 0
        for count, byte in enumerate(self._data[position : position + _MAX_VARINT_BYTES]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise self._malformed()

    def _malformed(self) -> StorageError:
        return StorageError(
            f"The record at byte {self._record.start - _HEADER.size:,} of "
            f"{self._record.file.path.name} is damaged, or is not a tf.train.Example."
        )


class Strings(Column):
    """A column of byte strings at known places in a file."""

    dtype = np.dtype(object)

    def __init__(self, file: File, spans: NDArray[np.int64]) -> None:
        self._file, self._spans, self.shape = file, spans, (len(spans),)
        self.remote = file.is_remote

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch these strings."""
        self._file.prefetch(self._spans[rows].tolist())

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These strings."""
        return np.fromiter(self._file.read_ranges(self._spans[rows].tolist()), object, len(rows))
