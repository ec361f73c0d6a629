"""Arrays in a file, read a slice at a time, and the checks that every reader makes of them."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.formats.faults import refusal, wrong_size


class Column(Protocol):
    """An array that is read a slice at a time. A numpy array is one."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its dtype. Columns of objects or records are not read."""

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


def size_of(column: Nest, name: str) -> int:
    """The number of rows of what must be a column with one value in each."""
    shape = getattr(column, "shape", ())
    if not shape or shape[1:] not in ((), (1,)) or column.dtype.kind not in "biuf":
        found = f"{column.dtype}{list(shape)}" if hasattr(column, "dtype") else "a group"
        raise StorageError(f"{name} must hold one number in each row, but is {found}.")
    return int(shape[0])


def row_bytes(column: Column) -> int:
    """The memory that one row takes, at a guess for text."""
    return math.prod(column.shape[1:]) * (column.dtype.itemsize or 1024)


def flagged(column: Column, name: str, rows: int, value: int | None = None) -> NDArray[np.int64]:
    """The rows at which a column of `rows` flags is set, or equals `value`."""
    if (size := size_of(column, name)) != rows:
        raise refusal(wrong_size(name, (), rows, size))
    found = [np.zeros(0, np.int64)]
    for start in range(0, rows, block := 1 << 20):
        x = column[start : start + block]
        if (x != x).any():
            raise StorageError(f"{name} has NaN at row {start + (x != x).argmax()}.")
        found.append(start + np.flatnonzero(x if value is None else x == value))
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
    return column[:].item() if column.shape else column[()].item()
