"""Compile the Triton kernel for GPUs that are not here, and print what came of each build.

This runs in a process of its own, because a kernel that is interpreted cannot be compiled.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import garage_batches as gb
from benchmarks.launches import OPTIONS, specialisations


def builds():
    """The machine code of launches that between them take every branch of the kernel."""
    options = {"gamma": 1, "backend": "triton"}
    with specialisations() as found:
        x = torch.empty(128, 4096, device="meta")
        gb.functional.gae(*[x] * 5, **OPTIONS)
        gb.functional.vtrace(*[x.double()] * 6, axis=0, **options)
        gb.functional.lambda_returns(*[x] * 5, td_lambda=1, **options)
        vectors = x.new_empty(128, 4096, 3)
        gb.functional.retrace(*[vectors] * 3, x, x, x, **options | {"gamma": vectors})
        gb.functional.returns_to_go(*[x.new_empty(2**31 + 5)] * 3, **options)
    for kernel, arguments in found.values():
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
    print(json.dumps(list(builds())))
