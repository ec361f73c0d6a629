"""An estimator's problem: the recurrence's arrays, taken from a batch or given bare."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from garage_batches.batches.runs import RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import Array, is_tensor, nonzero, to_host
from garage_batches.core.errors import BatchError
from garage_batches.core.run_index import Ending
from garage_batches.core.schema import stored
from garage_batches.core.step_type import TERMINAL, TIMEOUT
from garage_batches.core.table import RunSource
from garage_batches.core.unknown import BOUNDARIES, NAMES, REWARDS, require_known
from garage_batches.targets.inputs import PER_STEP, Placement, as_array, is_jax, is_traced, shape_of
from garage_batches.targets.recurrence import Recurrence


class Problem(NamedTuple):
    """A recurrence that still lacks its factors, and where its solution belongs.

    Attributes:
        reward_shape: That of one step's reward, without the axes that the values add.
    """

    recurrence: Recurrence
    placement: Placement
    reward_shape: tuple[int, ...]


def from_arrays(rewards: Any, terminated: Any, truncated: Any, axis: int, **floats: Any) -> Problem:
    """From bare arrays. `floats` are those of (q_)values, next_values and log_rhos in use."""
    rewards = as_array("rewards", rewards)
    placement = Placement(**floats, rewards=rewards, terminated=terminated, truncated=truncated)
    floats.pop("log_rhos", None)
    own = tuple(rewards.shape)
    shape = own + _added_axes(_first_shape(floats), own)
    steps, axis = _steps(shape_of("terminated", terminated), own, shape, axis)
    rule = PER_STEP if shape == own else f"that of {next(iter(floats))}"
    recurrence = Recurrence(
        (math.prod(steps[:axis]), steps[axis], math.prod(steps[axis + 1 :])),
        placement.spread(placement.floats("rewards", rewards, own), shape),
        placement.flags("terminated", terminated, steps, "one for each step"),
        placement.flags("truncated", truncated, steps, "one for each step"),
        **{
            name.removeprefix("q_"): placement.floats(name, x, shape, rule)
            for name, x in floats.items()
        },
        width=math.prod(shape[len(steps) :]),
    )
    return Problem(recurrence, placement, own[len(steps) :])


def _added_axes(given: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that `given` has after those of `shape`. A lone axis of 1 is none."""
    added = given[len(shape) :]
    return added if added != (1,) and given[: len(shape)] == shape else ()


def _first_shape(floats: dict[str, Any]) -> tuple[int, ...]:
    for name, x in floats.items():
        if x is not None:
            return shape_of(name, x)
    return ()


def _steps(
    flags: tuple[int, ...], rewards: tuple[int, ...], result: tuple[int, ...], axis: int
) -> tuple[tuple[int, ...], int]:
    """Those first axes of the rewards that the flags have, and which of them is time."""
    steps, rank = rewards, len(rewards)
    if flags and flags != rewards:
        rank = min(len(flags), rank)
        steps = rewards[: rank - (rank > 1 and flags[rank - 1] == 1 != rewards[rank - 1])]
        if steps != flags[: len(steps)]:
            steps, rank = rewards, len(rewards)
    if not -rank <= axis < rank or axis % rank >= len(steps):
        raise ValueError(
            f"axis is {axis}, but rewards has shape {rewards}, and terminated has shape {flags}."
        )
    # Flags of [N] beside rewards of [N, T] may be one for each episode, and then no steps at all.
    if (axis < -1 or axis == -rank) and rank < len(result):
        raise ValueError(
            f"axis is {axis}, which may count from the end of the flags' shape, {flags}, or of the "
            f"result's, {result}. Count it from the front, as axis={axis % rank}, if the flags "
            "have an entry for each step."
        )
    return steps, axis % rank


def from_batch(batch: Any, **floats: Any) -> Problem:
    """From a source of runs or a segment.

    `floats` are those of values, last_values, timeout_values and log_rhos that the estimator has.
    """
    if not isinstance(batch, (RunSource, SegmentBatch)):
        raise TypeError(
            "Targets need steps in order, so an EpisodeBatch, TrajectoryBatch, SegmentBatch or "
            f"Dataset, not a {type_of(batch)}. garage_batches.functional takes bare arrays."
        )
    # A batch holds no JAX arrays, so it could not take such a result as an info.
    floats = {name: to_host(x) if is_jax(x) else x for name, x in floats.items()}
    source: Any = batch
    if "last_values" in floats:
        require_known(source.unknown, "A bootstrapped target", *NAMES)
    require_known(source.unknown, "A return", REWARDS, BOUNDARIES)
    rewards = source.rewards
    placement, own = Placement(**floats, rewards=rewards), tuple(rewards.shape)
    steps = own[: 2 if isinstance(batch, SegmentBatch) else 1]
    given = _first_shape(floats)  # of the values, or else of a bootstrap, which has one row axis
    if "values" not in floats:
        given = steps + given[1:]
    shape = own + _added_axes(given, own)
    rewards, entry = placement.floats("rewards", rewards, own), shape[len(steps) :]
    rewards = placement.spread(rewards, shape)
    cached = isinstance(batch, (RunBatch, SegmentBatch)) and not is_traced(rewards)
    endings = (_cached_endings if cached else _find_endings)(batch, placement)
    values = placement.floats("values", floats["values"], shape) if "values" in floats else None
    next_values = None
    if "last_values" in floats:
        _require_bootstraps(batch, floats["last_values"], floats["timeout_values"])
        next_values = placement.xp.empty_like(rewards).reshape(math.prod(steps), *entry)
        # In this order, so that timeout_values win in a segment's last column.
        for name, rows in (("last", endings.lasts), ("timeout", endings.timeouts)):
            if (x := floats[f"{name}_values"]) is not None:
                rule = f"one for each of {name}_observations"
                next_values[rows] = placement.floats(f"{name}_values", x, (len(rows), *entry), rule)
        next_values = next_values.reshape(shape)
    recurrence = Recurrence(
        (math.prod(steps[:-1]), steps[-1], 1),
        rewards,
        endings.terminated,
        endings.truncated,
        values,
        next_values,
        sparse=next_values is not None,
        valids=endings.valids,
        width=math.prod(entry),
    )
    return Problem(recurrence, placement, own[len(steps) :])


class _Endings(NamedTuple):
    """Flags for each step, and the flat positions that bootstraps belong to."""

    terminated: Array
    truncated: Array
    lasts: Array
    timeouts: Array = None
    valids: Array = None


_known_endings: dict[int, dict[object, _Endings]] = {}
"""For each live batch, by its id since batches have no hash, its endings on each device."""


def _cached_endings(batch: Any, placement: Placement) -> _Endings:
    if id(batch) not in _known_endings:
        _known_endings[id(batch)] = {}
        weakref.finalize(batch, _known_endings.pop, id(batch), None)
    known = _known_endings[id(batch)]
    if placement.device not in known:
        known[placement.device] = _find_endings(batch, placement)
    return known[placement.device]


def _find_endings(batch: Any, placement: Placement) -> _Endings:
    found = _segment_endings(batch) if isinstance(batch, SegmentBatch) else _run_endings(batch)
    return _Endings(*[x if x is None else placement.move(x) for x in found])


def _segment_endings(segment: Any) -> _Endings:
    flags, (envs, length) = segment._flags, segment.shape
    timed_out = flags.step_types == TIMEOUT if is_tensor(segment.step_types) else segment.timeouts
    return _Endings(
        segment.terminals,
        segment.timeouts,
        np.arange(length - 1, envs * length, length),
        nonzero(timed_out),
        None if flags.valids.all() else segment.valids,
    )


def _run_endings(source: Any) -> _Endings:
    if isinstance(source, RunBatch) and source._device is not None:
        # The run index is on the host, which would have to wait for it.
        terminated = stored(source)["step_types"] == TERMINAL
        lasts = stored(source)["lengths"].long().cumsum(0) - 1
        truncated = terminated.new_zeros(terminated.shape).index_fill_(0, lasts, True)
        return _Endings(terminated, truncated, lasts)
    index = source._table.index
    lasts, (terminated, truncated) = index.offsets[1:] - 1, np.zeros((2, index.num_steps), bool)
    terminated[lasts], truncated[lasts] = index.endings == Ending.TERMINATED, True
    return _Endings(terminated, truncated, lasts)


def _require_bootstraps(batch: Any, last_values: Any, timeout_values: Any) -> None:
    if isinstance(batch, RunSource):
        if timeout_values is not None:
            raise TypeError("timeout_values is for segments. last_values covers every run's end.")
        if last_values is None:
            open_runs = batch._table.index.endings != Ending.TERMINATED
            _refuse_any(open_runs, "last", "run {} did not terminate")
        return
    step_types, valids = batch._flags.step_types, batch._flags.valids
    if timeout_values is None:
        timeouts = (step_types if last_values is None else step_types[:, :-1]) == TIMEOUT
        _refuse_any(timeouts, "timeout", "an episode timed out in row {}")
    if last_values is None:
        open_rows = valids[:, -1] & (step_types[:, -1] < TERMINAL)
        _refuse_any(open_rows, "last", "row {} stops in mid-episode")


def _refuse_any(needed: Array, name: str, reason: str) -> None:
    if needed.any():
        row = int(needed.nonzero()[0][0])
        raise BatchError(
            f"{name}_values is needed, because {reason.format(row)} and what follows has a value. "
            f"Pass the values of {name}_observations.",
            f"{name}_values",
            row=row,
        )
