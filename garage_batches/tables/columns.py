"""The checks that every reader makes of a file's columns, and sets of their rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import NO_ROWS, Column, block_rows, blocks
from garage_batches.core.equality import equal_values
from garage_batches.core.errors import StorageError
from garage_batches.core.images import is_image
from garage_batches.core.nest import Nest, leaves
from garage_batches.tables.errors import refusal, wrong_size


def size_of(column: Nest, name: str) -> int:
    """The number of rows of what must be a column with one number in each."""
    if not is_numbers(column):
        found = f"{column.dtype}{list(column.shape)}" if hasattr(column, "dtype") else "a group"
        raise StorageError(f"{name} must hold one number in each row, but is {found}.")
    return int(column.shape[0])


def rows_in(column: Nest, name: str) -> int:
    """`size_of`, but for the field "rewards", whose rows may have any shape."""
    return int(column.shape[0]) if name == "rewards" and is_real(column) else size_of(column, name)


def is_real(column: Nest) -> bool:
    """Whether this is a column of real numbers, with rows of any shape."""
    return bool(getattr(column, "shape", ())) and column.dtype.kind in "biuf"


def is_numbers(column: Nest) -> bool:
    """Whether this is a column with one number in each row."""
    return is_real(column) and column.shape[1:] in ((), (1,))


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
    distinct: Rows = both[np.diff(both, prepend=-1) != 0]
    return distinct


def among(rows: Rows, others: Rows) -> NDArray[np.bool_]:
    """Whether each row is one of the others. `np.isin` would often hash them too."""
    return np.isin(rows, others, kind="table" if len(others) > 16 else None)


def without(rows: Rows, others: Rows) -> Rows:
    """The difference of two sets of rows, likewise."""
    return rows[~among(rows, others)]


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


def changes(before: Nest, after: Nest, rows: NDArray[np.bool_], images: NDArray[np.bool_]) -> Rows:
    """Those `rows` at which `before` is not what `after` is in the next row.

    Images are compared only at the rows `images`.
    """
    changed = np.zeros(len(rows), bool)
    for (_, x), (_, y) in zip(leaves(before), leaves(after), strict=True):
        wanted = images if is_image(x) else rows
        for start in range(0, len(rows) - 1, size := block_rows(x)):
            stop = min(start + size, len(rows) - 1)
            if len(at := np.flatnonzero(wanted[start:stop])):
                a, b = take(x, slice(start, stop)), take(y, slice(start + 1, stop + 1))
                if len(at) < len(a):
                    a, b = take(a, at), take(b, at)
                changed[start + at[_differ(a, b)]] = True
    return np.flatnonzero(changed)


def _differ(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each row differs. A file may keep one value at two precisions."""
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    if (same := equal_values(a, b)).all():
        return np.zeros(len(a), bool)
    return np.asarray(~same.reshape(len(a), -1).all(1))
