"""Where a step stands in its episode."""

import enum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from garage_batches.core.arrays import Array, astype

# As plain integers, which numpy and torch compare much faster than enum members.
FIRST, MID, TERMINAL, TIMEOUT = range(4)


def types_of(terminated: Array, truncated: Array, first: Array) -> Array:
    """int8 step types from bool arrays or tensors. Termination wins, and any end beats FIRST."""
    ended = terminated | truncated
    # Sums of flags, because selecting by a mask is many times slower.
    types = astype(ended, np.int8) * (TIMEOUT - MID) + MID
    types += astype(terminated, np.int8) * (TERMINAL - TIMEOUT)
    return types + astype(first & ~ended, np.int8) * (FIRST - MID)


class StepType(enum.IntEnum):
    """A step's place in its episode. `np.array(types, dtype=StepType)` has dtype int8.

    Attributes:
        FIRST: The step from a reset, unless it also ends the episode.
        MID: Any other step that does not end the episode.
        TERMINAL: The episode terminated, so nothing follows that has a value.
        TIMEOUT: The episode was truncated, so its last observation still has a value.
    """

    FIRST = 0
    MID = 1
    TERMINAL = 2
    TIMEOUT = 3

    dtype = enum.nonmember(np.dtype(np.int8))

    @classmethod
    def from_flags(
        cls, terminated: ArrayLike, truncated: ArrayLike, first: ArrayLike
    ) -> NDArray[np.int8]:
        """Turn gymnasium's flags into step types. Termination wins when both flags are set."""
        flags = (np.asarray(x, bool) for x in (terminated, truncated, first))
        return np.asarray(types_of(*flags), np.int8)

    @classmethod
    def get_step_type(cls, step_cnt: int, max_episode_length: int | None, done: bool) -> "StepType":
        """Classify the `step_cnt`-th step (from 1) as garage does.

        The time limit beats a termination on the same step, so new code should use `from_flags`.
        """
        if step_cnt < 1:
            raise ValueError(f"Expect step_cnt to be >= 1, but got {step_cnt}.")
        if max_episode_length is not None and step_cnt >= max_episode_length:
            return cls.TIMEOUT
        if done:
            return cls.TERMINAL
        return cls.FIRST if step_cnt == 1 else cls.MID
