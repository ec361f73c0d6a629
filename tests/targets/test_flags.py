"""A fraction is refused as a flag however the estimator runs, and 0 and 1 are taken."""

import numpy as np
import pytest

import garage_batches as gb

GOOD = np.float32([[0, 1, 0, 0]] * 2)
BAD = np.float32([[0, 1, 0, 0], [0.01] * 4])


def returns(terminated):
    ones, never = terminated * 0 + 1, terminated > 9
    return gb.functional.lambda_returns(
        ones, 10 * ones, 10 * ones, terminated, never, gamma=1.0, td_lambda=1.0
    )


def check(run, array, errors=Exception):
    assert run(array(GOOD)).tolist() == [[2, 1, 12, 11]] * 2
    with pytest.raises(errors, match=r"terminated .* a flag must be 0 or 1"):
        run(array(BAD)).tolist()


@pytest.mark.parametrize("how", ["", "jit", "vmap", "jit vmap", "vmap jit", "scan"])
def test_in_jax(how):
    jax, run = pytest.importorskip("jax"), returns
    for name in how.split():
        run = getattr(jax, name)(run) if name != "scan" else lambda x: jax.lax.map(returns, x)
    check(run, jax.numpy.asarray)


def test_in_jax_under_grad():
    jax = pytest.importorskip("jax")
    assert not jax.jit(jax.grad(lambda x: returns(x).sum()))(GOOD).any()


def test_bools_need_no_check_in_jax():
    jax = pytest.importorskip("jax")
    assert "callback" in str(jax.make_jaxpr(returns)(GOOD))
    assert "callback" not in str(jax.make_jaxpr(returns)(GOOD > 0))


def test_under_torch_vmap(torch):
    check(torch.vmap(returns), torch.tensor, gb.BatchError)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_torch_compile(torch, backend):
    check(torch.compile(returns, backend=backend, fullgraph=True), torch.tensor, RuntimeError)


@pytest.mark.slow
def test_under_torch_compile_and_vmap_together(torch):
    run = torch.compile(torch.vmap(returns), backend="eager")
    assert run(torch.tensor(GOOD > 0)).tolist() == [[2, 1, 12, 11]] * 2
    with pytest.raises(gb.BatchError, match="terminated must be bools"):
        run(torch.tensor(BAD))


@pytest.fixture
def stand_in(torch, device):
    if device.type == "cpu" or torch.cuda.is_initialized():
        pytest.skip("needs the stand-in, as a failed assertion ends a real CUDA context")
    return device


def test_a_gpu_checks_flags_and_overflow_by_itself(torch, stand_in):
    check(returns, lambda x: torch.tensor(x, device=stand_in), RuntimeError)
    rewards = torch.full((2,), 4e4, dtype=torch.float16, device=stand_in)
    with pytest.raises(RuntimeError, match="The result overflows float16"):
        gb.functional.returns_to_go(rewards, rewards < 0, rewards < 0, gamma=1, backend="torch")
