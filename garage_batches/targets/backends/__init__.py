"""Choosing the back end that solves a recurrence."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal, get_args

from garage_batches.core.arguments import choose
from garage_batches.core.arrays import Array, device_of, library, to_host
from garage_batches.core.errors import require, warn
from garage_batches.targets.backends import arrays
from garage_batches.targets.recurrence import Recurrence

Backend = Literal["numba", "numpy", "torch", "triton"]


def solve(problem: Recurrence, backend: Backend | None) -> Array:
    """Compute y with the named back end, or the fastest, in the problem's library and device."""
    rewards = problem.rewards
    device = device_of(rewards)
    if backend is None:
        backend = _fastest(rewards)
    else:
        choose("backend", backend, *get_args(Backend), None)
    solver = _load(backend) if backend in ("numba", "triton") else arrays.solve
    if 0 in rewards.shape:
        return library(rewards).empty_like(rewards)
    if (device is None) == (backend in ("numba", "numpy")):
        return solver(problem)
    torch = require("torch", "torch")
    if device is None:
        return to_host(solver(_convert(problem, torch.tensor)))
    return torch.from_numpy(solver(_convert(problem, to_host))).to(device)


def _convert(problem: Recurrence, convert: Callable[[Array], Array]) -> Recurrence:
    return Recurrence._make(convert(x) if hasattr(x, "shape") else x for x in problem)


@functools.cache
def _load(backend: str) -> Callable[[Recurrence], Array]:
    module = importlib.import_module(f"garage_batches.targets.backends.{backend}")
    solver: Callable[[Recurrence], Array] = module.solve
    return solver


@functools.cache
def _available(backend: str) -> bool:
    try:
        _load(backend)
    except ImportError:
        return False
    return True


def _fastest(rewards: Array) -> Backend:
    device = device_of(rewards)
    if device is not None and library(rewards).compiler.is_compiling():
        return "torch"
    if device is None or device.type == "cpu":
        return "numba" if _available("numba") else "numpy"
    trusted = (
        device.type == "cuda" and _available("triton") and triton_agrees(device, rewards.dtype)
    )
    return "triton" if trusted else "torch"


@functools.cache
def triton_agrees(device: Any, dtype: Any) -> bool:
    """Whether the Triton kernel builds on this device and matches the torch operations there."""
    torch = require("torch", "torch")
    tile = importlib.import_module("garage_batches.targets.backends.triton").TILE
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random stream alone
    try:
        # Short rows, one row long enough to be cut into chunks, and a time-major array.
        for shape in ((5, 19, 1), (1, 5 * tile + 3, 1), (1, 37, 3)):
            draws = torch.rand((5, *shape), generator=generator, device="cpu").to(device, dtype)
            problem = Recurrence(draws[0], *(draws[3:] < 2 / shape[1]), *draws[1:3])
            problem = problem._replace(gamma=0.999, trace=0.998)
            got, wanted = _load("triton")(problem), arrays.solve(problem)
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    except Exception as error:  # a missing compiler or driver fails in many ways
        warn(
            f"Triton failed its check on {device}, so torch serves instead: {error}", RuntimeWarning
        )
        return False
    return True
