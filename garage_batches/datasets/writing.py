"""Writing any format, from a table, so that it appears whole or not at all."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from garage_batches.batches.constructor import on_host
from garage_batches.batches.open_table import HeldRuns, OpenTable
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import choose, type_of
from garage_batches.core.errors import DataWarning
from garage_batches.core.messages import Message
from garage_batches.core.unknown import NAMES, require_known
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.iterables import Batches, is_batches, with_runs
from garage_batches.datasets.saving import save_batches, save_table
from garage_batches.files.paths import PathLike, is_url, locate
from garage_batches.files.staging import destination, require_vacant, staging
from garage_batches.formats import dataset
from garage_batches.formats.registry import FORMATS, writable
from garage_batches.store.codecs import can_compress
from garage_batches.store.folder import StoredFolder
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.tables.errors import interruptible
from garage_batches.tables.export import CHUNK_BYTES, Export
from garage_batches.tables.source import Format


def write(
    batch: TrajectoryBatch[Any, Any, Any]
    | EpisodeBatch[Any, Any, Any]
    | SegmentBatch[Any, Any, Any]
    | Dataset[Any, Any]
    | Iterable[RunBatch[Any, Any, Any]],
    path: PathLike,
    *,
    format: str,
    metadata: Metadata | None = None,
    compression: Literal["jpeg", "h264", "av1"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write runs for another library to read. `read` gives them back equal, as a `TrajectoryBatch`.

    Args:
        batch: Runs, or a segment, whose valid steps become runs. A `Dataset` is streamed, and so
            is any iterable of run batches, through a temporary folder beside `path`.
        path: A file, which is replaced if it exists, or else a new or empty folder. For a URL
            it is written whole in the temporary folder, and then uploaded.
        format: "minari", "lerobot" (folders), "d4rl" (flat HDF5) or "parquet" (one row per step).
        metadata: Strict JSON, for `Dataset.metadata`. It is added to a `Dataset`'s own. LeRobot
            needs `{"fps": ...}`.
        compression: For LeRobot, a lossy codec for the cameras. By default every value is exact.
        storage_options: For a URL, the arguments of its fsspec file system, such as credentials.

    Raises:
        UnknownError: The format would have to state something that is unknown.
        StorageError: The format cannot hold an array or a space, or the system refused a write.
            Nothing at `path` has changed then.
    """
    choose("format", format, *(name for name in writable() if name != dataset.FORMAT.name))
    metadata = check_metadata(metadata)
    path = destination(path, storage_options) if is_url(path) else path
    if isinstance(batch, Dataset):
        source = batch._open_source
    elif isinstance(batch, TrajectoryBatch | EpisodeBatch | SegmentBatch):
        source = _held(batch)
    elif is_batches(batch):
        return _write_batches(batch, path, format, metadata, compression)
    else:
        raise TypeError(
            f"write(batch, path) takes runs or a segment first, not a {type_of(batch)}. "
            "save() stores a batch of any type."
        )
    write_table(source, path, format, metadata, compression)


def write_table(
    source: OpenTable, path: PathLike, format: str, added: Metadata, compression: Any = None
) -> None:
    """Write runs in any format, with their own metadata and these entries."""
    chosen, target = FORMATS[format], locate(path)
    _check(source, chosen, compression)
    metadata = check_metadata({**source.metadata, **added})
    if chosen.write is None and is_url(target):  # shard by shard, with no room for all of it here
        require_vacant(target)
        return save_table(source, target, compression, metadata)
    # An interrupt that is raised at the end of `interruptible` still discards what is staged.
    with staging(target, folder=chosen.is_folder) as staged, interruptible():
        if chosen.write is None:
            save_table(source, staged, compression, metadata)
        else:
            chosen.write(Export(source, staged, target, metadata, compression))


def try_out(batch: Any, path: Path, format: str, metadata: Metadata, compression: Any) -> None:
    """Write a first run at a temporary path, so that what cannot work fails before more is made."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the real write gives them
        write_table(_held(batch[:1]), path, format, metadata, compression)


def _write_batches(
    batches: Batches, path: PathLike, format: str, metadata: Metadata, compression: Any
) -> None:
    """A writer must know every column and what is unknown beforehand, so they are saved first."""
    chosen, target = FORMATS[format], locate(path)
    assert chosen.write

    def checked() -> Iterator[RunBatch[Any, Any, Any]]:
        for number, batch in enumerate(with_runs(batches)):
            _check(_held(batch), chosen, compression)
            if not number:
                try_out(batch, staged.with_name("trial"), format, metadata, compression)
            yield batch

    with staging(target, folder=chosen.is_folder) as staged, interruptible():
        folder = staged.with_name("batches")
        save_batches(checked(), folder, "zstd" if can_compress() else None, {}, CHUNK_BYTES)
        with contextlib.closing(StoredFolder(folder)) as source:
            chosen.write(Export(source, staged, target, metadata, compression))


def _held(runs: Any) -> HeldRuns:
    return HeldRuns(on_host(runs if isinstance(runs, TrajectoryBatch) else runs.to_trajectories()))


def _check(source: OpenTable, format: Format, compression: Any) -> None:
    check_compression(compression, format)
    format.check_spec(source.env_spec)
    if format.write is not None:
        stated = (name for name in NAMES if name not in format.holds_unknown)
        purpose = f"Writing it as {format.name}, unlike save(),"
        require_known(source.table().index.unknown, purpose, *stated)


def check_compression(compression: Any, format: Format) -> None:
    """Refuse a codec that the format lacks. Our own folders also take a dict, which they check."""
    if compression is not None and not format.compressions:
        names = " and ".join(name for name, x in FORMATS.items() if x.compressions)
        raise ValueError(
            Message(
                f"$compression is for the formats {names}, not for {format.name}.", compression=None
            )
        )
    if format is not dataset.FORMAT:
        choose("compression", compression, None, *format.compressions)
