"""Standardising observations or actions with statistics of the data."""

import functools
import json
import operator
import sys
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar, overload

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core import arrays
from garage_batches.core.arguments import choose, positive
from garage_batches.core.arrays import Array, is_tensor, library
from garage_batches.core.casts import holds
from garage_batches.core.equality import equal_objects
from garage_batches.core.errors import BatchError, DataWarning, KeyPath, place, warn
from garage_batches.core.narrowing import narrow
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves, map_with_paths, match
from garage_batches.core.ownership import freeze
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import RunSource, runs_of
from garage_batches.core.types import ActT, ObsT, Parametrized
from garage_batches.transforms.flatten import match_arrays, require_real

NestT = TypeVar("NestT")

_FORMAT = {"format": "garage_batches.Normalizer", "version": 1}
# Values are read this many at a time, so that a data set need not fit in memory.
_CHUNK = 1 << 18


def _frozen(nest: Nest) -> Nest:
    return map_leaves(freeze, nest)


@attrs.frozen(eq=False, repr=False)
class Normalizer(Parametrized, Generic[ObsT]):
    """The float64 mean and spread of each entry of each Box in a field. Frozen; made by `fit`.

    Other spaces have None for statistics, and their values pass through unchanged.

    Attributes:
        field: "observations" or "actions".
        count: The number of steps that it was fitted to.
        mean: A nest like the space, with an array of the shape of each Box.
        variance: Likewise, the population variance.
    """

    field: str
    count: int
    mean: ObsT = attrs.field(converter=_frozen)
    variance: ObsT = attrs.field(converter=_frozen)
    # The machine epsilon of the values that each Box held, or 0 for integers. None if not known.
    _epsilon: Nest = attrs.field(default=None, kw_only=True, converter=_frozen)
    _scale: Nest = attrs.field(init=False)
    _sent: dict[Any, list[Array]] = attrs.field(init=False, factory=dict)

    @_scale.default
    def _find_scale(self) -> Nest:
        if self._epsilon is None:
            return _frozen(_map_boxes(_scale, self.mean, self.variance))
        return _frozen(_map_boxes(_scale, self.mean, self.variance, self._epsilon))

    @overload
    @classmethod
    def fit(
        cls,
        batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any],
        field: Literal["observations"] = ...,
    ) -> "Normalizer[NestT]": ...
    @overload
    @classmethod
    def fit(
        cls,
        batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any],
        field: Literal["actions"],
    ) -> "Normalizer[ActT]": ...
    @overload
    @classmethod
    def fit(
        cls, batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any], field: str
    ) -> Self: ...
    @classmethod
    def fit(cls, batch: Any, field: str = "observations") -> Any:
        """Measure a field over every step of any batch or `Dataset`."""
        choose("field", field, "observations", "actions")
        source = batch if isinstance(batch, TimeStepBatch) else runs_of(batch, "Normalizer.fit()")
        if not source.num_steps:
            raise ValueError("The batch is empty, so there is nothing to fit a Normalizer to.")
        specs = getattr(source.env_spec, f"_{field[:-1]}_leaves")
        size = max(1, _CHUNK // (1 + sum(leaf.low.size for _, leaf in leaves(specs))))

        def measure(start: int) -> _Moments:
            stop = min(start + size, source.num_steps)
            nest = _read(source, field, start, stop)
            found = map_with_paths(functools.partial(_measure, field, start), specs, nest)
            nests = (map_leaves(operator.itemgetter(i), found) for i in range(3))
            return _Moments(stop - start, *nests)

        whole = functools.reduce(_pool, map(measure, range(0, source.num_steps, size)))
        return cls(field, whole.steps, whole.mean, whole.variance, epsilon=whole.epsilon)

    @property
    def std(self) -> ObsT:
        """The population standard deviation, in a nest like `mean`."""
        std: ObsT = _map_boxes(np.sqrt, self.variance)
        return std

    def merge(self, other: "Normalizer[Any]") -> Self:
        """The normalizer that fitting both sets of steps together would give."""
        if not isinstance(other, Normalizer):
            raise TypeError(f"merge() needs a Normalizer, but got a {type(other).__name__}.")
        ours, theirs = (
            {place(n.field, path): getattr(x, "shape", None) for path, x in leaves(n.mean)}
            for n in (self, other)
        )
        if ours != theirs:
            raise ValueError(f"Normalizers of different shapes cannot merge: {ours} and {theirs}.")
        both = _pool(*(_Moments(n.count, n.mean, n.variance, n._epsilon) for n in (self, other)))
        return type(self)(self.field, both.steps, both.mean, both.variance, epsilon=both.epsilon)

    @overload
    def normalize(self, nest: list[Any] | float) -> NDArray[Any]: ...
    @overload
    def normalize(self, nest: NestT) -> NestT: ...
    def normalize(self, nest: Nest) -> Nest:
        """`(x - mean) / std` for each Box. An entry that varied only by rounding is only shifted.

        `nest` is one value of the field, or has any leading axes, in arrays or tensors. Floats
        keep their dtype, and integers become float32.
        """
        return self._apply(nest, inverse=False)

    @overload
    def invert(self, nest: list[Any] | float) -> NDArray[Any]: ...
    @overload
    def invert(self, nest: NestT) -> NestT: ...
    def invert(self, nest: Nest) -> Nest:
        """Undo `normalize`. The result is in floats, whatever the space."""
        return self._apply(nest, inverse=True)

    def _apply(self, nest: Nest, inverse: bool) -> Nest:
        def convert(path: KeyPath, x: Array, mean: Array, scale: Array) -> Array:
            if mean is None:
                return x
            require_real(x, self.field, path)
            if is_tensor(x):
                y = self._apply_to_tensor(path, x, mean, scale, inverse)
                dtype = x.dtype if x.is_floating_point() else library(x).float32
            else:
                wide = x.astype(np.float64, copy=False)
                y = np.asarray(wide * scale + mean if inverse else (wide - mean) / scale)
                dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float32)
            if dtype.itemsize < 4:
                return narrow((self.field, *path), y, dtype, "Pass float32 values.")
            return y.to(dtype) if is_tensor(y) else y.astype(dtype, copy=False)

        found = match_arrays(self.mean, nest, self.field)
        return map_with_paths(convert, found, self.mean, self._scale)

    def _apply_to_tensor(
        self, path: KeyPath, x: Array, mean: Array, scale: Array, inverse: bool
    ) -> Array:
        if arrays.widest_float(x.device) is np.float64:
            mean, scale = self._on_device(x.device, path, lambda: (mean, scale))
            return x.double() * scale + mean if inverse else (x.double() - mean) / scale
        # With no float64, the mean is in two parts: what x's kind of number holds, and the rest.
        dtype = np.float32 if x.is_floating_point() else np.int64

        def split() -> tuple[Array, ...]:
            most = mean.astype(dtype)
            return most, (mean - most).astype(np.float32), scale.astype(np.float32)

        most, rest, scale = self._on_device(x.device, (path, dtype), split)
        x = x.to(most.dtype)
        return x * scale + rest + most if inverse else (x - most - rest) / scale

    def _on_device(self, device: Any, key: object, make: Callable[[], Any]) -> list[Array]:
        """The arrays that `make` gives, as tensors. They are made and sent once for each key."""
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling():
            return [torch.as_tensor(x, device=device) for x in make()]
        if (device, key) not in self._sent:
            with torch.inference_mode(False):  # or no backward pass could use them later
                staged = [torch.tensor(x, device="cpu") for x in make()]
                sent = [x.to(device, non_blocking=device.type == "cuda") for x in staged]
            self._sent[device, key] = sent
        return self._sent[device, key]

    def to_json(self) -> str:
        """The normalizer as JSON text, which `from_json` reads back exactly."""
        nests = {"mean": _encode(self.mean), "variance": _encode(self.variance)}
        nests["epsilon"] = _encode(self._epsilon)
        return json.dumps(_FORMAT | {"field": self.field, "count": self.count} | nests)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Anything else is a ValueError."""
        try:
            saved = json.loads(text)
            if (found := {key: saved[key] for key in _FORMAT}) != _FORMAT:
                raise ValueError(f"it has {found}, where {_FORMAT} was expected")
            mean, variance = _decode(saved["mean"]), _decode(saved["variance"])
            match(mean, variance, "variance", _check_variance)
            if (epsilon := _decode(saved.get("epsilon"))) is not None:
                match(mean, epsilon, "epsilon", _check_epsilon)
            count = positive("count", saved["count"])
            return cls(str(saved["field"]), count, mean, variance, epsilon=epsilon)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"The text is not a saved Normalizer: {error!r}") from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Normalizer):
            return NotImplemented
        return equal_objects(
            *((n.field, n.count, n.mean, n.variance, n._scale) for n in (self, other))
        )

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"Normalizer({self.field} of {self.count} steps)"


def _map_boxes(fn: Callable[..., Any], *nests: Nest) -> Nest:
    return map_leaves(lambda *xs: None if xs[0] is None else np.asarray(fn(*xs)), *nests)


class _Moments(NamedTuple):
    steps: int
    mean: Nest
    variance: Nest
    epsilon: Nest


def _pool(first: _Moments, second: _Moments) -> _Moments:
    """The moments of two sets of steps together."""
    steps = first.steps + second.steps
    p, q = first.steps / steps, second.steps / steps
    gaps = _map_boxes(lambda a, b: b - a, first.mean, second.mean)
    mean = _map_boxes(lambda a, gap: a + q * gap, first.mean, gaps)
    variance = _map_boxes(
        lambda a, b, gap: p * a + q * b + p * q * gap**2, first.variance, second.variance, gaps
    )
    known = [part.epsilon for part in (first, second) if part.epsilon is not None]
    return _Moments(steps, mean, variance, _map_boxes(min, known[0], known[-1]) if known else None)


def _read(source: Any, field: str, start: int, stop: int) -> Nest:
    """The field at these step numbers."""
    if isinstance(source, TimeStepBatch):
        return getattr(source[start:stop], field)
    table = source._table
    return table.take([field], table.index.locate(np.arange(start, stop))[1])[field]


def _measure(field: str, start: int, path: KeyPath, leaf: Leaf, x: Array) -> list[Any]:
    """The mean, variance and machine epsilon of rows that begin at step `start`."""
    if leaf.kind != "Box":
        return [None] * 3
    given = arrays.to_host(x)
    if not (finite := np.isfinite(given)).all():
        row = start + int(finite.argmin()) // leaf.low.size
        message = f"{place(field, path)} is infinite at row {row}, so it has no mean."
        raise BatchError(message, field, path, row)
    values = given.astype(np.float64)
    if not holds(values.dtype, given):
        warn(f"{place(field, path)} has {given.dtype} values that float64 rounds.", DataWarning)
    epsilon = library(x).finfo(x.dtype).eps if given.dtype.kind == "f" else 0
    if epsilon and leaf.dtype.kind == "f" and leaf.dtype < given.dtype and holds(leaf.dtype, given):
        epsilon = max(epsilon, np.finfo(leaf.dtype).eps)  # they may have been widened since
    # Measured from the first row, an entry that never varies has a variance of exactly 0.
    origin = values[0].copy()
    values -= origin
    return [np.asarray(v, np.float64) for v in (origin + values.mean(0), values.var(0), epsilon)]


def _scale(mean: Array, variance: Array, epsilon: Array = 0) -> Array:
    """The standard deviation, or 1 where that is at most the gap between adjacent floats."""
    std = np.sqrt(variance)
    gap = np.spacing(np.abs(mean) + std) * (epsilon / np.finfo(np.float64).eps)
    return np.where(std > 1.01 * gap, std, 1.0)  # the margin is for rounding in `std` itself


def _check_variance(path: KeyPath, mean: Array, x: Array) -> None:
    if mean is not None and not (np.shape(x) == mean.shape and np.all(x >= 0)):
        raise ValueError(f"{place('variance', path)} is negative or misshapen")


def _check_epsilon(path: KeyPath, mean: Array, x: Array) -> None:
    if mean is not None and not (np.shape(x) == () and 0 <= x < 1):
        raise ValueError(f"{place('epsilon', path)} is not a number from 0 to 1")


def _encode(nest: Nest) -> Any:
    if isinstance(nest, dict):
        return {"dict": [[key, _encode(sub)] for key, sub in nest.items()]}
    if isinstance(nest, tuple):
        return {"tuple": [_encode(sub) for sub in nest]}
    return None if nest is None else {"shape": nest.shape, "values": nest.ravel().tolist()}


def _decode(saved: Any) -> Nest:
    if saved is None:
        return None
    if "dict" in saved:
        return FrozenDict({key: _decode(sub) for key, sub in saved["dict"]})
    if "tuple" in saved:
        return tuple(map(_decode, saved["tuple"]))
    return np.asarray_chkfinite(saved["values"], np.float64).reshape(saved["shape"])
