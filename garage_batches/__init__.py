"""Frozen, checked batches of reinforcement-learning experience."""

from garage_batches import functional
from garage_batches.batches.base import Batch
from garage_batches.batches.episodes import EpisodeBatch
from garage_batches.batches.runs import RunBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.single_steps import EnvStep, TimeStep
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.trajectories import TrajectoryBatch
from garage_batches.collect import Collector, PolicyStep, Recorder, SegmentBuilder
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, StorageError
from garage_batches.core.step_type import StepType
from garage_batches.frames import FrameStack
from garage_batches.io.formats import read, write
from garage_batches.io.store import Dataset, DatasetWriter, load, save
from garage_batches.sampling import (
    Normalizer,
    ReplayBuffer,
    TransitionSampler,
    WindowBatch,
    WindowSampler,
    flatten,
    minibatches,
    n_step,
    relabel_goals,
    sequence_minibatches,
    train_val_split,
)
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
    "Collector",
    "DataWarning",
    "Dataset",
    "DatasetWriter",
    "EnvSpec",
    "EnvStep",
    "EpisodeBatch",
    "FrameStack",
    "Normalizer",
    "PolicyStep",
    "Recorder",
    "ReplayBuffer",
    "RunBatch",
    "SegmentBatch",
    "SegmentBuilder",
    "StepType",
    "StorageError",
    "TimeStep",
    "TimeStepBatch",
    "TrajectoryBatch",
    "TransitionSampler",
    "WindowBatch",
    "WindowSampler",
    "bootstrapped_returns",
    "flatten",
    "functional",
    "gae",
    "lambda_returns",
    "load",
    "minibatches",
    "n_step",
    "normalize_advantages",
    "read",
    "relabel_goals",
    "returns_to_go",
    "save",
    "sequence_minibatches",
    "td_errors",
    "train_val_split",
    "vtrace",
    "write",
]
