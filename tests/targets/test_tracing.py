"""The estimators on JAX arrays, and under the compilers and transforms of JAX and torch."""

import functools
import inspect
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import two_episodes
from tests.targets.estimating import assert_close, estimate, random_arrays

FACTORS = {"gamma": 0.9, "gae_lambda": 0.8, "td_lambda": 0.7, "rho_clip": 1.5, "c_clip": 0.6}
ARRAYS = random_arrays(np.random.default_rng(0), (3, 7), np.float32, 0.15)
# For `vmap`, which then meets rewards that are not batched beside arguments that are.
ONE_ROW_OF_REWARDS = ARRAYS | {"rewards": np.tile(ARRAYS["rewards"][0], (3, 1))}
VECTORS = random_arrays(np.random.default_rng(0), (3, 7, 2), np.float32, 0.15) | {
    name: ARRAYS[name] for name in ("terminated", "truncated", "log_rhos")
}
VECTORS["next_values"] = np.nan_to_num(VECTORS["next_values"])
PER_STEP = {
    name: np.random.default_rng(1).random(shape, np.float32)
    for name, shape in {"gamma": (3, 7, 1), "gae_lambda": 2, "td_lambda": (3, 7, 2)}.items()
}


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def everything(arrays, factors=FACTORS):
    return estimate(gb.functional, **arrays, **factors)


def assert_like_the_reference(results, arrays=ARRAYS, **changes):
    expected = estimate(reference, **arrays, **FACTORS | changes)
    assert_close({name: np.asarray(x) for name, x in results.items()}, expected, np.float32)


@pytest.mark.parametrize("changes", [{}, {"axis": 0}, {"backend": "numpy"}])
def test_jax_arrays_give_jax_arrays(jax, changes):
    results = everything(jax.tree.map(jax.numpy.asarray, ARRAYS), FACTORS | changes)
    assert all(isinstance(x, jax.Array) for x in results.values())
    assert_like_the_reference(results, **changes)


def test_jax_jit_may_trace_the_factors_too(jax):
    compiled = jax.jit(everything)
    assert_like_the_reference(compiled(ARRAYS, FACTORS))
    arrays = ARRAYS | {"next_values": ARRAYS["next_values"] * np.nan}
    assert_like_the_reference(compiled(arrays, FACTORS | {"gamma": 0.0}), arrays, gamma=0)


def test_jax_traces_vector_rewards_and_factors_for_each_step(jax):
    results = jax.jit(everything)(VECTORS, FACTORS | PER_STEP)
    assert_like_the_reference(results, VECTORS, **PER_STEP)


def test_a_traced_jax_factor_outside_0_to_1_is_refused(jax):
    returns = jax.jit(gb.functional.returns_to_go)
    with pytest.raises(Exception, match=r"gamma must be in \[0, 1\]"):
        returns(*np.zeros((3, 2)), gamma=np.array([1, 1.5])).block_until_ready()


@pytest.mark.real_device
def test_torch_compiles_vector_rewards_and_factors_for_each_step(torch, device):
    names = ("rewards", "values", "next_values", "terminated", "truncated", "log_rhos")
    factors = {name: PER_STEP[name] for name in ("gamma", "td_lambda")}
    compiled = torch.compile(gb.functional.retrace, backend="eager", fullgraph=True)
    result = compiled(
        *[torch.tensor(VECTORS[name], device=device) for name in names],
        **{name: torch.tensor(x, device=device) for name, x in factors.items()},
    )
    assert_allclose(result.cpu(), reference.retrace(*map(VECTORS.get, names), **factors), atol=1e-5)


def test_large_jax_ratios_that_the_discount_cancels_do_not_overflow(jax):
    ones, zeros = jax.numpy.ones(256), np.zeros(256)
    arrays = ones, 0 * ones, zeros, zeros, zeros, zeros + np.log(2)
    targets, _ = gb.functional.vtrace(*arrays, gamma=0.5, c_clip=2)
    assert_allclose(targets, np.arange(256, 0, -1), rtol=1e-4)


def test_jax_vmap_over_rows_with_numpy_constants(jax):
    rows = {name: x for name, x in ARRAYS.items() if name != "rewards"}
    mapped = jax.vmap(lambda row: everything(row | {"rewards": ARRAYS["rewards"][0]}))
    assert_like_the_reference(jax.jit(mapped)(rows), ONE_ROW_OF_REWARDS)


def test_jax_results_have_no_gradient(jax):
    def total(floats, factors):
        return sum(x.sum() for x in everything(ARRAYS | floats, factors).values())

    floats = {name: ARRAYS[name] for name in ("rewards", "values", "next_values", "log_rhos")}
    gradients = jax.jit(jax.grad(total, (0, 1)))(floats, FACTORS)
    assert not any(x.any() for x in jax.tree.leaves(gradients))


def test_a_traced_array_beside_numpy_values_gives_a_jax_array(jax):
    def errors(rewards):
        return gb.functional.td_errors(rewards, np.ones(2), [0, 0], [0, 0], [0, 0], gamma=1)

    assert jax.jit(errors)(np.float32([3, 4])).tolist() == [2, 3]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_a_long_jax_sum_stays_accurate(jax, traced):
    gamma = float(np.float32(0.99999)) if traced else 0.99999
    rewards, flags = jax.numpy.full((32_768, 2), 0.1), np.zeros((32_768, 2), bool)
    given = functools.partial(gb.functional.returns_to_go, rewards, flags, flags, axis=0)
    returns = (jax.jit(given) if traced else given)(gamma=gamma)
    assert_allclose(returns[0], 0.1 * (1 - gamma**32_768) / (1 - gamma), rtol=3e-6)


def test_jax_takes_traced_integers_and_tensors_but_not_complex_numbers(jax, torch):
    def errors_of(rewards):
        flags = torch.zeros(2, requires_grad=True)
        return gb.functional.td_errors(rewards, rewards, flags, flags, flags, gamma=1)

    errors = jax.jit(errors_of)(np.array([3, 4]))
    assert (errors.dtype, errors.tolist()) == (np.float32, [0, 0])
    with pytest.raises(gb.BatchError, match="real numbers"):
        errors_of(jax.numpy.ones(2, "complex64"))


def test_jax_bfloat16_is_summed_in_float32(jax):
    ones, flags = jax.numpy.ones(512, "bfloat16"), np.zeros(512, bool)
    returns = jax.jit(functools.partial(gb.functional.returns_to_go, gamma=1))(ones, flags, flags)
    assert (returns.dtype, returns[0]) == (ones.dtype, 512)


def test_a_batch_gives_numpy_for_jax_values_so_that_it_can_hold_the_result(jax):
    batch, ones = two_episodes(), jax.numpy.ones(7)
    advantages = gb.gae(batch, ones, last_values=ones[:2], gamma=1, gae_lambda=1)
    assert batch.with_agent_infos(a=advantages).agent_infos["a"].tolist() == [3, 2, 1, 0, 3, 2, 1]


def test_jax_advantages_are_normalised(jax):
    x, valids = jax.numpy.array([1, np.nan, 3]), np.array([True, False, True])
    assert jax.jit(gb.normalize_advantages)(x, valids=valids).tolist() == [-1, 0, 1]
    with pytest.raises(ValueError, match="NaN"):
        gb.normalize_advantages(x)


def test_jax_is_not_imported_for_other_arrays():
    call = "gb.functional.returns_to_go([1], [0], [0], gamma=1, backend='numpy')"
    script = f"import sys, garage_batches as gb; {call}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.real_device
@pytest.mark.parametrize("backend", [None, "torch"])
def test_torch_vmap_over_rows(torch, device, backend):
    rows = {name: torch.tensor(x, device=device) for name, x in ARRAYS.items()}
    rewards = rows.pop("rewards")[0]
    rows["values"].requires_grad_()
    rows["terminated"] = rows["terminated"].float()
    results = torch.vmap(lambda row: everything(row | {"rewards": rewards, "backend": backend}))(
        rows
    )
    assert not any(x.requires_grad for x in results.values())
    assert_like_the_reference({name: x.cpu() for name, x in results.items()}, ONE_ROW_OF_REWARDS)


@pytest.mark.real_device
@pytest.mark.parametrize("name", ["gae", "lambda_returns", "vtrace"])
def test_torch_compile_traces_an_estimator_whole(torch, device, name):
    estimator = getattr(gb.functional, name)
    compiled = torch.compile(estimator, backend="eager", fullgraph=True)
    floats = {"terminated": ARRAYS["terminated"].astype(np.float32)}
    for gamma in (0.9, 0.999) if name == "gae" else (0.9,):
        arguments = ARRAYS | floats | FACTORS | {"gamma": gamma}
        arguments = {
            k: x for k, x in arguments.items() if k in inspect.signature(estimator).parameters
        }
        tensors = {k: torch.tensor(x, device=device) for k, x in arguments.items() if k in ARRAYS}
        result = compiled(**arguments | tensors)
        result = torch.stack(result) if name == "vtrace" else result
        assert_allclose(result.cpu(), getattr(reference, name)(**arguments), atol=1e-5)


@pytest.mark.real_device
def test_torch_compile_takes_a_batch_form(torch, device):
    batch = two_episodes().to(device)

    def advantages(values):
        return gb.gae(batch, values, last_values=values[:2], gamma=1, gae_lambda=1)

    for function in (torch.compile(advantages, backend="eager"), advantages):
        assert function(torch.ones(7, device=device)).tolist() == [3, 2, 1, 0, 3, 2, 1]
