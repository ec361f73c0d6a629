"""The one recurrence, as every back end computes it.

    y[t] = x[t] + c[t] * y[t+1]
    x[t] = rho[t] * (rewards[t] + gamma * next_value[t] - values[t])
    c[t] = trace * min(c_clip, ratios[t]), or 0 where the sum stops

The sum stops where a step terminated or was truncated, and at the end of the time axis.
`next_value` is 0 at a termination, and `rho` is `min(rho_clip, ratios)`.

A NaN or an infinity stays within its own episode: it is selected away, never multiplied by zero.
"""

from typing import NamedTuple

from garage_batches.core.arrays import Array


class Recurrence(NamedTuple):
    """One instance of the recurrence.

    The arrays are contiguous, shaped [outer, time, inner], and all in one library and on one
    device. The floats share a dtype, float32 or float64, and the flags are bools.

    Attributes:
        values: None stands for zeros, and so for next values that are zero until the sum stops.
        next_values: None stands for zeros.
        sparse: `next_values` is scratch space, which a back end may overwrite, and is filled only
            where the sum stops. Elsewhere `values[t+1]` serves. `inner` is then 1.
        valids: The result is 0 where this is false.
        ratios: None stands for ones, unclipped.
    """

    rewards: Array
    terminated: Array
    truncated: Array
    values: Array | None = None
    next_values: Array | None = None
    sparse: bool = False
    valids: Array | None = None
    gamma: float = 1.0
    trace: float = 0.0
    ratios: Array | None = None
    rho_clip: float = 1.0
    c_clip: float = 1.0
