"""Ring columns: the latest observations and steps, as a table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from garage_batches.collect.autoreset import Mask
from garage_batches.collect.info_buffer import InfoBuffer, marks_in, shapes_in
from garage_batches.collect.info_keys import InfoKeys
from garage_batches.collect.step_storage import Fields, Steps, as_text
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    numpy_dtype,
    put,
    take,
    take_rows,
    to_device,
    to_host,
    zeros_on,
)
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.layout import shape_key
from garage_batches.core.nest import EMPTY, Nest, map_leaves, same_leaves
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table, missing_finals
from garage_batches.replay.ring_index import FINAL, MISSING, OPEN, Calls, Placement, RingIndex

if TYPE_CHECKING:
    from garage_batches.store.codecs import Codec


_BOOLS = np.array([False, True])


class RingColumn:
    """A `Column` whose rows lie at the positions in an array that `find` gives."""

    def __init__(self, array: Array, find: Callable[[Rows], Rows], device: Any) -> None:
        self.shape, self.dtype = tuple(array.shape), numpy_dtype(array.dtype)
        self._array, self._find, self._device = array, find, device

    def take(self, rows: slice | Rows, /) -> Array:
        """These rows, in a new array."""
        return self._read(
            self._find(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)
        )

    def _read(self, slots: Rows) -> Array:
        x = take(self._array, slots)
        return x if self._device is None else to_device(x, self._device)


class FrameColumn(RingColumn):
    """One over a codec's records."""

    encoded = True

    def __init__(
        self, records: Array, find: Callable[[Rows], Rows], codec: "Codec", leaf: Leaf
    ) -> None:
        super().__init__(records, find, None)
        self.shape, self.dtype = (len(records), *leaf.shape), leaf.dtype
        self._codec = codec

    def _read(self, slots: Rows) -> Array:
        frames = np.empty((slots.size, *self.shape[1:]), self.dtype)
        wanted = slots.ravel().tolist()
        places = dict(zip(wanted, range(len(wanted)), strict=True))  # where each frame is decoded
        records = self._array[list(places)].tolist()
        try:
            self._codec.decode_into(records, [0] * len(records), frames, places.values())
        except ValueError as error:
            raise StorageError(f"A frame that was loaded into the buffer {error}.") from None
        for position, slot in enumerate(wanted):
            if places[slot] != position:
                frames[position] = frames[places[slot]]
        return frames.reshape(slots.shape + self.shape[1:])


class InfoRing(InfoBuffer):
    """Infos whose rows are written over. A key or a mark that has once come stays for good."""

    def __init__(self, size: int, keys: InfoKeys, device: Any) -> None:
        super().__init__(size, keys, device)
        self._marked: set[KeyPath] = set()

    def replace(self, rows: Rows, infos: Nest, is_first: bool) -> None:
        """Put a batch's infos in these rows. `is_first` says that none were written before."""
        given: dict[KeyPath, bool] = {}
        bare = _without_marks(infos, (), given)
        held = set(self._present)
        new = given.keys() - held
        self._marked |= held - given.keys()
        self._marked |= {path for path in given if given[path] or (path in new and not is_first)}
        if new:  # which brings in even a key that all these rows lack
            self.write(rows[:1], take_rows(bare, slice(1)))
        self.erase(rows)
        self.write(rows, infos)
        if self._keys.any_renamed:  # some may have gone under other keys than those given
            for path, present in self._present.items():
                if not present[rows].all() or not (is_first or path in held):
                    self._marked.add(path)

    def arrays(self) -> dict[str, Any]:
        """The arrays themselves, and the marks of the keys that some row has lacked."""
        dicts: dict[KeyPath, dict[str, Any]] = {(): {}}
        for path in self._present:
            parent, values = dicts.get(path[:-1]), self._values.get(path)
            if parent is not None and self._is_kept(path):
                parent[str(path[-1])] = dicts.setdefault(path, {}) if values is None else values
                if path in self._shapes:
                    parent[shape_key(path[-1])] = self._shapes[path]
        for path, present in self._present.items():
            if path in self._marked and path[-1] in dicts.get(path[:-1], ()):
                dicts[path[:-1]][f"_{path[-1]}"] = present
        return dicts[()]


def _without_marks(infos: Nest, path: KeyPath, found: dict[KeyPath, bool]) -> Nest:
    """The infos less all companions. `found` gets each key's path, and whether it has a mark."""
    if not isinstance(infos, dict):
        return infos
    marks = {f"_{key}" for key, x in marks_in(infos).items() if x.ndim == 1}
    companions = marks.union(map(shape_key, shapes_in(infos)))
    keys = [key for key in infos if key not in companions]
    found |= {(*path, key): f"_{key}" in marks for key in keys}
    return {key: _without_marks(infos[key], (*path, key), found) for key in keys}


def without_missing_finals(episode_infos: Nest) -> tuple[Nest, bool]:
    """Episode infos less the mark that the ring keeps in its index, and whether they had that."""
    if MISSING_FINAL not in episode_infos or missing_finals(episode_infos) is None:
        return episode_infos, False
    apart = (MISSING_FINAL, f"_{MISSING_FINAL}")
    return {key: x for key, x in episode_infos.items() if key not in apart}, True


class Change(NamedTuple):
    """Steps on their way in: where they go, their rows for each of the arrays, and their infos."""

    placement: Placement
    blocks: list[Array]
    infos: dict[str, Nest]
    is_first: bool
    marks_finals: bool


class Ring:
    """Columns of `capacity` slots, and their index.

    Steps go in by `unfinished = prepare(...)`, from which moment they count, and then `finish()`.
    That must be called before anything is read, and takes up what an interrupt left undone.

    Attributes:
        arrays: The leaves of the observations, then those of the actions, the rewards and the step
            types. A compressed leaf is an array of records.
        leaves: The specs of all those but the last.
        codecs: One or None for each leaf of the observations.
        infos: By field. Episode infos have a row for each of the index's records.
        marks_finals: Whether the runs have the episode info `MISSING_FINAL`, which once it has come
            stays. Its values are in the index.
        table: The columns, with no runs. It is replaced whenever their layout changes.
    """

    def __init__(
        self, fields: Fields, capacity: int, num_lanes: int, codecs: "list[Codec | None]"
    ) -> None:
        self.index, self._fields, self.codecs = RingIndex(capacity, num_lanes), fields, codecs
        self.leaves = [*fields.observations.leaves, *fields.actions.leaves, *fields.rewards.leaves]
        self.arrays = [
            np.empty(capacity, object)
            if i < len(codecs) and codecs[i]
            else zeros_on((capacity, *leaf.shape), _first_dtype(leaf), fields.device)
            for i, leaf in enumerate(self.leaves)
        ] + [np.zeros(capacity, np.int8)]
        self.infos = {
            name: InfoRing(0 if name == "episode_infos" else capacity, keys, fields.device)
            for name, keys in fields.info_keys.items()
        }
        self.unfinished: Change | None = None
        self._shown: Nest = None
        self.marks_finals = False
        self.show()

    def prepare(self, calls: Calls, steps: Steps, episode_infos: Nest = EMPTY) -> Change:
        """Copy and encode steps that are in the spaces' dtypes. Nothing changes yet."""
        placement = self.index.place(calls)
        (sources, beginnings, ends), blocks = placement[:3], []
        for i, following in enumerate(steps.next_observations):
            block = take(following, sources)
            if steps.finals:
                put(block, ends, steps.finals[i][len(steps.finals[i]) - len(ends) :])
            if len(beginnings):
                put(block, beginnings, take(steps.observations[i], sources.take(beginnings)))
            blocks.append(self._encoded(i, block))
        others = *steps.actions, steps.rewards, calls.step_types.ravel()
        blocks += [take(x, sources) for x in others]
        infos = {name: take_rows(x, sources) if x else EMPTY for name, x in steps.infos.items()}
        infos["episode_infos"], marked = without_missing_finals(episode_infos)
        marked = marked or calls.missing is not None
        return Change(placement, blocks, infos, not self.index.total, marked)

    def _encoded(self, leaf: int, frames: Array) -> Array:
        codec = self.codecs[leaf]
        return np.fromiter(map(codec.encode, frames), object, len(frames)) if codec else frames

    def finish(self) -> None:
        """Write the unfinished change, if there is one."""
        if self.unfinished is None:
            return
        placement, blocks, infos, is_first, marks_finals = self.unfinished
        index, count = self.index, len(placement.sources)
        index.apply(placement)
        self.infos["episode_infos"].reserve(len(index.records))
        self.write(index.spans(index.total - count, index.total), blocks)
        for name, ring in self.infos.items():
            if ring or infos[name]:
                slots = np.arange(index.total - count, index.total) % index.capacity
                if len(rows := placement.records if name == "episode_infos" else slots):
                    ring.replace(rows, infos[name], is_first)
                self._may_differ = True
        if marks_finals:
            self.marks_finals = self._may_differ = True
        if self._may_differ:
            self.show()
        self.unfinished = None

    def write(self, spans: list[tuple[slice, slice]], blocks: list[Array]) -> None:
        """Copy rows to each array. Only text and rewards can need a wider one, and get it."""
        for i, block in enumerate(blocks):
            if block.dtype != self.arrays[i].dtype:
                block = as_text(block)
                dtype = np.result_type(*(numpy_dtype(x.dtype) for x in (self.arrays[i], block)))
                self.arrays[i], self._may_differ = astype(self.arrays[i], dtype), True
            for slots, part in spans:
                self.arrays[i][slots] = block[part]

    def show(self) -> None:
        """Make `table` anew, if the arrays are no longer those that it has."""
        infos = {name: ring.arrays() for name, ring in self.infos.items()}
        shown = (*self.arrays, _BOOLS if self.marks_finals else None), infos
        if not same_leaves(shown, self._shown):
            self.table, self._shown = self._table(infos), shown
        self._may_differ = False

    def _table(self, infos: dict[str, Nest]) -> Table:
        env_spec, _, device, seen, taken, *_ = self._fields
        index = self.index

        def observations(find: Callable[[Rows], Rows]) -> Nest:
            members = zip(self.arrays, self.codecs, seen.leaves, strict=False)
            return seen.nest(
                [
                    FrameColumn(x, find, codec, leaf) if codec else RingColumn(x, find, device)
                    for x, codec, leaf in members
                ]
            )

        def of_steps(x: Array) -> RingColumn:
            return RingColumn(x, lambda rows: index.slots_of(rows, 1), device)

        def of_runs(x: Array) -> RingColumn:
            return RingColumn(x, lambda records: records, device)

        *actions, rewards, step_types = map(of_steps, self.arrays[len(seen.leaves) :])
        steps = {
            "observations": observations(index.slots_of),
            "actions": taken.nest(actions),
            "rewards": rewards,
            "step_types": step_types,
            **{name: map_leaves(of_steps, infos[name]) for name in ("env_infos", "agent_infos")},
        }
        episode_infos = map_leaves(of_runs, infos["episode_infos"])
        if self.marks_finals:
            missing = RingColumn(_BOOLS, lambda x: index.records[x, MISSING], device)
            episode_infos = {**episode_infos, MISSING_FINAL: missing}
        runs = {
            "last_observations": observations(lambda x: index.slots_of(index.records[x, FINAL])),
            "episode_infos_by_episode": episode_infos,
        }
        return Table(env_spec, index.runs(np.arange(0)), steps, runs).on(device)

    def ends_with(self, observations: list[Array]) -> Mask:
        """For each of the first lanes, whether it has an open run with this last observation."""
        records = self.index.lanes[OPEN, : self._fields.num_envs]
        ends_with: Mask = records >= 0
        lanes = ends_with.nonzero()[0]
        slots = self.index.slots_of(self.index.records[records[lanes], FINAL])
        for i, x in enumerate(observations):
            given, held = self._encoded(i, take(x, lanes)), take(self.arrays[i], slots)
            equal = to_host(given) == to_host(held)
            ends_with[lanes] &= equal.all(tuple(range(1, equal.ndim)))
        return ends_with


def _first_dtype(leaf: Leaf) -> np.dtype[Any]:
    return np.dtype("U1") if leaf.kind == "Text" else leaf.dtype
