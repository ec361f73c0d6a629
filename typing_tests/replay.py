"""Observation and action types flow from a spec through a buffer, its samplers and priorities."""

from typing import Any, assert_type

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

import garage_batches as gb
from typing_tests.usage import Choices, Seen

Steps = gb.TimeStepBatch[Seen, Choices]


def in_numpy(spec: gb.EnvSpec[Seen, Choices], episodes: gb.EpisodeBatch[Seen, Choices]) -> None:
    buffer = gb.TrajectoryBuffer(spec, 1000, compression="zstd")
    buffer.extend(episodes)
    assert_type(buffer.to_trajectories(), gb.TrajectoryBatch[Seen, Choices])
    assert_type(gb.WindowSampler(buffer, 4).sample(8), gb.WindowBatch[Seen, Choices])
    prioritized = gb.Prioritized(gb.TransitionSampler(buffer, n_steps=3, gamma=0.99))
    draw = prioritized.draw(8, beta=0.5)
    assert_type(draw.batch, Steps)
    prioritized.update(draw.ids, torch.ones(8))
    mixture = gb.Mixture([prioritized, gb.TransitionSampler(episodes)], [1, 1])
    assert_type(mixture.draw(8, beta=1).batch, Steps)
    assert_type(
        gb.TrajectoryBuffer[Seen, Choices].load("replay").env_spec, gb.EnvSpec[Seen, Choices]
    )
    buffer.extend(episodes.to_time_steps())  # type: ignore[arg-type]
    gb.Prioritized(buffer)  # type: ignore[arg-type]


def on_a_device(spec: gb.EnvSpec[Seen, Choices]) -> None:
    buffer = gb.TrajectoryBuffer(spec, 1000, num_envs=8, device="cuda")
    assert_type(gb.TransitionSampler(buffer).sample(8).rewards, torch.Tensor)


def stacking(env: VectorEnv[Seen, NDArray[np.int64], NDArray[Any]]) -> None:
    assert_type(gb.FrameStack(4).wrap(env), VectorEnv[Any, NDArray[np.int64], NDArray[Any]])
