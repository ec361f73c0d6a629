"""`save` and `write` of any iterable of run batches."""

import weakref

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID, runs, two_episodes
from tests.formats.lerobot_files import filmed_runs

NEEDS = {"minari": "h5py", "d4rl": "h5py", "parquet": "pyarrow", "lerobot": "av"}


def store(batches, path, format, **options):
    if format is None:
        return gb.save(batches, path, **options)
    pytest.importorskip(NEEDS[format])
    return gb.write(batches, path, format=format, **options)


@pytest.mark.parametrize("format", [None, *NEEDS])
def test_a_generator_is_stored_as_its_batches_joined(tmp_path, format):
    first = two_episodes().to_trajectories()
    later = first.evolve(rewards=np.arange(7) / 3, env_infos={"late": np.arange(7)})
    store(iter([first[:0], first, later]), tmp_path / "a", format, metadata={"fps": 5})
    stored = gb.Dataset(tmp_path / "a")
    assert stored[:] == gb.TrajectoryBatch.concatenate(first, later, fill_missing=True)
    assert stored.metadata["fps"] == 5
    assert [x.name for x in tmp_path.iterdir()] == ["a"]


def test_frames_reach_lerobot_exactly(tmp_path):
    batch = filmed_runs([2, 3])
    store(batch.split(), tmp_path / "a", "lerobot", metadata={"fps": 5})
    assert gb.read(tmp_path / "a") == batch


def test_episodes_stay_episodes_and_may_come_from_the_folder_that_they_replace(tmp_path):
    gb.save(two_episodes().split(), tmp_path)
    gb.save((x.evolve(rewards=-x.rewards) for x in gb.Dataset(tmp_path)), tmp_path)
    assert gb.load(tmp_path) == two_episodes(rewards=-np.ones(7))
    gb.save([two_episodes()[:0]], tmp_path)
    assert gb.load(tmp_path) == two_episodes()[:0]


@pytest.mark.parametrize("format", [None, "parquet"])
def test_batches_are_let_go_as_they_are_written(tmp_path, monkeypatch, format):
    monkeypatch.setattr("garage_batches.datasets.saving.SHARD_BYTES", 1)
    monkeypatch.setattr("garage_batches.datasets.writing.CHUNK_BYTES", 1)
    arrays, alive = [], []

    def batches():
        for _ in range(6):
            alive.append(sum(x() is not None for x in arrays))
            batch = two_episodes()
            arrays.append(weakref.ref(batch.observations))
            yield batch

    store(batches(), tmp_path / "a", format)
    assert (len(gb.Dataset(tmp_path / "a")), max(alive)) == (12, 1)


@pytest.mark.parametrize("format", [None, "parquet"])
@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "no batch"),
        ([two_episodes(), 3], TypeError, "item 1 is of type int"),
        ([two_episodes(), filmed_runs([2])], gb.BatchError, "spec"),
    ],
)
def test_a_failure_leaves_what_was_there(tmp_path, format, batches, error, message):
    store(old := runs([[1, 2]], [MID]), tmp_path / "a", format)
    with pytest.raises(error, match=message):
        store(iter(batches), tmp_path / "a", format)
    assert gb.read(tmp_path / "a") == old
    assert [x.name for x in tmp_path.iterdir()] == ["a"]


def test_a_format_that_cannot_work_fails_at_the_first_batch(tmp_path):
    batches = iter([two_episodes()] * 3)
    with pytest.raises(ValueError, match="fps"):
        store(batches, tmp_path / "a", "lerobot")
    assert len(list(batches)) == 2
