"""Reading any format: as a stream of chunks, as a stream of checked batches, or whole."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import NOWHERE, Finding, Findings, Places, Remedy
from garage_batches.audit.values import OUT_OF_BOUNDS, Chunk, invalid_values
from garage_batches.batches.concatenate import join_all
from garage_batches.batches.runs import TrajectoryBatch, no_episodes, size_in_bytes
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import take_rows
from garage_batches.core.env_spec import EnvSpec, episode_limit, require_spec
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, StorageError, warn
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import RunIndex
from garage_batches.core.schema import trusted
from garage_batches.core.table import Table
from garage_batches.core.types import ActT, ObsT
from garage_batches.formats import minari
from garage_batches.formats.columns import row_bytes
from garage_batches.formats.errors import as_storage_error, check_interrupt, interruptible, refusal
from garage_batches.formats.mapping import Columns, check_columns
from garage_batches.formats.parts import FIELDS
from garage_batches.formats.registry import FORMATS, detect
from garage_batches.formats.repair import dropped_rows, repair
from garage_batches.formats.source import (
    CHUNK_BYTES,
    Ends,
    Format,
    Location,
    MissingFinal,
    Options,
    UnknownEnding,
)
from garage_batches.formats.spaces import fit, infer_spec
from garage_batches.store.metadata import SEEDS, check_metadata
from garage_batches.store.system import PathLike, resolve

OnInvalid = Literal["raise", "skip"]

_SKIP = Remedy("{} leaves out each such episode.", "on_invalid", "skip")
_BY_NAME = {field.name: field for field in FIELDS}
# About what a batch takes besides its arrays.
_BATCH_BYTES = 4096


def read(
    path: PathLike,
    *,
    format: str | None = None,
    env_spec: EnvSpec[ObsT, ActT] | None = None,
    max_episode_length: int | None = None,
    ends: Literal["terminals", "timeouts"] | None = None,
    on_invalid: Literal["raise", "skip"] = "raise",
    columns: Columns | None = None,
    missing_final: Literal["drop", "repeat"] | None = None,
    unknown_ending: Literal["cut", "terminated", "timeout"] | None = None,
    split: str | None = None,
) -> TrajectoryBatch[ObsT, ActT]:
    """Read a data set into memory. Each row dropped or reinterpreted is in a `DataWarning`.

    Nothing is unpickled, and nothing that a file names is imported, opened or downloaded.

    Args:
        path: A local file or folder, or the id of a local Minari data set.
        format: "minari", "d4rl", "d3rlpy", "imitation", "sb2", "parquet", or "dataset" for what
            `save` writes. By default it is detected from the contents.
        env_spec: Replaces the file's spaces, or those that its arrays suggest.
        max_episode_length: The time limit. Where a file does not say why episodes ended, those
            whose rows reach it time out and the others terminate.
        ends: "terminals" or "timeouts", to split a flat D4RL or d3rlpy file at that flag alone.
        on_invalid: "skip" leaves out an episode with NaN, a value outside its space or arrays of
            the wrong size, instead of refusing the file.
        columns: The file's columns for each field: a name, a list of names to stack into one
            vector, or a dict of those. `{"rewards": None}` says that there are none.
        missing_final: For a run with no final observation that did not terminate, "drop" drops the
            last row. "repeat" keeps it, repeats its observation, and marks the run. The default
            is "drop" for d4rl, d3rlpy, sb2 and parquet, and else "repeat".
        unknown_ending: "cut", "terminated" or "timeout", for the ends short of the time limit
            whose reason the file does not give.
        split: An RLDS split or a robomimic mask.

    Raises:
        StorageError: The file is missing, damaged or of no known format. If its contents are
            invalid, the error is a `BatchError` too.
    """
    with (
        interruptible(),
        Reader(
            path,
            format,
            env_spec,
            max_episode_length,
            ends,
            columns=columns,
            missing_final=missing_final,
            unknown_ending=unknown_ending,
            split=split,
        ) as reader,
    ):
        (batch,) = reader.batches(on_invalid, sys.maxsize // 2)
    reader.warn()
    return batch


class Reader:
    """An open data set, with the arguments of `read`. It can be passed over any number of times.

    Attributes:
        format: The name of its format.
        episodes: The number of stored episodes.
        metadata: Its provenance. The seeds are those of the stored episodes, until a pass of
            `batches` is over, and then those of the runs that it gave.
        findings: What the last pass has noticed so far.
        on_progress: Called with the number of stored episodes that the pass has read.
    """

    def __init__(
        self,
        path: PathLike,
        format: str | None = None,
        env_spec: EnvSpec | None = None,
        max_episode_length: int | None = None,
        ends: Ends | None = None,
        *,
        columns: Columns | None = None,
        missing_final: MissingFinal | None = None,
        unknown_ending: UnknownEnding | None = None,
        split: str | None = None,
    ) -> None:
        choose("format", format, None, *FORMATS)
        choose("ends", ends, None, "terminals", "timeouts")
        choose("missing_final", missing_final, None, "drop", "repeat")
        choose("unknown_ending", unknown_ending, None, "cut", "terminated", "timeout")
        check_columns(columns)
        if not isinstance(split, str | None):
            raise TypeError(f"split must be a name, such as 'train', not {split!r:.60}.")
        if env_spec is not None:
            require_spec(env_spec)
        limit = episode_limit(max_episode_length) or getattr(env_spec, "max_episode_length", None)
        options = Options(ends, limit, columns, missing_final, unknown_ending, split)
        self.path = _find(path)
        with contextlib.ExitStack() as stack:
            with as_storage_error(self.path):
                location = Location(self.path, stack)
                found = FORMATS[format] if format else detect(location)
                source = found.open(location, options)
                env_spec = env_spec or source.env_spec or infer_spec(source)
                if limit := limit or source.max_episode_length:
                    env_spec = attrs.evolve(env_spec, max_episode_length=limit)
                self.metadata = check_metadata(source.metadata)
            _check_options(options, found)
            self._stack = stack.pop_all()
        self.format, self.env_spec, self.episodes = found.name, env_spec, source.episodes
        self._source, self._format, self._options = source, found, options
        self._stored_metadata, self._lost_reward = self.metadata, 0.0
        self.findings = Findings()
        self.on_progress: Callable[[int], object] = lambda episodes: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Every run that has the right shapes, whatever its values."""
        self.findings, start = Findings(self._source.findings), np.zeros(3, np.int64)
        self._lost_reward = 0.0
        with as_storage_error(self.path):
            for part in self._source.parts():
                for finding in part.findings:
                    moved = attrs.evolve(finding, places=finding.places + start)
                    self.findings.add(self.with_remedy(moved))
                if all(finding.severity != "error" for finding in part.findings):
                    yield from self._chunks_of(part.table, part.origins + start, chunk_bytes)
                start[:2] += len(part.origins), part.rows

    def batches(
        self, on_invalid: OnInvalid, chunk_bytes: int = CHUNK_BYTES
    ) -> Iterator[TrajectoryBatch[Any, Any]]:
        """At least one checked batch. Each but the last is about `chunk_bytes` or more."""
        choose("on_invalid", on_invalid, "raise", "skip")
        waiting: list[Any] = []
        size, count = 0, 0
        with as_storage_error(self.path):
            for chunk, valid in self._checked(self.chunks(chunk_bytes), on_invalid):
                waiting.append(chunk.batch if valid.all() else chunk.batch[valid])
                if len(waiting[-1]):
                    size += size_in_bytes(waiting[-1]) + _BATCH_BYTES
                if size >= chunk_bytes // 2:
                    yield join_all(waiting)
                    waiting, size, count = [], 0, count + 1
            if size or not count:
                yield join_all(waiting or [no_episodes(self.env_spec).to_trajectories()])

    def with_remedy(self, finding: Finding) -> Finding:
        """A finding with the option that would mend it in this data set, if there is one."""
        return attrs.evolve(finding, remedy=self._source.remedies.get(finding.kind, finding.remedy))

    def warn(self, describe: Callable[[Finding], str] = str) -> None:
        """Warn of what the last pass dropped, reinterpreted or found out of bounds."""
        for finding in self.findings:
            message = f"{self.path}: {describe(finding)}"
            if finding.severity == "error":
                warn(f"{message} Each such episode is skipped.", DataWarning)
            elif finding.severity == "warning":
                warn(message, BoundsWarning if finding.kind == OUT_OF_BOUNDS else DataWarning)

    def _chunks_of(self, table: Table, origins: Places, chunk_bytes: int) -> Iterator[Chunk]:
        size = sum(row_bytes(x) for _, x in leaves(dict(table.steps)) if x is not None)
        for span in table.index.spans(chunk_bytes // max(size, 32)):
            check_interrupt()
            try:
                chunk = self._chunk(table.select(span), origins[span])
            except BatchError as error:
                where = origins[span], error.field, error.path
                self.findings.add(Finding("error", "shape", str(error), *where))
            else:
                yield chunk
            self.on_progress(int(origins[span, 0].max(initial=-1)) + 1)

    def _chunk(self, table: Table, origins: Places) -> Chunk:
        loaded = _loaded(table, self.env_spec)
        table, origins, findings, lost = repair(loaded, origins, self._options, self._format)
        self.findings.add(*findings)
        if lost:
            self._lost_reward += lost
            total, known = dropped_rows(self._lost_reward, origins), self.findings.by_key
            known[total.key] = attrs.evolve(known[total.key], message=total.message)
        return Chunk(trusted(TrajectoryBatch, self.env_spec, table.read()), origins)

    def _checked(
        self, chunks: Iterator[Chunk], on_invalid: OnInvalid
    ) -> Iterator[tuple[Chunk, NDArray[np.bool_]]]:
        """Each chunk, and which of its runs are valid. The seeds then follow those."""
        origins = [NOWHERE]
        for chunk in chunks:
            found = list(invalid_values(chunk))
            self.findings.add(*found)
            self._refuse_errors(on_invalid)
            valid = np.ones(len(chunk.origins), bool)
            for finding in found:
                if finding.severity == "error":
                    valid &= ~np.isin(chunk.origins[:, 0], finding.places[:, 0])
            origins.append(chunk.origins[valid])
            yield chunk, valid
        self._refuse_errors(on_invalid)
        if isinstance(seeds := self._stored_metadata.get(SEEDS), list):
            starts = np.concatenate(origins).tolist()
            seeds = [seeds[e] if e < len(seeds) and step == 0 else None for e, _, step in starts]
            self.metadata = check_metadata({**self._stored_metadata, SEEDS: seeds})

    def _refuse_errors(self, on_invalid: OnInvalid) -> None:
        for finding in self.findings if on_invalid == "raise" else ():
            if finding.severity == "error":
                raise refusal(attrs.evolve(finding, remedy=_SKIP))


def _check_options(options: Options, format: Format) -> None:
    for option in ("ends", "columns", "split"):
        if getattr(options, option) is not None and option not in format.options:
            *others, last = [name for name, f in FORMATS.items() if option in f.options] or ["no"]
            names = "flat " * (option == "ends") + f"{', '.join(others)} and " * bool(others) + last
            raise ValueError(f"{option} is for {names} files, not for {format.name}.")


def _find(path: PathLike) -> Path:
    """The file or folder at `path`, or else the local Minari data set of that id."""
    # The path stays as it was given, since the name of a link may tell the format.
    given = Path(path).expanduser()
    if os.path.exists(resolve(path)):
        return given
    if ".." not in given.parts and os.path.isdir(minari.home() / given / "data"):
        return minari.home() / given
    raise StorageError(f"{given} does not exist, and is not the id of a local Minari data set.")


def _loaded(table: Table, env_spec: EnvSpec) -> Table:
    """A table's runs in memory, with the nests and shapes of the spec."""

    def load(columns: Mapping[str, Nest], rows: Any) -> dict[str, Nest]:
        arrays = {}
        for name, nest in columns.items():
            if nest is not None:
                field, nest = _BY_NAME[name], map_leaves(_native, take_rows(nest, rows))
                specs = field.specs(env_spec)
                arrays[name] = nest if specs is None else fit(specs, nest, field.argument)
        return arrays

    index = table.index
    return Table(
        env_spec,
        RunIndex.end_to_end(index.lengths, index.endings, index.from_reset),
        load(table.steps, index.rows()),
        load(table.runs, index.run_rows),
    )


def _native(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
