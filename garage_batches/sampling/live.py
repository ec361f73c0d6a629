"""What the samplers know of the buffers, which lie above them."""

import functools
from typing import Generic, TypeAlias

from garage_batches.batches.base import BatchBase
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.table import RunSource
from garage_batches.core.types import ActT, ArrayT, ObsT, Parametrized
from garage_batches.sampling.ids import new_tag
from garage_batches.sampling.sources import Margins, Source


class Buffer(Parametrized, Generic[ObsT, ActT, ArrayT]):
    """What holds steps for the samplers, and changes under them."""

    def _as_source(self, margins: Margins) -> Source:
        """Its items, for a sampler with these margins."""
        raise NotImplementedError


class LiveSource(Buffer[ObsT, ActT, ArrayT]):
    """What holds runs for the samplers, and changes under them: a `TrajectoryBuffer`."""

    @functools.cached_property
    def _tag(self) -> int:
        """What marks its steps among a mixture's ids."""
        return new_tag()


Runs: TypeAlias = (
    RunSource[ObsT, ActT, ArrayT]
    | SegmentBatch[ObsT, ActT, ArrayT]
    | LiveSource[ObsT, ActT, ArrayT]
)
"""What any sampler draws from: a run batch, a `Dataset`, a segment or a `TrajectoryBuffer`."""

Steps: TypeAlias = (
    BatchBase[ObsT, ActT, ArrayT] | RunSource[ObsT, ActT, ArrayT] | Buffer[ObsT, ActT, ArrayT]
)
"""What single transitions are drawn from: `Runs`, a `TimeStepBatch` or a `ReplayBuffer`."""
