"""Telling when a cast to a narrower float dtype did more than round."""

import math
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array, dtype_name, is_tensor, library, to_host
from garage_batches.core.errors import DataWarning, KeyPath, place, warn


def narrow(path: KeyPath, x: Array, dtype: Any, remedy: str) -> Array:
    """`x` in a float dtype of its own library, after `check_narrowing`."""
    if is_tensor(x):
        cast = x.to(dtype)
    else:
        with np.errstate(over="ignore"):
            cast = x.astype(dtype)
    check_narrowing(path, x, cast, remedy)
    return cast


def check_narrowing(path: KeyPath, x: Array, cast: Array, remedy: str) -> None:
    """Warn if a value of `x` means something else in `cast`. `path` begins with the field's name.

    Values that are not readable go unchecked.
    """
    if cast.dtype.itemsize > x.dtype.itemsize or 0 in x.shape or not _is_readable(x):
        return
    before, limits = to_host(x), library(cast).finfo(cast.dtype)
    largest, is_discount = max(-float(before.min()), float(before.max())), path == ("discounts",)
    if not is_discount and (largest == 0 or float(limits.tiny) <= largest <= float(limits.max)):
        return
    after = to_host(cast.double() if is_tensor(cast) else cast)
    # For want of an infinity, some dtypes overflow to NaN or stop at their greatest value.
    too_large = np.abs(before, dtype=np.longdouble) > float(limits.max) * (1 + float(limits.eps))
    changes = {
        "is out of range": np.isfinite(before) & (too_large | ~np.isfinite(after)),
        "so do all its other values": (before != 0) & ~after.any(),
        "no longer discounts": is_discount & (before < 1) & (after == 1),
        "marks a termination": is_discount & (before > 0) & (after == 0),
    }
    for meaning, changed in changes.items():
        if changed.any():
            first = int(changed.argmax())
            warn(
                f"{place(str(path[0]), path[1:])} has {before.flat[first]!s} at row "
                f"{first // math.prod(before.shape[1:])}, which becomes {after.flat[first]:g} in "
                f"{dtype_name(cast)}, and {meaning}. {remedy}",
                DataWarning,
            )
            return


def _is_readable(x: Array) -> bool:
    """Whether the values can be read with no wait for a device, and no harm to a trace."""
    if not is_tensor(x):
        return True
    torch = library(x)
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return bool(x.is_cpu and not traced)
