"""Joining whole batches."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array, device_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError, DataWarning, warn
from garage_batches.core.layout import join
from garage_batches.core.nest import EMPTY, Nest
from garage_batches.core.schema import schema, stored, trusted

B = TypeVar("B")


def concatenate(cls: type[B], batches: Sequence[Any], fill_missing: bool) -> B:
    """Join batches of the type `cls`, field by field."""
    check_alike(cls, batches, operator.attrgetter("rewards"))
    first = batches[0]
    for index, batch in enumerate(batches) if first.rewards.ndim > 1 else ():
        if batch.shape[1] != first.shape[1]:
            raise BatchError(
                f"Segments are joined by environment, but batch 0 has {first.shape[1]} steps in "
                f"each and batch {index} has {batch.shape[1]}."
            )
    # An empty batch has no step that lacks an info or needs a wider dtype.
    parts = [stored(batch) for batch in batches if len(batch.rewards)] or [stored(first)]
    return trusted(cls, first.env_spec, join_fields(cls, first.env_spec, parts, fill_missing))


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
            counted = [part["rewards" if field.axis == "step" else "lengths"] for part in parts]
            sizes, device = [tuple(x.shape) for x in counted], device_of(counted[0])
            fields[name] = join(
                nests, sizes, field.argument, fill_missing=fill_missing, device=device
            )
        elif field.default is None and any(x is None for x in nests):
            if any(x is not None for x in nests):
                raise BatchError(f"Only some of the batches have {name}.", name)
            fields[name] = None
        else:
            fields[name] = join(nests, (), field.argument, specs)
    return fields


class WarnsOnInstance(classmethod):  # type: ignore[type-arg]
    """The class method `concatenate`, with a warning for `a.concatenate(b)`, which leaves out a."""

    def __get__(self, batch: Any, owner: Any = None) -> Any:
        method = super().__get__(batch, owner)

        def on_instance(*batches: Any, **options: Any) -> Any:
            joined = method(*batches, **options)
            if not any(part is batch for part in batches) and joined != batch:
                name = type(batch).__name__
                warn(f"a.concatenate(b) leaves out a. Use {name}.concatenate(a, b).", DataWarning)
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
