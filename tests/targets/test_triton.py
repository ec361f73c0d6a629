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

launches = pytest.importorskip("benchmarks.launches", exc_type=ImportError)


@pytest.mark.slow
def test_the_kernel_compiles_for_sm_80_and_sm_90_with_64_bit_offsets():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = (
        [sys.executable, "-m", "tests.targets.compile_kernel"],
        Path(__file__).parents[2],
    )
    builds = json.loads(subprocess.check_output(command, env=environment, cwd=root))
    assert [build["target"] for build in builds] == [".target sm_80", ".target sm_90a"] * 6
    for build in builds:
        assert build["bytes"] > 1000
        # The flags are indexed by the offset that every other array shares.
        flag_steps = [step for step in build["steps"] if "ptr<i1>" in step]
        assert len(flag_steps) >= 2
        assert all("xi64>" in step for step in flag_steps)


def test_episodes_of_100_lengths_take_at_most_4_compilations():
    assert len(set(launches.LENGTHS)) == 100
    assert 1 <= launches.compilations(launches.episode_calls()) <= 4


@pytest.mark.parametrize("axis", [0, 1])
def test_arrays_of_100_lengths_take_at_most_4_compilations(torch, axis):
    def call(length):
        floats = torch.ones((8, length) if axis else (length, 8))
        gb.functional.gae(*[floats] * 5, axis=axis, **launches.OPTIONS)

    assert 1 <= launches.compilations(functools.partial(call, n) for n in launches.LENGTHS) <= 4


def test_gae_dispatches_one_operation_beside_its_launch(torch, device):
    launch, floats = mock.Mock(), torch.ones(4, 6, device=device)
    arrays = [floats] * 3 + [floats > 1] * 2
    with launches.catching(launch):
        names = launches.dispatched(lambda: gb.functional.gae(*arrays, **launches.OPTIONS))
    assert (names, launch.call_count) == (["empty_like"], 1)


@pytest.mark.slow
def test_the_gpu_benchmark_gives_its_table(torch, device, triton_backend, monkeypatch):
    gpu = pytest.importorskip("benchmarks.gpu", exc_type=ImportError)
    tiny = {"SHAPES": [(2, 5), (1, 9)], "AGAINST_COMPILED": (2, 5), "AGAINST_COPY": (1, 9)}
    for name, value in (
        tiny | {"CALLS": 1, "best_times": lambda *runs: [f() for f in runs]}
    ).items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(launches, "race", functools.partial(launches.race, rounds=1))
    monkeypatch.setattr(torch, "compile", lambda function: function)
    if not torch.cuda.is_available():
        for name in (
            "synchronize",
            "reset_peak_memory_stats",
            "memory_allocated",
            "max_memory_allocated",
        ):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    rows = list(gpu.run(device))
    assert all(row.markdown().startswith(f"| {row.work} |") for row in rows)
    targets = [(row.peer_name.partition(",")[0], row.target) for row in rows]
    assert targets[:3] == [("a small torch operation", 25), ("one", 25), ("one", 4)]
    assert (targets.count(("TorchRL", 1)), targets.count(("a device copy", 1.5))) == (2, 1)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (4096, 32, 1), (64, 2048, 1), (1, 10**6, 1), (3, 2**31 + 5, 1), (2, 10**5, 33)],
)
def test_a_plan_covers_every_step_in_a_grid_that_cuda_allows(shape):
    outer, length, inner = shape
    plan = launches.triton_backend.plan(*shape)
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
