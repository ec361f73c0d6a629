"""Writing any format, from one batch or from a stream, so that it appears whole or not at all."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.constructor import on_host
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch, split_runs
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import choose, type_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.nest import leaves, map_with_paths
from garage_batches.core.schema import Field, contents, schema, trusted
from garage_batches.formats.d4rl import write_d4rl
from garage_batches.formats.minari_writing import write_minari
from garage_batches.formats.parquet import write_parquet
from garage_batches.formats.stored import write_stored
from garage_batches.formats.table import CHUNK_BYTES
from garage_batches.store.system import PathLike, resolve, staging

Trajectories = TrajectoryBatch[Any, Any, Any]
WRITABLE = ("dataset", "minari", "d4rl", "parquet")


def write(
    batch: Trajectories | EpisodeBatch[Any, Any, Any] | SegmentBatch[Any, Any, Any],
    path: PathLike,
    *,
    format: str,
) -> None:
    """Write runs for another library to read. `read` gives them back equal, as a `TrajectoryBatch`.

    Args:
        batch: Runs, or a segment, whose valid steps are written as runs.
        path: A file, which is replaced if it exists, or for Minari a new or empty folder.
        format: "minari", "d4rl" (flat HDF5) or "parquet" (one row per step).

    Raises:
        StorageError: The format cannot hold an array or a space, or the system refused a write.
            Nothing at `path` has changed then.
    """
    choose("format", format, *WRITABLE[1:])
    if not isinstance(batch, TrajectoryBatch | EpisodeBatch | SegmentBatch):
        raise TypeError(
            f"write(batch, path) takes runs or a segment first, not a {type_of(batch)}. "
            "save() stores a batch of any type."
        )
    runs = on_host(batch if isinstance(batch, TrajectoryBatch) else batch.to_trajectories())
    write_stream(lambda: split_runs(runs, CHUNK_BYTES), runs.env_spec, path, format)


def write_stream(
    batches: Callable[[], Iterable[Trajectories]], env_spec: EnvSpec, path: PathLike, format: str
) -> None:
    """Write the batches of one pass. It starts again if a later batch needs another column."""
    path = resolve(path)
    model: list[Trajectories] = []
    while True:
        with (
            contextlib.suppress(_NewColumn),
            staging(path, folder=format in ("dataset", "minari")) as staged,
        ):
            if format == "dataset":
                write_stored(batches(), env_spec, staged)
            elif format == "minari":
                write_minari(map(_plain, batches()), env_spec, staged, to=path)
            else:
                writer = write_d4rl if format == "d4rl" else write_parquet
                writer(_alike(map(_plain, batches()), model), env_spec, staged)
            return


class _NewColumn(Exception):
    """A batch has an info, or needs a dtype, that the rows already written lack."""


def _alike(batches: Iterable[Trajectories], model: list[Trajectories]) -> Iterator[Trajectories]:
    """The batches with the columns of the one run in `model`, which is widened as needed."""

    def columns(batch: Trajectories) -> list[Any]:
        return [(path, x.dtype.kind == "U" or x.dtype) for path, x in leaves(contents(batch))]

    for batch in batches:
        model[:] = model or [batch[np.arange(len(batch[:1]))]]
        if columns(batch) != columns(model[0]):
            both = TrajectoryBatch.concatenate(model[0], batch, fill_missing=True)
            if columns(both) != columns(model[0]):
                model[0] = both[[0]]
                raise _NewColumn
            batch = both[1:]
        yield batch


def _plain(batch: Trajectories) -> Trajectories:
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

    fields = {
        field.name: map_with_paths(functools.partial(convert, field), batch.__dict__[field.name])
        for field in schema(TrajectoryBatch)
    }
    return trusted(TrajectoryBatch, batch.env_spec, fields)
