"""The run index: where each run lies in a table's columns, and how it begins and ends.

It is always on the host. A *row* is a position in the columns. A *step number* counts through the
index's runs in order. They are the same unless the index is a subset.
"""

import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, ranges
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT

MISSING_FINAL = "last_observation_missing"
"""The episode info that is true where a run's final observation is only its last one repeated."""


class Ending(enum.IntEnum):
    """How a run ends. Each ending stops a backward sum, and only termination zeroes the bootstrap.

    Only a file has the last two, and its reader settles them before it makes a batch.
    """

    CUT = 0
    TERMINATED = 1
    TIMED_OUT = 2
    COMPLETE = 3
    """The episode ended, for a reason that is not given."""
    UNKNOWN = 4
    """The episode ended, or the recording stopped."""


_TERMINATED = np.int8(Ending.TERMINATED)  # which numpy compares much faster than an enum's member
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
        missing_finals: Whether its final observation is a stand-in.
    """

    firsts: Rows
    lengths: Rows
    run_rows: Rows
    endings: NDArray[np.int8]
    from_reset: NDArray[np.bool_]
    missing_finals: NDArray[np.bool_]

    @classmethod
    def end_to_end(
        cls,
        lengths: NDArray[Any],
        endings: NDArray[Any],
        from_reset: NDArray[np.bool_] | None = None,
        missing_finals: NDArray[np.bool_] | None = None,
    ) -> Self:
        """Runs that fill their columns in order. By default each is from a reset, and whole."""
        count = len(lengths)
        return cls(
            offsets_of(lengths)[:-1],
            np.asarray(lengths, np.int64),
            np.arange(count, dtype=np.int64),
            np.asarray(endings, np.int8),
            np.ones(count, bool) if from_reset is None else from_reset,
            np.zeros(count, bool) if missing_finals is None else missing_finals,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, runs: slice | NDArray[Any]) -> Self:
        """Some of the runs, by slice, indices or mask, over the same columns."""
        return type(self)(*(x[runs] for x in attrs.astuple(self, recurse=False)))

    def trimmed(self, heads: Any, tails: Any) -> Self:
        """The same runs less so many first and last steps, which may leave some with none."""
        if not (np.any(heads) or np.any(tails)):
            return self
        lengths = np.maximum(self.lengths - heads - tails, 0)
        return attrs.evolve(self, firsts=self.firsts + heads, lengths=lengths)

    @functools.cached_property
    def unknown_futures(self) -> NDArray[np.bool_]:
        """Where a run's last step is no transition: it needs a bootstrap, and has a stand-in."""
        unknown: NDArray[np.bool_] = self.missing_finals & (self.endings != _TERMINATED)
        return unknown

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
        for ending, step_type in ((Ending.TERMINATED, TERMINAL), (Ending.TIMED_OUT, TIMEOUT)):
            types[self.offsets[1:][self.endings == ending] - 1] = step_type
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
