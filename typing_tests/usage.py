"""User code that mypy reads and nothing runs. Each ignore marks a mistake that it must find."""

from typing import Any, TypedDict, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

import garage_batches as gb
from garage_batches.torch import TensorEpisodeBatch, TensorTimeStepBatch, to_numpy, to_torch

Floats = NDArray[np.float32]
Choices = NDArray[np.int64]


class Seen(TypedDict):
    pixels: NDArray[np.uint8]
    speed: Floats


def construct(spec: gb.EnvSpec, seen: Seen, actions: Choices, rewards: Floats) -> None:
    batch = gb.TimeStepBatch(
        env_spec=spec,
        observations=seen,
        actions=actions,
        rewards=rewards,
        next_observations=seen,
        terminals=rewards > 0,
    )
    assert_type(batch, gb.TimeStepBatch[Seen, Choices])
    batch.rewards = rewards  # type: ignore[misc]
    gb.TimeStepBatch(env_spec=spec)  # type: ignore[call-arg]


def clone(batch: gb.Batch[Seen, Choices]) -> None:
    assert_type(batch.observations["speed"], Floats)
    assert_type(batch.next_observations, Seen)
    assert_type(batch.actions, Choices)
    batch.observations["sped"]  # type: ignore[typeddict-item]


def reshape(episodes: gb.EpisodeBatch[Seen, Choices]) -> None:
    clone(episodes)
    assert_type(episodes[0], gb.EpisodeBatch[Seen, Choices])
    assert_type(episodes.split(), list[gb.EpisodeBatch[Seen, Choices]])
    assert_type(episodes.concatenate(episodes, episodes), gb.EpisodeBatch[Seen, Choices])
    assert_type(episodes.to_trajectories(), gb.TrajectoryBatch[Seen, Choices])
    assert_type(episodes.to_time_steps().next_observations, Seen)
    assert_type(episodes.next_observations, Seen)
    assert_type(episodes.padded_observations, Seen)
    assert_type(episodes.total_rewards, NDArray[Any])
    assert_type(episodes.actions_list, list[Choices])


def estimate(runs: gb.RunBatch, values: Floats, tensor: torch.Tensor) -> None:
    assert_type(gb.returns_to_go(runs, gamma=0.9), NDArray[Any])
    assert_type(gb.gae(runs, values, gamma=0.9, gae_lambda=0.9), Floats)
    assert_type(gb.vtrace(runs, tensor, tensor, gamma=0.9).targets, torch.Tensor)
    gb.returns_to_go(runs.to_time_steps(), gamma=0.9)  # type: ignore[arg-type]
    gb.returns_to_go(runs, gamma=0.9, backend="cuda")  # type: ignore[arg-type]


def move(episodes: gb.EpisodeBatch) -> None:
    moved = to_torch(episodes, "cuda")
    assert_type(moved, TensorEpisodeBatch)
    assert_type(moved.terminals, torch.Tensor)
    assert_type(moved.to_time_steps(), TensorTimeStepBatch)
    assert_type(gb.returns_to_go(moved, gamma=0.9), torch.Tensor)
    assert_type(to_numpy(moved), gb.EpisodeBatch)
