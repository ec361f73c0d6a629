"""Frozen, checked batches of reinforcement-learning experience."""

import importlib
from typing import TYPE_CHECKING

from garage_batches import functional, legacy
from garage_batches.batches.base import Batch
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.single_steps import EnvStep, TimeStep
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.windows import WindowBatch
from garage_batches.collect.builder import SegmentBuilder
from garage_batches.collect.collector import Collector
from garage_batches.collect.policy import PolicyStep
from garage_batches.collect.recorder import Recorder
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import (
    BatchError,
    BoundsWarning,
    DataWarning,
    StorageError,
    UnknownError,
)
from garage_batches.core.step_type import StepType
from garage_batches.replay.replay_buffer import ReplayBuffer
from garage_batches.sampling.episodes import EpisodeSampler
from garage_batches.sampling.hindsight import Hindsight
from garage_batches.sampling.minibatches import minibatches, sequence_minibatches, train_val_split
from garage_batches.sampling.mixture import Mixture
from garage_batches.sampling.segments import SegmentSampler
from garage_batches.sampling.transitions import TransitionSampler, n_step
from garage_batches.sampling.windows import WindowSampler
from garage_batches.targets.batch_forms import (
    bootstrapped_returns,
    gae,
    lambda_returns,
    returns_to_go,
    td_errors,
    vtrace,
)
from garage_batches.targets.normalization import normalize_advantages
from garage_batches.transforms.crop import crop, step_numbers
from garage_batches.transforms.flatten import flatten
from garage_batches.transforms.frame_stack import FrameStack
from garage_batches.transforms.normalizer import Normalizer
from garage_batches.transforms.relabel import relabel_goals

if TYPE_CHECKING:
    from garage_batches.datasets.dataset import Dataset
    from garage_batches.datasets.reading import read
    from garage_batches.datasets.saving import save
    from garage_batches.datasets.writer import DatasetWriter
    from garage_batches.datasets.writing import write
    from garage_batches.replay.trajectory_buffer import TrajectoryBuffer
    from garage_batches.sampling.prioritized import Prioritized
    from garage_batches.store.folder import load
else:
    # Importing these with the rest would double the time that the package's own modules take.
    _ON_FIRST_USE = {
        "Dataset": "datasets.dataset",
        "DatasetWriter": "datasets.writer",
        "Prioritized": "sampling.prioritized",
        "TrajectoryBuffer": "replay.trajectory_buffer",
        "load": "store.folder",
        "read": "datasets.reading",
        "save": "datasets.saving",
        "write": "datasets.writing",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_ON_FIRST_USE})


legacy.register_old_modules()

__version__ = "0.3.0"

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
    "EpisodeSampler",
    "FrameStack",
    "Hindsight",
    "Mixture",
    "Normalizer",
    "PolicyStep",
    "Prioritized",
    "Recorder",
    "ReplayBuffer",
    "RunBatch",
    "SegmentBatch",
    "SegmentBuilder",
    "SegmentSampler",
    "StepType",
    "StorageError",
    "TimeStep",
    "TimeStepBatch",
    "TrajectoryBatch",
    "TrajectoryBuffer",
    "TransitionSampler",
    "UnknownError",
    "WindowBatch",
    "WindowSampler",
    "bootstrapped_returns",
    "crop",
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
    "step_numbers",
    "td_errors",
    "train_val_split",
    "vtrace",
    "write",
]
