"""The calls to the operating system: paths, folders, locks, files and memory maps."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import shutil
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError

with contextlib.suppress(ImportError):  # Windows lacks it, and the package must still import there
    import fcntl

PathLike = str | os.PathLike[str]

# One slash is enough, since `Path` makes one of two.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:-]+:/")


def resolve(path: PathLike) -> Path:
    """An absolute path, which a later change of directory or of a link does not move."""
    if _URL.match(given := os.fspath(path)):
        raise StorageError(
            f"{given} is a URL, but only local paths can be read and written. Use a local path, "
            "and copy the data with the service's own tool."
        )
    return Path(os.path.realpath(os.path.expanduser(given)))


@contextlib.contextmanager
def failing_as(verb: str, path: Path | str) -> Iterator[None]:
    """Turn the system's errors into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


# Folders and files


def exists(path: Path) -> bool:
    """Whether there is a file or a folder at `path`."""
    return path.exists()


def names_in(folder: Path | str) -> list[str]:
    """The names in a folder. A path that is not a folder has none, but a failure is an error."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_in(path: Path) -> dict[str, os.stat_result]:
    """Every file at any depth in a folder, by its relative path, or a file itself, as "."."""
    found = {".": path.stat()} if path.is_file() else {}
    for folder, folders, names in os.walk(path):
        folders[:] = (name for name in folders if not name.startswith("."))  # such as .git
        inside = Path(folder).relative_to(path).parts
        for name in names:
            if os.path.isfile(file := os.path.join(folder, name)):
                found["/".join((*inside, name))] = os.stat(file)
    return found


def size_of(file: str | int) -> int:
    """The size of a file, by path or descriptor. A folder or a pipe has size 0."""
    found = os.fstat(file) if isinstance(file, int) else os.stat(file)
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


def random_name() -> str:
    """32 hex digits that no other process will choose."""
    return os.urandom(16).hex()


def make_folder(folder: Path, *, parents: bool = False) -> None:
    """Create a new folder. With `parents`, create whatever is missing of its path, durably."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()] if parents else []
    folder.mkdir(parents=parents, exist_ok=parents)
    for path in missing:
        sync(path.parent)


def remove_folder(folder: Path, names: re.Pattern[str]) -> None:
    """Delete the files whose names match, and then the folder if it is empty, as far as allowed."""
    with contextlib.suppress(OSError):
        if not folder.is_symlink():
            for name in filter(names.fullmatch, os.listdir(folder)):
                (folder / name).unlink()
            folder.rmdir()


def remove_tree(folder: Path) -> None:
    """Delete a folder and all that it holds."""
    shutil.rmtree(folder)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """An empty folder, which is deleted when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def sync(path: Path) -> None:
    """Make a file's contents, or the names in a folder, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def touch(path: Path) -> None:
    """Create an empty file, unless there is one."""
    path.touch()


def open_file(path: Path | str) -> FileIO:
    """Open a file for reading. A pipe in its place does not block."""
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def read_spans(path: str, spans: Iterable[tuple[int, int]]) -> list[bytes]:
    """The bytes of a file from each start to each stop, or as many of them as it has."""
    with failing_as("read", path):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return [os.pread(descriptor, stop - start, start) for start, stop in spans]
        finally:
            os.close(descriptor)


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> int:
    """Write a file durably, never through a link, and return its checksum."""
    crc32 = 0
    with failing_as("write", path), open(path, "wb", opener=_open_unlinked) as file:
        for piece in pieces:
            file.write(piece)
            crc32 = zlib.crc32(piece, crc32)
        file.flush()
        os.fsync(file.fileno())
    return crc32


def _open_unlinked(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def replace(source: Path, target: Path) -> None:
    """Give `source` the name `target`, atomically and durably."""
    os.replace(source, target)
    sync(target.parent)


# Locks


def lock(path: Path) -> FileIO:
    """Lock a file, which is created if need be, or raise BlockingIOError if someone else has.

    The lock lasts until `unlock`, or until the result is collected or the process ends.
    """
    file = FileIO(path, "a+", opener=_open_unlinked)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BaseException:
        file.close()
        raise
    return file


def unlock(file: FileIO) -> None:
    """End a lock, if it has not ended. Only closing the file would leave it to forked children."""
    if not file.closed:
        with file:
            fcntl.flock(file, fcntl.LOCK_UN)


class Pin:
    """A reader's hold on a folder. No writer deletes shards until it is released or collected."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self.release = weakref.finalize(self, os.close, descriptor)
        # Where a folder cannot be locked it can still be read, since no writer then deletes.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def require_unpinned(folder: Path) -> None:
    """Raise an OSError unless it is certain that no reader has a `Pin` on the folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Readers would wait for ever if an interrupt or a fork kept the descriptor open.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


# Memory maps

PAGE_BYTES = mmap.PAGESIZE

MAX_MAPPED_FILES = 20_000
"""For the whole process. Linux allows 65,530 maps, and a file takes two with the gap after it."""

_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; the mmap module lacks it

# The address of each mapped file. Threads share it, and change it only by single, atomic calls.
_mapped: set[int] = set()


class AddressSpace:
    """A stretch of addresses, which `memory` views, to map files into side by side.

    Raises:
        OSError: The system has no room for it.
    """

    def __init__(self, size: int) -> None:
        space = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory: NDArray[np.uint8] = np.frombuffer(space, np.uint8)
        self._addresses: list[int] = []
        weakref.finalize(self, _mapped.difference_update, self._addresses)

    def place(self, file: FileIO, offset: int) -> None:
        """Map a whole file at `offset`, a multiple of `PAGE_BYTES`. It may be closed afterwards."""
        address, size = self.memory.ctypes.data + offset, size_of(file.fileno())
        self._addresses.append(address)
        _mapped.add(address)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _c_mmap()(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def can_map() -> bool:
    """Whether the process may keep one more file mapped."""
    return len(_mapped) < MAX_MAPPED_FILES


def map_file(file: FileIO) -> mmap.mmap:
    """A read-only map of one file, wherever the system puts it."""
    return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


@functools.cache
def _c_mmap() -> "ctypes._NamedFuncPointer":
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return call


# Staging

_STAGING = ".garage_batches-"
# What makes a folder readable as Minari's, as LeRobot's (which has "data" too) and as ours.
_MARKERS = {"data": 1, "meta": 2, "manifest.json": 3}


@contextlib.contextmanager
def staging(path: Path, *, folder: bool) -> Iterator[Path]:
    """A place to write a file or a folder, which appears at `path` only when it is complete.

    A file replaces the one that is there, and takes its mode. A folder fills an empty one.
    """
    with failing_as("write", path):
        if folder:
            _require_vacant(path)
        elif path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file, so it is not replaced.")
        filling = path.is_dir()
        make_folder(path.parent, parents=True)
        with _scratch_folder(path if filling else path.parent, path.name) as scratch:
            yield (staged := scratch / "new")
            for written in (*staged.rglob("*"), staged):
                sync(written)
            if filling:
                _fill(path, staged)
            else:
                if path.is_file():
                    shutil.copymode(path, staged)
                replace(staged, path)


def is_vacant(path: Path) -> bool:
    """Whether `staging` can put a folder at `path`: nothing is there, or an empty folder."""
    if not path.is_dir():
        return not path.exists()
    return all(name.startswith(_STAGING) for name in os.listdir(path))


def _require_vacant(path: Path) -> None:
    if not is_vacant(path):
        raise StorageError(f"{path} exists already. Remove it, or name a new folder.")


def _fill(folder: Path, staged: Path) -> None:
    """Move what is in `staged` into an empty folder. What makes it readable goes last."""
    _require_vacant(folder)
    entries = sorted(staged.iterdir(), key=lambda entry: (_MARKERS.get(entry.name, 0), entry.name))
    try:
        for entry in entries:
            replace(entry, folder / entry.name)
    except BaseException:
        for entry in reversed(entries):
            if not entry.exists():
                os.replace(folder / entry.name, entry)
        raise


@contextlib.contextmanager
def _scratch_folder(parent: Path, destination: str) -> Iterator[Path]:
    """A hidden folder, locked while it is in use. Those that killed processes left are deleted."""
    # Some file systems keep locks to one machine, so another machine's folders are left alone,
    # unless they are for the same destination.
    tags = [f"{zlib.crc32(os.fsencode(name)):08x}" for name in (os.uname().nodename, destination)]
    for other in parent.glob(f"{_STAGING}*"):
        if any(tag in other.name for tag in tags) and (other / "lock").exists():
            with contextlib.suppress(OSError), lock(other / "lock"):
                shutil.rmtree(other)
    with contextlib.ExitStack() as stack:
        prefix = f"{_STAGING}{'-'.join(tags)}-"
        made = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(made))
        # The lock gets its name once it is held. Where there are no locks, nobody deletes.
        with contextlib.suppress(OSError):
            stack.enter_context(lock(scratch / "next"))
            os.replace(scratch / "next", scratch / "lock")
        yield scratch
