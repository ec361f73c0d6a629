"""What a sampler needs from runs, whether they are in memory, on a device or on disk."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Array
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import Nest


class RunSource(Protocol):
    """Runs that lie end to end on one step axis. Run batches and `Dataset` are such sources."""

    @property
    def env_spec(self) -> EnvSpec:
        """The spec that every run fits."""

    @property
    def _offsets(self) -> NDArray[np.int64]:
        """The first step of each run, then the number of steps. Always on the host."""

    def _read_rows(self, name: str, rows: Array) -> Nest:
        """Copy rows of the `TrajectoryBatch` field `name` into new, writable arrays.

        `rows` has any shape and counts on the field's own axis, steps or runs. Every row is in
        range. The result's leading shape is that of `rows`.
        """
