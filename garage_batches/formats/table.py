"""Any table with a row for each step: HDF5, `.npz`, Parquet, a dict of arrays or a DataFrame."""

import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, take
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import layout_of
from garage_batches.core.nest import Nest, in_order_of, leaves, map_leaves
from garage_batches.core.run_index import Ending
from garage_batches.formats import npz, refusals
from garage_batches.formats.columns import NO_ROWS, InMemory, flagged, id_changes, is_image, size_of
from garage_batches.formats.errors import refusal, wrong_size
from garage_batches.formats.mapping import BOUNDARIES, Columns, listing, map_columns, names_in
from garage_batches.formats.parts import make_part, odd_flags, split, warning_at
from garage_batches.formats.repair import changes
from garage_batches.formats.source import Format, Location, Options, Source

_SEEN = "observations observation obs states state"
_SPELLINGS = {
    "observations": _SEEN,
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew",
    "next_observations": " ".join(f"next_{x} {x}_next new_{x}" for x in _SEEN.split()),
    "terminals": "terminals terminal terminated terminateds terminations is_terminal",
    "timeouts": "timeouts timeout truncated truncateds truncations",
    "dones": "dones done",
    "episode": "episode episodes episode_id episode_ids episode_index eps_id traj_id trajectory_id",
    "step": "step steps step_id step_index frame_index timestep timesteps t",
}
_FLAGS = ("terminals", "timeouts", "dones")


def _open(location: Location, options: Options) -> Source:
    named = {name: x for name, x in location.keys.items() if name != "__index_level_0__"}
    if not named and location.start.startswith(npz.SIGNATURE):
        with zipfile.ZipFile(location.path) as archive:
            raise refusals.unknown_zip(archive.namelist())
    _refuse_rllib(named)
    names = _names(named, options.columns or {})
    fields = map_columns(named, {}, names, boundaries=BOUNDARIES)
    for name in ("observations", "actions"):
        _refuse_odd_cells(fields[name], name)
    sizes = [x.shape[0] for _, x in leaves(fields.get("rewards", fields["actions"])) if x.shape]
    rows = size_of(fields["rewards"], "rewards") if "rewards" in fields else max(sizes, default=0)
    lengths, endings, findings = _episodes(fields, rows)
    return Source.of(make_part(lengths, endings, fields, findings))


def _refuse_rllib(named: Mapping[str, Nest]) -> None:
    packed = named.get("obs") if "eps_id" in named else named.get("item")
    if hasattr(packed, "dtype") and packed.dtype.kind in "OUS":  # type: ignore[union-attr]
        raise StorageError(refusals.RLLIB)


def _refuse_odd_cells(nest: Nest, name: str) -> None:
    for _, x in leaves(nest):
        if x.dtype.kind == "O":
            raise StorageError(
                f"The cells of {name} are missing, differ in shape, or are objects, which are "
                "never unpickled."
            )
        is_text = x.dtype.kind == "U" and len(x.shape) == 1 and x.shape[0]
        if is_text and take(x, slice(0, 1))[0].startswith(("[", "array(", "tensor(")):
            raise StorageError(
                f"The cells of {name} are arrays printed as text. Split them into numbers first: "
                "see docs/formats.md."
            )


def _names(named: Mapping[str, Nest], given: Columns) -> Columns:
    """The caller's choices, and for each other field the one column that is spelled like it."""
    taken = set(names_in(given))
    spelled = {
        field: [name for name in named if name.lower() in words.split() and name not in taken]
        for field, words in _SPELLINGS.items()
    }
    following = spelled.pop("next_observations")
    found = {field: names for field, names in spelled.items() if field not in given}
    names: dict[str, Any] = {field: x[0] for field, x in found.items() if len(x) == 1} | dict(given)
    if "next_observations" not in given and "observations" in names:
        seen, others = names["observations"], spelled["observations"]
        if pair := _next_names(named, seen):
            names["next_observations"] = pair
        elif len(following) == 1 and others in ([], [seen]) and seen in list(named):
            is_alike = layout_of(named[seen]) == layout_of(named[following[0]])
            names |= {"next_observations": following[0]} if is_alike else {}
    unsure = {field: candidates for field, candidates in found.items() if len(candidates) > 1}
    unsure |= {f: [] for f in ("observations", "actions", "rewards") if f not in names | unsure}
    if not (names | unsure).keys() & {*BOUNDARIES, "next_observations"}:
        unsure["episode"] = []
    if unsure:
        raise StorageError(_advice(named, given, unsure, is_table=bool(names)))
    return names


def _next_names(named: Mapping[str, Nest], names: Any) -> Any:
    """The names of the next observations that go with these, or None if any is absent."""
    if isinstance(names, str):
        head, slash, rest = names.partition("/")
        wanted = [form.format(head.lower()) for form in ("next_{}", "{}_next", "next{}", "new_{}")]
        found = [name for name in named if name.lower() in wanted]
        return found[0] + slash + rest if len(found) == 1 else None
    if isinstance(names, Mapping):
        members = {key: _next_names(named, sub) for key, sub in names.items()}
        return members if all(members.values()) else None
    several = [_next_names(named, name) for name in names]
    return several if all(several) else None


def _advice(
    named: Mapping[str, Nest], given: Columns, unsure: Mapping[str, list[str]], is_table: bool
) -> str:
    example = {**given, **{field: (names or ["NAME"])[0] for field, names in unsure.items()}}
    said = [listing(named)]
    if not is_table:
        said = [f"{said[0].replace(' are ', ', ', 1)[:-1]}, are those of no known format."]
    elif absent := [field for field, names in unsure.items() if not names]:
        said.insert(0, f"It lacks {', '.join(absent)}, under any of the usual names.")
    for field, names in unsure.items():
        said += [f"Any of {names} may hold the {field}."] * bool(names)
    said.append(
        f"Say which hold what, as in columns={json.dumps(example).replace('null', 'None')}."
    )
    if unsure.get("observations") == [] or unsure.get("actions") == []:
        said.append("A list of names is stacked into one vector.")
    if unsure.get("rewards") == []:
        said.append('If it has no rewards, pass columns={"rewards": None}.')
        if {"observations", "actions", "terminals"} <= named.keys():
            said.append("If it is from OGBench, pass format='ogbench' instead.")
    if unsure.get("episode") == []:
        said.append(
            "Episodes come from terminals and timeouts, dones, episode (an id), step (a counter) "
            'or next_observations. If all the rows are one, pass columns={"episode": None}.'
        )
    return " ".join(said)


def _episodes(fields: dict[str, Nest], rows: int) -> tuple[Rows, NDArray[Any], list[Finding]]:
    """The lengths, the endings and what is odd. This uses up the fields that mark the episodes."""
    flags = {name: flagged(fields.pop(name), name, rows) for name in _FLAGS if name in fields}
    terminals, timeouts, dones = (flags.get(name, NO_ROWS) for name in _FLAGS)
    ids, counter = (_of_length(fields.pop(name, None), name, rows) for name in ("episode", "step"))
    bare = NO_ROWS if ids is None else id_changes(ids)
    again = NO_ROWS if ids is None else _returns(ids, bare)
    if counter is not None:
        step = take(counter, slice(0, size_of(counter, "step"))).reshape(-1)
        restarts = np.flatnonzero(np.ma.filled(step[1:] <= step[:-1], False))
        if len(restarts) and step.min() in (0, 1) and np.median(np.diff(step)) == 1:
            fields["step"] = InMemory(step - step.min())  # so that missing rows are found
        bare = np.union1d(bare, restarts)
    by_breaks = not (flags or len(bare)) and "next_observations" in fields
    if by_breaks:
        bare = _breaks(fields["next_observations"], fields["observations"], rows)
    lengths, endings = split(rows, np.concatenate([bare, *flags.values()]), terminals, timeouts)
    lasts = np.cumsum(lengths) - 1
    if len(bare) or not flags:
        endings[endings == Ending.CUT] = Ending.UNKNOWN
    # Beside one flag that gives a reason, an end with no such flag has the other reason.
    done = Ending.COMPLETE
    if ("terminals" in flags) != ("timeouts" in flags):
        done = Ending.TIMED_OUT if "terminals" in flags else Ending.TERMINATED
    is_done = np.isin(lasts, np.setdiff1d(dones, np.union1d(terminals, timeouts)))
    endings[is_done] = done
    findings = odd_flags(lengths, np.union1d(terminals, np.setdiff1d(dones, timeouts)), timeouts)
    message = "An episode's id comes back after other rows. If episodes are mixed, sort the rows."
    findings += warning_at("unordered", message, lengths, again)
    if by_breaks and rows < 2 * len(bare):
        message = "Most rows do not lead to the next, so they may have been shuffled."
        findings.append(Finding("warning", "unordered", message, case="breaks"))
    return lengths, endings, findings


def _of_length(column: Nest, name: str, rows: int) -> Nest:
    if column is None:
        return None
    if isinstance(column, dict) or column.shape[1:] not in ((), (1,)) or column.dtype.kind in "OV":
        raise StorageError(f"{name} must hold one number or text in each row.")
    if column.shape[:1] != (rows,):
        raise refusal(wrong_size(name, (), rows, (*column.shape, 0)[0]))
    return column


def _returns(ids: Nest, lasts: Rows) -> Rows:
    """The rows at which an id starts again."""
    firsts = np.append(0, lasts + 1)[: ids.shape[0]]
    _, new = np.unique(take(ids, firsts).reshape(-1), return_index=True)
    return np.delete(firsts, new)


def _breaks(following: Nest, seen: Nest, rows: int) -> Rows:
    """The rows whose next observation is not the next row's. Floats spare reading images."""
    shapes = [map_leaves(lambda x: x.shape, nest) for nest in (following, seen)]
    if shapes[0] != shapes[1] or any(x.shape[:1] != (rows,) for _, x in leaves(seen)):
        raise StorageError(
            f"With {rows:,} rows, next_observations of {shapes[0]} and observations of {shapes[1]} "
            "cannot tell where episodes end."
        )
    no_floats = all(is_image(x) or x.dtype.kind != "f" for _, x in leaves(seen))
    following = in_order_of(seen, following)
    return changes(following, seen, np.ones(rows, bool), np.full(rows, no_floats))


FORMAT = Format("table", Location.is_table, _open, options=("columns",), compares_images=True)
