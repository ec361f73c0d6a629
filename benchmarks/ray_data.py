"""The Ray adapter on two local nodes of one CPU each, in a namespace that has only loopback.

- collect: episodes of an environment that does a fixed amount of arithmetic at each step,
  written to a folder, by two workers against one. The workers are warm. An episode takes about 1 s.
  Two plain processes against one show what the machine itself allows.
- driver memory: the driver's peak resident memory, mapped files aside, while a stored set is read,
  mapped and written, and the copy audited. 1 GB against 0.1 GB, or with `--large` 10 GB against
  1 GB, which needs 20 GB of disk.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, report
from tests.ray.cluster import run_isolated, two_nodes, why_unavailable


def heavy_env():
    def think(observation):
        sum(i * i for i in range(60_000))
        return observation

    env = gymnasium.make("MountainCar-v0")  # an idle policy always lasts its 200 steps
    return gymnasium.wrappers.TransformObservation(env, think, env.observation_space)


def collecting(gbr, folder):
    def seconds(workers, episodes, share=1):
        began = time.perf_counter()
        options = {"concurrency": 1} if workers == 1 else {}  # the cluster has two
        ds = gbr.collect(
            heavy_env, lambda: lambda _: 1, episodes, seed=0, episodes_per_task=share, **options
        )
        gbr.write_dataset(ds, folder / str(workers))
        return time.perf_counter() - began

    seconds(2, 8)
    for episodes, share in ((16, 1), (48, 3)):
        two, one = (seconds(workers, episodes, share) for workers in (2, 1))
        assert gb.load(folder / "1") == gb.load(folder / "2")
        work = f"collect {episodes} CPU-heavy episodes, {share} to a task, on two workers"
        yield Row(work, two, "one worker", one, 1 / 1.6)


def plain_processes():
    def seconds(workers):
        code = f"for _ in range({800 // workers}): sum(i * i for i in range(60_000))"
        began = time.perf_counter()
        for process in [subprocess.Popen([sys.executable, "-c", code]) for _ in range(workers)]:
            process.wait()
        return time.perf_counter() - began

    two, one = map(min, zip(*[(seconds(2), seconds(1)) for _ in range(2)], strict=True))
    return Row("the same arithmetic in two plain processes", two, "one process", one, None)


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

        yield from collecting(gbr, folder)
        yield plain_processes()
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
