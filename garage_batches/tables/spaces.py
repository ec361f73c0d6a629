"""Finding spaces for stored arrays, and fitting stored arrays to spaces."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.core.casts import holds
from garage_batches.core.columns import Column, blocks
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, leaves, match
from garage_batches.core.spaces import MAX_ENTRIES, Leaf, widest_box
from garage_batches.core.values import check_leaf
from garage_batches.tables.errors import refusal
from garage_batches.tables.mapping import Columns
from garage_batches.tables.own_fields import member_name
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import RawData


def infer_spec(source: RawData) -> EnvSpec:
    """The widest Box for each array, or a Discrete that spans its values if they are integers."""
    errors = [finding for finding in source.findings if finding.severity == "error"]
    for first in source.tables():
        if "observations" in first.stored:
            break
        errors += first.findings
    else:
        if errors:
            raise refusal(errors[0])
        raise StorageError(
            Message("It has neither episodes nor spaces. Pass $env_spec.", env_spec=None)
        )

    def values(name: str, path: KeyPath) -> Iterator[NDArray[Any]]:
        names = [name, f"next_{name}", f"last_{name}"]
        for part in source.tables():
            for column in (dict(leaves(part.stored.get(n))).get(path) for n in names):
                if column is not None and column.shape and column.dtype.kind in "iu":
                    yield from (np.ma.filled(x, 0) for _, x in blocks(column))

    def space(nest: Nest, name: str, path: KeyPath = ()) -> Any:
        if isinstance(nest, dict):
            members = [(key, space(sub, name, (*path, key))) for key, sub in nest.items()]
            if nest and set(nest) == set(names := [member_name(i) for i in range(len(nest))]):
                return spaces.Tuple(map(dict(members).__getitem__, names))
            return spaces.Dict(OrderedDict(members))
        if nest.dtype.kind in "iu" and nest.shape[1:] in ((), (1,)):
            extremes = [int(f(x)) for x in values(name, path) if x.size for f in (np.min, np.max)]
            start, last = min([0, *extremes]), max([0, *extremes])
            if last - start < 2**63 - 1:
                return spaces.Discrete(last - start + 1, start=start)
        return _widest_box(nest, place(name, path))

    seen, acted = (
        source.spaces[name] if name in source.spaces else space(first.stored[name], name)
        for name in ("observations", "actions")
    )
    _refuse_rows_of_episodes(first)
    return EnvSpec(seen, acted, reward_shape=_reward_shape(first))


def _refuse_rows_of_episodes(table: RawTable) -> None:
    """Arrays of [episodes, time, ...] would pass for single steps with a reward for each time."""
    axis, lengths = _reward_shape(table)[:1], table.table.index.lengths
    if not axis or len(lengths) < 2 or (lengths > 1).any():
        return
    columns = leaves((table.stored["observations"], table.stored["actions"]))
    if all(x.shape[1:2] == axis for _, x in columns):
        raise StorageError(
            Message(
                f"Each row is a run of its own, with {axis[0]} observations, actions and rewards. "
                "If that axis is time, give each step a row. If it counts agents or objectives, "
                "pass an $env_spec with a reward_shape.",
                env_spec=None,
            )
        )


def stated_spec(source: RawData, columns: Columns | None) -> EnvSpec | None:
    """The source's own spec, if any. The data gives a reward shape that it does not state."""
    if source.env_spec and (not source.states_reward_shape or (columns or {}).get("rewards")):
        with contextlib.suppress(StorageError):  # which the pass over the episodes will raise
            for first in source.tables():
                if "observations" in first.stored:
                    return attrs.evolve(source.env_spec, reward_shape=_reward_shape(first))
    return source.env_spec


def _reward_shape(table: RawTable) -> tuple[int, ...]:
    """Many files store a scalar reward as a row of one."""
    shape: tuple[int, ...] = getattr(table.stored["rewards"], "shape", ())[1:]
    return () if shape == (1,) else shape


def _widest_box(column: Column, where: str) -> Any:
    dtype, shape = column.dtype.newbyteorder("="), column.shape[1:]
    if dtype.kind not in "biuf":
        raise StorageError(
            Message(
                f"{where} holds {dtype}, not numbers. Objects are never unpickled, file names are "
                "never followed, and text needs an $env_spec.",
                env_spec=None,
            )
        )
    check_row_size(shape, where)
    return widest_box(shape, dtype)


def check_row_size(shape: tuple[int, ...], where: str) -> None:
    """Refuse a shape whose bounds alone could fill the memory."""
    if math.prod(shape) > MAX_ENTRIES:
        raise StorageError(f"{where} has rows of {shape}, over {MAX_ENTRIES:,} values.")


def match_groups(
    specs: Nest, nest: Nest, name: str, fn: Callable[[KeyPath, Leaf, Any], Any]
) -> Nest:
    """`match` for a file's groups, whose keys are text even for the members of a tuple."""

    def respell(path: KeyPath, specs: Nest, node: Nest) -> Nest:
        if isinstance(node, tuple):
            node = {member_name(i): sub for i, sub in enumerate(node)}
        if not isinstance(node, dict):
            return node
        stored = {str(key): sub for key, sub in node.items()}
        if isinstance(specs, dict):
            keys = {str(key): key for key in specs}
            return {keys.get(key, key): sub for key, sub in stored.items()}
        names = [str(i) if "0" in stored else member_name(i) for i in range(len(stored))]
        return tuple(stored[key] for key in names) if stored.keys() == set(names) else node

    def at_leaf(path: KeyPath, leaf: Leaf, x: Nest) -> Any:
        if isinstance(x, (dict, tuple)):
            message = f"{place(name, path)} is a group, but its space is a {leaf.kind}."
            raise BatchError(message, name, path)
        return fn(path, leaf, x)

    return match(specs, nest, name, at_leaf, adapt=respell)


def fit(leaf: Leaf, x: NDArray[Any], name: str, path: KeyPath) -> NDArray[Any]:
    """Give an array its space's shape, and integers that were stored as floats back."""
    if x.ndim <= 2 and math.prod(x.shape[1:]) == math.prod(leaf.shape):
        x = x.reshape(len(x), *leaf.shape)
    if x.dtype.kind == "f" and leaf.dtype.kind in "iub" and holds(np.dtype(np.int64), x):
        x = x.astype(np.int64)
    check_leaf(leaf, x[:0], name, path)
    return x
