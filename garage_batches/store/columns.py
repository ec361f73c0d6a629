"""Stored columns: one leaf of any number of shards, gathered from as if it were one array."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import Column, positions
from garage_batches.core.layout import RowType
from garage_batches.files import maps
from garage_batches.files.errors import failing_as
from garage_batches.files.file import File
from garage_batches.store.access import Access, ShardAxis, access_to
from garage_batches.store.blocks import check_size
from garage_batches.store.codecs import JPEG, TEXT, Codec
from garage_batches.store.fetching import prefetch, read_ranges
from garage_batches.store.files import ArrayFile
from garage_batches.store.records import RecordFile

MAPPED_RECORD_BYTES = 1 << 26
"""A column's record files are mapped, which is faster for small frames, up to this size in all.
Larger ones are read, so that sampling does not bring them into the process's resident memory."""


class StoredColumn(Column):
    """One leaf, with the arguments of `Access`. Every row that it gives has been checked."""

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        self.dtype, self.shape = row_type.dtype, (axis.bounds[-1], *row_type.shape)
        self._arguments, self.remote = (axis, row_type, sources), axis.is_remote

    @functools.cached_property
    def _access(self) -> Access:
        """Chosen at the first read, so that a column that nobody reads takes no room."""
        return access_to(*self._arguments)

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices of any shape, in a new array."""
        if isinstance(rows, slice):
            return self._access.read(*rows.indices(self.shape[0])[:2])
        return self._access.take(rows)

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch the blocks of these rows."""
        if self.remote:
            self._access.prefetch(rows)

    def forget_checks(self) -> None:
        """Have every block checked again when it is next read."""
        vars(self).pop("_access", None)

    def release(self) -> None:
        """Let go of the pages that it has mapped."""
        if access := vars(self).get("_access"):
            access.release()


class RecordColumn(Column):
    """As `StoredColumn`, where some shards have the leaf as records."""

    # It decodes each row once, straight into the result. Copying all the rows there afterwards,
    # as `Column.take` would, can take longer than zstd does to decode them.
    any_order = True

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        self.dtype, self.shape = row_type.dtype, (int(axis.starts[-1]), *row_type.shape)
        self._axis, self._files = axis, [x if has_codec(x) else None for x in sources]
        first = next(filter(None, self._files))
        self.encoded, self.remote = first.codec is not TEXT, axis.is_remote
        spans = RowType(first.npy.stored.dtype, (*row_type.shape[: first.outer_axes], 2))
        self._spans = StoredColumn(axis, spans, [x and x.npy for x in self._files])
        others = [not has_codec(x) and x for x in sources]
        self._others = None if all(self._files) else StoredColumn(axis, row_type, others)
        self._records: dict[int, RecordFile] = {}
        pairs = zip(axis.shards, self._files, strict=True)
        self._sizes = [shard.sizes[file.records_name] if file else 0 for shard, file in pairs]
        pages = -(-np.array(self._sizes) // maps.PAGE_BYTES)
        self._offsets = offsets_of(pages) * maps.PAGE_BYTES  # where each file would be mapped
        self._space = None
        is_small = 0 < self._offsets[-1] <= MAPPED_RECORD_BYTES
        if is_small and not self.remote and maps.FILES.has(len(sources)):
            with contextlib.suppress(OSError):
                space = maps.AddressSpace(int(self._offsets[-1]))
                self._space = maps.FILES.spend(len(sources), space)

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        axis, shape = self._axis, (len(rows), *self.shape[1:])
        x = self._others.take(rows) if self._others else np.empty(shape, self.dtype)
        distinct, slots, inverse = np.unique(rows, return_index=True, return_inverse=True)
        spans = self._spans.take(distinct)
        files, fetched = list(self._by_file(distinct)), None
        if self.remote:  # so that the records of all the files are asked for together
            fetched = read_ranges(
                [y for _, records, at in files for y in records.ranges(spans[at])]
            )
        for number, records, at in files:
            records.decode(distinct[at] - axis.bounds[number], spans[at], x, slots[at], fetched)
        if len(distinct) < len(rows):
            firsts = slots[inverse]
            repeats = np.flatnonzero(firsts != np.arange(len(rows)))
            x[repeats] = x[firsts[repeats]]
        return x

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch these rows' records. That waits for their spans, if those are not here."""
        if not self.remote:
            return
        if self._others:
            self._others.prefetch(rows)
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        spans = self._spans.take(rows := np.unique(rows))
        prefetch(x for _, records, at in self._by_file(rows) for x in records.ranges(spans[at]))

    def _by_file(self, rows: Rows) -> Iterator[tuple[int, RecordFile, slice]]:
        """Each shard that has some of these sorted rows as records, its file, and those rows."""
        bounds = rows.searchsorted(self._axis.starts)
        for number in np.flatnonzero(bounds[1:] > bounds[:-1]).tolist():
            if file := self._files[number]:
                at = slice(bounds.item(number), bounds.item(number + 1))
                yield number, self._opened(number, file), at

    def forget_checks(self) -> None:
        """As for a `StoredColumn`. A record is checked whenever it is decoded."""
        for column in filter(None, (self._spans, self._others)):
            column.forget_checks()

    def release(self) -> None:
        """As for a `StoredColumn`."""
        for mapped in (self._space, self._spans, self._others):
            if mapped:
                mapped.release()

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How each of these rows is stored."""
        forms, spans = np.full(len(rows), None), self._spans.take(rows)
        for number, at in positions(self._axis.owners(rows)):
            if (file := self._files[number]) and file.codec is JPEG:
                records = self._opened(number, file)
                forms[at] = records.contents(rows[at] - self._axis.bounds[number], spans[at])
            elif file and file.codec is not TEXT:
                forms[at] = True
        return forms

    def records(self, rows: Rows) -> tuple[Codec, NDArray[np.object_]] | None:
        """The codec and the checked bytes of rows of one shard, if each is one frame's record."""
        number, *others = np.unique(self._axis.owners(rows)).tolist()
        file = self._files[number]
        if others or not file or not file.codec or file.codec is TEXT or file.outer_axes:
            return None
        if not file.stored == file.row_type == RowType.of(self):
            return None
        records = self._opened(number, file)
        return file.codec, records.contents(
            rows - self._axis.bounds[number], self._spans.take(rows)
        )

    def _opened(self, number: int, file: ArrayFile) -> RecordFile:
        if records := self._records.get(number):
            return records
        folder = self._axis.folder / self._axis.shards[number].name
        size, offset, mapped = self._sizes[number], self._offsets.item(number), None
        if self._space and size:
            source = File(folder / file.records_name)
            check_size(source.path, source.size, size)
            with failing_as("read", source.path), source.stream() as opened:
                self._space.place(opened, offset, self._offsets.item(number + 1))
            mapped = self._space.memory[offset : offset + size].data
        return self._records.setdefault(number, RecordFile(folder, file, size, mapped))


def has_codec(source: Any) -> bool:
    """Whether a column's source in a shard is a file of records."""
    return isinstance(source, ArrayFile) and source.codec is not None
