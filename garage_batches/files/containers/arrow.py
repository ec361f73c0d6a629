"""Arrow arrays as numpy arrays and back, and Arrow's own files."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import InMemory
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.files.file import File


def from_arrow(array: Any, field: Any, depth: int = 0) -> Nest:
    """A dict for a struct, else an array, of objects if its rows are ragged or bytes.

    Rows are given the shape in the field's metadata, where Minari keeps it. Nulls are NaN among
    floats, and masked among integers and bools.
    """
    pa = require("pyarrow", "parquet")
    if depth > MAX_DEPTH:
        raise StorageError(f"{field.name} nests deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_struct(array.type):
        members = zip(array.type, array.flatten(), strict=True)
        return {sub.name: from_arrow(x, sub, depth + 1) for sub, x in members}
    x = _to_numpy(array, pa)
    shape = (field.metadata or {}).get(b"shape")
    if shape is None or x.dtype.kind == "O":
        return x
    if not len(x) and not hasattr(array.type, "list_size"):  # no list shows its size
        return x.reshape(0, *map(int, shape.split(b",")))
    return x.reshape(len(x), *_row_shape(shape, math.prod(x.shape[1:])))


def _row_shape(stated: bytes, size: int) -> tuple[int, ...]:
    """Sizes with commas between them, or a byte for each, as Minari 0.5.0 and 0.5.1 wrote them."""
    parts = stated.split(b",")
    if all(part.isdigit() for part in parts) and math.prod(map(int, parts)) == size:
        return tuple(map(int, parts))
    return tuple(stated)


def _to_numpy(array: Any, pa: Any) -> NDArray[Any]:
    kind = array.type
    if hasattr(array, "value_lengths"):
        sizes = array.value_lengths().unique().to_pylist()
        if len(sizes) > 1 or array.null_count:
            return np.empty(len(array), object)
        values = _to_numpy(array.flatten(), pa)
        size = sizes[0] if sizes else getattr(kind, "list_size", 0)
        return values.reshape(len(array), size, *values.shape[1:])
    if array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = array.fill_null(pa.scalar(0).cast(kind))
        return np.ma.masked_array(_to_numpy(filled, pa), _to_numpy(array.is_null(), pa))
    x: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return x.astype(str) if text and not array.null_count else x


def to_arrow(name: str, x: NDArray[Any]) -> tuple[Any, Any]:
    """The field and the array for a column. Rows that are not scalars become flat lists.

    Masked rows become nulls. Their lists have no fixed size, which many readers could not load.
    """
    pa = require("pyarrow", "parquet")
    is_null, size = None, math.prod(x.shape[1:])
    if np.ma.isMaskedArray(x):
        is_null, x = np.ma.getmaskarray(x).any(tuple(range(1, x.ndim))), np.asarray(x)
    flat = (x[~is_null] if is_null is not None and x.ndim > 1 else x).reshape(-1)
    values, kind = (flat.astype(object), pa.string()) if x.dtype.kind == "U" else (flat, None)
    array = pa.array(values, kind, mask=is_null if x.ndim == 1 else None)
    if x.ndim > 1 and size and is_null is None:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    elif x.ndim > 1:
        is_null = np.zeros(len(x), bool) if is_null is None else is_null
        offsets = offsets_of(size * ~is_null).astype(np.int32)
        array = pa.ListArray.from_arrays(pa.array(offsets, mask=np.append(is_null, False)), array)
    shape = ",".join(map(str, x.shape[1:]))
    return pa.field(name, array.type, metadata={"shape": shape} if shape else None), array


def open_source(file: File, extra: str, *, mapped: bool = False) -> Any:
    """A file as pyarrow reads it. A local one may be `mapped`."""
    pa = require("pyarrow", extra)
    if not isinstance(source := file.source(), str):
        return pa.PythonFile(source, "r")
    return pa.memory_map(source) if mapped else pa.OSFile(source)


def read_ipc(file: File, extra: str) -> Any:
    """The table in an Arrow file."""
    pa = require("pyarrow", extra)
    with open_source(file, extra) as opened:
        table = pa.ipc.open_file(opened).read_all()
    table.validate(full=True)
    return table


def map_stream(file: File, extra: str) -> Iterator[Any]:
    """The batches of an Arrow stream, mapped if it is local. `Mapped` guards their arrays."""
    pa = require("pyarrow", extra)
    with open_source(file, extra, mapped=True) as opened:
        yield from pa.ipc.open_stream(opened)


class Mapped(InMemory):
    """An array that lies in a mapped file, which would show a change to that."""

    def __init__(self, file: File, array: NDArray[Any]) -> None:
        super().__init__(array)
        self._file = file

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        self._file.check()
        return super().gather(rows)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        self._file.check()
        return super().read(start, stop)
