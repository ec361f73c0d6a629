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
from garage_batches.targets.inputs import Placement, as_array, is_jax, is_traced
from garage_batches.targets.recurrence import Recurrence


class Problem(NamedTuple):
    """A recurrence that still lacks its factors, and where its solution belongs."""

    recurrence: Recurrence
    placement: Placement


def from_arrays(rewards: Any, terminated: Any, truncated: Any, axis: int, **floats: Any) -> Problem:
    """From arrays of one shape. `floats` are those of values, next_values and log_rhos in use."""
    rewards = as_array("rewards", rewards)
    shape = tuple(rewards.shape)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, but rewards has shape {shape}.")
    axis %= len(shape)
    placement = Placement(**floats, rewards=rewards, terminated=terminated, truncated=truncated)
    floats.pop("log_rhos", None)
    recurrence = Recurrence(
        (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])),
        placement.floats("rewards", rewards, shape),
        placement.flags("terminated", terminated, shape),
        placement.flags("truncated", truncated, shape),
        **{name: placement.floats(name, x, shape) for name, x in floats.items()},
    )
    return Problem(recurrence, placement)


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
    placement, shape = Placement(**floats, rewards=rewards), tuple(rewards.shape)
    rewards = placement.floats("rewards", rewards, shape)
    cached = isinstance(batch, (RunBatch, SegmentBatch)) and not is_traced(rewards)
    endings = (_cached_endings if cached else _find_endings)(batch, placement)
    values = placement.floats("values", floats["values"], shape) if "values" in floats else None
    next_values = None
    if "last_values" in floats:
        _require_bootstraps(batch, floats["last_values"], floats["timeout_values"])
        next_values = placement.xp.empty_like(rewards).reshape(-1)
        # In this order, so that timeout_values win in a segment's last column.
        for name, steps in (("last", endings.lasts), ("timeout", endings.timeouts)):
            if (x := floats[f"{name}_values"]) is not None:
                rule = f"one for each of {name}_observations"
                next_values[steps] = placement.floats(f"{name}_values", x, (len(steps),), rule)
        next_values = next_values.reshape(shape)
    recurrence = Recurrence(
        (math.prod(shape[:-1]), shape[-1], 1),
        rewards,
        endings.terminated,
        endings.truncated,
        values,
        next_values,
        sparse=next_values is not None,
        valids=endings.valids,
    )
    return Problem(recurrence, placement)


class _Endings(NamedTuple):
    """Flags shaped like the rewards, and the flat positions that bootstraps belong to."""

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
    timed_out = flags.step_types == TIMEOUT if is_tensor(segment.rewards) else segment.timeouts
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
