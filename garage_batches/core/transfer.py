"""Moving a batch's arrays between numpy and torch devices."""

from collections import defaultdict
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array, fits_torch, is_tensor, to_device, to_host, torch_dtype
from garage_batches.core.errors import require
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents, rebuild

B = TypeVar("B")

# A copy to a device has a fixed cost, so leaves below this many bytes travel together.
_PACK_BELOW = 1 << 20
# Packed leaves start at multiples of this many elements, as vectorised kernels prefer.
_ALIGNMENT = 64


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


def to_tensors(batch: B, device: Any, dtype: Any = None, non_blocking: bool = False) -> B:
    """The batch with its numeric leaves on `device`, and its float ones in `dtype` if given."""
    torch = require("torch", "torch")
    device = resolve_device(device)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype or None, but is {dtype!r}.")
    # A copy towards the host always blocks, since reading it early would give stale values.
    non_blocking = non_blocking and device.type == "cuda"
    # A list, not a dict by identity: an array that stands in two fields gets two tensors.
    arrays = [x for _, x in leaves(contents(batch)) if x is not None]
    packed = {} if device.type == "cpu" else _send_packed(arrays, device, non_blocking)
    position = iter(range(len(arrays)))

    def move(_: object, x: Array) -> Array:
        x = packed.get(next(position), x)
        x = x.to(device, non_blocking=non_blocking) if is_tensor(x) else to_device(x, device)
        return x.to(dtype) if dtype and is_tensor(x) and x.is_floating_point() else x

    return rebuild(batch, move)


def _send_packed(arrays: list[Array], device: Any, pinned: bool) -> dict[int, Array]:
    """Send numpy arrays in one copy per dtype, and return the tensors by position in `arrays`.

    Staging a large array costs more than it saves, unless the copy must be from pinned memory.
    torch keeps a pinned buffer from being reused until the copies that read it have finished.
    """
    torch = require("torch", "torch")
    groups = defaultdict(list)
    for position, x in enumerate(arrays):
        if not is_tensor(x) and fits_torch(x) and (pinned or x.nbytes < _PACK_BELOW):
            groups[torch_dtype(x.dtype)].append((position, x))
    sent = {}
    for dtype, members in groups.items():
        starts = np.cumsum([0, *(x.size + -x.size % _ALIGNMENT for _, x in members)]).tolist()
        staging = torch.empty(starts.pop(), dtype=dtype, device="cpu", pin_memory=pinned)
        for start, (_, x) in zip(starts, members, strict=True):
            staging.numpy()[start : start + x.size].reshape(x.shape)[...] = x
        block = staging.to(device, non_blocking=pinned)
        for start, (position, x) in zip(starts, members, strict=True):
            sent[position] = block[start : start + x.size].view(x.shape)
    return sent


def to_arrays(batch: B) -> B:
    """The batch with every tensor copied into a numpy array, unchecked."""

    def move(_: object, x: Array) -> Array:
        return to_host(x).copy() if is_tensor(x) and x.is_cpu else to_host(x)

    return rebuild(batch, move)
