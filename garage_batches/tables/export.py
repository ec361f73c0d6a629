"""What a writer is given: a table, whose layout, unknowns and metadata are known beforehand."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.open_table import OpenTable
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch, split_runs
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, map_leaves, map_with_paths
from garage_batches.core.schema import Field, contents, schema, trusted
from garage_batches.core.unknown import FLAGS_FIELD, Unknown
from garage_batches.store.metadata import Metadata
from garage_batches.tables.errors import check_interrupt

CHUNK_BYTES = 16 << 20
"""Streaming reads and writes about this much at a time, or one episode if that is larger."""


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
        has_flags = source.table().index.stored_flags() is not None
        for batch in source.batches() if source.rows["run"] else [source.read(slice(0, 0))]:
            batch = batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch
            for runs in split_runs(batch, CHUNK_BYTES):
                check_interrupt()
                yield self._conformed(runs, has_flags)
            del batch, runs  # before the next is read

    def _conformed(self, batch: Any, has_flags: bool) -> TrajectoryBatch[Any, Any]:
        fields = _plain(batch)
        # The final observations may share a column with the others.
        if (wide := self.source.table().widened) is not None:
            fields["last_observations"] = map_leaves(_widen, wide, fields["last_observations"])
        if has_flags:
            fields[FLAGS_FIELD] = batch._table.index.all_flags()
        return trusted(TrajectoryBatch, self.env_spec, fields)


def _widen(row_type: RowType, x: NDArray[Any]) -> NDArray[Any]:
    return x if x.dtype.kind == "U" else x.astype(row_type.dtype.newbyteorder("="), copy=False)


def _plain(batch: TrajectoryBatch[Any, Any]) -> dict[str, Nest]:
    """Its fields in dtypes that every format has. Arrays with no such dtype are refused by name."""

    def convert(field: Field, path: KeyPath, x: NDArray[Any]) -> NDArray[Any]:
        where, kind = place(field.argument, path), x.dtype.kind
        if kind in "UT" or (kind == "O" and field.holds != "infos"):
            texts = x.ravel().tolist()
            if all(isinstance(text, str) and "\0" not in text for text in texts):
                return np.array(texts, str).reshape(x.shape)
            raise StorageError(f"{where} has text that is missing or holds a NUL character.")
        if kind not in "biuf" or x.itemsize > 8:
            raise StorageError(f"{where} has dtype {x.dtype}. Only numbers and text are written.")
        return x.astype(x.dtype.newbyteorder("="), copy=False)

    fields = contents(batch)
    for field in schema(TrajectoryBatch):
        if (nest := fields[field.name]) is not None:
            fields[field.name] = map_with_paths(functools.partial(convert, field), nest)
    return fields
