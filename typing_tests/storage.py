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


def writing(episodes: gb.EpisodeBatch[Pixels, Torques]) -> None:
    with gb.DatasetWriter("data", episodes.env_spec) as writer:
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
