"""The few array operations that numpy and torch spell differently.

torch is never imported here: if the caller holds a tensor, it is loaded already.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from garage_batches.core.nest import EMPTY, Nest, map_leaves

Array: TypeAlias = Any
"""A numpy array or a torch tensor, inside the package. Public signatures use `core.types`."""

Rows: TypeAlias = NDArray[np.int64]
"""Positions on an axis, on the host."""

PIN_BELOW = 1 << 20
"""The size in bytes above which staging a copy in pinned memory costs more than it saves."""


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


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """A numpy or torch dtype as numpy's. bfloat16 becomes float32, as in `to_host`."""
    if isinstance(dtype, np.dtype):
        return dtype
    return np.dtype(str(dtype).removeprefix("torch.").replace("bfloat16", "float32"))


def widest_float(device: Any) -> type[np.floating[Any]]:
    """float64, or float32 on a device that lacks it, as MPS does."""
    return np.float32 if device is not None and device.type == "mps" else np.float64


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
    """`x` as a tensor on `device`, or as a numpy array for None. numpy data is always copied.

    Indices and other small arrays reach a GPU without making the host wait.
    """
    if device is None:
        return to_host(x)
    if is_tensor(x):
        return x.detach().to(device)
    if not fits_torch(x):
        return x
    torch = sys.modules["torch"]
    if x.nbytes < PIN_BELOW and torch.device(device).type == "cuda":
        # torch does not reuse a pinned buffer until the copies that read it have finished.
        pinned = torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="cpu", pin_memory=True)
        pinned.numpy()[...] = x
        return pinned.to(device, non_blocking=True)
    # torch refuses numpy's second spelling of uint64, and what it cannot address directly.
    if x.dtype.char == "Q" or not x.dtype.isnative or min(x.strides, default=0) < 0:
        x = x.astype(x.dtype.name, order="C")
    return torch.tensor(x, device=device)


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
    """`x[rows]` for a slice (a view) or integer indices of any shape and library (a copy).

    `x` may also be a `Column`.
    """
    if isinstance(x, np.ndarray):
        if type(rows) is slice:
            return x[rows]
        rows = rows if type(rows) is np.ndarray else to_host(rows)
        # take() is the faster, but first copies the whole of an array that is not contiguous.
        return x.take(rows, 0) if (flags := x.flags).c_contiguous and flags.aligned else x[rows]
    if not is_tensor(x):
        return x.take(rows if type(rows) in (np.ndarray, slice) else to_host(rows))
    if type(rows) is slice:
        return x[rows]
    signed = _signed(x)
    taken = signed[to_device(rows, x.device)]
    return taken if signed is x else taken.view(x.dtype)


def part(x: Array, rows: slice) -> Array:
    """A view that a tensor's autograd does not tie to the other parts."""
    return x[rows] if isinstance(x, np.ndarray) else x[rows].data


def take_rows(nest: Nest, rows: Array) -> Nest:
    """`take` for every array of a nest. An absent field stays None."""
    if type(nest) is np.ndarray:
        return take(nest, rows)
    if nest is EMPTY or nest is None:
        return nest
    if not isinstance(nest, (dict, tuple)):
        return take(nest, rows)
    moved = rows

    def take_leaf(x: Array) -> Array:
        nonlocal moved
        if not is_tensor(x):
            return None if x is None else take(x, rows)
        if type(moved) is np.ndarray:  # once, for all the tensors
            moved = to_device(rows, x.device)
        return take(x, moved)

    return map_leaves(take_leaf, nest)


def take_fields(fields: Mapping[str, Nest], rows: Array, device: Any) -> dict[str, Nest]:
    """`take_rows` for each field of a batch on `device`, with no walk of those that are arrays."""
    if device is not None:
        return dict(take_rows(dict(fields), rows))
    return {
        name: take(nest, rows) if type(nest) is np.ndarray else take_rows(nest, rows)
        for name, nest in fields.items()
    }


def put(x: Array, rows: Array, values: Array) -> None:
    """`x[rows] = values`, for indices, a mask, or a tuple of indices for the leading axes."""
    device = device_of(x)
    if type(rows) is tuple:
        rows = tuple(to_device(indices, device) for indices in rows)
    else:
        rows = to_device(rows, device)
    if device is None:
        x[rows] = values
    else:
        _signed(x)[rows] = _signed(values.to(x.dtype))


def _signed(x: Array) -> Array:
    """A view that torch can index, which on a GPU it cannot do for uint16, uint32 and uint64."""
    if x.dtype.is_signed or x.dtype.itemsize == 1:
        return x
    return x.view(torch_dtype(f"i{x.dtype.itemsize}"))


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


def uniform(rng: np.random.Generator, stop: Any, count: int) -> Rows:
    """`count` integers from 0 to `stop - 1`. `stop` may have one entry for each."""
    # Faster than rng.integers. The product never rounds up to `stop`, and no probability is
    # off by more than 2**-52.
    draws = rng.random(count)
    draws *= stop
    return draws.astype(np.int64)
