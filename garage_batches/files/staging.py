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
from garage_batches.files.paths import PathLike, exists, is_folder, locate, names_in
from garage_batches.files.remote import uploads
from garage_batches.files.remote.leases import Lease
from garage_batches.files.remote.urls import StorageOptions, Url, afresh
from garage_batches.files.writing import make_folder, random_name, replace, sync, temporary_folder

_STAGING = ".garage_batches-"
# What makes a folder readable as Minari's, as LeRobot's (which has "data" too) and as ours.
_MARKERS = {"data": 1, "meta": 2, "manifest.json": 3}
_MARKER_FILES = ("metadata.json", "info.json", "manifest.json")
_UPLOADING = ".garage_batches.uploading"


def destination(path: PathLike, storage_options: StorageOptions = None) -> Path:
    """A path or a URL to write to, as it is now. A place that is only read is refused."""
    if isinstance(found := afresh(locate(path, storage_options)), Url):
        uploads.require_writable(found)
    return found


def staging(path: Path, *, folder: bool) -> contextlib.AbstractContextManager[Path]:
    """A local place to write a file or a folder, which appears at `path` only once complete.

    A file replaces the one that is there, and takes its mode. A folder fills an empty one.
    """
    return _uploading(path, folder) if isinstance(path, Url) else _moving(path, folder)


@contextlib.contextmanager
def _moving(path: Path, folder: bool) -> Iterator[Path]:
    with failing_as("write", path):
        if folder:
            require_vacant(path)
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


@contextlib.contextmanager
def _uploading(url: Url, folder: bool) -> Iterator[Path]:
    if folder:
        require_vacant(url)
    elif is_folder(url):
        raise StorageError(f"{url} is not a file, so it is not replaced.")
    with failing_as("write", url), temporary_folder() as scratch:
        yield (staged := scratch / "new")
        if folder:
            lease = Lease(url)
            try:
                lease.hold()
                _upload_folder(url, staged)
            finally:
                lease.release()
        else:
            uploads.upload({url: staged})


def _upload_folder(url: Url, staged: Path) -> None:
    """A mark keeps out our readers, and later writers. Other libraries' go by the last file."""
    files = {url / x.relative_to(staged): x for x in staged.rglob("*") if x.is_file()}
    if not uploads.swap(url / _UPLOADING, [None], random_name().encode()):
        raise _unfinished(url)
    sent: list[Url] = []
    try:
        if not _is_empty(afresh(url), but=_UPLOADING):  # another writer has come and gone
            raise _occupied(url)
        sent += files
        for is_last in (False, True):
            uploads.upload({k: x for k, x in files.items() if (x.name in _MARKER_FILES) == is_last})
    except BaseException:
        with contextlib.suppress(StorageError):
            uploads.remove(sent)
            uploads.remove([url / _UPLOADING])
        raise
    uploads.remove([url / _UPLOADING])


def require_finished(path: Path) -> None:
    """Refuse a folder of which only some files may have been uploaded."""
    if isinstance(path, Url) and path.is_writable and _UPLOADING in names_in(path):
        raise _unfinished(path)


def is_vacant(path: Path) -> bool:
    """Whether `staging` can put a folder at `path`: nothing is there, or an empty folder."""
    return _is_empty(path) if is_folder(path) else not exists(path)


def require_vacant(path: Path) -> None:
    """Refuse a path unless it `is_vacant`."""
    require_finished(path)
    if not is_vacant(path):
        raise _occupied(path)


def _is_empty(folder: Path, but: str = _STAGING) -> bool:
    return all(name.startswith((_STAGING, but)) for name in names_in(folder))


def _occupied(path: Path) -> StorageError:
    return StorageError(f"{path} exists already. Remove it, or name a new folder.")


def _unfinished(url: Url) -> StorageError:
    return StorageError(
        f"{url} is being uploaded by another writer, or its upload was cut off. If nothing is "
        "writing there, remove the folder and write it again."
    )


def _fill(folder: Path, staged: Path) -> None:
    """Move what is in `staged` into an empty folder. What makes it readable goes last."""
    require_vacant(folder)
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
