"""Gathering rows from any number of shards as from one array.

Each leaf gets one stretch of address space, and each shard's file is mapped into it, when first
needed, at a multiple of the row size. A gather is then a single `take`, and no file stays open.
"""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, take_rows
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest, in_order_of, map_leaves, with_leaves
from garage_batches.core.schema import Field
from garage_batches.store import system
from garage_batches.store.layout import RowType, join_field
from garage_batches.store.shards import Shard, open_array


class ShardAxis:
    """Where each shard's rows begin on one axis. `starts` ends with the number of rows."""

    def __init__(self, shards: Sequence[Shard], axis: str) -> None:
        self.starts = offsets_of([shard.rows[axis] for shard in shards])
        self._last: tuple[object, Any] = (None, None)

    def owners(self, rows: Rows) -> Rows:
        """The shard of each row. Samplers ask about the same rows for one field after another."""
        key = (rows.shape, rows.dtype, rows.tobytes()) if rows.size <= 1 << 16 else None
        known, owners = self._last
        if key is None or key != known:
            owners = self.starts[1:].searchsorted(rows, "right")
            self._last = (key, key and owners)
        return owners  # type: ignore[no-any-return]


class MappedField:
    """One field of all the shards of a folder."""

    def __init__(
        self,
        folder: Path,
        env_spec: EnvSpec,
        shards: Sequence[Shard],
        field: Field,
        axis: ShardAxis,
    ) -> None:
        self._env_spec, self._field, self._axis = env_spec, field, axis
        kind_of = functools.cache(lambda layout: repr(layout.fields[field]))
        kinds: dict[str, int] = {}
        self._kinds = np.array([kinds.setdefault(kind_of(s.layout), len(kinds)) for s in shards])
        self._groups = [
            _Group(folder, env_spec, shards, field, axis.starts, self._kinds == kind)
            for kind in kinds.values()
        ]

    def take(self, rows: Rows) -> Nest:
        """Copy rows, given in any shape, into new arrays."""
        owners = self._axis.owners(rows) if len(self._kinds) > 1 else None
        if len(self._groups) == 1:
            return self._groups[0].take(rows, owners)
        assert owners is not None
        flat, owners = rows.ravel(), owners.ravel()
        picks = [np.flatnonzero(self._kinds[owners] == kind) for kind in range(len(self._groups))]
        parts = [g.take(flat[at], owners[at]) for g, at in zip(self._groups, picks, strict=True)]
        joined = join_field(self._field, self._env_spec, parts, [len(at) for at in picks])
        order = np.concatenate(picks).argsort().reshape(rows.shape)
        return take_rows(joined, order)


class _Group:
    """The shards, marked in `members`, in which a field has one and the same layout."""

    def __init__(
        self,
        folder: Path,
        env_spec: EnvSpec,
        shards: Sequence[Shard],
        field: Field,
        starts: Rows,
        members: NDArray[np.bool_],
    ) -> None:
        layout = shards[int(members.argmax())].layout
        files = [
            (name, row_type) for name, owner, row_type in layout.files() if owner.name == field.name
        ]
        sized = [row_type for _, row_type in files if row_type.row_bytes]
        # Slots count rows. Each file starts on a page, and has room for its header.
        unit = system.PAGE_BYTES // math.gcd(system.PAGE_BYTES, *(t.row_bytes for t in sized))
        spare = max((len(t.header(0)) // t.row_bytes + 1 for t in sized), default=0)
        self._slots = offsets_of(-(-(np.diff(starts) + spare) // unit) * unit * members)
        self._shifts = self._slots - starts
        self._folder, self._shards, self._starts = folder, shards, starts
        self._leaves = [_Leaf(name, row_type, int(self._slots[-1])) for name, row_type in files]
        self._nest = with_leaves(layout.fields[field], self._leaves)
        if (specs := field.specs(env_spec)) is not None:
            self._nest = in_order_of(specs, self._nest)
        self._unmapped = members.copy()
        self._reserved = all(leaf.rows is not None for leaf in self._leaves)
        self._complete = False

    def take(self, rows: Rows, owners: Rows | None) -> Nest:
        """Copy rows that lie in the shards `owners`, or in the only shard for None."""
        if not self._leaves:
            return self._nest
        if not self._complete:
            owners = np.zeros_like(rows) if owners is None else owners
            if not self._reserved or not self._map(owners[self._unmapped.take(owners)]):
                return map_leaves(functools.partial(self._take_slowly, rows, owners), self._nest)
        at = rows if owners is None else rows + self._shifts.take(owners)
        return map_leaves(
            lambda x: x.row_type.restore(x.rows.take(at, 0), self._folder), self._nest
        )

    def _map(self, wanted: Rows) -> bool:
        """Map these shards as far as the limits allow, and say whether all of them are."""
        if not len(wanted):
            return True
        for index in np.unique(wanted):
            if not system.can_map():
                return False
            for leaf in self._leaves:
                with self._open(leaf, index) as file:
                    leaf.place(file, int(self._slots[index]))
            self._unmapped[index] = False
        self._complete = not self._unmapped.any()
        return True

    def _open(self, leaf: "_Leaf", index: int) -> Any:
        path = f"{self._folder}/{self._shards[index].name}/{leaf.name}"
        return open_array(path, leaf.row_type, int(self._starts[index + 1] - self._starts[index]))

    def _take_slowly(self, rows: Rows, owners: Rows, leaf: "_Leaf") -> NDArray[Any]:
        """Past the limits, each file that is not mapped is opened for the moment."""
        shape, row_type = rows.shape, leaf.row_type
        rows, owners = rows.ravel(), owners.ravel()
        x, unmapped = row_type.empty(len(rows)), self._unmapped[owners]
        if not unmapped.all():
            x[~unmapped] = leaf.rows[(rows + self._shifts[owners])[~unmapped]]
        for index in np.unique(owners[unmapped]) if x.nbytes else ():
            at = np.flatnonzero(owners == index)
            with self._open(leaf, index) as file:
                data = system.map_file(file)
                stored = np.frombuffer(data, x.dtype, offset=file.tell()).reshape(-1, *x.shape[1:])
            x[at] = stored[rows[at] - self._starts[index]]
        return row_type.restore(x.reshape(*shape, *row_type.shape), self._folder)


class _Leaf:
    """Address space for `slots` rows. `rows` views it, or is None if the system refused."""

    def __init__(self, name: str, row_type: RowType, slots: int) -> None:
        self.name, self.row_type = name, row_type
        header = len(row_type.header(0))
        self.rows: Any = None
        try:
            self._space = system.AddressSpace(header + slots * row_type.row_bytes)
        except (OSError, OverflowError):
            return
        self.rows = np.ndarray((slots, *row_type.shape), row_type.dtype, self._space.memory, header)

    def place(self, file: Any, slot: int) -> None:
        """Map a file whose size was checked, so that its first row is `rows[slot]`."""
        if self.row_type.row_bytes:
            self._space.place(file, slot * self.row_type.row_bytes)
