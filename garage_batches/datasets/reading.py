"""Reading any format: its episodes are loaded, repaired and checked a piece at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import numpy as np

from garage_batches.audit.findings import NOWHERE, Finding, Places, Remedy
from garage_batches.audit.values import OUT_OF_BOUNDS, invalid_values
from garage_batches.batches.runs import TrajectoryBatch, no_episodes
from garage_batches.core.arguments import choose
from garage_batches.core.columns import Column, is_mapped, row_bytes
from garage_batches.core.env_spec import EnvSpec, episode_limit, require_spec
from garage_batches.core.errors import (
    BatchError,
    BoundsWarning,
    DataWarning,
    StorageError,
    warn,
)
from garage_batches.core.images import is_image
from garage_batches.core.messages import Message, Option
from garage_batches.core.nest import leaves
from garage_batches.core.schema import trusted
from garage_batches.core.table import Table
from garage_batches.core.types import ActT, ObsT
from garage_batches.core.unknown import ENDINGS
from garage_batches.datasets.loading import (
    ColumnTest,
    Piece,
    join_pieces,
    layout_key,
    load,
    never,
    valid_images,
)
from garage_batches.datasets.repair import Report, repair
from garage_batches.files.containers.memory import Data, held, is_data
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import (
    PathLike,
    can_list,
    exists,
    is_folder,
    is_url,
    locate,
    opened_anew,
    require_reached,
    resolve,
)
from garage_batches.files.remote.web import NO_LISTING
from garage_batches.files.staging import require_finished
from garage_batches.formats.minari.layout import home as minari_home
from garage_batches.formats.registry import FORMATS, detect
from garage_batches.store.metadata import SEEDS, check_metadata
from garage_batches.tables.errors import InvalidData, check_interrupt, interruptible, refusal
from garage_batches.tables.export import CHUNK_BYTES
from garage_batches.tables.joining import joined
from garage_batches.tables.mapping import ROW_NUMBERS, Columns, check_columns
from garage_batches.tables.raw import Pairing, RawTable
from garage_batches.tables.refusals import not_found
from garage_batches.tables.source import (
    Ends,
    Format,
    Location,
    MissingFinal,
    Options,
    UnknownEnding,
)
from garage_batches.tables.spaces import infer_spec, stated_spec

OnInvalid = Literal["raise", "skip"]
Keeps = Literal["all", "small", "none"]

HELD_BYTES = 1 << 28
"""A `Dataset` holds a column in memory unless it is larger than this, is of images or is mapped."""

_SKIP = Remedy("{} leaves out each such episode.", "on_invalid", "skip")
_OPEN_REST = Remedy("{} opens the rest.", "on_invalid", "skip")
# About what a loaded piece takes besides its arrays.
_PIECE_BYTES = 8192


def read(
    path: PathLike | Data,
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
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Literal[False] | None = None,
) -> TrajectoryBatch[ObsT, ActT]:
    """Read a data set into memory. Each row dropped or reinterpreted is in a `DataWarning`.

    What the file does not say is in the batch's `unknown`, unless an argument here settles it.
    Nothing is unpickled, and nothing that a file names is imported, opened or downloaded.

    Args:
        path: A file or a folder, by its path or URL, the id of a local Minari data set, a dict of
            arrays or a DataFrame, or an iterable with one of the last two for each episode. An
            episode of T steps has T or T + 1 observations.
        format: "minari", "d4rl", "d3rlpy", "imitation", "sb2", "parquet", "lerobot", "robomimic",
            "maniskill", "aloha", "rlds", "zarr", "episode_npz", "ogbench", "pymarl", "dm_env",
            "episodes", "table", or
            "dataset" for what `save` writes. By default it is detected from the contents.
        env_spec: Replaces the file's spaces, or those that its arrays suggest.
        max_episode_length: The time limit. Where a file does not say why episodes ended, those
            whose rows reach it time out and the others terminate.
        ends: "terminals" or "timeouts", to split a flat file at that flag alone, or "both" to
            say that its flags mark every end and no more.
        on_invalid: "skip" leaves out an episode with NaN, a value outside its space or arrays of
            the wrong size, and opens a set that lacks part of what it declares.
        columns: The file's columns for each field: a name, a list of names to stack into one
            vector, or a dict of those. `{"rewards": None}` makes every reward 0. "starts",
            "lengths" or "ends" names the row numbers that divide a flat file into episodes.
        missing_final: For a run with no final observation that did not terminate, "drop" drops the
            last row. "repeat", the default, keeps it, repeats its observation, and marks the run.
        unknown_ending: "cut", "terminated" or "timeout", for the ends short of the time limit
            whose reason the file does not give.
        split: An RLDS split or a robomimic mask.
        pairing: Whether a row's observation came "before" or "after" its action. With "after",
            which is LIBERO's default, each observation is paired with the next row's action.
        missing_chunks: "fill" reads the absent chunks of a zarr array of observations or actions
            as its fill value, instead of refusing them.
        storage_options: For a URL, the arguments of its fsspec file system, such as credentials.
        cache: For a URL, the folder in which what is fetched is kept, or False for none.

    Raises:
        StorageError: The file is missing, damaged or of no known format. If its contents are
            invalid, the error is a `BatchError` too.
    """
    with (
        interruptible(),
        Reader(
            opened_anew(path, storage_options, cache),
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
        table = reader.table(on_invalid)
        with as_storage_error(reader.path):
            batch = trusted(TrajectoryBatch, table.env_spec, table.read())
    reader.warn()
    return batch


class Reader:
    """An open data set, with the arguments of `read`. It can be passed over any number of times.

    Without `seeds`, the metadata lacks them where they take time to read. `only` has some `ids`,
    if no other episodes are to be read, and `inferred` is then the spec that was inferred from all.

    Attributes:
        in_memory: Whether the data itself was given. Then `path` is only a name for errors.
        format: The name of its format.
        episodes: The number of stored episodes.
        ids: A number for each, if the format can read only some.
        is_inferred: Whether the spec was inferred from the arrays.
        metadata: Its provenance. The seeds are those of the stored episodes, until a pass of
            `checked` is over, and then those of the runs that it gave.
        origins: Where each run of the last pass of `checked` begins.
        findings: What the last pass has noticed so far.
        on_progress: Called with the number of stored episodes that the pass has read.
    """

    def __init__(
        self,
        path: PathLike | Data,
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
        only: frozenset[int] | None = None,
        inferred: EnvSpec | None = None,
    ) -> None:
        choose("format", format, None, *FORMATS)
        choose("ends", ends, None, "terminals", "timeouts", "both")
        choose("pairing", pairing, None, "before", "after")
        choose("missing_chunks", missing_chunks, None, "fill")
        choose("missing_final", missing_final, None, "drop", "repeat")
        choose("unknown_ending", unknown_ending, None, "cut", "terminated", "timeout")
        check_columns(columns)
        if not isinstance(split, str | None):
            raise TypeError(
                Message(f"$split must be a name, such as 'train', not {split!r:.60}.", split=None)
            )
        if env_spec is not None:
            require_spec(env_spec)
        limit = episode_limit(max_episode_length) or getattr(env_spec, "max_episode_length", None)
        if episode_limit(max_episode_length):  # a spec's limit says nothing of the other runs
            unknown_ending = unknown_ending or "terminated"
        options = Options(
            ends,
            limit,
            columns,
            missing_final,
            unknown_ending,
            split,
            pairing,
            missing_chunks,
            only=only,
        )
        self.in_memory = is_data(path)
        given: Any = path
        self.path = Path(f"<{type(path).__name__}>") if self.in_memory else _find(given)
        data = held(path) if self.in_memory else None
        with contextlib.ExitStack() as on_failure:
            # Each pass may open more files, so it must stay the stack that the location has.
            self._stack = on_failure.enter_context(contextlib.ExitStack())
            with as_storage_error(self.path):
                location = Location(self.path, self._stack, data)
                found = FORMATS[format] if format else _detect(location, columns)
            _check_options(options, found)
            with as_storage_error(self.path):
                source = found.open(location, options)
                require_reached(self.path)
                if only is not None:  # it would be found to lack the others
                    source = source._replace(findings=())
                self.is_inferred = not (env_spec or source.env_spec)
                env_spec = (
                    env_spec or stated_spec(source, columns) or inferred or infer_spec(source)
                )
                if limit := limit or source.max_episode_length:
                    env_spec = attrs.evolve(env_spec, max_episode_length=limit)
                found_seeds = source.seeds() if seeds and source.seeds else []
                known = {SEEDS: found_seeds} if any(x is not None for x in found_seeds) else {}
                self.metadata = check_metadata({**source.metadata, **known})
            on_failure.pop_all()
        self.format, self.env_spec, self.episodes = found.name, env_spec, source.episodes
        self._source, self._format = source, found
        self._options = options._replace(stated_limit=env_spec.max_episode_length)
        self.ids = None if source.ids is None else np.array(source.ids, np.int64)
        self._stored_metadata = self.metadata
        self.findings, self.origins = Report(), NOWHERE
        self.on_progress: Callable[[int], object] = lambda episodes: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def table(self, on_invalid: OnInvalid, *, in_place: bool = False) -> Table:
        """All the runs, checked. `in_place` leaves the images and large columns in their files."""
        if not in_place:
            pieces = self.checked(on_invalid, never, keeps="all")
        else:  # images must be read if their values decide which episodes there are
            unread = is_image if on_invalid == "raise" else valid_images(self.env_spec)
            pieces = self.checked(on_invalid, unread, keeps="small", mapped=True)
        return self.join(list(map(Piece.unloaded, pieces)))

    def join(self, tables: list[Table]) -> Table:
        """The tables of a pass as one."""
        try:
            return joined(True, *tables or [no_episodes(self.env_spec).to_trajectories()._table])
        except BatchError as error:
            found = Finding(
                "error", "shape", f"{self.path}: {error}", NOWHERE, error.field, error.path
            )
            raise refusal(found) from error

    def checked(self, on_invalid: OnInvalid, unread: ColumnTest, **how: Any) -> Iterator[Piece]:
        """`pieces`, with only their valid runs. The others are refused, or else skipped."""
        choose("on_invalid", on_invalid, "raise", "skip")
        pieces, kept = self.pieces(unread, **how), [NOWHERE]
        with as_storage_error(self.path):
            self._refuse_errors(on_invalid)  # those of the set as a whole, before any is read
            for table, origins, in_file in pieces:
                found = list(invalid_values(table, origins))
                self.findings.add(*found)
                self._refuse_errors(on_invalid)
                if errors := [x.places[:, 0] for x in found if x.severity == "error"]:
                    valid = ~np.isin(origins[:, 0], np.concatenate(errors))
                    table, origins = table.select(valid), origins[valid]
                kept.append(origins)
                yield Piece(table, origins, in_file)
                del table, in_file  # before the next is read
            self._refuse_errors(on_invalid)
        self.origins = np.concatenate(kept)
        if isinstance(seeds := self._stored_metadata.get(SEEDS), list):
            starts = self.origins.tolist()
            left = [seeds[e] if e < len(seeds) and step == 0 else None for e, _, step in starts]
            if left != seeds + [None] * (len(left) - len(seeds)):
                self.metadata = check_metadata({**self._stored_metadata, SEEDS: left})

    def pieces(
        self,
        unread: ColumnTest,
        *,
        keeps: Keeps = "none",
        mapped: bool = False,
        episode: int | None = None,
        split_as: ColumnTest | None = None,
    ) -> Iterator[Piece]:
        """Start a pass over every run that has the right shapes, repaired, whatever its values.

        Args:
            unread: Which columns to leave in their files.
            keeps: What the caller will hold of what is read: "all", the columns that are not
                large ("small"), or "none". A table of which all is kept is read in one piece.
            mapped: Whether to go by the format's `RawData.mapped_tables`.
            episode: Read only this stored episode.
            split_as: Give the pieces of a pass that has this for `unread`.
        """
        self.findings = Report(self._source.findings)
        parts = (mapped and self._source.mapped_tables) or self._source.tables
        loaded = self._loaded(parts(), self.findings, unread, split_as or unread, keeps, episode)
        return self._repaired(loaded, self.findings, self.on_progress)

    def pieces_again(self, unread: ColumnTest) -> Iterator[Piece]:
        """The same `pieces` once more, with nothing reported."""
        loaded = self._loaded(self._source.tables(), Report(), unread, unread, "none", None)
        return self._repaired(loaded, Report(), lambda episodes: None)

    def with_remedy(self, finding: Finding) -> Finding:
        """A finding with the option that would mend it in this data set, if there is one."""
        return attrs.evolve(finding, remedy=self._source.remedies.get(finding.kind, finding.remedy))

    def warn(self, describe: Callable[[Finding], str] = str) -> None:
        """Warn of what the last pass dropped, reinterpreted or found out of bounds."""
        for finding in self.findings:
            message = Message(f"{self.path}: ", describe(finding))
            if finding.severity == "error":
                outcome = "Each such episode is skipped." if finding.count else "The rest is read."
                warn(Message(message, f" {outcome}"), DataWarning)
            elif finding.severity == "warning":
                warn(message, BoundsWarning if finding.kind == OUT_OF_BOUNDS else DataWarning)

    def _loaded(
        self,
        parts: Iterator[RawTable],
        report: Report,
        unread: ColumnTest,
        split_as: ColumnTest,
        keeps: Keeps,
        episode: int | None,
    ) -> Iterator[tuple[Piece, Pairing]]:
        """Each part, in pieces of about `CHUNK_BYTES` unless all of it is kept."""
        start, rows_at_a_guess = np.zeros(3, np.int64), 0

        def is_large(column: Column) -> bool:
            return keeps != "all" and (
                is_image(column)
                or is_mapped(column)
                or row_bytes(column) * rows_at_a_guess > HELD_BYTES
            )

        is_dropped = is_large if keeps != "none" else lambda column: True
        for part in parts:
            table, origins = part.table, part.origins + start
            rows_at_a_guess = part.rows * self.episodes // max(len(origins), 1)
            for finding in part.findings:
                report.add(self.with_remedy(attrs.evolve(finding, places=finding.places + start)))
            start[:2] += len(origins), part.rows
            if episode is not None:
                if start[0] <= episode:
                    continue
                chosen = origins[:, 0] == episode
                table, origins = table.select(chosen), origins[chosen]
            is_readable = all(finding.severity != "error" for finding in part.findings)
            for runs, at in _split(table, origins, split_as, is_dropped) if is_readable else ():
                check_interrupt()
                with _reporting_shapes(report, at):
                    yield load(self.path, runs, at, self.env_spec, unread, is_large), part.pairing
            if episode is not None:
                return

    def _repaired(
        self, loaded: Iterator[tuple[Piece, Pairing]], report: Report, tell: Callable[[int], object]
    ) -> Iterator[Piece]:
        with as_storage_error(self.path):
            for piece, pairing in _gathered(loaded):
                done = int(piece.origins[:, 0].max(initial=-1)) + 1
                with _reporting_shapes(report, piece.origins):
                    require_reached(self.path)
                    piece = repair(piece, self._options, self._format, pairing, report)
                    yield piece
                del piece  # before the next is read
                tell(done)

    def _refuse_errors(self, on_invalid: OnInvalid) -> None:
        for finding in self.findings if on_invalid == "raise" else ():
            if finding.severity == "error":
                raise skippable(finding)


def skippable(finding: Finding) -> InvalidData:
    """The exception for an error that `on_invalid="skip"` would get past."""
    return refusal(attrs.evolve(finding, remedy=_SKIP if finding.count else _OPEN_REST))


def _split(
    table: Table, origins: Places, unread: ColumnTest, is_dropped: ColumnTest
) -> Iterator[tuple[Table, Places]]:
    columns = [x for _, x in leaves(dict(table.steps)) if x is not None and not unread(x)]
    if len(origins) == 1 or not any(map(is_dropped, columns)):
        yield table, origins
        return
    for span in table.index.spans(CHUNK_BYTES // max(sum(map(row_bytes, columns)), 32)):
        yield table.select(span), origins[span]


def _gathered(loaded: Iterator[tuple[Piece, Pairing]]) -> Iterator[tuple[Piece, Pairing]]:
    """Small pieces that are alike as one, since repairing many costs little more than one."""
    waiting: list[Piece] = []
    size, kind = 0, tuple[Any, ...]()

    def joined_piece() -> tuple[Piece, Pairing]:
        piece = join_pieces(waiting)
        waiting.clear()
        return piece, kind[0]

    for piece, pairing in loaded:
        key = pairing, layout_key(piece)
        added = _PIECE_BYTES + piece.size
        if waiting and (key != kind or size + added > CHUNK_BYTES):
            yield joined_piece()
        size, kind = size * bool(waiting) + added, key
        waiting.append(piece)
        del piece
        if size > CHUNK_BYTES // 2:
            yield joined_piece()
    if waiting:
        yield joined_piece()


@contextlib.contextmanager
def _reporting_shapes(report: Report, origins: Places) -> Iterator[None]:
    """Leave out runs whose arrays do not fit their spaces, as an error that can be skipped."""
    try:
        yield
    except BatchError as error:
        if error.field == ENDINGS:  # the caller's arguments are at fault, not the file
            raise
        report.add(Finding("error", "shape", str(error), origins, error.field, error.path))


def _detect(location: Location, columns: Columns | None) -> Format:
    """A flat file is a table of its own kind once the caller says what marks its episodes."""
    found = detect(location)
    marks = (columns or {}).keys() & {"dones", "episode", "step", *ROW_NUMBERS}
    return FORMATS["table"] if marks and found.name in ("d4rl", "parquet", "sb2") else found


def _check_options(options: Options, format: Format) -> None:
    for option in ("ends", "columns", "split", "missing_chunks"):
        if getattr(options, option) is not None and option not in format.options:
            *others, last = [name for name, f in FORMATS.items() if option in f.options] or ["no"]
            names = "flat " * (option == "ends") + f"{', '.join(others)} and " * bool(others) + last
            raise ValueError(
                Message(Option(option), f" is for {names} files, not for {format.name}.")
            )


def _find(path: PathLike) -> Path:
    """The file or folder at `path`, or else the local Minari data set of that id."""
    if is_url(path):
        if exists(url := locate(path)):
            require_finished(url)
            return url
        unlisted = "" if can_list(url) else f", or is a folder. {NO_LISTING}"
        raise StorageError(f"{url} does not exist{unlisted}.")
    # The path stays as it was given, since the name of a link may tell the format.
    given = Path(path).expanduser()
    if exists(resolve(path)):
        return given
    if ".." not in given.parts and is_folder(minari_home() / given / "data"):
        return minari_home() / given
    raise not_found(given)
