"""Bringing a file's columns into memory in the spec's shapes, a piece at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Places
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import Column, is_encoded, is_mapped, join_rows, row_bytes
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.images import is_image
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves, map_with_paths
from garage_batches.core.nodes import Concat, Fill, Recast, Take, take_together
from garage_batches.core.run_index import RunIndex
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table
from garage_batches.core.unknown import Flag
from garage_batches.files.errors import as_storage_error
from garage_batches.tables.raw import FIELDS
from garage_batches.tables.spaces import fit, match_groups

_BY_NAME = {field.name: field for field in FIELDS}

ColumnTest = Callable[[Column], bool]


class Piece(NamedTuple):
    """Some consecutive runs of a data set, with their columns loaded.

    Attributes:
        table: The runs. A column that was left unread is still a `Column`.
        origins: Where each run begins in the data set.
        in_file: For the arrays that are too large to keep, by field and keys, the same rows unread.
    """

    table: Table
    origins: Places
    in_file: Mapping[KeyPath, Column]

    @property
    def columns(self) -> dict[str, Nest]:
        """The columns of both axes."""
        return {**self.table.steps, **self.table.runs}

    @property
    def size(self) -> int:
        """The most bytes that it holds, at a guess. An unread image may be held as it is stored."""
        columns = (x for _, x in leaves(self.columns))
        return sum(x.shape[0] * row_bytes(x) // (16 if is_encoded(x) else 1) for x in columns)

    def unloaded(self) -> Table:
        """The table, with the large arrays as columns of the file again."""
        table = self.table
        steps = map_with_paths(lambda path, x: self.in_file.get(path, x), dict(table.steps))
        return Table(table.env_spec, table.index, steps, table.runs)


def never(column: Column) -> bool:
    """The test that no column passes."""
    return False


def valid_images(env_spec: EnvSpec) -> ColumnTest:
    """The test for images that need no check, since no value of their dtype is invalid."""
    specs = [leaf for _, leaf in leaves(env_spec._observation_leaves)]

    def is_valid(column: Column) -> bool:
        shape, dtype = column.shape[1:], column.dtype
        if not is_image(column) or dtype.kind == "f":
            return False
        if dtype.kind not in "iu":
            return True
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return all(x.floor <= low and high <= x.ceiling for x in specs if x.shape == shape)

    return is_valid


def load(
    name: Path,
    table: Table,
    origins: Places,
    env_spec: EnvSpec,
    unread: ColumnTest,
    is_large: ColumnTest,
) -> Piece:
    """Some runs of a file's table, end to end, with the nests and shapes of the spec.

    Args:
        name: The data set, for errors.
        table: The runs.
        origins: Where each begins.
        env_spec: The spec to fit them to.
        unread: Which columns of observations and step infos to leave in the file.
        is_large: Which of the step columns that are read go in `in_file`.
    """
    index, in_file = table.index, {}
    step_rows, ahead = index.rows(), _read_with_finals(table, unread)

    def load_field(key: str, nest: Nest, rows: slice | Rows) -> Nest:
        field = _BY_NAME[key]
        if key == "rewards" and env_spec.reward_shape and index.has(Flag.REWARDS).all():
            nest = Fill((nest.shape[0], *env_spec.reward_shape), nest.dtype)  # only placeholders
        may_stay = field.holds == "observation" or key in ("env_infos", "agent_infos")

        def load_column(path: KeyPath, leaf: Leaf | None, column: Column) -> Any:
            # The values of floats decide whether they stand for a space's integers.
            has_dtype = leaf is None or column.dtype.kind != "f" or leaf.dtype.kind == "f"
            if stays := may_stay and has_dtype and unread(column):
                x = np.empty((0, *column.shape[1:]), column.dtype)
            else:
                x = ahead.pop((key, id(column)), None)
                x = take(column, rows) if x is None else x
            x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
            x = x if leaf is None else fit(leaf, x, field.argument, path)
            if stays:
                return _InFile(name, column, rows, RowType.of(x))
            if rows is step_rows and x.dtype.kind in "biuf" and is_large(column):
                # The pieces of a column that needs no change join into one `Take` of it.
                is_same = is_mapped(column) and RowType.of(column) == RowType.of(x)
                in_file[key, *path] = (
                    Take(column, rows) if is_same else _InFile(name, column, rows, RowType.of(x))
                )
            return x

        if (specs := field.specs(env_spec)) is None:
            return map_with_paths(lambda path, column: load_column(path, None, column), nest)
        return match_groups(specs, nest, field.argument, load_column)

    steps, runs = (
        {key: load_field(key, nest, rows) for key, nest in fields.items() if nest is not None}
        for fields, rows in ((table.steps, step_rows), (table.runs, index.run_rows))
    )
    index = RunIndex.end_to_end(index.lengths, index.endings, index.from_reset, flags=index.flags)
    return Piece(Table(env_spec, index, steps, runs), origins, in_file)


def _read_with_finals(table: Table, unread: ColumnTest) -> dict[tuple[str, int], Any]:
    """The observations that share a column with the final ones, since a stream cannot go back."""
    finals = dict(leaves(table.runs.get("last_observations", {})))
    found: dict[tuple[str, int], Any] = {}
    for path, x in leaves(table.steps["observations"]):
        if isinstance(x, Take) and path in finals and not unread(x):
            pair = Take(x, table.index.rows()), Take(finals[path], table.index.run_rows)
            keys = ("observations", id(x)), ("last_observations", id(finals[path]))
            found |= dict(zip(keys, take_together(*pair), strict=True))
    return found


def layout_key(piece: Piece) -> object:
    """What is equal for pieces that `join_pieces` can join with no value or key changed."""

    def describe(x: Any) -> object:
        dtype = x.dtype.kind if x.dtype.kind == "U" and x.dtype.itemsize else x.dtype
        return dtype, x.shape[1:], isinstance(x, Column)

    table = piece.table
    return map_leaves(describe, (dict(table.steps), dict(table.runs))), piece.in_file.keys()


def join_pieces(pieces: Sequence[Piece]) -> Piece:
    """Pieces of one `layout_key`, as they were loaded, end to end."""
    if len(pieces) == 1:
        return pieces[0]

    def join(*columns: Any) -> Any:
        return Concat(columns) if isinstance(columns[0], Column) else join_rows(columns)

    tables, origins, in_file = zip(*pieces, strict=True)
    steps, runs = map_leaves(join, *((dict(x.steps), dict(x.runs)) for x in tables))
    table = Table(tables[0].env_spec, RunIndex.join([x.index for x in tables]), steps, runs)
    return Piece(table, np.concatenate(origins), map_leaves(join, *in_file))


class _InFile(Recast):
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
