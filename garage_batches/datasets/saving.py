"""Saving a batch or a data set at once."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from garage_batches.batches.base import BatchBase
from garage_batches.batches.constructor import on_host
from garage_batches.batches.open_table import OpenTable
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.unknown import KNOWN
from garage_batches.datasets.appending import SHARD_BYTES, write_shards
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.destination import begin
from garage_batches.datasets.iterables import Batches, is_batches, with_runs
from garage_batches.datasets.writer import DatasetWriter
from garage_batches.files.paths import PathLike, is_path
from garage_batches.files.staging import destination
from garage_batches.store.compression import Compression, codecs_for
from garage_batches.store.frames import blanked, parts_as_stored, records_in
from garage_batches.store.manifest import TYPES
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.parts import Part


def save(
    batch: BatchBase[Any, Any, Any] | Dataset[Any, Any] | Iterable[RunBatch[Any, Any, Any]],
    path: PathLike,
    *,
    compression: Compression = None,
    metadata: Metadata | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Store a batch of any type in the folder `path`, replacing the data that is stored there.

    Whatever happens during the call, the folder holds the old data or the new. Other files in it
    are left alone. Tensors are stored as numpy arrays.

    Args:
        batch: A batch. Or a `Dataset` or any iterable of run batches, which is streamed and may
            read from this very folder. Infos that only some batches have are filled and marked.
        path: The folder, or its URL.
        compression: "zstd" (exact) or "jpeg" (lossy) for the image-like observations, or a dict
            from observation keys to those. Each frame is compressed alone. A `Dataset`'s frames
            otherwise stay compressed as they are, unless this is "none", and a JPEG is copied.
        metadata: Strict JSON, for `Dataset.metadata`. It is added to a `Dataset`'s own.
        storage_options: For a URL, the arguments of its fsspec file system, such as credentials.

    Raises:
        StorageError: The batch has objects other than strings, another writer has the folder, the
            folder holds or is named like data of another kind, or the system refused a write.
    """
    path = destination(path, storage_options) if is_path(path) else path
    if isinstance(batch, Dataset):
        metadata = {**batch.metadata, **check_metadata(metadata)}
        return save_table(batch._open_source, path, compression, metadata)
    if is_batches(batch):
        return save_batches(batch, path, compression, check_metadata(metadata), SHARD_BYTES)
    cls = next((cls for cls in TYPES.values() if isinstance(batch, cls)), None)
    if cls is None or not isinstance(batch, BatchBase):
        raise TypeError(f"save(batch, path) takes a batch first, not a {type_of(batch)}.")
    # Whatever can be refused is, before anything is touched.
    codecs, metadata = codecs_for(compression, batch.env_spec), check_metadata(metadata)
    part = Part.of(on_host(batch))._replace(codecs=codecs)
    limit = SHARD_BYTES if isinstance(batch, RunBatch) else math.inf
    with contextlib.closing(begin(path, batch.env_spec, overwrite=True)) as transaction:
        unknown = batch.unknown if isinstance(batch, TimeStepBatch) else KNOWN
        draft = transaction.start._replace(cls=cls, unknown=unknown).describe(metadata)
        transaction.commit(draft.add(write_shards(draft.folder, [part], limit)))


def save_batches(
    batches: Batches, path: PathLike, compression: Compression, metadata: Metadata, shard_bytes: int
) -> None:
    """`save`, for an iterable."""
    remaining = with_runs(batches)
    if not len(batch := next(remaining)):  # a writer would not learn its type and its infos
        return save(batch, path, compression=compression, metadata=metadata)
    with DatasetWriter(
        path,
        batch.env_spec,
        compression=compression,
        metadata=metadata,
        overwrite=True,
        fill_missing=True,
        shard_bytes=shard_bytes,
    ) as writer:
        writer.append(batch)
        for batch in remaining:
            writer.append(batch)


def save_table(
    source: OpenTable, path: PathLike, compression: Compression, metadata: Metadata
) -> None:
    """`save`, for runs that are streamed."""
    if not source.rows["run"]:  # a writer would not learn its type and its infos
        return save(source.read(slice(0, 0)), path, compression=compression, metadata=metadata)
    with DatasetWriter(
        path, source.env_spec, compression=compression, metadata=metadata, overwrite=True
    ) as writer:
        for runs in source.spans():
            table = source.table().select(runs)
            copied = records_in(table, compression)
            batch = source.batch_of(blanked(table, copied).read())
            for part in parts_as_stored(batch, table, compression, copied):
                writer._accept(type(batch), part)
            del batch, part, copied  # before the next is read
