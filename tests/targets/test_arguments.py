"""What the estimators refuse, and where their results live."""

import weakref

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.targets import problems
from tests.batches.test_segments import segment
from tests.builders import MID, TERMINAL, runs, two_episodes

GOOD = {"values": np.ones(7), "gamma": 0.5, "gae_lambda": 0.5, "last_values": np.ones(2)}


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        *[
            (name, x)
            for name in ("gamma", "gae_lambda")
            for x in (-0.1, 1.1, np.nan, None, "1", [1, 1])
        ],
        *[
            ("values", x)
            for x in (np.ones(8), np.ones((1, 7)), np.ones((2, 7)), 1.0, None, ["a"] * 7)
        ],
        *[("last_values", x) for x in (np.ones(1), 0.0, None, np.ones(2, complex), [1, [2]])],
        ("backend", "cuda"),
    ],
)
def test_a_wrong_argument_is_named(name, wrong):
    with pytest.raises(ValueError, match=f"^{name} "):
        gb.gae(two_episodes(), **GOOD | {name: wrong})


def test_the_other_estimators_check_their_own_constants():
    batch, values = two_episodes()[0], np.ones(4)
    with pytest.raises(ValueError, match="td_lambda"):
        gb.lambda_returns(batch, values, gamma=1, td_lambda=2)
    for name in ("gamma", "rho_clip", "c_clip"):
        with pytest.raises(ValueError, match=name):
            gb.vtrace(batch, values, values, **{"gamma": 1, name: -1})
    with pytest.raises(ValueError, match="log_rhos"):
        gb.vtrace(batch, values, values[:1], gamma=1)


def test_time_steps_have_no_order():
    with pytest.raises(TypeError, match="TimeStepBatch"):
        gb.returns_to_go(two_episodes().to_time_steps(), gamma=1)


def test_a_run_needs_a_last_value_unless_it_terminated():
    batch = runs([[0, 1]] * 2, [TERMINAL, MID])
    assert gb.td_errors(batch[0], [3], gamma=1).tolist() == [-2]
    with pytest.raises(gb.BatchError, match="run 1 did not terminate"):
        gb.bootstrapped_returns(batch, gamma=1, last_values=None)
    with pytest.raises(TypeError, match="timeout_values"):
        gb.bootstrapped_returns(batch, gamma=1, last_values=[0, 0], timeout_values=[])


def test_which_bootstraps_a_segment_needs():
    def returns(batch, last_values=None, **given):
        return gb.bootstrapped_returns(batch, gamma=1, last_values=last_values, **given)[0, -1]

    timed_out_midway, timed_out_last = segment()
    with pytest.raises(gb.BatchError, match="timeout_values is needed"):
        returns(timed_out_midway, [1])
    with pytest.raises(gb.BatchError, match="last_values is needed"):
        returns(timed_out_midway, timeout_values=[1])
    with pytest.raises(gb.BatchError, match="timeout_values is needed"):
        returns(timed_out_last)
    with pytest.raises(gb.BatchError, match="timeout_values has shape"):
        returns(timed_out_last, timeout_values=[1, 2])
    assert returns(timed_out_last, [10]) == 17
    assert returns(timed_out_last, timeout_values=[20]) == 27
    assert returns(timed_out_last, [10], timeout_values=[20]) == 27


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
def test_the_result_has_the_dtype_of_the_first_array_given(on_backend, dtype):
    batch, expected = two_episodes(), np.float32 if dtype is np.int64 else dtype
    values, last = np.ones(7, dtype), np.ones(2, dtype)
    assert on_backend(gb.gae, batch, **GOOD | {"values": values}).dtype == expected
    assert on_backend(gb.bootstrapped_returns, batch, gamma=1, last_values=last).dtype == expected
    assert on_backend(gb.returns_to_go, batch.evolve(rewards=values), gamma=1).dtype == expected


def test_half_precision_is_summed_in_float32():
    flags = np.zeros(4000, bool)
    assert gb.functional.returns_to_go(np.ones(4000, np.float16), flags, flags, gamma=1)[0] == 4000


@pytest.mark.parametrize("backend", [None, "numba", "numpy", "torch"])
def test_any_back_end_answers_in_the_library_of_the_values(torch, device, backend):
    pytest.importorskip(backend or "numpy")
    options = GOOD | {"gamma": torch.tensor(1.0), "gae_lambda": 1, "backend": backend}
    tensor = torch.ones(7, dtype=torch.bfloat16, device=device, requires_grad=True)
    for batch in (two_episodes(), two_episodes().to(device)):
        result = gb.gae(batch, **options | {"values": tensor})
        assert (result.dtype, result.device, result.requires_grad) == (
            torch.bfloat16,
            device,
            False,
        )
        assert result.tolist() == [3, 2, 1, 0, 3, 2, 1]
        assert type(gb.gae(batch, **options)) is np.ndarray


def test_tensors_on_two_devices(torch):
    tensors = {"values": torch.ones(7), "last_values": torch.ones(2, device="meta")}
    with pytest.raises(ValueError, match="values on cpu, last_values on meta"):
        gb.gae(two_episodes(), **GOOD | tensors)


def test_a_device_that_only_torch_knows_needs_nothing_from_the_host(torch):
    tensors = {"values": torch.ones(7, device="meta"), "last_values": torch.ones(2, device="meta")}
    result = gb.gae(two_episodes(), **GOOD | tensors)
    assert (result.device.type, result.shape) == ("meta", (7,))


def test_inputs_are_left_as_they_were(on_backend):
    arrays = [np.ones((2, 5), dtype) for dtype in (np.float32,) * 3 + (bool,) * 2 + (np.float32,)]
    placed = [on_backend.place(x) for x in arrays]
    result = on_backend(gb.functional.vtrace, *placed, gamma=0.5)
    assert result.tolist() == [[[1] * 5] * 2, [[0] * 5] * 2]
    assert all((x == 1).all() for x in placed)
    assert all(x.flags.writeable for x in arrays)


def test_endings_are_found_once_and_go_with_their_batch():
    batch = two_episodes()
    first, second = (problems.from_batch(batch).recurrence.truncated for _ in range(2))
    assert first is second
    alive = weakref.ref(first)
    del batch, first, second
    assert alive() is None


def test_nothing_gives_nothing(on_backend):
    options = GOOD | {"values": np.ones(0), "last_values": np.ones(0)}
    assert on_backend(gb.gae, two_episodes()[:0], **options).shape == (0,)
    assert on_backend(gb.returns_to_go, segment()[:0], gamma=1).shape == (0, 4)
    assert on_backend(gb.functional.vtrace, *np.ones((6, 3, 0)), gamma=1).shape == (2, 3, 0)


def test_values_and_flags_are_not_broadcast():
    arrays = dict.fromkeys(
        ("rewards", "values", "next_values", "terminated", "truncated"), np.ones((2, 3))
    )
    for name in list(arrays)[1:]:
        with pytest.raises(ValueError, match=rf"{name} has shape \(3,\)"):
            gb.functional.td_errors(**arrays | {name: np.ones(3)}, gamma=1)
    with pytest.raises(ValueError, match="axis is 2"):
        gb.functional.td_errors(**arrays, gamma=1, axis=2)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("transposed", [False, True])
def test_tensors_may_be_transposed_or_need_gradients(torch, backend, transposed):
    rewards, flags = torch.tensor([[1.0, 2], [3, 4]]), torch.zeros(2, 2, dtype=torch.bool)
    rewards = rewards.T.contiguous().T if transposed else rewards.requires_grad_()
    returns = gb.functional.returns_to_go(rewards, flags, flags, gamma=1, backend=backend)
    assert (returns.tolist(), returns.requires_grad) == ([[3, 2], [7, 4]], False)
