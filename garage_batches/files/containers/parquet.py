"""Parquet files, as nests of columns or as arrow tables."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import RangeColumn, as_rows, block_rows, join_rows
from garage_batches.core.errors import KeyPath, StorageError, require
from garage_batches.core.nest import Nest, map_with_paths, member
from garage_batches.files.containers.arrow import from_arrow, open_source
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File

SIGNATURE = b"PAR1"
_BUFFER_BYTES = 1 << 16


@contextlib.contextmanager
def open_parquet(file: File, extra: str, **options: Any) -> Iterator[Any]:
    """pyarrow's `ParquetFile`, to read whole columns. Any error meanwhile names the file."""
    pq = require("pyarrow.parquet", extra)
    with as_storage_error(file.path), open_source(file, extra) as opened:
        yield pq.ParquetFile(opened, pre_buffer=False, page_checksum_verification=True, **options)


def prefetch_columns(
    file: File, metadata: Any, names: Collection[str], groups: Iterable[int] | None = None
) -> None:
    """Start to fetch some columns of a remote file, in some of its row groups or in all."""
    if not file.is_remote:
        return
    paths = (metadata.schema.column(i).path for i in range(metadata.num_columns))
    prefixes = tuple(f"{name}." for name in names)
    columns = [i for i, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    spans = []
    for group in range(metadata.num_row_groups) if groups is None else groups:
        for chunk in map(metadata.row_group(group).column, columns):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            spans.append((start, start + chunk.total_compressed_size))
    file.prefetch(spans)


def read_table(
    file: File, extra: str, is_wanted: Callable[[Any], bool] = lambda field: True
) -> Any:
    """Those columns of a file whose arrow fields are wanted."""
    with open_parquet(file, extra) as opened:
        names = [field.name for field in opened.schema_arrow if is_wanted(field)]
        prefetch_columns(file, opened.metadata, names)
        table = opened.read(names, use_threads=False).select(names)
        table.validate(full=True)
        return table


def column_blocks(file: File, extra: str, name: str, rows: int) -> Iterator[Any]:
    """One column of a file, as record batches of so many rows."""
    with open_parquet(file, extra, buffer_size=_BUFFER_BYTES) as opened:
        prefetch_columns(file, opened.metadata, [name])
        for block in opened.iter_batches(rows, columns=[name], use_threads=False):
            block.validate(full=True)
            yield block.select([name])


@contextlib.contextmanager
def create(path: Path, schema: Any, extra: str, *, use_dictionary: bool = True) -> Iterator[Any]:
    """pyarrow's `ParquetWriter` of a new file, whose pages get checksums."""
    pa, pq = (require(module, extra) for module in ("pyarrow", "pyarrow.parquet"))
    options = {"use_dictionary": use_dictionary, "write_page_checksum": True}
    with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        yield writer


def footer(file: File) -> tuple[int, bytes]:
    """Where a file's footer starts, and the bytes from there on."""
    end = file.size - 8
    start = end - int.from_bytes(file.read(end, end + 4), "little")
    return start, file.read(start)


class _Handle:
    """An open Parquet file.

    Attributes:
        cursors: By column, its last block, the first row of that, and the blocks that follow.
    """

    def __init__(self, file: File, stack: contextlib.ExitStack) -> None:
        self._open = functools.partial(
            require("pyarrow.parquet", "parquet").ParquetFile,
            stack.enter_context(open_source(file, "parquet")),
            buffer_size=_BUFFER_BYTES,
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
    """A Parquet file, read a little at a time and checked against the checksums it has.

    Attributes:
        schema: Its arrow schema.
        offsets: The first row of each row group, then the number of rows.
    """

    def __init__(self, file: File) -> None:
        self._pa = require("pyarrow", "parquet")
        self._file = file
        with self._file.opened(_Handle) as handle:
            self.schema, stated = handle.parquet.schema_arrow, handle.parquet.metadata
        sizes = [stated.row_group(group).num_rows for group in range(stated.num_row_groups)]
        self.offsets = [0, *itertools.accumulate(sizes)]
        if sum(sizes) != stated.num_rows:
            raise StorageError(f"It claims {stated.num_rows:,} rows, but holds {sum(sizes):,}.")

    def columns(self, nullable: Collection[str] = ()) -> dict[str, Nest]:
        """Its columns by name. A struct is a dict of them.

        The null rows of those that are `nullable` are masked, even if the others are lists or text.
        """
        columns = {}
        for field in self.schema:
            with self._file.opened(_Handle) as handle:
                rows = (batch[field.name] for batch in handle.batches(field.name, 0, 1))
                if field.name in nullable:
                    rows = (row for row in rows if not row.null_count)
                first = next(rows, self._pa.nulls(0, field.type))
            kind = _Nullable if field.name in nullable else _Column
            column = functools.partial(kind, self._file, self.offsets, field)
            columns[field.name] = map_with_paths(column, from_arrow(first, field))
        return columns


class _Column(RangeColumn):
    """Reads on from where it stopped, or else from the start of a row group."""

    def __init__(
        self,
        file: File,
        offsets: list[int],
        field: Any,
        path: KeyPath,
        first: NDArray[Any],
    ) -> None:
        self._file, self._offsets, self._field, self._path = file, offsets, field, path
        self.shape, self.remote = (offsets[-1], *first.shape[1:]), file.is_remote
        self.dtype = np.dtype(str) if first.dtype.kind == "U" else first.dtype
        # Only a look at every row tells whether lists are ragged, or text has nulls.
        may_vary = self.dtype.kind == "U" or (
            first.ndim > 1 and not (hasattr(field.type, "list_size") or self._has_stated_shape())
        )
        with file.opened(_Handle) as handle:
            if may_vary and not all(map(self._is_regular, self._blocks_from(handle, 0))):
                self.shape, self.dtype = self.shape[:1], np.dtype(object)

    def prefetch(self, rows: slice | Rows) -> None:
        groups = np.unique(np.searchsorted(self._offsets, as_rows(rows), "right")) - 1
        with self._file.opened(_Handle) as handle:
            metadata = handle.parquet.metadata
            prefetch_columns(self._file, metadata, [self._field.name], groups.tolist())

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if self.remote:  # only the row groups that begin here, since the others are being read
            self.prefetch(np.array([x for x in self._offsets if start <= x < stop], np.int64))
        x = np.empty((stop - start, *self.shape[1:]), self.dtype)
        with self._file.opened(_Handle) as handle:
            pieces = self._pieces(handle, start, stop)
            if self.dtype.kind in "UO":  # the widest text is not known beforehand
                return join_rows([x[:0], *(piece for _, piece in pieces)])
            for rows, piece in pieces:
                if np.ma.isMaskedArray(piece):
                    x = np.ma.asarray(x)
                x[rows] = piece
        return x

    def _pieces(
        self, handle: _Handle, start: int, stop: int
    ) -> Iterator[tuple[slice, NDArray[Any]]]:
        group = bisect.bisect(self._offsets, start) - 1
        fresh = np.empty(0), self._offsets[group], self._blocks_from(handle, group)
        block, first, blocks = handle.cursors.pop(self, fresh)  # a failed read leaves none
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
        handle.cursors[self] = block, first, blocks

    def _blocks_from(self, handle: _Handle, group: int) -> Iterator[NDArray[Any]]:
        for batch in handle.batches(self._field.name, group, block_rows(self)):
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
