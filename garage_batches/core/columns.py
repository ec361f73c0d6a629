"""Columns: the leaves of a table, whose rows are read when asked for. Arrays serve as well.

A leaf subclasses `Column` or `RangeColumn` and writes one method. `core.nodes` has the columns that
are made of others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, Rows, take
from garage_batches.core.nest import Nest, leaves

NO_ROWS: Rows = np.zeros(0, np.int64)

_BLOCK_BYTES = 1 << 20
# Reading this much that is not wanted costs about as much as another call.
GAP_BYTES = 1 << 16


class Column:
    """One leaf of a field. A subclass sets `shape` and `dtype`, and writes `gather`.

    It raises a StorageError for damage, and works in threads and after a fork. Nulls are masked.

    Attributes:
        shape: The number of rows, then the shape of one.
        dtype: That of its rows. Text whose width is not known beforehand has a width of 0.
        encoded: Whether its rows are frames that cost far more to read than to copy.
        any_order: Whether `gather` gains nothing from rows that are sorted and unique.
        remote: Whether its rows come over a network, and so gain by `prefetch`.
        mapped: Whether its rows are drawn about as fast as an array's, and so need not be held.
        statistics: Gives those that its file states of the rows from a start to a stop, or None.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    encoded = False
    any_order = False
    remote = False
    mapped = False
    statistics: Callable[[int, int], Any] | None = None

    def gather(self, rows: Rows) -> NDArray[Any]:
        """One row or more, in a new array. They are sorted and unique, unless `any_order`."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Consecutive rows, or none, in an array that the caller must not change."""
        return self.take(np.arange(start, stop))

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices of any shape, each read once. All are in range.

        Indices give a new, writable array. A slice may give a view.
        """
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            return self.read(start, stop)
        flat = rows.ravel()
        if not len(flat):
            return np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        if self.any_order or len(flat) == 1 or (flat[1:] > flat[:-1]).all():
            return shaped_like(rows, self.gather(flat))
        distinct, inverse = np.unique(flat, return_inverse=True)
        x: NDArray[Any] = self.gather(distinct)[inverse.reshape(rows.shape)]
        return x

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch rows that are about to be read, so that all requests overlap.

        It is called only if the column is `remote`, with one axis of indices in any order.
        """

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How each of these rows is stored: a JPEG's bytes, True if otherwise encoded, or None."""
        return np.full(len(rows), self.encoded or None, object)

    def origin(self, rows: Rows) -> tuple[Array, Rows]:
        """The innermost column that has the values of all these rows, and their rows in it.

        A writer copies frames from there as they are stored, if the dtype and the shape agree.
        """
        return self, rows


class RangeColumn(Column):
    """A column that reads best by consecutive rows. A subclass writes `read` and not `gather`."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows, in a new or read-only array. A column of the shape () gives its one value."""
        raise NotImplementedError

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows, of which neighbours are read together."""
        first, last = rows.item(0), rows.item(-1)
        if last - first + 1 == len(rows):
            x = self.read(first, last + 1)
            return x if x.flags.writeable else x.copy()
        if self.remote:
            self.prefetch(rows)
        is_far = (np.diff(rows) - 1) * row_bytes(self) > GAP_BYTES
        groups = np.split(rows, np.flatnonzero(is_far | np.diff(rows // block_rows(self))) + 1)
        return join_rows([self.read(g.item(0), g.item(-1) + 1)[g - g[0]] for g in groups])


class InMemory(Column):
    """An array as a column. What is read from it is a copy, so the array stays its owner's."""

    any_order = True

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        return self._array[rows]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows, or the one value of an array of the shape ()."""
        return (self._array[start:stop] if self.shape else self._array).copy()


class Prefetched(Column):
    """A column of which only some sorted, unique rows can be taken. They are read at once."""

    any_order = True

    def __init__(self, column: Column, rows: Rows) -> None:
        self.shape, self.dtype = column.shape, column.dtype
        self._rows, self._values = rows, column.take(rows)

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        return self._values.take(self._rows.searchsorted(rows), 0)


def is_encoded(x: Column | Array) -> bool:
    """`Column.encoded`, for a column or an array."""
    return isinstance(x, Column) and x.encoded


def is_remote(x: Column | Array) -> bool:
    """`Column.remote`, for a column or an array."""
    return isinstance(x, Column) and x.remote


def is_mapped(x: object) -> bool:
    """`Column.mapped`, for a column or an array."""
    return isinstance(x, Column) and x.mapped


def prefetch(columns: Nest, rows: slice | Rows) -> None:
    """`Column.prefetch`, for a nest of columns and arrays, and indices of any shape."""
    if isinstance(rows, slice) or len(rows := rows.ravel()):
        for _, x in leaves(columns):
            if is_remote(x):
                x.prefetch(slice(*rows.indices(x.shape[0])) if isinstance(rows, slice) else rows)


def as_rows(rows: slice | Rows) -> Rows:
    """Indices, for those or for a slice that has a start and a stop."""
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def stored_forms(x: Column | Array, rows: Rows) -> NDArray[np.object_]:
    """`Column.stored_forms`, for a column or an array."""
    return x.stored_forms(rows) if isinstance(x, Column) else np.full(len(rows), None)


def origin(x: Column | Array, rows: Rows) -> tuple[Array, Rows]:
    """`Column.origin`, for a column or an array."""
    return x.origin(rows) if isinstance(x, Column) else (x, rows)


def row_bytes(column: Column) -> int:
    """The memory that one row takes, at a guess for text."""
    return math.prod(column.shape[1:]) * (column.dtype.itemsize or 1024)


def block_rows(column: Column) -> int:
    """How many rows to read at a time, where a column is only passed over."""
    return max(1, _BLOCK_BYTES // max(row_bytes(column), 1))


def blocks(column: Column) -> Iterator[tuple[int, NDArray[Any]]]:
    """A column a little at a time: the first row of each block, and its values."""
    size, step = column.shape[0], block_rows(column)
    for start in range(0, size, step):
        yield start, take(column, slice(start, min(start + step, size)))


def join_rows(parts: Sequence[NDArray[Any]], axis: int = 0) -> NDArray[Any]:
    """`np.concatenate`, which keeps masks."""
    join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, parts)) else np.concatenate
    x: NDArray[Any] = join(parts, axis)
    return x


def shaped_like(rows: Rows, x: NDArray[Any]) -> NDArray[Any]:
    """What was taken at `rows.ravel()`, in their shape. No view is made that a batch would copy."""
    return x if rows.ndim == 1 else x.reshape(rows.shape + x.shape[1:])


def positions(keys: NDArray[Any]) -> Iterator[tuple[int, Rows]]:
    """Each distinct key, with its positions in order."""
    order = keys.argsort(kind="stable")
    ordered = keys.take(order)
    stops = [*((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(keys)]
    for start, stop in zip([0, *stops], stops if len(keys) else (), strict=False):
        yield ordered.item(start), order[start:stop]
