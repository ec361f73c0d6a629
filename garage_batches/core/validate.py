"""Checking the fields of a batch against their spaces and against each other."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import is_tensor
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, Nest, match
from garage_batches.core.schema import Axis, Field
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf

Sizes = Mapping[Axis, tuple[int, ...]]
"""The leading shape of the arrays on each axis."""

Entry = tuple[Field, KeyPath, Leaf | None, NDArray[Any]]
"""One array of a batch: its field, its path there, and its leaf spec (None for an info)."""


def find_arrays(
    field: Field, specs: Nest, nest: Nest, found: list[Entry], *, tensors: bool = False
) -> None:
    """Add each array of `nest` to `found`, refusing a wrong nest or anything but numpy arrays.

    With `tensors`, infos may be tensors too.
    """
    name = field.argument

    def add(path: KeyPath, leaf: Leaf | None, x: Any) -> None:
        if not (type(x) is np.ndarray or isinstance(x, np.memmap) or (tensors and is_tensor(x))):
            raise BatchError(_type_fault(name, path, leaf, x), name, path)
        found.append((field, path, leaf, x))

    if specs is not None:
        match(specs, nest, name, add)
    elif isinstance(nest, dict):
        for path, x in _info_leaves(nest, name, ()):
            add(path, None, x)
    else:
        raise BatchError(f"{name} must be a dict, but is of type {type(nest).__name__}.", name)


def _info_leaves(infos: dict[Any, Any], name: str, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) >= MAX_DEPTH:
        raise BatchError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels.", name, path)
    for key, x in infos.items():
        if not isinstance(key, str):
            message = f"{place(name, path)} has the key {key!r}, but info keys must be strings."
            raise BatchError(message, name, (*path, key))
        if isinstance(x, dict):
            yield from _info_leaves(x, name, (*path, key))
        else:
            yield (*path, key), x


def _type_fault(name: str, path: KeyPath, leaf: Leaf | None, x: object) -> str:
    if leaf is None:
        return (
            f"{_info_entry(name, path)} is of type {type(x).__name__}, but each entry in "
            f"{name} must be a numpy array or a dict of them."
        )
    return (
        f"{name} is not of type numpy.ndarray{_inside(name, path)} but {type(x).__name__}, "
        f"so the batch dimension of {name} is unknown. from_arrays() takes lists and tensors."
    )


def check_arrays(entries: list[Entry], sizes: Sizes, anchor: str | None) -> list[BatchError]:
    """Check every array's batch size, shape, dtype and values, and return those out of bounds.

    `sizes` is what the field `anchor` implies. The error names it if most others disagree with it.
    """
    for field, _, _, x in entries:
        size = sizes[field.axis]
        if x.shape[: len(size)] != size:
            _refuse_odd_size(entries, sizes, anchor)
    out_of_bounds = []
    for field, path, leaf, x in entries:
        if leaf and (error := check_leaf(leaf, x, field.argument, path, len(sizes[field.axis]))):
            out_of_bounds.append(error)
    return out_of_bounds


def _refuse_odd_size(entries: list[Entry], sizes: Sizes, anchor: str | None) -> NoReturn:
    for axis, implied in sizes.items():
        found = [(f.argument, x.shape[: len(implied)]) for f, _, _, x in entries if f.axis == axis]
        # Each field has one vote, however many arrays it holds. The anchor wins a tie.
        ballots = dict.fromkeys([(anchor, implied), *found])
        votes = Counter(size for _, size in ballots if len(size) == len(implied))
        size = votes.most_common(1)[0][0] if anchor else implied
        if size != implied and anchor == "lengths" and axis == "step":
            message = f"lengths sums to {implied[0]}, but the other fields have {size[0]} steps."
            raise BatchError(message, "lengths")
        for field, path, leaf, x in entries:
            if field.axis == axis and x.shape[: len(size)] != size:
                raise BatchError(_size_fault(field, path, leaf, x, size), field.argument, path)
    raise AssertionError("no array has an odd size")


def _size_fault(
    field: Field, path: KeyPath, leaf: Leaf | None, x: NDArray[Any], size: tuple[int, ...]
) -> str:
    name = field.argument
    got, wanted = (" by ".join(map(str, s)) or "none" for s in (x.shape[: len(size)], size))
    if leaf is None:
        return (
            f"{_info_entry(name, path)} has batch size {got}, but each entry in {name} must have "
            f"a batch dimension of {wanted}."
        )
    reason = {
        "last_observations": "last_observations must have the same number of entries as lengths",
        "final_observations": "one for each step that ends an episode",
    }.get(name, "to agree with the other fields")
    return (
        f"{name} has batch size {got}{_inside(name, path)}, but the batch dimension of {name} "
        f"must be {wanted} ({reason}). {place(name, path)} has shape {x.shape}."
    )


def _info_entry(name: str, path: KeyPath) -> str:
    return f"Entry {path[-1]!r} in {place(name, path[:-1])}"


def _inside(name: str, path: KeyPath) -> str:
    return f" at {place(name, path)}" if path else ""
