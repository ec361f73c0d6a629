"""The recurrence in whole-array operations, the same for numpy and for torch on any device."""

import numpy as np

from garage_batches.core.arrays import Array, is_tensor, library
from garage_batches.targets.recurrence import LONG_TRACE, Recurrence


def solve(problem: Recurrence) -> Array:
    """Compute y in about 2 log2(time) rounds of array operations."""
    with np.errstate(all="ignore"):  # values that are selected away may be anything
        return _solve(problem.reshaped()).reshape(problem.rewards.shape)


def _solve(problem: Recurrence) -> Array:
    stop = problem.terminated | problem.truncated
    stop[:, -1] = True
    x = _increments(problem, stop)
    if problem.trace:
        # A long trace stays out of c, so that its powers are taken in Python's float64.
        inside, apart = (1.0, problem.trace) if problem.trace > LONG_TRACE else (problem.trace, 1.0)
        c = _coefficients(problem, stop, inside)
        del stop
        if problem.values is not None and problem.add_values:
            _add_product(x[:, :-1], c[:, :-1], problem.values[:, 1:], -apart, False)
        bounded = problem.ratios is None and problem.decays is None
        _scan(x, c, apart, bounded and _stays_finite(x))
    if problem.valids is not None:
        _zero_where(x, ~problem.valids)
    return x


def _increments(problem: Recurrence, stop: Array) -> Array:
    xp = library(problem.rewards)
    values, x = problem.values, problem.next_values
    if x is None:
        x = xp.zeros_like(problem.rewards)
    elif values is None:
        x = xp.where(stop & ~problem.terminated, x, 0)
    elif problem.sparse:
        _copy_where(x[:, :-1], values[:, 1:], ~stop[:, :-1])
        _zero_where(x, problem.terminated)
    else:
        x = xp.where(problem.terminated, 0, x)
    if problem.gammas is None:
        x *= problem.gamma
    else:
        _multiply(x, problem.gammas)
    x += problem.rewards
    if values is not None and not problem.add_values:
        x -= values
    if problem.ratios is not None:
        _multiply(x, problem.ratios.clip(max=problem.rho_clip))
    return x


def _coefficients(problem: Recurrence, stop: Array, trace: float) -> Array:
    if problem.ratios is None:
        c = library(stop).full_like(problem.rewards, trace)
    else:
        c = problem.ratios.clip(max=problem.c_clip)
        c *= trace
    for factors in (problem.decays, problem.gammas):
        if factors is not None:
            _multiply(c, factors)
    _zero_where(c, stop)
    return c


def _multiply(x: Array, factors: Array) -> None:
    x *= factors
    _zero_where(x, factors == 0)


def _stays_finite(x: Array) -> bool:
    """Whether no sum of x along time can overflow. Not asked of a GPU, which would have to wait."""
    if is_tensor(x) and not x.is_cpu:
        return False
    limit = float(library(x).finfo(x.dtype).max / (2 * x.shape[1]))
    return -limit < float(x.min()) and float(x.max()) < limit


def _scan(x: Array, c: Array, trace: float, finite: bool) -> None:
    """Turn x into y, in place: fold each odd step into the even one before it, and recurse.

    The coefficients are `c * trace`. Among `finite` numbers, multiplying by zero is the same as
    selecting it, and much faster.
    """
    length = x.shape[1]
    if length == 1:
        return
    even_c = c[:, : length - 1 : 2]
    _add_product(x[:, : length - 1 : 2], even_c, x[:, 1::2], trace, finite)
    stops = None if finite else even_c == 0
    even_c *= c[:, 1::2]
    if stops is not None:
        _zero_where(even_c, stops)
    _scan(x[:, ::2], c[:, ::2], trace * trace, finite)
    _add_product(x[:, 1 : length - 1 : 2], c[:, 1 : length - 1 : 2], x[:, 2::2], trace, finite)


def _add_product(x: Array, c: Array, later: Array, trace: float, finite: bool) -> None:
    carried = c * later
    if trace != 1:
        carried *= trace
    if not finite:
        _zero_where(carried, c == 0)
    x += carried


def _zero_where(x: Array, mask: Array) -> None:
    if is_tensor(x):
        x.masked_fill_(mask, 0)
    else:
        np.copyto(x, 0, where=mask)


def _copy_where(x: Array, source: Array, mask: Array) -> None:
    if is_tensor(x):
        x.copy_(source.where(mask, x))
    else:
        np.copyto(x, source, where=mask)
