"""Returns and advantages of a run batch, a `Dataset` or a segment, on numpy arrays or tensors.

`values` are the values of `observations`, one per step (for a segment, of its first T columns).
`last_values` are those of `last_observations`, and a segment's `timeout_values` those of
`timeout_observations`. Any may carry a last axis of 1. A bootstrap that is needed and not given is
an error; one that is not needed is ignored, even if NaN.

Values have the rewards' shape, and may add trailing axes, as for an ensemble. `gamma` and lambda
are numbers, or arrays that broadcast to the result.

A result is shaped like the values and has no gradient. It has the library, device and float dtype
of `values`, else of `last_values`, else of the rewards (float32 for integers). A JAX array counts
as a numpy array here.

In the equations V' is the value of the next observation, or 0 after a termination, and every sum
stops at the end of its run.
"""

from typing import Any, TypeAlias

from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.table import RunSource
from garage_batches.core.types import ArrayLike, ArrayT
from garage_batches.targets import estimators
from garage_batches.targets.backends import Backend
from garage_batches.targets.estimators import VTrace, discounted_sum
from garage_batches.targets.problems import from_batch
from garage_batches.targets.types import BatchArrayT, Factor, JaxArray, Numbers, ValuesT

Ordered: TypeAlias = RunSource[Any, Any, ArrayT] | SegmentBatch[Any, Any, ArrayT]


def returns_to_go(
    batch: Ordered[ArrayT], *, gamma: Factor, backend: Backend | None = None
) -> ArrayT:
    """The discounted sum of each run's remaining rewards, with no bootstrap.

        G[t] = r[t] + gamma * G[t+1]

    Sutton and Barto, "Reinforcement Learning: An Introduction", 2018, chapter 3.
    """
    result: ArrayT = discounted_sum(from_batch(batch), gamma, 1.0, backend)
    return result


def bootstrapped_returns(
    batch: Ordered[BatchArrayT],
    *,
    gamma: Factor,
    last_values: ValuesT | Numbers | JaxArray | None,
    timeout_values: ArrayLike | None = None,
    backend: Backend | None = None,
) -> ValuesT:
    """Returns that count the value of what follows a time-out or a cut.

        G[t] = r[t] + gamma * G[t+1], and r[t] + gamma * V'[t] at a run's last step

    Pardo et al., "Time Limits in Reinforcement Learning", 2018.
    """
    problem = from_batch(batch, last_values=last_values, timeout_values=timeout_values)
    result: ValuesT = discounted_sum(problem, gamma, 1.0, backend)
    return result


def td_errors(
    batch: Ordered[BatchArrayT],
    values: ValuesT | Numbers | JaxArray,
    *,
    gamma: Factor,
    last_values: ArrayLike | None = None,
    timeout_values: ArrayLike | None = None,
    backend: Backend | None = None,
) -> ValuesT:
    """One-step temporal-difference errors.

        delta[t] = r[t] + gamma * V'[t] - V[t]

    Sutton, "Learning to Predict by the Methods of Temporal Differences", 1988.
    """
    problem = from_batch(
        batch, values=values, last_values=last_values, timeout_values=timeout_values
    )
    result: ValuesT = discounted_sum(problem, gamma, 0.0, backend)
    return result


def gae(
    batch: Ordered[BatchArrayT],
    values: ValuesT | Numbers | JaxArray,
    *,
    gamma: Factor,
    gae_lambda: Factor,
    last_values: ArrayLike | None = None,
    timeout_values: ArrayLike | None = None,
    backend: Backend | None = None,
) -> ValuesT:
    """Generalised advantage estimates.

        A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lambda * A[t+1]

    Schulman et al., "High-Dimensional Continuous Control Using Generalized Advantage
    Estimation", 2016.
    """
    problem = from_batch(
        batch, values=values, last_values=last_values, timeout_values=timeout_values
    )
    result: ValuesT = discounted_sum(problem, gamma, gae_lambda, backend)
    return result


def lambda_returns(
    batch: Ordered[BatchArrayT],
    values: ValuesT | Numbers | JaxArray,
    *,
    gamma: Factor,
    td_lambda: Factor,
    last_values: ArrayLike | None = None,
    timeout_values: ArrayLike | None = None,
    backend: Backend | None = None,
) -> ValuesT:
    """TD(lambda) targets for a value function, which are `gae` plus the values.

        G[t] = r[t] + gamma * ((1 - lambda) * V'[t] + lambda * G[t+1])

    At a run's last step G[t+1] is V'[t]. Sutton and Barto, "Reinforcement Learning: An
    Introduction", 2018, chapter 12.
    """
    problem = from_batch(
        batch, values=values, last_values=last_values, timeout_values=timeout_values
    )
    result: ValuesT = estimators.lambda_returns(problem, gamma, td_lambda, backend)
    return result


def vtrace(
    batch: Ordered[BatchArrayT],
    values: ValuesT | Numbers | JaxArray,
    log_rhos: ArrayLike,
    *,
    gamma: Factor,
    last_values: ArrayLike | None = None,
    timeout_values: ArrayLike | None = None,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
    backend: Backend | None = None,
) -> VTrace[ValuesT]:
    """Off-policy value targets and advantages. `log_rhos` is log(target / behaviour) per action.

        rho[t] = min(rho_clip, exp(log_rhos[t])), and c[t] likewise with c_clip
        v[t] = V[t] + rho[t] * (r[t] + gamma * V'[t] - V[t]) + gamma * c[t] * (v[t+1] - V[t+1])
        A[t] = rho[t] * (r[t] + gamma * v[t+1] - V[t])

    At a run's last step v[t+1] is V'[t]. Espeholt et al., "IMPALA: Scalable Distributed Deep-RL
    with Importance Weighted Actor-Learner Architectures", 2018.
    """
    problem = from_batch(
        batch,
        values=values,
        last_values=last_values,
        timeout_values=timeout_values,
        log_rhos=log_rhos,
    )
    return estimators.vtrace(problem, log_rhos, gamma, rho_clip, c_clip, backend)
