"""A dict of arrays or a DataFrame as a nest of columns. pandas is never imported."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import is_tensor, to_host
from garage_batches.core.columns import InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest, map_leaves, nested


class DataFrame(Protocol):
    """A table with named columns, such as pandas'."""

    @property
    def columns(self) -> Any:
        """The names."""

    def __getitem__(self, name: Any, /) -> Any: ...


def is_data(path: object) -> bool:
    """Whether what was given for a path is the data itself."""
    return isinstance(path, Mapping) or hasattr(path, "columns")


def columns_of(data: Any, depth: int = 0) -> dict[str, Nest]:
    """The columns by name. A slash in a name makes a group, as in an `.npz` file."""
    if depth > MAX_DEPTH:
        raise StorageError(f"It nests deeper than the limit of {MAX_DEPTH} levels.")
    names = list(data if isinstance(data, Mapping) else getattr(data, "column_names", data.columns))
    if len(set(map(str, names))) < len(names):
        raise StorageError(f"Two of its columns have the same name: {names!s:.200}.")
    return nested({str(name): _nest(data[name], depth) for name in names})


def copy_of(data: Any) -> dict[str, Nest]:
    """The same columns, as a dict of new arrays."""
    return dict(map_leaves(lambda x: x.read(0, x.shape[0] if x.shape else 0), columns_of(data)))


def _nest(values: Any, depth: int) -> Nest:
    """A column, or a group for a dict or for cells that are dicts. What a cell lacks is null."""
    if isinstance(values, Mapping):
        return columns_of(values, depth + 1)
    x = _array(values)
    cells = x.tolist() if x.dtype.kind == "O" and x.ndim == 1 else []
    is_null = np.array(
        [cell is None or (isinstance(cell, float) and cell != cell) for cell in cells]
    )
    present = [cell for cell, null in zip(cells, is_null, strict=True) if not null]
    if present and all(isinstance(cell, Mapping) for cell in present):
        keys = dict.fromkeys(key for cell in present for key in cell)
        dicts = [cell if isinstance(cell, Mapping) else {} for cell in cells]
        members = {key: _objects([cell.get(key) for cell in dicts]) for key in keys}
        return columns_of(members, depth + 1)
    if is_null.any() and (found := _array(_objects(present))).dtype.kind != "O" and len(found):
        x = np.ma.masked_array(np.zeros((len(cells), *found.shape[1:]), found.dtype), True)
        x[~is_null] = found
    return InMemory(x)


def _objects(cells: list[Any]) -> NDArray[Any]:
    return np.fromiter(cells, object, len(cells))


def _array(values: Any) -> NDArray[Any]:
    """An array of numbers or text if the cells make one, and else of objects."""
    try:
        x = to_host(values) if is_tensor(values) else np.asanyarray(values)
        if x.dtype.kind not in "OT" or not x.ndim:
            return x
        cells = x.tolist()
        packed = np.array(cells)
    except ValueError:  # rows of differing shapes
        return _objects(list(values))
    is_mixed = packed.dtype.kind == "U" and not all(isinstance(cell, str) for cell in cells)
    return x if is_mixed else packed
