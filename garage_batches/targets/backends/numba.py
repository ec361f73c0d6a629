"""The recurrence as one fused numba kernel.

The kernel walks the flat arrays backwards in tiles that stay in cache. Loops that the
compiler can vectorise form x and c for a tile, and only then does the carried sum run.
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
    rewards = problem.rewards
    out: Array = problem.next_values if problem.sparse else np.empty_like(rewards)
    flat_rewards = _read_only(rewards)
    absent = flat_rewards[:0]
    values, next_values, ratios = [
        absent if x is None else _read_only(x)
        for x in (problem.values, problem.next_values, problem.ratios)
    ]
    _solve(
        out.reshape(-1),
        flat_rewards,
        _read_only(problem.terminated.view(np.uint8)),
        _read_only(problem.truncated.view(np.uint8)),
        values,
        next_values,
        ratios,
        problem.sparse,
        rewards.shape[1],
        rewards.shape[2],
        np.array([problem.gamma, problem.trace, problem.rho_clip, problem.c_clip], rewards.dtype),
    )
    if problem.valids is not None:
        np.copyto(out, 0, where=~problem.valids)
    return out


def _read_only(x: Array) -> Array:
    """A flat view. numba compiles anew for each mix of writable and read-only arguments."""
    flat = x.ravel()
    flat.setflags(write=False)
    return flat


@_compiled
def _solve(
    out: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    values: Array,
    next_values: Array,
    ratios: Array,
    sparse: bool,
    length: int,
    inner: int,
    constants: Array,
) -> None:
    gamma, trace, rho_clip, c_clip = constants
    zero = out.dtype.type(0)
    size = min(TILE, len(out))
    tile_x, tile_c = np.empty(size, out.dtype), np.empty(size, out.dtype)
    tile_stop = np.empty(size, np.uint8)
    for hi in range(len(out), 0, -TILE):
        lo = max(0, hi - TILE)
        x, c, stop = tile_x[: hi - lo], tile_c[: hi - lo], tile_stop[: hi - lo]
        r, v, after, ended = rewards[lo:hi], values[lo:hi], next_values[lo:hi], terminated[lo:hi]
        _mark_stops(stop, ended, truncated[lo:hi], lo, length * inner, inner)
        if not len(after):
            for i in range(len(x)):
                x[i] = r[i]
        elif not len(v):
            for i in range(len(x)):
                x[i] = r[i] + gamma * _select(ended[i], zero, _select(stop[i], after[i], zero))
        elif sparse:
            later = values[lo + 1 : hi + 1]  # one short in the last tile, whose last step stops
            x[-1] = r[-1] + gamma * _select(ended[-1], zero, after[-1]) - v[-1]
            for i in range(len(later)):
                following = _select(stop[i], after[i], later[i])
                x[i] = r[i] + gamma * _select(ended[i], zero, following) - v[i]
        else:
            for i in range(len(x)):
                x[i] = r[i] + gamma * _select(ended[i], zero, after[i]) - v[i]
        y, ratio = out[lo:hi], ratios[lo:hi]
        for i in range(len(ratio)):
            x[i] *= _select(ratio[i] > rho_clip, rho_clip, ratio[i])
            c[i] = _select(stop[i], zero, trace * _select(ratio[i] > c_clip, c_clip, ratio[i]))
        carry = out[hi] if hi < len(out) else zero
        if trace == 0:
            for i in range(len(x)):
                y[i] = x[i]
        elif inner > 1:
            if not len(ratio):
                for i in range(len(x)):
                    c[i] = _select(stop[i], zero, trace)
            _carry_across(out[lo:], x, c, inner)
        elif len(ratio):
            for i in range(len(x) - 1, -1, -1):
                carry = y[i] = _step(x[i], c[i], carry)
        else:
            _carry_along(y, x, stop, trace, carry)


@_compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no


@_compiled
def _step(x: Any, c: Any, later: Any) -> Any:
    return _select(c == 0, x, x + c * later)


@_compiled
def _mark_stops(stop: Array, ended: Array, cut: Array, lo: int, block: int, inner: int) -> None:
    for i in range(len(stop)):
        stop[i] = ended[i] | cut[i]
    # The last `inner` entries of each block of `length * inner` are the end of the time axis.
    for end in range(block - lo % block, len(stop) + inner, block):
        if inner == 1:
            stop[end - 1] = 1
        else:
            stop[max(0, end - inner) : end] = 1


@_compiled
def _carry_along(y: Array, x: Array, stop: Array, c: Any, carry: Any) -> None:
    """Time is the last axis and c is constant. Blocks with no stop inside take one vector step."""
    whole = len(y) // LANES * LANES
    for t in range(len(y) - 1, whole - 1, -1):
        carry = y[t] = _select(stop[t], x[t], x[t] + c * carry)
    stops = stop[:whole].view(np.uint64)  # little-endian, so a block's last step is the top byte
    for block in range(len(stops) - 1, -1, -1):
        flags, start = stops[np.uint64(block)], block * LANES
        if not flags:
            carry = scan_lanes(y, x, start, c, carry)
        elif not flags << np.uint64(8):
            carry = scan_lanes(y, x, start, c, c - c)
        else:
            for t in range(start + LANES - 1, start - 1, -1):
                carry = y[t] = _select(stop[t], x[t], x[t] + c * carry)


@_compiled
def _carry_across(y: Array, x: Array, c: Array, inner: int) -> None:
    """The next step lies `inner` entries on, so that many entries advance together."""
    for hi in range(len(x), 0, -inner):
        lo = max(0, hi - inner)
        now, later, xs, cs = y[lo:hi], y[lo + inner : hi + inner], x[lo:hi], c[lo:hi]
        for i in range(len(later)):
            now[i] = _step(xs[i], cs[i], later[i])
        for i in range(len(later), len(now)):
            now[i] = xs[i]
