"""The estimators on numpy arrays, tensors or JAX arrays, for buffers of your own.

The flags have an entry for each step, with time along `axis`: -1 for [N, T] and 0 for [T, N].
Rewards may add trailing axes, and values more, as for an ensemble. Flags of [T] then need `axis=0`.
`gamma` and lambda are numbers, or arrays that broadcast to the result, shaped like the values.

`next_values[t]` is the value of what step t led to, so at a time-out that of the final observation
and not of the reset. It is ignored, even if NaN, where `terminated` is set. Either flag stops the
sum, and so does the end of the axis. Flags may be bools or numbers, but not fractions.

A result has no gradient, and has the library, device and float dtype of `values`, else of
`next_values`, else of `rewards`. The functions of the same names on batches give the papers.
All run under `torch.compile`, `torch.vmap`, `jax.jit` and `jax.vmap`.
"""

from garage_batches.core.types import ArrayLike
from garage_batches.targets import estimators
from garage_batches.targets.backends import Backend
from garage_batches.targets.estimators import VTrace, discounted_sum
from garage_batches.targets.problems import from_arrays
from garage_batches.targets.types import Factor, Numbers, ResultT

__all__ = [
    "bootstrapped_returns",
    "gae",
    "lambda_returns",
    "retrace",
    "returns_to_go",
    "td_errors",
    "vtrace",
]


def returns_to_go(
    rewards: ResultT | Numbers,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """G[t] = r[t] + gamma * G[t+1], with no bootstrap (Sutton and Barto, 2018)."""
    problem = from_arrays(rewards, terminated, truncated, axis)
    result: ResultT = discounted_sum(problem, gamma, 1.0, backend)
    return result


def bootstrapped_returns(
    rewards: ArrayLike,
    next_values: ResultT | Numbers,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """G[t] = r[t] + gamma * G[t+1], with V'[t] for G[t+1] where it stops (Pardo et al., 2018)."""
    problem = from_arrays(rewards, terminated, truncated, axis, next_values=next_values)
    result: ResultT = discounted_sum(problem, gamma, 1.0, backend)
    return result


def td_errors(
    rewards: ArrayLike,
    values: ResultT | Numbers,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """delta[t] = r[t] + gamma * V'[t] - V[t] (Sutton, 1988)."""
    problem = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    result: ResultT = discounted_sum(problem, gamma, 0.0, backend)
    return result


def gae(
    rewards: ArrayLike,
    values: ResultT | Numbers,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    gae_lambda: Factor,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """A[t] = delta[t] + gamma * lambda * A[t+1] (Schulman et al., 2016)."""
    problem = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    result: ResultT = discounted_sum(problem, gamma, gae_lambda, backend)
    return result


def lambda_returns(
    rewards: ArrayLike,
    values: ResultT | Numbers,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    td_lambda: Factor,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """G[t] = V[t] + A[t], where A is `gae` at `td_lambda` (Sutton and Barto, 2018)."""
    problem = from_arrays(
        rewards, terminated, truncated, axis, values=values, next_values=next_values
    )
    result: ResultT = estimators.lambda_returns(problem, gamma, td_lambda, backend)
    return result


def retrace(
    rewards: ArrayLike,
    q_values: ResultT | Numbers,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_rhos: ArrayLike,
    *,
    gamma: Factor,
    td_lambda: Factor = 1.0,
    axis: int = -1,
    backend: Backend | None = None,
) -> ResultT:
    """Off-policy targets for action values (Munos et al., 2016).

        G[t] = r[t] + gamma * (V'[t] + lambda * min(1, exp(log_rhos[t+1])) * (G - Q)[t+1])

    `q_values` are the values of the actions taken, and `log_rhos` their log(target / behaviour).
    `next_values` are the next observation's action values, averaged under the target policy.
    """
    problem = from_arrays(
        rewards,
        terminated,
        truncated,
        axis,
        q_values=q_values,
        next_values=next_values,
        log_rhos=log_rhos,
    )
    result: ResultT = estimators.retrace(problem, log_rhos, gamma, td_lambda, backend)
    return result


def vtrace(
    rewards: ArrayLike,
    values: ResultT | Numbers,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_rhos: ArrayLike,
    *,
    gamma: Factor,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    axis: int = -1,
    backend: Backend | None = None,
) -> VTrace[ResultT]:
    """(v - V)[t] = rho[t] * delta[t] + gamma * c[t] * (v - V)[t+1] (Espeholt et al., 2018)."""
    problem = from_arrays(
        rewards,
        terminated,
        truncated,
        axis,
        values=values,
        next_values=next_values,
        log_rhos=log_rhos,
    )
    return estimators.vtrace(problem, log_rhos, gamma, rho_clip, c_clip, backend)
