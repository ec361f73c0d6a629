"""Changing several files of a folder as one, where its format has no single file to commit with.

The new files are written aside, and one rename commits them all. Then they are moved into place.
If that is cut short, the next writer moves the rest.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from garage_batches.files import writing
from garage_batches.files.errors import failing_as
from garage_batches.files.windows import patiently

_SCRATCH, COMMITTED = ".garage_batches.scratch", ".garage_batches.committed"
_BEFORE = ".before"


class Journal:
    """For the writer that has a folder's lock.

    Args:
        folder: The folder.
        order: How the paths start of the files that are moved last, in order. The very last is one
            file, which every commit changes, whatever program makes it.
    """

    def __init__(self, folder: Path, order: Sequence[str]) -> None:
        self._folder, self._order = folder, order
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
            (staged / _BEFORE).write_bytes(self._last_file())
            for written in (*staged.rglob("*"), staged):
                writing.sync(written)
            writing.replace(staged, self._committed)

    def settle(self) -> None:
        """Move committed files into place, unless another program has changed the folder since."""
        committed, folder = self._committed, self._folder
        with failing_as("write", folder):
            if not committed.is_dir() or committed.is_symlink():
                return
            if (committed / _BEFORE).read_bytes() == self._last_file():
                found = (x for x in committed.rglob("*") if x.is_file() and x.name != _BEFORE)
                names = sorted((x.relative_to(committed).as_posix() for x in found), key=self._rank)
                parents = {(folder / name).parent for name in names}
                for parent in parents:
                    writing.make_folder(parent, parents=True)
                # With no sync between them, so that readers see part of a commit only for a moment.
                for name in names:
                    patiently(lambda name=name: os.replace(committed / name, folder / name))  # type: ignore[misc]
                for parent in parents:
                    writing.sync(parent)
            self._scratch.mkdir(exist_ok=True)
            writing.replace(committed, spent := self._scratch / writing.random_name())
            self.sweep(spent)

    def _rank(self, name: str) -> int:
        return next((i for i, start in enumerate(self._order) if name.startswith(start)), -1)

    def _last_file(self) -> bytes:
        path = self._folder / self._order[-1]
        return path.read_bytes() if path.exists() else b""
