"""Which observations are pictures, and the cameras that went black or froze."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, locate
from garage_batches.audit.values import recorded_leaves
from garage_batches.core.errors import place
from garage_batches.core.images import is_image_like
from garage_batches.core.spaces import Leaf
from garage_batches.core.table import Table

# Frames are compared about so many bytes at a time, which stay in cache.
_BLOCK_BYTES = 1 << 18
# In levels of 255, the most that a video codec adds to black, to one value of a repeated frame, and
# to the mean of a tile of it.
_BLACK_NOISE, _VALUE_NOISE, _TILE_NOISE = 8, 64, 6
_TILE = 8
# A grid whose bytes stay at or under this holds symbols, which may well not change.
_GREATEST_SYMBOL = 16
# A camera is reported after a third of its episode, but within these numbers of steps.
_FEWEST_STEPS, _ENOUGH_STEPS = 8, 30


def frame_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axes of a picture's height and width. The others are channels, or a stack of frames."""
    rank = len(shape)
    channels_last = rank > 2 and shape[-1] <= max(shape[-3], 4)
    return (rank - 3, rank - 2) if channels_last else (rank - 2, rank - 1)


def is_picture(leaf: Leaf) -> bool:
    """Whether a leaf can be drawn as frames. Point clouds and tables are too narrow."""
    if not is_image_like(leaf) or len(leaf.shape) > 4:
        return False
    short, long = sorted(leaf.shape[axis] for axis in frame_axes(leaf.shape))
    return short > 4 and (long <= 8 * short or (leaf.dtype == np.uint8 and len(leaf.shape) > 2))


def _is_colour(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1 if frame_axes(shape)[1] < len(shape) - 1 else -3] % 3 == 0


def _is_camera(leaf: Leaf) -> bool:
    """Pictures of other numbers, or of few cells, are more often maps than what a camera saw."""
    if not is_picture(leaf) or min(leaf.shape[axis] for axis in frame_axes(leaf.shape)) < 8:
        return False
    if leaf.dtype.kind == "f":
        return _is_colour(leaf.shape)
    return leaf.dtype == np.uint8 and leaf.ceiling > _GREATEST_SYMBOL


def faulty_cameras(table: Table, origins: Places) -> Iterator[Finding]:
    """Each stretch of a run in which a camera is black, or still while the agent moves."""
    offsets = table.index.offsets
    cameras, signs = [], dict[str, list[NDArray[Any]]](observations=[], actions=[])
    for field, path, leaf, x in recorded_leaves(table):
        if field.name in signs and x.size and x.dtype.kind in "biuf" and not is_picture(leaf):
            signs[field.name].append(x.reshape(len(x), -1))
        elif field.name == "observations" and x.size and _is_camera(leaf):
            cameras.append((path, leaf.dtype == np.uint8, x))
    for path, in_bytes, x in cameras:
        where, pixels = place("observations", path), tuple(range(1, x.ndim))
        brightest = x.max(pixels)
        black = brightest <= _BLACK_NOISE * (in_bytes and _is_colour(x.shape[1:]))
        if black.any():
            black &= x.min(pixels) >= 0
        rows = [start for start, steps, run in _stretches(black, offsets) if _is_long(steps, run)]
        message = f"{where} is black for all of an episode, or a long stretch of it."
        found = [("black-camera", message, rows)]
        if "goal" not in where.lower():  # which is meant to stay the same
            lit = (brightest > _GREATEST_SYMBOL) if in_bytes else ~black
            freezes = _freezes(x, lit, offsets, in_bytes)
            rows = [still.start for still, run in freezes if _moves(still, run, **signs)]
            message = f"{where} repeats one frame for a long stretch, while the agent moves."
            found.append(("frozen-camera", message, rows))
        for kind, message, rows in found:
            if rows:
                places = locate(origins, offsets, np.array(rows))
                yield Finding("warning", kind, message, places, "observations", path)


def _is_long(steps: int, run: range) -> bool:
    return steps >= _needed(run) or steps == len(run) > 1


def _needed(run: range) -> int:
    return min(max(len(run) // 3, _FEWEST_STEPS), _ENOUGH_STEPS)


def _stretches(mask: NDArray[Any], offsets: NDArray[np.int64]) -> Iterator[tuple[int, int, range]]:
    """The first row and the size of each stretch of true rows within a run, and the run's rows."""
    if mask.any():
        bounds = np.union1d(offsets, np.flatnonzero(mask[1:] != mask[:-1]) + 1)
        runs = np.searchsorted(offsets, bounds[:-1], "right") - 1
        for (start, stop), run in zip(itertools.pairwise(bounds.tolist()), runs, strict=True):
            if mask[start]:
                yield start, stop - start, range(offsets[run], offsets[run + 1])


def _freezes(
    x: NDArray[Any], lit: NDArray[np.bool_], offsets: NDArray[np.int64], in_bytes: bool
) -> Iterator[tuple[range, range]]:
    """The rows of each long stretch that shows one frame, and those of its run."""
    alike = lit & (_changes(x.reshape(len(x), -1)) <= _VALUE_NOISE * in_bytes)
    alike[offsets[:-1]] = False
    for start, steps, run in _stretches(alike, offsets):
        if steps >= _needed(run):
            rows = range(start - 1, start + steps)
            for still in _without_drift(x, rows) if in_bytes else [rows]:
                if len(still) > _needed(run) and _is_one_frame(x, still):
                    yield still, run


def _changes(frames: NDArray[Any]) -> NDArray[np.float64]:
    """The most that any value of each frame differs from the frame before."""
    changes, size = np.zeros(len(frames)), max(1, _BLOCK_BYTES // frames[0].nbytes)
    for start in range(1, len(frames), size):
        now = frames[start : start + size]
        before = frames[start - 1 : start - 1 + len(now)]
        with np.errstate(all="ignore"):
            change = np.maximum(now, before) - np.minimum(now, before)
        changes[start : start + size] = change.max(1)
    return changes


def _without_drift(x: NDArray[Any], rows: range) -> Iterator[range]:
    """Divide rows wherever the tiles' means have moved from those of the part's first frame."""
    start, first = rows.start, _tile_means(x[rows.start])
    for row in rows[1:]:
        if np.abs((means := _tile_means(x[row])) - first).max() > _TILE_NOISE:
            yield range(start, row)
            start, first = row, means
    yield range(start, rows.stop)


def _tile_means(frame: NDArray[Any]) -> NDArray[Any]:
    frame = np.moveaxis(frame, frame_axes(frame.shape), (0, 1))
    height, width = (side // _TILE for side in frame.shape[:2])
    bands = frame[: height * _TILE, : width * _TILE].reshape(height, _TILE, -1).sum(1, np.int32)
    means: NDArray[Any] = bands.reshape(height, width, _TILE, -1).sum(2) / _TILE**2
    return means


def _is_one_frame(x: NDArray[Any], rows: range) -> bool:
    """Whether frames that look alike are copies, going by the share of values that change.

    A sensor's noise changes most values every time, and a small, faint object a few every time. A
    codec changes none, or few, and then more at a key frame.
    """
    shares = [np.count_nonzero(x[row] != x[row - 1]) / x[row].size for row in rows[1:]]
    return bool(np.median(shares) <= 0.25) and (min(shares) == 0 or max(shares) >= 0.05)


def _moves(
    still: range, run: range, observations: list[NDArray[Any]], actions: list[NDArray[Any]]
) -> bool:
    """Whether an array changes often in these rows, and by more than a sensor's jitter."""

    def span(x: NDArray[Any], rows: range) -> float:
        values = x[rows.start : rows.stop]
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(values.max(0).astype(float) - values.min(0)))

    if not (arrays := [x for x in observations if span(x, run)]):
        # Actions are weaker evidence, as an agent may push against a wall.
        arrays = actions if 2 * len(still) > len(run) else []
    share = min(0.1, len(still) / len(run) / 2)
    for x in arrays:
        changes = (x[still.start + 1 : still.stop] != x[still.start : still.stop - 1]).any(1).sum()
        if 2 * changes >= _needed(run) and span(x, still) >= share * span(x, run):
            return True
    return False
