"""Standardising advantages."""

from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import library
from garage_batches.targets.inputs import Placement, as_array

A = TypeVar("A")


def normalize_advantages(x: A, *, valids: Any = None) -> A:
    """Shift and scale to mean 0 and population standard deviation 1, over the whole array.

        (x - mean(x)) / std(x), or zeros if all entries are equal

    Entries where `valids` is false (a segment's reset slots) take no part and give 0. The result
    is never NaN: a NaN or an infinity among the others is a ValueError.
    """
    array = as_array("x", x)
    shape = tuple(array.shape)
    placement = Placement(x=array, valids=valids)
    array = placement.floats("x", array, shape, "its own").reshape(-1)
    xp = library(array)
    result = xp.zeros_like(array)
    chosen = slice(None) if valids is None else placement.flags("valids", valids, shape).reshape(-1)
    sample = array[chosen]
    if len(sample):
        least, most = float(sample.min()), float(sample.max())
        if not np.isfinite([least, most]).all():
            raise ValueError("The advantages hold NaN or infinity, so they cannot be normalised.")
        if least < most:
            # First to within [-1, 1], where neither the sum nor the squares overflow or vanish.
            sample = sample - (least / 2 + most / 2)
            sample /= abs(sample).max()
            sample -= sample.mean()
            result[chosen] = sample / xp.sqrt((sample * sample).mean())
    normalized: A = placement.result(result, shape)
    return normalized
