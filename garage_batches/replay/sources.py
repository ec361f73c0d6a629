"""A ring's items for a sampler, found at a cost that does not depend on its size.

Slots are drawn, and those that anchor no item are passed over.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take_rows, uniform
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.replay.ring import Ring
from garage_batches.replay.ring_index import FINAL, RECORD, ROW
from garage_batches.sampling.hashes import Hashes
from garage_batches.sampling.sources import Anchors, Fields, Margins, Places, Source

# How many slots are tried for each item, before all the runs are gone through.
_TRIES = (1.125, 3, 24)
_OF_LAST_STEP = ("observations", "rewards", "step_types")


class LiveRuns(Source):
    """The items of a `TrajectoryBuffer`. `settled` gives its ring, with every step in it."""

    is_live = True

    def __init__(
        self, settled: Callable[[], Ring], lock: AbstractContextManager[Any], margins: Margins
    ) -> None:
        self._settled, self.lock, self._margins = settled, lock, margins
        self._has_margins = any(
            (margins.before, margins.after, margins.lookback, margins.needs_final)
        )

    def refresh(self) -> None:
        ring = self._ring = self._settled()
        index = self._index = ring.index
        self.table, self.unknown = ring.table, index.unknown

    @property
    def capacity(self) -> int:
        return self._index.capacity

    @property
    def total(self) -> int:
        return self._index.total

    def _inner(self) -> RunIndex:
        runs = self._index.all_runs()
        return runs.trimmed(*self._margins.of(runs))

    def count(self) -> int:
        return self._inner().num_steps

    def locate(self, items: Rows) -> Rows:
        _, rows = self._inner().search(items)
        return self._index.slots_of(rows, 1)

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        filled = self._index.filled
        for tries in _TRIES if filled else ():
            slots = uniform(rng, filled, int(count * tries) + 16)
            if len(slots := slots[self.are_items(slots)]) >= count:
                return slots[:count]
        size = self.count()
        if count and not size:
            raise self._nothing_to_draw()
        return self.locate(uniform(rng, size, count))

    def _nothing_to_draw(self) -> ValueError:
        if not (steps := self._index.num_steps):
            return ValueError(
                "The buffer is empty, so there is nothing to sample. Add steps first."
            )
        return ValueError(
            f"The buffer has {steps:,} steps, but no run holds all the steps or frames that one "
            f"item needs: the longest has {self._index.all_runs().lengths.max():,}. len(sampler) "
            "counts the items."
        )

    def are_items(self, slots: Rows) -> NDArray[np.bool_]:
        if not (self._has_margins or self.unknown):
            return self._index.have_steps(slots)
        runs, rows = self._index.runs_at(slots)
        heads, tails = self._margins.of(runs)
        inside: NDArray[np.bool_] = (rows >= runs.firsts + heads) & (rows <= runs.lasts - tails)
        return inside

    def may_become_items(self, slots: Rows) -> NDArray[np.bool_]:
        if not self._margins.after:
            return super().may_become_items(slots)
        runs, rows = self._index.runs_at(slots)
        past_head: NDArray[np.bool_] = rows >= runs.firsts + self._margins.of(runs)[0]
        return past_head & self._index.are_open(runs)

    def holds(self, ids: Rows) -> NDArray[np.bool_]:
        return self._index.holds(ids)

    def anchors(self, slots: Rows) -> Anchors:
        runs, rows = self._index.runs_at(slots)
        return Anchors(self.table.over(runs), np.arange(len(slots)), rows)

    def places(self, slots: Rows) -> Places:
        return Places(*self._index.places(slots), self._index.ids_of(slots))

    def hashes(self, slots: Rows) -> Hashes:
        return super().hashes(self._index.slots[slots, ROW] - 1)

    def transitions(self, slots: Rows, n_steps: int) -> tuple[Fields, Any] | None:
        """By following each slot's link, which takes a fraction of the time to index their runs."""
        index, columns = self._index, self._ring.by_slot
        if columns is None or self.unknown:
            return None
        fields = {
            name: _taken(x, slots) for name, x in columns.items() if name not in _OF_LAST_STEP
        }
        infos = self.table.runs["episode_infos_by_episode"]
        fields["episode_infos"] = infos and take_rows(infos, index.slots[slots, RECORD])
        lasts, spans = slots, None
        if n_steps == 1:
            fields["rewards"] = columns["rewards"].take(slots, 0)
        else:
            entries = index.slots.take(slots, 0)
            rows, finals = entries[:, ROW], index.records[:, FINAL][entries[:, RECORD]]
            window = rows + np.arange(n_steps)[:, None]
            inside = np.minimum(window, finals)
            later = index.slots_of(inside)
            rewards = fields["rewards"] = columns["rewards"].take(later, 0)
            rewards[window > finals] = 0
            lasts, spans = later[-1], inside[-1] - rows + 1
        observations = columns["observations"]
        fields["observations"] = _taken(observations, index.previous.take(slots) % index.capacity)
        fields["next_observations"] = _taken(observations, lasts)
        fields["step_types"], fields["discounts"] = columns["step_types"].take(lasts), None
        return fields, spans

    def all_runs(self) -> Table:
        return self.table.over(self._index.all_runs())

    def next_runs(self, anchors: Anchors) -> Anchors:
        records = anchors.table.index.run_rows.take(anchors.runs)
        runs = self._index.runs(self._index.records_after(records))
        return Anchors(self.table.over(runs), np.arange(len(runs)), runs.firsts)

    def step_ids(self, anchors: Anchors) -> Rows:
        return self._index.ids_of(self._index.slots_of(anchors.rows, 1))


def _taken(nest: Nest, slots: Rows) -> Nest:
    """`take_rows` for contiguous numpy arrays, with half the overhead."""
    if type(nest) is np.ndarray:
        return nest.take(slots, 0)
    if type(nest) is tuple:
        return tuple([_taken(x, slots) for x in nest])
    return {key: _taken(x, slots) for key, x in nest.items()} if nest else nest
