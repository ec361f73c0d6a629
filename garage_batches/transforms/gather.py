"""The one window gather: a row plus offsets, clipped to the row's own run, with a mask.

Positions are worked out on the host. Only the gathers run where the data is.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arrays import Array, Rows, device_of, put, to_device, zeros
from garage_batches.core.layout import join_leaves
from garage_batches.core.nest import EMPTY, Nest, map_leaves, same_leaves
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import RunSource


class Window(NamedTuple):
    """Positions on the step axis, each clipped to a run.

    Attributes:
        runs: The run of each position. It broadcasts against the others.
        rows: The nearest step of that run.
        overhang: The position less its row: negative before the run, and positive after it.
    """

    runs: NDArray[Any]
    rows: Rows
    overhang: NDArray[Any]


def ordered(source: Any, purpose: str) -> Any:
    """`source` as a source of runs. A segment gives its trajectories."""
    if isinstance(source, SegmentBatch):
        return source.to_trajectories()
    if not hasattr(source, "_read_rows"):
        why = ", whose steps have no order" if isinstance(source, TimeStepBatch) else ""
        raise TypeError(
            f"{purpose} needs runs of steps (a run batch, a segment or a Dataset), but got a "
            f"{type(source).__name__}{why}."
        )
    return source


def owner_table(counts: Rows) -> NDArray[Any]:
    """Each index of `counts`, repeated that many times, in the narrowest dtype that holds it."""
    return np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)


class Runs:
    """A source of runs, with a table that finds any step's run in constant time."""

    def __init__(self, source: RunSource) -> None:
        self.source = source
        self.env_spec = source.env_spec
        offsets = source._offsets
        self.firsts, self.lasts, self.lengths = offsets[:-1], offsets[1:] - 1, np.diff(offsets)
        self.num_steps: int = offsets.item(-1)
        self.run_of = owner_table(self.lengths)
        probe = self.firsts[:1]
        self.device = device_of(source._read_rows("rewards", probe))
        seen, last = (self.read(name, probe) for name in ("observations", "last_observations"))
        self._wider = None if same_leaves(self.widened(seen, last), seen) else last
        self._has_episode_infos = bool(self.read("episode_infos_by_episode", probe))

    def window(self, rows: Rows, offsets: Rows) -> Window:
        """The [rows, offsets] positions around each row, clipped to that row's run."""
        rows = rows[:, None]
        return self.clip(self.run_of.take(rows), rows + offsets)

    def clip(self, runs: NDArray[Any], positions: Rows) -> Window:
        """Clip positions to the given runs."""
        rows = np.minimum(positions, self.lasts.take(runs))
        np.maximum(rows, self.firsts.take(runs), out=rows)
        return Window(runs, rows, positions - rows)

    def placed(self, x: NDArray[Any]) -> Array:
        """A host array, moved to where the data is."""
        return x if self.device is None else to_device(x, self.device)

    def read(self, name: str, rows: Array) -> Nest:
        """New arrays with these rows of a field."""
        return self.source._read_rows(name, self.placed(rows))

    def observations(self, window: Window) -> Nest:
        """The observations in a window. What lies past a run's last step is its last one."""
        seen = self.read("observations", window.rows)
        if self._wider is not None:
            seen = self.widened(seen, self._wider)
        past = (window.overhang > 0).ravel().nonzero()[0]
        if len(past):
            runs = self.run_of.take(window.rows.take(past)).astype(np.int64)
            overwrite(seen, window, past, self.read("last_observations", runs))
        return seen

    def following(self, runs: NDArray[Any], rows: Rows) -> Nest:
        """What these steps of these runs led to."""
        positions = rows + 1
        past = positions > self.lasts.take(runs)
        return self.observations(Window(runs, positions - past, past))

    def episode_infos(self, runs: NDArray[Any], shape: tuple[int, ...]) -> Nest:
        """The infos of these runs, repeated to a leading shape."""
        if not self._has_episode_infos:
            return EMPTY
        return self.read("episode_infos_by_episode", np.broadcast_to(runs, shape).astype(np.int64))

    def widened(self, observations: Nest, others: Nest) -> Nest:
        """`observations` in dtypes that also hold the values of `others`."""

        def widen(leaf: Leaf, x: Array, other: Array) -> Array:
            if x.dtype == other.dtype:
                return x
            return join_leaves(leaf, x.reshape(-1), zeros((0,), other)).reshape(x.shape)

        return map_leaves(widen, self.env_spec._observation_leaves, observations, others)


def overwrite(nest: Nest, window: Window, slots: Rows, values: Nest = None) -> None:
    """Write `values`, or zeros, at these row-major slots of arrays gathered for a window."""
    if not len(slots):
        return
    values = map_leaves(lambda x: zeros((), x), nest) if values is None else values
    if window.rows.ndim == 1:
        map_leaves(lambda x, value: put(x, slots, value), nest, values)
        return
    mask = np.zeros(window.rows.shape, bool)
    mask.put(slots, True)
    map_leaves(lambda x, value: put(x, mask, value), nest, values)
