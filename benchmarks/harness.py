"""Timing, memory and reporting that every benchmark shares.

A benchmark module has `run()`, which yields `Row`s. Each figure is a ratio to a peer that was
measured in the same process, in alternation, so that both meet the same noise.
"""

import gc
import time
import tracemalloc
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

import garage_batches as gb


class Row(NamedTuple):
    """`ours / peer` should be at most `target`. `unit` is "s", "B", or what is counted."""

    work: str
    ours: float
    peer_name: str
    peer: float
    target: float | None
    unit: str = "s"

    def markdown(self):
        ratio = self.ours / self.peer
        target = "" if self.target is None else f"{self.target:.3g}"
        missed = " **missed**" if self.target is not None and ratio > self.target else ""
        ours, peer = (_amount(x, self.unit) for x in (self.ours, self.peer))
        return (
            f"| {self.work} | {ours} | {self.peer_name}: {peer} | {ratio:.3g} | {target}{missed} |"
        )


HEADER = "| Work | Ours | Peer | Ratio | Target, at most |\n|---|---|---|---|---|"


def _amount(x, unit):
    scales = {
        "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
        "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")],
    }.get(unit, [(1, unit)])
    scale, name = next((pair for pair in scales if x >= pair[0]), scales[-1])
    return f"{float(f'{x / scale:.3g}'):g} {name}".strip()


def best_times(*functions, rounds=9, round_seconds=0.03):
    """The least time per call of each function, over rounds that take them in turn."""
    repeats = []
    for function in functions:
        function()  # compiles, and fills caches
        repeats.append(max(1, int(round_seconds / _time(function, 1))))
    times = [
        [_time(function, n) for function, n in zip(functions, repeats, strict=True)]
        for _ in range(rounds)
    ]
    return np.min(times, axis=0).tolist()


def _time(function, repeats):
    gc.disable()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    elapsed = time.perf_counter() - start
    gc.enable()
    return elapsed / repeats


def race(work, ours, peer_name, peer, target, **options):
    """Time two functions against each other."""
    mine, theirs = best_times(ours, peer, **options)
    return Row(work, mine, peer_name, theirs, target)


def median_round(work, rounds, peer_name, target):
    """The row for the one of `rounds`, each (ours, peer), that has the median ratio."""
    ours, peer = sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]
    return Row(work, ours, peer_name, peer, target)


def peak_bytes(function):
    """The most memory that Python and numpy held during a call, beyond what they held before."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def episode_arguments(lengths=(1000,) * 1000, seed=0):
    """EpisodeBatch arguments with 17 observation and 6 action floats. Every other one times out."""
    rng = np.random.default_rng(seed)
    lengths = np.array(lengths)
    steps, ends = int(lengths.sum()), np.cumsum(lengths)
    step_types = np.full(steps, gb.StepType.MID, gb.StepType)
    step_types[ends - lengths] = gb.StepType.FIRST
    step_types[ends - 1] = gb.StepType.TERMINAL + np.arange(len(lengths)) % 2
    return {
        "env_spec": gb.EnvSpec(spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))),
        "observations": rng.standard_normal((steps, 17), np.float32),
        "last_observations": rng.standard_normal((len(lengths), 17), np.float32),
        "actions": rng.random((steps, 6), np.float32) * 2 - 1,
        "rewards": rng.standard_normal(steps, np.float32),
        "step_types": step_types,
        "lengths": lengths,
    }


def report(rows):
    """Print rows as a Markdown table, as they come."""
    print(HEADER)
    for row in rows:
        print(row.markdown(), flush=True)
