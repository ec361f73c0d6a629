"""Where a LeRobot folder's metadata is stale, and where its timestamps are uneven."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.formats.columns import is_numbers
from garage_batches.formats.lerobot.folder import Folder
from garage_batches.formats.lerobot.rows import Episodes
from garage_batches.formats.parts import warning_at

_LONGEST_STEP = 1.5
"""How many times the usual step between two timestamps makes a gap."""


def stale_metadata(
    folder: Folder, stored: Episodes, sizes: Mapping[str, tuple[int, int]]
) -> Iterator[Finding]:
    """What the metadata lists but the files lack, and one finding for all that it has wrong."""
    lengths = dict(zip(stored.ids.tolist(), stored.lengths.tolist(), strict=True))
    if absent := sorted(folder.episodes.keys() - lengths.keys()):
        message = (
            f"{len(absent):,} of the {len(folder.episodes):,} episodes in the metadata have no "
            f"rows in the data files, and are left out: episode_index {listed(absent)}."
        )
        yield Finding("warning", "missing-files", message, case="episodes")
    stale = [*_stale_counts(folder, lengths, absent), *_stale_features(folder, stored, sizes)]
    if stale:
        more = f"; and {len(stale) - 8:,} more" * (len(stale) > 8)
        message = f"The metadata is stale, and the data is taken: {'; '.join(stale[:8])}{more}."
        yield Finding("warning", "stale-metadata", message)


def listed(numbers: list[int]) -> str:
    """The first few of some numbers."""
    return ", ".join(map(str, numbers[:5])) + " and others" * (len(numbers) > 5)


def _stale_counts(folder: Folder, lengths: Mapping[int, int], absent: list[int]) -> Iterator[str]:
    """The totals of a partial download are right if they count the absent episodes."""
    stated = {episode: record.get("length") for episode, record in folder.episodes.items()}
    rows = sum(lengths.values()) + sum(n for e in absent if isinstance(n := stated[e], int))
    episodes = len(lengths) + len(absent)
    cameras = sum(feature.get("dtype") == "video" for feature in folder.features.values())
    totals = {"episodes": episodes, "frames": rows, "videos": episodes * cameras}
    for name, count in totals.items():
        if (total := folder.info.get(f"total_{name}")) not in (None, count):
            yield f"total_{name} is {total!s:.20}, and not {count}"
    stops = re.findall(r":([0-9]{1,18})", str(splits := folder.info.get("splits")))
    if max(map(int, stops), default=0) > max([*lengths, *absent]) + 1:
        yield f"the splits, {splits!s:.60}, reach past the last episode"
    if unlisted := [episode for episode in lengths if episode not in stated]:
        yield f"it lacks episode_index {listed(unlisted)}"
    if wrong := [e for e, length in lengths.items() if stated.get(e) not in (None, length)]:
        yield f"the length is wrong for episode_index {listed(wrong)}"


def _stale_features(
    folder: Folder, stored: Episodes, sizes: Mapping[str, tuple[int, int]]
) -> Iterator[str]:
    if undeclared := [name for name in stored.arrays if name not in folder.features]:
        yield f"the features lack {undeclared!s:.200}"
    for name, feature in folder.features.items():
        dtype, shape, x = feature.get("dtype"), feature.get("shape"), stored.arrays.get(name)
        known = isinstance(shape, list) and all(isinstance(size, int) for size in shape[:32])
        if name in sizes:
            if known and list(sizes[name]) not in (shape[:2], shape[-2:]):
                yield f"{name} has frames of {sizes[name]}, and not the shape {shape!s:.40}"
        elif x is None:
            if dtype not in ("video", "image", "string"):
                yield f"there is no column {name:.80}"
        elif isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
            is_other_size = known and math.prod(shape[:32]) != math.prod(x.shape[1:])
            if dtype != x.dtype.name or is_other_size:
                yield f"{name} is {x.dtype}{list(x.shape[1:])}, and not {dtype!s:.20}{shape!s:.40}"


def uneven_times(episodes: Episodes, fps: float) -> Iterator[Finding]:
    """Gaps, steps back, another rate than `fps`, and frame numbers that skip."""
    inside = np.ones(len(episodes.places) - 1, bool)
    inside[np.cumsum(episodes.lengths)[:-1] - 1] = False

    def after(rows: NDArray[np.bool_], kind: str, message: str, field: str) -> list[Finding]:
        return warning_at(kind, message, episodes.lengths, np.flatnonzero(rows & inside), field)

    if is_numbers(frames := episodes.arrays.get("frame_index")):
        message = "frame_index skips or repeats after a row. The episode stays whole."
        frames = np.asarray(frames).ravel()
        yield from after(frames[1:] != frames[:-1] + 1, "step-gap", message, "frame_index")
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.diff(times := episodes.times(fps))
        drift = abs(times - episodes.step_numbers() / fps)
    if (drift > 0.5 / fps).any():
        message = (
            f"The timestamps are up to {np.nanmax(drift):.3g} s away from step / fps, so lerobot, "
            "which goes by them, may pair a row with another frame."
        )
        yield Finding("note", "timestamp-drift", message, field="timestamp")
    onward = (steps > 0) & (steps < np.inf)
    message = "The timestamp does not advance after a row."
    yield from after(~onward, "timestamp-order", message, "timestamp")
    if (onward & inside).any():
        usual = float(np.median(steps[onward & inside]))
        if abs(usual * fps - 1) > 0.2:
            message = f"fps is {fps:g}, but the timestamps show {1 / usual:.3g} rows a second."
            yield Finding("warning", "stale-metadata", message, field="fps")
        longest = float(steps[onward & inside].max())
        message = (
            f"The timestamps have a gap after a row, of up to {longest:.3g} s where {usual:.3g} s "
            "is usual. Rows may be missing, but the episode stays whole."
        )
        gaps = onward & (steps > _LONGEST_STEP * usual)
        yield from after(gaps, "timestamp-gap", message, "timestamp")
