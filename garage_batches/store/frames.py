"""Copying frames as they are stored, so that a copy is neither larger nor lossier than need be."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import as_rows, is_encoded, origin, stored_forms
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_with_paths, member, with_leaves
from garage_batches.core.nodes import Fill
from garage_batches.core.schema import stored
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table
from garage_batches.store.codecs import JPEG, ZSTD, Codec, can_compress
from garage_batches.store.columns import RecordColumn
from garage_batches.store.compression import Compression, codecs_for, is_8_bit_image
from garage_batches.store.parts import Part

_FIELDS = ("observations", "last_observations")


class Records(NamedTuple):
    """A leaf of the observations as it is stored: its codec, and the bytes of each of `_FIELDS`."""

    codec: Codec
    rows: tuple[NDArray[np.object_], ...]


def records_in(table: Table, compression: Compression) -> dict[KeyPath, Records]:
    """The leaves whose every frame is an unchanged record of ours, in the codec it is to have."""
    index, specs = table.index, table.env_spec._observation_leaves
    asked, found = codecs_for(compression, table.env_spec), {}
    for path, leaf in leaves(specs):
        seen, finals = member(table.steps[_FIELDS[0]], path), member(table.runs[_FIELDS[1]], path)
        if is_encoded(seen) and leaf.floor <= 0 <= leaf.ceiling:
            each = itertools.chain(
                (_records(seen, rows) for rows in map(np.arange, index.firsts, index.lasts + 1)),
                (_records(finals, row) for row in index.run_rows[:, None]),
            )
            pairs: list[Any] = list(itertools.takewhile(bool, each))
            codecs = {codec for codec, _ in pairs} | ({member(asked, path)} - {None})
            if len(pairs) == 2 * len(index) and len(codecs) == 1:
                rows = np.split(np.concatenate([x for _, x in pairs]), [index.num_steps])
                found[path] = Records(codecs.pop(), tuple(rows))
    return {path: x for path, x in found.items() if not _is_uncompressed(compression, path)}


def _records(column: Any, rows: Rows) -> tuple[Codec, NDArray[np.object_]] | None:
    leaf, rows = origin(column, rows)
    is_same = isinstance(leaf, RecordColumn) and RowType.of(leaf) == RowType.of(column)
    return leaf.records(rows) if is_same else None


def blanked(table: Table, paths: Collection[KeyPath]) -> Table:
    """The table with zeros in these leaves of the observations, so that they are not decoded."""

    def blank(path: KeyPath, x: Any) -> Any:
        return Fill(x.shape, x.dtype) if path in paths else x

    steps, runs = (
        {**fields, name: map_with_paths(blank, fields[name])}
        for name, fields in zip(_FIELDS, (table.steps, table.runs), strict=True)
    )
    return Table(table.env_spec, table.index, steps, runs) if paths else table


def parts_as_stored(
    batch: Any, table: Table, compression: Compression, copied: Mapping[KeyPath, Records]
) -> Iterator[Part]:
    """A batch that was read from `table`, in parts that each have one codec for each leaf.

    A leaf that `compression` says nothing of stays as it is stored, run by run. A frame that is
    stored as a JPEG, and is to be one, is copied. So are the leaves in `copied`.
    """
    specs, asked = batch.env_spec._observation_leaves, codecs_for(compression, batch.env_spec)
    rows = as_rows(table.index.rows())
    bounds = offsets_of(batch.lengths)
    by_leaf: list[list[Codec | None]] = []
    encoded: dict[KeyPath, NDArray[np.object_]] = {}
    for path, leaf in leaves(specs):
        codec = member(asked, path)
        if path in copied:
            by_leaf.append([copied[path].codec] * len(batch))
            encoded |= {
                (name, *path): x for name, x in zip(_FIELDS, copied[path].rows, strict=True)
            }
            continue
        columns = member(table.steps[_FIELDS[0]], path), member(table.runs[_FIELDS[1]], path)
        if (
            codec is ZSTD
            or not any(map(is_encoded, columns))
            or _is_uncompressed(compression, path)
        ):
            by_leaf.append([codec] * len(batch))
            continue
        forms = _forms(batch, leaf, path, _FIELDS[0], table.steps, rows)
        finals = _forms(batch, leaf, path, _FIELDS[1], table.runs, table.index.run_rows)
        by_leaf.append([codec] * len(batch) if codec else _codecs_of_runs(forms, finals, bounds))
        if JPEG in by_leaf[-1]:
            others = np.array([x is not JPEG for x in by_leaf[-1]])
            forms[others.repeat(batch.lengths)], finals[others] = None, None
            encoded |= {(_FIELDS[0], *path): forms, (_FIELDS[1], *path): finals}
    whole, start = Part.of(batch)._replace(encoded=encoded), 0
    by_run = zip(*by_leaf, strict=True) if by_leaf else [()] * len(batch)
    for codecs, alike in itertools.groupby(by_run):
        stop = start + len(list(alike))
        yield whole.select(start, stop)._replace(codecs=with_leaves(specs, codecs))
        start = stop


def _is_uncompressed(compression: Compression, path: KeyPath) -> bool:
    for key in path:
        compression = compression.get(key) if isinstance(compression, Mapping) else compression
    return compression == "none"


def _forms(
    batch: Any, leaf: Leaf, path: KeyPath, name: str, columns: Mapping[str, Nest], rows: Rows
) -> NDArray[np.object_]:
    """`stored_forms`, with only those JPEGs that our decoder turns into the batch's very frames."""
    forms = stored_forms(member(columns[name], path), rows)
    frames = member(stored(batch)[name], path)
    if any(forms) and not can_compress():  # another library's frames can be read without it
        return np.full(len(rows), None)
    is_picture = is_8_bit_image(leaf)
    for row, form in enumerate(forms):
        if isinstance(form, bytes) and not (is_picture and JPEG.gives(form, frames[row])):
            forms[row] = True
    return forms


def _codecs_of_runs(
    forms: NDArray[np.object_], finals: NDArray[np.object_], bounds: Rows
) -> list[Codec | None]:
    """JPEG for a run that has only JPEGs, and else the exact codec, if any frame is compressed."""
    if not (any(forms) or any(finals)):
        return [None] * len(finals)
    pairs = zip(itertools.pairwise(bounds.tolist()), finals, strict=True)
    kinds = ({type(final), *map(type, forms[a:b])} for (a, b), final in pairs)
    return [JPEG if x == {bytes} else None if x == {type(None)} else ZSTD for x in kinds]
