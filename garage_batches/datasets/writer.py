"""Writing a data set bit by bit."""

import itertools
import os
import threading
import warnings
import weakref
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from garage_batches.batches.constructor import on_host
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import DataWarning, StorageError
from garage_batches.core.sealed import Sealed
from garage_batches.datasets.destination import begin
from garage_batches.files.paths import PathLike
from garage_batches.store.codecs import Compression, codecs_for
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.store.parts import Part, group
from garage_batches.store.shards import Shard, write_shard
from garage_batches.store.transaction import Draft, Transaction

SHARD_BYTES = 1 << 27
# Each waiting batch costs some kilobytes of Python objects, however small its arrays are.
_MAX_WAITING = 1 << 15


def write_shards(folder: Path, parts: list[Part], shard_bytes: float) -> list[Shard]:
    """Write parts durably, in as few shards of about that size as keep their values."""
    return [
        write_shard(folder, members, members[0].codecs) for members in group(parts, shard_bytes)
    ]


class _Accepted(NamedTuple):
    """All that a writer has accepted. It is replaced in one assignment, which no interrupt tears.

    Attributes:
        draft: What is in shards.
        runs: The number of runs, in shards or not.
        steps: Likewise.
        parts: The first `waiting` of these are not in shards yet. Any more were never accepted.
        waiting: Their number.
        waiting_bytes: Their size.
    """

    draft: Draft
    runs: int
    steps: int
    parts: list[Part]
    waiting: int = 0
    waiting_bytes: int = 0


class DatasetWriter(Sealed):
    """Appends runs to a folder, which it creates or continues, in bounded memory.

    What was appended becomes visible and durable, in one step, at each `flush()` and at `close()`.
    A writer that is dropped, or is still open when the program ends, closes itself.
    Only one writer can have a folder at a time. `len` and `num_steps` count all the runs and steps
    so far, so a program that was killed can tell where to resume.

    Args:
        path: The folder.
        env_spec: The spec of every batch, and of the data that is there already.
        compression: As for `save`. It applies to what this writer appends.
        metadata: Strict JSON. Its entries are added to the folder's, or replace them.
        overwrite: Replace that data instead, at the first flush. An exception that leaves the
            `with` block then discards what was not flushed. Otherwise it is flushed. Dropping the
            writer before its first flush does not replace data either.
        fill_missing: Accept batches whose info keys differ, as `concatenate` does.
        shard_bytes: About how much data goes into one shard, before compression. A run is never
            split.
    """

    def __init__(
        self,
        path: PathLike,
        env_spec: EnvSpec,
        *,
        compression: Compression = None,
        metadata: Metadata | None = None,
        overwrite: bool = False,
        fill_missing: bool = False,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        require_spec(env_spec)
        if not shard_bytes >= 1:
            raise ValueError(f"shard_bytes must be at least 1, but is {shard_bytes}.")
        self._overwrite, self._fill_missing = overwrite, fill_missing
        self._shard_bytes = shard_bytes
        self._codecs, metadata = codecs_for(compression, env_spec), check_metadata(metadata)
        self._transaction = begin(path, env_spec, overwrite=overwrite)
        start = self._transaction.start
        runs, steps = (sum(s.rows[axis] for s in start.shards) for axis in ("run", "step"))
        self._accepted = _Accepted(start, runs, steps, [])
        self._committed = self._accepted if self._transaction.continues else None
        self._user, self._entered = (os.getpid(), threading.current_thread()), False
        self._closed = self._failed = False
        # For the end of the program, when `__del__` comes too late to write anything. Holding the
        # transaction keeps the collector from closing the lock before `__del__` has flushed.
        weakref.finalize(self, _at_exit, weakref.ref(self), self._transaction)
        try:
            if metadata or overwrite:
                self._accepted = self._accepted._replace(draft=start.describe(metadata))
            if not overwrite:
                self.flush()  # a new folder can be read at once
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
        self._accepted.draft.check_spec(batch.env_spec)
        if len(batch):
            self._accept(type(batch), Part.of(on_host(batch))._replace(codecs=self._codecs))

    def _accept(self, cls: type, part: Part) -> None:
        self._user = self._user[0], threading.current_thread()
        # Equal sets of files are kept once, as each takes more memory than a small batch.
        part = part._replace(files=self._accepted.draft.admitted.get(part.files, part.files))
        size = part.size
        full = self._accepted.waiting_bytes + size > self._shard_bytes
        if full or self._accepted.waiting >= _MAX_WAITING:
            self._write_waiting()
        draft, runs, steps, parts, waiting, waiting_bytes = self._accepted
        cls = EpisodeBatch if issubclass(cls, EpisodeBatch) else TrajectoryBatch
        draft = draft.admit(cls, part.batch.env_spec, part.files, fill_missing=self._fill_missing)
        draft = draft.check_values([part], itertools.islice(parts, waiting))
        runs, steps = runs + len(part.batch), steps + part.batch.num_steps
        if size > self._shard_bytes:
            draft = draft.add(write_shards(draft.folder, [part], self._shard_bytes))
        else:
            parts[waiting:] = [part]
            waiting, waiting_bytes = waiting + 1, waiting_bytes + size
        self._accepted = _Accepted(draft, runs, steps, parts, waiting, waiting_bytes)

    def flush(self) -> None:
        """Commit what was appended. Each flush ends a shard. One that failed may be tried again."""
        self._check_open()
        if self._accepted is not self._committed:
            self._write_waiting()
            self._transaction.commit(self._accepted.draft)
            self._committed = self._accepted

    def close(self) -> None:
        """Flush, and let the next writer in. A first Ctrl-C is raised only once that is done.

        Closing again finishes whatever an interrupt left undone. After a failure, such as a full
        disk, it tries again, if no other writer has had the folder since.
        """
        self._close(flush=True)

    @property
    def num_steps(self) -> int:
        """The number of steps so far, flushed or not."""
        return self._accepted.steps

    def __len__(self) -> int:
        return self._accepted.runs

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(flush=error_type is None or not self._overwrite)

    def __del__(self) -> None:
        if getattr(self, "_failed", False):
            self._close(flush=False)  # which deletes the shards that were not committed
        if not getattr(self, "_closed", True):
            self._abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DatasetWriter holds its folder's lock, and cannot be pickled or copied.")

    def _abandon(self) -> None:
        """Close a writer that nobody will. In a forked process it is still the parent's."""
        if self._closed or self._user[0] != os.getpid():
            return
        # An error may have ended the work early, and a part must not replace the whole.
        is_first = self._overwrite and self._committed is None
        replaces = is_first and self._accepted.draft.replaces_buffer is not None
        keeps = not (replaces or (self._overwrite and self._entered))
        self._close(flush=keeps)
        if not keeps and self._accepted.runs and self._accepted is not self._committed:
            warnings.warn(
                f"A DatasetWriter with overwrite=True was never closed, so "
                f"{self._transaction.folder} stays as it was when it was last flushed or saved.",
                DataWarning,
                stacklevel=3,
            )

    def _close(self, *, flush: bool) -> None:
        try:
            self._finish(flush)
        except Exception:
            if not self._closed:  # the flush failed, and what it was to store is kept
                self._closed = self._failed = True
                self._transaction.suspend()
            if flush or not self._failed:
                raise
        except BaseException:
            self._finish(flush)  # an interrupted write is taken up again
            raise

    def _finish(self, flush: bool) -> None:
        if self._failed:
            self._transaction.resume(self._accepted.draft.shards)
            self._closed = self._failed = False
        if flush and not self._closed:
            self.flush()
        self._closed = True
        self._accepted.parts.clear()
        self._transaction.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError(f"The writer of {self._transaction.folder} is closed.")

    def _write_waiting(self) -> None:
        draft, runs, steps, parts, waiting, _ = self._accepted
        if waiting:
            shards = write_shards(draft.folder, parts[:waiting], self._shard_bytes)
            self._accepted = _Accepted(draft.add(shards), runs, steps, [])


def _at_exit(reference: "weakref.ref[DatasetWriter]", transaction: Transaction) -> None:
    """A daemon thread that is still running may be in the middle of a call."""
    if (writer := reference()) is not None:
        thread = writer._user[1]
        if thread is threading.current_thread() or not thread.is_alive():
            writer._abandon()
