"""The recurrence as one fused numba kernel.

The kernel walks the flat arrays backwards in tiles that stay in the first-level cache. Loops that
the compiler can vectorise form x and c for a tile, and only then does the carried sum run.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.core.extras import require
from garage_batches.targets.recurrence import Recurrence

F = TypeVar("F", bound=Callable[..., Any])

TILE = 1024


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
    absent = _read_only(rewards)[:0]
    values, next_values, ratios = [
        absent if x is None else _read_only(x)
        for x in (problem.values, problem.next_values, problem.ratios)
    ]
    _solve(
        out.reshape(-1),
        _read_only(rewards),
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
    flat = x.reshape(-1)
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
    zero = gamma - gamma
    tile_x, tile_c = np.empty(TILE, out.dtype), np.empty(TILE, out.dtype)
    tile_stop, no_values = np.empty(TILE, np.uint8), np.zeros(TILE, out.dtype)
    for hi in range(len(out), 0, -TILE):
        lo = max(0, hi - TILE)
        x, c, stop, ended = (
            tile_x[: hi - lo],
            tile_c[: hi - lo],
            tile_stop[: hi - lo],
            terminated[lo:hi],
        )
        _mark_stops(stop, ended, truncated[lo:hi], lo, length * inner, inner)
        r, v, after = rewards[lo:hi], values[lo:hi], next_values[lo:hi]
        if len(v) and not sparse:
            for i in range(len(x)):
                x[i] = r[i] + gamma * _select(ended[i], zero, after[i]) - v[i]
        elif len(v):
            later = values[lo + 1 : hi + 1]
            x[-1] = r[-1] + gamma * _select(ended[-1], zero, after[-1]) - v[-1]
            for i in range(len(later)):
                following = _select(stop[i], after[i], later[i])
                x[i] = r[i] + gamma * _select(ended[i], zero, following) - v[i]
        else:
            after = after if len(after) else no_values
            for i in range(len(x)):
                x[i] = r[i] + gamma * _select(ended[i], zero, _select(stop[i], after[i], zero))
        if len(ratios):
            ratio = ratios[lo:hi]
            for i in range(len(x)):
                x[i] *= _select(ratio[i] > rho_clip, rho_clip, ratio[i])
                clipped = _select(ratio[i] > c_clip, c_clip, ratio[i])
                c[i] = _select(stop[i] or trace == 0, zero, trace * clipped)
        else:
            for i in range(len(x)):
                c[i] = _select(stop[i], zero, trace)
        if inner == 1 and trace != 0:
            _carry_along(out[lo:hi], x, c, out[hi] if hi < len(out) else zero)
        else:
            _carry_across(out[lo:], x, c, inner if trace != 0 else len(out))


@_compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no


@_compiled
def _mark_stops(stop: Array, ended: Array, cut: Array, lo: int, block: int, inner: int) -> None:
    for i in range(len(stop)):
        stop[i] = ended[i] | cut[i]
    # The last `inner` entries of each block of `length * inner` are the end of the time axis.
    for end in range(block - lo % block, len(stop) + inner, block):
        for i in range(max(0, end - inner), min(end, len(stop))):
            stop[np.uint64(i)] = 1


@_compiled
def _carry_along(y: Array, x: Array, c: Array, carry: Any) -> None:
    """Time is the last axis. Four steps are folded together, so only one waits on the carry."""
    one = np.uint64(1)  # unsigned indices need no test for wrapping around
    i = np.uint64(len(y))
    while i >= 4:
        i3 = i - one
        i2 = i3 - one
        i1 = i2 - one
        i = i1 - one
        x0, x1, x2, x3, c0, c1, c2, c3 = x[i], x[i1], x[i2], x[i3], c[i], c[i1], c[i2], c[i3]
        near, far = c0 * c1, c2 * c3
        if near * far > 0:
            pair = x2 + c2 * x3
            y3, y2 = x3 + c3 * carry, pair + far * carry
            y1 = x1 + c1 * y2
            carry = (x0 + c0 * x1 + near * pair) + near * far * carry
        else:
            y3 = _step(x3, c3, carry)
            y2 = _step(x2, c2, y3)
            y1 = _step(x1, c1, y2)
            carry = _step(x0, c0, y1)
        y[i], y[i1], y[i2], y[i3] = carry, y1, y2, y3
    for j in range(len(y) % 4 - 1, -1, -1):
        carry = y[j] = _step(x[j], c[j], carry)


@_compiled
def _carry_across(y: Array, x: Array, c: Array, inner: int) -> None:
    """The next step lies `inner` entries on, so that many entries advance together."""
    for hi in range(len(x), 0, -inner):
        lo = max(0, hi - inner)
        now, later, xs, cs = y[lo:hi], y[lo + inner : hi + inner], x[lo:hi], c[lo:hi]
        for i in range(len(later)):
            now[i] = _step(xs[i], cs[i], later[i])
        now, xs = now[len(later) :], xs[len(later) :]
        for i in range(len(now)):
            now[i] = xs[i]


@_compiled
def _step(x: Any, c: Any, later: Any) -> Any:
    return _select(c == 0, x, x + c * later)
