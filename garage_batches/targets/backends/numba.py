"""The recurrence in numba: one loop forms x, and a second turns it into y in place.

numba compiles a kernel for each mix of arguments that are None, and leaves out the branches that
those rule out. So a first call compiles only what its estimator needs. Indices are unsigned, which
spares the test for a negative one. The running sum is float64, whatever the arrays are.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require
from garage_batches.targets.backends.numba_lanes import LANES, scan_lanes
from garage_batches.targets.recurrence import Recurrence

F = TypeVar("F", bound=Callable[..., Any])

TILE = 1 << 16
"""About how many entries are formed at once, so that they are still in cache for the sum."""


def _compiled(fn: F) -> F:
    # Of fastmath, only fused multiply-add: the rest would assume that there is no NaN.
    njit, options = require("numba", "fast").njit, {"nogil": True, "fastmath": {"contract"}}
    kernel: F
    try:
        kernel = njit(cache=True, **options)(fn)
    except RuntimeError:  # no folder is writable for the cache
        kernel = njit(**options)(fn)
    return kernel


def solve(problem: Recurrence) -> Array:
    """Compute y in one pass over the arrays."""
    rewards, inner, size = problem.rewards, problem.shape[2], problem.rewards.size
    result: Array = problem.next_values if problem.sparse else np.empty_like(rewards)
    stop = (problem.terminated | problem.truncated).reshape(problem.shape)
    stop[:, -1] = True
    out, stop, real = result.ravel(), stop.ravel(), rewards.dtype.type
    values, ratios = _read_only(problem.values), _read_only(problem.ratios)
    terms = (
        _read_only(rewards),
        _read_only(problem.terminated),
        stop,
        values,
        None if problem.sparse else _read_only(problem.next_values),
        problem.sparse or None,
        ratios,
        real(problem.gamma),
        real(problem.trace) if problem.add_values else None,
        real(problem.rho_clip),
    )
    # The last steps have no next one to read. The rest go backwards, in tiles of whole blocks.
    _form_increments(out, size - inner, size, 0, *terms)
    tile, carries = LANES * inner * max(1, TILE // (LANES * inner)), np.zeros(inner)
    for first in reversed(range(0, size, tile)):
        _form_increments(out, first, min(first + tile, size - inner), inner, *terms)
        if problem.trace:
            here = slice(first, first + tile)
            _sum(
                problem, out[here], stop[here], ratios if ratios is None else ratios[here], carries
            )
    if problem.valids is not None:
        np.copyto(result, 0, where=~problem.valids)
    return result


def _sum(problem: Recurrence, y: Array, stop: Array, ratios: Array | None, carries: Array) -> None:
    """Turn a tile's x into y. `carries` is the y that follows the tile, and becomes its first."""
    if len(carries) > 1:
        _sum_across(y, stop, ratios, problem.trace, problem.c_clip, carries)
    elif ratios is not None:
        _sum_weighted(y, stop, ratios, problem.trace, problem.c_clip, carries)
    else:
        words = stop[: len(stop) - len(stop) % LANES].view("<u8")
        _sum_along(y, stop, words, problem.trace, problem.trace**LANES, carries)


def _read_only(x: Array | None) -> Array:
    """A flat view. numba compiles anew for each mix of writable and read-only arguments."""
    if x is None:
        return None
    flat = x.ravel()
    flat.setflags(write=False)
    return flat


@_compiled
def _form_increments(
    out: Array,
    first: int,
    end: int,
    ahead: int,
    rewards: Array,
    terminated: Array,
    stop: Array,
    values: Array | None,
    next_values: Array | None,
    sparse: bool | None,
    ratios: Array | None,
    gamma: Any,
    trace: Any,
    rho_clip: Any,
) -> None:
    """Write x. The next step is `ahead` entries on, and `trace` is given only to add the values."""
    zero = gamma - gamma
    for i in range(np.uint64(first), np.uint64(end)):
        following, baseline, later, stops = zero, zero, zero, stop[i]
        if values is not None:
            baseline, later = values[i], values[i + np.uint64(ahead)]
        if sparse is not None:
            following = _select(stops, out[i], later)
        if next_values is not None:
            following = _select(stops | (values is not None), next_values[i], zero)
        if trace is not None:
            baseline = _select(stops | (trace == 0), zero, trace * later)
        x = rewards[i] + gamma * _select(terminated[i], zero, following) - baseline
        if ratios is not None:
            rho = rho_clip if ratios[i] > rho_clip else ratios[i]
            x = zero if rho == 0 else rho * x
        out[i] = x


@_compiled
def _sum_along(
    y: Array, stop: Array, words: Array, trace: float, block_trace: float, carries: Array
) -> None:
    """Time is the last axis, and there are no ratios. A word holds the flags of a block of steps.

    A block takes one vector step, unless it has a stop before its last step, which is the top byte.
    """
    carry = carries[0]
    for t in range(len(y) - 1, len(words) * LANES - 1, -1):
        y[t] = carry = _step(y[t], stop[t], trace, carry)
    for block in range(len(words) - 1, -1, -1):
        flags, start = words[np.uint64(block)], block * LANES
        if not flags:
            carry = scan_lanes(y, start, trace, carry) + block_trace * carry
        elif not flags << np.uint64(8):
            carry = scan_lanes(y, start, trace, 0.0)
        else:
            for lane in range(LANES):
                i = np.uint64(start + LANES - 1 - lane)
                y[i] = carry = _step(y[i], stop[i], trace, carry)
    carries[0] = carry


@_compiled
def _sum_weighted(
    y: Array, stop: Array, ratios: Array, trace: float, c_clip: float, carries: Array
) -> None:
    """Time is the last axis, and each step has a ratio."""
    carry = carries[0]
    for t in range(len(y) - 1, -1, -1):
        i = np.uint64(t)
        c = trace * (c_clip if ratios[i] > c_clip else ratios[i])
        y[i] = carry = _step(y[i], stop[i] | (c == 0), c, carry)
    carries[0] = carry


@_compiled
def _sum_across(
    y: Array, stop: Array, ratios: Array | None, trace: float, c_clip: float, carries: Array
) -> None:
    """The next step lies `len(carries)` entries on, so that many entries advance together."""
    for end in range(len(y), 0, -len(carries)):
        start = max(0, end - len(carries))  # without `max`, LLVM leaves the loop below scalar
        for j in range(np.uint64(len(carries))):
            i, c = np.uint64(start) + j, trace
            if ratios is not None:
                c *= c_clip if ratios[i] > c_clip else ratios[i]
            y[i] = carries[j] = _step(y[i], stop[i] | (c == 0), c, carries[j])


@_compiled
def _step(x: Any, stops: Any, c: Any, later: Any) -> Any:
    total = x + c * later
    return x if stops else total


@_compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no
