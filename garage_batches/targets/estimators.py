"""Each estimator as a choice of the recurrence's terms, whatever the data came from."""

import contextlib
import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from garage_batches.core.arrays import Array
from garage_batches.targets.backends import Backend, solve
from garage_batches.targets.inputs import factor
from garage_batches.targets.problems import Problem
from garage_batches.targets.recurrence import Recurrence

A = TypeVar("A")


class VTrace(NamedTuple, Generic[A]):
    """What `vtrace` returns: `targets` for the value function, `advantages` for the policy."""

    targets: A
    advantages: A


def discounted_sum(problem: Problem, gamma: float, decay: float, backend: Backend | None) -> Array:
    """The TD errors, summed with the factor `gamma * decay`. With no values, that is a return."""
    recurrence = _discounted(problem.recurrence, gamma, decay)
    return problem.placement.result(solve(recurrence, backend))


def lambda_returns(
    problem: Problem, gamma: float, td_lambda: float, backend: Backend | None
) -> Array:
    """The values plus GAE, without subtracting each value only to add it back."""
    decay = factor("td_lambda", td_lambda)
    recurrence = _discounted(problem.recurrence, gamma, decay)._replace(add_values=True)
    if recurrence.sparse and isinstance(decay, float) and decay == 1:  # the values cancel
        recurrence = recurrence._replace(values=None, add_values=False)
    return problem.placement.result(solve(recurrence, backend))


def _discounted(recurrence: Recurrence, gamma: float, decay: float) -> Recurrence:
    gamma = factor("gamma", gamma)
    if isinstance(gamma, float) and gamma == 0:  # what follows has no weight, even if it is NaN
        recurrence = recurrence._replace(next_values=None, sparse=False)
    return recurrence._replace(gamma=gamma, trace=gamma * decay)


def _clip(name: str, value: float) -> Any:
    """A limit on the ratios. One that float32 cannot hold is none."""
    limit = factor(name, value, math.inf)
    return math.inf if isinstance(limit, float) and limit > 3.4e38 else limit


def vtrace(
    problem: Problem,
    log_rhos: Any,
    gamma: float,
    rho_clip: float,
    c_clip: float,
    backend: Backend | None,
) -> VTrace[Array]:
    """The V-trace targets, and the advantages that bootstrap from them."""
    recurrence, placement = _discounted(problem.recurrence, gamma, 1.0), problem.placement
    xp, rewards, gamma = placement.xp, recurrence.rewards, recurrence.gamma
    log_rhos = placement.floats("log_rhos", log_rhos, tuple(rewards.shape))
    with np.errstate(all="ignore") if xp is np else contextlib.nullcontext():
        recurrence = recurrence._replace(
            ratios=xp.exp(log_rhos),
            rho_clip=_clip("rho_clip", rho_clip),
            c_clip=_clip("c_clip", c_clip),
        )
        scratch: Array = recurrence.next_values
        if recurrence.sparse:  # a copy, because the first solution may overwrite it
            scratch = scratch * 1
        y = solve(recurrence._replace(next_values=scratch), backend)
        targets = y + recurrence.values
        if recurrence.valids is not None:
            targets = xp.where(recurrence.valids, targets, 0)

        # Bootstrapping from the next target, not the next value, adds gamma * y[t+1] to the reward.
        y = y.reshape(recurrence.shape)
        later = xp.concatenate([y[:, 1:], xp.zeros_like(y[:, :1])], 1).reshape(rewards.shape)
        stop = recurrence.terminated | recurrence.truncated | (gamma == 0)
        rewards = rewards + gamma * xp.where(stop, 0, later)
    advantages = solve(recurrence._replace(rewards=rewards, trace=0.0), backend)
    return VTrace(placement.result(targets), placement.result(advantages))
