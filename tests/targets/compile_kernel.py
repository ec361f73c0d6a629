"""Launch the Triton kernel for GPUs that are not here, and print what Triton would compile.

Each launch is caught, and Triton's own binder says how it specialises the arguments. This runs in
a process of its own, because a kernel that is interpreted cannot be compiled.
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import garage_batches as gb
from garage_batches.targets import backends
from garage_batches.targets.backends import triton as triton_backend
from tests.builders import TIMEOUT, runs

FACTORS = {"gamma": 0.99, "gae_lambda": 0.95, "backend": "triton"}


@contextlib.contextmanager
def specialisations():
    """A set that gets each distinct compilation that the block's launches ask for."""
    found, backend = set(), make_backend(GPUTarget("cuda", 90, 32))

    def launch(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        found.add((kernel, tuple(bind(*args, **kwargs)[1])))

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(triton_backend, "triton"),  # so that CPU tensors are let through
    ):
        yield found


def compilations_over_lengths():
    """For 100 lengths, in each way of calling `gae`, with the default back end's own check."""
    lengths = [*range(1, 41), *range(48, 60 * 130, 130)]
    episodes = runs([[0] * (n + 1) for n in lengths], [TIMEOUT] * len(lengths)).to("cpu")
    ones, flags = torch.ones(max(lengths), 8), torch.zeros(max(lengths), 8, dtype=torch.bool)

    def bare(n, pick, axis):
        arrays = [pick(x[:n]) for x in (ones, ones, ones, flags, flags)]
        gb.functional.gae(*arrays, axis=axis, **FACTORS)

    calls = {
        "episodes": lambda i: gb.gae(
            episodes[i], episodes[i].rewards.float(), last_values=[0], **FACTORS
        ),
        "rows": lambda i: bare(lengths[i], torch.t, -1),
        "time-major": lambda i: bare(lengths[i], torch.clone, 0),
    }
    counts = {}
    for name, call in calls.items():
        with specialisations() as found, mock.patch.object(torch.testing, "assert_close"):
            assert backends.triton_is_trusted.__wrapped__(ones.device, ones.dtype, False)
            for i in range(len(lengths)):
                call(i)
        counts[name] = len(found)
    return counts


def builds():
    """The machine code of launches that between them take every branch of the kernel."""
    options = {"gamma": 1, "backend": "triton"}
    with specialisations() as found:
        x = torch.empty(128, 4096, device="meta")
        gb.functional.gae(*[x] * 5, **FACTORS)
        gb.functional.vtrace(*[x.double()] * 6, axis=0, **options)
        gb.functional.lambda_returns(*[x] * 5, td_lambda=1, **options)
        gb.functional.returns_to_go(*[x.new_empty(2**31 + 5)] * 3, **options)
    for kernel, arguments in found:
        named = dict(zip(kernel.arg_names, arguments, strict=True))
        signature = {name: kind for name, (kind, _) in named.items()}
        constants = {name: x for name, (kind, x) in named.items() if kind == "constexpr"}
        for capability in (80, 90):
            source, target = (
                ASTSource(kernel, signature, constants),
                GPUTarget("cuda", capability, 32),
            )
            asm = triton.compile(source, target=target).asm
            yield {
                "target": next(x for x in asm["ptx"].splitlines() if x.startswith(".target")),
                "bytes": len(asm["cubin"]),
                "steps": [line for line in asm["ttir"].splitlines() if "tt.addptr" in line],
            }


if __name__ == "__main__":
    report = {"compilations": compilations_over_lengths()}
    print(json.dumps(report | {"builds": list(builds())} if "--build" in sys.argv else report))
