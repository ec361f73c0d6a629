"""Paths, and what a folder holds. Links are followed, and a `Url` goes wherever a path does."""

import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from garage_batches.core.errors import StorageError
from garage_batches.files.remote.requests import without_secrets
from garage_batches.files.remote.urls import CacheFolder, StorageOptions, Url
from garage_batches.files.version import UNREADABLE, Version

PathLike = str | os.PathLike[str]
T = TypeVar("T")

# One slash is enough, since `Path` makes one of two, and on Windows a backslash of that.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:-]+:[/\\]")


def is_url(path: object) -> bool:
    """Whether a path is a `Url`, or would be taken for one."""
    if isinstance(path, str | os.PathLike):
        return bool(_URL.match(os.fspath(path)))
    return isinstance(path, Url)


def locate(
    path: PathLike, storage_options: StorageOptions = None, cache: CacheFolder = None
) -> Path:
    """`resolve`, or a new opening of a URL. A local path needs neither of the options."""
    if isinstance(path, Url):
        return path
    return Url.parse(os.fspath(path), storage_options, cache) if is_url(path) else resolve(path)


def opened_anew(path: T, storage_options: StorageOptions, cache: CacheFolder) -> T | Path:
    """A URL as a `Url` that has seen nothing yet. Anything else stays as it is."""
    if isinstance(path, Url):
        return path.afresh(storage_options, cache)
    return Url.parse(os.fspath(cast(str, path)), storage_options, cache) if is_url(path) else path


def resolve(path: PathLike) -> Path:
    """An absolute, local path, which a later change of directory or of a link does not move."""
    if is_url(path):
        raise StorageError(
            f"{without_secrets(str(path))} is a URL, but only local paths work here."
        )
    return Path(os.path.realpath(os.path.expanduser(path)))


def require_reached(path: Path) -> None:
    """Raise the error of a request that failed, which a reader may have taken for damage."""
    if isinstance(path, Url) and (failure := path.place.failure):
        path.place.failure = None
        raise failure


def is_path(value: object) -> bool:
    """Whether a value is a `PathLike`."""
    return isinstance(value, (str, os.PathLike, Url))


def exists(path: Path) -> bool:
    """Whether there is a file or a folder at `path`."""
    return path.find() is not None if isinstance(path, Url) else path.exists()


def is_file(path: Path) -> bool:
    """Whether there is a regular file at `path`."""
    return isinstance(path.find(), Version) if isinstance(path, Url) else path.is_file()


def is_folder(path: Path) -> bool:
    """Whether there is a folder at `path`."""
    return path.find() == "folder" if isinstance(path, Url) else path.is_dir()


def size_of(file: Path | str | int) -> int:
    """The size of a file, by path or descriptor. A folder or a pipe has size 0."""
    if isinstance(file, Url):
        if (version := file.find()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        return version.size if isinstance(version, Version) else 0
    found = os.fstat(file) if isinstance(file, int) else os.stat(file)
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


# Listing


def can_list(folder: Path) -> bool:
    """Whether `names_in` works there, as it does everywhere but on a web server."""
    return not isinstance(folder, Url) or folder.can_list


def names_in(folder: Path | str) -> list[str]:
    """The names in a folder. A path that is not a folder has none, but a failure is an error."""
    if isinstance(folder, Url):
        return folder.names()
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        if getattr(error, "winerror", None) == 123:  # a name that no folder can have on Windows
            return []
        raise


def in_order(names: Iterable[str]) -> list[str]:
    """Names sorted with their numbers as numbers, so that demo_2 comes before demo_10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda m: m[0].zfill(32), name), name))


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """A folder's files with these suffixes, in any letter case, `in_order`. None is hidden."""
    names = (n for n in names_in(folder) if n.lower().endswith(suffixes) and n[0] != ".")
    return [folder.absolute() / name for name in in_order(names)]


def matching(folder: Path, pattern: str) -> list[str]:
    """The relative paths of the files that fit a glob, sorted.

    Its suffix fits in any letter case, and no wildcard fits a hidden name.
    """
    pattern = re.sub(r"\.\w+$", lambda suffix: re.sub(r"[a-zA-Z]", _any_case, suffix[0]), pattern)
    if isinstance(folder, Url):
        names = _glob(folder, [part for part in pattern.split("/") if part not in ("", ".")])
    else:
        names = (name.replace(os.sep, "/") for name in glob.glob(pattern, root_dir=folder))
    return sorted(name for name in names if is_file(folder / name))


def _glob(folder: Url, patterns: list[str]) -> Iterator[str]:
    first, *rest = patterns
    for name in folder.names():
        if fnmatch.fnmatchcase(name, first) and (name[0] != "." or first[0] == "."):
            yield from (f"{name}/{x}" for x in _glob(folder / name, rest)) if rest else [name]


def literal(text: str) -> str:
    """The part of a glob that fits just this text."""
    return glob.escape(text)


def _any_case(letter: re.Match[str]) -> str:
    return f"[{letter[0].lower()}{letter[0].upper()}]"


def is_clutter(name: str) -> bool:
    """Whether a path is of a file that macOS adds when it shows, copies or zips a folder."""
    return name.rpartition("/")[2].startswith(("._", ".DS_Store"))


def versions_in(path: Path) -> dict[str, Version]:
    """Every file at any depth in a folder, by its relative path, or a file itself, as ".".

    Hidden folders, such as .git, and macOS's clutter are left out. Other hidden files are not. Of
    a folder on a web server, only the files that have been looked up are known.
    """
    if isinstance(path, Url):
        return dict(_remote_versions(path, "."))
    if is_file(path):
        return {".": Version.of(path.stat())}
    found: dict[str, Version] = {}
    pending = [("", [resolve(path)])] if is_folder(path) else []
    while pending:
        prefix, route = pending.pop()
        for name in names_in(route[-1]):
            try:
                status = os.stat(f"{route[-1]}/{name}")
            except OSError:
                found[prefix + name] = UNREADABLE
                continue
            if stat.S_ISREG(status.st_mode) and not is_clutter(name):
                found[prefix + name] = Version.of(status)
            elif stat.S_ISDIR(status.st_mode) and name[0] != ".":
                folder = resolve(route[-1] / name)
                if not os.access(folder, os.R_OK):
                    found[prefix + name] = UNREADABLE
                elif not any(above.is_relative_to(folder) for above in route):  # or it is a circle
                    pending.append((f"{prefix}{name}/", [*route, folder]))
    return found


def _remote_versions(url: Url, name: str) -> Iterator[tuple[str, Version]]:
    if isinstance(found := url.find(), Version):
        yield name, found
    for inner in url.names() if url.can_list else url.names_seen():
        if not is_clutter(inner) and (inner[0] != "." or is_file(url / inner)):
            yield from _remote_versions(url / inner, f"{name}/{inner}".removeprefix("./"))
