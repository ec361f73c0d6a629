"""Which runs are copies or pieces of one episode, as their observations and actions show.

Each run is linked to at most one other, its *parent*, which holds or leads to its first step. That
connects all the pieces of an episode. And where few observations are possible, a short piece that
fits many episodes cannot tie them all together.
"""

import collections
import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, Rows, numpy_dtype, ranges
from garage_batches.core.table import Table
from garage_batches.sampling.hashes import GOLDEN, Hashes, columns_of, combined, hash_rows

_MAX_CANDIDATES = 1000
"""The most places at which one piece is looked for. A step that is commoner says little."""


def episode_groups(table: Table, *, has_gaps: bool, by_rewards: bool) -> Rows:
    """For each run, the number of its episode. Episodes are numbered as they first appear.

    Args:
        table: The runs.
        has_gaps: Whether steps may be absent between two pieces, as in a file but not a segment.
        by_rewards: Whether steps with other rewards are other steps.
    """
    runs = _Runs(table, by_rewards)
    runs.link_copies()
    runs.link_overlaps(runs.starts, ~(table.index.ended & table.index.from_reset))
    is_continued = runs.link_continuations()
    runs.link_overlaps(np.arange(table.index.num_steps), ~table.index.from_reset)
    if has_gaps:
        runs.link_across_gaps(is_continued)
    return _components(runs.parents)


class _Runs:
    """A table's runs as sequences of hashes. Steps go by their numbers, through all the runs."""

    def __init__(self, table: Table, by_rewards: bool) -> None:
        self._index = index = table.index
        self.starts, self.parents = index.offsets[:-1], np.arange(len(index))
        self._rows = ranges(index.firsts, index.lasts + 1)
        self._observations, self._finals = (
            table.steps["observations"],
            table.runs["last_observations"],
        )
        states = columns_of(self._observations, images=False)
        seen = hash_rows(states, self._rows)
        self._firsts = seen[self.starts]
        # Floats that differ between runs identify a step. Otherwise images must confirm a match.
        has_floats = any(numpy_dtype(x.dtype).kind == "f" for x in states)
        tells = has_floats and (self._firsts != self._firsts[:1]).any()
        self._images = [] if tells else columns_of(self._observations, images=True)
        others = table.steps["actions"], *[table.steps["rewards"]] * by_rewards
        self._steps = combined(seen, hash_rows(_all_columns(others), self._rows))
        # A polynomial hash modulo 2**64, from which that of any span follows in constant time.
        self._sums = np.zeros(len(seen) + 1, np.uint64)
        np.cumsum(self._steps * _powers(int(GOLDEN), len(seen)), out=self._sums[1:])
        self._inverses = _powers(pow(int(GOLDEN), -1, 2**64), len(seen))
        self._frame = functools.cache(self._hash_frame)

    def _span(self, starts: Rows, lengths: Rows) -> Hashes:
        sums: Hashes = self._sums[starts + lengths] - self._sums[starts]
        return sums * self._inverses.take(starts)

    def _hash_frame(self, row: int) -> int:
        return int(hash_rows(self._images, np.array([row]))[0])

    def _frames(self, start: int, length: int) -> tuple[int, ...]:
        """The hashes of a span's first and last images, if they are needed."""
        ends = self._rows[[start, start + length - 1]].tolist() if self._images else ()
        return tuple(map(self._frame, ends))

    def _orphans(self, among: NDArray[np.bool_]) -> Rows:
        return np.flatnonzero(among & (self.parents == np.arange(len(among))))

    def link_copies(self) -> None:
        """Link each run to the first that has the same steps."""
        lengths = self._index.lengths
        wholes = self._span(self.starts, lengths)
        _, kinds, counts = np.unique(wholes, return_inverse=True, return_counts=True)
        firsts: dict[object, int] = {}
        for run in np.flatnonzero(counts[kinds] > 1).tolist():
            key = kinds[run], self._frames(self.starts[run], lengths[run])
            self.parents[run] = firsts.setdefault(key, run)

    def link_overlaps(self, places: Rows, pieces: NDArray[np.bool_]) -> None:
        """Link pieces to the runs that hold their first steps, at one of the steps `places`."""
        if not len(orphans := self._orphans(pieces)):
            return
        wanted = self._steps[self.starts[orphans]]
        places = places[np.isin(self._steps[places], wanted)]
        places = places[self._steps[places].argsort(kind="stable")]
        lows, highs = (self._steps[places].searchsorted(wanted, side) for side in ("left", "right"))
        for i in np.flatnonzero(highs - lows > 1).tolist():  # each is found at its own start
            candidates = places[lows[i] : highs[i]][:_MAX_CANDIDATES]
            self.parents[orphans[i]] = next(self._overlapping(orphans[i], candidates), orphans[i])

    def _overlapping(self, run: int, places: Rows) -> Iterator[int]:
        """The runs that agree with it from these steps until one stops, the longest first."""
        index, start, length = self._index, self.starts[run], self._index.lengths[run]
        owners = index.offsets.searchsorted(places, "right") - 1
        rest = index.offsets[owners + 1] - places
        shared = np.minimum(rest, length)
        fit = self._span(places, shared) == self._span(np.full_like(places, start), shared)
        fit &= (owners != run) & ((places > self.starts[owners]) | (rest > length))
        # Nothing follows the end of an episode.
        fit &= (rest == length) | np.where(rest < length, ~self._ended[owners], ~self._ended[run])
        for i in np.flatnonzero(fit)[np.argsort(-shared[fit], kind="stable")].tolist():
            if self._frames(places[i], shared[i]) == self._frames(start, shared[i]):
                yield int(owners[i])

    @functools.cached_property
    def _ended(self) -> NDArray[np.bool_]:
        return self._index.ended

    def link_continuations(self) -> NDArray[np.bool_]:
        """Link pieces to the runs whose final observation is their first. Gives those, as a mask.

        Where several have it, they pair off in order, as the rows of successive segments do.
        """
        index = self._index
        is_continued = np.zeros(len(index), bool)
        if not len(pieces := self._orphans(~index.from_reset)):
            return is_continued
        cut = np.flatnonzero(~self._ended & ~index.missing_finals)
        finals = hash_rows(columns_of(self._finals, images=False), index.run_rows[cut])
        firsts = self._firsts[pieces]
        if self._images:
            images = columns_of(self._finals, images=True)
            finals = combined(finals, hash_rows(images, index.run_rows[cut]))
            firsts = combined(firsts, hash_rows(self._images, index.firsts[pieces]))
        waiting = collections.defaultdict[int, collections.deque[int]](collections.deque)
        for run, final in zip(cut.tolist(), finals.tolist(), strict=True):
            waiting[final].append(run)
        for run, first in zip(pieces.tolist(), firsts.tolist(), strict=True):
            if (parent := next((x for x in waiting[first] if x != run), None)) is not None:
                waiting[first].remove(parent)
                self.parents[run], is_continued[parent] = parent, True
        return is_continued

    def link_across_gaps(self, is_continued: NDArray[np.bool_]) -> None:
        """Link each piece that is left to the run before it, if that is an unfinished episode.

        A neighbour that is itself a piece of nothing is more likely another environment's.
        """
        index = self._index
        for run in self._orphans(~index.from_reset).tolist():
            if run and not (self._ended[before := run - 1] or is_continued[before]):
                is_placed = index.from_reset[before] or self.parents[before] != before
                if is_placed or index.missing_finals[before]:
                    self.parents[run] = before


def _all_columns(nest: object) -> list[Array]:
    return columns_of(nest, images=False) + columns_of(nest, images=True)


def _powers(base: int, count: int) -> Hashes:
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return factors.cumprod()


def _components(parents: Rows) -> Rows:
    """Number the trees in order of their first members. One may have a cycle for a root."""
    least = np.arange(len(parents))
    for _ in range(len(parents).bit_length()):
        least, parents = np.minimum(least, least[parents]), parents[parents]
    _, firsts, trees = np.unique(least[parents], return_index=True, return_inverse=True)
    numbers: Rows = firsts.argsort().argsort()[trees]
    return numbers
