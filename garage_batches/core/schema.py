"""The one schema: each field of a batch declares its axis and what it holds."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import attrs
import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.ownership import freeze
from garage_batches.core.spaces import Leaf, make_leaf

B = TypeVar("B")

Axis = Literal["step", "run", "slot", "end"]
"""One row per step or per run. A segment's "run" is an environment, and it has two more axes:
"slot", the T + 1 observations of each environment, and "end", one row per ended step."""

REWARD = make_leaf("reward", np.float64, -np.inf, np.inf, "fiub")
DISCOUNT = make_leaf("discount", np.float64, 0, 1, "fiu")
STEP_TYPE = make_leaf("StepType", np.int8, 0, 3, "iu")
LENGTH = make_leaf("length", np.int64, 1, 2**40, "iu")
FLAG = make_leaf("flag", np.bool_, False, True, "b")

Contents = Leaf | Literal["observation", "action", "infos"]


class Field(NamedTuple):
    """One field of a batch type.

    Attributes:
        name: The attribute.
        argument: The constructor's name for it, which errors use.
        axis: What its rows count.
        holds: Values of one of the spec's spaces, a dict of infos, or numbers that fit a leaf.
    """

    name: str
    argument: str
    axis: Axis
    holds: Contents

    def specs(self, env_spec: EnvSpec) -> Nest:
        """The nest of leaves that the field must fit, or None for infos."""
        holds = self.holds
        if type(holds) is Leaf:
            return holds
        if holds == "observation":
            return env_spec._observation_leaves
        return env_spec._action_leaves if holds == "action" else None


def along(axis: Axis, holds: Contents) -> dict[str, Any]:
    """The attrs metadata that enters a field in the schema."""
    return {"axis": axis, "holds": holds}


_SCHEMAS: dict[Any, tuple[Field, ...]] = {}


def schema(cls: Any) -> tuple[Field, ...]:
    """The fields of a batch type that have an axis: all but `env_spec`."""
    if cls not in _SCHEMAS:
        declared = [a for a in attrs.fields(cls) if a.metadata]
        _SCHEMAS[cls] = tuple(Field(a.name, a.alias, **a.metadata) for a in declared)
    return _SCHEMAS[cls]


def contents(batch: Any) -> dict[str, Nest]:
    """A batch's fields by attribute name, as it stores them. An absent optional one is None."""
    stored = batch.__dict__
    return {field.name: stored[field.name] for field in schema(type(batch))}


def trusted(cls: type[B], env_spec: EnvSpec, fields: Mapping[str, Nest]) -> B:
    """Make a frozen batch, with no checks, from every field of `cls` by attribute name.

    The arrays must come from checked batches, and be new or views of frozen ones.
    """
    batch = object.__new__(cls)
    stored = batch.__dict__
    stored["env_spec"] = env_spec
    for name, nest in fields.items():
        stored[name] = freeze(nest) if type(nest) is np.ndarray else map_leaves(freeze, nest)
    return batch


def rebuild(batch: B, fn: Callable[[Field, Array], Array]) -> B:
    """Make a batch of the same type, unchecked, from `fn(field, leaf)` for every leaf."""
    stored = batch.__dict__
    fields = {}
    for field in schema(type(batch)):
        nest = stored[field.name]
        fields[field.name] = (
            None if nest is None else map_leaves(functools.partial(fn, field), nest)
        )
    return trusted(type(batch), stored["env_spec"], fields)
