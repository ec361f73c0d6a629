"""Standardising advantages."""

from garage_batches.core.arrays import Array
from garage_batches.core.types import ArrayLike
from garage_batches.targets.inputs import Placement, as_array, is_traced, shape_of
from garage_batches.targets.types import Numbers, ResultT


def normalize_advantages(x: ResultT | Numbers, *, valids: ArrayLike | None = None) -> ResultT:
    """Shift and scale to mean 0 and population standard deviation 1, over the whole array.

        (x - mean(x)) / std(x), or zeros if all entries are equal

    Entries where `valids` is false (a segment's reset slots) take no part and give 0. It may lack
    the last axes of `x`, as for vector rewards. A NaN or an infinity among the others is a
    ValueError, and looking for one makes the host wait once for a device. Under a compiler or
    `vmap` nothing can be raised, so the result is then NaN.
    """
    array = as_array("x", x)
    shape = tuple(array.shape)
    placement = Placement(x=array, valids=valids)
    xp, array = placement.xp, placement.floats("x", array, shape, "its own").reshape(-1)
    mask = None
    if valids is not None:
        given = shape_of("valids", valids)
        steps = given if given and given == shape[: len(given)] else shape
        mask = placement.spread(placement.flags("valids", valids, steps, "that of x"), shape)
        mask = mask.reshape(-1)

    def valid(entries: Array, otherwise: float) -> Array:
        return entries if mask is None else xp.where(mask, entries, otherwise)

    if 0 in shape:
        array = xp.zeros_like(array)
    else:
        if not is_traced(array) and not xp.isfinite(valid(array, 0)).all():
            raise ValueError("The advantages hold NaN or infinity, so they cannot be normalised.")
        count = len(array)
        if mask is not None:
            count = mask.sum(dtype=array.dtype).clip(min=1)
        # First to within [-1, 1], where neither the sum nor the squares overflow or vanish.
        largest = float(xp.finfo(array.dtype).max)
        middle = valid(array, largest).min() / 2 + valid(array, -largest).max() / 2
        array = valid(array, middle) - middle
        array = _divide(xp, array, abs(array).max())
        array = valid(array - array.sum() / count, 0)
        array = _divide(xp, array, xp.sqrt((array * array).sum() / count))
    normalized: ResultT = placement.result(array.reshape(shape))
    return normalized


def _divide(xp: Array, x: Array, spread: Array) -> Array:
    """With no spread, `x` is all zeros and stays so."""
    return x / xp.where(spread == 0, 1, spread)
