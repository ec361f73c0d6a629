"""The one table: whatever holds runs is a run index over columns, and their layout.

A batch, a `Dataset` and an open file differ only in their columns, and a subset is another index
over the same ones. The one window gather is here too: positions are worked out and clipped to their
runs on the host, by the index, and only the rows are taken where the data is.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Protocol, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import (
    Array,
    Rows,
    device_of,
    put,
    take,
    take_fields,
    take_rows,
    to_host,
    zeros,
)
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.layout import RowType, layout_of, union
from garage_batches.core.nest import EMPTY, Nest, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL, RunIndex, Window
from garage_batches.core.types import ActT, ArrayT, ObsT, Parametrized


class Column(Protocol):
    """One leaf of a field, whose rows are read when asked for. Arrays and tensors serve as well."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, then the shape of one."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that `take` gives."""

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """A slice of rows, or those at indices of any shape. Every row is in range.

        Indices give a new, writable array. A slice may give a read-only view.
        """


@attrs.frozen(slots=False, eq=False)
class Table:
    """Runs, as an index over nests of columns. Fields go by their names in `TrajectoryBatch`.

    `lengths` and `from_reset` are in the index. A field that has a default may have no column.

    Attributes:
        env_spec: The spec that every run fits.
        index: Where the runs are.
        steps: The fields with a row for each step.
        runs: The fields with a row for each run.
    """

    env_spec: EnvSpec
    index: RunIndex
    steps: Mapping[str, Nest]
    runs: Mapping[str, Nest]

    @functools.cached_property
    def device(self) -> Any:
        """The device of its tensors, or None."""
        return device_of(self.steps["rewards"])

    @functools.cached_property
    def layout(self) -> dict[str, Nest]:
        """The `RowType` of every column, by field."""
        return {name: layout_of(nest) for name, nest in {**self.steps, **self.runs}.items()}

    def select(self, runs: slice | NDArray[Any]) -> Self:
        """Some of the runs, by slice, indices or mask. Nothing is read."""
        return attrs.evolve(self, index=self.index.select(runs))

    def read(self) -> dict[str, Nest]:
        """Every field of all the runs."""
        index = self.index
        return {
            **take_rows(dict(self.steps), index.rows()),
            **take_rows(dict(self.runs), index.run_rows),
            "lengths": index.lengths.copy(),
            "from_reset": index.from_reset.copy(),
        }

    def take(self, names: Iterable[str], rows: Rows) -> dict[str, Nest]:
        """These rows of step fields, in new arrays."""
        return take_fields({name: self.steps[name] for name in names}, rows, self.device)

    def episode_infos(self, runs: NDArray[Any], shape: tuple[int, ...]) -> Nest:
        """The infos of these runs, repeated to a leading shape."""
        if not (infos := self.runs.get("episode_infos_by_episode")):
            return EMPTY
        return take_rows(infos, self.index.run_rows.take(np.broadcast_to(runs, shape)))

    def observations(self, window: Window) -> Nest:
        """The observations in a window. What lies past a run's last step is its final one."""
        seen = take_rows(self.steps["observations"], window.rows)
        if self._widened is not None:
            seen = map_leaves(RowType.cast, self._widened, seen)
        past = (window.overhang > 0).ravel().nonzero()[0]
        if len(past):
            rows = self.index.run_rows.take(window.runs_at(past))
            overwrite(seen, window, past, take_rows(self.runs["last_observations"], rows))
        return seen

    def next_observations(self, runs: NDArray[Any], rows: Rows) -> Nest:
        """What the steps at these rows of these runs led to."""
        positions = rows + 1
        past = positions > self.index.lasts.take(runs)
        return self.observations(Window(runs, positions - past, past))

    @functools.cached_property
    def _widened(self) -> Nest:
        """The layout that holds the final observations too, if it is not that of the others."""
        parts = [self.steps["observations"], self.runs["last_observations"]]
        both = union(parts, "next_observations", self.env_spec._observation_leaves)
        return None if both == layout_of(parts[0]) else both


def overwrite(nest: Nest, window: Window, slots: Rows, values: Nest = None) -> None:
    """Write `values`, or zeros, at these row-major slots of arrays gathered for a window."""
    if not len(slots):
        return
    at = slots if window.rows.ndim == 1 else np.unravel_index(slots, window.rows.shape)
    if values is None:
        for _, x in leaves(nest):
            if x is not None:
                put(x, at, zeros((), x))
    else:
        map_leaves(lambda x, value: put(x, at, value), nest, values)


def missing_finals(episode_infos: Nest) -> NDArray[np.bool_] | None:
    """The mark of runs whose final observation is a stand-in, if these run columns have one."""
    mark: Array = episode_infos.get(MISSING_FINAL)
    if len(getattr(mark, "shape", ())) != 1 or not str(mark.dtype).endswith("bool"):
        return None
    return to_host(take(mark, slice(0, mark.shape[0])))


class RunSource(Parametrized, Generic[ObsT, ActT, ArrayT]):
    """What holds runs for the samplers: a run batch or a `Dataset`."""

    @functools.cached_property
    def _table(self) -> Table:
        """Its runs. A sampler asks at every draw, so a table is never pickled with one."""
        raise NotImplementedError


def runs_of(source: Any, purpose: str) -> Any:
    """`source` as a `RunSource`. A segment gives its trajectories."""
    if isinstance(source, RunSource):
        return source
    if hasattr(source, "to_trajectories"):
        return source.to_trajectories()
    if hasattr(source, "_read_rows"):  # TRANSITIONAL
        return _Transitional(source)
    why = ", whose steps have no order" if hasattr(source, "discounts") else ""
    raise TypeError(
        f"{purpose} needs runs of steps (a run batch, a segment or a Dataset), but got a "
        f"{type_of(source)}{why}."
    )


class _Transitional(RunSource):
    """TRANSITIONAL: a `Dataset` that is not yet a table, read whole."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.env_spec, self.num_steps = dataset, dataset.env_spec, dataset.num_steps
        self._read_rows = dataset._read_rows

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Any) -> Any:
        return self.dataset[key]

    @functools.cached_property
    def _table(self) -> Table:
        return self.dataset[:]._table  # type: ignore[no-any-return]
