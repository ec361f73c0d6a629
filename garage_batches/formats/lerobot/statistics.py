"""The statistics by which lerobot's policies normalise each feature."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 1 << 20, 100
_BLOCK_VALUES = 1 << 20
_PIXELS_OF_FRAME = 256

_Values = NDArray[np.float64]


class Statistics:
    """Those of one feature, in bounded memory.

    A camera's are by channel and of a sample of its pixels, with bytes scaled to run from 0 to 1.
    Past a million values, the quantiles of any feature are of a sample too.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._rows = self._count = 0
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._sample: list[_Values] = []
        self._sampled, self._chance = 0, 1.0

    def add(self, rows: NDArray[Any], *, is_camera: bool) -> dict[str, Any]:
        """Count an episode in, and return its own statistics."""
        episode, size = Statistics(), max(_BLOCK_VALUES // rows[0].size, 1)
        for block in np.split(rows, range(size, len(rows), size)):
            x = self._pixels(block) if is_camera else block.astype(np.float64)
            for statistics in (self, episode):
                statistics._rows += len(block)
                statistics._merge(x)
                statistics._keep(x)
        return episode.summary()

    def summary(self) -> dict[str, Any]:
        """The statistics so far, as lists."""
        with np.errstate(all="ignore"):
            deviation = np.sqrt(self._squares / self._count)
            quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), 0)
        found = {"min": self._low, "max": self._high, "mean": self._mean, "std": deviation}
        return {
            **{name: x.tolist() for name, x in found.items()},
            "count": [self._rows],
            **dict(zip(_QUANTILES, quantiles.tolist(), strict=True)),
        }

    def _pixels(self, frames: NDArray[Any]) -> _Values:
        numbers = np.arange(len(frames)).repeat(_PIXELS_OF_FRAME)
        ys, xs = (self._rng.integers(side, size=len(numbers)) for side in frames.shape[1:3])
        pixels: _Values = frames[numbers, ys, xs, :, None, None].astype(np.float64)
        return pixels / 255 if frames.dtype == np.uint8 else pixels

    def _merge(self, x: _Values) -> None:
        with np.errstate(all="ignore"):
            self._low, self._high = np.fmin(self._low, x.min(0)), np.fmax(self._high, x.max(0))
            before, step = self._count, x.mean(0) - self._mean
            self._count += len(x)
            self._mean = self._mean + step * len(x) / self._count
            self._squares = self._squares + (x.var(0) + step**2 * before / self._count) * len(x)

    def _keep(self, x: _Values) -> None:
        """Every row has the same chance to be in the sample. That halves when it is full."""
        self._sample.append(x[self._rng.random(len(x)) < self._chance])
        self._sampled += len(self._sample[-1])
        while self._sampled > max(_SAMPLE_VALUES // math.prod(x.shape[1:]), _MIN_SAMPLE_ROWS):
            kept = np.concatenate(self._sample)[self._rng.random(self._sampled) < 0.5]
            self._sample, self._sampled, self._chance = [kept], len(kept), self._chance / 2
