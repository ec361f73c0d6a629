"""What is particular to the Triton kernel. Its results are tested with the other back ends."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import garage_batches as gb
from garage_batches.targets import backends

torch = pytest.importorskip("torch")
triton_backend = pytest.importorskip("garage_batches.targets.backends.triton", exc_type=ImportError)


def test_the_kernel_compiles_for_sm_80_and_sm_90_with_64_bit_offsets():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernel.py")
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    builds = [json.loads(line) for line in printed.splitlines()]
    assert [build["target"] for build in builds] == [".target sm_80"] * 5 + [".target sm_90a"] * 5
    for build in builds:
        assert build["bytes"] > 1000
        # The flags are indexed by the offset that every other array shares.
        flag_steps = [step for step in build["steps"] if "ptr<i8>" in step]
        assert len(flag_steps) >= 2
        assert all("xi64>" in step for step in flag_steps)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (4096, 32, 1), (64, 2048, 1), (1, 10**6, 1), (3, 2**31 + 5, 1), (2, 10**5, 33)],
)
def test_a_plan_covers_every_step_in_a_grid_that_cuda_allows(shape):
    outer, length, inner = shape
    plan = triton_backend.plan(*shape)
    assert (plan.chunks - 1) * plan.chunk_length < length <= plan.chunks * plan.chunk_length
    assert plan.row_tiles * plan.rows >= outer * inner
    assert plan.chunks <= plan.block
    assert plan.row_tiles * plan.chunks < 2**31
    assert (plan.chunks > 1) == (length >= 10**5)


@pytest.fixture
def check(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(triton_backend, "TILE", 32)
    return lambda: backends.triton_agrees.__wrapped__(device, torch.float32)


def test_a_right_kernel_is_trusted_and_the_random_stream_left_alone(check):
    state = torch.get_rng_state()
    assert check()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kernel", [lambda problem: problem.rewards, lambda problem: 1 / 0])
def test_a_wrong_or_broken_kernel_is_not_trusted(check, monkeypatch, kernel):
    monkeypatch.setattr(backends, "_load", lambda _: kernel)
    with pytest.warns(RuntimeWarning, match="Triton failed its check"):
        assert not check()


def test_tensors_on_the_cpu_are_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        gb.functional.returns_to_go(*torch.ones(3, 2), gamma=1, backend="triton")


def test_more_than_2_to_the_31_steps(device):
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < 24e9:
        pytest.skip("needs a GPU with 24 GB free")
    rewards = torch.ones(2**31 + 8, device=device)
    flags = torch.zeros(len(rewards), dtype=torch.bool, device=device)
    flags[2**31 + 1] = True
    returns = gb.functional.returns_to_go(rewards, flags, flags, gamma=0.5, backend="triton")
    assert returns[2**31 - 1 : 2**31 + 3].tolist() == [1.75, 1.5, 1, 2 - 0.5**5]
    assert returns[0].item() == 2
