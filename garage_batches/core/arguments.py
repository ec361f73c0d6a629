"""Checking the plain arguments that functions take beside a batch."""

import math
from typing import Any

import numpy as np

from garage_batches.core.messages import Message, Option

_REMEDIES = {
    "Dataset": "dataset[:] reads it into a batch",
    "TrajectoryBuffer": "its to_trajectories() gives a batch",
    "WindowBatch": "pass the runs that its windows came from",
}


def is_integer(value: object) -> bool:
    """Whether `value` is a Python or numpy integer, and not a bool."""
    return type(value) is int or isinstance(value, np.integer)


def positive(name: str, value: Any) -> int:
    """`value` as an integer of at least 1."""
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)


def fraction(name: str, value: Any, most: float = 1.0) -> float:
    """`value` as a float from 0 to `most`. It may be a numpy scalar or a tensor of one element."""
    try:
        number = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number <= most:
        raise ValueError(f"{name} must be a number in [0, {most:g}], but is {value!r}.")
    return number


def choose(name: str, value: object, *allowed: object) -> None:
    """Refuse an argument that is none of the allowed values."""
    if value not in allowed:
        raise ValueError(
            Message(
                Option(name), f" must be one of {', '.join(map(repr, allowed))}, not {value!r}."
            )
        )


def type_of(value: object) -> str:
    """The type of what came in place of a batch, for an error, with the remedy if there is one."""
    name = type(value).__name__
    return f"{name} ({_REMEDIES[name]})" if name in _REMEDIES else name
