"""The view whose observations or actions go through the caller's functions as they are read."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import Rows, is_tensor, take_rows, to_host
from garage_batches.core.casts import always_holds
from garage_batches.core.columns import Column, is_encoded, is_remote, join_rows, prefetch
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.images import is_image, is_image_like
from garage_batches.core.layout import RowType, layout_of
from garage_batches.core.nest import (
    MAX_DEPTH,
    FrozenDict,
    Nest,
    leaves,
    map_leaves,
    map_with_paths,
    match,
    member,
)
from garage_batches.core.spaces import Leaf, leaf_specs, widest_box
from garage_batches.core.table import Table
from garage_batches.core.values import check_leaf
from garage_batches.datasets.edits import observation_layout

# A function gets about this much at a time, so that large frames never pile up.
_CALL_BYTES = 16 << 20

Functions: TypeAlias = Callable[[Any], Any] | Mapping[Any, "Functions"]
"""A function of an array or nest of rows, or a dict of them by key."""


class Edit(NamedTuple):
    """A function of the member at `path` of the observations or actions, and what it gives."""

    field: str
    path: KeyPath
    function: Callable[[Any], Any]
    layout: Nest


def probed(field: str, functions: Functions, table: Table) -> list[Edit]:
    """The edits of a field. Each function is called on the first row, or on zeros if none is."""
    edits, first = [], table.index.firsts[:1]
    for path, function in _by_path(field, (), functions, _layout(table, field)):
        given = member(_layout(table, field), path)
        rows = (
            map_leaves(RowType.cast, given, take_rows(member(table.steps[field], path), first))
            if len(first)
            else map_leaves(lambda row: row.zeros((1,)), given)
        )
        edits.append(Edit(field, path, function, layout_of(_call(field, path, function, rows, 1))))
    return edits


def mapped(edit: Edit, table: Table) -> Table:
    """One member of a field, and of the final observations, through a function."""
    field, path = edit.field, edit.path
    space_name = f"{field[:-1]}_space"
    old_space = getattr(table.env_spec, space_name)
    space = _space(edit.layout, _member_space(old_space, path), field, path)
    specs, given = leaf_specs(space), member(_layout(table, field), path)

    def with_outputs(fields: Mapping[str, Nest], name: str) -> dict[str, Nest]:
        outputs = _Outputs(edit, specs, given, member(fields[name], path))
        columns = map_with_paths(functools.partial(_Output, outputs), edit.layout, specs)
        return {**fields, name: _replaced(fields[name], path, columns)}

    steps = with_outputs(table.steps, field)
    runs = with_outputs(table.runs, "last_observations") if field == "observations" else table.runs
    spec = attrs.evolve(table.env_spec, **{space_name: _with_member_space(old_space, path, space)})
    return Table(spec, table.index, steps, runs)


class _Outputs:
    """What a function gives for rows of some columns.

    Its leaves are asked for one after another, so each thread keeps the rest of its last result.
    """

    def __init__(self, edit: Edit, specs: Nest, given: Nest, inputs: Nest) -> None:
        self._edit, self._specs, self._given, self.inputs = edit, specs, given, inputs
        size = sum(row.row_bytes for _, row in leaves(given))
        self._rows_in_call = max(1, _CALL_BYTES // max(size, 1))
        self._last = threading.local()

    def take(self, path: KeyPath, rows: Rows) -> NDArray[Any]:
        """These rows of one leaf, in a new array."""
        known, unclaimed = getattr(self._last, "result", (rows, {}))
        if path not in unclaimed or not np.array_equal(known, rows):
            step = self._rows_in_call
            parts = [self._compute(rows[i : i + step]) for i in range(0, len(rows), step)]
            whole = parts[0] if len(parts) == 1 else map_leaves(lambda *xs: join_rows(xs), *parts)
            unclaimed = dict(leaves(whole))
            self._last.result = rows.copy() if len(unclaimed) > 1 else None, unclaimed
        return unclaimed.pop(path)  # type: ignore[no-any-return]

    def _compute(self, rows: Rows) -> Nest:
        field, start, function, layout = self._edit
        prefetch(self.inputs, rows)
        inputs = map_leaves(RowType.cast, self._given, take_rows(self.inputs, rows))

        def checked(path: KeyPath, row: RowType, x: Any) -> NDArray[Any]:
            leaf = member(self._specs, path[len(start) :])
            if not isinstance(x, np.ndarray):
                raise BatchError(f"{place(field, path)} is no longer an array.", field, path)
            check_leaf(leaf, x, field, path)
            if leaf.kind != "Text" and not always_holds(row.dtype, x.dtype):
                message = f"{place(field, path)} has dtype {x.dtype}, but {row.dtype} at first."
                raise BatchError(message, field, path)
            return x.astype(str if leaf.kind == "Text" else row.dtype, copy=False)

        outputs = _call(field, start, function, inputs, len(rows))
        try:
            return match(layout, outputs, field, checked, path=start)
        except BatchError as error:
            message = "map()'s function gave what its space, found from the first row, refuses: "
            raise BatchError(f"{message}{error}", field, error.path) from None


class _Output(Column):
    """One leaf of what a function gives."""

    def __init__(self, outputs: _Outputs, path: KeyPath, row: RowType, leaf: Leaf) -> None:
        self._outputs, self._path = outputs, path
        inputs = [x for _, x in leaves(outputs.inputs)]
        self.shape = (inputs[0].shape[0], *row.shape)
        self.dtype = np.dtype(str) if leaf.kind == "Text" else row.dtype
        self.remote, self.any_order = any(map(is_remote, inputs)), not any(map(is_image, inputs))
        self.encoded = any(map(is_encoded, inputs)) and is_image_like(leaf)

    def gather(self, rows: Rows) -> NDArray[Any]:
        return self._outputs.take(self._path, rows)

    def prefetch(self, rows: slice | Rows) -> None:
        prefetch(self._outputs.inputs, rows)


def _layout(table: Table, field: str) -> Nest:
    return observation_layout(table) if field == "observations" else table.layout[field]


def _by_path(
    field: str, path: KeyPath, functions: Any, layout: Nest
) -> Iterator[tuple[KeyPath, Callable[[Any], Any]]]:
    if callable(functions):
        if not any(leaves(layout)):
            raise ValueError(f"{place(field, path)} holds no array for map() to take.")
        yield path, functions
        return
    if not isinstance(functions, Mapping):
        raise TypeError(
            f"map() takes a function or a dict of them for {place(field, path)}, not a "
            f"{type_of(functions)}."
        )
    known = [*range(len(layout))] if isinstance(layout, tuple) else []
    known = list(layout) if isinstance(layout, dict) else known
    for key, function in functions.items():
        if key not in known:
            has = f"the keys {known}" if known else "no keys"
            raise ValueError(f"map() names {key!r}, but {place(field, path)} has {has}.")
        yield from _by_path(field, (*path, key), function, layout[key])


def _call(field: str, start: KeyPath, function: Any, inputs: Nest, count: int) -> Nest:
    """What the function gives for `count` rows, in arrays of our own. It may change its inputs."""

    def plain(nest: Nest) -> Nest:
        if isinstance(nest, dict):
            return {key: plain(sub) for key, sub in nest.items()}
        return tuple(map(plain, nest)) if isinstance(nest, tuple) else nest

    def copied(path: KeyPath, x: Any) -> Nest:
        if len(path) < MAX_DEPTH and isinstance(x, Mapping):
            return {key: copied((*path, key), sub) for key, sub in x.items()}
        if len(path) < MAX_DEPTH and isinstance(x, tuple):
            return tuple(copied((*path, i), sub) for i, sub in enumerate(x))
        is_array = is_tensor(x) or (isinstance(x, np.ndarray) and not np.ma.is_masked(x))
        if not is_array or tuple(x.shape[:1]) != (count,):
            gave = f"the shape {tuple(x.shape)}" if is_array else f"a {type_of(x)}"
            raise BatchError(
                f"map()'s function gave {gave} as {place(field, path)}, but must give an array "
                f"with a row for each row that it gets. It got {count}, along the first axis.",
                field,
                path,
            )
        x = to_host(x)
        return np.array(x, x.dtype if x.dtype.isnative else x.dtype.newbyteorder("="), order="C")

    return copied(start, function(plain(inputs)))


def _space(layout: Nest, old: Any, field: str, path: KeyPath) -> Any:
    """The widest space of a layout. Text keeps the space that it had under the same key."""

    def of(key: Any) -> Any:
        return _space(layout[key], _member_space(old, (key,)), field, (*path, key))

    if isinstance(layout, dict):
        return spaces.Dict([(key, of(key)) for key in layout])
    if isinstance(layout, tuple):
        return spaces.Tuple(map(of, range(len(layout))))
    if layout.dtype.kind in "biuf":
        return widest_box(layout.shape, layout.dtype)
    if isinstance(old, spaces.Text):
        return old
    raise BatchError(
        f"map()'s function gave {layout.dtype} as {place(field, path)}, but must give numbers, or "
        "text where there was text.",
        field,
        path,
    )


def _member_space(space: Any, path: KeyPath) -> Any:
    """The space at a path, or None."""
    for key in path:
        members = getattr(space, "spaces", ())
        space = dict(members if isinstance(members, Mapping) else enumerate(members)).get(key)
    return space


def _with_member_space(space: Any, path: KeyPath, new: Any) -> Any:
    if not path:
        return new
    members = _replaced(
        space.spaces, path[:1], _with_member_space(space.spaces[path[0]], path[1:], new)
    )
    return spaces.Dict([*members.items()]) if isinstance(members, dict) else spaces.Tuple(members)


def _replaced(nest: Nest, path: KeyPath, new: Nest) -> Nest:
    if not path:
        return new
    key, sub = path[0], _replaced(nest[path[0]], path[1:], new)
    if isinstance(nest, Mapping):
        return FrozenDict({**nest, key: sub})
    return tuple(sub if i == key else x for i, x in enumerate(nest))
