"""Arrow arrays as numpy arrays and back, and Parquet files as nests of columns."""

import bisect
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import KeyPath, StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest, map_with_paths
from garage_batches.formats.columns import FileColumn, block_rows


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
        return {sub.name: from_arrow(member, sub, depth + 1) for sub, member in members}
    x = _to_numpy(array, pa)
    shape = (field.metadata or {}).get(b"shape")
    if shape is None or x.dtype.kind == "O":
        return x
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
    """The field and the array for a column. Rows that are not scalars become flat lists."""
    pa = require("pyarrow", "parquet")
    flat = x.reshape(-1)
    array = pa.array(flat.astype(object), pa.string()) if x.dtype.kind == "U" else pa.array(flat)
    if x.ndim > 1:
        size = math.prod(x.shape[1:])
        array = (
            pa.FixedSizeListArray.from_arrays(array, size)
            if size
            else pa.ListArray.from_arrays(np.zeros(len(x) + 1, np.int32), array)
        )
    shape = ",".join(map(str, x.shape[1:]))
    return pa.field(name, array.type, metadata={"shape": shape} if shape else None), array


class Parquet:
    """A local Parquet file, read a little at a time and checked against the checksums it has.

    Attributes:
        schema: Its arrow schema.
        offsets: The first row of each row group, then the number of rows.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._pa = require("pyarrow", "parquet")
        self._open = functools.partial(
            require("pyarrow.parquet", "parquet").ParquetFile,
            stack.enter_context(self._pa.OSFile(str(path))),
            buffer_size=1 << 16,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self._file = self._open()
        self.schema, footer = self._file.schema_arrow, self._file.metadata
        sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self.offsets = [0, *itertools.accumulate(sizes)]
        if sum(sizes) != footer.num_rows:
            raise StorageError(f"It claims {footer.num_rows:,} rows, but holds {sum(sizes):,}.")

    def read(self) -> Any:
        """The whole arrow table."""
        return self._file.read()

    def columns(self) -> dict[str, Nest]:
        """Its columns by name. A struct is a dict of them."""
        columns = {}
        for field in self.schema:
            sample = next(self._file.iter_batches(1, None, [field.name], use_threads=False), None)
            first = sample[field.name] if sample else self._pa.nulls(0, field.type)
            column = functools.partial(_Column, self, field)
            columns[field.name] = map_with_paths(column, from_arrow(first, field))
        return columns

    def blocks(self, field: Any, group: int, rows: int) -> Iterator[Nest]:
        """One column from the start of a row group on, so many rows at a time."""
        # A file object has one batch size for all its iterators, so each needs its own.
        file = self._open(metadata=self._file.metadata)
        groups = range(group, len(self.offsets) - 1)
        for batch in file.iter_batches(rows, groups, [field.name], use_threads=False):
            yield from_arrow(batch[field.name], field)


class _Column(FileColumn):
    """Reads on from where it stopped, or else from the start of a row group."""

    def __init__(self, file: Parquet, field: Any, path: KeyPath, first: NDArray[Any]) -> None:
        self._file, self._field, self._path = file, field, path
        self.shape = (file.offsets[-1], *first.shape[1:])
        self.dtype = np.dtype(str) if first.dtype.kind == "U" else first.dtype
        self._blocks: Iterator[NDArray[Any]] = iter(())
        self._start, self._block = -1, first[:0]
        # Only a look at every row tells whether lists are ragged, or text has nulls.
        may_vary = self.dtype.kind == "U" or (
            first.ndim > 1 and not hasattr(field.type, "list_size")
        )
        if may_vary and not all(map(self._is_regular, self._blocks_from(0))):
            self.shape, self.dtype = self.shape[:1], np.dtype(object)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        x = np.empty((stop - start, *self.shape[1:]), self.dtype)
        pieces = self._pieces(start, stop)
        if self.dtype.kind in "UO":  # the widest text is not known beforehand
            return np.concatenate([x[:0], *(piece for _, piece in pieces)])
        for rows, piece in pieces:
            if np.ma.isMaskedArray(piece):
                x = np.ma.asarray(x)
            x[rows] = piece
        return x

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[slice, NDArray[Any]]]:
        group = bisect.bisect(self._file.offsets, start) - 1
        first = self._file.offsets[group]
        if start < self._start or self._start + len(self._block) < first:
            self._blocks = self._blocks_from(group)
            self._start, self._block = first, self._block[:0]
        row = start
        while row < stop:
            piece = self._block[row - self._start : stop - self._start]
            if len(piece):
                yield slice(row - start, row - start + len(piece)), piece
                row += len(piece)
                continue
            block = next(self._blocks, None)
            if block is None or not self._is_regular(block):
                raise StorageError(f"{self._field.name} lacks some of its {self.shape[0]:,} rows.")
            self._start, self._block = self._start + len(self._block), block

    def _blocks_from(self, group: int) -> Iterator[NDArray[Any]]:
        for nest in self._file.blocks(self._field, group, block_rows(self)):
            yield functools.reduce(operator.getitem, self._path, nest)

    def _is_regular(self, block: NDArray[Any]) -> bool:
        return block.shape[1:] == self.shape[1:] and block.dtype.kind == self.dtype.kind
