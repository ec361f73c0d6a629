"""A kill or Ctrl-C at any moment loses at most the open run."""

import shutil

import pytest

import garage_batches as gb
from tests.interrupts import Interrupt
from tests.recording.demos import FORMATS, SPEC, assert_holds, open_writer, record, step
from tests.recording.kills import LENGTH, after_every_change, kill_while_recording

both = pytest.mark.parametrize("format", FORMATS)
slow = pytest.mark.slow
copies_open_files = pytest.mark.posix("copies of locked files")


def assert_continues(folder, format, stored, lengths):
    """The folder has the runs that were `stored`, and perhaps the next."""
    with open_writer(folder, format) as writer:
        assert len(writer) in (stored, stored + 1)
        found = dict(enumerate(lengths[: len(writer)]))
        assert writer.num_steps == sum(found.values())
        record(writer, 50, 1)
    assert_holds(gb.read(folder), found | {50: 1})
    assert [x.name for x in folder.glob(".*")] == [".garage_batches.lock"]


@both
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=slow)])
@copies_open_files
def test_the_next_writer_continues_whatever_a_kill_leaves(tmp_path, format, stride):
    states = after_every_change(tmp_path, format, [2, 3])
    assert {stored for _, stored in states} == {0, 1, 2}
    for folder, stored in states[::stride]:
        assert_continues(folder, format, stored, [2, 3])


@pytest.mark.filterwarnings("error")
@copies_open_files
def test_a_reader_needs_no_writer_to_mend_what_a_kill_leaves(tmp_path):
    states = after_every_change(tmp_path, "lerobot", [2, 3])
    moving = [x for x, stored in states if stored and (x / ".garage_batches.committed").exists()]
    counts = [len(gb.Dataset(folder)) for folder in moving]
    assert counts == [1] * (len(moving) - 1) + [2]
    assert_holds(gb.read(moving[-2]), {0: 2})
    assert gb.Dataset(moving[-2]).metadata["codebase_version"] == "v3.0"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("before", ["_data_files", "files_in"])
def test_an_episode_that_ends_as_a_reader_opens_is_left_out(tmp_path, monkeypatch, before):
    with open_writer(tmp_path, "lerobot") as writer:
        from garage_batches.formats.lerobot import rows

        record(writer, 0, 2)
        record(writer, 0, 2)  # which only its place tells from the first
        read = getattr(rows, before)
        monkeypatch.setattr(rows, before, lambda *x: record(writer, 1, 3) or read(*x))
        dataset = gb.Dataset(tmp_path)
    assert len(dataset) == 2
    assert_holds(dataset[1:], {0: 2})


@copies_open_files
def test_a_first_commit_that_was_cut_short_shows_the_format(tmp_path):
    states = after_every_change(tmp_path, "lerobot", [2])
    folder = next(x for x, _ in states if (x / ".garage_batches.committed").exists())
    with pytest.raises(gb.StorageError, match="holds data in the format 'lerobot'"):
        gb.DatasetWriter(folder, SPEC, format="dataset")
    gb.DatasetWriter(folder, SPEC).close()
    assert_holds(gb.read(folder), {0: 2})


@copies_open_files
def test_a_commit_is_dropped_if_another_program_has_gone_on_since(tmp_path):
    states = after_every_change(tmp_path, "lerobot", [2, 3])
    committed = (x / ".garage_batches.committed" for x, stored in states if stored == 1)
    with open_writer(other := tmp_path / "other", "lerobot") as writer:
        record(writer, 0, 2)
        record(writer, 7, 1)
    shutil.copytree(stale := next(x for x in committed if x.exists()), other / stale.name)
    gb.DatasetWriter(other, SPEC).close()
    assert_holds(gb.read(other), {0: 2, 7: 1})


@slow
@both
def test_a_real_kill(tmp_path, format):
    open_writer(tmp_path, format).close()
    for number in range(12):
        stored = kill_while_recording(folder := tmp_path / str(number), format, 0.013 * number)
        assert_continues(folder, format, stored, [LENGTH] * (stored + 1))


@both
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("tries", [3, pytest.param(60, marks=slow)])
def test_an_interrupted_step_goes_in_whole_or_not_at_all(tmp_path, format, ends, tries):
    def attempt(folder, n):
        with open_writer(folder, format) as writer:
            record(writer, 0, 2, "open")
            with Interrupt(n, "collect", "datasets", "files/journal", "formats/lerobot/app") as at:
                writer.add(*step(0, 2, terminated=ends))
            record(writer, 1, 1)
        runs = gb.read(folder)
        assert runs.lengths[0] in (2, 3), at
        assert_holds(runs, {0: runs.lengths[0], 1: 1})
        return at._lines

    lines = attempt(tmp_path / "whole", -1)
    for n in range(lines - 1, -1, -max(lines // tries, 1)):
        attempt(tmp_path / str(n), n)
