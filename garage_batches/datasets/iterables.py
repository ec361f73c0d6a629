"""Storing any iterable of run batches, of which only the latest is held."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np

from garage_batches.batches.base import BatchBase
from garage_batches.batches.runs import RunBatch
from garage_batches.core.arguments import type_of
from garage_batches.files.paths import is_path

Batches = Iterable[RunBatch[Any, Any, Any]]


def is_batches(x: object) -> TypeGuard[Batches]:
    """Whether `x` is an iterable, other than those that are passed for a batch by mistake."""
    return np.iterable(x) and not (is_path(x) or isinstance(x, BatchBase | Mapping | np.ndarray))


def with_runs(batches: Batches) -> Iterator[RunBatch[Any, Any, Any]]:
    """Those that have runs, or else the last one."""
    batch, has_runs = None, False
    for number, batch in enumerate(batches):
        if not isinstance(batch, RunBatch):
            raise TypeError(
                "Each item of the iterable must be an EpisodeBatch or a TrajectoryBatch, but item "
                f"{number} is of type {type_of(batch)}. A segment has to_trajectories(), and "
                "read() takes episodes as dicts."
            )
        if len(batch):
            has_runs = True
            yield batch
    if batch is None:
        raise ValueError("The iterable gave no batch, so there is no spec to store.")
    if not has_runs:
        yield batch
