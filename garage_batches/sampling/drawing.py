"""What everything that draws at random shares."""

import numbers
from typing import Any, TypeAlias

import numpy as np

Seed: TypeAlias = int | np.random.SeedSequence | np.random.Generator | None


def positive(name: str, value: Any) -> int:
    """`value` as an integer of at least 1."""
    if type(value) is int and value > 0:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)
