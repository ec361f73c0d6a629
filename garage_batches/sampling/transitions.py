"""Transitions of one or several steps, for a whole batch or drawn at random."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    device_of,
    library,
    take,
    to_device,
    to_host,
)
from garage_batches.core.nest import Nest
from garage_batches.core.schema import contents, rebuild, schema, trusted
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.table import RunSource
from garage_batches.core.types import Seed
from garage_batches.sampling.sampler import Sampler
from garage_batches.targets.inputs import Placement, as_array
from garage_batches.transforms.frame_stack import Frames, Stacks
from garage_batches.transforms.gather import Runs, ordered

# Rewards are summed in blocks of this many, so that memory does not grow with n_steps.
_BLOCK = 1 << 16
_ONE_STEP: Any = slice(1, 2)
_FROM_FIRST_STEP = [
    field.name
    for field in schema(TrajectoryBatch)
    if field.axis == "step" and field.name not in ("observations", "rewards", "step_types")
]

Transitions = TimeStepBatch[Any, Any, Any]


def n_step(
    batch: BatchBase[Any, Any, Any] | RunSource, n_steps: int, *, gamma: float
) -> Transitions:
    """One transition for each step, in order, that spans up to `n_steps` steps of its own run.

    With m = min(n_steps, the steps left in the run):

        rewards[t]   = r[t] + gamma * r[t + 1] + ... + gamma**(m - 1) * r[t + m - 1]
        discounts[t] = 0 if step t + m - 1 terminated, else gamma**m
        target[t]    = rewards[t] + discounts[t] * V(next_observations[t])

    A transition has its first step's observation, action and infos, and its last step's type and
    next observation. Sutton and Barto (2018), "Reinforcement Learning: An Introduction", chapter 7.
    """
    transitions = _Transitions(batch, n_steps, fraction("gamma", gamma), None)
    return transitions.at(np.arange(transitions.count))


class TransitionSampler(Sampler[Transitions]):
    """Draws transitions, one for each step of the source, as `TimeStepBatch`es.

    Every step is equally likely, whatever the length of its run. n-step sums and frame stacks are
    made when they are drawn, so the source is never copied. Samples are where the source is.

    Args:
        source: A run batch, a `Dataset`, or a segment (its valid steps, which are copied once).
            Without `n_steps` and `frames`, also a `TimeStepBatch`.
        seed: An integer, or a `np.random.Generator` to draw from.
        n_steps: The most steps that a transition spans, as in `n_step`.
        gamma: The discount, which `n_steps` above 1 needs. If it is given, so are `discounts`.
        frames: A `FrameStack` for the observations and next observations.
        weights: A finite, non-negative number for each step, in proportion to which it is drawn.
            A segment also takes them as [N, T].
    """

    def __init__(
        self,
        source: BatchBase[Any, Any, Any] | RunSource,
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: Frames | None = None,
        weights: Any = None,
    ) -> None:
        self._transitions = _Transitions(source, n_steps, gamma, frames)
        self._count = self._transitions.count
        if not self._count:
            raise ValueError("The source is empty, so there are no transitions to sample.")
        if weights is not None:
            weights = to_host(as_array("weights", weights))
            if isinstance(source, SegmentBatch) and weights.shape == source.shape:
                weights = weights[to_host(source.valids)]
            self._cumulative = _cumulative(weights, self._count)
        self._rng = np.random.default_rng(seed)

    def _gather(self, items: Rows) -> Transitions:
        return self._transitions.at(items)


def _cumulative(weights: NDArray[Any], count: int) -> NDArray[np.float64]:
    if weights.shape != (count,):
        raise ValueError(f"weights has shape {weights.shape}, but the source has {count} steps.")
    if not (fit := np.isfinite(weights) & (weights >= 0)).all():
        row = int(fit.argmin())
        raise ValueError(
            f"weights has {weights[row]} at row {row}, but must be finite and not negative."
        )
    if not weights.any():
        raise ValueError("weights are all zero, so no step can be drawn.")
    sums: NDArray[np.float64] = np.cumsum(weights.astype(np.float64) / weights.max())
    sums /= sums[-1]
    return sums


class _Transitions:
    """The transition that starts at any step of a source."""

    def __init__(self, source: Any, n_steps: int, gamma: float | None, frames: Frames | None):
        n_steps = positive("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise ValueError(f"n_steps={n_steps} needs gamma, to discount the rewards it sums.")
        self._steps = None
        if isinstance(source, TimeStepBatch) and n_steps == 1 and frames is None:
            if gamma is not None and source.discounts is not None:
                raise ValueError(
                    "The batch has discounts already, and its transitions may span several steps, "
                    "so gamma cannot be applied to it."
                )
            self._steps, self.count, rewards = source, len(source), source.rewards
        else:
            purpose = (
                "Stacking frames" if frames else "An n-step sum" if n_steps > 1 else "Sampling"
            )
            runs = self._runs = Runs(ordered(source, purpose))
            self._stacks = None if frames is None else Stacks(runs, frames)
            self.count, rewards = runs.num_steps, runs.read("rewards", runs.firsts[:1])
            n_steps = min(n_steps, int(runs.lengths.max(initial=2)))
        self._n_steps = n_steps
        self._dtype = Placement(rewards=rewards).dtype
        self._powers: Array = None
        if gamma is not None:
            powers = (fraction("gamma", gamma) ** np.arange(n_steps + 1)).astype(self._dtype)
            self._powers = to_device(powers, device_of(rewards))
            # Rewards that count for nothing are left out, because 0 * inf is NaN.
            self._offsets = np.flatnonzero(powers[:-1])

    def at(self, rows: Rows) -> Transitions:
        """The transitions that start at these steps."""
        spans: Any = _ONE_STEP
        if self._steps is not None:
            placed = to_device(rows, device_of(self._steps.rewards))
            batch = rebuild(self._steps, lambda _, x: take(x, placed))
            if self._powers is None:
                return batch
            env_spec, fields = batch.env_spec, contents(batch)
        else:
            env_spec = (self._stacks or self._runs).env_spec
            fields, spans = self._from_runs(rows)
        if self._powers is not None:
            fields["discounts"] = take(self._powers, spans) * (fields["step_types"] != TERMINAL)
        return trusted(TimeStepBatch, env_spec, fields)

    def _from_runs(self, rows: Rows) -> tuple[dict[str, Nest], Any]:
        """Every field but the discounts, and the number of steps that each transition spans."""
        runs, stacks = self._runs, self._stacks
        read, owners, first = runs.source._read_rows, runs.run_of.take(rows), runs.placed(rows)
        fields = {name: read(name, first) for name in _FROM_FIRST_STEP}
        if self._n_steps == 1:
            lasts, last, spans = rows, first, _ONE_STEP
            fields["rewards"] = read("rewards", first)
        else:
            lasts = runs.clip(owners, rows + (self._n_steps - 1)).rows
            last, spans = runs.placed(lasts), lasts - rows + 1
            fields["rewards"] = self._summed_rewards(rows)
        if stacks is None:
            fields["observations"] = read("observations", first)
            fields["next_observations"] = runs.following(owners, lasts)
        else:
            fields["observations"], fields["next_observations"] = stacks.around(owners, rows, lasts)
        fields["step_types"] = read("step_types", last)
        fields["episode_infos"] = runs.episode_infos(owners, rows.shape)
        fields["discounts"] = None
        return fields, spans

    def _summed_rewards(self, rows: Rows) -> Array:
        runs, sums = self._runs, []
        powers = self._powers[: len(self._offsets)]
        size = max(1, _BLOCK // len(powers))
        for start in range(0, len(rows) or 1, size):
            window = runs.window(rows[start : start + size], self._offsets)
            rewards = astype(runs.read("rewards", window.rows), self._dtype)
            rewards = library(rewards).where(runs.placed(window.overhang == 0), rewards, 0)
            sums.append((rewards * powers).sum(1))
        return sums[0] if len(sums) == 1 else library(sums[0]).concatenate(sums)
