"""A dict of arrays or a DataFrame as a nest of columns, or many such. pandas is never imported."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import is_tensor, to_host
from garage_batches.core.columns import InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest, map_leaves, nested
from garage_batches.files.errors import as_storage_error

_OTHERS = (
    "For objects with such attributes, pass map(vars, episodes), and for the paths of .npz files "
    "map(numpy.load, paths). Batches are joined by concatenate()."
)


class DataFrame(Protocol):
    """A table with named columns, such as pandas'."""

    @property
    def columns(self) -> Any:
        """The names."""

    def __getitem__(self, name: Any, /) -> Any: ...


Data: TypeAlias = Mapping[str, object] | DataFrame | Iterable[Mapping[str, object] | DataFrame]
"""A table, or one for each episode."""


def is_data(path: object) -> bool:
    """Whether what was given for a path is the data itself."""
    return _is_table(path) or (isinstance(path, Iterable) and not isinstance(path, str | bytes))


def _is_table(data: object) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def held(data: Any, *, copy: bool = False) -> Any:
    """A table as it is, or an iterable's tables in a list. With `copy`, as dicts of new arrays.

    Those of an iterator are always copied, since it may fill the same arrays again.
    """
    if _is_table(data):
        return _copy_of(data, f"<{type(data).__name__}>") if copy else data
    episodes = []
    for i, x in enumerate(data):
        if not _is_table(x):
            raise TypeError(f"Episode {i} must be a dict of arrays, not a {type_of(x)}. {_OTHERS}")
        is_kept = isinstance(data, list | tuple) and not copy
        episodes.append(x if is_kept else _copy_of(x, f"episode {i}"))
    return episodes


def columns_of(data: Any, depth: int = 0) -> dict[str, Nest]:
    """The columns by name. A slash in a name makes a group, as in an `.npz` file."""
    if depth > MAX_DEPTH:
        raise StorageError(f"It nests deeper than the limit of {MAX_DEPTH} levels.")
    if not _is_table(data):
        raise StorageError("It is not one table, but has one for each episode.")
    # A TensorDict is a mapping that iterates over its rows.
    is_dict = isinstance(data, Mapping)
    names = list(data.keys() if is_dict else getattr(data, "column_names", data.columns))
    if len(set(map(str, names))) < len(names):
        raise StorageError(f"Two of its columns have the same name: {names!s:.200}.")
    return nested({str(name): _nest(data[name], depth) for name in names})


def _copy_of(data: Any, name: str) -> dict[str, Nest]:
    with as_storage_error(Path(name)):
        return dict(map_leaves(lambda x: x.read(0, (*x.shape, 0)[0]), columns_of(data)))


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
