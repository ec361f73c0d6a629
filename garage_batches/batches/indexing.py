"""Turning what a user indexes a batch with into rows."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import (
    Array,
    astype,
    dtype_name,
    is_tensor,
    library,
    nonzero,
    ranges,
    take,
    to_host,
)
from garage_batches.core.nest import EMPTY, FrozenDict, Nest, map_leaves
from garage_batches.core.ownership import freeze


def resolve(key: Any, size: int) -> Array:
    """A slice with step 1, or indices from 0 to `size - 1`. Tensor indices stay on their device."""
    if isinstance(key, slice):
        start, stop, step = key.indices(size)
        if step == 1:
            return slice(start, max(start, stop))
        return np.arange(start, stop, max(-size - 1, min(step, size + 1)))  # a step may pass int64
    if type(key) is int and -size <= key < size:
        return slice(key % size, key % size + 1)
    rows = key if is_tensor(key) else np.asarray(key)
    dtype = dtype_name(rows)
    if rows.ndim == 1 and dtype == "bool":
        if len(rows) != size:
            raise IndexError(f"The mask has {len(rows)} entries, but the batch has {size}.")
        return nonzero(rows)
    if isinstance(key, tuple) or rows.ndim > 1 or not ("int" in dtype or rows.shape == (0,)):
        raise TypeError(
            "A batch is indexed with an integer, a slice, or a one-dimensional array of indices "
            f"or bools, not with {key!r:.80}."
        )
    rows = astype(rows, np.int64) if is_tensor(rows) else rows
    for extreme in (int(rows.min()), int(rows.max())) if 0 not in rows.shape else ():
        if not -size <= extreme < size:
            raise IndexError(f"Index {extreme} is out of range for a batch of length {size}.")
    if not rows.ndim:
        return resolve(int(rows), size)
    rows = astype(rows, np.int64)
    return library(rows).where(rows < 0, rows + size, rows)


def expand(rows: Array, offsets: NDArray[np.int64]) -> Array:
    """The rows of a ragged axis that belong to the chosen items, which begin at `offsets`."""
    if isinstance(rows, slice):
        return slice(offsets.item(rows.start), offsets.item(rows.stop))
    rows = to_host(rows)
    return ranges(offsets[rows], offsets[rows + 1])


def select(nest: Nest, rows: Array) -> Nest:
    """Those rows of each array, frozen: a view of a frozen array for a slice, else a copy."""
    if isinstance(nest, (dict, tuple)):
        return map_leaves(lambda x: select(x, rows), nest)
    if nest is None:
        return None
    return nest[rows] if type(rows) is slice else freeze(take(nest, rows))


def cut(nest: Nest, spans: list[slice]) -> Iterable[Nest]:
    """One view of `nest` for each span."""
    if nest is None:
        return itertools.repeat(None, len(spans))
    if not isinstance(nest, (dict, tuple)):
        return map(nest.__getitem__, spans)
    if not nest:
        return itertools.repeat(EMPTY if isinstance(nest, dict) else (), len(spans))
    if isinstance(nest, tuple):
        return zip(*[cut(sub, spans) for sub in nest], strict=True)
    return [FrozenDict(zip(nest, row, strict=True)) for row in cut(tuple(nest.values()), spans)]


def spans_between(offsets: Iterable[int]) -> list[slice]:
    """The slices from each offset to the next."""
    return list(itertools.starmap(slice, itertools.pairwise(offsets)))
