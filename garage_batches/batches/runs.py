"""Runs of consecutive steps, end to end on one axis: whole episodes, or any trajectories."""

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing, lists
from garage_batches.batches.base import Batch
from garage_batches.batches.edits import with_infos
from garage_batches.batches.fields import batch_type, derived
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core import arrays
from garage_batches.core.arrays import Array, Rows, take, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, DataWarning, KeyPath, place, warn
from garage_batches.core.layout import join_arrays
from garage_batches.core.nest import Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.ownership import freeze
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex, endings_of
from garage_batches.core.schema import (
    BITS,
    FLAG,
    LENGTH,
    REQUIRED,
    contents,
    declare,
    schema,
    stored,
    trusted,
)
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import FIRST, MID, TERMINAL, StepType
from garage_batches.core.table import RunSource, Table, missing_finals
from garage_batches.core.types import (
    ActT,
    ArrayT,
    Device,
    FloatDtype,
    Infos,
    NestLike,
    ObsT,
    Tensor,
)
from garage_batches.core.unknown import (
    BOUNDARIES,
    ENDINGS,
    FINALS,
    FLAGS_FIELD,
    KNOWN,
    REWARDS,
    Unknown,
    names_in,
    of_transitions,
    require_known,
)
from garage_batches.core.validate import Sizes
from garage_batches.core.values import check_leaf

T = TypeVar("T")


@batch_type
class RunBatch(Batch[ObsT, ActT, ArrayT], RunSource[ObsT, ActT, ArrayT]):
    """A `TrajectoryBatch` or an `EpisodeBatch`: R runs of N steps in all, laid end to end.

    `len`, indexing and `split()` count runs. The constructors check every row and take ownership
    of the arrays, which become read-only.

    Attributes:
        env_spec: The spaces that the data fits.
        observations: [N, ...], or a dict or tuple of such arrays, as the space says.
        last_observations: [R, ...], each run's final observation. It is a placeholder where the
            episode info "last_observation_missing" is true.
        actions: [N, ...].
        rewards: [N, *reward_shape] real numbers.
        step_types: [N] `StepType` values. Bool `terminals=` may be given instead: true is
            TERMINAL, and a run whose last one is false is cut.
        lengths: [R] positive integers that sum to N.
        env_infos: A dict, which may nest, of [N, ...] arrays.
        agent_infos: Likewise.
        episode_infos_by_episode: The constructor's `episode_infos`, a dict of [R, ...] arrays.
    """

    lengths: ArrayT = declare("run", LENGTH)
    last_observations: ObsT = declare("run", "observation")
    episode_infos_by_episode: Infos = declare("run", "infos", alias="episode_infos")
    _unknown_flags: ArrayT | None = declare("run", BITS, default=None)

    _anchor = "lengths"
    _ragged = "step"

    if TYPE_CHECKING:

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "RunBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...

    @classmethod
    def _sizes(cls, fields: dict[str, Nest]) -> Sizes:
        lengths = fields["lengths"]
        if lengths.ndim != 1:
            message = f"lengths has shape {lengths.shape}, but must be one-dimensional."
            raise BatchError(message, "lengths")
        check_leaf(LENGTH, lengths, "lengths")
        offsets = fields["_offsets"] = arrays.offsets_of(lengths)
        return {"step": (offsets.item(-1),), "run": lengths.shape}

    @classmethod
    def _complete(cls, fields: dict[str, Nest]) -> None:
        offsets = fields["_offsets"]
        starts = offsets[:-1]
        name = "step_types"
        if fields[name] is None:
            first = np.zeros(offsets[-1], bool)
            first[starts] = fields.get("from_reset", True)
            fields[name], name = StepType.from_flags(fields["terminals"], False, first), "terminals"
        step_types = fields["step_types"]
        lasts = offsets[1:] - 1
        ended = step_types.take(lasts) >= TERMINAL
        # Only a FIRST that starts a run and an end that closes one may differ from MID.
        placed = np.count_nonzero(ended) + len(starts) - np.count_nonzero(step_types.take(starts))
        if np.count_nonzero(step_types != MID) != placed:
            raise _misplaced(step_types, offsets, name)
        cls._check_endings(ended, lasts, name)

    @classmethod
    def _check_endings(cls, ended: NDArray[np.bool_], lasts: NDArray[np.int64], name: str) -> None:
        """Refuse the ways of ending that this type cannot hold. `name` is the field at fault."""

    @functools.cached_property
    def _offsets(self) -> Rows:
        return arrays.offsets_of(self.lengths)

    @functools.cached_property
    def _table(self) -> Table:
        fields = contents(self)
        del fields["lengths"]
        from_reset, offsets = fields.pop("from_reset", None), self._offsets
        flags = fields.pop(FLAGS_FIELD)
        index = RunIndex.end_to_end(
            offsets[1:] - offsets[:-1],
            endings_of(to_host(take(fields["step_types"], offsets[1:] - 1))),
            None if from_reset is None else to_host(from_reset),
            missing_finals(fields["episode_infos_by_episode"]),
            None if flags is None else to_host(flags),
        )
        steps = {f.name: fields.pop(f.name) for f in schema(type(self)) if f.axis == "step"}
        return Table(self.env_spec, index, steps, fields)

    def _find_unknown(self) -> Unknown:
        infos = stored(self)["episode_infos_by_episode"]
        if self._unknown_flags is None and MISSING_FINAL not in infos:
            return KNOWN
        return self._table.index.unknown

    def _unknown_at(self, rows: Any) -> Unknown:
        return names_in(take(self._table.index.unknown_bits, rows))

    @derived
    def next_observations(self) -> ObsT:
        """[N, ...], the observation that followed each step, within its own run."""
        require_known(self._unknown, "next_observations", FINALS)
        return self._following()

    def _following(self) -> ObsT:
        """`next_observations`, with a placeholder for each final one that is missing."""

        # As `Table.next_observations` of every row, but one block copy is twice as fast.
        def shift(path: KeyPath, leaf: Leaf, x: Array, last: Array) -> Array:
            # Joining on the final rows settles a dtype that holds both arrays' values.
            finals = last[-1:] if x.dtype == last.dtype else last
            shifted = join_arrays([x[1:], finals], leaf, place("next_observations", path))[: len(x)]
            arrays.put(shifted, self._table.index.lasts, last)
            return shifted

        following: ObsT = map_with_paths(
            shift, self.env_spec._observation_leaves, self.observations, self.last_observations
        )
        return following

    @derived
    def episode_infos(self) -> Infos:
        """`episode_infos_by_episode` with each run's row repeated for each of its steps."""
        return self._repeated_infos()

    def _repeated_infos(self) -> Infos:
        infos = self.episode_infos_by_episode
        repeated: Infos = arrays.take_rows(infos, self._run_of_step() if infos else None)
        return repeated

    def _run_of_step(self) -> Array:
        lengths: Array = self.lengths
        if arrays.is_tensor(lengths):
            repeat = arrays.library(lengths).repeat_interleave
            return repeat(lengths.long(), output_size=self.num_steps)
        return np.repeat(np.arange(len(self)), np.diff(self._offsets))

    @derived
    def total_rewards(self) -> ArrayT:
        """[R, ...], the undiscounted sum of each run's rewards, in float64 if the device has it."""
        require_known(self._unknown, "total_rewards", REWARDS, BOUNDARIES)
        rewards: Array = self.rewards
        totals: Array
        if arrays.is_tensor(rewards):
            rewards = arrays.astype(rewards, arrays.widest_float(rewards.device))
            totals = rewards.new_zeros((len(self), *rewards.shape[1:]))
            totals.index_add_(0, self._run_of_step(), rewards)
        else:
            totals = np.add.reduceat(rewards, self._offsets[:-1], dtype=np.float64)
        return totals  # type: ignore[no-any-return]

    @property
    def observations_list(self) -> list[ObsT]:
        """Each run's observations, without its last one."""
        return self._by_run(self.observations)

    @property
    def actions_list(self) -> list[ActT]:
        """Each run's actions."""
        return self._by_run(self.actions)

    def _by_run(self, nest: Nest) -> list[Nest]:
        return list(indexing.cut(nest, indexing.spans_between(self._offsets.tolist())))

    @derived
    def valids(self) -> ArrayT:
        """[R, T] bools, true at real steps. T is the longest run, or `max_episode_length`."""
        require_known(self._unknown, "A padded array", BOUNDARIES)
        lengths = np.diff(self._offsets)
        width = max(self.env_spec.max_episode_length or 0, lengths.max(initial=0))
        valids = np.arange(width) < lengths[:, None]
        return arrays.to_device(valids, self._device)  # type: ignore[no-any-return]

    def _padded(self, nest: T) -> T:
        valids: Array = self.valids

        def pad(x: Array) -> Array:
            padded = arrays.zeros((*valids.shape, *x.shape[1:]), x)
            arrays.put(padded, valids, x)
            return freeze(padded)

        result: T = map_leaves(pad, nest)
        return result

    @property
    def padded_observations(self) -> ObsT:
        """`observations` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.observations)

    @property
    def padded_next_observations(self) -> ObsT:
        """`next_observations` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.next_observations)

    @property
    def padded_actions(self) -> ActT:
        """`actions` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.actions)

    @property
    def padded_rewards(self) -> ArrayT:
        """`rewards` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.rewards)

    @property
    def padded_step_types(self) -> ArrayT:
        """`step_types` as [R, T], zero where `valids` is false."""
        return self._padded(self.step_types)

    @property
    def padded_env_infos(self) -> Infos:
        """`env_infos` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.env_infos)

    @property
    def padded_agent_infos(self) -> Infos:
        """`agent_infos` as [R, T, ...], zero where `valids` is false."""
        return self._padded(self.agent_infos)

    def with_episode_infos(self, **arrays: NestLike) -> Self:
        """A new batch with these arrays or lists among its episode infos, as `with_agent_infos`.

        One text or number is given to every run.
        """
        return with_infos(self, "episode_infos_by_episode", arrays)

    def to_time_steps(self) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        """The steps as independent transitions, in order. Only what is new takes memory.

        A last step is left out if it was cut or timed out, and its final observation is missing.
        """
        values, unknown = stored(self), of_transitions(self._unknown)
        fields = {field.name: values.get(field.name) for field in schema(TimeStepBatch)}
        # Not through the properties, so that this batch does not go on holding their results.
        if fields["episode_infos"] is None:
            fields["episode_infos"] = self._repeated_infos()
        if fields["next_observations"] is None and FINALS not in unknown:
            fields["next_observations"] = self._following()
        if FINALS in self._unknown:
            index = self._table.index
            fields = arrays.take_rows(fields, index.trimmed(0, index.cannot_bootstrap).rows())
        return trusted(TimeStepBatch, self.env_spec, fields, unknown)

    @classmethod
    def from_list(cls, env_spec: EnvSpec, paths: Iterable[Mapping[str, Any]]) -> Self:
        """Join paths, one dict per run. The arrays are copied, and may be lists or tensors.

        A path has T `actions` and `rewards`; T + 1 `observations`, or T with `next_observations`;
        and `step_types`, or else `dones`, which is TERMINAL unless `timeouts` says otherwise. The
        three infos and `from_reset` are optional. Rewards, an ending or a final observation that
        is left out is unknown, and so is a `dones` at the spec's time limit with no `timeouts`.
        """
        read = functools.partial(lists.path_arguments, whole=cls._unit == "episode")
        return lists.read_dicts(cls, env_spec, lists.with_episode_axis(paths), "path", read)

    def to_list(self) -> list[dict[str, Any]]:
        """One path per run, which `from_list` reads back. `episode_infos` keep an axis of 1.

        What is unknown about a run is left out of its path.
        """
        paths = []
        for run, following in zip(self.split(), self._by_run(self._following()), strict=True):
            path = run._arguments() | {"next_observations": following}
            del path["env_spec"], path["lengths"], path["last_observations"]
            if FINALS in run.unknown:  # which the absence of next_observations will say
                infos = path["episode_infos"].items()
                path["episode_infos"] = {key: x for key, x in infos if key != MISSING_FINAL}
            paths.append(lists.without_unknown(path, run.unknown))
        return paths


def _misplaced(step_types: NDArray[Any], offsets: NDArray[np.int64], name: str) -> BatchError:
    starts, lasts = offsets[:-1], offsets[1:] - 1
    odd = step_types != MID
    odd[starts] &= step_types[starts] != FIRST
    odd[lasts] &= step_types[lasts] < TERMINAL
    row = int(odd.argmax())
    run = int(np.searchsorted(lasts, row))
    step_type = StepType(step_types[row])
    return BatchError(
        f"{name} marks row {row} as {step_type.name}, but only a run's "
        f"{'first' if step_type == FIRST else 'last'} step can be that, and by lengths run {run} "
        f"covers rows {starts[run]} to {lasts[run]}.",
        name,
        row=row,
    )


@batch_type
class EpisodeBatch(RunBatch[ObsT, ActT, ArrayT]):
    """Runs that each begin at a reset and end TERMINAL or TIMEOUT. `RunBatch` lists the fields."""

    _unit = "episode"

    if TYPE_CHECKING:  # at run time, the constructor takes whatever the schema declares

        def __init__(
            self,
            *,
            env_spec: EnvSpec,
            observations: ObsT,
            last_observations: ObsT,
            actions: ActT,
            rewards: NDArray[Any],
            lengths: NDArray[Any],
            step_types: NDArray[Any] | None = None,
            terminals: NDArray[np.bool_] | None = None,
            env_infos: Infos | None = None,
            agent_infos: Infos | None = None,
            episode_infos: Infos | None = None,
        ) -> None: ...

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "EpisodeBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...

    @classmethod
    def _check_endings(cls, ended: NDArray[np.bool_], lasts: NDArray[np.int64], name: str) -> None:
        if np.count_nonzero(ended) != len(ended):
            run = int(ended.argmin())
            raise BatchError(
                f"{name} does not end episode {run} at its last step, row {lasts[run]}, but every "
                "episode must end TERMINAL or TIMEOUT. TrajectoryBatch holds runs that were cut.",
                name,
                row=int(lasts[run]),
            )

    def to_trajectories(self) -> "TrajectoryBatch[ObsT, ActT, ArrayT]":
        """The same runs as a `TrajectoryBatch`, sharing the arrays."""

        return trusted(TrajectoryBatch, self.env_spec, contents(self), self._unknown)

    def __eq__(self, other: object) -> bool:
        """Episodes also equal the `TrajectoryBatch` of the same runs, which `read` gives."""
        if type(other) is TrajectoryBatch:
            return self.to_trajectories() == other
        return super().__eq__(other)

    __hash__ = None  # type: ignore[assignment]


def whole_episodes(runs: "TrajectoryBatch[ObsT, ActT, ArrayT]") -> EpisodeBatch[ObsT, ActT, ArrayT]:
    """The runs that both begin at a reset and end, however few they are."""
    index = runs._table.index
    whole = index.ended & index.from_reset
    runs = runs if whole.all() else runs[whole]
    fields = contents(runs)
    del fields["from_reset"]
    return trusted(EpisodeBatch, runs.env_spec, fields, runs.unknown)


def no_episodes(env_spec: EnvSpec) -> EpisodeBatch:
    """An empty batch, in the spaces' own dtypes."""
    fields: dict[str, Any] = {
        field.name: map_leaves(lambda leaf: np.empty((0, *leaf.shape), leaf.dtype), specs)
        for field in schema(EpisodeBatch)
        if field.default is REQUIRED and (specs := field.specs(env_spec)) is not None
    }
    return trusted(EpisodeBatch, env_spec, fields)


@batch_type
class TrajectoryBatch(RunBatch[ObsT, ActT, ArrayT]):
    """Runs of consecutive steps, each terminated, timed out or cut (its last step ends nothing).

    `RunBatch` lists the other fields.

    Attributes:
        from_reset: [R] bools, false for a run that begins in mid-episode. All true by default.
    """

    from_reset: ArrayT = declare("run", FLAG, default=True)

    _unit = "run"

    if TYPE_CHECKING:  # at run time, the constructor takes whatever the schema declares

        def __init__(
            self,
            *,
            env_spec: EnvSpec,
            observations: ObsT,
            last_observations: ObsT,
            actions: ActT,
            rewards: NDArray[Any],
            lengths: NDArray[Any],
            step_types: NDArray[Any] | None = None,
            terminals: NDArray[np.bool_] | None = None,
            env_infos: Infos | None = None,
            agent_infos: Infos | None = None,
            episode_infos: Infos | None = None,
            from_reset: NDArray[np.bool_] | None = None,
        ) -> None: ...

        def to(
            self, device: Device, *, dtype: FloatDtype = None, non_blocking: bool = False
        ) -> "TrajectoryBatch[Any, Any, Tensor]":
            """The batch with tensor leaves on `device`."""
            ...

    def to_episodes(self) -> EpisodeBatch[ObsT, ActT, ArrayT]:
        """The runs that both begin at a reset and end. If that leaves none, a `DataWarning`."""
        index = self._table.index
        ended = index.ended
        if BOUNDARIES in self._unknown or (index.endings == Ending.UNKNOWN).any():
            require_known(self._unknown, "to_episodes()", BOUNDARIES, ENDINGS)
        if len(self) and not (ended & index.from_reset).any():
            warn(
                f"None of the {len(self):,} runs is a whole episode: {(~ended).sum():,} are cut, "
                f"and {(~index.from_reset).sum():,} begin in mid-episode. The result is empty. "
                "Samplers and estimators take a TrajectoryBatch as it is.",
                DataWarning,
            )
        return whole_episodes(self)

    @classmethod
    def from_trajectory_list(cls, env_spec: EnvSpec, paths: Iterable[Mapping[str, Any]]) -> Self:
        """garage's older name for `from_list`."""
        return cls.from_list(env_spec, paths)

    def to_trajectory_list(self) -> list[dict[str, Any]]:
        """As `to_list`, and each path also has `dones`: true at a termination, not a time-out."""
        return [
            path | {"dones": freeze(path["step_types"] == TERMINAL)}
            if "step_types" in path
            else path
            for path in self.to_list()
        ]


def size_in_bytes(batch: Any) -> int:
    """The size of a numpy batch's arrays."""
    return sum(x.nbytes for _, x in leaves(contents(batch)) if x is not None)


def split_runs(batch: Any, size: int) -> list[Any]:
    """Views of a run batch that each take about `size` bytes, or one run if that is more."""
    steps = int(min(size / max(1, size_in_bytes(batch)), 1) * batch.num_steps)
    return [batch[span] for span in batch._table.index.spans(steps)]
