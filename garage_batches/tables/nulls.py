"""What is unknown about runs, as nulls in the rows of our Parquet files, and back.

The nulls decide, since another program may have filtered the rows or filled some in.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import Column, InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, in_order_of, map_leaves
from garage_batches.core.nodes import Map, where
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.step_type import MID, TERMINAL, TIMEOUT
from garage_batches.core.unknown import ENDINGS, REWARDS, Flag, Unknown
from garage_batches.tables.columns import flagged, is_numbers, rows_in, size_of, without
from garage_batches.tables.flat import Runs
from garage_batches.tables.raw import FLAGS

NO_NEXT = "next_observation_missing"
"""The column that is true where `next_observations` is null, which spares reading images."""

OWN_FLAGS = "unknown_flags"

_NO_ENDING = "no_ending"
_ENDING_BITS = Flag.ENDING | Flag.ENDED | Flag.DROPPED


def with_nulls(columns: Mapping[str, Nest], index: RunIndex, unknown: Unknown) -> dict[str, Nest]:
    """Some `flat_rows` of these runs. A column is masked if any of the file's rows may be null."""
    runs = columns["episode"]
    is_last = columns["step"] == index.lengths[runs] - 1
    nulls: dict[str, NDArray[np.bool_]] = {}
    if REWARDS in unknown:
        nulls["rewards"] = index.has(Flag.REWARDS)[runs]
    if ENDINGS in unknown:
        is_open = is_last & (index.endings[runs] >= Ending.COMPLETE)
        nulls |= dict.fromkeys([*FLAGS, "step_types"], is_open)
    marks = {}
    if MISSING_FINAL in columns["episode_infos"]:
        nulls["next_observations"] = marks[NO_NEXT] = is_last & index.missing_finals[runs]
    masked = {
        name: map_leaves(functools.partial(_masked, rows), columns[name])
        for name, rows in nulls.items()
    }
    return {**columns, **masked, **marks}


def _masked(rows: NDArray[np.bool_], x: NDArray[Any]) -> NDArray[Any]:
    mask = np.broadcast_to(rows.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    return np.ma.masked_array(x, mask)


def fill_flags(columns: dict[str, Nest], rows: int) -> None:
    """Clear the null flags, so that runs can be found. `read_nulls` must follow."""
    is_open = np.zeros(rows, bool)
    implied = np.full(rows, MID)
    for name, step_type in (("timeouts", TIMEOUT), ("terminals", TERMINAL)):
        if getattr(columns.get(name), "shape", None) == (rows,):
            is_set, is_null = _values(columns[name])
            columns[name], implied[is_set != 0] = InMemory(is_set), step_type
            is_open |= is_null
    if getattr(columns.get("step_types"), "shape", None) == (rows,):
        types, is_null = _values(columns["step_types"])
        columns["step_types"] = InMemory(np.where(is_null, implied, types))
    if getattr(columns.get("rewards"), "dtype", None) == np.dtype(object):
        columns["rewards"] = InMemory(np.ma.masked_array(*_values(columns["rewards"], "rewards")))
    columns[_NO_ENDING] = InMemory(is_open)


def read_nulls(columns: dict[str, Nest], runs: Runs) -> NDArray[Any]:
    """Put placeholders in the place of nulls, and mark their runs. Returns the endings."""
    index = RunIndex.end_to_end(runs.lengths, runs.endings)
    rows = index.num_steps
    is_open = take(columns.pop(_NO_ENDING), slice(0, rows))
    if len(inside := without(np.flatnonzero(is_open), index.lasts)):
        raise StorageError(f"terminals or timeouts is null at row {inside[0]}, within an episode.")
    is_open = is_open[index.lasts] & (index.endings == Ending.CUT)
    if "step_types" in columns and size_of(columns["step_types"], "step_types") == rows:
        types = take(columns["step_types"], slice(0, rows)).astype(np.int8)
        types[index.lasts[is_open]] = TIMEOUT  # an end, which leaves the start to from_reset
        columns["step_types"] = InMemory(types)
    bits = np.zeros(len(index), np.int32)
    if OWN_FLAGS in columns:
        bits = _values(columns[OWN_FLAGS])[0][index.lasts].astype(np.int32)
    bits[~is_open] &= ~_ENDING_BITS
    if "rewards" in columns and (bits & Flag.REWARDS).any():
        rewards, is_null = _values(columns["rewards"], "rewards")
        is_null = np.asarray(is_null.reshape(rows, -1).any(1))
        bits[~np.logical_or.reduceat(is_null, index.firsts)] &= ~Flag.REWARDS
        is_null &= (bits & Flag.REWARDS == 0).repeat(index.lengths)
        columns["rewards"] = InMemory(_masked(is_null, rewards) if is_null.any() else rewards)
    if OWN_FLAGS in columns:
        columns[OWN_FLAGS] = InMemory(bits.repeat(index.lengths))
    if NO_NEXT in columns:
        _read_finals(columns, index, flagged(columns.pop(NO_NEXT), NO_NEXT, rows))
    return np.where(is_open, Ending.UNKNOWN, index.endings)


def _values(
    column: Column, name: str = "A column of flags"
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A column of numbers with 0 for each null, and where those are."""
    if column.dtype.kind == "O" and len(column.shape) == 1:  # pandas gives nulls alone no type
        x = take(column, slice(0, column.shape[0]))
        if all(cell is None for cell in x):
            return np.zeros(len(x), np.float32), np.ones(len(x), bool)
    x = take(column, slice(0, rows_in(column, name)))
    x = x.reshape(-1) if is_numbers(x) else x
    is_null = np.ma.filled(x != x, True)
    return np.where(is_null, np.zeros((), x.dtype), np.asarray(x)), is_null


def _read_finals(columns: dict[str, Nest], index: RunIndex, missing: Rows) -> None:
    if "next_observations" not in columns:
        return
    marks = InMemory(np.isin(index.lasts, missing).repeat(index.lengths))
    columns["episode_infos"] = {**columns.get("episode_infos", {}), MISSING_FINAL: marks}
    seen = columns["observations"]
    if len(missing) == index.num_steps > 0:
        columns["next_observations"] = seen
    elif len(missing):
        is_missing = np.isin(np.arange(index.num_steps), missing)
        following = in_order_of(seen, columns["next_observations"])
        fill = functools.partial(_following, is_missing)
        columns["next_observations"] = map_leaves(fill, following, seen)


def _following(is_missing: NDArray[np.bool_], following: Column, seen: Column) -> Column:
    """Next observations, with the row's own observation for each that is missing."""
    if following.dtype.kind == "O":
        return following
    # pandas makes floats of the integers in a column with nulls.
    were_integers = following.dtype.kind == "f" and seen.dtype.kind != "f"
    shape = following.shape[1:]
    both = where(
        is_missing,
        Map(lambda x: x.reshape(len(x), *shape), RowType(seen.dtype, shape), seen),
        following,
    )

    def restore(x: NDArray[Any]) -> NDArray[Any]:
        if were_integers:
            x = np.ma.masked_invalid(x)
            x = np.ma.masked_array(x.filled(0).astype(seen.dtype), x.mask)
        return x if np.ma.is_masked(x) else np.asarray(x)

    return Map(restore, RowType(seen.dtype if were_integers else both.dtype, shape), both)
