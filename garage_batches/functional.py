"""The estimators on bare arrays or tensors, for people who keep their own buffers.

All arguments have one shape, with time along `axis`: -1 for [N, T] and 0 for [T, N].
`next_values[t]` is the value of what step t led to, so at a time-out that of the final observation
and not of the reset. It is ignored, even if NaN, where `terminated` is set. Either flag stops the
sum, and so does the end of the axis. Flags may be bools or numbers.

A result has no gradient, and has the library, device and float dtype of `values`, else of
`next_values`, else of `rewards`. The functions of the same names on batches give the papers.
"""

from typing import Any, TypeVar

from garage_batches.core.arguments import fraction
from garage_batches.targets import estimators
from garage_batches.targets.backends import Backend
from garage_batches.targets.estimators import VTrace, discounted_sum
from garage_batches.targets.problems import from_arrays

__all__ = ["bootstrapped_returns", "gae", "lambda_returns", "returns_to_go", "td_errors", "vtrace"]

A = TypeVar("A")


def returns_to_go(
    rewards: A,
    terminated: Any,
    truncated: Any,
    *,
    gamma: float,
    axis: int = -1,
    backend: Backend | None = None,
) -> A:
    """G[t] = r[t] + gamma * G[t+1], with no bootstrap (Sutton and Barto, 2018)."""
    posed = from_arrays(rewards, terminated, truncated, axis)
    result: A = discounted_sum(posed, gamma, 1.0, backend)
    return result


def bootstrapped_returns(
    rewards: Any,
    next_values: A,
    terminated: Any,
    truncated: Any,
    *,
    gamma: float,
    axis: int = -1,
    backend: Backend | None = None,
) -> A:
    """G[t] = r[t] + gamma * G[t+1], with V'[t] for G[t+1] where it stops (Pardo et al., 2018)."""
    posed = from_arrays(rewards, terminated, truncated, axis, next_values=next_values)
    result: A = discounted_sum(posed, gamma, 1.0, backend)
    return result


def td_errors(
    rewards: Any,
    values: A,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    *,
    gamma: float,
    axis: int = -1,
    backend: Backend | None = None,
) -> A:
    """delta[t] = r[t] + gamma * V'[t] - V[t] (Sutton, 1988)."""
    posed = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    result: A = discounted_sum(posed, gamma, 0.0, backend)
    return result


def gae(
    rewards: Any,
    values: A,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    *,
    gamma: float,
    gae_lambda: float,
    axis: int = -1,
    backend: Backend | None = None,
) -> A:
    """A[t] = delta[t] + gamma * lambda * A[t+1] (Schulman et al., 2016)."""
    posed = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    result: A = discounted_sum(posed, gamma, fraction("gae_lambda", gae_lambda), backend)
    return result


def lambda_returns(
    rewards: Any,
    values: A,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    *,
    gamma: float,
    td_lambda: float,
    axis: int = -1,
    backend: Backend | None = None,
) -> A:
    """G[t] = V[t] + A[t], where A is `gae` at `td_lambda` (Sutton and Barto, 2018)."""
    posed = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    decay = fraction("td_lambda", td_lambda)
    result: A = discounted_sum(posed, gamma, decay, backend, add_values=True)
    return result


def vtrace(
    rewards: Any,
    values: A,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    log_rhos: Any,
    *,
    gamma: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    axis: int = -1,
    backend: Backend | None = None,
) -> VTrace[A]:
    """(v - V)[t] = rho[t] * delta[t] + gamma * c[t] * (v - V)[t+1] (Espeholt et al., 2018)."""
    posed = from_arrays(
        rewards,
        terminated,
        truncated,
        axis,
        values=values,
        next_values=next_values,
        log_rhos=log_rhos,
    )
    return estimators.vtrace(posed, log_rhos, gamma, rho_clip, c_clip, backend)
