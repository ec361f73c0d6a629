"""What the samplers know of the buffers, which lie above them."""

import functools
from typing import Generic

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
