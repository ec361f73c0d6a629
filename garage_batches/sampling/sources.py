"""The one seam between a sampler and what it draws from.

A sampler's *items* are anchored at steps. A `Source` draws them, or finds them by number, and names
each by its *slot*: its number if the source is fixed, or its place in a buffer's ring. A slot is
valid only while `lock` is held. An *id* is stable and never reused. Its slot is `id % capacity`.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take_fields, uniform
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.core.unknown import Unknown
from garage_batches.sampling.hashes import Hashes, columns_of, hash_rows

Fields = dict[str, Nest]


class Margins(NamedTuple):
    """The steps of each run that anchor no item.

    Attributes:
        before: So many first steps.
        after: So many last steps.
        lookback: So many more first steps, of a run that begins in mid-episode.
        needs_next: Whether to leave out a last step that cannot be bootstrapped from.
        needs_final: Whether to leave out one more last step, of a run with no final observation.
    """

    before: int = 0
    after: int = 0
    lookback: int = 0
    needs_next: bool = False
    needs_final: bool = False

    def of(self, runs: RunIndex) -> tuple[Any, Any]:
        """How many of each run's first steps anchor no item, and how many of its last."""
        heads = self.before + ~runs.from_reset * self.lookback if self.lookback else self.before
        if self.needs_final:
            return heads, self.after + runs.missing_finals
        return heads, self.after + runs.cannot_bootstrap if self.needs_next else self.after


class Anchors(NamedTuple):
    """Some steps: a table that holds their runs, and the run in its index and the row of each.

    A buffer's table has only those runs, so that a draw's cost does not depend on its size.
    """

    table: Table
    runs: NDArray[Any]
    rows: Rows


class Places(NamedTuple):
    """Where drawn items are in their source, as `Draw` has them.

    If they were drawn by priority, `rarities` has min(p) / p for each.
    """

    runs: Rows
    steps: Rows
    ids: Rows
    rarities: NDArray[np.float64] | None = None


class Source:
    """One sampler's items. Hold `lock` and call `refresh` before any other use.

    Attributes:
        table: The columns. It is another object whenever their layout has changed. A buffer's has
            no runs: see `all_runs` and `anchors`.
        unknown: What is unknown about the source.
    """

    is_live = False
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    table: Table
    unknown: Unknown

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self.count()

    @property
    def total(self) -> int:
        """The next id. The latest `capacity` ids are held."""
        return self.count()

    @property
    def oldest(self) -> int:
        """The least id whose slot has not been used again."""
        return max(self.total - self.capacity, 0)

    def refresh(self) -> None:
        """Take in what has been added since the last call."""

    def count(self) -> int:
        """The number of items."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        """The slots of `count` items, each of which is equally likely."""
        return uniform(rng, self.count(), count)

    def locate(self, items: Rows) -> Rows:
        """The slots of the items with these numbers."""
        return items

    def places(self, slots: Rows) -> Places:
        """The run, step and id of the items in these slots."""
        raise NotImplementedError

    def transitions(self, slots: Rows, n_steps: int) -> tuple[Fields, Any] | None:
        """The transitions from these slots, or None if they must be gathered from `anchors`.

        If `n_steps` is above 1, the rewards are [n_steps, B] with zeros past a run's end, and the
        second value has how many steps each transition spans.
        """
        return None

    def are_items(self, slots: Rows) -> NDArray[np.bool_]:
        """Whether each of these filled slots holds an item."""
        return np.ones(len(slots), bool)

    def may_become_items(self, slots: Rows) -> NDArray[np.bool_]:
        """For slots that hold no item, whether they may once their runs have grown."""
        return np.zeros(len(slots), bool)

    def holds(self, ids: Rows) -> NDArray[np.bool_]:
        """Whether each of these ids, which are below `total`, is still held."""
        return ids >= self.oldest

    def ids_from(self, first: int) -> Rows:
        """The ids from `first` on whose slots have not been used again."""
        return np.arange(max(first, self.oldest), self.total)

    def slots_of(self, ids: Rows) -> Rows:
        """The slots of these ids."""
        return ids % self.capacity

    def ids_in(self, slots: Rows) -> Rows:
        """The id that each of these filled slots has now."""
        return self.total - 1 - (self.total - 1 - slots) % self.capacity

    def hashes(self, slots: Rows) -> Hashes:
        """A hash of the step in each of these slots.

        It leaves out images, which are slow to decode, and may decode otherwise on another machine.
        """
        nests = tuple(self.table.steps[name] for name in ("observations", "actions", "rewards"))
        return hash_rows(columns_of(nests, images=False), slots)

    # Only a source of runs has the rest.

    def anchors(self, slots: Rows) -> Anchors:
        """The steps in these slots."""
        raise NotImplementedError

    def all_runs(self) -> Table:
        """Every run, in order. A buffer goes through them all for this."""
        return self.table

    def next_runs(self, anchors: Anchors) -> Anchors:
        """The first step of the run after each of these steps' own. The first follows the last."""
        raise NotImplementedError

    def step_ids(self, anchors: Anchors) -> Rows:
        """An id for each step, whatever the margins. `runs` must broadcast to `rows`."""
        raise NotImplementedError


class FixedRuns(Source):
    """The items of a run batch or a `Dataset`."""

    def __init__(self, table: Table, unknown: Unknown, margins: Margins) -> None:
        self.table, self.unknown, self._margins = table, unknown, margins

    @functools.cached_property
    def inner(self) -> RunIndex:
        """The steps that anchor an item, as runs inside the source's."""
        inner = self.table.index.trimmed(*self._margins.of(self.table.index))
        inner.locate(np.zeros(0, np.int64))  # builds its tables once, before any fork
        return inner

    def count(self) -> int:
        return self.inner.num_steps

    def anchors(self, slots: Rows) -> Anchors:
        return Anchors(self.table, *self.inner.locate(slots))

    def places(self, slots: Rows) -> Places:
        runs, rows = self.inner.locate(slots)
        return Places(runs.astype(np.int64), rows - self.table.index.firsts.take(runs), slots)

    def hashes(self, slots: Rows) -> Hashes:
        return super().hashes(self.inner.locate(slots)[1])

    def next_runs(self, anchors: Anchors) -> Anchors:
        runs = (anchors.runs.astype(np.int64) + 1) % len(self.table.index)
        return Anchors(self.table, runs, self.table.index.firsts.take(runs))

    def step_ids(self, anchors: Anchors) -> Rows:
        index, (_, runs, rows) = self.table.index, anchors
        return rows + index.offsets.take(runs) - index.firsts.take(runs)


class FixedTransitions(Source):
    """The transitions of a `TimeStepBatch`, each of which counts as a run."""

    def __init__(self, env_spec: EnvSpec, fields: Fields, unknown: Unknown) -> None:
        self.table, self.unknown = table_of_transitions(env_spec, fields), unknown

    def count(self) -> int:
        return len(self.table.steps["rewards"])

    def places(self, slots: Rows) -> Places:
        return Places(slots, np.zeros_like(slots), slots.copy())

    def transitions(self, slots: Rows, n_steps: int) -> tuple[Fields, Any]:
        return take_fields(self.table.steps, slots, self.table.device), None


def table_of_transitions(env_spec: EnvSpec, fields: Fields) -> Table:
    """The fields of transitions as the step columns of a table with no runs."""
    return Table(env_spec, RunIndex.end_to_end(np.arange(0), np.arange(0)), fields, {})
