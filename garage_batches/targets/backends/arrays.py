"""The recurrence in whole-array operations, the same for numpy and for torch on any device."""

import numpy as np

from garage_batches.core.arrays import Array, is_tensor, library
from garage_batches.targets.recurrence import Recurrence


def solve(problem: Recurrence) -> Array:
    """Compute y in about 2 log2(time) rounds of array operations."""
    if is_tensor(problem.rewards):
        return _solve(problem)
    with np.errstate(all="ignore"):  # values that are selected away may be anything
        return _solve(problem)


def _solve(problem: Recurrence) -> Array:
    stop = problem.terminated | problem.truncated
    stop[:, -1] = True
    x = _increments(problem, stop)
    if problem.trace:
        if problem.ratios is None:
            c = library(x).full_like(x, problem.trace)
        else:
            c = problem.ratios.clip(max=problem.c_clip)
            c *= problem.trace
        zero_where(c, stop)
        del stop
        _scan(x, c, problem.ratios is None and _stays_finite(x))
    if problem.valids is not None:
        zero_where(x, ~problem.valids)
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
        zero_where(x, problem.terminated)
    else:
        x = xp.where(problem.terminated, 0, x)
    x *= problem.gamma
    x += problem.rewards
    if values is not None:
        x -= values
    if problem.ratios is not None:
        x *= problem.ratios.clip(max=problem.rho_clip)
    return x


def _stays_finite(x: Array) -> bool:
    """Whether no sum of x along time can overflow. Not asked of a GPU, which would have to wait."""
    xp = library(x)
    if is_tensor(x) and (not x.is_cpu or xp.compiler.is_compiling()):
        return False
    limit = float(xp.finfo(x.dtype).max / (2 * x.shape[1]))
    return -limit < float(x.min()) and float(x.max()) < limit


def _scan(x: Array, c: Array, finite: bool) -> None:
    """Turn x into y, in place: fold each odd step into the even one before it, and recurse.

    Among `finite` numbers, multiplying by zero is the same as selecting it, and much faster.
    """
    length = x.shape[1]
    if length == 1:
        return
    even_c = c[:, : length - 1 : 2]
    _add_product(x[:, : length - 1 : 2], even_c, x[:, 1::2], finite)
    stops = None if finite else even_c == 0
    even_c *= c[:, 1::2]
    if stops is not None:
        zero_where(even_c, stops)
    _scan(x[:, ::2], c[:, ::2], finite)
    _add_product(x[:, 1 : length - 1 : 2], c[:, 1 : length - 1 : 2], x[:, 2::2], finite)


def _add_product(x: Array, c: Array, later: Array, finite: bool) -> None:
    carried = c * later
    if not finite:
        zero_where(carried, c == 0)
    x += carried


def zero_where(x: Array, mask: Array) -> None:
    """Set `x` to 0 where `mask` is true, in place."""
    if is_tensor(x):
        x.masked_fill_(mask, 0)
    else:
        np.copyto(x, 0, where=mask)


def _copy_where(x: Array, source: Array, mask: Array) -> None:
    if is_tensor(x):
        x.copy_(source.where(mask, x))
    else:
        np.copyto(x, source, where=mask)
