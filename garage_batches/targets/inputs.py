"""Checking an estimator's arguments, and bringing them to one library, device and dtype."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from garage_batches.core.arrays import Array, astype, is_tensor, to_device, to_host
from garage_batches.core.errors import BatchError


class Placement:
    """Where an estimator works, and in what dtype: like the first array that it is given."""

    def __init__(self, **arrays: Any) -> None:
        devices = {name: x.device for name, x in arrays.items() if is_tensor(x)}
        if len(devices) > 1 and len(set(devices.values())) > 1:
            found = ", ".join(f"{name} on {device}" for name, device in devices.items())
            raise ValueError(f"All tensors must be on one device, but found {found}.")
        leader: Array = next((x for x in arrays.values() if hasattr(x, "dtype")), np.empty(0))
        self.device = leader.device if is_tensor(leader) else None
        floating = leader.is_floating_point() if self.device else leader.dtype.kind == "f"
        self.result_dtype = leader.dtype if floating else None
        self.dtype = np.dtype(np.float64 if floating and leader.dtype.itemsize > 4 else np.float32)

    def floats(self, name: str, x: Any, shape: tuple[int, ...], rule: str) -> Array:
        """`x` in the working dtype. It must have `shape`, to which it may add a last axis of 1."""
        return self._place(_shaped(name, x, shape, rule), self.dtype)

    def flags(self, name: str, x: Any, shape: tuple[int, ...]) -> Array:
        """`x` as bools, true where it is not zero."""
        return self._place(_shaped(name, x, shape, "that of rewards"), np.bool_)

    def _place(self, x: Array, dtype: DTypeLike) -> Array:
        if self.device is None:
            return np.asarray(to_host(x), dtype, order="C")
        return to_device(astype(x, dtype), self.device).contiguous()

    def result(self, y: Array, shape: tuple[int, ...]) -> Array:
        """A solution, as the caller gets it."""
        y = y.reshape(shape)
        if self.result_dtype is None:
            return y
        return y.to(self.result_dtype) if self.device else y.astype(self.result_dtype, copy=False)


def as_array(name: str, x: Any) -> Array:
    """An array or tensor of real numbers, from one or from nested lists."""
    if is_tensor(x):
        real = not x.is_complex()
    else:
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise BatchError(f"{name} cannot become one array: {error}", name) from error
        real = x.dtype.kind in "fiub"
    if not real:
        raise BatchError(f"{name} must hold real numbers, but has dtype {x.dtype}.", name)
    return x


def _shaped(name: str, x: Any, shape: tuple[int, ...], rule: str) -> Array:
    if type(x) is np.ndarray and x.shape == shape and x.dtype.kind in "fiub":
        return x
    if x is None:
        raise BatchError(f"{name} is None, but must be an array of shape {shape}.", name)
    x = as_array(name, x)
    if x.shape == shape:
        return x
    if x.shape != (*shape, 1):
        raise BatchError(
            f"{name} has shape {tuple(x.shape)}, but must have shape {shape} ({rule}), "
            "with or without a last axis of 1.",
            name,
        )
    return x[..., 0]
