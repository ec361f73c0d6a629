"""Making arrays read-only, and deciding when that needs a copy."""

import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array


def freeze(x: Array) -> Array:
    """Clear the write flag of an array that the package made, and of its base. Tensors pass."""
    if isinstance(x, np.ndarray):
        x.setflags(write=False)
        if type(x.base) is np.ndarray:
            x.base.setflags(write=False)
    return x


def own(x: NDArray[Any]) -> NDArray[Any]:
    """Freeze a caller's array, or a copy of it if someone else can still write its memory."""
    if x.base is not None:
        if _is_mere_reshape(x):
            freeze(x)
        elif not _memory_is_read_only(x):
            x = np.array(x, order="C")
    x.setflags(write=False)
    return x


def _is_mere_reshape(x: NDArray[Any]) -> bool:
    if type(x.base) is not np.ndarray or x.base.base is not None:
        return False
    if not (x.flags.c_contiguous and x.nbytes == x.base.nbytes > 0):
        return False
    # A view of the same shape may be `buffer[:n]` of a full buffer, which its owner will refill.
    # It is also what np.linspace and np.load return, and then only the view refers to the base.
    return x.shape != x.base.shape or sys.getrefcount(x.base) <= 2


def _memory_is_read_only(x: NDArray[Any]) -> bool:
    owner: Any = x
    while isinstance(owner, memoryview) or getattr(owner, "base", None) is not None:
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, np.ndarray):
        return owner.flags.owndata and not owner.flags.writeable
    return isinstance(owner, (bytes, mmap.mmap)) and memoryview(owner).readonly
