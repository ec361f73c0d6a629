"""The fast path of the check that each step's values go through."""

from typing import Any

import numpy as np

from garage_batches.core.arrays import (
    Array,
    dtype_name,
    to_device,
    torch_dtype,
)
from garage_batches.core.spaces import Leaf

# Bounds of rows up to this size are repeated for each environment, as numpy broadcasts them slowly.
_SMALL_ROW = 256
# torch can compare these, and no wider unsigned integers.
_TENSOR_KINDS = {"bool": "b", "uint8": "u"} | {f"int{bits}": "i" for bits in (8, 16, 32, 64)}


class Sieve:
    """A quick test of one leaf, on the host or a device. What it passes certainly fits."""

    def __init__(self, leaf: Leaf, num_envs: int, device: Any) -> None:
        self.leaf, self._num_envs, self._device = leaf, num_envs, device
        self._kinds = "" if leaf.kind == "Text" else leaf.dtype_kinds
        self._shape = leaf.shape
        self._filled: Any = ()  # the dtype of which every value fits, if there is one
        if self._kinds:
            self.set_bounds(leaf.low, leaf.high)

    def set_bounds(self, low: Any, high: Any) -> None:
        """Pass the values within these bounds that the leaf's dtype can hold."""
        leaf, dtype = self.leaf, self.leaf.dtype
        least: Any
        most: Any
        if dtype.kind == "f":
            # Finite, so that a value which would overflow the dtype is looked at.
            least, most = np.finfo(dtype).min, np.finfo(dtype).max
            low, high = (np.clip(bound, least, most).astype(dtype) for bound in (low, high))
        else:
            least, most = (
                (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            if (leaf.floor, leaf.ceiling) == (least, most):
                self._filled = (dtype if self._device is None else torch_dtype(dtype),)
            if dtype.kind == "u" and dtype.itemsize > 1:
                limit = np.uint64(2**63 - 1)
                low, high = (np.minimum(b, limit).astype(np.int64) for b in (low, high))
        self._uniform = self._device is None and 0 < low.size == np.sum(
            (low == low.flat[:1]) & (high == high.flat[:1])
        )
        if self._uniform:
            self._low, self._high = low.item(0), high.item(0)
        else:
            rows = self._num_envs if low.size <= _SMALL_ROW else 1
            repeated = (np.broadcast_to(b, (rows, *leaf.shape)).copy() for b in (low, high))
            self._low, self._high = (to_device(b, self._device) for b in repeated)

    def passes(self, x: Array) -> Any:
        """True if every row of `x` fits. Otherwise `check_leaf` has to decide."""
        shape, dtype = x.shape, x.dtype
        if shape[1:] != self._shape or not shape[0]:
            return False
        if dtype in self._filled:
            return True
        if type(x) is np.ndarray:
            if dtype.kind not in self._kinds or self._device is not None:
                return False
            if self._uniform:  # argmin finds a NaN too, and costs a fraction of min
                return x.item(x.argmin()) >= self._low and x.item(x.argmax()) <= self._high
        elif _tensor_kind(x) not in self._kinds:
            return False
        low, high = self._low, self._high
        if shape[0] < self._num_envs:
            low, high = low[:1], high[:1]
        if self._device is not None:
            return ((x >= low) & (x <= high)).all()
        # Searching the bytes is several times quicker than all() on a few values.
        return 0 not in (x >= low).tobytes() and 0 not in (x <= high).tobytes()


def _tensor_kind(x: Array) -> str:
    return "f" if x.is_floating_point() else _TENSOR_KINDS.get(dtype_name(x), "?")
