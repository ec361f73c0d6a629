"""Many steps of the recurrence at once, in the lanes of a vector register.

No compiler vectorises a carried sum, so this is written in LLVM's portable vector operations. The
same steps in plain numba make GAE take 1.4 times as long.
"""

from collections.abc import Iterable
from typing import Any

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require

extending = require("numba.extending", "fast")
ir = require("llvmlite.ir", "fast")
numba = require("numba", "fast")

LANES = 8


def _scan_in_python(
    y: Array, x: Array, c: Array | None, start: int, trace: float, carries: Any
) -> Any:
    """Set y[k] = x[k] + c[k] * y[k + len(carries)] for eight entries. No `c` stands for `trace`.

    `carries` is a tuple of the entries of y that follow, in float64. Returns the next block's.
    """
    for k in reversed(range(LANES)):
        factor = trace if c is None else float(c[start + k])
        carries = (float(x[start + k]) + factor * carries[-1], *carries[:-1])
        y[start + k] = carries[0]
    return carries


class _Vectors:
    """Writes operations on vectors, which lie at one index of their arrays."""

    def __init__(self, context: Any, builder: Any, start: Any):
        self.context, self.builder, self.start = context, builder, start

    def _address(self, kind: Any, array: Any) -> tuple[Any, int]:
        """The pointer and alignment of an array's vector."""
        builder = self.builder
        data = self.context.make_array(kind)(self.context, builder, array).data
        vector = ir.VectorType(self.context.get_value_type(kind.dtype), LANES)
        data = builder.gep(data, [self.start])
        return builder.bitcast(data, vector.as_pointer()), kind.dtype.bitwidth // 8

    def load(self, kind: Any, array: Any) -> Any:
        address, align = self._address(kind, array)
        return self.builder.load(address, align=align)

    def store(self, x: Any, kind: Any, array: Any) -> None:
        address, align = self._address(kind, array)
        self.builder.store(self.cast(x, address.type.pointee), address, align=align)

    def cast(self, x: Any, kind: Any) -> Any:
        wider = getattr(kind, "element", kind) == ir.DoubleType()
        return (self.builder.fpext if wider else self.builder.fptrunc)(x, kind)

    def pack(self, values: list[Any]) -> Any:
        packed = ir.Constant(ir.VectorType(values[0].type, LANES), None)
        for lane, value in enumerate(values):
            packed = self.builder.insert_element(packed, value, ir.IntType(32)(lane))
        return packed

    def lane(self, x: Any, lane: int) -> Any:
        """One lane, in float64."""
        return self.cast(self.builder.extract_element(x, ir.IntType(32)(lane)), ir.DoubleType())

    def pick(self, x: Any, lanes: Iterable[int], fill: float) -> Any:
        """Those lanes of `x`. One past its end gives `fill`."""
        indices = ir.VectorType(ir.IntType(32), LANES)(list(lanes))
        return self.builder.shuffle_vector(x, x.type([fill] * LANES), indices)

    def add_product(self, a: Any, b: Any, c: Any) -> Any:
        """a + b * c, in the type of `a`."""
        product = self.builder.fmul(self.cast(b, a.type), c, flags=["contract"])
        return self.builder.fadd(a, product, flags=["contract"])


def _scan(_: Any, y: Any, x: Any, c: Any, start: Any, trace: Any, carries: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        y_array, x_array, c_array, index, constant, following = arguments
        vectors, width = _Vectors(context, builder, index), len(carries)
        sums, shift = vectors.load(x, x_array), width
        if c == numba.none:
            factors = vectors.pack([constant] * LANES)
        else:
            factors = vectors.load(c, c_array)
            sums = vectors.cast(sums, factors.type)
        while shift < LANES:
            later = range(shift, shift + LANES)
            sums = vectors.add_product(sums, factors, vectors.pick(sums, later, 0.0))
            factors, shift = builder.fmul(factors, vectors.pick(factors, later, 1.0)), 2 * shift
        following = [builder.extract_value(following, k) for k in range(width)]
        carried = [following[(k - LANES) % width] for k in range(LANES)]
        rounded = vectors.pack([vectors.cast(carry, sums.type.element) for carry in carried])
        vectors.store(vectors.add_product(sums, factors, rounded), y, y_array)
        exact = [
            vectors.add_product(vectors.lane(sums, k), vectors.lane(factors, k), carried[k])
            for k in range(min(width, LANES))
        ]
        return context.make_tuple(builder, carries, (exact + following)[:width])

    return carries(y, x, c, start, numba.float64, carries), generate


scan_lanes = _scan_in_python if numba.config.DISABLE_JIT else extending.intrinsic(_scan)
