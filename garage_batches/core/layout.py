"""Joining the same field of several batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from garage_batches.core.arrays import (
    Array,
    astype,
    common_dtype,
    is_tensor,
    library,
    to_device,
    zeros,
)
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import FrozenDict, Nest
from garage_batches.core.spaces import Leaf

_KINDS = dict.fromkeys("biufc", "numbers") | dict.fromkeys("UTO", "text or objects")


def join_leaves(leaf: Leaf | None, *parts: Array) -> Array:
    """Concatenate checked arrays. Differing dtypes give an integer space's own, else the widest."""
    if len({part.dtype for part in parts}) > 1:
        dtype = leaf.dtype if leaf and leaf.dtype.kind in "iub" else common_dtype(*parts)
        parts = tuple(astype(part, dtype) for part in parts)
    return library(parts[0]).concatenate(parts)


def join_infos(
    parts: Sequence[Nest],
    sizes: Sequence[tuple[int, ...]],
    name: str,
    *,
    fill_missing: bool,
    device: Any = None,
    path: KeyPath = (),
) -> FrozenDict:
    """Concatenate info dicts whose arrays have the leading shapes `sizes`.

    With `fill_missing`, a key that some lack is zero there, and gets a bool companion `_key`
    (on `device`) that is true where it was present. Companions get none of their own.
    """
    keys = dict.fromkeys(key for part in parts for key in part)
    for key in list(keys):
        if all(key in part for part in parts):
            continue
        if not fill_missing:
            has, lacks = ([key in part for part in parts].index(flag) for flag in (True, False))
            raise BatchError(
                f"{place(name, (*path, key))} is in batch {has} but not in batch {lacks}. "
                "Pass fill_missing=True to fill it with zeros and mark where it is present.",
                name,
                (*path, key),
            )
        if not (key.startswith("_") and key[1:] in keys):
            keys[f"_{key}"] = None
    joined = {}
    for key in keys:
        here = (*path, key)
        column = [part.get(key) for part in parts]
        if key.startswith("_") and key[1:] in keys:
            if any(x is None for x in column):
                _check_companion(column, name, here)
            column = [
                to_device(np.full(size, key[1:] in part), device) if x is None else x
                for x, part, size in zip(column, parts, sizes, strict=True)
            ]
        first = _check_joinable(column, len(sizes[0]), name, here)
        if isinstance(first, dict):
            subs = [sub or {} for sub in column]
            joined[key] = join_infos(
                subs, sizes, name, fill_missing=fill_missing, device=device, path=here
            )
        else:
            filled = [
                zeros((*size, *first.shape[len(size) :]), first) if x is None else x
                for x, size in zip(column, sizes, strict=True)
            ]
            joined[key] = join_leaves(None, *filled)
    return FrozenDict(joined)


def _check_companion(column: Sequence[Nest], name: str, path: KeyPath) -> None:
    if any(x is not None and not str(getattr(x, "dtype", "")).endswith("bool") for x in column):
        raise BatchError(
            f"{place(name, path)} is not a bool array, but that name is needed to mark the steps "
            f"that have {str(path[-1])[1:]!r}. Rename it.",
            name,
            path,
        )


def _check_joinable(column: Sequence[Nest], leading: int, name: str, path: KeyPath) -> Nest:
    """Refuse values that could only be joined by changing them, and return the first."""
    present = [(index, x) for index, x in enumerate(column) if x is not None]
    start, first = present[0]
    wanted = _rows_of(first, leading)
    for index, x in present:
        if _rows_of(x, leading) != wanted:
            raise BatchError(
                f"{place(name, path)} holds {holding(first, leading)} in batch {start}, but "
                f"{holding(x, leading)} in batch {index}.",
                name,
                path,
            )
    return first


def holding(x: Nest, leading: int = 1) -> str:
    """What an info's rows hold, in words. Infos can be joined if these are the same."""
    kind, shape = _rows_of(x, leading)
    return kind if shape is None else f"{kind} of shape {shape}"


def _rows_of(x: Nest, leading: int) -> tuple[str, tuple[int, ...] | None]:
    if isinstance(x, dict):
        return "a dict", None
    kind = "numbers in a tensor" if is_tensor(x) else _KINDS.get(x.dtype.kind)
    return kind or x.dtype.type.__name__, tuple(x.shape[leading:])
