"""The Ray adapter on two local nodes of one CPU each, in a namespace that has only loopback.

- collect: episodes of an environment that does a fixed amount of arithmetic at each step,
  written to a folder, with `concurrency=2` against `concurrency=1`. The workers are warm, and the
  whole job is timed. An episode takes about 1 s. The same episodes in two plain processes against
  one show what the machine itself allows. Of three rounds, the one with the median ratio is shown.
- driver memory: the driver's peak resident memory, mapped files aside, while a stored set is read,
  mapped and written, and the copy audited. 1 GB against 0.1 GB, or with `--large` 10 GB against
  1 GB, which needs 20 GB of disk and leaves out collecting.
"""

import json
import multiprocessing
import re
import shutil
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from timeit import timeit

import gymnasium

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, median_round, report
from tests.ray.cluster import run_isolated, two_nodes, why_unavailable


def heavy_env():
    def think(observation):
        sum(i * i for i in range(60_000))
        return observation

    env = gymnasium.make("MountainCar-v0")  # an idle policy always lasts its 200 steps
    return gymnasium.wrappers.TransformObservation(env, think, env.observation_space)


def idle_policy():
    return lambda _: 1


def play(episodes):
    gb.Collector(heavy_env(), idle_policy()).episodes(episodes)


def collecting(gbr, folder):
    def on_ray(episodes, share, workers):
        options = {"seed": 0, "episodes_per_task": share, "concurrency": workers}
        ds = gbr.collect(heavy_env, idle_policy, episodes, **options)
        gbr.write_dataset(ds, folder / str(workers))

    def two_against_one(work, job, target):
        rounds = [[timeit(partial(job, n), number=1) for n in (2, 1)] for _ in range(3)]
        return median_round(work, rounds, "one", target)

    on_ray(8, 1, 2)
    for episodes, share in ((48, 4), (24, 1)):
        work = f"collect {episodes} CPU-heavy episodes, {share} to a task, on two workers"
        yield two_against_one(work, partial(on_ray, episodes, share), 1 / 1.6)
        assert gb.load(folder / "1") == gb.load(folder / "2")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(play, [1, 1])
        work = "collect 24 of them in two plain processes"
        yield two_against_one(work, lambda n: pool.map(play, [24 // n] * n), None)


def peak_resident_bytes(function):
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            samples.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024)

    threading.Thread(target=watch, daemon=True).start()
    function()
    done.set()
    return max(samples)


def driver_memory(gbr, folder, gigabytes):
    tenth = gb.EpisodeBatch(**episode_arguments([1000] * 1031))
    count = round(gigabytes * 10)
    with gb.DatasetWriter(folder / "source", tenth.env_spec) as writer:
        for _ in range(count):
            writer.append(tenth)
    del tenth

    def job():
        ds = gbr.read_dataset(folder / "source")
        ds = gbr.map_episodes(ds, lambda batch: batch.evolve(rewards=batch.rewards * 2))
        gbr.write_dataset(ds, folder / "copy")
        gbr.audit(gbr.read_dataset(folder / "copy"))

    peak = peak_resident_bytes(job)
    assert len(gb.Dataset(folder / "copy")) == 1031 * count
    shutil.rmtree(folder)
    return peak


def on_cluster(folder, gigabytes):
    with two_nodes(object_store_bytes=1 << 30):
        from garage_batches import ray as gbr

        if gigabytes == 1:
            yield from collecting(gbr, folder)
        less, more = (driver_memory(gbr, folder / "big", x) for x in (gigabytes / 10, gigabytes))
        work = f"Ray driver's memory for {gigabytes} GB"
        yield Row(work, more, f"for {gigabytes / 10:g} GB", less, 1.25, "B")


def run(large=False):
    if reason := why_unavailable():
        print(f"Skipping the Ray benchmarks: {reason}.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "benchmarks.ray_data", "--isolated", folder, "10" if large else "1"]
        done = run_isolated(*arguments, timeout=3600)
        if done.returncode:
            raise RuntimeError(done.stderr[-5000:])
        yield from (Row(*row) for row in json.loads(Path(folder, "rows.json").read_text()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--isolated"]:
        rows = list(on_cluster(Path(sys.argv[2]), int(sys.argv[3])))
        Path(sys.argv[2], "rows.json").write_text(json.dumps(rows))
    else:
        report(run("--large" in sys.argv))
