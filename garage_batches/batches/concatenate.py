"""Joining whole batches."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import device_of
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError, DataWarning, warn
from garage_batches.core.layout import join
from garage_batches.core.schema import schema, stored, trusted

B = TypeVar("B")


def concatenate(cls: type[B], batches: Sequence[Any], fill_missing: bool) -> B:
    """Join batches of the type `cls`, field by field."""
    if not batches:
        raise BatchError("concatenate() needs at least one batch.")
    first = batches[0]
    for index, batch in enumerate(batches):
        _check_alike(cls, first, batch, index)
    # An empty batch has no step that lacks an info or needs a wider dtype.
    members = [stored(batch) for batch in batches if len(batch)] or [stored(first)]
    device = device_of(first.rewards)
    fields: dict[str, Any] = {}
    for field in schema(cls):
        parts = [member[field.name] for member in members]
        specs = field.specs(first.env_spec)
        if specs is not None and field.default is None and any(x is None for x in parts):
            if any(x is not None for x in parts):
                raise BatchError(f"Only some of the batches have {field.name}.", field.name)
        elif specs is not None:
            fields[field.name] = join(parts, (), field.argument, specs)
        elif any(parts):
            counted = "rewards" if field.axis == "step" else "lengths"
            sizes = [tuple(member[counted].shape) for member in members]
            fields[field.name] = join(
                parts, sizes, field.argument, fill_missing=fill_missing, device=device
            )
    return trusted(cls, first.env_spec, fields)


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


def _check_alike(cls: Any, first: Any, batch: Any, index: int) -> None:
    if type(batch) is not cls:
        raise TypeError(
            f"{cls.__name__}.concatenate() takes {cls.__name__} objects as separate arguments, "
            f"but argument {index} is of type {type(batch).__name__}."
        )
    if difference := spec_difference(first.env_spec, batch.env_spec):
        raise BatchError(f"Batches 0 and {index} have different specs: {difference}.", "env_spec")
    ours, theirs = first.rewards, batch.rewards
    if type(ours) is type(theirs) is np.ndarray and ours.ndim == 1:
        return
    if device_of(ours) != device_of(theirs):
        here, there = (device_of(x) or "numpy" for x in (ours, theirs))
        raise BatchError(f"Batch 0 is on {here}, but batch {index} is on {there}.")
    if ours.shape[1:] != theirs.shape[1:]:
        raise BatchError(
            f"Segments are joined by environment, but batch 0 has {ours.shape[1]} steps in each "
            f"and batch {index} has {theirs.shape[1]}."
        )
