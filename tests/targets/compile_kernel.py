"""Compile the Triton kernel for GPUs that are not here, and print a line about each build.

This runs in a process of its own, because a kernel that is interpreted cannot be compiled.
"""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from garage_batches.targets.backends.triton import kernel, plan

# The shape, the floats' type, the arguments that are None, and the switches that are on.
VARIANTS = [
    ((4096, 128, 1), "fp32", "pairs ratios valids", ""),
    ((4096, 32, 1), "fp32", "pairs ratios", "SPARSE"),
    ((1, 128, 4096), "fp64", "pairs valids", ""),
    ((1, 10**6, 1), "fp32", "ratios valids", "SPARSE REDUCE"),
    ((1, 2**31 + 5, 1), "fp32", "values next_values ratios valids", ""),
]


def build(capability, shape, floats, absent, switches):
    layout = plan(*shape)
    constants = dict.fromkeys(absent.split()) | {"ROWS": layout.rows, "BLOCK": layout.block}
    constants |= {name: name in switches for name in ("SPARSE", "REDUCE")}
    constants |= {"TIME_LAST": shape[2] == 1}
    sizes = (*shape, layout.chunks, layout.chunk_length)
    sizes = dict(zip(("outer", "length", "inner", "chunks", "chunk_length"), sizes, strict=True))
    # As at a launch, Triton makes a constant of each integer that is 1.
    constants |= {name: 1 for name, size in sizes.items() if size == 1}
    signature = dict.fromkeys(kernel.arg_names, f"*{floats}")
    signature |= dict.fromkeys(("terminated", "truncated", "valids"), "*u8")
    signature |= dict.fromkeys(("gamma", "trace", "rho_clip", "c_clip"), "fp64")
    signature |= {name: "i32" if size < 2**31 else "i64" for name, size in sizes.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm


if __name__ == "__main__":
    for capability in (80, 90):
        for variant in VARIANTS:
            asm = build(capability, *variant)
            target = next(line for line in asm["ptx"].splitlines() if line.startswith(".target"))
            steps = [line for line in asm["ttir"].splitlines() if "tt.addptr" in line]
            print(json.dumps({"target": target, "bytes": len(asm["cubin"]), "steps": steps}))
