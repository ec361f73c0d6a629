"""A flat file's episodes, where a short column gives their starts, lengths or ends."""

from collections.abc import Mapping

import numpy as np

from garage_batches.core.arrays import Rows, offsets_of, take
from garage_batches.core.columns import InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.nodes import Ranges, Take
from garage_batches.tables.columns import size_of
from garage_batches.tables.episodes import rows_of

_RULES = {
    "starts": "rise from 0, or be a flag on each first row",
    "lengths": "be positive and sum to the {rows:,} rows",
    "ends": "rise to {rows:,}, or to the last row's number",
}


def lengths_from(kind: str, column: Nest, rows: int) -> Rows:
    """The lengths of the episodes of a table with so many rows.

    Raises:
        StorageError: The column does not divide the rows.
    """
    x = np.ma.filled(take(column, slice(0, size_of(column, kind))).astype(np.float64), np.nan)
    x = x.reshape(-1)
    if kind == "starts" and _are_flags(x, rows):
        bounds = np.union1d(np.flatnonzero(x), [0, rows])
    elif kind == "starts":
        bounds = x if len(x) > 1 and x[-1] == rows else np.append(x, rows)
    elif kind == "ends":
        bounds = np.append(0, x + (x[-1:] == rows - 1))
    else:
        bounds = np.append(0, x.cumsum())
    lengths = np.diff(bounds)
    if bounds[0] != 0 or bounds[-1] != rows or not ((lengths > 0) & (lengths % 1 == 0)).all():
        found = ", ".join(f"{value:.15g}" for value in x[:8]) + ", ..." * (len(x) > 8)
        rule = _RULES[kind].format(rows=rows)
        raise StorageError(f"The {kind} of the episodes must {rule}, but are [{found}].")
    return lengths.astype(np.int64)


def divides(kind: str, column: Nest, rows: int) -> bool:
    """Whether `lengths_from` takes the column."""
    try:
        lengths_from(kind, column, rows)
    except StorageError:
        return False
    return True


def number_episodes(columns: dict[str, Nest]) -> bool:
    """Use up `starts`, `lengths` and `ends`, for an `episode` column.

    Returns:
        False if they say that the first row is not the first of an episode.
    """
    rows = rows_of(columns["actions"])
    marks = {kind: columns.pop(kind) for kind in _RULES if kind in columns}
    if not marks:
        _refuse_as_ids(columns.get("episode", {}), rows)
        return True
    lengths, *others = (lengths_from(kind, x, rows) for kind, x in marks.items())
    if not all(np.array_equal(lengths, other) for other in others):
        raise StorageError(f"The {' and the '.join(marks)} of the episodes disagree.")
    columns["episode"] = InMemory(np.arange(len(lengths)).repeat(lengths))
    if rows_of(columns["observations"]) == rows + len(lengths):
        if marks.keys() == {"starts"} and 1 < rows_of(marks["starts"]) == len(lengths) < rows:
            raise StorageError(
                "Each episode has one more observation than actions, so its start may be a row of "
                "either. Add a column episode_lengths to the arrays. If the starts count actions, "
                f"it is numpy.diff(starts, append={rows}), and if they count observations, "
                f"numpy.diff(starts, append={rows + len(lengths)}) - 1 in their place."
            )
        columns |= _pairs(columns["observations"], lengths)
    return "starts" not in marks or not _begins_unflagged(marks["starts"], rows)


def _refuse_as_ids(column: Nest, rows: int) -> None:
    if 1 < rows_of(column) < rows:
        for kind in (kind for kind in _RULES if divides(kind, column, rows)):
            raise StorageError(
                f"The column for episode must have an id in each of the {rows:,} rows, but has "
                f'{rows_of(column):,}. If they are the {kind} of the episodes, name it as "{kind}".'
            )


def _pairs(seen: Nest, lengths: Rows) -> Mapping[str, Nest]:
    """The observations before and after each step, where each episode's end in the final one."""
    firsts = offsets_of(lengths + 1)[:-1]
    before, after = Ranges(firsts, lengths), Ranges(firsts + 1, lengths)
    return {
        "observations": map_leaves(lambda x: Take(x, before), seen),
        "next_observations": map_leaves(lambda x: Take(x, after), seen),
    }


def _are_flags(x: Rows, rows: int) -> bool:
    return len(x) == rows and bool(((x == 0) | (x == 1)).all())


def _begins_unflagged(starts: Nest, rows: int) -> bool:
    x = take(starts, slice(0, starts.shape[0])).reshape(-1)
    return rows > 0 and _are_flags(x, rows) and not x[0]
