"""The JAX adapter. It needs the `jax` extra. Importing it makes batches and their dicts pytrees."""

import copy
import functools
import math
from collections.abc import Iterable
from typing import Any, overload

from garage_batches.core.errors import require

require("jax", "jax")

import attrs
import jax
import numpy as np
from gymnasium import spaces
from jax.tree_util import DictKey, GetAttrKey, register_pytree_with_keys

from garage_batches.batches.host import require_batch, to_numpy
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core import trees
from garage_batches.core.arrays import Array
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, DataWarning, KeyPath, place, warn
from garage_batches.core.narrowing import narrow
from garage_batches.core.nest import FrozenDict, Nest, leaves
from garage_batches.core.schema import contents, unchecked
from garage_batches.core.spaces import space_kind
from garage_batches.core.transfer import to_arrays

__all__ = ["to_jax", "to_numpy"]

_BATCH_TYPES = (TimeStepBatch, TrajectoryBatch, EpisodeBatch, SegmentBatch, WindowBatch)
_USE_X64 = 'Call jax.config.update("jax_enable_x64", True) first.'


@overload
def to_jax(batch: TimeStepBatch[Any, Any, Any]) -> TimeStepBatch[Any, Any, jax.Array]: ...
@overload
def to_jax(batch: TrajectoryBatch[Any, Any, Any]) -> TrajectoryBatch[Any, Any, jax.Array]: ...
@overload
def to_jax(batch: EpisodeBatch[Any, Any, Any]) -> EpisodeBatch[Any, Any, jax.Array]: ...
@overload
def to_jax(batch: SegmentBatch[Any, Any, Any]) -> SegmentBatch[Any, Any, jax.Array]: ...
@overload
def to_jax(batch: WindowBatch[Any, Any, Any]) -> WindowBatch[Any, Any, jax.Array]: ...
def to_jax(batch: Any) -> Any:
    """The batch with JAX arrays for leaves, on JAX's default device.

    Unless JAX has 64-bit types enabled, floats are rounded to float32, and an integer that does not
    fit 32 bits is a BatchError. Text and objects are left out with a warning, from the spec too.
    """
    require_batch(batch)
    fields = contents(to_arrays(batch))
    env_spec = batch.env_spec
    if text := [path for path, x in leaves(fields) if x is not None and not _is_numeric(x)]:
        places = ", ".join(place(str(path[0]), path[1:]) for path in text)
        warn(f"JAX arrays hold only numbers, so these are left out: {places}.", DataWarning)
        env_spec = _spec_without_text(env_spec)
    fields = {name: _convert((name,), nest) for name, nest in fields.items()}
    return unchecked(type(batch), env_spec, jax.device_put(fields), batch.unknown)


def _is_numeric(x: Array) -> bool:
    return x.dtype.kind in "biufc"


def _convert(path: KeyPath, nest: Nest) -> Nest:
    """The nest in dtypes that JAX has. Text loses its key, or becomes () if it has none."""
    if isinstance(nest, dict):
        kept = {k: x for k, x in nest.items() if not isinstance(x, np.ndarray) or _is_numeric(x)}
        return FrozenDict({key: _convert((*path, key), sub) for key, sub in kept.items()})
    if isinstance(nest, tuple):
        return tuple(_convert((*path, i), sub) for i, sub in enumerate(nest))
    if nest is None:
        return None
    return _in_jax_dtype(path, nest) if _is_numeric(nest) else ()


def _in_jax_dtype(path: KeyPath, x: Array) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
    if dtype == x.dtype:
        return x
    if dtype.kind == "f":
        return narrow(path, x, dtype, _USE_X64)
    cast = x.astype(dtype)
    if dtype.kind in "iu" and (changed := cast != x).any():
        name, first = str(path[0]), int(changed.argmax())
        row = first // math.prod(x.shape[1:])
        message = f"{place(name, path[1:])} has {x.flat[first]} at row {row}, which {dtype} lacks."
        raise BatchError(f"{message} {_USE_X64}", name, path[1:], row)
    return cast


def _spec_without_text(env_spec: EnvSpec) -> EnvSpec:
    return attrs.evolve(
        env_spec,
        observation_space=_without_text(env_spec.observation_space),
        action_space=_without_text(env_spec.action_space),
    )


def _without_text(space: Any) -> Any:
    """The space of what `_convert` makes of this one's values."""
    kind = space_kind(space)
    if kind == "Text":
        return spaces.Tuple(())
    if kind == "Tuple":
        space = copy.copy(space)
        space.spaces = tuple(map(_without_text, space.spaces))
    elif kind == "Dict":
        space = copy.copy(space)
        kept = {key: sub for key, sub in space.spaces.items() if space_kind(sub) != "Text"}
        space.spaces = {key: _without_text(sub) for key, sub in kept.items()}
    return space


def _split_dict(nests: FrozenDict) -> tuple[list[Any], tuple[Any, ...]]:
    """Unlike JAX's own dicts, the keys keep their order, which is the space's."""
    return [(DictKey(key), nest) for key, nest in nests.items()], tuple(nests)


def _join_dict(keys: tuple[Any, ...], nests: Iterable[Nest]) -> FrozenDict:
    return FrozenDict(zip(keys, nests, strict=True))


def _split_batch_with_keys(batch: Any) -> tuple[list[Any], Any]:
    nests, context = trees.split_batch(batch)
    return list(zip(map(GetAttrKey, context[1]), nests, strict=True)), context


register_pytree_with_keys(FrozenDict, _split_dict, _join_dict)
for _cls in _BATCH_TYPES:
    _join = functools.partial(trees.join_batch, _cls)
    register_pytree_with_keys(_cls, _split_batch_with_keys, _join, trees.split_batch)
