"""A table with what holds it open: a stored folder, a file in another format, or a view."""

import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.constructor import adopt, check_arguments
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, take_fields
from garage_batches.core.conventions import Conventions, conventions_in
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, StorageError
from garage_batches.core.nest import Nest, leaves, member
from garage_batches.core.run_index import RunIndex
from garage_batches.core.schema import schema
from garage_batches.core.table import Table
from garage_batches.core.unknown import FLAGS_FIELD

BATCH_BYTES = 1 << 26
"""The decoded size of the batches that a pass gives, unless a single run is larger."""


class OpenTable:
    """What a `Dataset` reads from, and what every writer takes.

    A subclass sets the attributes and writes `table`. That has every field of `TrajectoryBatch`
    but those `IN_INDEX`, and its index may skip rows. Samplers trust its values.

    One that a `Dataset` can hold pickles as its path, its options and something small that
    identifies the data. Unpickling opens it again, without repeating warnings, and raises a
    StorageError if it is no longer the same.

    Attributes:
        path: Where the data is, or None if it has no one place.
        env_spec: The spec that every run fits, which is the table's.
        metadata: As `check_metadata` gives it.
        batch_type: `TrajectoryBatch`, or `EpisodeBatch` if the data was stored as one.
        roots: Those that must stay open while this one is.
        keeps_pages: Whether what is read counts as the process's memory until `release`.
    """

    path: Path | None
    env_spec: EnvSpec
    metadata: Mapping[str, Any]
    batch_type: Any = TrajectoryBatch
    roots: tuple["OpenTable", ...] = ()
    keeps_pages = False

    def table(self) -> Table:
        """The runs. It is called often, so it keeps the table that it made."""
        raise NotImplementedError

    def close(self) -> None:
        """Release files and decoders. The garbage collector or a forked process may call it."""

    def pickled_for(self, runs: NDArray[np.bool_]) -> object:
        """What unpickles as this one, for a view that reads only these runs."""
        return self

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        """The number of steps and of runs, under the names of those axes."""
        index = self.table().index
        return {"step": index.num_steps, "run": len(index)}

    @functools.cached_property
    def conventions(self) -> Conventions:
        """What its numbers mean, as far as that is stated for any of its runs."""
        return conventions_in(self.metadata)

    @functools.cached_property
    def lengths_dtype(self) -> np.dtype[Any]:
        """The dtype of `lengths` in its batches."""
        return np.dtype(np.int64)

    @functools.cached_property
    def lengths(self) -> Rows:
        """The number of steps in each run."""
        return self.table().index.lengths

    def read(self, runs: slice | Rows) -> Any:
        """These runs as a batch, with every value checked."""
        table = self.table()
        if isinstance(runs, slice) and runs.stop == runs.start + 1:
            fields = _read_run(table, runs.start)
        else:
            fields = table.select(runs).read()
        return self.batch_of(fields)

    def batch_of(self, fields: dict[str, Nest]) -> Any:
        """A checked batch of what was read from its table."""
        fields["lengths"] = fields["lengths"].astype(self.lengths_dtype)
        return checked(self.path or "The data set", self.batch_type, self.env_spec, fields, [])

    def spans(self, unread: Collection[KeyPath] = ()) -> Iterator[slice]:
        """The runs of each of `batches`. They may be more if some observations stay `unread`."""
        for span in spans_of(self.table(), BATCH_BYTES, unread):
            if span.start:
                self.release()
            yield span

    def release(self) -> None:
        """Give back the memory that reading has taken, as a pass does between its spans."""
        for root in self.roots:
            root.release()

    def batches(self) -> Iterator[Any]:
        """All the runs in order, fully checked, in batches of a bounded size and of one layout."""
        return map(self.read, self.spans())

    def verify(self) -> None:
        """Check every checksum and every value, in bounded memory, or raise a StorageError."""
        self.forget_checks()
        for batch in self.batches():
            del batch  # before the next is read

    def forget_checks(self) -> None:
        """Have the rows that were checked already checked again when they are next read."""
        for root in self.roots:
            root.forget_checks()


class HeldRuns(OpenTable):
    """Runs that are in memory, and checked already."""

    def __init__(self, batch: TrajectoryBatch[Any, Any]) -> None:
        self.path, self.env_spec, self.metadata, self._batch = None, batch.env_spec, {}, batch

    def table(self) -> Table:
        """The runs."""
        return self._batch._table

    def batches(self) -> Iterator[Any]:
        """The one batch."""
        yield self._batch


def _read_run(table: Table, run: int) -> dict[str, Nest]:
    """`table.select([run]).read()`, a third of whose time goes to making an index of one run."""
    index = table.index
    first, row = index.firsts.item(run), index.run_rows.item(run)
    flags = index.select(slice(run, run + 1)).stored_flags() if index.unknown else None
    return {
        **take_fields(table.steps, slice(first, first + index.lengths.item(run)), None),
        **take_fields(table.runs, slice(row, row + 1), None),
        "lengths": index.lengths[run : run + 1],
        "from_reset": index.from_reset[run : run + 1].copy(),
        FLAGS_FIELD: flags,
    }


def spans_of(table: Table, limit: int, unread: Collection[KeyPath] = ()) -> Iterator[slice]:
    """Slices of a table's runs, each of one run or at most `limit` bytes once it is read."""
    step, run = (
        sum(x.row_bytes for name in fields for _, x in leaves(table.layout[name]) if x)
        for fields in (table.steps, table.runs)
    )
    step -= sum(member(table.layout["observations"], path).row_bytes for path in unread)
    sizes = table.index.lengths * step + run
    return RunIndex.end_to_end(sizes, table.index.endings).spans(limit)


def checked(
    where: Path | str,
    cls: Any,
    env_spec: EnvSpec,
    fields: Mapping[str, Nest],
    out_of_bounds: list[BatchError],
) -> Any:
    """Make a batch of stored arrays. Values outside a float Box are added to `out_of_bounds`."""
    arguments = {field.argument: fields.get(field.name) for field in schema(cls)}
    try:
        arguments |= {"env_spec": env_spec, "unknown": fields.get("unknown") or None}
        fields, found = check_arguments(cls, arguments)
    except BatchError as error:
        raise StorageError(f"{where} is damaged: {error}") from error
    out_of_bounds += found
    batch = object.__new__(cls)
    adopt(batch, env_spec, fields)
    return batch
