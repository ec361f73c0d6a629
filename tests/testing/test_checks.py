"""`check_advantage_estimator` and `assert_batches_equal`."""

import functools
import subprocess
import sys

import numpy as np
import pytest

from garage_batches.testing import assert_batches_equal, check_advantage_estimator
from tests.builders import two_episodes


def masked(rewards, values, next_values, dead, stops, gamma, gae_lambda, dtype=np.float64):
    """GAE as most people write it: one-dimensional, and masking by multiplication."""
    rewards, values, next_values = (x.astype(dtype) for x in (rewards, values, next_values))
    advantages, carry = np.zeros_like(rewards), dtype(0)
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * next_values[t] * (1 - dead[t]) - values[t]
        carry = advantages[t] = dtype(delta + gamma * gae_lambda * (1 - stops[t]) * carry)
    return advantages


def right(r, v, after, terminated, truncated, *, gamma, gae_lambda, dtype=np.float64):
    return masked(r, v, after, terminated, terminated | truncated, gamma, gae_lambda, dtype)


def in_place_from_shifted_values(r, v, after, terminated, truncated, **factors):
    after[:-1] = np.where(truncated[:-1], after[:-1], v[1:])
    r[:] = right(r, v, after, terminated, truncated, **factors)
    v[:] = 0
    return r.tolist()


@pytest.mark.parametrize(
    "fn", [right, functools.partial(right, dtype=np.float32), in_place_from_shifted_values]
)
def test_right_implementations_pass(fn):
    check_advantage_estimator(fn)


def test_a_result_may_be_a_tensor_with_a_gradient(torch, device):
    def fn(*arrays, **factors):
        return torch.tensor(right(*arrays, **factors), device=device, requires_grad=True).float()

    check_advantage_estimator(fn)


@pytest.mark.parametrize(
    ("masks", "steps"),
    [
        pytest.param(lambda dead, cut: (dead | cut, dead | cut), 1, id="time-out as termination"),
        pytest.param(lambda dead, cut: (dead, dead), 2, id="sum across a time-out"),
        pytest.param(lambda dead, cut: (dead, cut), 2, id="sum across a termination"),
        pytest.param(lambda dead, cut: (dead & False, dead | cut), 1, id="bootstrap past death"),
        pytest.param(lambda dead, cut: (dead & ~cut, dead | cut), 1, id="time-out beats death"),
        pytest.param(
            lambda dead, cut: (dead, dead | cut | (np.arange(len(cut)) == 31)), 33, id="chunks"
        ),
    ],
)
def test_faults_are_caught_with_the_shortest_example(masks, steps):
    def fn(r, v, after, terminated, truncated, **factors):
        return masked(r, v, after, *masks(terminated, truncated), **factors)

    with pytest.raises(AssertionError, match=f"example of {steps} step"):
        check_advantage_estimator(fn)


def test_the_failure_shows_the_whole_example():
    with pytest.raises(AssertionError) as caught:
        check_advantage_estimator(
            lambda r, v, n, dead, cut, **f: right(r, v, n, dead | cut, cut, **f)
        )
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "rewards = [1.0]",
        "values = [0.0]",
        "next_values = [10.0]",
        "terminated = [False]",
        "truncated = [True]",
        "gamma = 1.0",
        "gae_lambda = 1.0",
        "expected [11.0]",
        "got      [1.0], which is wrong at step 0",
    ]


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda *arrays, **factors: right(*arrays, **factors)[:, None], "of shape"),
        (lambda *arrays, **factors: right(*arrays, **factors) * np.nan, "nan"),
        (lambda *arrays, **factors: right(*arrays, **factors) * 1.001, "wrong at step"),
        (lambda *arrays, gamma, gae_lambda: right(*arrays, gamma=gamma, gae_lambda=1), "0.5"),
        (lambda *arrays, **factors: arrays[0][1], "raised IndexError"),
    ],
)
def test_other_wrong_results_fail(fn, text):
    with pytest.raises(AssertionError, match=text):
        check_advantage_estimator(fn)


def with_cost(cost):
    return two_episodes(env_infos={"stats": {"cost": np.array(cost)}})


def test_a_difference_is_named_by_field_path_and_row():
    with pytest.raises(AssertionError, match=r"env_infos\['stats'\]\['cost'\] differs at row 4"):
        assert_batches_equal(with_cost([0, 0, 0, 0, 1, 1, 0]), with_cost([0] * 7))
    with pytest.raises(AssertionError, match="EpisodeBatch and TrajectoryBatch"):
        assert_batches_equal(two_episodes(), two_episodes().to_trajectories())
    with pytest.raises(AssertionError, match="Expected a batch"):
        assert_batches_equal({}, {})


def test_tolerances_apply_to_floats_alone():
    near, exact = (with_cost([x, np.nan, np.inf, 0, 0, 0, 0]) for x in (100.5, 100))
    assert_batches_equal(near, exact, atol=0.5)
    assert_batches_equal(near, exact, rtol=0.01)
    for tolerances in ({}, {"atol": 0.01}, {"rtol": 0.001}):
        with pytest.raises(AssertionError, match=r"row 0: 100\.5 and 100\.0"):
            assert_batches_equal(near, exact, **tolerances)
    with pytest.raises(AssertionError):
        assert_batches_equal(with_cost([1] * 7), with_cost([0] * 7), atol=5)


def test_only_the_strategies_need_hypothesis():
    code = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from garage_batches import testing\n"
        "testing.check_advantage_estimator(testing.reference.gae); print('checked')\n"
        "from garage_batches import strategies"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "checked\n"
    assert "'hypothesis' extra" in result.stderr
