"""Paths, and what a folder holds. Links are followed."""

import glob
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from garage_batches.core.errors import StorageError

PathLike = str | os.PathLike[str]

# One slash is enough, since `Path` makes one of two, and on Windows a backslash of that.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:-]+:[/\\]")


def resolve(path: PathLike) -> Path:
    """An absolute path, which a later change of directory or of a link does not move."""
    if _URL.match(given := os.fspath(path)):
        raise StorageError(
            f"{given} is a URL, but only local paths can be read and written. Use a local path, "
            "and copy the data with the service's own tool."
        )
    return Path(os.path.realpath(os.path.expanduser(given)))


def is_path(value: object) -> bool:
    """Whether a value is a `PathLike`."""
    return isinstance(value, (str, os.PathLike))


def exists(path: Path) -> bool:
    """Whether there is a file or a folder at `path`."""
    return path.exists()


def is_file(path: Path) -> bool:
    """Whether there is a regular file at `path`."""
    return path.is_file()


def is_folder(path: Path) -> bool:
    """Whether there is a folder at `path`."""
    return path.is_dir()


def size_of(file: Path | str | int) -> int:
    """The size of a file, by path or descriptor. A folder or a pipe has size 0."""
    found = os.fstat(file) if isinstance(file, int) else os.stat(file)
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


# Listing


def names_in(folder: Path | str) -> list[str]:
    """The names in a folder. A path that is not a folder has none, but a failure is an error."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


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
    names = (name.replace(os.sep, "/") for name in glob.glob(pattern, root_dir=folder))
    return sorted(name for name in names if is_file(folder / name))


def literal(text: str) -> str:
    """The part of a glob that fits just this text."""
    return glob.escape(text)


def _any_case(letter: re.Match[str]) -> str:
    return f"[{letter[0].lower()}{letter[0].upper()}]"


def is_clutter(name: str) -> bool:
    """Whether a path is of a file that macOS adds when it shows, copies or zips a folder."""
    return name.rpartition("/")[2].startswith(("._", ".DS_Store"))


class Version(NamedTuple):
    """What tells that a file has changed: its size, and when it was written, in nanoseconds."""

    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        """That of a file with this status."""
        return cls(status.st_size, status.st_mtime_ns)


UNREADABLE = Version(0, -1)
"""Stands for a broken link, or a folder that may not be listed."""


def versions_in(path: Path) -> dict[str, Version]:
    """Every file at any depth in a folder, by its relative path, or a file itself, as ".".

    Hidden folders, such as .git, and macOS's clutter are left out. Other hidden files are not.
    """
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
