"""Checking an estimator's arguments, and bringing them to one library, device and dtype.

Neither torch nor JAX is imported here: if the caller holds their arrays, they are loaded already.
"""

import sys
from typing import Any

import numpy as np

from garage_batches.core.arrays import Array, dtype_name, is_tensor, to_device, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.errors import BatchError
from garage_batches.core.narrowing import is_asserted, is_checked
from garage_batches.targets.flags import as_flags

PER_STEP = "that of rewards"


def is_jax(x: object) -> bool:
    """Whether `x` is a JAX array, or stands for one under `jit`, `vmap` or `grad`."""
    jax = sys.modules.get("jax")
    return jax is not None and type(x) is not np.ndarray and isinstance(x, jax.Array)


def _is_jax_tracer(x: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.core.Tracer)


def is_traced(x: Array) -> bool:
    """Whether `x` has no values to read, under a compiler or a transform such as `vmap`."""
    if not is_tensor(x):
        return _is_jax_tracer(x)
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def namespace(x: Array) -> Any:
    """The module whose functions take `x`: `torch`, `jax.numpy` or `numpy`."""
    if is_tensor(x):
        return sys.modules["torch"]
    return sys.modules["jax"].numpy if is_jax(x) else np


class Placement:
    """The library, device and dtype in which an estimator works: those of its first array.

    A result has that array's dtype, or float32 if it holds no floats. The work is done in float64
    for a float64 result, and otherwise in float32.

    Attributes:
        xp: `numpy`, `torch` or `jax.numpy`.
        device: The torch device, or None in the other libraries.
    """

    def __init__(self, **arrays: Any) -> None:
        given = [x for x in arrays.values() if hasattr(x, "dtype")]
        tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
        if len({x.device for x in given if isinstance(x, tensor_type)}) > 1:
            found = [f"{name} on {x.device}" for name, x in arrays.items() if is_tensor(x)]
            raise ValueError(f"All tensors must be on one device, but found {', '.join(found)}.")
        first = given[0]
        if isinstance(first, np.ndarray) and any(map(_is_jax_tracer, given)):
            first = next(filter(is_jax, given))  # a tracer cannot become a numpy array
        self.xp = xp = namespace(first)
        self.device = first.device if isinstance(first, tensor_type) else None
        self._traced = self.device is not None and is_traced(first)
        floating = _is_floating(first)
        self._dtype_name = "float64" if floating and first.dtype.itemsize > 4 else "float32"
        self._dtype = getattr(xp, self._dtype_name)
        self._result_dtype = first.dtype if floating else self._dtype
        self._bool = xp.bool if self.device else np.bool_
        self._type: object = type(first) if self.device else np.ndarray if xp is np else None

    def _is_ready(self, x: Any, dtype: Any, shape: tuple[int, ...]) -> bool:
        """Whether `x` needs nothing done. It is the usual case, and a GPU waits on this code."""
        if type(x) is not self._type or self._traced or x.dtype != dtype or x.shape != shape:
            return False
        return bool(
            x.is_contiguous() and not x.requires_grad if self.device else x.flags.c_contiguous
        )

    def floats(self, name: str, x: Any, shape: tuple[int, ...], rule: str = PER_STEP) -> Array:
        """`x` in the working dtype. It must have `shape`, to which it may add a last axis of 1."""
        if self._is_ready(x, self._dtype, shape):
            return x
        x = _shaped(name, x, shape, rule)
        if x.dtype != self._dtype:
            # What passes through the host is cast there, where an overflow can be seen.
            stays = is_tensor(x) if self.device else is_jax(x) and self.xp is not np
            x = _cast(name, x if stays else to_host(x), self._dtype_name)
        return self.move(x)

    def flags(self, name: str, x: Any, shape: tuple[int, ...], rule: str = PER_STEP) -> Array:
        """`x` as bools, true where it is not zero."""
        if self._is_ready(x, self._bool, shape):
            return x
        x = _shaped(name, x, shape, rule)
        if x.dtype != self._bool:
            x = as_flags(name, x) if _is_floating(x) else x != 0
        return self.move(x)

    def spread(self, x: Array, shape: tuple[int, ...]) -> Array:
        """`x`, whose axes are the first of `shape`, repeated along the others."""
        if x.ndim == len(shape):
            return x
        return self.move(self.xp.broadcast_to(x[(..., *[None] * (len(shape) - x.ndim))], shape))

    def move(self, x: Array) -> Array:
        """`x` in this library and on this device: contiguous, and with no gradient."""
        if self.xp is np:
            return np.asarray(to_host(x), order="C")
        if self.device is None:
            x = self.xp.asarray(x if is_jax(x) else to_host(x))
            return sys.modules["jax"].lax.stop_gradient(x)
        if not is_tensor(x):
            return to_device(to_host(x), self.device).contiguous()
        # Under vmap, `requires_grad` is false whatever the tensor inside needs.
        x = x.detach() if x.requires_grad or self._traced else x
        return x.contiguous()

    def result(self, y: Array) -> Array:
        """A solution, in the dtype that the caller gets."""
        return y if y.dtype == self._result_dtype else _cast("The result", y, self._result_dtype)


def as_array(name: str, x: Any) -> Array:
    """An array of real numbers, in its own library, from one or from nested lists."""
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise BatchError(f"{name} has masked entries. Give them values, with .filled().", name)
    if is_jax(x) and (x.dtype.kind in "iub" or _is_floating(x)):
        return x
    return real_array(name, x)


def shape_of(name: str, x: Any) -> tuple[int, ...]:
    """The shape of an argument. None has (), and is refused once its right shape is known."""
    if x is None:
        return ()
    return tuple(x.shape if hasattr(x, "shape") else as_array(name, x).shape)


def _is_floating(x: Array) -> bool:
    if is_tensor(x):
        return bool(x.is_floating_point())
    return x.dtype.kind == "f" or (is_jax(x) and x.dtype.name == "bfloat16")


def _shaped(name: str, x: Any, shape: tuple[int, ...], rule: str) -> Array:
    if x is None:
        raise BatchError(f"{name} is None, but must be an array of shape {shape}.", name)
    x = as_array(name, x)
    if x.shape == shape:
        return x
    if x.shape != (*shape, 1):
        raise BatchError(
            f"{name} has shape {tuple(x.shape)}, but must have shape {shape} ({rule}), "
            "with or without a last axis of 1.",
            name,
        )
    return x[..., 0]


def _cast(name: str, x: Array, dtype: Any) -> Array:
    """`x` in a float dtype, or in the one of that name. An overflow is refused."""
    if is_tensor(x):
        cast = x.to(getattr(namespace(x), dtype) if isinstance(dtype, str) else dtype)
    else:
        with np.errstate(over="ignore"):
            cast = x.astype(dtype, copy=False)
    narrows = cast.dtype.itemsize < x.dtype.itemsize and _is_floating(x)
    if narrows and not is_traced(x) and is_checked(x, cast):
        xp = namespace(x)
        lost = xp.isfinite(x) & ~xp.isfinite(cast.float() if is_tensor(cast) else cast)
        remedy = "Pass the values (or the rewards, if there are none) in a wider dtype."
        if is_asserted(x):
            xp._assert_async(~lost.any(), f"{name} overflows {dtype_name(cast)}. {remedy}")
        elif lost.any():
            raise BatchError(
                f"{name} holds {to_host(x)[to_host(lost)][0]!s}, which becomes infinite in "
                f"{dtype_name(cast)}. {remedy}",
                name if name.isidentifier() else None,
            )
    return cast
