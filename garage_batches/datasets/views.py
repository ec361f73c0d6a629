"""Views of open data: some of its runs, other rewards or infos, or several data sets in a row.

Each is a new table over the old columns, so making one reads nothing.
"""

import copy
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.edits import lists_as_arrays
from garage_batches.batches.open_table import OpenTable
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.core.arrays import Rows, is_tensor, take, to_host
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.conventions import as_metadata, conventions_in
from garage_batches.core.nest import FrozenDict, Nest, map_leaves
from garage_batches.core.ownership import own
from garage_batches.core.run_index import MISSING_FINAL, Ending
from garage_batches.core.schema import schema
from garage_batches.core.table import Table, missing_finals
from garage_batches.core.unknown import Flag
from garage_batches.core.validate import Entry, check_arrays, find_arrays
from garage_batches.datasets import descriptions
from garage_batches.datasets.edits import cropped, renamed, with_observation_keys
from garage_batches.datasets.mapping import mapped
from garage_batches.datasets.resampling import resampled
from garage_batches.store.metadata import (
    Metadata,
    check_metadata,
    metadata_of_runs,
    shared_metadata,
)
from garage_batches.tables.joining import joined

_FIELDS = {field.name: field for field in schema(TrajectoryBatch)}
_FOLLOWS: dict[object, Callable[..., None]] = {
    cropped: descriptions.after_crop,
    resampled: descriptions.after_resample,
    renamed: descriptions.after_rename,
    with_observation_keys: descriptions.after_choosing_keys,
    mapped: descriptions.after_map,
}


class View(OpenTable):
    """The table that `make(*arguments, *tables)` gives for its parents'. It pickles so too.

    Unless it is `selected`, `make` keeps its parents' runs in their order.
    """

    def __init__(
        self, make: Callable[..., Table], arguments: tuple[Any, ...], *parents: OpenTable
    ) -> None:
        self._make, self._arguments, self.parents = make, arguments, parents
        table = make(*arguments, *(parent.table() for parent in parents))
        self._table: Table | None = table
        self.env_spec = table.env_spec
        self.rows = {"step": table.index.num_steps, "run": len(table.index)}
        first, *others = parents
        self.path = first.path if all(x.path == first.path for x in others) else None
        episodes = make is not cropped and all(x.batch_type is EpisodeBatch for x in parents)
        self.batch_type = EpisodeBatch if episodes and table.index.ended.all() else TrajectoryBatch
        dtypes = {parent.lengths_dtype for parent in parents}
        self.lengths_dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64)
        self.roots = tuple(dict.fromkeys(root for x in parents for root in x.roots or [x]))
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
        elif follow := _FOLLOWS.get(make):
            # Parents that were joined may state more between them than their metadata shares.
            both = copy.deepcopy(first.metadata), as_metadata(stated)
            for entries in both:
                follow(entries, first.table(), *arguments)
            self.metadata, stated = check_metadata(both[0]), dict(conventions_in(both[1]))
        self.conventions = stated

    def table(self) -> Table:
        """The runs."""
        assert self._table, "a Dataset reads from no closed view"
        return self._table

    def close(self) -> None:
        """Let go of the parents' columns."""
        self._table = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A flat list of steps, so that depth costs no recursion. It has only what is needed."""
        order = _ancestry(self)
        needed = {x: np.zeros(x.rows["run"], bool) for x in order}
        needed[self][:], shows_rewards = True, set[OpenTable]([self])
        for view in (x for x in reversed(order) if isinstance(x, View)):
            for parent, runs in zip(view.parents, view._runs_under(needed[view]), strict=True):
                needed[parent][runs] = True
            if view in shows_rewards and not view._replaces_rewards:
                shows_rewards.update(view.parents)
        steps, numbers = list[Any](), dict[OpenTable, int]()
        for x in order:
            numbers[x] = len(steps)
            if not isinstance(x, View):
                steps.append(x.pickled_for(needed[x]))
            elif x._replaces_rewards and x not in shows_rewards and x._keeps_spec:
                numbers[x] = numbers[x.parents[0]]
            else:
                steps.append((x._make, x._arguments, [numbers[parent] for parent in x.parents]))
        return _replay, (steps,)

    @property
    def _replaces_rewards(self) -> bool:
        return self._make is with_values and self._arguments[0] == "rewards"

    @property
    def _keeps_spec(self) -> bool:
        return self.env_spec == self.parents[0].env_spec

    def _runs_under(self, runs: NDArray[np.bool_]) -> list[NDArray[Any]]:
        """The runs of each parent that these of its own are made of."""
        counts = [parent.rows["run"] for parent in self.parents]
        if self._make is selected:
            return [np.arange(counts[0])[self._arguments[0]][runs]]
        return np.split(runs, np.cumsum(counts)[:-1])


def _ancestry(view: View) -> list[OpenTable]:
    """A view and all that it is made of, each after its parents."""
    order: dict[OpenTable, None] = {}
    waiting: list[OpenTable] = [view]
    while waiting:
        parents = waiting[-1].parents if isinstance(waiting[-1], View) else ()
        if new := [parent for parent in parents if parent not in order]:
            waiting += new
        else:
            order[waiting.pop()] = None
    return list(order)


def _replay(steps: list[Any]) -> OpenTable:
    """A pickled view. Each step is an open table, or makes a view of earlier steps."""
    made: list[OpenTable] = []
    last_uses = {n: i for i, x in enumerate(steps) if type(x) is tuple for n in x[2]}
    for i, step in enumerate(steps):
        if type(step) is not tuple:
            made.append(step)
            continue
        make, arguments, parents = step
        made.append(View(make, arguments, *(made[n] for n in parents)))
        for n in parents:
            if last_uses[n] == i and isinstance(made[n], View):
                made[n].close()
    return made[-1]


def selected(runs: slice | Rows, table: Table) -> Table:
    """Some runs."""
    return table.select(runs)


def with_metadata(entries: Metadata, table: Table) -> Table:
    """The same runs. The view takes the entries."""
    return table


def keeping_tasks(sources: list[OpenTable]) -> list[OpenTable]:
    """Sources to join. A LeRobot task that is only in the metadata becomes an info, if it must."""

    def only_task(source: OpenTable) -> str | None:
        table, task = source.table(), source.metadata.get("task")
        if "task" in (*table.steps["env_infos"], *table.runs["episode_infos_by_episode"]):
            return None
        return task if isinstance(task, str) else ""

    def labelled(source: OpenTable, task: str) -> View:
        infos = {"task": np.full(source.rows["run"], task)}
        return View(with_values, ("episode_infos_by_episode", infos), source)

    pairs = [(source, only_task(source)) for source in sources]
    is_shared = len({task for _, task in pairs}) == 1
    if is_shared or not any(task and "codebase_version" in x.metadata for x, task in pairs):
        return sources
    return [x if task is None else labelled(x, task) for x, task in pairs]


def has_step_tasks(table: Table) -> bool:
    """Whether each step has the text of a task, which LeRobot's writer prefers to its episode's."""
    tasks = table.steps["env_infos"].get("task")
    return hasattr(tasks, "dtype") and tasks.dtype.kind == "U"


def without_step_tasks(table: Table) -> Table:
    """The same runs, for tasks that are given anew by episode."""
    if not has_step_tasks(table):
        return table
    infos = {k: x for k, x in table.steps["env_infos"].items() if k not in ("task", "_task")}
    steps = {**table.steps, "env_infos": FrozenDict(infos)}
    return Table(table.env_spec, table.index, steps, table.runs)


def checked_values(name: str, values: Any, source: OpenTable, reward_shape: Any = None) -> Nest:
    """New values for a field, checked and taken over as a batch would. Tensors are copied."""
    field, entries = _FIELDS[name], list[Entry]()
    spec = source.env_spec
    spec = spec if reward_shape is None else attrs.evolve(spec, reward_shape=reward_shape)
    if field.axis != "step":
        values = lists_as_arrays(values, source.rows["run"], field.argument)
    elif field.holds != "infos" and not isinstance(values, np.ndarray):
        values = copy_to_numpy(field.specs(spec), values, name)
    find_arrays(field, field.specs(spec), values, entries, tensors=True)
    check_arrays(entries, {field.axis: (source.rows[field.axis],)}, None)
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
        env_spec = attrs.evolve(table.env_spec, reward_shape=values.shape[1:])
        return Table(env_spec, index.without(Flag.REWARDS), steps, runs)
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
