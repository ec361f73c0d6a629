"""The few array operations that numpy and torch spell differently.

torch is never imported here: if the caller holds a tensor, it is loaded already.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from garage_batches.core.nest import Nest, map_leaves

Array: TypeAlias = Any
"""A numpy array or a torch tensor."""

Rows: TypeAlias = NDArray[np.int64]
"""Positions on an axis, on the host."""


def is_tensor(x: object) -> bool:
    """Whether `x` is a torch tensor."""
    if type(x) is np.ndarray:
        return False
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def library(x: Array) -> Any:
    """The `torch` module for a tensor, else `numpy`."""
    return sys.modules["torch"] if is_tensor(x) else np


def device_of(x: Array) -> Any:
    """A tensor's device, or None for a numpy array."""
    return x.device if is_tensor(x) else None


def fits_torch(x: NDArray[Any]) -> bool:
    """Whether torch has this array's dtype. Text and objects stay numpy arrays."""
    return x.dtype.char in "?bBhHiIlLqQefdFD"


def torch_dtype(dtype: DTypeLike) -> Any:
    """The torch dtype of the same name."""
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


def dtype_name(x: Array) -> str:
    """The name of an array's dtype, the same in both libraries."""
    return str(x.dtype).removeprefix("torch.")


def common_dtype(*arrays: Array) -> np.dtype[Any]:
    """The dtype that holds them all, by numpy's rules. torch's round, and lack some integers."""
    return np.result_type(
        *{to_host(x.new_empty(0, device="cpu") if is_tensor(x) else x).dtype for x in arrays}
    )


def to_host(x: Array) -> NDArray[Any]:
    """`x` as a numpy array, which shares a CPU tensor's memory. bfloat16 becomes float32."""
    if type(x) is np.ndarray:
        return x
    if not is_tensor(x):
        return np.asarray(x)
    widened = x.float() if x.dtype == library(x).bfloat16 else x
    host: NDArray[Any] = widened.numpy(force=True)
    return host


def to_device(x: Array, device: Any) -> Array:
    """`x` as a tensor on `device`, or as a numpy array for None. numpy data is always copied."""
    if device is None:
        return to_host(x)
    if is_tensor(x):
        return x.detach().to(device)
    if not fits_torch(x):
        return x
    if not x.dtype.isnative or min(x.strides, default=0) < 0:
        x = x.astype(x.dtype.newbyteorder("="), order="C")
    return sys.modules["torch"].tensor(x, device=device)


def astype(x: Array, dtype: DTypeLike) -> Array:
    """`x` in a numpy dtype or torch's equal of it, with no copy if it has that already."""
    return x.to(torch_dtype(dtype)) if is_tensor(x) else x.astype(dtype, copy=False)


def zeros(shape: Sequence[int], like: Array) -> Array:
    """Zeros with the library, device and dtype of `like`."""
    return like.new_zeros(shape) if is_tensor(like) else np.zeros(shape, like.dtype)


def zeros_on(shape: Sequence[int], dtype: DTypeLike, device: Any) -> Array:
    """Zeros in a numpy dtype: a tensor on `device`, or a numpy array for None."""
    return zeros(shape, to_device(np.empty(0, dtype), device))


def grown(x: Array, size: int) -> Array:
    """A copy of `x` with zero rows added, to make `size`."""
    larger = zeros((size, *x.shape[1:]), x)
    larger[: len(x)] = x
    return larger


def nonzero(mask: Array) -> Array:
    """The positions of the true entries, counted in row-major order."""
    flat = mask.reshape(-1)
    return flat.nonzero()[:, 0] if is_tensor(mask) else flat.nonzero()[0]


def take(x: Array, rows: Array) -> Array:
    """`x[rows]` for a slice (a view) or integer indices of any shape and library (a copy)."""
    if type(rows) is slice:
        return x[rows]
    if is_tensor(x):
        return x[to_device(rows, x.device)]
    rows = to_host(rows)
    # take() is the faster, but first copies the whole of an array that is not contiguous.
    return x.take(rows, 0) if x.flags.c_contiguous and x.flags.aligned else x[rows]


def take_rows(nest: Nest, rows: Array) -> Nest:
    """`take` for every array of a nest. An absent field stays None."""
    if type(nest) is np.ndarray:
        return take(nest, rows)
    return map_leaves(lambda x: None if x is None else take(x, rows), nest)


def put(x: Array, rows: Array, values: Array) -> None:
    """`x[rows] = values` for indices or a mask, even in the unsigned dtypes that torch cannot."""
    if not is_tensor(x):
        x[to_host(rows)] = values
        return
    values = values.to(x.dtype)
    if not x.dtype.is_signed and x.dtype.itemsize > 1:
        signed = torch_dtype(f"i{x.dtype.itemsize}")
        x, values = x.view(signed), values.view(signed)
    x[to_device(rows, x.device)] = values


def merge_leading(x: Array) -> Array:
    """Make the first two axes one."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def offsets_of(lengths: Array) -> NDArray[np.int64]:
    """Where runs of these lengths begin when laid end to end, then where the last one stops."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(to_host(lengths), dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.int64]:
    """Every `range(start, stop)`, one after another."""
    lengths = stops - starts
    offsets = offsets_of(lengths)
    rows: NDArray[np.int64] = np.repeat(starts - offsets[:-1], lengths)
    rows += np.arange(len(rows))
    return rows
