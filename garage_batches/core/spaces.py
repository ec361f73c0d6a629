"""Spaces from gymnasium, akro and old gym, reduced to nests of leaf specs."""

import copy
import functools
import string
from typing import Any

import attrs
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike, NDArray

from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, FrozenDict, Nest

MAX_ENTRIES = 1 << 26
"""The most numbers in one observation and one action together. Their bounds are held in memory."""

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple")
_LONGEST_TEXT = 1024


@attrs.frozen
class Leaf:
    """What each row of one array must be.

    Attributes:
        kind: The name of the space's class, or of a field that has no space.
        shape: The shape of one row.
        dtype: The declared number type.
        low: The least value of each entry. For Text, the least length.
        high: The greatest value of each entry. For Text, the greatest length.
        dtype_kinds: The values of numpy's `dtype.kind` that an array may have.
        charset: The characters of a Text space.
        floor: The greatest of `low`, so no value at or above it is too low.
        ceiling: The least of `high`.
    """

    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: NDArray[Any] = attrs.field(eq=attrs.cmp_using(eq=np.array_equal), hash=False)
    high: NDArray[Any] = attrs.field(eq=attrs.cmp_using(eq=np.array_equal), hash=False)
    dtype_kinds: str
    charset: frozenset[str]
    floor: float
    ceiling: float

    def __reduce__(self) -> tuple[Any, ...]:
        declared = self.kind, self.dtype, self.low, self.high, self.dtype_kinds, self.charset
        return make_leaf, declared

    def __str__(self) -> str:
        low, high = (_short(bound) for bound in (self.low, self.high))
        shape = f"{self.shape}, " if self.shape else ""
        return f"{self.kind}({low}, {high}, {shape}{self.dtype})"


def _short(bound: NDArray[Any]) -> str:
    """One number if all entries have it, or else those at both ends."""
    if bound.size and (bound == bound.flat[0]).all():
        return str(bound.flat[0])
    entries = bound.ravel() if bound.size <= 8 else [*bound.flat[:4], "...", *bound.flat[-4:]]
    return f"[{', '.join(map(str, entries))}]"


def make_leaf(
    kind: str,
    dtype: DTypeLike,
    low: ArrayLike,
    high: ArrayLike,
    dtype_kinds: str,
    charset: frozenset[str] = frozenset(),
) -> Leaf:
    """Make a leaf whose rows are shaped like `low`. It keeps its own copy of the bounds."""
    bounds_dtype = np.int64 if kind == "Text" else dtype
    low, high = np.array(low, bounds_dtype), np.array(high, bounds_dtype)
    low.flags.writeable = high.flags.writeable = False
    floor, ceiling = (low.max().item(), high.min().item()) if low.size else (-np.inf, np.inf)
    return Leaf(kind, low.shape, np.dtype(dtype), low, high, dtype_kinds, charset, floor, ceiling)


@functools.lru_cache(64)
def reward_leaf(shape: tuple[int, ...] = (), dtype: DTypeLike = np.float64) -> Leaf:
    """The leaf of rewards of this shape: any real numbers but NaN."""
    return make_leaf("reward", dtype, np.full(shape, -np.inf), np.full(shape, np.inf), "fiub")


def widest_box(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The Box that holds every array of this shape and dtype."""
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype.type)


def space_kind(space: object) -> str | None:
    """Name the supported class that `space` derives from, without importing gym or akro."""
    for cls in type(space).__mro__:
        if cls.__name__ in _KINDS and cls.__module__.partition(".")[0] in ("gymnasium", "gym"):
            return cls.__name__
    return None


def with_text_spaces(space: Any, depth: int = 0) -> Any:
    """`space`, or a copy with Text in place of each other space of strings.

    MiniGrid's missions are such a space. It states no characters or lengths, and holds functions,
    which cannot be stored. The Text admits any printable ASCII, up to `_LONGEST_TEXT` characters.
    """
    kind = space_kind(space)
    if kind is None and isinstance(space, spaces.Space) and space.dtype == np.dtype(str):
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    if kind not in ("Dict", "Tuple") or depth > MAX_DEPTH:
        return space
    members = dict(space.spaces if kind == "Dict" else enumerate(space.spaces))
    replaced = {key: with_text_spaces(sub, depth + 1) for key, sub in members.items()}
    if all(replaced[key] is sub for key, sub in members.items()):
        return space
    space = copy.copy(space)
    space.spaces = replaced if kind == "Dict" else tuple(replaced.values())
    return space


def leaf_specs(space: Any, name: str = "space", path: KeyPath = ()) -> Nest:
    """Reduce a space to a nest of `Leaf`, in the space's key order. `name` is for errors."""
    if len(path) > MAX_DEPTH:
        raise BatchError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.", name, path)
    kind = space_kind(space)
    if kind is None:
        raise BatchError(
            f"{place(name, path)} is of type {type(space).__name__}, which is not supported. "
            f"The supported spaces are {', '.join(_KINDS)}.",
            name,
            path,
        )
    if kind == "Dict":
        return FrozenDict({k: leaf_specs(s, name, (*path, k)) for k, s in space.spaces.items()})
    if kind == "Tuple":
        return tuple(leaf_specs(s, name, (*path, i)) for i, s in enumerate(space.spaces))
    if kind == "Text":
        charset = frozenset(space.character_set)
        return make_leaf(kind, str, space.min_length, space.max_length, "UTO", charset)
    dtype = np.dtype(space.dtype)
    if kind == "Box":
        dtype_kinds = {"f": "fiub", "b": "iub"}.get(dtype.kind, "iu")
        return make_leaf(kind, dtype, space.low, space.high, dtype_kinds)
    if kind == "MultiBinary":
        return make_leaf(kind, dtype, np.zeros(space.shape), np.ones(space.shape), "iub")
    # Python integers, because start + n may not fit the space's own dtype.
    counts = np.asarray(space.n if kind == "Discrete" else space.nvec).astype(object)
    start = np.broadcast_to(getattr(space, "start", 0), counts.shape).astype(object)
    last = np.minimum(start + counts - 1, np.iinfo(dtype).max, dtype=object)
    return make_leaf(kind, dtype, start, last, "iu")
