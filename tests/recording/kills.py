"""The folders that a killed recording leaves."""

import itertools
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.recording.demos import open_writer, record

LENGTH = 4


def after_every_change(root, format, lengths):
    """A copy of the folder for each state of its files, and how many runs had ended by then."""
    folder, states, seen = root / "live", [], []
    stored, is_copying = 0, False

    def copy():
        nonlocal is_copying
        names = stored, sorted(folder.rglob("*"))
        if not is_copying and folder.exists() and [names] != seen[-1:]:
            is_copying, target = True, root / str(len(states))
            states.append((shutil.copytree(folder, target), stored))
            seen.append(names)
            is_copying = False

    with pytest.MonkeyPatch.context() as patch, open_writer(folder, format) as writer:
        for name in ("replace", "fsync"):
            call = getattr(os, name)
            patch.setattr(os, name, lambda *given, call=call: (call(*given), copy())[0])
        for demo, length in enumerate(lengths):
            record(writer, demo, length, "open")
            copy()
            writer.end()
            stored += 1
        copy()
    return states


def kill_while_recording(folder, format, seconds):
    """How many runs had ended, when a recorder was killed so long after its first."""
    command = [sys.executable, "-m", __name__, folder, format]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            time.sleep(seconds)
        finally:
            process.kill()
        return 1 + len(process.stdout.readlines())


if __name__ == "__main__":
    with open_writer(*sys.argv[1:]) as recording:
        for number in itertools.count():
            record(recording, number, LENGTH)
            print(number, flush=True)
