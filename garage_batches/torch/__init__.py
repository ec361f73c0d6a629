"""The torch adapter. It needs the `torch` extra."""

from garage_batches.core.errors import require

require("torch", "torch")

from garage_batches.batches.host import to_numpy
from garage_batches.torch import trees  # noqa: F401
from garage_batches.torch.convert import (
    TensorEpisodeBatch,
    TensorSegmentBatch,
    TensorTimeStepBatch,
    TensorTrajectoryBatch,
    to_torch,
)
from garage_batches.torch.dataset import BatchDataset
from garage_batches.torch.torchrl import from_tensordict, to_tensordict

__all__ = [
    "BatchDataset",
    "TensorEpisodeBatch",
    "TensorSegmentBatch",
    "TensorTimeStepBatch",
    "TensorTrajectoryBatch",
    "from_tensordict",
    "to_numpy",
    "to_tensordict",
    "to_torch",
]
