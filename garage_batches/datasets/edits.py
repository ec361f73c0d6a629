"""The views that crop runs, and that choose or rename members of the observations."""

import copy
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.layout import RowType
from garage_batches.core.nest import FrozenDict, Nest, map_leaves
from garage_batches.core.nodes import Concat, Ranges, Take
from garage_batches.core.run_index import MISSING_FINAL, RunIndex
from garage_batches.core.table import Table
from garage_batches.transforms.crop import cropped_index


def cropped(starts: Rows | None, stops: Rows | None, table: Table) -> Table:
    """The steps `[start:stop]` of each run, over the same step columns."""
    index = cropped_index(table.index, starts, stops)
    runs = run_columns(table, index, index.lasts < table.index.lasts, index.lasts + 1)
    return Table(
        table.env_spec, attrs.evolve(index, run_rows=np.arange(len(index))), table.steps, runs
    )


def run_columns(
    table: Table, index: RunIndex, replaced: NDArray[np.bool_], rows: Rows
) -> dict[str, Nest]:
    """A table's run fields with a row for each run, once `index` describes those runs.

    Where a run's final observation is `replaced`, it is the observation at its entry in `rows`.
    """
    own_rows = Ranges.of(table.index.run_rows)
    runs = dict(map_leaves(lambda x: x if x is None else Take(x, own_rows), dict(table.runs)))
    if replaced.any():
        chosen = Ranges.of(np.where(replaced, len(index) + rows, np.arange(len(index))))

        def final(row_type: RowType, finals: Any, seen: Any) -> Take:
            return Take(Concat([finals, seen], row_type), chosen)

        runs["last_observations"] = map_leaves(
            final, observation_layout(table), runs["last_observations"], table.steps["observations"]
        )
    if (index.missing_finals != table.index.missing_finals).any():
        mark = Take(index.missing_finals, slice(None))
        infos = runs["episode_infos_by_episode"] | {MISSING_FINAL: mark}
        runs["episode_infos_by_episode"] = FrozenDict(infos)
    return runs


def observation_layout(table: Table) -> Nest:
    """The layout that holds both the observations and the final ones."""
    return table.layout["observations"] if table.widened is None else table.widened


def with_observation_keys(keys: list[Any], table: Table) -> Table:
    """Only these members of the observations, in the space's order."""
    known = _observation_keys(table, keys, "observations")
    if not keys:
        raise ValueError("observations is empty, but must name at least one key to keep.")
    return _with_keys({key: key for key in known if key in keys}, table)


def renamed(names: Mapping[Any, str], table: Table) -> Table:
    """The members of the observations under other keys, each in its old place."""
    old_keys: dict[Any, Any] = {}
    for key in _observation_keys(table, names, "rename()"):
        new = names.get(key, key)
        if (other := old_keys.setdefault(new, key)) != key:
            raise ValueError(f"rename() would give both {other!r} and {key!r} the key {new!r}.")
    return _with_keys(old_keys, table) if names else table


def _observation_keys(table: Table, named: Any, subject: str) -> list[Any]:
    """All the keys, among which must be those that `subject` has named."""
    specs = table.env_spec._observation_leaves
    known = list(specs) if isinstance(specs, dict) else []
    if odd := [key for key in named if key not in known]:
        has = f"have the keys {known}" if known else "are not a dict"
        raise ValueError(f"{subject} names {odd[0]!r}, but the observations {has}.")
    return known


def _with_keys(old_keys: Mapping[Any, Any], table: Table) -> Table:
    def kept(members: Mapping[Any, Any]) -> dict[Any, Any]:
        return {new: members[old] for new, old in old_keys.items()}

    space = copy.copy(table.env_spec.observation_space)
    space.spaces = kept(space.spaces)
    return Table(
        attrs.evolve(table.env_spec, observation_space=space),
        table.index,
        {**table.steps, "observations": FrozenDict(kept(table.steps["observations"]))},
        {**table.runs, "last_observations": FrozenDict(kept(table.runs["last_observations"]))},
    )
