"""What is wrong with the values in some runs: NaN, values outside a space, what is unknown."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, later, locate, origins_of
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.core.arrays import take
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, in_order_of, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending
from garage_batches.core.schema import Field, schema, stored, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import IN_INDEX, Table, index_fields
from garage_batches.core.unknown import ADVICE, FAULTS, NAMES
from garage_batches.core.values import check_leaf, is_text

OUT_OF_BOUNDS = "out-of-bounds"

_KINDS = ("unknown-ending", "no-rewards", "missing-final-observation", "unknown-boundaries")

# Readers derive these from the run index, so they need no check.
_DERIVED = ("step_types", *IN_INDEX)


class Chunk(NamedTuple):
    """Whole runs of a data set, and where each begins in it.

    The batch's shapes, dtypes and step types are right, but its values may be unchecked.
    """

    batch: RunBatch[Any, Any, Any]
    origins: Places

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any]) -> Self:
        """A batch that is a data set of its own."""
        return cls(batch, origins_of(batch._table.index.offsets))

    @classmethod
    def of_table(cls, table: Table, origins: Places) -> Self:
        """A table's runs. A column that is still in its file becomes an array of no rows."""

        def rows_of(columns: Mapping[str, Nest], rows: Any) -> Nest:
            return map_leaves(
                lambda x: take(x, rows) if isinstance(x, np.ndarray) else RowType.of(x).zeros((0,)),
                dict(columns),
            )

        index = table.index
        fields = rows_of(table.steps, index.rows()) | rows_of(table.runs, index.run_rows)
        return cls(trusted(TrajectoryBatch, table.env_spec, fields | index_fields(index)), origins)

    def at_ends(self, runs: NDArray[Any]) -> Places:
        """The places of these runs' last steps."""
        return later(self.origins[runs], self.batch._table.index.lengths[runs] - 1)

    def where(self, mask: NDArray[np.bool_], field: Field, like: Finding) -> Iterator[Finding]:
        """A finding at the rows of `field` in which `mask` is set anywhere, if there are any."""
        if mask.any():
            rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
            if field.axis == "step":
                places = locate(self.origins, self.batch._table.index.offsets, rows)
            else:
                places = self.at_ends(rows)
            yield attrs.evolve(like, places=places, field=field.name, count=len(places))


def recorded_leaves(
    batch: RunBatch[Any, Any, Any],
) -> Iterator[tuple[Field, KeyPath, Leaf, NDArray[Any]]]:
    """Each recorded array but the infos, with its field, path and leaf spec."""
    for field in schema(type(batch)):
        specs, nest = field.specs(batch.env_spec), stored(batch)[field.name]
        if specs is not None and nest is not None and field.name not in _DERIVED:
            arrays = leaves(in_order_of(specs, nest))
            for (path, leaf), (_, x) in zip(leaves(specs), arrays, strict=True):
                yield field, path, leaf, x


def invalid_values(chunk: Chunk) -> Iterator[Finding]:
    """NaN, and values outside the spaces. The errors are what a constructor would refuse."""
    strict = chunk.batch.env_spec.strict_bounds
    for field, path, leaf, x in recorded_leaves(chunk.batch):
        try:
            if check_leaf(leaf, x, field.name, path) is None:
                continue
        except BatchError:
            pass
        where = place(field.name, path)
        if leaf.kind == "Text":
            outside = np.array([not is_text(leaf, text) for text in x.tolist()])
        else:
            found = Finding("error", "nan", f"{where} holds NaN.", path=path)
            yield from chunk.where(x != x, field, found)
            outside = (x < leaf.low[None]) | (x > leaf.high[None])
        lenient = leaf.kind == "Box" and leaf.dtype.kind == "f" and not strict
        message = f"{where} has values outside its space, {leaf}."
        found = Finding("warning" if lenient else "error", OUT_OF_BOUNDS, message, path=path)
        yield from chunk.where(outside, field, found)


def extreme_values(chunk: Chunk) -> Iterator[Finding]:
    """Infinity, and episodes that are longer than the time limit."""
    for field, path, _, x in recorded_leaves(chunk.batch):
        if x.dtype.kind == "f":
            message = f"{place(field.name, path)} holds infinity."
            found = Finding("warning", "infinite", message, path=path)
            yield from chunk.where(np.isinf(x), field, found)
    limit = chunk.batch.env_spec.max_episode_length
    if limit and (long := chunk.batch.lengths > limit).any():
        message = f"An episode is longer than max_episode_length, which is {limit:,}."
        yield Finding("warning", "longer-than-limit", message, chunk.at_ends(long))


def unknowns(chunk: Chunk) -> Iterator[Finding]:
    """What the source does not say, at the ends of the runs that it concerns."""
    index = chunk.batch._table.index
    for bit, (name, kind) in enumerate(zip(NAMES, _KINDS, strict=True)):
        if (runs := index.unknown_bits >> bit & 1 != 0).any():
            message = f"Unknown: {FAULTS[name]}. {ADVICE[name]}"
            yield Finding("note", kind, message, chunk.at_ends(runs), case=name)
    if (runs := index.missing_finals & (index.endings == Ending.TERMINATED)).any():
        message = (
            "The final observation of a terminated episode was not recorded. No target needs it. "
            f"The last one is repeated, and episode_infos[{MISSING_FINAL!r}] is set."
        )
        yield Finding("note", "missing-final-observation", message, chunk.at_ends(runs))
