"""Runs with vector rewards, and the same runs with one component alone."""

import attrs
import numpy as np

from tests.builders import MID, TERMINAL, TIMEOUT, runs


def with_rewards(batch, rewards):
    """The batch with rewards of any shape."""
    shape = rewards.shape[batch.step_types.ndim :]
    return batch.evolve(env_spec=attrs.evolve(batch.env_spec, reward_shape=shape), rewards=rewards)


def component(batch, entry):
    return with_rewards(batch, batch.rewards[..., *entry].copy())


def paying(shape, lengths=(4, 3, 2)):
    """Runs that terminate, time out and are cut. No two of their rewards are equal."""
    seen = [range(100 * i, 100 * i + length + 1) for i, length in enumerate(lengths)]
    rewards = np.arange(1, sum(lengths) * np.prod(shape, dtype=int) + 1, dtype=np.float32)
    return with_rewards(runs(seen, [TERMINAL, TIMEOUT, MID]), rewards.reshape(-1, *shape))


def add_step_by_step(target, batch):
    """Give a builder or a buffer each step of the runs, as one environment would."""
    for run in batch:
        target.start(run.observations[0])
        for step in run.to_time_steps():
            names = "actions", "next_observations", "rewards", "terminals", "timeouts"
            target.add(*(getattr(step, name)[0] for name in names))
