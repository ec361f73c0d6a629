"""Arrow arrays as numpy arrays, and back."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest


def from_arrow(array: Any, field: Any, depth: int = 0) -> Nest:
    """A dict for a struct, else an array, of objects if its rows are ragged or bytes.

    Rows are given the shape in the field's metadata, where Minari keeps it.
    """
    pa = require("pyarrow", "parquet")
    if depth > MAX_DEPTH:
        raise StorageError(f"{field.name} nests deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_struct(array.type):
        members = zip(array.type, array.flatten(), strict=True)
        return {sub.name: from_arrow(member, sub, depth + 1) for sub, member in members}
    x = _to_numpy(array, pa)
    shape = (field.metadata or {}).get(b"shape")
    if shape is None or x.dtype.kind == "O":
        return x
    return x.reshape(len(x), *(int(size) for size in shape.split(b",") if size))


def _to_numpy(array: Any, pa: Any) -> NDArray[Any]:
    if hasattr(array, "value_lengths"):
        sizes = array.value_lengths().unique().to_pylist()
        if len(sizes) > 1 or array.null_count:
            return np.empty(len(array), object)
        values = _to_numpy(array.flatten(), pa)
        size = sizes[0] if sizes else getattr(array.type, "list_size", 0)
        return values.reshape(len(array), size, *values.shape[1:])
    x: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    return x.astype(str) if text and not array.null_count else x


def to_arrow(name: str, x: NDArray[Any]) -> tuple[Any, Any]:
    """The field and the array for a column. Rows that are not scalars become flat lists."""
    pa = require("pyarrow", "parquet")
    flat = x.reshape(-1)
    array = pa.array(flat.astype(object), pa.string()) if x.dtype.kind == "U" else pa.array(flat)
    if x.ndim > 1:
        size = math.prod(x.shape[1:])
        array = (
            pa.FixedSizeListArray.from_arrays(array, size)
            if size
            else pa.ListArray.from_arrays(np.zeros(len(x) + 1, np.int32), array)
        )
    shape = ",".join(map(str, x.shape[1:]))
    return pa.field(name, array.type, metadata={"shape": shape} if shape else None), array
