"""Jobs to interrupt, and what must hold afterwards. The tests and tools/crash_store.py share them.

A job counts in `progress[0]` the changes that the store has confirmed. After an interruption the
folder must be in that state or the next, and must take further writes.
"""

import mmap
import os
import shutil
import signal
import time
import traceback
from typing import NamedTuple

import garage_batches as gb
from tests.builders import SCALAR_SPEC, TERMINAL, runs
from tests.store.samples import manifest_of, shard_names

# Lengths 2, 3, 4, 5 and 6. Every observation is different.
EPISODES = runs(
    [range(10 * n, 11 * n + 1) for n in range(2, 7)], [TERMINAL] * 5, cls=gb.EpisodeBatch
)


def _save(folder, progress):
    gb.save(EPISODES[:3], folder)
    progress[0] += 1


def _append(folder, progress):
    with gb.DatasetWriter(folder, SCALAR_SPEC, shard_bytes=100) as writer:
        writer.append(EPISODES[2])
        writer.flush()
        progress[0] += 1
        writer.append(EPISODES[3:])
    progress[0] += 1


def _create(folder, progress):
    with gb.DatasetWriter(folder, SCALAR_SPEC) as writer:
        progress[0] += 1
        writer.append(EPISODES[:2])
    progress[0] += 1


class Job(NamedTuple):
    """`states` are the numbers of episodes that the folder goes through. None is no data set."""

    run: object
    states: list

    def prepare(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        if self.states[0] is not None:
            gb.save(EPISODES[: self.states[0]], folder)

    def check(self, folder, confirmed):
        found = gb.load(folder) if (folder / "manifest.json").exists() else None
        count = None if found is None else len(found)
        assert count in self.states[confirmed : confirmed + 2], (count, confirmed)
        assert found is None or found == EPISODES[:count]
        with gb.DatasetWriter(folder, SCALAR_SPEC) as writer:
            writer.append(EPISODES[len(writer) :])
        assert gb.load(folder) == EPISODES
        assert shard_names(folder) == sorted(s["name"] for s in manifest_of(folder)["shards"])


JOBS = {
    "save": Job(_save, [2, 3]),
    "append": Job(_append, [2, 3, 5]),
    "create": Job(_create, [None, 0, 2]),
}


def start(job, folder, wait=lambda: None):
    """Run a job in a child, which exits with 3 for a StorageError. Gives (pid, progress)."""
    job.prepare(folder)
    progress = mmap.mmap(-1, 1)
    if pid := os.fork():
        return pid, progress
    code = 1
    try:
        wait()
        job.run(folder, progress)
        code = 0
    except gb.StorageError:
        code = 3
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill_at_random(job, folder, kills, rng):
    """Kill a job until that has cut it short `kills` times, and check the folder each time."""
    pid, _ = start(job, folder)
    began = time.perf_counter()
    assert finish(pid) == 0
    duration = time.perf_counter() - began
    while kills:
        pid, progress = start(job, folder)
        time.sleep(rng.uniform(0, duration))
        os.kill(pid, signal.SIGKILL)
        code = finish(pid)
        assert code in (0, -signal.SIGKILL)
        job.check(folder, progress[0])
        kills -= bool(code)
