"""GAE on a CUDA device, in float32, with 0.5% of steps ending an episode.

Times are per call, over 100 calls between two synchronisations, so they include Python's share.
The device copy moves as many bytes as the kernel reads and writes. Launches are counted by torch's
profiler, for `functional.gae` and for a second call of `gb.gae` on one segment.
"""

import functools
import sys

import torch

import garage_batches as gb
from benchmarks.harness import Row, best_times, report
from benchmarks.rollouts import CONSTANTS, as_segment, rollout
from garage_batches.torch import to_torch

SHAPES = [(64, 2048), (4096, 32), (1000, 1000), (1, 1_000_000), (4096, 128), (8192, 4096)]
CALLS = 100


def device_times(*functions):
    def repeated(function):
        for _ in range(CALLS):
            function()
        torch.cuda.synchronize()

    return [t / CALLS for t in best_times(*[functools.partial(repeated, f) for f in functions])]


def launches(function):
    function()
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def device_peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def measure(shape):
    arrays = rollout(*shape)
    tensors = [torch.tensor(x, device="cuda") for x in arrays]
    segment, values = as_segment(*arrays)
    values = {name: torch.tensor(x, device="cuda") for name, x in values.items()}
    on_segment = functools.partial(gb.gae, to_torch(segment, "cuda"), **values, **CONSTANTS)
    kernel, plain = (
        functools.partial(gb.functional.gae, *tensors, **CONSTANTS, backend=backend)
        for backend in ("triton", "torch")
    )
    torch.testing.assert_close(kernel(), plain(), rtol=1e-3, atol=1e-3)
    work, size = f"CUDA GAE {shape[0]:,} x {shape[1]:,}", tensors[0].nbytes
    mine, theirs = device_times(kernel, plain)
    yield Row(work, mine, "torch operations", theirs, None)
    for name, function in (("arrays", kernel), ("segment", on_segment)):
        yield Row(f"{work}, {name}: launches", launches(function), "one", 1, 2, "")
        yield Row(
            f"{work}, {name}: memory", device_peak_bytes(function), "the result", size, 4, "B"
        )
    if shape == (8192, 4096):
        moved = size + sum(x.nbytes for x in tensors)
        source, target = torch.empty((2, moved // 2), dtype=torch.uint8, device="cuda")
        mine, theirs = device_times(kernel, lambda: target.copy_(source))
        yield Row(work, mine, "a device copy", theirs, 1.5)
    if shape == (4096, 128):
        compiled = torch.compile(gb.functional.gae)
        mine, theirs = device_times(
            kernel, lambda: compiled(*tensors, **CONSTANTS, backend="torch")
        )
        yield Row(work, mine, "torch operations, compiled", theirs, 0.5)


def run():
    for shape in SHAPES:
        yield from measure(shape)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("No CUDA device was found.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report(run())
