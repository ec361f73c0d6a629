"""Finding the first place where two batches, or two specs, differ."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import to_host
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import Nest
from garage_batches.core.schema import contents
from garage_batches.core.spaces import Leaf
from garage_batches.core.unknown import FLAGS_FIELD

Equal = Callable[[NDArray[Any], NDArray[Any]], NDArray[np.bool_]]


def equal_values(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    """Elementwise equality, whatever the dtypes, with NaN equal to NaN."""
    if {a.dtype.kind, b.dtype.kind} & set("OV"):
        with np.errstate(invalid="ignore"):  # comparing NaN raises the flag from Python 3.12 on
            boxed = np.frompyfunc(equal_objects, 2, 1)(a.astype(object), b.astype(object))
        return np.asarray(boxed, bool)
    same = np.asarray(a == b)
    return same if same.all() else np.asarray(same | ((a != a) & (b != b)))


def equal_objects(a: Any, b: Any) -> bool:
    """Whether two Python objects, which may hold arrays, are equal by value."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal_objects(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(equal_objects, a, b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        a, b = np.atleast_1d(a), np.atleast_1d(b)
        return a.shape == b.shape and bool(equal_values(a, b).all())
    return bool(a == b or (a != a and b != b))


def spec_difference(a: EnvSpec, b: EnvSpec) -> str | None:
    """Say where two specs first differ, or return None if they are equal."""
    if a is b:
        return None
    if a.reward_shape != b.reward_shape:
        return f"env_spec.reward_shape differs: {a.reward_shape} and {b.reward_shape}"
    for attribute in attrs.fields(EnvSpec):
        name = attribute.name.lstrip("_").replace("leaves", "space")
        left, right = getattr(a, attribute.name), getattr(b, attribute.name)
        if attribute.eq and (
            found := _difference(left, right, f"env_spec.{name}", (), equal_values)
        ):
            return found
    return None


def first_difference(a: Any, b: Any, equal: Equal = equal_values) -> str | None:
    """Name the first field, path and row where two batches differ, or return None."""
    if type(a) is not type(b):
        return f"the types differ: {type(a).__name__} and {type(b).__name__}"
    if (a._device is None) != (b._device is None):
        return "one batch holds numpy arrays and the other tensors"
    if a.unknown != b.unknown:
        return f"what is unknown differs: {sorted(a.unknown)} and {sorted(b.unknown)}"
    ours, others = _compared(a), _compared(b)
    found = (_difference(nest, others[name], name, (), equal) for name, nest in ours.items())
    return spec_difference(a.env_spec, b.env_spec) or next(filter(None, found), None)


def _compared(batch: Any) -> dict[str, Nest]:
    """A batch's fields. Flags that are all zero are the same as none, and padding is its values."""
    fields = contents(batch)
    fields.pop("_padding", None)
    if (flags := fields.get(FLAGS_FIELD)) is not None and not to_host(flags).any():
        fields[FLAGS_FIELD] = None
    return fields


def _difference(a: Nest, b: Nest, name: str, path: KeyPath, equal: Equal) -> str | None:
    where = place(name, path)
    if isinstance(a, tuple) and isinstance(b, tuple):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            if key not in a or key not in b:
                side = "first" if key in a else "second"
                return f"{place(name, (*path, key))} is only in the {side}"
            if found := _difference(a[key], b[key], name, (*path, key), equal):
                return found
        return None
    arrays = [hasattr(x, "shape") and not isinstance(x, Leaf) for x in (a, b)]
    if isinstance(a, Leaf) and isinstance(b, Leaf) and a != b and str(a) == str(b):
        # The entries that tell them apart are among those that their text leaves out.
        for bound in ("low", "high"):
            if found := _difference(getattr(a, bound), getattr(b, bound), bound, (), equal):
                return f"{where}.{found}"
    if not all(arrays):
        left, right = (
            "an array" if is_array else x for is_array, x in zip(arrays, (a, b), strict=True)
        )
        return f"{where} differs: {left} and {right}" if any(arrays) or a != b else None
    a, b = to_host(a), to_host(b)
    if a.shape != b.shape:
        return f"{where} differs in shape: {a.shape} and {b.shape}"
    same = equal(a, b)
    if same.all():
        return None
    row, *entry = index = tuple(map(int, np.unravel_index(same.argmin(), same.shape)))
    at = f"row {row}" + (f", entry {entry}" if entry else "")
    return f"{where} differs at {at}: {a.item(index)!r} and {b.item(index)!r}"
