"""The types that public signatures name, for your own annotations. None needs an extra."""

from garage_batches.audit.findings import Finding, Places, Remedy, Severity
from garage_batches.batches.base import BatchBase
from garage_batches.batches.fields import StepFields
from garage_batches.collect.policy import Policy
from garage_batches.collect.seeds import Seeds
from garage_batches.core.env_spec import Environment
from garage_batches.core.errors import KeyPath
from garage_batches.core.table import RunSource
from garage_batches.core.transfer import Movable
from garage_batches.core.types import (
    ArrayLike,
    Device,
    FloatDtype,
    Index,
    Infos,
    NestLike,
    Seed,
    Tensor,
)
from garage_batches.datasets.mapping import Functions
from garage_batches.files.containers.memory import Data, DataFrame
from garage_batches.files.paths import PathLike
from garage_batches.sampling.live import Buffer, LiveSource, Runs, Steps
from garage_batches.sampling.mapped import MappedSampler
from garage_batches.sampling.sampler import Draw, Sampler
from garage_batches.sampling.windows import Offsets
from garage_batches.store.compression import Compression
from garage_batches.store.metadata import Metadata
from garage_batches.tables.mapping import Columns
from garage_batches.targets.backends import Backend
from garage_batches.targets.batch_forms import Ordered
from garage_batches.targets.estimators import VTrace
from garage_batches.targets.types import Factor, JaxArray, Numbers, Shaped
from garage_batches.transforms.normalizer import Axes
from garage_batches.transforms.relabel import GoalFn

__all__ = [
    "ArrayLike",
    "Axes",
    "Backend",
    "BatchBase",
    "Buffer",
    "Columns",
    "Compression",
    "Data",
    "DataFrame",
    "Device",
    "Draw",
    "Environment",
    "Factor",
    "Finding",
    "FloatDtype",
    "Functions",
    "GoalFn",
    "Index",
    "Infos",
    "JaxArray",
    "KeyPath",
    "LiveSource",
    "MappedSampler",
    "Metadata",
    "Movable",
    "NestLike",
    "Numbers",
    "Offsets",
    "Ordered",
    "PathLike",
    "Places",
    "Policy",
    "Remedy",
    "RunSource",
    "Runs",
    "Sampler",
    "Seed",
    "Seeds",
    "Severity",
    "Shaped",
    "StepFields",
    "Steps",
    "Tensor",
    "VTrace",
]
