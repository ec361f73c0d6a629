"""Samplers as torch data sets."""

import functools
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from garage_batches.core.arguments import is_integer, positive
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.schema import contents, holds_tensors
from garage_batches.core.transfer import Movable, MovedT
from garage_batches.sampling.sampler import Sampler
from garage_batches.torch.epochs import Epochs, Position

T = TypeVar("T")


class BatchDataset(IterableDataset[MovedT]):
    """Whole tensor batches from a sampler, for `DataLoader(dataset, batch_size=None)`.

    Each iteration is an epoch with an order or a random stream of its own. The batches depend only
    on the sampler's seed, the epoch and the rank, and not on the number of workers. `len` is the
    number of batches that this rank gets in a whole epoch. One dataset serves one loop at a time.

    Args:
        sampler: Any sampler. One number is drawn from its stream. Workers refuse one that changes,
            as a `Prioritized` or one over a `TrajectoryBuffer` does.
        batch_size: The items in each batch.
        transform: Called on each tensor batch, in the worker that made it. The loader yields its
            result. What it draws from torch's CPU generator is decided as the batch is.
        num_batches: The batches that each rank draws in an epoch, with replacement. None makes an
            epoch one pass, in which each item comes once, on one rank.
        shuffle: If false, a pass is in the sampler's order.
        drop_last: Make every batch of a pass full, and leave out the items that remain.
        rank: This process's place among those that share the data.
        world_size: Their number. Give both or neither; by default `torch.distributed` is asked.
    """

    @overload
    def __init__(
        self,
        sampler: Sampler[Movable[MovedT]],
        batch_size: int,
        *,
        transform: None = None,
        num_batches: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        sampler: Sampler[Movable[T]],
        batch_size: int,
        *,
        transform: Callable[[T], MovedT],
        num_batches: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None: ...
    def __init__(
        self,
        sampler: Sampler[Any],
        batch_size: int,
        *,
        transform: Callable[[Any], Any] | None = None,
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
        if transform is not None and not callable(transform):
            raise TypeError(
                "transform must be a function of a batch, such as normalizer.apply, but is a "
                f"{type(transform).__name__}."
            )
        self._transform = transform
        self._sampler, self._batch_size = sampler, positive("batch_size", batch_size)
        self._num_batches = None if num_batches is None else positive("num_batches", num_batches)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._ranks, self._ask_torch = (0, 1), rank is None and world_size is None
        if not self._ask_torch:
            world_size = positive("world_size", world_size)
            if rank is None or rank not in range(world_size):
                raise ValueError(f"rank must be from 0 to {world_size - 1}, but is {rank!r}.")
            self._ranks = int(rank), world_size
        self._epochs = Epochs(int(sampler._rng.integers(2**63)))

    def set_epoch(self, epoch: int, *, start_batch: int = 0) -> None:
        """Make the next iteration this epoch, counted from 0. Epochs advance without this call.

        That iteration leaves out the epoch's first `start_batch` batches, which are never read. To
        resume, give the number that the training loop had taken.
        """
        self._go_to(self._epochs.upcoming(self._rank).entropy, epoch, start_batch)

    def state_dict(self) -> dict[str, int]:
        """What decides the epochs that have not yet begun."""
        entropy, epoch, batch = self._epochs.upcoming(self._rank)
        return {"entropy": entropy, "epoch": epoch} | ({"start_batch": batch} if batch else {})

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on with the epoch after the one in which `state_dict()` was called."""
        self._go_to(state["entropy"], state["epoch"], state.get("start_batch", 0))

    def _go_to(self, entropy: int, epoch: int, batch: int) -> None:
        if epoch not in range(2**30):
            raise ValueError(f"epoch must be an integer from 0 to 2**30 - 1, but is {epoch!r}.")
        if not is_integer(batch) or (batch and not 0 < batch <= len(self)):
            raise ValueError(
                f"start_batch must be an integer from 0 to {len(self)}, the number of batches in "
                f"an epoch, but is {batch!r}."
            )
        self._epochs.plan(self._rank, Position(entropy, int(epoch), int(batch)))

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
        if info and self._sampler._is_live:
            raise ValueError(
                "The sampler draws from a live buffer or by priority, and a loader worker's copy "
                "of it would go stale. Use num_workers=0."
            )
        if info:
            ForkingPickler.register(EnvSpec, _SpecSender())
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        loop, start = self._epochs.begin(self._rank, info)
        return _Batches(self, loop, start._replace(batch=start.batch + worker), workers)

    def _batches(self, start: Position, step: int) -> Iterator[Any]:
        """Every `step`th batch of an epoch."""
        (rank, world_size), size, sampler = self._find_ranks(), self._batch_size, self._sampler
        # Samples that would be numpy arrays become CPU tensors, with no copy.
        device = None if holds_tensors(contents(sampler[:0])) else torch.device("cpu")
        count = len(self)

        def seed(*key: int) -> np.random.SeedSequence:
            return np.random.SeedSequence(start.entropy, spawn_key=(start.epoch, rank, *key))

        if self._num_batches is None:
            # A rank's share is fixed, so shares are disjoint whatever each rank's seed and epoch.
            share = np.arange(rank, len(sampler), world_size)
            if self._shuffle:
                np.random.default_rng(seed()).shuffle(share)
            # A rank with one item fewer still makes as many batches, or the others would wait.
            bounds = [*np.minimum(np.arange(count) * size, len(share) - 1), count * size]

        def make(number: int) -> Any:
            if self._num_batches is None:
                items = share[bounds[number] : bounds[number + 1]]
                # A full buffer holds fewer steps when its runs get shorter.
                batch = sampler._gather(items % len(sampler) if sampler._is_live else items, device)
            else:
                batch = sampler._sample(np.random.default_rng(seed(number)), size, device)
            if self._transform is None:
                return batch
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(seed(number, 0).generate_state(1)[0]))
                return self._transform(batch)

        return (make(number) for number in range(start.batch, count, step))

    @property
    def _rank(self) -> int:
        return self._find_ranks()[0]

    def _find_ranks(self) -> tuple[int, int]:
        distributed = torch.distributed
        if self._ask_torch and distributed.is_available() and distributed.is_initialized():
            self._ranks = distributed.get_rank(), distributed.get_world_size()
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        self._find_ranks()  # a spawned worker has no process group to ask
        return self.__dict__


class _Batches(Iterator[Any]):
    """One worker's batches of one epoch. Its state is what `StatefulDataLoader` resumes from."""

    def __init__(self, dataset: BatchDataset[Any], loop: int, start: Position, step: int) -> None:
        self._dataset, self._loop, self._step = dataset, loop, step
        self._next = start
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        self._batches = self._batches or self._dataset._batches(self._next, self._step)
        batch = next(self._batches)
        self._next = self._next._replace(batch=self._next.batch + self._step)
        return batch

    def state_dict(self) -> dict[str, int]:
        return self._next._asdict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._next, self._batches = Position(**state), None
        # The loader began an epoch to make this iterator. It is the saved one, and no new one.
        self._dataset._epochs.plan(self._dataset._rank, self._next._replace(batch=0), self._loop)


class _SpecSender:
    """Pickles the spec of a worker's batches once, and small: a camera's bounds take megabytes."""

    _spec: EnvSpec | None = None

    def __call__(self, spec: EnvSpec) -> tuple[Any, ...]:
        if spec is not self._spec:
            self._spec, self._packed = spec, zlib.compress(pickle.dumps(spec))
        return _received_spec, (self._packed,)


@functools.lru_cache(maxsize=8)
def _received_spec(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed))
