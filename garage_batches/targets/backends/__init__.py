"""Choosing the back end that solves a recurrence."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from garage_batches.core.arguments import choose
from garage_batches.core.arrays import Array, is_tensor, to_device, to_host
from garage_batches.core.errors import require, warn
from garage_batches.targets.backends import arrays, traced
from garage_batches.targets.factors import assert_fractions
from garage_batches.targets.inputs import is_jax, is_traced, namespace
from garage_batches.targets.recurrence import LONG_TRACE, Recurrence

Backend = Literal["numba", "numpy", "torch", "triton"]
_CHOICES = (*get_args(Backend), None)
_ON_TENSORS = ("torch", "triton")

OLDEST_TRITON = (3, 6)
"""Earlier ones may pass a float64 argument, such as gamma, as float32."""


def solve(problem: Recurrence, backend: Backend | None) -> Array:
    """Compute y with the named back end, or the fastest, in the problem's library and device."""
    choose("backend", backend, *_CHOICES)
    rewards = problem.rewards
    solver: Callable[[Recurrence], Array]
    tensor = is_tensor(rewards)
    if backend is None and not tensor and is_jax(rewards):
        solver, native = traced.solve_in_jax, True
    elif backend in (None, "torch") and tensor and is_traced(rewards):
        solver, native = traced.solve, True
    else:
        backend = backend or _fastest(problem)
        solver = _load(backend) if backend in ("numba", "triton") else arrays.solve
        native = tensor if backend in _ON_TENSORS else type(rewards) is np.ndarray
    if 0 in problem.shape or not problem.width:
        return namespace(rewards).empty_like(rewards)
    if tensor and backend != "triton":  # whose kernel asserts, at no cost
        assert_fractions(problem.gammas, problem.decays)
    if native:
        return solver(problem)

    converted: dict[str, Array] = {name: to_host(x) for name, x in problem.arrays().items()}
    if backend in _ON_TENSORS:
        converted = {name: require("torch", "torch").tensor(x) for name, x in converted.items()}
    y = namespace(rewards).asarray(to_host(solver(problem._replace(**converted))))
    return y.to(rewards.device) if tensor else y


def _fastest(problem: Recurrence) -> Backend:
    rewards = problem.rewards
    if not is_tensor(rewards) or rewards.is_cpu:
        return "numba" if _available("numba") else "numpy"
    trusted = rewards.is_cuda and triton_is_trusted(
        rewards.device, rewards.dtype, problem.trace > LONG_TRACE
    )
    return "triton" if trusted else "torch"


class OldTritonError(ImportError):
    """The Triton that is installed would give less accurate results."""


@functools.cache
def _load(backend: str) -> Callable[[Recurrence], Array]:
    if backend == "triton":
        version = require("triton", "triton").__version__
        if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TRITON:
            raise OldTritonError(
                f"The triton back end needs Triton 3.6 or later, which comes with torch 2.10 or "
                f'later, but this is Triton {version}. Upgrade torch, or pass backend="torch".'
            )
    module = importlib.import_module(f"garage_batches.targets.backends.{backend}")
    solver: Callable[[Recurrence], Array] = module.solve
    return solver


@functools.cache
def _available(backend: str) -> bool:
    try:
        _load(backend)
    except OldTritonError as error:
        warn(f"{error} Until then, torch's slower operations serve.", RuntimeWarning)
        return False
    except ImportError:
        return False
    return True


@functools.cache
def triton_is_trusted(device: Any, dtype: Any, long_trace: bool) -> bool:
    """Whether the Triton kernel builds on this device and matches the torch operations."""
    if not _available("triton"):
        return False
    torch = require("torch", "torch")
    tile = importlib.import_module("garage_batches.targets.backends.triton").TILE
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random stream alone
    trace = 0.998 if long_trace else 0.99
    got, wanted = [], []
    try:
        # Short rows, one row long enough to be cut into chunks, and a time-major array.
        for shape in ((5, 19, 1), (1, 5 * tile + 3, 1), (1, 37, 3)):
            draws = torch.rand((5, *shape), generator=generator, device="cpu").to(dtype)
            problem = Recurrence(shape, draws[0], *(draws[3:] < 2 / shape[1]), *draws[1:3])
            problem = problem._replace(gamma=0.999, trace=trace)
            moved = {name: to_device(x.numpy(), device) for name, x in problem.arrays().items()}
            got.append(_load("triton")(problem._replace(**moved)).ravel())
            wanted.append(arrays.solve(problem).ravel())
        torch.testing.assert_close(torch.cat(got).cpu(), torch.cat(wanted), rtol=1e-3, atol=1e-3)
    except Exception as error:  # a missing compiler or driver fails in many ways
        warn(
            f"Triton failed its check on {device}, so torch serves instead: {error}", RuntimeWarning
        )
        return False
    return True
