"""ManiSkill's trajectories, of versions 2 and 3: an HDF5 file with a `.json` beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.files.file import read_json
from garage_batches.files.paths import exists, in_order
from garage_batches.store.metadata import SEEDS
from garage_batches.tables.episodes import (
    absent,
    as_metadata,
    ending_of,
    episode,
    flag_rows,
    require_hdf5,
    rows_of,
    sole_hdf5,
    stated,
    usual_names,
)
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData

_NAME = re.compile("traj_[0-9]+")
_FLAGS = ("terminated", "truncated")


def _detect(location: Location) -> bool:
    found = sole_hdf5(location)
    return found is not None and any(map(_NAME.fullmatch, found.keys))


def _open(location: Location, options: Options) -> RawData:
    path, file = require_hdf5(location)
    names = in_order(filter(_NAME.fullmatch, file))
    if not names:
        raise StorageError(f"It has no group traj_N. Its keys are {list(file)!s:.200}.")
    metadata, findings = _metadata(path.with_suffix(".json"), names)
    if isinstance(env_id := stated(metadata, "env_info", "env_id"), str):
        metadata["env_id"] = env_id
    limit = stated(metadata, "env_info", "max_episode_steps")
    return RawData.by_episode(
        lambda name: _trajectory(file.group(name), options), names, options
    )._replace(
        max_episode_length=limit if type(limit) is int and limit > 0 else None,
        findings=findings,
        metadata=metadata,
    )


def _metadata(path: Path, names: list[str]) -> tuple[dict[str, Any], list[Finding]]:
    """The `.json`, with the seeds and their control mode in place of its list of episodes."""
    if not exists(path):
        message = f"There is no {path.name}, which would give the time limit and the seeds."
        return {}, [Finding("note", "skipped", message, field=path.name)]
    try:
        contents = read_json(path)
        listed = {f"traj_{entry['episode_id']}": entry for entry in contents.pop("episodes", ())}
    except (StorageError, KeyError, TypeError):
        message = f"{path.name} cannot be read, so the time limit and the seeds are left out."
        return {}, [Finding("warning", "skipped", message, field=path.name)]
    seeds = (listed.get(name, {}).get("episode_seed") for name in names)
    metadata = as_metadata(contents) | {SEEDS: [s if type(s) is int else None for s in seeds]}
    if len(modes := {str(entry.get("control_mode")) for entry in listed.values()} - {"None"}) == 1:
        metadata["control_mode"] = modes.pop()
    if missing := in_order(listed.keys() - set(names)):
        message = (
            f"{path.name} lists {len(listed):,} episodes, but the file lacks {missing!s:.200}."
        )
        return metadata, [absent(message, path.name)]
    message = (
        f"{path.name} lists {len(listed):,} episodes, but there are {len(names):,}. All are read."
    )
    stale = [Finding("warning", "conflict", message, field=path.name)]
    return metadata, stale if len(listed) < len(names) else []


def _trajectory(group: Mapping[str, Nest], options: Options) -> RawTable:
    """The published demonstrations have no `obs`. Version 2 has no end flags.

    A recording may go on after either flag, so they are infos too.
    """
    named = dict(group)
    flags = {key: named[key] for key in _FLAGS if key in named}
    defaults = usual_names(
        named,
        options.columns,
        observations=["obs", "env_states"],
        actions=["actions"],
        rewards=["rewards"],
    )
    if defaults.get("observations") != "obs":
        named.pop("obs", None)
    fields = map_columns(named, defaults, options.columns)
    steps = rows_of(fields["actions"])
    otherwise = Ending.CUT if len(flags) == len(_FLAGS) else Ending.UNKNOWN
    terminals, timeouts = (flag_rows(flags, key, steps) for key in _FLAGS)
    return episode(fields, ending_of(steps, terminals, timeouts, otherwise))


FORMAT = Format("maniskill", _detect, _open, options=("columns",))
