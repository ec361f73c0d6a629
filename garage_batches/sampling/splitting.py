"""Holding out whole runs."""

from typing import Any, TypeVar, overload

import numpy as np

from garage_batches.batches.runs import RunBatch
from garage_batches.core.arguments import fraction
from garage_batches.sampling.drawing import Seed
from garage_batches.sampling.window import ordered

R = TypeVar("R", bound=RunBatch[Any, Any, Any])


@overload
def train_val_split(batch: R, val_fraction: float, *, seed: Seed) -> tuple[R, R]: ...
@overload
def train_val_split(batch: Any, val_fraction: float, *, seed: Seed) -> tuple[Any, Any]: ...
def train_val_split(batch: Any, val_fraction: float, *, seed: Seed) -> tuple[Any, Any]:
    """Deal whole runs at random into a training and a validation batch, each in the old order.

    `val_fraction` counts runs, and is rounded to the nearest. Unless it is 0 or 1, neither side is
    empty. A segment gives its trajectories, and a `Dataset` is read into memory.
    """
    runs = ordered(batch, "train_val_split()")
    share, count = fraction("val_fraction", val_fraction), len(runs)
    held_out = round(share * count)
    if 0 < share < 1:
        if count < 2:
            raise ValueError(f"A split needs at least 2 runs, but the batch has {count}.")
        held_out = min(max(held_out, 1), count - 1)
    order = np.random.default_rng(seed).permutation(count)
    return runs[np.sort(order[held_out:])], runs[np.sort(order[:held_out])]
