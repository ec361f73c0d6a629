"""Which of a LeRobot folder's columns make up each field of a batch."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.columns import is_encoded
from garage_batches.core.errors import StorageError, place
from garage_batches.core.messages import Blank, Message
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.formats.lerobot.endings import FLAGS
from garage_batches.formats.lerobot.folder import REWARD, Folder
from garage_batches.formats.lerobot.texts import Texts
from garage_batches.tables.columns import is_numbers, is_real
from garage_batches.tables.mapping import Columns, listing, map_columns, names_in

_REQUIRED = ("observations", "actions")


def default_columns(named: Mapping[str, Nest]) -> dict[str, Any]:
    """The columns of each field. Some converters, such as openpi's, leave out the prefixes."""
    usable = {name: x for name, x in named.items() if isinstance(x, dict) or x.dtype.kind != "U"}

    def group(*prefixes: str) -> Any:
        if bare := [name for name in prefixes if name in usable]:
            return bare[0]
        starts = tuple(f"{prefix}." for prefix in prefixes)
        return _unprefixed([name for name in usable if name.startswith(starts)])

    seen = group("observation", "observations")
    if others := [name for name, x in usable.items() if is_encoded(x) or name == "state"]:
        seen = {seen: seen} if isinstance(seen, str) else seen
        seen |= {name: name for name in others if name not in (*seen, *seen.values())}
    defaults = {"observations": seen or None, "actions": group("action", "actions") or None}
    for field, name in (("rewards", "reward"), ("rewards", REWARD), *FLAGS.items()):
        x = named.get(name)
        if is_real(x) if field == "rewards" else is_numbers(x):
            absent = np.ma.filled(x != x, True)
            if not (absent.all() if field == "rewards" else absent.any()):
                defaults[field] = name
    return defaults


def _unprefixed(names: Collection[str]) -> dict[str, str]:
    """Names by what follows their first dot, if that tells them apart."""
    short = {name.partition(".")[2]: name for name in names}
    return short if len(short) == len(names) else {name: name for name in names}


def drop_undecodable(
    named: Mapping[str, Nest], defaults: dict[str, Any], given: Columns
) -> Iterator[Finding]:
    """Take the members that are no arrays out of `defaults`, with an error for each.

    A reward that is not numbers is an error too. A field that `given` names is not looked at.
    """
    for field in _REQUIRED:
        if field not in given and isinstance(members := defaults[field], dict):
            ragged = [key for key, name in members.items() if _is_ragged(named[name])]
            for key in ragged if len(ragged) < len(members) else ():
                message = f"{members[key]} has rows that are null, or differ in size."
                yield Finding("error", "undecodable", message, field=members.pop(key))
    if "rewards" not in {*defaults, *given}:
        for name in filter(named.__contains__, (REWARD, "reward")):
            if not is_real(named[name]):
                message = f"{name} does not hold as many numbers in each row, as rewards must."
                yield Finding("error", "undecodable", message, field=name)


def _is_ragged(nest: Nest) -> bool:
    return any(x.dtype.kind == "O" for _, x in leaves(nest))


def mapped(
    folder: Folder, named: Mapping[str, Nest], defaults: Columns, given: Columns
) -> dict[str, Nest]:
    """The nest of each field, with the shapes that the features state.

    A field that `given` has as None is left out, even if it is the observations or the actions.
    """
    named = {name: _shaped(x, folder.features.get(name, {})) for name, x in named.items()}
    columns = map_columns(named, defaults, given, boundaries=FLAGS)
    for field in _REQUIRED:
        if field in columns:
            columns[field] = map_leaves(_read_if_text, columns[field])
        elif field not in given:
            raise StorageError(
                Message(
                    f"It has no {field} under the usual names. Pass $columns. {listing(named)}",
                    columns={field: Blank.NAMES},
                )
            )
        for path, x in leaves(columns.get(field, {})):
            if x.dtype.kind == "O":
                raise StorageError(
                    Message(
                        f"{place(field, path)} has rows that are null, or differ in size. $columns "
                        f"could leave it out. {listing(named)}",
                        columns={field: Blank.NAMES},
                    )
                )
    for field in ("rewards", "env_infos"):
        if field in columns:
            columns[field] = map_leaves(_scalar, columns[field])
    return columns


def mapped_finals(folder: Folder, finals: Mapping[str, Nest], names: Any) -> Nest:
    """The final observations that go with the observations of these names, if all have one."""
    if not finals.keys() >= set(names_in(names)):
        return None
    return mapped(folder, finals, {}, {"observations": names, "actions": None})["observations"]


def _read_if_text(x: Nest) -> Nest:
    return x.take(slice(None)) if isinstance(x, Texts) else x


def _shaped(x: Nest, feature: Mapping[str, Any]) -> Nest:
    """A column that is stored flat, or as a scalar, in its feature's shape."""
    shape = feature.get("shape")
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and isinstance(shape, list)):
        return x
    is_shape = len(shape) < 32 and all(isinstance(size, int) and size > 0 for size in shape)
    fits = is_shape and x.ndim <= 2 and math.prod(shape) == math.prod(x.shape[1:])
    return x.reshape(len(x), *shape) if fits else x


def _scalar(x: Nest) -> Nest:
    """LeRobot has no shape for a scalar but (1,)."""
    return x[:, 0] if isinstance(x, np.ndarray) and x.shape[1:] == (1,) else x
