"""The one recurrence, as every back end computes it.

    y[t] = x[t] + c[t] * y[t+1]
    x[t] = rho[t] * (rewards[t] + gamma[t] * next_value[t] - baseline[t])
    c[t] = trace * gammas[t] * decays[t] * min(c_clip, ratios[t]), or 0 where the sum stops

The sum stops where a step terminated or was truncated, and at the end of the time axis.
`next_value` is 0 at a termination, `rho` is `min(rho_clip, ratios)`, and `baseline` is `values`.

Zero times anything is zero here: a NaN or an infinity is selected away, never multiplied.
"""

from typing import NamedTuple

from garage_batches.core.arrays import Array

LONG_TRACE = 0.995
"""Above this, a sum spans so many steps that float32's rounding of `trace` would add up."""
FLAGS = ("terminated", "truncated", "valids")
FLOATS = ("rewards", "values", "next_values", "ratios", "gammas", "decays")


class Recurrence(NamedTuple):
    """One instance of the recurrence.

    The arrays are contiguous, and all in one library and on one device. The floats share a shape
    and a dtype, float32 or float64. The flags are bools, one for each step.

    Attributes:
        shape: The flags' entries as [outer, time, inner].
        width: How many adjacent floats belong to each step. Each has a sum of its own.
        values: None stands for zeros, and so for next values that are zero until the sum stops.
        next_values: None stands for zeros.
        sparse: `next_values` is scratch space, which a back end may overwrite, and is filled only
            where the sum stops. Elsewhere `values[t+1]` serves. `inner` is then 1.
        valids: The result is 0 where this is false.
        add_values: Solve for y + values, by taking `c[t] * values[t+1]` as the baseline. Step t
            then never reads `values[t]`. There are no ratios.
        ratios: None stands for ones, unclipped.
        gammas: Each step's gamma, in place of the one number, which is then 1.
        decays: Each step's lambda. None stands for ones.
    """

    shape: tuple[int, int, int]
    rewards: Array
    terminated: Array
    truncated: Array
    values: Array | None = None
    next_values: Array | None = None
    sparse: bool = False
    valids: Array | None = None
    gamma: float = 1.0
    trace: float = 0.0
    add_values: bool = False
    ratios: Array | None = None
    rho_clip: float = 1.0
    c_clip: float = 1.0
    gammas: Array | None = None
    decays: Array | None = None
    width: int = 1

    @property
    def varies(self) -> bool:
        """Whether c differs among the steps that go on."""
        return not (self.ratios is None and self.gammas is None and self.decays is None)

    def arrays(self) -> dict[str, Array]:
        """The arrays that are present, by name."""
        return {name: x for name in FLAGS + FLOATS if (x := getattr(self, name)) is not None}

    def reshaped(self) -> "Recurrence":
        """The same, with each array viewed as [outer, time, inner, width, or 1 for flags]."""
        views = {
            name: x.reshape(*self.shape, 1 if name in FLAGS else self.width)
            for name, x in self.arrays().items()
        }
        return self._replace(**views)
