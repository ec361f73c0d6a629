"""A `Dataset` over any format: the runs that `read` would give, with the images left unread."""

import contextlib
import copy
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.runs import no_episodes
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import leaves, map_with_paths
from garage_batches.core.table import Table
from garage_batches.datasets.backend import Backend
from garage_batches.datasets.reading import OnInvalid, Reader
from garage_batches.datasets.views import joined
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import exists, is_path, resolve, versions_in
from garage_batches.tables.errors import interruptible


def open_in_place(path: Any, **options: Any) -> Backend:
    """Open what `read` takes, with its options and its warnings."""
    backend = _OpenFiles(path, **options)
    try:
        backend.reader.warn()
    except BaseException:  # such as a warning that is an error
        backend.close()
        raise
    return backend


class _OpenFiles(Backend):
    def __init__(self, path: Any, *, on_invalid: OnInvalid = "raise", **options: Any) -> None:
        choose("on_invalid", on_invalid, "raise", "skip")
        with contextlib.ExitStack() as stack, interruptible():
            self.reader = reader = stack.enter_context(
                Reader(_absolute(path), **options, seeds=True)
            )
            self.path = None if reader.in_memory else resolve(reader.path)
            with as_storage_error(reader.path):
                self._files = _files(self.path)
                tables = list(reader.checked_tables(on_invalid))
                self._kept = [_joined(tables, reader)]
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


def _reopen(path: Any, options: dict[str, Any], newest: int, identity: tuple[int, int]) -> Backend:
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
    return sorted((name, *version) for name, version in found.items())


def _joined(tables: list[Table], reader: Reader) -> Table:
    """The tables as one. A column of which every part is in memory becomes one array."""
    tables = tables or [no_episodes(reader.env_spec).to_trajectories()._table]
    in_files = {
        path
        for table in tables
        for path, x in leaves({**table.steps, **table.runs})
        if not isinstance(x, np.ndarray)
    }
    whole = joined(True, *tables)
    steps, runs = (
        map_with_paths(
            lambda path, x: x if path in in_files else take(x, slice(None)), dict(fields)
        )
        for fields in (whole.steps, whole.runs)
    )
    return Table(whole.env_spec, whole.index, steps, runs)
