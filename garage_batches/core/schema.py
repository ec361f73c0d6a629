"""The one schema: each field of a batch declares its axis, what it holds, and its default.

This is also the one place that reaches into a batch's `__dict__`. Setting frozen attributes one by
one would double the cost of making a small batch, which samplers do at every draw.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import attrs
import numpy as np

from garage_batches.core.arrays import Array, device_of, is_tensor, to_device
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import EMPTY, Nest, leaves, map_leaves
from garage_batches.core.ownership import freeze
from garage_batches.core.spaces import Leaf, make_leaf
from garage_batches.core.unknown import KNOWN, Unknown

B = TypeVar("B")

Axis = Literal["step", "run", "slot", "end"]
"""One row per step or per run. A segment's "run" is an environment, and it has two more axes:
"slot", the T + 1 observations of each environment, and "end", one row per ended step."""

DISCOUNT = make_leaf("discount", np.float64, 0, 1, "fiu")
STEP_TYPE = make_leaf("StepType", np.int8, 0, 3, "iu")
LENGTH = make_leaf("length", np.int64, 1, 2**40, "iu")
BITS = make_leaf("bits", np.int32, 0, 2**31 - 1, "i")
FLAG = make_leaf("flag", np.bool_, False, True, "b")

Contents = Leaf | Literal["observation", "action", "reward", "infos"]

REQUIRED: Any = ...
"""The default of a field that has none."""


class Field(NamedTuple):
    """One field of a batch type.

    Attributes:
        name: The attribute.
        argument: The constructor's name for it, which errors and files use.
        axis: What its rows count.
        holds: Values of one of the spec's spaces, its rewards, infos, or numbers that fit a leaf.
        default: `REQUIRED`; None, if the field may be absent (absent infos are an empty dict); or
            the value that fills it.
    """

    name: str
    argument: str
    axis: Axis
    holds: Contents
    default: Any = REQUIRED

    @property
    def is_internal(self) -> bool:
        """Whether it is hidden from users. Where such a field is absent, it is zero."""
        return self.name.startswith("_")

    def specs(self, env_spec: EnvSpec) -> Nest:
        """The nest of leaves that the field must fit, or None for infos."""
        holds = self.holds
        if type(holds) is Leaf:
            return holds
        if holds == "observation":
            return env_spec._observation_leaves
        if holds == "reward":
            return env_spec._reward_leaf
        return env_spec._action_leaves if holds == "action" else None

    def default_for(self, size: tuple[int, ...], device: Any = None) -> Nest:
        """The field's value where none is given, for the leading shape `size`."""
        if self.default is REQUIRED:
            raise KeyError(self.name)
        if type(self.holds) is not Leaf or self.default is None:
            return EMPTY if self.holds == "infos" else None
        shape, dtype = (*size, *self.holds.shape), self.holds.dtype
        return to_device(np.full(shape, self.default, dtype), device)


def declare(
    axis: Axis, holds: Contents, *, default: Any = REQUIRED, alias: str | None = None
) -> Any:
    """Enter a field in the schema of the batch type whose body this stands in."""
    declared = {"axis": axis, "holds": holds, "default": None if holds == "infos" else default}
    return attrs.field(alias=alias, metadata=declared)


_UNCHECKED_TYPES: set[type] = set()
_SCHEMAS: dict[Any, tuple[Field, ...]] = {}


def schema(cls: Any) -> tuple[Field, ...]:
    """The fields of a batch type that have an axis: all but `env_spec`."""
    if cls not in _SCHEMAS:
        declared = [a for a in attrs.fields(cls) if a.metadata]
        _SCHEMAS[cls] = tuple(Field(a.name, a.alias, **a.metadata) for a in declared)
    return _SCHEMAS[cls]


def stored(batch: Any) -> dict[str, Any]:
    """Where a batch keeps its fields, and what it has derived from them. Not a copy."""
    values: dict[str, Any] = batch.__dict__
    return values


def contents(batch: Any) -> dict[str, Nest]:
    """A batch's fields by attribute name. An absent one is None."""
    values = batch.__dict__
    return {field.name: values[field.name] for field in schema(type(batch))}


def assemble(
    cls: type[B], env_spec: EnvSpec, fields: Iterable[tuple[str, Nest]], unknown: Unknown
) -> B:
    """A batch of every field, just as it is given. For views of a frozen batch's arrays."""
    batch = object.__new__(cls)
    batch.__dict__.update(fields, env_spec=env_spec)
    if unknown:
        batch.__dict__["_unknown"] = unknown
    return batch


def unchecked(cls: type[B], env_spec: EnvSpec, fields: Mapping[str, Nest], unknown: Unknown) -> B:
    """A batch of whatever a tree map made of one's leaves, which are neither checked nor frozen."""
    if not is_tensor(fields["step_types"]):  # tensors are checked on their way out in any case
        _UNCHECKED_TYPES.add(cls)
    batch = object.__new__(cls)
    marks = {"env_spec": env_spec, "_unchecked": True, "_unknown": unknown}
    for name, value in (*fields.items(), *marks.items()):  # torch 2.11 cannot compile `update`
        batch.__dict__[name] = value
    return batch


def any_unchecked() -> bool:
    """Whether a tree map may have made a numpy batch, from which any other could derive."""
    return bool(_UNCHECKED_TYPES)


def is_frozen(batch: Any) -> bool:
    """Whether nothing can change a batch's leaves, so that what is derived may be cached."""
    values = batch.__dict__
    return isinstance(values["step_types"], np.ndarray) and "_unchecked" not in values


def trusted(
    cls: type[B], env_spec: EnvSpec, fields: Mapping[str, Nest], unknown: Unknown | None = None
) -> B:
    """Make a frozen batch, with no checks, from fields by attribute name.

    The arrays must come from checked batches, and be new or views of frozen ones. A field that is
    left out takes its default. `unknown` is as for `note_unknown`.
    """
    batch = object.__new__(cls)
    values = batch.__dict__
    values["env_spec"] = env_spec
    for name, nest in fields.items():
        if type(nest) is np.ndarray:
            nest.setflags(False)  # type: ignore[call-arg]  # `freeze`, at a third of its cost
            if nest.base is not None:
                freeze(nest)
        elif nest is not EMPTY and isinstance(nest, (dict, tuple, np.ndarray)):
            nest = map_leaves(freeze, nest)
        values[name] = nest
    if type(values.get("rewards")) is not np.ndarray and holds_tensors(values):
        note_tensors()
    if len(fields) < len(schema(cls)):
        add_defaults(batch)
    if unknown is None or unknown:
        note_unknown(batch, unknown)
    return batch


def note_unknown(batch: Any, unknown: Unknown | None) -> None:
    """Tell a batch that is being made what is unknown about it.

    Transitions and windows must be told. With None, runs and segments work it out from their
    fields, which may mean waiting for a device.
    """
    if unknown := batch._find_unknown() if unknown is None else unknown:
        batch.__dict__["_unknown"] = unknown


def holds_tensors(fields: Nest) -> bool:
    """Whether any leaf is a tensor."""
    return any(is_tensor(x) for _, x in leaves(fields))


def note_tensors() -> None:
    """Make batches pytrees for torch, as they are from the moment that one holds a tensor."""
    from garage_batches.core.trees import register_with_torch  # which imports this module

    register_with_torch()


def add_defaults(batch: Any) -> None:
    """Give a batch that is being made the fields that it lacks."""
    values, cls = batch.__dict__, type(batch)
    for field in schema(cls):
        if field.name in values:
            continue
        if (steps := values["step_types"]) is None:  # windows of only some fields
            values[field.name] = None
            continue
        size = tuple(steps.shape) if field.axis == "step" else (len(batch),)
        values[field.name] = freeze(field.default_for(size, device_of(steps)))


def rebuild(batch: B, fn: Callable[[Field, Array], Array]) -> B:
    """Make a batch of the same type, unchecked, from `fn(field, leaf)` for every leaf."""
    values = batch.__dict__
    fields = {}
    for field in schema(type(batch)):
        nest = values[field.name]
        fields[field.name] = (
            None if nest is None else map_leaves(functools.partial(fn, field), nest)
        )
    return trusted(type(batch), values["env_spec"], fields, values.get("_unknown", KNOWN))
