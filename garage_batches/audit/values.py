"""What is wrong with the values in some runs: NaN, values outside a space, what is unknown.

Each function takes a table, whose shapes and dtypes are right, and where each of its runs begins.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, later, locate
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import take
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.messages import Message
from garage_batches.core.nest import in_order_of, leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending
from garage_batches.core.schema import Field, schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import IN_INDEX, Table
from garage_batches.core.unknown import ADVICE, FAULTS, NAMES
from garage_batches.core.values import check_leaf, is_text

OUT_OF_BOUNDS = "out-of-bounds"

_KINDS = ("unknown-ending", "no-rewards", "missing-final-observation", "unknown-boundaries")

# Readers derive these from the run index, so they need no check.
_DERIVED = ("step_types", *IN_INDEX)


def _at_ends(table: Table, origins: Places, runs: NDArray[Any]) -> Places:
    """The places of these runs' last steps."""
    return later(origins[runs], table.index.lengths[runs] - 1)


def _where(
    table: Table, origins: Places, mask: NDArray[np.bool_], field: Field, like: Finding
) -> Iterator[Finding]:
    """A finding at the rows of `field` in which `mask` is set anywhere, if there are any."""
    if mask.any():
        rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
        if field.axis == "step":
            places = locate(origins, table.index.offsets, rows)
        else:
            places = _at_ends(table, origins, rows)
        yield attrs.evolve(like, places=places, field=field.name, count=len(places))


def recorded_leaves(table: Table) -> Iterator[tuple[Field, KeyPath, Leaf, NDArray[Any]]]:
    """The runs' rows of each array but the infos, with its field, path and leaf spec.

    A column that is still in its file is passed over.
    """
    axes = {"step": (table.steps, table.index.rows()), "run": (table.runs, table.index.run_rows)}
    for field in schema(TrajectoryBatch):
        (columns, rows), specs = axes[field.axis], field.specs(table.env_spec)
        if specs is not None and columns.get(field.name) is not None and field.name not in _DERIVED:
            arrays = leaves(in_order_of(specs, columns[field.name]))
            for (path, leaf), (_, x) in zip(leaves(specs), arrays, strict=True):
                if isinstance(x, np.ndarray):
                    yield field, path, leaf, take(x, rows)


def invalid_values(table: Table, origins: Places) -> Iterator[Finding]:
    """NaN, and values outside the spaces. The errors are what a constructor would refuse."""
    strict = table.env_spec.strict_bounds
    for field, path, leaf, x in recorded_leaves(table):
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
            yield from _where(table, origins, x != x, field, found)
            outside = (x < leaf.low[None]) | (x > leaf.high[None])
        lenient = leaf.kind == "Box" and leaf.dtype.kind == "f" and not strict
        message = f"{where} has values outside its space, {leaf}."
        found = Finding("warning" if lenient else "error", OUT_OF_BOUNDS, message, path=path)
        yield from _where(table, origins, outside, field, found)


def extreme_values(table: Table, origins: Places) -> Iterator[Finding]:
    """Infinity, and episodes that are longer than the time limit."""
    for field, path, _, x in recorded_leaves(table):
        if x.dtype.kind == "f":
            message = f"{place(field.name, path)} holds infinity."
            found = Finding("warning", "infinite", message, path=path)
            yield from _where(table, origins, np.isinf(x), field, found)
    limit = table.env_spec.max_episode_length
    if limit and (long := table.index.lengths > limit).any():
        message = f"An episode is longer than max_episode_length, which is {limit:,}."
        yield Finding("warning", "longer-than-limit", message, _at_ends(table, origins, long))


def unknowns(table: Table, origins: Places) -> Iterator[Finding]:
    """What the source does not say, at the ends of the runs that it concerns."""
    index = table.index
    for bit, (name, kind) in enumerate(zip(NAMES, _KINDS, strict=True)):
        if (runs := index.unknown_bits >> bit & 1 != 0).any():
            message = Message(f"Unknown: {FAULTS[name]}. ", ADVICE[name])
            yield Finding("note", kind, message, _at_ends(table, origins, runs), case=name)
    if (runs := index.missing_finals & (index.endings == Ending.TERMINATED)).any():
        text = (
            "The final observation of a terminated episode was not recorded. No target needs it. "
            f"The last one is repeated, and episode_infos[{MISSING_FINAL!r}] is set."
        )
        yield Finding("note", "missing-final-observation", text, _at_ends(table, origins, runs))
