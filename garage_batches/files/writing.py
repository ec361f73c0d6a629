"""Creating, replacing and deleting files and folders, durably."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from garage_batches.files.errors import failing_as
from garage_batches.files.locks import open_unlinked
from garage_batches.files.windows import patiently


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
    """Make a file's contents, or the names in a folder, durable. Windows can only do the first."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def touch(path: Path) -> None:
    """Create an empty file, unless there is one."""
    path.touch()


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file durably, never through a link."""
    with failing_as("write", path), open(path, "wb", opener=open_unlinked) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def overwrite(path: Path, start: int, data: bytes) -> None:
    """Write over a file's bytes from `start` on."""
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)


def replace(source: Path, target: Path) -> None:
    """Give `source` the name `target`, atomically and durably."""
    patiently(lambda: os.replace(source, target))
    sync(target.parent)
