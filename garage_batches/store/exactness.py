"""Leaves whose dtypes differ between shards so that only their values tell whether they join."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.casts import always_holds, common_dtype
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest, leaves, map_with_paths
from garage_batches.store.files import Fields


def doubtful(layouts: Iterable[Fields]) -> list[KeyPath]:
    """The leaves of these layouts, which join, whose common dtype may change a value."""
    found: dict[KeyPath, set[np.dtype[Any]]] = {}
    for layout in layouts:
        for path, x in leaves(dict(layout)):
            if x is not None and x.dtype.kind in "iufcmM":
                found.setdefault(path, set()).add(x.dtype)
    return [
        path
        for path, dtypes in found.items()
        if len(dtypes) > 1 and not all(always_holds(np.result_type(*dtypes), x) for x in dtypes)
    ]


def leaves_at(path: KeyPath, parts: Iterable[Fields]) -> list[Array]:
    """One leaf of each part that has it."""
    found = (dict(leaves({path[0]: part[str(path[0])]})).get(path) for part in parts)
    return [x for x in found if x is not None]


def exact_dtype(path: KeyPath, parts: Iterable[Fields]) -> np.dtype[Any]:
    """The dtype that holds one leaf of these arrays or columns, or else a BatchError."""
    return common_dtype(leaves_at(path, parts), place(str(path[0]), path[1:]))


def made_joinable(parts: Sequence[Fields], widen: Any) -> list[Fields]:
    """The parts, with `widen(x, np.longdouble)` for each leaf that no usual dtype holds.

    Only a folder that an earlier release wrote has one, since a writer refuses to make it.
    """
    clashing = []
    for path in doubtful(parts):
        try:
            exact_dtype(path, parts)
        except BatchError:
            clashing.append(path)

    def leaf(path: KeyPath, x: Array) -> Nest:
        return (
            widen(x, np.dtype(np.longdouble)) if path in clashing and x.dtype.kind in "iuf" else x
        )

    return [map_with_paths(leaf, dict(part)) if clashing else part for part in parts]
