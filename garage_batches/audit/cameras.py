"""Which observations are pictures, and the cameras that went black or froze."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, locate
from garage_batches.audit.values import Chunk, recorded_leaves
from garage_batches.core.errors import place
from garage_batches.core.spaces import Leaf
from garage_batches.store.codecs import is_image_like

# Frames are compared about so many bytes at a time, which stay in cache.
_BLOCK_BYTES = 1 << 18
# A video codec moves the values of a repeated frame by up to so many levels of 255.
_CODEC_NOISE = 8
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


def faulty_cameras(chunk: Chunk) -> Iterator[Finding]:
    """Each stretch of a run in which a camera is black, or still while something else changes."""
    recorded = [(f.name, path, leaf, x) for f, path, leaf, x in recorded_leaves(chunk.batch)]
    seen = [(path, leaf, x) for name, path, leaf, x in recorded if name == "observations"]
    offsets = chunk.batch._table.index.offsets
    for path, leaf, x in seen:
        if not len(x) or not _is_camera(leaf):
            continue
        where, frames = place("observations", path), x.reshape(len(x), -1)
        in_bytes, brightest = leaf.dtype == np.uint8, frames.max(1)
        noise = _CODEC_NOISE * in_bytes
        black = (brightest <= noise * _is_colour(leaf.shape)) & (frames.min(1) >= 0)
        found = {"black": [start for start, *run in _stretches(black, offsets) if _is_long(*run)]}
        # A goal is meant to stay the same.
        if "goal" not in where.lower():
            others = [other for at, _, other in seen if at != path]
            acted = [x for name, _, _, x in recorded if name == "actions"]
            lit = (brightest > _GREATEST_SYMBOL) if in_bytes else ~black
            found["frozen"] = list(_frozen(frames, lit, noise, offsets, others, acted))
        messages = {
            "black": f"{where} is black for all of an episode, or a long stretch of it.",
            "frozen": f"{where} repeats one frame for a long stretch, while the agent moves.",
        }
        for fault, rows in found.items():
            if rows:
                places = locate(chunk.origins, offsets, np.array(rows))
                message = messages[fault]
                yield Finding("warning", f"{fault}-camera", message, places, "observations", path)


def _is_long(steps: int, length: int) -> bool:
    return steps >= _needed(length) or steps == length > 1


def _needed(length: int) -> int:
    return min(max(length // 3, _FEWEST_STEPS), _ENOUGH_STEPS)


def _stretches(mask: NDArray[Any], offsets: NDArray[np.int64]) -> Iterator[tuple[int, int, int]]:
    """The first row and the size of each stretch of true rows within a run, and the run's size."""
    if not mask.any():
        return
    bounds = np.union1d(offsets, np.flatnonzero(mask[1:] != mask[:-1]) + 1)
    lengths = np.diff(offsets)[np.searchsorted(offsets, bounds[:-1], "right") - 1]
    for (start, stop), length in zip(itertools.pairwise(bounds.tolist()), lengths, strict=True):
        if mask[start]:
            yield start, stop - start, int(length)


def _frozen(
    frames: NDArray[Any],
    lit: NDArray[np.bool_],
    noise: int,
    offsets: NDArray[np.int64],
    others: list[NDArray[Any]],
    actions: list[NDArray[Any]],
) -> Iterator[int]:
    """The row at which each freeze begins."""
    still, exact = _repeats(frames, noise)
    still[offsets[:-1]] = False
    for start, steps, length in _stretches(still & lit, offsets):
        # Actions are weaker evidence than other observations: an agent may push against a wall.
        needed = _needed(length)
        if steps < (needed if others else max(needed, length // 2)):
            continue
        moves = np.zeros(steps, bool)
        for x in others or actions:
            moves |= [np.any(x[row] != x[row - 1]) for row in range(start, start + steps)]
        if 2 * moves.sum() >= needed and exact[start : start + steps].any():
            yield start - 1


def _repeats(frames: NDArray[Any], noise: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Whether each frame is the one before but for a codec's noise, and whether it is exactly so.

    A sensor's noise reaches most pixels, and a codec's does not.
    """
    still, exact = np.zeros((2, len(frames)), bool)
    size = max(1, _BLOCK_BYTES // frames[0].nbytes)
    for start in range(1, len(frames), size):
        now = frames[start : start + size]
        before, rows = frames[start - 1 : start - 1 + len(now)], slice(start, start + size)
        if not noise:
            still[rows] = exact[rows] = (now == before).all(1)
            continue
        change = np.maximum(now, before) - np.minimum(now, before)
        greatest = change.max(1)
        exact[rows] = greatest == 0
        for row in np.flatnonzero(greatest <= noise):
            still[start + row] = 4 * np.count_nonzero(change[row]) <= change.shape[1]
    return still, exact
