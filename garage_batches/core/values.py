"""Checking one array's shape, dtype and every value against its leaf spec.

`check_leaf` decides, and names the fault. `QuickCheck` spares it the few rows of each step.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, library, numpy_dtype, to_device, to_host
from garage_batches.core.casts import holds
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.spaces import Leaf

# Values are compared in chunks of this many, which stay in cache and bound the extra memory.
_CHUNK = 1 << 15
# Bounds of rows up to this size are repeated for each environment, as numpy broadcasts them slowly.
_SMALL_ROW = 256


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
    index = _first_bad_value(leaf, x.reshape(-1, *leaf.shape) if leading != 1 else x)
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


def _first_bad_value(leaf: Leaf, x: NDArray[Any]) -> tuple[int, ...] | None:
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
        wanted = x.shape[:leading] + leaf.shape
        why = f" The spec's reward_shape is {leaf.shape}." if leaf.kind == "reward" else ""
        return f"{where} has shape {x.shape}, but must have shape {wanted}.{why}"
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


def check_cast(leaf: Leaf, x: NDArray[Any], field: str, path: KeyPath) -> BatchError | None:
    """Refuse checked rows that overflow the leaf's dtype. An integer that it rounds is returned."""
    if leaf.dtype.kind != "f":
        return None

    def fault(changed: NDArray[np.bool_], reason: str) -> BatchError:
        index = np.argwhere(changed)[0].tolist()
        return BatchError(f"{place(field, path)} has {x[*index]}, {reason}.", field, path, index[0])

    largest = np.finfo(leaf.dtype).max[None]
    if (overflowing := np.isfinite(x) & ((x > largest) | (x < -largest))).any():
        raise fault(overflowing, f"too large for {leaf.dtype}")
    if x.dtype.kind == "f" or holds(leaf.dtype, x):
        return None
    rounded = x.astype(leaf.dtype).astype(object) != x.astype(object)
    return fault(rounded, f"which {leaf.dtype} cannot hold")


def where_checked(x: Array, device: Any) -> Array:
    """A tensor on `device`, or as a numpy array if it is on the host and the device is not."""
    if device is None or (x.is_cpu and device.type != "cpu"):
        return to_host(x)
    return to_device(x, device)


class QuickCheck:
    """A test of a few rows of one leaf. What it passes, `check_leaf` and `check_cast` would.

    Attributes:
        allows_rounding: Whether it passes integers that the leaf's float dtype would round.
    """

    def __init__(self, leaf: Leaf, num_envs: int) -> None:
        self._leaf, self._shape, self._num_envs = leaf, leaf.shape, num_envs
        self.allows_rounding = self._allows_out_of_bounds = False
        # By the dtype of the rows: two bounds, or a verdict that needs no look at the values.
        self._bounds: dict[Any, Any] = {}

    def allow(self, *, out_of_bounds: bool = False, rounding: bool = False) -> None:
        """From now on, pass such values too."""
        self._allows_out_of_bounds |= out_of_bounds
        self.allows_rounding |= rounding
        self._bounds = {}

    def passes(self, x: NDArray[Any]) -> bool:
        """True if every row of a numpy array fits. Otherwise the full checks have to decide."""
        shape = x.shape
        if shape[1:] != self._shape or not shape[0]:
            return False
        if (bounds := self._bounds.get(x.dtype)) is None:
            bounds = self._bounds[x.dtype] = self._bounds_on_host(x.dtype)
        if type(bounds) is bool:
            return bounds
        low, high = bounds
        if type(low) is not np.ndarray:
            if x.size == 1:
                return low <= x.item() <= high  # type: ignore[no-any-return]
            fits: bool = x.item(x.argmin()) >= low  # argmin finds a NaN too, and costs far less
            return fits and (high == math.inf or x.item(x.argmax()) <= high)
        if shape[0] < self._num_envs:
            low, high = low[:1], high[:1]
        # Searching the bytes is several times quicker than all() on a few values.
        return 0 not in (x >= low).tobytes() and 0 not in (x <= high).tobytes()

    def passing_rows(self, x: Array) -> Array:
        """A bool for each row of a tensor, on its device if values had to be read. No wait."""
        if (bounds := self._bounds.get(x.dtype)) is None:
            bounds = self._bounds[x.dtype] = self._bounds_on(x.device, numpy_dtype(x.dtype))
        if x.shape[1:] != self._shape or type(bounds) is bool:
            return np.full(len(x), x.shape[1:] == self._shape and bounds)
        if not x.dtype.is_signed and x.dtype.itemsize > 1:  # which torch cannot compare
            x = x.view(library(x).int64) if x.dtype.itemsize == 8 else x.long()
        return ((x >= bounds[0]) & (x <= bounds[1])).reshape(len(x), self._leaf.low.size).all(1)

    def _bounds_on_host(self, dtype: np.dtype[Any]) -> Any:
        bounds = self._bounds_for(dtype)
        if isinstance(bounds, bool):
            return bounds
        if _uniform(*bounds):
            return tuple(bound.item(0) for bound in bounds)
        rows = self._num_envs if bounds[0].size <= _SMALL_ROW else 1
        return tuple(np.repeat(bound[None], rows, 0) for bound in bounds)

    def _bounds_on(self, device: Any, dtype: np.dtype[Any]) -> Any:
        bounds = self._bounds_for(dtype)
        if isinstance(bounds, bool):
            return bounds
        low, high = (
            bound.reshape(-1)[:1] if _uniform(*bounds) else bound[None] for bound in bounds
        )
        if dtype.kind != "f":
            most = np.iinfo(np.int64).max
            if low.max().item() > most:
                return False
            # A uint64 beyond int64 is seen as negative, and must not pass as that.
            low = np.maximum(low.astype(np.int64), 0 if dtype.kind == "u" else -most - 1)
            high = np.minimum(high.astype(object), most).astype(np.int64)
        return to_device(low, device), to_device(high, device)

    def _bounds_for(self, dtype: np.dtype[Any]) -> bool | tuple[NDArray[Any], NDArray[Any]]:
        """The range of values of `dtype` that fit the leaf, and that its own dtype holds."""
        leaf = self._leaf
        if leaf.kind == "Text" or dtype.kind not in leaf.dtype_kinds:
            return False
        if not leaf.low.size:
            return True
        low, high = leaf.low, leaf.high
        if leaf.dtype.kind != "f":
            limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            return (leaf.floor <= limits[0] and limits[1] <= leaf.ceiling) or (low, high)
        if self._allows_out_of_bounds:
            low, high = np.full_like(low, -np.inf), np.full_like(high, np.inf)
        floats = np.finfo(leaf.dtype)
        if dtype.kind == "f":
            most = np.inf if np.can_cast(dtype, leaf.dtype) else floats.max
            low, high = np.maximum(low, -most), np.minimum(high, most)
            return np.asarray(low, leaf.dtype), np.asarray(high, leaf.dtype)
        most = min(
            float(floats.max) if self.allows_rounding else 2.0 ** (floats.nmant + 1), 2.0**61
        )
        low = np.ceil(np.clip(low.astype(np.float64), -most, 2 * most))
        high = np.floor(np.clip(high.astype(np.float64), -2 * most, most))
        return np.asarray(low, np.int64), np.asarray(high, np.int64)


def _uniform(low: NDArray[Any], high: NDArray[Any]) -> bool:
    return bool(((low == low.flat[0]) & (high == high.flat[0])).all())
