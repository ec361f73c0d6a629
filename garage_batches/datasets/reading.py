"""Reading any format: as a stream of chunks, as a stream of checked batches, or whole."""

import contextlib
import itertools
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
from garage_batches.core.columns import Column, is_encoded, row_bytes
from garage_batches.core.env_spec import EnvSpec, episode_limit, require_spec
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, StorageError, warn
from garage_batches.core.images import is_image
from garage_batches.core.nest import EMPTY, leaves
from garage_batches.core.table import Table
from garage_batches.core.types import ActT, ObsT
from garage_batches.core.unknown import ENDINGS
from garage_batches.datasets.loading import Loader
from garage_batches.datasets.repair import dropped_rows, repair
from garage_batches.files.containers.memory import DataFrame, is_data
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import PathLike, exists, is_folder, resolve
from garage_batches.formats import minari
from garage_batches.formats.registry import FORMATS, detect
from garage_batches.store.metadata import SEEDS, check_metadata
from garage_batches.tables.errors import check_interrupt, interruptible, refusal
from garage_batches.tables.mapping import Columns, check_columns
from garage_batches.tables.parts import Pairing
from garage_batches.tables.source import (
    CHUNK_BYTES,
    Ends,
    Format,
    Location,
    MissingFinal,
    Options,
    UnknownEnding,
)
from garage_batches.tables.spaces import infer_spec

OnInvalid = Literal["raise", "skip"]

HELD_BYTES = 1 << 28
"""A `Dataset` holds a column in memory unless it is larger than this, or is of images."""

_SKIP = Remedy("{} leaves out each such episode.", "on_invalid", "skip")
_OPEN_REST = Remedy("{} opens the rest.", "on_invalid", "skip")
# About what a batch takes besides its arrays.
_BATCH_BYTES = 4096


def read(
    path: PathLike | Mapping[str, object] | DataFrame,
    *,
    format: str | None = None,
    env_spec: EnvSpec[ObsT, ActT] | None = None,
    max_episode_length: int | None = None,
    ends: Literal["terminals", "timeouts", "both"] | None = None,
    on_invalid: Literal["raise", "skip"] = "raise",
    columns: Columns | None = None,
    missing_final: Literal["drop", "repeat"] | None = None,
    unknown_ending: Literal["cut", "terminated", "timeout"] | None = None,
    split: str | None = None,
    pairing: Literal["before", "after"] | None = None,
    missing_chunks: Literal["fill"] | None = None,
) -> TrajectoryBatch[ObsT, ActT]:
    """Read a data set into memory. Each row dropped or reinterpreted is in a `DataWarning`.

    What the file does not say is in the batch's `unknown`, unless an argument here settles it.
    Nothing is unpickled, and nothing that a file names is imported, opened or downloaded.

    Args:
        path: A local file or folder, the id of a local Minari data set, a dict of arrays or a
            DataFrame.
        format: "minari", "d4rl", "d3rlpy", "imitation", "sb2", "parquet", "lerobot", "robomimic",
            "maniskill", "aloha", "rlds", "zarr", "episode_npz", "ogbench", "table", or "dataset"
            for what `save` writes. By default it is detected from the contents.
        env_spec: Replaces the file's spaces, or those that its arrays suggest.
        max_episode_length: The time limit. Where a file does not say why episodes ended, those
            whose rows reach it time out and the others terminate.
        ends: "terminals" or "timeouts", to split a flat file at that flag alone, or "both" to
            say that its flags mark every end and no more.
        on_invalid: "skip" leaves out an episode with NaN, a value outside its space or arrays of
            the wrong size, and opens a set that lacks part of what it declares.
        columns: The file's columns for each field: a name, a list of names to stack into one
            vector, or a dict of those. `{"rewards": None}` makes every reward 0.
        missing_final: For a run with no final observation that did not terminate, "drop" drops the
            last row. "repeat", the default, keeps it, repeats its observation, and marks the run.
        unknown_ending: "cut", "terminated" or "timeout", for the ends short of the time limit
            whose reason the file does not give.
        split: An RLDS split or a robomimic mask.
        pairing: Whether a row's observation came "before" or "after" its action. With "after",
            which is LIBERO's default, each observation is paired with the next row's action.
        missing_chunks: "fill" reads the absent chunks of a zarr array of observations or actions
            as its fill value, instead of refusing them.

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
            pairing=pairing,
            missing_chunks=missing_chunks,
            seeds=False,
        ) as reader,
    ):
        (batch,) = reader.batches(on_invalid, sys.maxsize // 2)
    reader.warn()
    return batch


class Reader:
    """An open data set, with the arguments of `read`. It can be passed over any number of times.

    Without `seeds`, the metadata lacks them where they take time to read.

    Attributes:
        in_memory: Whether it is a dict or a DataFrame. Then `path` is only a name for errors.
        format: The name of its format.
        episodes: The number of stored episodes.
        metadata: Its provenance. The seeds are those of the stored episodes, until a pass of
            `batches` is over, and then those of the runs that it gave.
        findings: What the last pass has noticed so far.
        on_progress: Called with the number of stored episodes that the pass has read.
    """

    def __init__(
        self,
        path: PathLike | Mapping[str, object] | DataFrame,
        format: str | None = None,
        env_spec: EnvSpec | None = None,
        max_episode_length: int | None = None,
        ends: Ends | None = None,
        *,
        columns: Columns | None = None,
        missing_final: MissingFinal | None = None,
        unknown_ending: UnknownEnding | None = None,
        split: str | None = None,
        pairing: Pairing | None = None,
        missing_chunks: Literal["fill"] | None = None,
        seeds: bool = True,
    ) -> None:
        choose("format", format, None, *FORMATS)
        choose("ends", ends, None, "terminals", "timeouts", "both")
        choose("pairing", pairing, None, "before", "after")
        choose("missing_chunks", missing_chunks, None, "fill")
        choose("missing_final", missing_final, None, "drop", "repeat")
        choose("unknown_ending", unknown_ending, None, "cut", "terminated", "timeout")
        check_columns(columns)
        if not isinstance(split, str | None):
            raise TypeError(f"split must be a name, such as 'train', not {split!r:.60}.")
        if env_spec is not None:
            require_spec(env_spec)
        limit = episode_limit(max_episode_length) or getattr(env_spec, "max_episode_length", None)
        if episode_limit(max_episode_length):  # a spec's limit says nothing of the other runs
            unknown_ending = unknown_ending or "terminated"
        options = Options(
            ends, limit, columns, missing_final, unknown_ending, split, pairing, missing_chunks
        )
        self.in_memory = is_data(path)
        given: Any = path
        self.path = Path(f"<{type(path).__name__}>") if self.in_memory else _find(given)
        with contextlib.ExitStack() as stack:
            with as_storage_error(self.path):
                location = Location(self.path, stack, path if self.in_memory else None)
                found = FORMATS[format] if format else _detect(location, columns)
            _check_options(options, found)
            with as_storage_error(self.path):
                source = found.open(location, options)
                env_spec = env_spec or source.env_spec or infer_spec(source)
                if limit := limit or source.max_episode_length:
                    env_spec = attrs.evolve(env_spec, max_episode_length=limit)
                found_seeds = source.seeds() if seeds and source.seeds else []
                known = {SEEDS: found_seeds} if any(x is not None for x in found_seeds) else {}
                self.metadata = check_metadata({**source.metadata, **known})
            self._stack = stack.pop_all()
        self.format, self.env_spec, self.episodes = found.name, env_spec, source.episodes
        self._source, self._format = source, found
        self._options = options._replace(stated_limit=env_spec.max_episode_length)
        self._stored_metadata = self.metadata
        # What the current pass has dropped and kept so far, and how many rows it expects.
        self._lost_reward, self._kept, self._rows_at_a_guess = 0.0, [NOWHERE], 0
        self.findings = Findings()
        self.on_progress: Callable[[int], object] = lambda episodes: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def tables(self, episode: int | None = None) -> Iterator[tuple[Table, Places]]:
        """Like `chunks`, but the images stay unread. `episode` picks one stored episode's runs."""
        return self._tables(Loader(self.path, self.env_spec, is_image), CHUNK_BYTES, episode)

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Every run that has the right shapes, whatever its values."""
        tables = self._tables(Loader(self.path, self.env_spec), chunk_bytes)
        return itertools.starmap(Chunk.of_table, tables)

    def checked_tables(self, on_invalid: OnInvalid) -> Iterator[Table]:
        """The runs of `batches`, with unread images, and with large columns left in their files."""

        def stays(column: Column) -> bool:
            """Floats must be read if their NaNs decide which episodes there are."""
            may_skip = on_invalid == "skip" and column.dtype.kind == "f" and not is_encoded(column)
            return is_image(column) and not may_skip

        def is_large(column: Column) -> bool:
            return is_image(column) or row_bytes(column) * self._rows_at_a_guess > HELD_BYTES

        loader = Loader(self.path, self.env_spec, stays)
        self._start(on_invalid)
        for table, origins in self._tables(loader, CHUNK_BYTES):
            valid = self._valid(Chunk.of_table(table, origins), on_invalid)
            steps = {"env_infos": EMPTY, "agent_infos": EMPTY, **table.steps}
            runs = {"episode_infos_by_episode": EMPTY, **table.runs}
            yield Table(
                self.env_spec, table.index.select(valid), loader.unload(steps, is_large), runs
            )
        self._finish(on_invalid)

    def batches(
        self, on_invalid: OnInvalid, chunk_bytes: int = CHUNK_BYTES
    ) -> Iterator[TrajectoryBatch[Any, Any]]:
        """At least one checked batch. Each but the last is about `chunk_bytes` or more."""
        choose("on_invalid", on_invalid, "raise", "skip")
        waiting: list[Any] = []
        size, count = 0, 0
        with as_storage_error(self.path):
            self._start(on_invalid)
            for chunk in self.chunks(chunk_bytes):
                valid = self._valid(chunk, on_invalid)
                waiting.append(chunk.batch if valid.all() else chunk.batch[valid])
                if len(waiting[-1]):
                    size += size_in_bytes(waiting[-1]) + _BATCH_BYTES
                if size >= chunk_bytes // 2:
                    yield join_all(waiting)
                    waiting, size, count = [], 0, count + 1
            self._finish(on_invalid)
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
                outcome = "Each such episode is skipped." if finding.count else "The rest is read."
                warn(f"{message} {outcome}", DataWarning)
            elif finding.severity == "warning":
                warn(message, BoundsWarning if finding.kind == OUT_OF_BOUNDS else DataWarning)

    def _tables(
        self, loader: Loader, chunk_bytes: int, episode: int | None = None
    ) -> Iterator[tuple[Table, Places]]:
        self.findings, start = Findings(self._source.findings), np.zeros(3, np.int64)
        self._lost_reward, self._kept = 0.0, [NOWHERE]
        parts = (loader.stays and self._source.unread_parts) or self._source.parts
        with as_storage_error(self.path):
            for part in parts():
                table, origins = part.table, part.origins + start
                self._rows_at_a_guess = part.rows * self.episodes // max(len(origins), 1)
                for finding in part.findings:
                    moved = attrs.evolve(finding, places=finding.places + start)
                    self.findings.add(self.with_remedy(moved))
                start[:2] += len(origins), part.rows
                if episode is not None:
                    if start[0] <= episode:
                        continue
                    chosen = origins[:, 0] == episode
                    table, origins = table.select(chosen), origins[chosen]
                if all(finding.severity != "error" for finding in part.findings):
                    yield from self._spans(table, origins, part.pairing, loader, chunk_bytes)
                if episode is not None:
                    return

    def _spans(
        self, table: Table, origins: Places, pairing: Pairing, loader: Loader, chunk_bytes: int
    ) -> Iterator[tuple[Table, Places]]:
        columns = [x for _, x in leaves(dict(table.steps)) if x is not None]
        size = sum(row_bytes(x) for x in columns if not (loader.stays and loader.stays(x)))
        for span in table.index.spans(chunk_bytes // max(size, 32)):
            check_interrupt()
            try:
                repaired = self._repaired(loader.load(table.select(span)), origins[span], pairing)
            except BatchError as error:
                if error.field == ENDINGS:  # the caller's arguments are at fault, not the file
                    raise
                where = origins[span], error.field, error.path
                self.findings.add(Finding("error", "shape", str(error), *where))
            else:
                yield repaired
                del repaired  # before the next is read
            self.on_progress(int(origins[span, 0].max(initial=-1)) + 1)

    def _repaired(self, table: Table, origins: Places, pairing: Pairing) -> tuple[Table, Places]:
        table, origins, findings, lost = repair(
            table, origins, self._options, self._format, pairing
        )
        self.findings.add(*findings)
        if lost:
            self._lost_reward += lost
            total, known = dropped_rows(self._lost_reward, origins), self.findings.by_key
            known[total.key] = attrs.evolve(known[total.key], message=total.message)
        return table, origins

    def _valid(self, chunk: Chunk, on_invalid: OnInvalid) -> NDArray[np.bool_]:
        """Which of its runs are valid. The others are refused, or else skipped."""
        found = list(invalid_values(chunk))
        self.findings.add(*found)
        self._refuse_errors(on_invalid)
        valid = np.ones(len(chunk.origins), bool)
        for finding in found:
            if finding.severity == "error":
                valid &= ~np.isin(chunk.origins[:, 0], finding.places[:, 0])
        self._kept.append(chunk.origins[valid])
        return valid

    def _start(self, on_invalid: OnInvalid) -> None:
        """Refuse what is wrong with the set as a whole, before any of it is read."""
        self.findings = Findings(self._source.findings)
        self._refuse_errors(on_invalid)

    def _finish(self, on_invalid: OnInvalid) -> None:
        """End a pass. From now on the seeds are those of its runs."""
        self._refuse_errors(on_invalid)
        if isinstance(seeds := self._stored_metadata.get(SEEDS), list):
            starts = np.concatenate(self._kept).tolist()
            kept = [seeds[e] if e < len(seeds) and step == 0 else None for e, _, step in starts]
            if kept != seeds + [None] * (len(kept) - len(seeds)):
                self.metadata = check_metadata({**self._stored_metadata, SEEDS: kept})

    def _refuse_errors(self, on_invalid: OnInvalid) -> None:
        for finding in self.findings if on_invalid == "raise" else ():
            if finding.severity == "error":
                raise refusal(attrs.evolve(finding, remedy=_SKIP if finding.count else _OPEN_REST))


def _detect(location: Location, columns: Columns | None) -> Format:
    """A flat file is a table of its own kind once the caller says what marks its episodes."""
    found = detect(location)
    marks = (columns or {}).keys() & {"dones", "episode", "step"}
    return FORMATS["table"] if marks and found.name in ("d4rl", "parquet", "sb2") else found


def _check_options(options: Options, format: Format) -> None:
    for option in ("ends", "columns", "split", "missing_chunks"):
        if getattr(options, option) is not None and option not in format.options:
            *others, last = [name for name, f in FORMATS.items() if option in f.options] or ["no"]
            names = "flat " * (option == "ends") + f"{', '.join(others)} and " * bool(others) + last
            raise ValueError(f"{option} is for {names} files, not for {format.name}.")


def _find(path: PathLike) -> Path:
    """The file or folder at `path`, or else the local Minari data set of that id."""
    # The path stays as it was given, since the name of a link may tell the format.
    given = Path(path).expanduser()
    if exists(resolve(path)):
        return given
    if ".." not in given.parts and is_folder(minari.home() / given / "data"):
        return minari.home() / given
    raise StorageError(f"{given} does not exist, and is not the id of a local Minari data set.")
