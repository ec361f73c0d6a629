"""Columns that are made of other columns or of arrays. Making one reads nothing.

Each forwards `encoded`, `prefetch` and `stored_forms`. `Take` and `Concat` refer to the columns
under any others of their kind, so however many are nested, a row is found by one search.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from garage_batches.core.arrays import Array, Rows, offsets_of, ranges, take
from garage_batches.core.columns import (
    Column,
    is_encoded,
    is_mapped,
    is_remote,
    origin,
    positions,
    prefetch,
    stored_forms,
)
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import owners

_MOST_REMEMBERED = 1 << 16


class Ranges:
    """Ranges of consecutive rows, laid end to end. The columns of one table can share them.

    Attributes:
        starts: The first row of each. None is empty.
        offsets: Where each begins among them all, then the number of rows.
        sources: The number of the column that each lies in.
    """

    def __init__(self, starts: Rows, lengths: Rows, sources: Rows | None = None) -> None:
        sources = np.zeros(len(starts), np.int64) if sources is None else sources
        if not lengths.all():
            starts, sources, lengths = (x[lengths != 0] for x in (starts, sources, lengths))
        if len(starts) > 1:  # those that follow on become one
            is_new = np.ones(len(starts), bool)
            is_new[1:] = (starts[1:] != (starts + lengths)[:-1]) | (sources[1:] != sources[:-1])
            lengths = np.add.reduceat(lengths, is_new.nonzero()[0])
            starts, sources = starts[is_new], sources[is_new]
        self.starts, self.sources, self.offsets = starts, sources, offsets_of(lengths)
        self._shifts, self._searched = starts - self.offsets[:-1], 0
        self._owners: NDArray[Any] | None = None
        self._last: tuple[object, Any] = (None, None)

    @classmethod
    def of(cls, rows: slice | Rows) -> Self:
        """Those of indices, or of a slice that has a start and a stop."""
        if isinstance(rows, slice):
            return cls(np.array([rows.start]), np.array([rows.stop - rows.start]))
        return cls(rows.astype(np.int64, copy=False), np.ones(len(rows), np.int64))

    @property
    def lengths(self) -> Rows:
        """The number of rows in each."""
        return self.offsets[1:] - self.offsets[:-1]

    def select(self, chosen: "Ranges") -> "Ranges":
        """Some of its rows."""
        starts, stops = chosen.starts, chosen.starts + chosen.lengths
        firsts, lasts = (
            self.offsets[1:].searchsorted(starts, "right"),
            self.offsets.searchsorted(stops),
        )
        numbers, counts = ranges(firsts, lasts), lasts - firsts
        low = np.maximum(self.offsets[numbers], starts.repeat(counts))
        high = np.minimum(self.offsets[numbers + 1], stops.repeat(counts))
        return Ranges(low + self._shifts[numbers], high - low, self.sources[numbers])

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """The source of each row, and its row there. Samplers ask for one leaf after another."""
        key = (rows.dtype, rows.tobytes()) if len(rows) <= _MOST_REMEMBERED else None
        known, found = self._last
        if key is None or key != known:
            numbers = self._numbers(rows)
            found = self.sources.take(numbers), rows + self._shifts.take(numbers)
            self._last = key, key and found
        return found  # type: ignore[no-any-return]

    def _numbers(self, rows: Rows) -> NDArray[Any]:
        """The range of each row: by search, until a table of all rows would have cost less."""
        if self._owners is None:
            self._searched += len(rows)
            if len(self.starts) < 16 or self._searched * 64 < self.offsets.item(-1):
                return self.offsets[1:].searchsorted(rows, "right")
            self._owners = owners(self.lengths)
        return self._owners.take(rows).astype(np.intp)


class _Rearranged(Column):
    """`Ranges` of any number of distinct columns, cast and padded to one type of row."""

    any_order = True

    def __init__(self, sources: Sequence[Array], rows: Ranges, row_type: RowType) -> None:
        self._sources, self._ranges, self._row_type = sources, rows, row_type
        self.shape, self.dtype = (rows.offsets.item(-1), *row_type.shape), row_type.dtype
        self.encoded = any(map(is_encoded, sources))
        self.remote = any(map(is_remote, sources))
        self.mapped = all(map(is_mapped, sources))

    def gather(self, rows: Rows) -> NDArray[Any]:
        return self._assemble(len(rows), self._locate(rows))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._assemble(stop - start, self._locate(slice(start, stop)))

    def prefetch(self, rows: slice | Rows) -> None:
        for source, _, within in self._locate(rows):
            prefetch(source, within)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        forms = np.full(len(rows), None)
        for source, at, within in self._locate(rows):
            forms[at] = stored_forms(source, within)
        return forms

    def origin(self, rows: Rows) -> tuple[Array, Rows]:
        found = self._locate(rows)
        return origin(found[0][0], found[0][2]) if len(found) == 1 else (self, rows)

    def _locate(self, rows: slice | Rows) -> list[tuple[Array, Any, Any]]:
        """Each source that has some of these rows, their positions, and their rows in it."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            if (found := self._locate_slice(start, stop)) is not None:
                return found
            part = self._ranges.select(Ranges.of(slice(start, stop)))
            sources = part.sources.repeat(part.lengths)
            within = ranges(part.starts, part.starts + part.lengths)
        else:
            sources, within = self._ranges.locate(rows.ravel())
        if len(self._sources) == 1:
            return [(self._sources[0], slice(None), within)]
        return [(self._sources[n], at, within.take(at)) for n, at in positions(sources)]

    def _locate_slice(self, start: int, stop: int) -> list[tuple[Array, Any, Any]] | None:
        """The same in slices, unless a source would be read more than once."""
        offsets, starts = self._ranges.offsets, self._ranges.starts
        first, last = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
        if last - first > len(self._sources):
            return None
        found = {}
        for i in range(first, last if stop > start else first):
            low, high = max(start, offsets.item(i)), min(stop, offsets.item(i + 1))
            number, shift = self._ranges.sources.item(i), starts.item(i) - offsets.item(i)
            if number in found:
                return None
            at, within = slice(low - start, high - start), slice(low + shift, high + shift)
            found[number] = self._sources[number], at, within
        return list(found.values())

    def _assemble(self, count: int, found: list[tuple[Array, Any, Any]]) -> NDArray[Any]:
        pieces: Iterator[Any] = (self._row_type.cast(take(x, within)) for x, _, within in found)
        if len(found) == 1:
            return next(pieces)  # type: ignore[no-any-return]
        for source, _, within in found if self.remote else ():
            prefetch(source, within)
        x = np.empty((count, *self.shape[1:]), self.dtype)
        for (_, at, _), piece in zip(found, pieces, strict=True):
            if piece.itemsize > x.itemsize:  # text of no fixed width
                x = x.astype(piece.dtype)
            if np.ma.isMaskedArray(piece):
                x = np.ma.asarray(x)
            x[at] = piece
        return x


class Take(_Rearranged):
    """Some rows of a column: a slice, `Ranges`, or indices, which may repeat."""

    def __init__(self, column: Column | Array, rows: slice | Rows | Ranges) -> None:
        if isinstance(rows, slice):
            rows = slice(*rows.indices(column.shape[0]))
        chosen = rows if isinstance(rows, Ranges) else Ranges.of(rows)
        if isinstance(column, _Rearranged):
            super().__init__(column._sources, column._ranges.select(chosen), column._row_type)
        else:
            super().__init__([column], chosen, RowType.of(column))


class Concat(_Rearranged):
    """Columns end to end, in `row_type`. By default that has their shape and numpy's common dtype.

    A column that is under several of them is read once for each `take`.
    """

    def __init__(self, columns: Sequence[Column | Array], row_type: RowType | None = None) -> None:
        if row_type is None:
            dtypes = {x.dtype for x in columns}
            dtype = np.result_type(*dtypes) if len(dtypes) > 1 else columns[0].dtype
            row_type = RowType(dtype, tuple(columns[0].shape[1:]))
        sources: dict[int, tuple[int, Array]] = {}

        def number(source: Array) -> int:
            return sources.setdefault(id(source), (len(sources), source))[0]

        parts: list[Any] = []
        for x in columns:
            if isinstance(x, _Rearranged):
                numbers = np.array(list(map(number, x._sources)))[x._ranges.sources]
                parts.append((x._ranges.starts, x._ranges.lengths, numbers))
            else:
                parts.append(((0,), x.shape[:1], (number(x),)))
        rows = Ranges(*map(np.concatenate, zip(*parts, strict=True)))
        super().__init__([source for _, source in sources.values()], rows, row_type)


def where(mask: NDArray[np.bool_], chosen: Column | Array, other: Column | Array) -> Column:
    """The rows of `chosen` where `mask` is true, and elsewhere those of `other`."""
    edges = np.flatnonzero(np.diff(mask, prepend=~mask[:1]))
    rows = Ranges(edges + len(mask) * mask[edges], np.diff(edges, append=len(mask)))
    return Take(Concat([other, chosen]), rows)


class Map(Column):
    """A function of the same rows of some columns, which gives a row of `row_type` for each.

    It gets arrays with one leading axis, which it must not change. It may return one of them.
    """

    any_order = True

    def __init__(
        self, function: Callable[..., NDArray[Any]], row_type: RowType, *columns: Column | Array
    ) -> None:
        self.shape, self.dtype = (columns[0].shape[0], *row_type.shape), row_type.dtype
        self.encoded = any(map(is_encoded, columns))
        self.remote = any(map(is_remote, columns))
        self._functions: tuple[Callable[..., NDArray[Any]], ...] = (function,)
        self._columns: tuple[Array, ...] = columns
        if len(columns) == 1 and type(inner := columns[0]) is Map:
            self._functions, self._columns = (*inner._functions, function), inner._columns

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        x = self._apply(rows)
        return x if x.flags.writeable else x.copy()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        return self._apply(slice(start, stop)) if stop > start else super().read(start, stop)

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch these rows of each column."""
        prefetch(self._columns, rows)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """Those of its column, if it has only one. A writer checks a JPEG before it copies it."""
        if len(self._columns) == 1:
            return stored_forms(self._columns[0], rows)
        return super().stored_forms(rows)

    def _apply(self, rows: slice | Rows) -> NDArray[Any]:
        arrays = [take(x, rows) for x in self._columns]
        for function in self._functions:
            arrays = [function(*arrays)]
        return arrays[0]  # type: ignore[no-any-return]


class Recast(Map):
    """A `Map` of one column that changes no value: only the dtype, or the order of the axes."""

    def origin(self, rows: Rows) -> tuple[Array, Rows]:
        """That of its column."""
        return origin(self._columns[0], rows) if len(self._functions) == 1 else (self, rows)


class Fill(Column):
    """One value in every row. By default it is zero, or empty text."""

    any_order = True

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, value: Any = False) -> None:
        self.shape, self.dtype, self._value = shape, np.dtype(dtype), value

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        return self.read(0, len(rows))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        x = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        if self._value is not False:
            x[...] = self._value
        return x


def share_ranges(columns: Nest) -> None:
    """Give new columns that have equal `Ranges` the same ones, so that a row is found once."""
    known: dict[tuple[bytes, ...], Ranges] = {}
    for _, x in leaves(columns):
        if isinstance(x, _Rearranged):
            key = tuple(
                a.tobytes() for a in (x._ranges.starts, x._ranges.offsets, x._ranges.sources)
            )
            x._ranges = known.setdefault(key, x._ranges)


def is_in_memory(x: Column | Array) -> bool:
    """Whether this is an array, or only rearranges arrays and fills."""
    sources = x._sources if isinstance(x, _Rearranged) else [x]
    return all(isinstance(source, np.ndarray | Fill) for source in sources)


def simplified(x: Column | Array) -> Column | Array:
    """The column under `x`, if `x` is just all of that in order. Otherwise `x`."""
    if isinstance(x, _Rearranged) and x._ranges.starts.tolist() == [0]:
        source = x._sources[x._ranges.sources.item(0)]
        if (source.shape, source.dtype) == (x.shape, x.dtype):
            return source
    return x


def take_together(first: Column | Array, second: Column | Array) -> tuple[Array, Array]:
    """All the rows of two columns. If they lie in the same columns, each of those is read once."""
    if isinstance(first, _Rearranged) and isinstance(second, _Rearranged):
        shared = set(map(id, first._sources)) & set(map(id, second._sources))
        if shared and first._row_type == second._row_type:
            x, size = Concat([first, second]).take(slice(None)), first.shape[0]
            return x[:size], x[size:].copy()
    return take(first, slice(0, first.shape[0])), take(second, slice(0, second.shape[0]))
