"""PyMARL's padded episodes: arrays of [episodes, time, ...], in one file or in `part_N.h5`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of, take
from garage_batches.core.columns import NO_ROWS, Column, RangeColumn, block_rows, join_rows
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import files_in, is_folder
from garage_batches.tables.columns import pick
from garage_batches.tables.episodes import HDF5_SUFFIXES, usual_names
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.raw import RawTable, odd_flags, raw_table
from garage_batches.tables.source import Format, Location, Options, RawData

_MARKS = ("filled", "terminated")
# What the environment gives before each action, and once more after the last.
_OBSERVED = ("obs", "state", "avail_actions")


class _File(NamedTuple):
    """One file. `counts` has each episode's filled rows, and `terminated` is [episodes, time]."""

    keys: Mapping[str, Nest]
    counts: Rows
    terminated: NDArray[np.bool_]

    @property
    def ends_flagged(self) -> NDArray[np.bool_]:
        return self.terminated[np.arange(len(self.counts)), self.counts - 2]


def _parts(location: Location) -> list[Path]:
    found = files_in(location.path, *HDF5_SUFFIXES) if is_folder(location.path) else []
    return [path for path in found if re.fullmatch("part_[0-9]+", path.stem)]


def _detect(location: Location) -> bool:
    if location.data is None and (parts := _parts(location)):
        location = Location(parts[0], location.stack)
    return all(map(location.has, _MARKS)) and len(getattr(location.keys["filled"], "shape", ())) > 1


def _open(location: Location, options: Options) -> RawData:
    files = []
    for path in _parts(location) if location.data is None else ():
        with as_storage_error(path):
            files.append(_file(Location(path, location.stack).keys))
    files = files or [_file(location.keys)]
    # Only some environments tell the runner of a time-out. With the others it sets `terminated`.
    tells_time_outs = any((~file.ends_flagged & (file.counts > 1)).any() for file in files)
    tables = [_table(file, options, tells_time_outs) for file in files]
    stated = {} if "actions" in (options.columns or {}) else _action_space(files[0].keys)
    return RawData(tables.__iter__, sum(len(file.counts) for file in files), spaces=stated)


def _file(keys: Mapping[str, Nest]) -> _File:
    filled, terminated = (_flags(x, name) for name, x in pick(keys, *_MARKS).items())
    if filled.shape != terminated.shape:
        raise StorageError(f"filled is {list(filled.shape)}, terminated {list(terminated.shape)}.")
    if (gaps := filled[:, 1:] & ~filled[:, :-1]).any():
        episode, row = np.argwhere(gaps)[0]
        raise StorageError(f"filled has a gap at row {row} of episode {episode}.")
    file = _File(keys, np.maximum(filled.sum(1), 1), terminated & filled)
    if (
        late := file.terminated[np.arange(len(filled)), file.counts - 1] & ~file.ends_flagged
    ).any():
        raise StorageError(
            f"Episode {late.argmax()} is terminated only on its last filled row. In PyMARL's "
            "layout that row is no step, but holds the final observation."
        )
    return file


def _flags(column: Nest, name: str) -> NDArray[np.bool_]:
    shape: Any = getattr(column, "shape", ())
    if len(shape) < 2 or shape[1] < 2 or shape[2:] not in ((), (1,)):
        raise StorageError(f"{name} must be [episodes, time, 1], but is {list(shape)}.")
    x = take(column, slice(0, shape[0])).reshape(shape[:2])
    if x.dtype.kind not in "biuf" or not np.isin(x, (0, 1)).all():
        raise StorageError(f"{name} must hold only 0 and 1.")
    return np.asarray(x, bool)


def _table(file: _File, options: Options, tells_time_outs: bool) -> RawTable:
    """An episode of T steps fills T + 1 rows. Of the last, only what is observed counts."""
    size, lengths = file.terminated.shape, file.counts - 1
    named, episode_infos, findings = {}, {}, []
    for name, x in file.keys.items():
        shape = getattr(x, "shape", ())
        if shape[:2] == size:
            named[name] = _Unpadded(x, file.counts, squeeze=name == "actions" and _is_choice(x))
        elif shape[:1] == size[:1] and name not in (*_OBSERVED, "actions", "reward"):
            episode_infos[name] = x
        else:
            message = f"{name} is not an array of {list(size)} rows, as filled is."
            if name in (*_OBSERVED, "actions", "reward"):
                raise StorageError(message)
            findings.append(Finding("warning", "skipped", f"{message} It is left out.", field=name))
    del named["filled"], named["terminated"]
    defaults = usual_names(
        named, options.columns, observations=_OBSERVED, actions=["actions"], rewards=["reward"]
    )
    defaults["observations"] = {name: name for name in _OBSERVED if name in named} or None
    defaults["agent_infos"] = "actions_onehot" if "actions_onehot" in named else None
    fields = map_columns(named, defaults, options.columns)
    endings = np.where(file.ends_flagged, Ending.TERMINATED, Ending.TIMED_OUT)
    if not tells_time_outs:
        endings[file.counts == size[1]] = Ending.COMPLETE
    flagged = np.flatnonzero(file.terminated[np.arange(size[1]) < lengths[:, None]])
    findings += odd_flags(lengths, flagged, NO_ROWS)
    extra_rows: Any = dict.fromkeys([*fields, "rewards"], "last")
    fields["episode_infos"] = episode_infos
    return raw_table(lengths, endings, fields, findings, extra_rows=extra_rows)


def _is_choice(actions: Nest) -> bool:
    """Whether they are [episodes, time, agents, 1] integers."""
    return getattr(actions, "shape", ())[3:] == (1,) and actions.dtype.kind in "iu"


def _action_space(keys: Mapping[str, Nest]) -> dict[str, Any]:
    """The number of choices is the width of an array that has an entry for each."""
    for name in ("avail_actions", "actions_onehot") if _is_choice(keys.get("actions")) else ():
        shape: Any = getattr(keys.get(name), "shape", ())
        if len(shape) == 4 and shape[:3] == keys["actions"].shape[:3] and all(shape[2:]):
            return {"actions": spaces.MultiDiscrete([shape[3]] * shape[2])}
    return {}


class _Unpadded(RangeColumn):
    """The first `counts` rows of each episode of a padded column, end to end."""

    def __init__(self, padded: Column, counts: Rows, *, squeeze: bool) -> None:
        self._padded, self._counts, self._offsets = padded, counts, offsets_of(counts)
        self.shape = (self._offsets.item(-1), *padded.shape[2 : -1 if squeeze else None])
        self.dtype = padded.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        first, last = (self._offsets.searchsorted([start, stop - 1], "right") - 1).tolist()
        time, size, parts = np.arange(self._padded.shape[1]), block_rows(self._padded), []
        for at in range(first, last + 1, size):
            episodes = slice(at, min(at + size, last + 1))
            parts.append(take(self._padded, episodes)[time < self._counts[episodes, None]])
        skipped = start - self._offsets.item(first)
        return join_rows(parts)[skipped : skipped + stop - start].reshape(
            stop - start, *self.shape[1:]
        )


FORMAT = Format("pymarl", _detect, _open, options=("columns",))
