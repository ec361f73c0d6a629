"""Asserting that two batches are equal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.core.equality import equal_values, first_difference


def assert_batches_equal(
    actual: BatchBase[Any, Any, Any],
    expected: BatchBase[Any, Any, Any],
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Raise an AssertionError that names the first field, path and row where two batches differ.

    With no tolerances this is `actual == expected`. With them, a float may be off by
    `atol + rtol * abs(expected)`. Integers, bools and text must always match exactly.
    """
    __tracebackhide__ = True
    if not hasattr(actual, "env_spec"):
        raise AssertionError(f"Expected a batch, but got a {type(actual).__name__}.")

    def close(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
        same, kinds = equal_values(a, b), {a.dtype.kind, b.dtype.kind}
        if (rtol or atol) and "f" in kinds and kinds <= set("fiub"):
            with np.errstate(all="ignore"):
                same |= np.isclose(a.astype(float), b.astype(float), rtol, atol)
        return same

    if difference := first_difference(actual, expected, close):
        raise AssertionError(f"The batches are not equal: {difference}.")
