"""A strict stand-in for accelerators on a machine that has none.

Its tensors say `cuda:0`, `cuda:1` or `mps:0`, and keep their values in a CPU tensor. It refuses
what the real device would: operands on two devices, `.numpy()`, CUDA's indexing of wide unsigned
integers, and float64 on MPS. It notes each operation that would make the host wait.

It cannot show backward passes, compiling, races or speed. It uses the private interfaces of the
torch version that tox pins, and `install()` lasts as long as the process.
"""

import contextlib
import ctypes
from pathlib import Path

import torch
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
# Their places in c10's DeviceType.
DEVICE_TYPES = {"cuda": 1, "mps": 13}
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_open_logs = []


@contextlib.contextmanager
def waits():
    """A list that gets the name of each operation in the block that makes the host wait."""
    _open_logs.append(log := [])
    try:
        yield log
    finally:
        _open_logs.pop()


def _wait(reason):
    for log in _open_logs:
        log.append(reason)


class DeviceTensor(torch.Tensor):
    """A tensor that claims to be on a device. Its values are in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        if device.type == "mps" and host.dtype in (torch.float64, torch.complex128):
            raise TypeError("MPS has no float64.")
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls,
                host.shape,
                host.stride(),
                host.storage_offset(),
                dtype=host.dtype,
                device=device,
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    # These never reach the dispatcher.

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} must be copied to the host first.")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __reduce_ex__(self, protocol):
        return DeviceTensor, (self.host, self.device)

    def __deepcopy__(self, memo):
        return self.clone()

    def __repr__(self):
        return f"{self.host!r} on {self.device}"


class Devices(dispatch.TorchDispatchMode):
    """Within this context, tensors can be made on the devices and moved to them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if name == "is_pinned":
            return hasattr(args[0].untyped_storage(), "pinned")
        if name == "_pin_memory":
            return _pinned(args[0].clone())
        if kwargs.get("pin_memory"):
            return _pinned(op(*args, **kwargs | {"pin_memory": False}))
        # Under inference_mode, an operation such as `to` arrives whole, not as its parts.
        if op._can_decompose():
            with self:
                return op.decompose(*args, **kwargs)
        return _run(op, args, kwargs)


def _pinned(x):
    x.untyped_storage().pinned = True
    return x


def _run(op, args, kwargs):
    """Check an operation as a device would, and do it on the CPU."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    source = next((x.device for x in tensors if isinstance(x, DeviceTensor)), CPU)
    target = kwargs.get("device") or source
    if source.type not in DEVICE_TYPES and target.type not in DEVICE_TYPES:
        return op(*args, **kwargs)
    if target.type in DEVICE_TYPES and "device" in kwargs:
        target, kwargs = torch.device(target.type, target.index or 0), kwargs | {"device": CPU}

    name = op.overloadpacket.__name__
    if name == "_to_copy":
        _note_copy(args[0], target, kwargs.get("non_blocking"))
    elif name == "copy_":
        _note_copy(args[1], args[0].device, any(args[2:]))
    elif name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        _check_indexing(name, *args[:3])
    else:
        _check_operands(op, args, tensors)
        if NEEDS_VALUES.intersection(op.tags) and kwargs.get("output_size") is None:
            _wait(name)

    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda x: x.host, (args, kwargs))
    result = op(*host_args, **host_kwargs)
    if target.type not in DEVICE_TYPES:
        return result
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        return kwargs.get("out", args[0])
    result = tree_map_only(torch.Tensor, lambda x: DeviceTensor(x, target), result)
    if torch.Tag.inplace_view in op.tags:
        return dispatch.return_and_correct_aliasing(op, args, kwargs, result)
    return result


def _note_copy(x, target, non_blocking):
    """Only a non-blocking copy to a device is free: one to the host is unreadable until a wait."""
    downloads = x.device != CPU and target == CPU
    uploads = x.device == CPU and target != CPU
    if x.numel() and (downloads or (uploads and not non_blocking)):
        _wait(f"copy from {x.device} to {target}")


def _check_operands(op, args, tensors):
    """All are on one device, but for CPU scalars that are only read."""
    written = args[0] if op._schema.is_mutable else None
    devices = {x.device for x in tensors if x.device != CPU or x.ndim or x is written}
    if len(devices) > 1:
        raise RuntimeError(f"{op} got tensors on {sorted(map(str, devices))}.")


def _check_indexing(name, x, indices, values=None):
    indices = [index for index in indices if index is not None]
    if any(index.device not in (CPU, x.device) for index in indices):
        raise RuntimeError(f"A tensor on {x.device} is indexed from another device.")
    if x.dtype in WIDE_UNSIGNED:
        raise NotImplementedError(f"CUDA has no {name} for {x.dtype}.")
    if values is not None and values.device != x.device:
        if values.ndim or values.device != CPU:
            raise RuntimeError(f"Values on {values.device} are put in a tensor on {x.device}.")
        if [(index.dtype, index.device) for index in indices] == [(torch.bool, x.device)]:
            return  # this becomes masked_fill
        _wait(f"{name} of a number")
    for index in indices:
        if index.device == CPU or index.dtype == torch.bool:
            _wait(f"{name} by {index.dtype} on {index.device}")


def install():
    """Make torch believe in the devices, and send Triton's launches on them to its interpreter."""
    # A torch without a device type has no guard for it. The CPU's does nothing, so it can serve.
    c10 = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    registry = ctypes.c_void_p * (max(DEVICE_TYPES.values()) + 1)
    guards = registry.in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    for device_type in DEVICE_TYPES.values():
        guards[device_type] = guards[0]
    # torch.tensor(..., device=) is then a CPU tensor and a move, which the dispatcher sees.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.cuda._lazy_init = lambda: None
    torch.cuda.device_count = lambda: 2
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.cuda.mem_get_info = lambda device=None: (0, 0)
    torch.cuda.synchronize = lambda device=None: _wait("synchronize")
    with contextlib.suppress(ImportError):  # Triton is for Linux only
        _interpret_launches()


def _interpret_launches():
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def launch_on_host(executor, *args, **kwargs):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if len({x.device for x in tensors}) > 1:
            raise ValueError("A Triton kernel got tensors on two devices.")
        args, kwargs = tree_map_only(DeviceTensor, lambda x: x.host, (args, kwargs))
        with dispatch._disable_current_modes():
            return launch(executor, *args, **kwargs)

    GridExecutor.__call__ = launch_on_host
