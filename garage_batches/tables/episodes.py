"""What the formats share that have a group, a record or a file for each episode."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import NO_ROWS
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Blank, Message
from garage_batches.core.nest import Nest, leaves, map_with_paths
from garage_batches.core.nodes import Take
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import hdf5
from garage_batches.files.paths import files_in
from garage_batches.tables.columns import flagged
from garage_batches.tables.mapping import Columns, listing, map_columns
from garage_batches.tables.raw import RawTable, raw_table, warning_at
from garage_batches.tables.source import Location

HDF5_SUFFIXES = (".hdf5", ".h5")

_MAX_METADATA_DEPTH = 32


def sole_hdf5(location: Location) -> Location | None:
    """An HDF5 file, given as itself or as a folder that has no other."""
    if len(files := files_in(location.path, *HDF5_SUFFIXES)) == 1:
        location = Location(files[0], location.stack)
    return location if location.start.startswith(hdf5.SIGNATURE) else None


def require_hdf5(location: Location) -> tuple[Path, hdf5.Hdf5]:
    """The path and the contents of `sole_hdf5`."""
    if (found := sole_hdf5(location)) is None:
        raise StorageError("It is not an HDF5 file, or a folder with exactly one.")
    keys: Any = found.keys
    return found.path, keys


def usual_names(
    named: Mapping[str, Nest], columns: Columns | None, **spellings: Sequence[str]
) -> dict[str, Any]:
    """For each field, the first of its spellings that has any values.

    Raises:
        StorageError: There is none for the observations or actions, and `columns` names none.
    """
    found = {}
    for field, names in spellings.items():
        present = [name for name in names if name in named and _has_values(named[name])]
        if present:
            found[field] = present[0]
        elif field in ("observations", "actions") and field not in (columns or {}):
            raise StorageError(
                Message(
                    f"It has no {' or '.join(names)}. {listing(named)} Name the {field} with "
                    "$columns, as one of those, a list or a dict of them.",
                    columns={field: Blank.NAMES},
                )
            )
    return found


def _has_values(nest: Nest) -> bool:
    return any(math.prod(x.shape[1:]) for _, x in leaves(nest))


def unclaimed(named: Mapping[str, Nest], defaults: Columns, columns: Columns | None) -> Nest:
    """The names of the columns that are no other field, for formats that observe all the rest."""
    others = {k: v for k, v in (columns or {}).items() if k not in ("observations", "env_infos")}
    rest = map_columns(named, defaults, others)["env_infos"]
    return dict(map_with_paths(lambda path, _: "/".join(path), rest))


def rows_of(nest: Nest) -> int:
    """The number of rows of a nest's first column. `raw_table` holds the others to it."""
    return next((x.shape[0] for _, x in leaves(nest) if x.shape), 0)


def episode(
    fields: Mapping[str, Nest], ending: Ending, findings: Sequence[Finding] = ()
) -> RawTable:
    """One episode, with a step for each action.

    Observations with one row more end in the final one. Of infos with one row more, the first is
    the reset's, and goes to `episode_infos`.
    """
    steps = rows_of(fields["actions"])
    infos, at_reset = _split_resets(fields.get("env_infos", {}), steps)
    fields = {
        **fields,
        "env_infos": infos,
        "episode_infos": at_reset | fields.get("episode_infos", {}),
    }
    has_final = rows_of(fields["observations"]) == steps + 1 and "next_observations" not in fields
    extra_rows: Any = {"observations": "last"} if has_final else {}
    return raw_table(np.array([steps]), np.array([ending]), fields, findings, extra_rows=extra_rows)


def _split_resets(infos: Mapping[str, Nest], steps: int) -> tuple[dict[str, Nest], dict[str, Nest]]:
    """The steps' infos, and the first rows of those that have one row more."""
    of_steps = dict(infos)
    of_reset: dict[str, Nest] = {}
    for key, x in infos.items():
        if isinstance(x, dict):
            of_steps[key], reset = _split_resets(x, steps)
            of_reset |= {key: reset} if reset else {}
        elif x.shape[:1] == (steps + 1,) and x.dtype.kind not in "OV":
            of_steps[key] = Take(x, slice(1, None))
            of_reset[key] = take(x, slice(0, 1))
    return of_steps, of_reset


def are_zero(nest: Nest, rows: Rows) -> bool:
    """Whether these rows could be padding. Some writers put NaN or a null there instead of 0."""
    numbers = (x for _, x in leaves(nest) if x.shape and x.dtype.kind in "biuf")
    found = (np.ma.filled(take(x, rows[rows < x.shape[0]]), 0) for x in numbers)
    return not any(np.nan_to_num(x).any() for x in found)


def flag_rows(named: dict[str, Nest], name: str, rows: int) -> Rows:
    """Remove a column of flags, if there is one, and give the rows at which it is set."""
    return flagged(named.pop(name), name, rows) if name in named else NO_ROWS


def ending_of(rows: int, terminals: Rows, timeouts: Rows, otherwise: Ending) -> Ending:
    """How an episode ends, by the flags on its last row. Termination wins."""
    if rows - 1 in terminals:
        return Ending.TERMINATED
    return Ending.TIMED_OUT if rows - 1 in timeouts else otherwise


def early_flags(rows: int, **flags: Rows) -> tuple[dict[str, Nest], list[Finding]]:
    """The end flags that are set before an episode's last row, as infos, and a finding."""
    early = {name: at[at < rows - 1] for name, at in flags.items()}
    infos = {name: np.isin(np.arange(rows), flags[name]) for name, at in early.items() if len(at)}
    message = "An end flag in the middle of an episode ends nothing, and is kept in env_infos."
    at = np.unique(np.concatenate(list(early.values())))
    return infos, warning_at("ignored-flag", message, np.array([rows]), at)


def absent(message: str, field: str) -> Finding:
    """The finding for a set that lacks episodes or files that it declares."""
    return Finding("error", "incomplete", message, field=field)


def left_out(finding: Finding) -> RawTable:
    """One stored episode of which nothing can be read, for the reason that an error gives."""
    finding = attrs.evolve(finding, places=np.zeros((1, 3), np.int64), count=1)
    return raw_table(np.zeros(1, np.int64), np.array([Ending.UNKNOWN]), {}, [finding])


def one_row(value: object) -> NDArray[Any]:
    """An episode info."""
    return np.array([value])


def stated(nest: Any, *keys: object) -> Any:
    """What JSON or a step's infos have under these keys, or None."""
    for key in keys:
        nest = nest.get(key) if isinstance(nest, Mapping) else None
    return nest


def as_metadata(value: Any, depth: int = 0) -> Any:
    """Attributes as strict JSON. Text that holds a JSON object is parsed, and NaN becomes text."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping) and depth < _MAX_METADATA_DEPTH:
        return {str(key): as_metadata(x, depth + 1) for key, x in value.items()}
    if isinstance(value, (list, tuple)) and depth < _MAX_METADATA_DEPTH:
        return [as_metadata(x, depth + 1) for x in value]
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else str(value)
