"""Standardising observations or actions with statistics of the data."""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core import arrays
from garage_batches.core.arguments import choose, positive
from garage_batches.core.arrays import Array
from garage_batches.core.equality import equal_objects
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.ownership import freeze
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import RunSource
from garage_batches.transforms.flatten import matching_arrays
from garage_batches.transforms.gather import ordered

_FORMAT = {"format": "garage_batches.Normalizer", "version": 1}
# Values are read this many at a time, so that a data set need not fit in memory.
_CHUNK = 1 << 18


def _frozen(nest: Nest) -> Nest:
    return map_leaves(freeze, nest)


@attrs.frozen(eq=False, repr=False)
class Normalizer:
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
    mean: Nest = attrs.field(converter=_frozen)
    variance: Nest = attrs.field(converter=_frozen)

    @classmethod
    def fit(cls, batch: BatchBase[Any, Any, Any] | RunSource, field: str = "observations") -> Self:
        """Measure a field over every step of any batch or `Dataset`."""
        choose("field", field, "observations", "actions")
        source = batch if isinstance(batch, TimeStepBatch) else ordered(batch, "Normalizer.fit()")
        if not source.num_steps:
            raise ValueError("The batch is empty, so there is nothing to fit a Normalizer to.")
        specs = getattr(source.env_spec, f"_{field[:-1]}_leaves")
        size = max(1, _CHUNK // (1 + sum(leaf.low.size for _, leaf in leaves(specs))))

        def measure(start: int) -> Any:
            rows = np.arange(start, min(start + size, source.num_steps))
            if isinstance(source, TimeStepBatch):
                nest = getattr(source[start : start + size], field)
            else:
                nest = source._read_rows(field, rows)
            found = map_with_paths(functools.partial(_moments, field, start), specs, nest)
            means, variances = (map_leaves(operator.itemgetter(i), found) for i in (0, 1))
            return cls(field, len(rows), means, variances)

        fitted: Self = functools.reduce(cls.merge, map(measure, range(0, source.num_steps, size)))
        return fitted

    @property
    def std(self) -> Nest:
        """The population standard deviation, in a nest like `mean`."""
        return _map_boxes(np.sqrt, self.variance)

    def merge(self, other: "Normalizer") -> Self:
        """The normalizer that fitting both sets of steps together would give."""
        if not isinstance(other, Normalizer):
            raise TypeError(f"merge() needs a Normalizer, but got a {type(other).__name__}.")
        ours, theirs = (
            {place(n.field, path): getattr(x, "shape", None) for path, x in leaves(n.mean)}
            for n in (self, other)
        )
        if ours != theirs:
            raise ValueError(f"Normalizers of different shapes cannot merge: {ours} and {theirs}.")
        count = self.count + other.count
        p, q = self.count / count, other.count / count
        gaps = _map_boxes(lambda a, b: b - a, self.mean, other.mean)
        mean = _map_boxes(lambda a, gap: a + q * gap, self.mean, gaps)
        variance = _map_boxes(
            lambda a, b, gap: p * a + q * b + p * q * gap**2, self.variance, other.variance, gaps
        )
        return type(self)(self.field, count, mean, variance)

    def normalize(self, nest: Nest) -> Nest:
        """`(x - mean) / std` for each Box. An entry that never varied is only shifted.

        `nest` is one value of the field, or has any leading axes, in arrays or tensors. Floats
        keep their dtype, and integers become float32.
        """
        return self._apply(lambda x, mean, scale: (x - mean) / scale, nest)

    def invert(self, nest: Nest) -> Nest:
        """Undo `normalize`. The result is in floats, whatever the space."""
        return self._apply(lambda x, mean, scale: x * scale + mean, nest)

    def _apply(self, formula: Callable[[Array, Array, Array], Array], nest: Nest) -> Nest:
        found = matching_arrays(self.mean, nest, self.field)

        def convert(path: KeyPath, mean: Array, variance: Array) -> Array:
            x = found[path]
            if mean is None:
                return x
            device, scale = arrays.device_of(x), np.where(variance > 0, np.sqrt(variance), 1.0)
            statistics = (arrays.to_device(s, device) for s in (mean, scale))
            y = formula(arrays.astype(x, np.float64), *statistics)
            if device is None:
                return np.asarray(y, x.dtype if x.dtype.kind == "f" else np.float32)
            return y.to(x.dtype) if x.is_floating_point() else y.float()

        return map_with_paths(convert, self.mean, self.variance)

    def to_json(self) -> str:
        """The normalizer as JSON text, which `from_json` reads back exactly."""
        nests = {"mean": _encode(self.mean), "variance": _encode(self.variance)}
        return json.dumps(_FORMAT | {"field": self.field, "count": self.count} | nests)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Anything else is a ValueError."""
        try:
            saved = json.loads(text)
            if (found := {key: saved[key] for key in _FORMAT}) != _FORMAT:
                raise ValueError(f"it has {found}, where {_FORMAT} was expected")
            mean, variance = _decode(saved["mean"]), _decode(saved["variance"])
            spreads = matching_arrays(mean, variance, "variance")
            for path, x in leaves(mean):
                if x is not None and not (
                    spreads[path].shape == x.shape and (spreads[path] >= 0).all()
                ):
                    raise ValueError(f"{place('variance', path)} is negative or misshapen")
            return cls(str(saved["field"]), positive("count", saved["count"]), mean, variance)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"The text is not a saved Normalizer: {error!r}") from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Normalizer):
            return NotImplemented
        return equal_objects(*(attrs.astuple(n, recurse=False) for n in (self, other)))

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"Normalizer({self.field} of {self.count} steps)"


def _map_boxes(fn: Callable[..., Any], *nests: Nest) -> Nest:
    return map_leaves(lambda *xs: None if xs[0] is None else np.asarray(fn(*xs)), *nests)


def _moments(field: str, start: int, path: KeyPath, leaf: Leaf, x: Array) -> list[Any]:
    """The mean and variance of rows that begin at step `start`."""
    if leaf.kind != "Box":
        return [None, None]
    values: NDArray[np.float64] = arrays.to_host(x).astype(np.float64)
    if not (finite := np.isfinite(values)).all():
        row = start + int(finite.argmin()) // leaf.low.size
        message = f"{place(field, path)} is infinite at row {row}, so it has no mean."
        raise BatchError(message, field, path, row)
    # Measured from the first row, an entry that never varies has a variance of exactly 0.
    origin = values[0].copy()
    values -= origin
    return [np.asarray(origin + values.mean(0)), np.asarray(values.var(0))]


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
