"""Statistics of each entry of a column, which is read a chunk at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, library, take, to_host
from garage_batches.core.casts import always_holds, holds
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.run_index import RunIndex
from garage_batches.core.spaces import Leaf

# Values are read this many at a time, so that a data set need not fit in memory.
_CHUNK = 1 << 18
# A pass of `quantiles` keeps about this many counts, or 4 for each entry and rank if that is more.
_COUNTS = 1 << 18
# An error of so many standard deviations is about that of a float32 result.
_UNSEEN = 1e-6
# Percentiles this close, beside an entry's extremes or 1 if that is less, span only noise.
_IDLE = 1e-4

Floats = NDArray[np.float64]


def chunks(column: Array, index: RunIndex | None) -> Iterator[Array]:
    """A column's rows for the steps of `index`, or all its rows, in order."""
    size = max(1, _CHUNK // (1 + math.prod(column.shape[1:])))
    count = column.shape[0] if index is None else index.num_steps
    for start in range(0, count, size):
        stop = min(start + size, count)
        yield take(column, slice(start, stop) if index is None else _rows(index, start, stop))


def _rows(index: RunIndex, start: int, stop: int) -> Any:
    """The rows of these steps. `index.locate` would keep a table as long as the data."""
    first, last = index.offsets.searchsorted([start, stop - 1], "right") - 1
    bounds = index.offsets[first : last + 2]
    heads, tails = np.maximum(start - bounds[:-1], 0), np.maximum(bounds[1:] - stop, 0)
    return index.select(slice(first, last + 1)).trimmed(heads, tails).rows()


class Moments(NamedTuple):
    """What one pass tells of each entry of a Box.

    Attributes:
        steps: The number of values behind each statistic.
        mean: The mean.
        variance: The population variance.
        epsilon: The machine epsilon of the values, or 0 for integers. None if not known.
        low: The least value, or None if that was not asked for.
        high: Likewise, the greatest.
    """

    steps: int
    mean: Floats
    variance: Floats
    epsilon: Floats | None
    low: Floats | None
    high: Floats | None

    def pool(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together."""
        steps = self.steps + other.steps
        p, q, gap = self.steps / steps, other.steps / steps, other.mean - self.mean
        return Moments(
            steps,
            self.mean + q * gap,
            p * self.variance + q * other.variance + p * q * gap**2,
            _of_known(np.minimum, self.epsilon, other.epsilon),
            _of_known(np.minimum, self.low, other.low),
            _of_known(np.maximum, self.high, other.high),
        )

    def over(self, axes: tuple[int, ...]) -> "Moments":
        """The moments of the entries along these axes together, which then have the size 1."""

        def reduced(fn: Any, x: Floats | None) -> Any:
            return None if x is None else fn(x, axes, keepdims=True)

        origin = reduced(np.min, self.mean)  # so that equal means add a variance of exactly 0
        return Moments(
            self.steps * math.prod(self.mean.shape[axis] for axis in axes),
            origin + reduced(np.mean, self.mean - origin),
            reduced(np.mean, self.variance) + reduced(np.var, self.mean - origin),
            self.epsilon,
            reduced(np.min, self.low),
            reduced(np.max, self.high),
        )


def _of_known(fn: Any, a: Floats | None, b: Floats | None) -> Floats | None:
    return b if a is None else a if b is None else fn(a, b)


class Meter:
    """Measures the chunks of a leaf, with its least and greatest values if `ends` is true."""

    def __init__(self, leaf: Leaf, field: str, path: KeyPath, ends: bool) -> None:
        self._leaf, self._field, self._path, self._ends = leaf, field, path, ends
        self._whole: Moments | None = None
        # For integers that float64 may round: the first row, and where any other differs from it.
        self._first: Any = None
        self._varies, self._rounded = False, False

    def _fault(self, fault: str, row: int | None = None) -> BatchError:
        return BatchError(f"{place(self._field, self._path)} {fault}", self._field, self._path, row)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, x: Array) -> None:
        """Take in some rows."""
        given, whole = to_host(x), self._whole
        if not (finite := np.isfinite(given)).all():
            row = (whole.steps if whole else 0) + int(finite.argmin()) // self._leaf.low.size
            raise self._fault(f"is infinite at row {row}, so it has no mean.", row)
        values = given.astype(np.float64)
        if not always_holds(values.dtype, given.dtype):
            self._first = given[:1].copy() if self._first is None else self._first
            self._varies |= (given != self._first).any(0)
            self._rounded = self._rounded or not holds(values.dtype, given)
        low, high = (values.min(0), values.max(0)) if self._ends else (None, None)
        # Measured from the first row, an entry that never varies has a variance of exactly 0.
        origin = values[0].copy()
        values -= origin
        mean, variance = origin + values.mean(0), values.var(0)
        part = Moments(len(values), mean, variance, _epsilon(self._leaf, x, given), low, high)
        self._whole = whole.pool(part) if whole else part

    @np.errstate(over="ignore", invalid="ignore")
    def result(self, axes: tuple[int, ...]) -> Moments:
        """The moments of all the rows, pooled over these axes of the leaf."""
        if self._whole is None:
            raise self._fault("has no valid slot, so it has no mean.")
        whole = self._whole.over(axes) if axes else self._whole
        if not np.isfinite(whole.variance).all():
            raise self._fault("has values so large that their variance overflows float64.")
        coarse = np.spacing(abs(whole.mean)) > _UNSEEN * whole.variance**0.5
        if self._rounded and (self._varies & coarse).any():
            raise self._fault(
                f"has {self._first.dtype} values whose differences float64 rounds away. Subtract a "
                "constant from them first, or leave them out with keys=."
            )
        return whole


def pooled_rows(x: Array, axes: tuple[int, ...]) -> Array:
    """Rows of a leaf with each position on these axes of it as a row of its own."""
    if not axes:
        return x
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape[1:])]
    moved = np.moveaxis(to_host(x), [axis + 1 for axis in axes], range(len(axes)))
    return moved.reshape(-1, *shape)


def _epsilon(leaf: Leaf, x: Array, given: NDArray[Any]) -> Floats:
    epsilon = library(x).finfo(x.dtype).eps if given.dtype.kind == "f" else 0
    if epsilon and leaf.dtype.kind == "f" and leaf.dtype < given.dtype and holds(leaf.dtype, given):
        epsilon = max(epsilon, np.finfo(leaf.dtype).eps)  # they may have been widened since
    return np.asarray(epsilon, np.float64)


def without_noise(low: Floats, high: Floats, found: Moments) -> tuple[Floats, Floats]:
    """Two percentiles, made one where an entry idles between them and only its rare values count.

    Scaling by such noise would make those values vast. `found` has the least and the greatest.
    """
    assert found.low is not None and found.high is not None
    half = high / 2 - low / 2
    middle = low + half
    reach = np.maximum(found.high - middle, middle - found.low)
    idle = half < _IDLE * np.minimum(reach, 1)
    return np.where(idle, middle, low), np.where(idle, middle, high)


def quantiles(
    read: Callable[[], Iterator[Array]], steps: int, levels: Sequence[float]
) -> list[Floats]:
    """What `np.quantile(rows, levels, axis=0)` gives in float64, for `steps` finite rows.

    Each call of `read` is a pass over them.
    """
    positions = [level * (steps - 1) for level in levels]
    ranks = [rank(position) for position in positions for rank in (math.floor, math.ceil)]
    found = _select(read, ranks).astype(np.float64)
    pairs = zip(found[::2], found[1::2], positions, strict=True)
    return [below + (above - below) * (position % 1) for below, above, position in pairs]


def _select(read: Callable[[], Iterator[Array]], ranks: list[int]) -> NDArray[Any]:
    """[ranks, ...], the values that sorting each entry would put at these ranks.

    This is radix selection. Each pass counts the next few bits of the values that begin as the
    wanted one does, and so settles those bits of it.
    """
    first = _native(next(read()))
    entries, unknown = first[0].size, 8 * first.itemsize
    most = max(2, (_COUNTS // (len(ranks) * entries or 1)).bit_length() - 1)
    prefixes = np.zeros((len(ranks), entries), f"u{first.itemsize}")
    remaining = np.repeat(np.array(ranks, np.int64)[:, None], entries, axis=1)
    for passes in range(-(-unknown // most), 0, -1):
        bits = -(-unknown // passes)
        unknown -= bits
        counts = np.zeros((len(ranks), entries, 1 << bits), np.int64)
        for x in read():
            leading = _sort_keys(_native(x)).reshape(len(x), entries) >> unknown
            for prefix, count in zip(prefixes, counts, strict=True):
                _count_digits(count, leading ^ prefix << bits)
        totals = counts.cumsum(-1)
        digits = (totals <= remaining[..., None]).sum(-1, keepdims=True)
        remaining -= np.take_along_axis(totals - counts, digits, -1)[..., 0]
        prefixes = prefixes << bits | digits[..., 0].astype(prefixes.dtype)
    return _from_sort_keys(prefixes, first.dtype).reshape(len(ranks), *first.shape[1:])


def _count_digits(counts: NDArray[np.int64], digits: NDArray[Any]) -> None:
    """Add [rows, entries] digits to [entries, base] counts. Those of `base` or more are not any."""
    entries, base = counts.shape
    slots = np.flatnonzero(digits <= base - 1)
    np.add.at(counts.reshape(-1), slots % entries * base + digits.take(slots).astype(np.int64), 1)


def _native(x: Array) -> NDArray[Any]:
    """`x` in a dtype whose bits `_sort_keys` knows."""
    x = to_host(x)
    return np.ascontiguousarray(x, np.float64 if x.itemsize > 8 else x.dtype.name)


def _sort_keys(x: NDArray[Any]) -> NDArray[Any]:
    """Unsigned integers in the same order as `x`."""
    bits = x.view(f"u{x.itemsize}")
    keys: NDArray[Any] = bits ^ _flips(bits, x.dtype)
    return keys


def _from_sort_keys(keys: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    values: NDArray[Any] = (keys ^ _flips(~keys, dtype)).view(dtype)
    return values


def _flips(bits: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """The sign bit of a signed number, and every bit of a negative float."""
    top = 8 * dtype.itemsize - 1
    sign = bits.dtype.type(1 << top if dtype.kind in "if" else 0)
    return (
        (bits.view(f"i{dtype.itemsize}") >> top).view(bits.dtype) | sign
        if dtype.kind == "f"
        else sign
    )
