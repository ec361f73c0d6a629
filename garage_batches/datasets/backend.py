"""What a `Dataset` reads from: a stored folder, a file in another format, or a view of others."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, take_fields
from garage_batches.core.columns import verify_rows
from garage_batches.core.conventions import Conventions, conventions_in
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.core.unknown import FLAGS_FIELD
from garage_batches.store.metadata import NO_METADATA, Metadata
from garage_batches.store.shards import checked

BATCH_BYTES = 1 << 26
"""The decoded size of the batches that a pass gives, unless a single run is larger."""


class Backend:
    """Open data, as a table. A subclass sets `path` and `env_spec`, and writes three methods.

    - `table()` gives the runs. It is called often, so it keeps the table that it made.
    - `close()` releases files and decoders. It is called once no `Dataset` needs them, perhaps by
      the garbage collector or in a forked process.
    - `__reduce__` pickles the path, the options and something small that identifies the data, such
      as the sizes and times of its files, and never the data. Unpickling opens it again, without
      repeating warnings, and raises a StorageError if it is no longer the same.

    The table has every field of `TrajectoryBatch` but those `IN_INDEX`. The index may skip rows.
    The columns are numpy arrays or `Column`s, which raise a StorageError for damage, and work in
    threads and after a fork. Samplers trust their values. A column whose files have checksums has
    a method `verify(rows, done)` too: see `verify_rows`. One that may hold JPEGs has
    `stored_forms(rows)`, so that they can be copied.

    Attributes:
        path: Where the data is, or None if it has no one place.
        env_spec: The spec that every run fits, which is the table's.
        metadata: As `check_metadata` gives it.
        batch_type: `TrajectoryBatch`, or `EpisodeBatch` if the data was stored as one.
        parents: The backends that must stay open while this one is.
    """

    path: Path | None
    env_spec: EnvSpec
    metadata: Metadata = NO_METADATA
    batch_type: Any = TrajectoryBatch
    parents: tuple["Backend", ...] = ()

    def table(self) -> Table:
        """The runs."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what is open."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        """The number of steps and of runs, under the names of those axes."""
        index = self.table().index
        return {"step": index.num_steps, "run": len(index)}

    @functools.cached_property
    def conventions(self) -> Conventions:
        """What its numbers mean, as far as that is stated for any of its runs."""
        return conventions_in(self.metadata)

    @property
    def lengths_dtype(self) -> np.dtype[Any]:
        """The dtype of `lengths` in its batches."""
        return np.dtype(np.int64)

    @property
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
        fields["lengths"] = fields["lengths"].astype(self.lengths_dtype)
        return checked(self.path or "The data set", self.batch_type, self.env_spec, fields, [])

    def batches(self) -> Iterator[Any]:
        """All the runs in order, fully checked, in batches of a bounded decoded size."""
        table, done = self.table(), set[object]()
        for runs in spans_of(table, BATCH_BYTES):
            index = table.index.select(runs)
            verify_rows(dict(table.steps), index.rows(), done)
            verify_rows(dict(table.runs), index.run_rows, done)
            yield self.read(runs)

    def verify(self) -> None:
        """Check every checksum and every value, in bounded memory, or raise a StorageError."""
        for batch in self.batches():
            del batch  # before the next is read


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


def spans_of(table: Table, limit: int) -> Iterator[slice]:
    """Slices of a table's runs, each of one run or at most `limit` bytes once it is read."""
    step, run = (
        sum(x.row_bytes for name in fields for _, x in leaves(table.layout[name]) if x)
        for fields in (table.steps, table.runs)
    )
    sizes = table.index.lengths * step + run
    return RunIndex.end_to_end(sizes, table.index.endings).spans(limit)
