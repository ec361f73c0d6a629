"""A file to read: its size and version, its bytes, and the handles that libraries open on it."""

import collections
import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError
from garage_batches.files.errors import failing_as
from garage_batches.files.pool import POOL, Handle
from garage_batches.files.remote.ranges import Contents, Stream
from garage_batches.files.remote.urls import Url, look_up
from garage_batches.files.version import Version
from garage_batches.files.windows import patiently

MAX_JSON_BYTES = 1 << 28

_ANNEX = "It is a git-annex pointer. Fetch the data with git annex get."
_POINTERS = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the data with git lfs pull.",
    b"/annex/objects/": _ANNEX,
}
_MAX_POINTER_BYTES = 1024
_END_BYTES, _FILES_AHEAD = 1 << 16, 64
_MAX_READ_BYTES = 1 << 30  # systems read at most 2 GiB in one call
_NONBLOCK = getattr(os, "O_NONBLOCK", 0)  # which Windows lacks

T = TypeVar("T")


class File:
    """A file as it was when this object was made. Nothing is opened until it is read.

    Every read is a StorageError once the file is changed, gone or closed, or if it is only a
    pointer to its contents. Threads and forked processes can share it.

    Args:
        path: Where it is.
        stack: Closes it, if given.
        version: What a listing found. By default, the present one.

    Attributes:
        path: Where it is, whatever the working folder.
        version: What it must still be.
        is_remote: Whether it is at a URL, and so gains by `prefetch`.
    """

    is_remote = False

    def __new__(cls, path: Path, *_: object, **__: object) -> "File":
        """A `Url` gives a file of its own kind."""
        return super().__new__(_RemoteFile if isinstance(path, Url) else cls)

    def __init__(
        self,
        path: Path,
        stack: contextlib.ExitStack | None = None,
        version: Version | None = None,
    ) -> None:
        self.path, self._closed = path.absolute(), False
        self.version = version or self._present_version()
        if stack is not None:
            stack.callback(self.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.path, None, self.version)

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return self.version.size

    def check(self) -> None:
        """Refuse a file that is changed, gone or closed."""
        self._require(self._present_version())

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Its bytes from `start` to `stop`, or as many of them as it has."""
        return self.read_ranges([(start, self.size if stop is None else stop)])[0]

    def read_ranges(self, ranges: Iterable[Iterable[int]]) -> list[bytes]:
        """`read`, for each start and stop."""
        with self._open() as file, failing_as("read", self.path):
            return [_read(file, start, min(stop, self.size)) for start, stop in ranges]

    def prefetch(self, ranges: Iterable[Iterable[int]]) -> None:
        """Start to fetch ranges that are about to be read, if it is remote. This does not wait."""

    def stream(self) -> BufferedReader:
        """An open file for one pass, which the caller closes."""
        return BufferedReader(self._open())

    def source(self, *, short: bool = False) -> str | Stream:
        """For a library that opens files by itself: its checked path, or a stream if it is remote.

        `short` says that the library can do with fewer bytes than it asks for.
        """
        self._open().close()
        return str(self.path)

    @contextlib.contextmanager
    def opened(
        self, opener: Callable[["File", contextlib.ExitStack], T], weight: int = 1
    ) -> Iterator[T]:
        """What `opener` makes of the file, for this thread alone until the block ends.

        The pool then keeps it for the next call, unless the block fails. It is closed through the
        stack that `opener` is given. `weight` is its share of the pool.
        """
        self.check()
        if (handle := POOL.take(self, opener)) is None:
            with contextlib.ExitStack() as stack:
                handle = Handle(self, opener, opener(self, stack), stack.pop_all(), weight)
        try:
            yield handle.value
        except BaseException:
            handle.stack.close()
            raise
        POOL.put(handle)
        if self._closed:  # by another thread, meanwhile
            POOL.close(self)

    def close(self) -> None:
        """Close its handles, for good."""
        self._closed = True
        POOL.close(self)

    def _require(self, version: Version) -> None:
        if self._closed:
            raise StorageError(f"{self.path} is closed.")
        if version != self.version:
            raise StorageError(f"{self.path} has changed since it was opened. Open it again.")

    def _present_version(self) -> Version:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{self.path} is not a file.")
        return Version.of(status)

    def _open(self) -> FileIO:
        try:
            file = open_file(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        try:
            self._require(Version.of(os.fstat(file.fileno())))
            if self.size < _MAX_POINTER_BYTES:
                self._refuse_pointer(file.read(64))
                file.seek(0)
        except BaseException:
            file.close()
            raise
        return file

    def _refuse_pointer(self, start: bytes) -> None:
        for signature, advice in _POINTERS.items():
            if start.startswith(signature):
                raise StorageError(f"{self.path}: {advice}")

    def _unreadable(self, error: OSError) -> StorageError:
        if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            return StorageError(f"{self.path} cannot be read: {error.strerror}.")
        if not self.path.is_symlink():
            return StorageError(f"{self.path} is missing.")
        if "/annex/objects/" in (target := os.readlink(self.path)):
            return StorageError(f"{self.path}: {_ANNEX}")
        return StorageError(f"{self.path} is a link to {target}, which is missing.")


class _RemoteFile(File):
    """A file at a URL. What is cached of its version can be read even once it has changed."""

    is_remote = True
    path: Url

    def check(self) -> None:
        self._require(self.version)

    def read_ranges(self, ranges: Iterable[Iterable[int]]) -> list[bytes]:
        spans = [(0, 64)] * (self.size < _MAX_POINTER_BYTES)
        data = self._contents.read([*spans, *((start, stop) for start, stop in ranges)])
        if spans:
            self._refuse_pointer(data.pop(0))
        return data

    def prefetch(self, ranges: Iterable[Iterable[int]]) -> None:
        self._contents.prefetch((start, stop) for start, stop in ranges)

    def stream(self) -> BufferedReader:
        return BufferedReader(self.source(short=True))

    def source(self, *, short: bool = False) -> Stream:
        self.read_ranges([])  # which refuses a pointer
        return Stream(self._contents, self.check, short=short)

    @property
    def _contents(self) -> Contents:
        self.check()
        if (contents := vars(self).get("_known")) is None:
            contents = self._known = Contents(self.path, self.version)
        return contents

    def _present_version(self) -> Version:
        if not isinstance(found := self.path.find(), Version):
            raise StorageError(f"{self.path} is {'not a file' if found else 'missing'}.")
        return found


def files_at(paths: Sequence[Path]) -> list[File]:
    """The `File` at each path. Those of one remote place are looked up all at once."""
    look_up(path for path in paths if isinstance(path, Url))
    return [File(path) for path in paths]


def with_ends_fetched(paths: Iterable[T]) -> Iterator[T]:
    """Each path, or whatever else these are, for a caller that opens one after another.

    Meanwhile the two ends of the next remote files are fetched, which is where indexes lie.
    """
    waiting = collections.deque[T]()
    for path in paths:
        if isinstance(path, Url) and isinstance(version := path.find(), Version):
            ends = [(0, _END_BYTES), (max(version.size - _END_BYTES, 0), version.size)]
            File(path).prefetch(ends)
        waiting.append(path)
        if len(waiting) > _FILES_AHEAD:
            yield waiting.popleft()
    yield from waiting


def merged(starts: Rows, stops: Rows, gap: int = 0) -> list[tuple[int, int]]:
    """Ranges of bytes in order, with those that overlap or are at most `gap` apart as one."""
    if not len(starts):
        return []
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    is_apart = starts[1:] - stops[:-1] > gap
    firsts, lasts = starts[np.append(True, is_apart)], stops[np.append(is_apart, True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _read(file: FileIO, start: int, stop: int) -> bytes:
    if stop <= start:
        return b""
    file.seek(start)
    data = file.read(min(stop - start, _MAX_READ_BYTES))
    return data and data + _read(file, start + len(data), stop)


def open_file(path: Path | str) -> FileIO:
    """Open a file for reading, with no checks. A pipe in its place does not block."""
    return FileIO(
        path, opener=lambda name, flags: patiently(lambda: os.open(name, flags | _NONBLOCK))
    )


def read_json(path: Path, *, finite: bool = False) -> dict[str, Any]:
    """The JSON object in a file. With `finite`, NaN and the infinities are None."""
    return parse_json(_read_text(path), path, finite=finite)


def read_json_lines(path: Path, *, finite: bool = False) -> list[dict[str, Any]]:
    """The JSON object on each line of a file."""
    lines = _read_text(path).splitlines()
    return [parse_json(line, path, finite=finite) for line in lines if line.strip()]


def parse_json(text: bytes, path: Path, *, finite: bool = False) -> dict[str, Any]:
    """The JSON object in a text that was read from `path`."""
    try:
        value = json.loads(text, parse_constant=(lambda _: None) if finite else None)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is not a valid JSON object: {error}.") from error
    if not isinstance(value, dict):
        raise StorageError(f"{path} is not a valid JSON object: it holds {value!r:.40}.")
    return value


def _read_text(path: Path) -> bytes:
    if (file := File(path)).size > MAX_JSON_BYTES:
        raise StorageError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes.")
    return file.read()
