"""The shape and the space of stacked frames, for acting and for stored runs alike."""

from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.core.arrays import Array, library
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest


def join_frames(x: Array, axis: int | None) -> Array:
    """Concatenate [rows, frames, ...] on an axis of the frames. Scalars make a vector."""
    if axis is None or x.ndim == 2:
        return x
    rows, size, *shape = x.shape
    axis %= len(shape)
    shape[axis] *= size
    return library(x).moveaxis(x, 1, axis + 1).reshape(rows, *shape)


def stacked_space(specs: Nest, size: int, zeros: bool, axis: int | None, path: KeyPath = ()) -> Any:
    """The space of `size` frames that fit `specs`, or that are 0 if `zeros` is true."""
    if isinstance(specs, dict):
        pairs = [(k, stacked_space(s, size, zeros, axis, (*path, k))) for k, s in specs.items()]
        return spaces.Dict(pairs)
    if isinstance(specs, tuple):
        members = enumerate(specs)
        return spaces.Tuple(stacked_space(s, size, zeros, axis, (*path, i)) for i, s in members)
    where, axes = place("observation_space", path), max(len(specs.shape), 1)
    if specs.kind == "Text":
        raise BatchError(f"{where} is Text, which cannot be stacked.", "observation_space", path)
    if axis is not None and not -axes <= axis < axes:
        message = f"{where} has shape {specs.shape}, so it has no axis {axis} to stack frames on."
        raise BatchError(message, "observation_space", path)
    dtype = specs.dtype
    low, high = (join_frames(np.stack([b] * size)[None], axis)[0] for b in (specs.low, specs.high))
    if zeros and size > 1:
        low, high = np.minimum(low, dtype.type(0)), np.maximum(high, dtype.type(0))
    if specs.kind == "MultiBinary":
        return spaces.MultiBinary(low.shape)
    if specs.kind != "Box":
        counts = high.astype(object) - low.astype(object) + 1
        if counts.max(initial=0) <= np.iinfo(dtype).max:
            return spaces.MultiDiscrete(counts.astype(dtype), dtype, start=low)
    return spaces.Box(low, high, dtype=dtype)
