"""Checking one array's shape, dtype and every value against its leaf spec."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import (
    Array,
    dtype_name,
    to_device,
    torch_dtype,
)
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.spaces import Leaf

# Values are compared in chunks of this many, which stay in cache and bound the extra memory.
_CHUNK = 1 << 15


def check_leaf(
    leaf: Leaf, x: NDArray[Any], field: str, path: KeyPath = (), leading: int = 1
) -> BatchError | None:
    """Raise a BatchError unless every row of `x`, which has `leading` batch axes, fits `leaf`.

    A value outside a float Box is the one fault that is returned, for the caller to weigh.
    """
    if x.shape[leading:] != leaf.shape:
        raise BatchError(_shape_fault(leaf, x, field, path, leading), field, path)
    if x.dtype.kind not in leaf.dtype_kinds:
        raise BatchError(_dtype_fault(leaf, x, place(field, path)), field, path)
    if not x.size or leaf.kind == "flag":
        return None
    index = _first_misfit(leaf, x.reshape(-1, *leaf.shape) if leading != 1 else x)
    if index is None:
        return None
    index = tuple(map(int, np.unravel_index(index[0], x.shape[:leading]))) + index[1:]
    value = x.item(index)
    error = BatchError(
        f"{place(field, path)} has {_value_fault(leaf, value, index, leading)}",
        field,
        path,
        index[0],
    )
    if leaf.kind == "Box" and leaf.dtype.kind == "f" and value == value:
        return error
    raise error


def _first_misfit(leaf: Leaf, x: NDArray[Any]) -> tuple[int, ...] | None:
    """The index of the first NaN if there is one, else of the first value out of range."""
    if leaf.kind == "Text":
        return next(((i,) for i, text in enumerate(x.tolist()) if not is_text(leaf, text)), None)
    # argmin has a fraction of min's fixed cost, but copies a read-only array. Both find NaN.
    small = x.size <= _CHUNK
    if not small and x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        if limits.min >= leaf.floor and limits.max <= leaf.ceiling:
            return None
    least = x.item(x.argmin()) if small else x.min().item()
    if least != least:
        return _first_outside(x, np.array(-np.inf), np.array(np.inf))
    if least >= leaf.floor and (
        leaf.ceiling == math.inf
        or (x.item(x.argmax()) if small else x.max().item()) <= leaf.ceiling
    ):
        return None
    return _first_outside(x, leaf.low, leaf.high)


def _first_outside(
    x: NDArray[Any], low: NDArray[Any], high: NDArray[Any]
) -> tuple[int, ...] | None:
    rows = min(len(x), max(1, _CHUNK * len(x) // x.size))
    # Bounds repeated to the chunk's shape let numpy run one long loop, not one per row.
    low, high = (np.repeat(b[None], rows, 0) if b.ndim else b for b in (low, high))
    for start in range(0, len(x), rows):
        chunk = x[start : start + rows]
        if low.ndim:
            low, high = low[: len(chunk)], high[: len(chunk)]
        elif chunk.dtype != low.dtype:  # numpy 1 would round a 0-d bound to the chunk's dtype
            low, high = low[None], high[None]
        inside = (chunk >= low) & (chunk <= high)
        if not inside.all():
            row, *entry = map(int, np.unravel_index(inside.argmin(), inside.shape))
            return (start + row, *entry)
    return None


def is_text(leaf: Leaf, text: object) -> bool:
    """Whether `text` is a string that a Text leaf admits."""
    return (
        isinstance(text, str)
        and leaf.floor <= len(text) <= leaf.ceiling
        and leaf.charset.issuperset(text)
    )


def _shape_fault(leaf: Leaf, x: NDArray[Any], field: str, path: KeyPath, leading: int) -> str:
    where = place(field, path)
    if not field.endswith(("observations", "actions")):
        return f"{where} has shape {x.shape}, but must have shape {x.shape[:leading]}."
    rule = (
        "must have the same number of entries"
        if field == "last_observations"
        else "should have the same dimensionality"
    )
    return (
        f"Each {field[:-1]} has shape {x.shape[leading:]}{f' in {where}' if path else ''}, but "
        f"{field} must conform to the space: {field} {rule} as its shape, {leaf.shape}."
    )


def _dtype_fault(leaf: Leaf, x: NDArray[Any], where: str) -> str:
    rules = {
        "StepType": f"each of {where} must be a StepType, or an integer from 0 to 3",
        "flag": f"the {where} tensor must be dtype bool",
        "Text": "a Text space needs strings",
    }
    numbers = "real numbers" if "f" in leaf.dtype_kinds else "integers"
    return f"{where} has dtype {x.dtype}, but {rules.get(leaf.kind, f'must hold {numbers}')}."


def _value_fault(leaf: Leaf, value: Any, index: tuple[int, ...], leading: int) -> str:
    entry = index[leading:]
    at = f"at row {index[0]}"
    at += f", step {index[1]}" if leading == 2 else ""
    at += f", entry {list(entry)}" if entry else ""
    low, high = leaf.low.item(entry), leaf.high.item(entry)
    if leaf.kind == "Text":
        return (
            f"{value!r:.80} {at}, but its Text space needs strings of {low} to {high} "
            f"characters from {''.join(sorted(leaf.charset))!r:.80}."
        )
    if value != value:
        return f"NaN {at}, but must hold numbers."
    if leaf.kind == "length":
        return f"{value} {at}, but a run has from {low} to {high} steps."
    return f"{value} {at}, but its {leaf.kind} values run from {low} to {high}."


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
