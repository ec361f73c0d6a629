"""A Dataset over another library's files holds what `read` gives, and leaves the images there."""

import multiprocessing
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.datasets import reading as reader
from garage_batches.files import pool
from garage_batches.files.containers import hdf5, npz, parquet
from garage_batches.testing import assert_batches_equal
from tests.formats.builders import BUILDERS
from tests.formats.files import d4rl, minari_set, save_keys
from tests.formats.test_writing import ARRAYS, loadable

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")

FRAMES = np.arange(13, dtype=np.uint8).reshape(-1, 1, 1) + np.zeros((8, 8), np.uint8)
PIXELS = gb.TrajectoryBatch(
    env_spec=gb.EnvSpec(spaces.Box(0, 255, (8, 8), np.uint8), spaces.Discrete(10)),
    observations=FRAMES[:10],
    last_observations=FRAMES[10:],
    actions=np.arange(10),
    rewards=np.ones(10),
    step_types=np.int8([0, 1, 2, 0, 1, 1, 3, 0, 1, 2]),
    lengths=np.array([3, 4, 3]),
)


def assert_same_as_read(path, **options):
    """The same runs, warnings and samples."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch = gb.read(path, **options)
        count = len(caught)
        dataset = gb.Dataset(path, **options)
    messages = [str(warning.message) for warning in caught]
    assert sorted(messages[:count]) == sorted(messages[count:])
    with dataset:
        assert_batches_equal(dataset[:], batch)
        if len(batch.to_time_steps()):
            ours, theirs = (gb.TransitionSampler(x, seed=0).sample(16) for x in (dataset, batch))
            assert_batches_equal(ours, theirs)


@pytest.fixture(params=["minari", "d4rl", "parquet", "npz", "compressed npz"])
def pixels(request, tmp_path):
    """A file of `PIXELS`, whose frame t is all t."""
    if request.param.endswith("npz"):
        save = np.savez if request.param == "npz" else np.savez_compressed
        finals_included = FRAMES[[0, 1, 2, 10, 3, 4, 5, 6, 11, 7, 8, 9, 12]]
        keys = {"acts": np.arange(10), "rews": np.ones(10), "terminal": np.ones(3)}
        save(tmp_path / "a.npz", obs=finals_included, indices=[3, 7], **keys)
        return tmp_path / "a.npz"
    pytest.importorskip("pyarrow" if request.param == "parquet" else "h5py")
    gb.write(PIXELS, tmp_path / "a", format=request.param)
    return tmp_path / "a"


def frames_match(dataset):
    sample = gb.TransitionSampler(dataset, seed=os.getpid()).sample(32)
    following = np.array([1, 2, 10, 4, 5, 6, 11, 8, 9, 12])[sample.actions]
    return np.array_equal(sample.observations, FRAMES[sample.actions]) and np.array_equal(
        sample.next_observations, FRAMES[following]
    )


@pytest.mark.parametrize("format", ["minari", "d4rl", "parquet"])
@settings(max_examples=12)
@given(data=st.data(), held=st.sampled_from([0, 1 << 20]))
def test_whatever_is_written_opens_as_it_reads(tmp_path_factory, format, data, held):
    pytest.importorskip("pyarrow" if format == "parquet" else "h5py")
    members = ARRAYS if format == "d4rl" else gbst.spaces().filter(loadable)
    env_spec = data.draw(gbst.env_specs(observation_spaces=members, action_spaces=members))
    path = tmp_path_factory.mktemp("set") / "out"
    gb.write(data.draw(gbst.trajectory_batches(env_spec)), path, format=format)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "HELD_BYTES", held)
        assert_same_as_read(path)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(*[st.sampled_from([0, 0, 0, 1])] * 4), min_size=1, max_size=12),
    shape=st.sampled_from([(), (32, 32)]),
    dtype=st.sampled_from([">f4", "u1"]),
    has_next=st.booleans(),
    missing_final=st.sampled_from([None, "drop"]),
    chunk_bytes=st.sampled_from([1, 1 << 20]),
)
def test_repairs_are_those_of_read(
    tmp_path_factory, rows, shape, dtype, has_next, missing_final, chunk_bytes
):
    terminals, timeouts, breaks, nans = np.array(rows).T
    assume(dtype != "u1" or shape)

    def frames(x):
        return (x.reshape(-1, *[1] * len(shape)) + np.zeros(shape)).astype(dtype)

    count = np.arange(len(rows))
    path = save_keys(
        tmp_path_factory.mktemp("set") / "a.npz",
        observations=frames(count if dtype == "u1" else np.where(nans, np.nan, count)),
        next_observations=frames(count + 1 + breaks) if has_next else None,
        actions=count,
        rewards=count / 2,
        terminals=terminals,
        timeouts=timeouts,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "CHUNK_BYTES", chunk_bytes)
        assert_same_as_read(path, on_invalid="skip", missing_final=missing_final)


def test_infos_that_come_and_go_are_marked(tmp_path):
    path = minari_set(tmp_path, {"infos/a": [1, 2, 3]}, {"infos/b": np.ones((4, 2))})
    assert_same_as_read(path)
    assert gb.Dataset(path).env_infos["_a"].tolist() == [True] * 3 + [False] * 3


def test_opening_reads_no_image(pixels, monkeypatch):
    def watched(read):
        return lambda self, *rows: shapes.add(self.shape[1:]) or read(self, *rows)

    shapes = set()
    for module in (hdf5, npz, parquet):
        monkeypatch.setattr(module._Column, "read", watched(module._Column.read))
    dataset = gb.Dataset(pixels)
    assert dataset.select([2, 0]).total_rewards.tolist() == [3, 3]
    assert shapes == {()}
    assert np.array_equal(dataset[1].observations, FRAMES[3:7])


def test_other_columns_are_checked_on_opening(file):
    with pytest.raises(gb.StorageError, match="observations holds NaN"):
        gb.Dataset(d4rl(file, [0, np.nan, 2], terminals=[2]))


@pytest.mark.posix("deleting of open files")
def test_a_large_column_stays_in_its_file(file, monkeypatch):
    monkeypatch.setattr(reader, "HELD_BYTES", 100)
    wide = np.arange(60.0).reshape(3, 20)
    dataset = gb.Dataset(d4rl(file, [0, 1, 2], terminals=[2], observations=wide))
    assert np.array_equal(dataset[:].observations, wide)
    file.unlink()
    assert dataset.rewards.tolist() == [1, 1, 1]
    with pytest.raises(gb.StorageError, match=file.name):
        dataset[0]


def test_threads_share_it_with_few_files_open(pixels, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN", 1)
    datasets = [gb.Dataset(pixels), gb.Dataset(pixels)]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(frames_match, datasets * 8))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_read_beside_their_parent(pixels):
    def work():
        os._exit(not all(frames_match(dataset) for _ in range(10)))

    dataset = gb.Dataset(pixels)
    assert frames_match(dataset)
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    assert all(frames_match(dataset) for _ in range(10))
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_it_pickles_by_path_from_any_working_folder(pixels, monkeypatch):
    monkeypatch.chdir(pixels.parent)
    dataset = gb.Dataset(pixels.name)
    monkeypatch.chdir(pixels.anchor)
    data = pickle.dumps(dataset)
    assert len(data) < 1000
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert frames_match(pickle.loads(data))
    assert frames_match(dataset)


def test_a_changed_file_is_refused(tmp_path):
    path = d4rl(tmp_path / "a.npz", range(13), terminals=[12], observations=FRAMES)
    os.utime(path, (1, 1))
    dataset = gb.Dataset(path)
    d4rl(path, range(13), terminals=[12], observations=FRAMES + 1)
    for use in (lambda: pickle.loads(pickle.dumps(dataset)), lambda: dataset[0]):
        with pytest.raises(gb.StorageError, match="has changed since"):
            use()


def test_a_file_that_is_added_to_the_folder_is_no_change(tmp_path):
    data = pickle.dumps(gb.Dataset(minari_set(tmp_path, {})))
    (tmp_path / "plot.png").touch()
    os.utime(tmp_path / "plot.png", (2**32, 2**32))
    assert len(pickle.loads(data)) == 1


def test_closing_releases_the_file(tmp_path, h5py):
    with gb.Dataset(d4rl(tmp_path / "a.hdf5", [0, 1], terminals=[1])):
        pass
    h5py.File(tmp_path / "a.hdf5", "a").close()


def test_a_stored_folder_takes_options_too(tmp_path):
    gb.save(PIXELS, tmp_path, metadata={"fps": 5})
    assert_same_as_read(tmp_path, max_episode_length=4)
    assert gb.Dataset(tmp_path, max_episode_length=4).metadata == {"fps": 5}


def test_the_tables_of_one_episode_keep_their_places(file):
    path = d4rl(file, [0, 1, 2, np.nan, 4], terminals=[1, 3, 4])
    with reader.Reader(path) as opened:
        ((table, origins, _),) = opened.pieces(lambda column: False, episode=1)
    assert origins.tolist() == [[1, 2, 0]]
    assert np.array_equal(table.read()["observations"], [2, np.nan], equal_nan=True)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("missing_final", [None, "drop"])
def test_the_robotics_formats_open_as_they_read(tmp_path, name, missing_final):
    path = BUILDERS[name](tmp_path)
    assert_same_as_read(path, format=name.partition("-")[0], missing_final=missing_final)
