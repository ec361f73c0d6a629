"""Nests of arrays as rows of one matrix."""

import functools
import math
from typing import Any

import numpy as np

from garage_batches.core.arrays import (
    Array,
    astype,
    device_of,
    dtype_name,
    is_tensor,
    library,
    to_device,
    to_host,
)
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.spaces import Leaf, leaf_specs
from garage_batches.core.values import check_leaf


def matching_arrays(specs: Nest, nest: Nest, name: str) -> dict[KeyPath, Array]:
    """The arrays of `nest` by path, which must be the paths of `specs` and end in their shapes."""
    if hasattr(nest, "env_spec"):
        raise TypeError("This takes arrays, not a batch: pass batch.observations or batch.actions.")
    wanted = dict(leaves(specs))
    found = dict(leaves(nest))
    for path in wanted | found:
        if path not in wanted or path not in found:
            fault = "missing" if path in wanted else "not in the space"
            raise BatchError(f"{place(name, path)} is {fault}.", name, path)
        x = found[path] = found[path] if is_tensor(found[path]) else np.asarray(found[path])
        shape = None if wanted[path] is None else wanted[path].shape
        if shape and tuple(x.shape[-len(shape) :]) != shape:
            message = f"{place(name, path)} has shape {tuple(x.shape)}, which must end in {shape}."
            raise BatchError(message, name, path)
    return found


def flatten(space: Any, nest: Nest) -> Array:
    """[rows, flat_dim]: each row of `nest` as `gymnasium.spaces.flatten` gives it, dtype included.

    Members come in the space's order, and discrete ones are one-hot from their `start`; a value
    outside them is refused. `nest` may hold arrays or tensors, with any leading axes or none.
    """
    specs = leaf_specs(space)
    arrays = matching_arrays(specs, nest, "nest")
    device = next(filter(None, map(device_of, arrays.values())), None)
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
        if leaf.dtype.kind != "f" and (leaf.kind != "Box" or dtype_name(x) != leaf.dtype.name):
            check_leaf(leaf, to_host(rows), "nest", path)
        if leaf.kind == "Text":
            flat = _character_indices(functools.reduce(lambda s, k: s[k], path, space), rows)
        else:
            flat = rows.reshape(len(rows), math.prod(leaf.shape))
            flat = astype(_one_hot(leaf, flat) if "Discrete" in leaf.kind else flat, leaf.dtype)
        flat = flat if device is None or is_tensor(flat) else to_device(flat, device)
        parts.append(flat.reshape(*leading, flat.shape[1]))
    if not parts:
        raise BatchError("The space has no members, so the number of rows is unknown.", "space")
    dtype = np.result_type(*(np.int32 if s.kind == "Text" else s.dtype for _, s in leaves(specs)))
    return library(parts[0]).concatenate([astype(part, dtype) for part in parts], axis=-1)


def _one_hot(leaf: Leaf, x: Array) -> Array:
    """Compare each entry with every value that it can take."""
    bounds = list(zip(leaf.low.ravel().tolist(), leaf.high.ravel().tolist(), strict=True))
    values = np.concatenate([np.arange(low, high + 1, dtype=leaf.dtype) for low, high in bounds])
    entries = np.repeat(np.arange(len(bounds)), [high - low + 1 for low, high in bounds])
    device = device_of(x)
    return astype(x, leaf.dtype)[:, to_device(entries, device)] == to_device(values, device)


def _character_indices(space: Any, texts: Array) -> Array:
    codes = np.full((len(texts), space.max_length), len(space.character_set), np.int32)
    for row, text in zip(codes, texts.tolist(), strict=True):
        row[: len(text)] = [space.character_index(character) for character in text]
    return codes
