"""Reading a stored folder: all at once, or by memory map."""

import functools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arrays import offsets_of, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.core.ownership import freeze
from garage_batches.core.table import RunSource, Table
from garage_batches.core.types import ActT, Index, ObsT
from garage_batches.store.folder import StoredFolder, pin_stored
from garage_batches.store.manifest import read_manifest
from garage_batches.store.shards import checked, read_shards
from garage_batches.store.system import PathLike, resolve


def load(path: PathLike) -> EpisodeBatch | TrajectoryBatch | TimeStepBatch | SegmentBatch:
    """Read a stored folder into memory, as a numpy batch of the type that was saved.

    Every checksum and every value is checked. Spaces come back as gymnasium's.

    Raises:
        StorageError: A file is missing or damaged, or a later release wrote the folder.
    """
    folder = resolve(path)
    pin = pin_stored(folder)
    try:
        return read_shards(folder, *read_manifest(folder), warn=True)  # type: ignore[no-any-return]
    finally:
        pin.release()


class Dataset(RunSource[ObsT, ActT, NDArray[Any]]):
    """Stored runs, memory-mapped: a source for the samplers that may be larger than memory.

    It shows the runs that were committed when it was opened, whatever writers do later. `len`,
    indexing and iteration count runs and give batches, as on a run batch. It pickles by path, and
    threads may share it.

    Opening checks the manifest and the size of every file. Indexing also checks the values that
    it reads. Iteration, `iter_shards()` and `verify()` check checksums too. Samplers check neither.
    """

    def __init__(self, path: PathLike) -> None:
        self._folder = StoredFolder(path)

    @functools.cached_property
    def _table(self) -> Table:
        return self._folder.table()

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self._folder.path

    @property
    def env_spec(self) -> EnvSpec[ObsT, ActT]:
        """The spec that every run fits."""
        return self._folder.env_spec

    @property
    def num_steps(self) -> int:
        """The number of steps."""
        return self._folder.rows["step"]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of steps in each run."""
        return self._folder.lengths.copy()

    @functools.cached_property
    def total_rewards(self) -> NDArray[np.float64]:
        """The undiscounted sum of each run's rewards. Only the rewards are read, shard by shard."""
        totals, start = np.empty(len(self)), 0
        for shard in self._folder.shards:
            runs = slice(start, start := start + shard.rows["run"])
            rewards, offsets = (
                self._folder.read(shard, "rewards"),
                offsets_of(self._folder.lengths[runs]),
            )
            totals[runs] = np.add.reduceat(rewards, offsets[:-1], dtype=np.float64)
        freeze(totals)
        return totals

    def __len__(self) -> int:
        return self._folder.rows["run"]

    def __getitem__(self, key: Index) -> RunBatch[ObsT, ActT]:
        """Copy runs into a batch, chosen by integer, slice, indices or mask."""
        runs = indexing.resolve(key, len(self))
        fields = self._table.select(runs if isinstance(runs, slice) else to_host(runs)).read()
        fields["lengths"] = self._folder.layout["lengths"].cast(fields["lengths"])
        batch: RunBatch[ObsT, ActT] = checked(
            self.path, self._folder.cls, self.env_spec, fields, []
        )
        return batch

    def __iter__(self) -> Iterator[RunBatch[ObsT, ActT]]:
        return (run for shard in self.iter_shards() for run in shard)

    def iter_shards(self) -> Iterator[RunBatch[ObsT, ActT]]:
        """Each shard as a batch, in order and fully checked. Only one is read at a time.

        All have the same info keys and dtypes, which are those that `load` gives. A shard that
        this would make more than twice as large comes in several batches.
        """
        return self._folder.batches()

    def verify(self) -> None:
        """Check every checksum and every value, one shard at a time, or raise a StorageError."""
        self._folder.verify()

    def close(self) -> None:
        """Release the maps, and let writers delete replaced shards. Batches stay valid."""
        self._folder.close()
        vars(self).pop("_table", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = f"{self._folder.cls._unit}s={len(self)}, steps={self.num_steps}"
        return f"Dataset({str(self.path)!r}, {sizes}, shards={len(self._folder.shards)})"

    def __getstate__(self) -> tuple[str, type, int, int]:
        names = [shard.name for shard in self._folder.shards]
        return str(self.path), self._folder.cls, len(names), zlib.crc32("".join(names).encode())

    def __setstate__(self, state: tuple[str, type, int, int]) -> None:
        path, cls, count, _ = state
        self._folder = StoredFolder(path, count)  # without what was appended since
        self._folder.cls = cls
        if self.__getstate__() != state:
            self.close()
            raise StorageError(f"{path} was replaced after this Dataset was opened. Open it again.")
