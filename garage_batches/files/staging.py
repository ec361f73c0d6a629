"""Writing a file or a folder out of sight, so that it appears whole or not at all."""

import contextlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from garage_batches.core.errors import StorageError
from garage_batches.files.errors import failing_as
from garage_batches.files.locks import lock, unlock
from garage_batches.files.writing import make_folder, replace, sync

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
    # Some file systems keep locks to one machine. So the lock file names its machine and its
    # destination, and a folder that shares neither with this one is left alone.
    owner = [os.fsencode(f"host {platform.node()}"), os.fsencode(f"for {destination}")]
    for other in parent.glob(f"{_STAGING}*/lock"):
        with contextlib.suppress(OSError):
            if set(other.read_bytes().splitlines()) & set(owner):
                unlock(lock(other))  # so its owner is gone. Windows deletes no file that is open
                shutil.rmtree(other.parent)
    with contextlib.ExitStack() as stack:
        made = tempfile.TemporaryDirectory(prefix=_STAGING, dir=parent, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(made))
        with contextlib.suppress(OSError):  # where there are no locks, nobody deletes
            stack.enter_context(lock(scratch / "lock")).write(b"\n".join(owner))
        yield scratch
