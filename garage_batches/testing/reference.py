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
from garage_batches.targets.types import Factor

__all__ = [
    "bootstrapped_returns",
    "gae",
    "lambda_returns",
    "retrace",
    "returns_to_go",
    "td_errors",
    "vtrace",
]

Index = tuple[int, ...]


class _Steps:
    """The entries of a result, whose shape is that of the values, or else of the rewards."""

    def __init__(
        self, rewards: Any, values: Any, terminated: Any, truncated: Any, axis: int
    ) -> None:
        rewards, values, terminated, truncated = map(
            _floats, (rewards, values, terminated, truncated)
        )
        require_flags("terminated", terminated)
        require_flags("truncated", truncated)
        self.shape = rewards.shape if values.shape == (*rewards.shape, 1) else values.shape
        self.axis = range(min(terminated.ndim, rewards.ndim))[axis]
        self.rewards, self.values = self.spread(rewards), self.spread(values)
        self.terminated, self.truncated = self.spread(terminated), self.spread(truncated)

    def spread(self, x: Any) -> NDArray[np.float64]:
        """`x` has the result's first axes, and may add one of 1. It repeats along the rest."""
        x = _floats(x)
        own = x.shape[:-1] if x.shape[-1:] == (1,) else x.shape
        if own != self.shape[: len(own)]:
            raise ValueError(f"An array has shape {x.shape}, but the result has {self.shape}.")
        return np.broadcast_to(x.reshape(own + (1,) * (len(self.shape) - len(own))), self.shape)

    def factor(self, x: Any) -> NDArray[np.float64]:
        x = _floats(x)
        return np.broadcast_to(x[..., 0] if x.shape == (*self.shape, 1) else x, self.shape)

    def backwards(self) -> Iterator[tuple[Index, Index | None]]:
        """Each index, later steps first, with the next step's, or None where the run stops."""
        for t in reversed(list(np.ndindex(self.shape))):
            following = list(t)
            following[self.axis] += 1
            last = following[self.axis] == self.shape[self.axis]
            yield t, None if self.terminated[t] or self.truncated[t] or last else tuple(following)


def _floats(x: Any) -> NDArray[np.float64]:
    return np.asarray(to_host(x), np.float64)


def _times(factor: float, x: float) -> float:
    return factor * x if factor else 0.0


def returns_to_go(
    rewards: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * G[t+1], and r[t] at a run's last step."""
    zeros = np.zeros_like(_floats(rewards))
    return bootstrapped_returns(rewards, zeros, terminated, truncated, gamma=gamma, axis=axis)


def bootstrapped_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * G[t+1], and r[t] + gamma * V'[t] at a run's last step."""
    steps = _Steps(rewards, next_values, terminated, truncated, axis)
    gammas, returns = steps.factor(gamma), np.zeros(steps.shape)
    for t, following in steps.backwards():
        future = steps.values[t] if following is None else returns[following]
        returns[t] = steps.rewards[t] + _times(gammas[t], 0.0 if steps.terminated[t] else future)
    return returns


def td_errors(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    axis: int = -1,
) -> NDArray[np.float64]:
    """delta[t] = r[t] + gamma * V'[t] - V[t], where V' is 0 at a termination."""
    steps = _Steps(rewards, values, terminated, truncated, axis)
    after, gammas, errors = steps.spread(next_values), steps.factor(gamma), np.zeros(steps.shape)
    for t, _ in steps.backwards():
        future = 0.0 if steps.terminated[t] else after[t]
        errors[t] = steps.rewards[t] + _times(gammas[t], future) - steps.values[t]
    return errors


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    gae_lambda: Factor,
    axis: int = -1,
) -> NDArray[np.float64]:
    """A[t] = delta[t] + gamma * lambda * A[t+1], and delta[t] at a run's last step."""
    steps = _Steps(rewards, values, terminated, truncated, axis)
    errors = td_errors(rewards, values, next_values, terminated, truncated, gamma=gamma, axis=axis)
    trace = steps.factor(gamma) * steps.factor(gae_lambda)
    return returns_to_go(errors, steps.terminated, steps.truncated, gamma=trace, axis=steps.axis)


def lambda_returns(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: Factor,
    td_lambda: Factor,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * (V'[t] + lambda * d), where d is (G - V)[t+1], or 0 at a run's end."""
    on_policy = np.zeros_like(_floats(terminated))
    arrays = (rewards, values, next_values, terminated, truncated, on_policy)
    return retrace(*arrays, gamma=gamma, td_lambda=td_lambda, axis=axis)


def retrace(
    rewards: ArrayLike,
    q_values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_rhos: ArrayLike,
    *,
    gamma: Factor,
    td_lambda: Factor = 1.0,
    axis: int = -1,
) -> NDArray[np.float64]:
    """G[t] = r[t] + gamma * (V'[t] + lambda * d), where d is 0 at a run's last step.

    Elsewhere d is min(1, exp(log_rhos[t+1])) * (G - Q)[t+1].
    """
    steps = _Steps(rewards, q_values, terminated, truncated, axis)
    after, ratios = steps.spread(next_values), np.exp(np.minimum(steps.spread(log_rhos), 0))
    gammas, lambdas, returns = steps.factor(gamma), steps.factor(td_lambda), np.zeros(steps.shape)
    for t, following in steps.backwards():
        future = 0.0 if steps.terminated[t] else after[t]
        if following is not None:
            d = _times(ratios[following], returns[following] - steps.values[following])
            future += _times(lambdas[t], d)
        returns[t] = steps.rewards[t] + _times(gammas[t], future)
    return returns


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_rhos: ArrayLike,
    *,
    gamma: Factor,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    axis: int = -1,
) -> VTrace[NDArray[np.float64]]:
    """The targets v and the advantages A, where d is (v - V)[t+1], or 0 at a run's last step.

    v[t] = V[t] + rho[t] * delta[t] + gamma * c[t] * d, and A[t] = rho[t] * (delta[t] + gamma * d)
    """
    steps = _Steps(rewards, values, terminated, truncated, axis)
    delta = td_errors(rewards, values, next_values, terminated, truncated, gamma=gamma, axis=axis)
    with np.errstate(over="ignore"):
        ratios = np.exp(steps.spread(log_rhos))
    v, gammas = steps.values, steps.factor(gamma)
    targets, advantages = np.zeros(steps.shape), np.zeros(steps.shape)
    for t, following in steps.backwards():
        rho, c = min(ratios[t], rho_clip), min(ratios[t], c_clip)
        d = 0.0 if following is None else targets[following] - v[following]
        targets[t] = v[t] + _times(rho, delta[t]) + _times(_times(gammas[t], c), d)
        advantages[t] = _times(rho, delta[t] + _times(gammas[t], d))
    return VTrace(targets, advantages)
