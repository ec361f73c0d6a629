"""Runs of any length, recorded as short segments and then pieced together."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.infos import InfoTable
from garage_batches.collect.step_buffer import Tape, opaque_rows
from garage_batches.core.arrays import Array, Rows, nonzero, offsets_of, put, ranges, take
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import schema, trusted

# The tape holds about this many bytes, within these least and greatest numbers of calls.
_TAPE_BYTES = 1 << 20
_TAPE_CALLS = (16, 512)


class _Chunk(NamedTuple):
    """Pieces of runs, and the id of the run that each belongs to."""

    pieces: TrajectoryBatch
    ids: Rows

    def select(self, mask: NDArray[np.bool_]) -> "_Chunk":
        return self if mask.all() else _Chunk(self.pieces[mask], self.ids[mask])


class RunLog:
    """Records runs on a tape, which it empties whenever it is full.

    Run k of environment i, of N, has the id `k * N + i`. Only ids below `limit` are kept, which
    gives each environment an equal share, and any remainder to the first ones.

    Attributes:
        num_ended: How many of the kept runs have reached the end of their episode.
    """

    def __init__(self, tape: Tape, limit: int = 2**62) -> None:
        self.num_ended = 0
        self._tape, self._limit = tape, limit
        envs = self._num_envs = tape.clock.num_envs
        specs = (*tape.observations.leaves, *tape.actions.leaves)
        call_bytes = envs * sum(leaf.low.nbytes for leaf in specs) + 1
        tape.rewind(int(np.clip(_TAPE_BYTES // call_bytes, *_TAPE_CALLS)))
        self._ids = np.arange(envs) - envs
        # Filled in only for the calls at which a piece can start: the first, and after a reset.
        self._ids_on_tape = np.empty((tape.length + 1, envs), np.int64)
        self._reset_infos = InfoTable(0, tape.omissions["episode_infos"])
        # By the tape's position, so that sealing again after an interrupt replaces, not repeats.
        self._chunks: dict[int, _Chunk] = {}
        # Lets a loop drain after every step without moving its open runs each time.
        self._any_over = False

    def reset(self, observations: Nest, infos: Any, mask: Array | None = None) -> None:
        """Begin a run in the environments in `mask`, or in all. An unfinished one is cut."""
        tape = self._tape
        if len(tape.cut_by(mask)):
            self._seal(tape.length)
        self._any_over = True
        self._begin(
            tape.reset(observations, mask), infos and [infos] if tape.clock.single else infos
        )

    def observe(self, outcome: tuple[Any, ...], agent_infos: Any) -> None:
        """Take what `env.step` returned for the actions that the tape was given."""
        tape = self._tape
        call = tape.observe(outcome, agent_infos)
        if len(call.ends):
            self._any_over = True
            self.num_ended += (self._ids.take(call.ends) < self._limit).tobytes().count(1)
        if call.any_fresh:
            self._begin(call.fresh, call.infos)
        if tape.filled == tape.length:
            self._seal(tape.length)

    def _begin(self, mask: Array, infos: Any) -> None:
        np.add(self._ids, self._num_envs, self._ids, where=mask)
        self._ids_on_tape[self._tape.filled] = self._ids
        if infos:
            self._reset_infos.reserve(min(int(self._ids.max()) + 1, self._limit))
            self._reset_infos.write(self._ids, infos, mask & (self._ids < self._limit))

    def _seal(self, length: int) -> None:
        tape = self._tape
        segment = tape.snapshot()
        pieces = segment.to_trajectories()
        firsts = nonzero(segment.valids)[offsets_of(pieces.lengths)[:-1]]
        env, t = np.divmod(firsts, max(tape.filled, 1))
        ids = self._ids_on_tape[t, env]
        # Even an empty tape gives a chunk, from which an empty batch takes its dtypes.
        self._chunks[tape.position] = _Chunk(pieces, ids).select(ids < self._limit)
        tape.rewind(length)
        self._ids_on_tape[0] = self._ids

    def runs(self) -> TrajectoryBatch:
        """End the recording, and return its runs by environment, then time. Open ones are cut."""
        self._seal(1)  # which frees the tape's memory for the result
        self._chunks = {-1: self._join(list(self._chunks.values()))}
        return self._chunks[-1].pieces

    def drain(self, cut: bool) -> TrajectoryBatch:
        """Remove and return the runs that are over, and with `cut` the open ones as well."""
        if not (cut or self._any_over):
            return self._no_runs
        self._seal(self._tape.length)
        envs = self._num_envs
        staying = self._ids[~self._tape.clock.pending & (not cut)]
        marked = [(chunk, np.isin(chunk.ids, staying)) for chunk in self._chunks.values()]
        drained = self._join([chunk.select(~stays) for chunk, stays in marked])
        kept = self._join([chunk.select(stays) for chunk, stays in marked])
        # The current runs become the first ones, so that ids and their table stay small.
        table = InfoTable(envs, self._tape.omissions["episode_infos"])
        table.write(np.arange(envs), self._episode_infos(self._ids))
        self._chunks = {-1: _Chunk(kept.pieces, kept.ids % envs)}
        self._ids, self._reset_infos = np.arange(envs), table
        self._ids_on_tape[0] = self._ids
        self._any_over = False
        return drained.pieces

    @functools.cached_property
    def _no_runs(self) -> TrajectoryBatch:
        return self._tape.snapshot().to_trajectories()[[]].evolve(env_infos={}, agent_infos={})

    def _episode_infos(self, ids: Rows) -> Nest:
        self._reset_infos.reserve(int(ids.max(initial=0)) + 1)
        return self._reset_infos.read(lambda column: take(column, ids))

    def _join(self, chunks: list[_Chunk]) -> _Chunk:
        """Whole runs from their pieces. Each array is written once, straight to its place."""
        starts, run_of_piece, ids, lengths = _lay_out(chunks, self._num_envs)
        steps = int(lengths.sum())
        per_step = [field for field in schema(TrajectoryBatch) if field.axis == "step"]
        fields: dict[str, Any] = {"lengths": lengths, "from_reset": np.zeros(len(ids), bool)}

        def allocate(name: str, size: int) -> None:
            parts = [chunk.pieces.__dict__[name] for chunk in chunks]
            fields[name] = map_leaves(functools.partial(_room_for, size), *parts)

        allocate("last_observations", len(ids))
        for field in per_step:
            if field.holds == "infos":
                fields[field.name] = InfoTable(steps, self._tape.omissions[field.name])
            else:
                allocate(field.name, steps)
        for (pieces, _), start, runs in zip(chunks, starts, run_of_piece, strict=True):
            rows = ranges(start, start + pieces.lengths)
            for field in per_step:
                if field.holds == "infos":
                    fields[field.name].write(rows, pieces.__dict__[field.name])
                else:
                    _scatter(fields[field.name], rows, pieces.__dict__[field.name])
            # A run has at most one piece in a chunk, and the latest has its last observation.
            _scatter(fields["last_observations"], runs, pieces.last_observations)
            fields["from_reset"][runs] |= pieces.from_reset
        for field in per_step:
            if field.holds == "infos":
                fields[field.name] = fields[field.name].read(lambda column: column)
        fields["episode_infos_by_episode"] = self._episode_infos(ids)
        return _Chunk(trusted(TrajectoryBatch, self._tape.env_spec, fields), ids)


def _lay_out(chunks: list[_Chunk], num_envs: int) -> tuple[list[Rows], list[Rows], Rows, Rows]:
    """Each chunk's pieces' first rows and runs in the result, then each run's id and length."""
    ids = np.concatenate([chunk.ids for chunk in chunks])
    order = np.argsort(ids % num_envs, kind="stable")
    ids = ids[order]
    opens = np.diff(ids, prepend=-1) != 0
    ids = ids[opens]
    offsets = offsets_of(np.concatenate([chunk.pieces.lengths for chunk in chunks])[order])
    starts, runs = np.empty_like(order), np.empty_like(order)
    starts[order], runs[order] = offsets[:-1], np.cumsum(opens) - 1
    lengths = np.diff(offsets[:-1][opens], append=offsets[-1])
    splits = np.cumsum([len(chunk.ids) for chunk in chunks[:-1]], dtype=np.int64)
    return np.split(starts, splits), np.split(runs, splits), ids, lengths


def _room_for(size: int, *parts: Array) -> Array:
    return np.empty((size, *parts[0].shape[1:]), np.result_type(*{x.dtype for x in parts}))


def _scatter(target: Nest, rows: Rows, source: Nest) -> None:
    map_leaves(lambda room, x: put(opaque_rows(room, 1), rows, opaque_rows(x, 1)), target, source)
