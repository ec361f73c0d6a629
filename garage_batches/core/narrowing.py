"""Refusing a cast to a narrower float dtype that does more than round."""

import math
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array, dtype_name, is_tensor, library, to_host
from garage_batches.core.errors import BatchError, KeyPath, place

# The range of float32 and of bfloat16. No value in ordinary use lies beyond it.
_WIDE_RANGE = 1e38


def narrow(path: KeyPath, x: Array, dtype: Any, remedy: str, *, may_vanish: bool = False) -> Array:
    """`x` in a float dtype of its own library, after `check_narrowing`. CUDA is not waited for."""
    if is_tensor(x):
        cast = x.to(dtype)
    else:
        with np.errstate(over="ignore"):
            cast = x.astype(dtype)
    if not is_asserted(x):
        check_narrowing(path, x, cast, remedy, may_vanish=may_vanish)
    elif is_checked(x, cast):
        message = f"{place(str(path[0]), path[1:])} overflows {dtype_name(cast)}. {remedy}"
        library(x)._assert_async((cast.float().isfinite() | ~x.isfinite()).all(), message)
    return cast


def is_asserted(x: Array) -> bool:
    """Whether `x` is on CUDA, which can check it by itself, or has no values at all."""
    return bool(is_tensor(x) and (x.is_cuda or x.is_meta))


def check_narrowing(
    path: KeyPath, x: Array, cast: Array, remedy: str, *, may_vanish: bool = False
) -> None:
    """Refuse `cast` if a value of `x` means something else in it. `path` begins with the field.

    With `may_vanish`, it is mere rounding even if every value becomes 0, as for a single row.
    """
    if cast.dtype.itemsize > x.dtype.itemsize or 0 in x.shape or not is_checked(x, cast):
        return
    limits, is_discount = library(cast).finfo(cast.dtype), path == ("discounts",)
    largest = _largest(x)
    small_enough = largest <= float(limits.max)
    if small_enough and not is_discount and (may_vanish or not 0 < largest < float(limits.tiny)):
        return
    before, after = to_host(x), to_host(cast.float() if cast.dtype.itemsize == 1 else cast)
    # For want of an infinity, some dtypes overflow to NaN or stop at their greatest value.
    too_large = np.abs(before, dtype=np.longdouble) > float(limits.max) * (1 + float(limits.eps))
    changes = {
        "is out of range": np.isfinite(before) & (too_large | ~np.isfinite(after)),
        "so do all its other values": (before != 0) & (not may_vanish and not after.any()),
        "no longer discounts": is_discount & (before < 1) & (after == 1),
        "marks a termination": is_discount & (before > 0) & (after == 0),
    }
    for meaning, changed in changes.items():
        if changed.any():
            first, name = int(changed.argmax()), str(path[0])
            row = first // math.prod(before.shape[1:])
            raise BatchError(
                f"{place(name, path[1:])} has {before.flat[first]!s} at row {row}, which becomes "
                f"{after.flat[first]:g} in {dtype_name(cast)}, and {meaning}. {remedy}",
                name,
                path[1:],
                row,
            )


def is_checked(x: Array, cast: Array) -> bool:
    """Whether the values of `x` are read to check its cast.

    A traced tensor has none. One on a device is read only if the new dtype is of little range,
    such as float16.
    """
    if not is_tensor(x):
        return True
    torch = library(x)
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return bool(x.is_cpu or (torch.finfo(cast.dtype).max < _WIDE_RANGE and not x.is_meta))


def _largest(x: Array) -> float:
    """The greatest magnitude, or NaN. Only that one number leaves a device."""
    if is_tensor(x) and not x.is_cpu:
        return float(x.detach().float().abs().max())
    x = to_host(x)
    return max(-float(x.min()), float(x.max()))
