"""What a pickled view says of a data set, so that a worker opens only the episodes that it needs.

The other runs keep their places and their lengths, and hold zeros, which the view never shows.
"""

import json
import zlib
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves, member
from garage_batches.core.nodes import Fill
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.spec_json import spec_from_json, spec_to_json
from garage_batches.tables.joining import joined

_LEFT_OUT = -1


class Outline(NamedTuple):
    """All but the values of a table.

    Attributes:
        runs: Compressed, each run's length, and then the id of its episode or `_LEFT_OUT`.
        described: Compressed JSON of the metadata, and of the spec if that was inferred.
        layout: The table's.
        held: The fields and keys of the columns that are in memory.
        checksum: That of those columns and of the index, for the runs that are needed.
    """

    runs: bytes
    described: bytes
    layout: dict[str, Nest]
    held: list[KeyPath]
    checksum: int

    @classmethod
    def of(
        cls, table: Table, ids: Rows, needed: NDArray[np.bool_], metadata: Metadata, inferred: bool
    ) -> Self:
        """The outline for some runs, which must be all those of their episodes."""
        runs = np.stack([table.index.lengths, np.where(needed, ids, _LEFT_OUT)]).astype("<i8")
        described = [metadata, spec_to_json(table.env_spec) if inferred else None]
        columns = leaves({**table.steps, **table.runs})
        held = [path for path, x in columns if isinstance(x, np.ndarray)]
        return cls(
            zlib.compress(runs.tobytes()),
            zlib.compress(json.dumps(described).encode()),
            table.layout,
            held,
            _checksum(table.select(needed), held),
        )

    def ids(self) -> frozenset[int]:
        """Those of the episodes that are needed."""
        return frozenset(self._runs()[1].tolist()) - {_LEFT_OUT}

    def inferred_spec(self) -> EnvSpec | None:
        """The spec, if it took all the episodes to find it."""
        spec = json.loads(zlib.decompress(self.described))[1]
        return spec_from_json(spec) if spec else None

    def around(self, table: Table) -> tuple[Table, Rows, Metadata]:
        """The whole table around the needed runs, the id of each run, and the metadata."""
        lengths, ids = self._runs()
        needed, count = ids != _LEFT_OUT, len(table.index)
        if not np.array_equal(table.index.lengths, lengths[needed]):
            raise StorageError("Some episodes have other lengths when they are read alone.")
        both = joined(True, table, self._zeros(table, int(lengths.max())))
        index = both.index.select(np.where(needed, needed.cumsum() - 1, count))
        metadata = check_metadata(json.loads(zlib.decompress(self.described))[0])
        return both.over(attrs.evolve(index, lengths=lengths)), ids, metadata

    def check(self, table: Table) -> None:
        """Refuse a table from `around` whose needed runs are not what they were."""
        needed = table.select(self._runs()[1] != _LEFT_OUT)
        if table.layout != self.layout or _checksum(needed, self.held) != self.checksum:
            raise StorageError("Some episodes have other values when they are read alone.")

    def _runs(self) -> Rows:
        return np.frombuffer(zlib.decompress(self.runs), "<i8").reshape(2, -1).astype(np.int64)

    def _zeros(self, like: Table, length: int) -> Table:
        """One run, which stands for all that are left out."""

        def fields(names: Any, rows: int) -> Any:
            def zeros(row: RowType | None) -> Fill | None:
                return None if row is None else Fill((rows, *row.shape), row.dtype)

            return {name: map_leaves(zeros, self.layout.get(name)) for name in names}

        index = RunIndex.end_to_end(np.array([length]), np.zeros(1))
        return Table(like.env_spec, index, fields(like.steps, length), fields(like.runs, 1))


def _checksum(table: Table, paths: list[KeyPath]) -> int:
    index = table.index
    steps, crc32 = index.rows(), 0
    for x in (index.endings, index.from_reset, index.missing_finals, index.all_flags()):
        crc32 = zlib.crc32(x.tobytes(), crc32)
    for path in paths:
        columns, rows = (
            (table.steps, steps) if path[0] in table.steps else (table.runs, index.run_rows)
        )
        x = take(member(columns, path), rows)
        crc32 = zlib.crc32(ascii(x.tolist()).encode() if x.dtype.hasobject else x.tobytes(), crc32)
    return crc32
