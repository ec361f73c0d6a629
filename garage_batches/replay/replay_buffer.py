"""A ring of the latest transitions."""

import threading
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from garage_batches.batches.base import BatchBase
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import positive, type_of
from garage_batches.core.arrays import (
    Array,
    Rows,
    device_of,
    is_tensor,
    take_fields,
    take_rows,
    uniform,
)
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import RowType, conform, has_layout, layout_of, union
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import REQUIRED, contents, schema, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.transfer import to_arrays
from garage_batches.core.types import ActT, ArrayT, ObsT, Seed
from garage_batches.core.unknown import FINALS
from garage_batches.sampling.live import Buffer
from garage_batches.sampling.sampler import Seeded
from garage_batches.sampling.sources import Fields, Margins, Places, Source, table_of_transitions

_EMPTY = "The replay buffer is empty, so there are no steps to sample."


class _Ring(NamedTuple):
    """All of a buffer's state, so that one assignment changes it.

    Attributes:
        fields: `capacity` rows of each field.
        layout: Theirs.
        size: The number of rows in use.
        total: How many steps have been added. The next goes to row `total % capacity`.
        unknown: For each thing that is unknown, how many more steps it takes to overwrite it all.
        unwritten: The latest steps, if they may not yet be wholly in their rows.
    """

    fields: Fields
    layout: Fields
    size: int
    total: int
    unknown: dict[str, int]
    unwritten: Fields | None = None


class ReplayBuffer(Seeded, Buffer[ObsT, ActT, ArrayT]):
    """A preallocated ring that holds copies of the latest `capacity` transitions.

    The first `add` fixes the device, the infos and the dtypes. A later batch with a wider dtype
    widens the ring, instead of being rounded. `len` counts the steps held. Threads may share it.

    Args:
        env_spec: The spec that every added batch must have.
        capacity: The most steps to hold.
        seed: An integer, or a `np.random.Generator` to draw from.
    """

    def __init__(self, env_spec: EnvSpec[ObsT, ActT], capacity: int, *, seed: Seed = None) -> None:
        require_spec(env_spec)
        self._env_spec, self._capacity = env_spec, positive("capacity", capacity)
        self._rng = np.random.default_rng(seed)
        self._ring = _Ring({}, {}, 0, 0, {})
        self._lock = threading.RLock()
        self._adder = threading.get_ident()

    @property
    def env_spec(self) -> EnvSpec[ObsT, ActT]:
        """The spec of what it holds."""
        return self._env_spec

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._capacity

    @property
    def unknown(self) -> frozenset[str]:
        """What is unknown about any batch of which it holds a step, and so about its samples."""
        return frozenset(self._ring.unknown)

    def __len__(self) -> int:
        return self._ring.size

    def add(self, batch: BatchBase[Any, Any, Any], *, fill_missing: bool = False) -> None:
        """Copy in the steps of any batch, over the oldest once the ring is full.

        An info key that only the ring or only the batch has is refused, or with `fill_missing` is
        zero-filled and marked as in `concatenate`. A batch goes in whole or not at all, even if
        the call is interrupted.
        """
        if not isinstance(batch, BatchBase):
            raise TypeError(f"add() needs a batch, but got a {type_of(batch)}.")
        if difference := spec_difference(self._env_spec, batch.env_spec):
            message = f"The buffer and the batch have different specs: {difference}."
            raise BatchError(message, "env_spec")
        steps = batch.to_time_steps()
        if (count := len(steps)) > self._capacity:
            steps, count = steps[-self._capacity :], self._capacity
        if not count:
            return
        with self._lock:
            self._adder = threading.get_ident()
            ring, new = self._room_for(steps, fill_missing)
            size, total = min(ring.size + count, self._capacity), ring.total + count
            if (unknown := ring.unknown) or steps._unknown:
                unknown = {name: left - count for name, left in unknown.items() if left > count}
                unknown |= dict.fromkeys(steps._unknown, self._capacity)
            try:
                self._ring = _Ring(ring.fields, ring.layout, size, total, unknown, new)
                self._written()
            except BaseException:
                self._written()  # now, before the caller can change the batch's tensors
                raise

    def sample_timesteps(self, batch_size: int) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        """Draw exactly `batch_size` steps, uniformly and with replacement, into new arrays."""
        with self._lock:
            ring = self._written()
            if not ring.size:
                raise ValueError(_EMPTY)
            rows = uniform(self._rng, ring.size, positive("batch_size", batch_size))
            fields = _gather(ring.fields, ring.unknown, rows)
        return trusted(TimeStepBatch, self._env_spec, fields, frozenset(ring.unknown))

    def _as_source(self, margins: Margins) -> Source:
        return _LiveTransitions(self)

    def _written(self) -> _Ring:
        """The ring, with its latest steps copied in. Copying them twice does no harm."""
        ring = self._ring
        if ring.unwritten is None:
            return ring
        start = (ring.total - len(ring.unwritten["rewards"])) % self._capacity
        _copy_in(ring.fields, start, ring.unwritten)
        self._ring = ring = _Ring(*ring[:-1])
        return ring

    def _room_for(self, steps: Any, fill_missing: bool) -> tuple[_Ring, Fields]:
        """The ring and the steps' fields, in one layout. The buffer is not changed."""
        ring = self._written()
        new = contents(steps)
        device = device_of((ring.fields if ring.size else new)["rewards"])
        if device_of(new["rewards"]) != device:
            new = contents(to_arrays(steps) if device is None else steps.to(device))
        if new["next_observations"] is None:  # placeholders, which no sample shows
            new["next_observations"] = new["observations"]
        if not ring.size:
            layout = layout_of(new)
            return _Ring(self._allocate(layout, device), layout, 0, 0, {}), new
        if has_layout(new, ring.layout):
            return ring, new
        try:
            layout = self._union(ring.fields, new, fill_missing, device)
        except BatchError as error:
            message = f"The buffer (batch 0) cannot take this batch (batch 1): {error}"
            raise BatchError(message, error.field, error.path) from None
        if layout != ring.layout:
            fields = self._allocate(layout, device)
            held = _conformed(take_rows(ring.fields, slice(ring.size)), layout, device)
            _copy_in(fields, 0, held)
            ring = ring._replace(fields=fields, layout=layout)
        return ring, _conformed(new, layout, device)

    def _allocate(self, layout: Fields, device: Any) -> Fields:
        def allocate(row_type: RowType | None) -> Array:
            return None if row_type is None else row_type.zeros((self._capacity,), device)

        return dict(map_leaves(allocate, layout))

    def _union(self, held: Fields, new: Fields, fill_missing: bool, device: Any) -> Fields:
        layout = {}
        for field in schema(TimeStepBatch):
            name, specs = field.name, field.specs(self._env_spec)
            if (held[name] is None) != (new[name] is None):
                raise BatchError(f"Only some of the batches have {name}.", name)
            layout[name] = (
                None
                if new[name] is None
                else union(
                    [held[name], new[name]], name, specs, fill_missing=fill_missing, device=device
                )
            )
        return layout

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            ring = self._written()
            fields = ring.fields
            if self._adder != threading.get_ident():  # which may go on adding while this is saved
                fields = dict(take_rows(fields, np.arange(self._capacity)))
            settings = {"_env_spec": self._env_spec, "_capacity": self._capacity, "_rng": self._rng}
            state = {"_ring": fields, "_size": ring.size, "_total": ring.total}
            return settings | state | {"_unknown": ring.unknown}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ReplayBuffer.__init__(self, state["_env_spec"], state["_capacity"], seed=state["_rng"])
        fields = dict(state["_ring"])
        for field in schema(TimeStepBatch) if fields else ():
            if field.name not in fields:
                device = device_of(fields["rewards"])
                fields[field.name] = field.default_for((self._capacity,), device)
        unknown = state.get("_unknown", {})
        size = state["_size"]
        # Earlier releases kept only the row that the next step goes to.
        laps = size // self._capacity
        total = state["_total"] if "_total" in state else state["_next"] + laps * self._capacity
        self._ring = _Ring(fields, layout_of(fields), size, total, unknown)


class _LiveTransitions(Source):
    """The items of a `ReplayBuffer`, oldest first. Each counts as a run."""

    is_live = True

    def __init__(self, buffer: ReplayBuffer[Any, Any, Any]) -> None:
        self._buffer, self.lock = buffer, buffer._lock
        self.table = table_of_transitions(buffer.env_spec, _no_steps(buffer.env_spec))

    def refresh(self) -> None:
        ring = self._ring = self._buffer._written()
        self.unknown = frozenset(ring.unknown)
        if ring.fields and ring.fields is not self.table.steps:
            self.table = table_of_transitions(self._buffer.env_spec, ring.fields)

    @property
    def capacity(self) -> int:
        return self._buffer.capacity

    @property
    def total(self) -> int:
        return self._ring.total

    def count(self) -> int:
        return self._ring.size

    def draw(self, rng: np.random.Generator, count: int) -> Rows:
        if count and not self._ring.size:
            raise ValueError(_EMPTY)
        return uniform(rng, self._ring.size, count)

    def locate(self, items: Rows) -> Rows:
        return (items + (self.total - self.count())) % self.capacity

    def places(self, slots: Rows) -> Places:
        oldest = self.total - self.count()
        items = (slots - oldest) % self.capacity
        return Places(items, np.zeros_like(items), items + oldest)

    def transitions(self, slots: Rows, n_steps: int) -> tuple[Fields, None]:
        return _gather(self.table.steps, self.unknown, slots), None


def _gather(fields: Mapping[str, Nest], unknown: Container[str], rows: Rows) -> Fields:
    """Copies of these rows. Next observations that may be placeholders are left out."""
    if FINALS in unknown:
        fields = {**fields, "next_observations": None}
    return take_fields(fields, rows, device_of(fields["rewards"]))


def _no_steps(env_spec: EnvSpec) -> Fields:
    """The fields of no transitions, in the spaces' dtypes."""

    def empty(leaf: Leaf) -> Array:
        dtype = {"reward": np.float32, "Text": np.str_}.get(leaf.kind, leaf.dtype)
        return np.zeros((0, *leaf.shape), dtype)

    return {
        field.name: map_leaves(empty, field.specs(env_spec))
        if field.default is REQUIRED
        else field.default_for((0,))
        for field in schema(TimeStepBatch)
    }


def _copy_in(ring: Fields, start: int, steps: Fields) -> None:
    count = len(steps["rewards"])
    fitting = min(count, len(ring["rewards"]) - start)

    def write(column: Array, x: Array) -> None:
        if isinstance(column, (dict, tuple)):
            map_leaves(write, column, x)
        elif column is not None:
            x = x.detach() if is_tensor(x) else x
            column[start : start + fitting] = x[:fitting]
            if fitting < count:
                column[: count - fitting] = x[fitting:]

    for name, nest in ring.items():
        write(nest, steps[name])


def _conformed(fields: Fields, layout: Fields, device: Any) -> Fields:
    conformed: Fields = conform(fields, layout, (len(fields["rewards"]),), device)
    return conformed
