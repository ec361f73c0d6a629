"""The one table: whatever holds runs is a run index over columns, and their layout.

A batch, a `Dataset` and an open file differ only in their columns, and a subset is another index
over the same ones. The one window gather is here too: positions are worked out and clipped to their
runs on the host, by the index, and only the rows are taken where the data is.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Self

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
    to_device,
    to_host,
    zeros,
)
from garage_batches.core.columns import Column, Prefetched, is_encoded, is_remote, prefetch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import RowType, layout_of, union
from garage_batches.core.nest import EMPTY, Nest, leaves, map_leaves, map_with_paths, member
from garage_batches.core.run_index import MISSING_FINAL, RunIndex, Window
from garage_batches.core.types import ActT, ArrayT, ObsT, Parametrized
from garage_batches.core.unknown import FLAGS_FIELD

IN_INDEX = ("lengths", "from_reset", FLAGS_FIELD)
"""The run fields that a table keeps in its index."""

_OF_COLUMNS = ("device", "layout", "has_frames", "is_remote", "widened")


@attrs.frozen(slots=False, eq=False)
class Table:
    """Runs, as an index over nests of columns. Fields go by their names in `TrajectoryBatch`.

    The fields `IN_INDEX` have no columns. A field that has a default may have none either.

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
        return self.over(self.index.select(runs))

    def over(self, index: RunIndex) -> Self:
        """Another index over the same columns."""
        table = type(self)(self.env_spec, index, self.steps, self.runs)
        known = vars(self)  # what the columns alone decide need not be worked out again
        vars(table).update({name: known[name] for name in _OF_COLUMNS if name in known})
        return table

    def on(self, device: Any) -> Self:
        """This table, told that its columns give tensors on `device`, or numpy arrays for None."""
        vars(self).update(device=device, has_frames=self.has_frames, widened=self.widened)
        vars(self)["is_remote"] = self.is_remote
        return self

    def read(self) -> dict[str, Nest]:
        """Every field of all the runs."""
        index = self.index
        if self.is_remote:
            prefetch(dict(self.steps), index.rows())
            prefetch(dict(self.runs), index.run_rows)
        return {
            **take_rows(dict(self.steps), index.rows()),
            **take_rows(dict(self.runs), index.run_rows),
            **index_fields(index, self.device),
        }

    def take(self, names: Iterable[str], rows: Rows) -> dict[str, Nest]:
        """These rows of step fields, in new arrays."""
        fields = {name: self.steps[name] for name in names}
        if self.is_remote:
            prefetch(fields, rows)
        return take_fields(fields, rows, self.device)

    def episode_infos(self, runs: NDArray[Any], shape: tuple[int, ...], path: KeyPath = ()) -> Nest:
        """The infos of these runs, or their member at `path`, repeated to a leading shape."""
        if not (infos := self.runs.get("episode_infos_by_episode")):
            return EMPTY
        return take_rows(
            member(infos, path), self.index.run_rows.take(np.broadcast_to(runs, shape))
        )

    def observations(self, window: Window, path: KeyPath = ()) -> Nest:
        """The observations in a window, or their member at `path`.

        What lies past a run's last step is its final observation.
        """
        if self.is_remote:
            self.prefetch(window, [("observations", *path)])
        seen, finals = self.steps["observations"], self.runs["last_observations"]
        if path:
            seen, finals = member(seen, path), member(finals, path)
        seen = take_rows(seen, window.rows)
        if self.widened is not None:
            seen = map_leaves(RowType.cast, member(self.widened, path), seen)
        overhang = window.overhang
        past = (overhang if overhang.dtype == bool else overhang > 0).ravel().nonzero()[0]
        if len(past):
            rows = self.index.run_rows.take(window.runs_at(past))
            overwrite(seen, window, past, take_rows(finals, rows))
        return seen

    def next_observations(self, runs: NDArray[Any], rows: Rows, path: KeyPath = ()) -> Nest:
        """What the steps at these rows of these runs led to."""
        return self.observations(self.following(runs, rows), path)

    def following(self, runs: NDArray[Any], rows: Rows) -> Window:
        """The window one step after these rows."""
        positions = rows + 1
        past = positions > self.index.lasts.take(runs)
        return Window(runs, positions - past, past)

    @functools.cached_property
    def has_frames(self) -> bool:
        """Whether any column of observations `is_encoded`."""
        return any(is_encoded(x) for _, x in leaves(self.steps["observations"]))

    @functools.cached_property
    def is_remote(self) -> bool:
        """Whether any of its columns `is_remote`."""
        return any(is_remote(x) for _, x in leaves({**self.steps, **self.runs}))

    def prefetch(self, window: Window, paths: Iterable[KeyPath]) -> None:
        """Start to fetch a window of a draw's fields, or of their members, if the table is remote.

        A sampler names all that it will read before it reads any, so a draw waits only once.
        """
        for name, *keys in paths:
            part, path = window, tuple(keys)
            if name == "next_observations":
                name, part = "observations", self.following(window.runs, window.rows)
            if name == "episode_infos":
                runs = self.index.run_rows.take(window.runs)
                prefetch(member(self.runs.get("episode_infos_by_episode"), path), runs)
                continue
            prefetch(member(self.steps.get(str(name)), path), part.rows)
            if name == "observations" and len(past := np.flatnonzero(part.overhang > 0)):
                finals = member(self.runs["last_observations"], path)
                prefetch(finals, self.index.run_rows.take(part.runs_at(past)))

    def decoded(self, reads: Sequence[tuple[KeyPath, Rows]]) -> Self:
        """The table for reading these rows of members of the observations, each decoded once."""

        def decode(path: KeyPath, column: Column) -> Column:
            wanted = [rows.ravel() for start, rows in reads if path[: len(start)] == start]
            if len(wanted) < 2 or not is_encoded(column):
                return column
            return Prefetched(column, np.unique(np.concatenate(wanted)))

        observations = map_with_paths(decode, self.steps["observations"])
        table = attrs.evolve(self, steps={**self.steps, "observations": observations})
        vars(table).update(widened=self.widened, is_remote=False)  # all has been asked for
        return table

    @functools.cached_property
    def widened(self) -> Nest:
        """The layout that holds the final observations too, if it is not that of the others."""
        parts = [self.steps["observations"], self.runs["last_observations"]]
        both = union(parts, "next_observations", self.env_spec._observation_leaves)
        return None if both == layout_of(parts[0]) else both


def index_fields(index: RunIndex, device: Any = None) -> dict[str, Array]:
    """The fields `IN_INDEX`, in new arrays, or tensors on `device`."""
    arrays = index.lengths.copy(), index.from_reset.copy(), index.stored_flags()
    moved = (x if x is None else to_device(x, device) for x in arrays)
    return dict(zip(IN_INDEX, moved, strict=True))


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
    """The mask of runs whose final observation is a placeholder, if these run columns have one."""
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

    @property
    def unknown(self) -> frozenset[str]:
        """What the source does not say about these runs, as on a batch."""
        return self._table.index.unknown


def runs_of(source: Any, purpose: str) -> Any:
    """`source` as a `RunSource`. A segment gives its trajectories."""
    if isinstance(source, RunSource):
        return source
    if hasattr(source, "to_trajectories"):
        return source.to_trajectories()
    why = ", whose steps have no order" if hasattr(source, "discounts") else ""
    raise TypeError(
        f"{purpose} needs runs of steps (a run batch, a segment or a Dataset), but got a "
        f"{type_of(source)}{why}."
    )
