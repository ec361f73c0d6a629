"""Batches whose leaves are tensors."""

from typing import Any, TypeAlias, overload

import torch

from garage_batches.batches.constructor import on_host
from garage_batches.batches.fields import StepFields
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arguments import type_of
from garage_batches.core.transfer import Movable, MovedT, to_arrays, to_tensors
from garage_batches.core.types import Device, FloatDtype

TensorTimeStepBatch: TypeAlias = TimeStepBatch[Any, Any, torch.Tensor]
TensorTrajectoryBatch: TypeAlias = TrajectoryBatch[Any, Any, torch.Tensor]
TensorEpisodeBatch: TypeAlias = EpisodeBatch[Any, Any, torch.Tensor]
TensorSegmentBatch: TypeAlias = SegmentBatch[Any, Any, torch.Tensor]


def to_torch(
    batch: Movable[MovedT],
    device: Device = "cpu",
    dtype: FloatDtype = None,
    non_blocking: bool = False,
) -> MovedT:
    """Copy a batch to a device, with the same type and fields, and tensors for leaves.

    Writing to a tensor never changes the numpy batch. Text and object leaves stay numpy arrays.

    Args:
        batch: Any batch, of numpy arrays or tensors.
        device: Where the tensors go. Asking for CUDA where there is none is a RuntimeError.
        dtype: If given, the dtype of every float leaf. The others keep theirs. A cast that does
            more than round is a `DataWarning`, unless the values never pass through the host.
        non_blocking: Stage the arrays in pinned memory, and return before they reach the GPU.
    """
    _check_batch(batch)
    moved: MovedT = to_tensors(batch, device, dtype, non_blocking)
    return moved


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
    """Copy a tensor batch into a frozen numpy one. bfloat16 becomes float32.

    Tensors can be written to, so the result is checked again, though with no second warning.
    """
    _check_batch(batch)
    return to_arrays(batch) if isinstance(batch, WindowBatch) else on_host(batch)


def _check_batch(batch: Any) -> None:
    if not isinstance(batch, StepFields):
        raise TypeError(f"Expected a batch, but got a {type_of(batch)}.")
