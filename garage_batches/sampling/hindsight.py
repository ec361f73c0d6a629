"""Hindsight goals that are chosen as transitions are drawn."""

from typing import Literal

import attrs
import numpy as np

from garage_batches.batches.constructor import report_out_of_bounds
from garage_batches.core.arguments import choose, fraction, type_of
from garage_batches.core.arrays import (
    Array,
    Rows,
    astype,
    numpy_dtype,
    put,
    take,
    take_rows,
    to_device,
    to_host,
)
from garage_batches.core.errors import KeyPath
from garage_batches.core.nest import leaves, map_leaves, member
from garage_batches.core.run_index import Ending
from garage_batches.core.table import Table
from garage_batches.core.values import check_leaf
from garage_batches.sampling.sources import Fields, Source
from garage_batches.transforms.relabel import GoalFn, GoalKeys, outcomes


@attrs.frozen
class Hindsight:
    """For `TransitionSampler(goals=)`: goals that a transition's own run went on to achieve.

    A relabelled transition is one that `relabel_goals` could give, and only those drawn are
    relabelled. A terminal step whose final observation is missing keeps its stored goal.
    Andrychowicz et al. (2017), "Hindsight Experience Replay".

    Attributes:
        reward_fn: Called once a draw, as `reward_fn(achieved, desired, env_infos)`, for the
            transitions that are relabelled. A goal environment's `compute_reward` has this form.
        share: The probability that a transition is relabelled. The others stay as they are stored.
        strategy: "future" or "final", as in `relabel_goals`.
        terminated_fn: For tasks that end at the goal, as in `relabel_goals`.
        achieved_key: The member of the observations that holds the achieved goal.
        desired_key: The member that is replaced, in observations and next observations.
    """

    reward_fn: GoalFn
    share: float = 0.8
    strategy: Literal["final", "future"] = "future"
    terminated_fn: GoalFn | None = None
    achieved_key: str = attrs.field(default="achieved_goal", kw_only=True)
    desired_key: str = attrs.field(default="desired_goal", kw_only=True)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "share", fraction("share", self.share))
        choose("strategy", self.strategy, "final", "future")
        for name, fn in (("reward_fn", self.reward_fn), ("terminated_fn", self.terminated_fn)):
            if not callable(fn) and (fn is not None or name == "reward_fn"):
                raise TypeError(f"{name} must be a function, but is a {type_of(fn)}.")


class Relabeller:
    """A `Hindsight` at work for one sampler, over a source that has this table."""

    def __init__(self, goals: Hindsight, table: Table) -> None:
        if not isinstance(goals, Hindsight):
            raise TypeError(f"goals must be a Hindsight, but is a {type_of(goals)}.")
        self._goals, self._keys = goals, GoalKeys(goals.achieved_key, goals.desired_key)
        self._spec, specs = table.env_spec, table.env_spec._observation_leaves
        self._keys.check(specs, "Hindsight")
        self._always_fits = specs[goals.achieved_key] == specs[goals.desired_key]
        # The nearest to its goal that a step has been seen to come, and go on.
        self._nearest = -np.inf if goals.terminated_fn else self._keys.refuse_ends_at_goals(table)
        self._seen = 0  # a buffer's ids below this have been looked at

    def relabel(
        self, fields: Fields, source: Source, slots: Rows, rng: np.random.Generator
    ) -> Fields:
        """Give new goals to a share of these one-step transitions, whose arrays are new."""
        goals, (achieved_key, desired_key) = self._goals, self._keys
        if source.is_live and goals.terminated_fn is None:
            self._watch_ends(source)
        table, runs, rows = source.anchors(slots)
        index = table.index
        has_next = rows <= index.lasts.take(runs) - index.missing_finals.take(runs)
        chosen = np.flatnonzero((rng.random(len(rows)) < goals.share) & has_next)
        if not len(chosen):
            return fields
        desired = self._keys.draw(table, runs[chosen], rows[chosen], goals.strategy, rng)
        if not self._always_fits:
            self._check(desired)
        changes = outcomes(
            goals.reward_fn,
            goals.terminated_fn,
            take_rows(fields["next_observations"][achieved_key], chosen),
            desired,
            take_rows(fields["env_infos"], chosen),
            take(fields["step_types"], chosen),
            self._spec.reward_shape,
        )
        check_leaf(self._spec._reward_leaf, changes["rewards"], "reward_fn's result")
        if numpy_dtype(fields["rewards"].dtype).kind != "f":
            fields["rewards"] = astype(fields["rewards"], np.float32)
        for name, x in changes.items():
            narrowed = x.astype(numpy_dtype(fields[name].dtype))
            put(fields[name], chosen, to_device(narrowed, table.device))
        for name in ("observations", "next_observations"):
            stored = fields[name][desired_key]
            replaced = map_leaves(lambda x, new: _with_rows(x, chosen, new), stored, desired)
            fields[name] = fields[name] | {desired_key: replaced}
        return fields

    def _watch_ends(self, source: Source) -> None:
        """Go through a buffer again only when a new step terminates nearer than any went on."""
        if (total := source.total) == self._seen:
            return
        slots = source.slots_of(source.ids_from(self._seen))
        table, runs, rows = source.anchors(slots[source.are_items(slots)])
        index = table.index.select(runs)
        if (ends := (index.endings == Ending.TERMINATED) & (rows == index.lasts)).any():
            goals = {x: table.next_observations(runs[ends], rows[ends], (x,)) for x in self._keys}
            distances = np.where(index.missing_finals[ends], -1, self._keys.distances(goals))
            if distances.min() < self._nearest:
                self._nearest = self._keys.refuse_ends_at_goals(source.all_runs())
        self._seen = total

    def _check(self, desired: Array) -> None:
        """Hold goals to the space of the desired ones, which is not that of the achieved ones."""
        within: KeyPath = (self._keys.desired,)
        faults = [
            check_leaf(leaf, to_host(member(desired, path)), "observations", (*within, *path))
            for path, leaf in leaves(member(self._spec._observation_leaves, within))
        ]
        report_out_of_bounds([x for x in faults if x], strict=self._spec.strict_bounds)


def _with_rows(x: Array, rows: Rows, values: Array) -> Array:
    """`x` with these rows replaced, in a dtype that holds both."""
    if values.dtype != x.dtype:
        x = astype(x, np.promote_types(numpy_dtype(x.dtype), numpy_dtype(values.dtype)))
    put(x, rows, values)
    return x
