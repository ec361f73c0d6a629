"""Locks between processes: a writer's on a file, and the readers' on a folder."""

import contextlib
import errno
import os
import sys
import weakref
from io import FileIO
from pathlib import Path

if sys.platform == "win32":
    from garage_batches.files.windows import lock as _lock
    from garage_batches.files.windows import pin as _pin
    from garage_batches.files.windows import require_unpinned as _require_unpinned
    from garage_batches.files.windows import unlock as _unlock
else:
    import fcntl

    def _lock(file: FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(file: FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)

    def _pin(folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # Where a folder cannot be locked it can still be read, since no writer then deletes.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            return descriptor
        except BaseException:
            os.close(descriptor)
            raise

    def _require_unpinned(folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Readers would wait for ever if an interrupt or a fork kept the descriptor open.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


def open_unlinked(path: str, flags: int) -> int:
    """An opener for `open` that follows no link, and does not block on a pipe."""
    if sys.platform == "win32":
        if os.path.islink(path):
            raise OSError(errno.ELOOP, "It is a symbolic link")
        return os.open(path, flags, 0o666)
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def lock(path: Path) -> FileIO:
    """Lock a file, which is created if need be, or raise BlockingIOError if someone else has.

    The lock lasts until `unlock`, or until the result is collected or the process ends.
    """
    file = FileIO(path, "a+", opener=open_unlinked)
    try:
        _lock(file)
    except BaseException:
        file.close()
        raise
    return file


def unlock(file: FileIO) -> None:
    """End a lock, if it has not ended. Only closing the file would leave it to forked children."""
    if not file.closed:
        with file:
            _unlock(file)


class Pin:
    """A reader's hold on a folder. No writer deletes shards until it is released or collected."""

    def __init__(self, folder: Path) -> None:
        stack = contextlib.ExitStack()
        self.release = weakref.finalize(self, stack.close)
        if isinstance(folder, Path):  # nothing can hold a URL
            stack.callback(os.close, _pin(folder))


def require_unpinned(folder: Path) -> None:
    """Raise an OSError unless it is certain that no reader has a `Pin` on the folder."""
    _require_unpinned(folder)
