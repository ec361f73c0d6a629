"""A stored folder of runs, open for reading: its layout, its run index and its columns."""

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from garage_batches.batches.open_table import OpenTable
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import RowType, filled
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import RunIndex, endings_of
from garage_batches.core.schema import Field, schema
from garage_batches.core.step_type import FIRST, TIMEOUT
from garage_batches.core.table import Table, missing_finals
from garage_batches.core.unknown import FLAGS_FIELD
from garage_batches.files import locks
from garage_batches.files.errors import failing_as
from garage_batches.files.paths import PathLike, exists, is_url, locate
from garage_batches.files.remote.ranges import forget_fetched
from garage_batches.files.remote.urls import afresh
from garage_batches.store.access import ShardAxis
from garage_batches.store.columns import RecordColumn, StoredColumn, has_codec
from garage_batches.store.exactness import made_joinable
from garage_batches.store.files import Fields, union_of
from garage_batches.store.manifest import (
    MANIFEST,
    file_sets,
    is_stored,
    read_manifest,
    require_runs,
)
from garage_batches.store.shards import (
    check_sizes,
    read_array,
    read_shards,
    read_widened,
    unread_fields,
)


def pin_stored(folder: Path) -> locks.Pin:
    """Keep writers from deleting a folder's shards. What is not in our format is refused."""
    with failing_as("read", folder):
        if exists(folder) and not (exists(folder / MANIFEST) or is_stored(folder)):
            raise StorageError(
                f"{folder} is not a folder with a {MANIFEST}. read() and Dataset take other "
                "libraries' formats, and garage-batches convert stores them."
            )
        return locks.Pin(folder)


class StoredFolder(OpenTable):
    """The runs that a folder's manifest lists now, or those in its first `count` shards.

    Only the manifest and the sizes of the files are read at first. The shards stay on disk until
    it is closed or collected.
    """

    path: Path
    keeps_pages = True

    def __init__(self, path: PathLike, count: int | None = None) -> None:
        self.path = locate(path)
        self._pin = pin_stored(self.path)
        try:
            manifest = read_manifest(self.path)
            require_runs(self.path, manifest)
            check_sizes(self.path, manifest.shards)
        except BaseException:
            self._pin.release()
            raise
        self.batch_type, self.env_spec = manifest.cls, manifest.env_spec
        self.shards, self.metadata = manifest.shards[:count], manifest.metadata
        self.rows = {axis: sum(s.rows[axis] for s in self.shards) for axis in ("step", "run")}

    @functools.cached_property
    def layout(self) -> Fields:
        """The union of the shards' layouts. Values are read only where a cast might change them."""
        first, *others = file_sets(self.shards)
        if not others:
            return union_of([first.layout], self.env_spec)
        self.check_open()
        parts = [unread_fields(self.path, shard) for shard in self.shards]
        return union_of(
            made_joinable(parts, lambda x, dtype: RowType(dtype, x.shape[1:])), self.env_spec
        )

    @functools.cached_property
    def lengths(self) -> Rows:
        """The number of steps in each run."""
        self.check_open()
        alike = itertools.groupby(self.shards, lambda shard: shard.files.nests["lengths"])
        parts = [read_array(self.path, list(shards), "run", file) for file, shards in alike]
        every, start = np.concatenate(parts, dtype=np.int64, casting="unsafe"), 0
        for shard in self.shards:
            lengths, steps = every[start : (start := start + shard.rows["run"])], shard.rows["step"]
            if lengths.sum() != steps or ((lengths < 1) | (lengths > steps)).any():
                message = f"its lengths are not positive numbers that sum to its {steps} steps"
                raise StorageError(f"{self.path / shard.name} is damaged: {message}.")
        return every

    @functools.cached_property
    def lengths_dtype(self) -> np.dtype[Any]:
        """The dtype that holds the lengths of every shard."""
        return self.layout["lengths"].dtype  # type: ignore[no-any-return]

    def table(self) -> Table:
        """The runs, in columns that check what they read."""
        return self._table

    @functools.cached_property
    def _table(self) -> Table:
        self.check_open()
        columns: dict[str, dict[str, Nest]] = {}
        for axis in self.rows:
            shards = ShardAxis(self.path, self.shards, axis)
            fields = [f for f in schema(TrajectoryBatch) if f.axis == axis and f.name != "lengths"]
            columns[axis] = {field.name: self._columns(shards, field) for field in fields}
        steps, runs = columns["step"], columns["run"]
        last_types = steps["step_types"].take(self.lengths.cumsum() - 1)
        if ((last_types < FIRST) | (last_types > TIMEOUT)).any():
            raise StorageError(f"{self.path} is damaged: its step_types are not all from 0 to 3.")
        flags = runs.pop(FLAGS_FIELD)
        index = RunIndex.end_to_end(
            self.lengths,
            endings_of(last_types),
            runs.pop("from_reset").take(slice(None)),
            missing_finals(runs["episode_infos_by_episode"]),
            None if flags is None else flags.take(slice(None)),
        )
        return Table(self.env_spec, index, steps, runs)

    def batches(self) -> Iterator[Any]:
        """The runs of each shard in turn, fully checked and in `layout`."""
        for shard in self.shards:
            self.check_open()
            yield from read_widened(self.path, self.batch_type, self.env_spec, self.layout, shard)

    def verify(self) -> None:
        """Check each shard as it is stored. That their layouts join is a check of the manifest."""
        forget_fetched(self.path)
        for shard in self.shards:
            self.check_open()
            read_shards(self.path, self.batch_type, self.env_spec, [shard])

    def forget_checks(self) -> None:
        """Have every block checked again when it is next read."""
        forget_fetched(self.path)
        for _, column in leaves({**self._table.steps, **self._table.runs}):
            if column is not None:
                column.forget_checks()

    def release(self) -> None:
        """Let go of the pages that its columns have mapped."""
        table = vars(self).get("_table")
        for _, column in leaves({**table.steps, **table.runs} if table else {}):
            if column is not None:
                column.release()

    def close(self) -> None:
        """Release the maps, and let writers delete replaced shards."""
        self._pin.release()
        vars(self).pop("_table", None)

    def __reduce__(self) -> tuple[Any, ...]:
        path = afresh(self.path) if is_url(self.path) else str(self.path)
        return reopen, (path, self.batch_type, len(self.shards), self._identity())

    def _identity(self) -> int:
        return zlib.crc32("".join(shard.name for shard in self.shards).encode())

    def check_open(self) -> None:
        """Refuse to read once the shards may be gone."""
        if not self._pin.release.alive:
            raise StorageError(f"This Dataset of {self.path} is closed.")

    def _columns(self, axis: ShardAxis, field: Field) -> Nest:
        if (layout := self.layout[field.name]) is None:
            return None
        absent = {} if field.holds == "infos" else field.default
        sets = file_sets(self.shards)
        number = {files: index for index, files in enumerate(sets)}
        numbers = [number[shard.files] for shard in self.shards]

        def column(row_type: RowType, *sources: Any) -> Column:
            kind = RecordColumn if any(map(has_codec, sources)) else StoredColumn
            return kind(axis, row_type, [sources[number] for number in numbers])

        nests = [filled(files.nests.get(field.name, absent), layout) for files in sets]
        return map_leaves(column, layout, *nests)


def reopen(path: PathLike, batch_type: type, count: int, identity: int) -> StoredFolder:
    """A pickled folder as it was, without the runs that were appended since."""
    folder = StoredFolder(path, count)
    folder.batch_type = batch_type
    if (len(folder.shards), folder._identity()) != (count, identity):
        folder.close()
        raise StorageError(f"{path} was replaced after this Dataset was opened. Open it again.")
    return folder


def load(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Literal[False] | None = None,
) -> EpisodeBatch | TrajectoryBatch | TimeStepBatch | SegmentBatch:
    """Read a stored folder into memory, as a numpy batch of the type that was saved.

    Every checksum and every value is checked. Spaces come back as gymnasium's.

    Args:
        path: The folder, or its URL.
        storage_options: For a URL, the arguments of its fsspec file system.
        cache: For a URL, as for `Dataset`.

    Raises:
        StorageError: A file is missing or damaged, or a later release wrote the folder.
    """
    folder = locate(path, storage_options, cache)
    pin = pin_stored(folder)
    try:
        cls, env_spec, shards, _, unknown = read_manifest(folder)
        batch: Any = read_shards(folder, cls, env_spec, shards, warn=True, unknown=unknown)
        return batch  # type: ignore[no-any-return]
    finally:
        pin.release()
