"""Flags, long sums, NaNs and narrow dtypes: where numbers could go wrong without a word."""

import inspect
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import MID, TERMINAL, runs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
FLOATS = ("rewards", "values", "next_values", "log_rhos")


def taken_by(estimator, **arguments):
    arguments["q_values"] = arguments["values"]
    return {k: x for k, x in arguments.items() if k in inspect.signature(estimator).parameters}


def constant(shape, dtype=np.float32, **numbers):
    """Arguments for any estimator, with no endings. Each array holds one number, by default 0."""
    arrays = {name: np.full(shape, numbers.pop(name, 0), dtype) for name in FLOATS}
    arrays |= {name: np.zeros(shape, bool) for name in ("terminated", "truncated")}
    return arrays | {"gamma": 1.0, "gae_lambda": 1.0, "td_lambda": 1.0} | numbers


@pytest.mark.parametrize("name", gb.functional.__all__)
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_a_flag_between_0_and_1_is_refused(name, flag, library):
    flags = pytest.importorskip(library).asarray(np.float32([[0, 1, 0], [1, 0, 0.01]]))
    for estimator in (getattr(gb.functional, name), getattr(reference, name)):
        with pytest.raises(gb.BatchError, match=rf"{flag} is 0\.0\d+ at index \[1, 2\]") as caught:
            estimator(**taken_by(estimator, **constant((2, 3)) | {flag: flags}))
        assert (caught.value.field, caught.value.row) == (flag, 1)


def test_a_flag_of_nan_is_refused_and_any_whole_number_but_0_is_true():
    with pytest.raises(gb.BatchError, match="terminated is nan"):
        gb.functional.returns_to_go([1], [np.nan], [0], gamma=1)
    with pytest.raises(gb.BatchError, match=r"valids is 0\.5"):
        gb.normalize_advantages(1, valids=0.5)
    returns = gb.functional.returns_to_go([1] * 4, [2.0, 0, 0, 0], [0, -1.0, 0, 0], gamma=1)
    assert returns.tolist() == [1, 1, 2, 1]


@pytest.mark.parametrize("name", sorted({*gb.functional.__all__} - {"td_errors"}))
@pytest.mark.parametrize("gamma", [1.0, 0.99999])
@pytest.mark.parametrize("axis", [0, 1])
def test_long_float32_sums_stay_accurate(on_backend, name, gamma, axis):
    length = 500_000
    if on_backend.name == "triton" and os.environ.get("TRITON_INTERPRET"):
        if name not in ("gae", "vtrace") or gamma == 1:
            pytest.skip("the interpreter is slow, and the others take the same path")
        length = 200
    estimator = getattr(gb.functional, name)
    arguments = constant((2, length) if axis else (length, 2), rewards=0.1, gamma=gamma, axis=axis)
    result = on_backend(estimator, **taken_by(estimator, **arguments))
    total = 0.1 * (length if gamma == 1 else (1 - gamma**length) / (1 - gamma))
    assert result.dtype == np.float32
    assert_allclose(result.take(0, axis - 2), total, rtol=4e-7 if length == 200 else 3e-6)


@pytest.mark.parametrize("backend", ["numpy", "traced"])
def test_a_discount_near_1_is_not_rounded_to_float32(torch, backend):
    def returns(rewards, backend=None):
        return gb.functional.returns_to_go(rewards, flags, flags, gamma=0.9999, backend=backend)

    rewards, flags = torch.ones(1, 20_000), torch.zeros(20_000, dtype=torch.bool)
    first = torch.vmap(returns)(rewards)[0] if backend == "traced" else returns(rewards[0], backend)
    assert_allclose(first[0], (1 - 0.9999**20_000) / 0.0001, rtol=2e-6)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_lambda_return_does_not_read_its_own_value(on_backend, axis, bad):
    arguments = constant((3, 3), rewards=1, values=2, next_values=2, gamma=0.5, td_lambda=0.5)
    np.moveaxis(arguments["values"], axis, 0)[0] = bad
    estimator = gb.functional.lambda_returns
    returns = on_backend(estimator, **taken_by(estimator, **arguments), axis=axis)
    assert (returns == 2).all()  # 1 + 0.5 * 2 at every step


@pytest.mark.parametrize(
    ("td_lambda", "expected"),
    [(0.5, [np.nan, 3.5, 2, 5]), (1, [4, 3, 2, 5]), (0, [np.nan, 4, 2, 5])],
)
def test_which_lambda_returns_of_a_batch_a_nan_value_reaches(on_backend, td_lambda, expected):
    batch = runs([[0] * 4, [0] * 2], [MID, TERMINAL], [1, 1, 1, 5])
    values, last = np.array([np.nan, np.nan, 3, np.nan]), np.array([1, np.nan])
    returns = on_backend(
        gb.lambda_returns, batch, values, gamma=1, td_lambda=td_lambda, last_values=last
    )
    assert_allclose(returns, expected)


# For a NaN at step 2 of 4, the steps that it spoils. V-trace has targets, then advantages.
SPOILED = [
    ("returns_to_go", {}, "rewards", "012"),
    ("returns_to_go", {"gamma": 0}, "rewards", "2"),
    ("bootstrapped_returns", {}, "next_values", ""),
    ("td_errors", {}, "values", "2"),
    ("td_errors", {}, "next_values", "2"),
    ("td_errors", {"gamma": 0}, "next_values", ""),
    ("gae", {}, "values", "012"),
    ("gae", {"gae_lambda": 0}, "values", "2"),
    ("gae", {"gamma": 0}, "next_values", ""),
    ("lambda_returns", {}, "values", "01"),
    ("lambda_returns", {}, "next_values", "012"),
    ("lambda_returns", {"td_lambda": 0}, "values", ""),
    ("lambda_returns", {"gamma": 0}, "values", ""),
    ("gae", {"gamma": np.array([[1, 0, 1, 1]] * 2)}, "rewards", "2"),
    ("gae", {"gamma": np.array([[1, 1, 0, 1]] * 2)}, "next_values", ""),
    ("gae", {"gae_lambda": np.array([[0, 1, 1, 1]] * 2)}, "rewards", "12"),
    ("lambda_returns", {"td_lambda": np.array([[1, 0, 1, 1]] * 2)}, "values", ""),
    ("retrace", {}, "log_rhos", "01"),
    ("retrace", {"td_lambda": 0}, "log_rhos", ""),
    ("retrace", {"gamma": np.array([[1, 0, 1, 1]] * 2)}, "log_rhos", ""),
    ("retrace", {"log_rhos": np.array([[0, 0, -np.inf, 0]] * 2)}, "rewards", "2"),
    ("vtrace", {"gamma": np.array([[1, 0, 1, 1]] * 2)}, "rewards", "2 2"),
    ("vtrace", {}, "log_rhos", "012 012"),
    ("vtrace", {"gamma": 0}, "rewards", "2 2"),
    ("vtrace", {"c_clip": 0}, "rewards", "2 12"),
    ("vtrace", {"rho_clip": 0}, "rewards", " "),
    ("vtrace", {"log_rhos": np.array([[0, -np.inf, 0, 0]] * 2)}, "rewards", "2 2"),
]


@pytest.mark.parametrize(("name", "changes", "key", "spoiled"), SPOILED, ids=range(len(SPOILED)))
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_spoils_only_what_depends_on_it(on_backend, name, changes, key, spoiled, axis):
    arguments = constant((2, 4), np.float64, rewards=1, values=2, next_values=3) | changes
    arguments[key][:, 2] = np.nan
    if axis == 0:
        arguments = {k: x.T if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    arguments = taken_by(getattr(reference, name), **arguments, axis=axis)
    result = on_backend(getattr(gb.functional, name), **arguments)
    rows = np.isnan(result).take(0, -1 - axis).reshape(-1, 4)
    assert " ".join("".join(map(str, row.nonzero()[0])) for row in rows) == spoiled
    assert_allclose(result, getattr(reference, name)(**arguments))


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_a_result_too_large_for_float16_is_refused(library):
    rewards = pytest.importorskip(library).asarray(np.float16([40_000, 40_000]))
    with pytest.raises(gb.BatchError, match=r"The result holds 80000\.0, .* infinite in float16"):
        gb.functional.returns_to_go(rewards, [0, 0], [0, 0], gamma=1)
    assert gb.functional.returns_to_go(rewards * np.inf, [0, 0], [0, 0], gamma=1)[0] == np.inf


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_input_too_large_for_float32_is_refused(library):
    xp = pytest.importorskip(library)
    rewards, zeros = xp.asarray(np.array([1, 1e300])), xp.asarray(np.zeros(2, np.float32))
    with pytest.raises(gb.BatchError, match=r"rewards holds 1e\+300, .* infinite in float32"):
        gb.functional.td_errors(rewards, *[zeros] * 4, gamma=1)


def test_a_reward_of_a_batch_too_large_for_the_values_is_refused():
    with pytest.raises(gb.BatchError, match=r"^rewards holds 1e\+300"):
        gb.td_errors(runs([[0, 0]], [TERMINAL], [1e300]), np.float32([0]), gamma=1)


def test_large_ratios_that_the_discount_cancels_do_not_overflow(on_backend):
    arguments = constant(300, rewards=1, log_rhos=np.log(2), gamma=0.5, c_clip=2)
    targets, _ = on_backend(gb.functional.vtrace, **taken_by(reference.vtrace, **arguments))
    assert_allclose(targets, np.arange(300, 0, -1), rtol=1e-4)


def test_a_batch_with_a_gamma_of_0_reads_no_later_value(on_backend):
    batch, values = runs([[0] * 3], [MID], [1, 5]), np.array([2, np.nan])
    errors = on_backend(gb.td_errors, batch, values, gamma=0, last_values=[np.nan])
    assert_allclose(errors, [-1, np.nan])


def test_a_clip_beyond_float32_clips_nothing(on_backend):
    arguments = constant(1, rewards=1, log_rhos=np.log(4), rho_clip=1e300, c_clip=1e300)
    assert_allclose(on_backend(gb.functional.vtrace, **taken_by(reference.vtrace, **arguments)), 4)


def test_masked_entries_are_refused():
    def returns(mask):
        return gb.functional.returns_to_go(np.ma.array([1, 2], mask=mask), [0, 0], [0, 0], gamma=1)

    assert returns([0, 0]).tolist() == [3, 2]
    with pytest.raises(gb.BatchError, match="rewards has masked entries") as caught:
        returns([0, 1])
    assert caught.value.field == "rewards"
