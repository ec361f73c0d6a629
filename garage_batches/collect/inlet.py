"""Checking what environments and policies hand over, on every call and before any cast."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from garage_batches.collect.autoreset import Autoreset
from garage_batches.core.arrays import (
    Array,
    is_tensor,
    take,
    to_device,
    to_host,
    torch_dtype,
    zeros,
)
from garage_batches.core.checks import matching_keys
from garage_batches.core.converting import copy_to_numpy
from garage_batches.core.errors import BatchError, BoundsWarning, KeyPath, place, warn
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf

Strays = Literal["refuse", "warn", "keep"]
"""What to do about a value outside a float Box."""

# Bounds of rows up to this size are repeated for each environment, as numpy broadcasts them slowly.
_SMALL_ROW = 256
# torch can compare these, and no wider unsigned integers.
_TENSOR_KINDS = {"bool": "b", "uint8": "u"} | {f"int{bits}": "i" for bits in (8, 16, 32, 64)}


class _Sieve:
    """A quick test of one leaf, on the host or a device. What it passes certainly fits."""

    def __init__(self, leaf: Leaf, num_envs: int, device: Any) -> None:
        self.leaf, self._num_envs, self._device = leaf, num_envs, device
        self._kinds = "" if leaf.kind == "Text" else leaf.dtype_kinds
        self._shape = leaf.shape
        self._filled: Any = ()  # the dtype of which every value fits, if there is one
        if self._kinds:
            self.set_bounds(leaf.low, leaf.high)

    def set_bounds(self, low: Any, high: Any) -> None:
        leaf, dtype = self.leaf, self.leaf.dtype
        least: Any
        most: Any
        if dtype.kind == "f":
            # Finite, so that a value which would overflow the dtype is looked at.
            least, most = np.finfo(dtype).min, np.finfo(dtype).max
            low, high = (np.clip(bound, least, most).astype(dtype) for bound in (low, high))
        else:
            least, most = (
                (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            if (leaf.floor, leaf.ceiling) == (least, most):
                self._filled = (dtype if self._device is None else torch_dtype(dtype),)
            if dtype.kind == "u" and dtype.itemsize > 1:
                limit = np.uint64(2**63 - 1)
                low, high = (np.minimum(b, limit).astype(np.int64) for b in (low, high))
        self._uniform = self._device is None and 0 < low.size == np.sum(
            (low == low.flat[:1]) & (high == high.flat[:1])
        )
        if self._uniform:
            self._low, self._high = low.item(0), high.item(0)
        else:
            rows = self._num_envs if low.size <= _SMALL_ROW else 1
            repeated = (np.broadcast_to(b, (rows, *leaf.shape)).copy() for b in (low, high))
            self._low, self._high = (to_device(b, self._device) for b in repeated)

    def passes(self, x: Array) -> Any:
        shape, dtype = x.shape, x.dtype
        if shape[1:] != self._shape or not shape[0]:
            return False
        if dtype in self._filled:
            return True
        if type(x) is np.ndarray:
            if dtype.kind not in self._kinds or self._device is not None:
                return False
            if self._uniform:  # argmin finds a NaN too, and costs a fraction of min
                return x.item(x.argmin()) >= self._low and x.item(x.argmax()) <= self._high
        elif _tensor_kind(x) not in self._kinds:
            return False
        low, high = self._low, self._high
        if shape[0] < self._num_envs:
            low, high = low[:1], high[:1]
        if self._device is not None:
            return ((x >= low) & (x <= high)).all()
        # Searching the bytes is several times quicker than all() on a few values.
        return 0 not in (x >= low).tobytes() and 0 not in (x <= high).tobytes()


def _tensor_kind(x: Array) -> str:
    name = str(x.dtype).removeprefix("torch.")
    return "f" if x.is_floating_point() else _TENSOR_KINDS.get(name, "?")


class Inlet:
    """Receives one field from N environments, as a list of checked arrays, one for each leaf."""

    def __init__(self, name: str, specs: Nest, clock: Autoreset, strays: Strays) -> None:
        self.name, self.specs = name, specs
        self.leaves: list[Leaf] = [leaf for _, leaf in leaves(specs)]
        self._clock, self._device, self._strays = clock, clock.device, strays
        self._sieves = {p: _Sieve(leaf, clock.num_envs, clock.device) for p, leaf in leaves(specs)}
        plain = type(specs) is Leaf and clock.device is None
        self._usual_shape = (clock.num_envs, *specs.shape) if plain else None

    def nest(self, arrays: list[Array]) -> Nest:
        """Arrange one array per leaf as the space is."""
        if type(self.specs) is Leaf:
            return arrays[0]
        remaining = iter(arrays)
        return _thawed(map_leaves(lambda _: next(remaining), self.specs))

    def hand_out(self, arrays: list[Array]) -> Nest:
        """Copies of stored rows, in the form that the environment takes and gives."""
        if self._clock.single:
            return self.nest([x.copy()[0] for x in arrays])
        return arrays[0].copy() if self._usual_shape else self.nest([x.copy() for x in arrays])

    def allocate(self, *leading: int) -> list[Array]:
        """Storage for each leaf, in the space's dtype. Text is held as objects, on the host."""
        return [
            np.empty(leading, object)
            if leaf.kind == "Text"
            else zeros_on((*leading, *leaf.shape), leaf.dtype, self._device)
            for leaf in self.leaves
        ]

    def receive(self, value: Nest, envs: Any = None, *, reset: bool = False) -> list[Array]:
        """Check `value`, and return its arrays where the storage is, neither cast nor copied.

        `value` has a row per environment, of which `envs` picks some. If `envs` is an int, or the
        environment is a single one, `value` is that environment's alone and gains the axis.
        """
        if self._clock.single:
            envs = 0
        elif type(value) is np.ndarray and envs is None and value.shape == self._usual_shape:
            value = value if value.flags.c_contiguous else value.copy()
            if self._sieves[()].passes(value):
                return [value]
        found: list[Array] = []
        try:
            self._walk(self.specs, value, (), envs, reset, found)
        except BatchError as error:
            raise self._located(error, envs, reset) from None
        return found

    def _walk(
        self, specs: Nest, x: Any, path: KeyPath, envs: Any, reset: bool, found: list[Array]
    ) -> None:
        alone = type(envs) is int
        if type(specs) is not Leaf:
            x = tuple(x) if alone and type(x) is list and type(specs) is tuple else x
            for key in matching_keys(specs, x, self.name, path):
                self._walk(specs[key], x[key], (*path, key), envs, reset, found)
            return
        if type(x) is not np.ndarray or self._device is not None:
            if specs.kind == "Text":
                x = np.array(x, object)
            elif isinstance(x, (list, tuple)):
                x = copy_to_numpy(specs, x, self.name, path)
            x = to_device(x if is_tensor(x) else np.asarray(x), self._device)
        if alone:
            x = x[None]
        elif not x.ndim or len(x) != self._clock.num_envs:
            raise BatchError(
                f"{place(self.name, path)} has shape {tuple(x.shape)}, but needs a row for each of "
                f"the {self._clock.num_envs} environments: {(self._clock.num_envs, *specs.shape)}.",
                self.name,
                path,
            )
        elif envs is not None:
            x = take(x, envs)
        if not self._sieves[path].passes(x):
            self._examine(specs, to_host(x), path, envs, reset)
        found.append(x)

    def _examine(self, leaf: Leaf, x: NDArray[Any], path: KeyPath, envs: Any, reset: bool) -> None:
        stray = check_leaf(leaf, x, self.name, path)
        if leaf.dtype.kind == "f":
            overflowing = np.argwhere(np.isfinite(x) & (np.abs(x) > np.finfo(leaf.dtype).max[None]))
            for index in overflowing[:1].tolist():
                message = f"{place(self.name, path)} has {x[*index]}, too large for {leaf.dtype}."
                raise BatchError(message, self.name, path, index[0])
        if stray and self._strays == "refuse":
            raise stray
        if stray:
            if self._strays == "warn":
                self._strays = "keep"
                warn(
                    f"{self._located(stray, envs, reset)} Such values are kept, with no further "
                    "warning; EnvSpec(..., strict_bounds=True) refuses them.",
                    BoundsWarning,
                )
            self._sieves[path].set_bounds(np.array([-np.inf]), np.array([np.inf]))

    def _located(self, error: BatchError, envs: Any, reset: bool) -> BatchError:
        """The same fault, told by environment and step instead of by row."""
        env = envs if type(envs) is int else error.row
        if type(envs) is not int and envs is not None and env is not None:
            env = int(envs[env])
        when = f"{'At the reset before' if reset else 'At'} step {self._clock.calls}"
        where = "" if env is None else f" of environment {env}"
        text = str(error).replace(f" at row {error.row}", "", 1)
        return BatchError(f"{when}{where}: {text}", error.field, error.path, env)


def _thawed(nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: _thawed(sub) for key, sub in nest.items()}
    return tuple(map(_thawed, nest)) if isinstance(nest, tuple) else nest


def zeros_on(shape: tuple[int, ...], dtype: Any, device: Any) -> Array:
    """Zeros in a numpy dtype: a tensor on `device`, or a numpy array for None."""
    return zeros(shape, to_device(np.empty(0, dtype), device))
