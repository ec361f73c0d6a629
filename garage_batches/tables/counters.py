"""A table's episode ids and step counters: the order of its rows, and where episodes end."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, ranges, take
from garage_batches.core.columns import NO_ROWS
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.nodes import Take
from garage_batches.tables.columns import id_changes, merged, size_of
from garage_batches.tables.errors import refusal, wrong_size


class Counters(NamedTuple):
    """What the ids and step numbers of a table say.

    Attributes:
        lasts: The rows after which the id changes or the counter starts again.
        returns: The rows after which an id stops, only to come back, if it may have gone on there.
        steps: The step numbers, if they count by one.
        start: The number of the step after a reset, or None if the counter runs on across resets.
        is_sorted: Whether the rows were put in another order than the file's.
    """

    lasts: Rows = NO_ROWS
    returns: Rows = NO_ROWS
    steps: NDArray[Any] | None = None
    start: int | None = None
    is_sorted: bool = False

    @property
    def breaks(self) -> Rows:
        """`lasts`, and the rows after which the counter skips."""
        if self.steps is None:
            return self.lasts
        return merged(self.lasts, np.flatnonzero(np.diff(self.steps) != 1))

    def numbers(self, lengths: Rows, only_at_breaks: bool) -> NDArray[Any] | None:
        """The step numbers of these runs, from 0 at a reset.

        With `only_at_breaks`, a run that the counter runs on into is numbered from 0 too.
        """
        if self.steps is None:
            return None
        firsts = offsets_of(lengths)[:-1]
        zeros = self.steps[firsts]
        if self.start is not None:
            counted = np.isin(firsts - 1, np.append(self.breaks, -1)) | (not only_at_breaks)
            zeros = np.where(counted, self.start, zeros)
        numbers: NDArray[Any] = self.steps - zeros.repeat(lengths)
        return numbers


def read_counters(columns: dict[str, Nest], rows: int) -> Counters:
    """Use up `episode`. If episodes are mixed, as in a vector environment's log, sort `columns`.

    They are sorted only if step numbers or next observations can show which rows belong together.
    """
    ids = _of_length(columns.pop("episode", None), "episode", rows)
    counter = _of_length(columns.get("step"), "step", rows)
    lasts = NO_ROWS if ids is None else id_changes(ids)
    steps, restarts, start = None, NO_ROWS, None
    if counter is not None:
        found = take(counter, slice(0, size_of(counter, "step"))).reshape(-1)
        steps = np.ma.filled(found.astype(np.float64), np.nan)
        restarts = np.flatnonzero(np.diff(steps) <= 0)
        if (np.diff(steps) < 0).any() and steps.min() in (0, 1):
            start = int(steps.min())
    returns, order = NO_ROWS, None
    if ids is not None and rows:
        firsts = np.append(0, lasts + 1)
        _, codes = np.unique(take(ids, firsts).reshape(-1), return_inverse=True)
        _, from_end = np.unique(codes[::-1], return_index=True)
        returns = np.delete(np.append(lasts, rows - 1), len(codes) - 1 - from_end)
        can_sort = steps is not None or "next_observations" in columns
        if can_sort and (len(returns) or not np.isin(restarts, lasts).all()):
            order, lasts = _by_episode(codes.repeat(np.diff(firsts, append=rows)), steps)
            steps, restarts, returns = None if steps is None else steps[order], NO_ROWS, NO_ROWS
    if is_sorted := order is not None and bool((np.diff(order) != 1).any()):
        columns |= map_leaves(
            lambda x: Take(x, order) if x.shape[:1] == (rows,) else x, dict(columns)
        )
    lasts = merged(lasts, restarts)
    if steps is not None:
        strides = np.delete(np.diff(steps), lasts)
        by_one = np.isfinite(steps).all() and (not len(strides) or np.median(strides) < 2)
        steps = steps if by_one and (steps % 1 == 0).all() else None
    return Counters(lasts, returns, steps, start, is_sorted)


def _by_episode(ids: Rows, steps: NDArray[Any] | None) -> tuple[Rows, Rows]:
    """The rows of each episode in turn, and where each but the last ends in that order."""
    order = np.argsort(ids, kind="stable")
    is_last = np.diff(ids[order]) != 0
    if steps is not None:
        by_step = np.lexsort((steps, ids))
        if (is_last | (np.diff(steps[by_step]) > 0)).all():
            order = by_step
        else:  # an id is used again, for an episode whose steps count from the start
            is_last |= np.diff(steps[order]) <= 0
    bounds = np.concatenate([[0], np.flatnonzero(is_last) + 1, [len(ids)]])
    turn = np.argsort(np.minimum.reduceat(order, bounds[:-1]))
    return order[ranges(bounds[turn], bounds[turn + 1])], np.cumsum(np.diff(bounds)[turn])[:-1] - 1


def _of_length(column: Nest, name: str, rows: int) -> Nest:
    if column is None:
        return None
    if isinstance(column, dict) or column.shape[1:] not in ((), (1,)) or column.dtype.kind in "OV":
        raise StorageError(f"{name} must hold one number or text in each row.")
    if column.shape[:1] != (rows,):
        raise refusal(wrong_size(name, (), rows, (*column.shape, 0)[0]))
    return column
