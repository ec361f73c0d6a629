"""What a writer is given: a table, whose layout, unknowns and metadata are known beforehand."""

import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.open_table import OpenTable, spans_of
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch, split_runs
from garage_batches.core.arrays import take
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.nodes import Take
from garage_batches.core.schema import Field, contents, schema, trusted
from garage_batches.core.table import Table, index_fields
from garage_batches.core.unknown import ENDINGS, FLAGS_FIELD, Unknown
from garage_batches.store.metadata import Metadata
from garage_batches.tables.errors import check_interrupt

CHUNK_BYTES = 16 << 20
"""Streaming reads and writes about this much at a time, or one episode if that is larger."""

_CHUNK_STEPS = 1 << 14  # for what a writer adds to each, such as the text of its task
_STEP_BYTES = CHUNK_BYTES // 4  # a writer of tables makes several copies


class Export(NamedTuple):
    """What is to be written.

    Attributes:
        source: The runs.
        path: Where to write. Nothing is there yet.
        destination: Where the result will be moved.
        metadata: What to keep with them. Under `SEEDS` may be a seed or None for the first runs.
        compression: None, or one of the format's `compressions`.
    """

    source: OpenTable
    path: Path
    destination: Path
    metadata: Metadata
    compression: Any

    @property
    def env_spec(self) -> EnvSpec:
        """The spec of the runs."""
        return self.source.env_spec

    @property
    def unknown(self) -> Unknown:
        """What is unknown about any of them."""
        return self.source.table().index.unknown

    def batches(self) -> Iterator[TrajectoryBatch[Any, Any]]:
        """At least one batch. All have one layout, of numbers and text in native byte order."""
        source = self.source
        for batch in source.batches() if source.rows["run"] else [source.read(slice(0, 0))]:
            batch = batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch
            for runs in split_runs(batch, CHUNK_BYTES):
                check_interrupt()
                fields = self._conformed(contents(runs), runs._table)
                yield trusted(TrajectoryBatch, self.env_spec, fields)
            del batch, runs, fields  # before the next is read

    def tables(self, unread: Collection[KeyPath] = ()) -> Iterator[Table]:
        """The runs a few at a time, for a writer that reads all but some observations at once."""
        source = self.source
        if keeps_pages := any(x.keeps_pages for x in source.roots or [source]):
            unread = ()  # however few frames are read at a time, they add up
        row_types = leaves({name: source.table().layout[name] for name in source.table().steps})
        skipped = {("observations", *path) for path in unread}
        size = sum(x.row_bytes for path, x in row_types if x and path not in skipped)
        steps = min(_STEP_BYTES // max(size, 1) + 1, _CHUNK_STEPS)
        for span in source.spans(unread):
            table = source.table().select(span)
            for part in map(table.select, table.index.spans(steps)):
                check_interrupt()
                yield from map(part.select, spans_of(part, CHUNK_BYTES, unread))
                if keeps_pages:
                    source.release()

    def fields(self, table: Table, unread: Callable[[Any], bool]) -> dict[str, Nest]:
        """Those of some runs, as in `batches`. Observations that pass a test stay columns."""
        index, fields = table.index, index_fields(table.index)
        for columns, rows in ((table.steps, index.rows()), (table.runs, index.run_rows)):
            for name, nest in columns.items():
                may_stay = name in ("observations", "last_observations")
                read = functools.partial(_read, unread if may_stay else None, rows)
                fields[name] = None if nest is None else map_leaves(read, nest)
        fields["lengths"] = fields["lengths"].astype(self.source.lengths_dtype)
        return self._conformed(fields, table)

    def _conformed(self, fields: dict[str, Nest], table: Table) -> dict[str, Nest]:
        fields = _plain(fields)
        # The final observations may share a column with the others.
        if (wide := self.source.table().widened) is not None:
            fields["last_observations"] = map_leaves(_widen, wide, fields["last_observations"])
        flags = self.source.table().index.flags
        if ENDINGS in self.unknown or (flags is not None and flags.any()):
            fields[FLAGS_FIELD] = table.index.all_flags()
        return fields


def _read(unread: Callable[[Any], bool] | None, rows: Any, x: Any) -> Any:
    return Take(x, rows) if unread and unread(x) else take(x, rows)


def _in_dtype(x: Any, dtype: np.dtype[Any]) -> Any:
    return x if x.dtype == dtype else take(x, slice(None)).astype(dtype)


def _widen(row_type: RowType, x: NDArray[Any]) -> NDArray[Any]:
    return x if x.dtype.kind == "U" else _in_dtype(x, row_type.dtype.newbyteorder("="))


def _plain(fields: dict[str, Nest]) -> dict[str, Nest]:
    """Fields in dtypes that every format has. Arrays with no such dtype are refused by name."""

    def convert(field: Field, path: KeyPath, x: Any) -> Any:
        where, kind = place(field.argument, path), x.dtype.kind
        if kind in "UT" or (kind == "O" and field.holds != "infos"):
            texts = x.ravel().tolist()
            if all(isinstance(text, str) and "\0" not in text for text in texts):
                return np.array(texts, str).reshape(x.shape)
            raise StorageError(f"{where} has text that is missing or holds a NUL character.")
        if kind not in "biuf" or x.dtype.itemsize > 8:
            raise StorageError(f"{where} has dtype {x.dtype}. Only numbers and text are written.")
        return _in_dtype(x, x.dtype.newbyteorder("="))

    for field in schema(TrajectoryBatch):
        if (nest := fields[field.name]) is not None:
            fields[field.name] = map_with_paths(functools.partial(convert, field), nest)
    return fields
