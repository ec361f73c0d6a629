"""Bringing a batch of tensors or JAX arrays back to numpy."""

from typing import Any, overload

from garage_batches.batches.constructor import on_host
from garage_batches.batches.fields import StepFields
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.transfer import to_arrays


@overload
def to_numpy(batch: TimeStepBatch[Any, Any, Any]) -> TimeStepBatch: ...
@overload
def to_numpy(batch: TrajectoryBatch[Any, Any, Any]) -> TrajectoryBatch: ...
@overload
def to_numpy(batch: EpisodeBatch[Any, Any, Any]) -> EpisodeBatch: ...
@overload
def to_numpy(batch: SegmentBatch[Any, Any, Any]) -> SegmentBatch: ...
@overload
def to_numpy(batch: WindowBatch[Any, Any, Any]) -> WindowBatch: ...
def to_numpy(batch: Any) -> Any:
    """Copy a batch of tensors or JAX arrays into a frozen numpy one. bfloat16 becomes float32.

    Its values may have changed, so it is checked again, though with no second warning.
    """
    require_batch(batch)
    return to_arrays(batch) if isinstance(batch, WindowBatch) else on_host(batch)


def require_batch(batch: object) -> None:
    """Refuse what is not a batch of any type."""
    if not isinstance(batch, StepFields):
        raise TypeError(f"Expected a batch, but got a {type_of(batch)}.")
