"""This checkout against an earlier commit: `python -m benchmarks.release COMMIT`.

Each runs in a process of its own, on the 1,000,000 steps of `benchmarks.sampling`. The two take
turns, and the figures are the CPU times per call in the round whose ratio is the median.
"""

import contextlib
import functools
import gc
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, report

ROOT = Path(__file__).parent.parent
ROUNDS, ROUND_SECONDS = 30, 0.01
FORMATS = {"dataset": "", "d4rl": ".hdf5", "parquet": ".parquet", "minari": "-v0"}


def works(folder):
    episodes = gb.EpisodeBatch(**episode_arguments())
    gb.save(episodes, folder := Path(folder, "ours"))
    dataset, spec = gb.Dataset(folder), episodes.env_spec
    live, ring = gb.TrajectoryBuffer(spec, 1_100_000), gb.ReplayBuffer(spec, 1_000_000)
    live.extend(episodes)
    ring.add(episodes)
    halves = [gb.TransitionSampler(episodes[half::2]) for half in (0, 1)]
    samplers = {
        "transitions": gb.TransitionSampler(episodes),
        "transitions as tensors": gb.TransitionSampler(episodes, device="cpu"),
        "three-step transitions": gb.TransitionSampler(episodes, n_steps=3, gamma=0.99),
        "transitions from a Dataset": gb.TransitionSampler(dataset),
        "transitions from a TrajectoryBuffer": gb.TransitionSampler(live),
        "transitions from a Mixture": gb.Mixture(halves, [1, 1]),
        "windows of 20": gb.WindowSampler(episodes, 20),
    }

    def used(batch):
        return batch.observations, batch.actions, batch.rewards, batch.next_observations

    growing = gb.TrajectoryBuffer(spec, 10_000)
    growing.extend(episodes[:5])
    growing.start(seen := episodes.observations[0])
    outcome = episodes.actions[0], seen, 1.0, False, False

    def learner(**options):
        sampler = gb.TransitionSampler(growing, gamma=0.99, **options)
        return lambda: (growing.add(*outcome), used(sampler.sample(256)))

    values, runs = np.zeros(episodes.num_steps, np.float32), itertools.cycle(range(len(episodes)))
    targets = {"gamma": 0.99, "gae_lambda": 0.95, "last_values": values[: len(episodes)]}
    return {f"256 {name}": lambda x=x: used(x.sample(256)) for name, x in samplers.items()} | {
        "256 transitions from a ReplayBuffer": lambda: used(ring.sample_timesteps(256)),
        "adding a step, and 256 transitions": learner(),
        "adding a step, and 256 three-step transitions": learner(n_steps=3),
        "one episode of a batch": lambda: episodes[next(runs)],
        "one episode of a Dataset": lambda: dataset[next(runs)],
        "opening a Dataset, and a first sample": lambda: gb.TransitionSampler(
            gb.Dataset(folder)
        ).sample(256),
        "GAE": lambda: gb.gae(episodes, values, **targets),
    }


def file_works(folder):
    """Writing, reading and opening each format, with 20 of the episodes."""
    episodes, counter = gb.EpisodeBatch(**episode_arguments())[:20], itertools.count()

    def write(name, suffix):
        path = Path(folder, f"{name}-{next(counter)}{suffix}")
        gb.save(episodes, path) if name == "dataset" else gb.write(episodes, path, format=name)
        return path

    def rewrite(name, suffix):
        path = write(name, suffix)
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    found = {}
    for name, suffix in FORMATS.items():
        path = write(name, suffix)
        found[f"writing {name}"] = functools.partial(rewrite, name, suffix)
        found[f"reading {name}"] = functools.partial(gb.read, path)
        found[f"opening {name}"] = functools.partial(gb.Dataset, path)
    return found


def serve():
    """Time one round of each work whose name arrives, after listing them all."""
    with tempfile.TemporaryDirectory() as folder:
        found = works(folder) | file_works(folder)
        print(*found, sep="\t", flush=True)
        gc.disable()
        warnings.simplefilter("ignore")
        for name in sys.stdin:
            work, calls = found[name.strip()], 0
            work()
            start = time.process_time()
            while (spent := time.process_time() - start) < ROUND_SECONDS:
                work()
                calls += 1
            print(spent / calls, flush=True)


def run(commit):
    with tempfile.TemporaryDirectory() as old, contextlib.ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", commit, "garage_batches"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        command = [sys.executable, "-c", "from benchmarks.release import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        env = os.environ | {"PYTHONPATH": str(ROOT)}  # which comes after the working folder
        servers = [
            stack.enter_context(subprocess.Popen(command, cwd=folder, env=env, **pipes))
            for folder in (ROOT, old)
        ]

        def timed(server, name):
            print(name, file=server.stdin)
            return float(server.stdout.readline())

        names, _ = (server.stdout.readline().strip().split("\t") for server in servers)
        for name in names:
            rounds = [[timed(x, name) for x in servers] for _ in range(ROUNDS)]
            ours, theirs = sorted(rounds, key=lambda times: times[0] / times[1])[ROUNDS // 2]
            yield Row(name, ours, commit, theirs, None)


if __name__ == "__main__":
    report(run(sys.argv[1]))
