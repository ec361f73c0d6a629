"""Folders with one `.npz` for each episode, as DreamerV2, DrQ-v2 and ExORL write them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.nodes import Take
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import zips
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import files_in, is_folder
from garage_batches.tables.columns import flagged
from garage_batches.tables.episodes import (
    are_zero,
    early_flags,
    ending_of,
    episode,
    flag_rows,
    rows_of,
    unclaimed,
    usual_names,
)
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.names import spelled_like
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData

# Time, id, the next chunk's id and length. DreamerV2's names have one id.
_CHUNK_NAME = re.compile(r"\d{8}T\d{6}(F\d+)?-\w+-\w+-\d+\.npz", re.IGNORECASE)
_FLAGS = ("is_first", "is_last", "is_terminal")
_NOT_OBSERVED = re.compile(r"discount|logprob|log_.*")
# The keys that tell these files from tables, whose rows are aligned otherwise.
_OF_EPISODES = ("discount", "is_first")
_OF_TABLES = ("actions", "done", "dones", "terminal", "terminals", "next_observation", "next_obs")
_NO_RESET_ROW = (
    "Row 0 must be the reset, with a zero action and reward, and the names must be those of "
    "DreamerV2 or DrQ-v2. If each row has the action that was taken from it, pass $format and "
    "$pairing."
)


def _detect(location: Location) -> bool:
    if not location.start.startswith(zips.SIGNATURE):
        return bool(files_in(location.path, ".npz"))
    return has_reset_row(location.keys)


def _open(location: Location, options: Options) -> RawData:
    paths = files_in(location.path, ".npz") or [location.path.absolute()]
    if is_folder(paths[0]):
        raise StorageError("The folder has no .npz files.")
    if chunk := next((path for path in paths if _CHUNK_NAME.fullmatch(path.name)), None):
        raise _chunks(f"{chunk.name} is named like")
    return RawData.by_episode(lambda path: _episode(path, location, options), paths, options)


def _chunks(evidence: str) -> StorageError:
    return StorageError(
        f"{evidence} one of DreamerV3's replay chunks, which are not read: they are linked pieces "
        "of a stream, with actions in other rows than an episode's. Load them with DreamerV3, and "
        "pass read a dict for each episode, with all its observations, and its actions but for "
        "the last and its rewards but for the first."
    )


def has_reset_row(named: Mapping[str, Nest]) -> bool:
    """Whether the keys are those of these episodes, and not of a table."""
    has_marks = "action" in named and any(key in named for key in _OF_EPISODES)
    return has_marks and not any(key in named for key in _OF_TABLES)


def has_table_rows(named: Mapping[str, Nest]) -> bool:
    """Whether a file has the names of a table or of time steps, and shows no reset row instead."""
    if "step_type" in named:
        return True
    names = {x: spelled_like(x, named) for x in ("observations", "actions", "rewards")}
    if not (_is_table(named) and names["observations"] and names["actions"]):
        return False
    fields = {field: named[found[0]] for field, found in names.items() if found}
    has_final = rows_of(fields["observations"]) != rows_of(fields["actions"])
    return has_final or not _begins_with_zeros(fields)


def _is_table(named: Mapping[str, Nest]) -> bool:
    return bool(named.keys() & _OF_TABLES) and not named.keys() & _OF_EPISODES


def _episode(path: Path, location: Location, options: Options) -> RawTable:
    with as_storage_error(path):
        return episode_of(Location(path, location.stack).keys, options)


def episode_of(keys: Mapping[str, Nest], options: Options) -> RawTable:
    """Row 0 is the reset. Each later row has the action that led to it, and that step's reward."""
    named = {key: x for key, x in keys.items() if key not in _FLAGS}
    flags = {key: keys[key] for key in _FLAGS if key in keys}
    fields = map_columns(named, _defaults(named, options), options.columns)
    rows = rows_of(fields["actions"])
    if "stepid" in named or flag_rows(flags, "is_first", rows).any():
        raise _chunks("It has step ids, or a reset after its first row, like")
    ending, early, findings = _ending(flags, named.get("discount"), rows)
    fields["env_infos"] = fields.get("env_infos", {}) | early
    if rows and rows_of(fields["observations"]) == rows:
        if _is_table(keys) or not _begins_with_zeros(fields):
            raise StorageError(Message(_NO_RESET_ROW, format="episodes", pairing="before"))
        _drop_reset_row(fields)
    return episode(fields, ending, findings)


def _defaults(named: dict[str, Nest], options: Options) -> dict[str, Any]:
    """DrQ-v2 has one array of observations. Dreamer stores each member under its own key."""
    names = usual_names(
        named, options.columns, actions=["action", "actions"], rewards=["reward", "rewards"]
    )
    seen = next((name for name in ("observation", "observations", "obs") if name in named), None)
    rest = unclaimed(named, names, options.columns)
    rest = {key: name for key, name in rest.items() if not _NOT_OBSERVED.fullmatch(key)}
    if not (seen or rest):
        return names | usual_names(named, options.columns, observations=["observation"])
    return names | {"observations": seen or rest}


def _ending(
    flags: dict[str, Nest], discount: Nest, rows: int
) -> tuple[Ending, dict[str, Nest], list[Finding]]:
    """The ending, and `early_flags`.

    `is_terminal` overrules the discount, which some writers zero at time-outs too. Others keep it
    at 1 whatever happens, so by itself that says nothing.
    """
    has_terminal, has_last = "is_terminal" in flags, "is_last" in flags
    terminals, lasts = (flag_rows(flags, key, rows) for key in ("is_terminal", "is_last"))
    early, findings = early_flags(rows, is_terminal=terminals, is_last=lasts)
    if not has_terminal and discount is not None:
        terminals = flagged(discount, "discount", rows, 0)
    # A file is written when its episode ends, so only `is_last` can say that it had not.
    otherwise = Ending.CUT if has_last else Ending.TIMED_OUT if has_terminal else Ending.UNKNOWN
    ending = ending_of(rows, terminals, lasts, otherwise)
    if ending == Ending.TIMED_OUT and not has_terminal and discount is None:
        ending = Ending.COMPLETE
    return ending, early, findings


def _begins_with_zeros(fields: dict[str, Nest]) -> bool:
    return are_zero((fields["actions"], fields.get("rewards", {})), np.array([0]))


def _drop_reset_row(fields: dict[str, Nest]) -> None:
    """The other infos say something of the reset, so `episode` keeps their first rows."""

    def rest(x: Nest) -> Nest:
        return Take(x, slice(1, None)) if x.shape else x

    for name in fields.keys() & ("actions", "rewards", "agent_infos"):
        fields[name] = map_leaves(rest, fields[name])
    if "discount" in fields.get("env_infos", {}):
        fields["env_infos"]["discount"] = rest(fields["env_infos"]["discount"])


FORMAT = Format("episode_npz", _detect, _open, options=("columns",))
