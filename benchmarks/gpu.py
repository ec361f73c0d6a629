"""GAE on a CUDA device, in float32, with 0.5% of steps ending an episode.

Times are per call, over up to 100 calls between two synchronisations, so they include Python's
share. TorchRL is the faster of its two versions, less the loop at 1 x 1,000,000. The device copy
moves as many bytes as the kernel reads and writes. Launches are counted by torch's profiler, for
`functional.gae` and for a second call of `gb.gae` on one segment.
"""

import functools
import sys
import time

import torch

import garage_batches as gb
from benchmarks import launches, peers
from benchmarks.harness import Row, best_times, report
from benchmarks.rollouts import CONSTANTS, as_segment, generalisations, rollout

AGAINST_COMPILED, AGAINST_COPY = (4096, 128), (8192, 4096)
SHAPES = [(64, 2048), (4096, 32), (1000, 1000), (1, 1_000_000), AGAINST_COMPILED, AGAINST_COPY]
CALLS = 100


def device_times(*functions):
    def repeated(function, calls):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    runs, counts = [], []
    for function in functions:
        repeated(function, 1)  # compiles
        counts.append(max(1, min(CALLS, int(0.1 / repeated(function, 1)))))
        runs.append(functools.partial(repeated, function, counts[-1]))
    return [t / calls for t, calls in zip(best_times(*runs), counts, strict=True)]


def count_launches(function):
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


def measure(shape, device):
    arrays = rollout(*shape)
    tensors = [torch.tensor(x, device=device) for x in arrays]
    segment, values = as_segment(*arrays)
    values = {name: torch.tensor(x, device=device) for name, x in values.items()}
    on_segment = functools.partial(gb.gae, segment.to(device), **values, **CONSTANTS)
    kernel, plain = (
        functools.partial(gb.functional.gae, *tensors, **CONSTANTS, backend=backend)
        for backend in ("triton", "torch")
    )
    looped, vectorised = peers.torchrl_gae(*arrays, **CONSTANTS, device=device)
    torchrl = {"TorchRL, vectorised": vectorised}
    if shape[1] < 100_000:
        torchrl["TorchRL, loop"] = looped
    torch.testing.assert_close(kernel(), plain(), rtol=1e-3, atol=1e-3)

    work, size = f"CUDA GAE {shape[0]:,} x {shape[1]:,}", tensors[0].nbytes
    mine, by_torch, *by_torchrl = device_times(kernel, plain, *torchrl.values())
    fastest, name = min(zip(by_torchrl, torchrl, strict=True))
    yield Row(work, mine, name, fastest, 1)
    yield Row(work, mine, "torch operations", by_torch, None)
    for name, function in (("arrays", kernel), ("segment", on_segment)):
        yield Row(f"{work}, {name}: launches", count_launches(function), "one", 1, 2, "")
        yield Row(
            f"{work}, {name}: memory", device_peak_bytes(function), "the result", size, 4, "B"
        )
    if shape in (AGAINST_COMPILED, AGAINST_COPY):
        convert = functools.partial(torch.tensor, device=device)
        gae = functools.partial(gb.functional.gae, backend="triton")
        for name, ours, peer_name, peer, target in generalisations(gae, arrays, convert):
            mine, theirs = device_times(ours, peer)
            yield Row(f"{work}, {name}", mine, peer_name, theirs, target)
    if shape == AGAINST_COPY:
        moved = size + sum(x.nbytes for x in tensors)
        source, target = torch.empty((2, moved // 2), dtype=torch.uint8, device=device)
        mine, theirs = device_times(kernel, lambda: target.copy_(source))
        yield Row(work, mine, "a device copy", theirs, 1.5)
    if shape == AGAINST_COMPILED:
        compiled = torch.compile(gb.functional.gae)
        mine, theirs = device_times(
            kernel, lambda: compiled(*tensors, **CONSTANTS, backend="torch")
        )
        yield Row(work, mine, "torch operations, compiled", theirs, 0.5)


def run(device="cuda"):
    yield from launches.host_rows(device)
    for shape in SHAPES:
        yield from measure(shape, device)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("No CUDA device was found.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report(run())
