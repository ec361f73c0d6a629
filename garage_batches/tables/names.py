"""Finding a table's columns by their usual names, and the advice where that fails."""

from collections.abc import Mapping
from typing import Any

from garage_batches.core.errors import StorageError
from garage_batches.core.layout import layout_of
from garage_batches.core.messages import Message, sentences
from garage_batches.core.nest import Nest
from garage_batches.tables.episodes import rows_of
from garage_batches.tables.mapping import (
    BOUNDARIES,
    END_FLAGS,
    ROW_NUMBERS,
    Columns,
    listing,
    names_in,
)
from garage_batches.tables.row_numbers import divides

_SEEN = "observations observation obs states state"
_SPELLINGS = {
    "observations": _SEEN,
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew",
    "next_observations": " ".join(f"next_{x} {x}_next new_{x}" for x in _SEEN.split()),
    "terminals": "terminals terminal terminated terminateds terminations is_terminal",
    "timeouts": "timeouts timeout truncated truncateds truncations",
    "dones": "dones done episode_terminals",
    "episode": "episode episodes episode_id episode_ids episode_index eps_id traj_id trajectory_id",
    "step": "step steps step_id step_index frame_index timestep timesteps t",
}
SPELLINGS = {field: words.split() for field, words in _SPELLINGS.items()}
_EPISODES = ("episode", "ep", "traj", "trajectory")
_ROW_NUMBERS = {
    kind: [f"{x}_{word}" for x in _EPISODES for word in words.split()]
    for kind, words in (("starts", "starts start"), ("lengths", "lengths lens"), ("ends", "ends"))
}
_ROW_NUMBERS["starts"].append("is_first")
_OUTCOMES = ("rewards", *END_FLAGS)


def spelled_like(field: str, named: Mapping[str, Nest]) -> list[str]:
    """The columns that have one of a field's usual names.

    TorchRL and LeRobot put a step's outcome under `next`. TorchRL's own flags are the last step's.
    """
    words = SPELLINGS[field]
    if field in _OUTCOMES:
        group = named.get("next")
        names = [*named, *(f"next/{key}" for key in (group if isinstance(group, dict) else ()))]
        if found := [x for x in names if x[:5] in ("next/", "next.") and x[5:].lower() in words]:
            return found
    return [name for name in named if name.lower() in words]


def row_numbers(named: Mapping[str, Nest], rows: int) -> dict[str, str]:
    """The names of the columns that are spelled like starts, lengths or ends, and fit the rows."""
    return {
        kind: name
        for kind, words in _ROW_NUMBERS.items()
        for name in named
        if name.lower() in words and divides(kind, named[name], rows)
    }


def usual_columns(named: Mapping[str, Nest], given: Columns, *, of_table: bool = True) -> Columns:
    """The caller's choices, and for each other field the one column that is spelled like it.

    A table must have a column that marks its episodes. One episode needs none, and its ids and
    step numbers are not taken unasked.
    """
    taken = set(names_in(given))
    spelled = {
        field: [name for name in spelled_like(field, named) if name not in taken]
        for field in SPELLINGS
        if of_table or field not in ("episode", "step")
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
    is_numbered = any(given.get(kind) for kind in ROW_NUMBERS)
    if is_numbered and "episode" in found:
        del found["episode"]
        names.pop("episode", None)
    elif of_table and not (is_numbered or "episode" in names) and "actions" in names:
        rows = rows_of(named.get(names_in(names["actions"])[0], {}))
        names = {k: x for k, x in row_numbers(named, rows).items() if x not in taken} | names
    unsure = {field: candidates for field, candidates in found.items() if len(candidates) > 1}
    # In OGBench's files, the row that `terminals` marks is no step.
    is_ogbench = (
        of_table and {"observations", "actions", "terminals"} <= named.keys() and len(names) == 3
    )
    needed = ["observations", "actions", *["rewards"] * is_ogbench]
    unsure |= {field: [] for field in needed if field not in names | unsure}
    if of_table and not (names | unsure).keys() & {*BOUNDARIES, *ROW_NUMBERS, "next_observations"}:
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


def _with_row_numbers(named: Mapping[str, Nest], example: Columns) -> Columns:
    """An example with, in place of ids, the one short column that would divide the rows."""
    names = names_in(example.get("actions")) or spelled_like("actions", named)
    if names and names[0] in named:
        rows = rows_of(named[names[0]])
    else:  # there may be more observations than steps, but no column of steps is far shorter
        sizes = [rows_of(x) for x in named.values()]
        rows = min((size for size in sizes if 2 * size > max(sizes)), default=0)
    short = {name: x for name, x in named.items() if 1 < rows_of(x) < rows}
    found = [
        (kind, name) for kind in ROW_NUMBERS for name in short if divides(kind, short[name], rows)
    ]
    return (
        {**{k: x for k, x in example.items() if k != "episode"}, **dict(found[:1])}
        if found
        else example
    )


def _advice(
    named: Mapping[str, Nest], given: Columns, unsure: Mapping[str, list[str]], is_table: bool
) -> str:
    example: Columns = {
        **given,
        **{field: (names or ["NAME"])[0] for field, names in unsure.items()},
    }
    if unsure.get("episode") == []:
        example = _with_row_numbers(named, example)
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
                "counter), next_observations, or their starts, lengths or ends as row numbers. If "
                "all the rows are one, pass $columns.",
                columns={k: x for k, x in example.items() if k not in ROW_NUMBERS}
                | {"episode": None},
            )
        )
    return sentences(*said)
