"""Types of the adapters, `Normalizer` and `flatten`. Each ignore marks a mistake to be found."""

from typing import Any, TypedDict, assert_type

import jax
import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

import garage_batches as gb
from garage_batches import jax as gbj
from garage_batches.torch import (
    BatchDataset,
    TensorSegmentBatch,
    TensorTimeStepBatch,
    to_numpy,
    to_torch,
)

Floats = NDArray[np.float32]
Choices = NDArray[np.int64]


class Seen(TypedDict):
    speed: Floats


def move(segment: gb.SegmentBatch[Seen, Choices], windows: gb.WindowBatch[Seen, Choices]) -> None:
    assert_type(to_torch(segment, "cuda", torch.float32), TensorSegmentBatch)
    assert_type(to_torch(windows).rewards, torch.Tensor)
    assert_type(to_numpy(to_torch(windows)).rewards, NDArray[Any])
    to_torch(segment.rewards)  # type: ignore[arg-type]
    to_torch(segment, dtype=np.float32)  # type: ignore[arg-type]


def move_any_runs(runs: gb.RunBatch) -> None:
    assert_type(to_torch(runs).lengths, torch.Tensor)


def to_jax(steps: gb.TimeStepBatch[Seen, Choices]) -> None:
    assert_type(gbj.to_jax(steps).rewards, jax.Array)
    assert_type(gbj.to_numpy(gbj.to_jax(steps)), gb.TimeStepBatch)


def load(episodes: gb.EpisodeBatch[Seen, Choices]) -> None:
    dataset = BatchDataset(gb.TransitionSampler(episodes), 32)
    assert_type(dataset, BatchDataset[TensorTimeStepBatch])
    for windows in BatchDataset(gb.WindowSampler(episodes, 3), 32):
        assert_type(windows, gb.WindowBatch[Any, Any, torch.Tensor])
    BatchDataset(episodes, 32)  # type: ignore[call-overload]


def transform(episodes: gb.EpisodeBatch[Seen, Choices], normalizer: gb.Normalizer[Seen]) -> None:
    def rewards(steps: TensorTimeStepBatch) -> torch.Tensor:
        return steps.rewards

    sampler = gb.TransitionSampler(episodes)
    assert_type(BatchDataset(sampler, 32, transform=rewards), BatchDataset[torch.Tensor])
    assert_type(
        next(iter(BatchDataset(sampler, 32, transform=normalizer.apply))).rewards, torch.Tensor
    )
    BatchDataset(sampler, 32).set_epoch(1, start_batch=2)
    BatchDataset(sampler, 32, transform=normalizer)  # type: ignore[call-overload]


def unparametrized(dataset: BatchDataset, normalizer: gb.Normalizer) -> None:
    assert_type(next(iter(dataset)), Any)
    assert_type(normalizer.mean, Any)


def normalize(episodes: gb.EpisodeBatch[Seen, Floats], tensor: torch.Tensor) -> None:
    normalizer = gb.Normalizer.fit(episodes)
    assert_type(normalizer.std, Seen)
    assert_type(normalizer.normalize(episodes.observations), Seen)
    assert_type(gb.Normalizer.fit(episodes, "actions").mean, Floats)
    assert_type(normalizer.invert(tensor), torch.Tensor)
    assert_type(normalizer.normalize([1.0]), NDArray[Any])
    assert_type(normalizer.apply(episodes), gb.EpisodeBatch[Seen, Floats])
    assert_type(gb.Normalizer.fit(episodes, method="quantile", keys=["speed"]).low, Seen | None)
    normalizer.apply(episodes.observations)  # type: ignore[type-var]
    gb.Normalizer.fit(episodes, method="max")  # type: ignore[call-overload]
    gb.Normalizer.fit(episodes.actions)  # type: ignore[call-overload]


def flatten(space: spaces.Box, array: Floats, tensor: torch.Tensor, seen: Seen) -> None:
    assert_type(gb.flatten(space, array), NDArray[Any])
    assert_type(gb.flatten(space, tensor), torch.Tensor)
    gb.flatten(space, seen).reshape(-1)
