"""Eight steps of the recurrence at once, in the lanes of a vector register.

No compiler vectorises a carried sum, so this is written in LLVM's portable vector operations. The
same eight steps unrolled in plain numba make GAE take 1.4 times as long.
"""

from typing import Any

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require

extending = require("numba.extending", "fast")
ir = require("llvmlite.ir", "fast")
numba = require("numba", "fast")

LANES = 8


def _in_python(y: Array, y_start: Any, x: Array, x_start: Any, c: Any, carry: Any) -> Any:
    """Set y[t] = x[t] + c * y[t+1] for eight steps, with `carry` as the y that follows them.

    Returns what the earliest would be with no carry.
    """
    own = 0.0
    for t in reversed(range(LANES)):
        own = x[x_start + t] + c * own
        carry = y[y_start + t] = x[x_start + t] + c * carry
    return own


def _in_registers(_: Any, y: Any, y_start: Any, x: Any, x_start: Any, c: Any, carry: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        c, carry = arguments[4:]
        vector = ir.VectorType(c.type, LANES)
        zeros, align = ir.Constant(vector, None), y.dtype.bitwidth // 8

        def address(which: int) -> Any:
            array, start = arguments[which : which + 2]
            data = context.make_array(signature.args[which])(context, builder, array).data
            return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())

        def pack(values: list[Any]) -> Any:
            packed = zeros
            for lane, value in enumerate(values):
                packed = builder.insert_element(packed, value, ir.IntType(32)(lane))
            return packed

        def add_product(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(a, builder.fmul(b, c, flags=["contract"]), flags=["contract"])

        powers = [c]
        while len(powers) < LANES:
            powers.append(builder.fmul(powers[-1], c))
        sums = builder.load(address(2), align=align)
        for shift in (1, 2, 4):
            lanes = ir.VectorType(ir.IntType(32), LANES)([*range(shift, shift + LANES)])
            later = builder.shuffle_vector(sums, zeros, lanes)
            sums = add_product(sums, pack([powers[shift - 1]] * LANES), later)
        result = add_product(sums, pack(powers[::-1]), pack([carry] * LANES))
        builder.store(result, address(0), align=align)
        return builder.extract_element(sums, ir.IntType(32)(0))

    return y.dtype(y, y_start, x, x_start, y.dtype, y.dtype), generate


scan_lanes = _in_python if numba.config.DISABLE_JIT else extending.intrinsic(_in_registers)
