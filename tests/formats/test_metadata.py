"""Metadata, seeds and the mark of a missing final observation survive every format."""

import itertools
import json

import gymnasium
import numpy as np
import pytest

import garage_batches as gb
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import Streamed
from garage_batches.datasets.writing import write_table
from tests.builders import two_episodes
from tests.formats.files import d4rl, minari_set

pytest.importorskip("h5py")
pytest.importorskip("pyarrow")

FORMATS = ["dataset", "minari", "d4rl", "parquet"]


def write(source, path, format, **options):
    if format == "dataset":
        gb.save(source, path, **options)
    else:
        gb.write(source, path, format=format, **options)
    return gb.Dataset(path)


def through_every_format(dataset, folder):
    """The path of a Minari copy of a copy in each format."""
    for format in FORMATS:
        dataset = write(dataset, folder / format, format)
    gb.write(dataset, folder / "copy-v0", format="minari")
    return folder / "copy-v0"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"fps": 7.5, "notes": {"é/\0": [None, True, "%2F"]}, "episode_seeds": [None, 2**63]},
        {"total_steps": "many", "dataset_id": "x", "author": "me", "env_spec": {"id": "A-v0"}},
        {"garage_batches": 1, "eval_env_spec": "{}", "episode_seeds": [2**70, "a"]},
        {"env_spec": json.loads(gymnasium.spec("CartPole-v1").to_json())},
    ],
)
def test_metadata_comes_back_equal(tmp_path, format, metadata):
    batch = two_episodes().to_trajectories()
    dataset = write(batch, tmp_path / "out", format, metadata=metadata)
    assert dataset.metadata == metadata
    assert dataset[:] == batch


def test_a_view_is_written_with_its_own_seeds_and_the_added_entries(tmp_path):
    metadata = {"episode_seeds": [3, 4], "a": 1, "b": 1}
    view = write(two_episodes(), tmp_path / "in", "dataset", metadata=metadata).select([1])
    copy = write(view, tmp_path / "out", "minari", metadata={"b": 2})
    assert copy.metadata == {"episode_seeds": [4], "a": 1, "b": 2}
    assert copy[:] == two_episodes()[1].to_trajectories()


def test_seeds_follow_the_episodes_that_are_kept(tmp_path, h5py):
    path = minari_set(tmp_path / "in", {}, {"rewards": [0, np.nan, 0]}, {})
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        for i in range(3):
            file[f"episode_{i}"].attrs["seed"] = 10 + i
    with pytest.warns(gb.DataWarning, match="skipped"):
        assert gb.Dataset(path, on_invalid="skip").metadata["episode_seeds"] == [10, 12]
    with Reader(path) as reader:
        write_table(Streamed(reader, "skip"), tmp_path / "out", "parquet", {})
    assert gb.Dataset(tmp_path / "out").metadata["episode_seeds"] == [10, 12]


def test_metadata_that_is_no_json_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="JSON lacks"):
        gb.write(two_episodes(), tmp_path / "out", format="d4rl", metadata={"a": np.nan})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_the_mark_is_kept_by_a_format_that_need_not_state_the_observation(tmp_path, format):
    batch = gb.read(d4rl(tmp_path / "a.npz", [0, 1, 10, 11], terminals=[3], timeouts=[1]))
    if format == "minari":
        with pytest.raises(gb.UnknownError, match="missing_final='drop'"):
            write(batch, tmp_path / "out", format)
        return
    copy = write(batch, tmp_path / "out", format)
    assert copy[:] == batch
    assert len(gb.TransitionSampler(copy)) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_a_minari_copy_recovers_its_environment_and_scores(tmp_path, monkeypatch, storage):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("CartPole-v1"), data_format=storage)
    for seed in (11, 22):
        env.reset(seed=seed)
        next(t for t in itertools.count() if env.step(0)[2])
    env.create_dataset("source-v0", author="me", ref_min_score=10, ref_max_score=510)
    source = gb.Dataset("source-v0")
    assert source.metadata["env_id"] == "CartPole-v1"

    copy = minari.load_dataset(through_every_format(source, tmp_path).name)
    assert minari.get_normalized_score(copy, np.array([260.0])).tolist() == [0.5]
    assert copy.storage.metadata["author"] == {"me"}
    seeds = [entries["seed"] for entries in copy.storage.get_episode_metadata([0, 1])]
    assert seeds == [11, 22]
    assert np.array_equal(copy.recover_environment().reset(seed=22)[0], copy[1].observations[0])
