"""The package's own folders, as one more format to read. `save` writes them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.errors import StorageError
from garage_batches.core.nodes import Fill
from garage_batches.core.run_index import RunIndex, endings_of
from garage_batches.core.schema import contents, schema
from garage_batches.core.step_type import FIRST
from garage_batches.core.table import Table
from garage_batches.core.unknown import BOUNDARIES
from garage_batches.files.paths import is_folder
from garage_batches.store.folder import StoredFolder, load
from garage_batches.store.manifest import is_stored, read_manifest
from garage_batches.tables.boundaries import settle_boundaries
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData


def _open(location: Location, options: Options) -> RawData:
    """Runs are read shard by shard. A segment or a batch of transitions is loaded whole."""
    if options.columns and options.columns != {"rewards": None}:
        raise StorageError("Its fields are fixed, so columns can only be {'rewards': None}.")

    def part_of(table: Table) -> RawTable:
        if options.zero_rewards:
            zeros = Fill(table.steps["rewards"].shape, np.float32)
            table = attrs.evolve(table, steps={**table.steps, "rewards": zeros})
        return RawTable.of(settle_boundaries(table, options.ends, options.max_episode_length))

    if issubclass(read_manifest(location.path).cls, RunBatch):
        folder = location.stack.enter_context(contextlib.closing(StoredFolder(location.path)))

        def whole() -> Iterator[RawTable]:
            yield part_of(folder.table())

        def shards() -> Iterator[RawTable]:
            return (part_of(shard._table) for shard in folder.batches())

        # Runs may join across shards, and frames may be copied as they are stored.
        needs_whole = BOUNDARIES in folder.table().index.unknown or folder.table().has_frames
        return RawData(
            whole if needs_whole else shards,
            folder.rows["run"],
            folder.env_spec,
            metadata=folder.metadata,
            mapped_tables=whole,
        )
    batch = load(location.path)
    if isinstance(batch, SegmentBatch):
        part = part_of(batch.to_trajectories()._table)
    else:
        message = "Transitions have no order, so each becomes a run of one step."
        part = part_of(_steps(batch))._replace(
            findings=[Finding("warning", "transitions", message)]
        )
    return RawData.of(part, batch.env_spec)._replace(metadata=read_manifest(location.path).metadata)


def _steps(batch: Any) -> Table:
    """Each transition as a run."""
    if batch.discounts is not None or batch.unknown:
        why = "have discounts, and may span several steps" * (batch.discounts is not None)
        raise StorageError(
            f"It holds transitions that {why or 'are partly unknown'}, so they cannot be read as "
            "runs. Open it with load()."
        )
    fields = contents(batch)
    index = RunIndex.end_to_end(
        np.ones(len(batch), np.int64), endings_of(batch.step_types), batch.step_types == FIRST
    )
    steps = {f.name: fields[f.name] for f in schema(TrajectoryBatch) if f.axis == "step"}
    runs = {
        "last_observations": batch.next_observations,
        "episode_infos_by_episode": fields["episode_infos"],
    }
    return Table(batch.env_spec, index, steps, runs)


FORMAT = Format(
    "dataset",
    lambda location: is_folder(location.path) and is_stored(location.path),
    _open,
    options=("ends", "columns"),
    holds_reward_vectors=True,
    compressions=("zstd", "jpeg"),
    is_folder=True,
)
