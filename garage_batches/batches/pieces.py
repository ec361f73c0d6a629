"""Dividing runs into pieces of a bounded size, for work that must not hold them all."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents


def spans(offsets: NDArray[np.int64], rows: int) -> Iterator[slice]:
    """Slices of runs, each of one run or of at most `rows` rows. No runs give one empty slice."""
    start, count = 0, len(offsets) - 1
    while True:
        stop = int(np.searchsorted(offsets, offsets[start] + rows, "right")) - 1
        stop = min(max(stop, start + 1), count)
        yield slice(start, stop)
        if (start := stop) == count:
            return


def size_in_bytes(batch: Any) -> int:
    """The size of a numpy batch's arrays."""
    return sum(x.nbytes for _, x in leaves(contents(batch)))


def split_runs(batch: Any, size: int) -> list[Any]:
    """Views of a run batch that each take about `size` bytes, or one run if that is more."""
    steps = int(min(size / max(1, size_in_bytes(batch)), 1) * batch.num_steps)
    return [batch[span] for span in spans(batch._offsets, steps)]
