"""Replacing the fields of windows, whose spec and masks then follow the new arrays."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import attrs
import numpy as np
from gymnasium import spaces

from garage_batches.batches.constructor import report_out_of_bounds
from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import Array, dtype_name, is_tensor, numpy_dtype, to_device, to_host
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import Nest, leaves, map_with_paths, match, member, same_leaves
from garage_batches.core.ownership import own
from garage_batches.core.schema import Field, contents, schema, trusted
from garage_batches.core.spaces import Leaf, widest_box
from garage_batches.core.values import check_leaf


def evolve_windows(batch: Any, changes: Mapping[str, Any]) -> Any:
    """`WindowBatch.evolve`. Values are checked on the host only, so no device is waited for."""
    declared = {f.name: f for f in schema(type(batch)) if not f.is_internal and f.name != "valids"}
    if odd := changes.keys() - declared.keys() - {"env_spec", "valids"}:
        raise TypeError(f"WindowBatch has no field {min(odd)!r}.")
    old = contents(batch)
    new = old | {name: _adopted(batch, name, changes[name]) for name in changes.keys() & declared}
    _refuse_stale(old, new, changes)
    new["valids"] = _masks(batch, {name: new[name] for name in declared}, changes.get("valids", {}))
    require_spec(env_spec := changes.get("env_spec") or _spec_of(batch.env_spec, old, new))
    out_of_bounds = []
    for name in new["valids"]:
        known = old[name] if "env_spec" not in changes and "valids" not in changes else None
        out_of_bounds += _check(declared[name], env_spec, new[name], new["valids"][name], known)
    report_out_of_bounds(out_of_bounds, strict=env_spec.strict_bounds)
    given = [x for x in changes.keys() & batch._gates if not same_leaves(new[x], old[x])]
    return trusted(type(batch), env_spec, new, batch.unknown - {batch._gates[x] for x in given})


def mask_of(masks: Nest, path: KeyPath) -> Array:
    """The mask of a leaf, among those of its field. One mask may serve a whole dict."""
    for key in path:
        masks = masks[key] if isinstance(masks, dict) else masks
    return masks


def _adopted(batch: Any, name: str, nest: Nest) -> Nest:
    """A given field, with its arrays in the batch's library and on its device."""
    device, held = batch._device, {id(x) for _, x in leaves(contents(batch))}

    def adopt(path: KeyPath, x: Array) -> Array:
        if not (type(x) is np.ndarray or is_tensor(x)):
            fault = f"is a {type_of(x)}, but must be an array or a tensor"
        elif x.ndim < 2 or len(x) != len(batch):
            fault = f"has shape {tuple(x.shape)}, but must be [{len(batch)} windows, steps, ...]"
        elif id(x) in held:
            return x
        elif device is None:
            return own(to_host(x).copy() if is_tensor(x) else x)
        else:
            return to_device(x, device)
        raise BatchError(f"{place(name, path)} {fault}.", name, path)

    return None if nest is None else map_with_paths(adopt, nest)


def _refuse_stale(old: Nest, new: Nest, changes: Mapping[str, Any]) -> None:
    if "next_observations" in changes or old["next_observations"] is None:
        return
    if new["observations"] is not None and not same_leaves(
        *(x["observations"] for x in (old, new))
    ):
        raise BatchError(
            "evolve() was given new observations, but next_observations would still be the old "
            "ones. Pass next_observations too: changed in the same way, or None to drop them.",
            "next_observations",
        )


def _masks(batch: Any, fields: dict[str, Nest], given: Any) -> Nest:
    """The mask of each field: the one that is given, or else that of the steps it came from."""
    present = {name: nest for name, nest in fields.items() if nest is not None}
    if not present:
        raise BatchError("evolve() would leave the windows with no field.")
    if not isinstance(given, dict) or given.keys() - present.keys():
        message = f"valids must be a dict of masks for some of the fields {list(present)}."
        raise BatchError(message, "valids")
    old, before = dict(leaves(batch.valids)), contents(batch)
    of_arrays = {
        id(x): mask_of(masks, path)
        for name, masks in batch.valids.items()
        for path, x in leaves(before[name])
    }

    def follow(path: KeyPath, nest: Nest) -> Nest:
        if isinstance(nest, dict) and nest and path not in old:
            return {key: follow((*path, key), sub) for key, sub in nest.items()}
        if path in old and isinstance(nest, (dict, tuple)):
            return old[path]
        x = next(leaves(nest), (None, batch._mask))[1]
        if (mask := of_arrays.get(id(x), old.get(path))) is not None:
            return mask
        peers = [mask for _, mask in leaves(batch.valids.get(path[0], batch.valids))]
        peers = [mask for mask in peers if mask.shape[1] == x.shape[1]]
        if not peers or any((mask != peers[0]).any() for mask in peers[1:]):
            raise BatchError(
                f"evolve() cannot tell which steps of {place(str(path[0]), path[1:])} are padding. "
                f"Pass valids={{{path[0]!r}: ...}} too.",
                "valids",
            )
        return peers[0]

    masks = _adopted(batch, "valids", given)
    for path, mask in leaves(masks):
        if mask.ndim != 2 or dtype_name(mask) != "bool":
            message = f"{place('valids', path)} must be [windows, steps] bools."
            raise BatchError(message, "valids", path)
    return {
        name: masks.get(name) if name in masks else follow((name,), x)
        for name, x in present.items()
    }


def _check(
    field: Field, env_spec: EnvSpec, nest: Nest, masks: Nest, known: Nest
) -> list[BatchError]:
    """Refuse a field that fits neither its masks nor its spec. `known` has checked arrays."""
    name, specs, faults = field.name, field.specs(env_spec), []
    checked = {id(x) for _, x in leaves(known)}

    def check_width(path: KeyPath, mask: Array, members: Nest) -> None:
        for inner, x in leaves(members, path):
            if x.shape[1] != mask.shape[1]:
                raise BatchError(
                    f"{place(name, inner)} has {x.shape[1]} steps in each window, but its mask has "
                    f"{mask.shape[1]}. Pass valids={{{name!r}: ...}} for the new steps.",
                    name,
                    inner,
                )

    def check_values(path: KeyPath, leaf: Leaf, x: Array) -> None:
        if isinstance(x, (dict, tuple)):
            raise BatchError(f"{place(name, path)} must be an array.", name, path)
        if id(x) in checked or (is_tensor(x) and not x.is_cpu):
            x = np.empty((0, *x.shape[1:]), numpy_dtype(x.dtype))
        elif leaf.kind != "Box" or not leaf.floor <= 0 <= leaf.ceiling:  # as zero padding is
            x = to_host(x)[to_host(mask_of(masks, path))][:, None]
        if fault := check_leaf(leaf, to_host(x), name, path, leading=2):
            faults.append(fault)

    match(masks, nest, name, check_width)
    if specs is not None:
        match(_gathered(specs, masks), nest, name, check_values)
    elif not isinstance(nest, dict):
        raise BatchError(f"{name} must be a dict, but is a {type_of(nest)}.", name)
    return faults


def _gathered(specs: Nest, masks: Nest) -> Nest:
    """`specs` without the keys that windows by key have left out."""
    if isinstance(specs, dict) and isinstance(masks, dict):
        return {key: _gathered(x, masks[key]) for key, x in specs.items() if key in masks}
    return specs


def _spec_of(env_spec: EnvSpec, old: Nest, new: Nest) -> EnvSpec:
    """The spec of the new fields. An array that was kept, under any key, keeps its space."""

    def outline(*names: str) -> Hashable:
        changed = [name for name in names if not same_leaves(old[name], new[name])]
        if all(new[name] is None for name in changed):
            return None
        paths = {id(x): path for name in names for path, x in leaves(old[name])}
        return _outline([new[name] for name in names if new[name] is not None], paths, names[:1])

    rewards = env_spec.reward_shape
    if hasattr(new["rewards"], "shape"):
        rewards = tuple(new["rewards"].shape[2:])
    return _spec(
        env_spec, outline("observations", "next_observations"), outline("actions"), rewards
    )


def _outline(nests: list[Nest], old_paths: dict[int, KeyPath], path: KeyPath) -> Hashable:
    """The space that holds these nests, as a key for the cache: a camera's Box is slow to make."""
    first = nests[0]
    if isinstance(first, (dict, tuple)):
        alike = [x for x in nests if isinstance(x, dict if isinstance(first, dict) else tuple)]
        dicts = [x if isinstance(x, dict) else dict(enumerate(x)) for x in alike]
        members = tuple(
            (key, _outline([x[key] for x in dicts if key in x], old_paths, (*path, key)))
            for key in dict.fromkeys(key for x in dicts for key in x)
        )
        return "Dict" if isinstance(first, dict) else "Tuple", members
    origins = {old_paths.get(id(x)) for x in nests}
    if len(origins) == 1 and None not in origins:
        return "kept", origins.pop()
    if (dtype := numpy_dtype(first.dtype)).kind not in "biuf":
        raise BatchError(
            f"{place(str(path[0]), path[1:])} holds {dtype}, which no Box does. Pass env_spec too.",
            str(path[0]),
            path[1:],
        )
    return "Box", (tuple(first.shape[2:]), dtype)


@functools.lru_cache(64)
def _spec(env_spec: EnvSpec, seen: Any, acted: Any, reward_shape: tuple[int, ...]) -> EnvSpec:
    def space(old: Any, outline: Any) -> Any:
        kind, value = outline or ("kept", ())
        if kind == "Dict":
            return spaces.Dict([(key, space(old, sub)) for key, sub in value])
        if kind == "Tuple":
            return spaces.Tuple([space(old, sub) for _, sub in value])
        return member(old, value) if kind == "kept" else widest_box(*value)

    return attrs.evolve(
        env_spec,
        observation_space=space(env_spec.observation_space, seen),
        action_space=space(env_spec.action_space, acted),
        reward_shape=reward_shape,
    )
