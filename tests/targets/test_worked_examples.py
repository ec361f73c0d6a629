"""Figures worked by hand, or taken from lagom's tests, on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import garage_batches as gb
from tests.batches.test_segments import segment
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes

# Each entry is the estimator, gamma, lambda, and the three environments' rows.
LAGOM = [
    ("returns_to_go", 1, None, "15 14 12 9 5 / 6 5 3 9 5 / 1 14 12 9 5"),
    ("returns_to_go", 0.1, None, "1.2345 2.345 3.45 4.5 5 / 1.23 2.3 3 4.5 5 / 1 2.345 3.45 4.5 5"),
    ("bootstrapped_returns", 1, None, "25 24 22 19 15 / 6 5 3 29 25 / 1 14 12 9 5"),
    ("bootstrapped_returns", 0.1, None,
     "1.2346 2.346 3.46 4.6 6 / 1.23 2.3 3 4.7 7 / 1 2.345 3.45 4.5 5"),
    ("td_errors", 1, None, "2 3 4 5 10.9 / 2 3 0.5 5 20.5 / 0 3 4 5 0"),
    ("td_errors", 0.1, None, "1.01 1.11 1.21 1.31 1.9 / 0.65 0.75 0.5 0.95 2.5 / 0 0.3 0.4 0.5 0"),
    ("gae", 1, 0.5, "5.80625 7.6125 9.225 10.45 10.9 / 3.625 3.25 0.5 15.25 20.5 / 0 6.25 6.5 5 0"),
    ("gae", 0.1, 0.2,
     "1.03269478 1.1347393 1.23696 1.348 1.9 / 0.6652 0.76 0.5 1 2.5 / 0 0.3082 0.41 0.5 0"),
]  # fmt: skip


def lagom_segment():
    step_types = np.full((3, 5), MID)
    step_types[[1, 2, 2], [2, 0, 4]] = TERMINAL
    return gb.SegmentBatch(
        env_spec=SCALAR_SPEC,
        observations=np.zeros((3, 6)),
        final_observations=np.zeros(3),
        actions=np.zeros((3, 5), int),
        rewards=np.tile(np.arange(1, 6), (3, 1)),
        step_types=step_types,
    )


VALUES = np.float32([[0.1], [0.5], [1.0]]) + np.arange(5, dtype=np.float32)


@pytest.mark.parametrize(("name", "gamma", "gae_lambda", "rows"), LAGOM)
def test_lagom_figures(on_backend, name, gamma, gae_lambda, rows):
    options = {"gamma": gamma} | ({"gae_lambda": gae_lambda} if gae_lambda else {})
    if name != "returns_to_go":
        options["last_values"] = np.array([[10], [20], [30]])
    if name in ("td_errors", "gae"):
        options["values"] = VALUES[..., None]
    result = on_backend(getattr(gb, name), lagom_segment(), **options)
    assert_allclose(result, [np.array(row.split(), float) for row in rows.split("/")], atol=1e-5)
    assert result.dtype == np.float32


def test_lagom_callers_mix_a_numpy_segment_with_tensors(torch, device):
    values = torch.tensor(VALUES[..., None], device=device, requires_grad=True)
    last = torch.tensor([[10], [20], [30]], device=device)
    result = gb.gae(lagom_segment(), values, gamma=1, gae_lambda=0.5, last_values=last)
    assert (result.device, result.dtype, result.requires_grad) == (device, torch.float32, False)
    assert_allclose(result[2].tolist(), [0, 6.25, 6.5, 5, 0], atol=1e-5)


def test_gae_of_a_terminated_and_a_timed_out_episode(on_backend):
    values = np.full(7, 10.0)
    result = on_backend(
        gb.gae, two_episodes(), values, gamma=0.9, gae_lambda=1, last_values=values[:2]
    )
    assert_allclose(result, [-6.561, -7.29, -8.1, -9, 0, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("ending", "returns"), [(TIMEOUT, [4, 6]), (MID, [4, 6]), (TERMINAL, [1.5, 1])]
)
def test_only_termination_drops_the_last_value(on_backend, ending, returns):
    batch = runs([[0, 1, 2], [0, 1]], [ending, TERMINAL], [1, 1, 100])
    result = on_backend(gb.bootstrapped_returns, batch, gamma=0.5, last_values=np.array([10, 10]))
    assert result.tolist() == [*returns, 100]
    assert on_backend(gb.returns_to_go, batch, gamma=0.5).tolist() == [1.5, 1, 100]


@pytest.mark.parametrize(("flags", "advantage"), [((0, 1), 2), ((1, 0), -3), ((1, 1), -3)])
def test_one_step_with_each_ending(on_backend, flags, advantage):
    batch = runs([[0, 1]], [int(gb.StepType.from_flags(*flags, True))])
    arrays = [np.array([x]) for x in (1, 4, 10, *flags)]
    for gamma in (0.5, np.float32(0.5), np.array(0.5)):
        options = {"gamma": gamma, "gae_lambda": 0.9}
        assert on_backend(gb.gae, batch, arrays[1], last_values=arrays[2], **options) == [advantage]
        assert on_backend(gb.functional.gae, *arrays, **options) == [advantage]


def test_an_unused_last_value_may_be_nan(on_backend):
    batch, last = runs([[0, 1, 2], [0, 1]], [TERMINAL] * 2, [1, 1, 2]), np.array([0, np.nan])
    result = on_backend(gb.gae, batch, np.zeros(3), gamma=0.5, gae_lambda=1, last_values=last)
    assert result.tolist() == [1.5, 1, 2]


def test_integer_rewards_give_float_returns(on_backend):
    batch = runs([[0, 1, 2, 3]], [TERMINAL], [1, 1, 1])
    assert on_backend(gb.returns_to_go, batch, gamma=0.5).tolist() == [1.75, 1.5, 1]


def test_a_segment_with_time_outs_and_a_reset_call(on_backend):
    # Rewards are [1, 2 (time-out), reset, 3] and [4, 5 (termination), 6, 7 (time-out)].
    values = np.array([[1, 1, np.nan, 1], [2, 2, 2, 2]])
    options = {
        "gamma": 0.5,
        "last_values": np.array([10, np.nan]),
        "timeout_values": np.array([20, 30]),
    }
    returns = [[7, 12, 0, 8], [6.5, 5, 17, 22]]
    advantages = [[6, 11, 0, 7], [4.5, 3, 15, 20]]
    batch = segment()
    assert on_backend(gb.bootstrapped_returns, batch, **options).tolist() == returns
    assert on_backend(gb.lambda_returns, batch, values, td_lambda=1, **options).tolist() == returns
    assert on_backend(gb.gae, batch, values, gae_lambda=1, **options).tolist() == advantages
    assert on_backend(gb.vtrace, batch, values, 0 * values, **options).tolist() == [
        returns,
        advantages,
    ]
    assert on_backend(gb.returns_to_go, batch, gamma=0.5).tolist() == [
        [2, 2, 0, 3],
        [6.5, 5, 9.5, 7],
    ]


def test_vtrace_clips_each_ratio_on_its_own(on_backend):
    # TD errors are 1 and 4. With ratios 4 and 0.5, rho is 2 and 0.5, and c is 1.5 and 0.5.
    options = {"gamma": 0.5, "last_values": np.array([10]), "rho_clip": 2, "c_clip": 1.5}
    batch = runs([[0, 1, 2]], [TIMEOUT])
    result = on_backend(gb.vtrace, batch, np.array([1.0, 2.0]), np.log([4, 0.5]), **options)
    assert_allclose(result, [[1 + 2 + 0.5 * 1.5 * 2, 2 + 2], [2 * (1 + 0.5 * 4 - 1), 2]])
