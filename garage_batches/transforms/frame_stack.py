"""Frame stacks that are the same when acting and when learning from stored runs."""

from typing import Any, Literal, TypeVar, overload

import attrs
import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import VectorEnv
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from garage_batches.batches.constructor import report_out_of_bounds
from garage_batches.batches.runs import RunBatch
from garage_batches.collect.wrappers import StackedEnv, StackedVectorEnv
from garage_batches.core.arguments import choose, positive, type_of
from garage_batches.core.arrays import (
    Array,
    Rows,
    merge_leading,
    ranges,
    take,
    take_rows,
    to_device,
    to_host,
)
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.errors import BatchError, place
from garage_batches.core.frames import join_frames, stacked_space
from garage_batches.core.layout import RowType, union
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.run_index import Window
from garage_batches.core.schema import Field, contents, trusted
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.table import Table, overwrite
from garage_batches.core.types import ActT, ArrayT, NestLike
from garage_batches.core.unknown import BOUNDARIES, require_known
from garage_batches.core.validate import Entry, find_arrays
from garage_batches.core.values import check_leaf


def axis_outermost(x: Array, axis: int | None) -> Array:
    """The same rows, stored so that `join_frames` on `axis` has nothing to move."""
    if axis is None or x.ndim < 3:
        return x
    axis = axis % (x.ndim - 1) + 1
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, axis, 1)), 1, axis)


def consecutive(x: Array, size: int, dtype: Any) -> Array:
    """[rows, size, ...], each row of `x` after those before it. The first `size - 1` are unset."""
    order = np.argsort(np.negative(x.strides[1:]), kind="stable") + 1
    stored = x.transpose(0, *order)
    frames = np.empty((len(x), size, *stored.shape[1:]), dtype)
    if len(x) >= size:
        frames[size - 1 :] = np.moveaxis(sliding_window_view(stored, size, 0), -1, 1)
    return frames.transpose(0, 1, *np.argsort(order) + 2)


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

    def space(self, space: spaces.Space[Any]) -> spaces.Space[Any]:
        """The gymnasium space of the stacks. With zero padding, its bounds widen to hold 0."""
        specs = leaf_specs(space, "observation_space")
        stacked: spaces.Space[Any] = stacked_space(
            specs, self.size, self.padding == "zero", self.axis
        )
        return stacked

    @overload
    def wrap(self, env: VectorEnv[Any, ActT, ArrayT]) -> VectorEnv[Any, ActT, ArrayT]: ...
    @overload
    def wrap(self, env: Env[Any, ActT]) -> Env[Any, ActT]: ...
    def wrap(self, env: Any) -> Any:
        """Wrap a single or vector environment, so that its observations are stacks."""
        axis = None if self.axis is None else int(self.axis)
        wrapper = StackedVectorEnv if isinstance(env, VectorEnv) else StackedEnv
        return wrapper(env, attrs.asdict(self) | {"axis": axis})

    def apply(self, batch: R, lookback: NestLike | None = None) -> R:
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
        require_known(batch.unknown, "A frame stack", BOUNDARIES)
        if batch._device is None:
            for name in ("observations", "last_observations"):
                fields[name] = map_leaves(lambda x: axis_outermost(x, self.axis), fields[name])
        table = trusted(type(batch), batch.env_spec, fields, batch.unknown)._table
        stacks = Stacks(table, self, None if lookback is None else self._checked(lookback, table))
        runs, ends = np.arange(len(batch)), table.index.lasts + 1
        fields["observations"] = self._at_every_step(table, stacks, fields["observations"])
        fields["last_observations"] = stacks.at(table, runs, ends)
        return trusted(type(batch), stacks.env_spec, fields, batch.unknown)

    def _at_every_step(self, table: Table, stacks: "Stacks", observations: Nest) -> Nest:
        index = table.index
        if table.device is not None or _has_agents(table):
            return stacks.at(table, *index.locate(np.arange(index.num_steps)))
        # Only a run's first steps reach outside it. Elsewhere a stack is one block of memory,
        # which numpy copies faster than it gathers the frames.
        heads = ranges(index.firsts, np.minimum(index.firsts + self.size - 1, index.lasts + 1))

        def fill(x: Array, gathered: Array) -> Array:
            joined = join_frames(consecutive(x, self.size, gathered.dtype), self.axis)
            joined[heads] = gathered
            return joined

        return map_leaves(fill, observations, stacks.at(table, *index.locate(heads)))

    def _join(self, frames: Nest) -> Nest:
        return map_leaves(lambda x: join_frames(x, self.axis), frames)

    def _checked(self, lookback: Any, table: Table) -> Nest:
        """A copy of `lookback` on the table's device, if the rows to be read fit the space."""
        if self.size == 1:
            return None
        space = stacked_space(
            table.env_spec._observation_leaves, self.size - 1, self.padding == "zero", None
        )
        lookback = copy_to_numpy(specs := leaf_specs(space), lookback, "lookback")
        entries: list[Entry] = []
        find_arrays(_LOOKBACK, specs, lookback, entries)
        count, unread = len(table.index), table.index.from_reset
        out_of_bounds = []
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
            if error := check_leaf(leaf, x, "lookback", path):
                out_of_bounds.append(error)
        report_out_of_bounds(out_of_bounds, strict=table.env_spec.strict_bounds)
        return map_leaves(lambda x: to_device(x, table.device), lookback)


class Stacks:
    """The frame stacks of a table's runs, gathered from observations that are each stored once.

    `lookback` has the observations' nest, in arrays of [runs, size - 1, ...] on the table's device.
    It holds the frames before each run, and is read for those that begin in mid-episode.

    Attributes:
        env_spec: The spec that the stacks fit.
    """

    def __init__(self, table: Table, frames: FrameStack, lookback: Nest = None) -> None:
        if not isinstance(frames, FrameStack):
            raise TypeError(f"frames must be like FrameStack(4), but is {frames!r:.80}.")
        self._frames, self._lookback = frames, lookback
        space = frames.space(table.env_spec.observation_space)
        self.env_spec = attrs.evolve(table.env_spec, observation_space=space)
        self._offsets = np.arange(1 - frames.size, 1)
        if lookback is None and frames.size > 1 and not table.index.from_reset.all():
            run = int(table.index.from_reset.argmin())
            raise BatchError(
                f"Run {run} begins in mid-episode (from_reset is false), so the frames before it "
                "are unknown, and padding belongs only before a reset. Give them to "
                "FrameStack.apply() as lookback, or keep only batch[batch.from_reset].",
                "from_reset",
                row=run,
            )

    @property
    def lookback(self) -> int:
        """How many of a run's first steps have stacks that need frames from before it."""
        return self._frames.size - 1

    def at(self, table: Table, runs: NDArray[Any], rows: Rows) -> Nest:
        """The stacks that end at these rows. One past a run's last is its final observation."""
        window = table.index.clip(runs[:, None], rows[:, None] + self._offsets)
        stacks = table.observations(window)
        before = (window.overhang < 0).ravel().nonzero()[0]
        if self._frames.padding == "zero":
            overwrite(stacks, window, before)
        if self._lookback is not None:
            owners = window.runs_at(before).astype(np.int64)
            resumed = ~table.index.from_reset[owners]
            slots = before[resumed]
            known = (owners[resumed] + 1) * (self._frames.size - 1) + window.overhang.take(slots)
            specs, parts = table.env_spec._observation_leaves, [stacks, self._lookback]
            stacks = map_leaves(RowType.cast, union(parts, "lookback", specs, leading=2), stacks)
            earlier = take_rows(map_leaves(merge_leading, self._lookback), known)
            overwrite(stacks, window, slots, earlier)
        if _has_agents(table):
            self._pad_lives(table, window, stacks)
        return self._frames._join(stacks)

    def _pad_lives(self, table: Table, window: Window, stacks: Nest) -> None:
        """Pad each agent's frames from before it joined, as `FrameStack.wrap` does."""
        infos, slots = table.steps["env_infos"], np.arange(self._frames.size)
        joined = to_host(take(infos["joined"], window.rows)).astype(bool)
        joined &= (window.overhang == 0)[..., None]
        finals = np.flatnonzero(window.overhang[:, -1] > 0)
        joined[finals, -1] = to_host(take(infos["next_joined"], window.rows[finals, -1]))
        for agent, frames in stacks.items():
            if (places := infos["index"].get(str(agent))) is None:
                continue
            own = joined[np.arange(len(joined)), :, to_host(take(places, window.rows[:, -1]))]
            firsts = (slots * own).max(1)
            rows, early = np.nonzero(slots < firsts[:, None])
            values = None
            if self._frames.padding == "repeat":
                values = take_rows(
                    map_leaves(merge_leading, frames), rows * len(slots) + firsts[rows]
                )
            overwrite(frames, window, rows * len(slots) + early, values)


def _has_agents(table: Table) -> bool:
    """Whether its steps are a `JointEnv`'s."""
    infos = table.steps["env_infos"]
    by_agent = (infos.get("index"), table.steps["observations"])
    flagged = "joined" in infos and "next_joined" in infos
    return flagged and all(isinstance(x, dict) for x in by_agent)
