"""Reading a stored folder: all at once, or by memory map."""

import collections
import functools
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.core.arrays import Array, offsets_of, to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.ownership import freeze
from garage_batches.core.schema import schema
from garage_batches.store import system
from garage_batches.store.layout import conformed
from garage_batches.store.manifest import MANIFEST, is_stored, layouts_of, read_manifest
from garage_batches.store.mapping import MappedField, ShardAxis
from garage_batches.store.shards import check_sizes, checked, read_field, read_shards
from garage_batches.store.system import PathLike, failing_as, resolve
from garage_batches.store.transaction import require_runs

_FIELDS = {field.name: field for field in schema(TrajectoryBatch)}


def load(path: PathLike) -> Any:
    """Read a stored folder into memory, as a numpy batch of the type that was saved.

    Every checksum and every value is checked. Spaces come back as gymnasium's.

    Raises:
        StorageError: A file is missing or damaged, or a later release wrote the folder.
    """
    folder = resolve(path)
    pin = _pin_stored(folder)
    try:
        return read_shards(folder, *read_manifest(folder), warn=True)
    finally:
        pin.release()


def _pin_stored(folder: Path) -> system.Pin:
    with failing_as("read", folder):
        if system.exists(folder) and not (system.exists(folder / MANIFEST) or is_stored(folder)):
            raise StorageError(
                f"{folder} is not a folder with a {MANIFEST}. read() takes other libraries' "
                "formats, and garage-batches convert stores them."
            )
        return system.Pin(folder)


class Dataset:
    """Stored runs, memory-mapped: a source for the samplers that may be larger than memory.

    It shows the runs that were committed when it was opened, whatever writers do later. `len`,
    indexing and iteration count runs and give batches, as on a run batch. It pickles by path.

    Opening checks the manifest and the size of every file. Indexing also checks the values that
    it reads. Iteration, `iter_shards()` and `verify()` check checksums too. Samplers check neither.
    """

    def __init__(self, path: PathLike) -> None:
        self._folder = resolve(path)
        self._pin = _pin_stored(self._folder)
        self._mapped: dict[str, MappedField] = {}
        try:
            manifest = read_manifest(self._folder)
            require_runs(self._folder, manifest)
            check_sizes(self._folder, manifest.shards)
        except BaseException:
            self.close()
            raise
        self._cls, self._env_spec, self._shards = manifest

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self._folder

    @property
    def env_spec(self) -> EnvSpec:
        """The spec that every run fits."""
        return self._env_spec

    @property
    def num_steps(self) -> int:
        """The number of steps."""
        return int(self._axes["step"].starts[-1])

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of steps in each run."""
        return np.diff(self._offsets)

    @functools.cached_property
    def total_rewards(self) -> NDArray[np.float64]:
        """The undiscounted sum of each run's rewards. Only the rewards are read, shard by shard."""
        self._check_open()
        totals, runs = np.empty(len(self)), self._axes["run"].starts
        for shard, (start, stop) in zip(self._shards, itertools.pairwise(runs), strict=True):
            rewards = read_field(self.path, [shard], _FIELDS["rewards"])
            firsts = self._offsets[start:stop] - self._offsets[start]
            totals[start:stop] = np.add.reduceat(rewards, firsts, dtype=np.float64)
        freeze(totals)
        return totals

    def __len__(self) -> int:
        return int(self._axes["run"].starts[-1])

    def __getitem__(self, key: Any) -> RunBatch:
        """Copy runs into a batch, chosen by integer, slice, indices or mask."""
        runs = indexing.resolve(key, len(self))
        runs = np.arange(runs.start, runs.stop) if isinstance(runs, slice) else to_host(runs)
        rows = {"run": runs, "step": indexing.expand(runs, self._offsets)}
        arguments = {f.argument: self._read_rows(f.name, rows[f.axis]) for f in schema(self._cls)}
        batch: RunBatch = checked(self.path, self._cls, arguments | {"env_spec": self.env_spec}, [])
        return batch

    def __iter__(self) -> Iterator[RunBatch]:
        return (run for shard in self.iter_shards() for run in shard)

    def iter_shards(self) -> Iterator[RunBatch]:
        """Each shard as a batch, in order and fully checked. Only one is read at a time.

        All have the same info keys and dtypes, which are those that `load` gives.
        """
        layouts = layouts_of(self._shards)
        for shard in self._shards:
            self._check_open()
            yield conformed(read_shards(self.path, self._cls, self.env_spec, [shard]), layouts)

    def verify(self) -> None:
        """Check every checksum and every value, one shard at a time, or raise a StorageError."""
        collections.deque(self.iter_shards(), maxlen=0)

    def close(self) -> None:
        """Release the maps, and let writers delete replaced shards. Batches stay valid."""
        self._mapped = {}
        self._pin.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = f"{self._cls._unit}s={len(self)}, steps={self.num_steps}"
        return f"Dataset({str(self.path)!r}, {sizes}, shards={len(self._shards)})"

    def __getstate__(self) -> tuple[str, Any, int, int]:
        names = "".join(shard.name for shard in self._shards)
        return str(self.path), self._cls, len(self._shards), zlib.crc32(names.encode())

    def __setstate__(self, state: tuple[str, Any, int, int]) -> None:
        path, cls, count, _ = state
        Dataset.__init__(self, path)
        self._cls, self._shards = cls, self._shards[:count]  # without what was appended since
        if self.__getstate__() != state:
            self.close()
            raise StorageError(f"{path} was replaced after this Dataset was opened. Open it again.")

    def _check_open(self) -> None:
        if not self._pin.release.alive:
            raise StorageError(f"This Dataset of {self.path} is closed.")

    @functools.cached_property
    def _axes(self) -> dict[str, ShardAxis]:
        return {axis: ShardAxis(self._shards, axis) for axis in ("run", "step")}

    @functools.cached_property
    def _offsets(self) -> NDArray[np.int64]:
        self._check_open()
        parts = []
        for shard in self._shards:
            parts.append(read_field(self.path, [shard], _FIELDS["lengths"]).astype(np.int64))
            lengths, steps = parts[-1], shard.rows["step"]
            if lengths.sum() != steps or ((lengths < 1) | (lengths > steps)).any():
                message = f"its lengths are not positive numbers that sum to its {steps} steps"
                raise StorageError(f"{self.path / shard.name} is damaged: {message}.")
        offsets: NDArray[np.int64] = freeze(offsets_of(np.concatenate(parts)))
        return offsets

    def _read_rows(self, name: str, rows: Array) -> Nest:
        if (mapped := self._mapped.get(name)) is None:
            self._check_open()
            field = _FIELDS[name]
            mapped = MappedField(
                self.path, self.env_spec, self._shards, field, self._axes[field.axis]
            )
            self._mapped[name] = mapped
        return mapped.take(rows if type(rows) is np.ndarray else to_host(rows))
