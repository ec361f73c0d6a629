"""Checking the fields of a batch against their spaces and against each other."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import is_tensor
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.core.schema import Axis, Field
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf

Sizes = Mapping[Axis, tuple[int, ...]]
"""The leading shape of the arrays on each axis."""

Entry = tuple[Field, KeyPath, Leaf | None, NDArray[Any]]
"""One array of a batch: its field, its path there, and its leaf spec (None for an info)."""


def find_arrays(
    field: Field,
    specs: Nest,
    nest: Nest,
    found: list[Entry],
    path: KeyPath = (),
    *,
    tensors: bool = False,
) -> None:
    """Add each array of `nest` to `found`, refusing a wrong nest or anything but numpy arrays.

    With `tensors`, infos may be tensors too.
    """
    name = field.argument
    if specs is None and (not path or isinstance(nest, dict)):
        if not isinstance(nest, dict):
            raise BatchError(f"{name} must be a dict, but is of type {type(nest).__name__}.", name)
        if len(path) >= MAX_DEPTH:
            raise BatchError(
                f"{name} nests deeper than the limit of {MAX_DEPTH} levels.", name, path
            )
        for key, sub in nest.items():
            if not isinstance(key, str):
                message = f"{place(name, path)} has the key {key!r}, but info keys must be strings."
                raise BatchError(message, name, (*path, key))
            find_arrays(field, None, sub, found, (*path, key), tensors=tensors)
    elif isinstance(specs, (dict, tuple)):
        for key in matching_keys(specs, nest, name, path):
            find_arrays(field, specs[key], nest[key], found, (*path, key))
    elif type(nest) is np.ndarray or isinstance(nest, np.memmap) or (tensors and is_tensor(nest)):
        found.append((field, path, specs, nest))
    elif specs is None:
        raise BatchError(
            f"{_info_entry(name, path)} is of type {type(nest).__name__}, but each entry in "
            f"{name} must be a numpy array or a dict of them.",
            name,
            path,
        )
    else:
        raise BatchError(
            f"{name} is not of type numpy.ndarray{_inside(name, path)} but {type(nest).__name__}, "
            f"so the batch dimension of {name} is unknown. from_arrays() takes lists and tensors.",
            name,
            path,
        )


def matching_keys(specs: Nest, nest: Nest, name: str, path: KeyPath) -> Any:
    """The keys of a dict or tuple of specs, which `nest` must have too, and no others."""
    kind = dict if isinstance(specs, dict) else tuple
    if not isinstance(nest, kind):
        raise BatchError(
            f"{place(name, path)} is of type {type(nest).__name__}, but {name} must conform to "
            f"the space, which has a {kind.__name__} there.",
            name,
            path,
        )
    wanted, got = (list(n) if isinstance(n, dict) else range(len(n)) for n in (specs, nest))
    if odd := set(wanted) ^ set(got):
        key = next(key for key in (*wanted, *got) if key in odd)
        raise BatchError(
            f"{place(name, (*path, key))} is {'missing' if key in wanted else 'not in the space'}, "
            f"but {name} must conform to the space, whose members there are {list(wanted)}.",
            name,
            (*path, key),
        )
    return wanted


def check_arrays(entries: list[Entry], sizes: Sizes, anchor: str | None) -> list[BatchError]:
    """Check every array's batch size, shape, dtype and values, and return those out of bounds.

    `sizes` is what the field `anchor` implies. It takes the blame if the others outvote it.
    """
    for field, _, _, x in entries:
        size = sizes[field.axis]
        if x.shape[: len(size)] != size:
            _blame_odd_size(entries, sizes, anchor)
    strays = []
    for field, path, leaf, x in entries:
        if leaf and (stray := check_leaf(leaf, x, field.argument, path, len(sizes[field.axis]))):
            strays.append(stray)
    return strays


def _blame_odd_size(entries: list[Entry], sizes: Sizes, anchor: str | None) -> NoReturn:
    for axis, implied in sizes.items():
        found = [(f.argument, x.shape[: len(implied)]) for f, _, _, x in entries if f.axis == axis]
        # Each field has one vote, however many arrays it holds. The anchor wins a tie.
        ballots = dict.fromkeys([(anchor, implied), *found])
        votes = Counter(size for _, size in ballots if len(size) == len(implied))
        size = votes.most_common(1)[0][0] if anchor and axis != "end" else implied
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
