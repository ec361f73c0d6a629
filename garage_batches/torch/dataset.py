"""Samplers as torch data sets."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from garage_batches.core.arguments import positive
from garage_batches.core.schema import contents, holds_tensors
from garage_batches.core.transfer import Movable, MovedT
from garage_batches.sampling.sampler import Sampler

MAX_WORKERS = 255
"""The most workers that one loader may have."""

# Ranks that were handed one dataset by their parent process each keep their own count of epochs.
_LOCAL_RANKS = 64


class BatchDataset(IterableDataset[MovedT]):
    """Whole tensor batches from a sampler, for `DataLoader(dataset, batch_size=None)`.

    Each iteration is an epoch with an order or a random stream of its own. The batches depend only
    on the sampler's seed, the epoch and the rank, and not on the number of workers. `len` is the
    number of batches that this rank gets in an epoch. One dataset serves one loop at a time.

    Args:
        sampler: A `TransitionSampler` or a `WindowSampler`. One number is drawn from its stream.
        batch_size: The items in each batch.
        num_batches: The batches that each rank draws in an epoch, with replacement. None makes an
            epoch one pass, in which each item comes once, on one rank.
        shuffle: If false, a pass is in the sampler's order.
        drop_last: Make every batch of a pass full, and leave out the items that remain.
        rank: This process's place among those that share the data.
        world_size: Their number. Give both or neither; by default `torch.distributed` is asked.
    """

    def __init__(
        self,
        sampler: Sampler[Movable[MovedT]],
        batch_size: int,
        *,
        num_batches: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                "BatchDataset needs a TransitionSampler or a WindowSampler, but got a "
                f"{type(sampler).__name__}."
            )
        if num_batches is None and not sampler._is_uniform:
            raise ValueError("One pass would ignore the sampler's weights. Give num_batches.")
        self._sampler, self._batch_size = sampler, positive("batch_size", batch_size)
        self._num_batches = None if num_batches is None else positive("num_batches", num_batches)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._ranks, self._ask_torch = (0, 1), rank is None and world_size is None
        if not self._ask_torch:
            world_size = positive("world_size", world_size)
            if rank is None or rank not in range(world_size):
                raise ValueError(f"rank must be from 0 to {world_size - 1}, but is {rank!r}.")
            self._ranks = int(rank), world_size
        self._entropy = int(sampler._rng.integers(2**63))
        # Workers get copies of the dataset, so they count epochs in shared memory. Each notes, in
        # one word, the number of epochs begun and a mark of the loop that began the last.
        self._notes = torch.zeros(_LOCAL_RANKS, MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._notes.share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch, counted from 0. Epochs advance without this call."""
        if epoch not in range(2**30):
            raise ValueError(f"epoch must be an integer from 0 to 2**30 - 1, but is {epoch!r}.")
        self._own_notes()[:] = int(epoch) << 32

    def state_dict(self) -> dict[str, int]:
        """What decides the epochs that have not yet begun."""
        return {"entropy": self._entropy, "epoch": int(self._own_notes().max()) >> 32}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on with the epoch after the one in which `state_dict()` was called."""
        self.set_epoch(state["epoch"])
        self._entropy = state["entropy"]

    def __len__(self) -> int:
        if self._num_batches is not None:
            return self._num_batches
        rank, world_size = self._find_ranks()
        items, stride = len(self._sampler), world_size * self._batch_size
        if self._drop_last:
            return items // stride
        return min(-(-items // stride), len(range(rank, items, world_size)))

    def __iter__(self) -> Iterator[MovedT]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if workers > MAX_WORKERS:
            raise ValueError(f"The loader has {workers} workers, but the limit is {MAX_WORKERS}.")
        # A loader gives the workers of one loop consecutive seeds.
        mark = 1 + (info.seed - worker + workers) % (2**32 - 1) if info else 0
        numbers = range(worker, len(self), workers)
        return self._batches(self._begin_epoch(worker, mark), numbers)

    def _begin_epoch(self, worker: int, mark: int) -> int:
        """Join the epoch that another worker of this loop has begun, or else begin the next."""
        notes = self._own_notes()
        latest = int(notes.max())
        if not mark or latest & (2**32 - 1) != mark or notes[worker] == latest:
            latest = ((latest >> 32) + 1) << 32 | mark
        notes[worker] = latest
        return (latest >> 32) - 1

    def _batches(self, epoch: int, numbers: range) -> Iterator[Any]:
        """These batches of an epoch."""
        (rank, world_size), size, sampler = self._find_ranks(), self._batch_size, self._sampler
        # Samples that would be numpy arrays become CPU tensors, with no copy.
        device = None if holds_tensors(contents(sampler[:0])) else torch.device("cpu")

        def stream(*key: int) -> np.random.Generator:
            seed = np.random.SeedSequence(self._entropy, spawn_key=(epoch, rank, *key))
            return np.random.default_rng(seed)

        if self._num_batches is not None:
            return (sampler._sample(stream(number), size, device) for number in numbers)
        # A rank's share is fixed, so shares are disjoint whatever each rank's seed and epoch.
        share = np.arange(rank, len(sampler), world_size)
        if self._shuffle:
            stream().shuffle(share)
        # A rank with one item fewer still makes as many batches, or the others would wait for it.
        starts = np.minimum(np.arange(len(self)) * size, len(share) - 1)
        bounds = [*starts, len(self) * size]
        return (sampler._gather(share[bounds[n] : bounds[n + 1]], device) for n in numbers)

    def _own_notes(self) -> Any:
        return self._notes.numpy()[self._find_ranks()[0] % _LOCAL_RANKS]

    def _find_ranks(self) -> tuple[int, int]:
        distributed = torch.distributed
        if self._ask_torch and distributed.is_available() and distributed.is_initialized():
            self._ranks = distributed.get_rank(), distributed.get_world_size()
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        self._find_ranks()  # a spawned worker has no process group to ask
        return self.__dict__

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update(state)
        self._notes.share_memory_()  # type: ignore[no-untyped-call]
