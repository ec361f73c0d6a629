"""A replay buffer that knows its episodes."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast, overload

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.collect.autoreset import Autoreset, Mask
from garage_batches.collect.policy import check_info
from garage_batches.collect.reset_infos import ResetInfos
from garage_batches.collect.step_buffer import StepBuffer, ordinary_tensors
from garage_batches.core.arguments import positive, type_of
from garage_batches.core.arrays import (
    Array,
    astype,
    numpy_dtype,
    put,
    take,
    take_rows,
    to_device,
    to_host,
    widest_float,
)
from garage_batches.core.casts import holds
from garage_batches.core.env_spec import EnvSpec, SpecActT, SpecObsT
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError, DataWarning, warn
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.schema import contents, trusted
from garage_batches.core.sealed import Sealed
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.table import RunSource
from garage_batches.core.transfer import resolve_device
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Device, NestLike, ObsT, Tensor
from garage_batches.core.unknown import BOUNDARIES, REWARDS, require_known
from garage_batches.files.paths import PathLike, locate
from garage_batches.files.staging import destination
from garage_batches.replay.checkpoint import load_buffer, save_buffer
from garage_batches.replay.ring import STEP_FIELDS, STEP_INFOS, Ring, Steps
from garage_batches.replay.ring_index import Calls
from garage_batches.replay.sources import LiveRuns
from garage_batches.replay.state import arguments_of, restore, settings_of, tables_of
from garage_batches.replay.updates import plan_update
from garage_batches.sampling.live import LiveSource
from garage_batches.sampling.sources import Margins
from garage_batches.store.compression import Compression, codecs_for

MAX_CAPACITY = 1 << 36
MAX_ENVS = 1 << 22

# Steps wait until they are read, are this many, or take a small part of the ring's size within
# these bounds in bytes. Moving them to the ring together costs little more than moving one.
_WAITING_CALLS, _WAITING_BYTES = 256, (1 << 17, 1 << 21)


class TrajectoryBuffer(Sealed, LiveSource[ObsT, ActT, ArrayT]):
    """The latest steps of some environments, in their runs: a source for the samplers.

    Each observation is stored once, and the oldest make way. Values are checked and copied as in
    `SegmentBuilder`, in the spaces' dtypes. A call that is refused or interrupted goes in whole or
    not at all. One thread may add while others sample. `len` counts the runs held, as on a batch.

    Args:
        env_spec: The spec of one environment.
        capacity: The most observations to hold, over all environments. T steps of a run take T + 1.
        num_envs: N, or None for one environment whose values have no batch axis.
        autoreset_mode: As in `SegmentBuilder`. A single environment is by default reset by hand.
        device: Where to keep the steps, as tensors. By default, in numpy.
        compression: For the frames of a buffer in numpy, as in `save`.
    """

    @overload
    def __init__(
        self: "TrajectoryBuffer[SpecObsT, SpecActT, NDArray[Any]]",
        env_spec: EnvSpec[SpecObsT, SpecActT],
        capacity: int,
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        device: None = None,
        compression: Compression = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "TrajectoryBuffer[Any, Any, Tensor]",
        env_spec: EnvSpec[Any, Any],
        capacity: int,
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        device: Device,
        compression: None = None,
    ) -> None: ...
    def __init__(
        self,
        env_spec: EnvSpec[Any, Any],
        capacity: int,
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        device: Device | None = None,
        compression: Compression = None,
    ) -> None:
        envs = 1 if num_envs is None else positive("num_envs", num_envs)
        if envs > MAX_ENVS:
            raise ValueError(f"num_envs is {envs:,}, but the limit is {MAX_ENVS:,}.")
        if not 2 * envs <= positive("capacity", capacity) <= MAX_CAPACITY:
            raise ValueError(
                f"capacity is {capacity:,}, but must be from {2 * envs:,} to {MAX_CAPACITY:,}. It "
                "counts the observations of all environments, and one step takes two."
            )
        if device is not None and compression is not None:
            raise ValueError(
                "Compressed frames are kept on the host. Give the device to the sampler instead."
            )
        if num_envs is None and autoreset_mode is None:
            autoreset_mode = AutoresetMode.DISABLED
        autoreset = Autoreset(envs, autoreset_mode)
        autoreset.single = num_envs is None
        self._device = None if device is None else resolve_device(device)
        with ordinary_tensors(self._device):
            steps = self._steps = StepBuffer(env_spec, autoreset, np.float32, self._device)
            chosen = leaves(codecs_for(compression, env_spec), ("observations",))
            codecs = {key: codec for key, codec in chosen if codec}
            part = 0 if codecs else int(capacity) * steps.call_bytes // envs // 40
            room = min(max(part, _WAITING_BYTES[0]), _WAITING_BYTES[1]) // steps.call_bytes
            steps.storage = steps.next_storage(min(max(room, 1), _WAITING_CALLS))
            self._spare = steps.next_storage(steps.storage.length)  # the two take turns
            # Whole runs have a lane of their own, unless they can follow a lone environment's.
            self._ring = Ring(steps.fields, int(capacity), envs + (envs > 1), codecs)
        self._everywhere: Mask = np.ones(envs, bool)
        self._joins = self._everywhere  # where the open run is the one that `add` is in
        self._lock = threading.RLock()

    @property
    def env_spec(self) -> EnvSpec[ObsT, ActT]:
        """The spec of what it holds."""
        return self._steps.fields.env_spec

    @property
    def capacity(self) -> int:
        """The most observations that it holds."""
        return self._ring.index.capacity

    @property
    def num_steps(self) -> int:
        """The number of steps held."""
        with self._lock:
            return self._settled().index.num_steps

    @property
    def unknown(self) -> frozenset[str]:
        """What is unknown about the runs that it holds now, as on a batch."""
        with self._lock:
            return self._settled().index.unknown

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of steps held of each run, in the order of `to_trajectories`."""
        with self._lock:
            return self._settled().index.all_runs().lengths

    @property
    def total_rewards(self) -> NDArray[np.float64]:
        """The undiscounted sum of the rewards held of each run, in that order."""
        with self._lock:
            ring = self._settled()
            require_known(ring.index.unknown, "total_rewards", REWARDS, BOUNDARIES)
            runs = ring.index.all_runs()
            rewards = to_host(take(ring.table.steps["rewards"], runs.rows()))
        return np.add.reduceat(rewards, runs.offsets[:-1], dtype=np.float64)

    def __len__(self) -> int:
        with self._lock:
            return self._settled().index.num_runs

    def start(
        self,
        observations: NestLike,
        infos: Mapping[Any, object] | Sequence[Mapping[Any, object]] | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> None:
        """Take what `env.reset` returned. A run in mid-episode is cut.

        `infos` become the episode infos. Once they have been given, so do those of the resets
        within `add`. After `env.reset(options={"reset_mask": mask})`, pass that `mask`.
        """
        with self._lock, ordinary_tensors(self._device):
            steps = self._steps
            if self._ring.unfinished or steps.cut_by(mask).any():
                self._settled()
            if infos is not None and steps.resets is None:
                steps.resets = ResetInfos()
            steps.reset(observations, mask, infos)

    def add(
        self,
        actions: NestLike,
        observations: NestLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike | Sequence[Mapping[Any, object]] | None,
        infos: Mapping[Any, object] | Sequence[Mapping[Any, object]] | None = None,
        *,
        agent_infos: Mapping[str, object] | None = None,
    ) -> None:
        """Take one call of `env.step`: its actions, then what it returned, as `SegmentBuilder`."""
        if agent_infos is not None:
            check_info(agent_infos)
        with self._lock:
            steps = self._steps
            if steps.storage.filled == steps.storage.length or self._ring.unfinished:
                self._settled()
            steps.add(actions, (observations, rewards, terminated, truncated, infos), agent_infos)

    def extend(self, batch: RunSource[Any, Any, Any] | SegmentBatch[Any, Any, Any]) -> None:
        """Copy in a run batch, a `Dataset` (shard by shard), or a segment of its environments.

        A segment's row continues its environment's open run if it does not begin at a reset, and
        its first observation is that run's last. Otherwise the open run is cut. Rewards are kept
        in float32, until some come in float64. What is unknown about the runs stays so.
        """
        if not isinstance(batch, (RunSource, SegmentBatch)):
            why = ", whose steps have no order: see ReplayBuffer" * hasattr(batch, "discounts")
            raise TypeError(f"extend() needs runs or a segment, but got a {type_of(batch)}{why}.")
        source: Any = batch
        if difference := spec_difference(self.env_spec, source.env_spec):
            message = f"The buffer and the batch have different specs: {difference}."
            raise BatchError(message, "env_spec")
        for part in (
            [source] if isinstance(source, (RunBatch, SegmentBatch)) else source.iter_shards()
        ):
            with self._lock, ordinary_tensors(self._device):
                self._settled()
                try:
                    if isinstance(part, RunBatch):
                        self._add_runs(part)
                    else:
                        self._add_segment(part)
                finally:
                    self._ring.finish()  # now, before the caller can change the batch's tensors

    def update(self, ids: ArrayLike, *, agent_infos: Mapping[str, object]) -> None:
        """Write over some agent infos of drawn steps, such as their recurrent states.

        Args:
            ids: Those of a draw from this buffer, of any shape. A step that has since been
                overwritten is ignored, as are the ids of a `Mixture`'s other sources. Of an
                id's values, the last stays.
            agent_infos: Keys that the buffer has, in arrays or tensors of `[*ids.shape, ...]`.
        """
        check_info(agent_infos)
        with self._lock, ordinary_tensors(self._device):
            ring = self._settled()
            try:
                ring.unfinished = plan_update(ring, self._tag, self._device, ids, agent_infos)
            finally:
                ring.finish()

    def _add_runs(self, batch: RunBatch[Any, Any, Any]) -> None:
        if not len(batch):
            return
        index, fields = batch._table.index, contents(batch)
        valids, from_reset = np.ones((index.num_steps, 1), bool), np.zeros(index.num_steps, bool)
        from_reset[index.firsts] = index.from_reset
        step_types = to_host(fields["step_types"]).astype(np.int8)[:, None]
        calls = Calls(slice(-1, None), valids, step_types, from_reset[:, None], False, whole=index)
        steps = self._stored(fields | {"next_observations": batch._following()})
        infos = {name: fields[name] for name in STEP_INFOS}
        infos["episode_infos"] = batch.episode_infos_by_episode
        self._ring.unfinished = self._ring.plan(calls, steps, infos)

    def _add_segment(self, segment: SegmentBatch[Any, Any, Any]) -> None:
        steps, envs = self._steps, self._steps.fields.num_envs
        if len(segment) != envs:
            raise BatchError(
                f"The segment has {len(segment)} environments, but the buffer has {envs}. Make it "
                f"with num_envs={len(segment)}, or pass segment.to_trajectories(), whose runs are "
                "cut where the segment ends."
            )
        step_types, valids, from_reset = segment._flags
        first, last = (
            steps.observations.cast(map_leaves(lambda x, t=t: x[:, t], segment.observations))
            for t in (0, -1)
        )
        writes, missing = None, segment._missing_finals
        if valids.any():
            joins = self._ring.ends_with(first) & ~from_reset
            starts = to_host(segment.episode_starts)
            calls = Calls(
                slice(envs),
                valids.T,
                step_types.T.astype(np.int8),
                starts.T,
                joins,
                missing.T if missing.any() else None,
            )
            in_time_order = np.maximum(valids.cumsum() - 1, 0).reshape(envs, -1).T.ravel()
            rows, fields = segment._valid_steps()
            fields["next_observations"] = segment._following(rows)
            fields = take_rows(fields, in_time_order)
            infos = {name: fields[name] for name in STEP_INFOS}
            writes = self._ring.plan(calls, self._stored(fields), infos)
        # `add` goes on from the segment's end, in the environments whose own steps these are.
        ended, autoreset = step_types[:, -1] >= TERMINAL, steps.autoreset
        own = self._equal(first, steps.storage.latest()) & ~(from_reset & autoreset.running())
        own |= not steps.started
        reached = segment._following(np.arange(1, envs + 1) * segment.shape[1] - 1)
        pending = ended & ~missing[:, -1] & self._equal(last, steps.observations.cast(reached))
        pending &= autoreset.mode is not AutoresetMode.SAME_STEP
        fresh = np.where(own, (ended & ~pending) | ~valids[:, -1], autoreset.fresh)
        pending = autoreset.canonical_mask(np.where(own, pending, autoreset.pending))
        (storage := self._spare).follow(steps.storage, fresh)
        if steps.resets is not None:
            storage.write_reset_infos(0, None, own)
        for latest, x in zip(storage.latest(), last, strict=True):
            put(latest, own.nonzero()[0], take(x, own.nonzero()[0]))
        state = writes, own, storage, steps.storage, True, pending, fresh
        r, a, s = self._ring, autoreset, steps  # for one statement, which Ctrl-C cannot split
        r.unfinished, self._joins, s.storage, self._spare, s.started, a.pending, a.fresh = state

    def _equal(self, observations: list[Array], others: list[Array]) -> Mask:
        equal = self._steps.observations.equal_rows(observations, others)
        return np.all([np.ones_like(self._joins), *map(to_host, equal)], 0)  # type: ignore[no-any-return]

    def _stored(self, fields: Mapping[str, Nest]) -> Steps:
        """The fields of some transitions in the buffer's dtypes, and on its device."""
        rewards, steps = fields["rewards"], self._steps
        wide = numpy_dtype(rewards.dtype) == np.float64 or not holds(np.dtype(np.float32), rewards)
        dtype = np.dtype(widest_float(self._device) if wide else np.float32)
        if not holds(dtype, rewards):
            warn(f"rewards has values that {dtype} cannot hold, so they are rounded.", DataWarning)
        stored: Steps = {("rewards",): to_device(astype(rewards, dtype), self._device)}
        for name in ("observations", "next_observations"):
            keys = [(name, *key[1:]) for key in steps.observations.keys]
            stored.update(zip(keys, steps.observations.cast(fields[name]), strict=True))
        stored.update(zip(steps.actions.keys, steps.actions.cast(fields["actions"]), strict=True))
        for field in STEP_FIELDS:
            if (key := (field.name,)) in self._ring.defaults:
                stored[key] = to_device(fields[field.name], self._device)
            elif (
                field.name not in (*self._ring.specs, *STEP_INFOS)
                and fields.get(field.name) is not None
            ):
                message = f"The batch has {field.name}, which has no default for other steps."
                raise BatchError(message, field.name)
        return stored

    def _as_source(self, margins: Margins) -> LiveRuns:
        return LiveRuns(self._settled, self._lock, margins)

    def _settled(self) -> Ring:
        ring, steps = self._ring, self._steps
        if ring.unfinished or steps.storage.filled:
            with ordinary_tensors(self._device):
                if ring.unfinished:
                    ring.finish()
                if (storage := steps.storage).filled:
                    writes = ring.plan_staged(storage, self._joins)
                    self._spare.follow(storage, steps.autoreset.fresh)
                    state = writes, self._spare, storage, self._everywhere
                    ring.unfinished, steps.storage, self._spare, self._joins = state
                    ring.finish()
        return ring

    def to_trajectories(self) -> TrajectoryBatch[ObsT, ActT, ArrayT]:
        """A copy of what is held, by environment and then by age. An open run is cut.

        A run whose beginning was overwritten does not begin at a reset. With several environments,
        the runs that `extend` was given whole come last.
        """
        with self._lock:
            ring = self._settled()
            fields, unknown = ring.table.over(ring.index.all_runs()).read(), ring.index.unknown
        return trusted(TrajectoryBatch, self.env_spec, fields, unknown)

    def save(self, path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
        """Store what is held, and where each environment stands, in a folder or at a URL.

        As with `save` of a batch, the folder holds the old data or the new whatever happens.
        Nothing is pickled, and frames stay as they were compressed. Other threads wait meanwhile.
        """
        with self._lock:
            self._settled()
            save_buffer(self, destination(path, storage_options))

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: Device | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """The buffer that was saved in `path`: where it was, or on `device`.

        `add` goes on with the open runs. If the environments were reset, call `start` first.

        Raises:
            StorageError: A file is missing or damaged, or the folder holds something else.
        """
        buffer: Self = load_buffer(cls, locate(path, storage_options, cache=False), device)
        return buffer

    def __repr__(self) -> str:
        return f"TrajectoryBuffer(steps={self.num_steps}, capacity={self.capacity})"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._settled()
            return {"settings": settings_of(self), "tables": list(tables_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings, buffer = state["settings"], cast(Any, self)
        TrajectoryBuffer.__init__(buffer, **arguments_of(settings), device=settings["device"])
        restore(self, settings, state["tables"])
