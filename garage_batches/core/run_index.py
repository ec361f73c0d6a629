"""The run index: where each run lies in a table's columns, and how it begins and ends.

It is always on the host. A *row* is a position in the columns. A *step number* counts through the
index's runs in order. They are the same unless the index is a subset.
"""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, ranges
from garage_batches.core.errors import BatchError
from garage_batches.core.messages import Message
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.core.unknown import Flag, Flags, Unknown, names_in

MISSING_FINAL = "last_observation_missing"
"""The episode info that is true where a run's final observation is only a placeholder."""


class Ending(enum.IntEnum):
    """How a run ends. Each ending stops a backward sum, and only termination zeroes the bootstrap.

    The last two are unknown. Their placeholder step types are those of a time-out and of a cut.
    """

    CUT = 0
    TERMINATED = 1
    TIMED_OUT = 2
    COMPLETE = 3
    """The episode ended, for a reason that is not given."""
    UNKNOWN = 4
    """The episode ended, or the recording stopped."""


ENDING_OF_NAME = {"cut": Ending.CUT, "terminated": Ending.TERMINATED, "timeout": Ending.TIMED_OUT}
"""The endings that a caller may state."""

_TERMINATED = np.int8(Ending.TERMINATED)  # which numpy compares much faster than an enum's member
_BOOTSTRAPS = np.isin(np.arange(len(Ending)), (Ending.CUT, Ending.TIMED_OUT))
_FLAGS_OF_ENDING = np.array([0, 0, 0, Flag.ENDING | Flag.ENDED, Flag.ENDING], np.int32)
_ENDING_OF_STEP_TYPE = np.array([Ending.CUT] * 2 + [Ending.TERMINATED, Ending.TIMED_OUT], np.int8)


def endings_of(step_types: NDArray[Any]) -> NDArray[np.int8]:
    """The endings of runs whose last steps have these types."""
    return _ENDING_OF_STEP_TYPE.take(step_types.astype(np.intp))


class Window(NamedTuple):
    """Positions in the step columns, each clipped to a run.

    Attributes:
        runs: [B], or [B, 1] for positions of [B, K]: the run of each.
        rows: The nearest row of that run.
        overhang: The position less its row: negative before the run, and positive after it.
    """

    runs: NDArray[Any]
    rows: Rows
    overhang: NDArray[Any]

    def runs_at(self, slots: Rows) -> NDArray[Any]:
        """The run of each of these positions, counted in row-major order."""
        return self.runs.take(slots // self.rows.shape[1] if self.rows.ndim > 1 else slots)


@attrs.frozen(slots=False, eq=False)
class RunIndex:
    """R runs. Each attribute has a value for each.

    Attributes:
        firsts: The row of its first step, in the step columns.
        lengths: Its number of steps, which are in consecutive rows.
        run_rows: Its row in the run columns.
        endings: Its `Ending`.
        from_reset: Whether it began at a reset.
        missing_finals: Whether its final observation is a placeholder.
        flags: Its `Flag` bits, but for those that `endings` implies. None if no run has any.
    """

    firsts: Rows
    lengths: Rows
    run_rows: Rows
    endings: NDArray[np.int8]
    from_reset: NDArray[np.bool_]
    missing_finals: NDArray[np.bool_]
    flags: Flags | None = None

    @classmethod
    def end_to_end(
        cls,
        lengths: NDArray[Any],
        endings: NDArray[Any],
        from_reset: NDArray[np.bool_] | None = None,
        missing_finals: NDArray[np.bool_] | None = None,
        flags: Flags | None = None,
    ) -> Self:
        """Runs that fill their columns in order. By default each is from a reset, and whole.

        `flags` may be `stored_flags`, and then says which `endings` are placeholders.
        """
        count = len(lengths)
        if flags is not None:
            flags = flags.astype(np.int32)
            unknown = np.where(flags & Flag.ENDED, Ending.COMPLETE, Ending.UNKNOWN)
            endings = np.where(flags & Flag.ENDING, unknown, endings)
            flags &= ~(Flag.ENDING | Flag.ENDED)
            flags = flags if flags.any() else None
        return cls(
            offsets_of(lengths)[:-1],
            np.asarray(lengths, np.int64),
            np.arange(count, dtype=np.int64),
            np.asarray(endings, np.int8),
            np.ones(count, bool) if from_reset is None else from_reset,
            np.zeros(count, bool) if missing_finals is None else missing_finals,
            flags,
        )

    @classmethod
    def join(cls, indexes: Sequence["RunIndex"]) -> Self:
        """The runs of several indexes, end to end."""
        per_run: Any = (
            (x.lengths, x.endings, x.from_reset, x.missing_finals, x.all_flags()) for x in indexes
        )
        return cls.end_to_end(*map(np.concatenate, zip(*per_run, strict=True)))

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, runs: slice | NDArray[Any]) -> Self:
        """Some of the runs, by slice, indices or mask, over the same columns."""
        columns: Any = (x if x is None else x[runs] for x in attrs.astuple(self, recurse=False))
        return type(self)(*columns)

    def trimmed(self, heads: Any, tails: Any) -> Self:
        """The same runs less so many first and last steps, which may leave some with none."""
        if not (np.any(heads) or np.any(tails)):
            return self
        lengths = np.maximum(self.lengths - heads - tails, 0)
        return attrs.evolve(self, firsts=self.firsts + heads, lengths=lengths)

    @property
    def ended(self) -> NDArray[np.bool_]:
        """Where a run is known to reach the end of its episode."""
        ended: NDArray[np.bool_] = (self.endings != Ending.CUT) & (self.endings != Ending.UNKNOWN)
        return ended

    @functools.cached_property
    def cannot_bootstrap(self) -> NDArray[np.bool_]:
        """Where a run's last step is no transition: it was cut or timed out, with no final."""
        cannot: NDArray[np.bool_] = self.missing_finals & _BOOTSTRAPS.take(self.endings)
        return cannot

    def all_flags(self) -> Flags:
        """`flags`, with those of unknown endings."""
        flags = _FLAGS_OF_ENDING.take(self.endings)
        return flags if self.flags is None else flags | self.flags

    def stored_flags(self) -> Flags | None:
        """What a batch of these runs has in its `FLAGS_FIELD`."""
        flags = self.all_flags()
        return flags if flags.any() else None

    def with_flags(self, flags: int | NDArray[Any]) -> Self:
        """The same runs with these bits set too."""
        old = np.zeros(len(self), np.int32) if self.flags is None else self.flags
        return attrs.evolve(self, flags=(old | flags).astype(np.int32))

    def has(self, flag: int) -> NDArray[np.bool_]:
        """Where a run has any of these bits among its `flags`."""
        return np.zeros(len(self), bool) if self.flags is None else self.flags & flag != 0

    def without(self, flag: int | NDArray[Any]) -> Self:
        """The same runs with these bits cleared."""
        if self.flags is None:
            return self
        return attrs.evolve(self, flags=(self.flags & ~flag).astype(np.int32))

    def with_endings(self, endings: NDArray[Any]) -> Self:
        """The same runs with these endings, of which the unknown ones stay so."""
        if (lost := self.has(Flag.DROPPED) & (endings == Ending.TERMINATED)).any():
            raise BatchError(
                Message(
                    f"Run {lost.argmax()} cannot be said to terminate, since $missing_final has "
                    "removed its last step. Open its source again, with unknown_ending= or "
                    "max_episode_length= beside missing_final=, which then keeps a terminal step.",
                    missing_final="drop",
                ),
                "endings",
                row=int(lost.argmax()),
            )
        settled = self.without(Flag.DROPPED * (endings < Ending.COMPLETE))
        return attrs.evolve(settled, endings=endings.astype(np.int8))

    @functools.cached_property
    def unknown_bits(self) -> Flags:
        """For each run, the `Flag` of each thing that is unknown about it."""
        bits = self.all_flags()
        bits[self.missing_finals & (self.endings != _TERMINATED)] |= Flag.FINAL
        bits[self.has(Flag.UNFLAGGED)] |= Flag.ENDING | Flag.FINAL
        return bits

    @functools.cached_property
    def unknown(self) -> Unknown:
        """What is unknown about any of the runs."""
        return names_in(self.unknown_bits)

    @functools.cached_property
    def lasts(self) -> Rows:
        """The row of each run's last step."""
        return self.firsts + self.lengths - 1

    @functools.cached_property
    def offsets(self) -> Rows:
        """The number of each run's first step, then the number of steps."""
        return offsets_of(self.lengths)

    @functools.cached_property
    def num_steps(self) -> int:
        """The number of steps."""
        return int(self.offsets[-1])

    @functools.cached_property
    def run_of_step(self) -> NDArray[Any]:
        """The run of each step, in the narrowest dtype that holds it."""
        return owners(self.lengths)

    @functools.cached_property
    def _shifts(self) -> Rows | None:
        shifts = self.firsts - self.offsets[:-1]
        return shifts if shifts.any() else None

    def locate(self, steps: Rows) -> tuple[NDArray[Any], Rows]:
        """The run and the row of each step number, in constant time."""
        runs = self.run_of_step.take(steps)
        return runs, steps if self._shifts is None else steps + self._shifts.take(runs)

    def search(self, steps: Rows) -> tuple[Rows, Rows]:
        """As `locate`, by binary search. It builds no table, so it suits an index used once."""
        runs = self.offsets[1:].searchsorted(steps, "right")
        return runs, steps + self.firsts[runs] - self.offsets[runs]

    def clip(self, runs: NDArray[Any], positions: Rows) -> Window:
        """The window of these positions, which are rows plus offsets, within the given runs."""
        rows = np.minimum(positions, self.lasts.take(runs))
        np.maximum(rows, self.firsts.take(runs), out=rows)
        return Window(runs, rows, positions - rows)

    def rows(self) -> slice | Rows:
        """The row of every step, in order: a slice if they are consecutive."""
        if len(self) and np.array_equal(self.firsts[1:], self.lasts[:-1] + 1):
            return slice(int(self.firsts[0]), int(self.lasts[-1]) + 1)
        return ranges(self.firsts, self.lasts + 1)

    def step_types(self) -> NDArray[np.int8]:
        """The type of every step, as the runs' beginnings and endings imply it."""
        types = np.full(self.num_steps, MID, np.int8)
        types[self.offsets[:-1][self.from_reset]] = FIRST
        lasts = self.offsets[1:] - 1
        types[lasts[self.ended]] = TIMEOUT
        types[lasts[self.endings == _TERMINATED]] = TERMINAL
        return types

    def spans(self, steps: int) -> Iterator[slice]:
        """Slices of runs, each of one run or at most so many steps. No runs give an empty one."""
        start = 0
        while True:
            stop = int(np.searchsorted(self.offsets, self.offsets[start] + steps, "right")) - 1
            stop = min(max(stop, start + 1), len(self))
            yield slice(start, stop)
            if (start := stop) == len(self):
                return


def owners(counts: Rows) -> NDArray[Any]:
    """Each index of `counts`, repeated that many times, in the narrowest dtype that holds it."""
    return np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
