"""Adding runs to a folder in our own format, for a `DatasetWriter`."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.collect.background import Sink
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import RowType
from garage_batches.core.nest import member
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import TERMINAL
from garage_batches.datasets.destination import begin
from garage_batches.files.paths import PathLike, is_url
from garage_batches.store.compression import Compression, codecs_for
from garage_batches.store.draft import Draft
from garage_batches.store.metadata import Metadata
from garage_batches.store.parts import Part, group
from garage_batches.store.shards import Shard, write_shard
from garage_batches.store.spooled import SpooledFrames
from garage_batches.tables.appender import Appender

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


class ShardAppender(Appender):
    """Gathers runs into shards, and commits those. The arguments are `DatasetWriter`'s."""

    def __init__(
        self,
        path: PathLike,
        env_spec: EnvSpec,
        compression: Compression,
        metadata: Metadata,
        *,
        overwrite: bool,
        fill_missing: bool,
        shard_bytes: int,
    ) -> None:
        self._fill_missing, self._shard_bytes = fill_missing, shard_bytes
        self._codecs = codecs_for(compression, env_spec)
        self._transaction = begin(path, env_spec, overwrite=overwrite)
        try:
            self.folder, start = self._transaction.folder, self._transaction.start
            runs, steps = (sum(s.rows[axis] for s in start.shards) for axis in ("run", "step"))
            self._accepted = _Accepted(start, runs, steps, [])
            self._committed = self._accepted if self._transaction.continues else None
            if metadata or overwrite:
                self._accepted = self._accepted._replace(draft=start.describe(metadata))
            if not overwrite:
                self.flush()  # a new folder can be read at once
        except BaseException:
            self._transaction.close()
            raise

    @property
    def counts(self) -> tuple[int, int]:
        """The runs and the steps so far."""
        return self._accepted.runs, self._accepted.steps

    @property
    def is_flushed(self) -> bool:
        """Whether all of them are committed."""
        return self._accepted is self._committed

    @property
    def would_replace(self) -> bool:
        """Whether the next flush replaces the data that was there."""
        return self._committed is None and self._accepted.draft.replaces_buffer is not None

    def sink(self, path: KeyPath, leaf: Leaf) -> Sink:
        """Frames wait on the folder's disk, if it has one, as their records will have them."""
        row_type = RowType(leaf.dtype, leaf.shape)
        folder = None if is_url(self.folder) else self.folder
        return SpooledFrames(folder, row_type, member(self._codecs, path))

    def append(self, batch: RunBatch[Any, Any, Any], *, recorded: bool = False) -> None:
        """A recorded episode leaves a folder of episodes one, but does not begin one."""
        draft, cls = self._accepted.draft, type(batch)
        draft.check_spec(batch.env_spec)
        if len(batch):
            if recorded and draft.layout and batch.step_types[-1] >= TERMINAL:
                is_whole = len(batch) == 1 and batch._table.index.from_reset[0]
                cls = EpisodeBatch if is_whole else cls
            part = Part.of(batch)._replace(codecs=self._codecs)
            self.accept(cls, part, fill_missing=recorded or self._fill_missing)

    def accept(self, cls: type, part: Part, *, fill_missing: bool = False) -> None:
        """Add the runs of a batch of the type `cls`: all, or none if it raises."""
        # Equal sets of files are kept once, as each takes more memory than a small batch.
        part = part._replace(files=self._accepted.draft.admitted.get(part.files, part.files))
        size = part.size
        full = self._accepted.waiting_bytes + size > self._shard_bytes
        if full or self._accepted.waiting >= _MAX_WAITING:
            self._write_waiting()
        draft, runs, steps, parts, waiting, waiting_bytes = self._accepted
        cls = EpisodeBatch if issubclass(cls, EpisodeBatch) else TrajectoryBatch
        draft = draft.admit(cls, part.batch.env_spec, part.files, fill_missing=fill_missing)
        draft = draft.check_values([part], itertools.islice(parts, waiting))
        runs, steps = runs + len(part.batch), steps + part.batch.num_steps
        if size > self._shard_bytes:
            draft = draft.add(write_shards(draft.folder, [part], self._shard_bytes))
        else:
            parts[waiting:] = [part]
            waiting, waiting_bytes = waiting + 1, waiting_bytes + size
        self._accepted = _Accepted(draft, runs, steps, parts, waiting, waiting_bytes)

    def flush(self) -> None:
        """Commit. That ends a shard."""
        if not self.is_flushed:
            self._write_waiting()
            self._transaction.commit(self._accepted.draft)
            self._committed = self._accepted

    def suspend(self) -> None:
        """Keep the shards that are not committed."""
        self._transaction.suspend()

    def resume(self) -> None:
        """Refuse if another writer has had the folder since."""
        self._transaction.resume(self._accepted.draft.shards)

    def close(self) -> None:
        """Delete the shards that are not committed."""
        self._accepted.parts.clear()
        self._transaction.close()

    def _write_waiting(self) -> None:
        draft, runs, steps, parts, waiting, _ = self._accepted
        if waiting:
            shards = write_shards(draft.folder, parts[:waiting], self._shard_bytes)
            self._accepted = _Accepted(draft.add(shards), runs, steps, [])
