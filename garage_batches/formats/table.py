"""Any table with a row for each step: HDF5, `.npz`, Parquet, a dict of arrays or a DataFrame."""

from collections.abc import Mapping
from typing import Any

from garage_batches.core.arrays import take
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import layout_of
from garage_batches.core.messages import Message, sentences
from garage_batches.core.nest import Nest, leaves
from garage_batches.files.containers import zips
from garage_batches.tables import refusals
from garage_batches.tables.flat import add_time_limits, find_runs
from garage_batches.tables.mapping import BOUNDARIES, Columns, listing, map_columns, names_in
from garage_batches.tables.raw import raw_table
from garage_batches.tables.source import Format, Location, Options, RawData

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
_OUTCOMES = ("rewards", "terminals", "timeouts", "dones")


def _open(location: Location, options: Options) -> RawData:
    named = {name: x for name, x in location.keys.items() if name != "__index_level_0__"}
    if not named and location.start.startswith(zips.SIGNATURE):
        raise refusals.unknown_zip(list(zips.sizes_in(location.file)))
    _refuse_rllib(named)
    names = _names(named, options.columns or {})
    fields = map_columns(named, {}, names, boundaries=BOUNDARIES)
    for name in ("observations", "actions"):
        _refuse_odd_cells(fields[name], name)
    _refuse_batched(named, fields)
    if "timeouts" not in names:
        add_time_limits(fields, named)
    lengths, endings, flags, findings = find_runs(fields, options)
    return RawData.of(raw_table(lengths, endings, fields, findings, flags=flags))


def spelled_like(field: str, named: Mapping[str, Nest]) -> list[str]:
    """The columns that have one of a field's usual names.

    TorchRL and LeRobot put a step's outcome under `next`. TorchRL's own flags are the last step's.
    """
    words = _SPELLINGS[field].split()
    if field in _OUTCOMES:
        group = named.get("next")
        names = [*named, *(f"next/{key}" for key in (group if isinstance(group, dict) else ()))]
        if found := [x for x in names if x[:5] in ("next/", "next.") and x[5:].lower() in words]:
            return found
    return [name for name in named if name.lower() in words]


def _refuse_batched(named: Mapping[str, Nest], fields: Mapping[str, Nest]) -> None:
    if "next" in named and len(getattr(fields.get("dones"), "shape", ())) > 2:
        raise StorageError(
            "It seems to be a TorchRL rollout of several environments. Pass rollout.reshape(-1), "
            "which puts them one after another."
        )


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
                "see docs/reference/formats.md."
            )


def _names(named: Mapping[str, Nest], given: Columns) -> Columns:
    """The caller's choices, and for each other field the one column that is spelled like it."""
    taken = set(names_in(given))
    spelled = {
        field: [name for name in spelled_like(field, named) if name not in taken]
        for field in _SPELLINGS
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
    # In OGBench's files, the row that `terminals` marks is no step.
    is_ogbench = {"observations", "actions", "terminals"} <= named.keys() and len(names) == 3
    needed = ["observations", "actions", *["rewards"] * is_ogbench]
    unsure |= {field: [] for field in needed if field not in names | unsure}
    if not (names | unsure).keys() & {*BOUNDARIES, "next_observations"}:
        unsure["episode"] = []
    if unsure:
        raise StorageError(_advice(named, given, unsure, is_table=bool(names)))
    return names


def _next_names(named: Mapping[str, Nest], names: Any) -> Any:
    """The names of the next observations that go with these, or None if any is absent."""
    if isinstance(names, str):
        if isinstance(group := named.get("next"), dict) and _has(group, names):
            return f"next/{names}"
        head, slash, rest = names.partition("/")
        wanted = [form.format(head.lower()) for form in ("next_{}", "{}_next", "next{}", "new_{}")]
        found = [name for name in named if name.lower() in wanted]
        return found[0] + slash + rest if len(found) == 1 else None
    if isinstance(names, Mapping):
        members = {key: _next_names(named, sub) for key, sub in names.items()}
        return members if all(members.values()) else None
    several = [_next_names(named, name) for name in names]
    return several if all(several) else None


def _has(group: Nest, name: str) -> bool:
    head, _, rest = name.partition("/")
    return isinstance(group, dict) and head in group and (not rest or _has(group[head], rest))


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
    said.append(Message("Say which hold what, as in $columns.", columns=example))
    if unsure.get("observations") == [] or unsure.get("actions") == []:
        said.append("A list of names is stacked into one vector.")
    if unsure.get("rewards") == []:
        said += [
            Message("If it is from OGBench, pass $format instead.", format="ogbench"),
            Message("If it is in D4RL's layout and has no rewards, pass $format.", format="d4rl"),
        ]
    if unsure.get("episode") == []:
        said.append(
            Message(
                "Episodes come from terminals and timeouts, dones, episode (an id), step (a "
                "counter) or next_observations. If all the rows are one, pass $columns.",
                columns={"episode": None},
            )
        )
    return sentences(*said)


FORMAT = Format(
    "table", Location.is_table, _open, options=("ends", "columns"), compares_images=True
)
