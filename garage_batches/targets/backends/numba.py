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
from garage_batches.targets.backends.numba_lanes import LANES, PAIRS, scan_lanes, scan_pairs
from garage_batches.targets.recurrence import LONG_TRACE, Recurrence

F = TypeVar("F", bound=Callable[..., Any])

TILE = 1 << 14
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
    plain = lag == 1 and not problem.varies
    paired = inner == 1 and width < PAIRS and not plain
    c_is_constant = not (paired or problem.varies)
    unit = lag * (LANES if plain else PAIRS if paired else 1)
    tile = unit * (1 + min(TILE if c_is_constant else TILE // 8, rewards.size) // unit)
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
        (0,) * width if width < PAIRS else np.empty(width),
        real(problem.gamma),
        problem.trace,
        real(problem.rho_clip),
        real(problem.c_clip),
        np.empty(tile, real),
        None if c_is_constant else np.empty(tile, np.float64 if wide else real),
        stop,
        stop.view("<u8"),
        plain or None,
        np.zeros(PAIRS) if paired else None,
        None if plain or paired else np.zeros(lag),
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
    plain: bool | None,
    pair_carries: Array | None,
    carries: Array | None,
) -> None:
    """An entry's next step lies `lag` entries on. `x`, `c` and `stop` hold a tile.

    `words` views `stop` as one integer for each block of lanes.

    `components` has the width as its length, which a tuple makes known to the compiler. Of `plain`,
    `pair_carries` and `carries`, the one that is given chooses the way to sum.
    """
    zero, carry, period, width = gamma - gamma, 0.0, length * lag, np.uint64(len(components))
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
            if c is not None:
                c[k] = _select(stop[k], zero, factor)
            if add_values is not None:
                baseline = _select(stop[k] | (factor == 0), zero, x.dtype.type(factor) * later)
            x[k] = rewards[i] + discount * _select(stop[k] >= _ENDED, zero, following) - baseline
            if ratios is not None:
                rho = rho_clip if ratios[i] > rho_clip else ratios[i]
                x[k] = _select(rho == 0, zero, rho * x[k])
        if trace == 0:
            for k in range(count):
                out[start + k] = x[k]
        elif plain is not None:
            carry = _sum_in_blocks(out, first, end - first, x, stop, words, trace, carry)
        elif pair_carries is not None:
            _sum_in_pairs(out, first, end - first, x, c, components, pair_carries)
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
def _sum_in_pairs(
    out: Array, first: int, count: int, x: Array, c: Array, components: Any, carries: Array
) -> None:
    """A step has few entries. `carries` begins with the y of the step after those being summed."""
    blocks, width = count // PAIRS, len(components)
    for k in range(count - 1, blocks * PAIRS - 1, -1):
        y = _select(c[k] == 0, x[k], x[k] + c[k] * carries[width - 1])
        for j in range(width - 1, 0, -1):
            carries[j] = carries[j - 1]
        out[first + k] = carries[0] = y
    for k in range((blocks - 1) * PAIRS, -1, -PAIRS):
        scan_pairs(out, first + k, x, c, k, components, carries)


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
            stops, factor = stop[k] != 0, trace
            if c is not None:
                stops, factor = c[k] == 0, c[k]
            out[i] = carries[j] = _select(stops, x[k], x[k] + factor * carries[j])


@compiled
def _select(condition: Any, yes: Any, no: Any) -> Any:
    """Both operands are read before the choice, so the compiler can blend without a branch."""
    return yes if condition else no
