"""Many steps of the recurrence at once, in the lanes of a vector register.

No compiler vectorises a carried sum, so this is written in LLVM's portable vector operations. The
same steps in plain numba make GAE take 1.4 times as long, or twice as long where c varies.
"""

from collections.abc import Iterable
from typing import Any

from garage_batches.core.arrays import Array
from garage_batches.core.errors import require

extending = require("numba.extending", "fast")
ir = require("llvmlite.ir", "fast")
numba = require("numba", "fast")

LANES = 8
PAIRS = 16


def _lanes_in_python(y: Array, y_start: Any, x: Array, x_start: Any, c: Any, carry: Any) -> Any:
    """Set y[t] = x[t] + c * y[t+1] for eight steps, with `carry` as the y that follows them.

    Returns what the earliest would be with no carry.
    """
    own = 0.0
    for t in reversed(range(LANES)):
        own = x[x_start + t] + c * own
        carry = y[y_start + t] = x[x_start + t] + c * carry
    return own


def _pairs_in_python(
    y: Array, y_start: Any, x: Array, c: Array, start: Any, components: Any, carries: Array
) -> None:
    """Set y[k] = x[k] + c[k] * y[k + len(components)] for 16 entries, or x[k] where c[k] is 0.

    `carries` holds the 16 entries of y that follow, in float64, and then these.
    """
    sums = [0.0] * PAIRS + list(carries)
    for k in reversed(range(PAIRS)):
        sums[k] = x[start + k] + (c[start + k] and c[start + k] * sums[k + len(components)])
    y[y_start : y_start + PAIRS] = carries[:] = sums[:PAIRS]


class _Vectors:
    """Writes operations on vectors of one length, in an intrinsic with the given arguments."""

    def __init__(self, size: int, context: Any, builder: Any, signature: Any, arguments: Any):
        self.size, self.context, self.builder = size, context, builder
        self.types, self.arguments = signature.args, arguments

    def _address(self, array: int, start: int | None) -> tuple[Any, int]:
        """The pointer and alignment of a vector, given which arguments are its array and start."""
        kind, builder = self.types[array], self.builder
        data = self.context.make_array(kind)(self.context, builder, self.arguments[array]).data
        data = data if start is None else builder.gep(data, [self.arguments[start]])
        vector = ir.VectorType(self.context.get_value_type(kind.dtype), self.size)
        return builder.bitcast(data, vector.as_pointer()), kind.dtype.bitwidth // 8

    def load(self, array: int, start: int | None = None) -> Any:
        address, align = self._address(array, start)
        return self.builder.load(address, align=align)

    def store(self, x: Any, array: int, start: int | None = None) -> None:
        address, align = self._address(array, start)
        self.builder.store(self.cast(x, address.type.pointee), address, align=align)

    def cast(self, x: Any, vector: Any) -> Any:
        wider = vector.element == ir.DoubleType()
        return (self.builder.fpext if wider else self.builder.fptrunc)(x, vector)

    def pack(self, values: list[Any]) -> Any:
        packed = ir.Constant(ir.VectorType(values[0].type, self.size), None)
        for lane, value in enumerate(values):
            packed = self.builder.insert_element(packed, value, ir.IntType(32)(lane))
        return packed

    def pick(self, x: Any, lanes: Iterable[int], fill: float = 0.0) -> Any:
        """Those lanes of `x`. One past its end gives `fill`."""
        indices = ir.VectorType(ir.IntType(32), self.size)(list(lanes))
        return self.builder.shuffle_vector(x, x.type([fill] * self.size), indices)

    def add_product(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(a, self.builder.fmul(b, c, flags=["contract"]), flags=["contract"])

    def unless_zero(self, c: Any, value: Any, otherwise: Any) -> Any:
        is_zero = self.builder.fcmp_ordered("==", c, ir.Constant(c.type, None))
        return self.builder.select(is_zero, otherwise, value)


def _lanes(_: Any, y: Any, y_start: Any, x: Any, x_start: Any, c: Any, carry: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _Vectors(LANES, context, builder, signature, arguments)
        c, carry = arguments[4:]
        powers = [c]
        while len(powers) < LANES:
            powers.append(builder.fmul(powers[-1], c))
        sums = vectors.load(2, 3)
        for shift in (1, 2, 4):
            later = vectors.pick(sums, range(shift, shift + LANES))
            sums = vectors.add_product(sums, vectors.pack([powers[shift - 1]] * LANES), later)
        result = vectors.add_product(
            sums, vectors.pack(powers[::-1]), vectors.pack([carry] * LANES)
        )
        vectors.store(result, 0, 1)
        return builder.extract_element(sums, ir.IntType(32)(0))

    return y.dtype(y, y_start, x, x_start, y.dtype, y.dtype), generate


def _pairs(
    _: Any, y: Any, y_start: Any, x: Any, c: Any, start: Any, components: Any, carries: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vectors, width = _Vectors(PAIRS, context, builder, signature, arguments), len(components)
        factors, shift = vectors.load(3, 4), width
        sums = vectors.cast(vectors.load(2, 4), factors.type)
        while shift < PAIRS:
            later = range(shift, shift + PAIRS)
            summed = vectors.add_product(sums, factors, vectors.pick(sums, later))
            product = builder.fmul(factors, vectors.pick(factors, later, 1.0))
            sums = vectors.unless_zero(factors, summed, sums)
            factors, shift = vectors.unless_zero(factors, product, factors), 2 * shift
        carry = vectors.pick(vectors.load(6), [(k - PAIRS) % width for k in range(PAIRS)])
        sums, factors = vectors.cast(sums, carry.type), vectors.cast(factors, carry.type)
        result = vectors.unless_zero(factors, vectors.add_product(sums, factors, carry), sums)
        vectors.store(result, 6)
        vectors.store(result, 0, 1)

    return numba.void(y, y_start, x, c, start, components, carries), generate


scan_lanes = _lanes_in_python if numba.config.DISABLE_JIT else extending.intrinsic(_lanes)
scan_pairs = _pairs_in_python if numba.config.DISABLE_JIT else extending.intrinsic(_pairs)
