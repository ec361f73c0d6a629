"""Tables end to end, as one table over their columns."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.columns import (
    Column,
)
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import RowType, filled
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.nodes import Concat, Fill, Ranges, Take, share_ranges
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import IN_INDEX, Table
from garage_batches.store.files import union_of


def joined(fill_missing: bool, *tables: Table) -> Table:
    """The runs of the tables in a row, with a row in the columns for each step and no other."""
    env_spec = tables[0].env_spec
    for number, table in enumerate(tables):
        if table.env_spec is not env_spec and (found := spec_difference(env_spec, table.env_spec)):
            raise BatchError(f"Data sets 0 and {number} have different specs: {found}.", "env_spec")
    # An empty one has no step that lacks an info or needs a wider dtype.
    tables = tuple(table for table in tables if len(table.index)) or tables[:1]
    if len(tables) == 1 and _fills_its_columns(tables[0]):
        return tables[0]
    parts = [{**x.steps, **x.runs, **dict.fromkeys(IN_INDEX)} for x in tables]
    layout = union_of(parts, env_spec, fill_missing=fill_missing)

    def columns(axis: str, names: Mapping[str, Any]) -> dict[str, Nest]:
        rows = [
            Ranges(x.firsts, x.lengths) if axis == "step" else Ranges.of(x.run_rows)
            for x in (table.index for table in tables)
        ]
        return {
            name: map_leaves(
                functools.partial(_concatenated, rows),
                layout[name],
                *(filled(part[name], layout[name]) for part in parts),
            )
            if layout[name] is not None
            else None
            for name in names
        }

    index = RunIndex.join([table.index for table in tables])
    steps, runs = columns("step", tables[0].steps), columns("run", tables[0].runs)
    share_ranges((steps, runs))
    return Table(env_spec, index, steps, runs)


def _fills_its_columns(table: Table) -> bool:
    index = table.index
    run_counts = {x.shape[0] for _, x in leaves(dict(table.runs)) if x is not None}
    return (
        table.steps["rewards"].shape[0] == index.num_steps
        and run_counts <= {len(index)}
        and np.array_equal(index.firsts, index.offsets[:-1])
        and np.array_equal(index.run_rows, np.arange(len(index)))
    )


def _concatenated(rows: Sequence[Ranges], row_type: RowType, *sources: Array) -> Column:
    """These rows of each source, which is a column or else the value that fills its rows."""
    columns = [
        Take(x, chosen)
        if hasattr(x, "take")
        else Fill((chosen.offsets.item(-1), *row_type.shape), row_type.dtype, x)
        for x, chosen in zip(sources, rows, strict=True)
    ]
    is_ready = len(columns) == 1 and RowType.of(columns[0]) == row_type
    return columns[0] if is_ready else Concat(columns, row_type)
