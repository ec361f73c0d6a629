"""Floats as flags. Fractions are refused everywhere: on a device, compiled and under `vmap` too.

Neither torch nor JAX is imported here: if the caller holds their arrays, they are loaded already.
"""

import functools
import sys
from typing import Any, NoReturn

import numpy as np

from garage_batches.core.arrays import Array, is_tensor, to_host
from garage_batches.core.errors import BatchError
from garage_batches.core.narrowing import is_asserted

_RULE = (
    "a flag must be 0 or 1. If these are probabilities or discounts, compare them with a threshold "
    "first."
)


def as_flags(name: str, x: Array) -> Array:
    """`x != 0`, for floats that are all plainly true or plainly false."""
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.core.Tracer):
        # The check is part of the result, or the compiler would drop it.
        return (x != 0) | jax_check(name, f"has a fraction or NaN, but {_RULE}")(_unclear(x).any())
    torch: Any = sys.modules.get("torch")
    if is_tensor(x) and torch.compiler.is_compiling():
        if torch._C._are_functorch_transforms_active():  # an assertion has no rule for vmap
            message = f"Under both compile and vmap, {name} must be bools: pass {name} > 0."
            raise BatchError(message, name)
        values = x
    elif not is_asserted(values := unwrapped(x)):
        require_flags(name, values)
        return x != 0
    torch._assert_async(~_unclear(values).any(), f"{name} has a fraction or NaN, but {_RULE}")
    return x != 0


def require_flags(name: str, x: Array) -> None:
    """Refuse numbers that are neither plainly true nor plainly false."""
    if (unclear := _unclear(x)).any():
        index = [int(i) for i in np.unravel_index(to_host(unclear).argmax(), x.shape)]
        message = f"{name} is {to_host(x)[tuple(index)]!s} at index {index}, but {_RULE}"
        raise BatchError(message, name, row=index[0] if index else None)


def _unclear(x: Array) -> Array:
    return ~((x <= 0) | (x >= 1))


def unwrapped(x: Array) -> Array:
    """Under torch's `vmap` or `grad`, the tensor that has the values."""
    if is_tensor(x):
        functorch = sys.modules["torch"]._C._functorch
        while functorch.is_functorch_wrapped_tensor(x):
            x = functorch.get_unwrapped(x)
    return x


@functools.cache
def jax_check(name: str, fault: str) -> Any:
    """A function of a traced bool, which gives false, or else raises when the program runs."""
    jax = sys.modules["jax"]

    def refuse(_: object) -> NoReturn:
        raise BatchError(f"{name} {fault}", name)

    def on_host(found: Array) -> Array:
        return jax.pure_callback(refuse, jax.ShapeDtypeStruct((), bool), found)

    @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
    def check(found: Array) -> Array:
        return jax.lax.cond(found, on_host, lambda found: found, found)

    # One check for the whole batch, since a batched `cond` would run both its branches.
    check.def_vmap(lambda size, is_batched, found: (check(found.any()), False))
    return check
