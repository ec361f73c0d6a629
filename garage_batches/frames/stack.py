"""One description of a frame stack, for the space, the environment and stored runs."""

from typing import Any, Literal, TypeVar

import attrs
import numpy as np
from gymnasium.vector import VectorEnv

from garage_batches.batches.construction import report_strays
from garage_batches.batches.runs import RunBatch
from garage_batches.core.arguments import choose, positive, type_of
from garage_batches.core.arrays import Array, is_tensor, ranges, to_host
from garage_batches.core.checks import Entry, find_arrays
from garage_batches.core.converting import copy_to_numpy
from garage_batches.core.errors import BatchError, place
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import Field, contents, trusted
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.values import check_leaf
from garage_batches.frames.layout import axis_outermost, consecutive, join_frames, stacked_space
from garage_batches.frames.wrappers import StackedEnv, StackedVectorEnv
from garage_batches.sampling.stacks import Stacks
from garage_batches.sampling.window import Runs

R = TypeVar("R", bound=RunBatch[Any, Any, Any])

_LOOKBACK = Field("lookback", "lookback", "run", "observation")


@attrs.frozen
class FrameStack:
    """The latest `size` observations, oldest first. Each array of a Dict or Tuple is stacked alone.

    Attributes:
        size: The number of frames.
        padding: What stands before a reset: "zero", or "repeat" for the first observation.
        axis: None adds a leading axis. An integer concatenates on that axis of an observation,
            where a scalar counts as a vector of one.
    """

    size: int
    padding: Literal["zero", "repeat"] = "zero"
    axis: int | None = None

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "size", positive("size", self.size))
        choose("padding", self.padding, "zero", "repeat")
        if isinstance(self.axis, bool) or not isinstance(self.axis, int | np.integer | None):
            raise TypeError(f"axis must be an integer or None, but is {self.axis!r}.")

    def space(self, space: Any) -> Any:
        """The gymnasium space of the stacks. With zero padding, its bounds widen to hold 0."""
        specs = leaf_specs(space, "observation_space")
        return stacked_space(specs, self.size, self.padding == "zero", self.axis)

    def wrap(self, env: Any) -> Any:
        """Wrap a single or vector environment, so that its observations are stacks."""
        return (StackedVectorEnv if isinstance(env, VectorEnv) else StackedEnv)(env, self)

    def apply(self, batch: R, lookback: Any = None) -> R:
        """The same runs with stacks as observations: those that `wrap` would have given.

        Args:
            batch: A `TrajectoryBatch` or `EpisodeBatch` of single frames, in numpy or torch.
            lookback: The frames before each run, oldest first, nested as the observations are in
                arrays of [runs, size - 1, ...]. Needed if a run begins in mid-episode, and read
                only for such runs.
        """
        if not isinstance(batch, RunBatch):
            raise TypeError(
                f"apply() needs a TrajectoryBatch or an EpisodeBatch, not a "
                f"{type_of(batch)}. A segment has to_trajectories()."
            )
        fields = contents(batch)
        if not is_tensor(batch.rewards):
            for name in ("observations", "last_observations"):
                fields[name] = map_leaves(lambda x: axis_outermost(x, self.axis), fields[name])
        runs = Runs(trusted(type(batch), batch.env_spec, fields))
        stacks = Stacks(runs, self, None if lookback is None else self._checked(lookback, runs))
        fields["observations"] = self._at_every_step(runs, stacks, fields["observations"])
        fields["last_observations"] = stacks.at(runs.lasts, following=True)
        return trusted(type(batch), stacks.env_spec, fields)

    def _at_every_step(self, runs: Runs, stacks: Stacks, observations: Nest) -> Nest:
        if runs.device is not None:
            return stacks.at(np.arange(runs.num_steps))
        # Only a run's first steps reach outside it. Elsewhere a stack is one block of memory,
        # which numpy copies faster than it gathers the frames.
        heads = ranges(runs.firsts, np.minimum(runs.firsts + self.size - 1, runs.lasts + 1))

        def fill(x: Array, gathered: Array) -> Array:
            joined = join_frames(consecutive(x, self.size, gathered.dtype), self.axis)
            joined[heads] = gathered
            return joined

        return map_leaves(fill, observations, stacks.at(heads))

    def _join(self, frames: Nest) -> Nest:
        return map_leaves(lambda x: join_frames(x, self.axis), frames)

    def _checked(self, lookback: Any, runs: Runs) -> Nest:
        """A copy of `lookback`, where the runs are, if the rows that will be read fit the space."""
        if self.size == 1:
            return None
        space = stacked_space(
            runs.env_spec._observation_leaves, self.size - 1, self.padding == "zero", None
        )
        lookback = copy_to_numpy(specs := leaf_specs(space), lookback, "lookback")
        entries: list[Entry] = []
        find_arrays(_LOOKBACK, specs, lookback, entries)
        count = len(runs.lengths)
        unread = to_host(runs.read("from_reset", np.arange(count)))
        strays = []
        for _, path, leaf, x in entries:
            assert leaf is not None
            if x.shape != (count, *leaf.shape):
                raise BatchError(
                    f"{place('lookback', path)} has shape {x.shape}, but must hold {self.size - 1} "
                    f"frames for each of the {count} runs: {(count, *leaf.shape)}.",
                    "lookback",
                    path,
                )
            if x.dtype.kind in leaf.dtype_kinds:  # whatever the unread rows hold, they pass
                fitting = np.clip(np.zeros_like(leaf.low), leaf.low, leaf.high)
                x = np.where(unread.reshape(-1, *[1] * len(leaf.shape)), fitting, x)
            if stray := check_leaf(leaf, x, "lookback", path):
                strays.append(stray)
        if strays and runs.env_spec.strict_bounds:
            raise strays[0]
        report_strays(strays)
        return map_leaves(runs.placed, lookback)
