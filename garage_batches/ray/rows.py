"""Run batches as Arrow tables with one row per run, so that Ray can never split one.

A row stands alone. `layout` is compressed JSON with the batch's type, spec and layout, as in a
manifest, and `data` is the run's part of each of the layout's files. Frames are not compressed.
Of text with no fixed width that part is the size of each record, and the records come last.
Nothing is pickled.
"""

import functools
import io
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.statistics import Statistics
from garage_batches.batches.concatenate import join_all
from garage_batches.batches.constructor import on_host
from garage_batches.batches.open_table import checked
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.core.arrays import offsets_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import require
from garage_batches.core.layout import RowType
from garage_batches.core.nest import map_leaves
from garage_batches.core.unknown import Flag
from garage_batches.store.codecs import TEXT
from garage_batches.store.files import ArrayFile, FileSet, files_from_json, with_codecs
from garage_batches.store.manifest import TYPES
from garage_batches.store.parts import Part
from garage_batches.store.shards import bytes_of
from garage_batches.store.spec_json import spec_from_json, spec_to_json

pa = require("pyarrow", "ray")


def schema_for(reward_shape: tuple[int, ...] = ()) -> Any:
    """The columns. `total_reward` of a vector reward is a list, in row-major order."""
    total = pa.list_(pa.float64()) if reward_shape else pa.float64()
    return pa.schema(
        {"length": "int64", "total_reward": total, "layout": "binary", "data": pa.large_binary()}
    )


def to_table(batch: RunBatch[Any, Any, Any]) -> Any:
    """One row for each run."""
    schema = schema_for(batch.env_spec.reward_shape)
    if not len(batch):
        return schema.empty_table()
    kind = "EpisodeBatch" if isinstance(batch, EpisodeBatch) else "TrajectoryBatch"
    part = Part.of(on_host(batch))
    batch, arrays = part.batch, part.arrays(part.files)
    files = with_codecs(part.files, None, [[x] for x in arrays])
    text = json.dumps([kind, spec_to_json(batch.env_spec), json.loads(files.text)])
    lengths = batch.lengths.astype(np.int64)
    sizes = _sizes(files, lengths)
    columns, texts, run_sizes = [], [], sizes.sum(0)
    for (_, file), x, size in zip(files, arrays, sizes, strict=True):
        if file.codec:
            records = [TEXT.encode(text) for text in x.flat]
            x = np.array(list(map(len, records)), np.int64)
            totals = np.diff(offsets_of(x)[offsets_of(size // x.itemsize)])
            texts.append(_cut(memoryview(b"".join(records)), totals))
            run_sizes += totals
        columns.append(_cut(bytes_of(x, _in_row(file).dtype), size))
    data = b"".join(itertools.chain.from_iterable(zip(*columns, *texts, strict=True)))
    buffers = [None, pa.py_buffer(offsets_of(run_sizes)), pa.py_buffer(data)]
    returns: Any = Statistics.of(batch).returns
    returns = returns.reshape(len(batch), -1).tolist() if returns.ndim > 1 else returns
    unknown = batch._table.index.has(Flag.REWARDS | Flag.BOUNDARY)
    return pa.table(
        [
            lengths,
            pa.array(returns, schema.field("total_reward").type, mask=unknown),
            pa.repeat(zlib.compress(text.encode()), len(batch)),
            pa.Array.from_buffers(pa.large_binary(), len(batch), buffers),
        ],
        schema=schema,
    )


def to_batch(table: Any) -> Any:
    """The checked batch that a table of at least one row holds."""
    if missing := {"length", "layout", "data"} - set(table.column_names):
        raise ValueError(
            f"The Ray data set has no column {min(missing)!r}, so its rows are not episodes. "
            "Make it with read_dataset() or collect(), and keep their columns."
        )
    rows = zip(table["layout"].to_pylist(), table["length"].to_pylist(), table["data"], strict=True)
    groups = itertools.groupby(rows, lambda row: row[0])
    return join([_from_rows(*_parse(text), list(group)) for text, group in groups])


def join(batches: Sequence[Any]) -> Any:
    """Concatenate, filling infos. Episodes become trajectories if some of the others are."""
    if len({type(batch) for batch in batches}) > 1:
        batches = [b if isinstance(b, TrajectoryBatch) else b.to_trajectories() for b in batches]
    return join_all(batches)


@functools.lru_cache(64)
def _parse(text: bytes) -> tuple[Any, EnvSpec, FileSet]:
    kind, spec, layout = json.loads(zlib.decompress(text))
    return TYPES[kind], spec_from_json(spec), files_from_json(TYPES[kind], layout)


def _sizes(files: FileSet, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """[files, runs], the bytes that each run has in each file."""
    rows = {"step": lengths, "run": np.ones_like(lengths)}
    return np.array([rows[field.axis] * _in_row(file).row_bytes for field, file in files])


def _in_row(file: ArrayFile) -> RowType:
    return RowType(np.dtype("<i8"), file.stored.shape) if file.codec else file.stored


def _cut(data: memoryview, sizes: NDArray[np.int64]) -> list[memoryview]:
    return [data[start:stop] for start, stop in itertools.pairwise(offsets_of(sizes).tolist())]


def _from_rows(cls: Any, env_spec: EnvSpec, files: FileSet, rows: list[Any]) -> Any:
    lengths = np.array([length for _, length, _ in rows], np.int64)
    sizes, runs = _sizes(files, lengths), [memoryview(data.as_buffer()) for _, _, data in rows]
    texts = [io.BytesIO(run[size:]) for run, size in zip(runs, sizes.sum(0).tolist(), strict=True)]
    spare = np.array(list(map(len, runs))) - sizes.sum(0)
    if (spare < 0).any() or (spare.any() and not any(file.codec for _, file in files)):
        raise ValueError("A row's length does not match its data. Change rows with map_episodes().")
    pieces = zip(*map(_cut, runs, sizes.T), strict=True)
    where = "A block of the Ray data set"

    def read(count: int, file: ArrayFile) -> NDArray[Any]:
        shape = (count, *file.stored.shape)
        if not file.codec:
            return file.restore(np.ndarray(shape, file.stored.dtype, b"".join(next(pieces))), where)
        values = [
            TEXT.decode(text.read(size), file.record_type).item()
            for text, piece in zip(texts, next(pieces), strict=True)
            for size in np.frombuffer(piece, "<i8").tolist()
        ]
        return np.array(values, file.row_type.dtype).reshape(shape)

    counts = {"step": int(lengths.sum()), "run": len(rows)}
    fields = {
        field.name: map_leaves(functools.partial(read, counts[field.axis]), nest)
        for field, nest in files.by_field()
    }
    return checked(where, cls, env_spec, fields, [])
