"""Appending, replacing, and sharing a folder with other writers and other files."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, two_episodes
from tests.store.crashes import EPISODES
from tests.store.samples import everything, manifest_of, shard_names, write_shards


def test_appended_runs_show_at_each_flush_and_a_later_writer_continues(tmp_path):
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        writer.append(EPISODES[:2])
        assert (len(writer), writer.num_steps, len(gb.load(tmp_path))) == (2, 5, 0)
        writer.flush()
        writer.append(EPISODES[2])
        writer.append(EPISODES[:0])
        assert gb.load(tmp_path) == EPISODES[:2]
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        assert (len(writer), writer.num_steps) == (3, 9)
        writer.append(EPISODES[3:])
    assert gb.load(tmp_path) == EPISODES


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
@pytest.mark.parametrize("position", [0, 1])
def test_one_trajectory_batch_makes_all_the_runs_trajectories(tmp_path, position, shard_bytes):
    parts = [EPISODES[:2], EPISODES[2:]]
    parts[position] = parts[position].to_trajectories()
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC, shard_bytes=shard_bytes) as writer:
        for part in parts:
            writer.append(part)
    assert gb.load(tmp_path) == EPISODES.to_trajectories()


def test_small_batches_are_joined_and_large_ones_divided(tmp_path):
    # A step takes 21 bytes and a run 13, so the five take 55, 76, 97, 118 and 139.
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC, shard_bytes=240) as writer:
        for episode in EPISODES:
            writer.append(episode)
        writer.append(EPISODES)
    assert [shard["rows"]["run"] for shard in manifest_of(tmp_path)["shards"]] == [3, 1, 1] * 2
    assert gb.load(tmp_path) == gb.EpisodeBatch.concatenate(EPISODES, EPISODES)


def test_an_exception_keeps_what_was_appended(tmp_path):
    with pytest.raises(KeyboardInterrupt), gb.DatasetWriter(tmp_path, SCALAR_SPEC) as writer:
        writer.append(EPISODES)
        raise KeyboardInterrupt
    assert gb.load(tmp_path) == EPISODES


def test_overwriting_happens_only_on_success(tmp_path):
    gb.save(everything(), tmp_path)
    options = {"overwrite": True, "shard_bytes": 1}
    with pytest.raises(ZeroDivisionError), gb.DatasetWriter(tmp_path, SCALAR_SPEC, **options) as w:
        w.append(EPISODES)
        w.append(1 / 0)
    assert (gb.load(tmp_path), len(shard_names(tmp_path))) == (everything(), 1)
    write_shards(tmp_path, [EPISODES], **options)
    assert (gb.load(tmp_path), len(shard_names(tmp_path))) == (EPISODES, 5)
    gb.DatasetWriter(tmp_path, SCALAR_SPEC, **options).close()
    assert len(gb.load(tmp_path)) == 0


def test_differing_info_keys_need_fill_missing(tmp_path):
    marked = two_episodes(env_infos={"cut": np.arange(7) == 6})
    write_shards(tmp_path, [two_episodes()])
    with pytest.raises(gb.BatchError, match=r"env_infos\['cut'\].*fill_missing"):
        write_shards(tmp_path, [marked])
    write_shards(tmp_path, [marked], fill_missing=True)
    infos = gb.load(tmp_path).env_infos
    assert infos["cut"].tolist() == [False] * 13 + [True]
    assert infos["_cut"].tolist() == [False] * 7 + [True] * 7


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (everything(), gb.BatchError, "only one spec: env_spec"),
        (two_episodes(env_infos={"x": np.zeros((7, 2))}), gb.BatchError, r"shape \(2,\)"),
        (two_episodes(env_infos={"x": [None] * 7}), gb.StorageError, "dtype object"),
        (two_episodes().to_time_steps(), TypeError, "not a TimeStepBatch"),
    ],
)
def test_a_refused_batch_costs_nothing_else(tmp_path, batch, error, message):
    good = two_episodes(env_infos={"x": np.zeros(7)})
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC, fill_missing=True) as writer:
        writer.append(good)
        with pytest.raises(error, match=message):
            writer.append(batch)
        writer.append(good)
    assert gb.load(tmp_path) == gb.EpisodeBatch.concatenate(good, good)


def test_other_data_is_not_continued(tmp_path):
    gb.save(everything(), tmp_path)
    with pytest.raises(gb.BatchError, match="only one spec"):
        gb.DatasetWriter(tmp_path, SCALAR_SPEC)
    gb.save(EPISODES.to_time_steps(), tmp_path)
    with pytest.raises(gb.StorageError, match="holds a TimeStepBatch"):
        gb.DatasetWriter(tmp_path, SCALAR_SPEC)


def test_a_second_writer_is_refused_here_and_in_another_process(tmp_path):
    code = "import sys, garage_batches as gb; gb.save(gb.load(sys.argv[1]), sys.argv[1])"
    with gb.DatasetWriter(tmp_path, SCALAR_SPEC, shard_bytes=1) as writer:
        writer.append(EPISODES)
        with pytest.raises(gb.StorageError, match="in use by another writer"):
            gb.DatasetWriter(tmp_path, SCALAR_SPEC)
        done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True)
        assert b"in use by another writer" in done.stderr
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(writer)
    assert gb.load(tmp_path) == EPISODES


def test_a_closed_writer_takes_nothing(tmp_path):
    writer = gb.DatasetWriter(tmp_path, SCALAR_SPEC)
    writer.close()
    writer.close()
    with pytest.raises(gb.StorageError, match="closed"):
        writer.append(EPISODES)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_writer_that_is_dropped_keeps_every_run(tmp_path, overwrite, flushes, in_a_cycle):
    writer = gb.DatasetWriter(tmp_path, SCALAR_SPEC, overwrite=overwrite)
    writer.append(EPISODES[:2])
    if flushes:
        writer.flush()
    writer.append(EPISODES[2:4])
    writer._cycle = writer if in_a_cycle else None
    del writer
    if in_a_cycle:
        gc.collect()
    assert gb.load(tmp_path) == EPISODES[:4]
    assert len(gb.DatasetWriter(tmp_path, SCALAR_SPEC)) == 4


def test_a_writer_that_is_dropped_does_not_replace_data_by_a_part(tmp_path):
    gb.save(EPISODES, tmp_path)
    with pytest.warns(gb.DataWarning, match="never closed"):
        gb.DatasetWriter(tmp_path, SCALAR_SPEC, overwrite=True, shard_bytes=1).append(EPISODES[0])
    assert (gb.load(tmp_path), len(shard_names(tmp_path))) == (EPISODES, 1)


def test_a_program_that_ends_with_a_writer_open_keeps_every_run_once(tmp_path):
    code = """
import os, sys, threading, garage_batches as gb
from tests.store.crashes import EPISODES

writer = gb.DatasetWriter(sys.argv[1], EPISODES.env_spec)
writer.append(EPISODES[:2])
if hasattr(os, "fork"):
    if not os.fork():
        sys.exit()
    os.wait()
assert not len(gb.Dataset(sys.argv[1]))
threading.Thread(target=writer.append, args=[EPISODES[2:]]).start()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert gb.load(tmp_path) == EPISODES


def test_save_deletes_its_old_shards_and_nothing_else(tmp_path):
    folder, outside = tmp_path / "data", tmp_path / "outside"
    gb.save(everything(), folder)
    (old,) = shard_names(folder)
    others = [folder / name for name in ("a.npy", "shard-1/rewards.0.npy", f"{old}/notes.txt")]
    for file in [*others, outside / "rewards.0.npy"]:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (folder / f"shard-{'0' * 32}").symlink_to(outside)
    gb.save(EPISODES, folder)
    assert [file.read_text() for file in [*others, outside / "rewards.0.npy"]] == ["mine"] * 4
    assert [file.name for file in (folder / old).iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("text", ['{"name": "garage_batches"}', "not JSON", ""])
def test_save_leaves_another_programs_manifest_alone(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(gb.StorageError, match=r"manifest\.json"):
        gb.save(EPISODES, tmp_path)
    assert (tmp_path / "manifest.json").read_text() == text


def test_save_does_not_replace_a_file(tmp_path):
    (tmp_path / "data").write_text("mine")
    with pytest.raises(gb.StorageError, match="data"):
        gb.save(EPISODES, tmp_path / "data")
    assert (tmp_path / "data").read_text() == "mine"


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_folder_without_a_sound_manifest_can_be_replaced_but_not_continued(tmp_path, lose):
    gb.save(EPISODES, tmp_path)
    before = shard_names(tmp_path)
    lose(tmp_path / "manifest.json")
    with pytest.raises(gb.StorageError, match=r"manifest\.json"):
        gb.DatasetWriter(tmp_path, SCALAR_SPEC)
    assert shard_names(tmp_path) == before
    gb.save(everything(), tmp_path)
    assert (gb.load(tmp_path), len(shard_names(tmp_path))) == (everything(), 1)
