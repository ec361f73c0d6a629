"""Small batches that tests share, and checks that they share."""

import attrs
import numpy as np
from gymnasium import spaces

import garage_batches as gb

FIRST, MID, TERMINAL, TIMEOUT = gb.StepType
SCALAR_SPEC = gb.EnvSpec(spaces.Box(-np.inf, np.inf, (), np.float32), spaces.Discrete(2))


def runs(observations, endings, rewards=None, cls=gb.TrajectoryBatch, **fields):
    """Runs of scalar observations, T + 1 for each. An ending is TERMINAL, TIMEOUT or MID (cut)."""
    lengths = [len(seen) - 1 for seen in observations]
    step_types = []
    for length, ending in zip(lengths, endings, strict=True):
        run = [FIRST] + [MID] * (length - 1)
        step_types += run if ending == MID else [*run[:-1], ending]
    return cls.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=np.float32([x for seen in observations for x in seen[:-1]]),
        last_observations=np.float32([seen[-1] for seen in observations]),
        actions=np.arange(sum(lengths)) % 2,
        rewards=np.ones(sum(lengths)) if rewards is None else rewards,
        step_types=np.array(step_types, gb.StepType),
        lengths=lengths,
        **fields,
    )


def two_episodes(**fields):
    """A sees 1 to 4 and terminates at 5. B sees 101 to 103 and times out at 104. Rewards are 1."""
    seen = [[1, 2, 3, 4, 5], [101, 102, 103, 104]]
    return runs(seen, [TERMINAL, TIMEOUT], cls=gb.EpisodeBatch, **fields)


def assert_frozen(value):
    """Every array in a batch or nest is read-only."""
    if isinstance(value, np.ndarray):
        assert not value.flags.writeable
    elif isinstance(value, (dict, tuple, list)):
        for member in value.values() if isinstance(value, dict) else value:
            assert_frozen(member)
    elif attrs.has(type(value)) and not isinstance(value, gb.EnvSpec):
        assert_frozen(attrs.astuple(value, recurse=False))
