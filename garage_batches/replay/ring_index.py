"""Where the runs lie in a ring of observations. All of it is on the host.

A *slot* holds one observation and, unless a run begins there, the step that led to it. Slots are
filled in the order that steps come, whatever their environment, so all share the capacity. A
slot's *id* counts the slots filled before it, and is never reused.

A *lane* is one environment's observations. They have consecutive *rows* that only grow, so a run
is a range of rows as in any table, and the step at a row is in the slot of the row after it.
"""

import itertools
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.collect.autoreset import Mask
from garage_batches.core.arrays import Rows, grown, nonzero, offsets_of, ranges
from garage_batches.core.columns import as_rows
from garage_batches.core.run_index import Ending, RunIndex, endings_of
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.unknown import KNOWN, NAMES, Unknown

LANE_BITS = 40
"""A row is its lane shifted by so many bits, plus a count from 1."""

# A run's record: the rows of its first and final observations, how many runs its lane had before
# it, its `Ending`, and the `from_reset`, `missing_finals` and `flags` of a `RunIndex`.
FIRST, FINAL, NUMBER, ENDING, FROM_RESET, MISSING, FLAGS = COLUMNS = range(7)
# For each lane: its oldest row, its next row, its number of runs, its open run's record or -1, and
# the id of its latest slot.
OLDEST, NEXT, RUNS, OPEN, LATEST = range(5)
# For each slot: its row, and its run's record.
ROW, RECORD = range(2)

Writes = list[Callable[[], object]]
"""Changes to make, in order. Making them twice does no harm."""


class Calls(NamedTuple):
    """What the index must know of T vector steps of N lanes. The arrays are [T, N].

    Attributes:
        lanes: Which lanes.
        valids: True where there is a step.
        step_types: Their types.
        from_reset: True where a step is taken from a reset.
        joins: [N], whether each lane may go on with its open run.
        missing: True where an episode ends with no final observation. None if that is nowhere.
        whole: For runs that are not to be continued, their index.
    """

    lanes: slice
    valids: Mask
    step_types: NDArray[np.int8]
    from_reset: Mask
    joins: Mask | bool
    missing: Mask | None = None
    whole: RunIndex | None = None


class Placement(NamedTuple):
    """Where vector steps go, less what is too much for the ring to hold.

    Attributes:
        sources: For each slot to fill, the row-major position of its step among the calls.
        beginnings: The positions in `sources` where a run begins, with that step's observation.
        ends: The positions in `sources` of the steps that end an episode.
        firsts: The row-major position of each new run's first step.
        records: The record of each new run.
        spans: The slots to fill, as `RingIndex.spans` gives them.
        writes: The changes to the index.
    """

    sources: Rows
    beginnings: Rows
    ends: Rows
    firsts: Rows
    records: Rows
    spans: list[tuple[slice, slice]]
    writes: Writes


class _RowMap:
    """The slot of each row. Each lane has a ring of its own here, whose size is its mask plus 1."""

    def __init__(self, sizes: Rows, rows: Rows, filled: int) -> None:
        self.masks: Rows = 2 ** np.ceil(np.log2(sizes * 1.2 + 8)).astype(np.int64) - 1
        # Powers of two apart, the lanes would share a cache set.
        self._starts = offsets_of(self.masks + 17)
        self.slots = np.zeros(self._starts[-1], np.min_scalar_type(-len(rows)))
        self.slots[self.places(rows[:filled])] = np.arange(filled)

    def places(self, rows: Rows) -> Rows:
        lanes = rows >> LANE_BITS
        places: Rows = rows & self.masks.take(lanes)
        places += self._starts.take(lanes)
        return places


class RingIndex:
    """The runs in `capacity` slots.

    Attributes:
        total: How many slots have been filled, and so the next id.
        lanes: [5, lanes], by `OLDEST` and so on.
        slots: [capacity, 2], by `ROW` and `RECORD`.
        previous: [capacity], the id of the slot that each slot's step was taken from, or -1.
        records: [at least the runs held, 7], by `FIRST` and so on. They are reused.
        unknown: What is unknown about the runs of which a step is held.
    """

    def __init__(self, capacity: int, num_lanes: int) -> None:
        self.capacity, self.total = capacity, 0
        self.lanes = np.zeros((5, num_lanes), np.int64)
        self.lanes[OLDEST] = self.lanes[NEXT] = (np.arange(num_lanes) << LANE_BITS) + 1
        self.lanes[OPEN] = -1
        self.slots = np.zeros((capacity, 2), np.int64)
        self.previous = np.zeros(capacity, np.int64)
        self.records = np.zeros((0, len(COLUMNS)), np.int64)
        self.unknown: Unknown = KNOWN
        # For each of `NAMES` and each lane, the final row of its latest run with that unknown.
        self._unknown_until = np.zeros((len(NAMES), num_lanes), np.int64)
        self._spare = np.zeros(0, np.int64)
        self._shifts = 0, self._spare  # at that total, each lane's positions less its numbers
        self._map_rows(np.full(num_lanes, capacity // num_lanes))

    @property
    def filled(self) -> int:
        """The number of slots in use, which are the first."""
        return min(self.total, self.capacity)

    def _map_rows(self, sizes: Rows) -> None:
        """Make the map anew, with room for so many rows in each lane. One lane needs none."""
        self._map = _RowMap(sizes, self.slots[:, ROW], self.filled) if len(sizes) > 1 else None

    def check_and_map(self) -> None:
        """Make the map and the links of arrays that were read, or raise a ValueError."""
        oldest, following, counts, opened, latest = self.lanes
        rows, records = self.slots[: self.filled].T
        order, sizes = rows.argsort(), following - oldest
        sound = (
            (sizes >= 0).all()
            and sum(sizes.tolist()) == self.filled
            and np.array_equal(oldest >> LANE_BITS, np.arange(len(oldest)))
            and np.array_equal(rows[order], ranges(oldest, following))
            and (len(sizes) > 1 or np.array_equal(rows, self.ids_of(np.arange(len(rows))) + 1))
            and np.array_equal(np.unique(records), np.arange(len(self.records)))
        )
        if sound:  # the runs must also follow one another, and end with their lanes
            firsts, finals, numbers, endings, *_ = self.records[self.records[:, FINAL].argsort()].T
            lanes = finals >> LANE_BITS
            held = np.maximum(firsts, oldest[lanes])
            later = lanes.searchsorted(lanes, "right") - np.arange(len(lanes))
            sound = (
                np.array_equal(
                    self.records[records[order], FINAL], finals.repeat(finals - held + 1)
                )
                and np.array_equal(rows[order], ranges(held, finals + 1))
                and np.array_equal(numbers, counts[lanes] - later)
                and np.array_equal(firsts >> LANE_BITS, lanes)
                and ((endings >= Ending.CUT) & (endings <= Ending.UNKNOWN)).all()
                and np.isin(self.records[:, MISSING], (0, 1)).all()
                and (self.records[:, FLAGS] >> 31 == 0).all()
                and (self.records[opened[opened >= 0], FINAL] == following[opened >= 0] - 1).all()
            )
        if not sound:
            raise ValueError("its runs do not fit its slots")
        self._map_rows(np.maximum(sizes, self.capacity // len(sizes)))
        ids, owners = self.ids_of(order), records[order]
        self.previous[order] = np.where(np.diff(owners, prepend=-1) == 0, np.roll(ids, 1), -1)
        latest[sizes > 0] = ids[sizes.cumsum()[sizes > 0] - 1]
        self._follow_unknown(np.arange(len(self.records)))

    def slots_of(self, rows: Rows, shift: int = 0) -> Rows:
        """The slot of each of these rows plus `shift`, all of which are held."""
        if self._map is None:  # a row is then 1 more than its id
            ids = rows if shift == 1 else rows + (shift - 1)
            return ids if self.total <= self.capacity else ids % self.capacity
        places = self._map.places(rows + shift if shift else rows)
        return self._map.slots.take(places).astype(np.int64)

    def ids_of(self, slots: Rows) -> Rows:
        """The id of what each of these slots holds."""
        return self.total - 1 - (self.total - 1 - slots) % self.capacity

    def have_steps(self, slots: Rows) -> Mask:
        """Whether each of these slots has a step, and the observation it was taken from is held."""
        return self.previous.take(slots) >= max(self.total - self.capacity, 0)

    def holds(self, ids: Rows) -> Mask:
        """Whether the step of each id is still held, with the observation it was taken from."""
        return (ids >= self.total - self.filled) & self.have_steps(ids % self.capacity)

    def runs(self, records: Rows) -> RunIndex:
        """What is held of these runs, which may be no step. Their run rows are their records."""
        entries = self.records.take(records, 0)
        firsts = entries[:, FIRST]
        held = np.maximum(firsts, self._oldest(firsts))
        marks = entries[:, FROM_RESET] > held - firsts, entries[:, MISSING].astype(bool)
        endings = entries[:, ENDING].astype(np.int8)
        flags = entries[:, FLAGS].astype(np.int32) if self.unknown else None
        runs = RunIndex(held, entries[:, FINAL] - held, records, endings, *marks, flags)
        if not self.unknown:  # which saves every draw from working it out
            vars(runs)["cannot_bootstrap"] = np.zeros(len(records), bool)
        return runs

    def _oldest(self, rows: Rows) -> Any:
        """The oldest row that is held of each of these rows' lanes."""
        return self.lanes[OLDEST].take(rows >> LANE_BITS) if self._map else self.lanes[OLDEST, 0]

    def runs_at(self, slots: Rows) -> tuple[RunIndex, Rows]:
        """A run for each slot, and the row of its step: outside the run, if it has none."""
        entries = self.slots.take(slots, 0)
        return self.runs(entries[:, RECORD].copy()), entries[:, ROW] - 1

    def all_runs(self) -> RunIndex:
        """Every run of which a step is held, by lane and then by age."""
        finals = self.records[:, FINAL]
        held = nonzero(finals > self._oldest(finals))
        return self.runs(held[finals[held].argsort()])

    def records_after(self, records: Rows) -> Rows:
        """The record of the run after each of these in `all_runs`. The first follows the last."""
        rows = self.records[records, FINAL] + 1
        lanes = rows >> LANE_BITS
        if (at_end := rows == self.lanes[NEXT].take(lanes)).any():
            firsts = self.lanes[OLDEST] + self._runs_gone()[1]
            firsts = firsts[firsts < self.lanes[NEXT]]
            rows[at_end] = firsts[firsts.searchsorted(rows[at_end]) % len(firsts)]
        following: Rows = self.slots[self.slots_of(rows), RECORD]
        return following

    def are_open(self, runs: RunIndex) -> Mask:
        """Whether each of these runs may yet grow."""
        are_open: Mask = self.lanes[OPEN].take(runs.firsts >> LANE_BITS) == runs.run_rows
        return are_open

    def places(self, slots: Rows) -> tuple[Rows, Rows]:
        """Where each slot's run is in `all_runs`, and its step in what is held of that run."""
        entries = self.slots.take(slots, 0)
        rows, runs = entries[:, ROW], self.records.take(entries[:, RECORD], 0)
        steps = rows - np.maximum(runs[:, FIRST], self._oldest(rows)) - 1
        if self._map is None:  # the oldest slot shows how many runs are gone
            oldest = self.slots[(self.total - self.filled) % self.capacity].tolist()
            run = self.records[oldest[RECORD]].tolist() if self.total else [0] * len(COLUMNS)
            return runs[:, NUMBER] - (run[NUMBER] + (run[FINAL] == oldest[ROW])), steps
        if self._shifts[0] != self.total:
            gone, spent = self._runs_gone()
            self._shifts = self.total, (self.lanes[RUNS] - gone - spent).cumsum() - self.lanes[RUNS]
        return runs[:, NUMBER] + self._shifts[1].take(rows >> LANE_BITS), steps

    @property
    def num_steps(self) -> int:
        """The number of steps held: one less than the observations, for each run that has any."""
        return self.filled - int((self.lanes[RUNS] - self._runs_gone()[0]).sum())

    @property
    def num_runs(self) -> int:
        """The number of runs of which a step is held."""
        gone, spent = self._runs_gone()
        return int((self.lanes[RUNS] - gone - spent).sum())

    def _runs_gone(self) -> tuple[Rows, Mask]:
        """For each lane, how many runs are gone, and whether the next has only its final row."""
        oldest, gone = self.lanes[OLDEST], self.lanes[RUNS].copy()
        spent, lanes = np.zeros(len(gone), bool), nonzero(oldest < self.lanes[NEXT])
        records = self.records[self.slots[self.slots_of(oldest[lanes]), RECORD]]
        gone[lanes], spent[lanes] = records[:, NUMBER], records[:, FINAL] == oldest[lanes]
        return gone, spent

    def plan_continuation(self, count: int) -> tuple[slice, Writes]:
        """The slots of one more step in the open run of each of the first `count` lanes.

        There are no writes if some lane has no open run, or if the slots would wrap round.
        """
        total, lanes = self.total, self.lanes.copy()
        slots = slice(start := total % self.capacity, start + count)
        # numpy is several times quicker with scalars than with arrays of one.
        own, at, ids = (
            (0, start, total)
            if count == 1
            else (slice(count), slots, np.arange(total, total + count))
        )
        rows, records = self.lanes[NEXT, own], self.lanes[OPEN, own]
        if slots.stop > self.capacity or (records if count == 1 else records[records.argmin()]) < 0:
            return slots, []
        lanes[NEXT, own], lanes[LATEST, own] = rows + 1, ids
        writes: Writes = [
            partial(setitem, self.slots, (at, ROW), rows),
            partial(setitem, self.slots, (at, RECORD), records),
            partial(setitem, self.previous, at, self.lanes[LATEST, own]),
            partial(setitem, self.records, (records, FINAL), rows),
            partial(self._commit, total + count, lanes, self._spare, None),
        ]
        if self._map is None:
            lanes[OLDEST, 0] += int(total >= self.capacity)
            return slots, writes
        if total >= self.capacity:
            lost = self.slots[slots, ROW] >> LANE_BITS
            lanes[OLDEST] += np.bincount(lost, minlength=lanes.shape[1])
        row_map = self._map_with_room(self._map, lanes)
        writes.append(partial(setitem, row_map.slots, row_map.places(rows), as_rows(slots)))
        return slots, writes

    def place(self, calls: Calls) -> Placement:
        """Work out where the steps go. What the index says does not change until the writes."""
        lanes, valids = self.lanes.copy(), calls.valids
        own = lanes[:, calls.lanes]
        own[OPEN] = np.where(calls.joins, own[OPEN], -1)
        begins = calls.from_reset.copy()
        begins[0] |= own[OPEN] < 0
        if calls.whole:
            begins[calls.whole.firsts] = True
        begins &= valids
        sizes = np.add(valids, begins, dtype=np.int64)  # a run's first step takes two slots
        sources = np.arange(sizes.size).repeat(sizes.ravel())
        # The id of each lane's latest slot, before each step and after the last.
        ids = (sizes.cumsum().reshape(sizes.shape) + (self.total - 1)) * valids
        latest = _accumulated(np.maximum, np.concatenate((own[None, LATEST], ids)))
        previous, own[LATEST] = latest.take(sources), latest[-1]
        sizes[0] += own[NEXT] - 1
        reached = _accumulated(np.add, sizes)  # the row of each step's next observation
        rows, own[NEXT] = reached.take(sources), reached[-1] + 1

        firsts: Rows = nonzero(begins)
        ends: Rows = nonzero(calls.step_types >= TERMINAL)
        beginnings: Rows = sources.searchsorted(firsts)
        new, spare = self._spare_records(len(firsts))
        writes: Writes = []
        if len(new):
            rows[beginnings] -= 1
            previous[beginnings], previous[beginnings + 1] = -1, beginnings + self.total
            entries = _new_records(calls, own, firsts, rows[beginnings])
            writes.append(partial(setitem, self.records, new, entries))
        records = np.concatenate((own[OPEN], new))
        runs = np.zeros(begins.shape, np.int64)  # each step's, as a position in `records`
        runs[0] = np.arange(own.shape[1])
        runs.put(firsts, np.arange(own.shape[1], len(records)))
        runs = _accumulated(np.maximum, runs)
        owners = records.take(runs.take(sources))
        writes.append(partial(setitem, self.records[:, FINAL], owners, rows))  # the last stays
        doubtful = None  # the runs that end here and may have something unknown
        if len(ends):
            endings, ended = endings_of(calls.step_types.take(ends)), runs.take(ends)
            writes.append(partial(setitem, self.records[:, ENDING], records[ended], endings))
            if calls.missing is not None:
                doubtful = records[ended[calls.missing.take(ends)]]
                writes.append(partial(setitem, self.records[:, MISSING], doubtful, True))
            records[ended] = -1
            ends = sources.searchsorted(ends, "right") - 1
        if calls.whole and calls.whole.unknown:  # whose step types may be placeholders
            doubtful = new
            writes.append(partial(setitem, self.records[:, ENDING], new, calls.whole.endings))
        own[OPEN] = -1 if calls.whole else records.take(runs[-1])

        total, excess = self.total + len(rows), max(len(rows) - self.capacity, 0)
        self._overwrite(lanes, total, rows[:excess])
        if excess:
            rows, owners, sources, previous = (
                x[excess:] for x in (rows, owners, sources, previous)
            )
            beginnings, ends = (x[x >= excess] - excess for x in (beginnings, ends))
        row_map = self._map and self._map_with_room(self._map, lanes)
        for slots, part in (spans := self.spans(total - len(rows), total)):
            writes += (
                partial(setitem, self.slots, (slots, ROW), rows[part]),
                partial(setitem, self.slots, (slots, RECORD), owners[part]),
                partial(setitem, self.previous, slots, previous[part]),
            )
            if row_map:
                places = row_map.places(rows[part])
                writes.append(partial(setitem, row_map.slots, places, as_rows(slots)))
        writes.append(partial(self._commit, total, lanes, spare, doubtful))
        return Placement(sources, beginnings, ends, firsts, new, spans, writes)

    def _overwrite(self, lanes: Rows, total: int, never_held: Rows) -> None:
        """Move on the `lanes` past the rows that are lost when `total` slots have been filled."""
        start, stop = self.total - self.filled, min(total - self.capacity, self.total)
        if total > self.capacity:
            old = [self.slots[slots, ROW] for slots, _ in self.spans(start, stop)]
            lost = np.concatenate([*old, never_held]) >> LANE_BITS
            lanes[OLDEST] += np.bincount(lost, minlength=lanes.shape[1])
            lanes[OPEN][lanes[OLDEST] == lanes[NEXT]] = -1

    def _map_with_room(self, row_map: _RowMap, lanes: Rows) -> _RowMap:
        """The map, made anew if these `lanes` would not fit in it."""
        sizes = lanes[NEXT] - lanes[OLDEST]
        if 1 in (sizes > row_map.masks).tobytes():
            sizes = np.maximum(sizes, self.lanes[NEXT] - self.lanes[OLDEST])
            row_map = self._map = _RowMap(sizes, self.slots[:, ROW], self.filled)
        return row_map

    def _spare_records(self, count: int) -> tuple[Rows, Rows]:
        """So many records that no slot refers to, and the others."""
        if count > len(self._spare):
            finals = self.records[:, FINAL]
            spare = nonzero(finals < self._oldest(finals))
            # With a third of them spare, the next search is as far off as this one is long.
            size = max(len(finals), 3 * (len(finals) - len(spare) + count) // 2 + 16)
            spare = np.concatenate((spare, np.arange(len(finals), size)))
            self.records, self._spare = grown(self.records, size), spare
        return self._spare[:count], self._spare[count:]

    def spans(self, start: int, stop: int) -> list[tuple[slice, slice]]:
        """The slots of a range of ids as one or two slices, each with its part of that range."""
        slot, count = start % self.capacity, stop - start
        if (room := self.capacity - slot) >= count:
            return [(slice(slot, slot + count), slice(None))]
        return [
            (slice(slot, slot + room), slice(room)),
            (slice(0, count - room), slice(room, None)),
        ]

    def _commit(self, total: int, lanes: Rows, spare: Rows, doubtful: Rows | None) -> None:
        self.total, self.lanes, self._spare = total, lanes, spare
        if self.unknown or doubtful is not None:
            self._follow_unknown(doubtful)

    def _follow_unknown(self, records: Rows | None) -> None:
        """Work out `unknown` anew, given these further runs, which are over."""
        until = self._unknown_until
        if records is not None:
            flags = self.records[records, FLAGS].astype(np.int32)
            bits = attrs.evolve(self.runs(records), flags=flags).unknown_bits
            for bit, latest in enumerate(until):
                finals = self.records[records[bits >> bit & 1 == 1], FINAL]
                np.maximum.at(latest, finals >> LANE_BITS, finals)
        self.unknown = frozenset(itertools.compress(NAMES, (until > self.lanes[OLDEST]).any(1)))


def _new_records(calls: Calls, own: Rows, firsts: Rows, rows: Rows) -> Rows:
    """Those of the runs that begin at these steps and rows. The lanes `own` count them."""
    records, lanes, order = (
        np.zeros((len(rows), len(COLUMNS)), np.int64),
        firsts % own.shape[1],
        rows.argsort(),
    )
    in_order = lanes[order]
    records[order, NUMBER] = (
        own[RUNS, in_order] + np.arange(len(rows)) - in_order.searchsorted(in_order)
    )
    records[:, FIRST], records[:, FROM_RESET] = rows, calls.from_reset.take(firsts)
    if calls.whole:
        records[:, MISSING] = calls.whole.missing_finals
        records[:, FLAGS] = 0 if calls.whole.flags is None else calls.whole.flags
    own[RUNS] += np.bincount(lanes, minlength=own.shape[1])
    return records


def _accumulated(combine: np.ufunc, x: Rows) -> Rows:
    """`combine.accumulate(x)` in place. numpy's own is slow on a few long rows."""
    if len(x) * 8 > x.shape[1] and len(x) > 1:
        return combine.accumulate(x, 0, out=x)
    for t in range(1, len(x)):
        combine(x[t], x[t - 1], out=x[t])
    return x
