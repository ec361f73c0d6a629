"""The memory that converting and checking take, which must not grow with the data.

A D4RL file of random steps (17 observation and 6 action floats, with next observations, 1,000 to
an episode) is converted to each format in turn, each from the one before, and each is checked.
Every command is a process of its own. Its figure is its peak resident memory as the system reports
it, with the interpreter and any mapped pages included.

Then a file of three very long episodes is converted in the same way. Those figures are what the
peak exceeds that for a tiny file by, against the size of one episode.

Last, a D4RL file of 0.6 GB of images is opened in place and sampled, with the same kind of figure.

The first file has 0.3 GB. `--gigabytes 10` is the full size, and needs 25 GB of temporary space.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import Row, report

_ROW_BYTES = 4 * (17 + 17 + 6 + 1) + 2
_BLOCK = 100_000
# A child's peak counts from its parent's size, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_CHAIN = ("parquet", "parquet", "minari", "parquet", "dataset", "parquet", "d4rl")
_SAMPLE = """
import sys
import garage_batches as gb

dataset = gb.Dataset(sys.argv[1])
sampler = gb.TransitionSampler(dataset, seed=0)
for _ in range(100):
    sampler.sample(64)
print(f"Sampled from {dataset.num_steps:,} steps")
"""


def write_source(path, gigabytes):
    rows = -(-int(gigabytes * 1e9) // (_ROW_BYTES * _BLOCK)) * _BLOCK
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for start in range(0, rows, _BLOCK):
            seen = rng.random((_BLOCK // 1000, 1001, 17), np.float32)
            block = {
                "observations": seen[:, :-1].reshape(_BLOCK, 17),
                "next_observations": seen[:, 1:].reshape(_BLOCK, 17),
                "actions": rng.random((_BLOCK, 6), np.float32),
                "rewards": rng.random(_BLOCK, np.float32),
                "terminals": np.zeros(_BLOCK, bool),
                "timeouts": np.arange(_BLOCK) % 1000 == 999,
            }
            for name, x in block.items():
                file.require_dataset(name, (rows, *x.shape[1:]), x.dtype)[
                    start : start + _BLOCK
                ] = x
    return rows


def peak(rows, *arguments, program=("-m", "garage_batches")):
    """The peak memory of a command, which must succeed and account for every row."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *program, *arguments]
    said = subprocess.check_output(command, text=True)
    if f" {rows:,} steps" not in said:
        raise RuntimeError(f"{command} said: {said}")
    return int(said.split()[-1]) * (1 if sys.platform == "darwin" else 1024)


def write_long_episodes(path, steps):
    """Three episodes of 64 x 64 colour images. Gives the bytes of one."""
    rng = np.random.default_rng(0)
    seen = rng.integers(0, 256, (3, steps + 1, 64, 64, 3), np.uint8)
    with h5py.File(path, "w") as file:
        file["observations"] = seen[:, :-1].reshape(-1, 64, 64, 3)
        file["next_observations"] = seen[:, 1:].reshape(-1, 64, 64, 3)
        file["actions"] = file["rewards"] = np.zeros(3 * steps, np.float32)
        file["terminals"] = np.arange(3 * steps) % steps == steps - 1
        file["timeouts"] = np.zeros(3 * steps, bool)
    return seen[0].nbytes


def long_episode_peaks(steps):
    """The peak of each conversion in a chain, and the bytes of an episode."""
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        source, name = Path(folder, "source"), "d4rl"
        size = write_long_episodes(source, steps)
        for index, format in enumerate(_CHAIN):
            out = Path(folder, str(index))
            peaks[f"{name} to {format}"] = peak(3 * steps, "convert", source, out, "--to", format)
            shutil.rmtree(source) if source.is_dir() else source.unlink()
            source, name = out, format
    return peaks, size


def long_episodes():
    (tiny, _), (peaks, size) = long_episode_peaks(2), long_episode_peaks(8_000)
    for work, most in peaks.items():
        target = 4 if work.endswith("parquet") else None
        excess = most - tiny[work]
        yield Row(f"Memory, long episodes: {work}", excess, "an episode", size, target, "B")


def in_place():
    peaks = []
    for steps in (2, 8_000):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "source")
            write_long_episodes(source, steps)
            peaks.append(peak(3 * steps, source, program=("-c", _SAMPLE)))
            size = source.stat().st_size
    return Row("Memory: sample images in place", peaks[1] - peaks[0], "the file", size, 0.1, "B")


def through_every_format(gigabytes):
    with tempfile.TemporaryDirectory() as folder:
        source, name = Path(folder, "source"), "d4rl"
        rows = write_source(source, gigabytes)
        for index, format in enumerate(("dataset", "parquet", "d4rl", "minari", "dataset")):
            out = Path(folder, str(index))
            commands = {
                f"check {gigabytes:g} GB of {name}": ("check", source),
                f"convert it to {format}": ("convert", source, out, "--to", format),
            }
            for work, arguments in commands.items():
                yield Row(f"Peak memory: {work}", peak(rows, *arguments), "the limit", 1e9, 1, "B")
            shutil.rmtree(source) if source.is_dir() else source.unlink()
            source, name = out, format


def run():
    yield from through_every_format(0.3)
    yield from long_episodes()
    yield in_place()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, help="measure only the chain, at this size")
    gigabytes = parser.parse_args().gigabytes
    report(through_every_format(gigabytes) if gigabytes else run())
