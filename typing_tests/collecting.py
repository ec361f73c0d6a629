"""Collecting, as type checkers see it. Each ignore marks a mistake that they must find."""

from typing import Any, TypedDict, assert_type

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

import garage_batches as gb

Floats = NDArray[np.float32]
Choices = NDArray[np.int64]


class Seen(TypedDict):
    speed: Floats


def specs(
    cart: gym.Env[Floats, int],
    lake: gym.Env[np.int64, np.int64],
    arm: gym.Env[Seen, Floats],
    carts: VectorEnv[Floats, Choices, Floats],
) -> None:
    assert_type(gb.EnvSpec.from_env(cart), gb.EnvSpec[Floats, NDArray[Any]])
    assert_type(gb.EnvSpec.from_env(lake), gb.EnvSpec[NDArray[Any], NDArray[Any]])
    assert_type(gb.EnvSpec.from_env(arm), gb.EnvSpec[Seen, Floats])
    assert_type(gb.EnvSpec.from_env(carts), gb.EnvSpec[Floats, Choices])
    assert_type(gb.EnvSpec.from_env(gym.make("CartPole-v1")), gb.EnvSpec[Any, Any])
    assert_type(gb.EnvSpec.from_env(gym.make_vec("CartPole-v1")), gb.EnvSpec[Any, Any])


def collect(
    cart: gym.Env[Floats, int],
    arms: VectorEnv[Seen, Floats, Floats],
    spec: gb.EnvSpec[Seen, Choices],
    maybe: gb.EnvSpec | None,
) -> None:
    collector = gb.Collector(cart, lambda seen: 0, np.random.SeedSequence(0))
    assert_type(collector.episodes(1), gb.EpisodeBatch[Floats, NDArray[Any]])
    assert_type(next(collector.stream(1)).observations, Floats)
    assert_type(collector.salvage().observations, Floats)
    assert_type(gb.Collector(arms, lambda seen: 0).segment(1), gb.SegmentBatch[Seen, Floats])
    made = gym.make("CartPole-v1")
    assert_type(gb.Collector(made, lambda seen: 0).episodes(1), gb.EpisodeBatch)
    assert_type(gb.Collector(made, abs, env_spec=spec).episodes(1), gb.EpisodeBatch[Seen, Choices])
    gb.Collector(made, abs, env_spec=maybe).episodes(1)
    assert_type(gb.Collector(gb.FrameStack(4).wrap(arms), abs).episodes(1).rewards, NDArray[Any])


class Counting(gb.Recorder):
    steps = 0


def record(
    cart: gym.Env[Floats, int],
    arms: VectorEnv[Seen, Floats, Floats],
    spec: gb.EnvSpec[Seen, Choices],
) -> None:
    recorder = gb.Recorder(cart)
    single: gym.Env[Floats, int] = recorder
    assert_type(recorder.reset(seed=0)[0], Floats)
    assert_type(recorder.step(gb.PolicyStep(0))[0], Floats)
    assert_type(recorder.drain(), gb.TrajectoryBatch[Floats, NDArray[Any]])
    assert_type(gb.Collector(recorder, abs).episodes(1).observations, Floats)
    recorder.drian()  # type: ignore[attr-defined]
    many: VectorEnv[Seen, Floats, Floats] = gb.Recorder(arms)
    assert_type(gb.Recorder(arms).num_envs, int)
    assert_type(gb.Recorder(arms).drain(), gb.TrajectoryBatch[Seen, Floats])
    assert_type(gb.Recorder(single, env_spec=spec).drain(), gb.TrajectoryBatch[Seen, Choices])
    assert_type(gb.Recorder(gym.make("CartPole-v1")).drain(), gb.TrajectoryBatch)
    assert_type(Counting(many).steps, int)
    gym.wrappers.TimeLimit(recorder, 5).close()


def build(spec: gb.EnvSpec[Seen, Choices], seen: Seen, actions: Choices, paid: Floats) -> None:
    builder = gb.SegmentBuilder(spec, 4, 8)
    builder.start(seen)
    builder.add(actions, seen, paid, [False] * 4, None, [{"lives": 3}] * 4)
    assert_type(builder.build(), gb.SegmentBatch[Seen, Choices])
    assert_type(gb.SegmentBuilder(spec, 4, 8, device="cuda").build().rewards, torch.Tensor)
