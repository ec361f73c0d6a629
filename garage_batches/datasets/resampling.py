"""The view at a lower rate, each of whose steps merges consecutive steps of a run."""

import functools
import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import attrs
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, Rows, offsets_of, ranges, take
from garage_batches.core.columns import (
    Column,
    as_rows,
    is_encoded,
    is_remote,
    origin,
    prefetch,
    stored_forms,
)
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import FrozenDict, map_leaves, map_with_paths
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.core.table import Table
from garage_batches.core.unknown import BOUNDARIES, require_known
from garage_batches.datasets.edits import run_columns
from garage_batches.store.metadata import Metadata
from garage_batches.transforms.members import with_members

Merge = Literal["first", "last", "sum"]

# The infos that say when a step began. The others say how it turned out.
_CLOCKS = ("timestamp", "frame_index", "index")
_MOST_REMEMBERED = 1 << 16


def checked_rates(metadata: Metadata, fps: Any) -> tuple[float, float]:
    """The rate that the metadata states, and the new one as a plain number."""
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not 0 < float(fps) < math.inf:
        raise ValueError(f"fps must be a number above 0, but is {fps!r:.60}.")
    old: Any = metadata.get("fps")
    if type(old) not in (int, float) or old <= 0:
        raise ValueError(
            "Resampling needs the present steps a second, which the metadata does not state. "
            "Give them first, as in with_metadata(fps=30)."
        )
    new = int(fps) if isinstance(fps, numbers.Integral) else float(fps)
    if new > old:
        raise ValueError(
            f"Resampling merges steps and invents none, so {new:g} steps a second cannot be made "
            f"from {old:g}."
        )
    return old, new


def resampled(old_fps: float, fps: float, actions: Merge, table: Table) -> Table:
    """Step k of a run merges the steps that begin from k / fps until (k + 1) / fps."""
    if fps == old_fps:
        return table
    require_known(table.index.unknown, "resample()", BOUNDARIES)
    groups = _Groups(table.index, Fraction(min(old_fps / fps, 2**31)).limit_denominator(10**6))
    first, last = (functools.partial(_Chosen, groups, x) for x in (groups.firsts, groups.lasts))
    summed, old = functools.partial(_Summed, groups), table.steps
    merges: dict[str, Any] = {"first": first, "last": last, "sum": summed}
    merges = {"actions": merges[actions], "rewards": summed}
    steps = {
        name: nest if nest is None else map_leaves(merges.get(name, first), nest)
        for name, nest in old.items()
    }
    steps["env_infos"] = FrozenDict(
        {
            key: map_leaves(first if key.removeprefix("_") in _CLOCKS else last, nest)
            for key, nest in old["env_infos"].items()
        }
    )
    steps["step_types"] = _StepTypes(groups.index, old["step_types"].dtype)

    spec, index = table.env_spec, groups.index
    limit = spec.max_episode_length and groups.count(spec.max_episode_length)
    space = spec.action_space
    if actions == "sum":
        box = functools.partial(_summed_box, math.ceil(groups.ratio))
        space = with_members(space, map_with_paths(box, spec._action_leaves))
    # The placeholder for a missing final observation is the last observation that is left.
    runs = run_columns(table, index, index.missing_finals, groups.firsts(index.lasts))
    spec = attrs.evolve(spec, action_space=space, max_episode_length=limit)
    return Table(spec, index, steps, runs)


class _Groups:
    """Which old rows each new row merges. They are worked out when asked for, and take no memory.

    Attributes:
        ratio: The old steps in a new one, on average.
        index: That of the new rows.
    """

    def __init__(self, old: RunIndex, ratio: Fraction) -> None:
        self._old, self.ratio = old, ratio
        self._last: tuple[object, Any] = (None, None)
        lengths = self.count(old.lengths)
        self.index = attrs.evolve(
            old, firsts=offsets_of(lengths)[:-1], lengths=lengths, run_rows=np.arange(len(old))
        )

    def count(self, lengths: Any) -> Any:
        """The new length of runs of these lengths."""
        return (lengths - 1) * self.ratio.denominator // self.ratio.numerator + 1

    def firsts(self, rows: Rows) -> Rows:
        """The first old row of each new one."""
        return self._bounds(rows)[0]

    def lasts(self, rows: Rows) -> Rows:
        """The last."""
        return self._bounds(rows)[1] - 1

    def all(self, rows: Rows) -> Rows:
        """Every old row of these, in order."""
        return ranges(*self._bounds(rows))

    def _bounds(self, rows: Rows) -> tuple[Rows, Rows]:
        """The starts and the stops. Samplers ask for one leaf after another."""
        known, bounds = self._last
        if (key := (rows.dtype, rows.tobytes())) != known:
            runs = self.index.lasts.searchsorted(rows)
            steps = rows - self.index.firsts[runs] + [[0], [1]]
            old_steps = -(-steps * self.ratio.numerator // self.ratio.denominator)
            bounds = tuple(self._old.firsts[runs] + np.minimum(old_steps, self._old.lengths[runs]))
            self._last = (key, bounds) if len(rows) <= _MOST_REMEMBERED else (None, None)
        return bounds  # type: ignore[no-any-return]


class _Chosen(Column):
    """One old row for each new one."""

    any_order = True

    def __init__(self, groups: _Groups, choose: Callable[[Rows], Rows], column: Any) -> None:
        self.shape, self.dtype = (groups.index.num_steps, *column.shape[1:]), column.dtype
        self._choose, self._column = choose, column
        self.encoded, self.remote = is_encoded(column), is_remote(column)

    def gather(self, rows: Rows) -> NDArray[Any]:
        return take(self._column, self._choose(rows))  # type: ignore[no-any-return]

    def prefetch(self, rows: slice | Rows) -> None:
        prefetch(self._column, self._choose(as_rows(rows)))

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        return stored_forms(self._column, self._choose(rows))

    def origin(self, rows: Rows) -> tuple[Array, Rows]:
        return origin(self._column, self._choose(rows))


class _Summed(_Chosen):
    """The sum of the old rows of each new one."""

    def __init__(self, groups: _Groups, column: Any) -> None:
        super().__init__(groups, groups.all, column)
        self._groups, self.dtype, self.encoded = groups, _dtype_of_sum(column.dtype), False

    def gather(self, rows: Rows) -> NDArray[Any]:
        offsets = offsets_of(self._groups.lasts(rows) - self._groups.firsts(rows) + 1)
        wide = np.float64 if self.dtype.kind == "f" else np.int64
        sums = np.add.reduceat(super().gather(rows), offsets[:-1], dtype=wide)
        return sums.astype(self.dtype, copy=False)

    stored_forms, origin = Column.stored_forms, Column.origin


class _StepTypes(Column):
    """`RunIndex.step_types`, of runs that lie end to end, for the rows that are asked for."""

    any_order = True

    def __init__(self, index: RunIndex, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self._index = (index.num_steps,), dtype, index
        self._ends = np.select(
            [index.endings == Ending.TERMINATED, index.ended], [TERMINAL, TIMEOUT]
        )

    def gather(self, rows: Rows) -> NDArray[Any]:
        index = self._index
        runs = index.lasts.searchsorted(rows)
        starts = np.where((rows == index.firsts[runs]) & index.from_reset[runs], FIRST, MID)
        ends = self._ends[runs] * (rows == index.lasts[runs])
        return np.where(ends, ends, starts).astype(self.dtype)


def _dtype_of_sum(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64)


def _summed_box(most: int, path: KeyPath, leaf: Leaf) -> spaces.Box:
    """The space of the sums of 1 to `most` actions."""
    if leaf.kind != "Box":
        raise ValueError(
            f"{place('actions', path)} is in a {leaf.kind} space, whose values cannot be summed. "
            "Take the 'first' or the 'last' of the merged actions."
        )
    dtype = _dtype_of_sum(leaf.dtype)
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)

    def bound(x: NDArray[Any], extreme: Any) -> NDArray[Any]:
        exact = x.ravel().astype(object)  # in Python's numbers, which do not wrap
        clipped = extreme(exact, exact * most).clip(limits.min, limits.max).astype(dtype)
        return np.where(np.isinf(x), x.astype(dtype), clipped.reshape(x.shape))

    low, high = bound(leaf.low, np.minimum), bound(leaf.high, np.maximum)
    return spaces.Box(low, high, leaf.shape, dtype.type)
