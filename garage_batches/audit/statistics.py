"""Sizes, endings and returns of a data set, gathered batch by batch."""

import math
from collections.abc import Iterable
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import RunBatch
from garage_batches.core.run_index import Ending

ENDINGS = {"terminated": Ending.TERMINATED, "timed_out": Ending.TIMED_OUT, "cut": Ending.CUT}


@attrs.frozen(eq=False)
class Statistics:
    """A few numbers for each run. The parts of a data set can be measured apart and merged.

    Attributes:
        lengths: Each run's number of steps.
        returns: The undiscounted sum of each run's rewards.
        endings: Each run's `Ending`.
    """

    lengths: NDArray[np.int64] = attrs.Factory(lambda: np.zeros(0, np.int64))
    returns: NDArray[np.float64] = attrs.Factory(lambda: np.zeros(0))
    endings: NDArray[np.int8] = attrs.Factory(lambda: np.zeros(0, np.int8))

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any]) -> Self:
        """Measure a batch of numpy arrays."""
        index = batch._table.index
        with np.errstate(all="ignore"):
            return cls(index.lengths, batch.total_rewards, index.endings)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The statistics of all the parts' runs, in order."""
        columns = zip(
            *(attrs.astuple(part, recurse=False) for part in (cls(), *parts)), strict=True
        )
        return cls(*map(np.concatenate, columns))

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON. Returns that are not finite are left out of `return`."""
        return {
            "episodes": len(self.lengths),
            "steps": int(self.lengths.sum()),
            "endings": {name: int((self.endings == e).sum()) for name, e in ENDINGS.items()},
            "return": _spread(self.returns[np.isfinite(self.returns)]),
            "length": _spread(self.lengths),
        }


def _spread(x: NDArray[Any]) -> dict[str, float | None] | None:
    if not len(x):
        return None
    with np.errstate(all="ignore"):
        values = {"mean": x.mean(), "std": x.std(), "min": x.min(), "median": np.median(x)}
    values["max"] = x.max()
    return {name: value.item() if math.isfinite(value) else None for name, value in values.items()}
