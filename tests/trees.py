"""Batches for the tests of torch's and JAX's pytrees."""

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from tests.batches.test_operations import three_runs
from tests.batches.test_segments import segment
from tests.builders import two_episodes


def dict_steps():
    """Three steps whose observations are a Dict with its keys out of alphabetical order."""
    box = spaces.Box(-99, 99, ())
    space = spaces.Dict([("z", box), ("a", spaces.Tuple([box, box]))])
    seen = {"z": [1.0, 2.0, 3.0], "a": ([4.0, 5.0, 6.0], [7.0, 8.0, 9.0])}
    return gb.TimeStepBatch.from_arrays(
        env_spec=gb.EnvSpec(space, spaces.Discrete(2)),
        observations=seen,
        next_observations=seen,
        actions=[0, 1, 0],
        rewards=np.float32([10, 20, 30]),
        terminals=[False, False, True],
        agent_infos={"policy": {"value": np.float32([1, 1, 2])}},
    )


def every_type():
    windows = gb.WindowSampler(two_episodes(), offsets={"observations": [0, 1], "rewards": [0]})
    return [
        dict_steps(),
        gb.n_step(two_episodes(), 2, gamma=0.5),
        three_runs(),
        two_episodes(),
        segment(),
        windows[:3],
    ]
