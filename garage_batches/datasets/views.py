"""Views of open data: some of its runs, other rewards or infos, or several data sets in a row.

Each is a new table over the old columns, so making one reads nothing.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.edits import lists_as_arrays
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.core.arrays import Array, Rows, is_tensor, take, to_host
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.columns import (
    Column,
)
from garage_batches.core.conventions import conventions_in
from garage_batches.core.equality import spec_difference
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import RowType, filled
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves
from garage_batches.core.nodes import Concat, Fill, Ranges, Take
from garage_batches.core.ownership import own
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.schema import schema
from garage_batches.core.table import IN_INDEX, Table, missing_finals
from garage_batches.core.unknown import Flag
from garage_batches.core.validate import Entry, check_arrays, find_arrays
from garage_batches.datasets.backend import Backend
from garage_batches.store.files import union_of
from garage_batches.store.metadata import (
    Metadata,
    check_metadata,
    metadata_of_runs,
    shared_metadata,
)

_FIELDS = {field.name: field for field in schema(TrajectoryBatch)}


class View(Backend):
    """The table that `make(*arguments, *tables)` gives for its parents'. It pickles so too."""

    def __init__(
        self, make: Callable[..., Table], arguments: tuple[Any, ...], *parents: Backend
    ) -> None:
        self._make, self._arguments, self.parents = make, arguments, parents
        table = make(*arguments, *(parent.table() for parent in parents))
        self._table: Table | None = table
        self.env_spec = table.env_spec
        self.rows = {"step": table.index.num_steps, "run": len(table.index)}
        first, *others = parents
        self.path = first.path if all(x.path == first.path for x in others) else None
        episodes = all(parent.batch_type is EpisodeBatch for parent in parents)
        self.batch_type = EpisodeBatch if episodes and table.index.ended.all() else TrajectoryBatch
        self._describe()

    def _describe(self) -> None:
        """Work out the metadata and the conventions from the parents'."""
        make, arguments, first = self._make, self._arguments, self.parents[0]
        self.metadata = shared_metadata([(x.metadata, x.rows["run"]) for x in self.parents])
        stated = {path: value for x in self.parents for path, value in x.conventions.items()}
        if make is selected:
            self.metadata = metadata_of_runs(first.metadata, first.rows["run"], arguments[0])
        elif make is with_metadata:
            self.metadata = check_metadata({**first.metadata, **arguments[0]})
            stated = {path: x for path, x in stated.items() if path[0] not in arguments[0]}
            stated |= conventions_in(arguments[0])
        elif make is with_observation_keys:
            for key in first.env_spec._observation_leaves.keys() - arguments[0]:
                for feature in (key, f"observation.{key}"):
                    stated.pop(("features", feature, "names"), None)
        self.conventions = stated

    @property
    def lengths_dtype(self) -> np.dtype[Any]:
        """As its parents', if they agree."""
        first, *others = {parent.lengths_dtype for parent in self.parents}
        return np.dtype(np.int64) if others else first

    def table(self) -> Table:
        """The runs."""
        assert self._table, "a Dataset reads from no closed view"
        return self._table

    def close(self) -> None:
        """Let go of the parents' columns."""
        self._table = None

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self._make, self._arguments, *self.parents)


def selected(runs: slice | Rows, table: Table) -> Table:
    """Some runs."""
    return table.select(runs)


def with_metadata(entries: Metadata, table: Table) -> Table:
    """The same runs. The view takes the entries."""
    return table


def with_observation_keys(keys: list[Any], table: Table) -> Table:
    """Only these members of the observations, in the space's order."""
    specs = table.env_spec._observation_leaves
    known = list(specs) if isinstance(specs, dict) else []
    if odd := [key for key in keys if key not in known]:
        has = f"have the keys {known}" if known else "are not a dict"
        raise ValueError(f"observations names {odd[0]!r}, but the observations {has}.")
    if not keys:
        raise ValueError("observations is empty, but must name at least one key to keep.")

    def kept(members: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: members[key] for key in known if key in keys}

    space = copy.copy(table.env_spec.observation_space)
    space.spaces = kept(space.spaces)
    return Table(
        attrs.evolve(table.env_spec, observation_space=space),
        table.index,
        {**table.steps, "observations": FrozenDict(kept(table.steps["observations"]))},
        {**table.runs, "last_observations": FrozenDict(kept(table.runs["last_observations"]))},
    )


def checked_values(name: str, values: Any, backend: Backend) -> Nest:
    """New values for a field, checked and taken over as a batch would. Tensors are copied."""
    field, entries = _FIELDS[name], list[Entry]()
    if field.axis != "step":
        values = lists_as_arrays(values, field.argument)
    elif field.holds != "infos" and not isinstance(values, np.ndarray):
        values = copy_to_numpy(field.holds, values, name)
    find_arrays(field, field.specs(backend.env_spec), values, entries, tensors=True)
    check_arrays(entries, {field.axis: (backend.rows[field.axis],)}, None)
    return map_leaves(lambda x: own(to_host(x).copy() if is_tensor(x) else x), values)


def with_values(name: str, values: Nest, table: Table) -> Table:
    """A field replaced by values in the order of the runs. Infos are added, or replace entries."""
    table, values = joined(False, table), map_leaves(own, values)  # unpickled ones are writable
    steps, runs = dict(table.steps), dict(table.runs)
    fields = steps if _FIELDS[name].axis == "step" else runs
    if _FIELDS[name].holds == "infos":
        stale = {f"_{key}" for key in values}
        values = FrozenDict({k: x for k, x in fields[name].items() if k not in stale} | values)
    fields[name], index = values, table.index
    if fields is runs and MISSING_FINAL in values:
        marks = missing_finals(values)
        index = attrs.evolve(
            index, missing_finals=np.zeros(len(index), bool) if marks is None else marks
        )
    if name == "rewards":
        index = index.without(Flag.REWARDS)
    return Table(table.env_spec, index, steps, runs)


def with_endings(endings: Ending | NDArray[np.int8], table: Table) -> Table:
    """One ending for the runs whose own is unknown, or one for each run."""
    table = joined(False, table)
    if isinstance(endings, Ending):
        is_unknown = table.index.endings >= Ending.COMPLETE
        endings = np.where(is_unknown, endings, table.index.endings)
    index = table.index.with_endings(endings)
    step_types = np.array(take(table.steps["step_types"], slice(0, index.num_steps)))
    changed = index.lasts[index.endings != table.index.endings]
    step_types[changed] = index.step_types()[changed]
    return Table(table.env_spec, index, {**table.steps, "step_types": own(step_types)}, table.runs)


def joined(fill_missing: bool, *tables: Table) -> Table:
    """The runs of the tables in a row, with a row in the columns for each step and no other."""
    env_spec = tables[0].env_spec
    for number, table in enumerate(tables):
        if table.env_spec is not env_spec and (found := spec_difference(env_spec, table.env_spec)):
            raise BatchError(f"Data sets 0 and {number} have different specs: {found}.", "env_spec")
    # An empty one has no step that lacks an info or needs a wider dtype.
    tables = tuple(table for table in tables if len(table.index)) or tables[:1]
    if len(tables) == 1 and _fills_its_columns(tables[0]):
        return tables[0]
    parts = [{**x.steps, **x.runs, **dict.fromkeys(IN_INDEX)} for x in tables]
    layout = union_of(parts, env_spec, fill_missing=fill_missing)

    def columns(axis: str, names: Mapping[str, Any]) -> dict[str, Nest]:
        rows = [
            Ranges(x.firsts, x.lengths) if axis == "step" else Ranges.of(x.run_rows)
            for x in (table.index for table in tables)
        ]
        return {
            name: map_leaves(
                functools.partial(_concatenated, rows),
                layout[name],
                *(filled(part[name], layout[name]) for part in parts),
            )
            if layout[name] is not None
            else None
            for name in names
        }

    per_run: Any = (
        (x.lengths, x.endings, x.from_reset, x.missing_finals, x.all_flags())
        for x in (table.index for table in tables)
    )
    index = RunIndex.end_to_end(*map(np.concatenate, zip(*per_run, strict=True)))
    return Table(env_spec, index, columns("step", tables[0].steps), columns("run", tables[0].runs))


def _fills_its_columns(table: Table) -> bool:
    index = table.index
    run_counts = {x.shape[0] for _, x in leaves(dict(table.runs)) if x is not None}
    return (
        table.steps["rewards"].shape[0] == index.num_steps
        and run_counts <= {len(index)}
        and np.array_equal(index.firsts, index.offsets[:-1])
        and np.array_equal(index.run_rows, np.arange(len(index)))
    )


def _concatenated(rows: Sequence[Ranges], row_type: RowType, *sources: Array) -> Column:
    """These rows of each source, which is a column or else the value that fills its rows."""
    columns = [
        Take(x, chosen)
        if hasattr(x, "take")
        else Fill((chosen.offsets.item(-1), *row_type.shape), row_type.dtype, x)
        for x, chosen in zip(sources, rows, strict=True)
    ]
    is_ready = len(columns) == 1 and RowType.of(columns[0]) == row_type
    return columns[0] if is_ready else Concat(columns, row_type)
