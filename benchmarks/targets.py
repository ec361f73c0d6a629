"""GAE on the CPU, in float32, with 0.5% of steps ending an episode.

"Segment" is `gb.gae` on a segment whose endings are not yet cached; the other rows are
`functional.gae` on [N, T] arrays. The fastest peer is the best of rlox, TorchRL's two versions and
a loop in the manner of Stable-Baselines3. The two loops over time are left out at 1 x 1,000,000,
where they take seconds. Memory is the peak during a call, result included, at the worst shape.
The first call is timed in a new process with an empty cache, after numba has been imported.
"""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np
import torch

import garage_batches as gb
from benchmarks import launches, peers
from benchmarks.harness import Row, best_times, median_round, peak_bytes, race, report
from benchmarks.rollouts import CONSTANTS, as_segment, generalisations, rollout

SHAPES = [(64, 2048), (4096, 32), (1000, 1000), (1, 1_000_000)]
FIRST_CALL = """
import time
import numba
import numpy as np
import garage_batches as gb
from benchmarks.rollouts import CONSTANTS, rollout

@numba.njit
def loop(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    advantages = np.empty_like(rewards)
    for row in range(rewards.shape[0]):
        carry = 0.0
        for t in range(rewards.shape[1] - 1, -1, -1):
            following = 0.0 if terminated[row, t] else next_values[row, t]
            if terminated[row, t] or truncated[row, t]:
                carry = 0.0
            delta = rewards[row, t] + gamma * following - values[row, t]
            advantages[row, t] = carry = delta + gamma * gae_lambda * carry
    return advantages

arrays, start = rollout(4, 32), time.perf_counter()
{}(*arrays, **CONSTANTS)
print(time.perf_counter() - start)
"""


def first_call(function):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_CALL.format(function)]
        return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))


def torch_peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure(shape):
    """The seconds that each contestant takes, and the peak bytes of ours per byte of result."""
    arrays = rollout(*shape)
    tensors = [torch.tensor(x) for x in arrays]
    segment, values = as_segment(*arrays)
    gae = functools.partial(gb.functional.gae, **CONSTANTS)
    ours = {
        "numba": lambda: gae(*arrays, backend="numba"),
        "numba, segment": lambda: gb.gae(segment[:], **values, **CONSTANTS, backend="numba"),
        "numpy": lambda: gae(*arrays, backend="numpy"),
        "numpy, segment": lambda: gb.gae(segment[:], **values, **CONSTANTS, backend="numpy"),
        "torch": lambda: gae(*tensors, backend="torch"),
    }
    looped, vectorised = peers.torchrl_gae(*arrays, **CONSTANTS)
    others = {
        "rlox": peers.rlox_gae(*arrays, **CONSTANTS),
        "TorchRL, vectorised": vectorised,
        "add": lambda: arrays[0] + arrays[1],
    }
    if shape[1] < 100_000:
        others |= {"TorchRL, loop": looped, "numpy loop": peers.loop_gae(*arrays, **CONSTANTS)}
    expected = vectorised()[..., 0]
    for function in ours.values():
        np.testing.assert_allclose(function(), expected, atol=1e-3)
    everyone = ours | others
    seconds = dict(zip(everyone, best_times(*everyone.values(), rounds=7), strict=True))
    memory = {
        name: (torch_peak_bytes if name == "torch" else peak_bytes)(function) / arrays[0].nbytes
        for name, function in ours.items()
    }
    return seconds, memory


def run():
    against_peers, peaks = {"numba": [], "numba, segment": []}, []
    for shape in SHAPES:
        seconds, memory = measure(shape)
        peaks.append(memory)
        work = f"GAE {shape[0]:,} x {shape[1]:,}"
        torchrl = min((name for name in seconds if "TorchRL" in name), key=seconds.get)
        fastest = min(seconds.keys() & {"rlox", "numpy loop", torchrl}, key=seconds.get)
        for name, ratios in against_peers.items():
            ratios.append(seconds[name] / seconds[fastest])
            yield Row(f"{work}, {name}", seconds[name], fastest, seconds[fastest], 1)
        yield Row(f"{work}, numba", seconds["numba"], "`rewards + values`", seconds["add"], 3)
        for name in ("numpy", "torch"):
            yield Row(f"{work}, {name} alone", seconds[name], torchrl, seconds[torchrl], 1)
    for name, ratios in against_peers.items():
        mean = statistics.geometric_mean(ratios)
        yield Row(f"GAE, {name}: geometric mean", mean, "the fastest peers", 1, 0.5, "")
    for name in peaks[0]:
        yield Row(f"GAE, {name}: memory", max(p[name] for p in peaks), "the result", 1, 4, "")
    for shape in (SHAPES[0], SHAPES[2]):
        for name, *contest in generalisations(gb.functional.gae, rollout(*shape)):
            yield race(f"GAE {shape[0]:,} x {shape[1]:,}, {name}", *contest)
    rounds = [(first_call("gb.functional.gae"), first_call("loop")) for _ in range(3)]
    yield median_round("GAE, numba: first call, cold cache", rounds, "a ten-line loop", 5)
    yield from launches.host_rows("cpu")


if __name__ == "__main__":
    report(run())
