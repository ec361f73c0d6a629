"""Vector rewards, ensembles of values, and gamma and lambda for each step."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.testing import reference
from tests.builders import two_episodes
from tests.laws.model import half_as_many
from tests.marks import slow
from tests.targets.estimating import as_arrays, assert_close, critic, estimate
from tests.targets.test_backends import ESTIMATORS, FLAGS, block_size, compare, rollout

FACTORS = ("gamma", "gae_lambda", "td_lambda")
NO_ENDS = np.zeros(3, bool), np.zeros(3, bool)


def estimators(quick):
    """Each is compiled apart for each layout, so only the `quick` ones run every time."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in ESTIMATORS]


def vectors(steps, rewards, ensemble=(), ends=0.1):
    data = rollout(steps + rewards + ensemble) | {"rewards": rollout(steps + rewards)["values"] * 2}
    return data | {name: rollout(steps, ends)[name] for name in (*FLAGS, "log_rhos")}


def fractions(shape):
    """Each factor, with some exact zeros and ones."""
    draws = np.random.default_rng(1).uniform(-0.1, 1.5, (3, *shape)).clip(0, 1)
    return dict(zip(FACTORS, draws, strict=True))


def test_discounts_for_each_step_by_hand(on_backend):
    gamma = np.array([0.5, 0.25, 1])
    returns = on_backend(gb.functional.returns_to_go, np.array([1.0, 2, 8]), *NO_ENDS, gamma=gamma)
    assert returns.tolist() == [1 + 0.5 * 4, 2 + 0.25 * 8, 8]


def test_a_discount_for_each_component_by_hand(on_backend):
    arrays = np.ones((3, 2)), *NO_ENDS
    returns = on_backend(gb.functional.returns_to_go, *arrays, gamma=[1, 0.5], axis=0)
    assert returns.tolist() == [[3, 1.75], [2, 1.5], [1, 1]]


def test_retrace_by_hand(on_backend):
    rewards, q_values, next_values = np.array([[1.0, 2, 3], [9, 4, 1], [2, 6, 10]])
    log_rhos = np.log([100, 0.5, 4])
    arrays = rewards, q_values, next_values, *NO_ENDS, log_rhos
    last = 3 + 0.5 * 10
    middle = 2 + 0.5 * (6 + 0.5 * 1 * (last - 1))
    expected = [1 + 0.5 * (2 + 0.5 * 0.5 * (middle - 4)), middle, last]
    assert_allclose(on_backend(gb.functional.retrace, *arrays, gamma=0.5, td_lambda=0.5), expected)
    assert_allclose(reference.retrace(*arrays, gamma=0.5, td_lambda=0.5), expected)


@pytest.mark.parametrize("name", estimators(quick=["retrace", "vtrace"]))
@pytest.mark.parametrize(
    ("steps", "axis", "rewards", "ensemble"),
    [((3, 13), -1, (), ()), ((3, 13), -1, (3,), ()), ((7, 2), 0, (2,), (2,))],
)
def test_every_estimator_with_factors_for_each_entry(
    on_backend, name, steps, axis, rewards, ensemble
):
    shape = steps + rewards + (() if name == "returns_to_go" else ensemble)
    compare(on_backend, name, vectors(steps, rewards, ensemble), axis, **fractions(shape))


@pytest.mark.parametrize("width", [1, 3, *slow(17)])
def test_long_rows_that_straddle_blocks(on_backend, width):
    steps = (2, max(block_size(on_backend) // 3 // width, 150) + 3)
    data = vectors(steps, (width,), ends=0.01)
    compare(on_backend, "gae", data, **{k: x**0.01 for k, x in fractions((*steps, width)).items()})


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("width", [3, *slow(1, 2, *range(4, 18))])
def test_each_width_in_numba_keeps_a_nan_within_its_episode_and_component(width, varies):
    pytest.importorskip("numba")
    steps = (2, 20_011 // width)
    data, rng = vectors(steps, (width,), ends=0.01), np.random.default_rng(2)
    data["rewards"][rng.random(data["rewards"].shape) < 0.002] = np.nan
    gamma = 0.99 * (rng.random((*steps, width)) > 0.01) if varies else 0.99
    arrays = data["rewards"], *map(data.get, FLAGS)
    expected = reference.returns_to_go(*arrays, gamma=gamma)
    assert 0.01 < np.isnan(expected).mean() < 0.5
    returns = gb.functional.returns_to_go(*arrays, gamma=gamma, axis=1, backend="numba")
    assert_allclose(returns, expected, atol=1e-9)


@pytest.mark.parametrize("name", estimators(quick=["gae"]))
def test_each_component_is_the_scalar_result(on_backend, name):
    names, options = ESTIMATORS[name]
    data, estimator = vectors((2, 11), (3,)), getattr(gb.functional, name)
    whole = on_backend(estimator, *map(data.get, names), gamma=0.9, **options)
    for k in range(3):
        alone = [data[key][..., k] if data[key].ndim == 3 else data[key] for key in names]
        assert_allclose(whole[..., k], on_backend(estimator, *alone, gamma=0.9, **options))


def test_torchrl_agrees_on_vectors_with_factors_for_each_step(on_backend, torch):
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    data, factors = vectors((3, 9), (2,), ends=0.2), fractions((3, 9, 2))
    tensors = {name: torch.tensor(x) for name, x in (data | factors).items()}
    terminated, truncated = (tensors[name][..., None].expand(3, 9, 2) for name in FLAGS)
    expected = peer.td_lambda_return_estimate(
        *map(tensors.get, ("gamma", "td_lambda", "next_values", "rewards")),
        terminated | truncated,
        terminated,
        rolling_gamma=True,
    )
    # TorchRL's lambda return takes V[t+1] from the next values.
    data["values"] = np.roll(data["next_values"], 1, 1)
    arrays = map(data.get, ESTIMATORS["lambda_returns"][0])
    del factors["gae_lambda"]
    assert_allclose(on_backend(gb.functional.lambda_returns, *arrays, **factors), expected)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@half_as_many
@given(
    batch=st.one_of(
        batches(reward_shapes=gbst.reward_shapes(), infos=False, max_reward=10, max_length=6)
        for batches in (gbst.segment_batches, gbst.trajectory_batches)
    ),
    ensemble=st.sampled_from([(), (2,)]),
)
def test_batch_forms_agree_with_the_reference(backend, batch, ensemble):
    pytest.importorskip(backend)
    arguments = critic(batch, np.random.default_rng(0), ensemble=ensemble)
    factors = fractions(arguments["values"].shape) | ({"gamma": 0.9} if ensemble else {})
    expected = estimate(reference, **as_arrays(batch, **arguments), **factors)
    if isinstance(batch, gb.SegmentBatch):
        for x in expected.values():
            x[~batch.valids] = 0
    results = estimate(gb, batch=batch, backend=backend, **arguments, **factors)
    assert_close(results, expected, np.float64)


def test_a_segment_with_reset_slots_and_an_ensemble(on_backend):
    gym = pytest.importorskip("gymnasium")
    envs = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=9)
    segment = gb.Collector(envs, lambda _: np.array([0, 1]), seed=0).segment(24)
    assert not segment.valids.all() and segment.timeouts.any()
    arguments = critic(segment, np.random.default_rng(0), ensemble=(3,))
    gamma = fractions((2, 24, 1))["gamma"]
    expected = reference.vtrace(**as_arrays(segment, **arguments), gamma=gamma)
    result = on_backend(gb.vtrace, segment, **arguments, gamma=gamma)
    assert_allclose(result, np.where(segment.valids[..., None], expected, 0), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("wrong", [-0.5, 1.5, np.nan])
@pytest.mark.parametrize("name", ["gamma", "gae_lambda"])
def test_a_factor_outside_0_to_1_is_refused_with_its_place(name, wrong, dtype):
    factors = {"gamma": 1, "gae_lambda": 1, name: np.array([-0.0, 1, wrong], dtype)}
    with pytest.raises(gb.BatchError, match=rf"{name} is {wrong} at index \[2\]"):
        gb.functional.gae(*np.ones((3, 3)), *NO_ENDS, **factors)


@pytest.mark.real_device
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_asserts_that_factors_are_fractions(device, backend):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    script = f"""
import torch, garage_batches as gb
x = torch.ones(5, device="cuda")
for gamma in (x, 2 * x):
    print(gb.functional.returns_to_go(x, x < 0, x < 0, gamma=gamma, backend="{backend}")[0].item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[:1] == ["5.0"] and done.returncode
    assert "must be in [0, 1]" in done.stdout + done.stderr


def test_factors_for_each_step_make_the_host_wait_for_nothing(torch, device, waits):
    x = torch.ones(5, 2, device=device)
    flags = x[:, 0] < 0
    gb.functional.returns_to_go(x, flags, flags, gamma=1, axis=0)  # which checks the kernel, once
    with waits() as waited:
        gb.functional.returns_to_go(x, flags, flags, gamma=x[:, :1], axis=0)
    assert waited == []


def test_a_gamma_for_each_step_must_broadcast_and_is_told_how():
    rewards, gamma = np.ones((3, 2)), np.array([1, 0, 1])
    with pytest.raises(gb.BatchError, match=r"pass gamma\[\.\.\., None\]"):
        gb.functional.returns_to_go(rewards, *NO_ENDS, gamma=gamma, axis=0)
    returns = gb.functional.returns_to_go(rewards, *NO_ENDS, gamma=gamma[..., None], axis=0)
    assert returns.tolist() == [[2, 2], [1, 1], [1, 1]]


def test_values_need_every_axis_of_the_rewards():
    with pytest.raises(gb.BatchError, match=r"values has shape \(3,\), .* \(3, 2\)"):
        gb.functional.td_errors(np.ones((3, 2)), np.ones(3), np.ones(3), *NO_ENDS, gamma=1, axis=0)
    with pytest.raises(gb.BatchError, match=r"last_values has shape \(2,\), .* \(2, 4\)"):
        gb.td_errors(two_episodes(), np.ones((7, 4)), last_values=np.ones(2), gamma=1)


def test_time_is_never_guessed_from_a_negative_axis():
    rewards, flags = np.ones((2, 3, 4)), np.zeros((2, 3), bool)
    with pytest.raises(ValueError, match="Count it from the front"):
        gb.functional.returns_to_go(rewards, flags, flags, gamma=1, axis=-2)
    column = flags[..., None]  # as TorchRL has them
    returns = gb.functional.returns_to_go(rewards, column, column, gamma=1, axis=-2)
    assert returns[0, :, 0].tolist() == [3, 2, 1]
    with pytest.raises(ValueError, match="axis is -1"):
        gb.functional.returns_to_go(rewards, column, column, gamma=1)


def test_flags_for_each_episode_are_not_taken_for_steps():
    padded = np.ones((3, 5))
    with pytest.raises(ValueError, match="axis=0, if the flags have an entry for each step"):
        gb.functional.returns_to_go(padded, *NO_ENDS, gamma=1)
    with pytest.raises(ValueError, match="axis=0"):
        gb.functional.td_errors(np.ones(3), padded, padded, *NO_ENDS, gamma=1)


def test_a_discount_for_each_objective_is_not_given_to_each_critic():
    def first(gamma, critics=2):
        arrays = np.ones((3, 2)), np.zeros((3, 2, critics)), *NO_ENDS
        return gb.functional.bootstrapped_returns(*arrays, gamma=gamma, axis=0)[0].tolist()

    gamma = np.array([1, 0])
    with pytest.raises(gb.BatchError, match=r"gamma\[\.\.\., None\] .* gamma\[None, \.\.\.\]"):
        first(gamma)
    with pytest.raises(gb.BatchError, match=r"each component, pass gamma\[\.\.\., None\]"):
        first(gamma, critics=3)
    assert first(gamma[..., None]) == [[3, 3], [1, 1]]
    assert first(gamma[None, ...]) == [[3, 1], [3, 1]]
    assert first([1, 0, 1], critics=3) == [[3, 1, 3], [3, 1, 3]]


def test_a_factor_on_another_device_is_refused_or_checked(torch, device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="one device, but found gamma on meta"):
        gb.functional.returns_to_go(x, *NO_ENDS, gamma=torch.ones(3, device="meta"))
    with pytest.raises(gb.BatchError, match=r"gamma is 2\.0"):
        gb.functional.returns_to_go(np.ones(3), *NO_ENDS, gamma=2 * x)


def test_vector_advantages_are_normalised_over_the_valid_steps():
    advantages = np.array([[[1, 3], [np.nan, 9]], [[3, 1], [1, 3]]])
    result = gb.normalize_advantages(advantages, valids=[[True, False], [True, True]])
    assert result.tolist() == [[[-1, 1], [0, 0]], [[1, -1], [-1, 1]]]
