"""Changing several files of a folder as one, where its format has no single file to commit with.

The new files are written aside, and one rename commits them all. Then they are moved into place.
If that is cut short, the next writer moves the rest. Meanwhile one file has a mark, by which other
programs know that the folder is not whole.
"""

import functools
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from garage_batches.files import writing
from garage_batches.files.errors import failing_as
from garage_batches.files.windows import patiently

_SCRATCH, COMMITTED = ".garage_batches.scratch", ".garage_batches.committed"
_BEFORE, _MARKED = ".before", ".marked"


class Journal:
    """For the writer that has a folder's lock.

    Args:
        folder: The folder.
        order: The files that are moved last, in order. Every commit changes the very last,
            whatever program makes it.
        mark: From the bytes of that file, those that it has while the others are moved.
    """

    def __init__(self, folder: Path, order: Sequence[str], mark: Callable[[bytes], bytes]) -> None:
        self._folder, self._order, self._mark = folder, order, mark
        self._scratch, self._committed = folder / _SCRATCH, folder / COMMITTED

    def scratch(self) -> Path:
        """A new, empty folder, which lasts until `sweep`."""
        with failing_as("write", self._folder):
            (made := self._scratch / writing.random_name()).mkdir(parents=True)
        return made

    def sweep(self, made: Path | None = None) -> None:
        """Delete a scratch folder or all of them, as far as the system allows."""
        shutil.rmtree(made or self._scratch, ignore_errors=True)

    def commit(self, staged: Path) -> None:
        """Commit the files of a scratch folder, durably. `settle` must come before and after."""
        with failing_as("write", self._folder):
            (staged / _BEFORE).write_bytes(before := self._last_file())
            if before:
                (staged / _MARKED).write_bytes(self._mark(before))
            for written in (*staged.rglob("*"), staged):
                writing.sync(written)
            writing.replace(staged, self._committed)

    def settle(self) -> None:
        """Move committed files into place, unless another program has changed the folder since."""
        committed, folder = self._committed, self._folder
        with failing_as("write", folder):
            if not committed.is_dir() or committed.is_symlink():
                return
            before = (committed / _BEFORE).read_bytes()
            if self._last_file() in (before, before and self._mark(before)):
                found = (x for x in committed.rglob("*") if x.is_file() and x.name != _BEFORE)
                names = sorted((x.relative_to(committed).as_posix() for x in found), key=self._rank)
                parents = {(folder / name).parent for name in names}
                for parent in parents:
                    writing.make_folder(parent, parents=True)
                # With no sync between them, so that readers see part of a commit only for a moment.
                for name in names:
                    target = folder / (self._order[-1] if name == _MARKED else name)
                    patiently(functools.partial(os.replace, committed / name, target))
                for parent in parents:
                    writing.sync(parent)
            self._scratch.mkdir(exist_ok=True)
            writing.replace(committed, spent := self._scratch / writing.random_name())
            self.sweep(spent)

    def _rank(self, name: str) -> int:
        return self._order.index(name) if name in self._order else -1 - (name == _MARKED)

    def _last_file(self) -> bytes:
        path = self._folder / self._order[-1]
        return path.read_bytes() if path.exists() else b""
