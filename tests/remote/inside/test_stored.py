"""Reading our own format at a URL."""

import multiprocessing
import pickle
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.files import maps
from garage_batches.files.remote import ranges
from garage_batches.store import access
from tests.marks import slow
from tests.store import test_blocks, test_version_1
from tests.store.samples import assert_identical, everything, pictures, write_shards
from tests.store.test_blocks import ROWS, RUNS, file_of


@pytest.fixture(params=["copied", *slow("read for each draw")])
def room(request, monkeypatch):
    if request.param != "copied":
        monkeypatch.setattr(access, "COPIED_BYTES", maps.Allowance(0))


def opened(server, path, scheme="http", **options):
    url = server.put(path, scheme)
    return gb.Dataset(url, storage_options=server.options(url), **options)


@pytest.mark.parametrize("scheme", ["hf", *slow("http", "s3")])
def test_every_way_of_reading_gives_what_a_local_copy_does(server, tmp_path, scheme, room):
    folder = write_shards(tmp_path / "data", test_version_1.shards(), fill_missing=True)
    url, whole = server.put(folder, scheme), gb.load(folder)
    options = {"storage_options": server.options(url)}
    dataset = gb.Dataset(url, **options)
    assert_identical(dataset[[2, 0]], whole[[2, 0]])
    assert gb.TransitionSampler(dataset)[:] == gb.TransitionSampler(whole)[:]
    assert gb.WindowSampler(dataset, 2)[:] == gb.WindowSampler(whole, 2)[:]
    assert list(dataset) == whole.split()
    assert gb.load(url, **options) == gb.read(url, **options) == whole
    assert pickle.loads(pickle.dumps(dataset.select([1])))[0] == whole[1]
    dataset.verify()


@pytest.mark.parametrize("name", ["version_1/runs", "version_2/text"])
def test_the_folders_of_older_releases(server, name):
    folder = Path(test_version_1.__file__).parent / name
    url = server.put(folder, "http")
    assert_identical(gb.load(url), gb.load(folder))
    assert gb.Dataset(url)[:] == gb.Dataset(folder)[:]


@pytest.mark.parametrize("compression", ["zstd", "jpeg"])
def test_frames_are_sampled_and_copied_as_they_are_stored(server, tmp_path, compression):
    folder = write_shards(tmp_path / "data", pictures().split(), compression=compression)
    dataset, local = opened(server, folder), gb.Dataset(folder)
    for make in (gb.TransitionSampler, lambda x, seed: gb.WindowSampler(x, 2, seed=seed)):
        assert make(dataset, seed=0).sample(5) == make(local, seed=0).sample(5)
    gb.save(dataset, tmp_path / "copy")
    assert gb.load(tmp_path / "copy") == local[:]


def test_long_text_of_several_shapes(server, tmp_path):
    def run(*texts):
        infos = {"say": np.array([texts] * 2, object), "_say_shape": np.full((2, 1), len(texts))}
        return pictures()[0].evolve(env_infos=infos)

    folder = write_shards(tmp_path / "data", [run("a"), run("b", "cd"), run("e")])
    assert opened(server, folder)[::-1] == gb.load(folder)[::-1]


def test_the_frames_of_all_the_shards_are_asked_for_at_once(server, tmp_path):
    folder = write_shards(tmp_path / "data", pictures([2] * 8).split(), compression="jpeg")
    dataset = opened(server, folder).select(observations=["image"])
    sampler = gb.WindowSampler(dataset, offsets={"observations": [0]})
    sampler[[0, 2, 4]]  # after which the spans of every shard are here
    server.reset()
    server.latency = 0.2
    sampler[[6, 8, 10, 12, 14]]
    assert (server.count("data"), server.most_at_once) == (5, 5)


def test_a_draw_fetches_little_more_than_its_rows_and_all_at_once(server, tmp_path, room):
    folder = write_shards(tmp_path / "data", [RUNS[[0, 1, 2] * 2]] * 4)  # 4.8 MB
    sampler, wanted = (
        gb.TransitionSampler(x) for x in (opened(server, folder), gb.Dataset(folder))
    )
    steps = [100, 1300, 2500, 3700]
    server.reset()
    server.latency = 0.1
    assert sampler[steps] == wanted[steps]
    # In each shard: 3 pages of observations, 1 of their marks, and 3 each of actions and rewards.
    assert server.sent() <= 4 * 10 * 4096
    assert server.most_at_once >= 12


def test_a_warm_cache_serves_a_new_opening(server, tmp_path):
    url = server.put(write_shards(tmp_path / "data", RUNS.split()), "http")
    assert gb.Dataset(url)[:] == RUNS
    ranges.MEMORY.clear()
    server.reset()
    assert gb.Dataset(url)[:] == RUNS
    assert max(request.size for request in server.log) == 1  # by which a file is looked up


@pytest.mark.parametrize("is_old", [False, True])
def test_a_changed_bit_is_refused(server, tmp_path, room, is_old):
    folder = write_shards(tmp_path / "data", RUNS.split())
    if is_old:
        test_blocks.as_version_1(folder)
    test_blocks.flip(file := file_of(folder, 1), 128 + 5000)
    url = server.put(folder, "http")
    sampler = gb.TransitionSampler(gb.Dataset(url))
    assert np.array_equal(sampler[[5]].observations, ROWS[[5]])
    for read in (lambda: sampler[[205]], lambda: gb.load(url)):
        with pytest.raises(
            gb.StorageError, match=re.escape(f"{file.parent.name}/{file.name} is d")
        ):
            read()


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_file_that_is_cut_or_missing_is_refused_on_opening(server, tmp_path, scheme):
    file = file_of(folder := write_shards(tmp_path / "data", [everything()]), 0, "rewards.0.npy")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(gb.StorageError, match=r"rewards\.0\.npy is damaged: it has 167 bytes"):
        opened(server, folder, scheme)
    shutil.rmtree(file.parent)
    with pytest.raises(gb.StorageError, match="npy is missing"):
        opened(server, folder, scheme)


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_faults_give_the_right_rows_or_an_error_after_which_it_goes_on(server, tmp_path, fault):
    dataset = opened(server, write_shards(tmp_path / "data", RUNS.split()))
    server.faults = [fault] * 3
    assert dataset[0] == RUNS[0]
    server.faults = [fault] * 1000
    with pytest.raises(gb.StorageError, match="Cannot read"):
        dataset[1]
    server.faults = []
    assert dataset[1] == RUNS[1]


def first_runs(dataset):
    return dataset[:2]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_what_was_opened(server, tmp_path, method):
    folder = write_shards(tmp_path / "data", pictures().split(), compression="zstd")
    dataset = opened(server, folder, "hf")
    assert dataset[2] == pictures()[2]
    gb.save(RUNS, tmp_path / "next")
    server.commit(str(dataset.path).split("/")[-1], tmp_path / "next")
    with (
        warnings.catch_warnings(action="ignore"),
        multiprocessing.get_context(method).Pool(1) as pool,
    ):
        assert pool.apply_async(first_runs, [dataset]).get(120) == pictures()[:2]
    assert gb.Dataset(str(dataset.path))[:] == RUNS
