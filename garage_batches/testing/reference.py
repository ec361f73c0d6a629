"""The estimators as the plainest float64 loops, to test faster ones against.

Each has the arguments of its namesake in `garage_batches.functional`, less `backend`, shares no
arithmetic with it, and returns numpy arrays. As there, a term whose factor is 0 is left out, even
if it is NaN.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import to_host
from garage_batches.core.types import ArrayLike
from garage_batches.targets.estimators import VTrace
from garage_batches.targets.flags import require_flags

__all__ = ["bootstrapped_returns", "gae", "lambda_returns", "returns_to_go", "td_errors", "vtrace"]

Index = tuple[int, ...]


def _floats(*arrays: Any) -> list[NDArray[np.float64]]:
    """The arrays in float64. Each has the first one's shape, and may add a last axis of 1."""
    floats = [to_host(x).astype(np.float64) for x in arrays]
    shape = floats[0].shape
    if any(x.shape not in (shape, (*shape, 1)) for x in floats):
        raise ValueError(f"The arrays must have one shape, but have {[x.shape for x in floats]}.")
    return [x.reshape(shape) for x in floats]


def _times(factor: float, x: float) -> float:
    return factor * x if factor else 0.0


def _backwards(terminated: Any, truncated: Any, axis: int) -> Iterator[tuple[Index, Index | None]]:
    """Each step's index, later steps first, with the next step's, or None where the run stops."""
    require_flags("terminated", terminated)
    require_flags("truncated", truncated)
    for t in reversed(list(np.ndindex(terminated.shape))):
        following = list(t)
        following[axis] += 1
        stops = terminated[t] or truncated[t] or following[axis] == terminated.shape[axis]
        yield t, None if stops else tuple(following)


def returns_to_go(
    rewards: ArrayLike, terminated: ArrayLike, truncated: ArrayLike, *, gamma: float, axis: int = -1
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * G[t+1], and r[t] at a run's last step."""
    r, terminated, truncated = _floats(rewards, terminated, truncated)
    returns = np.zeros(r.shape)
    for t, following in _backwards(terminated, truncated, axis):
        returns[t] = r[t] if following is None else r[t] + _times(gamma, returns[following])
    return returns


def bootstrapped_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * G[t+1], and r[t] + gamma * V'[t] at a run's last step."""
    r, after, terminated, truncated = _floats(rewards, next_values, terminated, truncated)
    returns = np.zeros(r.shape)
    for t, following in _backwards(terminated, truncated, axis):
        future = 0.0 if terminated[t] else after[t] if following is None else returns[following]
        returns[t] = r[t] + _times(gamma, future)
    return returns


def td_errors(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    axis: int = -1,
) -> NDArray[np.float64]:
    """delta[t] = r[t] + gamma * V'[t] - V[t], where V' is 0 at a termination."""
    r, v, after, terminated, truncated = _floats(
        rewards, values, next_values, terminated, truncated
    )
    errors = np.zeros(r.shape)
    for t, _ in _backwards(terminated, truncated, axis):
        errors[t] = r[t] + _times(gamma, 0.0 if terminated[t] else after[t]) - v[t]
    return errors


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    gae_lambda: float,
    axis: int = -1,
) -> NDArray[np.float64]:
    """A[t] = delta[t] + gamma * lambda * A[t+1], and delta[t] at a run's last step."""
    errors = td_errors(rewards, values, next_values, terminated, truncated, gamma=gamma, axis=axis)
    return returns_to_go(errors, terminated, truncated, gamma=gamma * gae_lambda, axis=axis)


def lambda_returns(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    td_lambda: float,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * (V'[t] + lambda * d), where d is (G - V)[t+1], or 0 at a run's end."""
    r, v, after, terminated, truncated = _floats(
        rewards, values, next_values, terminated, truncated
    )
    returns = np.zeros(r.shape)
    for t, following in _backwards(terminated, truncated, axis):
        future = 0.0 if terminated[t] else after[t]
        if following is not None:
            future += _times(td_lambda, returns[following] - v[following])
        returns[t] = r[t] + _times(gamma, future)
    return returns


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_rhos: ArrayLike,
    *,
    gamma: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    axis: int = -1,
) -> VTrace[NDArray[np.float64]]:
    """The targets v and the advantages A, where d is (v - V)[t+1], or 0 at a run's last step.

    v[t] = V[t] + rho[t] * delta[t] + gamma * c[t] * d, and A[t] = rho[t] * (delta[t] + gamma * d)
    """
    delta = td_errors(rewards, values, next_values, terminated, truncated, gamma=gamma, axis=axis)
    _, v, terminated, truncated, log_rhos = _floats(delta, values, terminated, truncated, log_rhos)
    targets, advantages = np.zeros(v.shape), np.zeros(v.shape)
    for t, following in _backwards(terminated, truncated, axis):
        with np.errstate(over="ignore"):
            ratio = np.exp(log_rhos[t])
        rho, c = min(ratio, rho_clip), min(ratio, c_clip)
        d = 0.0 if following is None else targets[following] - v[following]
        targets[t] = v[t] + _times(rho, delta[t]) + _times(_times(gamma, c), d)
        advantages[t] = _times(rho, delta[t] + _times(gamma, d))
    return VTrace(targets, advantages)
