"""Making arrays read-only, and deciding when that needs a copy."""

import mmap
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
    """Freeze a caller's array, or a copy of it if it views memory that someone can still write."""
    if x.base is not None and not _memory_is_read_only(x):
        x = np.array(x, order="C")
    x.setflags(write=False)
    return x


def _memory_is_read_only(x: NDArray[Any]) -> bool:
    owner: Any = x
    while isinstance(owner, memoryview) or getattr(owner, "base", None) is not None:
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, np.ndarray):
        # A writable view is older than the owner's freezing, and so may others be.
        return owner.flags.owndata and not (owner.flags.writeable or x.flags.writeable)
    return isinstance(owner, (bytes, mmap.mmap)) and memoryview(owner).readonly
