"""The recurrence in operations that write to nothing and read no values, for tracing.

It serves JAX, and torch under `compile` or `vmap`. JAX may be tracing the factors too, so they
are compared with zero by `where` and not by `if`.
"""

import functools
import sys
from typing import Any

from garage_batches.core.arrays import Array
from garage_batches.targets.inputs import namespace
from garage_batches.targets.recurrence import LONG_TRACE, Recurrence


def solve_in_jax(problem: Recurrence) -> Array:
    """`solve` as one compiled program, which a change of the factors seldom compiles again."""
    fields = problem._asdict()
    fixed = ["shape", "sparse", "add_values", "width"]
    # No trace needs no scan, and a long one needs more digits than a JAX scalar has.
    if isinstance(problem.trace, float) and not 0 < problem.trace <= LONG_TRACE:
        fixed.append("trace")
    return _jitted()(tuple((name, fields.pop(name)) for name in fixed), fields)


@functools.cache
def _jitted() -> Any:
    def recurrence(fixed: Any, fields: dict[str, Any]) -> Array:
        return solve(Recurrence(**dict(fixed), **fields))

    return sys.modules["jax"].jit(recurrence, static_argnums=0)


def solve(problem: Recurrence) -> Array:
    """Compute y in about 2 log2(time) rounds of array operations."""
    shape, xp = problem.rewards.shape, namespace(problem.rewards)
    problem = problem.reshaped()
    stop = problem.terminated | problem.truncated
    stop = xp.concatenate([stop[:, :-1], xp.ones_like(stop[:, -1:])], 1)
    y = _increments(problem, stop)
    known = isinstance(problem.trace, float)
    if not known or problem.trace:
        c, trace = xp.ones_like(y), problem.trace
        if problem.ratios is not None:
            c = problem.ratios.clip(max=problem.c_clip)
        for factors in (problem.decays, problem.gammas):
            c = c if factors is None else _times(factors, c)
        c = xp.where(stop, 0, c)
        if problem.add_values:
            y = y - _times(trace, _times(c, xp.roll(problem.values, -1, 1)))
        # A long trace stays out of c, so that each of its powers is rounded only once.
        if known:
            inside, apart = (1.0, trace) if trace > LONG_TRACE else (trace, 1.0)
        else:
            inside, apart = (xp.where(trace > LONG_TRACE, *x) for x in ((1, trace), (trace, 1)))
        y = _scan(y, _times(inside, c), apart, 1.0)
    if problem.valids is not None:
        y = xp.where(problem.valids, y, 0)
    return y.reshape(shape)


def _times(factor: Any, x: Array) -> Array:
    """The product, in which zero times anything is zero."""
    xp = namespace(x)
    if isinstance(factor, float):
        return factor * x if factor else xp.zeros_like(x)
    return xp.where(factor == 0, 0, factor * x)


def _increments(problem: Recurrence, stop: Array) -> Array:
    xp = namespace(problem.rewards)
    zeros = xp.zeros_like(problem.rewards)
    values = zeros if problem.values is None else problem.values
    following = zeros if problem.next_values is None else problem.next_values
    if problem.sparse or problem.values is None:
        following = xp.where(stop, following, xp.roll(values, -1, 1))
    gamma = problem.gamma if problem.gammas is None else problem.gammas
    x = problem.rewards + _times(gamma, xp.where(problem.terminated, 0, following))
    x = x if problem.add_values else x - values
    return x if problem.ratios is None else _times(problem.ratios.clip(max=problem.rho_clip), x)


def _scan(x: Array, c: Array, trace: Any, span: float) -> Array:
    """Fold each odd step into the even one before it, recurse, and fill in the odd ones.

    Each entry stands for `span` steps, and has the coefficient `c * trace**span`. `span` is a
    float because JAX takes an integer power by squaring, which rounds at every turn.
    """
    xp, (outer, length, *rest) = namespace(x), x.shape
    if length == 1:
        return x
    if length % 2:  # the last step stops, so nothing reads its copy
        x, c = xp.concatenate([x, x[:, -1:]], 1), xp.concatenate([c, c[:, -1:]], 1)
    even_c, odd_c, power = c[:, ::2], c[:, 1::2], trace**span
    folded = x[:, ::2] + _times(even_c * power, x[:, 1::2])
    even = _scan(folded, _times(even_c, odd_c), trace, 2 * span)
    odd = x[:, 1::2] + _times(odd_c * power, xp.roll(even, -1, 1))
    return xp.stack([even, odd], 2).reshape(outer, -1, *rest)[:, :length]
