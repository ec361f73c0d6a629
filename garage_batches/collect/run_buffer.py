"""Runs of any length, recorded as short segments and then pieced together."""

import functools
from typing import Any, NamedTuple

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Call, Mask
from garage_batches.collect.info_buffer import InfoBuffer
from garage_batches.collect.reset_infos import ResetInfos
from garage_batches.collect.step_buffer import StepBuffer
from garage_batches.collect.step_storage import opaque_rows
from garage_batches.core.arrays import Array, Rows, nonzero, offsets_of, put, ranges, take
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.schema import contents, schema, trusted
from garage_batches.core.table import missing_finals

# A segment holds about this many bytes, within these least and greatest numbers of steps.
_SEGMENT_BYTES = 1 << 20
_SEGMENT_CALLS = (16, 512)


class _Pieces(NamedTuple):
    """Pieces of runs, at most one of each, and the id of the run that each belongs to."""

    batch: TrajectoryBatch
    ids: Rows

    def select(self, mask: Mask) -> "_Pieces":
        return self if mask.all() else _Pieces(self.batch[mask], self.ids[mask])


class RunBuffer:
    """Records runs in a `StepBuffer`, whose storage it empties whenever that is full.

    Run k of environment i, of N, has the id `k * N + i`. Only ids below `limit` are kept, which
    gives each environment an equal share, and any remainder to the first ones.

    After an exception, the runs can be taken, and recording goes on from a reset with no mask.

    Attributes:
        ids: The run that each environment's next step belongs to.
        num_ended: How many of the kept runs have reached the end of their episode.
    """

    def __init__(self, steps: StepBuffer, limit: int = 2**62) -> None:
        self._steps, self._limit = steps, limit
        envs = self._num_envs = steps.autoreset.num_envs
        length = int(np.clip(_SEGMENT_BYTES // steps.call_bytes, *_SEGMENT_CALLS))
        steps.storage = steps.next_storage(length)
        self.ids, self.num_ended = np.arange(envs), 0
        self._first_ids = np.arange(envs)  # `ids`, as they were when the storage was empty
        self._reset_infos = InfoBuffer(0, steps.fields.info_keys["episode_infos"])
        # By the storage's position, so that emptying it again after Ctrl-C replaces, not repeats.
        self._pieces: dict[int, _Pieces] = {}
        self._started = False
        self._resets = ResetInfos()
        # Lets a loop drain after every step at next to no cost.
        self._any_over = False

    def reset(self, observations: Nest, infos: Any, mask: Any = None) -> None:
        """Begin a run in the environments in `mask`, or in all. An unfinished one is cut."""
        steps, storage = self._steps, self._steps.storage
        cut = steps.cut_by(mask)
        if (self._started and cut.any()) or storage.filled == storage.length:
            self._empty_storage(storage.length, cut)
        elif mask is None:  # Ctrl-C may have come between an end and its count
            self.ids = self._first_ids + self._num_envs * storage.count_ends()
        self._started = True
        fresh = steps.reset(observations, mask)
        self._write_reset_infos(fresh, self._resets.of_reset(infos, single=steps.autoreset.single))

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> Call:
        """Take what `env.step` returned for the actions that the `StepBuffer` was given."""
        call = self._steps.observe(outcome, agent_infos)
        if len(call.ends):
            self.num_ended += (self.ids.take(call.ends) < self._limit).tobytes().count(1)
            np.add(self.ids, self._num_envs, self.ids, where=call.ended)
        if infos := self._resets.of_call(call):
            self._write_reset_infos(call.fresh, infos)
        storage = self._steps.storage
        if storage.filled == storage.length:
            self._empty_storage(storage.length)
        return call

    def _write_reset_infos(self, fresh: Mask, infos: Any) -> None:
        if not (infos or self._reset_infos):
            return
        kept = fresh & (self.ids < self._limit)
        self._reset_infos.reserve(min(int(self.ids.max()) + 1, self._limit))
        self._reset_infos.erase(self.ids[kept])  # a run with no steps may be reset again
        if infos:
            self._reset_infos.write(self.ids, infos, kept)

    def _empty_storage(self, length: int, cut: Any = False) -> None:
        """Move the storage's steps to the pieces. New runs begin where `cut` is true."""
        steps, storage, envs = self._steps, self._steps.storage, self._num_envs
        segment = storage.to_segment()
        batch = segment.to_trajectories()
        env = nonzero(segment.valids)[offsets_of(batch.lengths)[:-1]] // max(storage.filled, 1)
        earlier = np.arange(len(env)) - np.searchsorted(env, env)
        ids = self._first_ids[env] + envs * earlier
        # Even no steps give a batch, from which an empty result takes its dtypes.
        self._pieces[storage.position] = _Pieces(batch, ids).select(ids < self._limit)
        self._any_over = True
        following = self._first_ids + envs * (storage.count_ends() + cut)
        state = steps.next_storage(length), following, following.copy()
        steps.storage, self._first_ids, self.ids = state

    def runs(self) -> TrajectoryBatch:
        """End the recording, and return its runs by environment, then time. Open ones are cut."""
        self._empty_storage(1)  # which frees its memory for the result
        self._pieces = {-1: self._join(list(self._pieces.values()))}
        return self._pieces[-1].batch

    def drain(self, cut: bool) -> TrajectoryBatch:
        """Remove and return the runs that are over, and with `cut` the open ones as well."""
        storage, envs = self._steps.storage, self._num_envs
        if not (cut or self._any_over or storage.num_finals):
            return self._no_runs
        self._empty_storage(storage.length)
        leaving, staying = [], []
        for pieces in self._pieces.values():
            stays = (pieces.ids == self.ids[pieces.ids % envs]) & (not cut)
            if stays.any():
                staying.append(pieces.select(stays))
            if not stays.all():
                leaving.append(pieces.select(~stays))
        drained = self._join(leaving).batch if leaving else self._no_runs
        # The open runs become the first ones, so that ids and their infos stay small.
        kept = [_Pieces(batch, ids % envs) for batch, ids in self._merge_latest(staying)]
        infos = InfoBuffer(envs, self._steps.fields.info_keys["episode_infos"])
        infos.write(np.arange(envs), self._episode_infos(self.ids))
        before = self._pieces, self._first_ids, self.ids, self._reset_infos, True
        after = dict(enumerate(kept, -len(kept))), np.arange(envs), np.arange(envs), infos, False
        try:
            self._pieces, self._first_ids, self.ids, self._reset_infos, self._any_over = after
            return drained
        except BaseException:  # Ctrl-C, with the runs neither here nor with the caller
            self._pieces, self._first_ids, self.ids, self._reset_infos, self._any_over = before
            raise

    def _merge_latest(self, parts: list[_Pieces]) -> list[_Pieces]:
        """Join the latest parts, back to one that has more than twice their steps.

        So there are few parts, and yet a long open run is not copied at every drain.
        """
        start, steps = len(parts), 0
        while start and (not steps or parts[start - 1].batch.num_steps <= 2 * steps):
            start -= 1
            steps += parts[start].batch.num_steps
        return [*parts[:start], self._join(parts[start:])] if len(parts) - start > 1 else parts

    @functools.cached_property
    def _no_runs(self) -> TrajectoryBatch:
        runs = self._steps.storage.to_segment().to_trajectories()
        return runs[[]].evolve(env_infos={}, agent_infos={})

    def _episode_infos(self, ids: Rows) -> Nest:
        self._reset_infos.reserve(int(ids.max(initial=0)) + 1)
        return self._reset_infos.read(lambda x: take(x, ids))

    def _join(self, parts: list[_Pieces]) -> _Pieces:
        """Runs from their pieces, given in time order. Each array is written once, in place."""
        starts, runs, ids, lengths = _lay_out(parts, self._num_envs)
        num_steps, stored = int(lengths.sum()), [contents(part.batch) for part in parts]
        fields: dict[str, Nest] = {"lengths": lengths, "from_reset": np.zeros(len(ids), bool)}
        infos = {}
        for field in schema(TrajectoryBatch):
            name, size = field.name, num_steps if field.axis == "step" else len(ids)
            if field.axis == "step" and field.holds == "infos":
                infos[name] = InfoBuffer(size, self._steps.fields.info_keys[name])
            elif name == "last_observations" or (
                field.axis == "step" and stored[0][name] is not None
            ):
                room_for = functools.partial(_room_for, size)
                fields[name] = map_leaves(room_for, *(part[name] for part in stored))
        per_step = fields.keys() - {"lengths", "from_reset", "last_observations"}
        missing = np.zeros(len(ids), bool)
        for part, start, run in zip(stored, starts, runs, strict=True):
            rows = ranges(start, start + part["lengths"])
            for name in per_step:
                _scatter(fields[name], rows, part[name])
            for name, buffer in infos.items():
                buffer.write(rows, part[name])
            # A run's latest piece has its last observation.
            _scatter(fields["last_observations"], run, part["last_observations"])
            fields["from_reset"][run] |= part["from_reset"]
            if (marks := missing_finals(part["episode_infos_by_episode"])) is not None:
                missing[run] = marks
        fields |= {name: buffer.read(lambda x: x) for name, buffer in infos.items()}
        fields["episode_infos_by_episode"] = self._episode_infos(ids)
        if missing.any():
            fields["episode_infos_by_episode"][MISSING_FINAL] = missing
        return _Pieces(trusted(TrajectoryBatch, self._steps.fields.env_spec, fields), ids)


def _lay_out(parts: list[_Pieces], num_envs: int) -> tuple[list[Rows], list[Rows], Rows, Rows]:
    """The first row and the run of each part's pieces, then each run's id and length."""
    ids = np.concatenate([part.ids for part in parts])
    order = np.argsort(ids % num_envs, kind="stable")
    ids = ids[order]
    opens = np.diff(ids, prepend=-1) != 0
    ids = ids[opens]
    offsets = offsets_of(np.concatenate([part.batch.lengths for part in parts])[order])
    starts, runs = np.empty_like(order), np.empty_like(order)
    starts[order], runs[order] = offsets[:-1], np.cumsum(opens) - 1
    lengths = np.diff(offsets[:-1][opens], append=offsets[-1])
    splits = np.cumsum([len(part.ids) for part in parts[:-1]], dtype=np.int64)
    return np.split(starts, splits), np.split(runs, splits), ids, lengths


def _room_for(size: int, *parts: Array) -> Array:
    """The parts differ in dtype only as text does, in its width."""
    return np.empty((size, *parts[0].shape[1:]), np.result_type(*{x.dtype for x in parts}))


def _scatter(target: Nest, rows: Rows, source: Nest) -> None:
    map_leaves(lambda room, x: put(opaque_rows(room, 1), rows, opaque_rows(x, 1)), target, source)
