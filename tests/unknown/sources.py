"""A source for each unknown, and the batches that it may stand for.

Two episodes see 0, 1, 2, (3) and 10, 11, 12, (13). A step is told by its observation.
"""

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT

LINE = spaces.Box(-np.inf, np.inf, (1,), np.float32)
SPEC = gb.EnvSpec(LINE, LINE)
SEEN = np.float32([0, 1, 2, 10, 11, 12])[:, None]
REWARDS = np.float32([1, 2, 3, 4, 5, 6])
LAST = np.arange(6) % 3 == 2


def truth(ending=TIMEOUT, rewards=REWARDS, finals=(3, 13), seen=SEEN, lengths=(3, 3)):
    """Runs of which everything is known. An `ending` of MID is a cut."""
    types = [x for length in lengths for x in (*[FIRST, *[MID] * length][: length - 1], ending)]
    return gb.TrajectoryBatch.from_arrays(
        env_spec=SPEC,
        observations=seen,
        last_observations=np.float32(finals)[:, None],
        actions=seen + 0.5,
        rewards=rewards,
        step_types=np.array(types, np.int8),
        lengths=list(lengths),
    )


def table(seen=SEEN, **columns):
    usual = {"observations": seen, "actions": seen + 0.5, "next_observations": seen + 1}
    given = usual | {"rewards": REWARDS} | columns
    return {name: x for name, x in given.items() if x is not None}


def read(data, **options):
    return gb.read(data, env_spec=SPEC, **options)


def without_rewards():
    paths = truth().to_list()
    return gb.TrajectoryBatch.from_list(SPEC, [path | {"rewards": None} for path in paths])


def ant_maze():
    """The terminal flag marks success, or else there are episodes of 4, 1 and 1 steps."""
    seen = np.arange(6, dtype=np.float32)[:, None]
    return table(seen, terminals=np.arange(6) >= 3, timeouts=np.arange(6) == 5)


def _maze_truths():
    seen = ant_maze()["observations"]
    apart = truth(TERMINAL, finals=(4, 5, 6), seen=seen, lengths=(4, 1, 1))
    return [apart, truth(TERMINAL, finals=(6,), seen=seen, lengths=(6,))]


NEVER = np.zeros(6, bool)
EPISODE = np.arange(6) // 3

# By name: what makes the source, what is unknown about it, and the truths.
SOURCES = {
    "dones": (
        lambda: read(table(dones=LAST)),
        {"endings"},
        lambda: [truth(TERMINAL), truth(TIMEOUT)],
    ),
    "ids": (
        lambda: read(table(episode=EPISODE)),
        {"endings"},
        lambda: [truth(TERMINAL), truth(TIMEOUT), truth(MID)],
    ),
    "no rewards": (
        without_rewards,
        {"rewards"},
        lambda: [truth(), truth(rewards=-REWARDS)],
    ),
    "no finals": (
        lambda: read(table(next_observations=None, terminals=NEVER, timeouts=LAST)),
        {"final_observations"},
        lambda: [truth(), truth(finals=(-7, -8))],
    ),
    "robot": (
        lambda: read(table(next_observations=None, episode=EPISODE)),
        {"endings", "final_observations"},
        lambda: [truth(TERMINAL), truth(TIMEOUT, finals=(-7, -8)), truth(MID)],
    ),
    "ant maze": (lambda: read(ant_maze()), {"boundaries"}, _maze_truths),
}
