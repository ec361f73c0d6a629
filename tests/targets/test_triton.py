"""What is particular to the Triton kernel. Its results are tested with the other back ends."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import garage_batches as gb
from garage_batches.targets import backends

pytest.importorskip("garage_batches.targets.backends.triton", exc_type=ImportError)


@pytest.fixture(scope="module")
def compiled():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.targets.compile_kernel", "--build"]
    root = Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def test_the_kernel_compiles_for_sm_80_and_sm_90_with_64_bit_offsets(compiled):
    builds = compiled["builds"]
    assert [build["target"] for build in builds] == [".target sm_80", ".target sm_90a"] * 5
    for build in builds:
        assert build["bytes"] > 1000
        # The flags are indexed by the offset that every other array shares.
        flag_steps = [step for step in build["steps"] if "ptr<i1>" in step]
        assert len(flag_steps) >= 2
        assert all("xi64>" in step for step in flag_steps)


@pytest.mark.parametrize("way", ["episodes", "rows", "time-major"])
def test_100_lengths_take_at_most_4_compilations(compiled, way):
    assert 1 <= compiled["compilations"][way] <= 4


def test_gae_dispatches_one_operation_beside_its_launch(torch, device, triton_backend, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            dispatched.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    dispatched, kernel = [], mock.MagicMock()
    monkeypatch.setattr(triton_backend, "time_last_kernel", kernel)
    floats, flags = torch.ones(4, 6, device=device), torch.ones(4, 6, device=device) > 1
    with Log():
        gb.functional.gae(*[floats] * 3, flags, flags, gamma=1, gae_lambda=1, backend="triton")
    assert (dispatched, kernel.__getitem__.call_count) == (["empty_like"], 1)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (4096, 32, 1), (64, 2048, 1), (1, 10**6, 1), (3, 2**31 + 5, 1), (2, 10**5, 33)],
)
def test_a_plan_covers_every_step_in_a_grid_that_cuda_allows(shape):
    outer, length, inner = shape
    plan = sys.modules["garage_batches.targets.backends.triton"].plan(*shape)
    assert (plan.chunks - 1) * plan.chunk_length < length <= plan.chunks * plan.chunk_length
    assert plan.row_tiles * plan.rows >= outer * inner
    assert plan.chunks <= plan.block
    assert plan.row_tiles * plan.chunks < 2**31
    assert (plan.chunks > 1) == (length >= 10**5)


@pytest.fixture
def fresh(monkeypatch):
    """Forget what is known of the back ends, for one test."""
    for name in ("_load", "_available", "triton_is_trusted"):
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))


@pytest.fixture(params=[False, True])
def check(request, torch, device, triton_backend, fresh):
    return lambda: backends.triton_is_trusted(device, torch.float32, request.param)


def test_a_right_kernel_is_trusted_and_the_random_stream_left_alone(torch, check):
    state = torch.get_rng_state()
    assert check()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kernel", [lambda problem: problem.rewards, lambda problem: 1 / 0])
def test_a_wrong_or_broken_kernel_is_not_trusted(check, monkeypatch, kernel):
    monkeypatch.setattr(backends, "_load", lambda _: kernel)
    with pytest.warns(RuntimeWarning, match="Triton failed its check"):
        assert not check()


@pytest.mark.parametrize("version", ["2.10.0", "3.5.1+git1a2b"])
def test_an_old_triton_is_never_used_silently(torch, device, fresh, monkeypatch, version):
    monkeypatch.setattr(sys.modules["triton"], "__version__", version)
    ones = torch.ones(3, 2, device=device)
    with pytest.raises(ImportError, match=r"needs Triton 3\.6 or later, .* torch 2\.10"):
        gb.functional.returns_to_go(*ones, gamma=1, backend="triton")
    with pytest.warns(RuntimeWarning, match="this is Triton") as caught:
        for dtype in (torch.float32, torch.float64):
            assert not backends.triton_is_trusted(device, dtype, False)
        assert gb.functional.returns_to_go(*ones, gamma=1).tolist() == [1, 1]
    assert len(caught) == 1


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0", "4.0.0"])
def test_a_newer_triton_is_used(fresh, monkeypatch, version):
    monkeypatch.setattr(sys.modules["triton"], "__version__", version)
    assert backends._available("triton")


def test_tensors_on_the_cpu_are_refused_outside_the_interpreter(torch, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        gb.functional.returns_to_go(*torch.ones(3, 2), gamma=1, backend="triton")


def test_more_than_2_to_the_31_steps(torch, device):
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < 24e9:
        pytest.skip("needs a GPU with 24 GB free")
    rewards = torch.ones(2**31 + 8, device=device)
    flags = torch.zeros(len(rewards), dtype=torch.bool, device=device)
    flags[2**31 + 1] = True
    returns = gb.functional.returns_to_go(rewards, flags, flags, gamma=0.5, backend="triton")
    assert returns[2**31 - 1 : 2**31 + 3].tolist() == [1.75, 1.5, 1, 2 - 0.5**5]
    assert returns[0].item() == 2
