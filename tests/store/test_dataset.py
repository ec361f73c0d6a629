"""Reading by memory map."""

import mmap
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.files import maps
from garage_batches.store import access
from tests.builders import TERMINAL, TIMEOUT, runs, two_episodes
from tests.store.crashes import EPISODES
from tests.store.samples import assert_identical, everything, shard_names, write_shards


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "data", [EPISODES[:2], EPISODES[2], EPISODES[3:]])


@pytest.fixture(params=["copied", "mapped", "few maps", "no address space"])
def limits(request, monkeypatch):
    def only_files(descriptor, *arguments, mmap=mmap.mmap, **options):
        if descriptor == -1:
            raise OSError("Cannot allocate memory")
        return mmap(descriptor, *arguments, **options)

    if request.param != "copied":
        monkeypatch.setattr(access, "COPIED_BYTES", maps.Allowance(0))
    if request.param == "few maps":
        monkeypatch.setattr(maps, "FILES", maps.Allowance(4))
    elif request.param == "no address space":
        monkeypatch.setattr(mmap, "mmap", only_files)


def test_sizes_and_iteration(folder):
    dataset = gb.Dataset(folder)
    assert (len(dataset), dataset.num_steps, dataset.lengths.tolist()) == (5, 20, [2, 3, 4, 5, 6])
    assert repr(dataset) == f"Dataset({str(dataset.path)!r}, episodes=5, steps=20, shards=3)"
    assert list(dataset) == EPISODES.split()
    assert list(dataset.iter_shards()) == [EPISODES[:2], EPISODES[2], EPISODES[3:]]
    with pytest.raises(IndexError):
        dataset[5]


def test_indexing_is_that_of_a_batch(folder, limits):
    dataset = gb.Dataset(folder)
    for key in (0, -1, slice(1, 4), slice(None, None, -2), [4, 0, 4], [], EPISODES.lengths > 3):
        assert_identical(dataset[key], EPISODES[key])


@given(gbst.trajectory_batches(min_size=1))
def test_any_runs_are_read_across_shards(batch):
    with (
        tempfile.TemporaryDirectory() as path,
        gb.Dataset(write_shards(path, batch.split())) as dataset,
    ):
        assert dataset[::-1] == batch[::-1]


def test_rows_of_any_width_are_read_across_pages(tmp_path, limits):
    rng = np.random.default_rng(0)
    widths = {str(n): rng.integers(256, size=(20, n), dtype=np.uint8) for n in (1, 1024, 4099)}
    batch = EPISODES.evolve(env_infos=widths)
    assert_identical(gb.Dataset(write_shards(tmp_path, batch.split()))[::-1], batch[::-1])


def test_samplers_give_what_they_give_in_memory(folder, limits):
    def draw(source):
        options = {"seed": 0, "n_steps": 3, "gamma": 0.5, "frames": gb.FrameStack(2)}
        windows = gb.WindowSampler(source, 4, padding="repeat", seed=0).sample(64)
        return gb.TransitionSampler(source, **options).sample(64), windows.observations.tolist()

    assert draw(gb.Dataset(folder)) == draw(EPISODES)


def test_shards_with_other_keys_and_dtypes_read_as_if_concatenated(tmp_path, limits):
    parts = [
        two_episodes(env_infos={"a": {"b": np.arange(7)}, "name": ["x"] * 7}),
        two_episodes(env_infos={"name": ["longer"] * 7}, episode_infos={"goal": [1.5, 2]}),
        two_episodes(env_infos={"a": {"b": np.arange(7) / 2}}).evolve(actions=np.ones(7, np.uint8)),
    ]
    wanted = gb.EpisodeBatch.concatenate(*parts, fill_missing=True)
    dataset = gb.Dataset(write_shards(tmp_path, parts, fill_missing=True))
    assert_identical(gb.load(tmp_path), wanted)
    for key in (0, [5, 2, 0], []):
        assert_identical(dataset[key], wanted[key])
    for index, run in enumerate(dataset):
        assert_identical(run, wanted[index])
    windows = [gb.WindowSampler(source, 2, seed=0).sample(9) for source in (dataset, wanted)]
    assert np.array_equal(*(window.env_infos["a"]["b"] for window in windows))


@pytest.mark.slow
def test_a_data_loader_sees_each_step_once(folder, torch):
    from garage_batches.torch import BatchDataset

    batches = BatchDataset(gb.TransitionSampler(gb.Dataset(folder), seed=0), 8)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2)
    seen = [x for batch in loader for x in batch.observations.tolist()]
    assert sorted(seen) == EPISODES.observations.tolist()


@pytest.mark.posix("/dev/fd")
def test_many_shards_keep_one_descriptor_open(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    batch = runs([[i, i + 0.5] for i in range(300)], [TERMINAL, TIMEOUT] * 150)
    write_shards(tmp_path, [batch], shard_bytes=1)
    before = len(os.listdir("/dev/fd"))
    with gb.Dataset(tmp_path) as dataset:
        assert dataset[:] == batch
        assert len(shard_names(tmp_path)) == 300
        assert len(os.listdir("/dev/fd")) <= before + 1


def test_a_pickled_reader_works_in_another_process_and_closes_on_its_own(tmp_path):
    dataset = gb.Dataset(write_shards(tmp_path, EPISODES[:2].split()))
    first = dataset[0]
    code = (
        "import pickle, sys; d = pickle.load(sys.stdin.buffer); print(d[:].observations); d.close()"
    )
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 300 + len(str(tmp_path))
    done = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert done.stdout.strip() == b"[20. 21. 30. 31. 32.]"
    copy = pickle.loads(pickled)
    assert dataset[:] == EPISODES[:2]
    dataset.close()
    assert (copy[:], first) == (EPISODES[:2], EPISODES[0])
    with pytest.raises(gb.StorageError, match="closed"):
        dataset[0]


def test_an_open_reader_and_its_copies_do_not_see_later_runs(folder):
    dataset = gb.Dataset(folder)
    write_shards(folder, [EPISODES.to_trajectories()])
    assert dataset[:] == pickle.loads(pickle.dumps(dataset))[:] == EPISODES
    assert len(gb.Dataset(folder)) == 10


def test_an_open_reader_outlives_a_replacement(folder):
    with gb.Dataset(folder) as dataset:
        gb.save(everything(), folder)
        assert (dataset[:], gb.load(folder)) == (EPISODES, everything())
        dataset.verify()
        with pytest.raises(gb.StorageError, match="was replaced"):
            pickle.loads(pickle.dumps(dataset))
    gb.save(everything(), folder)
    assert len(shard_names(folder)) == 1


def test_a_relative_path_survives_a_change_of_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    dataset = gb.Dataset("data")
    monkeypatch.chdir(folder)
    assert dataset[:] == EPISODES


def test_transitions_are_not_a_dataset(tmp_path):
    gb.save(EPISODES.to_time_steps(), tmp_path)
    with pytest.raises(gb.StorageError, match=r"holds a TimeStepBatch.*load\(\)"):
        gb.Dataset(tmp_path)


def test_a_stored_folder_takes_the_options_of_read(folder):
    assert gb.Dataset(folder, format="dataset", ends=None, on_invalid="raise")[:] == EPISODES
    limited = gb.Dataset(folder, max_episode_length=9)
    assert limited.env_spec.max_episode_length == 9
    assert (
        pickle.loads(pickle.dumps(limited.select([1])))[:]
        == gb.read(folder, max_episode_length=9)[1]
    )
    with pytest.raises(TypeError, match="max_length"):
        gb.Dataset(folder, max_length=9)


@pytest.mark.parametrize("value", [None, "timeout"])
def test_a_misspelt_option_is_refused(tmp_path, value):
    gb.save(EPISODES, tmp_path)
    with pytest.raises(TypeError, match="unknown_endings"):
        gb.Dataset(tmp_path, unknown_endings=value)


def test_the_defaults_of_read_are_as_no_options(tmp_path):
    gb.save(EPISODES, tmp_path)
    assert gb.Dataset(tmp_path, **gb.read.__kwdefaults__)[:] == EPISODES
