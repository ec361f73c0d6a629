"""gamma and lambda, each a number or an array with an entry for each of the result's."""

import sys
from typing import Any

import numpy as np

from garage_batches.core.arguments import fraction
from garage_batches.core.arrays import Array, is_tensor, to_host
from garage_batches.core.errors import BatchError
from garage_batches.core.narrowing import is_asserted
from garage_batches.targets.flags import jax_check, unwrapped
from garage_batches.targets.inputs import as_array, is_jax, is_traced
from garage_batches.targets.problems import Problem


def number(name: str, value: Any, most: float = 1.0) -> Any:
    """A float from 0 to `most`. A scalar that JAX is tracing has no value to check."""
    if type(value) is not float and is_jax(value) and is_traced(value) and not value.ndim:
        return sys.modules["jax"].lax.stop_gradient(value)
    return fraction(name, value, most)


def factor(name: str, value: Any, problem: Problem) -> tuple[Any, Array]:
    """A number and None, or else 1 and an array that is shaped and placed as the result is."""
    if type(value) is float or not (
        isinstance(value, (list, tuple)) or getattr(value, "ndim", None)
    ):
        return number(name, value), None
    placement = problem.placement
    x, shape = as_array(name, value), tuple(problem.recurrence.rewards.shape)
    if is_tensor(x) and x.device != placement.device:
        if placement.device is not None:
            raise ValueError(
                f"All tensors must be on one device, but found {name} on {x.device}, and the "
                f"others on {placement.device}."
            )
        x = to_host(x)
    if is_jax(x) and is_traced(x):
        # The check is part of the result, or the compiler would drop it.
        x = x + jax_check(name, "must be in [0, 1].")(~((x >= 0) & (x <= 1)).all())
    elif not (is_tensor(x) and (is_asserted(x) or sys.modules["torch"].compiler.is_compiling())):
        _require_fractions(name, unwrapped(x))
    if x.shape in (shape, (*shape, 1)):
        return 1.0, placement.floats(name, x, shape)
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in _from_the_right(x.shape, shape)):
        remedy = ""
        for what, start in (("step", 0), ("component", problem.recurrence.terminated.ndim)):
            if x.shape == shape[start : start + x.ndim]:
                axes = ", None" * (len(shape) - start - x.ndim)
                remedy += f" For one on each {what}, pass {name}[...{axes}]."
        raise BatchError(
            f"{name} has shape {tuple(x.shape)}, which does not broadcast to the result's, "
            f"{shape}.{remedy}",
            name,
        )
    _require_one_reading(name, tuple(x.shape), problem)
    x = placement.floats(name, x, tuple(x.shape))
    return 1.0, placement.move(placement.xp.broadcast_to(x, shape))


def _require_one_reading(name: str, given: tuple[int, ...], problem: Problem) -> None:
    """With two objectives and two critics, two discounts might be meant for either."""
    own = problem.reward_shape
    entry = tuple(problem.recurrence.rewards.shape[problem.recurrence.terminated.ndim :])
    fits = len(given) <= len(own) and all(n in (1, m) for n, m in _from_the_right(given, own))
    if fits and entry != own and any(n != 1 for n in given):
        raise BatchError(
            f"{name} has shape {given}, which fits both a reward, {own}, and the end of a step's "
            f"values, {entry}. Pass {name}[...{', None' * (len(entry) - len(own))}] for the "
            f"former, or {name}[{'None, ' * (len(entry) - len(given))}...] for the latter.",
            name,
        )


def _from_the_right(a: tuple[int, ...], b: tuple[int, ...]) -> Any:
    return zip(a[::-1], b[::-1], strict=False)


def _require_fractions(name: str, x: Array) -> None:
    x = to_host(x)
    if x.dtype in (np.float32, np.float64):
        # As unsigned integers, negative numbers and NaNs are all above 1, so one pass finds them.
        bits = f"u{x.itemsize}"
        if x.view(bits).max(initial=0) <= x.dtype.type(1).view(bits):
            return
    if (wrong := ~((x >= 0) & (x <= 1))).any():
        index = [int(i) for i in np.argwhere(wrong)[0]]
        message = f"{name} is {x[tuple(index)]!s} at index {index}, but must be in [0, 1]."
        raise BatchError(message, name, row=index[0])


def assert_fractions(*factors: Array) -> None:
    """Have CUDA or a compiled program check what the host could not read without a wait."""
    torch = sys.modules["torch"]
    compiling = torch.compiler.is_compiling()
    if compiling and torch._C._are_functorch_transforms_active():
        return  # an assertion has no rule for vmap
    for x in factors:
        if x is not None and (compiling or is_asserted(x)):
            x = x if compiling else unwrapped(x)
            torch._assert_async(~((x < 0) | (x > 1)).any(), "gamma and lambda must be in [0, 1].")
