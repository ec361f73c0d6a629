"""Drawing rows of steps that run on across episodes, as world models and recurrent agents do."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import positive
from garage_batches.core.arrays import Rows, part, ranges, to_device
from garage_batches.core.errors import DataWarning, warn
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.core.unknown import (
    BOUNDARIES,
    ENDINGS,
    FLAGS_FIELD,
    REWARDS,
    Flag,
    Unknown,
    require_known,
)
from garage_batches.sampling.live import Runs
from garage_batches.sampling.sampler import StepSampler
from garage_batches.sampling.sources import Anchors, Fields, Margins, Places, Source
from garage_batches.sampling.subsets import Subset
from garage_batches.transforms.frame_stack import FrameStack, Stacks


class SegmentSampler(StepSampler[SegmentBatch[ObsT, ActT, ArrayT]]):
    """Draws rows of `length` steps with no padding, as `SegmentBatch`es of [B, length].

    Where an episode ends, a row goes on with the source's next run, if that begins at a reset. It
    never goes past a cut. Every step from which a row can be filled is equally likely to begin one.
    `draw` has an id for each step. A segment has no episode infos.

    Args:
        source: A run batch, a `Dataset`, a `TrajectoryBuffer` (as it is at each draw), or a segment
            (its valid steps, which are copied once). Its rewards, endings and boundaries must be
            known.
        length: The steps in a row. It has one more observation, which is the final one if its last
            step ends an episode.
        frames: A `FrameStack` for the observations and final observations.
        weights: A finite, non-negative number for each step, in proportion to which the row that
            begins there is drawn.
        seed: An integer, or a `np.random.Generator` to draw from.
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    _batch_type = SegmentBatch

    @overload
    def __init__(
        self,
        source: Runs[ObsT, ActT, ArrayT],
        length: int,
        *,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "SegmentSampler[Any, Any, Tensor]",
        source: Runs[Any, Any, Any],
        length: int,
        *,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: Runs[Any, Any, Any],
        length: int,
        *,
        frames: FrameStack | None = None,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        self._length = positive("length", length)
        table = self._open(source, "SegmentSampler")
        self._stacks = None if frames is None else Stacks(table, frames)
        self._env_spec = (self._stacks or table).env_spec
        if not self._is_live:
            if not len(self):
                raise self._items.nothing_to_draw()
            _report_short_chains(table.index, self._length)
        self._weigh(weights, source)

    @functools.cached_property
    def _items(self) -> "_Rows":
        margins = Margins(lookback=self._stacks.lookback if self._stacks else 0)
        steps, growing = self._items_with(margins), self._items_with(Margins(after=1))
        return _Rows(steps, growing, margins, self._length)

    def _admit(self, unknown: Unknown) -> Unknown:
        require_known(
            unknown, "A segment, with its rewards and ends,", BOUNDARIES, ENDINGS, REWARDS
        )
        return unknown

    def _read(self, source: Source, slots: Rows, rng: np.random.Generator | None) -> Fields:
        (table, runs, rows), shape = self._items.steps_from(slots), (len(slots), self._length)
        index = table.index
        if table.is_remote:
            window = table.index.clip(runs.ravel(), rows.ravel())
            table.prefetch(window, [(name,) for name in (*table.steps, "next_observations")])
        fields = table.take((name for name in table.steps if name != "observations"), rows)
        ends = np.flatnonzero(index.ended.take(runs) & (rows == index.lasts.take(runs)))
        # One gather has each row's observations, and then the final ones.
        slot_runs = np.c_[runs, runs[:, -1]].ravel()
        slot_rows = np.c_[rows, rows[:, -1] + 1].ravel()
        seen = self._observations(
            table,
            np.concatenate((slot_runs, runs.take(ends))),
            np.concatenate((slot_rows, rows.take(ends) + 1)),
        )
        split, width = len(slot_rows), self._length + 1
        missing = index.missing_finals.take(runs.take(ends))
        first_runs = runs[:, 0]
        own = {
            "valids": np.ones(shape, bool),
            "from_reset": index.from_reset[first_runs] & (rows[:, 0] == index.firsts[first_runs]),
            FLAGS_FIELD: missing * np.int32(Flag.FINAL) if missing.any() else None,
        }
        return {
            **fields,
            **{name: x if x is None else to_device(x, table.device) for name, x in own.items()},
            "observations": map_leaves(
                lambda x: part(x, slice(split)).reshape(len(slots), width, *x.shape[1:]), seen
            ),
            "final_observations": map_leaves(lambda x: part(x, slice(split, None)), seen),
        }

    def _observations(self, table: Table, runs: Rows, rows: Rows) -> Nest:
        """Those at these rows. One past a run's last is its final observation."""
        if self._stacks is not None:
            return self._stacks.at(table, runs, rows)
        return table.observations(table.index.clip(runs, rows))


class _Pieces(NamedTuple):
    """For some rows of a draw, the steps that each takes from one run: `counts` from `starts`."""

    rows: Rows
    starts: Anchors
    counts: Rows


class _Rows(Subset):
    """The steps that begin a row. `growing` is the same source, with a margin at each run's end."""

    def __init__(self, steps: Source, growing: Source, margins: Margins, length: int) -> None:
        super().__init__(steps)
        self._growing, self._margins, self._length = growing, margins, length

    def _trim(self, runs: RunIndex) -> RunIndex:
        beyond = _steps_to_chain_end(runs) - runs.lengths
        return runs.trimmed(self._margins.of(runs)[0], np.maximum(self._length - 1 - beyond, 0))

    def _accepts(self, anchors: Anchors) -> NDArray[np.bool_]:
        filled = np.zeros(len(anchors.rows), np.int64)
        for pieces in self._walk(anchors, checked=True):
            filled[pieces.rows] += pieces.counts
        accepted: NDArray[np.bool_] = filled == self._length
        return accepted

    def _why_none(self, runs: RunIndex) -> str:
        longest = (_steps_to_chain_end(runs) - self._margins.of(runs)[0]).max()
        return (
            f"a row has {self._length:,} steps, but at most {max(longest, 0):,} follow one "
            "another. A row goes on across the end of an episode, and never past a cut"
        )

    def may_become_items(self, slots: Rows) -> NDArray[np.bool_]:
        if not self.is_live:
            return super().may_become_items(slots)
        self._growing.refresh()
        waits = self.steps.are_items(slots)
        table, runs, _ = self.anchors(slots[waits])
        waits[waits] = table.index.ended.take(runs) | self._growing.may_become_items(slots[waits])
        return waits

    def _walk(self, anchors: Anchors, checked: bool) -> list[_Pieces]:
        """Each row's piece of its first run, then of its second, and so on.

        If `checked`, a row stops short where it cannot go on. Otherwise all are known to fit.
        """
        rows, walked = np.arange(len(anchors.rows)), []
        left = np.full(len(rows), self._length)
        while True:
            runs = anchors.table.index.select(anchors.runs)
            counts = np.minimum(left, runs.lasts + 1 - _lost_steps(runs) - anchors.rows)
            walked.append(_Pieces(rows, anchors, counts))
            going = np.flatnonzero((counts < left) & runs.ended)
            if not len(going):
                return walked
            rows, left = rows[going], (left - counts)[going]
            anchors = self.steps.next_runs(_select(anchors, going))
            if checked:  # the first run comes after the last, but does not follow it
                joins = anchors.table.index.from_reset.take(anchors.runs)
                joins &= self.steps.places(self.slots_at(anchors)).runs > 0
                rows, left, anchors = rows[joins], left[joins], _select(anchors, joins)

    def steps_from(self, slots: Rows) -> Anchors:
        """The steps of the rows that begin in these slots, as [B, length]."""
        rows, starts, counts = zip(*self._walk(self.anchors(slots), checked=False), strict=True)
        order, shape = np.concatenate(rows).argsort(kind="stable"), (len(slots), self._length)
        (table, runs, firsts), lengths = (
            _select(_joined(starts), order),
            np.concatenate(counts)[order],
        )
        steps = ranges(firsts, firsts + lengths)
        return Anchors(table, runs.repeat(lengths).reshape(shape), steps.reshape(shape))

    def places(self, slots: Rows) -> Places:
        return super().places(slots)._replace(ids=self.step_ids(self.steps_from(slots)))


def _select(anchors: Anchors, which: NDArray[Any]) -> Anchors:
    return Anchors(anchors.table, anchors.runs[which], anchors.rows[which])


def _joined(parts: Sequence[Anchors]) -> Anchors:
    """One after another. Over a buffer, each part has a table of its own runs."""
    table, rows = parts[0].table, np.concatenate([x.rows for x in parts])
    if all(x.table is table for x in parts):
        return Anchors(table, np.concatenate([x.runs for x in parts]), rows)
    indexes = (attrs.astuple(x.table.index.select(x.runs), recurse=False) for x in parts)
    columns: Any = (None if x[0] is None else np.concatenate(x) for x in zip(*indexes, strict=True))
    return Anchors(table.over(RunIndex(*columns)), np.arange(len(rows)), rows)


def _lost_steps(runs: RunIndex) -> NDArray[np.bool_]:
    """Where a run's last step is in no row: it ends no episode, and leads to a placeholder."""
    return runs.missing_finals & ~runs.ended


def _chain_lasts(runs: RunIndex) -> NDArray[np.bool_]:
    """Where a run is the last of a chain, which is as many runs as follow one another."""
    lasts = ~runs.ended
    lasts[:-1] |= ~runs.from_reset[1:]
    lasts[-1:] = True
    return lasts


def _steps_to_chain_end(runs: RunIndex) -> Rows:
    """For each run, the most steps that a row from its first could have."""
    lasts = np.flatnonzero(_chain_lasts(runs))
    stops = (runs.offsets[1:] - _lost_steps(runs))[lasts]
    steps: Rows = stops.repeat(np.diff(lasts, prepend=-1)) - runs.offsets[:-1]
    return steps


def _report_short_chains(runs: RunIndex, length: int) -> None:
    firsts = np.flatnonzero(np.roll(_chain_lasts(runs), 1))
    sizes = _steps_to_chain_end(runs)[firsts]
    if (short := (sizes > 0) & (sizes < length)).any():
        warn(
            f"{sizes[short].sum():,} of the {runs.num_steps:,} steps (the first is in run "
            f"{firsts[short][0]}) are left out, because a row of {length:,} never goes past a cut. "
            "A shorter length has them, and so does a WindowSampler with padding.",
            DataWarning,
        )
