"""LeRobot's folders: v2.0, v2.1 and v3.0 are read, and v3.0 is written.

A row is an observation and the action then chosen. There are no final observations, and mostly
neither rewards nor end flags. Where the metadata and the data disagree, the data is taken.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.errors import StorageError, place
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.run_index import Ending
from garage_batches.core.table import is_encoded
from garage_batches.formats.columns import NO_ROWS, flagged, is_numbers
from garage_batches.formats.lerobot.cameras import Cameras
from garage_batches.formats.lerobot.checks import stale_metadata, uneven_times
from garage_batches.formats.lerobot.folder import (
    DONE,
    INFO,
    LAYOUT,
    REWARD,
    TASK,
    TRUNCATED,
    Folder,
)
from garage_batches.formats.lerobot.own import open_own, own_metadata
from garage_batches.formats.lerobot.rows import Episodes, read_episodes
from garage_batches.formats.lerobot.writer import write_lerobot
from garage_batches.formats.mapping import Columns, listing, map_columns
from garage_batches.formats.parts import Part, make_part, odd_flags
from garage_batches.formats.source import Format, Location, Options, Source

_FLAGS = {"terminals": "next.terminated", "timeouts": TRUNCATED, "dones": DONE}


def _open(location: Location, options: Options) -> Source:
    """Everything but the cameras is read into memory. No frame is decoded."""
    folder = Folder(location.path)
    findings: list[Finding] = []
    stored = read_episodes(folder, findings)
    cameras = Cameras(folder, stored, options.columns, findings)
    location.stack.callback(cameras.close)
    findings += stale_metadata(folder, stored, cameras.sizes)
    episodes = cameras.filmed(stored, findings)
    findings += [*uneven_times(episodes, folder.fps), *cameras.mismatches(episodes)]
    own = None if options.columns else open_own(folder, episodes, cameras, findings)
    metadata = {key: value for key, value in folder.info.items() if key not in LAYOUT}
    metadata |= own_metadata(folder, episodes.ids)
    defaults = _defaults(episodes.arrays | cameras.columns(episodes))
    task_changes = episodes.task_changes()

    def part(some: Episodes) -> Part:
        named, found = some.arrays | cameras.columns(some), cameras.faults(some)
        if own:
            columns = own.columns(some, named)
            flags = {field: named[name] for field, name in _FLAGS.items() if name in named}
        else:
            columns = _columns(folder, named, defaults, options.columns)
            flags = {field: columns.pop(field) for field in _FLAGS if field in columns}
            if some.texts.size:
                infos = "env_infos" if task_changes else "episode_infos"
                columns[infos] = {**columns.get(infos, {}), TASK: some.task(by_step=task_changes)}
        endings = _endings(some.lengths, flags, Ending.CUT if own else Ending.UNKNOWN, found)
        return make_part(some.lengths, endings, columns, found)

    # An episode whose video is at fault is a part of its own, so that it can be skipped.
    faulty = np.flatnonzero(np.isin(episodes.ids, cameras.faulty()))
    bounds = np.unique([0, *faulty, *(faulty + 1), len(episodes.ids)]).tolist()
    parts = [part(episodes.select(slice(*pair))) for pair in itertools.pairwise(bounds)]
    env_spec = own.env_spec if own else None
    return Source(parts.__iter__, bounds[-1], env_spec, findings=findings, metadata=metadata)


def _defaults(named: Mapping[str, Nest]) -> dict[str, Any]:
    """The columns of each field. Some converters, such as openpi's, leave out the prefixes."""

    def group(*prefixes: str) -> Any:
        usable = [name for name, x in named.items() if not _is_text(x)]
        if bare := [name for name in prefixes if name in usable]:
            return bare[0]
        starts = tuple(f"{prefix}." for prefix in prefixes)
        return _unprefixed([name for name in usable if name.startswith(starts)])

    seen = group("observation", "observations")
    if others := [name for name, x in named.items() if is_encoded(x) or name == "state"]:
        seen = {seen: seen} if isinstance(seen, str) else seen
        seen |= {name: name for name in others if name not in (*seen, *seen.values())}
    defaults = {"observations": seen or None, "actions": group("action", "actions") or None}
    for field, name in (("rewards", "reward"), ("rewards", REWARD), *_FLAGS.items()):
        if is_numbers(x := named.get(name)):
            absent = np.ma.filled(x != x, True)
            if not (absent.all() if field == "rewards" else absent.any()):
                defaults[field] = name
    return defaults


def _is_text(x: Nest) -> bool:
    return not isinstance(x, dict) and x.dtype.kind == "U"


def _unprefixed(names: Collection[str]) -> dict[str, str]:
    """Names by what follows their first dot, if that tells them apart."""
    short = {name.partition(".")[2]: name for name in names}
    return short if len(short) == len(names) else {name: name for name in names}


def _columns(
    folder: Folder, named: Mapping[str, Nest], defaults: Columns, given: Columns | None
) -> dict[str, Nest]:
    """The nest of each field, with the shapes that the features state."""
    named = {name: _shaped(x, folder.features.get(name, {})) for name, x in named.items()}
    columns = map_columns(named, defaults, given, boundaries=_FLAGS)
    for field in ("observations", "actions"):
        if field not in columns:
            raise StorageError(
                f'It has no {field} under the usual names. Pass columns={{"{field}": ...}}. '
                + listing(named)
            )
        for path, x in leaves(columns[field]):
            if x.dtype.kind == "O":
                raise StorageError(
                    f"{place(field, path)} has rows that are null, or differ in size. "
                    f'columns={{"{field}": ...}} could leave it out. {listing(named)}'
                )
    for field in ("rewards", "env_infos"):
        if field in columns:
            columns[field] = _scalars(columns[field])
    return columns


def _shaped(x: Nest, feature: Mapping[str, Any]) -> Nest:
    """A column that is stored flat, or as a scalar, in its feature's shape."""
    shape = feature.get("shape")
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and isinstance(shape, list)):
        return x
    is_shape = len(shape) < 32 and all(isinstance(size, int) and size > 0 for size in shape)
    fits = is_shape and x.ndim <= 2 and math.prod(shape) == math.prod(x.shape[1:])
    return x.reshape(len(x), *shape) if fits else x


def _scalars(nest: Nest) -> Nest:
    """LeRobot has no shape for a scalar but (1,)."""
    if isinstance(nest, dict):
        return {key: _scalars(x) for key, x in nest.items()}
    return nest[:, 0] if isinstance(nest, np.ndarray) and nest.shape[1:] == (1,) else nest


def _endings(
    lengths: Rows, flags: Mapping[str, Nest], unflagged: Ending, found: list[Finding]
) -> NDArray[np.int8]:
    """How each episode ends, by its last row. Done is a termination if time-outs are marked too."""
    rows, lasts = int(lengths.sum()), offsets_of(lengths)[1:] - 1
    terminals, timeouts, dones = (
        flagged(flags[field], field, rows) if field in flags else NO_ROWS for field in _FLAGS
    )
    endings = np.full(len(lengths), unflagged, np.int8)
    endings[np.isin(lasts, dones)] = Ending.TERMINATED if "timeouts" in flags else Ending.COMPLETE
    endings[np.isin(lasts, timeouts)] = Ending.TIMED_OUT
    endings[np.isin(lasts, terminals)] = Ending.TERMINATED
    found += odd_flags(lengths, NO_ROWS, np.concatenate([terminals, timeouts, dones]))
    return endings


def _detect(location: Location) -> bool:
    """Version 1 kept its metadata in `meta_data`, and is refused by name."""
    return any((location.path / name).is_file() for name in (INFO, "meta_data/info.json"))


FORMAT = Format(
    "lerobot",
    _detect,
    _open,
    write_lerobot,
    options=("columns",),
    is_folder=True,
    one_layout=True,
)
