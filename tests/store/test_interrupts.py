"""Ctrl-C at every line: what a writer accepted is stored, once."""

import gc
import os
import subprocess
import sys

import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.interrupts import at_every_line
from tests.store.crashes import EPISODES
from tests.store.samples import manifest_of, shard_names

# Only these files change a writer, and to them a line elsewhere is the line that called it.
# GARAGE_BATCHES_INTERRUPT=store/ tries the whole store, which takes minutes, and "" the package.
WRITER = "datasets/writer datasets/appending store/draft store/transaction"
WITHIN = os.environ.get("GARAGE_BATCHES_INTERRUPT", WRITER).split()

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def interrupts(tmp_path, monkeypatch):
    """Each interrupt, with a new folder."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return ((interrupt, tmp_path / str(interrupt.n)) for interrupt in at_every_line(*WITHIN))


def writer_of_one_episode(folder, **options):
    writer = gb.DatasetWriter(folder, SCALAR_SPEC, **options)
    writer.append(EPISODES[0])
    return writer


def assert_unlocked_with(folder, count, interrupt):
    with gb.DatasetWriter(folder, SCALAR_SPEC) as writer:
        assert len(writer) == count, interrupt
    assert gb.load(folder) == EPISODES[:count], interrupt
    assert len(shard_names(folder)) == len(manifest_of(folder)["shards"]), interrupt


# The first three episodes take 55, 76 and 97 bytes: the next two wait, end a shard, or are split.
@pytest.mark.parametrize("shard_bytes", [1000, 200, 100])
def test_an_interrupted_append_adds_nothing_and_can_be_repeated(interrupts, shard_bytes):
    more = EPISODES[1:3]
    for interrupt, folder in interrupts:
        with writer_of_one_episode(folder, shard_bytes=shard_bytes, overwrite=True) as writer:
            with interrupt:
                writer.append(more)
            if interrupt.place:
                assert (len(writer), writer.num_steps) == (1, 2), interrupt
                writer.append(more)
            assert (len(writer), writer.num_steps) == (3, 9), interrupt
        assert gb.load(folder) == EPISODES[:3], interrupt


def test_an_interrupted_append_does_not_fix_the_info_keys(interrupts):
    marked = EPISODES[0].evolve(env_infos={"x": EPISODES[0].rewards})
    for interrupt, folder in interrupts:
        with gb.DatasetWriter(folder, SCALAR_SPEC, overwrite=True) as writer:
            with interrupt:
                writer.append(marked)
            writer.append(EPISODES[1] if interrupt.place else marked)


def test_a_writer_goes_on_after_an_interrupted_flush(interrupts):
    for interrupt, folder in interrupts:
        with writer_of_one_episode(folder, overwrite=True) as writer:
            with interrupt:
                writer.flush()
            assert len(writer) == 1, interrupt
            writer.append(EPISODES[1])
        assert gb.load(folder) == EPISODES[:2], interrupt


def test_closing_again_finishes_an_interrupted_close(interrupts):
    for interrupt, folder in interrupts:
        writer = writer_of_one_episode(folder)
        with interrupt:
            writer.close()
        writer.close()
        assert_unlocked_with(folder, 1, interrupt)


def test_an_interrupted_exit_stores_everything(interrupts):
    for interrupt, folder in interrupts:
        writer = writer_of_one_episode(folder).__enter__()
        with interrupt:
            writer.__exit__(None, None, None)
        if interrupt.n < 2:  # before any handler: then it is done when the writer is dropped
            del writer
            gc.collect()
        assert_unlocked_with(folder, 1, interrupt)


def test_a_program_that_is_interrupted_as_it_leaves_the_block_stores_everything(tmp_path):
    code = """
import sys, garage_batches as gb
from tests.store.crashes import EPISODES

def interrupt(*_):
    raise KeyboardInterrupt

with gb.DatasetWriter(sys.argv[1], EPISODES.env_spec) as writer:
    writer.append(EPISODES)
    sys.settrace(interrupt)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "in __exit__" in done.stderr
    assert gb.load(tmp_path) == EPISODES


def test_an_interrupted_save_leaves_the_old_data_or_the_new(interrupts):
    old, new = EPISODES[:1], EPISODES[:2]
    for interrupt, folder in interrupts:
        gb.save(old, folder)
        with interrupt:
            gb.save(new, folder)
        assert_unlocked_with(folder, len(gb.Dataset(folder)) if interrupt.place else 2, interrupt)
        assert len(gb.Dataset(folder)) in (1, 2), interrupt
