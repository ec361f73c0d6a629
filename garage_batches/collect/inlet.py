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
    zeros_on,
)
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.errors import BatchError, BoundsWarning, KeyPath, place, warn
from garage_batches.core.nest import Nest, leaves, with_leaves
from garage_batches.core.spaces import Leaf
from garage_batches.core.validate import matching_keys
from garage_batches.core.values import Sieve, check_leaf

Strays = Literal["refuse", "warn", "keep"]
"""What to do about a value outside a float Box."""


class Inlet:
    """Receives one field from N environments, as a list of checked arrays, one for each leaf."""

    def __init__(self, name: str, specs: Nest, clock: Autoreset, strays: Strays) -> None:
        self.name, self.specs = name, specs
        self.leaves: list[Leaf] = [leaf for _, leaf in leaves(specs)]
        self._clock, self._device, self._strays = clock, clock.device, strays
        self._sieves = {p: Sieve(leaf, clock.num_envs, clock.device) for p, leaf in leaves(specs)}
        plain = type(specs) is Leaf and clock.device is None
        self._usual_shape = (clock.num_envs, *specs.shape) if plain else None

    def nest(self, arrays: list[Array]) -> Nest:
        """Arrange one array per leaf as the space is."""
        if type(self.specs) is Leaf:
            return arrays[0]
        return _thawed(with_leaves(self.specs, arrays))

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
