"""Stored columns: one leaf of any number of shards, gathered from as if it were one array.

The files of each dtype get one region of address space, and each is mapped into it, when first
needed, at a multiple of the row size. A gather is then a single `take`, and no file stays open.
Threads need no lock: two that map the same file at once put the same pages in the same place.
"""

import bisect
import contextlib
import math
from collections.abc import Sequence
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import Column, positions, shaped_like
from garage_batches.core.layout import RowType
from garage_batches.files import maps
from garage_batches.files.errors import failing_as
from garage_batches.files.file import open_file
from garage_batches.files.paths import size_of
from garage_batches.store.codecs import JPEG, TEXT
from garage_batches.store.files import ArrayFile
from garage_batches.store.records import RecordFile
from garage_batches.store.shards import Shard, check_size, open_array, verify_file

MAPPED_RECORD_BYTES = 1 << 26
"""A column's record files are mapped, which is faster for small frames, up to this size in all.
Larger ones are read, so that sampling does not bring them into the process's resident memory."""


class ShardAxis:
    """Where each shard's rows begin on one axis. `starts` ends with the number of rows.

    `bounds` is the same as a list, in which a single row is found faster.
    """

    def __init__(self, folder: Path, shards: Sequence[Shard], axis: str) -> None:
        self.folder, self.shards, self._name = folder, shards, axis
        self.starts = offsets_of([shard.rows[axis] for shard in shards])
        self.bounds: list[int] = self.starts.tolist()
        self._last: tuple[object, Any] = (None, None)

    def owners(self, rows: Rows) -> Rows:
        """The shard of each row. Samplers ask about the same rows for one leaf after another."""
        key = (rows.shape, rows.dtype, rows.tobytes()) if rows.size <= 1 << 16 else None
        known, owners = self._last
        if key is None or key != known:
            owners = self.starts[1:].searchsorted(rows, "right")
            self._last = (key, key and owners)
        return owners  # type: ignore[no-any-return]

    def open(self, shard: int, file: ArrayFile) -> contextlib.AbstractContextManager[FileIO]:
        """Open a file of the shard with this number, at its first row."""
        path = f"{self.folder}/{self.shards[shard].name}/{file.name}"
        return open_array(path, file, int(self.starts[shard + 1] - self.starts[shard]))

    def verify(self, sources: Sequence[Any], rows: slice | Rows, done: set[object]) -> None:
        """Check the checksums of the files that hold these rows, but for those in `done`."""
        rows = np.arange(*rows.indices(self.starts[-1])) if isinstance(rows, slice) else rows
        for number in np.unique(self.owners(rows)).tolist():
            shard, file = self.shards[number], sources[number]
            if isinstance(file, ArrayFile) and (key := (self, number, file.name)) not in done:
                verify_file(self.folder, shard, self._name, file)
                done.add(key)


class MappedColumn(Column):
    """One leaf, in the `row_type` that holds it in every shard. Rows are always copied.

    `sources` has, for each shard, its `ArrayFile`, or else the value that fills its rows.
    """

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        self.dtype, self.shape = row_type.dtype, (int(axis.starts[-1]), *row_type.shape)
        self._axis, self._row_type, self._sources = axis, row_type, sources
        kinds: dict[Any, int] = {}
        self._kinds = np.array([kinds.setdefault(source, len(kinds)) for source in sources])
        self._shifts = np.zeros(
            len(sources), np.int64
        )  # from a row to its slot in a `_MappedRegion`
        self._unmapped = np.zeros(len(sources), bool)
        self._regions: dict[int, _MappedRegion] = {}
        for kind, shards in positions(self._kinds):
            if isinstance(file := sources[shards[0]], ArrayFile):
                starts = axis.starts[shards]
                self._regions[kind] = _MappedRegion(file, axis.starts[shards + 1] - starts)
                self._shifts[shards] = self._regions[kind].slots - starts
                self._unmapped[shards] = True
        alike = len(kinds) == len(self._regions) == 1 and sources[0].row_type == row_type
        self._only = self._regions[0] if alike else None
        self._all_mapped = False

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices of any shape, in a new array."""
        if isinstance(rows, slice):
            return self._take_slice(*rows.indices(self.shape[0])[:2])
        if not (self._all_mapped or self._map(self._axis.owners(rows))):
            return self._take_by_shard(rows)
        if self._only is None or not rows.size:
            return self._take_by_kind(rows)
        if len(self._sources) > 1:
            rows = rows + self._shifts.take(self._axis.owners(rows))
        return self._only.file.restore(self._only.rows.take(rows, 0), self._axis.folder)

    def verify(self, rows: slice | Rows, done: set[object]) -> None:
        """Check the checksums of the files that hold these rows."""
        self._axis.verify(self._sources, rows, done)

    def _take_slice(self, start: int, stop: int) -> NDArray[Any]:
        starts = self._axis.bounds
        first, last = bisect.bisect(starts, start) - 1, bisect.bisect(starts, stop - 1) - 1
        shards = range(first, last + 1) if stop > start else range(0)
        if self._only and len(shards) == 1 and not self._unmapped.item(first):
            slot = start + self._shifts.item(first)
            rows = self._only.rows[slot : slot + stop - start].copy()
            return self._only.file.restore(rows, self._axis.folder)
        if not self._all_mapped:
            self._map(np.array(shards, np.int64))
        x = self._row_type.zeros((stop - start,))
        for shard in shards:
            begin, end = starts[shard : shard + 2]
            low, high = max(start, begin), min(stop, end)
            within = slice(low - begin, high - begin)
            self._copy(shard, within, x, slice(low - start, high - start))
        return x  # type: ignore[no-any-return]

    def _take_by_kind(self, rows: Rows) -> NDArray[Any]:
        """Where shards differ in dtype, or lack the leaf."""
        owners = self._axis.owners(rows).ravel()
        x, slots = self._row_type.zeros((rows.size,)), rows.ravel() + self._shifts.take(owners)
        for kind, at in positions(self._kinds.take(owners)):
            if region := self._regions.get(kind):
                stored = region.file.restore(region.rows.take(slots[at], 0), self._axis.folder)
                x[at] = self._row_type.cast(stored)
            elif fill := self._sources[owners[at[0]]]:
                x[at] = fill
        return shaped_like(rows, x)

    def _take_by_shard(self, rows: Rows) -> NDArray[Any]:
        """Past the system's limits, where some files cannot stay mapped."""
        x, flat = self._row_type.zeros((rows.size,)), rows.ravel()
        for shard, at in positions(self._axis.owners(rows).ravel()):
            self._copy(shard, flat[at] - self._axis.starts[shard], x, at)
        return shaped_like(rows, x)

    def _copy(self, shard: int, rows: slice | Rows, x: NDArray[Any], at: slice | Rows) -> None:
        """Copy rows of one shard into the zeros `x[at]`, mapping its file for now if need be."""
        source, start = self._sources[shard], self._axis.starts[shard]
        if not isinstance(source, ArrayFile):
            if source:
                x[at] = source
            return
        if self._unmapped[shard]:
            shape = (self._axis.starts[shard + 1] - start, *source.stored.shape)
            with self._axis.open(shard, source) as file:
                stored = np.ndarray(shape, source.stored.dtype, maps.map_file(file), file.tell())
        else:
            stored = self._regions[self._kinds[shard]].rows[start + self._shifts[shard] :]
        x[at] = self._row_type.cast(source.restore(stored[rows], self._axis.folder))

    def _map(self, shards: Rows) -> bool:
        """Map the files of these shards as far as the limits allow, and say whether all are."""
        wanted = shards[self._unmapped.take(shards)]
        for shard in np.unique(wanted).tolist() if len(wanted) else ():
            region = self._regions[self._kinds[shard]]
            if region.rows is None or not maps.can_map():
                return False
            with self._axis.open(shard, self._sources[shard]) as file:
                region.place(file, int(self._axis.starts[shard] + self._shifts[shard]))
            self._unmapped[shard] = False
        if len(wanted) and not self._unmapped.any():
            self._all_mapped = True
        return True


class RecordColumn(Column):
    """As `MappedColumn`, where some shards have the leaf as records."""

    # It decodes each row once, straight into the result. Copying all the rows there afterwards,
    # as `Column.take` would, can take longer than zstd does to decode them.
    any_order = True

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        self.dtype, self.shape = row_type.dtype, (int(axis.starts[-1]), *row_type.shape)
        self._axis, self._files = axis, [x if has_codec(x) else None for x in sources]
        first = next(filter(None, self._files))
        self.encoded = first.codec is not TEXT
        spans = RowType(first.npy.stored.dtype, (*row_type.shape[: first.outer_axes], 2))
        self._spans = MappedColumn(axis, spans, [x and x.npy for x in self._files])
        others = [not has_codec(x) and x for x in sources]
        self._others = None if all(self._files) else MappedColumn(axis, row_type, others)
        self._records: dict[int, RecordFile] = {}
        pairs = zip(axis.shards, self._files, strict=True)
        self._sizes = [shard.sizes[file.records_name] if file else 0 for shard, file in pairs]
        pages = -(-np.array(self._sizes) // maps.PAGE_BYTES)
        self._offsets = offsets_of(pages) * maps.PAGE_BYTES  # where each file would be mapped
        self._space = None
        if 0 < self._offsets[-1] <= MAPPED_RECORD_BYTES:
            with contextlib.suppress(OSError):
                self._space = maps.AddressSpace(int(self._offsets[-1]))

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        axis, shape = self._axis, (len(rows), *self.shape[1:])
        x = self._others.take(rows) if self._others else np.empty(shape, self.dtype)
        distinct, slots, inverse = np.unique(rows, return_index=True, return_inverse=True)
        spans, bounds = self._spans.take(distinct), distinct.searchsorted(axis.starts)
        for number in np.flatnonzero(bounds[1:] > bounds[:-1]).tolist():
            if file := self._files[number]:
                at = slice(bounds.item(number), bounds.item(number + 1))
                records = self._records.get(number) or self._open(number, file)
                records.decode(distinct[at] - axis.bounds[number], spans[at], x, slots[at])
        if len(distinct) < len(rows):
            firsts = slots[inverse]
            repeats = np.flatnonzero(firsts != np.arange(len(rows)))
            x[repeats] = x[firsts[repeats]]
        return x

    def verify(self, rows: slice | Rows, done: set[object]) -> None:
        """Check the checksums of the files that hold these rows. Records have their own."""
        for column in filter(None, (self._spans, self._others)):
            column.verify(rows, done)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """How each of these rows is stored."""
        forms, spans = np.full(len(rows), None), self._spans.take(rows)
        for number, at in positions(self._axis.owners(rows)):
            if (file := self._files[number]) and file.codec is JPEG:
                records = self._records.get(number) or self._open(number, file)
                forms[at] = records.contents(spans[at])
            elif file and file.codec is not TEXT:
                forms[at] = True
        return forms

    def _open(self, number: int, file: ArrayFile) -> RecordFile:
        folder = f"{self._axis.folder}/{self._axis.shards[number].name}"
        size, offset, mapped = self._sizes[number], self._offsets.item(number), None
        if self._space and size and maps.can_map():
            path = f"{folder}/{file.records_name}"
            with failing_as("read", path), open_file(path) as opened:
                check_size(path, size_of(opened.fileno()), size)
                self._space.place(opened, offset)
            mapped = self._space.memory[offset : offset + size].data
        return self._records.setdefault(number, RecordFile(folder, file, size, mapped))


def has_codec(source: Any) -> bool:
    """Whether a column's source in a shard is a file of records."""
    return isinstance(source, ArrayFile) and source.codec is not None


class _MappedRegion:
    """Address space for files like `file`, of so many rows each.

    Attributes:
        rows: A view of it, or None if the system has no room.
        slots: Where each file's first row is in that view.
    """

    def __init__(self, file: ArrayFile, counts: Rows) -> None:
        self.file, header, row_bytes = file, len(file.header(0)), file.stored.row_bytes
        # Each file starts on a page, and has room for its header.
        unit = maps.PAGE_BYTES // math.gcd(maps.PAGE_BYTES, row_bytes)
        spare = header // max(row_bytes, 1) + 1
        offsets = offsets_of(-(-(counts + spare) // unit) * unit)
        self.slots, size = offsets[:-1], int(offsets[-1])
        self.rows: Any = None
        with contextlib.suppress(OSError, OverflowError):
            self._space = maps.AddressSpace(header + size * row_bytes)
            shape = (size, *file.stored.shape)
            self.rows = np.ndarray(shape, file.stored.dtype, self._space.memory, header)

    def place(self, file: FileIO, slot: int) -> None:
        """Map a file whose size was checked, so that its first row is `rows[slot]`."""
        if self.file.stored.row_bytes:
            self._space.place(file, slot * self.file.stored.row_bytes)
