"""What Windows does in place of `flock`, and its refusal to replace a file that is open."""

import errno
import os
import sys
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import TypeVar

PATIENCE = 2.0
"""The seconds to wait for another process, such as a reader or a virus scanner, to close a file."""

T = TypeVar("T")


def patiently(action: Callable[[], T]) -> T:
    """Do `action`. On Windows, where a file in use is a PermissionError, try again for a while."""
    if sys.platform == "win32":
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                return action()
            except PermissionError:
                time.sleep(0.005)
    return action()


if sys.platform == "win32":
    import _winapi
    import msvcrt

    _LOCKED_BYTE = 1 << 30  # past the contents, since nobody else can read what is locked
    _DELETE, _SHARE_READ_WRITE, _SHARE_DELETE = 0x10000, 0x3, 0x4
    _OPENS_FOLDERS = 0x02000000  # FILE_FLAG_BACKUP_SEMANTICS

    def lock(file: FileIO) -> None:
        """Lock a file, or raise BlockingIOError if someone else has."""
        try:
            _locking(file, msvcrt.LK_NBLCK)
        except PermissionError:
            raise BlockingIOError(errno.EAGAIN, "The file is locked") from None

    def unlock(file: FileIO) -> None:
        """End a lock at once. After only closing the file, Windows may take its time."""
        _locking(file, msvcrt.LK_UNLCK)

    def pin(folder: Path) -> int:
        """A descriptor of the folder. While it is open, nobody gets the right to delete that."""
        return patiently(lambda: _open_folder(folder, _winapi.GENERIC_READ, _SHARE_READ_WRITE))

    def require_unpinned(folder: Path) -> None:
        """Ask for the right to delete the folder, and give it back."""
        os.close(_open_folder(folder, _DELETE, _SHARE_READ_WRITE | _SHARE_DELETE))

    def _locking(file: FileIO, mode: int) -> None:
        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), mode, 1)
        file.seek(0)

    def _open_folder(folder: Path, access: int, share: int) -> int:
        handle = _winapi.CreateFile(
            str(folder), access, share, 0, _winapi.OPEN_EXISTING, _OPENS_FOLDERS, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
