"""The statistics by which lerobot's policies normalise each feature."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MOMENTS = ("min", "max", "mean", "std")

_EXTREMES = (("min", np.fmin), ("max", np.fmax))
_SHARES = np.array([*QUANTILES.values()])
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MOST_SAMPLE_ROWS = 1 << 20, 100, 1 << 15
_BLOCK_VALUES = 1 << 18
_PIXELS_OF_FRAME = 256
_MOST_PIECES = 16
# A row with more values than this, on one axis or on several, has statistics by channel.
_MOST_IN_VECTOR, _MOST_IN_GRID, _MOST_CHANNELS = 1 << 14, 1 << 10, 32

_Values = NDArray[np.float64]

Summary = dict[str, NDArray[Any]]
"""The `MOMENTS`, "count", which is the number of rows, and perhaps the `QUANTILES`."""


class Statistics:
    """Those of one feature, in bounded memory.

    A camera's are by channel and of a sample of its pixels, with bytes scaled to run from 0 to 1.
    Any other large array's are of a sample too, but for the minimum and the maximum. So are the
    quantiles of any feature, past 32,768 rows or a million values.

    Args:
        name: The feature's.
        camera: Whether its rows are channel-last frames.
    """

    def __init__(self, name: str = "", *, camera: bool = False) -> None:
        self._name, self._is_camera = name, camera
        self._rng = np.random.default_rng(0)
        self._added: Summary = {}
        self._merged: Summary = {}
        self._sample: list[_Values] = []
        self._sampled, self._chance = 0, 1.0

    def add(self, rows: NDArray[Any], lengths: Rows | None = None) -> Summary:
        """Count in the rows of some episodes, or of one. Each has a row in what is returned."""
        lengths = np.array([len(rows)]) if lengths is None else lengths
        size = max(_BLOCK_VALUES // rows[0].size, 1)
        if len(lengths) == 1 and len(rows) > size and not self._is_camera:
            own = Statistics(self._name)
            for block in np.split(rows, range(size, len(rows), size)):
                own.add(block)
                self.add(block)
            return {key: x[None] for key, x in own.summary().items()}
        if len(rows) > size and not self._is_camera:  # since several copies are made, as float64
            half = len(lengths) // 2
            halves = zip(
                np.split(rows, [lengths[:half].sum()]), np.split(lengths, [half]), strict=True
            )
            first, second = itertools.starmap(self.add, halves)
            return {key: np.concatenate([x, second[key]]) for key, x in first.items()}
        x, shape, each = rows, self._shape(rows.shape[1:]), 1
        if self._is_camera or shape != rows.shape[1:]:
            x = np.moveaxis(x, 1, -1) if shape[0] > 1 and not self._is_camera else x
            x = x[..., None] if math.prod(shape) != x.shape[-1] else x
            numbers = np.arange(len(x)).repeat(each := _PIXELS_OF_FRAME)
            places = (self._rng.integers(side, size=len(numbers)) for side in x.shape[1:-1])
            values = x[numbers, *places].reshape(-1, *shape).astype(np.float64)
            values /= 255 if self._is_camera and x.dtype == np.uint8 else 1
        else:
            values = rows.astype(np.float64)
        found = _summaries(values, lengths * each) | {"count": lengths[:, None]}
        for key, f in _EXTREMES if each > 1 and not self._is_camera else ():
            by_row = f.reduce(x, tuple(range(1, x.ndim - 1))).astype(np.float64)
            found[key] = f.reduceat(by_row, offsets_of(lengths)[:-1]).reshape(-1, *shape)
        self._added = _pooled(self._added, total({key: found[key] for key in (*MOMENTS, "count")}))
        self._keep(values)
        return found

    def merge(self, summary: Mapping[str, Any]) -> None:
        """Count in rows of which only the statistics are known. Quantiles become weighted means."""
        self._merged = _pooled(self._merged, {key: np.asarray(x) for key, x in summary.items()})

    def summary(self) -> Summary:
        """The statistics so far."""
        if not self._added:
            return self._merged
        found = _summaries(np.concatenate(self._sample), np.array([self._sampled]))
        return _pooled(self._merged, self._added | {q: found[q][0] for q in QUANTILES})

    def _shape(self, row: tuple[int, ...]) -> tuple[int, ...]:
        """That of the statistics. But for a camera's, it broadcasts against a row."""
        ones = (1,) * (len(row) - 1)
        if self._is_camera:
            return row[-1], 1, 1
        if "image" in self._name and ones:  # lerobot merges no others under such a name
            return 1, 1, 1
        if math.prod(row) <= (_MOST_IN_GRID if ones else _MOST_IN_VECTOR):
            return row
        if len(row) == 3 and row[0] < row[-1] and row[0] <= 4:
            return row[0], *ones
        return *ones, row[-1] if row[-1] <= _MOST_CHANNELS else 1

    def _keep(self, x: _Values) -> None:
        """Every row has the same chance to be in the sample. That halves when it is full."""
        kept = x if self._chance == 1 else x[self._rng.random(len(x)) < self._chance]
        self._sample += [kept] * bool(len(kept))
        self._sampled += len(kept)
        if len(self._sample) > _MOST_PIECES:  # one for each frame would fragment the heap
            self._sample = [np.concatenate(self._sample)]
        most = min(max(_SAMPLE_VALUES // x[0].size, _MIN_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)
        while self._sampled > most:
            kept = np.concatenate(self._sample)[self._rng.random(self._sampled) < 0.5]
            self._sample, self._sampled, self._chance = [kept], len(kept), self._chance / 2


@np.errstate(all="ignore")
def _summaries(x: _Values, lengths: Rows) -> Summary:
    """Those of consecutive groups of rows, but for the count. Quantiles are as `np.quantile`'s."""
    offsets, sizes = offsets_of(lengths), lengths.reshape(-1, *(1,) * (x.ndim - 1))
    starts, lasts, ordered = offsets[:-1], offsets[1:] - 1, x.copy()
    mean = np.add.reduceat(x, starts) / sizes
    variance = np.add.reduceat(np.square(x - mean.repeat(lengths, 0)), starts) / sizes
    for start, stop in itertools.pairwise(offsets.tolist()):
        ordered[start:stop].sort(0)
    places = _SHARES[:, None] * (lengths - 1)
    below = starts + places.astype(np.intp)
    low, high = ordered[below], ordered[np.minimum(below + 1, lasts)]
    quantiles = low + ((high - low).T * (places % 1).T).T
    found = {"min": ordered[starts], "max": ordered[lasts], "mean": mean, "std": np.sqrt(variance)}
    return found | dict(zip(QUANTILES, quantiles, strict=True))


@np.errstate(all="ignore")
def total(parts: Summary) -> Summary:
    """The statistics of sets of rows together, from a row for each. Quantiles are averaged."""
    counts = parts["count"]
    shares = (counts / counts.sum()).reshape(-1, *(1,) * (parts["mean"].ndim - 1))
    found = {key: f.reduce(parts[key]) for key, f in _EXTREMES}
    found["mean"] = mean = (shares * parts["mean"]).sum(0)
    found["std"] = np.sqrt((shares * (parts["std"] ** 2 + (parts["mean"] - mean) ** 2)).sum(0))
    found["count"] = counts.sum(0)
    return found | {q: (shares * parts[q]).sum(0) for q in QUANTILES if q in parts}


def _pooled(a: Summary, b: Summary) -> Summary:
    """`total` of two. The first may be empty."""
    return total({k: np.array(np.broadcast_arrays(a[k], b[k])) for k in a if k in b}) if a else b
