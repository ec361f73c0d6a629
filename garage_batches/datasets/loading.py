"""Bringing a file's columns into memory in the spec's shapes, or leaving them in the file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import Column, verify_rows
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.nodes import Map, Take, take_together
from garage_batches.core.run_index import RunIndex
from garage_batches.core.schema import Field
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table
from garage_batches.files.errors import as_storage_error
from garage_batches.tables.parts import FIELDS
from garage_batches.tables.spaces import fit, match_groups

_BY_NAME = {field.name: field for field in FIELDS}


class Loader:
    """Loads the tables of one pass over a data set.

    Args:
        name: The data set, for errors.
        env_spec: The spec to fit them to.
        stays: Which columns of observations and step infos to leave unread. By default, none.
    """

    def __init__(
        self, name: Path, env_spec: EnvSpec, stays: Callable[[Column], bool] | None = None
    ) -> None:
        self._name, self._env_spec, self.stays = name, env_spec, stays
        self._verified: set[object] = set()
        self._origins: list[tuple[NDArray[Any], Column, slice | Rows]] = []

    def load(self, table: Table) -> Table:
        """A table's runs end to end, with the nests and shapes of the spec."""
        index, self._origins, self._ahead = table.index, [], dict[int, Any]()
        finals = dict(leaves(table.runs.get("last_observations", {})))
        for path, x in leaves(table.steps["observations"]):
            if isinstance(x, Take) and path in finals and not (self.stays and self.stays(x)):
                pair = Take(x, index.rows()), Take(finals[path], index.run_rows)
                self._ahead[id(x)], self._ahead[id(finals[path])] = take_together(*pair)
        return Table(
            self._env_spec,
            RunIndex.end_to_end(index.lengths, index.endings, index.from_reset, flags=index.flags),
            self._fields(table.steps, index.rows()),
            self._fields(table.runs, index.run_rows),
        )

    def unload(self, nest: Nest, is_large: Callable[[Column], bool]) -> Nest:
        """A nest of the last table's arrays, with the large ones as columns of the file again."""
        columns = {
            id(x): _InFile(self._name, column, rows, RowType.of(x))
            for x, column, rows in self._origins
            if x.dtype.kind in "biuf" and is_large(column)
        }
        return map_leaves(lambda x: columns.get(id(x), x), nest)

    def _fields(self, columns: Mapping[str, Nest], rows: slice | Rows) -> dict[str, Nest]:
        return {
            name: self._field(_BY_NAME[name], nest, rows)
            for name, nest in columns.items()
            if nest is not None
        }

    def _field(self, field: Field, nest: Nest, rows: slice | Rows) -> Nest:
        may_stay = field.holds == "observation" or field.name in ("env_infos", "agent_infos")

        def load(path: KeyPath, leaf: Leaf | None, column: Column) -> Any:
            stays = self.stays is not None and may_stay and self.stays(column)
            if stays and leaf is not None and column.dtype.kind == "f":
                stays = leaf.dtype.kind == "f"  # or its values decide its dtype
            if stays:
                x = np.empty((0, *column.shape[1:]), column.dtype)
            else:
                verify_rows(column, rows, self._verified)
                x = self._ahead.pop(id(column)) if id(column) in self._ahead else take(column, rows)
            x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
            x = x if leaf is None else fit(leaf, x, field.argument, path)
            if stays:
                return _InFile(self._name, column, rows, RowType.of(x))
            if self.stays is not None:
                self._origins.append((x, column, rows))
            return x

        if (specs := field.specs(self._env_spec)) is None:
            return map_leaves(lambda column: load((), None, column), nest)
        return match_groups(specs, nest, field.argument, load)


class _InFile(Map):
    """Rows of a file's column, as they would be loaded. Whatever goes wrong is a StorageError."""

    def __init__(self, name: Path, column: Column, rows: slice | Rows, row_type: RowType) -> None:
        def load(x: NDArray[Any]) -> NDArray[Any]:
            if np.ma.is_masked(x):
                raise StorageError("An image holds nulls.")
            x = np.asarray(x, row_type.dtype)
            return x if x.shape[1:] == row_type.shape else x.reshape(len(x), *row_type.shape)

        super().__init__(load, row_type, Take(column, rows))
        self._name = name

    def _apply(self, rows: slice | Rows) -> NDArray[Any]:
        with as_storage_error(self._name):
            return super()._apply(rows)
