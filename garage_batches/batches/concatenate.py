"""Joining whole batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array, device_of, to_host, zeros_on
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import join
from garage_batches.core.nest import EMPTY, Nest
from garage_batches.core.schema import REQUIRED, Field, schema, stored, trusted
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.unknown import KNOWN

B = TypeVar("B")


def concatenate(cls: type[B], batches: Sequence[Any], fill_missing: bool) -> B:
    """Join batches of the type `cls`, field by field."""
    check_alike(cls, batches, lambda batch: batch.__dict__["step_types"])
    first = batches[0]
    for index, batch in enumerate(batches) if stored(first)["step_types"].ndim > 1 else ():
        if batch.shape[1] != first.shape[1]:
            raise BatchError(
                f"Segments are joined by environment, but batch 0 has {first.shape[1]} steps in "
                f"each and batch {index} has {batch.shape[1]}."
            )
    # An empty batch has no step that lacks an info or needs a wider dtype.
    parts = [part for part in map(stored, batches) if len(part["step_types"])] or [stored(first)]
    unknown = KNOWN.union(*[part["_unknown"] for part in parts if "_unknown" in part])
    fields = join_fields(cls, first.env_spec, parts, fill_missing)
    return trusted(cls, first.env_spec, fields, unknown)


def join_fields(
    cls: type, env_spec: EnvSpec, parts: Sequence[Mapping[str, Nest]], fill_missing: bool
) -> dict[str, Nest]:
    """The fields of several batches of the type `cls`, one after another."""
    fields: dict[str, Nest] = {}
    for field in schema(cls):
        name, specs = field.name, field.specs(env_spec)
        nests = [part[name] for part in parts]
        if specs is None and not any(nests):
            fields[name] = EMPTY
        elif specs is None:
            counted = [part["step_types" if field.axis == "step" else "lengths"] for part in parts]
            sizes, device = [tuple(x.shape) for x in counted], device_of(counted[0])
            fields[name] = join(
                nests, sizes, field.argument, fill_missing=fill_missing, device=device
            )
        elif (field.default is None or name == "next_observations") and _any_absent(nests):
            fields[name] = _join_absent(field, nests, parts)
        else:
            fields[name] = join(nests, (), field.argument, specs)
    return fields


def _any_absent(nests: Sequence[Nest]) -> bool:
    return type(None) in map(type, nests)


def _join_absent(field: Field, nests: Sequence[Nest], parts: Sequence[Mapping[str, Nest]]) -> Nest:
    """A field that some parts lack. A required one is absent only if it is unknown."""
    present = [x for x in nests if x is not None]
    if not present or field.default is REQUIRED:
        return None
    if not field.is_internal:
        raise BatchError(f"Only some of the batches have {field.name}.", field.name)

    def zeros(part: Mapping[str, Nest]) -> Array:
        if field.axis == "run":
            return zeros_on((len(part["lengths"]),), np.int32, device_of(present[0]))
        ends = np.count_nonzero(to_host(part["step_types"]) >= TERMINAL)
        return zeros_on((int(ends),), np.int32, device_of(present[0]))

    filled = [zeros(part) if x is None else x for x, part in zip(nests, parts, strict=True)]
    return join(filled, (), field.argument, field.holds)


class RefusesInstance(classmethod):  # type: ignore[type-arg]
    """The class method `concatenate`, which refuses `a.concatenate(b)` as that leaves out a."""

    def __get__(self, batch: Any, owner: Any = None) -> Any:
        method = super().__get__(batch, owner)

        def on_instance(*batches: Any, **options: Any) -> Any:
            joined = method(*batches, **options)
            if not any(part is batch for part in batches) and joined != batch:
                name = type(batch).__name__
                raise BatchError(f"a.concatenate(b) leaves out a. Use {name}.concatenate(a, b).")
            return joined

        return method if batch is None else functools.wraps(method)(on_instance)


def join_all(batches: Sequence[Any]) -> Any:
    """One or more batches of one type as one, with missing infos filled. One is not copied."""
    return concatenate(type(batches[0]), batches, True) if len(batches) > 1 else batches[0]


def check_alike(cls: Any, batches: Sequence[Any], probe: Callable[[Any], Array]) -> None:
    """Refuse batches that differ in type, spec or device. `probe` gives one of a batch's arrays."""
    if not batches:
        raise BatchError("concatenate() needs at least one batch.")
    for index, batch in enumerate(batches):
        if type(batch) is not cls:
            raise TypeError(
                f"{cls.__name__}.concatenate() takes {cls.__name__} objects as separate "
                f"arguments, but argument {index} is of type {type(batch).__name__}."
            )
    env_spec, ours = batches[0].env_spec, probe(batches[0])
    for index, batch in enumerate(batches):
        if batch.env_spec is not env_spec and (found := spec_difference(env_spec, batch.env_spec)):
            raise BatchError(f"Batches 0 and {index} have different specs: {found}.", "env_spec")
        theirs = probe(batch)
        if not type(ours) is type(theirs) is np.ndarray and device_of(ours) != device_of(theirs):
            here, there = (device_of(x) or "numpy" for x in (ours, theirs))
            raise BatchError(f"Batch 0 is on {here}, but batch {index} is on {there}.")
