"""Saving a batch at once, or a data set bit by bit."""

import contextlib
import warnings
from typing import Any, Self

from garage_batches.batches.base import BatchBase
from garage_batches.batches.concatenate import join_all
from garage_batches.batches.constructor import on_host
from garage_batches.batches.runs import (
    EpisodeBatch,
    RunBatch,
    TrajectoryBatch,
    no_episodes,
    size_in_bytes,
    split_runs,
)
from garage_batches.core.arguments import type_of
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import DataWarning, StorageError
from garage_batches.store.layout import take_apart
from garage_batches.store.manifest import TYPES
from garage_batches.store.shards import write_shard
from garage_batches.store.system import PathLike
from garage_batches.store.transaction import Transaction

SHARD_BYTES = 1 << 27
# Each waiting batch costs some kilobytes of Python objects, however small its arrays are.
_MAX_WAITING = 1 << 15


def save(batch: BatchBase[Any, Any, Any], path: PathLike) -> None:
    """Store a batch of any type in the folder `path`, replacing the data that is stored there.

    Whatever happens during the call, the folder holds the old data or the new. Other files in it
    are left alone. Tensors are stored as numpy arrays.

    Raises:
        StorageError: The batch has object arrays, another writer has the folder, the folder has
            some other `manifest.json`, or the system refused a write.
    """
    cls = next((cls for cls in TYPES.values() if isinstance(batch, cls)), None)
    if cls is None:
        raise TypeError(f"save(batch, path) takes a batch first, not a {type_of(batch)}.")
    batch = on_host(batch)
    take_apart(batch)  # refuses objects before anything is touched
    parts = split_runs(batch, SHARD_BYTES) if isinstance(batch, RunBatch) else [batch]
    with contextlib.closing(Transaction(path, batch.env_spec, overwrite=True)) as transaction:
        transaction.add(cls, [write_shard(transaction.folder, part) for part in parts])
        transaction.commit()


class DatasetWriter:
    """Appends runs to a folder, which it creates or continues, in bounded memory.

    What was appended becomes visible and durable, in one step, at each `flush()` and at `close()`.
    Only one writer can have a folder at a time. `len` and `num_steps` count all the runs and steps
    so far, so a program that was killed can tell where to resume.

    Args:
        path: The folder.
        env_spec: The spec of every batch, and of the data that is there already.
        overwrite: Replace that data instead, at the first flush. An exception that leaves the
            `with` block then discards what was not flushed. Otherwise it is flushed.
        fill_missing: Accept batches whose info keys differ, as `concatenate` does.
        shard_bytes: About how much data goes into one shard. A run is never split.
    """

    def __init__(
        self,
        path: PathLike,
        env_spec: EnvSpec,
        *,
        overwrite: bool = False,
        fill_missing: bool = False,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        require_spec(env_spec)
        if not shard_bytes >= 1:
            raise ValueError(f"shard_bytes must be at least 1, but is {shard_bytes}.")
        self._transaction = Transaction(
            path, env_spec, overwrite=overwrite, fill_missing=fill_missing
        )
        self._overwrite, self._shard_bytes = overwrite, shard_bytes
        self._waiting: list[RunBatch] = []
        self._waiting_bytes = 0
        self._whole = True
        self._closed = False
        shards = self._transaction.shards
        self._runs, self._steps = (sum(s.rows[axis] for s in shards) for axis in ("run", "step"))
        self._changed = not shards
        if self._changed and not overwrite:
            try:
                self.flush()
            except BaseException:
                self._close(flush=False)
                raise

    def append(self, batch: RunBatch[Any, Any, Any]) -> None:
        """Add the runs of an `EpisodeBatch` or a `TrajectoryBatch`: all, or none if it raises.

        The folder holds episodes for as long as every batch in it was an `EpisodeBatch`.
        """
        self._check_open()
        if not isinstance(batch, RunBatch):
            raise TypeError(
                f"append() takes an EpisodeBatch or a TrajectoryBatch, not a {type_of(batch)}"
                ". A segment has to_trajectories(), and save() stores a batch of any type."
            )
        self._transaction.check_spec(batch.env_spec)
        if not len(batch):
            return
        runs = on_host(batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch)
        self._transaction.admit(take_apart(runs)[0])
        whole = isinstance(batch, EpisodeBatch)
        size = size_in_bytes(runs)
        if self._waiting_bytes + size > self._shard_bytes or len(self._waiting) >= _MAX_WAITING:
            self._write_waiting()
        if size > self._shard_bytes:
            self._write(split_runs(runs, self._shard_bytes), whole)
        else:
            self._whole &= whole
            self._waiting_bytes += size
            self._waiting.append(runs)
        self._runs, self._steps = self._runs + len(runs), self._steps + runs.num_steps
        self._changed = True

    def flush(self) -> None:
        """Commit what was appended. Each flush ends a shard. One that failed may be tried again."""
        self._check_open()
        if self._changed:
            self._write_waiting()
            if not self._transaction.shards:
                self._write([no_episodes(self._transaction.env_spec)], whole=True)
            self._transaction.commit()
            self._changed = False

    def close(self) -> None:
        """Flush, and let the next writer in. Closing again does nothing."""
        self._close(flush=True)

    @property
    def num_steps(self) -> int:
        """The number of steps so far, flushed or not."""
        return self._steps

    def __len__(self) -> int:
        return self._runs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(flush=error_type is None or not self._overwrite)

    def __del__(self) -> None:
        if getattr(self, "_changed", False) and not self._closed:
            lost = f"What it had not flushed is not in {self._transaction.folder}"
            warnings.warn(f"A DatasetWriter was never closed. {lost}.", DataWarning, stacklevel=2)

    def __reduce__(self) -> Any:
        raise TypeError("A DatasetWriter holds its folder's lock, and cannot be pickled or copied.")

    def _close(self, *, flush: bool) -> None:
        if not self._closed:
            try:
                if flush:
                    self.flush()
            finally:
                self._closed, self._waiting = True, []
                self._transaction.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(f"The writer of {self._transaction.folder} is closed.")

    def _write_waiting(self) -> None:
        if self._waiting:
            shard = write_shard(self._transaction.folder, join_all(self._waiting))
            # Emptied first, so that an interrupt between the two cannot list the runs twice.
            whole, self._whole, self._waiting, self._waiting_bytes = self._whole, True, [], 0
            self._transaction.add(EpisodeBatch if whole else TrajectoryBatch, [shard])

    def _write(self, parts: list[Any], whole: bool) -> None:
        shards = [write_shard(self._transaction.folder, part) for part in parts]
        self._transaction.add(EpisodeBatch if whole else TrajectoryBatch, shards)
