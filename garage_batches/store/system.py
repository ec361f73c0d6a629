"""Every call that the package makes to the operating system, for the files that it keeps."""

import contextlib
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError

PathLike = str | os.PathLike[str]

_PIECE = 1 << 20


def resolve(path: PathLike) -> Path:
    """An absolute path, which a later change of directory or of a link does not move."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def pin(folder: Path, *, alone: bool = False) -> int:
    """Keep writers from deleting shards until the returned descriptor is closed.

    With `alone`, raise BlockingIOError if someone else is doing so.
    """
    import fcntl  # absent on Windows, where the rest of the package must still import

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except OSError:
        # Where a folder cannot be locked it can still be read, since no writer then deletes.
        if alone:
            os.close(descriptor)
            raise
    return descriptor


@contextlib.contextmanager
def failing_as(verb: str, path: Path | str) -> Iterator[None]:
    """Turn the system's errors into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, *parts: Any) -> int:
    """Write a file durably, never through a link, and return its checksum."""
    crc32 = 0
    with failing_as("write", path), open(path, "wb", opener=_open_unlinked) as file:
        for piece in itertools.chain(*map(pieces, parts)):
            file.write(piece)
            crc32 = zlib.crc32(piece, crc32)
        file.flush()
        os.fsync(file.fileno())
    return crc32


def _open_unlinked(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def bytes_of(x: NDArray[Any]) -> memoryview:
    """A contiguous array's memory, even in the dtypes that have no buffer format."""
    return x.reshape(-1).view(np.uint8).data if x.nbytes else memoryview(b"")


def pieces(data: Any) -> Iterator[memoryview]:
    """Bytes or an array, in pieces that stay in cache while their checksum is taken."""
    view = bytes_of(data) if isinstance(data, np.ndarray) else memoryview(data)
    return (view[start : start + _PIECE] for start in range(0, len(view), _PIECE))


def open_file(path: Path | str) -> FileIO:
    """Open a file for reading. A pipe in its place does not block."""
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


@contextlib.contextmanager
def staging(path: Path, *, folder: bool) -> Iterator[Path]:
    """A place to write, from which the result is moved to `path` in one step."""
    with failing_as("write", path):
        if not folder:
            if path.exists() and not path.is_file():
                raise StorageError(f"{path} is not a file, so it is not replaced.")
        elif path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise StorageError(f"{path} exists already. Remove it, or name a new folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".garage_batches-", dir=path.parent) as temporary:
            yield (staged := Path(temporary, "new"))
            for written in Path(temporary).rglob("*"):
                sync_folder(written)
            os.replace(staged, path)
        sync_folder(path.parent)
