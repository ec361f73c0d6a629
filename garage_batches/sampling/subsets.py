"""Items that are anchored at some of a source's steps, by a rule that margins cannot state."""

import functools

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, uniform
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.sampling.hashes import Hashes
from garage_batches.sampling.sources import Anchors, Places, Source

# How many of a buffer's steps are tried for each item, before all its runs are gone through.
_TRIES = (1.25, 8, 64)


class Subset(Source):
    """Some of the items of `steps`, in the same slots. A fixed source's slot is its step's id.

    A subclass states its rule twice: `_trim` for all the runs at once, and `_accepts` for some
    slots, at a cost that does not depend on the size of a buffer.
    """

    def __init__(self, steps: Source) -> None:
        self.steps, self.is_live, self.lock = steps, steps.is_live, steps.lock

    def _trim(self, runs: RunIndex) -> RunIndex:
        """The steps that anchor an item, as runs inside these, which are all the source's."""
        raise NotImplementedError

    def _accepts(self, anchors: Anchors) -> NDArray[np.bool_]:
        """Whether each of these steps anchors an item."""
        raise NotImplementedError

    def _why_none(self, runs: RunIndex) -> str:
        """Why these runs, of which there are some, have no item."""
        raise NotImplementedError

    def refresh(self) -> None:
        self.steps.refresh()
        self.table, self.unknown = self.steps.table, self.steps.unknown

    @property
    def capacity(self) -> int:
        return self.steps.capacity

    @property
    def total(self) -> int:
        return self.steps.total

    @functools.cached_property
    def _fixed(self) -> RunIndex:
        return self._trim(self.table.index)

    def _inner(self) -> tuple[Table, RunIndex]:
        table = self.all_runs()
        return table, self._trim(table.index) if self.is_live else self._fixed

    def count(self) -> int:
        return self._inner()[1].num_steps

    def locate(self, items: Rows) -> Rows:
        return self._locate(*self._inner(), items)

    def _locate(self, table: Table, inner: RunIndex, items: Rows) -> Rows:
        return self.slots_at(Anchors(table, *inner.search(items)))

    def slots_at(self, anchors: Anchors) -> Rows:
        """The slots of these steps."""
        return self.slots_of(self.step_ids(anchors))

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        found = np.arange(0)
        for tries in _TRIES if self.is_live else ():
            slots = self.steps.draw(rng, count and int(count * tries) + 8)
            found = np.concatenate((found, slots[self._accepts(self.anchors(slots))]))
            if len(found) >= count:
                return found[:count]
        table, inner = self._inner()
        if count and not inner.num_steps:
            raise self.nothing_to_draw()
        return self._locate(table, inner, uniform(rng, inner.num_steps, count))

    def nothing_to_draw(self) -> ValueError:
        """The error for a source that has no item."""
        runs = self.all_runs().index
        why = self._why_none(runs) if len(runs) else "the source is empty"
        return ValueError(f"There is nothing to sample: {why}.")

    def are_items(self, slots: Rows) -> NDArray[np.bool_]:
        fit = self.steps.are_items(slots)
        fit[fit] = self._accepts(self.anchors(slots[fit]))
        return fit

    def holds(self, ids: Rows) -> NDArray[np.bool_]:
        return self.steps.holds(ids)

    def places(self, slots: Rows) -> Places:
        return self.steps.places(slots)

    def hashes(self, slots: Rows) -> Hashes:
        return self.steps.hashes(slots)

    def anchors(self, slots: Rows) -> Anchors:
        return self.steps.anchors(slots)

    def all_runs(self) -> Table:
        return self.steps.all_runs()

    def step_ids(self, anchors: Anchors) -> Rows:
        return self.steps.step_ids(anchors)
