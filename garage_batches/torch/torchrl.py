"""Batches in TorchRL's layout, where a step's outcome stands under "next"."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.runs import RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import Array, is_tensor, take_rows, to_device, to_host
from garage_batches.core.env_spec import EnvSpec, require_spec
from garage_batches.core.errors import BatchError, KeyPath, place, require
from garage_batches.core.nest import Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.run_index import Ending
from garage_batches.core.schema import contents
from garage_batches.core.spaces import Leaf
from garage_batches.core.step_type import TERMINAL, TIMEOUT, StepType
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, FINALS, REWARDS, Flag, require_known

if TYPE_CHECKING:
    from tensordict import TensorDictBase

Entries: TypeAlias = dict[str, Any]
"""A TensorDict's keys, with arrays or more such dicts."""

_FLAGS = ("done", "terminated", "truncated")


def to_tensordict(
    batch: BatchBase[Any, Any, Any], *, observation_key: str = "observation", one_hot: bool = False
) -> "TensorDictBase":
    """The steps as TorchRL's losses and estimators take them. It needs the `torchrl` extra.

    A segment gives the batch size [N, T], and any other batch [steps]. `agent_infos` stand beside
    "action", and `env_infos` under "next". A run that is cut before the last step is "done", and
    neither "terminated" nor "truncated". Unknown rewards are left out, and other unknowns refused.
    "reward" ends in the spec's `reward_shape`, or in an axis of 1 if it is a scalar.

    Args:
        batch: Transitions, runs or a segment. The result is on its device, and shares its tensors.
        observation_key: The observations' key. A Dict's members have their own instead.
        one_hot: Encode Discrete and MultiDiscrete values as `GymEnv` does by default.
    """
    tensordict = require("tensordict", "torchrl")
    if not isinstance(batch, BatchBase):
        raise TypeError(
            f"to_tensordict() needs transitions, runs or a segment, but got a {type_of(batch)}."
        )
    require_known(batch.unknown, "TorchRL's layout", BOUNDARIES, ENDINGS, FINALS)
    spec, device = batch.env_spec, batch._device or torch.device("cpu")
    fields, extra = _step_fields(batch)
    types = to_host(fields["step_types"])
    flags = {"terminated": types == TERMINAL, "truncated": types == TIMEOUT}
    flags["done"] = flags["terminated"] | flags["truncated"]
    if isinstance(batch, RunBatch):
        index = batch._table.index
        flags["done"][index.lasts[:-1][index.endings[:-1] == Ending.CUT]] = True

    def encoded(specs: Nest, nest: Nest) -> Nest:
        return map_leaves(_to_one_hot, specs, nest) if one_hot else nest

    def observed(name: str) -> Entries:
        nest = encoded(spec._observation_leaves, fields[name])
        return dict(nest) if isinstance(nest, dict) else {observation_key: nest}

    outcome = {name: x[..., None] for name, x in flags.items()}
    if REWARDS not in batch.unknown:
        outcome["reward"] = fields["rewards"] if spec.reward_shape else fields["rewards"][..., None]
    root = {name: np.zeros((*types.shape, 1), bool) for name in _FLAGS}
    following = _merged(observed("next_observations"), outcome, fields["env_infos"])
    own = {"action": encoded(spec._action_leaves, fields["actions"]), "next": following}
    infos = fields["agent_infos"]
    # Where a collector's entries came in as infos, they may hold a mask of ours beside them.
    extra = {
        k: {**infos[k], **x} if k == "collector" and k in infos else x for k, x in extra.items()
    }
    entries = _merged(observed("observations"), root, own, infos | extra)

    def convert(node: Nest) -> Any:
        if isinstance(node, (dict, tuple)):
            members = node.items() if isinstance(node, dict) else enumerate(node)
            return tensordict.TensorDict({str(k): convert(x) for k, x in members}, types.shape)
        tensor = to_device(node, device)
        if is_tensor(tensor):
            return tensor
        return tensordict.NonTensorStack.from_list(tensor.tolist())

    converted: TensorDictBase = convert(entries)
    return converted


def _step_fields(batch: Any) -> tuple[dict[str, Nest], Entries]:
    """A batch's fields with a row for each step, and the entries that say what they cannot."""
    extra: Entries = {}
    if isinstance(batch, SegmentBatch):
        fields, flags, shape = contents(batch), batch._flags, batch.shape
        following = batch._following(np.arange(flags.valids.size))
        fields["next_observations"] = map_leaves(
            lambda x: x.reshape(*shape, *x.shape[1:]), following
        )
        fields["observations"] = map_leaves(lambda x: x[:, :-1], batch.observations)
        if not flags.from_reset.all():
            extra["is_init"] = batch.episode_starts[..., None]
        if not flags.valids.all():
            extra["collector"] = {"mask": batch.valids}
        return fields, extra
    fields = contents(batch.to_time_steps())
    if isinstance(batch, RunBatch):
        index = batch._table.index
        # Without the entry, a run is from a reset unless the one before it is cut.
        if not (index.from_reset.all() and index.ended[:-1].all()):
            starts = np.zeros((index.num_steps, 1), bool)
            starts[index.firsts[index.from_reset]] = True
            extra["is_init"] = starts
    extra |= {"episode_infos": fields["episode_infos"]} if fields["episode_infos"] else {}
    extra |= {} if fields["discounts"] is None else {"discounts": fields["discounts"][..., None]}
    return fields, extra


def _merged(*parts: Mapping[str, Nest]) -> Entries:
    merged: Entries = {}
    for part in parts:
        if shared := merged.keys() & part.keys():
            raise BatchError(
                f"TorchRL's layout has one entry {min(shared)!r} there, but the batch would need "
                "two. Rename the info, or the member of the observations, that has this key."
            )
        merged |= part
    return merged


def from_tensordict(
    tensordict: "TensorDictBase",
    env_spec: EnvSpec[Any, Any],
    *,
    observation_key: str = "observation",
) -> TrajectoryBatch | SegmentBatch:
    """A checked numpy copy of TorchRL's steps, such as a rollout or a collector's batch.

    The batch size [T] gives a `TrajectoryBatch`, and so does any with ("collector", "mask").
    A run is cut where the next row does not go on from it. [N, T] gives a `SegmentBatch`.
    Other entries become `agent_infos`, or under "next" `env_infos`. One-hot values are decoded.

    "is_init" or "step_count" says where episodes begin. With neither, a rollout's rows begin at
    resets, and a collector's do not.

    Args:
        tensordict: It has "action", and under "next" the observations and "done". Without
            "reward" the rewards are unknown, and without "terminated" or "truncated" the endings.
        env_spec: The spec of one environment.
        observation_key: The observations' key. A Dict's members have their own instead.
    """
    if not isinstance(tensordict, require("tensordict", "torchrl").TensorDictBase):
        raise TypeError(f"from_tensordict() needs a TensorDict, but got a {type_of(tensordict)}.")
    require_spec(env_spec)
    if not tensordict.batch_dims or not tensordict.numel():
        raise BatchError(
            f"The batch size is {list(tensordict.batch_size)}, but must end with an axis of steps."
        )
    root, length = _flat_entries(tensordict), tensordict.batch_size[-1]
    if spans := root.keys() & {"discounts", "steps_to_next_obs"}:
        raise BatchError(
            f"{place('tensordict', (min(spans),))} says that a row may span several steps, but "
            "runs have a row for each step. Convert the steps before their rewards are summed, or "
            "exclude that entry if each row is one step."
        )
    rows = np.arange(tensordict.numel()) // length
    is_segment = tensordict.batch_dims > 1
    if (mask := root.get("collector", {}).pop("mask", None)) is not None:
        root = {name: x for name, x in root.items() if not isinstance(x, dict) or x}
        kept, is_segment = np.flatnonzero(mask), False
        root, rows = dict(take_rows(root, kept)), rows[kept]
    following = dict(_pop(root, ("next",)))
    specs = env_spec._observation_leaves
    seen = _observations(root, specs, observation_key, ())
    reached = _observations(following, specs, observation_key, ("next",))
    actions = _decoded(_pop(root, ("action",)), env_spec._action_leaves, ("action",))
    rewards = _column(following, "reward", env_spec.reward_shape)
    done, terminated, truncated = _end_flags(following)
    ended = done if terminated is None else terminated | truncated
    lasts = done | _breaks(seen, reached, rows, root.get("collector", {}).get("traj_ids"))
    starts = _episode_starts(root, following, rows, ended)
    firsts = np.flatnonzero(np.roll(lasts, 1))
    starts &= np.roll(lasts, 1)
    flags = np.zeros(len(firsts), np.int32) | (Flag.REWARDS if rewards is None else 0)
    if terminated is None:
        flags[done[lasts]] |= Flag.ENDING | Flag.ENDED
    episode_infos = root.pop("episode_infos", {}) if not is_segment else {}
    if rewards is None:
        rewards = np.zeros((len(rows), *env_spec.reward_shape), np.float32)
    steps = {
        "actions": actions,
        "rewards": rewards,
        "step_types": StepType.from_flags(
            False if terminated is None else terminated, ended, starts
        ),
        "env_infos": following,
        "agent_infos": {name: x for name, x in root.items() if name not in _FLAGS},
    }
    if not is_segment:
        return TrajectoryBatch.from_arrays(
            env_spec=env_spec,
            observations=seen,
            last_observations=take_rows(reached, np.flatnonzero(lasts)),
            lengths=np.diff(firsts, append=len(rows)),
            from_reset=starts[firsts],
            episode_infos=take_rows(episode_infos, firsts),
            unknown_flags=flags if flags.any() else None,
            **steps,
        )
    cut = (lasts & ~ended).reshape(-1, length)[:, :-1]
    if cut.any() or flags.any():
        row, step = np.argwhere(cut)[0] if cut.any() else (0, 0)
        fault = f"row {row} breaks off after step {step}" * bool(cut.any())
        raise BatchError(
            f"The steps cannot form a segment: {fault or 'rewards or endings are not given'}. "
            "Pass tensordict.reshape(-1), which gives runs."
        )

    def by_row(x: NDArray[Any]) -> NDArray[Any]:
        return x.reshape(-1, length, *x.shape[1:])

    return SegmentBatch.from_arrays(
        env_spec=env_spec,
        observations=map_leaves(
            lambda x, y: np.concatenate((by_row(x), by_row(y)[:, -1:]), 1), seen, reached
        ),
        final_observations=take_rows(reached, np.flatnonzero(ended)),
        from_reset=starts[::length],
        **map_leaves(by_row, steps),
    )


def _flat_entries(tensordict: Any) -> Entries:
    """Its entries as numpy arrays, with the batch axes made one."""
    axes, count = tensordict.batch_dims, tensordict.numel()
    library = require("tensordict", "torchrl")

    def convert(node: Any) -> Any:
        if isinstance(node, (library.NonTensorData, library.NonTensorStack)):
            node = node.tolist()
        elif not is_tensor(node):
            return {key: convert(x) for key, x in node.items()}
        x = to_host(node)
        return x.reshape(count, *x.shape[axes:])

    entries: Entries = convert(tensordict)
    return entries


def _pop(entries: Any, path: KeyPath) -> Any:
    """Take out the entry that the end of `path` names."""
    key = str(path[-1])
    if not isinstance(entries, dict) or key not in entries:
        beside = f" Its place has {sorted(entries)}." if isinstance(entries, dict) else ""
        raise BatchError(f"{place('tensordict', path)} is missing.{beside}")
    return entries.pop(key)


def _observations(entries: Entries, specs: Nest, key: str, path: KeyPath) -> Nest:
    """Take out the observations, of which a Dict's members stand among the other entries."""
    if isinstance(specs, dict):
        members = {str(name): _pop(entries, (*path, name)) for name in specs}
        return _decoded(members, specs, path)
    return _decoded(_pop(entries, (*path, key)), specs, (*path, key))


def _decoded(node: Any, specs: Nest, path: KeyPath) -> Nest:
    """An entry in the nest of its space."""

    def decode(keys: KeyPath, leaf: Leaf) -> Array:
        x = node
        for depth in range(len(keys)):
            x = _pop(dict(x) if isinstance(x, dict) else x, (*path, *keys[: depth + 1]))
        return _from_one_hot(leaf, x, (*path, *keys))

    return map_with_paths(decode, specs)


def _one_hot_sizes(leaf: Leaf) -> list[int] | None:
    """The widths that a value's one-hot codes have, side by side. None if it has no such code."""
    if leaf.kind not in ("Discrete", "MultiDiscrete") or len(leaf.shape) > 1:
        return None
    sizes: list[int] = np.ravel(leaf.high.astype(np.int64) - leaf.low + 1).tolist()
    return sizes


def _to_one_hot(leaf: Leaf, x: Array) -> Array:
    if (sizes := _one_hot_sizes(leaf)) is None:
        return x
    numbers = to_host(x) - leaf.low
    numbers = numbers if leaf.shape else numbers[..., None]
    codes = [numbers[..., i, None] == np.arange(size) for i, size in enumerate(sizes)]
    return np.concatenate(codes, -1).astype(np.int64)


def _from_one_hot(leaf: Leaf, x: Array, path: KeyPath) -> Array:
    sizes, shape = _one_hot_sizes(leaf), getattr(x, "shape", ())[1:]
    if sizes is None or shape == leaf.shape or shape != (sum(sizes),):
        return x
    codes = np.split(x, np.cumsum(sizes)[:-1], 1)
    if (odd := np.any([(np.count_nonzero(c, 1) != 1) | (c.sum(1) != 1) for c in codes], 0)).any():
        row = int(odd.argmax())
        raise BatchError(f"{place('tensordict', path)} is not one-hot at step {row}.", row=row)
    return np.stack([c.argmax(1) for c in codes], 1).reshape(len(x), *leaf.shape) + leaf.low


def _column(following: Entries, name: str, shape: tuple[int, ...] = ()) -> NDArray[Any] | None:
    """Take out an entry, if it is there, that has this shape for each step but for axes of 1."""
    x: NDArray[Any] | None = following.pop(name, None)
    if x is None:
        return None
    if isinstance(x, dict) or [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        wanted = f"the spec's reward_shape, {shape}," if shape else "one number"
        raise BatchError(f"{place('tensordict', ('next', name))} must have {wanted} a step.")
    return x.reshape(len(x), *shape)


def _end_flags(following: Entries) -> tuple[Any, Any, Any]:
    """Take out `done`, `terminated` and `truncated`. Those two are None if neither is there."""
    done, terminated, truncated = (
        None if (x := _column(following, name)) is None else x != 0 for name in _FLAGS
    )
    if terminated is not None and truncated is not None:
        return terminated | truncated | (False if done is None else done), terminated, truncated
    if done is None:
        raise BatchError(f"{place('tensordict', ('next', 'done'))} is missing.")
    if terminated is not None:
        return done | terminated, terminated, done & ~terminated
    if truncated is not None:
        return done | truncated, done & ~truncated, truncated
    return done, None, None


def _breaks(seen: Nest, reached: Nest, rows: NDArray[Any], ids: Any) -> NDArray[np.bool_]:
    """Where the next step does not go on from this one."""
    breaks = np.ones(len(rows), bool)
    breaks[:-1] = rows[1:] != rows[:-1]
    pairs = [(a, b) for (_, a), (_, b) in zip(leaves(seen), leaves(reached), strict=True)]
    for a, b in pairs + ([] if ids is None else [(ids, ids)]):
        if np.shape(a) == np.shape(b):  # or else the constructor refuses one
            same = (a[1:] == b[:-1]) | ((a[1:] != a[1:]) & (b[:-1] != b[:-1]))
            breaks[:-1] |= ~same.all(tuple(range(1, same.ndim)))
    return breaks


def _episode_starts(
    root: Entries, following: Entries, rows: NDArray[Any], ended: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Where a step is taken from a reset. An "is_init" that is no environment's is taken out."""
    starts: NDArray[np.bool_]
    if "is_init" in root:
        starts = (root["is_init"] if "is_init" in following else root.pop("is_init")).ravel() != 0
    elif "step_count" in root:
        starts = root["step_count"].ravel() == 0
    else:
        starts = np.roll(ended, 1)
        starts[np.diff(rows, prepend=-1) != 0] = "collector" not in root
    return starts
