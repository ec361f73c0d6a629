"""Jobs over a Ray data set of episodes: change it, store it, measure it, train on it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import ray.data

from garage_batches.audit.checks import Audit
from garage_batches.audit.findings import Finding
from garage_batches.audit.statistics import Statistics
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import choose, positive
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.types import Seed
from garage_batches.datasets.destination import begin
from garage_batches.files.paths import PathLike
from garage_batches.files.remote.urls import afresh
from garage_batches.files.staging import destination
from garage_batches.ray.rows import join, to_batch, to_table
from garage_batches.ray.stages import final_stage, map_stage, require_cluster
from garage_batches.store.compression import Compression, codecs_for
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.parts import Part
from garage_batches.store.shards import Shard, check_sizes, write_shard


@overload
def map_episodes(
    ds: ray.data.Dataset, fn: Callable[[RunBatch], RunBatch[Any, Any, Any]], **options: object
) -> ray.data.Dataset: ...
@overload
def map_episodes(
    ds: ray.data.Dataset, fn: Callable[[EpisodeBatch], RunBatch[Any, Any, Any]], **options: object
) -> ray.data.Dataset: ...
@overload
def map_episodes(
    ds: ray.data.Dataset,
    fn: Callable[[TrajectoryBatch], RunBatch[Any, Any, Any]],
    **options: object,
) -> ray.data.Dataset: ...
def map_episodes(
    ds: ray.data.Dataset, fn: Callable[[Any], RunBatch[Any, Any, Any]], **options: object
) -> ray.data.Dataset:
    """A lazy data set of what `fn` makes of each block's runs.

    Args:
        ds: From `read_dataset` or `collect`, after any of Ray's operations that keep the columns.
        fn: Takes a checked batch of one or more whole runs, and returns an `EpisodeBatch` or a
            `TrajectoryBatch` of any size and spec. It may be called again on the same runs.
        options: For `ray.data.Dataset.map_batches`, such as `batch_size` (runs) or `num_gpus`.
    """

    def apply(batch: Any) -> Any:
        if not isinstance(result := fn(batch), RunBatch):
            raise TypeError(
                "The function given to map_episodes() must return an EpisodeBatch or a "
                f"TrajectoryBatch, but returned a {type(result).__name__}."
            )
        return to_table(result)

    return map_stage(ds, apply, "map_episodes", options)


def write_dataset(
    ds: ray.data.Dataset,
    path: PathLike,
    *,
    append: bool = False,
    env_spec: EnvSpec | None = None,
    compression: Compression = None,
    metadata: Metadata | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Run `ds` and store its runs in order: the workers write a shard for each block.

    The driver commits them in one step at the end, so a job that fails leaves the folder's data
    as it was. Info keys that only some runs have are filled, as by `concatenate`.

    Args:
        ds: A data set of episodes.
        path: A URL, or a folder that is at the same path on every node.
        append: Add to the runs that are there, instead of replacing them.
        env_spec: The spec that the runs must have. Needed only if there may be none.
        compression: As for `save`. The workers compress.
        metadata: Strict JSON. With `append`, its entries are added to the folder's.
        storage_options: For a URL, the arguments of its fsspec file system. The workers get them.
    """
    require_cluster()
    metadata = check_metadata(metadata)
    if env_spec:
        codecs_for(compression, env_spec)  # refuses it before any work is done
    path = destination(path, storage_options)
    with contextlib.closing(begin(path, env_spec, overwrite=not append)) as transaction:
        folder, draft, shards = transaction.folder, transaction.start.describe(metadata), []
        write = functools.partial(_write, afresh(folder), compression)
        for cls, spec, shard in final_stage(ds, write, "write_dataset"):
            draft.check_spec(spec)
            draft = draft.admit(cls, spec, shard.files, fill_missing=True)
            # This fails if the worker has some other folder of that name.
            check_sizes(afresh(folder), [shard])
            shards.append(shard._replace(files=draft.admitted[shard.files]))
        if draft.env_spec is None:
            raise ValueError("The data set is empty. To store it all the same, pass env_spec.")
        transaction.commit(draft.add(shards))


def _write(folder: Path, compression: Compression, batch: Any) -> tuple[type, EnvSpec, Shard]:
    codecs = codecs_for(compression, batch.env_spec)
    return type(batch), batch.env_spec, write_shard(folder, [Part.of(batch)], codecs)


def statistics(ds: ray.data.Dataset) -> dict[str, Any]:
    """`episodes`, `steps`, `endings`, `return` and `length`, as `garage-batches info` has them."""
    return Statistics.merge(final_stage(ds, Statistics.of, "statistics")).as_dict()


def audit(ds: ray.data.Dataset) -> list[Finding]:
    """The findings of `garage-batches check`, errors first. Episodes count through all of `ds`."""
    return Audit.merge(final_stage(ds, Audit.of, "audit")).findings()


@overload
def iter_batches(
    ds: ray.data.Dataset | ray.data.DataIterator,
    batch_size: int,
    *,
    unit: Literal["step"] = "step",
    shuffle_episodes: int | None = None,
    seed: Seed = None,
    drop_last: bool = False,
) -> Iterator[TimeStepBatch]: ...
@overload
def iter_batches(
    ds: ray.data.Dataset | ray.data.DataIterator,
    batch_size: int,
    *,
    unit: Literal["episode"],
    shuffle_episodes: int | None = None,
    seed: Seed = None,
    drop_last: bool = False,
) -> Iterator[EpisodeBatch | TrajectoryBatch]: ...
def iter_batches(
    ds: ray.data.Dataset | ray.data.DataIterator,
    batch_size: int,
    *,
    unit: Literal["step", "episode"] = "step",
    shuffle_episodes: int | None = None,
    seed: Seed = None,
    drop_last: bool = False,
) -> Iterator[TimeStepBatch | EpisodeBatch | TrajectoryBatch]:
    """One pass over the data in this process, in checked batches.

    Args:
        ds: A data set of episodes, or one of the iterators that `ds.streaming_split` gives.
        batch_size: How many of `unit` each batch has. The last has what remains.
        unit: "step" gives `TimeStepBatch`es, and "episode" batches of whole runs.
        shuffle_episodes: Hold this many runs at a time, and shuffle the units among them.
        seed: For that shuffle: an integer, or a `np.random.Generator`.
        drop_last: Leave out a last batch that is short.
    """
    require_cluster()
    size, rng = positive("batch_size", batch_size), np.random.default_rng(seed)
    choose("unit", unit, "step", "episode")
    held = None if shuffle_episodes is None else positive("shuffle_episodes", shuffle_episodes)

    def batches() -> Iterator[Any]:
        rest: list[Any] = []
        tables = ds.iter_batches(batch_size=held, batch_format="pyarrow")  # type: ignore[arg-type]
        for table in (table for table in tables if len(table)):
            items = to_batch(table).to_time_steps() if unit == "step" else to_batch(table)
            items = join([*rest, items[rng.permutation(len(items))] if held else items])
            full = len(items) - len(items) % size
            yield from (items[start : start + size] for start in range(0, full, size))
            rest = [items[full:]] if full < len(items) else []
        yield from () if drop_last else rest

    return batches()
