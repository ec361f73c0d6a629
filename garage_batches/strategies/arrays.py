"""Strategies for the arrays and infos that a batch is made of."""

import functools
import math
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike, NDArray

from garage_batches.core.spaces import Leaf

FLOATS = ("float32", "float64", "float16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")

# A key fixes its row shape and kind of value, so any two draws can be joined with `fill_missing`.
_INFOS = {
    "cost": ((), FLOATS),
    "count": ((), INTEGERS[:4]),
    "flag": ((), ("bool",)),
    "hidden": ((2,), FLOATS),
    "name": ((), ("str",)),
    "a/b.é": ((1, 2), INTEGERS[4:]),
}

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def numbers(dtype: np.dtype[Any], low: Any = -math.inf, high: Any = math.inf) -> Any:
    """A strategy for the numbers of `dtype` from `low` to `high`."""
    if dtype.kind == "f":
        width: Any = min(64, 8 * dtype.itemsize)
        return st.floats(-_round_down(dtype, -low), _round_down(dtype, high), width=width)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return st.integers(math.ceil(max(low, least)), math.floor(min(high, most)))


def _round_down(dtype: np.dtype[Any], bound: float) -> float:
    with np.errstate(over="ignore"):
        nearest = dtype.type(bound)
        return float(
            np.nextafter(nearest, dtype.type(-np.inf)) if float(nearest) > bound else nearest
        )


def draw_array(draw: st.DrawFn, dtype: DTypeLike, shape: Shape, elements: Any) -> NDArray[Any]:
    """A list of elements, repeated to fill the shape, so an image costs no more than a scalar."""
    size = math.prod(shape)
    pattern = draw(st.lists(elements, min_size=min(size, 1), max_size=size))
    return np.resize(np.array(pattern, dtype), shape).copy()


def draw_values(draw: st.DrawFn, size: Shape, leaf: Leaf) -> NDArray[Any]:
    """An array of leading shape `size`, in the leaf's own dtype and within its bounds."""
    if leaf.kind == "Text":
        # numpy's strings drop trailing NULs.
        alphabet = sorted(leaf.charset - {"\0"})
        texts = st.text(alphabet, min_size=int(leaf.low), max_size=int(leaf.high))
        return draw_array(draw, str, size, texts)
    if np.array_equal(leaf.low, leaf.high):
        return np.full((*size, *leaf.shape), leaf.low)
    bounds = leaf.low.min().item(), leaf.high.max().item()
    x = draw_array(draw, leaf.dtype, (*size, *leaf.shape), numbers(leaf.dtype, *bounds))
    return np.asarray(x.clip(leaf.low, leaf.high))


def draw_recast(draw: st.DrawFn, leaf: Leaf, x: NDArray[Any]) -> NDArray[Any]:
    """The same values, at times in another dtype that the leaf accepts and that holds them."""
    others = [d for d in (*FLOATS, *INTEGERS, "bool", "O") if np.dtype(d).kind in leaf.dtype_kinds]
    with np.errstate(all="ignore"):
        recast = x.astype(draw(st.sampled_from([x.dtype] * len(others) + others)))
    return recast if np.array_equal(recast.astype(object), x.astype(object)) else x


def draw_infos(draw: st.DrawFn, size: Shape, depth: int = 2) -> dict[str, Any]:
    """Infos of leading shape `size`. They may nest, hold NaN, and have a `_key` companion."""
    infos: dict[str, Any] = {}
    keys = st.sampled_from([*_INFOS, "stats"] if depth else list(_INFOS))
    for key in draw(st.lists(keys, unique=True, max_size=2)):
        if key == "stats":
            infos[key] = draw_infos(draw, size, depth - 1)
            continue
        shape, dtypes = _INFOS[key]
        dtype = np.dtype(draw(st.sampled_from(dtypes)))
        elements = st.text("ab é", max_size=3) if dtype.kind == "U" else numbers(dtype)
        if dtype.kind == "f":
            elements = st.floats(width=8 * dtype.itemsize)  # type: ignore[arg-type]
        infos[key] = draw_array(draw, dtype, (*size, *shape), elements)
    if "count" in infos and draw(st.booleans()):
        infos["_count"] = draw_array(draw, bool, size, st.booleans())
    return infos
