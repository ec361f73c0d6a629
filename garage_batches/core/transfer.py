"""Moving a batch's arrays between numpy and torch devices."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from garage_batches.core.arrays import (
    PIN_BELOW,
    Array,
    dtype_name,
    fits_torch,
    is_tensor,
    to_device,
    to_host,
    torch_dtype,
    widest_float,
)
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place, require
from garage_batches.core.narrowing import check_narrowing
from garage_batches.core.nest import EMPTY, FrozenDict, Nest, leaves, map_leaves, with_leaves
from garage_batches.core.ownership import freeze
from garage_batches.core.schema import add_defaults, assemble, contents, rebuild, schema, trusted
from garage_batches.core.trees import register_with_torch
from garage_batches.core.types import Device
from garage_batches.core.unknown import KNOWN, Unknown

if TYPE_CHECKING:  # typing has no defaults for type variables before Python 3.13
    import typing_extensions

    MovedT = typing_extensions.TypeVar("MovedT", covariant=True, default=Any)
else:
    MovedT = TypeVar("MovedT", covariant=True)
B = TypeVar("B")

# Packed leaves start at multiples of this many elements, as vectorised kernels prefer.
_ALIGNMENT = 64


class Movable(Protocol[MovedT]):
    """Any batch, by the type of the tensor batch that it becomes."""

    @property
    def env_spec(self) -> EnvSpec:
        """The spaces that it fits."""
        ...

    def to(self, device: Device, /) -> MovedT:
        """The batch with tensor leaves on `device`."""
        ...


def resolve_device(device: Any) -> Any:
    """The `torch.device` that `device` names, with a clear error for CUDA that is not there."""
    torch = require("torch", "torch")
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise RuntimeError(
            f"The device '{device}' was asked for, but torch {torch.__version__} finds {count} "
            "CUDA devices. Use device='cpu', or a CUDA build of torch on a machine with a GPU."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def to_tensors(batch: Any, device: Any, dtype: Any, non_blocking: bool) -> Any:
    """The batch with its numeric leaves on `device`, and its float ones in `dtype` if given."""
    torch = require("torch", "torch")
    device = resolve_device(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype or None, but is {dtype!r}.")
    fields = contents(batch)
    if dtype is not None:
        cast = [_cast(path, x, device, dtype) for path, x in leaves(fields)]
        fields = with_leaves(fields, cast)
    return trusted(type(batch), batch.env_spec, _send(fields, device, non_blocking), batch.unknown)


def hand_over(
    cls: type[B],
    env_spec: EnvSpec,
    fields: Mapping[str, Nest],
    device: Any,
    unknown: Unknown = KNOWN,
) -> B:
    """A batch of tensors from new arrays that nobody else holds. The host never waits for CUDA.

    On the CPU the tensors take over the arrays' memory, so no array may stand in two places.
    `device` comes from `resolve_device`.
    """
    if device.type != "cpu":
        return trusted(cls, env_spec, _send(dict(fields), device, non_blocking=True), unknown)
    register_with_torch()
    from_numpy = sys.modules["torch"].from_numpy

    def share(nest: Nest) -> Nest:
        if type(nest) is np.ndarray and nest.flags.writeable:
            try:
                return from_numpy(nest)
            except (TypeError, ValueError):  # text, or a foreign byte order
                pass
        elif nest is EMPTY or nest is None:
            return nest
        elif isinstance(nest, dict):
            return FrozenDict(zip(nest, map(share, nest.values()), strict=True)) if nest else EMPTY
        elif isinstance(nest, tuple):
            return tuple(map(share, nest))
        return freeze(to_device(nest, device))

    # Not `trusted`, whose second walk would cost a small sample as much as this one.
    shared = zip(fields, map(share, fields.values()), strict=True)
    batch = assemble(cls, env_spec, shared, unknown)
    if len(fields) < len(schema(cls)):
        add_defaults(batch)
    return batch


def to_arrays(batch: B) -> B:
    """The batch in frozen numpy arrays, unchecked. What its owner can still write is copied."""

    def move(_: object, x: Array) -> Array:
        if is_tensor(x):
            return to_host(x).copy() if x.is_cpu else to_host(x)
        x = x if _is_frozen(x) else np.array(x)
        from_jax = x.dtype.kind == "V" and dtype_name(x) == "bfloat16"
        return x.astype(np.float32) if from_jax else x

    return rebuild(batch, move)


def _is_frozen(x: Array) -> bool:
    if not isinstance(x, np.ndarray) or x.flags.writeable:
        return False
    return not (isinstance(x.base, np.ndarray) and x.base.flags.writeable)


def _cast(path: KeyPath, x: Array, device: Any, dtype: Any) -> Array:
    """A float leaf in `dtype`, on its way to `device`. Other leaves are as they were.

    Values that pass through the host are cast there, where checking them makes no device wait, and
    a device without float64 never meets one. Discounts are never narrower than float32, since
    bfloat16 makes 0.999 into 1.
    """
    if path == ("discounts",) and dtype.itemsize < 4:
        dtype = sys.modules["torch"].float32
    if is_tensor(x):
        if not x.is_floating_point() or x.dtype == dtype:
            return x
        before = x.cpu() if device.type == "cpu" else x
        after = before.to(dtype)
    elif x is None or x.dtype.char not in "efd" or torch_dtype(x.dtype) == dtype:
        return x
    else:
        before, native = x, np.ascontiguousarray(x, x.dtype.newbyteorder("="))
        after = sys.modules["torch"].tensor(native, dtype=dtype, device="cpu")
    check_narrowing(path, before, after, "Ask for a wider dtype, or cast only the observations.")
    # As a numpy array, it can travel with the others of its dtype.
    packs = not is_tensor(x) and device.type != "cpu" and hasattr(np, dtype_name(after))
    return after.numpy() if packs else after


def _send(fields: dict[str, Nest], device: Any, non_blocking: bool) -> Nest:
    """The fields with each numeric leaf on `device`. numpy arrays are always copied."""
    # A copy towards the host always blocks, since reading it early would give stale values.
    non_blocking = non_blocking and device.type == "cuda"

    def send(x: Array) -> Array:
        if is_tensor(x):
            return x.to(device, non_blocking=non_blocking)
        return None if x is None else to_device(to_host(x), device)

    if device.type == "cpu":
        return map_leaves(send, fields)
    if widest_float(device) is np.float32:
        _refuse_float64(fields, device)
    # A list, not a dict by identity: an array that stands in two fields gets two tensors.
    arrays = [x for _, x in leaves(fields)]
    packed = _send_packed(arrays, device, non_blocking)
    sent = (packed[i] if i in packed else send(x) for i, x in enumerate(arrays))
    return with_leaves(fields, sent)


def _refuse_float64(fields: Mapping[str, Nest], device: Any) -> None:
    for (name, *path), x in leaves(fields):
        if x is not None and dtype_name(x) == "float64":
            raise TypeError(
                f"{place(str(name), tuple(path))} is float64, which {device} does not have. Move "
                "the batch, or each numpy sample, with .to(device, dtype=torch.float32)."
            )


def _send_packed(arrays: list[Array], device: Any, pinned: bool) -> dict[int, Array]:
    """Send numpy arrays in one copy per dtype, and return the tensors by position in `arrays`.

    Staging a large array costs more than it saves, unless the copy must be from pinned memory.
    torch keeps a pinned buffer from being reused until the copies that read it have finished.
    """
    torch = sys.modules["torch"]
    groups = defaultdict(list)
    for position, x in enumerate(arrays):
        if isinstance(x, np.ndarray) and fits_torch(x) and (pinned or x.nbytes < PIN_BELOW):
            groups[torch_dtype(x.dtype)].append((position, x))
    sent = {}
    for dtype, members in groups.items():
        *starts, size = 0, *itertools.accumulate(x.size + -x.size % _ALIGNMENT for _, x in members)
        staging = torch.empty(size, dtype=dtype, device="cpu", pin_memory=pinned)
        staged = staging.numpy()
        for start, (_, x) in zip(starts, members, strict=True):
            staged[start : start + x.size].reshape(x.shape)[...] = x
        block = staging.to(device, non_blocking=pinned)
        for start, (position, x) in zip(starts, members, strict=True):
            # Views share a version counter, so writing one would break a backward pass through
            # another. `.data` has its own.
            sent[position] = block[start : start + x.size].view(x.shape).data
    return sent
