"""The recurrence as a Triton kernel: a scan of (coefficient, value) pairs, fused with its inputs.

A program takes a tile of rows and walks backwards through time in blocks, with a carry. Where
there are too few rows to fill the card, time is also cut into chunks: a first launch reduces each
chunk to one pair, and the second begins each chunk from the scan of the later ones' pairs.

Blocks are loaded in reverse and scanned forwards, because `reverse=True` has been reported to give
wrong results on GPUs. Loops are `while`, which Triton's interpreter needs for run-time bounds.
"""

import contextlib
from typing import Any, NamedTuple

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require
from garage_batches.targets.recurrence import FLAGS, FLOATS, LONG_TRACE, Recurrence

torch = require("torch", "torch")
triton = require("triton", "triton")
tl = triton.language

TILE = 512
"""The number of elements that a program holds at once. On an H100, 1,024 take 1.4 times as long."""
ENOUGH_PROGRAMS = 256
"""With fewer row tiles than this, long rows are cut into chunks."""
_ASSERTING = {"debug": True, "sanitize_overflow": False}


class Plan(NamedTuple):
    """How a problem is shared among programs. `chunks` is at most `block`."""

    rows: int
    block: int
    row_tiles: int
    chunks: int
    chunk_length: int


def plan(outer: int, length: int, inner: int) -> Plan:
    """Choose a tile that is long in time. The shapes are the fastest of those tried on an H100.

    Each shape of tile is compiled apart, so the length picks one of only two.
    """
    if inner == 1:
        rows = 4 if 2 * length <= TILE else 1
        row_tiles = _ceil_div(outer, rows)
    else:
        rows = min(16, 1 << (inner - 1).bit_length())
        row_tiles = outer * _ceil_div(inner, rows)
    block = (2 * TILE if rows == 16 else TILE) // rows
    blocks = _ceil_div(length, block)
    whole = row_tiles >= ENOUGH_PROGRAMS or blocks <= 4 or length * inner <= TILE
    chunk_length = block * (blocks if whole else _ceil_div(blocks, block))
    return Plan(rows, block, row_tiles, _ceil_div(length, chunk_length), chunk_length)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def solve(problem: Recurrence) -> Array:
    """Compute y in one launch, or two for a few long rows."""
    rewards = problem.rewards
    if not (rewards.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError(
            f"The triton back end needs CUDA tensors, but these are on {rewards.device}."
        )
    outer, length, inner = problem.shape
    inner *= problem.width
    layout = plan(outer, length, inner)
    out = torch.empty_like(rewards)
    programs, chunked = layout.row_tiles * layout.chunks, layout.chunks > 1
    pairs = rewards.new_empty(2 * programs * layout.rows) if chunked else out  # else never read
    time_last = inner == 1
    kernel = time_last_kernel if time_last else time_major_kernel
    with torch.cuda.device(rewards.device) if rewards.is_cuda else contextlib.nullcontext():
        for reduce in (1, 0) if chunked else (0,):
            kernel[(programs,)](
                out,
                pairs,
                rewards,
                problem.values,
                problem.next_values,
                problem.ratios,
                problem.gammas,
                problem.decays,
                problem.terminated,
                problem.truncated,
                problem.valids,
                outer,
                length,
                inner,
                layout.chunks,
                layout.chunk_length,
                int(problem.sparse),
                reduce,
                problem.gamma,
                problem.trace,
                problem.rho_clip,
                problem.c_clip,
                ADD_VALUES=problem.add_values,
                WIDE=problem.trace > LONG_TRACE,
                TIME_LAST=time_last,
                WIDTH=problem.width,
                ROWS=layout.rows,
                BLOCK=layout.block,
                **({} if problem.gammas is None and problem.decays is None else _ASSERTING),
            )
    return out


@triton.jit
def _combine(later_c: tl.tensor, later_x: tl.tensor, c: tl.tensor, x: tl.tensor) -> Any:
    stops = c == 0
    return tl.where(stops, c, c * later_c), tl.where(stops, x, x + c * later_x)


@triton.jit
def _scan(
    carry_c: tl.tensor, carry_x: tl.tensor, c: tl.tensor, x: tl.tensor, BLOCK: tl.constexpr
) -> Any:
    """Scan a block whose column 0 is the latest. Returns the new carry, and y."""
    c, x = tl.associative_scan((c, x), 1, _combine)
    c, y = _combine(carry_c[:, None], carry_x[:, None], c, x)
    earliest = tl.arange(0, BLOCK)[None, :] == BLOCK - 1
    return tl.sum(tl.where(earliest, c, 0), 1), tl.sum(tl.where(earliest, y, 0), 1), y


@triton.jit
def _load_fractions(pointers: tl.tensor, mask: tl.tensor) -> Any:
    x = tl.load(pointers, mask, 0)
    tl.device_assert(~((x < 0) | (x > 1)), "gamma and lambda must be in [0, 1].")
    return x


def _kernel(
    out: tl.tensor,
    pairs: tl.tensor,
    rewards: tl.tensor,
    values: tl.tensor,
    next_values: tl.tensor,
    ratios: tl.tensor,
    gammas: tl.tensor,
    decays: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    valids: tl.tensor,
    outer: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    chunks: tl.tensor,
    chunk_length: tl.tensor,
    sparse: tl.tensor,
    reduce: tl.tensor,
    gamma: tl.float64,
    trace: tl.float64,
    rho_clip: tl.float64,
    c_clip: tl.float64,
    ADD_VALUES: tl.constexpr,
    WIDE: tl.constexpr,
    TIME_LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One chunk of one tile of rows. Every offset derives from `program`, so has 64 bits.

    `WIDE` sums in float64, which is slow on some cards, and needed only by a long trace.
    """
    real: tl.constexpr = out.dtype.element_ty
    dtype: tl.constexpr = tl.float64 if WIDE else real
    program = tl.program_id(0).to(tl.int64)
    tile, chunk = program // chunks, program % chunks
    lane, column = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    if TIME_LAST:
        row = tile * ROWS + lane
        present, base = row < outer, row * length
    else:
        tiles = (inner + ROWS - 1) // ROWS
        row = tile % tiles * ROWS + lane
        present, base = row < inner, tile // tiles * length * inner + row
    carry_c, carry_x = tl.full([ROWS], 1, dtype), tl.zeros([ROWS], dtype)
    own = pairs + 2 * (tile * ROWS + lane) * chunks
    if (chunks > 1) & (reduce == 0):
        other = chunks - 1 - column + 0 * lane[:, None]
        later_c = tl.load(own[:, None] + 2 * other, other > chunk, 1).to(dtype)
        later_x = tl.load(own[:, None] + 2 * other + 1, other > chunk, 0).to(dtype)
        carry_c, carry_x, _ = _scan(carry_c, carry_x, later_c, later_x, BLOCK)

    start = chunk * chunk_length
    end = tl.minimum(start + chunk_length, length)
    while end > start:
        t = end - 1 - column
        mask = present[:, None] & (t >= start)
        at = base[:, None] + t * inner
        step = at if WIDTH == 1 else (base // WIDTH)[:, None] + t * (inner // WIDTH)
        ended = tl.load(terminated + step, mask, 0) != 0
        stop = ended | (tl.load(truncated + step, mask, 0) != 0) | (t == length - 1)
        x = tl.load(rewards + at, mask, 0)
        discount, c = tl.full([], gamma, real), tl.full([ROWS, BLOCK], trace, dtype)
        if gammas is not None:
            discount = _load_fractions(gammas + at, mask)
            ended, c = ended | (discount == 0), c * discount
        if decays is not None:
            c = tl.where(c == 0, c, c * _load_fractions(decays + at, mask))
        if next_values is not None:
            if values is None:
                following = tl.load(next_values + at, mask & stop, 0)
            elif sparse != 0:
                following = tl.load(next_values + at, mask & stop, 0)
                following = tl.where(stop, following, tl.load(values + at + inner, mask & ~stop, 0))
            else:
                following = tl.load(next_values + at, mask, 0)
            x += discount * tl.where(ended, 0, following)
        stop = stop | (c == 0)
        if ADD_VALUES:
            x -= tl.where(stop, 0, c.to(real) * tl.load(values + at + inner, mask & ~stop, 0))
        elif values is not None:
            x -= tl.load(values + at, mask, 0)
        if ratios is not None:
            ratio = tl.load(ratios + at, mask, 0)
            most_rho, most_c = tl.full([], rho_clip, real), tl.full([], c_clip, real)
            rho = tl.where(ratio > most_rho, most_rho, ratio)
            x = tl.where(rho == 0, 0, rho * x)
            c *= tl.where(ratio > most_c, most_c, ratio)
        c = tl.where(mask, tl.where(stop, 0, c), 1)  # (1, 0) passes the carry through
        carry_c, carry_x, y = _scan(carry_c, carry_x, c, x.to(dtype), BLOCK)
        if reduce == 0:
            if valids is not None:
                y = tl.where(tl.load(valids + step, mask, 0) != 0, y, 0)
            tl.store(out + at, y.to(real), mask)
        end -= BLOCK
    if reduce != 0:
        tl.store(own + 2 * chunk, carry_c.to(real))
        tl.store(own + 2 * chunk + 1, carry_x.to(real))


# Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer loses its
# alignment, as an episode's slice of a batch does. Only loads across `inner` gain from knowing.
_SIZES = ["outer", "length", "chunks", "chunk_length", "sparse", "reduce"]
_INPUTS = [*FLOATS, *FLAGS]
time_major_kernel = triton.jit(_kernel, do_not_specialize=_SIZES)
time_last_kernel = triton.jit(
    _kernel, do_not_specialize=_SIZES, do_not_specialize_on_alignment=_INPUTS
)
