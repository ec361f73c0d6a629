"""Scaling observations or actions by statistics of the data."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar, overload

import attrs
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from garage_batches.batches.base import BatchBase
from garage_batches.batches.fields import StepFields
from garage_batches.batches.window_edits import mask_of
from garage_batches.batches.windows import PADDINGS, WindowBatch
from garage_batches.core import arrays
from garage_batches.core.arguments import choose, type_of
from garage_batches.core.arrays import Array, is_tensor, library
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import equal_objects
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.narrowing import narrow
from garage_batches.core.nest import (
    Nest,
    leaves,
    map_leaves,
    map_with_paths,
    match,
    member,
    with_leaves,
)
from garage_batches.core.ownership import freeze
from garage_batches.core.schema import contents, schema, trusted
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import RunSource
from garage_batches.core.types import ActT, ObsT, Parametrized
from garage_batches.transforms import normalizer_json
from garage_batches.transforms.flatten import match_arrays, require_real
from garage_batches.transforms.members import chosen_paths, pooled_axes, shared_keys, with_members
from garage_batches.transforms.readings import Numbered, Sampled, Stored
from garage_batches.transforms.statistics import (
    Meter,
    Moments,
    pooled_rows,
    quantiles,
    without_noise,
)

if TYPE_CHECKING:
    from garage_batches.sampling.sampler import Sampler

Axes: TypeAlias = int | Sequence[int] | Mapping[Any, int | Sequence[int]]
"""Axes of a space's shape, or a dict of them by key."""

NestT = TypeVar("NestT")
B = TypeVar("B", bound=StepFields[Any, Any, Any])

_STATISTICS = Moments._fields[1:]


def _frozen(nest: Nest) -> Nest:
    return map_leaves(freeze, nest)


@attrs.frozen(eq=False, repr=False)
class Normalizer(Parametrized, Generic[ObsT]):
    """A shift and a scale for each entry of each Box in a field. Frozen; made by `fit`.

    Other spaces, and keys that were not chosen, have None for statistics. Their values pass through
    unchanged. An entry whose spread is nothing, or only rounding, is only shifted.

    Attributes:
        field: "observations" or "actions".
        count: The number of steps that it was fitted to, or of a sampler's items.
        mean: A nest like the space, with a float64 array of the shape of each Box. Pooled axes
            have the size 1.
        variance: Likewise, the population variance.
        method: "standard", "minmax" or "quantile".
        low: Likewise, what becomes -1: the least value, or the 1st percentile. None for "standard".
        high: Likewise, what becomes 1.
    """

    field: str
    count: int
    mean: ObsT = attrs.field(converter=_frozen)
    variance: ObsT = attrs.field(converter=_frozen)
    method: Literal["standard", "minmax", "quantile"] = attrs.field(
        default="standard", kw_only=True
    )
    low: ObsT | None = attrs.field(default=None, kw_only=True, converter=_frozen)
    high: ObsT | None = attrs.field(default=None, kw_only=True, converter=_frozen)
    # The machine epsilon of the values that each Box held, or 0 for integers. None if not known.
    _epsilon: Nest = attrs.field(default=None, kw_only=True, converter=_frozen)
    # How many values are behind each Box's statistics. None if that is `count` for all.
    _counts: Nest = attrs.field(default=None, kw_only=True, converter=_frozen)
    # Whether any axis was pooled. If so, a statistic's axis of size 1 stands for any size.
    _pooled: bool = attrs.field(default=False, kw_only=True)
    _shift: Nest = attrs.field(init=False)
    _scale: Nest = attrs.field(init=False)
    _sent: dict[Any, list[Array]] = attrs.field(init=False, factory=dict)
    # The latest specs that `apply` met, as of a mixture's members, and those that it made of them.
    _specs: list[tuple[EnvSpec, EnvSpec]] = attrs.field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        shift, spread = self.mean, self.std
        if self.method != "standard":
            shift = _map_boxes(lambda a, b: a + (b / 2 - a / 2), self.low, self.high)
            # The greater half, so that rounding never takes either end outside [-1, 1].
            spread = _map_boxes(
                lambda x, a, b: np.maximum(x - a, b - x), shift, self.low, self.high
            )
        known = [] if self._epsilon is None else [self._epsilon]
        object.__setattr__(self, "_shift", _frozen(shift))
        object.__setattr__(self, "_scale", _frozen(_map_boxes(_scale, shift, spread, *known)))

    @overload
    @classmethod
    def fit(
        cls,
        batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any],
        field: Literal["observations"] = ...,
        *,
        method: Literal["standard", "minmax", "quantile"] = ...,
        keys: Iterable[Hashable] | None = ...,
        axes: Axes | None = ...,
    ) -> "Normalizer[NestT]": ...
    @overload
    @classmethod
    def fit(
        cls,
        batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any],
        field: Literal["actions"],
        *,
        method: Literal["standard", "minmax", "quantile"] = ...,
        keys: Iterable[Hashable] | None = ...,
        axes: Axes | None = ...,
    ) -> "Normalizer[ActT]": ...
    @overload
    @classmethod
    def fit(
        cls,
        batch: BatchBase[NestT, ActT, Any] | RunSource[NestT, ActT, Any],
        field: str,
        *,
        method: Literal["standard", "minmax", "quantile"] = ...,
        keys: Iterable[Hashable] | None = ...,
        axes: Axes | None = ...,
    ) -> Self: ...
    @overload
    @classmethod
    def fit(
        cls,
        batch: "Sampler[object]",
        field: str = ...,
        *,
        method: Literal["standard", "minmax", "quantile"] = ...,
        keys: Iterable[Hashable] | None = ...,
        axes: Axes | None = ...,
    ) -> "Normalizer[Any]": ...
    @classmethod
    def fit(
        cls,
        batch: Any,
        field: str = "observations",
        *,
        method: Literal["standard", "minmax", "quantile"] = "standard",
        keys: Iterable[Hashable] | None = None,
        axes: Axes | None = None,
    ) -> Any:
        """Measure a field over every step, in memory that does not grow with their number.

        Args:
            batch: Any batch but windows, a `Dataset`, or a sampler. Of a sampler, the valid slots
                of every item count once, whatever its weights, and nothing is drawn.
            field: "observations" or "actions".
            method: "standard" gives a mean of 0 and a variance of 1. "minmax" maps the least and
                greatest values to -1 and 1. "quantile" maps the 1st and 99th percentiles there,
                exactly as `np.quantile` has them, and reads the data a few times over. Where they
                span only noise, `low` and `high` are both their middle.
            keys: The members of a Dict or Tuple to measure; no other is read. A tuple of keys
                names a member of a member. By default, all.
            axes: Axes of the space's shape that share their statistics: `(0, 1)` gives one for each
                channel of an [H, W, C] image. A Box that lacks any of them is not pooled. A dict
                gives each key its own.
        """
        choose("field", field, "observations", "actions")
        choose("method", method, *normalizer_json.METHODS)
        source = (Sampled if isinstance(batch, Numbered) else Stored)(batch, field)
        boxes = _chosen_boxes(source, field, keys)
        pools = pooled_axes(axes, boxes, source.specs, field)
        meters = {path: Meter(x, field, path, method != "standard") for path, x in boxes.items()}
        for path, x in source.read(list(boxes)):
            meters[path].add(x)

        def measured(path: KeyPath) -> Moments:
            def read() -> Iterator[Array]:
                return (pooled_rows(x, pools[path]) for _, x in source.read([path]))

            found = meters[path].result(pools[path])
            if method != "quantile":
                return found
            low, high = quantiles(read, found.steps, (0.01, 0.99))
            low, high = without_noise(low, high, found)
            return found._replace(low=low, high=high)

        found = [measured(path) if path in boxes else None for path, _ in leaves(source.specs)]
        pooled = any(pools.values())
        return cls._of_moments(field, source.steps, method, pooled, source.specs, found)

    @classmethod
    def _of_moments(
        cls,
        field: str,
        count: int,
        method: Any,
        pooled: bool,
        nest: Nest,
        boxes: list[Moments | None],
    ) -> Self:
        """`boxes` has an entry for each leaf of `nest`."""

        def statistic(name: str) -> Nest:
            values = [box and getattr(box, name) for box in boxes]
            if any(box and x is None for box, x in zip(boxes, values, strict=True)):
                return None
            return _map_boxes(np.asarray, with_leaves(nest, values))

        names = _STATISTICS[: 3 if method == "standard" else None]
        nests = {name: statistic(name) for name in names}
        if any(box and box.steps != count for box in boxes):
            nests["counts"] = _map_boxes(np.float64, statistic("steps"))
        return cls(field, count, method=method, pooled=pooled, **nests)

    def _statistics(self) -> dict[str, Nest]:
        nests = self.mean, self.variance, self._epsilon, self.low, self.high
        return dict(zip(_STATISTICS, nests, strict=True))

    @property
    def std(self) -> ObsT:
        """The population standard deviation, in a nest like `mean`."""
        std: ObsT = _map_boxes(np.sqrt, self.variance)
        return std

    def merge(self, other: "Normalizer[Any]") -> Self:
        """The normalizer that fitting both sets of steps together would give. Not for quantiles."""
        if not isinstance(other, Normalizer):
            raise TypeError(f"merge() needs a Normalizer, but got a {type(other).__name__}.")
        if "quantile" in (self.method, other.method):
            raise ValueError(
                "Normalizers by quantile cannot merge, since the percentiles of the parts do not "
                "give those of the whole. Concatenate the data, and fit that."
            )
        if self.method != other.method:
            raise ValueError(f"A {self.method!r} Normalizer cannot merge with a {other.method!r}.")
        ours, theirs = (
            {place(n.field, path): getattr(x, "shape", None) for path, x in leaves(n.mean)}
            for n in (self, other)
        )
        if ours != theirs:
            raise ValueError(f"Normalizers of different shapes cannot merge: {ours} and {theirs}.")

        def box(n: Normalizer[Any], path: KeyPath) -> Moments:
            found: Any = (x if x is None else member(x, path) for x in n._statistics().values())
            return Moments(n.count if n._counts is None else int(member(n._counts, path)), *found)

        boxes = [
            None if mean is None else box(self, path).pool(box(other, path))
            for path, mean in leaves(self.mean)
        ]
        count, pooled = self.count + other.count, self._pooled and other._pooled
        return self._of_moments(self.field, count, self.method, pooled, self.mean, boxes)

    @overload
    def normalize(self, nest: list[Any] | float) -> NDArray[Any]: ...
    @overload
    def normalize(self, nest: NestT) -> NestT: ...
    def normalize(self, nest: Nest) -> Nest:
        """Shift and scale each Box. Nothing is clipped.

        `nest` is one value of the field, or has any leading axes, in arrays or tensors. A dict may
        have only some of its keys. Floats keep their dtype, and integers become float32.
        """
        return self._apply(nest, inverse=False)

    @overload
    def invert(self, nest: list[Any] | float) -> NDArray[Any]: ...
    @overload
    def invert(self, nest: NestT) -> NestT: ...
    def invert(self, nest: Nest) -> Nest:
        """Undo `normalize`. The result is in floats, whatever the space."""
        return self._apply(nest, inverse=True)

    def apply(self, batch: B) -> B:
        """The batch with its field normalised, next, last and final observations included.

        In the new spec, each normalised Box is one of floats with no bounds. Windows keep their
        masks, and zero padding stays zero.
        """
        if not isinstance(batch, StepFields):
            raise TypeError(f"apply() needs a batch, but got a {type_of(batch)}.")
        env_spec, fields = self._spec_for(batch.env_spec), contents(batch)

        def convert(masks: Nest, path: KeyPath, x: Array) -> Array:
            y = self._convert(False, path, x)
            if masks is not None and y is not x:
                _restore_zero_padding(x, y, mask_of(masks, path), fields["_padding"])
            return y

        for field in schema(type(batch)):
            if field.holds == self.field[:-1] and (nest := fields[field.name]) is not None:
                masks = batch.valids[field.name] if isinstance(batch, WindowBatch) else None
                fields[field.name] = map_with_paths(functools.partial(convert, masks), nest)
        return trusted(type(batch), env_spec, fields, batch.unknown)

    def _spec_for(self, env_spec: EnvSpec) -> EnvSpec:
        """The spec of what `apply` makes, if the normalizer suits this one."""
        for met, made in self._specs:
            if met is env_spec:
                return made

        def unbounded(path: KeyPath, mean: Array, leaf: Any) -> Any:
            if mean is None:
                return None
            shape = leaf.shape if getattr(leaf, "kind", None) == "Box" else None
            if shape is None or not self._fits(mean, shape):
                found = "no Box" if shape is None else f"one of shape {shape}"
                raise BatchError(
                    f"The Normalizer was fitted to a Box of shape {mean.shape} at "
                    f"{place(self.field, path)}, but the batch has {found} there.",
                    self.field,
                    path,
                )
            dtype = leaf.dtype if leaf.dtype.kind == "f" else np.dtype(np.float32)
            return spaces.Box(-np.inf, np.inf, shape, dtype.type)

        name, specs = f"{self.field[:-1]}_space", getattr(env_spec, f"_{self.field[:-1]}_leaves")
        boxes = match(shared_keys(self.mean, specs, self.field), specs, self.field, unbounded)
        space = with_members(getattr(env_spec, name), boxes)
        made = attrs.evolve(env_spec, **{name: space})
        self._specs[:] = [*self._specs[-15:], (env_spec, made)]
        return made

    def _fits(self, statistic: Array, shape: tuple[int, ...]) -> bool:
        """Whether a shape ends in that of a statistic, or in any that was pooled to it."""
        last = zip(statistic.shape[::-1], shape[::-1], strict=False)
        return len(shape) >= statistic.ndim and all(
            a == b or (a == 1 and self._pooled) for a, b in last
        )

    def _apply(self, nest: Nest, inverse: bool) -> Nest:
        means = shared_keys(self.mean, nest, self.field)
        found = match_arrays(map_leaves(lambda _: None, means), nest, self.field)
        for path, mean in leaves(means):
            if mean is not None and not self._fits(mean, shape := tuple(member(found, path).shape)):
                message = f"has shape {shape}, which must end in {mean.shape}."
                raise BatchError(f"{place(self.field, path)} {message}", self.field, path)
        return map_with_paths(lambda path, x: self._convert(inverse, path, x), found)

    def _convert(self, inverse: bool, path: KeyPath, x: Array) -> Array:
        shift, scale = member(self._shift, path), member(self._scale, path)
        if shift is None:
            return x
        require_real(x, self.field, path)
        if is_tensor(x):
            y = self._apply_to_tensor(path, x, shift, scale, inverse)
            dtype = x.dtype if x.is_floating_point() else library(x).float32
        else:
            wide = x.astype(np.float64, copy=False)
            y = np.asarray(wide * scale + shift if inverse else (wide - shift) / scale)
            dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.float32)
        if dtype.itemsize >= 4 and is_tensor(y):
            return y.to(dtype)
        if not is_tensor(y):
            with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
                return y.astype(dtype, copy=False)
        return narrow((self.field, *path), y, dtype, "Pass wider floats.", may_vanish=True)

    def _apply_to_tensor(
        self, path: KeyPath, x: Array, shift: Array, scale: Array, inverse: bool
    ) -> Array:
        if arrays.widest_float(x.device) is np.float64:
            shift, scale = self._on_device(x.device, path, lambda: (shift, scale))
            return x.double() * scale + shift if inverse else (x.double() - shift) / scale
        # With no float64, the shift is in two parts: what x's kind of number holds, and the rest.
        dtype = np.float32 if x.is_floating_point() else np.int64

        def split() -> tuple[Array, ...]:
            most = shift.astype(dtype)
            return most, (shift - most).astype(np.float32), scale.astype(np.float32)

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
        plain = self == Normalizer(self.field, self.count, self.mean, self.variance)
        method = None if plain else self.method
        nests = self._statistics() | ({} if self._counts is None else {"counts": self._counts})
        return normalizer_json.dumps(self.field, self.count, method, self._pooled, nests)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Anything else is a ValueError."""
        try:
            return cls(**normalizer_json.loads(text))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"The text is not a saved Normalizer: {error!r}") from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Normalizer):
            return NotImplemented
        return equal_objects(self._compared(), other._compared())

    def _compared(self) -> tuple[Any, ...]:
        statistics = self.mean, self.variance, self.low, self.high, self._scale, self._counts
        return self.method, self.field, self.count, self._pooled, statistics

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        method = "" if self.method == "standard" else f", by {self.method}"
        return f"Normalizer({self.field} of {self.count} steps{method})"


def _chosen_boxes(source: Stored | Sampled, field: str, keys: Any) -> dict[KeyPath, Leaf]:
    """The Boxes to measure. Windows by key hold only some of their space's."""
    paths = source.paths
    if keys is not None:
        starts = chosen_paths(keys, source.specs, field)
        paths = [path for path in paths if any(path[: len(x)] == x for x in starts)]
        for start in starts:
            if not any(path[: len(start)] == start for path in paths) and member(
                source.specs, start
            ):
                raise ValueError(f"The sampler's offsets do not name {place(field, start)}.")
    return {path: leaf for path in paths if (leaf := member(source.specs, path)).kind == "Box"}


def _map_boxes(fn: Callable[..., Any], *nests: Nest) -> Nest:
    return map_leaves(lambda *xs: None if xs[0] is None else np.asarray(fn(*xs)), *nests)


def _restore_zero_padding(x: Array, y: Array, valid: Array, kinds: Array | None) -> None:
    """Write zeros in `y`, which was made of the windows `x`, where `x` has zero padding."""
    # Few windows have padding, but to find them on a device the host would have to wait.
    some = slice(None) if is_tensor(valid) and not valid.is_cpu else arrays.nonzero(~valid.all(1))
    valid, row = valid[some], x.shape[2:]
    zero = (x[some] == 0).reshape(*valid.shape, math.prod(row)).all(-1)
    # Windows that an earlier release pickled do not say, but repeated padding is like its edge.
    repeated = (zero[:, 1:] & zero[:, :-1] & (valid[:, 1:] != valid[:, :-1])).any(-1)[:, None]
    if kinds is not None:
        repeated = library(y).where(kinds[some] == 0, repeated, kinds[some] == PADDINGS["repeat"])
    padding = zero & ~valid & ~repeated
    y[some] = library(y).where(padding.reshape(*valid.shape, *[1] * len(row)), 0, y[some])


def _scale(shift: Array, spread: Array, epsilon: Array = 0) -> Array:
    """The spread, or 1 where that is at most the gap between adjacent floats."""
    gap = np.spacing(np.abs(shift) + spread) * (epsilon / np.finfo(np.float64).eps)
    return np.where(spread > 1.01 * gap, spread, 1.0)  # the margin is for rounding in the spread
