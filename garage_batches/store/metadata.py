"""A data set's metadata: strict JSON, checked once and read-only from then on."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import KeyPath, place

Metadata: TypeAlias = Mapping[str, Any]
"""JSON values by name: strings, finite numbers, bools, None, and lists and dicts of them."""

MAX_BYTES = 1 << 24
"""The most that metadata may take as JSON."""

MAX_DEPTH = 64

SEEDS = "episode_seeds"
"""The one entry that is about single runs, and so follows them: a list with a seed for each."""

FEATURELESS = "infos_without_features"
"""The entry that lists the infos that were recorded beside a LeRobot folder's features."""


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("Metadata is read-only. `metadata | {...}` gives a dict with other entries.")


class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)  # so a deep copy can be edited


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (list(self),)


NO_METADATA: Metadata = _ReadOnlyDict()


def check_metadata(metadata: object) -> Metadata:
    """A read-only copy, equal to what JSON would give back. None stands for no entries.

    Tuples become lists, and numpy's scalars become Python's. A pickle or a deep copy of the result
    is of plain dicts and lists.

    Raises:
        TypeError: It is not a dict.
        ValueError: It holds something else than strict JSON, or is past the limits.
    """
    if metadata is None:
        return NO_METADATA
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, but is of type {type(metadata).__name__}.")
    room = MAX_BYTES

    def spend(size: int) -> None:
        nonlocal room
        if (room := room - size) < 0:
            raise ValueError(
                f"metadata is larger than the limit of {MAX_BYTES:,} bytes of JSON. Keep what "
                "belongs to steps or episodes in their infos."
            )

    def copy(value: object, path: KeyPath) -> Any:
        if not isinstance(value, (Mapping, list, tuple)):
            scalar = _scalar(value, path)
            spend(len(scalar) if isinstance(scalar, str) else 0)
            return scalar
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"metadata nests deeper than the limit of {MAX_DEPTH} levels.")
        spend(3 * len(value))  # the least that JSON needs, so that vast input is refused early
        if not isinstance(value, Mapping):
            return _ReadOnlyList(copy(x, (*path, i)) for i, x in enumerate(value))
        for key in value:
            if not isinstance(key, str):
                where = place("metadata", path)
                raise ValueError(f"{where} has the key {key!r:.60}, but keys must be strings.")
        return _ReadOnlyDict({copy(key, path): copy(x, (*path, key)) for key, x in value.items()})

    checked: Metadata = copy(metadata, ())
    room = MAX_BYTES
    spend(len(json.dumps(checked)))
    return checked


def _scalar(value: object, path: KeyPath) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(
            f"{place('metadata', path)} is {value}, which JSON lacks. Use None or a string."
        )
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, (str, int, float)):  # such as a member of an enum
        return json.loads(json.dumps(value))
    raise ValueError(
        f"{place('metadata', path)} is of type {type(value).__name__}, but metadata holds only "
        "strings, numbers, bools, None, lists and dicts. An array has tolist()."
    )


def metadata_of_runs(metadata: Metadata, count: int, runs: slice | NDArray[Any]) -> Metadata:
    """The metadata of some of `count` runs."""
    if (seeds := _seeds(metadata, count)) is None:
        return metadata
    kept = _ReadOnlyList(map(seeds.__getitem__, np.arange(count)[runs].tolist()))
    return _ReadOnlyDict({**metadata, SEEDS: kept})


def shared_metadata(parts: Sequence[tuple[Metadata, int]]) -> Metadata:
    """The metadata of data sets in a row, given with their numbers of runs: what all agree on."""
    (first, _), *others = parts
    if not others:
        return first
    shared = _agreed([metadata for metadata, _ in parts])
    shared.pop(SEEDS, None)
    features = [metadata.get("features") for metadata, _ in parts]
    if "features" not in shared and (common := _shared_features(features)):
        shared["features"] = check_metadata(common)
    if names := {name for metadata, _ in parts for name in featureless(metadata)}:
        shared[FEATURELESS] = _ReadOnlyList(sorted(names))
    if any(_seeds(*part) is not None for part in parts):
        seeds = (_seeds(metadata, count) or [None] * count for metadata, count in parts)
        shared[SEEDS] = _ReadOnlyList(itertools.chain.from_iterable(seeds))
    return _ReadOnlyDict(shared)


def featureless(metadata: Metadata) -> list[str]:
    """The names under `FEATURELESS`."""
    names = metadata.get(FEATURELESS)
    return [x for x in names if isinstance(x, str)] if isinstance(names, list) else []


def _agreed(parts: Sequence[Metadata]) -> dict[str, Any]:
    first, *others = parts
    return {k: x for k, x in first.items() if all(k in other and other[k] == x for other in others)}


def _shared_features(parts: Sequence[Any]) -> dict[str, Any]:
    """What all say of each feature, so that another video codec does not cost the joints' names."""
    if not all(isinstance(part, dict) for part in parts):
        return {}
    stated = {key: [part.get(key) for part in parts] for key in parts[0]}
    dicts = {k: xs for k, xs in stated.items() if all(isinstance(x, dict) for x in xs)}
    return {k: _agreed(xs) | _shared_features(xs) for k, xs in dicts.items()}


def _seeds(metadata: Metadata, count: int) -> list[Any] | None:
    """The seed of each run. Runs that were appended since the list was made have None."""
    seeds = metadata.get(SEEDS)
    if not isinstance(seeds, list) or len(seeds) > count:
        return None
    return seeds + [None] * (count - len(seeds))
