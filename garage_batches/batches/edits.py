"""Replacing a batch's fields, while keeping in step those that state one fact twice."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from garage_batches.batches.constructor import (
    adopt,
    check_arguments,
    copy_arguments,
    report_out_of_bounds,
)
from garage_batches.batches.settling import carry_unknown, has_only_placeholders
from garage_batches.core.arrays import Array, device_of, dtype_name, is_tensor, to_device, to_host
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.equality import equal_objects
from garage_batches.core.errors import BatchError, KeyPath
from garage_batches.core.nest import MAX_DEPTH, Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.ownership import own
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.core.schema import contents, schema, stored, trusted
from garage_batches.core.step_type import FIRST, MID, TERMINAL, types_of
from garage_batches.core.unknown import ENDINGS
from garage_batches.core.validate import Entry, check_arrays, find_arrays

B = TypeVar("B")


def evolve(batch: Any, changes: Mapping[str, Any]) -> Any:
    """The batch with some of its constructor's arguments replaced. Tensors go through the host."""
    cls, device = type(batch), batch._device
    if odd := changes.keys() - cls.__signature__.parameters.keys():
        raise TypeError(f"{cls.__name__} has no argument {min(odd)!r}.")
    given = batch._arguments() | changes
    arguments = dict(given) if device is None else copy_arguments(cls, given)
    if "step_types" not in changes:
        arguments["step_types"] = _step_types(batch, arguments, changes)
    carry_unknown(batch, arguments, changes)
    evolved = object.__new__(cls)
    warned = () if "env_spec" in changes else given.keys() - changes
    try:
        fields, out_of_bounds = check_arguments(cls, arguments)
    except BatchError as error:
        if error.field != "step_types" or "terminals" not in changes or "step_types" in changes:
            raise
        message = str(error).replace("step_types", "terminals", 1)  # which they were made from
        raise BatchError(message, "terminals", row=error.row) from None
    _refuse_stale(batch, fields, changes)
    if arguments["step_types"] is None and "step_types" not in changes:
        _refuse_lost_timeouts(batch)
    report_out_of_bounds([error for error in out_of_bounds if error.field not in warned])
    adopt(evolved, arguments["env_spec"], fields)
    return evolved if device is None else _moved_back(evolved, device, given)


def _step_types(batch: Any, arguments: dict[str, Any], changes: Mapping[str, Any]) -> Any:
    """The old step types, changed only where new `terminals` or `from_reset` contradict them.

    None leaves the constructor to make them from `terminals` alone.
    """
    old, terminals = arguments["step_types"], arguments.get("terminals")
    if terminals is None and "from_reset" not in changes:
        return old
    same_runs = "lengths" not in changes or equal_objects(
        arguments["lengths"], to_host(batch.lengths)
    )
    if terminals is not None and not (same_runs and _is_flags(terminals, old.shape)):
        return None
    first = np.zeros(old.shape, bool)
    from_reset: Any = arguments.get("from_reset")
    if batch._ragged and same_runs:
        firsts = batch._offsets[:-1] if old.ndim == 1 else np.arange(len(old)) * old.shape[1]
        from_reset = from_reset if _is_flags(from_reset, firsts.shape) else True
        first.put(firsts, from_reset)
        if "from_reset" in changes:
            old = old.copy()
            old.put(firsts[~first.take(firsts) & (old.take(firsts) == FIRST)], MID)
    if terminals is None:
        return old
    implied = types_of(terminals, terminals, first).astype(old.dtype)
    return np.where(terminals | (old == TERMINAL), implied, old)


def _is_flags(x: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == bool and x.shape == shape


def _refuse_lost_timeouts(batch: Any) -> None:
    if ENDINGS not in batch.unknown and batch.timeouts.any():
        raise BatchError(
            "evolve() was given terminals for other steps or runs, and terminals cannot mark a "
            "time-out, so the batch's time-outs would be lost. Give step_types instead.",
            "terminals",
        )


def _refuse_stale(batch: Any, fields: dict[str, Nest], changes: Mapping[str, Any]) -> None:
    """Refuse an edit that leaves a field behind. Placeholders follow the observations."""
    old = stored(batch)
    for field in schema(type(batch)) if "observations" in changes else ():
        kept = field.holds == "observation" and field.argument not in changes
        if (
            kept
            and any(x is not None and len(x) for _, x in leaves(fields[field.name]))
            and not equal_objects(map_leaves(to_host, old["observations"]), fields["observations"])
            and not has_only_placeholders(batch)
        ):
            raise BatchError(
                f"evolve() was given new observations, but {field.argument} would still be the "
                f"old ones. Pass {field.argument} too, changed in the same way or as they are.",
                field.argument,
            )
    if fields.get("discounts") is not None and "discounts" not in changes:
        before, after = to_host(old["step_types"]) == TERMINAL, fields["step_types"] == TERMINAL
        if before.shape == after.shape and (stale := before != after).any():
            raise BatchError(
                f"evolve() changes whether row {stale.argmax()} terminates, but discounts, which "
                "are 0 after a termination, would still be the old ones. Pass discounts too.",
                "discounts",
                row=int(stale.argmax()),
            )


def _moved_back(batch: Any, device: Any, given: Mapping[str, Any]) -> Any:
    """numpy has no bfloat16, so such leaves were float32 on the host."""
    moved = batch.to(device)
    names = {field.name: field.argument for field in schema(type(batch))}
    originals = dict(leaves({name: given.get(argument) for name, argument in names.items()}))

    def restore(path: Any, x: Array) -> Array:
        original = originals.get(path)
        narrowed = is_tensor(original) and dtype_name(original) == "bfloat16"
        return x.to(original.dtype) if narrowed else x  # type: ignore[union-attr]

    fields = map_with_paths(restore, contents(moved))
    return trusted(type(batch), batch.env_spec, fields, batch.unknown)


def lists_as_arrays(
    infos: Mapping[str, Any], runs: int, name: str, path: KeyPath = ()
) -> dict[str, Any]:
    """New infos, with an array for each list, and for each text or number that all runs share.

    Anything else is left for the checks.
    """

    def convert(key: str, x: Any) -> Any:
        if isinstance(x, dict) and len(path) < MAX_DEPTH:
            return lists_as_arrays(x, runs, name, (*path, key))
        if isinstance(x, str | int | float | np.number | np.bool_):
            return copy_to_numpy(None, [x], name, (*path, key)).repeat(runs)
        return copy_to_numpy(None, x, name, (*path, key)) if isinstance(x, list) else x

    return {key: convert(key, x) for key, x in infos.items()}


def with_infos(batch: B, name: str, arrays: dict[str, Any]) -> B:
    """The batch with arrays added to the infos field `name`, or replacing entries and marks."""
    field = next(field for field in schema(type(batch)) if field.name == name)
    fields = contents(batch)
    device = device_of(fields["step_types"])
    if field.axis != "step":
        arrays = lists_as_arrays(arrays, len(fields["lengths"]), field.argument)
    entries: list[Entry] = []
    find_arrays(field, None, arrays, entries, tensors=True)
    size = tuple(fields["step_types" if field.axis == "step" else "lengths"].shape)
    check_arrays(entries, {field.axis: size}, None)

    def attach(x: Array) -> Array:
        if device is None:
            return own(copy_to_numpy(None, x, field.argument) if is_tensor(x) else x)
        return x.detach().to(device, copy=True) if is_tensor(x) else to_device(x, device)

    stale = {f"_{key}" for key in arrays}
    kept = {key: x for key, x in fields[name].items() if key not in stale}
    fields[name] = kept | map_leaves(attach, arrays)
    old: Any = batch
    unknown = None if field.axis == "run" and MISSING_FINAL in arrays else old.unknown
    return trusted(type(batch), old.env_spec, fields, unknown)
