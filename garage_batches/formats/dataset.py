"""The package's own folders, as one more format to read and to convert to."""

from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.run_index import RunIndex, endings_of
from garage_batches.core.schema import contents, schema
from garage_batches.core.step_type import FIRST
from garage_batches.core.table import Table
from garage_batches.formats.parts import Part
from garage_batches.formats.source import Export, Format, Location, Options, Source
from garage_batches.store.dataset import Dataset, load
from garage_batches.store.manifest import is_stored, read_manifest
from garage_batches.store.writer import DatasetWriter


def _open(location: Location, _: Options) -> Source:
    """Runs are read shard by shard. A segment or a batch of transitions is loaded whole."""
    if issubclass(read_manifest(location.path).cls, RunBatch):
        dataset = location.stack.enter_context(Dataset(location.path))
        return Source(
            lambda: map(_runs, dataset.iter_shards()),
            len(dataset),
            dataset.env_spec,
            metadata=dataset.metadata,
            unread_parts=lambda: iter([Part.of(dataset._table)]),
        )
    batch = load(location.path)
    part = _runs(batch.to_trajectories()) if isinstance(batch, SegmentBatch) else _steps(batch)
    return Source.of(part, batch.env_spec)._replace(metadata=read_manifest(location.path).metadata)


def _runs(batch: RunBatch[Any, Any, Any]) -> Part:
    return Part.of(batch._table)


def _steps(batch: Any) -> Part:
    fields = contents(batch)
    index = RunIndex.end_to_end(
        np.ones(len(batch), np.int64), endings_of(batch.step_types), batch.step_types == FIRST
    )
    steps = {f.name: fields[f.name] for f in schema(TrajectoryBatch) if f.axis == "step"}
    runs = {
        "last_observations": batch.next_observations,
        "episode_infos_by_episode": fields["episode_infos"],
    }
    message = "Transitions have no order, so each becomes a run of one step."
    message += " Their discounts are left out." * (batch.discounts is not None)
    table = Table(batch.env_spec, index, steps, runs)
    return Part.of(table, [Finding("warning", "transitions", message)])


def _write(export: Export) -> None:
    with DatasetWriter(
        export.path,
        export.env_spec,
        overwrite=True,
        fill_missing=True,
        compression=export.compression,
        metadata=export.metadata,
    ) as writer:
        for batch in export.batches:
            writer.append(batch)


FORMAT = Format(
    "dataset",
    lambda location: location.path.is_dir() and is_stored(location.path),
    _open,
    _write,
    is_folder=True,
    plain_dtypes=False,
)
