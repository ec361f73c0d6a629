"""The latest steps of some environments: an array for each leaf of the schema's fields."""

from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.collect.autoreset import Mask
from garage_batches.collect.info_buffer import InfoBuffer
from garage_batches.collect.step_storage import StepLayout, StepStorage, as_text
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    numpy_dtype,
    put,
    take,
    take_rows,
    to_host,
    widest_float,
    zeros_on,
)
from garage_batches.core.columns import as_rows
from garage_batches.core.errors import KeyPath
from garage_batches.core.nest import EMPTY, Nest, leaves, map_leaves, map_with_paths, same_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.schema import REQUIRED, schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import MID
from garage_batches.core.table import Table
from garage_batches.replay.columns import FrameColumn, RingColumn
from garage_batches.replay.info_ring import InfoRing, without_missing_finals
from garage_batches.replay.ring_index import (
    FINAL,
    MISSING,
    OPEN,
    Calls,
    Placement,
    RingIndex,
    Writes,
)
from garage_batches.store.codecs import Codec

STEP_FIELDS = [field for field in schema(TrajectoryBatch) if field.axis == "step"]
STEP_INFOS = [field.name for field in STEP_FIELDS if field.holds == "infos"]
STEP_TYPES = ("step_types",)

Steps = dict[KeyPath, Array]
"""Rows of steps by field and key path, with "next_observations", as `StepStorage.to_steps` has."""

_BOOLS = np.array([False, True])


class Ring:
    """`capacity` slots of each field of a step, and their index.

    A `plan_...` method changes nothing that can be seen, and returns the writes that would. They
    count from the moment that they are assigned to `unfinished`, and `finish` makes them. That
    must be called before anything else, and takes up what an interrupt left undone.

    Attributes:
        specs: The nest of leaves of each field but the infos.
        arrays: By field and key path. A slot's observation is the one that its step led to. A
            compressed leaf is an array of records, and the step types are on the host.
        codecs: Those of the compressed leaves.
        infos: By field. Episode infos have a row for each of the index's records.
        marks_finals: Whether the runs have the episode info `MISSING_FINAL`, which once it has come
            stays. Its values are in the index.
        table: The columns, with no runs. It is replaced whenever their layout changes.
        by_slot: The step fields as nests of `arrays` and infos, if all are plain numpy arrays.
    """

    by_slot: dict[str, Nest] | None

    def __init__(
        self, layout: StepLayout, capacity: int, num_lanes: int, codecs: dict[KeyPath, Codec]
    ) -> None:
        self.index, self._layout, self.codecs = RingIndex(capacity, num_lanes), layout, codecs
        fields = [field for field in STEP_FIELDS if field.default is not None]
        self.specs = {field.name: field.specs(layout.env_spec) for field in fields}
        self.specs["rewards"] = layout.rewards.specs  # whose dtype is the one to start with
        self.arrays = {key: self._allocate(key, leaf) for key, leaf in leaves(self.specs)}
        self.defaults: dict[KeyPath, Any] = {
            (x.name,): x.default for x in fields if x.default is not REQUIRED
        }
        self._mid_episode = self.defaults | {STEP_TYPES: int(MID)}
        self.infos = {
            name: InfoRing(capacity if name in STEP_INFOS else 0, keys, layout.device)
            for name, keys in layout.info_keys.items()
        }
        self.unfinished: Writes | None = None
        self.marks_finals = False
        self._in_table: Nest = None
        self.rebuild_table()

    def _allocate(self, key: KeyPath, leaf: Leaf) -> Array:
        capacity, device = self.index.capacity, None if key == STEP_TYPES else self._layout.device
        if key in self.codecs or leaf.kind == "Text":
            return np.empty(capacity, object) if key in self.codecs else np.zeros(capacity, "U1")
        is_declared_float64 = leaf.dtype == np.float64 and key[0] not in ("observations", "actions")
        dtype = widest_float(device) if is_declared_float64 else leaf.dtype
        return zeros_on((capacity, *leaf.shape), dtype, device)

    def plan_staged(self, storage: StepStorage, joins: Mask) -> Writes:
        """Add the steps in `storage`. The writes may read it, so it must wait for them."""
        envs = self._layout.num_envs
        # A learner samples after every vector step, and most only extend each open run.
        is_plain = storage.filled == 1 and not storage.has_boundaries
        if is_plain and 1 not in storage.from_reset.tobytes() and 0 not in joins.tobytes():
            slots, writes = self.index.plan_continuation(envs)
            if writes:
                for key, block in storage.first_call.items():
                    if block.dtype != self.arrays[key].dtype:
                        block = self.fitted(key, self._encoded(key, block))
                    writes.append(partial(setitem, self.arrays[key], slots, block))
                for key, value in self._mid_episode.items():
                    writes.append(partial(setitem, self.arrays[key], slots, value))
                for name in STEP_INFOS:
                    if (infos := self.infos[name]) or storage.infos[name]:
                        staged = storage.infos[name], slice(0, envs), False
                        writes.append(partial(infos.copy, slots, *staged))
                return writes
        calls = Calls(slice(envs), *storage.flags(), joins, storage.missing_finals())
        return self.plan(calls, storage.to_steps(), storage.infos)

    def plan(self, calls: Calls, steps: Steps, infos: dict[str, InfoBuffer | Nest]) -> Writes:
        """Add steps that are in the spaces' dtypes.

        `infos` are staged ones, or a batch's. A batch's episode infos have a row for each run.
        """
        placement, steps = self.index.place(calls), steps | {STEP_TYPES: calls.step_types.ravel()}
        writes = placement.writes
        for key in self.arrays:
            if key in steps:
                block = self.fitted(key, self._encoded(key, _in_slot_order(steps, key, placement)))
            for slots, part in placement.spans:
                values = block[part] if key in steps else self.defaults[key]
                writes.append(partial(setitem, self.arrays[key], slots, values))
        return writes + self._plan_infos(calls, placement, infos)

    def _plan_infos(self, calls: Calls, placement: Placement, infos: dict[str, Any]) -> Writes:
        writes: Writes = []
        is_first, marks_finals = not self.index.total, calls.missing is not None
        for name, ring in self.infos.items():
            given = infos.get(name, EMPTY)
            if not (ring or given):
                continue
            if name in STEP_INFOS:
                rows = placement.sources
                targets = np.concatenate([as_rows(slots) for slots, _ in placement.spans])
            else:
                rows, targets = placement.firsts, placement.records
            if isinstance(given, InfoBuffer):
                writes.append(partial(ring.copy, targets, given, rows, is_first))
            elif name in STEP_INFOS:
                writes.append(partial(ring.replace, targets, take_rows(given, rows), is_first))
            else:
                given, has_marks = without_missing_finals(given)
                writes.append(partial(ring.replace, targets, given, is_first))
                marks_finals |= has_marks
        self.infos["episode_infos"].reserve(len(self.index.records))
        if marks_finals and not self.marks_finals:
            writes.append(partial(vars(self).update, marks_finals=True, _is_stale=True))
        return writes

    def _encoded(self, key: KeyPath, frames: Array) -> Array:
        codec = self.codecs.get(key)
        return np.fromiter(map(codec.encode, frames), object, len(frames)) if codec else frames

    def fitted(self, key: KeyPath, block: Array) -> Array:
        """Rows for an array, which is widened if it must be, as text and rewards can need."""
        if block.dtype != (array := self.arrays[key]).dtype:
            block = as_text(block)
            dtype = np.result_type(numpy_dtype(array.dtype), numpy_dtype(block.dtype))
            if dtype != numpy_dtype(array.dtype):
                self._is_stale, self.arrays[key] = True, astype(array, dtype)
        return block

    def finish(self) -> None:
        """Make the unfinished writes, if there are any."""
        for write in self.unfinished or ():
            write()
        for infos in self.infos.values():
            if infos.is_stale:
                self._is_stale, infos.is_stale = True, False
        if self._is_stale:
            self.rebuild_table()
        self.unfinished = None

    def rebuild_table(self) -> None:
        """Make `table` and `by_slot` anew, if the arrays are no longer those that they have."""
        infos = {name: ring.arrays() for name, ring in self.infos.items()}
        arrays = dict(self.arrays), infos, _BOOLS if self.marks_finals else None
        if not same_leaves(arrays, self._in_table):
            step_infos = {name: infos[name] or EMPTY for name in STEP_INFOS}
            absent = {x.name: None for x in STEP_FIELDS if x.name not in self.specs}
            by_slot: dict[str, Nest] = (
                absent | self._nested(lambda key, _: self.arrays[key]) | step_infos
            )
            self.by_slot = None if self.codecs or self._layout.device else by_slot
            self.table = self._table(step_infos, infos["episode_infos"])
            self._in_table = arrays
        self._is_stale = False

    def _nested(self, make: Callable[[KeyPath, Leaf], Any]) -> dict[str, Nest]:
        return dict(map_with_paths(make, self.specs))

    def _table(self, step_infos: dict[str, Nest], episode_infos: Nest) -> Table:
        index, device = self.index, self._layout.device

        def columns(find: Callable[[Rows], Rows]) -> dict[str, Nest]:
            return self._nested(
                lambda key, leaf: (
                    FrameColumn(self.arrays[key], find, self.codecs[key], leaf)
                    if key in self.codecs
                    else RingColumn(self.arrays[key], find, device)
                )
            )

        after = partial(index.slots_of, shift=1)
        steps = columns(after) | map_leaves(lambda x: RingColumn(x, after, device), step_infos)
        steps["observations"] = columns(index.slots_of)["observations"]
        finals = columns(lambda records: index.slots_of(index.records[records, FINAL]))
        episode_infos = map_leaves(
            lambda x: RingColumn(x, lambda rows: rows, device), episode_infos
        )
        if self.marks_finals:
            missing = RingColumn(_BOOLS, lambda x: index.records[x, MISSING], device)
            episode_infos = {**episode_infos, MISSING_FINAL: missing}
        runs = {
            "last_observations": finals["observations"],
            "episode_infos_by_episode": episode_infos,
        }
        return Table(self._layout.env_spec, index.runs(np.arange(0)), steps, runs).on(device)

    def ends_with(self, observations: list[Array]) -> Mask:
        """For each of the first lanes, whether it has an open run with this last observation."""
        records = self.index.lanes[OPEN, : self._layout.num_envs]
        ends_with: Mask = records >= 0
        lanes = ends_with.nonzero()[0]
        slots = self.index.slots_of(self.index.records[records[lanes], FINAL])
        for key, x in zip(self._layout.observations.keys, observations, strict=True):
            given, held = self._encoded(key, take(x, lanes)), take(self.arrays[key], slots)
            equal = to_host(given) == to_host(held)
            ends_with[lanes] &= equal.all(tuple(range(1, equal.ndim)))
        return ends_with


def _in_slot_order(steps: Steps, key: KeyPath, placement: Placement) -> Array:
    """A copy of one leaf, with a row for each slot to fill."""
    (name, *path), (sources, beginnings, ends) = key, placement[:3]
    if name != "observations":
        return take(steps[key], sources)
    block = take(steps["next_observations", *path], sources)
    if len(ends) and (finals := steps.get(("final_observations", *path))) is not None:
        put(block, ends, finals[len(finals) - len(ends) :])
    if len(beginnings):
        put(block, beginnings, take(steps[key], sources.take(beginnings)))
    return block
