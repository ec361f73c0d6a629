"""The statistics by which lerobot's policies normalise each feature."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MOMENTS = ("min", "max", "mean", "std")

_SHARES = np.array([*QUANTILES.values()])
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 1 << 20, 100
_BLOCK_VALUES = 1 << 20
_PIXELS_OF_FRAME = 256
# A row with more values than this, on one axis or on several, has statistics by channel.
_MOST_IN_VECTOR, _MOST_IN_GRID, _MOST_CHANNELS = 1 << 14, 1 << 10, 32

_Values = NDArray[np.float64]

Summary = dict[str, NDArray[Any]]
"""The `MOMENTS`, "count", which is the number of rows, and perhaps the `QUANTILES`."""


class Statistics:
    """Those of one feature, in bounded memory.

    A camera's are by channel and of a sample of its pixels, with bytes scaled to run from 0 to 1.
    Any other large array's are of a sample too, but for the minimum and the maximum. So are the
    quantiles of any feature, past a million values.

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

    def add(self, rows: NDArray[Any]) -> Summary:
        """Count some rows in, and return their own statistics."""
        size = max(_BLOCK_VALUES // rows[0].size, 1)
        if len(rows) > size and not self._is_camera:
            own = Statistics(self._name)
            for block in np.split(rows, range(size, len(rows), size)):
                own.add(block)
                self.add(block)
            return own.summary()
        x, shape = rows, self._shape(rows.shape[1:])
        if self._is_camera or shape != rows.shape[1:]:
            is_first = not self._is_camera and shape[0] > 1
            x = np.moveaxis(rows, 1, -1) if is_first else rows
            x = x[..., None] if math.prod(shape) != x.shape[-1] else x
            numbers = np.arange(len(x)).repeat(_PIXELS_OF_FRAME)
            places = (self._rng.integers(side, size=len(numbers)) for side in x.shape[1:-1])
            values = x[numbers, *places].reshape(-1, *shape).astype(np.float64)
            values /= 255 if self._is_camera and x.dtype == np.uint8 else 1
        else:
            values = rows.astype(np.float64)
        with np.errstate(all="ignore"):
            found = _summary(values, len(rows))
        if x is not rows and not self._is_camera:
            axes = tuple(range(x.ndim - 1))
            found["min"], found["max"] = (
                f(x, axes).reshape(shape).astype(np.float64) for f in (np.min, np.max)
            )
        self._added = _pooled(self._added, {key: found[key] for key in (*MOMENTS, "count")})
        self._keep(values)
        return found

    def merge(self, summary: Mapping[str, Any]) -> None:
        """Count in rows of which only the statistics are known. Quantiles become weighted means."""
        self._merged = _pooled(self._merged, {key: np.asarray(x) for key, x in summary.items()})

    def summary(self) -> Summary:
        """The statistics so far."""
        if not self._added:
            return self._merged
        with np.errstate(all="ignore"):
            quantiles = _quantiles(np.sort(np.concatenate(self._sample), 0))
        return _pooled(self._merged, self._added | quantiles)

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
        while self._sampled > max(_SAMPLE_VALUES // math.prod(x.shape[1:]), _MIN_SAMPLE_ROWS):
            kept = np.concatenate(self._sample)[self._rng.random(self._sampled) < 0.5]
            self._sample, self._sampled, self._chance = [kept], len(kept), self._chance / 2


def _summary(x: _Values, count: int) -> Summary:
    ordered, mean = np.sort(x, 0), x.sum(0) / len(x)
    deviation = np.sqrt(np.square(x - mean).sum(0) / len(x))
    found = {"min": ordered[0].copy(), "max": ordered[-1].copy(), "mean": mean, "std": deviation}
    return found | {"count": np.array([count])} | _quantiles(ordered)


def _quantiles(ordered: _Values) -> Summary:
    """As `np.quantile` gives them, at a fifth of its cost for an episode."""
    places = _SHARES * (len(ordered) - 1)
    below = places.astype(np.intp)
    low, high = ordered[below], ordered[np.minimum(below + 1, len(ordered) - 1)]
    return dict(zip(QUANTILES, low + ((high - low).T * (places - below)).T, strict=True))


def _pooled(a: Summary, b: Summary) -> Summary:
    """The statistics of two sets of rows together. The first may be empty."""
    if not a:
        return b
    count = a["count"] + b["count"]
    share = b["count"].item() / count.item()
    with np.errstate(all="ignore"):
        step = b["mean"] - a["mean"]
        variance = (a["std"] ** 2 + share * step**2) * (1 - share) + share * b["std"] ** 2
        return {
            "min": np.fmin(a["min"], b["min"]),
            "max": np.fmax(a["max"], b["max"]),
            "mean": a["mean"] + share * step,
            "std": np.sqrt(variance),
            "count": count,
            **{q: a[q] + share * (b[q] - a[q]) for q in QUANTILES if q in a and q in b},
        }
