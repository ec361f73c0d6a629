"""The members of a Dict or Tuple that a normalizer measures, meets and replaces."""

from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest, leaves, member


def chosen_paths(keys: Any, specs: Nest, field: str) -> list[KeyPath]:
    """The members of a field that `keys` names."""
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
                raise ValueError(f"keys names {key!r}, but {place(field, path[:depth])} has {has}.")
    return paths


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
