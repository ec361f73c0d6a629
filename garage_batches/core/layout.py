"""Layouts: the dtype and row shape of each leaf of a field, and the lossless union of several.

A field's layout is a nest of `RowType`. Whatever joins fields takes their `union`, and then has
each part `conform` to it. An info key that a part lacks is zero there, and has a *presence mask*
(`mark` in names): a bool `_key` that is true where it was present, as in gymnasium's vector infos.
An info whose shape changes is *padded* with zeros, and has each row's own shape in `_key_shape`.

`nest.match` is how a nest is held against a space.
"""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from garage_batches.core.arrays import Array, device_of, library, to_device, torch_dtype
from garage_batches.core.casts import common_dtype
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import EMPTY, FrozenDict, Nest, map_leaves, map_with_paths
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.spaces import Leaf

_KINDS = dict.fromkeys("biufc", "numbers") | dict.fromkeys("UTO", "text or objects")


@attrs.frozen
class RowType:
    """The dtype (numpy's or torch's) and the shape of each row of one leaf."""

    dtype: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Array, leading: int = 1) -> "RowType":
        """That of an array, tensor or column with so many leading axes. A `RowType` is its own."""
        return x if isinstance(x, RowType) else RowType(x.dtype, tuple(x.shape[leading:]))

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return int(self.dtype.itemsize * math.prod(self.shape))

    def zeros(self, size: tuple[int, ...], device: Any = None) -> Array:
        """Zeros of the leading shape `size`, on `device` if the dtype is torch's."""
        if isinstance(self.dtype, np.dtype):
            return np.zeros((*size, *self.shape), self.dtype)
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            return torch.zeros((*size, *self.shape), dtype=self.dtype, device=device)

    def cast(self, x: Array) -> Array:
        """`x` in this dtype, and padded to this shape, with no copy if it has those already."""
        leading = x.ndim - len(self.shape)
        if x.shape[leading:] != self.shape:
            padded = self.zeros(tuple(x.shape[:leading]), device_of(x))
            padded[tuple(map(slice, x.shape))] = x
            return padded
        if x.dtype == self.dtype:
            return x
        return x.astype(self.dtype) if isinstance(x, np.ndarray) else x.to(self.dtype)

    def joins(self, other: "RowType") -> bool:
        """Whether rows of the two types can lie in one array."""
        kinds = {getattr(row_type.dtype, "kind", None) for row_type in (self, other)}
        return self.shape == other.shape and (self._kind == other._kind or kinds == {"S", "O"})

    @property
    def _kind(self) -> str:
        if not isinstance(self.dtype, np.dtype):
            return "numbers in a tensor"
        return _KINDS.get(self.dtype.kind) or self.dtype.type.__name__

    def __str__(self) -> str:
        return f"{self._kind} of shape {self.shape}"


@attrs.frozen
class ShapeFill:
    """What fills the `_key_shape` of a part in which every row of that key has this shape."""

    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: object = None) -> Array:
        return np.array(self.shape, dtype or np.int64)


def layout_of(nest: Nest) -> Nest:
    """The `RowType` of each leaf. An absent field stays None."""
    return map_leaves(lambda x: None if x is None else RowType.of(x), nest)


def has_layout(nest: Nest, layout: Nest) -> bool:
    """`layout_of(nest) == layout`, at a fraction of the cost."""
    if type(layout) is RowType:
        return hasattr(nest, "dtype") and (nest.dtype, nest.shape[1:]) == (
            layout.dtype,
            layout.shape,
        )
    if isinstance(layout, dict):
        alike = isinstance(nest, dict) and nest.keys() == layout.keys()
        return alike and all(map(has_layout, map(nest.get, layout), layout.values()))
    return nest is None if layout is None else all(map(has_layout, nest, layout))


def is_mark(key: str, keys: Collection[str]) -> bool:
    """Whether an info key is the presence mask of another key in its dict."""
    return key.startswith("_") and key[1:] in keys


def shape_key(key: object) -> str:
    """The name of the companion that has each row's own shape, for an info that is padded."""
    return f"_{key}_shape"


def _padded_key(key: str, keys: Collection[str]) -> str | None:
    """The info whose shapes are under `key`, if any's are."""
    name = key[1:].removesuffix("_shape")
    return name if name in keys and key == shape_key(name) else None


def union(
    parts: Sequence[Nest],
    name: str,
    specs: Nest = None,
    *,
    fill_missing: bool = True,
    leading: int = 1,
    device: Any = None,
) -> Nest:
    """The layout that holds every value of these parts of the field `name`.

    The parts' leaves are arrays, tensors, columns or `RowType`s, which stand for no values. `specs`
    is the nest that they fit, or None for infos, whose masks are tensors if `device` is given.
    Infos that could be joined only by changing them are a BatchError, and so are keys that some
    parts lack, unless `fill_missing`.
    """
    if specs is not None:
        return map_with_paths(
            lambda path, leaf, *xs: _widest(xs, leaf, place(name, path), leading), specs, *parts
        )
    mark = RowType(np.dtype(bool) if device is None else torch_dtype(bool), ())

    def of_infos(dicts: list[Nest], path: KeyPath) -> FrozenDict:
        keys = _keys_and_marks(dicts, name, path, fill_missing)
        layout: dict[str, Nest] = {}
        for key in keys:
            here, members = (*path, key), [infos.get(key) for infos in dicts]
            present = [x for x in members if x is not None]
            if is_mark(key, keys) and len(present) < len(members):
                _check_marks(present, mark, leading, name, here)
                layout[key] = mark
                continue
            if shape_key(key) in keys:
                members = _as_padded(members, leading)
                present = [x for x in members if x is not None]
            _check_joinable(members, leading, name, here, shape_key(key) in keys)
            if isinstance(present[0], dict):
                layout[key] = of_infos([sub or EMPTY for sub in members], here)
            else:
                dtype = _widest(present, None, place(name, here), leading).dtype
                shapes = {RowType.of(x, leading).shape for x in present}
                layout[key] = RowType(dtype, tuple(map(max, zip(*shapes, strict=True))))
        return FrozenDict(layout)

    return of_infos(list(parts), ())


def _as_padded(members: list[Nest], leading: int) -> list[Nest]:
    """None in place of the parts that have only empty lists, which are of no particular type."""
    typed = [
        None
        if x is None or (not isinstance(x, dict) and RowType.of(x, leading).shape == (0,))
        else x
        for x in members
    ]
    return typed if any(x is not None for x in typed) else members


def _widest(parts: Sequence[Array], leaf: Leaf | None, where: str, leading: int) -> RowType:
    """Differing dtypes give an integer space's own, which holds whatever passed its checks."""
    first = RowType.of(parts[0], leading)
    if len({x.dtype for x in parts}) == 1:
        return first
    dtype = leaf.dtype if leaf and leaf.dtype.kind in "iub" else common_dtype(parts, where)
    return RowType(dtype if isinstance(first.dtype, np.dtype) else torch_dtype(dtype), first.shape)


def _keys_and_marks(
    dicts: list[Nest], name: str, path: KeyPath, fill_missing: bool
) -> dict[str, None]:
    keys = dict.fromkeys(key for infos in dicts for key in infos)
    for key in list(keys):
        has = [key in infos for infos in dicts]
        if all(has) or _padded_key(key, keys):
            continue
        if key == MISSING_FINAL and not path:  # which is false where it is absent
            continue
        if not fill_missing:
            raise BatchError(
                f"{place(name, (*path, key))} is in batch {has.index(True)} but not in batch "
                f"{has.index(False)}. Pass fill_missing=True to fill it with zeros and mark where "
                "it is present.",
                name,
                (*path, key),
            )
        if not is_mark(key, keys):
            keys[f"_{key}"] = None
    return keys


def _check_marks(marks: list[Nest], mark: RowType, leading: int, name: str, path: KeyPath) -> None:
    if any(isinstance(x, dict) or RowType.of(x, leading) != mark for x in marks):
        raise BatchError(
            f"{place(name, path)} is not a bool array with one value in each row, but that name "
            f"is needed to mark the steps that have {str(path[-1])[1:]!r}. Rename it.",
            name,
            path,
        )


def _check_joinable(
    members: list[Nest], leading: int, name: str, path: KeyPath, padded: bool
) -> None:
    def row_type(x: Array) -> RowType:
        own = RowType.of(x, leading)
        return RowType(own.dtype, (0,) * len(own.shape)) if padded else own

    kinds: dict[object, int] = {}  # the first part that is a dict, and that has each row type
    for index, x in enumerate(members):
        if isinstance(x, dict):
            kinds.setdefault(None, index)
        elif x is not None:
            kinds.setdefault((x.dtype, x.shape if type(x) is RowType else x.shape[leading:]), index)
    start, *others = kinds.values()
    for index in others:
        pair = members[start], members[index]
        if any(isinstance(x, dict) for x in pair) or not RowType.joins(*map(row_type, pair)):
            first, other = (holding(x, leading) for x in pair)
            message = f"holds {first} in batch {start}, but {other} in batch {index}."
            raise BatchError(f"{place(name, path)} {message}", name, path)


def holding(x: Nest, leading: int) -> str:
    """What an info's rows hold, in words."""
    return "a dict" if isinstance(x, dict) else str(RowType.of(x, leading))


def filled(nest: Nest, layout: Nest) -> Nest:
    """A part with all the keys of a union. Each leaf that it lacks is a value to fill it with."""
    if isinstance(layout, tuple):
        return tuple(map(filled, nest, layout))
    if not isinstance(layout, dict):
        return False if nest is None and layout is not None else nest
    members = {}
    for key, sub in layout.items():
        if key in nest:
            is_empty = shape_key(key) in layout and _shape_of(nest[key])[-1:] == (0,)
            members[key] = False if is_empty else filled(nest[key], sub)
        elif (padded := _padded_key(key, nest)) and isinstance(sub, RowType):
            shape, (axes,) = _shape_of(nest[padded]), sub.shape
            members[key] = shape[-1] != 0 and ShapeFill(shape[-axes:])
        elif isinstance(sub, dict):
            members[key] = filled(EMPTY, sub)
        else:
            members[key] = is_mark(key, nest)
    return members


def _shape_of(x: Nest) -> tuple[int, ...]:
    """That of an array or a column, or of the rows of a stored file."""
    return tuple(getattr(getattr(x, "row_type", x), "shape", ()))


def conform(nest: Nest, layout: Nest, size: tuple[int, ...], device: Any = None) -> Nest:
    """A part of the leading shape `size`, with the keys and dtypes of a union."""

    def leaf(row_type: RowType, x: Array) -> Array:
        if x is None:
            return None
        if type(x) is ShapeFill:
            return row_type.zeros(size, device) + to_device(np.array(x), device)
        if type(x) is not bool:
            return row_type.cast(x)
        zeros = row_type.zeros(size, device)
        return ~zeros if x else zeros

    return map_leaves(leaf, layout, filled(nest, layout))


def join(
    parts: Sequence[Nest],
    sizes: Sequence[tuple[int, ...]],
    name: str,
    specs: Nest = None,
    *,
    fill_missing: bool = True,
    device: Any = None,
) -> Nest:
    """Concatenate the parts of a field in their `union`. Infos need their leading `sizes`."""
    if type(specs) is Leaf:
        return join_arrays(parts, specs, name)
    if specs is not None:
        return map_with_paths(
            lambda path, leaf, *xs: join_arrays(xs, leaf, place(name, path)), specs, *parts
        )
    layout = union(parts, name, fill_missing=fill_missing, leading=len(sizes[0]), device=device)
    parts = [conform(part, layout, size, device) for part, size in zip(parts, sizes, strict=True)]
    return map_leaves(lambda *xs: library(xs[0]).concatenate(xs), *parts)


def join_arrays(parts: Sequence[Array], leaf: Leaf | None, where: str) -> Array:
    """Concatenate arrays that fit one leaf of a space, in the dtype that `union` gives."""
    if len({x.dtype for x in parts}) > 1:
        parts = list(map(_widest(parts, leaf, where, 1).cast, parts))
    return library(parts[0]).concatenate(parts)
