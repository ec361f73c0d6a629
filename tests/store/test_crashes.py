"""Kills and failing system calls. tools/crash_store.py is the long form."""

import contextlib
import errno
import io
import itertools
import os
import random
import shutil
import sys

import pytest

import garage_batches as gb
from tests.store.crashes import EPISODES, JOBS, kill_at_random
from tests.store.samples import shard_names

each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
CHANGING = {"open", "write", "flush", "fstat", "mkdir", "replace", "unlink", "rmdir", "utime"}


@contextlib.contextmanager
def before_each_system_call(action):
    """Call `action` before the store, or pathlib for it, opens or changes a file."""

    def hook(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGING:
            on_file = isinstance(function.__self__, io.IOBase)
            if on_file or function.__module__ == "posix":
                action()

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.fixture
def quick_sync(monkeypatch):
    """A process that dies loses nothing that it has written, so fstat stands in for fsync."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@each_job
def test_a_kill_between_any_two_calls_leaves_the_old_data_or_the_new(job, tmp_path, quick_sync):
    folder, progress, copies = tmp_path / "data", [0], {}

    def copy_if_changed():
        state = progress[0], *((str(f), f.stat().st_size) for f in sorted(folder.rglob("*")))
        if folder.exists() and state not in copies:
            copies[state] = shutil.copytree(folder, tmp_path / str(len(copies)))

    job.prepare(folder)
    with before_each_system_call(copy_if_changed):
        job.run(folder, progress)
    assert len(copies) > 15
    for (confirmed, *_), copy in copies.items():
        job.check(copy, confirmed)


@each_job
def test_a_full_disk_at_any_call_leaves_the_old_data_or_the_new(job, tmp_path, quick_sync):
    refusals = 0
    for failing in itertools.count():
        progress, calls = [0], itertools.count()

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        job.prepare(tmp_path / "data")
        try:
            with before_each_system_call(fail):
                job.run(tmp_path / "data", progress)
        except gb.StorageError as error:
            assert "No space left" in str(error)
            assert str(tmp_path) in str(error)
            refusals += 1
        job.check(tmp_path / "data", progress[0])
        if next(calls) <= failing:
            break
    assert refusals > 25


@each_job
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_writer_resumes_after_a_real_kill(job, tmp_path):
    kill_at_random(job, tmp_path / "data", 3, random.Random(0))


def test_everything_is_synced_before_the_manifest_is_replaced(tmp_path, monkeypatch):
    events, replace = [], os.replace

    def sync(descriptor):
        found = os.fstat(descriptor)
        events.append((found.st_ino, found.st_size))

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("replace"), replace(*paths)))
    folder = tmp_path / "new" / "data"
    gb.save(EPISODES, folder)
    before, after = events[: events.index("replace")], events[events.index("replace") + 1 :]
    for file in [folder / "manifest.json", *folder.glob("*/*.npy")]:
        assert (file.stat().st_ino, file.stat().st_size) in before
    for parent in [tmp_path, folder.parent, folder, *folder.glob("shard-*")]:
        assert parent.stat().st_ino in dict(before)
    assert folder.stat().st_ino in dict(after)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_flush_can_be_tried_again(tmp_path, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with gb.DatasetWriter(tmp_path, EPISODES.env_spec) as writer:
        writer.append(EPISODES)
        with monkeypatch.context() as patch, pytest.raises(gb.StorageError, match="No space"):
            patch.setattr(os, call, fail)
            writer.flush()
        assert len(gb.load(tmp_path)) == 0
    assert gb.load(tmp_path) == EPISODES
    assert len(shard_names(tmp_path)) == 1
