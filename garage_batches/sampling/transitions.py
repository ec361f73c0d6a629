"""Transitions of one or several steps, for a whole batch or drawn at random."""

from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches import functional
from garage_batches.batches.base import BatchBase
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    device_of,
    library,
    numpy_dtype,
    take,
    take_fields,
    to_device,
    to_host,
)
from garage_batches.core.casts import real_array
from garage_batches.core.errors import DataWarning, warn
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.schema import contents
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.table import RunSource, Table, runs_of
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.sampling.sampler import Sampler, cumulative_chances, gathered
from garage_batches.transforms.frame_stack import FrameStack, Stacks

# Rewards are summed in blocks of this many, so that memory does not grow with n_steps.
_BLOCK = 1 << 16
# Past this many steps, summing every transition's rewards at once beats a window for each.
_LONG_SUM = 32
_ONE_STEP: Any = slice(1, 2)


def n_step(
    batch: BatchBase[ObsT, ActT, ArrayT] | RunSource[ObsT, ActT, ArrayT],
    n_steps: int,
    *,
    gamma: float,
) -> TimeStepBatch[ObsT, ActT, ArrayT]:
    """One transition for each step, in order, that spans up to `n_steps` steps of its own run.

    With m = min(n_steps, the steps left in the run):

        rewards[t]   = r[t] + gamma * r[t + 1] + ... + gamma**(m - 1) * r[t + m - 1]
        discounts[t] = 0 if step t + m - 1 terminated, else gamma**m
        target[t]    = rewards[t] + discounts[t] * V(next_observations[t])

    A transition has its first step's observation, action and infos, and its last step's type and
    next observation. Sutton and Barto (2018), "Reinforcement Learning: An Introduction", chapter 7.
    """
    transitions = _Transitions(batch, n_steps, fraction("gamma", gamma), None)
    return transitions.at(np.arange(transitions.count), every_step=True)


class TransitionSampler(Sampler[TimeStepBatch[ObsT, ActT, ArrayT]]):
    """Draws transitions, one for each step of the source, as `TimeStepBatch`es.

    Every step is equally likely, whatever the length of its run. n-step sums and frame stacks are
    made when they are drawn, so the source is never copied.

    Args:
        source: A run batch, a `Dataset`, or a segment (its valid steps, which are copied once).
            Without `n_steps` and `frames`, also a `TimeStepBatch`.
        seed: An integer, or a `np.random.Generator` to draw from.
        n_steps: The most steps that a transition spans, as in `n_step`.
        gamma: The discount, which `n_steps` above 1 needs. If it is given, so are `discounts`.
        frames: A `FrameStack` for the observations and next observations.
        weights: A finite, non-negative number for each step, in proportion to which it is drawn.
            A segment also takes them as [N, T].
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    @overload
    def __init__(
        self,
        source: BatchBase[ObsT, ActT, ArrayT] | RunSource[ObsT, ActT, ArrayT],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "TransitionSampler[Any, Any, Tensor]",
        source: BatchBase[Any, Any, Any] | RunSource[Any, Any, Any],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: BatchBase[Any, Any, Any] | RunSource[Any, Any, Any],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        self._transitions = _Transitions(source, n_steps, gamma, frames)
        self._count = self._transitions.count
        if not self._count:
            raise ValueError("The source is empty, so there are no transitions to sample.")
        if weights is not None:
            per_step = to_host(real_array("weights", weights))
            if isinstance(source, SegmentBatch) and per_step.shape == source.shape:
                per_step = per_step[source._flags.valids]
            self._cumulative = cumulative_chances(per_step, self._count)

    def _gather(self, items: Rows, device: Any = None) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        return self._transitions.at(items, device or self._device)


class _Transitions:
    """The transition that starts at any step of a source."""

    def __init__(
        self, source: Any, n_steps: int, gamma: float | None, frames: FrameStack | None
    ) -> None:
        n_steps = positive("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise ValueError(f"n_steps={n_steps} needs gamma, to discount the rewards it sums.")
        self._stacks = None
        if isinstance(source, TimeStepBatch) and n_steps == 1 and frames is None:
            if gamma is not None and source.discounts is not None:
                raise ValueError(
                    "The batch has discounts already, and its transitions may span several steps, "
                    "so gamma cannot be applied to it."
                )
            self.count, rewards = len(source), source.rewards
        else:
            purpose = (
                "Stacking frames" if frames else "An n-step sum" if n_steps > 1 else "Sampling"
            )
            source = runs_of(source, purpose)
            table = source._table
            self._stacks = None if frames is None else Stacks(table, frames)
            self.count, rewards = len(table.index.run_of_step), table.steps["rewards"]
            self._copied = [name for name in table.steps if name not in _computed(n_steps, frames)]
            _report_fragments(table.index, n_steps)
            n_steps = min(n_steps, int(table.index.lengths.max(initial=2)))
        self._source, self._n_steps = source, n_steps
        dtype = numpy_dtype(rewards.dtype)
        self._dtype = np.dtype(
            np.float64 if dtype.kind == "f" and dtype.itemsize > 4 else np.float32
        )
        self._gamma = None if gamma is None else fraction("gamma", gamma)
        if self._gamma is not None:
            powers = (self._gamma ** np.arange(n_steps + 1)).astype(self._dtype)
            self._powers = to_device(powers, device_of(rewards))
            # Rewards that count for nothing are left out, because 0 * inf is NaN.
            self._offsets = np.flatnonzero(powers[:-1])

    def at(
        self, steps: Rows, device: Any = None, *, every_step: bool = False
    ) -> TimeStepBatch[Any, Any, Any]:
        """The transitions that start at these steps, which with `every_step` are all, in order."""
        source, spans = self._source, _ONE_STEP
        if isinstance(source, TimeStepBatch):
            fields = take_fields(contents(source), steps, device_of(source.rewards))
        else:
            fields, spans = self._from_runs(source._table, steps, every_step)
        if self._gamma is not None:
            fields["discounts"] = take(self._powers, spans) * (fields["step_types"] != TERMINAL)
        return gathered(TimeStepBatch, (self._stacks or source).env_spec, fields, device)

    def _from_runs(
        self, table: Table, steps: Rows, every_step: bool
    ) -> tuple[dict[str, Nest], Any]:
        """Every field but the discounts, and the number of steps that each transition spans."""
        runs, rows = table.index.locate(steps)
        fields, lasts, spans = table.take(self._copied, rows), rows, _ONE_STEP
        if self._n_steps > 1:
            lasts = np.minimum(rows + (self._n_steps - 1), table.index.lasts.take(runs))
            spans = lasts - rows + 1
            fields["step_types"] = take(table.steps["step_types"], lasts)
            if every_step and len(self._offsets) > _LONG_SUM:
                fields["rewards"] = self._all_sums(table)
            else:
                fields["rewards"] = self._window_sums(table, runs, rows)
        if self._stacks is None:
            fields["next_observations"] = table.next_observations(runs, lasts)
        else:  # as halves of one gather, which is faster than two
            both = self._stacks.at(
                table, np.concatenate((runs, runs)), np.concatenate((rows, lasts + 1))
            )
            fields["observations"] = map_leaves(lambda x: _part(x, slice(len(rows))), both)
            fields["next_observations"] = map_leaves(
                lambda x: _part(x, slice(len(rows), None)), both
            )
        fields["episode_infos"] = table.episode_infos(runs, rows.shape)
        fields["discounts"] = None
        return fields, spans

    def _window_sums(self, table: Table, runs: NDArray[Any], rows: Rows) -> Array:
        powers, sums = self._powers[: len(self._offsets)], []
        size = max(1, _BLOCK // len(powers))
        for start in range(0, len(rows) or 1, size):
            block = slice(start, start + size), None
            window = table.index.clip(runs[block], rows[block] + self._offsets)
            rewards = astype(take(table.steps["rewards"], window.rows), self._dtype)
            inside = to_device(window.overhang == 0, table.device)
            sums.append((library(rewards).where(inside, rewards, 0) * powers).sum(1))
        return sums[0] if len(sums) == 1 else library(sums[0]).concatenate(sums)

    def _all_sums(self, table: Table) -> Array:
        """Every step's sum, in a time that does not depend on n.

        Runs are cut into blocks of n steps. A sum is then the rest of its own block, plus the start
        of the next. Nothing is subtracted, so no precision is lost.
        """
        index, n = table.index, len(self._offsets)
        assert self._gamma is not None
        rewards = to_host(take(table.steps["rewards"], index.rows())).astype(np.float64)
        steps, runs = np.arange(len(rewards)), index.run_of_step
        place, run_lasts = (steps - index.offsets.take(runs)) % n, index.offsets[1:].take(runs) - 1
        ends, starts = (place == n - 1) | (steps == run_lasts), (place == 0)[::-1]
        sums = functional.returns_to_go(rewards, ends, ends, gamma=self._gamma, backend="numpy")
        weighted = (rewards * self._gamma**place)[::-1]
        heads = functional.returns_to_go(weighted, starts, starts, gamma=1, backend="numpy")[::-1]
        lasts, next_block = np.minimum(steps + n - 1, run_lasts), steps - place + n
        reach = lasts >= next_block
        with np.errstate(invalid="ignore"):  # infinities of both signs
            sums[reach] += self._gamma ** (n - place[reach]) * heads[lasts[reach]]
        return to_device(sums.astype(self._dtype), table.device)


def _computed(n_steps: int, frames: FrameStack | None) -> set[str]:
    """The step fields that are not simply those of a transition's first step."""
    return ({"rewards", "step_types"} if n_steps > 1 else set()) | (
        {"observations"} if frames else set()
    )


def _part(x: Array, rows: slice) -> Array:
    """A view that a tensor's autograd does not tie to the other parts."""
    return x[rows] if isinstance(x, np.ndarray) else x[rows].data


def _report_fragments(index: RunIndex, n_steps: int) -> None:
    longest, cut = int(index.lengths.max(initial=0)), int((index.endings == Ending.CUT).sum())
    if longest < n_steps and cut > len(index) / 2:
        warn(
            f"No transition spans n_steps={n_steps}: the longest run has {longest}, and {cut:,} of "
            f"the {len(index):,} runs are cut. A sum never goes on into another run, so pass "
            "longer runs, such as whole episodes or a longer segment.",
            DataWarning,
        )
