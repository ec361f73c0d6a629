"""The data that garage's callers build, with every value distinct."""

import numpy as np
from gymnasium import spaces

import garage_batches as gb

LENGTHS = [10, 20, 7, 25, 25, 40, 10, 5]


def garage_spec(box=spaces.Box):
    observation_space = box(low=1, high=np.inf, shape=(4, 3, 2), dtype=np.float32)
    return gb.EnvSpec(observation_space, spaces.MultiDiscrete([2, 5]), max_episode_length=100)


def observations(count, start=1):
    """Stacked, as garage's are, so that they own their memory."""
    return np.stack(np.arange(start, start + count * 24, dtype=np.float32).reshape(-1, 4, 3, 2))


def _steps(count, spec):
    actions = np.stack([np.arange(count) % 2, np.arange(count) % 5], axis=1)
    return {
        "env_spec": spec or garage_spec(),
        "observations": observations(count),
        "actions": actions,
        "rewards": np.arange(count),
        "env_infos": {
            "goal": np.arange(2.0 * count).reshape(count, 2).copy(),
            "foo": np.arange(count),
        },
        "agent_infos": {"prev_action": actions, "hidden": np.arange(count)},
    }


def step_data(spec=None):
    return _steps(2, spec) | {
        "next_observations": observations(2, start=100),
        "step_types": np.array([gb.StepType.FIRST, gb.StepType.TERMINAL], dtype=gb.StepType),
        "episode_infos": {"task": np.arange(2)},
    }


def episode_data(spec=None):
    types = gb.StepType
    step_types = [t for n in LENGTHS for t in [types.FIRST, *[types.MID] * (n - 2), types.TERMINAL]]
    step_types[-1] = types.TIMEOUT
    return _steps(sum(LENGTHS), spec) | {
        "last_observations": observations(8, start=10_000),
        "step_types": np.array(step_types, dtype=gb.StepType),
        "lengths": np.array(LENGTHS),
        "episode_infos": {"task_one_hot": np.eye(2)[np.arange(8) % 2]},
    }


KINDS = [
    (gb.TimeStepBatch, step_data),
    (gb.EpisodeBatch, episode_data),
    (gb.TrajectoryBatch, episode_data),
]
