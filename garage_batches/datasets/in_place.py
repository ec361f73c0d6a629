"""A `Dataset` over any format: the runs that `read` would give, with the images left unread."""

import contextlib
import copy
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.open_table import OpenTable
from garage_batches.core.arrays import take
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.core.nest import map_leaves
from garage_batches.core.nodes import is_in_memory, simplified
from garage_batches.core.table import Table
from garage_batches.datasets.outline import Outline
from garage_batches.datasets.reading import OnInvalid, Reader
from garage_batches.files.containers.memory import held, is_data
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import exists, is_path, is_url, locate, resolve, versions_in
from garage_batches.files.pool import POOL
from garage_batches.files.remote.ranges import forget_fetched
from garage_batches.files.version import UNREADABLE
from garage_batches.tables.errors import interruptible


def open_in_place(path: Any, **options: Any) -> OpenTable:
    """Open what `read` takes, with its options and its warnings."""
    if is_data(path):  # which its owner could change under it, or before it is pickled
        path = held(path, copy=True)
    opened = _InPlace(path, None, **options)
    try:
        opened.reader.warn()
    except BaseException:  # such as a warning that is an error
        opened.close()
        raise
    return opened


class _InPlace(OpenTable):
    """A reader's table. With an `outline`, only the episodes that it names are read."""

    def __init__(
        self,
        path: Any,
        outline: Outline | None,
        /,
        *,
        on_invalid: OnInvalid = "raise",
        **options: Any,
    ) -> None:
        only, inferred = (outline.ids(), outline.inferred_spec()) if outline else (None, None)
        with contextlib.ExitStack() as stack, interruptible():
            reader = Reader(
                _absolute(path), **options, seeds=not outline, only=only, inferred=inferred
            )
            self.reader = stack.enter_context(reader)
            self.path = None if reader.in_memory else locate(reader.path)
            with as_storage_error(reader.path):
                self._files = _files(self.path)
            table = reader.table(on_invalid, in_place=True)
            self._ids = None if reader.ids is None else reader.ids[reader.origins[:, 0]]
            self.env_spec, self.metadata = reader.env_spec, reader.metadata
            if outline:
                table, self._ids, self.metadata = outline.around(table)
            self._kept = [_held(table)]
            if outline:
                outline.check(self.table())
            self.rows = self.rows  # which are known after it is closed
            self._runs = zlib.crc32(table.index.lengths.tobytes())
            self._arguments = (  # a Url has what it has seen, so a pickle holds the same revision
                path if reader.in_memory or is_url(path) else str(reader.path.absolute()),
                options
                | {"format": reader.format}  # detecting it again might open other episodes
                | {"on_invalid": on_invalid, "columns": copy.deepcopy(options.get("columns"))},
            )
            self._stack = stack.pop_all()

    def table(self) -> Table:
        return self._kept[0]

    def close(self) -> None:
        self._kept.clear()
        self._stack.close()

    def forget_checks(self) -> None:
        POOL.close()  # since libraries keep what they have decoded
        forget_fetched(self.path)

    def pickled_for(self, runs: NDArray[np.bool_]) -> object:
        if self._ids is None or not self._kept:
            return self
        # A reader needs some episode, even for a view that has none of its runs.
        ids = self._ids[runs] if runs.any() else self._ids[:1]
        if (needed := np.isin(self._ids, ids)).all():
            return self
        outline = Outline.of(
            self.table(), self._ids, needed, self.metadata, self.reader.is_inferred
        )
        return _Call(_reopen, (*self.__reduce__()[1], outline))

    def __reduce__(self) -> tuple[Any, ...]:
        newest = max((changed for _, _, changed in self._files), default=0)
        return _reopen, (*self._arguments, newest, self._identity(newest))

    def _identity(self, newest: int) -> tuple[int, int]:
        """A file that was added later, such as a plot, matters only if it changes the runs."""
        older = [file for file in self._files if file[2] <= newest]
        return self._runs, zlib.crc32(ascii(older).encode())


class _Call:
    """What unpickles as the result of a call."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _reopen(
    path: Any,
    options: dict[str, Any],
    newest: int,
    identity: tuple[int, int],
    outline: Outline | None = None,
) -> OpenTable:
    try:
        opened = _InPlace(path, outline, **options)
    except (StorageError, BatchError):
        if outline is None:
            raise
        # How some episodes are read may depend on the others.
        return _reopen(path, options, newest, identity)
    runs, files = opened._identity(newest)
    if (runs, files) == identity:
        return opened
    opened.close()
    if files == identity[1] and not options.get("missing_final"):  # 0.2.0's default for flat files
        return _reopen(path, options | {"missing_final": "drop"}, newest, identity)
    raise StorageError(f"{path} has changed since this Dataset was opened. Open it again.")


def _absolute(path: Any) -> Any:
    """The path, for files that are opened after the working folder has changed."""
    is_there = is_path(path) and not is_url(path) and exists(resolve(path))
    return Path(path).expanduser().absolute() if is_there else path


def _files(path: Path | None) -> list[tuple[str, int, int]]:
    """The name, size and time of change of a file, or of each in a folder, if it is local."""
    found = versions_in(path) if path and not is_url(path) else {}
    return sorted((name, x.size, x.modified) for name, x in found.items() if x != UNREADABLE)


def _held(table: Table) -> Table:
    """The table with one array for each column that is all in memory."""

    def as_array(x: Any) -> Any:
        return take(x, slice(None)) if is_in_memory(x) else simplified(x)

    steps, runs = map_leaves(as_array, (dict(table.steps), dict(table.runs)))
    return Table(table.env_spec, table.index, steps, runs)
