"""Finding items in a source that is still growing, at a cost that does not depend on its size.

Slots are drawn, and each gets a run of its own in a small index over the source's columns. Those
that anchor no item are passed over. `replay.ring_index` explains slots, rows and ids.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, uniform
from garage_batches.core.run_index import RunIndex
from garage_batches.core.types import ActT, ArrayT, ObsT, Parametrized
from garage_batches.core.unknown import KNOWN

if TYPE_CHECKING:
    from garage_batches.replay.ring import Ring
    from garage_batches.replay.ring_index import RingIndex

Margins = Callable[[RunIndex], tuple[Any, Any]]
"""How many of each run's first steps anchor no item, and how many of its last."""

# How many slots are tried for each item, before all the runs are gone through.
_TRIES = (1.125, 3, 24)


class LiveSource(Parametrized, Generic[ObsT, ActT, ArrayT]):
    """What holds runs for the samplers, and changes under them: a `TrajectoryBuffer`."""

    _lock: threading.RLock

    @property
    def unknown(self) -> frozenset[str]:
        """What is unknown about the runs that it holds now."""
        return KNOWN

    def _settled(self) -> "Ring":
        """Its ring, with every step in it. The caller holds the lock for as long as it reads."""
        raise NotImplementedError


class Anchors(NamedTuple):
    """Steps in a live source: an index, and the run in it and the row of each step."""

    runs: RunIndex
    owners: Rows
    rows: Rows


def candidates(
    index: "RingIndex", margins: Margins, slots: Rows
) -> tuple[Anchors, NDArray[np.bool_], NDArray[np.bool_]]:
    """The steps in these slots, whether each anchors an item, and whether it is past the head."""
    runs, rows = index.runs_at(slots)
    heads, tails = margins(runs)
    past_head = rows >= runs.firsts + heads
    anchors = Anchors(runs, np.arange(len(slots)), rows)
    return anchors, past_head & (rows <= runs.lasts - tails), past_head


def numbered(index: "RingIndex", margins: Margins, choose: Callable[[int], Rows]) -> Anchors:
    """The items that `choose` picks, given how many there are, in the order of all the runs."""
    runs = index.all_runs()
    inner = runs.trimmed(*margins(runs))
    items = choose(inner.num_steps)
    owners = inner.offsets[1:].searchsorted(items, "right")
    return Anchors(runs, owners, items + (inner.firsts - inner.offsets[:-1])[owners])


def drawn(index: "RingIndex", margins: Margins, rng: np.random.Generator, count: int) -> Anchors:
    """`count` items, each of which is equally likely."""
    for tries in _TRIES if index.filled else ():
        slots = uniform(rng, index.filled, int(count * tries) + 16)
        (runs, _, rows), fit, _ = candidates(index, margins, slots)
        if len(owners := fit.nonzero()[0][:count]) == count:
            return Anchors(runs, owners, rows.take(owners))

    def choose(size: int) -> Rows:
        if count and not size:
            raise nothing_to_draw(index)
        return uniform(rng, size, count)

    return numbered(index, margins, choose)


def nothing_to_draw(index: "RingIndex") -> ValueError:
    """The error for a buffer in which a sampler finds no item."""
    if not index.num_steps:
        return ValueError("The buffer is empty, so there is nothing to sample. Add steps first.")
    return ValueError(
        f"The buffer has {index.num_steps:,} steps, but no run holds all the steps or frames that "
        f"one item needs: the longest has {index.all_runs().lengths.max():,}. len(sampler) counts "
        "the items."
    )
