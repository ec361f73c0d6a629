"""A ring of the latest transitions."""

from typing import Any

import numpy as np

from garage_batches.batches.base import BatchBase
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import positive, type_of
from garage_batches.core.arrays import Array, Rows, device_of, take_rows, to_device, zeros
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.schema import contents, trusted
from garage_batches.core.transfer import to_arrays
from garage_batches.core.types import Seed
from garage_batches.sampling.sampler import Seeded, uniform
from garage_batches.sampling.transitions import Transitions


class ReplayBuffer(Seeded):
    """A preallocated ring that holds copies of the latest `capacity` transitions.

    The first steps added settle where it is (numpy, or a torch device), its infos and its dtypes.
    A later batch with a wider dtype widens the ring, instead of being rounded. `len` counts the
    steps held.

    Args:
        env_spec: The spec that every added batch must have.
        capacity: The most steps to hold.
        seed: An integer, or a `np.random.Generator` to draw from.
    """

    def __init__(self, env_spec: EnvSpec, capacity: int, *, seed: Seed = None) -> None:
        require_spec(env_spec)
        self._env_spec, self._capacity = env_spec, positive("capacity", capacity)
        self._rng = np.random.default_rng(seed)
        self._ring: dict[str, Nest] = {}
        self._layout: dict[Any, Any] = {}
        self._device: Any = None
        self._size = self._next = 0

    @property
    def env_spec(self) -> EnvSpec:
        """The spec of what it holds."""
        return self._env_spec

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._capacity

    def __len__(self) -> int:
        return self._size

    def add(self, batch: BatchBase[Any, Any, Any], *, fill_missing: bool = False) -> None:
        """Copy in the steps of any batch, over the oldest once the ring is full.

        An info key that only the ring or only the batch has is refused, or with `fill_missing` is
        zero-filled and marked as in `concatenate`. A refused batch changes nothing.
        """
        if not isinstance(batch, BatchBase):
            raise TypeError(f"add() needs a batch, but got a {type_of(batch)}.")
        if difference := spec_difference(self._env_spec, batch.env_spec):
            message = f"The buffer and the batch have different specs: {difference}."
            raise BatchError(message, "env_spec")
        steps = batch.to_time_steps()
        if not len(steps):
            return
        if len(steps) > self._capacity:
            steps = steps[-self._capacity :]
        if not self._size:
            self._allocate(steps)
        elif device_of(steps.rewards) != self._device:
            steps = to_arrays(steps) if self._device is None else steps.to(self._device)
        if _layout(steps) != self._layout:
            steps = self._reconcile(steps, fill_missing)
        self._write(steps, self._next)
        self._next = (self._next + len(steps)) % self._capacity
        self._size = min(self._size + len(steps), self._capacity)

    def sample_timesteps(self, batch_size: int) -> Transitions:
        """Draw exactly `batch_size` steps, uniformly and with replacement, into new arrays."""
        if not self._size:
            raise ValueError("The replay buffer is empty, so there are no steps to sample.")
        return self._read(uniform(self._rng, self._size, positive("batch_size", batch_size)))

    def _read(self, slots: Rows) -> Transitions:
        rows = slots if self._device is None else to_device(slots, self._device)
        fields = {name: take_rows(nest, rows) for name, nest in self._ring.items()}
        return trusted(TimeStepBatch, self._env_spec, fields)

    def _allocate(self, like: Transitions) -> None:
        def allocate(x: Array) -> Array:
            return None if x is None else zeros((self._capacity, *x.shape[1:]), x)

        self._ring = dict(map_leaves(allocate, contents(like)))
        self._columns = dict(leaves(self._ring))
        self._layout, self._device = _layout(like), device_of(like.rewards)

    def _write(self, steps: Transitions, start: int) -> None:
        count = len(steps)
        fitting = min(count, self._capacity - start)
        for path, x in leaves(contents(steps)):
            if x is not None:
                ring = self._columns[path]
                ring[start : start + fitting] = x[:fitting]
                if fitting < count:
                    ring[: count - fitting] = x[fitting:]

    def _reconcile(self, steps: Transitions, fill_missing: bool) -> Transitions:
        """Give `steps` and the ring the infos and dtypes that joining them would."""
        join = TimeStepBatch.concatenate
        try:
            joined = join(self._read(np.arange(1)), steps, fill_missing=fill_missing)
        except BatchError as error:
            message = f"The buffer (batch 0) cannot take this batch (batch 1): {error}"
            raise BatchError(message, error.field, error.path) from None
        if _layout(joined) != self._layout:
            held = join(self._read(np.arange(self._size)), steps[0], fill_missing=True)[:-1]
            self._allocate(held)
            self._write(held, 0)
        return joined[1:]


def _layout(steps: Transitions) -> dict[Any, Any]:
    found = leaves(contents(steps))
    return {path: (x.dtype, x.shape[1:]) for path, x in found if x is not None}
