"""Nests of arrays as rows of one matrix."""

import math
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import (
    Array,
    astype,
    device_of,
    is_tensor,
    library,
    numpy_dtype,
    to_device,
    to_host,
    torch_dtype,
    widest_float,
)
from garage_batches.core.casts import exact_array, holds
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.narrowing import narrow
from garage_batches.core.nest import Nest, leaves, match, member
from garage_batches.core.spaces import Leaf, leaf_specs
from garage_batches.core.types import NestLike, Tensor
from garage_batches.core.values import check_leaf


def match_arrays(specs: Nest, nest: Nest, name: str) -> Nest:
    """`nest` as arrays or tensors, each of which must end in the shape of its leaf of `specs`."""
    if hasattr(nest, "env_spec"):
        raise TypeError("This takes arrays, not a batch: pass batch.observations or batch.actions.")

    def as_array(path: KeyPath, leaf: Any, x: Any) -> Array:
        if isinstance(x, dict):
            raise BatchError(
                f"{place(name, path)} is a dict, but the space has none there.", name, path
            )
        if type(x) is not np.ndarray and not is_tensor(x):
            x = exact_array(x, place(name, path))
        if leaf is not None and leaf.shape and tuple(x.shape[-len(leaf.shape) :]) != leaf.shape:
            message = f"has shape {tuple(x.shape)}, which must end in {leaf.shape}."
            raise BatchError(f"{place(name, path)} {message}", name, path)
        return x

    return match(specs, nest, name, as_array)


def require_real(x: Array, name: str, path: KeyPath) -> None:
    """Refuse text, which a cast to floats would parse, and complex numbers, which it would cut."""
    if x.is_complex() if is_tensor(x) else x.dtype.kind not in "fiubO":
        raise BatchError(f"{place(name, path)} must hold real numbers, not {x.dtype}.", name, path)


@overload
def flatten(space: object, nest: NDArray[Any] | list[Any] | float | str) -> NDArray[Any]: ...
@overload
def flatten(space: object, nest: Tensor) -> Tensor: ...
@overload
def flatten(space: object, nest: NestLike) -> Any: ...
def flatten(space: object, nest: Nest) -> Array:
    """[rows, flat_dim]: each row of `nest` as `gymnasium.spaces.flatten` gives it, dtype included.

    Members come in the space's order, and discrete ones are one-hot from their `start`; a value
    outside them is refused. `nest` may hold arrays or tensors, with any leading axes or none.
    A cast that overflows a float or rounds an integer member is refused too.
    """
    specs = leaf_specs(space)
    arrays = dict(leaves(match_arrays(specs, nest, "nest")))
    if not arrays:
        raise BatchError("The space has no members, so the number of rows is unknown.", "space")
    device = next(filter(None, map(device_of, arrays.values())), None)
    dtype = np.result_type(*(np.int32 if s.kind == "Text" else s.dtype for _, s in leaves(specs)))
    dtype = np.dtype(widest_float(device)) if dtype == np.float64 else dtype
    parts: list[Array] = []
    for path, leaf in leaves(specs):
        x = arrays[path]
        leading = tuple(x.shape[: x.ndim - len(leaf.shape)])
        if parts and leading != parts[0].shape[:-1]:
            raise BatchError(
                f"{place('nest', path)} has the leading shape {leading}, but the members before it "
                f"have {tuple(parts[0].shape[:-1])}.",
                "nest",
                path,
            )
        rows = x.reshape(math.prod(leading), *leaf.shape)
        if leaf.dtype.kind != "f" and (leaf.kind != "Box" or numpy_dtype(x.dtype) != leaf.dtype):
            check_leaf(leaf, to_host(rows), "nest", path)
        flat = rows.reshape(len(rows), math.prod(leaf.shape))
        if leaf.kind == "Text":
            flat = _character_indices(space, path, rows)
        elif "Discrete" in leaf.kind:
            flat = _one_hot(leaf, flat)
        elif leaf.dtype.kind == "f":
            flat = _as_floats(flat, min(leaf.dtype, dtype), path)
        elif dtype.kind == "f":
            _check_integers(leaf, flat, dtype, path)
        flat = astype(flat, dtype)
        flat = flat if device is None or is_tensor(flat) else to_device(flat, device)
        parts.append(flat.reshape(*leading, flat.shape[1]))
    return library(parts[0]).concatenate(parts, axis=-1)


def _as_floats(x: Array, dtype: np.dtype[Any], path: KeyPath) -> Array:
    wanted = torch_dtype(dtype) if is_tensor(x) else dtype
    if x.dtype == wanted:
        return x
    require_real(x, "nest", path)
    return narrow(("nest", *path), x, wanted, "Give its space a wider dtype.", may_vanish=True)


def _check_integers(leaf: Leaf, x: Array, dtype: np.dtype[Any], path: KeyPath) -> None:
    """Refuse any that `dtype` rounds. They are read only if the space's bounds leave a doubt."""
    largest = max(-int(leaf.low.min(initial=0)), int(leaf.high.max(initial=0)))
    if largest > 2 / float(np.finfo(dtype).eps) and not holds(dtype, x):
        raise BatchError(
            f"{place('nest', path)} has integers that {dtype}, the dtype of the flat rows, rounds. "
            "Flatten that member by itself.",
            "nest",
            path,
        )


def _one_hot(leaf: Leaf, x: Array) -> Array:
    """Compare each entry with every value that it can take."""
    bounds = list(zip(leaf.low.ravel().tolist(), leaf.high.ravel().tolist(), strict=True))
    values = np.concatenate([np.arange(low, high + 1, dtype=leaf.dtype) for low, high in bounds])
    entries = np.repeat(np.arange(len(bounds)), [high - low + 1 for low, high in bounds])
    device = device_of(x)
    # As int64, which any device can index. Large uint64 values wrap, but alike on both sides.
    x, values = astype(x, np.int64), astype(values, np.int64)
    return x[:, to_device(entries, device)] == to_device(values, device)


def _character_indices(space: Any, path: KeyPath, texts: Array) -> Array:
    space = member(space, path)
    codes = np.full((len(texts), space.max_length), len(space.character_set), np.int32)
    for row, text in zip(codes, texts.tolist(), strict=True):
        row[: len(text)] = [space.character_index(character) for character in text]
    return codes
