"""Batches whose leaves are tensors."""

from typing import Any, TypeAlias

import torch

from garage_batches.batches.host import require_batch
from garage_batches.batches.runs import EpisodeBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.transfer import Movable, MovedT, to_tensors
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
        dtype: If given, the dtype of every float leaf, but discounts are at least float32. A cast
            that does more than round is a `BatchError`.
        non_blocking: Stage the arrays in pinned memory, and return before they reach the GPU.
    """
    require_batch(batch)
    moved: MovedT = to_tensors(batch, device, dtype, non_blocking)
    return moved
