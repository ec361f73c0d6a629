"""What a LeRobot folder keeps in memory: no wide column, and no images that a pass has left."""

import pickle
import tracemalloc

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.columns import is_mapped
from garage_batches.formats.lerobot import rows, statistics, wide
from tests.formats.files import read_warned
from tests.formats.lerobot_files import CAMERA, data_file, lerobot_set, numbers_in, row_numbers

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

LENGTHS, STATE = (5, 3, 4), "observation.state"


def states(numbers, shape=(128,)):
    offsets = np.arange(np.prod(shape)) / 4
    return np.float32(np.add.outer(numbers, offsets)).reshape(-1, *shape)


def wide_set(folder, lengths=LENGTHS, version="v3.0", make=lambda episode, x: states(x)):
    lerobot_set(folder, version, lengths, None, rows=lambda *x: {STATE: make(*x)})
    return folder


def state_column(dataset):
    return dataset._open_source.table().steps["observations"]["state"]


@pytest.fixture
def any_length(monkeypatch):
    monkeypatch.setattr(wide, "_COLUMN_BYTES", 0)


@pytest.mark.usefixtures("any_length")
@pytest.mark.parametrize(("version", "shape"), [("v3.0", (128,)), ("v2.1", (32, 4))])
def test_wide_columns_are_sampled_pickled_and_copied(tmp_path, version, shape):
    folder = wide_set(tmp_path / "a", LENGTHS, version, lambda _, x: states(x, shape))
    dataset = gb.Dataset(folder, unknown_ending="terminated")
    assert is_mapped(state_column(dataset))
    drawn = gb.TransitionSampler(dataset, seed=0).sample(32)
    assert np.array_equal(drawn.observations["state"], states(drawn.actions[:, 0], shape))

    view, expected = dataset.select([2, 0]), states(row_numbers({2: 4, 0: 5}), shape)
    gb.write(view, tmp_path / "b", format="lerobot")
    copy = gb.Dataset(tmp_path / "b")
    assert is_mapped(state_column(copy))
    for runs in (view, pickle.loads(pickle.dumps(view)), copy):
        assert np.array_equal(runs[:].observations["state"], expected)


@pytest.mark.usefixtures("any_length")
def test_wide_rows_out_of_order_are_sorted(tmp_path):
    file = data_file(wide_set(tmp_path / "a"), 0)
    pq.write_table(pq.read_table(file).take([7, 2, 1, 0, 3, 4, 6, 5]), file)
    batch, _ = read_warned(tmp_path / "a")
    assert np.array_equal(batch.observations["state"], states(row_numbers(LENGTHS)))


@pytest.mark.usefixtures("any_length")
def test_a_wide_column_that_is_not_as_stated_is_read_as_any_other(tmp_path):
    def make(episode, numbers):
        return states(numbers).astype(np.float64 if episode < 2 else np.float32)

    batch, _ = read_warned(wide_set(tmp_path / "a", make=make))
    assert batch.observations["state"].dtype == np.float64
    assert np.array_equal(batch.observations["state"], states(row_numbers(LENGTHS)))

    wide_set(tmp_path / "b", make=lambda episode, x: states(x, (128 + episode,)))
    with pytest.raises(gb.StorageError, match="differ in size"):
        read_warned(tmp_path / "b")


def test_an_open_set_does_not_hold_its_wide_column(tmp_path):
    folder = wide_set(tmp_path / "a", (300,) * 2, make=lambda _, x: states(x, (2048,)))
    gb.Dataset(wide_set(tmp_path / "b"))  # for the imports
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        dataset = gb.Dataset(folder)
        held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert held < dataset.num_steps * 2048 * 4 / 5


def test_a_pass_lets_go_of_images_and_draws_keep_them(tmp_path, monkeypatch):
    pytest.importorskip("PIL")
    lerobot_set(tmp_path / "a", lengths=(8,) * 6, camera="image")
    dataset, reads, held = gb.Dataset(tmp_path / "a"), [], []
    images = rows.ImageBytes._images

    def watched(self, group):
        reads.append(group not in self._held)
        held.append(len(self._held))
        return images(self, group)

    monkeypatch.setattr(rows.ImageBytes, "_images", watched)
    key = CAMERA.removeprefix("observation.")
    seen = [numbers_in(dataset[i].observations[key]) for i in range(6)]
    assert np.ravel(seen).tolist() == row_numbers((8,) * 6)
    assert sum(reads) == 12  # each row group once
    assert max(held) <= 2

    reads.clear()
    sampler = gb.WindowSampler(dataset, 2, seed=0)
    for _ in range(10):
        sampler.sample(32)
    assert sum(reads) <= 12


def test_statistics_of_many_episodes_are_the_same_in_blocks(monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 12)
    x, lengths = np.random.default_rng(0).random((20, 3)), np.array([2, 9, 1, 3, 5])
    whole = statistics.Statistics()
    found, episodes = whole.add(x, lengths), np.split(x, lengths.cumsum()[:-1])
    assert np.allclose(found["std"], [episode.std(0) for episode in episodes])
    assert np.allclose(found["q90"], [np.quantile(episode, 0.9, 0) for episode in episodes])
    assert found["count"].ravel().tolist() == lengths.tolist()
    assert np.allclose(whole.summary()["std"], x.std(0))
