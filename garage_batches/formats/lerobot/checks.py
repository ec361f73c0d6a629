"""Where a LeRobot folder's metadata is stale, and where its timestamps are uneven."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.formats.lerobot.folder import Folder, end_of_splits
from garage_batches.formats.lerobot.rows import Episodes
from garage_batches.formats.lerobot.tasks import TEXT
from garage_batches.tables.raw import warning_at

_LONGEST_STEP = 1.5
"""How many times the usual step between two timestamps makes a gap."""


def absent_episodes(folder: Folder, stored: Episodes) -> Iterator[Finding]:
    """The error of a folder that holds fewer episodes than it declares."""
    absent = sorted(folder.episodes.keys() - set(stored.ids.tolist()))
    total = folder.info.get("total_episodes")
    declared = max(len(stored.ids) + len(absent), total if isinstance(total, int) else 0)
    if declared > len(stored.ids):
        message = f"The data files hold {len(stored.ids):,} of the {declared:,} episodes declared"
        message += (
            f", and lack episode_index {listed(absent)}." if absent else " in total_episodes."
        )
        yield Finding("error", "incomplete", message)


def stale_metadata(
    folder: Folder, stored: Episodes, sizes: Mapping[str, tuple[int, int]]
) -> Iterator[Finding]:
    """One finding for all that the metadata has wrong."""
    lengths = dict(zip(stored.ids.tolist(), stored.lengths.tolist(), strict=True))
    absent = sorted(folder.episodes.keys() - lengths.keys())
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
    if end_of_splits(splits := folder.info.get("splits")) > max([*lengths, *absent]) + 1:
        yield f"the splits, {splits!s:.60}, reach past the last episode"
    if unlisted := [episode for episode in lengths if episode not in stated]:
        yield f"it lacks episode_index {listed(unlisted)}"
    if wrong := [e for e, length in lengths.items() if stated.get(e) not in (None, length)]:
        yield f"the length is wrong for episode_index {listed(wrong)}"


def _stale_features(
    folder: Folder, stored: Episodes, sizes: Mapping[str, tuple[int, int]]
) -> Iterator[str]:
    # A mark, or the text of an annotation, is not a column of the files.
    columns = [name for name in stored.arrays if name.removeprefix("_") == name.removesuffix(TEXT)]
    if undeclared := [name for name in columns if name not in folder.features]:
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
    """Gaps, steps back, and another rate than `fps`."""
    inside = np.ones(len(episodes.places) - 1, bool)
    inside[np.cumsum(episodes.lengths)[:-1] - 1] = False

    def after(rows: NDArray[np.bool_], kind: str, message: str, field: str) -> list[Finding]:
        return warning_at(kind, message, episodes.lengths, np.flatnonzero(rows & inside), field)

    if (counter := episodes.counter()) is not None:
        inside &= counter[1:] == counter[:-1] + 1  # the run is cut at the others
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
            "is usual. No frame number is skipped there, so the episode stays whole."
        )
        gaps = onward & (steps > _LONGEST_STEP * usual)
        yield from after(gaps, "timestamp-gap", message, "timestamp")
