"""From a constructor's arguments to a checked, frozen batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.env_spec import EnvSpec, not_a_spec
from garage_batches.core.errors import BatchError, BoundsWarning, place, warn
from garage_batches.core.nest import EMPTY, Nest, map_leaves, same_leaves
from garage_batches.core.ownership import own
from garage_batches.core.schema import (
    FLAG,
    REQUIRED,
    STEP_TYPE,
    Field,
    any_unchecked,
    is_frozen,
    note_unknown,
    schema,
    stored,
)
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.transfer import to_arrays
from garage_batches.core.unknown import FINALS
from garage_batches.core.validate import Entry, check_arrays, find_arrays

TERMINALS = Field("terminals", "terminals", "step", FLAG)


def check_names(cls: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse missing and unknown arguments, as a written-out signature would."""
    required, known = _names(cls)
    if not required <= arguments.keys() <= known:
        try:
            cls.__signature__.bind(**arguments)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}() {error}") from None


@functools.cache
def _names(cls: Any) -> tuple[set[str], set[str]]:
    parameters = cls.__signature__.parameters.values()
    internal = {field.argument for field in schema(cls) if field.is_internal}  # for attrs.evolve
    required = {p.name for p in parameters if p.default is p.empty}
    return required, {p.name for p in parameters} | internal


def construct(batch: Any, arguments: Mapping[str, Any]) -> None:
    """Fill a new batch from its constructor's arguments, if they pass every check."""
    fields, out_of_bounds = check_arguments(type(batch), arguments)
    report_out_of_bounds(out_of_bounds)
    adopt(batch, arguments["env_spec"], fields)


def check_arguments(
    cls: Any, arguments: Mapping[str, Any]
) -> tuple[dict[str, Nest], list[BatchError]]:
    """Check a constructor's arguments without touching them.

    Returns the fields by attribute name, defaults filled in, and the values outside a float Box.
    Inside the package, transitions also take their `unknown`.
    """
    check_spec(env_spec := arguments["env_spec"])
    terminals = arguments.get("terminals")
    fields: dict[str, Nest] = {"_unknown": (unknown := arguments.get("unknown"))}
    entries: list[Entry] = []
    unfilled = []
    for field in schema(cls) if terminals is None else (*schema(cls), TERMINALS):
        name = field.name
        value = fields[name] = arguments.get(field.argument)
        specs = field.specs(env_spec)
        if value is None and (field.default is not REQUIRED or specs is STEP_TYPE):
            if field.default is not None and specs is not STEP_TYPE:
                unfilled.append(field)
            continue
        if value is None and name == "next_observations" and FINALS in (unknown or ()):
            continue
        if type(value) is not np.ndarray or type(specs) is not Leaf:
            find_arrays(field, specs, value, entries)
            continue
        if specs is STEP_TYPE and value.dtype.kind == "O":
            value = fields[name] = _unbox_step_types(value)
        entries.append((field, (), specs, value))
    if fields["step_types"] is None and terminals is None:
        raise BatchError("step_types is missing, and so is terminals.", "step_types")
    sizes = cls._sizes(fields)
    out_of_bounds = check_arrays(entries, sizes, cls._anchor)
    if out_of_bounds and env_spec.strict_bounds:
        raise out_of_bounds[0]
    if terminals is not None and fields["step_types"] is not None:
        _check_agreement(terminals, fields["step_types"])
    for field in unfilled:
        fields[field.name] = field.default_for(sizes[field.axis])
    cls._complete(fields)
    return fields, out_of_bounds


def check_spec(env_spec: object) -> None:
    """Refuse a batch's `env_spec` if it is not one."""
    if not isinstance(env_spec, EnvSpec):
        raise BatchError(not_a_spec(env_spec), "env_spec")


def _unbox_step_types(boxed: Any) -> Any:
    """An object array of step types as int8. Anything else is left for the checks to refuse."""
    values = boxed.ravel().tolist()
    if not all(isinstance(value, (int, np.integer)) and 0 <= value <= 3 for value in values):
        return boxed
    return np.array(values, np.int8).reshape(boxed.shape)


def _check_agreement(terminals: Any, step_types: Any) -> None:
    differing = (terminals != (step_types == TERMINAL)).nonzero()[0]
    if len(differing):
        row = int(differing[0])
        raise BatchError(
            f"terminals is {terminals[row]} at row {row}, but step_types is {step_types[row]} "
            "there. terminals must be true exactly where step_types is TERMINAL (2).",
            "terminals",
            row=row,
        )


def report_out_of_bounds(out_of_bounds: Sequence[BatchError], *, strict: bool = False) -> None:
    """Warn once of all the arrays with values outside a float Box. If `strict`, raise the first."""
    if out_of_bounds and strict:
        raise out_of_bounds[0]
    if out_of_bounds:
        places = dict.fromkeys(place(str(error.field), error.path) for error in out_of_bounds)
        others = ", ".join(list(places)[1:])
        more = f"There are values out of bounds in {others} too. " if others else ""
        warn(
            f"{out_of_bounds[0]} {more}They are kept; EnvSpec(..., strict_bounds=True) "
            "refuses them.",
            BoundsWarning,
        )


def adopt(batch: Any, env_spec: EnvSpec, fields: Mapping[str, Nest]) -> None:
    """Store checked fields in a new batch, which takes ownership of their arrays."""
    values = stored(batch)
    values["env_spec"] = env_spec
    for field in schema(type(batch)):
        name = field.name
        given = fields[name]
        if type(given) is np.ndarray:
            values[name] = own(given)
        elif given is None:
            values[name] = EMPTY if field.holds == "infos" else None
        elif field.holds == "infos":
            values[name] = map_leaves(own, given)
            values.setdefault("_given_infos", {})[name] = given
        else:
            owned = map_leaves(lambda _, x: own(x), field.specs(env_spec), given)
            flat = type(given) is tuple and all(type(x) is np.ndarray for x in given)
            values[name] = given if flat and same_leaves(given, owned) else owned
    note_unknown(batch, fields["_unknown"])
    if "terminals" in fields and not batch._unknown:
        values["terminals"] = own(fields["terminals"])


def on_host(batch: Any) -> Any:
    """A batch in frozen numpy arrays, checked again: tensors and tree maps can change one."""
    if not is_frozen(batch):
        batch = to_arrays(batch)
    elif not any_unchecked():
        return batch
    check_arguments(type(batch), batch._arguments())
    return batch


def copy_arguments(cls: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments with each list, tensor and array copied into a new array."""
    copied = dict(arguments)
    env_spec = arguments.get("env_spec")
    for field in (*schema(cls), TERMINALS):
        name = field.argument
        if isinstance(env_spec, EnvSpec) and arguments.get(name) is not None:
            copied[name] = copy_to_numpy(field.specs(env_spec), arguments[name], name)
    return copied
