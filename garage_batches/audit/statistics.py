"""Sizes, endings and returns of a data set, gathered batch by batch."""

import math
from collections.abc import Iterable
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import RunBatch
from garage_batches.core.arrays import take
from garage_batches.core.run_index import Ending
from garage_batches.core.table import Table
from garage_batches.core.unknown import NAMES, Flag, Flags, names_in

ENDINGS = {"terminated": Ending.TERMINATED, "timed_out": Ending.TIMED_OUT, "cut": Ending.CUT}


@attrs.frozen(eq=False)
class Statistics:
    """A few numbers for each run. The parts of a data set can be measured apart and merged.

    Attributes:
        lengths: Each run's number of steps.
        returns: [R, *reward_shape], each run's undiscounted return, or NaN if it is unknown.
        endings: Each run's `Ending`.
        unknown_bits: As in a `RunIndex`.
    """

    lengths: NDArray[np.int64] = attrs.Factory(lambda: np.zeros(0, np.int64))
    returns: NDArray[np.float64] = attrs.Factory(lambda: np.zeros(0))
    endings: NDArray[np.int8] = attrs.Factory(lambda: np.zeros(0, np.int8))
    unknown_bits: Flags = attrs.Factory(lambda: np.zeros(0, np.int32))

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any]) -> Self:
        """Measure a batch of numpy arrays."""
        return cls.of_table(batch._table)

    @classmethod
    def of_table(cls, table: Table) -> Self:
        """Measure a table, of which only the rewards are read."""
        index = table.index
        rewards = take(table.steps["rewards"], index.rows())
        with np.errstate(all="ignore"):
            returns = np.add.reduceat(rewards, index.offsets[:-1], dtype=np.float64)
        returns[index.has(Flag.REWARDS | Flag.BOUNDARY)] = np.nan
        return cls(index.lengths, returns, index.endings, index.unknown_bits)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The statistics of all the parts' runs, in order."""
        # A part that is merged from nothing does not know the rewards' shape.
        present = [part for part in parts if part.returns.shape != (0,)] or [cls()]
        columns = zip(*(attrs.astuple(part, recurse=False) for part in present), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def components(self) -> dict[str, NDArray[np.float64]]:
        """The returns of each component of the reward, by its index as text. "" for a scalar."""
        entries = np.ndindex(self.returns.shape[1:])
        return {str(list(entry) or ""): self.returns[:, *entry] for entry in entries}

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON. Returns that are not finite are left out of `return`.

        For vector rewards it is a list, with an entry for each component in row-major order.
        """
        spreads = [_spread(x[np.isfinite(x)]) for x in self.components.values()]
        endings = {name: int((self.endings == e).sum()) for name, e in ENDINGS.items()}
        if unknown := int((self.endings >= Ending.COMPLETE).sum()):
            endings["unknown"] = unknown
        return {
            "episodes": len(self.lengths),
            "steps": int(self.lengths.sum()),
            "endings": endings,
            "unknown": [name for name in NAMES if name in names_in(self.unknown_bits)],
            "return": spreads if self.returns.ndim > 1 else spreads[0],
            "length": _spread(self.lengths),
        }


def _spread(x: NDArray[Any]) -> dict[str, float | None] | None:
    if not len(x):
        return None
    with np.errstate(all="ignore"):
        values = {"mean": x.mean(), "std": x.std(), "min": x.min(), "median": np.median(x)}
    values["max"] = x.max()
    return {name: value.item() if math.isfinite(value) else None for name, value in values.items()}
