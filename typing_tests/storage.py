"""The types of the store and of the Ray adapter. Only the type checkers read this."""

from collections.abc import Iterator
from typing import Any, assert_type

import numpy as np
import ray.data
from numpy.typing import NDArray

import garage_batches as gb
from garage_batches import ray as gbr
from garage_batches.batches.runs import RunBatch
from garage_batches.core.table import RunSource

Pixels = NDArray[np.uint8]
Torques = NDArray[np.float32]


def loading() -> None:
    batch = gb.load("data")
    assert_type(batch, gb.EpisodeBatch | gb.TrajectoryBatch | gb.TimeStepBatch | gb.SegmentBatch)
    assert_type(batch.rewards, NDArray[Any])
    print(batch.reward)  # type: ignore[union-attr]
    gb.save(batch, "copy")


def reading() -> None:
    assert_type(gb.Dataset("data")[0].rewards, NDArray[Any])
    with gb.Dataset[Pixels, Torques]("data") as dataset:
        assert_type(dataset[dataset.lengths > 1].observations, Pixels)
        assert_type(next(iter(dataset)).actions, Torques)
        assert_type(next(dataset.iter_shards()), RunBatch[Pixels, Torques, NDArray[Any]])
        assert_type(dataset.env_spec, gb.EnvSpec[Pixels, Torques])
        source: RunSource[Pixels, Torques, NDArray[Any]] = dataset
        print(source, dataset["first"])  # type: ignore[index]


def viewing(dataset: gb.Dataset[Pixels, Torques]) -> None:
    assert_type(dataset.actions, Torques)
    assert_type(dataset.select([0, 2]), gb.Dataset[Pixels, Torques])
    assert_type(dataset.select(observations=["state"]), gb.Dataset[Any, Torques])
    scaled = dataset.with_rewards(dataset.rewards * 2).with_episode_infos(n=dataset.lengths)
    assert_type(gb.Dataset.concatenate(scaled, dataset)[0].observations, Pixels)
    assert_type(gb.train_val_split(dataset, 0.1, seed=0, lazy=True)[0], gb.Dataset[Pixels, Torques])
    assert_type(gb.train_val_split(dataset, 0.1, seed=0)[0], RunBatch[Pixels, Torques])
    gb.train_val_split(dataset[:], 0.1, seed=0, lazy=True)  # type: ignore[call-overload]
    dataset.metadata["fps"] = 10  # type: ignore[index]
    gb.save(scaled, "copy", compression={"image": "jpeg"}, metadata={"fps": 10})
    gb.save(scaled, "copy", compression="png")  # type: ignore[arg-type]


def writing(episodes: gb.EpisodeBatch[Pixels, Torques]) -> None:
    with gb.DatasetWriter("data", episodes.env_spec, compression="zstd") as writer:
        writer.append(episodes)
        writer.append(episodes.to_time_steps())  # type: ignore[arg-type]


def on_ray() -> None:
    def to_runs(episodes: gb.EpisodeBatch) -> gb.TrajectoryBatch:
        return episodes.to_trajectories()

    ds = gbr.read_dataset("data", concurrency=2)
    assert_type(gbr.map_episodes(ds, to_runs), ray.data.Dataset)
    assert_type(gbr.map_episodes(ds, lambda runs: runs[runs.lengths > 1]), ray.data.Dataset)
    assert_type(gbr.iter_batches(ds.streaming_split(2)[0], 8), Iterator[gb.TimeStepBatch])
    runs = next(gbr.iter_batches(ds, 8, unit="episode"))
    assert_type(runs, gb.EpisodeBatch | gb.TrajectoryBatch)
    gbr.statistics(gb.Dataset("data"))  # type: ignore[arg-type]
