"""Dividing a batch: into minibatches for one pass, or into a training and a validation set."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import fraction, positive, type_of
from garage_batches.core.arrays import Array, Rows, take, to_device
from garage_batches.core.schema import rebuild
from garage_batches.core.table import runs_of
from garage_batches.core.types import ActT, ArrayT, ObsT, Seed
from garage_batches.core.unknown import BOUNDARIES, require_known
from garage_batches.sampling.groups import episode_groups

if TYPE_CHECKING:
    from garage_batches.datasets.dataset import Dataset

Sequences = TypeVar("Sequences", bound=SegmentBatch[Any, Any, Any] | RunBatch[Any, Any, Any])


def minibatches(
    batch: BatchBase[ObsT, ActT, ArrayT],
    batch_size: int,
    *,
    seed: Seed = None,
    shuffle: bool = True,
    drop_last: bool = False,
) -> Iterator[TimeStepBatch[ObsT, ActT, ArrayT]]:
    """Yield every step once, in `TimeStepBatch`es on the batch's device, with all its infos.

    Args:
        batch: Any batch. A segment's invalid slots are left out.
        batch_size: The steps in each minibatch. The last has what remains.
        seed: The same integer gives the same order. For a new order in each epoch of a seeded
            run, pass one `np.random.Generator` to every call.
        shuffle: If false, keep the order of `batch.to_time_steps()`.
        drop_last: Leave out a last minibatch that is short.
    """
    if not isinstance(batch, BatchBase):
        raise TypeError(f"minibatches() needs a batch, but got a {type_of(batch)}.")
    size = positive("batch_size", batch_size)
    steps = batch.to_time_steps()
    starts = range(0, len(steps) - (size - 1 if drop_last else 0), size)
    if not shuffle:
        return (steps[start : start + size] for start in starts)
    order = to_device(np.random.default_rng(seed).permutation(len(steps)), steps._device)

    def pick(rows: Array) -> TimeStepBatch[ObsT, ActT, ArrayT]:
        # Indexing would check the rows' range, and so wait for the device.
        return rebuild(steps, lambda _, x: take(x, rows))

    return (pick(order[start : start + size]) for start in starts)


def sequence_minibatches(
    segment: Sequences, num_envs: int, *, seed: Seed = None
) -> Iterator[Sequences]:
    """Yield every row of a segment once, whole, in shuffled segments of `num_envs` rows.

    The last has the rows that remain. A run batch is dealt out in whole runs in the same way.
    `seed` is as for `minibatches`.
    """
    if not isinstance(segment, (SegmentBatch, RunBatch)):
        raise TypeError(
            "sequence_minibatches() needs steps in order (a segment or a run batch), but got a "
            f"{type_of(segment)}."
        )
    size = positive("num_envs", num_envs)
    order = np.random.default_rng(seed).permutation(len(segment))
    rows: Any = segment
    return (rows[order[start : start + size]] for start in range(0, len(order), size))


R = TypeVar("R", bound=RunBatch[Any, Any, Any])


@overload
def train_val_split(batch: R, val_fraction: float, *, seed: Seed) -> tuple[R, R]: ...
@overload
def train_val_split(
    batch: SegmentBatch[ObsT, ActT, ArrayT], val_fraction: float, *, seed: Seed
) -> tuple[TrajectoryBatch[ObsT, ActT, ArrayT], TrajectoryBatch[ObsT, ActT, ArrayT]]: ...
@overload
def train_val_split(
    batch: "Dataset[ObsT, ActT]", val_fraction: float, *, seed: Seed, lazy: Literal[False] = False
) -> tuple[RunBatch[ObsT, ActT], RunBatch[ObsT, ActT]]: ...
@overload
def train_val_split(
    batch: "Dataset[ObsT, ActT]", val_fraction: float, *, seed: Seed, lazy: Literal[True]
) -> "tuple[Dataset[ObsT, ActT], Dataset[ObsT, ActT]]": ...
def train_val_split(
    batch: Any, val_fraction: float, *, seed: Seed, lazy: bool = False
) -> tuple[Any, Any]:
    """Deal whole episodes at random into a training and a validation batch, each in the old order.

    Runs with the same observations and actions stay on one side, and so do the pieces of one
    episode. `val_fraction` counts runs, and is met as nearly as that allows. Unless it is 0 or 1,
    neither side is empty. A segment gives its trajectories, and a `Dataset` is read into memory.
    With `lazy`, it gives two views of the same runs instead. Images are read only where the other
    observations cannot tell runs apart, and then few of them.
    """
    runs = runs_of(batch, "train_val_split()")
    if lazy and isinstance(runs, RunBatch):
        raise TypeError(f"lazy=True is for a Dataset, but a {type_of(batch)} is in memory already.")
    share = fraction("val_fraction", val_fraction)
    if 0 < share < 1:
        groups = _groups(runs, has_gaps=not isinstance(batch, SegmentBatch))
        held_out = _held_out(np.bincount(groups), round(share * len(runs)), seed)[groups]
    else:
        held_out = np.full(len(runs), share == 1)
    pick = runs.select if lazy else runs.__getitem__
    return pick(np.flatnonzero(~held_out)), pick(np.flatnonzero(held_out))


def _groups(runs: Any, has_gaps: bool) -> Rows:
    """The number of each run's episode. There are at least two."""
    require_known(runs.unknown, "A split by episode", BOUNDARIES)
    if len(runs) < 2:
        raise ValueError(f"A split needs at least 2 runs, but the batch has {len(runs)}.")
    for by_rewards in (False, True):  # a bandit's episodes may differ in nothing else
        if (groups := episode_groups(runs._table, has_gaps=has_gaps, by_rewards=by_rewards)).any():
            return groups
    raise ValueError(
        f"A split needs at least 2 different episodes, but all {len(runs)} runs are copies or "
        "pieces of one, so whatever was held out would be trained on. Record more varied episodes, "
        "or choose the runs by indexing."
    )


def _held_out(sizes: Rows, wanted: int, seed: Seed) -> NDArray[np.bool_]:
    """Some groups but not all, at random, with about `wanted` runs between them."""
    order = np.random.default_rng(seed).permutation(len(sizes))
    chosen: list[int] = []
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if size < 2 * wanted and len(chosen) < len(sizes) - 1:  # it brings the count nearer
            chosen.append(group)
            wanted -= size
    held_out = np.zeros(len(sizes), bool)
    held_out[chosen or order[sizes[order].argmin()]] = True
    return held_out
