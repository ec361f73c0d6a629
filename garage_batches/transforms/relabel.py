"""Hindsight goals for goal-conditioned episodes."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.arguments import choose
from garage_batches.core.arrays import Array, take_rows, to_host, uniform
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.errors import BatchError
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import Ending
from garage_batches.core.schema import contents, trusted
from garage_batches.core.step_type import FIRST, TERMINAL, StepType
from garage_batches.core.table import RunSource, runs_of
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
    _check_goals(source.env_spec._observation_leaves, achieved_key, desired_key)
    require_known(source.unknown, "A hindsight goal", BOUNDARIES)
    runs = source[:]
    if terminated_fn is None:
        _refuse_ends_at_goals(runs, achieved_key, desired_key)
    runs = _with_real_finals(runs)
    index, steps = runs._table.index, runs.to_time_steps()
    rows = index.offsets[1:].take(index.run_of_step) - 1
    if strategy == "future":
        rows -= uniform(np.random.default_rng(seed), rows + 1 - np.arange(len(rows)), len(rows))
    achieved, fields = steps.next_observations[achieved_key], contents(steps)
    for name in ("observations", "next_observations"):
        fields[name] = fields[name] | {desired_key: take_rows(achieved, rows)}
    relabelled: TimeStepBatch[Any, Any, Any] = trusted(
        TimeStepBatch, steps.env_spec, fields, steps.unknown
    )

    def call(name: str, fn: GoalFn) -> Array:
        result = fn(achieved, relabelled.observations[desired_key], steps.env_infos)
        result = copy_to_numpy(None, result, name)
        if np.shape(result) != rows.shape:
            raise BatchError(
                f"{name} returned shape {np.shape(result)}, but it is given all the steps at once "
                f"and must return shape {rows.shape}."
            )
        return result

    changes = {"rewards": call("reward_fn", reward_fn)}
    if terminated_fn is not None:
        require_known(steps.unknown, "A relabelled step's type", ENDINGS)
        old = to_host(steps.step_types)
        ended = call("terminated_fn", terminated_fn)
        changes["step_types"] = StepType.from_flags(ended, old >= TERMINAL, old == FIRST)
    return relabelled.evolve(**changes)


def _refuse_ends_at_goals(runs: Any, achieved_key: str, desired_key: str) -> None:
    """A task ends at its goal if a run terminates nearer to it than any step that goes on."""
    require_known(runs.unknown, "Relabelling with no terminated_fn", ENDINGS)
    index = runs._table.index
    if not (terminated := index.endings == Ending.TERMINATED).any():
        return
    following, distances = runs._following(), np.zeros(index.num_steps)
    goals = (map_leaves(to_host, following[key]) for key in (achieved_key, desired_key))
    for (_, a), (_, b) in zip(*map(leaves, goals), strict=True):
        gaps = np.abs(a.astype(float) - b) if a.dtype.kind in "biuf" else a != b
        distances += (gaps.reshape(len(a), -1) ** 2.0).sum(1)
    # A terminal step with no final observation may have reached anything.
    distances[index.lasts[index.missing_finals]] = np.where(terminated, -1, np.inf)[
        index.missing_finals
    ]
    lasts = index.lasts[terminated]
    if distances[lasts].min() < np.delete(distances, lasts).min(initial=np.inf):
        run = int(terminated.nonzero()[0][distances[lasts].argmin()])
        raise BatchError(
            f"Run {run} seems to terminate because it reached its goal, so a step that reaches a "
            "new goal must terminate too. Pass terminated_fn, which says which steps do.",
            "terminated_fn",
            row=run,
        )


def _with_real_finals(runs: Any) -> Any:
    """The runs less the last steps that lead to a placeholder."""
    index = runs._table.index
    if not index.missing_finals.any():
        return runs
    stops = index.lengths - index.missing_finals
    return crop(runs[stops > 0], stops=stops[stops > 0])


def _check_goals(specs: Nest, *keys: str) -> None:
    members = list(specs) if isinstance(specs, dict) else None
    if members is None or not set(keys) <= set(members):
        raise ValueError(
            f"relabel_goals() needs Dict observations with the members {list(keys)}, but "
            + (f"they have {members}." if members else "they are not a Dict.")
        )
    achieved, desired = ({path: leaf.shape for path, leaf in leaves(specs[key])} for key in keys)
    if achieved != desired:
        raise ValueError(f"The observations' members {list(keys)} must have the same shape.")
