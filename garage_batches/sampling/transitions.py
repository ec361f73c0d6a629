"""Transitions of one or several steps, for a whole batch or drawn at random."""

import math
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches import functional
from garage_batches.batches.base import BatchBase
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    library,
    numpy_dtype,
    part,
    take,
    to_device,
    to_host,
)
from garage_batches.core.errors import DataWarning, warn
from garage_batches.core.nest import map_leaves
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.schema import trusted
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.table import RunSource, Table, runs_of
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.core.unknown import (
    BOUNDARIES,
    ENDINGS,
    FINALS,
    REWARDS,
    Unknown,
    of_transitions,
    require_known,
)
from garage_batches.sampling.hindsight import Hindsight, Relabeller
from garage_batches.sampling.live import Buffer, LiveSource, Steps
from garage_batches.sampling.sampler import NOT_YET, Fields, Shapes, StepSampler
from garage_batches.sampling.sources import FixedRuns, Margins, Source
from garage_batches.transforms.frame_stack import FrameStack, Stacks

# Rewards are summed in blocks of this many, so that memory does not grow with n_steps.
_BLOCK = 1 << 16
# Past this many steps, summing every transition's rewards at once beats a window for each.
_LONG_SUM = 32
# numpy adds fewer than this many in order, along either axis, and a short inner axis is slow.
_SHORT_SUM = 8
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

    Each component of a vector reward has its own sum, and `discounts` stay one for each step.
    A transition has its first step's observation, action and infos, and its last step's type and
    next observation. Sutton and Barto (2018), "Reinforcement Learning: An Introduction", chapter 7.
    """
    sampler: TransitionSampler[ObsT, ActT, ArrayT] = object.__new__(TransitionSampler)
    source = runs_of(batch, "n_step()") if isinstance(batch, Buffer) else batch
    sampler._prepare(source, n_steps, fraction("gamma", gamma), None)  # which allows an empty batch
    return trusted(TimeStepBatch, sampler._env_spec, sampler._every_item(), sampler._unknown)


class TransitionSampler(StepSampler[TimeStepBatch[ObsT, ActT, ArrayT]]):
    """Draws transitions, one for each step of the source, as `TimeStepBatch`es.

    Every step is equally likely, whatever the length of its run, but for a last one that was cut or
    timed out and whose final observation is missing. n-step sums and frame stacks are made
    when they are drawn, so the source is never copied.

    Args:
        source: A run batch, a `Dataset`, a `TrajectoryBuffer` (as it is at each draw), or a segment
            (its valid steps, which are copied once). Without `n_steps`, `frames` and `goals`, also
            a `TimeStepBatch` or a `ReplayBuffer`.
        seed: An integer, or a `np.random.Generator` to draw from.
        n_steps: The most steps that a transition spans, as in `n_step`.
        gamma: The discount, which `n_steps` above 1 needs. If it is given, so are `discounts`.
        frames: A `FrameStack` for the observations and next observations.
        goals: A `Hindsight`, which relabels what is drawn. Indexing gives the stored goals.
        weights: A finite, non-negative number for each step, in proportion to which it is drawn.
            A segment also takes them as [N, T].
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    _batch_type = TimeStepBatch
    _goals: Relabeller | None = None

    @overload
    def __init__(
        self,
        source: Steps[ObsT, ActT, ArrayT],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        goals: Hindsight | None = None,
        weights: ArrayLike | None = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "TransitionSampler[Any, Any, Tensor]",
        source: Steps[Any, Any, Any],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        goals: Hindsight | None = None,
        weights: ArrayLike | None = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: Steps[Any, Any, Any],
        *,
        seed: Seed = None,
        n_steps: int = 1,
        gamma: float | None = None,
        frames: FrameStack | None = None,
        goals: Hindsight | None = None,
        weights: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        if goals is not None and (n_steps != 1 or frames is not None):
            raise ValueError("goals relabels single steps, so it takes no n_steps and no frames.")
        self._prepare(source, n_steps, gamma, frames, goals)
        if not self._is_live and not len(self):
            raise ValueError("The source is empty, so there are no transitions to sample.")
        self._weigh(weights, source)

    def _prepare(
        self,
        source: Any,
        n_steps: int,
        gamma: float | None,
        frames: FrameStack | None,
        goals: Hindsight | None = None,
    ) -> None:
        n_steps = positive("n_steps", n_steps)
        if gamma is None and n_steps > 1:
            raise ValueError(f"n_steps={n_steps} needs gamma, to discount the rewards it sums.")
        self._gamma = None if gamma is None else fraction("gamma", gamma)
        self._needs = _needs(n_steps, gamma, frames)
        self._needs |= {} if goals is None else {"A hindsight goal": [BOUNDARIES, ENDINGS]}
        unordered = isinstance(source, (TimeStepBatch, Buffer)) and not isinstance(
            source, LiveSource
        )
        if unordered and n_steps == 1 and frames is None and goals is None:
            table = self._adopt(source)
        else:
            purpose = (
                "Stacking frames" if frames else "An n-step sum" if n_steps > 1 else "Sampling"
            )
            table = self._open(source, "Relabelling goals" if goals else purpose)
        self._goals = None if goals is None else Relabeller(goals, table)
        self._stacks = None if frames is None else Stacks(table, frames)
        self._copied = [name for name in table.steps if name not in _computed(n_steps, frames)]
        _report_fragments(table.index, n_steps)
        longest = source.capacity if self._is_live else int(table.index.lengths.max(initial=2))
        self._env_spec, self._n_steps = (self._stacks or source).env_spec, min(n_steps, longest)
        self._follow(table)

    def _admit(self, unknown: Unknown) -> Unknown:
        for purpose, names in self._needs.items():
            require_known(unknown, purpose, *names)
        return (
            of_transitions(unknown)
            if isinstance(self._source, (RunSource, LiveSource))
            else unknown
        )

    def _follow(self, table: Table) -> None:
        if self._gamma is not None and table.steps.get("discounts") is not None:
            raise ValueError(
                "The batch has discounts already, and its transitions may span several steps, "
                "so gamma cannot be applied to it."
            )
        dtype, device = numpy_dtype(table.steps["rewards"].dtype), table.device
        self._dtype = np.dtype("f8" if dtype.kind == "f" and dtype.itemsize > 4 else "f4")
        if self._gamma is not None:
            powers = (self._gamma ** np.arange(self._n_steps + 1)).astype(self._dtype)
            self._powers = to_device(powers, device)
            # Rewards that count for nothing are left out, because 0 * inf is NaN.
            self._offsets = np.flatnonzero(powers[:-1])

    @property
    def _components(self) -> tuple[Any, ...]:
        """An index that makes an array broadcast over the reward's own axes."""
        return (...,) + (None,) * len(self._env_spec.reward_shape)

    @property
    def _margins(self) -> Margins:
        return Margins(lookback=self._stacks.lookback if self._stacks else 0, needs_next=True)

    def _read(self, source: Source, slots: Rows, rng: np.random.Generator | None) -> Fields:
        fields = self._as_stored(source, slots)
        if self._goals is None or rng is None:
            return fields
        return self._discounted(self._goals.relabel(fields, source, slots, rng), _ONE_STEP)

    def _as_stored(self, source: Source, slots: Rows) -> Fields:
        is_short = self._stacks is None and self._n_steps < _SHORT_SUM
        if not (is_short and (found := source.transitions(slots, self._n_steps))):
            return self._at(*source.anchors(slots))
        fields, spans = found
        if self._n_steps == 1:
            return self._discounted(fields, _ONE_STEP)
        counted = len(self._offsets)
        powers = self._powers[:counted, None, *self._components]
        fields["rewards"] = (fields["rewards"][:counted] * powers).sum(0)
        return self._discounted(fields, spans)

    def _shapes(self) -> Shapes:
        with (source := self._items).lock:
            source.refresh()
            is_open = not isinstance(self._source, LiveSource) and not source.total
            return ({"discounts": NOT_YET} if is_open else {}) | super()._shapes()

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows, sums: Array = None) -> Fields:
        """`sums` are the n-step rewards, if they are known."""
        index, lasts, spans = table.index, rows, _ONE_STEP
        if self._n_steps > 1:
            lasts = index.lasts.take(runs) - index.cannot_bootstrap.take(runs)
            np.minimum(rows + (self._n_steps - 1), lasts, out=lasts)
            spans = lasts - rows + 1
        if table.is_remote:
            self._prefetch(table, runs, rows, lasts)
        if FINALS in self._unknown:  # so no next observation is read
            fields = table.take(self._copied, rows) | {"next_observations": None}
            if self._stacks is not None:
                fields["observations"] = self._stacks.at(table, runs, rows)
        elif self._stacks is not None:  # as halves of one gather, which is faster than two
            both = np.concatenate((runs, runs)), np.concatenate((rows, lasts + 1))
            stacks, half = self._stacks.at(table, *both), len(rows)
            fields = table.take(self._copied, rows)
            fields["observations"] = map_leaves(lambda x: part(x, slice(half)), stacks)
            fields["next_observations"] = map_leaves(lambda x: part(x, slice(half, None)), stacks)
        else:
            following = table.following(runs, lasts)
            if table.has_frames:
                table = table.decoded([((), rows), ((), following.rows)])
            fields = table.take(self._copied, rows)
            fields["next_observations"] = table.observations(following)
        if self._n_steps > 1:
            fields["step_types"] = take(table.steps["step_types"], lasts)
            fields["rewards"] = self._window_sums(table, rows, lasts) if sums is None else sums
        fields["episode_infos"] = table.episode_infos(runs, rows.shape)
        fields["discounts"] = None
        return self._discounted(fields, spans)

    def _prefetch(self, table: Table, runs: NDArray[Any], rows: Rows, lasts: Rows) -> None:
        fields = [(name,) for name in (*self._copied, "episode_infos")]
        table.prefetch(table.index.clip(runs, rows), fields)
        if FINALS not in self._unknown:
            table.prefetch(table.following(runs, lasts), [("observations",)])

    def _discounted(self, fields: Fields, spans: Any) -> Fields:
        if self._gamma is not None:
            fields["discounts"] = take(self._powers, spans) * (fields["step_types"] != TERMINAL)
        return fields

    def _window_sums(self, table: Table, rows: Rows, lasts: Rows) -> Array:
        offsets = self._offsets
        if self._is_live and len(offsets) > _LONG_SUM:  # which no run may come near
            offsets = offsets[: (lasts - rows).max(initial=0) + 1]
        powers, sums = self._powers[: len(offsets)], []
        size = max(1, _BLOCK // (len(powers) * math.prod(table.env_spec.reward_shape)))
        if across := len(powers) < _SHORT_SUM and table.device is None:
            offsets, powers = offsets[:, None], powers[:, None]
        for start in range(0, len(rows) or 1, size):
            block = (
                np.s_[None, start : start + size] if across else np.s_[start : start + size, None]
            )
            positions = rows[block] + offsets
            rewards = take(table.steps["rewards"], np.minimum(positions, lasts[block]))
            rewards, inside = astype(rewards, self._dtype), positions <= lasts[block]
            inside = to_device(inside[self._components], table.device)
            rewards = library(rewards).where(inside, rewards, 0)
            sums.append((rewards * powers[self._components]).sum(0 if across else 1))
        return sums[0] if len(sums) == 1 else library(sums[0]).concatenate(sums)

    def _every_item(self) -> Fields:
        items = np.arange(len(self))
        if len(self._offsets) <= _LONG_SUM:
            return self._fields(items)
        source = self._items
        assert isinstance(source, FixedRuns)
        return self._at(*source.anchors(items), self._all_sums(source.table, source.inner))

    def _all_sums(self, table: Table, index: RunIndex) -> Array:
        """Every step's sum, in a time that does not depend on n.

        Runs are cut into blocks of n steps. A sum is then the rest of its own block, plus the start
        of the next. Nothing is subtracted, so no precision is lost.
        """
        n = len(self._offsets)
        assert self._gamma is not None
        rewards = to_host(take(table.steps["rewards"], index.rows())).astype(np.float64)
        steps, runs = np.arange(len(rewards)), index.run_of_step
        place, run_lasts = (steps - index.offsets.take(runs)) % n, index.offsets[1:].take(runs) - 1
        ends, starts = (place == n - 1) | (steps == run_lasts), (place == 0)[::-1]
        lasts, next_block = np.minimum(steps + n - 1, run_lasts), steps - place + n
        reach, result = lasts >= next_block, np.empty(rewards.shape, self._dtype)
        for component in np.ndindex(rewards.shape[1:]):
            x = rewards[:, *component]
            sums = functional.returns_to_go(x, ends, ends, gamma=self._gamma, backend="numpy")
            weighted = (x * self._gamma**place)[::-1]
            heads = functional.returns_to_go(weighted, starts, starts, gamma=1, backend="numpy")
            with np.errstate(invalid="ignore"):  # infinities of both signs
                sums[reach] += self._gamma ** (n - place[reach]) * heads[::-1][lasts[reach]]
            result[:, *component] = sums
        return to_device(result, table.device)


def _needs(n_steps: int, gamma: float | None, frames: FrameStack | None) -> dict[str, list[str]]:
    """What each of a sampler's options depends on."""
    needs = {"An n-step sum": [REWARDS, BOUNDARIES, ENDINGS]} if n_steps > 1 else {}
    needs |= {} if gamma is None else {"A discount": [ENDINGS]}
    return needs | ({} if frames is None else {"A frame stack": [BOUNDARIES]})


def _computed(n_steps: int, frames: FrameStack | None) -> set[str]:
    """The step fields that are not simply those of a transition's first step."""
    return ({"rewards", "step_types"} if n_steps > 1 else set()) | (
        {"observations"} if frames else set()
    )


def _report_fragments(index: RunIndex, n_steps: int) -> None:
    longest, cut = int(index.lengths.max(initial=0)), int((index.endings == Ending.CUT).sum())
    if longest < n_steps and cut > len(index) / 2:
        warn(
            f"No transition spans n_steps={n_steps}: the longest run has {longest}, and {cut:,} of "
            f"the {len(index):,} runs are cut. A sum never goes on into another run, so pass "
            "longer runs, such as whole episodes or a longer segment.",
            DataWarning,
        )
