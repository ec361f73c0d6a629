"""Eight steps of the recurrence at once, in the lanes of a vector register.

No compiler vectorises a carried sum, so this is written in LLVM's portable vector operations.
"""

from typing import Any

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require

extending = require("numba.extending", "fast")
ir = require("llvmlite.ir", "fast")

LANES = 8


def scan_lanes(y: Array, x: Array, start: Any, c: Any, carry: Any) -> Any:
    """Set y[t] = x[t] + c * y[t+1] for eight steps from `start`, and return the earliest.

    `carry` is the y that follows them. Compiled code gets `_in_registers` in place of this body.
    """
    for t in reversed(range(start, start + LANES)):
        carry = y[t] = x[t] + c * carry
    return carry


def _in_registers(_: Any, y: Any, x: Any, start: Any, c: Any, carry: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, c, carry = arguments[2:]
        vector = ir.VectorType(c.type, LANES)
        zeros, align = ir.Constant(vector, None), y.dtype.bitwidth // 8

        def address(which: int) -> Any:
            array = context.make_array(signature.args[which])(context, builder, arguments[which])
            return builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer())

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
        sums = builder.load(address(1), align=align)
        for shift in (1, 2, 4):
            lanes = ir.VectorType(ir.IntType(32), LANES)([*range(shift, shift + LANES)])
            later = builder.shuffle_vector(sums, zeros, lanes)
            sums = add_product(sums, pack([powers[shift - 1]] * LANES), later)
        result = add_product(sums, pack(powers[::-1]), pack([carry] * LANES))
        builder.store(result, address(0), align=align)
        # Not read back from `result`, so that the next call waits on one instruction only.
        return add_product(builder.extract_element(sums, ir.IntType(32)(0)), powers[-1], carry)

    return y.dtype(y, x, start, y.dtype, y.dtype), generate


_intrinsic = extending.intrinsic(_in_registers)
extending.overload(scan_lanes, strict=False)(
    lambda y, x, start, c, carry: lambda y, x, start, c, carry: _intrinsic(y, x, start, c, carry)
)
