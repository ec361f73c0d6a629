"""Changing dtypes without changing values. Where that cannot be done, they are refused."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array, is_tensor, numpy_dtype, take, to_host
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import MAX_DEPTH, Nest, match
from garage_batches.core.spaces import Leaf

_WIDE_INTEGERS = (np.dtype(np.int64), np.dtype(np.uint64))
# float64 holds every integer up to this one.
_EXACT = 2**53


def common_dtype(parts: Iterable[Array], where: str) -> np.dtype[Any]:
    """The dtype that holds every value of these arrays, tensors or columns.

    It is numpy's choice, unless that would round a 64-bit integer and an integer dtype serves. If
    none does, that is a BatchError about `where`. Values are read only if their dtype leaves a
    doubt, and a `RowType` has none to read.
    """
    parts = list(parts)
    dtypes = {numpy_dtype(dtype) for dtype in {x.dtype for x in parts}}
    usual = np.result_type(*dtypes)
    if all(holds(usual, x) for x in parts):
        return usual
    for dtype in _WIDE_INTEGERS if usual.kind == "f" else ():
        # The unread values that a `RowType` stands for must be sure to fit.
        if all(holds(dtype, x, unread=False) for x in parts):
            return dtype
    names = " and ".join(sorted(map(str, dtypes)))
    raise _inexact(f"{where} joins {names}", usual, where)


def _inexact(subject: str, usual: np.dtype[Any], where: str) -> BatchError:
    return BatchError(
        f"{subject}. No dtype holds all its values, and {usual} changes some. Keep them under "
        f"separate keys, or accept the change with astype('{usual}').",
        where.partition("[")[0],
    )


def holds(dtype: np.dtype[Any], column: Array, *, unread: bool = True) -> bool:
    """Whether casting an array, tensor or column to `dtype` leaves every value as it is.

    `unread` is the answer for a `RowType` whose dtype leaves a doubt.
    """
    source = numpy_dtype(column.dtype)
    if always_holds(dtype, source):
        return True
    if not hasattr(column, "take"):
        return unread
    x = to_host(take(column, slice(0, column.shape[0])))
    with np.errstate(all="ignore"):
        cast = x.astype(dtype)
        if not (_in_range(x, dtype) and _in_range(cast.real, source)):  # or it could wrap back
            return False
        back = (cast if source.kind == "c" else cast.real).astype(source)
    return bool(((back == x) | (x != x)).all())


def always_holds(dtype: np.dtype[Any], source: np.dtype[Any]) -> bool:
    """Whether `dtype` holds every value of `source`. numpy calls some casts safe that are not."""
    if dtype.kind in "mM":  # a finer unit spans fewer years
        return dtype == source
    rounds = source.kind in "iu" and source.itemsize == 8 and dtype.kind in "fc"
    return dtype.kind in "OT" or (np.can_cast(source, dtype) and not rounds)


def _in_range(x: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    if dtype.kind not in "iu" or not x.size:
        return True
    limits = np.iinfo(dtype)
    return bool(limits.min <= x.min().item() and x.max().item() <= limits.max)


def exact_array(value: Any, where: str) -> NDArray[Any]:
    """`np.array(value)`, without the changes that numpy makes to Python's values in silence.

    Large integers get a dtype that holds them, or are a BatchError. Text stays as objects if it
    ends in NUL, or stands among numbers.
    """
    x = np.array(value, order="C")
    if isinstance(value, (np.ndarray, float, int)) or x.dtype.kind not in "fcSU":
        return x
    if x.dtype.kind in "fc" and not (x.real.itemsize >= 8 and (np.abs(x) >= _EXACT).any()):
        return x
    objects = np.array(value, object)
    given = [_python_value(v) for v in objects.flat]
    if all(a == b or (a != a and b != b) for a, b in zip(given, x.ravel().tolist(), strict=True)):
        return x
    if x.dtype.kind in "SU":
        return objects
    for dtype in _WIDE_INTEGERS if x.dtype.kind == "f" else ():
        limits = np.iinfo(dtype)
        if all(limits.min <= v <= limits.max and v % 1 == 0 for v in given):
            return np.array([int(v) for v in given], dtype).reshape(x.shape)
    raise _inexact(f"{where} has large integers among other numbers", x.dtype, where)


def _python_value(v: Any) -> Any:
    """Python compares an integer with a float exactly, and numpy does not."""
    return v.item() if isinstance(v, (np.number, np.bool_, np.ndarray)) else v


def copy_to_numpy(specs: Nest, value: Any, name: str, path: KeyPath = ()) -> Nest:
    """Copy a field's lists, tensors and arrays into new numpy arrays, with the same values.

    A list of dicts or tuples, one per row, becomes a dict or tuple of arrays. `specs` is None for
    infos. What cannot be an array is passed on, for the checks to name.
    """

    def copy(path: KeyPath, leaf: Leaf | None, x: Any) -> Any:
        if isinstance(x, Mapping) or np.ma.isMaskedArray(x):
            return x
        if isinstance(x, (list, tuple)):
            if leaf and not x:
                return np.empty((0, *leaf.shape), leaf.dtype)
            x = [to_host(row) if is_tensor(row) else row for row in x]
        try:
            return exact_array(to_host(x) if is_tensor(x) else x, place(name, path))
        except BatchError as error:
            raise BatchError(str(error), name, path) from None
        except ValueError as error:
            message = f"{place(name, path)} cannot become one array: its rows differ in shape."
            raise BatchError(message, name, path) from error

    def by_member(path: KeyPath, specs: Nest, x: Any) -> Any:
        x = _transposed(x, tuple if isinstance(specs, tuple) else Mapping, name, path)
        return dict(x) if isinstance(x, Mapping) else x

    if specs is not None:
        return match(specs, value, name, copy, adapt=by_member, path=path)
    value = by_member(path, None, value)
    if isinstance(value, dict) and len(path) < MAX_DEPTH:
        return {key: copy_to_numpy(None, x, name, (*path, key)) for key, x in value.items()}
    return copy(path, None, value)


def _transposed(rows: Any, kind: type[Any], name: str, path: KeyPath) -> Any:
    """A list of dicts or tuples as one of lists. Anything else stays as it is."""
    if not (isinstance(rows, list) and rows and all(isinstance(row, kind) for row in rows)):
        return rows
    keys = [range(len(row)) if kind is tuple else row.keys() for row in rows]
    for row, found in enumerate(keys):
        if found != keys[0]:
            raise BatchError(
                f"{place(name, path)} has the members {list(found)} at row {row}, but "
                f"{list(keys[0])} at row 0.",
                name,
                path,
                row,
            )
    columns = {key: [row[key] for row in rows] for key in keys[0]}
    return tuple(columns.values()) if kind is tuple else columns


def real_array(name: str, x: Any) -> Array:
    """An array or tensor of real numbers, from one or from nested lists."""
    if is_tensor(x):
        real = not x.is_complex()
    else:
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise BatchError(f"{name} cannot become one array: {error}", name) from error
        real = x.dtype.kind in "fiub"
    if not real:
        raise BatchError(f"{name} must hold real numbers, but has dtype {x.dtype}.", name)
    return x
