"""The argument `columns`: which of a file's named columns make up each field."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from garage_batches.core.casts import common_dtype
from garage_batches.core.columns import Column, join_rows
from garage_batches.core.errors import StorageError
from garage_batches.core.images import is_image
from garage_batches.core.layout import RowType
from garage_batches.core.messages import Message
from garage_batches.core.nest import MAX_DEPTH, Nest, leaves
from garage_batches.core.nodes import Map
from garage_batches.tables.columns import pick

Names: TypeAlias = str | Sequence[str] | Mapping[str, "Names"]
"""One column, several that are stacked into one vector, or a dict of those."""

Columns: TypeAlias = Mapping[str, Names | None]
"""The columns of each field. None says that the file has none."""

VALUES = ("observations", "actions", "rewards", "next_observations", "env_infos", "agent_infos")
END_FLAGS = ("terminals", "timeouts", "dones")
BOUNDARIES = (*END_FLAGS, "episode", "step")
ROW_NUMBERS = ("starts", "lengths", "ends")


def check_columns(columns: object) -> None:
    """Refuse an argument of the wrong form, before any file is opened."""

    def is_names(names: object, depth: int) -> bool:
        if isinstance(names, Mapping) and names and depth < MAX_DEPTH:
            return all(isinstance(k, str) and is_names(x, depth + 1) for k, x in names.items())
        several = names if isinstance(names, (list, tuple)) and names else [names]
        return all(isinstance(name, str) for name in several)

    if not isinstance(columns, Mapping | None):
        raise TypeError(
            Message(
                f'$columns must be a dict, such as {{"actions": "a"}}, not {columns!r:.60}.',
                columns=None,
            )
        )
    for field, names in (columns or {}).items():
        if field not in VALUES + BOUNDARIES + ROW_NUMBERS:
            known = ", ".join(VALUES + BOUNDARIES + ROW_NUMBERS)
            raise ValueError(
                Message(
                    f"$columns has the key {field!r:.60}, but its keys are of {known}.",
                    columns=None,
                )
            )
        if names is None and field not in ("observations", "actions"):
            continue
        is_single = field in BOUNDARIES + ROW_NUMBERS
        depth = MAX_DEPTH if field == "rewards" else 0  # which admits no dict
        if not (isinstance(names, str) if is_single else is_names(names, depth)):
            more = " or a list of names" if depth else ", a list of names or a dict of those"
            more = "" if is_single else more
            raise TypeError(
                Message(
                    f"$columns[{field!r}] must be a name{more}, not {names!r:.60}.", columns=None
                )
            )


def map_columns(
    named: Mapping[str, Nest],
    defaults: Columns,
    columns: Columns | None,
    *,
    boundaries: Collection[str] = (),
    next_name: Callable[[str], str] | None = None,
) -> dict[str, Nest]:
    """Each field's columns, unread. A field that is None is left out.

    Unless they are named, `env_infos` are the columns that no other field uses, less the images
    among the default observations.

    Args:
        named: The file's step columns. A slash in a name also leads into a group.
        defaults: What the format takes for each field.
        columns: The caller's choices, which replace those.
        boundaries: Those of `BOUNDARIES` that the format makes use of.
        next_name: The name of the next observations that go with a column of observations.
    """
    named, columns = dict(named), dict(columns or {})
    if odd := [field for field in columns if field not in (*VALUES, *boundaries)]:
        raise StorageError(f"This format marks its own episodes, so columns cannot have {odd[0]}.")
    if "observations" in columns and "next_observations" not in columns:
        columns["next_observations"] = next_name and _following(
            named, columns["observations"], next_name
        )
    used: set[int] = set()

    def resolve(names: Any, field: str) -> Nest:
        if isinstance(names, Mapping):
            return {key: resolve(sub, field) for key, sub in names.items()}
        if not isinstance(names, str):
            if field.endswith("infos"):
                return {name: resolve(name, field) for name in names}
            return _stacked(names, [resolve(name, field) for name in names])
        if (nest := _find(named, names)) is None:
            raise StorageError(f"It has no column {names!r:.80} for {field}. {listing(named)}")
        used.update(id(x) for _, x in leaves(nest))
        return nest

    chosen = {field: names for field, names in {**defaults, **columns}.items() if names is not None}
    fields = {field: resolve(names, field) for field, names in chosen.items()}
    for field in ("env_infos", "agent_infos"):
        if not isinstance(fields.get(field, {}), dict):
            fields[field] = {chosen[field]: fields[field]}
    if "env_infos" not in fields and "env_infos" not in columns:
        for name in names_in(defaults.get("observations")):
            used.update(id(x) for _, x in leaves(_find(named, name)) if x is None or is_image(x))
        for name in names_in(defaults.get("next_observations")):
            used.update(id(x) for _, x in leaves(_find(named, name)))
        fields["env_infos"] = _without(named, used)
    return fields


def replaced(
    fields: Mapping[str, Nest], named: Mapping[str, Nest], columns: Columns | None, *flags: str
) -> dict[str, Nest]:
    """The fields of a format with fixed names, as `columns` changes them. It may name `flags`."""
    if not columns:
        return dict(fields)
    chosen = map_columns(
        named, {}, {"env_infos": None, **columns}, boundaries=flags, next_name="next_{}".format
    )
    gone = {*columns, *["next_observations"] * ("observations" in columns)}
    return {field: nest for field, nest in fields.items() if field not in gone} | chosen


def required(keys: Mapping[str, Nest], columns: Columns | None, *fields: str) -> dict[str, Nest]:
    """The entries that a format requires, unless `columns` names others for them."""
    return pick(keys, *(field for field in fields if field not in (columns or {})))


def listing(named: Mapping[str, Nest]) -> str:
    """A sentence with the names of a file's columns."""
    names = ["/".join(map(str, path)) for path, _ in leaves(dict(named))]
    return f"Its columns are {names!s:.1500}."


def _find(named: Mapping[str, Nest], name: str) -> Nest:
    if name in named:
        return named[name]
    group, _, rest = name.partition("/")
    return _find(named[group], rest) if isinstance(named.get(group), dict) else None


def names_in(names: Any) -> list[str]:
    """Every name in a value of `columns`, or in the whole of it."""
    if isinstance(names, str):
        return [names]
    members = names.values() if isinstance(names, Mapping) else names or ()
    return [name for sub in members for name in names_in(sub)]


def _following(named: Mapping[str, Nest], names: Any, next_name: Callable[[str], str]) -> Any:
    """The names of the next observations, if the file has them all."""

    def renamed(names: Any) -> Any:
        if isinstance(names, Mapping):
            return {key: renamed(sub) for key, sub in names.items()}
        return next_name(names) if isinstance(names, str) else list(map(next_name, names))

    has_all = all(
        next_name(name) != name and _find(named, next_name(name)) is not None
        for name in names_in(names)
    )
    return renamed(names) if has_all else None


def _without(nest: Mapping[str, Nest], used: set[int]) -> dict[str, Nest]:
    kept = {
        key: _without(x, used) if isinstance(x, dict) else x
        for key, x in nest.items()
        if id(x) not in used
    }
    return {key: x for key, x in kept.items() if not isinstance(x, dict) or x}


def _stacked(names: Sequence[str], columns: list[Nest]) -> Column:
    """Columns of numbers side by side, each flattened, in a dtype that holds them all."""
    named = dict(zip(names, columns, strict=True))
    for name, x in named.items():
        if isinstance(x, dict) or not x.shape or x.dtype.kind not in "biuf":
            raise StorageError(f"{name} cannot be stacked, as it is not a column of numbers.")
    sizes = {name: x.shape[0] for name, x in named.items()}
    if len(set(sizes.values())) > 1:
        raise StorageError(f"Columns with these numbers of rows cannot be stacked: {sizes}.")
    dtype = common_dtype(columns, f"The stack of {list(named)}").newbyteorder("=")

    def stack(*arrays: NDArray[Any]) -> NDArray[Any]:
        return join_rows([x.reshape(len(x), -1).astype(dtype, copy=False) for x in arrays], 1)

    width = sum(math.prod(x.shape[1:]) for x in columns)
    return Map(stack, RowType(dtype, (width,)), *columns)
