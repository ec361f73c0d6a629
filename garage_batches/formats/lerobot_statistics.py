"""The statistics by which lerobot's policies normalise each feature."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 1 << 20, 100
_PIXELS_OF_EPISODE = 1 << 14

_Values = NDArray[np.float64]


class Statistics:
    """Those of one feature, in bounded memory.

    A camera's are by channel, from 0 to 1, and of a sample of its pixels. Past a million values,
    the quantiles of any feature are of a sample too.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._count = 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._sample: list[_Values] = []
        self._sampled, self._chance = 0, 1.0

    def add(self, rows: NDArray[Any], *, is_camera: bool) -> dict[str, Any]:
        """Count an episode in, and return its own statistics."""
        x = self._pixels(rows) if is_camera else rows.astype(np.float64)
        with np.errstate(all="ignore"):
            low, high, mean, variance = x.min(0), x.max(0), x.mean(0), x.var(0)
            self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)
            before, step = self._count, mean - self._mean
            self._count += len(rows)
            self._mean = self._mean + step * len(rows) / self._count
            self._squares = self._squares + (variance + step**2 * before / self._count) * len(rows)
            # A long episode has as many pixels in `x` as a short one, and more say.
            self._keep(x[: len(rows) * 16] if is_camera else x)
            return _summary(low, high, mean, variance, len(rows), x)

    def summary(self) -> dict[str, Any]:
        """The statistics of all the episodes."""
        with np.errstate(all="ignore"):
            variance, sample = self._squares / self._count, np.concatenate(self._sample)
            return _summary(self._low, self._high, self._mean, variance, self._count, sample)

    def _pixels(self, frames: NDArray[Any]) -> _Values:
        at = tuple(self._rng.integers(size, size=_PIXELS_OF_EPISODE) for size in frames.shape[:3])
        pixels: _Values = frames[at][..., None, None] / 255
        return pixels

    def _keep(self, x: _Values) -> None:
        """Every row has the same chance to be in the sample. That halves when it is full."""
        self._sample.append(x[self._rng.random(len(x)) < self._chance])
        self._sampled += len(self._sample[-1])
        while self._sampled > max(_SAMPLE_VALUES // math.prod(x.shape[1:]), _MIN_SAMPLE_ROWS):
            kept = np.concatenate(self._sample)[self._rng.random(self._sampled) < 0.5]
            self._sample, self._sampled, self._chance = [kept], len(kept), self._chance / 2


def _summary(
    low: _Values, high: _Values, mean: _Values, variance: _Values, count: int, sample: _Values
) -> dict[str, Any]:
    found = {"min": low, "max": high, "mean": mean, "std": np.sqrt(variance)}
    quantiles = np.quantile(sample, list(_QUANTILES.values()), 0)
    return {
        **{name: x.tolist() for name, x in found.items()},
        "count": [count],
        **dict(zip(_QUANTILES, quantiles.tolist(), strict=True)),
    }
