"""Writing back into steps that were drawn."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from garage_batches.collect.info_buffer import InfoBuffer
from garage_batches.collect.info_keys import InfoKeys
from garage_batches.core.arrays import Array, astype, is_tensor, numpy_dtype, take_rows, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_with_paths
from garage_batches.replay.ring import Ring
from garage_batches.replay.ring_index import Writes
from garage_batches.sampling.ids import own_ids

_FIELD = "agent_infos"


def plan_update(
    ring: Ring, tag: int, device: Any, ids: Any, agent_infos: Mapping[str, object]
) -> Writes:
    """The writes of these agent infos to the steps of `ids` that are still held."""
    ids, index, infos = to_host(real_array("ids", ids)), ring.index, ring.infos[_FIELD]
    if not ids.size:
        return []
    if ids.dtype.kind not in "iu":
        raise ValueError(f"ids must be a draw's ids, but has dtype {ids.dtype}.")
    ids = own_ids(ids.astype(np.int64), tag)
    if ids.max() >= index.total:
        raise ValueError(f"ids has {ids.max()}, which no step of this buffer has had.")
    given = _as_stored(agent_infos, ids.shape, device)
    given = _fitted(given, infos.arrays())
    # Backwards, because np.unique gives the first place of each.
    ids, places = np.unique(ids.ravel()[::-1], return_index=True)
    held = index.holds(ids)
    given = take_rows(given, -1 - places[held])
    return [partial(infos.update, ids[held] % index.capacity, given)]


def _as_stored(infos: Mapping[str, object], shape: tuple[int, ...], device: Any) -> Nest:
    """A copy with a row for each id, in the form that `add` gives such infos."""
    size = int(np.prod(shape))

    def rows(path: KeyPath, x: Array) -> Array:
        x = x if is_tensor(x) else np.asarray(x)
        if x.shape[: len(shape)] != shape:
            message = f"{place(_FIELD, path)} has shape {tuple(x.shape)}, but ids has {shape}."
            raise BatchError(message, _FIELD, path)
        return x.reshape(size, *x.shape[len(shape) :])

    buffer = InfoBuffer(size, InfoKeys(_FIELD), device)
    buffer.write(np.arange(size), map_with_paths(rows, dict(infos)))
    return buffer.read(lambda x: x)


def _fitted(given: Nest, held: Nest) -> Nest:
    """The infos, checked against those held. Stored floats keep their precision."""
    types = {path: _row_type(x) for path, x in leaves(held)}

    def fitted(path: KeyPath, x: Array) -> Array:
        def refusal(fault: str) -> BatchError:
            return BatchError(f"{place(_FIELD, path)} {fault}", _FIELD, path)

        if path not in types:
            raise refusal(f"is not in the buffer, which has {list(held)}. Give it to add() first.")
        own, new = types[path], _row_type(x)
        if not own.joins(new):
            raise refusal(f"has {new} for each step, but the buffer has {own}.")
        if own.dtype.kind != "f" or own.dtype == new.dtype or new.dtype.kind not in "iuf":
            return x
        sizes = np.abs(to_host(x).astype(np.float64))
        if (sizes[np.isfinite(sizes)] > np.finfo(own.dtype).max).any():
            raise refusal(f"has a value that is too large for the buffer's {own.dtype}.")
        return astype(x, own.dtype)

    return map_with_paths(fitted, given)


def _row_type(x: Array) -> RowType:
    return RowType(numpy_dtype(x.dtype), tuple(x.shape[1:]))
