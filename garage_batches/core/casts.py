"""Turning lists and tensors into numpy arrays of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.core.arrays import is_tensor, to_host
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.core.spaces import Leaf


def copy_to_numpy(specs: Nest, value: Any, name: str, path: KeyPath = ()) -> Nest:
    """Copy a field's value into new numpy arrays, changing no number's type.

    A list of dicts or tuples, one per row, becomes a dict or tuple of arrays. What does not have
    the structure of `specs` (None for infos) is passed on for the checks to name.
    """
    if len(path) > MAX_DEPTH:
        return value
    if not isinstance(specs, Leaf):
        value = _columns(value, tuple if isinstance(specs, tuple) else Mapping, name, path)
    if isinstance(value, Mapping):
        members = specs if isinstance(specs, dict) else {}
        return {k: copy_to_numpy(members.get(k), v, name, (*path, k)) for k, v in value.items()}
    if isinstance(specs, tuple) and isinstance(value, tuple) and len(specs) == len(value):
        return tuple(copy_to_numpy(specs[i], v, name, (*path, i)) for i, v in enumerate(value))
    if isinstance(specs, (dict, tuple)) or np.ma.isMaskedArray(value):
        return value
    if isinstance(specs, Leaf) and isinstance(value, (list, tuple)) and not value:
        return np.empty((0, *specs.shape), specs.dtype)
    if isinstance(value, (list, tuple)):
        value = [to_host(row) if is_tensor(row) else row for row in value]
    try:
        return np.array(to_host(value) if is_tensor(value) else value, order="C")
    except ValueError as error:
        message = f"{place(name, path)} cannot become one array: its rows differ in shape."
        raise BatchError(message, name, path) from error


def _columns(rows: Any, kind: type[Any], name: str, path: KeyPath) -> Any:
    if not (isinstance(rows, list) and rows and all(isinstance(row, kind) for row in rows)):
        return rows
    keys = [range(len(row)) if kind is tuple else row.keys() for row in rows]
    for row, found in enumerate(keys):
        if found != keys[0]:
            raise BatchError(
                f"{place(name, path)} has the members {list(found)} at row {row}, but "
                f"{list(keys[0])} at row 0.",
                name,
                path,
                row,
            )
    columns = {key: [row[key] for row in rows] for key in keys[0]}
    return tuple(columns.values()) if kind is tuple else columns
