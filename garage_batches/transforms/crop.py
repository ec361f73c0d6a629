"""Parts of runs, and where each step stands in its run."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arrays import Rows, to_device, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.schema import trusted
from garage_batches.core.table import RunSource, runs_of
from garage_batches.core.types import ActT, ArrayLike, ArrayT, ObsT
from garage_batches.core.unknown import BOUNDARIES, Flag, require_known


def crop(
    batch: RunSource[ObsT, ActT, ArrayT] | SegmentBatch[ObsT, ActT, ArrayT],
    *,
    starts: ArrayLike | None = None,
    stops: ArrayLike | None = None,
) -> TrajectoryBatch[ObsT, ActT, ArrayT]:
    """The steps `[start:stop]` of each run, counted as in a Python slice.

    A run that loses its end is cut, and has its true final observation. One that loses its start
    begins in mid-episode. A crop that leaves a run no step is a ValueError.

    Args:
        batch: Runs, a segment, or a `Dataset`, of which only those steps are read.
        starts: An integer, or one for each run. By default 0.
        stops: Likewise. By default each run's length.
    """
    table = runs_of(batch, "crop()")._table
    index = table.index
    kept = cropped_index(index, starts, stops)
    fields = table.over(kept).read()
    fields["last_observations"] = table.next_observations(np.arange(len(kept)), kept.lasts)
    if index.missing_finals.any():
        fields["episode_infos_by_episode"] = {
            **fields["episode_infos_by_episode"],
            MISSING_FINAL: to_device(kept.missing_finals, table.device),
        }
    return trusted(TrajectoryBatch, table.env_spec, fields, kept.unknown)


def cropped_index(index: RunIndex, starts: Any, stops: Any) -> RunIndex:
    """The index of what `crop` keeps, over the same columns."""
    heads = _bounds("starts", 0 if starts is None else starts, index.lengths)
    ends = _bounds("stops", index.lengths if stops is None else stops, index.lengths)
    if (empty := heads >= ends).any():
        run = int(empty.argmax())
        raise ValueError(
            f"starts and stops leave no step of run {run}, which has {index.lengths[run]}: they "
            f"give [{heads[run]}:{ends[run]}]. Leave out such runs first."
        )
    return _cut_short(index.trimmed(heads, index.lengths - ends), heads > 0, ends < index.lengths)


def _cut_short(index: RunIndex, at_start: NDArray[np.bool_], at_end: NDArray[np.bool_]) -> RunIndex:
    """A run that has lost its end is cut, and has a real final observation."""
    return attrs.evolve(
        index.without(Flag.DROPPED * at_end),
        endings=np.where(at_end, Ending.CUT, index.endings).astype(np.int8),
        from_reset=index.from_reset & ~at_start,
        missing_finals=index.missing_finals & ~at_end,
    )


def checked_bounds(name: str, given: Any, runs: int) -> Rows:
    """An integer, or one for each of so many runs, in a new array."""
    bounds = to_host(real_array(name, given))
    if (bounds.size and bounds.dtype.kind not in "iu") or bounds.shape not in ((), (runs,)):
        raise ValueError(
            f"{name} must be an integer, or one for each of the {runs} runs, but is "
            f"{bounds.dtype}{list(bounds.shape)}."
        )
    if bounds.dtype == np.uint64:
        bounds = np.minimum(bounds, np.uint64(2**62))
    return np.array(bounds, np.int64)


def _bounds(name: str, given: Any, lengths: Rows) -> Rows:
    bounds = checked_bounds(name, given, len(lengths))
    clipped: Rows = np.clip(np.where(bounds < 0, bounds + lengths, bounds), 0, lengths)
    return clipped


def step_numbers(batch: RunSource[Any, Any, ArrayT] | SegmentBatch[Any, Any, ArrayT]) -> ArrayT:
    """Each step's position in its run, from 0, as int64 shaped like `step_types`.

    That is the step's number in its episode if the run begins at a reset. A segment's invalid
    slots give 0.
    """
    if isinstance(batch, SegmentBatch):
        flags, calls = batch._flags, np.arange(batch.shape[1], dtype=np.int64)
        restarts = np.where(flags.dones | ~flags.valids, calls + 1, 0)
        firsts = np.maximum.accumulate(np.pad(restarts, ((0, 0), (1, 0)))[:, :-1], axis=1)
        numbers, device = (calls - firsts) * flags.valids, batch._device
    else:
        table = runs_of(batch, "step_numbers()")._table
        index, device = table.index, table.device
        require_known(index.unknown, "step_numbers()", BOUNDARIES)
        numbers = np.arange(index.num_steps) - index.offsets[:-1].repeat(index.lengths)
    result: ArrayT = to_device(numbers, device)
    return result
