"""Checking one array's shape, dtype and every value against its leaf spec."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
