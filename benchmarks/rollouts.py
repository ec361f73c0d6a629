"""Random rollouts for the GAE benchmarks."""

import functools

import numpy as np
from gymnasium import spaces

import garage_batches as gb

CONSTANTS = {"gamma": 0.99, "gae_lambda": 0.95}


def rollout(envs, length):
    """`functional.gae`'s five [N, T] arrays in float32. 0.5% of steps end, half by time-out."""
    rng = np.random.default_rng(0)
    rewards, values, next_values = rng.standard_normal((3, envs, length), np.float32)
    draws = rng.random((envs, length), np.float32)
    goes_on = draws[:, :-1] >= 0.005
    next_values[:, :-1][goes_on] = values[:, 1:][goes_on]
    return rewards, values, next_values, draws < 0.0025, (draws >= 0.0025) & (draws < 0.005)


def generalisations(gae, arrays, convert=np.asarray):
    """For each: its name, a call of `gae`, the name of its peer, the peer, and the target."""
    floats, flags = arrays[:3], [convert(x) for x in arrays[3:]]

    def call(floats, **changes):
        return functools.partial(gae, *map(convert, floats), *flags, **CONSTANTS | changes)

    gammas = convert(np.full_like(floats[0], CONSTANTS["gamma"]))
    yield "a gamma for each step", call(floats, gamma=gammas), "one gamma", call(floats), 1.5
    for count in (2, 8):
        together = call([np.stack([x] * count, -1) for x in floats])
        apart = [call([x.copy() for x in floats]) for _ in range(count)]
        yield f"{count} rewards", together, "each in turn", lambda a=apart: [f() for f in a], 1


def as_segment(rewards, values, next_values, terminated, truncated):
    """The same rollout as a segment, and the keyword arguments that `gb.gae` takes with it."""
    envs, length = rewards.shape
    segment = gb.SegmentBatch(
        env_spec=gb.EnvSpec(spaces.Discrete(1), spaces.Discrete(1)),
        observations=np.zeros((envs, length + 1), np.int8),
        final_observations=np.zeros(np.count_nonzero(terminated | truncated), np.int8),
        actions=np.zeros((envs, length), np.int8),
        rewards=rewards.copy(),
        step_types=gb.StepType.from_flags(terminated, truncated, False),
    )
    return segment, {
        "values": values,
        "last_values": next_values[:, -1].copy(),
        "timeout_values": next_values[truncated],
    }
