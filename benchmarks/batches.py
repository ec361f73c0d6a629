"""Constructing, splitting and joining batches, and importing the package.

The data is 1,000,000 steps in 1,000 episodes, with 17 observation and 6 action floats. "A copy" is
`x.copy()` of each array. Each derived result is computed from a batch that has nothing cached. The
growth rows give the factor by which ten times the data multiplies the cost of one pass through
construction, `to_time_steps`, `concatenate` and `gae`, beside the same factor for a copy.

Importing is timed in a new process, from compiled bytecode as after an install. Ours includes
gymnasium's. The round with the median ratio is shown.
"""

import compileall
import functools
import subprocess
import sys

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

import garage_batches as gb
from benchmarks.harness import (
    Row,
    best_times,
    episode_arguments,
    median_round,
    peak_bytes,
    race,
    report,
)
from benchmarks.peers import torchrl_gae


def arrays_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


def copier(arguments):
    arrays = list(arrays_of(arguments).values())
    return lambda: [x.copy() for x in arrays]


def step_arguments(episodes):
    steps = episodes.to_time_steps()
    names = ("observations", "actions", "rewards", "next_observations", "step_types")
    return {"env_spec": steps.env_spec} | {name: getattr(steps, name).copy() for name in names}


def as_tensordict(arguments, size):
    arrays = {k: torch.tensor(x) for k, x in arrays_of(arguments).items() if len(x) == size}
    return TensorDict(arrays, [size])


def constructing(arguments):
    def construct():
        return gb.EpisodeBatch(**arguments)

    yield race(
        "construct, with unbounded observations", construct, "a copy", copier(arguments), 1.5
    )
    # Bounds that differ by entry, as joints have, which one minimum and maximum cannot settle.
    reach = np.abs(np.concatenate([arguments["observations"], arguments["last_observations"]])).max(
        0
    )
    spec = gb.EnvSpec(spaces.Box(-reach, reach), arguments["env_spec"].action_space)
    bounded = functools.partial(gb.EpisodeBatch, **arguments | {"env_spec": spec})
    yield race("construct, with a bound for each entry", bounded, "a copy", copier(arguments), 1.5)
    size = sum(x.nbytes for x in arrays_of(arguments).values())
    yield Row("construct: extra memory", peak_bytes(construct), "the arrays", size, 0.1, "B")
    small = episode_arguments([64] * 4)
    steps = step_arguments(gb.EpisodeBatch(**small))
    for cls, given in ((gb.TimeStepBatch, steps), (gb.EpisodeBatch, small)):
        work = f"construct 256 steps, `{cls.__name__}`"
        yield race(work, lambda cls=cls, given=given: cls(**given), "a copy", copier(given), 17)


def reshaping(arguments):
    batch = gb.EpisodeBatch(**arguments)
    small = step_arguments(gb.EpisodeBatch(**episode_arguments([64] * 4)))
    steps, peer = gb.TimeStepBatch(**small), as_tensordict(small, 256)
    yield race("`split()` of 256 steps", steps.split, "tensordict", lambda: peer.unbind(0), 1)
    whole, lengths = as_tensordict(arguments, batch.num_steps), batch.lengths.tolist()
    work = "`split()` of 1,000 episodes"
    yield race(work, batch.split, "tensordict", lambda: whole.split(lengths), 1)
    copy, parts = copier(arguments), batch.split()
    yield race("`to_time_steps()`", lambda: batch[:].to_time_steps(), "a copy", copy, 1.5)
    work = "`concatenate` of 1,000 episodes"
    yield race(work, lambda: gb.EpisodeBatch.concatenate(*parts), "a copy", copy, 1.5)


def advantages(arguments):
    batch = gb.EpisodeBatch(**arguments)
    values = np.random.default_rng(1).standard_normal(batch.num_steps, np.float32)
    last = np.zeros(len(batch), np.float32)

    def ours():
        return gb.gae(batch[:], values, gamma=0.99, gae_lambda=0.95, last_values=last)

    following = np.roll(values, -1)
    following[np.cumsum(batch.lengths) - 1] = last
    flat = (batch.rewards, values, following, batch.terminals, batch.timeouts)
    peers = torchrl_gae(*(x.reshape(len(batch), -1) for x in flat), 0.99, 0.95)
    np.testing.assert_allclose(peers[0]().reshape(-1), ours(), atol=1e-3)
    mine, *theirs = best_times(ours, *peers, rounds=5)
    yield Row("`gae` of the episodes, numba", mine, "TorchRL", min(theirs), 1 / 15)


def growth():
    def costs(lengths):
        arguments = episode_arguments(lengths)
        values = arguments["rewards"].copy()

        def work():
            batch = gb.EpisodeBatch(**arguments)
            batch.to_time_steps()
            gb.EpisodeBatch.concatenate(batch[:1], batch[1:])
            gb.gae(batch, values, gamma=0.99, gae_lambda=0.95, last_values=values[: len(batch)])

        copy = copier(arguments)
        return np.array([*best_times(work, copy, rounds=4), peak_bytes(work), peak_bytes(copy)])

    even = costs([1000] * 1000)
    uneven = costs([900_000] + [1] * 100_000)
    for name, before, lengths in (
        ("10 times the steps", even, [10_000] * 1000),
        ("10 times the episodes", even, [1000] * 10_000),
        ("10 times one huge and many tiny episodes", uneven, [9_000_000] + [1] * 1_000_000),
    ):
        factors = costs(lengths) / before
        yield Row(f"{name}: time", factors[0], "a copy", factors[1], 1, "times")
        yield Row(f"{name}: memory", factors[2], "a copy", factors[3], 1, "times")


def import_seconds(module):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def importing():
    compileall.compile_dir(gb.__path__[0], quiet=1)
    rounds = [[import_seconds(m) for m in ("garage_batches", "gymnasium")] for _ in range(21)]
    yield median_round("`import garage_batches`", rounds, "gymnasium", 1.5)


def run():
    arguments = episode_arguments()
    for part in (constructing, reshaping, advantages):
        yield from part(arguments)
    yield from growth()
    yield from importing()


if __name__ == "__main__":
    report(run())
