"""Interrupt the store's writers in earnest: `python -m tools.crash_store [--kills 200]`.

First they are killed at random moments. Then, under strace, each of their system calls on files
fails in turn: once with EIO, from then on with ENOSPC, and by a kill. Each time, the folder must
hold the old data or the new with every flushed episode, and a new writer must be able to go on.
"""

import argparse
import collections
import os
import random
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.store.crashes import JOBS, finish, kill_at_random, start

CALLS = "%file,read,pread64,write,fsync,flock,close,fstat,fchmod,ftruncate,getdents64"
FAULTS = ("error=EIO:when={}", "error=ENOSPC:when={}+", "signal=KILL:when={}")


def traced(job, folder, *options):
    """Run a job under strace. Gives its exit code, its progress and the trace."""
    pid, progress = start(job, folder, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    os.waitpid(pid, os.WUNTRACED)
    command = ["strace", "-p", str(pid), f"--trace={CALLS}", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        greeting = strace.stderr.readline()
        os.kill(pid, signal.SIGCONT)
        trace = strace.stderr.read()
    code = finish(pid)
    if "attached" not in greeting:
        raise SystemExit(greeting)
    return code, progress[0], trace


def fail_each_call(job, folder):
    calls = collections.Counter(re.findall(r"^(\w+)\(", traced(job, folder)[2], re.MULTILINE))
    outcomes = collections.Counter()
    for call, count in calls.items():
        for fault in (fault.format(n + 1) for n in range(count) for fault in FAULTS):
            code, confirmed, trace = traced(job, folder, f"--inject={call}:{fault}")
            assert code in (0, 3, -signal.SIGKILL), f"{call}:{fault} was no StorageError\n{trace}"
            assert "INJECTED" in trace or "killed by SIGKILL" in trace, f"{call}:{fault} never came"
            job.check(folder, confirmed)
            outcomes[{0: "finished", 3: "StorageError"}.get(code, "killed")] += 1
    return f"{calls.total()} system calls, failed in three ways: {dict(outcomes)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each kind of writer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in JOBS.items():
            kill_at_random(job, Path(scratch, name), arguments.kills, random.Random(0))
            print(f"{name}: {arguments.kills} kills", flush=True)
            print(f"{name}: {fail_each_call(job, Path(scratch, name))}", flush=True)


if __name__ == "__main__":
    main()
