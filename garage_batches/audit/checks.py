"""Looking for the signs of a badly recorded data set, batch by batch."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.actions import ActionEntries
from garage_batches.audit.cameras import faulty_cameras, is_picture
from garage_batches.audit.findings import NOWHERE, Finding, Findings, Places, later, origins_of
from garage_batches.audit.statistics import Statistics
from garage_batches.audit.time_limits import piled_up
from garage_batches.audit.values import extreme_values, invalid_values, recorded_leaves, unknowns
from garage_batches.batches.runs import RunBatch
from garage_batches.core.nest import leaves, member
from garage_batches.core.run_index import Ending

# A run's pace is the longest of this many steps before its end.
_RECENT = 8
# Where observations are only pictures, about so many values of each stand for it.
_PIXELS = 1 << 13


class _Edges(NamedTuple):
    """The first and final observation of runs, flattened, and each run's pace."""

    first: NDArray[np.float64]
    last: NDArray[np.float64]
    pace: NDArray[np.float64]

    def part(self, runs: slice) -> "_Edges":
        return _Edges(*(x[runs].copy() for x in self))

    def lead_to(self, following: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether each observation is a step or so from its run's end, and not near its start."""
        with np.errstate(all="ignore"):
            jump, back = (np.linalg.norm(following - x, axis=1) for x in (self.last, self.first))
            near: NDArray[np.bool_] = (jump <= 2.5 * self.pace) & (jump < back / 2)
        return near


@attrs.frozen(eq=False)
class Audit:
    """What the audit keeps of consecutive runs. Parts are made apart, and merged in order."""

    statistics: Statistics
    _origins: Places
    _digests: NDArray[np.uint64]
    _carries_on: NDArray[np.bool_]
    """Whether each run seems to go on where the run before it stopped."""
    _found: Findings
    _edges: tuple[_Edges, _Edges] | None
    """Those of the first run and of the last, for the seams between parts."""
    _entries: ActionEntries
    _counts_from_zero: bool = True

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any], origins: Places | None = None) -> Self:
        """Audit a batch of numpy arrays. Without `origins`, `merge` numbers its runs and rows."""
        table = batch._table
        places = origins_of(table.index.offsets) if origins is None else origins
        checks = invalid_values, unknowns, extreme_values, faulty_cameras
        found = Findings(finding for check in checks for finding in check(table, places))
        edges = _edges(batch)
        carries_on = np.zeros(len(batch), bool)
        carries_on[1:] = edges.part(slice(-1)).lead_to(edges.first[1:])
        outer = (edges.part(slice(1)), edges.part(slice(-1, None))) if len(batch) else None
        return cls(
            Statistics.of(batch),
            places,
            _digests(batch),
            carries_on,
            found,
            outer,
            ActionEntries.of(batch),
            origins is None,
        )

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The audit of all the parts' runs. It does not depend on how they were divided."""
        statistics, origins = [], [NOWHERE]
        digests, carries_on = [np.zeros(0, np.uint64)], [np.zeros(0, bool)]
        found, before = Findings(), np.zeros(3, np.int64)
        edges: tuple[_Edges, _Edges] | None = None
        entries, relative = ActionEntries(), True
        for part in parts:
            relative = part._counts_from_zero
            shift = before * relative
            found.add(*(attrs.evolve(f, places=f.places + shift) for f in part._found))
            statistics.append(part.statistics)
            origins.append(part._origins + shift)
            digests.append(part._digests)
            entries = entries.then(part._entries)
            carries_on.append(part._carries_on.copy())
            if edges and part._edges:
                carries_on[-1][:1] = edges[1].lead_to(part._edges[0].first)
            if part._edges:
                edges = ((edges or part._edges)[0], part._edges[1])
            before[:2] += len(part._origins), part.statistics.lengths.sum()
        return cls(
            Statistics.merge(statistics),
            np.concatenate(origins),
            np.concatenate(digests),
            np.concatenate(carries_on),
            found,
            edges,
            entries,
            relative,
        )

    def findings(self) -> list[Finding]:
        """Everything that was found, errors first."""
        ends = later(self._origins, self.statistics.lengths - 1)
        # A run that gave up its last row had its flag on that row.
        ends[:-1] = later(ends[:-1], self._origins[1:, 1] - ends[:-1, 1] == 2)
        suspects = [
            ("terminations-at-one-length", *self._piled_up(), ends),
            ("timeout-carries-on", *self._carried_on(), ends),
            ("duplicate-episodes", *self._duplicates(), self._origins),
        ]
        whole = (
            Finding("warning", kind, message, places[runs])
            for kind, message, runs, places in suspects
            if runs.any()
        )
        return list(Findings([*self._found, *whole, *self._entries.findings()]))

    def _piled_up(self) -> tuple[str, NDArray[np.bool_]]:
        lengths, endings = self.statistics.lengths, self.statistics.endings
        terminated = endings == Ending.TERMINATED
        # Some terminations at the longest length are chance, if the time limit is marked as such.
        runs = piled_up(lengths, terminated)
        count, total, length = int(runs.sum()), int(terminated.sum()), lengths.max(initial=0)
        is_chance = count < total and (endings == Ending.TIMED_OUT).any()
        message = (
            f"{count:,} of the {total:,} terminations come after exactly {length:,} steps, and "
            "none later. That looks like a time limit, after which the value is not zero."
        )
        return message, runs & (not is_chance)

    def _carried_on(self) -> tuple[str, NDArray[np.bool_]]:
        followed = self.statistics.endings == Ending.TIMED_OUT
        followed[-1:] = False
        runs = followed & np.roll(self._carries_on, -1)
        message = "After a time-out the observations carry straight on, so there was no reset."
        # A random reset lands next to the last observation now and then.
        return message, runs & (runs.sum() >= followed.sum() / 4)

    def _duplicates(self) -> tuple[str, NDArray[np.bool_]]:
        runs = np.ones(len(self._digests), bool)
        runs[np.unique(self._digests, return_index=True)[1]] = False
        return "An episode has the same observations, actions and rewards as an earlier one.", runs


def _edges(batch: RunBatch[Any, Any, Any]) -> _Edges:
    starts, lasts = batch._table.index.firsts, batch._table.index.lasts
    specs = sorted(leaves(batch.env_spec._observation_leaves), key=lambda pair: str(pair[0]))
    numbers = [(path, leaf) for path, leaf in specs if leaf.kind != "Text" and leaf.low.size]
    # Pixels would drown any other observation.
    chosen = [(path, leaf) for path, leaf in numbers if not is_picture(leaf)] or numbers

    def flat(nest: Any, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        parts = []
        for path, leaf in chosen:
            stride = leaf.low.size // _PIXELS | 1 if is_picture(leaf) else 1
            parts.append(member(nest, path)[rows].reshape(-1, leaf.low.size)[:, ::stride])
        return np.concatenate([np.zeros((len(rows), 0)), *parts], 1)

    with np.errstate(all="ignore"):
        last = after = flat(batch.last_observations, np.arange(len(batch)))
        pace = np.zeros(len(batch))
        for back in range(_RECENT):
            before = flat(batch.observations, np.maximum(lasts - back, starts))
            pace, after = np.maximum(pace, np.linalg.norm(after - before, axis=1)), before
        return _Edges(flat(batch.observations, starts), last, pace)


def _digests(batch: RunBatch[Any, Any, Any]) -> NDArray[np.uint64]:
    arrays = [x for f, _, _, x in recorded_leaves(batch._table) if f.axis == "step"]
    digests = bytearray()
    for start, stop in itertools.pairwise(batch._table.index.offsets.tolist()):
        digest = hashlib.sha1(usedforsecurity=False)
        for x in arrays:
            rows = x[start:stop]
            text = x.dtype.kind in "UTO"
            digest.update(
                ascii(rows.tolist()).encode() if text else rows.ravel().view(np.uint8).data
            )
        digests += digest.digest()[:8]
    return np.frombuffer(digests, np.uint64)
