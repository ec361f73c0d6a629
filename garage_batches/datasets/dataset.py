"""Runs that stay in their files."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches import indexing
from garage_batches.batches.concatenate import RefusesInstance
from garage_batches.batches.open_table import OpenTable
from garage_batches.batches.runs import RunBatch
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import Rows, take_rows, to_host
from garage_batches.core.conventions import Conventions, require_agreement
from garage_batches.core.env_spec import EnvSpec, SpecActT, SpecObsT
from garage_batches.core.errors import BatchError, KeyPath, StorageError
from garage_batches.core.nest import Nest, map_leaves, member
from garage_batches.core.ownership import freeze
from garage_batches.core.run_index import ENDING_OF_NAME
from garage_batches.core.sealed import Sealed
from garage_batches.core.table import RunSource, Table
from garage_batches.core.types import ActT, ArrayLike, Index, Infos, NestLike, ObsT
from garage_batches.core.unknown import BOUNDARIES, REWARDS, require_known
from garage_batches.datasets import edits, mapping, resampling, views
from garage_batches.datasets.mapping import Functions
from garage_batches.files.paths import PathLike, is_path, locate, opened_anew
from garage_batches.store.folder import StoredFolder, reopen
from garage_batches.store.manifest import is_stored
from garage_batches.store.metadata import Metadata, check_metadata
from garage_batches.tables.joining import joined
from garage_batches.transforms.crop import checked_bounds

if TYPE_CHECKING:
    from garage_batches.files.containers.memory import Data

# Rewards are summed so many steps at a time.
_STEPS = 1 << 20
# What a stored folder is read with in any case. Anything else goes to the readers.
_IMPLIED_OPTIONS = [
    ("format", "dataset"),
    ("on_invalid", "raise"),
    *((name, None) for name in ("format", "env_spec", "max_episode_length", "ends", "columns")),
    *((name, None) for name in ("missing_final", "unknown_ending", "split", "pairing")),
    *((name, None) for name in ("missing_chunks", "on_invalid")),
]


class Dataset(Sealed, RunSource[ObsT, ActT, NDArray[Any]]):
    """Runs that stay in their files: a source for the samplers that may be larger than memory.

    `len`, indexing and iteration count runs and give batches, as on a run batch. `select`, `crop`,
    `resample`, `rename`, `map`, the `with_` methods and `concatenate` give views, which are
    `Dataset`s too and read nothing until asked. It pickles by path, and threads may share it.

    A stored folder shows the runs that were committed when it was opened, whatever writers do
    later. Opening checks its manifest and the size of every file, and no row is given out unless it
    matches its checksum. Indexing, iteration and `verify()` also check the values against the spec.

    Args:
        path: A stored folder, or anything else that `read` takes.
        storage_options: For a URL, the arguments of its fsspec file system, such as credentials.
        cache: For a URL, the folder in which what is fetched is kept, or False for none.
        options: Those of `read`.
    """

    def __init__(
        self,
        path: "PathLike | Data",
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | Literal[False] | None = None,
        **options: object,
    ) -> None:
        self._hold(_open(opened_anew(path, storage_options, cache), options))

    def _hold(self, source: OpenTable) -> None:
        self._source = source
        self._user: _User | None = _user_of(source)

    @property
    def _open_source(self) -> OpenTable:
        if self._user is None:
            raise StorageError(f"This {self!r} is closed.")
        return self._source

    @functools.cached_property
    def _table(self) -> Table:
        return self._open_source.table()

    @property
    def path(self) -> Path:
        """The folder or file, as an absolute path or a URL. Data from several has none."""
        if self._source.path is None:
            raise AttributeError("This Dataset has no path: its runs are not from one place.")
        return self._source.path

    @property
    def env_spec(self) -> EnvSpec[ObsT, ActT]:
        """The spec that every run fits."""
        return self._source.env_spec

    @property
    def metadata(self) -> Metadata:
        """Read-only JSON that came with the data, such as its frame rate or its provenance."""
        return self._source.metadata

    @property
    def _conventions(self) -> Conventions:
        return self._source.conventions

    @property
    def num_steps(self) -> int:
        """The number of steps."""
        return self._source.rows["step"]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of steps in each run."""
        return self._lengths.copy()

    @functools.cached_property
    def _lengths(self) -> Rows:
        return self._open_source.lengths

    @property
    def observations(self) -> ObsT:
        """Every step's observation. A dict is a mapping, whose keys are read when asked for."""
        return _Members.of(copy.copy(self), ())  # type: ignore[no-any-return]

    @property
    def actions(self) -> ActT:
        """Every step's action. Like the next four, it is read whenever it is asked for."""
        return self._read("actions")  # type: ignore[no-any-return]

    @property
    def rewards(self) -> NDArray[Any]:
        """Every step's reward."""
        require_known(self.unknown, "rewards", REWARDS)
        return self._read("rewards")  # type: ignore[no-any-return]

    @property
    def env_infos(self) -> Infos:
        """Every step's infos from the environment."""
        return self._read("env_infos")  # type: ignore[no-any-return]

    @property
    def episode_infos_by_episode(self) -> Infos:
        """Every run's infos."""
        return self._read("episode_infos_by_episode")  # type: ignore[no-any-return]

    @property
    def episode_infos(self) -> Infos:
        """`episode_infos_by_episode` with each run's row repeated for each of its steps."""
        runs = np.arange(len(self)).repeat(self._lengths)
        return map_leaves(freeze, self._table.episode_infos(runs, runs.shape))  # type: ignore[no-any-return]

    def _read(self, name: str, path: KeyPath = ()) -> Nest:
        table = self._table
        if name in table.steps:
            return map_leaves(
                freeze, take_rows(member(table.steps[name], path), table.index.rows())
            )
        return map_leaves(freeze, take_rows(table.runs[name], table.index.run_rows))

    @functools.cached_property
    def total_rewards(self) -> NDArray[np.float64]:
        """The undiscounted sum of each run's rewards. Only those are read, a part at a time."""
        require_known(self.unknown, "total_rewards", REWARDS, BOUNDARIES)
        table, totals = self._table, np.empty((len(self), *self.env_spec.reward_shape))
        for runs in table.index.spans(_STEPS):
            index = table.index.select(runs)
            rewards = take_rows(table.steps["rewards"], index.rows())
            totals[runs] = np.add.reduceat(rewards, index.offsets[:-1], dtype=np.float64)
        freeze(totals)
        return totals

    def __len__(self) -> int:
        return self._source.rows["run"]

    def __getitem__(self, key: Index) -> RunBatch[ObsT, ActT]:
        """Copy runs into a batch, chosen by integer, slice, indices or mask."""
        return self._open_source.read(self._runs(key))  # type: ignore[no-any-return]

    def _runs(self, key: Index) -> slice | Rows:
        runs = indexing.resolve(key, len(self))
        return runs if isinstance(runs, slice) else to_host(runs)

    def __iter__(self) -> Iterator[RunBatch[ObsT, ActT]]:
        return (run for shard in self.iter_shards() for run in shard)

    def iter_shards(self) -> Iterator[RunBatch[ObsT, ActT]]:
        """The runs in order, in fully checked batches that are read one at a time.

        All have the same info keys and dtypes, which are those of `dataset[:]`. A stored folder
        gives each shard, in several batches if that would make it more than twice as large.
        Anything else gives batches of 64 MiB at most, or of a single run.
        """
        batches = self._open_source.batches()
        while self._open_source and (waiting := list(itertools.islice(batches, 1))):
            yield waiting.pop()  # and keep no reference to it while the next is read

    def verify(self) -> None:
        """Check every checksum and every value, a batch at a time, or raise a StorageError.

        Of another library's files, only the images are read again. The rest is in memory.
        """
        self._open_source.verify()

    @overload
    def select(self, runs: Index | None = None, *, observations: None = None) -> Self: ...
    @overload
    def select(
        self, runs: Index | None = None, *, observations: Iterable[Hashable]
    ) -> "Dataset[Any, ActT]": ...
    def select(
        self, runs: Index | None = None, *, observations: Iterable[Hashable] | None = None
    ) -> "Dataset[Any, ActT]":
        """A view of some runs, of some members of the observations, or both.

        Args:
            runs: An integer, a slice, indices or a mask. Runs may be reordered and repeated.
            observations: The keys to keep, if the observations are a dict.
        """
        chosen = self._runs(slice(None) if runs is None else runs)
        if not isinstance(chosen, slice):
            chosen = chosen.astype(np.min_scalar_type(len(self)))  # for the pickle's sake
        view = self._view(views.selected, chosen)
        if observations is None:
            return view
        if isinstance(observations, str):
            raise TypeError(f"observations must be a list of keys, such as [{observations!r}].")
        return view._view(edits.with_observation_keys, list(observations))

    def crop(self, starts: ArrayLike | None = None, stops: ArrayLike | None = None) -> Self:
        """A view of the steps `[start:stop]` of each run, as the function `crop` gives them.

        Args:
            starts: An integer, or one for each run. By default 0.
            stops: Likewise. By default each run's length.
        """
        starts, stops = (
            x if x is None else checked_bounds(name, x, len(self))
            for name, x in (("starts", starts), ("stops", stops))
        )
        return self._view(edits.cropped, starts, stops)

    def resample(self, fps: float, *, actions: Literal["first", "last", "sum"]) -> Self:
        """A view at a lower rate, whose step k merges those from k / fps until (k + 1) / fps.

        It has the first one's observation and agent infos, the sum of their rewards, and the last
        one's environment infos, but for `timestamp`, `frame_index` and `index`.

        Args:
            fps: The new steps a second. The metadata must state the old.
            actions: The "first" or "last" of the merged actions, or for relative ones their "sum".
        """
        choose("actions", actions, "first", "last", "sum")
        rates = resampling.checked_rates(self.metadata, fps)
        return self._view(resampling.resampled, *rates, actions)

    def rename(self, names: Mapping[Any, str]) -> "Dataset[Any, ActT]":
        """A view in which members of the observations have other keys, given as `{old: new}`."""
        if not isinstance(names, Mapping) or not all(isinstance(x, str) for x in names.values()):
            raise TypeError(f"rename() takes a dict from old keys to strings, not {names!r:.80}.")
        return self._view(edits.renamed, dict(names))

    def map(
        self, *, observations: Functions | None = None, actions: Functions | None = None
    ) -> "Dataset[Any, Any]":
        """A view whose observations, final ones included, or actions go through functions.

        A function gets any number of rows, along the first axis, and gives an array or a nest of
        arrays with a row for each. The first row decides the new space, which is the widest Box of
        that shape and dtype. Every later result is checked against it.

        Args:
            observations: A function of an array or nest, or a dict of functions by key. A dict
                leaves the other members as they are, and reads each member only when it is needed.
            actions: Likewise.
        """
        view = copy.copy(self)
        for field, functions in (("observations", observations), ("actions", actions)):
            for edit in () if functions is None else mapping.probed(field, functions, self._table):
                view = view._view(mapping.mapped, edit)
        return view

    def with_rewards(
        self, per_step: ArrayLike, *, reward_shape: tuple[int, ...] | None = None
    ) -> Self:
        """A view with other rewards, held in memory. `reward_shape` replaces that of the spec."""
        values = views.checked_values("rewards", per_step, self._source, reward_shape)
        return self._view(views.with_values, "rewards", values)

    def with_endings(self, endings: str | Iterable[str]) -> Self:
        """A view in which the runs end as stated: "terminated", "timeout" or "cut".

        One name settles the runs whose ending is unknown, and leaves the others as they are. A
        name for each run replaces every ending.
        """
        names = [endings] if isinstance(endings, str) else list(endings)
        for name in set(names):
            choose("endings", name, *ENDING_OF_NAME)
        if isinstance(endings, str):
            return self._view(views.with_endings, ENDING_OF_NAME[endings])
        if len(names) != len(self):
            raise ValueError(f"endings has {len(names)} names, but there are {len(self)} runs.")
        return self._view(views.with_endings, np.array([ENDING_OF_NAME[x] for x in names], np.int8))

    def with_agent_infos(self, **per_step: NestLike) -> Self:
        """A view with these arrays added to `agent_infos`, or replacing entries.

        It holds them in memory. They are taken over as by a batch's `with_agent_infos`.
        """
        return self._with("agent_infos", per_step)

    def with_episode_infos(self, **per_run: NestLike) -> Self:
        """A view with these arrays or lists in the episode infos, as `with_agent_infos`.

        One text or number is given to every run. In a LeRobot set, `task` replaces the steps' own.
        """
        sources = self._source.roots or [self._source]
        relabels = "task" in per_run and any("codebase_version" in x.metadata for x in sources)
        view = self._view(views.without_step_tasks) if relabels else self
        return view._with("episode_infos_by_episode", per_run)

    def with_metadata(self, **entries: Any) -> Self:
        """A view with these entries added to its metadata, or replacing others."""
        return self._view(views.with_metadata, check_metadata(entries))

    def _with(self, name: str, values: Any) -> Self:
        values = views.checked_values(name, values, self._source)
        return self._view(views.with_values, name, values)

    def _view(self, make: Callable[..., Table], *arguments: Any) -> Self:
        return self._over(views.View(make, arguments, self._open_source))

    @classmethod
    def _over(cls, source: OpenTable) -> Self:
        dataset = object.__new__(cls)
        dataset._hold(source)
        return dataset

    @classmethod
    def concatenate(
        cls, *datasets: "Dataset[SpecObsT, SpecActT]", fill_missing: bool = False
    ) -> "Dataset[SpecObsT, SpecActT]":
        """A view of data sets of one spec, in order. Infos are joined as those of batches are.

        Its metadata has the entries on which they all agree.

        Raises:
            BatchError: Their specs differ, or their metadata gives another `fps`, or other `names`
                for one of its `features`, or the same names in another order.
        """
        if not datasets:
            raise BatchError("concatenate() needs at least one Dataset.")
        for number, dataset in enumerate(datasets):
            if not isinstance(dataset, Dataset):
                raise TypeError(
                    "Dataset.concatenate() takes Dataset objects as separate arguments, but "
                    f"argument {number} is of type {type(dataset).__name__}."
                )
        sources = views.keeping_tasks([dataset._open_source for dataset in datasets])
        view = views.View(joined, (fill_missing,), *sources)
        require_agreement([x.conventions for x in sources], "data set")
        return Dataset._over(view)

    if not TYPE_CHECKING:
        concatenate = RefusesInstance(concatenate.__func__)

    def close(self) -> None:
        """Release the files, once its views and samplers are gone too. Batches stay valid."""
        self._user = None
        vars(self).pop("_table", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        source = self._source
        parts = [repr(str(source.path))] if source.path else []
        parts += [f"{source.batch_type._unit}s={len(self)}", f"steps={self.num_steps}"]
        if isinstance(source, StoredFolder):
            parts.append(f"shards={len(source.shards)}")
        return f"Dataset({', '.join(parts)})"

    def __getstate__(self) -> OpenTable:
        return self._source

    def __setstate__(self, state: OpenTable | tuple[str, type, int, int]) -> None:
        self._hold(reopen(*state) if isinstance(state, tuple) else state)  # 0.1.0 pickled a tuple

    def __copy__(self) -> Self:
        return self._over(self._open_source)


class _Members(Mapping[Any, Any]):
    """A dict among a data set's observations, whose members are read when they are asked for."""

    def __init__(self, dataset: Dataset[Any, Any], path: KeyPath) -> None:
        self._dataset, self._path = dataset, path
        self._specs = member(dataset.env_spec._observation_leaves, path)

    @classmethod
    def of(cls, dataset: Dataset[Any, Any], path: KeyPath) -> Any:
        specs = member(dataset.env_spec._observation_leaves, path)
        if isinstance(specs, tuple):
            return tuple(cls.of(dataset, (*path, i)) for i in range(len(specs)))
        return (
            cls(dataset, path) if isinstance(specs, dict) else dataset._read("observations", path)
        )

    def __getitem__(self, key: Any) -> Any:
        return self.of(self._dataset, (*self._path, key))

    def __contains__(self, key: object) -> bool:
        return key in self._specs

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._specs))

    def __len__(self) -> int:
        return len(self._specs)

    def __repr__(self) -> str:
        return f"<observations {list(self)} of {self._dataset!r}>"


def _open(path: Any, options: dict[str, object]) -> OpenTable:
    implied = all(option in _IMPLIED_OPTIONS for option in options.items())
    if implied and is_path(path) and is_stored(locate(path)):
        return StoredFolder(path)
    from garage_batches.datasets.in_place import open_in_place  # which loads every format

    return open_in_place(path, **options)


class _User:
    """Keeps a source and its roots open, for as long as any `Dataset` refers to this."""

    def __init__(self, source: OpenTable) -> None:
        self._roots = list(map(_user_of, source.roots))
        weakref.finalize(self, source.close)


_USERS: "weakref.WeakValueDictionary[int, _User]" = weakref.WeakValueDictionary()


def _user_of(source: OpenTable) -> _User:
    if (user := _USERS.get(id(source))) is None:
        user = _USERS[id(source)] = _User(source)
    return user
