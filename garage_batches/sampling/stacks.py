"""Frame stacks for chosen steps, gathered from observations that are each stored once."""

from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, merge_leading, take, to_host
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.sampling.window import Runs, Window, overwrite


class Frames(Protocol):
    """What the gather needs from a `FrameStack`."""

    @property
    def size(self) -> int:
        """The number of frames in a stack."""

    @property
    def padding(self) -> str:
        """What stands before a reset: "zero", or "repeat" for the first observation."""

    def space(self, space: Any) -> Any:
        """The space of stacks of observations from `space`."""

    def _join(self, frames: Nest) -> Nest:
        """Lay out arrays of [rows, size, ...], oldest frame first, as rows of that space."""


class Stacks:
    """The frame stacks of some runs. `env_spec` is the spec that they fit.

    `lookback` has the observations' nest, in arrays of [runs, size - 1, ...] that are where the
    runs are. It holds the frames before each run, and is read for those that begin in mid-episode.
    """

    def __init__(self, runs: Runs, frames: Frames, lookback: Nest = None) -> None:
        if not hasattr(frames, "space"):
            raise TypeError(f"frames must be like FrameStack(4), but is {frames!r:.80}.")
        self._runs, self._frames, self._lookback = runs, frames, lookback
        space = frames.space(runs.env_spec.observation_space)
        self.env_spec = attrs.evolve(runs.env_spec, observation_space=space)
        self._offsets = np.arange(1 - frames.size, 1)
        self._resumed = ~to_host(runs.read("from_reset", np.arange(len(runs.lengths))))
        if lookback is None and frames.size > 1 and self._resumed.any():
            run = int(self._resumed.argmax())
            raise BatchError(
                f"Run {run} begins in mid-episode (from_reset is false), so the frames before it "
                "are unknown, and padding belongs only before a reset. Give them to "
                "FrameStack.apply() as lookback, or keep only batch[batch.from_reset].",
                "from_reset",
                row=run,
            )

    def at(self, rows: Rows, *, following: bool = False) -> Nest:
        """The stack that each of these steps was taken from, or the one `following` it."""
        return self._gather(self._runs.window(rows, self._offsets + following))

    def around(self, runs: NDArray[Any], firsts: Rows, lasts: Rows) -> tuple[Nest, Nest]:
        """`at(firsts)` and `at(lasts, following=True)` in these runs, as halves of one gather."""
        positions = np.concatenate((firsts, lasts + 1))[:, None] + self._offsets
        both = self._gather(self._runs.clip(np.concatenate((runs, runs))[:, None], positions))
        half = len(runs)
        return map_leaves(lambda x: x[:half], both), map_leaves(lambda x: x[half:], both)

    def _gather(self, window: Window) -> Nest:
        stacks = self._runs.observations(window)
        before = (window.overhang < 0).ravel().nonzero()[0]
        if self._frames.padding == "zero":
            overwrite(stacks, window, before)
        if self._lookback is not None:
            runs = window.runs.take(before // self._frames.size).astype(np.int64)
            resumed = self._resumed[runs]
            slots = before[resumed]
            known = (runs[resumed] + 1) * (self._frames.size - 1) + window.overhang.take(slots)
            stacks = self._runs.widened(stacks, self._lookback)
            earlier = map_leaves(lambda x: take(merge_leading(x), known), self._lookback)
            overwrite(stacks, window, slots, earlier)
        return self._frames._join(stacks)
