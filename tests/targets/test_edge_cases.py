"""The estimators against the reference at chosen places: defaults, tile edges and extremes."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import SCALAR_SPEC, two_episodes
from tests.targets.estimating import (
    as_arrays,
    assert_close,
    critic,
    each_backend,
    estimate,
    random_arrays,
)

FACTORS = {"gamma": 0.9, "gae_lambda": 0.8, "td_lambda": 0.7}
CLIPS = {"rho_clip": 1.5, "c_clip": 0.6}


@each_backend
def test_the_default_axis_and_clips_are_those_of_the_reference(backend):
    pytest.importorskip(backend)
    arguments = random_arrays(np.random.default_rng(0), (2, 3, 6), np.float64, 0.1) | FACTORS
    results = estimate(gb.functional, backend=backend, **arguments)
    assert_close(results, estimate(reference, **arguments), np.float64)


@pytest.fixture(params=[3, 10, 1000])
def small_tiles(request, monkeypatch):
    """Tiles of numba's so small that a few steps span many."""
    module = pytest.importorskip("garage_batches.targets.backends.numba", exc_type=ImportError)
    monkeypatch.setattr(module, "TILE", request.param)


@pytest.mark.parametrize("end_rate", [0, 0.1])
@pytest.mark.parametrize(("shape", "axis"), [((3, 23), 1), ((2, 7, 2), 1), ((5, 13), 0)])
def test_sums_carry_across_tiles(small_tiles, shape, axis, end_rate):
    arguments = random_arrays(np.random.default_rng(1), shape, np.float64, end_rate)
    arguments |= FACTORS | CLIPS | {"axis": axis}
    results = estimate(gb.functional, backend="numba", **arguments)
    assert_close(results, estimate(reference, **arguments), np.float64)


def random_segment(rng, envs=4, length=17):
    step_types = rng.choice([1, 2, 3], (envs, length), p=[0.8, 0.1, 0.1])
    return gb.SegmentBatch(
        env_spec=SCALAR_SPEC,
        observations=np.zeros((envs, length + 1)),
        actions=np.zeros((envs, length), int),
        rewards=rng.normal(size=(envs, length)),
        step_types=step_types,
        final_observations=np.zeros(np.count_nonzero(step_types > 1)),
    )


@pytest.mark.parametrize("factors", [FACTORS, FACTORS | CLIPS])
def test_a_batch_reads_its_next_values_across_tiles(small_tiles, factors):
    rng = np.random.default_rng(2)
    for batch in (segment := random_segment(rng), segment.to_trajectories()):
        arguments = critic(batch, rng)
        expected = estimate(reference, **as_arrays(batch, **arguments), **factors)
        results = estimate(gb, batch=batch, backend="numba", **arguments, **factors)
        assert_close(results, expected, np.float64)


@pytest.mark.parametrize("factor", ["gamma", "gae_lambda", "td_lambda", "rho_clip", "c_clip"])
def test_a_bad_factor_is_named(factor):
    rng = np.random.default_rng(3)
    batch, factors = random_segment(rng), FACTORS | {factor: -1}
    arguments = critic(batch, rng)
    with pytest.raises(ValueError, match=f"^{factor} must"):
        estimate(gb, batch=batch, **arguments, **factors)
    with pytest.raises(ValueError, match=f"^{factor} must"):
        estimate(gb.functional, **as_arrays(batch, **arguments), **factors)


@each_backend
@pytest.mark.parametrize("huge", [3e38, -3e38, 4e37, -4e37, np.nan])
def test_a_long_sum_that_overflows_stays_in_its_episode(backend, huge):
    pytest.importorskip(backend)
    rewards, ends = np.float32([1] * 3 + [huge] * 29), np.arange(32) == 2
    returns = gb.functional.returns_to_go(rewards, ends, ends, gamma=1, backend=backend)
    assert returns[:3].tolist() == [3, 2, 1]


@each_backend
@pytest.mark.parametrize("log_rho", [np.nan, 1000, 40])
@pytest.mark.parametrize("first", [1, 2, 3])
def test_wild_ratios_stay_in_their_episode_without_a_warning(backend, log_rho, first):
    pytest.importorskip(backend)
    steps = np.arange(16)
    zeros, ends = np.zeros(16, np.float32), steps == first - 1
    log_rhos = np.where(steps < first, 0, log_rho)
    targets, _ = gb.functional.vtrace(
        zeros + 1, zeros, zeros, ends, ends, log_rhos, gamma=1, c_clip=np.inf, backend=backend
    )
    assert targets[:first].tolist() == list(range(first, 0, -1))


def test_an_infinite_value_gives_no_warning():
    values = np.array([0, np.inf])
    returns = gb.functional.lambda_returns(
        [1, 1], values, [0, 0], [1, 1], [0, 0], gamma=0, td_lambda=0
    )
    assert returns[0] == 1


def test_the_two_clips_may_come_as_arrays(torch):
    zero, clips = torch.zeros(2), {"rho_clip": np.array(0.5), "c_clip": np.array(0.25)}
    targets, _ = gb.functional.vtrace(zero + 4, *[zero] * 5, gamma=1, **clips, backend="torch")
    assert targets.tolist() == [2.5, 2]


def test_an_array_form_takes_its_dtype_from_the_values():
    zero = np.zeros(1, np.float32)
    assert gb.functional.td_errors(zero, np.zeros(1), zero, [0], [0], gamma=1).dtype == np.float64


def test_every_tensor_must_be_on_one_device(torch):
    here, there = torch.zeros(1), torch.zeros(1, device="meta")
    batch = random_segment(np.random.default_rng(4), 1, 1)
    for name, call in [
        ("log_rhos", lambda: gb.functional.vtrace(*[here] * 5, there, gamma=1)),
        ("log_rhos", lambda: gb.vtrace(batch, here[None], there[None], gamma=1, last_values=here)),
        ("terminated", lambda: gb.functional.returns_to_go(here, there, here, gamma=1)),
        ("truncated", lambda: gb.functional.returns_to_go(here, here, there, gamma=1)),
        ("valids", lambda: gb.normalize_advantages(here, valids=there)),
    ]:
        with pytest.raises(ValueError, match=f"{name} on meta"):
            call()


@pytest.mark.parametrize(
    ("field", "text", "call"),
    [
        ("x", "real numbers", lambda: gb.normalize_advantages(["a"])),
        ("valids", "shape", lambda: gb.normalize_advantages([1], valids=[1, 1])),
        ("rewards", "real numbers", lambda: gb.functional.returns_to_go(["a"], [0], [0], gamma=1)),
        ("terminated", "is None", lambda: gb.functional.returns_to_go([1], None, [0], gamma=1)),
        (
            "truncated",
            "real numbers",
            lambda: gb.functional.returns_to_go([1], [0], np.array([1j]), gamma=1),
        ),
    ],
)
def test_a_bad_array_is_named(field, text, call):
    with pytest.raises(gb.BatchError, match=text) as caught:
        call()
    assert caught.value.field == field


def test_a_missing_bootstrap_is_named_with_its_row():
    def refusal(step_types, valids=None, **given):
        step_types = np.array([[1, 1, 2], step_types])
        batch = random_segment(np.random.default_rng(5), 2, 3).evolve(
            step_types=step_types,
            valids=valids and np.array([[1, 1, 1], valids], bool),
            final_observations=np.zeros(np.count_nonzero(step_types > 1)),
        )
        with pytest.raises(gb.BatchError) as caught:
            gb.td_errors(batch, np.zeros((2, 3)), gamma=1, **given)
        return caught.value.field, caught.value.row

    assert refusal([1, 3, 1], last_values=[0, 0]) == ("timeout_values", 1)
    assert refusal([2, 1, 1], valids=[1, 0, 1]) == ("last_values", 1)
    with pytest.raises(gb.BatchError, match="one for each of last_observations"):
        gb.bootstrapped_returns(two_episodes(), gamma=1, last_values=[0])


@each_backend
def test_a_td_error_does_not_depend_on_later_rewards(backend):
    pytest.importorskip(backend)
    assert gb.functional.td_errors([1, np.nan], *[[0, 0]] * 4, gamma=1, backend=backend)[0] == 1


def test_tensors_are_normalised_over_their_valid_entries(torch):
    x, valids = torch.tensor([[1.0, 9, 3]]), torch.tensor([[True, False, True]])
    assert gb.normalize_advantages(x, valids=valids).tolist() == [[-1, 0, 1]]


@each_backend
def test_an_advantage_is_finite_while_its_own_ratio_is_clipped(backend):
    pytest.importorskip(backend)
    arrays = [1, 2], *[[0, 0]] * 4, [1000, 0]
    _, advantages = gb.functional.vtrace(*arrays, gamma=1, c_clip=np.inf, backend=backend)
    assert advantages.tolist() == [3, 2]
