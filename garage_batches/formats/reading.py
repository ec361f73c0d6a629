"""Reading any format: as a stream of chunks, as a stream of checked batches, or whole."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import attrs
import numpy as np

from garage_batches.audit.findings import (
    OUT_OF_BOUNDS,
    Chunk,
    Finding,
    Findings,
    misfits,
    origins_of,
)
from garage_batches.batches.concatenate import join_all
from garage_batches.batches.runs import TrajectoryBatch, no_episodes, size_in_bytes
from garage_batches.core.arguments import choose
from garage_batches.core.env_spec import EnvSpec, episode_limit, require_spec
from garage_batches.core.errors import BoundsWarning, DataWarning, warn
from garage_batches.formats.chunking import read_table
from garage_batches.formats.detecting import FORMATS, find, open_source
from garage_batches.formats.faults import blaming, refusal
from garage_batches.formats.fitting import infer_spec
from garage_batches.formats.table import CHUNK_BYTES, Ends, Options
from garage_batches.store.system import PathLike

OnInvalid = Literal["raise", "skip"]


def read(
    path: PathLike,
    *,
    format: str | None = None,
    env_spec: EnvSpec | None = None,
    max_episode_length: int | None = None,
    ends: Ends = None,
    on_invalid: OnInvalid = "raise",
) -> TrajectoryBatch[Any, Any, Any]:
    """Read a data set into memory. Each row dropped or reinterpreted is in a `DataWarning`.

    Nothing is unpickled, and nothing that a file names is imported, opened or downloaded.

    Args:
        path: A file, a folder, or the id of a local Minari data set.
        format: "minari", "d4rl", "d3rlpy", "imitation", "sb2", "parquet", or "dataset" for what
            `save` writes. By default the keys tell.
        env_spec: Replaces the file's spaces, or those that its arrays suggest.
        max_episode_length: The time limit. Where a file does not say why episodes ended, those
            whose rows reach it time out and the others terminate.
        ends: "terminals" or "timeouts", to split a flat D4RL or d3rlpy file at that flag alone.
        on_invalid: "skip" leaves out an episode with NaN, a value outside its space or arrays of
            the wrong size, instead of refusing the file.

    Raises:
        StorageError: The file is missing, damaged or of no known format. If its contents are
            invalid, the error is a `BatchError` too.
    """
    with Reader(path, format, env_spec, max_episode_length, ends) as reader:
        (batch,) = reader.batches(on_invalid, sys.maxsize // 2)
        reader.warn()
    return batch


class Reader:
    """An open data set, with the arguments of `read`. It can be passed over any number of times.

    Attributes:
        findings: What the last pass has noticed so far.
        episodes: The number of stored episodes, if that is known beforehand.
        on_progress: Called with the number of stored episodes that the pass has read.
    """

    def __init__(
        self,
        path: PathLike,
        format: str | None = None,
        env_spec: EnvSpec | None = None,
        max_episode_length: int | None = None,
        ends: Ends = None,
    ) -> None:
        choose("format", format, None, *FORMATS)
        choose("ends", ends, None, "terminals", "timeouts")
        if env_spec is not None:
            require_spec(env_spec)
        limit = episode_limit(max_episode_length) or getattr(env_spec, "max_episode_length", None)
        self.path = find(path)
        with contextlib.ExitStack() as stack:
            with blaming(self.path):
                self.format, source = open_source(self.path, format, Options(ends, limit), stack)
                env_spec = env_spec or source.env_spec or infer_spec(source)
                if limit := limit or source.max_episode_length:
                    env_spec = attrs.evolve(env_spec, max_episode_length=limit)
            if ends and self.format not in ("d4rl", "d3rlpy"):
                raise ValueError(f"ends is for flat D4RL and d3rlpy files, not for {self.format}.")
            self._stack = stack.pop_all()
        self.env_spec, self.episodes, self._tables = env_spec, source.episodes, source.tables
        self.findings = Findings()
        self.on_progress: Callable[[int], object] = lambda episodes: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Every run that has the right shapes, whatever its values."""
        self.findings, start = Findings(), np.zeros(3, np.int64)
        with blaming(self.path):
            for table in self._tables():
                offsets = table.file_offsets
                found = [attrs.evolve(f, places=f.places + start) for f in table.findings]
                self.findings.add(*found)
                if all(finding.severity != "error" for finding in found):
                    origins = origins_of(offsets) + start
                    for item in read_table(table, origins, self.env_spec, chunk_bytes):
                        if isinstance(item, Finding):
                            self.findings.add(item)
                        else:
                            yield item
                            self.on_progress(int(item.origins[:, 0].max(initial=start[0])) + 1)
                start[:2] += len(table.lengths), offsets[-1]

    def batches(
        self, on_invalid: OnInvalid, chunk_bytes: int = CHUNK_BYTES
    ) -> Iterator[TrajectoryBatch[Any, Any, Any]]:
        """At least one checked batch. Each but the last is about `chunk_bytes` or more."""
        choose("on_invalid", on_invalid, "raise", "skip")
        waiting: list[Any] = []
        size = 0
        with blaming(self.path):
            for chunk in self.chunks(chunk_bytes):
                batch = self._valid_runs(chunk, on_invalid)
                if len(batch) and size >= chunk_bytes // 2:
                    yield join_all(waiting)
                    waiting, size = [], 0
                waiting.append(batch)
                size += size_in_bytes(batch) + 4096 * bool(len(batch))
            self._refuse_errors(on_invalid)
            yield join_all(waiting or [no_episodes(self.env_spec).to_trajectories()])

    def warn(self) -> None:
        """Warn of what the last pass dropped, reinterpreted or found out of bounds."""
        for finding in self.findings:
            if finding.severity == "error":
                warn(f"{self.path}: {finding} Each such episode is skipped.", DataWarning)
            elif finding.severity == "warning":
                category = BoundsWarning if finding.kind == OUT_OF_BOUNDS else DataWarning
                warn(f"{self.path}: {finding}", category)

    def _valid_runs(self, chunk: Chunk, on_invalid: OnInvalid) -> Any:
        found = list(misfits(chunk))
        self.findings.add(*found)
        self._refuse_errors(on_invalid)
        if bad := [finding.places[:, 0] for finding in found if finding.severity == "error"]:
            return chunk.batch[~np.isin(chunk.origins[:, 0], np.concatenate(bad))]
        return chunk.batch

    def _refuse_errors(self, on_invalid: OnInvalid) -> None:
        for finding in self.findings if on_invalid == "raise" else ():
            if finding.severity == "error":
                raise refusal(finding, " on_invalid='skip' leaves out each such episode.")
