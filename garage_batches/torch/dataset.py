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
from garage_batches.core.arrays import Rows
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.schema import contents, holds_tensors
from garage_batches.core.transfer import Movable, MovedT
from garage_batches.sampling.sampler import Sampler
from garage_batches.torch import accelerate_hook
from garage_batches.torch.epochs import Epochs, Position

T = TypeVar("T")


class BatchDataset(IterableDataset[MovedT]):
    """Whole tensor batches from a sampler, for `DataLoader(dataset, batch_size=None)`.

    Each iteration is an epoch with an order or a random stream of its own. The batches depend only
    on the sampler's seed, the epoch and the rank, and not on the number of workers. `len` is the
    number of batches that this rank gets in a whole epoch. One dataset serves one loop at a time.

    It shards itself under `torch.distributed`, Lightning and Accelerate. For the last, it wraps
    `prepare_data_loader`, which then lets each process read its own share of a `BatchDataset`.

    Args:
        sampler: Any sampler. One number is drawn from its stream. If it has no seed, passes have
            the same orders in every job, so that one can resume another's. Workers refuse one that
            changes, as a `Prioritized` or one over a `TrajectoryBuffer` does.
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

    _entropy: int | None = None
    """What its own sampler's seed gave, whatever state has been loaded since."""
    _loaded: Mapping[str, int] | None = None
    """A state to resume from. It is checked when a loop starts, since the ranks are known then."""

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
                "BatchDataset needs a sampler, such as a TransitionSampler, but got a "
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
        self._entropy = int(sampler._rng.integers(2**63))
        if self._is_shuffled_pass and not sampler._is_seeded:
            self._entropy = 0
        self._epochs = Epochs(self._entropy)
        accelerate_hook.install()

    def set_epoch(self, epoch: int, *, start_batch: int = 0) -> None:
        """Make the next iteration this epoch, counted from 0. Epochs advance without this call.

        That iteration leaves out the epoch's first `start_batch` batches, which are never read. To
        resume, give the number that the training loop had taken.
        """
        self._go_to(Position(self._epochs.upcoming(self._rank).entropy, epoch, start_batch, epoch))
        self._loaded = None

    def state_dict(self) -> dict[str, int]:
        """What decides the epochs that have not yet begun."""
        entropy, epoch, batch, rotation = self._epochs.upcoming(self._rank)
        state = {"entropy": entropy, "epoch": epoch, "rotation": rotation}
        return state | ({"start_batch": batch} | self._batching() if batch else {})

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on with the epoch after the one in which `state_dict()` was called."""
        batch, rotation = state.get("start_batch", 0), state.get("rotation", 0)
        self._go_to(Position(state["entropy"], state["epoch"], batch, rotation))
        self._loaded = dict(state) if batch else None

    def _go_to(self, start: Position) -> None:
        entropy, epoch, batch, rotation = start
        if epoch not in range(2**30):
            raise ValueError(f"epoch must be an integer from 0 to 2**30 - 1, but is {epoch!r}.")
        if not is_integer(batch) or (batch and not 0 < batch <= len(self)):
            raise ValueError(
                f"start_batch must be an integer from 0 to {len(self)}, the number of batches in "
                f"an epoch, but is {batch!r}."
            )
        self._epochs.plan(self._rank, Position(entropy, int(epoch), int(batch), int(rotation)))

    def _batching(self) -> dict[str, int]:
        """What else decides which items the first batches of a pass hold."""
        if self._num_batches is not None or self._sampler._is_live:
            return {}
        rank, world_size = self._find_ranks()
        sizes = {"num_items": len(self._sampler), "batch_size": self._batch_size}
        return sizes | {"world_size": world_size, "shuffle": int(self._shuffle), "rank": rank}

    def _check_resumable(self, state: Mapping[str, int]) -> None:
        """Refuse to finish a pass whose earlier batches held other items than they would here."""
        for name, own in self._batching().items():
            if (saved := state.get(name, own)) == own:
                continue
            if name != "rank":
                raise ValueError(
                    f"The state was saved in mid-epoch with {name} {saved}, but here it is {own}, "
                    "so some items would come twice and others never. Use the same, or call "
                    "set_epoch() to start a whole epoch."
                )
            if self._shuffle and state["entropy"] != self._entropy:
                raise ValueError(
                    f"The state was saved in mid-epoch by rank {saved}, with another seed than "
                    f"rank {own} has, so it does not say which items this rank had taken. Give "
                    "all ranks that seed, if they had it. Otherwise load each rank's own state, or "
                    "call set_epoch(epoch, start_batch=taken)."
                )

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
        if start.batch and self._loaded:
            self._check_resumable(self._loaded)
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
            share = _share(len(sampler), rank, world_size, start.rotation if self._shuffle else 0)
            if self._shuffle:
                np.random.default_rng(seed()).shuffle(share)
            # A rank with one item fewer still makes as many batches, or the others would wait.
            bounds = [*np.minimum(np.arange(count) * size, len(share) - 1), count * size]

        def make(number: int) -> Any:
            if self._num_batches is None:
                items = share[bounds[number] : bounds[number + 1]]
                # A full buffer holds fewer steps when its runs get shorter.
                items = items % len(sampler) if sampler._is_live else items
                batch = sampler._gather(items, device, np.random.default_rng(seed(number)))
            else:
                batch = sampler._sample(np.random.default_rng(seed(number)), size, device)
            if self._transform is None:
                return batch
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(seed(number, 0).generate_state(1)[0]))
                return self._transform(batch)

        return (make(number) for number in range(start.batch, count, step))

    @property
    def _is_shuffled_pass(self) -> bool:
        return self._num_batches is None and self._shuffle

    @property
    def _rank(self) -> int | None:
        """None in a process that is alone, or has yet to join the others."""
        rank, world_size = self._find_ranks()
        return rank if world_size > 1 else None

    def _find_ranks(self) -> tuple[int, int]:
        distributed = torch.distributed
        if self._ask_torch and distributed.is_available() and distributed.is_initialized():
            self._ranks = distributed.get_rank(), distributed.get_world_size()
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        self._find_ranks()  # a spawned worker has no process group to ask
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        accelerate_hook.install()


def _share(num_items: int, rank: int, world_size: int, rotation: int) -> Rows:
    """A rank's items: one of each `world_size` in a row, which are rotated at random among ranks.

    No seed enters, so shares are disjoint whatever each rank's seed. Rotation 0 rotates nothing.
    """
    if not rotation or world_size == 1:
        return np.arange(rank, num_items, world_size)
    starts = np.arange(0, num_items, world_size)
    shifts = np.random.default_rng(rotation).integers(world_size, size=len(starts))
    sizes = np.minimum(num_items - starts, world_size)
    share: Rows = (starts + (rank + shifts) % sizes)[rank < sizes]
    return share


class _Batches(Iterator[Any]):
    """One worker's batches of one epoch. Its state is what `StatefulDataLoader` resumes from."""

    def __init__(self, dataset: BatchDataset[Any], loop: int, start: Position, step: int) -> None:
        self._dataset, self._loop, self._step = dataset, loop, step
        self._next = start
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._dataset._batches(self._next, self._step)
            self._count = len(self._dataset)
        self._note_end(self._next.batch + self._step, self._count)
        batch = next(self._batches)
        self._next = self._next._replace(batch=self._next.batch + self._step)
        return batch

    def _note_end(self, batch: int, count: int) -> None:
        # Not left for StopIteration: a loop that goes by `len`, like Lightning's, never meets it.
        if batch >= count:
            self._dataset._epochs.end(self._dataset._rank, self._loop, self._next.rotation)

    def state_dict(self) -> dict[str, int]:
        return self._next._asdict() | self._dataset._batching()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        dataset = self._dataset
        self._next = Position(**{name: state[name] for name in Position._fields if name in state})
        self._batches = None
        if self._next.batch >= self._step:
            dataset._check_resumable(state)
        # The loader began an epoch to make this iterator. It is the saved one, and no new one.
        dataset._epochs.plan(dataset._rank, self._next._replace(batch=0), self._loop)
        self._note_end(self._next.batch, len(dataset))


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
