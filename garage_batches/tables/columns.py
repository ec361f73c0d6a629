"""Columns that lie in a file, and the checks that every reader makes of them."""

import abc
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.core.table import Column, is_encoded
from garage_batches.datasets.backend import stored_forms, verify_rows
from garage_batches.tables.errors import refusal, wrong_size

NO_ROWS: Rows = np.zeros(0, np.int64)

_BLOCK_BYTES = 1 << 20
# Reading this much that is not wanted costs about as much as another call.
_GAP_BYTES = 1 << 16


class FileColumn(abc.ABC):
    """A `Column` for whatever can `read` consecutive rows. Objects and records are never read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows. A column of the shape () gives its one value."""

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices, of which neighbours are read together."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            return self.read(start, stop)
        if not rows.size:
            return np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        if rows.size == 1:
            row = rows.item()
            return self.read(row, row + 1).reshape(*rows.shape, *self.shape[1:]).copy()
        wanted, order = np.unique(rows, return_inverse=True)
        is_far = (np.diff(wanted) - 1) * row_bytes(self) > _GAP_BYTES
        groups = np.split(wanted, np.flatnonzero(is_far | np.diff(wanted // block_rows(self))) + 1)
        found = [self.read(int(g[0]), int(g[-1]) + 1)[g - g[0]] for g in groups]
        join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, found)) else np.concatenate
        taken: NDArray[Any] = join(found)[order.reshape(rows.shape)]
        return taken


class InMemory(FileColumn):
    """An array as a column. What is read from it is a copy, so the array stays its owner's."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        return (self._array[start:stop] if self.shape else self._array).copy()

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices."""
        return super().take(rows) if isinstance(rows, slice) else self._array[rows]


class Selection(FileColumn):
    """Some rows of another column, which are read when asked for."""

    def __init__(self, column: Column, rows: Rows) -> None:
        self._column, self._rows, self.encoded = column, rows, is_encoded(column)
        self.shape, self.dtype = (len(rows), *column.shape[1:]), column.dtype
        self._held: tuple[int, NDArray[Any]] | None = None

    def hold(self, start: int, values: NDArray[Any]) -> None:
        """Keep rows from `start` on until the next read, since a stream cannot go back."""
        self._held = start, values

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows of the selection."""
        held, self._held = self._held, None
        if held is not None:
            first, values = held
            if first <= start and stop <= first + len(values):
                return values[start - first : stop - first]
        rows = self._rows[start:stop]
        x: NDArray[Any] = take(self._column, _as_slice(rows) or rows)
        return x

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices and no others."""
        if isinstance(rows, slice):
            return super().take(rows)
        if self._held is not None and (span := _as_slice(rows)):
            return self.read(span.start, span.stop).copy()
        x: NDArray[Any] = take(self._column, self._rows[rows])
        return x

    def verify(self, rows: slice | Rows, done: set[object]) -> None:
        """Check the checksums of these rows, if the column has any."""
        verify_rows(self._column, self._rows[rows], done)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How these rows are stored."""
        return stored_forms(self._column, self._rows[rows])


class Either(FileColumn):
    """The rows of `chosen` where `mask` is true, and elsewhere those of `other`."""

    def __init__(self, mask: NDArray[np.bool_], chosen: Column, other: Column) -> None:
        self._sources = (mask, chosen), (~mask, other)
        self.shape, self.dtype = other.shape, np.result_type(chosen.dtype, other.dtype)
        self.encoded = is_encoded(chosen) or is_encoded(other)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        return self.take(np.arange(start, stop))

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices and no others."""
        if isinstance(rows, slice):
            return super().take(rows)
        x = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        for mask, column in self._sources:
            x[mask[rows]] = take(column, rows[mask[rows]])
        return x

    def verify(self, rows: slice | Rows, done: set[object]) -> None:
        """Check the checksums of these rows, if the columns have any."""
        wanted = np.arange(self.shape[0])[rows]
        for mask, column in self._sources:
            verify_rows(column, wanted[mask[wanted]], done)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How these rows are stored."""
        forms = np.full(len(rows), None)
        for mask, column in self._sources:
            forms[mask[rows]] = stored_forms(column, rows[mask[rows]])
        return forms


def _as_slice(rows: Rows) -> slice | None:
    if rows.ndim == 1 and len(rows) and (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return None


class Remainder(FileColumn):
    """Another column without its extra rows, such as the final observations among the others.

    Attributes:
        extras: The column of those rows.
    """

    def __init__(self, column: Column, extra_rows: Rows) -> None:
        self._column, self._extra_rows = column, extra_rows
        self._kept_before = extra_rows - np.arange(len(extra_rows))
        self.shape = (column.shape[0] - len(extra_rows), *column.shape[1:])
        self.dtype, self.encoded = column.dtype, is_encoded(column)
        self.extras = Selection(column, extra_rows)

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices and no others."""
        if isinstance(rows, slice):
            return super().take(rows)
        x: NDArray[Any] = take(self._column, rows + self._kept_before.searchsorted(rows, "right"))
        return x

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows. The extra rows among them, and just after them, are read along."""
        first, last = np.searchsorted(self._kept_before, (start, stop), "right").tolist()
        block: NDArray[Any] = take(self._column, slice(start + first, stop + last))
        extra = self._extra_rows[first:last] - (start + first)
        self.extras.hold(first, block[extra])
        if (extra >= stop - start).all():
            return block[: stop - start]
        return block[np.delete(np.arange(len(block)), extra)]

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How these rows are stored."""
        return stored_forms(self._column, rows + self._kept_before.searchsorted(rows, "right"))


def is_image(column: Column) -> bool:
    """Whether a column is encoded, or its rows have several axes and the size of a picture."""
    shape, dtype = column.shape[1:], column.dtype
    least = 1024 if dtype.kind == "f" else 64 if dtype.itemsize == 1 else 256
    is_large = len(shape) > 1 and math.prod(shape) >= least
    return is_encoded(column) or (is_large and dtype.kind in "biuf")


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


def nested(named: Mapping[str, Nest]) -> dict[str, Nest]:
    """Columns in groups, by the slashes in their names."""
    root: dict[str, Nest] = {}
    for name, value in named.items():
        *groups, last = name.split("/")
        if len(groups) > MAX_DEPTH:
            raise StorageError(f"{name:.80} nests deeper than the limit of {MAX_DEPTH} levels.")
        node = root
        for key in groups:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node:
            raise StorageError(f"{name} is both an array and part of a group.")
        node[last] = value
    return root
