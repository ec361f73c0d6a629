"""Paths, locks, and the staging through which `write` and `convert` put a result in place."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import garage_batches as gb
from garage_batches.files import locks
from garage_batches.files.staging import staging
from tests.builders import SCALAR_SPEC
from tests.interrupts import at_every_line
from tests.store.crashes import EPISODES, finish

DIES_WHILE_STAGING = """
import os, pathlib, sys
from garage_batches.files.staging import staging
with staging(pathlib.Path(sys.argv[1]), folder=True) as staged:
    (staged / "data").mkdir(parents=True)
    os._exit(9)
"""


@pytest.fixture
def without_flock(monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    return lambda: monkeypatch.setattr(fcntl, "flock", refuse)


def stage_file(path, text):
    with staging(path, folder=False) as staged:
        staged.write_text(text)


def stage_episodes(path):
    with staging(path, folder=True) as staged:
        gb.save(EPISODES, staged)


def hidden(folder):
    return list(folder.rglob(".garage_batches-*"))


@pytest.mark.parametrize("url", [Path("memory://bucket/run"), "memory:/bucket/run"])
@pytest.mark.parametrize(
    "call",
    [
        gb.load,
        gb.Dataset,
        lambda path: gb.save(EPISODES, path),
        lambda path: gb.DatasetWriter(path, SCALAR_SPEC),
        lambda path: gb.write(EPISODES, path, format="d4rl"),
    ],
)
def test_a_url_that_has_lost_a_slash_is_no_local_path(call, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gb.StorageError, match="lost a slash"):
        call(url)
    assert os.listdir() == []


@pytest.mark.posix("colons in names")
@pytest.mark.parametrize("name", ["12:30/run", "lr:0.1/run", "./s3:/run"])
def test_a_local_name_may_have_a_colon(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gb.save(EPISODES, name)
    assert gb.load(tmp_path / name) == EPISODES


def test_without_flock_a_folder_is_read_but_not_written(tmp_path, without_flock):
    gb.save(EPISODES, tmp_path)
    without_flock()
    with pytest.raises(gb.StorageError, match="needs a file system with flock"):
        gb.save(EPISODES[0], tmp_path)
    assert gb.load(tmp_path) == gb.Dataset(tmp_path)[:] == EPISODES


def test_a_file_is_staged_without_flock(tmp_path, without_flock):
    without_flock()
    stage_file(tmp_path / "a", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


@pytest.mark.posix("fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_a_closed_writers_lock(tmp_path):
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC):
        if not (pid := os.fork()):
            signal.pause()
    try:
        gb.save(EPISODES, tmp_path)
    finally:
        os.kill(pid, signal.SIGKILL)
        finish(pid)
    assert gb.load(tmp_path) == EPISODES


def test_an_interrupted_look_for_readers_does_not_lock_them_out(tmp_path):
    for interrupt in at_every_line():
        with interrupt:
            locks.require_unpinned(tmp_path)
        locks.require_unpinned(tmp_path)


@pytest.mark.posix("modes")
def test_a_replaced_file_keeps_its_mode(tmp_path):
    (file := tmp_path / "a").write_text("old")
    file.chmod(0o600)
    stage_file(file, "new")
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o600)


def test_an_empty_folder_is_filled_and_its_parent_is_not_written(tmp_path):
    (folder := tmp_path / "data").mkdir(0o710)
    os.utime(tmp_path, (0, 0))  # which shows a write even to a user whom no mode stops
    before = folder.stat()
    stage_episodes(folder)
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert (gb.load(folder), hidden(tmp_path), tmp_path.stat().st_mtime) == (EPISODES, [], 0)


def test_a_folder_that_is_being_filled_gets_its_manifest_last(tmp_path, monkeypatch):
    arrived, replace = [], os.replace

    def record(source, target):
        arrived.append(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", record)
    stage_episodes(tmp_path)
    names = [path.name for path in arrived if path.parent == tmp_path]
    assert (names[-2][:6], names[-1]) == ("shard-", "manifest.json")


def test_an_interrupt_leaves_a_folder_empty_or_complete(tmp_path):
    for interrupt in at_every_line("files/"):
        (folder := tmp_path / str(interrupt.n)).mkdir()
        with interrupt, staging(folder, folder=True) as staged:
            (staged / "data").mkdir(parents=True)
            (staged / "index").touch()
        # An interrupt may keep the lock file open, and Windows then keeps its hidden folder.
        left = {x.name for x in hidden(folder)} if sys.platform == "win32" else set()
        assert set(os.listdir(folder)) - left in (set(), {"data", "index"}), interrupt


def test_a_folder_that_someone_else_filled_meanwhile_is_left_alone(tmp_path):
    refused = pytest.raises(gb.StorageError, match="exists already")
    with refused, staging(tmp_path, folder=True) as staged:
        gb.save(EPISODES, staged)
        gb.save(EPISODES[0], tmp_path)
    assert gb.load(tmp_path) == EPISODES[0]


@pytest.mark.parametrize(("first", "second"), [("a", "a"), ("a", "b"), ("", "")])
def test_the_next_write_deletes_what_a_killed_one_left(tmp_path, first, second):
    killed = subprocess.run([sys.executable, "-c", DIES_WHILE_STAGING, tmp_path / first])
    assert killed.returncode == 9
    assert len(hidden(tmp_path)) == 1
    stage_episodes(tmp_path / second)
    assert (gb.load(tmp_path / second), hidden(tmp_path)) == (EPISODES, [])


def test_a_write_leaves_one_that_is_still_running_alone(tmp_path):
    with staging(tmp_path / "a", folder=False) as staged:
        staged.write_text("slow")
        stage_file(tmp_path / "a", "quick")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["slow"]
