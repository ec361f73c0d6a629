"""Locks between processes: a writer's on a file, and the readers' on a folder."""

import contextlib
import os
import weakref
from io import FileIO
from pathlib import Path

from garage_batches.files.writing import open_unlinked

with contextlib.suppress(ImportError):  # Windows lacks it, and the package must still import there
    import fcntl


def lock(path: Path) -> FileIO:
    """Lock a file, which is created if need be, or raise BlockingIOError if someone else has.

    The lock lasts until `unlock`, or until the result is collected or the process ends.
    """
    file = FileIO(path, "a+", opener=open_unlinked)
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
