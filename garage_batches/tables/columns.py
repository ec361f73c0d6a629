"""The checks that every reader makes of a file's columns, and sets of their rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import NO_ROWS, Column, blocks
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.tables.errors import refusal, wrong_size


def size_of(column: Nest, name: str) -> int:
    """The number of rows of what must be a column with one number in each."""
    if not is_numbers(column):
        found = f"{column.dtype}{list(column.shape)}" if hasattr(column, "dtype") else "a group"
        raise StorageError(f"{name} must hold one number in each row, but is {found}.")
    return int(column.shape[0])


def is_numbers(column: Nest) -> bool:
    """Whether this is a column with one number in each row."""
    shape = getattr(column, "shape", ())
    return bool(shape) and shape[1:] in ((), (1,)) and column.dtype.kind in "biuf"


def flagged(column: Column, name: str, rows: int, value: int | None = None) -> Rows:
    """The rows at which a column of `rows` flags is set, or equals `value`."""
    if (size := size_of(column, name)) != rows:
        raise refusal(wrong_size(name, (), rows, size))
    found = [NO_ROWS]
    for start, x in blocks(column):
        if (absent := np.ma.filled(x != x, True)).any():
            raise StorageError(f"{name} has NaN at row {start + absent.argmax()}.")
        found.append(start + np.flatnonzero(x if value is None else x == value))
    return np.concatenate(found)


def merged(*rows: Rows) -> Rows:
    """The union of sets of rows, in order. `np.union1d` hashes them, which takes far longer."""
    both = np.sort(np.concatenate(rows), kind="stable")
    return both[np.diff(both, prepend=-1) != 0]


def without(rows: Rows, others: Rows) -> Rows:
    """The difference of two sets of rows, likewise."""
    return rows[~np.isin(rows, others)]


def id_changes(episodes: Column) -> Rows:
    """The rows after which the episode is another."""
    found, previous = [NO_ROWS], None
    for start, x in blocks(episodes):
        if np.ma.is_masked(x):
            raise StorageError("episode holds nulls.")
        if previous is not None and previous != x[0]:
            found.append(np.array([start - 1]))
        found.append(start + np.flatnonzero(x[1:] != x[:-1]))
        previous = x[-1]
    return np.concatenate(found)


def pick(keys: Mapping[str, Nest], *names: str) -> dict[str, Nest]:
    """The entries that a format requires."""
    if missing := [name for name in names if name not in keys]:
        raise StorageError(f"It lacks {', '.join(missing)}. Its keys are {list(keys)!s:.200}.")
    return {name: keys[name] for name in names}


def scalar(keys: Mapping[str, Nest], name: str) -> Any:
    """The one number or text that an entry holds."""
    column = pick(keys, name)[name]
    if getattr(column, "shape", None) not in ((), (1,)) or column.dtype.kind not in "biufSU":
        raise StorageError(f"{name} must be one value.")
    return column.read(0, 1).item()
