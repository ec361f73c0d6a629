"""The members of a Dict or Tuple that a normalizer measures, meets and replaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.core.arguments import is_integer
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest, leaves, member
from garage_batches.core.spaces import Leaf


def chosen_paths(keys: Any, specs: Nest, field: str, name: str = "keys") -> list[KeyPath]:
    """The members of a field that `keys`, the argument `name`, names."""
    listed = list(keys) if np.iterable(keys) and not isinstance(keys, str) else [keys]
    if not listed:
        raise ValueError("keys is empty, so there is nothing to fit a Normalizer to.")
    paths = [key if isinstance(key, tuple) else (key,) for key in listed]
    for path in paths:
        for depth, key in enumerate(path):
            nest = member(specs, path[:depth])
            known = [*range(len(nest))] if isinstance(nest, tuple) else []
            known = list(nest) if isinstance(nest, dict) else known
            if key not in known:
                has = f"the keys {known}" if known else "no keys"
                where = place(field, path[:depth])
                raise ValueError(f"{name} names {key!r}, but {where} has {has}.")
    return paths


def pooled_axes(
    axes: Any, boxes: dict[KeyPath, Leaf], specs: Nest, field: str
) -> dict[KeyPath, tuple[int, ...]]:
    """The axes that `axes` pools in each of these Boxes, counted from 0."""
    found: dict[KeyPath, tuple[int, ...]] = dict.fromkeys(boxes, ())
    groups: dict[KeyPath, Any] = {(): axes} if axes is not None else {}
    if isinstance(axes, Mapping):
        paths = chosen_paths(axes, specs, field, "axes") if axes else []
        groups = dict(zip(paths, axes.values(), strict=True))
    for start, given in groups.items():
        listed = list(given) if isinstance(given, (tuple, list, range)) else [given]
        if not all(map(is_integer, listed)):
            raise TypeError(f"axes must be integers, or a dict of them by key, not {given!r:.80}.")
        ranks = {path: len(x.shape) for path, x in boxes.items() if path[: len(start)] == start}
        fitting = {path: n for path, n in ranks.items() if all(-n <= x < n for x in listed)}
        if not fitting:
            raise ValueError(
                f"axes is {given!r}, but no Box measured in {place(field, start)} has them all. "
                f"They are axes of the space, whose shapes are {[boxes[x].shape for x in ranks]}."
            )
        found |= {path: tuple(sorted({int(x) % n for x in listed})) for path, n in fitting.items()}
    return found


def shared_keys(statistics: Nest, nest: Nest, field: str, path: KeyPath = ()) -> Nest:
    """`statistics` with only the keys that `nest` has. A key that it lacks itself is refused."""

    def within(key: Any) -> Nest:
        return shared_keys(statistics[key], nest[key], field, (*path, key))

    if isinstance(statistics, dict) and isinstance(nest, dict) and nest:
        if odd := [key for key in nest if key not in statistics]:
            raise BatchError(
                f"{place(field, (*path, odd[0]))} is not in the space that the Normalizer was "
                f"fitted to, whose members there are {list(statistics)}.",
                field,
                (*path, odd[0]),
            )
        return {key: within(key) for key in statistics if key in nest}
    if isinstance(statistics, tuple) and isinstance(nest, tuple) and len(nest) == len(statistics):
        return tuple(map(within, range(len(nest))))
    return statistics


def with_members(space: Any, members: Nest) -> Any:
    """`space` with the leaves of `members` that are not None in place of its own."""
    if all(x is None for _, x in leaves(members)):
        return space
    if isinstance(members, dict):
        return spaces.Dict([(k, with_members(x, members[k])) for k, x in space.spaces.items()])
    if isinstance(members, tuple):
        return spaces.Tuple(map(with_members, space.spaces, members))
    return members
