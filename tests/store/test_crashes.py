"""Kills and failing system calls. tools/crash_store.py is the long form."""

import contextlib
import errno
import gc
import io
import itertools
import os
import random
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import garage_batches as gb
from tests.store.crashes import EPISODES, JOBS, kill_at_random
from tests.store.samples import manifest_of, shard_names, write_shards

each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
CHANGING = {"open", "write", "flush", "fstat", "mkdir", "replace", "unlink", "rmdir", "utime"}


@contextlib.contextmanager
def before_each_system_call(action):
    """Call `action` before the store, or pathlib for it, opens or changes a file."""

    def hook(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGING:
            on_file = isinstance(function.__self__, io.IOBase)
            if on_file or function.__module__ == os.name:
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
@pytest.mark.slow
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
@pytest.mark.posix("fork")
@pytest.mark.slow
def test_a_writer_resumes_after_a_real_kill(job, tmp_path):
    kill_at_random(job, tmp_path / "data", 3, random.Random(0))


def test_a_killed_writer_holds_its_lock_no_longer_and_keeps_what_it_flushed(tmp_path):
    code = """
import sys, garage_batches as gb
batch = gb.load(sys.argv[1])
writer = gb.DatasetWriter(sys.argv[1], batch.env_spec)
writer.append(batch)
writer.flush()
writer.append(batch)
print(flush=True)
input()
"""
    gb.save(EPISODES[0], tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(gb.StorageError, match="in use by another writer"):
            gb.save(EPISODES, tmp_path)
        process.kill()
    with gb.DatasetWriter(tmp_path, EPISODES.env_spec) as writer:
        writer.append(EPISODES[1])
    assert gb.load(tmp_path) == EPISODES[[0, 0, 1]]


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
    if sys.platform == "win32":  # which syncs no folder
        return
    for parent in [tmp_path, folder.parent, folder, *folder.glob("shard-*")]:
        assert parent.stat().st_ino in dict(before)
    assert folder.stat().st_ino in dict(after)


@pytest.mark.parametrize("call", ["stat", "listdir"])
def test_a_folder_that_cannot_be_looked_at_is_not_taken_for_an_empty_one(tmp_path, call):
    gb.save(EPISODES, tmp_path)
    real = getattr(os, call)
    for failing in range(8):
        calls = itertools.count()

        def flaky(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*arguments, **options)

        with mock.patch.object(os, call, flaky), contextlib.suppress(gb.StorageError):
            gb.DatasetWriter(tmp_path, EPISODES.env_spec).close()
        assert gb.load(tmp_path) == EPISODES


@contextlib.contextmanager
def refused_by_a_full_disk(call):
    failing = mock.patch.object(os, call, side_effect=OSError(errno.ENOSPC, "No space left"))
    with failing, pytest.raises(gb.StorageError, match="No space"):
        yield


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_close_can_be_tried_again(tmp_path, call, overwrite):
    writer = gb.DatasetWriter(tmp_path, EPISODES.env_spec, overwrite=overwrite, shard_bytes=200)
    for episode in EPISODES:
        writer.append(episode)
    with refused_by_a_full_disk(call), writer:
        pass
    with refused_by_a_full_disk(call):
        writer.close()
    writer.close()
    assert gb.load(tmp_path) == EPISODES
    assert len(shard_names(tmp_path)) == len(manifest_of(tmp_path)["shards"])


@pytest.mark.parametrize(("call", "others"), [("fsync", 1), ("replace", 1), ("replace", 0)])
def test_a_failed_close_lets_another_writer_in_and_never_undoes_its_work(tmp_path, call, others):
    writer = gb.DatasetWriter(tmp_path, EPISODES.env_spec)
    writer.append(EPISODES[3])
    with refused_by_a_full_disk(call):
        writer.close()
    write_shards(tmp_path, [EPISODES[:others]])
    with pytest.raises(gb.StorageError, match="can no longer be stored"):
        writer.close()
    del writer
    assert gb.load(tmp_path) == EPISODES[:others]


def test_dropping_a_writer_whose_close_failed_frees_the_space(tmp_path):
    writer = gb.DatasetWriter(tmp_path, EPISODES.env_spec)
    writer.append(EPISODES)
    with refused_by_a_full_disk("replace"):
        writer.close()
    del writer
    gc.collect()
    assert (len(gb.load(tmp_path)), len(shard_names(tmp_path))) == (0, 1)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_flush_can_be_tried_again(tmp_path, call):
    with gb.DatasetWriter(tmp_path, EPISODES.env_spec) as writer:
        writer.append(EPISODES)
        with refused_by_a_full_disk(call):
            writer.flush()
        assert len(gb.load(tmp_path)) == 0
    assert gb.load(tmp_path) == EPISODES
    assert len(shard_names(tmp_path)) == 1
