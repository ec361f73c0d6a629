"""Frozen, checked batches of reinforcement-learning experience."""

from garage_batches import functional
from garage_batches.batches.base import Batch
from garage_batches.batches.episodes import EpisodeBatch
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.single_steps import EnvStep, TimeStep
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.trajectories import TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, StorageError
from garage_batches.core.step_type import StepType
from garage_batches.targets.batch_forms import (
    bootstrapped_returns,
    gae,
    lambda_returns,
    returns_to_go,
    td_errors,
    vtrace,
)
from garage_batches.targets.normalizing import normalize_advantages

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "BatchError",
    "BoundsWarning",
    "DataWarning",
    "EnvSpec",
    "EnvStep",
    "EpisodeBatch",
    "RunBatch",
    "SegmentBatch",
    "StepType",
    "StorageError",
    "TimeStep",
    "TimeStepBatch",
    "TrajectoryBatch",
    "bootstrapped_returns",
    "functional",
    "gae",
    "lambda_returns",
    "normalize_advantages",
    "returns_to_go",
    "td_errors",
    "vtrace",
]
