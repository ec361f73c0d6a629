"""One field of the steps that environments and policies hand over, checked before any cast."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from garage_batches.collect.autoreset import Autoreset
from garage_batches.collect.final_infos import Finals
from garage_batches.core.arrays import (
    Array,
    astype,
    is_tensor,
    numpy_dtype,
    take,
    to_device,
    to_host,
    zeros_on,
)
from garage_batches.core.casts import always_holds, copy_to_numpy
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, KeyPath, place, warn
from garage_batches.core.nest import Nest, leaves, match, member, with_leaves
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import QuickCheck, check_cast, check_leaf, where_checked

OutOfBounds = Literal["refuse", "warn", "keep"]
"""What to do about a value outside a float Box."""

_PLAIN = (np.ndarray, float, int)


class StepField:
    """Receives one field from N environments, as a list of checked arrays, one for each leaf.

    `device` is that of the storage. Tensors are checked there, and all else on the host.

    Attributes:
        keys: The field's name and then the key path, for each leaf.
    """

    def __init__(
        self,
        name: str,
        specs: Nest,
        autoreset: Autoreset,
        out_of_bounds: OutOfBounds,
        device: Any = None,
    ) -> None:
        self.name, self.specs, self.single = name, specs, autoreset.single
        self.leaves: list[Leaf] = [leaf for _, leaf in leaves(specs)]
        self.checks = [QuickCheck(leaf, autoreset.num_envs) for leaf in self.leaves]
        self._paths = [path for path, _ in leaves(specs)]
        self.keys: list[KeyPath] = [(name, *path) for path in self._paths]
        self._autoreset, self._out_of_bounds, self._device = autoreset, out_of_bounds, device
        self._usual_shape = (autoreset.num_envs, *specs.shape) if type(specs) is Leaf else None

    def nest(self, arrays: list[Array]) -> Nest:
        """Arrange one array per leaf as the space is, in plain dicts and tuples."""
        if type(self.specs) is Leaf:
            return arrays[0]
        return _in_plain_dicts(with_leaves(self.specs, arrays))

    def hand_out(self, arrays: list[Array]) -> Nest:
        """Copies of stored rows, in the form that the environment takes and gives."""
        if self.single:
            return self.nest([x.copy()[0] for x in arrays])
        return arrays[0].copy() if self._usual_shape else self.nest([x.copy() for x in arrays])

    def allocate(self, *leading: int) -> list[Array]:
        """Storage for each leaf, in the space's dtype. Text is held as objects, on the host."""
        return [
            np.full(leading, "", object)
            if leaf.kind == "Text"
            else zeros_on((*leading, *leaf.shape), leaf.dtype, self._device)
            for leaf in self.leaves
        ]

    def receive(
        self, value: Nest, envs: Any = None, *, reset: bool = False, tensors_fit: bool = False
    ) -> list[Array]:
        """Check `value`, and return its arrays, neither cast nor copied.

        `value` has a row per environment, of which `envs` picks some. If `envs` is an int, or the
        environment is a single one, `value` is that environment's alone and gains the axis.
        With `tensors_fit`, its tensors have passed their quick checks already.
        """
        if self.single:
            if self._usual_shape and (type(value) in _PLAIN or isinstance(value, np.number)):
                x = np.asarray(value)[None]
                if self.checks[0].passes(x):
                    return [x]
            envs = 0
        elif type(value) is np.ndarray and envs is None and value.shape == self._usual_shape:
            value = value if value.flags.c_contiguous else value.copy()
            if self.checks[0].passes(value):
                return [value]
        alone = type(envs) is int
        try:
            found = self.arrays_of(value, alone=alone)
            for i, x in enumerate(found):
                if envs is not None and not alone:
                    x = found[i] = take(x, envs)
                if type(x) is np.ndarray:
                    fits = self.checks[i].passes(x)
                else:
                    fits = tensors_fit or bool(self.checks[i].passing_rows(x).all())
                if not fits:
                    self._examine(i, to_host(x), envs, reset)
        except BatchError as error:
            raise self._located(error, envs, reset) from None
        return found

    def arrays_of(self, value: Nest, *, alone: bool) -> list[Array]:
        """An array for each leaf, with a row per environment, or one if `alone`. Unchecked."""
        if type(self.specs) is Leaf:
            return [self._array_of((), self.specs, value, alone)]
        found: list[Array] = []

        def add(path: KeyPath, leaf: Leaf, x: Any) -> None:
            found.append(self._array_of(path, leaf, x, alone))

        match(self.specs, value, self.name, add, adapt=_list_as_tuple if alone else None)
        return found

    def _array_of(self, path: KeyPath, leaf: Leaf, x: Any, alone: bool) -> Array:
        if leaf.kind == "Text":
            x = np.array(x, object)
        elif type(x) is np.ndarray:
            pass
        elif isinstance(x, (list, tuple)):
            x = copy_to_numpy(leaf, x, self.name, path)
        elif isinstance(x, np.ndarray) and np.ma.is_masked(x):
            message = f"{place(self.name, path)} has masked entries. Fill them in first."
            raise BatchError(message, self.name, path)
        else:
            x = where_checked(x, self._device) if is_tensor(x) else np.asarray(x)
        if alone:
            return x[None]
        num_envs = self._autoreset.num_envs
        if not x.ndim or len(x) != num_envs:
            raise BatchError(
                f"{place(self.name, path)} has shape {tuple(x.shape)}, but needs a row for each of "
                f"the {num_envs} environments: {(num_envs, *leaf.shape)}.",
                self.name,
                path,
            )
        return x

    def on_device(self, arrays: list[Array]) -> list[Array]:
        """Checked arrays where the storage is. They are cast first: a device may lack float64."""
        return [
            to_device(
                x if is_tensor(x) or leaf.kind == "Text" else x.astype(leaf.dtype), self._device
            )
            for leaf, x in zip(self.leaves, arrays, strict=True)
        ]

    def cast(self, nest: Nest) -> list[Array]:
        """The leaves of a batch's field in the space's dtypes, where the storage is."""
        arrays = []
        for leaf, path in zip(self.leaves, self._paths, strict=True):
            x = member(nest, path)
            narrows = leaf.dtype.kind == "f" and not always_holds(leaf.dtype, numpy_dtype(x.dtype))
            if narrows and (rounded := check_cast(leaf, to_host(x), self.name, path)):
                warn(f"{rounded} Such values are rounded.", DataWarning)
            arrays.append(astype(x, object if leaf.kind == "Text" else leaf.dtype))
        return [to_device(x, self._device) for x in arrays]

    def equal_rows(self, arrays: list[Array], others: list[Array]) -> list[Array]:
        """For each leaf, whether each row would be stored as the other's is."""
        equal = []
        for leaf, x, other in zip(self.leaves, arrays, others, strict=True):
            if is_tensor(x) != is_tensor(other):
                x, other = to_host(x), to_host(other)
            if leaf.kind != "Text":
                with np.errstate(all="ignore"):  # rows that are not read may hold anything
                    x, other = astype(x, leaf.dtype), astype(other, leaf.dtype)
            equal.append((x == other).reshape(len(x), leaf.low.size).all(1))
        return equal

    def differ(self, returned: list[Array], finals: Finals) -> bool:
        """Whether any of these final observations is not the one that the call returned."""
        for envs, final in finals:
            rows = [take(x, np.atleast_1d(envs)) for x in returned]
            if not all(x.all() for x in self.equal_rows(self.receive(final, envs), rows)):
                return True
        return False

    def _examine(self, i: int, x: NDArray[Any], envs: Any, reset: bool) -> None:
        """Run the full checks on a leaf that did not pass the quick one."""
        leaf, path, quick = self.leaves[i], self._paths[i], self.checks[i]
        outside = check_leaf(leaf, x, self.name, path)
        rounded = check_cast(leaf, x, self.name, path)
        if outside and self._out_of_bounds == "refuse":
            raise outside
        if outside:
            quick.allow(out_of_bounds=True)
        if outside and self._out_of_bounds == "warn":
            self._out_of_bounds = "keep"
            warn(
                f"{self._located(outside, envs, reset)} Such values are kept, with no further "
                "warning; EnvSpec(..., strict_bounds=True) refuses them.",
                BoundsWarning,
            )
        if rounded and not quick.allows_rounding:
            quick.allow(rounding=True)
            remedy = "reward_dtype" if leaf.kind == "reward" else "dtype in the space"
            warn(
                f"{self._located(rounded, envs, reset)} Such values are rounded, with no further "
                f"warning; a wider {remedy} keeps more of them.",
                DataWarning,
            )

    def _located(self, error: BatchError, envs: Any, reset: bool) -> BatchError:
        """The same error, told by environment and step instead of by row."""
        env = envs if type(envs) is int else error.row
        if type(envs) is not int and envs is not None and env is not None:
            env = int(envs[env])
        when = f"{'At the reset before' if reset else 'At'} step {self._autoreset.calls}"
        where = "" if env is None else f" of environment {env}"
        text = str(error).replace(f" at row {error.row}", "", 1)
        if self.name == "rewards" and "reward_shape" in text:
            text += (
                " If the rewards are as meant, give the outermost wrapper a reward_space of their "
                "shape, which for one number is Box(-inf, inf, ())."
            )
        return BatchError(f"{when}{where}: {text}", error.field, error.path, env)


def _list_as_tuple(path: KeyPath, specs: Nest, x: Any) -> Any:
    return tuple(x) if type(x) is list and type(specs) is tuple else x


def _in_plain_dicts(nest: Nest) -> Nest:
    if isinstance(nest, dict):
        return {key: _in_plain_dicts(sub) for key, sub in nest.items()}
    return tuple(map(_in_plain_dicts, nest)) if isinstance(nest, tuple) else nest
