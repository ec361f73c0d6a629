"""What `read` and `write` look like to a type checker. This file is never run."""

from pathlib import Path
from typing import Any, TypedDict, assert_type

import numpy as np
from numpy.typing import NDArray

import garage_batches as gb


class Seen(TypedDict):
    image: NDArray[np.uint8]


def without_a_spec(path: Path) -> None:
    batch = gb.read(path)
    assert_type(batch, gb.TrajectoryBatch[Any, Any, NDArray[Any]])
    assert_type(batch.rewards, NDArray[Any])
    gb.read(path, ends="dones")  # type: ignore[arg-type]
    gb.read(path, on_invalid="drop")  # type: ignore[arg-type]
    gb.read(path, missing_final="keep")  # type: ignore[arg-type]
    gb.read(path, unknown_ending="truncated")  # type: ignore[arg-type]


def tables(arrays: dict[str, NDArray[np.float32]], path: Path) -> None:
    gb.read(arrays, columns={"observations": {"arm": ["x", "y"]}, "actions": "a", "rewards": None})
    gb.read(path, missing_final="repeat", unknown_ending="timeout", split="train")
    gb.read(path, columns={"actions": 3})  # type: ignore[dict-item]
    gb.write(gb.Dataset(path), "set", format="lerobot", metadata={"fps": 10})


def with_a_spec(spec: gb.EnvSpec[Seen, NDArray[np.int64]]) -> None:
    batch = gb.read("set.hdf5", env_spec=spec, ends="terminals")
    assert_type(batch.observations, Seen)
    assert_type(batch.actions, NDArray[np.int64])
    assert_type(batch.rewards, NDArray[Any])


def writing(runs: gb.TrajectoryBatch, episodes: gb.EpisodeBatch, segment: gb.SegmentBatch) -> None:
    for batch in (runs, episodes, segment, runs.to("cuda")):
        gb.write(batch, "set.parquet", format="parquet")
    gb.write(runs.to_time_steps(), "set.parquet", format="parquet")  # type: ignore[arg-type]
