"""The package's own folders, as one more format to read and to convert to."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.audit.statistics import Statistics
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.step_type import FIRST, MID
from garage_batches.formats.table import Source, Table
from garage_batches.store.dataset import Dataset
from garage_batches.store.manifest import read_manifest
from garage_batches.store.shards import read_shards
from garage_batches.store.writer import DatasetWriter


def open_stored(path: Path, stack: contextlib.ExitStack) -> Source:
    """Runs are read shard by shard. A segment or a batch of transitions is loaded whole."""
    manifest = read_manifest(path)
    if issubclass(manifest.cls, RunBatch):
        dataset = stack.enter_context(Dataset(path))
        return Source(lambda: map(_runs, dataset.iter_shards()), len(dataset), dataset.env_spec)
    batch = read_shards(path, *manifest)
    is_segment = isinstance(batch, SegmentBatch)
    return Source.of(
        _runs(batch.to_trajectories()) if is_segment else _steps(batch), batch.env_spec
    )


def _runs(batch: Any) -> Table:
    columns = batch._arguments()
    del columns["env_spec"], columns["lengths"]
    runs = Statistics.of(batch)
    return Table(runs.lengths, runs.endings, columns, checked=True)


def _steps(batch: Any) -> Table:
    columns = batch._arguments() | {"from_reset": batch.step_types == FIRST}
    message = "Transitions have no order, so each becomes a run of one step."
    message += " Their discounts are left out." * (columns.pop("discounts") is not None)
    del columns["env_spec"]
    lengths, endings = np.ones(len(batch), np.int64), np.maximum(batch.step_types, MID)
    findings = [Finding("warning", "transitions", message)]
    return Table(lengths, endings, columns, checked=True, findings=findings)


def write_stored(batches: Iterable[RunBatch[Any, Any, Any]], env_spec: EnvSpec, path: Path) -> None:
    """Append the batches to a new folder."""
    with DatasetWriter(path, env_spec, overwrite=True, fill_missing=True) as writer:
        for batch in batches:
            writer.append(batch)
