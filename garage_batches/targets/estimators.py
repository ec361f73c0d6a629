"""Each estimator as a choice of the recurrence's terms, whatever the data came from."""

import contextlib
import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.targets.backends import Backend, solve
from garage_batches.targets.factors import factor, number
from garage_batches.targets.inputs import shape_of
from garage_batches.targets.problems import Problem
from garage_batches.targets.recurrence import Recurrence

A = TypeVar("A")


class VTrace(NamedTuple, Generic[A]):
    """What `vtrace` returns: `targets` for the value function, `advantages` for the policy."""

    targets: A
    advantages: A


def discounted_sum(problem: Problem, gamma: Any, decay: Any, backend: Backend | None) -> Array:
    """The TD errors, summed with the factor `gamma * decay`. With no values, that is a return."""
    recurrence = _discounted(problem, gamma, "gae_lambda", decay)
    return problem.placement.result(solve(recurrence, backend))


def lambda_returns(problem: Problem, gamma: Any, td_lambda: Any, backend: Backend | None) -> Array:
    """The values plus GAE, without subtracting each value only to add it back."""
    recurrence = _discounted(problem, gamma, "td_lambda", td_lambda)._replace(add_values=True)
    is_one = isinstance(recurrence.trace, float) and recurrence.trace == recurrence.gamma
    if recurrence.sparse and is_one and recurrence.decays is None:  # the values cancel
        recurrence = recurrence._replace(values=None, add_values=False)
    return problem.placement.result(solve(recurrence, backend))


def retrace(
    problem: Problem, log_rhos: Any, gamma: Any, td_lambda: Any, backend: Backend | None
) -> Array:
    """Lambda returns of the action values, where lambda is scaled by the next action's ratio."""
    recurrence, xp = _discounted(problem, gamma, "td_lambda", td_lambda), problem.placement.xp
    ratios = xp.exp(_log_ratios(problem, log_rhos).clip(max=0))
    by_time = ratios.reshape(*recurrence.shape, recurrence.width)
    decays = xp.roll(by_time, -1, 1).reshape(ratios.shape)
    if recurrence.decays is not None:
        decays = xp.where(recurrence.decays == 0, 0, recurrence.decays * decays)
    recurrence = recurrence._replace(decays=decays, add_values=True)
    return problem.placement.result(solve(recurrence, backend))


def _discounted(problem: Problem, gamma: Any, name: str, decay: Any) -> Recurrence:
    recurrence = problem.recurrence
    decay, decays = factor(name, decay, problem)
    gamma, gammas = factor("gamma", gamma, problem)
    if isinstance(gamma, float) and gamma == 0:  # what follows has no weight, even if it is NaN
        recurrence = recurrence._replace(next_values=None, sparse=False)
    return recurrence._replace(gamma=gamma, trace=gamma * decay, gammas=gammas, decays=decays)


def _log_ratios(problem: Problem, log_rhos: Any) -> Array:
    """They may have one for each step, or go on with more of the result's axes."""
    recurrence, placement, _ = problem
    shape, rank = tuple(recurrence.rewards.shape), recurrence.terminated.ndim
    given = shape_of("log_rhos", log_rhos)
    while rank < len(shape) and given[: rank + 1] == shape[: rank + 1]:
        rank += 1
    log_rhos = placement.floats("log_rhos", log_rhos, shape[:rank], "one for each step")
    return placement.spread(log_rhos, shape)


def _clip(name: str, value: float) -> Any:
    """A limit on the ratios. One that float32 cannot hold is none."""
    limit = number(name, value, math.inf)
    return math.inf if isinstance(limit, float) and limit > 3.4e38 else limit


def vtrace(
    problem: Problem,
    log_rhos: Any,
    gamma: Any,
    rho_clip: float,
    c_clip: float,
    backend: Backend | None,
) -> VTrace[Array]:
    """The V-trace targets, and the advantages that bootstrap from them."""
    recurrence, placement = _discounted(problem, gamma, "lambda", 1.0), problem.placement
    xp, shape = placement.xp, recurrence.rewards.shape
    with np.errstate(all="ignore") if xp is np else contextlib.nullcontext():
        recurrence = recurrence._replace(
            ratios=xp.exp(_log_ratios(problem, log_rhos)),
            rho_clip=_clip("rho_clip", rho_clip),
            c_clip=_clip("c_clip", c_clip),
        )
        scratch: Array = recurrence.next_values
        if recurrence.sparse:  # a copy, because the first solution may overwrite it
            scratch = scratch * 1
        views = recurrence.reshaped()
        y = solve(recurrence._replace(next_values=scratch), backend).reshape(views.rewards.shape)
        targets = y + views.values
        if views.valids is not None:
            targets = xp.where(views.valids, targets, 0)

        # Bootstrapping from the next target, not the next value, adds gamma * y[t+1] to the reward.
        later = xp.concatenate([y[:, 1:], xp.zeros_like(y[:, :1])], 1)
        gamma = views.gamma if views.gammas is None else views.gammas
        stop = views.terminated | views.truncated | (gamma == 0)
        rewards = (views.rewards + gamma * xp.where(stop, 0, later)).reshape(shape)
    advantages = solve(recurrence._replace(rewards=rewards, trace=0.0), backend)
    return VTrace(placement.result(targets.reshape(shape)), placement.result(advantages))
