"""Checking a user's own GAE against the reference."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from garage_batches.core.arrays import to_host
from garage_batches.testing import reference

Example = tuple[dict[str, Any], dict[str, float]]
"""The five arrays, in the order of the arguments, and the two factors."""

_FLAGS = ((False, False), (True, False), (False, True), (True, True))
_FACTORS = ((1.0, 1.0), (0.5, 1.0), (1.0, 0.5), (0.99, 0.95), (0.5, 0.0), (0.0, 0.5))
_LONG_LENGTHS = (5, 8, 17, 70, 300)


def check_advantage_estimator(fn: Callable[..., Any]) -> None:
    """Raise an AssertionError, showing the shortest example found, unless `fn` computes GAE.

    The call is `fn(rewards, values, next_values, terminated, truncated, gamma=, gae_lambda=)`,
    with fresh one-dimensional numpy arrays of finite float64 numbers and of bools. Within an
    episode `next_values[t]` is `values[t + 1]`. The result may be an array, a tensor or a list,
    and needs float32's precision. Every order of endings up to four steps is tried, shortest
    first, and then runs of up to 300 steps. The examples are the same on every call.
    """
    __tracebackhide__ = True
    for example in _examples():
        if _failure(fn, example):
            while shorter := next((e for e in _trimmed(example) if _failure(fn, e)), None):
                example = shorter
            raise _failure(fn, example) or AssertionError("The function's results vary by call.")


def _examples() -> Iterator[Example]:
    rng = np.random.default_rng(0)
    for length in (1, 2, 3, 4, *_LONG_LENGTHS):
        orders: list[Any] = [rng.random((length, 2)) < rate for rate in (0, 0.02, 0.2)]
        if length not in _LONG_LENGTHS:
            orders = list(itertools.product(_FLAGS, repeat=length))
        for plain, (gamma, gae_lambda), flags in itertools.product((True, False), _FACTORS, orders):
            terminated, truncated = np.array(flags).T
            # Rewards of 1, values of 0 and bootstraps of 10 can be followed in the head.
            numbers = np.outer([1, 0, 10], np.ones(length))
            rewards, values, next_values = (
                numbers if plain else rng.integers(-20, 21, (3, length)) / 4
            )
            next_values[:-1] = np.where((terminated | truncated)[:-1], next_values[:-1], values[1:])
            arrays = {"rewards": rewards, "values": values, "next_values": next_values}
            arrays |= {"terminated": terminated, "truncated": truncated}
            yield arrays, {"gamma": gamma, "gae_lambda": gae_lambda}


def _trimmed(example: Example) -> Iterator[Example]:
    arrays, factors = example
    for kept in (slice(1, None), slice(-1)) if len(arrays["rewards"]) > 1 else ():
        yield {name: x[kept] for name, x in arrays.items()}, factors


def _failure(fn: Callable[..., Any], example: Example) -> AssertionError | None:
    arrays, factors = example
    expected = reference.gae(**arrays, **factors)  # type: ignore[arg-type]
    cause = None
    try:
        got = to_host(fn(*(x.copy() for x in arrays.values()), **factors)).astype(np.float64)
    except Exception as error:
        cause, outcome = error, f"it raised {error!r}"
    else:
        scale = sum(np.abs(x).sum() for x in arrays.values())
        if got.shape != expected.shape:
            outcome = f"got      {got.tolist()}, of shape {got.shape} and not {expected.shape}"
        elif (wrong := ~(np.abs(got - expected) <= 2e-6 * scale)).any():
            outcome = f"got      {got.tolist()}, which is wrong at step {wrong.nonzero()[0][-1]}"
        else:
            return None
    steps = f"{len(expected)} step{'s' * (len(expected) > 1)}"
    lines = [f"{name} = {np.asarray(x).tolist()}" for name, x in (arrays | factors).items()]
    lines = [f"The advantages are wrong on this example of {steps}:", *lines]
    failure = AssertionError("\n  ".join([*lines, f"expected {expected.tolist()}", outcome]))
    failure.__cause__ = cause
    return failure
