"""The three ways to the rows of a leaf: its files mapped, copied to memory, or read for each draw.

Each checks a block before it gives a row of it. Threads need no lock: two that check the same block
at once put the same bytes in the same place, and only then mark it as sound.
"""

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import positions, shaped_like
from garage_batches.core.layout import RowType
from garage_batches.files import maps
from garage_batches.files.paths import is_url
from garage_batches.store.blocks import StoredArray, Stretch, block_rows, ranges_of, read_stretches
from garage_batches.store.fetching import prefetch
from garage_batches.store.files import ArrayFile
from garage_batches.store.shards import Shard

COPIED_BYTES = maps.Allowance(1 << 29)
"""The memory for the copied columns of the whole process."""

# Files of up to this size, on average, are cheaper to copy than to map.
_SMALL_FILE_BYTES = 1 << 13
# A file is checked whole once draws have asked it for one in so many of its blocks. That costs
# about as much as those draws did, and later draws need not look at its blocks at all.
_WHOLE_AFTER = 8
# At a URL that also fetches it, so it takes one in two, but for a file of only a few blocks.
_FETCHED_AFTER, _FEW_BLOCKS = 2, 8
_MANY_SHARDS = 8  # more than one in so many


class ShardAxis:
    """Where each shard's rows begin on one axis. `starts` ends with the number of rows.

    `bounds` is the same as a list, in which a single row is found faster.
    """

    def __init__(self, folder: Path, shards: Sequence[Shard], axis: str) -> None:
        self.folder, self.shards, self.name = folder, shards, axis
        self.is_remote = is_url(folder)
        self.starts = offsets_of([shard.rows[axis] for shard in shards])
        self.bounds: list[int] = self.starts.tolist()
        self._stops = self.starts[1:]
        self._last: tuple[object, Any] = (None, None)

    def owners(self, rows: Rows) -> Rows:
        """The shard of each row. Samplers ask about the same rows for one leaf after another."""
        key = (rows.shape, rows.dtype, rows.tobytes()) if rows.size <= 1 << 16 else None
        known, owners = self._last
        if key is None or key != known:
            owners = self._stops.searchsorted(rows, "right")
            self._last = (key, key and owners)
        return owners  # type: ignore[no-any-return]

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each shard that has some of these rows, with the start and the stop of those."""
        bounds = self.bounds
        shard = bisect.bisect(bounds, start) - 1
        while start < stop:
            yield shard, start, (start := min(stop, bounds[shard + 1]))
            shard += 1


def access_to(axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> "Access":
    """The fastest way that the process still has room for."""
    sizes = [x.stored.row_bytes if isinstance(x, ArrayFile) else 0 for x in sources]
    size = axis.bounds[-1] * max(row_type.row_bytes, *sizes)
    small = size <= _SMALL_FILE_BYTES * len(sources)
    kinds = (Copied, Mapped) if small else (Mapped, Copied)
    for kind in (Copied,) if axis.is_remote else kinds:
        allowance, need = (COPIED_BYTES, size) if kind is Copied else (maps.FILES, len(sources))
        if allowance.has(need):
            with contextlib.suppress(OSError, OverflowError):  # the system has no room
                return allowance.spend(need, kind(axis, row_type, sources))
    return Access(axis, row_type, sources)


class Access:
    """One leaf of all the shards, in the `row_type` that holds it in each. Rows are always copied.

    This class keeps no rows: it reads and checks the blocks of each draw. `sources` has, for each
    shard, its `ArrayFile`, or else the value that fills its rows.
    """

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        self._axis, self._row_type, self._sources = axis, row_type, sources
        self._arrays: dict[int, StoredArray] = {}
        self._stored = np.array([isinstance(x, ArrayFile) for x in sources])
        sizes = [x.stored.row_bytes if isinstance(x, ArrayFile) else 0 for x in sources]
        self._block_rows = np.array(list(map(block_rows, sizes)))
        # Blocks are numbered through all the shards. One that only fills counts as one block.
        self._counts = -(-np.diff(axis.starts) // self._block_rows)
        self._firsts = offsets_of(self._counts)

    def take(self, rows: Rows) -> NDArray[Any]:
        """The rows at indices of any shape."""
        order = rows.argsort(None)
        ordered, x = rows.ravel().take(order), self._row_type.zeros((rows.size,))
        owners = self._axis.owners(ordered)
        for shard, at in positions(owners) if not self._stored.all() else ():
            self._fill(shard, x, order[at])
        for start, found in self._read(self._blocks_of(ordered, owners)):
            low, high = ordered.searchsorted((start, start + len(found)))
            x[order[low:high]] = self._row_type.cast(found[ordered[low:high] - start])
        return shaped_like(rows, x)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Consecutive rows."""
        x = self._row_type.zeros((max(stop - start, 0),))
        for shard, low, high in self._axis.overlaps(start, stop):
            self._fill(shard, x, slice(low - start, high - start))
        for first, found in self._read(self._blocks_between(start, stop)):
            low, high = max(start, first), min(stop, first + len(found))
            x[low - start : high - start] = self._row_type.cast(found[low - first : high - first])
        return x  # type: ignore[no-any-return]

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch what these rows need."""
        if isinstance(rows, slice):
            blocks = self._blocks_between(*rows.indices(self._axis.bounds[-1])[:2])
        else:
            blocks = self._blocks_of(rows, self._axis.owners(rows))
        prefetch(ranges_of(self._stretches(self._lacking(blocks)))[1])

    def release(self) -> None:
        """Let go of the pages that it has mapped."""

    def _lacking(self, blocks: Rows) -> Rows:
        """The blocks that a draw of these has to read."""
        return blocks

    def _fill(self, shard: int, zeros: NDArray[Any], at: slice | Rows) -> None:
        if not self._stored[shard] and self._sources[shard]:
            zeros[at] = self._sources[shard]

    def _blocks_of(self, rows: Rows, owners: Rows) -> Rows:
        """The blocks that hold these rows, sorted and unique."""
        within = (rows - self._axis.starts.take(owners)) // self._block_rows.take(owners)
        return np.unique(self._firsts.take(owners) + within)

    def _blocks_between(self, start: int, stop: int) -> Rows:
        ends = np.array([start, stop - 1] if stop > start else [], np.int64)
        blocks = self._blocks_of(ends, self._axis.owners(ends))
        return np.arange(blocks[0], blocks[-1] + 1) if len(blocks) else blocks

    def _shards_of(self, blocks: Rows) -> Rows:
        return self._firsts[1:].searchsorted(blocks, "right")

    def _stretches(self, blocks: Rows) -> list[Stretch]:
        """Sorted blocks, with neighbours in a file joined."""
        shards = self._shards_of(blocks)
        within = blocks - self._firsts.take(shards)
        is_first = (np.diff(blocks, prepend=-2) != 1) | (within == 0)
        at = np.flatnonzero(is_first)
        stops = within[at] + np.diff(at, append=len(blocks))
        each = zip(shards[at].tolist(), within[at].tolist(), stops.tolist(), strict=True)
        return [
            Stretch(n, self._array(n), first, stop) for n, first, stop in each if self._stored[n]
        ]

    def _array(self, shard: int) -> StoredArray:
        if (array := self._arrays.get(shard)) is None:
            axis = self._axis
            array = axis.shards[shard].array(axis.folder, axis.name, self._sources[shard])
            array = self._arrays.setdefault(shard, array)
        return array

    def _read(self, blocks: Rows) -> Iterator[tuple[int, NDArray[Any]]]:
        """The checked rows of sorted blocks, a stretch at a time, each with its first row."""
        stretches = self._stretches(blocks)
        starts = (self._axis.bounds[x.shard] + x.rows.start for x in stretches)
        return zip(starts, read_stretches(stretches), strict=True)


class _Kept(Access):
    """Keeps the blocks that it has checked within reach, so that each is checked once."""

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        super().__init__(axis, row_type, sources)
        self._sound = np.zeros(self._firsts[-1], bool)  # by block
        self._whole = ~self._stored | (self._counts == 0)  # by shard
        self._all_whole = bool(self._whole.all())
        marked = np.array([shard.marked for shard in axis.shards])
        is_large = marked & (self._counts > _FEW_BLOCKS)
        share = _FETCHED_AFTER if axis.is_remote else _WHOLE_AFTER
        self._patience = np.where(is_large, self._counts // share, 0)

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch what these rows need, unless it is here."""
        if not self._all_whole:
            super().prefetch(rows)

    def _check_rows(self, rows: Rows, owners: Rows) -> None:
        if 0 in self._whole.take(owners).tobytes():  # which is faster than all()
            self._check(self._blocks_of(rows, owners))

    def _check_between(self, start: int, stop: int) -> None:
        if not all(self._whole.item(x[0]) for x in self._axis.overlaps(start, stop)):
            self._check(self._blocks_between(start, stop))

    def _lacking(self, blocks: Rows) -> Rows:
        """Those that are not checked, and all of each file that is due to be checked whole."""
        due = self._due(np.unique(self._shards_of(blocks))).tolist()
        wholes = (np.arange(*self._firsts[shard : shard + 2]) for shard in due)
        return np.unique(np.concatenate([blocks[~self._sound[blocks]], *wholes]))

    def _due(self, shards: Rows) -> Rows:
        """The files to check whole, for a draw from these shards.

        At a URL, a draw from many takes every small file, so that later ones wait for none.
        """
        if self._axis.is_remote and len(shards) * _MANY_SHARDS >= len(self._whole) + _MANY_SHARDS:
            shards = np.union1d(shards, np.flatnonzero(self._counts <= _FEW_BLOCKS))
        due: Rows = shards[(self._patience[shards] <= 0) & ~self._whole[shards]]
        return due

    def _check(self, blocks: Rows) -> None:
        shards, asked = np.unique(self._shards_of(blocks), return_counts=True)
        due = self._due(shards)
        if len(blocks := self._lacking(blocks)):
            self._keep(blocks)
            self._sound[blocks] = True
        self._patience[shards] -= asked
        self._whole[due] = True
        self._all_whole = bool(self._whole.all())

    def _keep(self, blocks: Rows) -> None:
        """Check sorted blocks, and bring them within reach."""
        raise NotImplementedError


class Copied(_Kept):
    """One array in memory, into which blocks are copied when they are first needed."""

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        super().__init__(axis, row_type, sources)
        self._rows: NDArray[Any] = row_type.zeros((axis.bounds[-1],))
        for shard in np.flatnonzero(~self._stored).tolist():
            self._fill(shard, self._rows, slice(*axis.bounds[shard : shard + 2]))

    def take(self, rows: Rows) -> NDArray[Any]:
        """The rows at indices of any shape."""
        if not self._all_whole:
            self._check_rows(rows, self._axis.owners(rows))
        return self._rows.take(rows, 0)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Consecutive rows."""
        if not self._all_whole:
            self._check_between(start, stop)
        return self._rows[start:stop].copy()

    def _keep(self, blocks: Rows) -> None:
        for start, found in self._read(blocks):
            self._rows[start : start + len(found)] = self._row_type.cast(found)


class Mapped(_Kept):
    """The files of each dtype in one region of address space, each at a multiple of the row size.

    A file is mapped when it is first needed. A gather is a single `take`, and no file stays open.
    """

    def __init__(self, axis: ShardAxis, row_type: RowType, sources: Sequence[Any]) -> None:
        super().__init__(axis, row_type, sources)
        kinds: dict[Any, int] = {}
        self._kinds = np.array([kinds.setdefault(source, len(kinds)) for source in sources])
        self._shifts = np.zeros(len(sources), np.int64)  # from a row to its slot in a region
        self._regions: dict[int, _MappedRegion] = {}
        self._maps: dict[int, memoryview] = {}
        for kind, shards in positions(self._kinds):
            if isinstance(file := sources[shards[0]], ArrayFile):
                starts = axis.starts[shards]
                counts = axis.starts[shards + 1] - starts
                self._regions[kind] = _MappedRegion(file, counts)
                self._shifts[shards] = self._regions[kind].slots[:-1] - starts
        alike = len(kinds) == len(self._regions) == 1 and sources[0].row_type == row_type
        self._only = self._regions[0] if alike else None

    def release(self) -> None:
        """Let go of the pages that it has mapped."""
        for region in self._regions.values():
            region.space.release()

    def take(self, rows: Rows) -> NDArray[Any]:
        """The rows at indices of any shape."""
        slots = rows
        if len(self._sources) > 1 or not self._all_whole:
            slots = rows + self._shifts.take(owners := self._axis.owners(rows))
            if not self._all_whole:
                self._check_rows(rows, owners)
        if self._only is None or not rows.size:
            return self._take_by_kind(rows)
        return self._only.file.restore(self._only.rows.take(slots, 0), self._axis.folder)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Consecutive rows."""
        if not self._all_whole:
            self._check_between(start, stop)
        overlaps = list(self._axis.overlaps(start, stop))
        if self._only and len(overlaps) == 1:
            shift = self._shifts.item(overlaps[0][0])
            rows = self._only.rows[start + shift : stop + shift].copy()
            return self._only.file.restore(rows, self._axis.folder)
        x = self._row_type.zeros((max(stop - start, 0),))
        for shard, low, high in overlaps:
            at, shift = slice(low - start, high - start), self._shifts.item(shard)
            self._fill(shard, x, at)
            if region := self._regions.get(self._kinds.item(shard)):
                rows = region.file.restore(
                    region.rows[low + shift : high + shift], self._axis.folder
                )
                x[at] = self._row_type.cast(rows)
        return x  # type: ignore[no-any-return]

    def _take_by_kind(self, rows: Rows) -> NDArray[Any]:
        """Where shards differ in dtype, or lack the leaf."""
        owners = self._axis.owners(rows).ravel()
        x, slots = self._row_type.zeros((rows.size,)), rows.ravel() + self._shifts.take(owners)
        for kind, at in positions(self._kinds.take(owners)):
            self._fill(owners[at[0]], x, at)
            if region := self._regions.get(kind):
                stored = region.file.restore(region.rows.take(slots[at], 0), self._axis.folder)
                x[at] = self._row_type.cast(stored)
        return shaped_like(rows, x)

    def _keep(self, blocks: Rows) -> None:
        for shard, at in positions(self._shards_of(blocks)):
            if not self._stored[shard]:
                continue
            array = self._array(shard)
            if (memory := self._maps.get(shard)) is None:
                region = self._regions[self._kinds.item(shard)]
                memory = region.place(array, self._axis.bounds[shard] + self._shifts.item(shard))
                self._maps[shard] = memory
            array.check_blocks(memory, blocks[at] - self._firsts[shard])


class _MappedRegion:
    """Address space for files like `file`, of so many rows each.

    Attributes:
        space: The addresses.
        rows: A view of it.
        slots: Where each file's first row is in that view, and then its length.
    """

    def __init__(self, file: ArrayFile, counts: Rows) -> None:
        self.file, header, row_bytes = file, len(file.header(0)), max(file.stored.row_bytes, 1)
        # Each file starts on a page, and has room for its header and its trailer.
        unit = maps.PAGE_BYTES // math.gcd(maps.PAGE_BYTES, row_bytes)
        spare = (header + 4 * (counts // block_rows(row_bytes) + 1)) // row_bytes + 1
        self.slots = offsets_of(-(-(counts + spare) // unit) * unit)
        self._row_bytes, size = row_bytes, self.slots.item(-1)
        self.space = maps.AddressSpace(header + size * row_bytes)
        shape = (size, *file.stored.shape)
        self.rows: NDArray[Any] = np.ndarray(shape, file.stored.dtype, self.space.memory, header)

    def place(self, array: StoredArray, slot: int) -> memoryview:
        """Map a file so that its first row is `rows[slot]`, and give its bytes."""
        start = slot * self._row_bytes
        stop = self.slots.item(self.slots.searchsorted(slot, "right")) * self._row_bytes
        with array.stream() as file:
            self.space.place(file, start, stop)
        return self.space.memory[start : start + array.size].data
