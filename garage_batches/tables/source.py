"""What a format is: a record whose `open` turns a location into unread tables."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import attrs
from gymnasium import Space

from garage_batches.audit.findings import Finding, Remedy
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import EMPTY, Nest, nested
from garage_batches.files.containers import hdf5, memory, npz, parquet, zips
from garage_batches.files.file import File, with_ends_fetched
from garage_batches.files.paths import is_file, is_folder
from garage_batches.store.metadata import NO_METADATA, Metadata
from garage_batches.tables import refusals
from garage_batches.tables.export import Export
from garage_batches.tables.mapping import Columns
from garage_batches.tables.raw import Pairing, RawTable

T = TypeVar("T")

Ends = Literal["terminals", "timeouts", "both"]
MissingFinal = Literal["drop", "repeat"]
UnknownEnding = Literal["cut", "terminated", "timeout"]


class Options(NamedTuple):
    """The arguments of `read` that tell a reader what the file does not.

    `max_episode_length` is the caller's, or that of the caller's spec. Once the file is open,
    `stated_limit` is its own. `only` has some of its `RawData.ids`, if no others are to be read.
    """

    ends: Ends | None = None
    max_episode_length: int | None = None
    columns: Columns | None = None
    missing_final: MissingFinal | None = None
    unknown_ending: UnknownEnding | None = None
    split: str | None = None
    pairing: Pairing | None = None
    missing_chunks: Literal["fill"] | None = None
    stated_limit: int | None = None
    only: frozenset[int] | None = None

    def wants(self, episode_id: int) -> bool:
        """Whether this episode is to be read."""
        return self.only is None or episode_id in self.only

    @property
    def zero_rewards(self) -> bool:
        """Whether the caller has said that there are no rewards, so that all are 0."""
        return (self.columns or {}).get("rewards", True) is None


class Location:
    """A file or a folder that is to be read, or a table in memory.

    Attributes:
        path: Where it is. For a table in memory, a name for it.
        stack: What closes the files that a reader opens, once the reading is over.
        data: The dict of arrays or the DataFrame, if it is one.
        start: The first bytes of a file.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack, data: Any = None) -> None:
        if data is None and not (is_folder(path) or is_file(path)):
            raise StorageError("It is neither a file nor a folder.")
        self.path, self.stack, self.data = path, stack, data
        self.start = self.file.read(0, 64) if data is None and is_file(path) else b""

    @functools.cached_property
    def file(self) -> File:
        """The file, if it is one."""
        return File(self.path, self.stack)

    def has(self, *names: str) -> bool:
        """Whether this is an HDF5 or `.npz` file, or a dict, with any of these keys."""
        is_archive = self.start.startswith((hdf5.SIGNATURE, zips.SIGNATURE))
        return (is_archive or isinstance(self.data, Mapping)) and any(n in self.keys for n in names)

    def is_table(self) -> bool:
        """Whether it has `keys`."""
        signatures = hdf5.SIGNATURE, zips.SIGNATURE, parquet.SIGNATURE
        return self.data is not None or self.start.startswith(signatures)

    @functools.cached_property
    def keys(self) -> Mapping[str, Nest]:
        """The columns and groups of what must be an HDF5, `.npz` or Parquet file, or in memory."""
        if self.data is not None:
            return memory.columns_of(self.data)
        if self.start.startswith(hdf5.SIGNATURE):
            return hdf5.Hdf5(self.file)
        if self.start.startswith(zips.SIGNATURE):
            return npz.open_npz(self.file)
        if self.start.startswith(parquet.SIGNATURE):
            return nested(parquet.Parquet(self.file).columns())
        if is_folder(self.path):
            raise StorageError("It is a folder. Pass the file that holds the table.")
        raise refusals.unknown_file(self.path, self.start)


class RawData(NamedTuple):
    """An open data set as its format stores it, before any repair.

    Attributes:
        tables: Starts a pass over its episodes. Each table has one or more of them.
        episodes: How many it stores.
        env_spec: Its spec, if it has a whole one.
        max_episode_length: Its time limit, if it states one apart from a spec.
        spaces: Without a spec, the spaces that it does state, by the field's name.
        findings: What the reader noticed about the data set as a whole.
        remedies: By the kind of finding, an option that would mend it in this data set.
        metadata: Its provenance, as JSON. Under `SEEDS` is a seed or None for each stored episode.
        seeds: Reads those seeds, if that takes time and so is left until they are needed.
        mapped_tables: Stands in for `tables` where columns are to stay in their files, if that
            would read them.
        ids: A number for each episode, if the format obeys `Options.only`.
        states_reward_shape: False if `env_spec` has only the spaces and the time limit.
    """

    tables: Callable[[], Iterator[RawTable]]
    episodes: int
    env_spec: EnvSpec | None = None
    max_episode_length: int | None = None
    spaces: Mapping[str, Space[Any]] = EMPTY
    findings: Sequence[Finding] = ()
    remedies: Mapping[str, Remedy] = EMPTY
    metadata: Metadata = NO_METADATA
    seeds: Callable[[], list[int | None]] | None = None
    mapped_tables: Callable[[], Iterator[RawTable]] | None = None
    ids: Sequence[int] | None = None
    states_reward_shape: bool = True

    @classmethod
    def by_episode(
        cls, read: Callable[[T], RawTable], episodes: Sequence[T], options: Options
    ) -> "RawData":
        """A data set with a file, a group or a record for each episode, which `read` opens."""
        ids = list(filter(options.wants, range(len(episodes))))
        chosen = [episodes[i] for i in ids]
        return cls(lambda: map(read, with_ends_fetched(chosen)), len(ids), ids=ids)

    @classmethod
    def of(cls, table: RawTable, env_spec: EnvSpec | None = None) -> "RawData":
        """A data set that is one table."""
        return cls(lambda: iter([table]), len(table.origins), env_spec)

    def less_spaces(self, columns: Columns | None) -> "RawData":
        """The source without the spaces of the fields for which the caller has chosen columns."""
        if not (columns or {}).keys() & {"observations", "actions"}:
            return self
        spaces, limit = self.spaces, self.max_episode_length
        if (spec := self.env_spec) is not None:
            spaces = {"observations": spec.observation_space, "actions": spec.action_space}
            limit = limit or spec.max_episode_length
        kept = {name: space for name, space in spaces.items() if name not in (columns or {})}
        return self._replace(env_spec=None, spaces=kept, max_episode_length=limit)


@attrs.frozen
class Format:
    """One format. `registry.FORMATS` lists them all.

    Attributes:
        name: The value of `format` that selects it.
        detect: Whether a location is in this format.
        open: Reads what is needed to find the episodes, and leaves the rest in the columns.
        write: None if the format is only read, or is our own, which `save` writes.
        options: The options of `read` that only some formats take: ends, columns, split and
            missing_chunks.
        holds_unknown: What `write` can keep unknown, without stating it. The rest is refused.
        holds_reward_vectors: Whether `write` takes a spec with a `reward_shape`.
        compressions: The values of `compression` that `write` takes.
        suffixes: Those of the destinations for which the command writes this format.
        compares_images: Whether a break between runs may show only in the next observations'
            images, which must then be read to open a file.
        is_folder: Whether `write` makes a folder, rather than a file.
    """

    name: str
    detect: Callable[[Location], bool]
    open: Callable[[Location, Options], RawData]
    write: Callable[[Export], None] | None = None
    options: tuple[str, ...] = ()
    holds_unknown: Collection[str] = ()
    holds_reward_vectors: bool = False
    compressions: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    compares_images: bool = False
    is_folder: bool = False

    def check_spec(self, env_spec: EnvSpec) -> None:
        """Refuse to write rewards that the format's own readers would not take."""
        if env_spec.reward_shape and not self.holds_reward_vectors:
            raise StorageError(
                f"The format {self.name} has one reward for each step, but the spec's reward_shape "
                f"is {env_spec.reward_shape}. Our own folders, minari and parquet hold those."
            )
