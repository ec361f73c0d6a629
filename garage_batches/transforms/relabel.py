"""Hindsight goals for goal-conditioned episodes."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import Array, Rows, take_rows, to_host, uniform
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import Ending
from garage_batches.core.schema import contents, trusted
from garage_batches.core.step_type import FIRST, TERMINAL, StepType
from garage_batches.core.table import RunSource, Table, runs_of
from garage_batches.core.types import ActT, ArrayLike, ArrayT, Infos, ObsT, Seed
from garage_batches.core.unknown import BOUNDARIES, ENDINGS, require_known
from garage_batches.transforms.crop import crop

GoalFn: TypeAlias = Callable[[Any, Any, Infos], ArrayLike]
"""Takes the achieved goals, the desired ones and `env_infos`, and gives a value for each step."""


def relabel_goals(
    batch: RunSource[ObsT, ActT, ArrayT] | SegmentBatch[ObsT, ActT, ArrayT],
    reward_fn: GoalFn,
    *,
    strategy: Literal["final", "future"],
    seed: Seed = None,
    terminated_fn: GoalFn | None = None,
    achieved_key: str = "achieved_goal",
    desired_key: str = "desired_goal",
) -> TimeStepBatch[ObsT, ActT, ArrayT]:
    """Every step in order, with a goal that its own run went on to achieve, and the reward for it.

    Andrychowicz et al. (2017), "Hindsight Experience Replay". The result has independent
    transitions, because neighbouring steps may get different goals. Its infos are unchanged.
    A last step whose final observation is missing achieved no known goal, and is left out.

    Args:
        batch: Runs or a segment, with Dict observations.
        reward_fn: Called once, as `reward_fn(achieved, desired, env_infos)`, with the goal that
            each step led to and its new desired goal. It returns one reward per step. A
            goal environment's `compute_reward` has this form.
        strategy: "final" takes the goal in the run's last observation. "future" draws, for each
            step, uniformly from those that it and the run's later steps led to.
        seed: An integer, or a `np.random.Generator` to draw from.
        terminated_fn: For tasks that end at the goal. It is called like `reward_fn`, and says
            which steps are now TERMINAL. A step that no longer is becomes TIMEOUT, since what
            follows it has a value. Without it the step types are kept, and runs that are
            seen to terminate at their goals are refused.
        achieved_key: The member of the observations that holds the achieved goal.
        desired_key: The member that is replaced, in observations and next observations.
    """
    choose("strategy", strategy, "final", "future")
    source = runs_of(batch, "relabel_goals()")
    keys = GoalKeys(achieved_key, desired_key)
    keys.check(source.env_spec._observation_leaves, "relabel_goals()")
    require_known(source.unknown, "A hindsight goal", BOUNDARIES, ENDINGS)
    runs = source[:]
    if terminated_fn is None:
        keys.refuse_ends_at_goals(runs._table)
    runs = _with_real_finals(runs)
    table, steps = runs._table, runs.to_time_steps()
    rng, fields = np.random.default_rng(seed), contents(steps)
    owners, rows = table.index.locate(np.arange(len(steps)))
    desired = keys.draw(table, owners, rows, strategy, rng)
    copy = take_rows(desired, rows)  # since tensors can be written to
    for name, goals in (("observations", desired), ("next_observations", copy)):
        fields[name] = fields[name] | {desired_key: goals}
    relabelled: TimeStepBatch[Any, Any, Any] = trusted(
        TimeStepBatch, steps.env_spec, fields, steps.unknown
    )
    achieved = steps.next_observations[achieved_key]
    return relabelled.evolve(
        **outcomes(
            reward_fn,
            terminated_fn,
            achieved,
            desired,
            steps.env_infos,
            steps.step_types,
            steps.env_spec.reward_shape,
        )
    )


def outcomes(
    reward_fn: GoalFn,
    terminated_fn: GoalFn | None,
    achieved: Nest,
    desired: Nest,
    env_infos: Infos,
    step_types: Array,
    reward_shape: tuple[int, ...],
) -> dict[str, Array]:
    """The rewards of steps that have new goals and, with `terminated_fn`, their types. In numpy."""

    def call(name: str, fn: GoalFn, row: tuple[int, ...] = ()) -> Array:
        result = copy_to_numpy(None, fn(achieved, desired, env_infos), name)
        if np.shape(result) != (shape := (len(step_types), *row)):
            raise BatchError(
                f"{name} returned shape {np.shape(result)}, but it is given all the steps at once "
                f"and must return shape {shape}."
            )
        return result

    changes = {"rewards": call("reward_fn", reward_fn, reward_shape)}
    if terminated_fn is not None:
        old, ended = to_host(step_types), call("terminated_fn", terminated_fn)
        changes["step_types"] = StepType.from_flags(ended, old >= TERMINAL, old == FIRST)
    return changes


class GoalKeys(NamedTuple):
    """The members of the observations that hold the goals."""

    achieved: str
    desired: str

    def check(self, specs: Nest, caller: str) -> None:
        """Refuse observations that lack them, or in which they differ in shape."""
        members = list(specs) if isinstance(specs, dict) else None
        if members is None or not set(self) <= set(members):
            raise ValueError(
                f"{caller} needs Dict observations with the members {list(self)}, but "
                + (f"they have {members}." if members else "they are not a Dict.")
            )
        achieved, desired = ({path: x.shape for path, x in leaves(specs[key])} for key in self)
        if achieved != desired:
            raise ValueError(f"The observations' members {list(self)} must have the same shape.")

    def draw(
        self, table: Table, runs: NDArray[Any], rows: Rows, strategy: str, rng: np.random.Generator
    ) -> Nest:
        """A goal for each of these steps, none of which leads to a placeholder."""
        lasts = table.index.lasts.take(runs) - table.index.missing_finals.take(runs)
        if strategy == "future":
            lasts -= uniform(rng, lasts + 1 - rows, len(rows))
        return table.next_observations(runs, lasts, (self.achieved,))

    def distances(self, observations: Nest) -> NDArray[np.float64]:
        """The squared distance between each observation's two goals."""
        distances: Any = 0.0
        goals = (map_leaves(to_host, observations[key]) for key in self)
        for (_, a), (_, b) in zip(*map(leaves, goals), strict=True):
            gaps = np.abs(a.astype(float) - b) if a.dtype.kind in "biuf" else a != b
            distances += (gaps.reshape(len(a), -1) ** 2.0).sum(1)
        return np.asarray(distances)

    def refuse_ends_at_goals(self, table: Table) -> float:
        """A task ends at its goal if a run terminates nearer to it than any step that goes on.

        Returns the least distance of a step that goes on, or infinity if no run terminates.
        """
        index = table.index
        if not (terminated := index.endings == Ending.TERMINATED).any():
            return np.inf
        steps, lasts = index.locate(np.arange(index.num_steps)), index.offsets[1:] - 1
        distances = self.distances({key: table.next_observations(*steps, (key,)) for key in self})
        # A terminal step with no final observation may have reached anything.
        distances[lasts[index.missing_finals]] = np.where(terminated, -1, np.inf)[
            index.missing_finals
        ]
        ends = distances[lasts[terminated]]
        nearest = float(np.delete(distances, lasts[terminated]).min(initial=np.inf))
        if ends.min() < nearest:
            run = int(terminated.nonzero()[0][ends.argmin()])
            raise BatchError(
                f"Run {run} seems to terminate because it reached its goal, so a step that reaches "
                "a new goal must terminate too. Pass terminated_fn, which says which steps do.",
                "terminated_fn",
                row=run,
            )
        return nearest


def _with_real_finals(runs: Any) -> Any:
    """The runs less the last steps that lead to a placeholder."""
    index = runs._table.index
    if not index.missing_finals.any():
        return runs
    stops = index.lengths - index.missing_finals
    return crop(runs[stops > 0], stops=stops[stops > 0])
