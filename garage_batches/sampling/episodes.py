"""Drawing whole runs."""

import functools
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, ranges, take_rows, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.columns import prefetch
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.table import Table, index_fields
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, ObsT, Seed, Tensor
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, Unknown, require_known
from garage_batches.sampling.live import Runs
from garage_batches.sampling.sampler import StepSampler, check_weights
from garage_batches.sampling.sources import Anchors, Fields, Margins, Places, Source
from garage_batches.sampling.subsets import Subset


class EpisodeSampler(StepSampler[TrajectoryBatch[ObsT, ActT, ArrayT]]):
    """Draws whole runs, as `TrajectoryBatch`es. Each is equally likely, whatever its length.

    `draw` has an id for each step, in the order of the sample's steps.

    Args:
        source: A run batch, a `Dataset`, a `TrajectoryBuffer` (as it is at each draw), or a segment
            (its valid steps, which are copied once).
        complete: Draw only the runs that `to_episodes()` keeps, which begin at a reset and end. Of
            a buffer, that leaves out the open runs and those that are partly overwritten.
        weights: A finite, non-negative number for each run, in proportion to which it is drawn.
        seed: An integer, or a `np.random.Generator` to draw from.
        device: Where samples arrive, as tensors. By default they are on the source's device.
    """

    _batch_type = TrajectoryBatch

    @overload
    def __init__(
        self,
        source: Runs[ObsT, ActT, ArrayT],
        *,
        complete: bool = False,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "EpisodeSampler[Any, Any, Tensor]",
        source: Runs[Any, Any, Any],
        *,
        complete: bool = False,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device,
    ) -> None: ...
    def __init__(
        self,
        source: Runs[Any, Any, Any],
        *,
        complete: bool = False,
        weights: ArrayLike | None = None,
        seed: Seed = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(seed, device)
        self._complete = bool(complete)
        table = self._open(source, "EpisodeSampler")
        self._env_spec = table.env_spec
        if not self._is_live:
            if not len(self):
                raise self._items.nothing_to_draw()
            weights = None if weights is None else _for_each_step(weights, table.index)
        self._weigh(weights, self._source)

    @functools.cached_property
    def _items(self) -> "_Runs":
        return _Runs(self._items_with(Margins()), self._complete)

    def _admit(self, unknown: Unknown) -> Unknown:
        if self._complete and not unknown.isdisjoint({BOUNDARIES, ENDINGS}):
            self._items.refresh()
            may_be_cut = (self._items.all_runs().index.endings == Ending.UNKNOWN).any()
            require_known(unknown, "complete=True", BOUNDARIES, *[ENDINGS] * bool(may_be_cut))
        return unknown

    def _at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Fields:
        # Not `Table.read`, which gives views of runs that are next to one another.
        index = table.index.select(runs)
        if table.is_remote:
            prefetch(dict(table.runs), index.run_rows)
        return {
            **table.take(table.steps, ranges(index.firsts, index.lasts + 1)),
            **take_rows(dict(table.runs), index.run_rows),
            **index_fields(index, table.device),
        }


class _Runs(Subset):
    """Each run is anchored at its last step, which a buffer overwrites last."""

    def __init__(self, steps: Source, complete: bool) -> None:
        super().__init__(steps)
        self._complete = complete

    def _are_drawn(self, runs: RunIndex) -> NDArray[np.bool_]:
        return runs.ended & runs.from_reset if self._complete else np.ones(len(runs), bool)

    def _trim(self, runs: RunIndex) -> RunIndex:
        return runs.trimmed(runs.lengths - self._are_drawn(runs), 0)

    def _accepts(self, anchors: Anchors) -> NDArray[np.bool_]:
        runs = anchors.table.index.select(anchors.runs)
        accepted: NDArray[np.bool_] = (anchors.rows == runs.lasts) & self._are_drawn(runs)
        return accepted

    def _why_none(self, runs: RunIndex) -> str:
        return f"complete=True, but none of the {len(runs):,} runs both begins at a reset and ends"

    def holds(self, ids: Rows) -> NDArray[np.bool_]:
        """Only a run's last step stands for it, so `Prioritized.update` passes over the others."""
        held = super().holds(ids)
        held[held] = self.are_items(self.slots_of(ids[held]))
        return held

    def places(self, slots: Rows) -> Places:
        table, runs, _ = self.anchors(slots)
        index = table.index.select(runs)
        steps = Anchors(table, runs.repeat(index.lengths), ranges(index.firsts, index.lasts + 1))
        return Places(super().places(slots).runs, np.zeros_like(slots), self.step_ids(steps))


def _for_each_step(weights: ArrayLike, runs: RunIndex) -> NDArray[Any]:
    per_run = to_host(real_array("weights", weights))
    if per_run.shape != (len(runs),):
        raise ValueError(f"weights has shape {per_run.shape}, but the source has {len(runs)} runs.")
    check_weights(per_run)
    return per_run.repeat(runs.lengths)
