"""The recurrence as one fused numba kernel.

The kernel walks the flat arrays backwards, in tiles that stay in cache. A loop that the compiler
can vectorise forms x for a tile, and only then does the carried sum run, always in float64.

numba compiles it for each mix of arguments that are None, without the branches that those rule
out, so a first call compiles only what its estimator needs. Indices are unsigned, which spares the
test for a negative one.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require
from garage_batches.targets.backends.numba_lanes import LANES, scan_lanes
from garage_batches.targets.recurrence import Recurrence

F = TypeVar("F", bound=Callable[..., Any])

TILE = 1 << 14


def compiled(fn: F) -> F:
    """`fn` as numba compiles it, with its machine code cached on disk where that can be."""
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
    rewards, (_, length, inner) = problem.rewards, problem.shape
    out: Array = problem.next_values if problem.sparse else np.empty_like(rewards)
    real = rewards.dtype.type
    unit = LANES if inner == 1 else inner
    tile = unit * (1 + min(TILE, rewards.size) // unit)
    stop = np.empty(tile, np.uint8)
    _solve(
        out.ravel(),
        _read_only(rewards),
        _read_only(problem.terminated),
        _read_only(problem.truncated),
        _read_only(problem.values),
        _read_only(problem.next_values),
        _read_only(problem.ratios),
        problem.sparse or None,
        length,
        inner,
        real(problem.gamma),
        problem.trace,
        real(problem.trace) if problem.add_values else None,
        real(problem.rho_clip),
        problem.c_clip,
        np.empty(tile, real),
        stop,
        stop.view("<u8") if inner == 1 and problem.ratios is None else None,
        np.zeros(inner) if inner > 1 else None,
    )
    if problem.valids is not None:
        np.copyto(out, 0, where=~problem.valids)
    return out


def _read_only(x: Array | None) -> Array:
    """A flat view. numba compiles anew for each mix of writable and read-only arguments."""
    if x is None:
        return None
    flat = x.ravel()
    flat.setflags(write=False)
    return flat


@compiled
def _solve(
    out: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    values: Array | None,
    next_values: Array | None,
    ratios: Array | None,
    sparse: bool | None,
    length: int,
    inner: int,
    gamma: Any,
    trace: float,
    baseline_trace: Any,
    rho_clip: Any,
    c_clip: float,
    x: Array,
    stop: Array,
    words: Array | None,
    carries: Array | None,
) -> None:
    """`x` and `stop` hold a tile. `words` views `stop` as one integer for each block of lanes."""
    zero, carry, period = gamma - gamma, 0.0, length * inner
    # The very last step is a tile of its own, because it has no next one to read.
    first, end, ahead = len(out) - inner, len(out), 0
    while end:
        start, count = np.uint64(first), np.uint64(end - first)
        for k in range(count):
            stop[k] = terminated[start + k] | truncated[start + k]
        for row_end in range(period - first % period, end - first + 1, period):
            for j in range(1 if carries is None else inner):
                stop[np.uint64(row_end - 1 - j)] = 1
        for k in range(count):
            i = start + k
            following, baseline, later = zero, zero, zero
            if values is not None:
                baseline, later = values[i], values[i + np.uint64(ahead)]
            if next_values is not None:
                following = next_values[i]
            if sparse is not None or values is None:
                following = _select(stop[k], following, later)
            if baseline_trace is not None:
                baseline = _select(stop[k] | (trace == 0), zero, baseline_trace * later)
            x[k] = rewards[i] + gamma * _select(terminated[i], zero, following) - baseline
            if ratios is not None:
                rho = rho_clip if ratios[i] > rho_clip else ratios[i]
                x[k] = _select(rho == 0, zero, rho * x[k])
        if trace == 0:
            for k in range(count):
                out[start + k] = x[k]
        elif carries is not None:
            _sum_across(out, first, end - first, x, stop, ratios, trace, c_clip, carries)
        elif words is not None:
            carry = _sum_in_blocks(out, first, end - first, x, stop, words, trace, carry)
        elif ratios is not None:
            for t in range(end - first - 1, -1, -1):
                i, at = np.uint64(first + t), np.uint64(t)
                c = trace * (c_clip if ratios[i] > c_clip else ratios[i])
                out[i] = carry = _select(stop[at] | (c == 0), x[at], x[at] + c * carry)
        first, end, ahead = (first - 1) // len(x) * len(x), first, inner


@compiled
def _sum_in_blocks(
    out: Array,
    first: int,
    count: int,
    x: Array,
    stop: Array,
    words: Array,
    trace: float,
    carry: float,
) -> Any:
    """Time is the last axis and c is constant. Blocks with no stop inside take one vector step."""
    blocks, squared = count // LANES, trace * trace
    block_trace = (squared * squared) * (squared * squared)
    for t in range(count - 1, blocks * LANES - 1, -1):
        out[first + t] = carry = _select(stop[t], x[t], x[t] + trace * carry)
    for block in range(blocks - 1, -1, -1):
        flags, start = words[np.uint64(block)], block * LANES
        if not flags:
            carry = scan_lanes(out, first + start, x, start, trace, carry) + block_trace * carry
        elif not flags << np.uint64(8):  # a block's last step is the top byte
            carry = scan_lanes(out, first + start, x, start, trace, 0.0)
        else:
            for lane in range(LANES):
                k = np.uint64(start + LANES - 1 - lane)
                out[np.uint64(first) + k] = carry = _select(stop[k], x[k], x[k] + trace * carry)
    return carry


@compiled
def _sum_across(
    out: Array,
    first: int,
    count: int,
    x: Array,
    stop: Array,
    ratios: Array | None,
    trace: float,
    c_clip: float,
    carries: Array,
) -> None:
    """The next step lies `len(carries)` entries on, so that many entries advance together."""
    for end in range(count, 0, -len(carries)):
        start = max(0, end - len(carries))  # without `max`, LLVM leaves the loop below scalar
        for j in range(np.uint64(len(carries))):
            i, k, c = np.uint64(first + start) + j, np.uint64(start) + j, trace
            if ratios is not None:
                c *= c_clip if ratios[i] > c_clip else ratios[i]
            out[i] = carries[j] = _select(stop[k] | (c == 0), x[k], x[k] + c * carries[j])


@compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no
