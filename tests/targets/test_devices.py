"""How often the estimators make the host wait, and devices that have no float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import garage_batches as gb
from garage_batches.testing import reference
from tests.batches.test_segments import segment
from tests.builders import two_episodes
from tests.targets.estimating import as_arrays, critic, estimate, random_arrays

FACTORS = {"gamma": 0.9, "gae_lambda": 0.8, "td_lambda": 0.7}


@pytest.fixture(params=["torch", "triton"])
def factors(request):
    if request.param == "triton":
        request.getfixturevalue("triton_backend")
    return FACTORS | {"backend": request.param}


def moved(torch, device, arrays):
    return {name: torch.tensor(x, device=device) for name, x in arrays.items()}


def test_bare_tensors_never_wait(torch, device, waits, factors):
    arrays = random_arrays(np.random.default_rng(0), (2, 5), np.float16, 0.2)
    tensors = moved(torch, device, arrays | {"terminated": arrays["terminated"] * 1.0})
    with waits() as waited:
        estimate(gb.functional, **tensors | {"truncated": arrays["truncated"]}, **factors)
    assert waited == []


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("make", [segment, two_episodes])
def test_only_the_first_call_on_a_tensor_segment_waits(
    torch, device, waits, factors, make, on_device
):
    values = moved(torch, device, critic(make(), np.random.default_rng(0), np.float32))
    batch = make().to(device) if on_device else make()
    for most in (on_device and make is segment, 0):
        with waits() as waited:
            # With no values to follow, a numpy batch's returns stay on the host.
            estimate(
                gb, without=[] if on_device else ["returns_to_go"], batch=batch, **values, **factors
            )
        assert len(waited) <= most


def test_the_default_back_end_waits_only_for_its_one_check(torch, device, waits, triton_backend):
    tensors = torch.ones(3, 4, device=device)
    gb.functional.returns_to_go(*tensors, gamma=0.5)
    with waits() as waited:
        gb.functional.returns_to_go(*tensors[:, :3], gamma=0.9)
    assert waited == []


@pytest.mark.parametrize("masked", [False, True])
def test_normalising_waits_once_to_look_for_nan(torch, device, waits, masked):
    x = torch.tensor([1.0, 3, 1, 3], device=device)
    valids = x > 0 if masked else None
    with waits() as waited:
        result = gb.normalize_advantages(x, valids=valids)
    assert (len(waited), result.tolist()) == (1, [-1, 1, -1, 1])


@pytest.mark.parametrize("make", [segment, two_episodes])
def test_a_device_without_float64_takes_a_float64_batch(torch, device_without_float64, make):
    batch = make()
    batch = batch.evolve(rewards=batch.rewards.astype(np.float64))
    arrays = critic(batch, np.random.default_rng(0))
    leaders = {name: arrays[name].astype(np.float32) for name in ("values", "last_values")}
    tensors = moved(torch, device_without_float64, leaders)
    results = estimate(gb, batch=batch, **arrays | tensors, **FACTORS | {"gamma": 0.999})
    expected = estimate(reference, **as_arrays(batch, **arrays), **FACTORS | {"gamma": 0.999})
    del results["returns_to_go"]  # which has only the rewards to go by
    for name, result in results.items():
        assert result.device == device_without_float64
        wanted = np.where(batch.valids, expected[name], 0) if make is segment else expected[name]
        assert_allclose(result.cpu(), wanted, atol=1e-5)
    normalized = gb.normalize_advantages(results["gae"], valids=np.ones(batch.rewards.shape))
    assert normalized.device == device_without_float64
