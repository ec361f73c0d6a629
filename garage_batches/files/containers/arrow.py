"""Arrow arrays as numpy arrays and back, and Parquet files as nests of columns."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import offsets_of
from garage_batches.core.columns import RangeColumn, block_rows
from garage_batches.core.errors import KeyPath, StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest, map_with_paths, member
from garage_batches.files.handles import Handle

SIGNATURE = b"PAR1"


def from_arrow(array: Any, field: Any, depth: int = 0) -> Nest:
    """A dict for a struct, else an array, of objects if its rows are ragged or bytes.

    Rows are given the shape in the field's metadata, where Minari keeps it. Nulls are NaN among
    floats, and masked among integers and bools.
    """
    pa = require("pyarrow", "parquet")
    if depth > MAX_DEPTH:
        raise StorageError(f"{field.name} nests deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_struct(array.type):
        members = zip(array.type, array.flatten(), strict=True)
        return {sub.name: from_arrow(x, sub, depth + 1) for sub, x in members}
    x = _to_numpy(array, pa)
    shape = (field.metadata or {}).get(b"shape")
    if shape is None or x.dtype.kind == "O":
        return x
    if not len(x) and not hasattr(array.type, "list_size"):  # no list shows its size
        return x.reshape(0, *map(int, shape.split(b",")))
    return x.reshape(len(x), *_row_shape(shape, math.prod(x.shape[1:])))


def _row_shape(stated: bytes, size: int) -> tuple[int, ...]:
    """Sizes with commas between them, or a byte for each, as Minari 0.5.0 and 0.5.1 wrote them."""
    parts = stated.split(b",")
    if all(part.isdigit() for part in parts) and math.prod(map(int, parts)) == size:
        return tuple(map(int, parts))
    return tuple(stated)


def _to_numpy(array: Any, pa: Any) -> NDArray[Any]:
    kind = array.type
    if hasattr(array, "value_lengths"):
        sizes = array.value_lengths().unique().to_pylist()
        if len(sizes) > 1 or array.null_count:
            return np.empty(len(array), object)
        values = _to_numpy(array.flatten(), pa)
        size = sizes[0] if sizes else getattr(kind, "list_size", 0)
        return values.reshape(len(array), size, *values.shape[1:])
    if array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = array.fill_null(pa.scalar(0).cast(kind))
        return np.ma.masked_array(_to_numpy(filled, pa), _to_numpy(array.is_null(), pa))
    x: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return x.astype(str) if text and not array.null_count else x


def to_arrow(name: str, x: NDArray[Any]) -> tuple[Any, Any]:
    """The field and the array for a column. Rows that are not scalars become flat lists.

    Masked rows become nulls. Their lists have no fixed size, which many readers could not load.
    """
    pa = require("pyarrow", "parquet")
    is_null, size = None, math.prod(x.shape[1:])
    if np.ma.isMaskedArray(x):
        is_null, x = np.ma.getmaskarray(x).any(tuple(range(1, x.ndim))), np.asarray(x)
    flat = (x[~is_null] if is_null is not None and x.ndim > 1 else x).reshape(-1)
    values, kind = (flat.astype(object), pa.string()) if x.dtype.kind == "U" else (flat, None)
    array = pa.array(values, kind, mask=is_null if x.ndim == 1 else None)
    if x.ndim > 1 and size and is_null is None:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    elif x.ndim > 1:
        is_null = np.zeros(len(x), bool) if is_null is None else is_null
        offsets = offsets_of(size * ~is_null).astype(np.int32)
        array = pa.ListArray.from_arrays(pa.array(offsets, mask=np.append(is_null, False)), array)
    shape = ",".join(map(str, x.shape[1:]))
    return pa.field(name, array.type, metadata={"shape": shape} if shape else None), array


class _File:
    """An open Parquet file.

    Attributes:
        cursors: By column, its last block, the first row of that, and the blocks that follow.
    """

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self._open = functools.partial(
            require("pyarrow.parquet", "parquet").ParquetFile,
            stack.enter_context(require("pyarrow", "parquet").OSFile(path)),
            buffer_size=1 << 16,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.parquet = self._open()
        self.cursors: dict[object, tuple[NDArray[Any], int, Iterator[NDArray[Any]]]] = {}

    def batches(self, name: str, group: int, rows: int) -> Iterator[Any]:
        """One column from the start of a row group on, so many rows at a time."""
        # A file object has one batch size for all its iterators, so each needs its own.
        file = self._open(metadata=self.parquet.metadata)
        groups = range(group, file.num_row_groups)
        return iter(file.iter_batches(rows, groups, [name], use_threads=False) if groups else ())


class Parquet:
    """A local Parquet file, read a little at a time and checked against the checksums it has.

    Attributes:
        schema: Its arrow schema.
        offsets: The first row of each row group, then the number of rows.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._pa = require("pyarrow", "parquet")
        self._handle = Handle(path, _File, stack)
        with self._handle.opened() as file:
            self.schema, footer = file.parquet.schema_arrow, file.parquet.metadata
        sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self.offsets = [0, *itertools.accumulate(sizes)]
        if sum(sizes) != footer.num_rows:
            raise StorageError(f"It claims {footer.num_rows:,} rows, but holds {sum(sizes):,}.")

    def read(self) -> Any:
        """The whole arrow table."""
        with self._handle.opened() as file:
            return file.parquet.read()

    def columns(self, nullable: Collection[str] = ()) -> dict[str, Nest]:
        """Its columns by name. A struct is a dict of them.

        The null rows of those that are `nullable` are masked, even if the others are lists or text.
        """
        columns = {}
        for field in self.schema:
            with self._handle.opened() as file:
                rows = (batch[field.name] for batch in file.batches(field.name, 0, 1))
                if field.name in nullable:
                    rows = (row for row in rows if not row.null_count)
                first = next(rows, self._pa.nulls(0, field.type))
            kind = _Nullable if field.name in nullable else _Column
            column = functools.partial(kind, self._handle, self.offsets, field)
            columns[field.name] = map_with_paths(column, from_arrow(first, field))
        return columns


class _Column(RangeColumn):
    """Reads on from where it stopped, or else from the start of a row group."""

    def __init__(
        self,
        handle: Handle[_File],
        offsets: list[int],
        field: Any,
        path: KeyPath,
        first: NDArray[Any],
    ) -> None:
        self._handle, self._offsets, self._field, self._path = handle, offsets, field, path
        self.shape = (offsets[-1], *first.shape[1:])
        self.dtype = np.dtype(str) if first.dtype.kind == "U" else first.dtype
        # Only a look at every row tells whether lists are ragged, or text has nulls.
        may_vary = self.dtype.kind == "U" or (
            first.ndim > 1 and not (hasattr(field.type, "list_size") or self._has_stated_shape())
        )
        with handle.opened() as file:
            if may_vary and not all(map(self._is_regular, self._blocks_from(file, 0))):
                self.shape, self.dtype = self.shape[:1], np.dtype(object)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        x = np.empty((stop - start, *self.shape[1:]), self.dtype)
        with self._handle.opened() as file:
            pieces = self._pieces(file, start, stop)
            if self.dtype.kind in "UO":  # the widest text is not known beforehand
                parts = [x[:0], *(piece for _, piece in pieces)]
                masked = any(map(np.ma.isMaskedArray, parts))
                return np.ma.concatenate(parts) if masked else np.concatenate(parts)
            for rows, piece in pieces:
                if np.ma.isMaskedArray(piece):
                    x = np.ma.asarray(x)
                x[rows] = piece
        return x

    def _pieces(self, file: _File, start: int, stop: int) -> Iterator[tuple[slice, NDArray[Any]]]:
        group = bisect.bisect(self._offsets, start) - 1
        fresh = np.empty(0), self._offsets[group], self._blocks_from(file, group)
        block, first, blocks = file.cursors.pop(self, fresh)  # a failed read leaves none
        if start < first or first + len(block) < self._offsets[group]:
            block, first, blocks = fresh
        row = start
        while row < stop:
            if len(piece := block[row - first : stop - first]):
                yield slice(row - start, row - start + len(piece)), piece
                row += len(piece)
                continue
            if (following := next(blocks, None)) is None or not self._is_regular(following):
                raise StorageError(f"{self._field.name} lacks some of its {self.shape[0]:,} rows.")
            block, first = following, first + len(block)
        file.cursors[self] = block, first, blocks

    def _blocks_from(self, file: _File, group: int) -> Iterator[NDArray[Any]]:
        for batch in file.batches(self._field.name, group, block_rows(self)):
            yield self._block(batch[self._field.name])

    def _block(self, array: Any) -> NDArray[Any]:
        block: NDArray[Any] = member(from_arrow(array, self._field), self._path)
        return block

    def _has_stated_shape(self) -> bool:
        return False

    def _is_regular(self, block: NDArray[Any]) -> bool:
        return block.shape[1:] == self.shape[1:] and block.dtype.kind == self.dtype.kind


class _Nullable(_Column):
    """A column whose null rows are masked."""

    def _block(self, array: Any) -> NDArray[Any]:
        if not array.null_count:
            return super()._block(array)
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        values = np.empty((0, *self.shape[1:]), self.dtype)
        if is_valid.any():
            values = super()._block(array.drop_null())
        block = np.ma.masked_array(np.zeros((len(array), *values.shape[1:]), values.dtype), True)
        block[is_valid] = values
        return block

    def _has_stated_shape(self) -> bool:
        return b"shape" in (self._field.metadata or {})
