"""Posing the recurrence for a batch, or for bare arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from garage_batches.batches.runs import RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.arrays import Array, library, nonzero, put, take, to_device, zeros
from garage_batches.core.errors import BatchError
from garage_batches.targets.inputs import Placement, as_array
from garage_batches.targets.recurrence import Recurrence

_PER_STEP = "that of rewards"


class Posed(NamedTuple):
    """The data of a recurrence, and how to hand its solution back."""

    problem: Recurrence
    placement: Placement
    shape: tuple[int, ...]

    def per_step(self, name: str, x: Any) -> Array:
        """Another argument with one float for each step, laid out as the problem's are."""
        x = self.placement.floats(name, x, self.shape, _PER_STEP)
        return x.reshape(self.problem.rewards.shape)

    def result(self, y: Array) -> Array:
        """A solution, shaped like the caller's rewards."""
        return self.placement.result(y, self.shape)


def from_arrays(rewards: Any, terminated: Any, truncated: Any, axis: int, **floats: Any) -> Posed:
    """Pose arrays of one shape. `floats` are those of values, next_values and log_rhos in use."""
    rewards = as_array("rewards", rewards)
    shape = tuple(rewards.shape)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, but rewards has shape {shape}.")
    axis %= len(shape)
    layout = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    flags = {"terminated": terminated, "truncated": truncated}
    placement = Placement(**floats, rewards=rewards, **flags)
    floats.pop("log_rhos", None)
    arrays = {name: placement.flags(name, x, shape) for name, x in flags.items()}
    for name, x in {"rewards": rewards, **floats}.items():
        arrays[name] = placement.floats(name, x, shape, _PER_STEP)
    problem = Recurrence(**{name: x.reshape(layout) for name, x in arrays.items()})
    return Posed(problem, placement, shape)


def from_batch(batch: Any, **floats: Any) -> Posed:
    """Pose a run batch or a segment.

    `floats` are those of values, last_values, timeout_values and log_rhos that the estimator has.
    """
    if not isinstance(batch, (RunBatch, SegmentBatch)):
        raise TypeError(
            "Targets need steps in order, so an EpisodeBatch, TrajectoryBatch or SegmentBatch, "
            f"not a {type_of(batch)}. garage_batches.functional takes bare arrays."
        )
    placement = Placement(**floats, rewards=batch.rewards)
    shape = tuple(batch.rewards.shape)
    rewards = placement.floats("rewards", batch.rewards, shape, _PER_STEP)
    # A batch's endings never change, so they are found once for each device.
    known = batch.__dict__.setdefault("_endings", {})
    if placement.device not in known:
        known[placement.device] = _find_endings(batch, placement.device)
    endings = known[placement.device]
    rewards = rewards.reshape(endings.terminated.shape)
    values = next_values = None
    if "values" in floats:
        values = placement.floats("values", floats["values"], shape, _PER_STEP)
        values = values.reshape(rewards.shape)
    if "last_values" in floats:
        _require_bootstraps(batch, floats["last_values"], floats["timeout_values"])
        next_values = library(rewards).empty_like(rewards)
        # In this order, so that timeout_values win in a segment's last column.
        for name, steps in (("last", endings.lasts), ("timeout", endings.timeouts)):
            if (x := floats[f"{name}_values"]) is not None:
                rule = f"one for each of {name}_observations"
                x = placement.floats(f"{name}_values", x, (len(steps),), rule)
                put(next_values.reshape(-1), steps, x)
    problem = Recurrence(
        rewards,
        endings.terminated,
        endings.truncated,
        values,
        next_values,
        sparse=next_values is not None,
        valids=endings.valids,
    )
    return Posed(problem, placement, shape)


class _Endings(NamedTuple):
    """Flags laid out for a recurrence, and the flat positions that bootstraps belong to."""

    terminated: Array
    truncated: Array
    valids: Array | None
    lasts: Array
    timeouts: Array | None


def _find_endings(batch: Any, device: Any) -> _Endings:
    terminated, valids, timeouts = batch.terminals, None, None
    if isinstance(batch, SegmentBatch):
        envs, length = batch.shape
        layout, lasts = (envs, length, 1), np.arange(length - 1, envs * length, length)
        truncated = batch.timeouts
        timeouts = to_device(nonzero(truncated), device)
        valids = None if batch.valids.all() else batch.valids
    else:
        layout, lasts = (1, batch.num_steps, 1), batch._offsets[1:] - 1
        truncated = zeros(terminated.shape, terminated)
        truncated[lasts] = True
    terminated, truncated, valids = (
        x if x is None else to_device(x.reshape(-1).reshape(layout), device)
        for x in (terminated, truncated, valids)
    )
    return _Endings(terminated, truncated, valids, to_device(lasts, device), timeouts)


def _require_bootstraps(batch: Any, last_values: Any, timeout_values: Any) -> None:
    if isinstance(batch, RunBatch):
        if timeout_values is not None:
            raise TypeError("timeout_values is for segments. last_values covers every run's end.")
        if last_values is None:
            _refuse_any(
                ~take(batch.terminals, batch._offsets[1:] - 1), "last", "run {} did not terminate"
            )
        return
    if timeout_values is None:
        timeouts = batch.timeouts if last_values is None else batch.timeouts[:, :-1]
        if timeouts.any():
            _refuse_any(timeouts.any(1), "timeout", "an episode timed out in row {}")
    if last_values is None:
        open_rows = batch.valids[:, -1] & ~batch.dones[:, -1]
        _refuse_any(open_rows, "last", "row {} stops in mid-episode")


def _refuse_any(needed: Array, name: str, reason: str) -> None:
    if needed.any():
        row = int(nonzero(needed)[0])
        raise BatchError(
            f"{name}_values is needed, because {reason.format(row)} and what follows has a value. "
            f"Pass the values of {name}_observations.",
            f"{name}_values",
            row=row,
        )
