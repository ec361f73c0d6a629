"""Home-made data sets with a dict, a file, a folder, a group or numbered keys for each episode.

Each episode's columns have a table's names, and T or T + 1 observations.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.audit.time_limits import piled_up
from garage_batches.core.columns import InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import Ending
from garage_batches.files.containers.memory import columns_of
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import files_in, in_order, is_folder, names_in
from garage_batches.formats import dm_env, episode_npz, table
from garage_batches.tables import mapping, refusals
from garage_batches.tables.episodes import HDF5_SUFFIXES, absent, episode, left_out, rows_of
from garage_batches.tables.errors import InvalidData
from garage_batches.tables.flat import add_time_limits, find_ends
from garage_batches.tables.names import spelled_like, usual_columns
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData

_SUFFIXES = (".npz", *HDF5_SUFFIXES)
_NUMBERED = re.compile(r"(.*?)[_-]?([0-9]{1,18})")
_COUNTERS = ("episode", "step")


class _Member(NamedTuple):
    """One episode: what errors call it, and what opens its columns."""

    name: Path
    keys: Callable[[], Mapping[str, Nest]]

    @contextlib.contextmanager
    def columns(self) -> Iterator[dict[str, Nest]]:
        with as_storage_error(self.name):
            yield dict(self.keys())


# Finding the episodes


def _detect(location: Location) -> bool:
    """Files count if they are named alike but for their numbers, so as not to join other sets."""
    if location.is_table():
        return _is_numbered(location.keys)
    if not (paths := files_in(location.path, *_SUFFIXES)):
        folders = _folders(location.path)
        return any(folders.values()) and _are_numbered([x.name for x in folders])
    if paths[0].suffix.lower() == ".npz":
        return episode_npz.has_table_rows(Location(paths[0], location.stack).keys)
    return len(paths) > 1 and _are_numbered([path.name for path in paths])


def _are_numbered(names: Sequence[str]) -> bool:
    patterns = {re.sub(r"[0-9]+(\.[0-9]+)?", "0", name) for name in names}
    return len(patterns) == 1 and "0" in patterns.pop().replace(".h0", "").replace(".hdf0", "")


def _folders(folder: Path) -> dict[Path, list[Path]]:
    """The folders with numbers in their names, and the files of arrays in each."""
    names = (x for x in in_order(names_in(folder)) if x[0] != "." and re.search("[0-9]", x))
    paths = (folder.absolute() / name for name in names)
    return {path: files_in(path, *_SUFFIXES) for path in paths if is_folder(path)}


def _by_number(keys: Mapping[str, Nest]) -> dict[int, dict[str, str]]:
    """The keys that end in each number, by the rest of their names."""
    found: dict[int, dict[str, str]] = {}
    for key in keys:
        if match := _NUMBERED.fullmatch(key):
            found.setdefault(int(match[2]), {})[match[1]] = key
    return dict(sorted(found.items()))


def _numbered(keys: Mapping[str, Nest], names: Mapping[str, str]) -> Mapping[str, Nest]:
    named = {stem: keys[key] for stem, key in names.items()}
    first = next(iter(named.values()))
    return first if len(named) == 1 and isinstance(first, dict) else named


def _is_numbered(keys: Mapping[str, Nest]) -> bool:
    """Whether the numbers count episodes, and not the entries of vectors, or cameras, or agents."""
    numbered = _by_number(keys)
    if not numbered or spelled_like("actions", keys) or spelled_like("observations", keys):
        return False
    first = _numbered(keys, next(iter(numbered.values())))
    shapes = [x.shape for _, x in leaves(dict(first)) if x.shape]
    others = (keys[key] for key in keys if not _NUMBERED.fullmatch(key))
    if len(shapes) < 2 or any(rows_of(x) == shapes[0][0] != len(numbered) for x in others):
        return False
    if any(len(shape) > 1 for shape in shapes) or len(next(iter(numbered.values()))) == 1:
        return True
    return any(rows_of(dict(_numbered(keys, x))) != shapes[0][0] for x in numbered.values())


def _members(location: Location, findings: list[Finding]) -> list[_Member]:
    if isinstance(location.data, list):
        return [
            _Member(Path(f"episode {i}"), functools.partial(columns_of, x))
            for i, x in enumerate(location.data)
        ]
    if not is_folder(location.path):
        if not (numbered := _by_number(keys := location.keys)) or spelled_like("actions", keys):
            return [_Member(location.path, lambda: keys)]
        if others := [key for key in keys if not _NUMBERED.fullmatch(key)]:
            message = f"{others!s:.200} have no episode's number, and are left out."
            findings.append(Finding("note", "skipped", message))
        return [
            _Member(Path(f"episode {i}"), functools.partial(_numbered, keys, names))
            for i, names in numbered.items()
        ]
    if not (paths := files_of(location.path, findings)):
        raise StorageError(
            refusals.single_arrays(location.path)
            or "The folder has no .npz, HDF5 or Parquet files."
        )

    def keys_of(path: Path) -> Mapping[str, Nest]:
        return Location(path, location.stack).keys

    return [_Member(path, functools.partial(keys_of, path)) for path in paths]


def files_of(path: Path, findings: list[Finding]) -> list[Path]:
    """The files in a folder, or else the one in each of its numbered folders."""
    paths = files_in(path, *_SUFFIXES, ".parquet")
    for folder, files in () if paths else _folders(path).items():
        if len(files) > 1:
            raise StorageError(
                f"{folder.name} has several files of arrays: {[x.name for x in files]!s:.200}. "
                "Load those that you want, and pass read a list with a dict for each episode."
            )
        if not files:
            findings.append(absent(f"{folder.name} has no .npz or HDF5 file.", folder.name))
        paths += files
    return paths


# Reading them


def _open(location: Location, options: Options) -> RawData:
    is_file = location.is_table() and not isinstance(location.data, list)
    if is_file and any(name in location.keys for name in mapping.names_in(options.columns)):
        return table.FORMAT.open(location, options)  # the caller takes the keys for its columns
    findings: list[Finding] = []
    members = _members(location, findings)
    is_rlds = bool(members) and all(map(_pads_last_row, members))
    if options.ends or is_rlds or (members and dm_env.has_time_steps(members[0].keys())):
        parts = [_table(member, options, is_rlds) for member in members]
        return RawData(parts.__iter__, sum(len(x.origins) for x in parts), findings=findings)
    pile = functools.cache(lambda: _pile(members, options))
    source = RawData.by_episode(lambda member: _episode(member, options, pile), members, options)
    return source._replace(findings=findings)


def _pads_last_row(member: _Member) -> bool:
    with member.columns() as named:
        return dm_env.pads_flagged_rows(named, "is_last")


def _table(member: _Member, options: Options, is_rlds: bool) -> RawTable:
    """A member that has any number of episodes."""
    with member.columns() as named:
        read = dm_env.time_steps if is_rlds or dm_env.has_time_steps(named) else table.flat_table
        return read(named, options)


def _episode(member: _Member, options: Options, pile: Callable[[], set[int]]) -> RawTable:
    with member.columns() as named:
        if episode_npz.has_reset_row(named) and not options.pairing:
            return episode_npz.episode_of(named, options)
        try:
            fields, ending, may_be_limit = _fields(named, options)
        except InvalidData as error:
            return left_out(error.finding)
    if may_be_limit and rows_of(fields["actions"]) in (options.max_episode_length, *pile()):
        ending = Ending.COMPLETE
    return episode(fields, ending)


def _pile(members: Sequence[_Member], options: Options) -> set[int]:
    """The length at which terminations pile up, as they do at a time limit, if there is one."""
    found = []
    for member in members:
        with contextlib.suppress(StorageError), member.columns() as named:
            fields, _, may_be_limit = _fields(named, options)
            found.append((rows_of(fields["actions"]), may_be_limit))
    lengths, is_terminal = map(np.array, zip(*found, strict=True))
    return set(lengths[piled_up(lengths, is_terminal)].tolist())


def _fields(named: dict[str, Nest], options: Options) -> tuple[dict[str, Nest], Ending, bool]:
    """Also the ending, and whether that is a termination with no column to tell time-outs by."""
    given = options.columns or {}
    names = dict(usual_columns(named, given, of_table=False))
    if "terminal" in named and getattr(named["terminal"], "shape", None) == ():
        names["dones"] = names.pop("terminals", None)  # as imitation's, which means complete
    fields = mapping.map_columns(named, {}, names, boundaries=mapping.BOUNDARIES)
    table.refuse_odd_cells(fields)
    if not all(x.shape for _, x in leaves((fields["actions"], fields.get("rewards", {})))):
        raise StorageError(
            "It has a single action or reward, not one for each step. If these are steps, and not "
            "episodes, pass pandas.DataFrame(steps)."
        )
    rows = rows_of(fields["actions"])
    fields["env_infos"], fields["episode_infos"] = _split_scalars(fields.get("env_infos", {}))
    for flag in mapping.END_FLAGS:
        if getattr(fields.get(flag), "shape", None) == ():
            fields[flag] = InMemory((np.arange(rows) == rows - 1) * fields[flag].read(0, 1))
    if rows_of(fields["observations"]) == rows + 1:
        fields.pop("next_observations", None)
    for field in _COUNTERS:  # they stay infos, but may show that this is not one episode
        spelled = [named[name] for name in spelled_like(field, named) if field not in given]
        if len(spelled) == 1 and getattr(spelled[0], "shape", None) == (rows,):
            fields[field] = spelled[0]
    marks = {field: fields[field] for field in mapping.BOUNDARIES if field in fields}
    if "timeouts" not in names:
        add_time_limits(fields, named)
    lengths, endings, tells_time_outs = find_ends(fields)
    if len(lengths) > 1:
        alone = {x: find_ends({"actions": fields["actions"], x: marks[x]})[0] for x in marks}
        early = [field for field, found in alone.items() if len(found) > 1] or ["timeouts"]
        raise _several(int(lengths[0]), rows, {**given, **dict.fromkeys(early)})
    ending = Ending(endings[0]) if rows else Ending.UNKNOWN
    return fields, ending, ending == Ending.TERMINATED and not tells_time_outs


def _split_scalars(infos: Mapping[str, Nest]) -> tuple[dict[str, Nest], dict[str, Nest]]:
    """The infos with rows, and the single values, which are the episode's. None is no value."""
    of_steps: dict[str, Nest] = {}
    of_episode: dict[str, Nest] = {}
    for key, x in infos.items():
        if isinstance(x, dict):
            rows, values = _split_scalars(x)
            of_steps |= {key: rows} if rows else {}
            of_episode |= {key: values} if values else {}
        elif x.shape:
            of_steps[key] = x
        elif (value := np.reshape(x.read(0, 1), 1))[0] is not None:
            of_episode[key] = value
    return of_steps, of_episode


def _several(length: int, rows: int, unmarked: mapping.Columns) -> StorageError:
    return StorageError(
        Message(
            f"A flag, an id or a counter ends an episode after {length:,} of its {rows:,} rows. If "
            "it holds several episodes, pass $ends. If it is one, and the flag marks something "
            "else, such as success, pass $columns.",
            ends="both",
            columns=unmarked,
        )
    )


FORMAT = Format("episodes", _detect, _open, options=("ends", "columns"))
