"""Each estimator as a choice of the recurrence's terms, whatever the data came from."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from garage_batches.core.arguments import fraction
from garage_batches.core.arrays import Array, is_tensor, library
from garage_batches.targets.backends import Backend, solve
from garage_batches.targets.backends.arrays import zero_where
from garage_batches.targets.problems import Posed

A = TypeVar("A")


class VTrace(NamedTuple, Generic[A]):
    """What `vtrace` returns: `targets` for the value function, `advantages` for the policy."""

    targets: A
    advantages: A


def discounted_sum(
    posed: Posed, gamma: float, decay: float, backend: Backend | None, *, add_values: bool = False
) -> Array:
    """The TD errors, summed with the factor `gamma * decay`. With no values, that is a return."""
    gamma = fraction("gamma", gamma)
    y = solve(posed.problem._replace(gamma=gamma, trace=gamma * decay), backend)
    return posed.result(_add_values(posed, y) if add_values else y)


def _add_values(posed: Posed, y: Array) -> Array:
    with np.errstate(all="ignore"):
        y += posed.problem.values
    return _zero_invalid(posed, y)


def _zero_invalid(posed: Posed, y: Array) -> Array:
    if posed.problem.valids is not None:
        zero_where(y, ~posed.problem.valids)
    return y


def vtrace(
    posed: Posed,
    log_rhos: Any,
    gamma: float,
    rho_clip: float,
    c_clip: float,
    backend: Backend | None,
) -> VTrace[Array]:
    """The V-trace targets, and the advantages that bootstrap from them."""
    gamma = fraction("gamma", gamma)
    rho_clip = fraction("rho_clip", rho_clip, math.inf)
    c_clip = fraction("c_clip", c_clip, math.inf)
    with np.errstate(all="ignore"):
        log_rhos = posed.per_step("log_rhos", log_rhos)
        ratios = library(log_rhos).exp(log_rhos)
        problem = posed.problem._replace(
            gamma=gamma, ratios=ratios, rho_clip=rho_clip, c_clip=c_clip
        )
        scratch: Array = problem.next_values
        if problem.sparse:  # the first solution may overwrite it
            scratch = scratch.clone() if is_tensor(scratch) else scratch.copy()
        advantages = solve(problem._replace(next_values=scratch), backend)
        y = solve(problem._replace(trace=gamma), backend)
        # Bootstrapping from the next target, not the next value, adds their difference: y[t+1].
        carried = ratios[:, :-1].clip(max=rho_clip)
        carried *= y[:, 1:]
        carried *= gamma
        zero_where(carried, (problem.terminated | problem.truncated)[:, :-1])
        advantages[:, :-1] += carried
        return VTrace(
            posed.result(_add_values(posed, y)), posed.result(_zero_invalid(posed, advantages))
        )
