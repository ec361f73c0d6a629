"""A `Dataset` over any format: the runs that `read` would give, with the images left unread."""

import contextlib
import copy
import zlib
from pathlib import Path
from typing import Any

from garage_batches.batches.open_table import OpenTable
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import map_leaves
from garage_batches.core.nodes import is_in_memory
from garage_batches.core.table import Table
from garage_batches.datasets.reading import OnInvalid, Reader
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import UNREADABLE, exists, is_path, resolve, versions_in
from garage_batches.tables.errors import interruptible


def open_in_place(path: Any, **options: Any) -> OpenTable:
    """Open what `read` takes, with its options and its warnings."""
    backend = _OpenFiles(path, **options)
    try:
        backend.reader.warn()
    except BaseException:  # such as a warning that is an error
        backend.close()
        raise
    return backend


class _OpenFiles(OpenTable):
    def __init__(self, path: Any, *, on_invalid: OnInvalid = "raise", **options: Any) -> None:
        choose("on_invalid", on_invalid, "raise", "skip")
        with contextlib.ExitStack() as stack, interruptible():
            self.reader = reader = stack.enter_context(
                Reader(_absolute(path), **options, seeds=True)
            )
            self.path = None if reader.in_memory else resolve(reader.path)
            with as_storage_error(reader.path):
                self._files = _files(self.path)
                self._kept = [_held(reader.table(on_invalid, in_place=True))]
            self.env_spec, self.metadata, self.rows = reader.env_spec, reader.metadata, self.rows
            self._runs = zlib.crc32(self.table().index.lengths.tobytes())
            self._arguments = (
                path if reader.in_memory else str(reader.path.absolute()),
                options
                | {"on_invalid": on_invalid, "columns": copy.deepcopy(options.get("columns"))},
            )
            self._stack = stack.pop_all()

    def table(self) -> Table:
        return self._kept[0]

    def close(self) -> None:
        self._kept.clear()
        self._stack.close()

    def __reduce__(self) -> tuple[Any, ...]:
        newest = max((changed for _, _, changed in self._files), default=0)
        return _reopen, (*self._arguments, newest, self._identity(newest))

    def _identity(self, newest: int) -> tuple[int, int]:
        """A file that was added later, such as a plot, matters only if it changes the runs."""
        older = [file for file in self._files if file[2] <= newest]
        return self._runs, zlib.crc32(ascii(older).encode())


def _reopen(
    path: Any, options: dict[str, Any], newest: int, identity: tuple[int, int]
) -> OpenTable:
    backend = _OpenFiles(path, **options)
    if backend._identity(newest) != identity:
        backend.close()
        raise StorageError(f"{path} has changed since this Dataset was opened. Open it again.")
    return backend


def _absolute(path: Any) -> Any:
    """The path, for files that are opened after the working folder has changed."""
    is_there = is_path(path) and exists(resolve(path))
    return Path(path).expanduser().absolute() if is_there else path


def _files(path: Path | None) -> list[tuple[str, int, int]]:
    """The name, size and time of change of a file, or of each in a folder."""
    found = versions_in(path) if path else {}
    return sorted((name, *version) for name, version in found.items() if version != UNREADABLE)


def _held(table: Table) -> Table:
    """The table with one array for each column that is all in memory."""

    def held(x: Any) -> Any:
        return take(x, slice(None)) if is_in_memory(x) else x

    steps, runs = map_leaves(held, (dict(table.steps), dict(table.runs)))
    return Table(table.env_spec, table.index, steps, runs)
