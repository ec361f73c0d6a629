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
from garage_batches.targets.recurrence import LONG_TRACE, Recurrence

F = TypeVar("F", bound=Callable[..., Any])

TILE = 1 << 14
_FEW = 16
"""With fewer entries to a step than this, the carried sums stay in registers."""
_ENDED = np.uint8(2)
"""The bit that a termination sets in `stop`. Any other reason to stop sets 1."""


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
    rewards, (_, length, inner), width = problem.rewards, problem.shape, problem.width
    out: Array = problem.next_values if problem.sparse else np.empty_like(rewards)
    real, lag = rewards.dtype.type, inner * width
    in_lanes = inner == 1 and width < _FEW
    unit = lag * LANES if in_lanes else lag
    tile = unit * (1 + min(TILE, rewards.size) // unit)
    stop = np.empty(tile + LANES - tile % LANES, np.uint8)
    wide = LONG_TRACE < problem.trace < 1
    _solve(
        out.ravel(),
        _read_only(rewards),
        _read_only(problem.terminated),
        _read_only(problem.truncated),
        _read_only(problem.values),
        _read_only(problem.next_values),
        _read_only(problem.ratios),
        _read_only(problem.gammas),
        _read_only(problem.decays),
        problem.sparse or None,
        problem.add_values or None,
        width > 1 or None,
        length,
        lag,
        (0.0,) * width if width < _FEW else np.empty(width),
        real(problem.gamma),
        problem.trace,
        real(problem.rho_clip),
        real(problem.c_clip),
        np.empty(tile, real),
        np.empty(tile, np.float64 if wide else real) if problem.varies else None,
        stop,
        stop.view("<u8"),
        in_lanes or None,
        None if in_lanes else np.zeros(lag),
    )
    if problem.valids is not None:
        np.copyto(out.reshape(-1, width), 0, where=~problem.valids.reshape(-1, 1))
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
    gammas: Array | None,
    decays: Array | None,
    sparse: bool | None,
    add_values: bool | None,
    several: bool | None,
    length: int,
    lag: int,
    components: Any,
    gamma: Any,
    trace: float,
    rho_clip: Any,
    c_clip: Any,
    x: Array,
    c: Array | None,
    stop: Array,
    words: Array,
    in_lanes: bool | None,
    carries: Array | None,
) -> None:
    """An entry's next step lies `lag` entries on. `x`, `c` and `stop` hold a tile.

    `words` views `stop` as one integer for each block of lanes.

    `components` has the width as its length, which a tuple of zeros makes known to the compiler. Of
    `in_lanes` and `carries`, the one that is given chooses the way to sum.
    """
    zero, carry, period, width = gamma - gamma, components, length * lag, np.uint64(len(components))
    # The very last step is a tile of its own, because it has no next one to read.
    first, end, ahead = len(out) - lag, len(out), 0
    while end:
        start, count = np.uint64(first), np.uint64(end - first)
        for k in range(count // width):
            step = start // width + k
            stop[k] = _ENDED * terminated[step] | truncated[step]
        if several is not None:
            _repeat(stop, words, (end - first) // len(components), len(components))
        for row_end in range(period - first % period, end - first + 1, period):
            for j in range(len(components) if carries is None else lag):
                stop[np.uint64(row_end - 1 - j)] |= 1
        for k in range(count):
            i = start + k
            following, baseline, later, discount = zero, zero, zero, gamma
            if values is not None:
                baseline, later = values[i], values[i + np.uint64(ahead)]
            if next_values is not None:
                following = next_values[i]
            if sparse is not None or values is None:
                following = _select(stop[k], following, later)
            factor = x.dtype.type(trace) if c is None else c.dtype.type(trace)
            if gammas is not None:
                discount, factor = gammas[i], factor * gammas[i]
                following = _select(discount == 0, zero, following)
            if decays is not None:
                factor = _select(factor == 0, factor, factor * decays[i])
            if ratios is not None:
                clipped = c_clip if ratios[i] > c_clip else ratios[i]
                factor = _select(factor == 0, factor, factor * clipped)
            flags = stop[k]
            if c is not None:
                c[k] = _select(flags, zero, factor)
                stop[k] = flags | np.uint8(factor == 0)
            if add_values is not None:
                baseline = _select(flags | (factor == 0), zero, x.dtype.type(factor) * later)
            x[k] = rewards[i] + discount * _select(flags >= _ENDED, zero, following) - baseline
            if ratios is not None:
                rho = rho_clip if ratios[i] > rho_clip else ratios[i]
                x[k] = _select(rho == 0, zero, rho * x[k])
        if trace == 0:
            for k in range(count):
                out[start + k] = x[k]
        elif in_lanes is not None:
            carry = _sum_in_blocks(out[first:end], x, c, stop, words, trace, carry, components)
        elif carries is not None:
            _sum_across(out, first, end - first, x, c, stop, trace, carries)
        first, end, ahead = (first - 1) // len(x) * len(x), first, lag


@compiled
def _repeat(flags: Array, words: Array, count: int, width: int) -> None:
    """Make `width` of each of the first `count` flags, by moving the few that are set."""
    for k in range(np.uint64(count * (width - 1))):
        flags[np.uint64(count) + k] = 0
    for block in range((count - 1) // LANES, -1, -1):
        if words[np.uint64(block)]:
            for k in range(min(count, (block + 1) * LANES) - 1, block * LANES - 1, -1):
                flag = flags[k]
                if flag:
                    flags[k] = 0
                    for j in range(width):
                        flags[k * width + j] = flag


@compiled
def _sum_in_blocks(
    y: Array,
    x: Array,
    c: Array | None,
    stop: Array,
    words: Array,
    trace: float,
    carry: Any,
    zeros: Any,
) -> Any:
    """A step has few entries. Blocks with no stop inside take one vector step.

    `carry` is a tuple of the entries of y that follow those being summed.
    """
    blocks = len(y) // LANES
    carry = _sum_plainly(y, x, c, stop, trace, carry, blocks * LANES, len(y) % LANES)
    for block in range(blocks - 1, -1, -1):
        flags, start = words[np.uint64(block)], block * LANES
        if not flags:
            carry = scan_lanes(y, x, c, start, trace, carry)
        elif len(carry) == 1 and not flags << np.uint64(8):  # a block's last step is the top byte
            carry = scan_lanes(y, x, c, start, trace, zeros)
        else:
            carry = _sum_plainly(y, x, c, stop, trace, carry, start, LANES)
    return carry


@compiled
def _sum_plainly(
    y: Array,
    x: Array,
    c: Array | None,
    stop: Array,
    trace: float,
    carry: Any,
    start: int,
    count: int,
) -> Any:
    for j in range(count):
        k = np.uint64(start + count - 1 - j)
        factor = trace if c is None else c[k]
        y[k] = total = _select(stop[k], np.float64(x[k]), x[k] + factor * carry[-1])
        carry = (total,) + carry[:-1]  # noqa: RUF005 (numba cannot unpack into a tuple)
    return carry


@compiled
def _sum_across(
    out: Array,
    first: int,
    count: int,
    x: Array,
    c: Array | None,
    stop: Array,
    trace: float,
    carries: Array,
) -> None:
    """The next step lies `len(carries)` entries on, so that many entries advance together."""
    for end in range(count, 0, -len(carries)):
        start = max(0, end - len(carries))  # without `max`, LLVM leaves the loop below scalar
        for j in range(np.uint64(len(carries))):
            i, k = np.uint64(first + start) + j, np.uint64(start) + j
            factor = trace if c is None else c[k]
            out[i] = carries[j] = _select(stop[k], x[k], x[k] + factor * carries[j])


@compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no
