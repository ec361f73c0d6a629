"""Writing any format, from one batch or from a stream, so that it appears whole or not at all."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.constructor import on_host
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch, split_runs
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import choose, type_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.layout import RowType, conform, union
from garage_batches.core.nest import Nest, map_leaves, map_with_paths
from garage_batches.core.schema import Field, contents, schema, trusted
from garage_batches.core.unknown import KNOWN, NAMES, Unknown, require_known
from garage_batches.datasets.dataset import Dataset
from garage_batches.files.paths import PathLike, resolve
from garage_batches.files.staging import staging
from garage_batches.formats import dataset
from garage_batches.formats.registry import FORMATS, writable
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.tables.errors import check_interrupt, interruptible
from garage_batches.tables.source import CHUNK_BYTES, Export, Format

_Batches = Iterable[TrajectoryBatch[Any, Any]]


def write(
    batch: TrajectoryBatch[Any, Any, Any]
    | EpisodeBatch[Any, Any, Any]
    | SegmentBatch[Any, Any, Any]
    | Dataset[Any, Any],
    path: PathLike,
    *,
    format: str,
    metadata: Metadata | None = None,
    compression: Literal["jpeg", "h264", "av1"] | None = None,
) -> None:
    """Write runs for another library to read. `read` gives them back equal, as a `TrajectoryBatch`.

    Args:
        batch: Runs, a `Dataset`, which is streamed, or a segment, whose valid steps become runs.
        path: A file, which is replaced if it exists, or else a new or empty folder.
        format: "minari", "lerobot" (folders), "d4rl" (flat HDF5) or "parquet" (one row per step).
        metadata: Strict JSON, for `Dataset.metadata`. It is added to a `Dataset`'s own. LeRobot
            needs `{"fps": ...}`.
        compression: For LeRobot, a lossy codec for the cameras. By default every value is exact.

    Raises:
        UnknownError: The format would have to state something that is unknown.
        StorageError: The format cannot hold an array or a space, or the system refused a write.
            Nothing at `path` has changed then.
    """
    choose("format", format, *(name for name in writable() if name != dataset.FORMAT.name))
    metadata = check_metadata(metadata)
    batches: Callable[[], _Batches]
    if isinstance(batch, Dataset):
        metadata = {**batch.metadata, **metadata}
        batches = functools.partial(_runs_of, batch)
    elif isinstance(batch, TrajectoryBatch | EpisodeBatch | SegmentBatch):
        runs = on_host(batch if isinstance(batch, TrajectoryBatch) else batch.to_trajectories())
        batches = functools.partial(split_runs, runs, CHUNK_BYTES)
    else:
        raise TypeError(
            f"write(batch, path) takes runs or a segment first, not a {type_of(batch)}. "
            "save() stores a batch of any type."
        )
    options: Any = {"metadata": metadata, "compression": compression, "unknown": batch.unknown}
    write_stream(batches, batch.env_spec, path, format, **options)


def _runs_of(source: Dataset[Any, Any]) -> _Batches:
    for shard in source.iter_shards() if len(source) else [source[:]]:
        runs = shard.to_trajectories() if isinstance(shard, EpisodeBatch) else shard
        yield from split_runs(runs, CHUNK_BYTES)


def write_stream(
    batches: Callable[[], _Batches],
    env_spec: EnvSpec,
    path: PathLike,
    format: str,
    *,
    metadata: Metadata | Callable[[], Metadata] | None = None,
    compression: Any = None,
    unknown: Unknown = KNOWN,
) -> None:
    """Write the batches of one pass. It starts again if a later batch needs another column.

    So it does if `metadata` is a function, and gives another result once the pass is over.
    `unknown` is what is known beforehand to be unknown.
    """
    chosen, destination = FORMATS[format], resolve(path)
    assert chosen.write is not None
    check_compression(compression, chosen)
    _require_writable(unknown, chosen)
    describe: Callable[[], object] = metadata if callable(metadata) else lambda: metadata
    layout: dict[str, Nest] = {}
    met = set(unknown)
    while True:
        # An interrupt that is raised at the end of `interruptible` still discards what is staged.
        with (
            contextlib.suppress(_StartAgain),
            staging(destination, folder=chosen.is_folder) as staged,
            interruptible(),
        ):
            stream = _between_interrupts(batches())
            stream = map(functools.partial(_admitted, chosen, met), stream)
            if chosen.plain_dtypes:
                stream = map(_plain, stream)
            if chosen.one_layout:
                stream = map(functools.partial(_conformed, layout), stream)
            described, unknown = check_metadata(describe()), frozenset(met)
            chosen.write(
                Export(stream, env_spec, staged, destination, described, compression, unknown)
            )
            if check_metadata(describe()) != described:
                raise _StartAgain
            return


def check_compression(compression: Any, format: Format) -> None:
    """Refuse a codec that the format lacks. Our own folders also take a dict, which they check."""
    if compression is not None and not format.compressions:
        names = " and ".join(name for name, x in FORMATS.items() if x.compressions)
        raise ValueError(f"compression is for the formats {names}, not for {format.name}.")
    if format is not dataset.FORMAT:
        choose("compression", compression, None, *format.compressions)


def _require_writable(unknown: Unknown, format: Format) -> None:
    stated = (name for name in NAMES if name not in format.holds_unknown)
    require_known(unknown, f"Writing it as {format.name}, unlike save(),", *stated)


def _admitted(
    format: Format, met: set[str], batch: TrajectoryBatch[Any, Any]
) -> TrajectoryBatch[Any, Any]:
    """A batch that the format can hold. `met` grows by what is unknown about it."""
    _require_writable(batch.unknown, format)
    if format.one_layout and not batch.unknown <= met:
        met |= batch.unknown
        raise _StartAgain
    return batch


def _between_interrupts(batches: _Batches) -> Iterator[TrajectoryBatch[Any, Any]]:
    for batch in batches:
        check_interrupt()
        yield batch


class _StartAgain(Exception):
    """The rows already written lack an info or a dtype of a batch, or have other metadata."""


def _conformed(
    layout: dict[str, Nest], batch: TrajectoryBatch[Any, Any]
) -> TrajectoryBatch[Any, Any]:
    """A batch in the layout of the file so far, by field. That is widened in place if need be."""
    fields, before = contents(batch), dict(layout)
    for field in schema(TrajectoryBatch):
        nest = fields[field.name]
        if not (parts := [x for x in (before.get(field.name), nest) if x is not None]):
            continue
        if field.name == "last_observations":  # they share a column with the next observations
            parts.append(batch.observations)
        wider = union(parts, field.argument, field.specs(batch.env_spec))
        layout[field.name] = map_leaves(_of_any_width, wider)
        size = batch.num_steps if field.axis == "step" else len(batch)
        fields[field.name] = conform(nest, layout[field.name], (size,))
    if before and layout != before:
        raise _StartAgain
    return trusted(TrajectoryBatch, batch.env_spec, fields)


def _of_any_width(row: RowType) -> RowType:
    """Text in a file has no fixed width."""
    return RowType(np.dtype(str), row.shape) if row.dtype.kind == "U" else row


def _plain(batch: TrajectoryBatch[Any, Any]) -> TrajectoryBatch[Any, Any]:
    """The batch in dtypes that every format has. Arrays with no such dtype are refused by name."""

    def convert(field: Field, path: KeyPath, x: NDArray[Any]) -> NDArray[Any]:
        where, kind = place(field.argument, path), x.dtype.kind
        if kind in "UT" or (kind == "O" and field.holds != "infos"):
            texts = x.ravel().tolist()
            if all(isinstance(text, str) and "\0" not in text for text in texts):
                return np.array(texts, str).reshape(x.shape)
            raise StorageError(f"{where} has text that is missing or holds a NUL character.")
        if kind not in "biuf" or x.itemsize > 8:
            raise StorageError(f"{where} has dtype {x.dtype}. Only numbers and text are written.")
        return x.astype(x.dtype.newbyteorder("="), copy=False)

    fields = contents(batch)
    for field in schema(TrajectoryBatch):
        if (nest := fields[field.name]) is not None:
            fields[field.name] = map_with_paths(functools.partial(convert, field), nest)
    return trusted(TrajectoryBatch, batch.env_spec, fields)
