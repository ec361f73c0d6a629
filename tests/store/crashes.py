"""Jobs to interrupt, and what must hold afterwards. The tests and tools/crash_store.py share them.

A job counts in `progress[0]` the changes that the store has confirmed. After an interruption the
folder must be in that state or the next, and must take further writes.
"""

import contextlib
import mmap
import os
import shutil
import signal
import time
import traceback
from typing import NamedTuple

from gymnasium import spaces

import garage_batches as gb
from garage_batches.store.codecs import ZSTD
from tests.builders import SCALAR_SPEC, TERMINAL, runs
from tests.store.samples import manifest_of, shard_names

# Lengths 2, 3, 4, 5 and 6. Every observation is different.
EPISODES = runs(
    [range(10 * n, 11 * n + 1) for n in range(2, 7)], [TERMINAL] * 5, cls=gb.EpisodeBatch
)
# The same, with a key by which to compress their observations.
KEYED = EPISODES.evolve(
    env_spec=gb.EnvSpec(spaces.Tuple([SCALAR_SPEC.observation_space]), SCALAR_SPEC.action_space),
    observations=(EPISODES.observations,),
    last_observations=(EPISODES.last_observations,),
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


def _compress(folder, progress):
    """Version 2 is appended to version 1."""
    with gb.DatasetWriter(folder, KEYED.env_spec, compression={0: "zstd"}) as writer:
        writer.append(KEYED[2:4])
    progress[0] += 1


class Job(NamedTuple):
    """`states` are the numbers of episodes that the folder goes through. None is no data set."""

    run: object
    states: list
    episodes: gb.EpisodeBatch = EPISODES

    def prepare(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        if self.states[0] is not None:
            gb.save(self.episodes[: self.states[0]], folder)

    def check(self, folder, confirmed):
        found = gb.load(folder) if (folder / "manifest.json").exists() else None
        count = None if found is None else len(found)
        assert count in self.states[confirmed : confirmed + 2], (count, confirmed)
        assert found is None or found == self.episodes[:count]
        with gb.DatasetWriter(folder, self.episodes.env_spec) as writer:
            writer.append(self.episodes[len(writer) :])
        assert gb.load(folder) == self.episodes
        assert shard_names(folder) == sorted(s["name"] for s in manifest_of(folder)["shards"])


JOBS = {
    "save": Job(_save, [2, 3]),
    "append": Job(_append, [2, 3, 5]),
    "create": Job(_create, [None, 0, 2]),
}
with contextlib.suppress(ImportError):
    ZSTD.require()  # now, so that no fault is injected into the import
    JOBS["compress"] = Job(_compress, [2, 4], KEYED)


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
