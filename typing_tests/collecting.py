"""Collecting, as type checkers see it. Each ignore marks a mistake that they must find."""

from typing import Any, TypedDict, assert_type

import gymnasium as gym
import numpy as np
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
