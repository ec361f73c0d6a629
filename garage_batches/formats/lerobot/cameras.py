"""The cameras of a LeRobot folder, in videos or among the rows, and what is wrong with them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Severity
from garage_batches.core.arrays import offsets_of
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Blank, Message
from garage_batches.files.containers.images import Images, open_image
from garage_batches.formats.lerobot.checks import listed
from garage_batches.formats.lerobot.clips import Clips
from garage_batches.formats.lerobot.depth import depth_levels, is_depth
from garage_batches.formats.lerobot.folder import Folder
from garage_batches.formats.lerobot.rows import Episodes, ImageBytes
from garage_batches.formats.lerobot.stated import StatedStatistics
from garage_batches.tables.mapping import Columns, names_in
from garage_batches.tables.raw import warning_at

IMAGE_FORMATS = ("PNG", "JPEG", "TIFF")
# The channels and the dtype for each of Pillow's modes that does not become RGB.
_MODES: dict[str, tuple[int, Any]] = {
    "L": (1, np.uint8),
    "RGBA": (4, np.uint8),
    "F": (1, np.float32),
}
_MODES |= {"I;16": (1, np.uint16), "I": (1, np.uint16)}


class Cameras:
    """The cameras that can be read. If `columns` names the observations, only those that it names.

    Attributes:
        sizes: The height and width of each.
        filmed_by: The clips of those that have videos.
    """

    def __init__(
        self, folder: Folder, stored: Episodes, columns: Columns | None, findings: list[Finding]
    ) -> None:
        self.sizes: dict[str, tuple[int, int]] = {}
        self.filmed_by: dict[str, Clips] = {}
        self._modes: dict[str, str] = {}
        self._levels: dict[str, NDArray[Any] | None] = {}
        times = np.split(stored.times(folder.fps), np.cumsum(stored.lengths)[:-1])
        timestamps = dict(zip(stored.ids.tolist(), times, strict=True))
        names = [n for n, x in folder.features.items() if x.get("dtype") in ("video", "image")]
        names, chosen = list(dict.fromkeys(names + stored.images)), names_in(columns)
        if columns and "observations" in columns:
            names = [name for name in names if name in chosen]
        self._stated = {name: StatedStatistics(folder, name) for name in names}
        for name in names:
            fault, feature = None, folder.features.get(name, {})
            if data := _first_image(name, stored):
                fault = self._add_images(name, data)
            elif (clips := Clips(folder, name, timestamps)).videos:
                fault = self._add_videos(name, clips, feature, name in chosen)
            elif clips.faults:
                fault = next(iter(clips.faults.values()))[1]
            elif folder.files("video_path", name):
                fault = "It has videos, but meta/episodes places no stored episode in them."
            else:
                message = (
                    f"The camera {name} has no files or embedded images, and is left out. Its "
                    f"videos would be {folder.looked_in('video_path', name)}."
                )
                findings.append(Finding("warning", "missing-files", message, field=name))
            if fault:
                message = Message(f"The camera {name} cannot be decoded. ", fault)
                findings.append(Finding("error", "undecodable", message, field=name))

    def _add_images(self, name: str, first: bytes) -> str | None:
        """Returns why the camera cannot be added, if so."""
        try:
            with open_image(first, "Its first image", "lerobot", IMAGE_FORMATS) as image:
                self.sizes[name], self._modes[name] = (image.height, image.width), image.mode
        except StorageError as error:
            return str(error)
        return None

    def _add_videos(self, name: str, clips: Clips, feature: Any, is_named: bool) -> str | None:
        """Returns why the camera cannot be added, if so."""
        levels = depth_levels(name, feature) if is_depth(feature) else None
        if is_depth(feature) and levels is None and not is_named:
            return Message(
                "It is a depth map, but has neither 12-bit codes nor their scale. Name it in "
                "$columns to read the video's colours.",
                columns=None,
            )
        self.sizes[name], self.filmed_by[name], self._levels[name] = clips.size, clips, levels
        return None

    def filmed(self, stored: Episodes, findings: list[Finding]) -> Episodes:
        """The episodes that have a video from every camera."""
        kept = np.ones(len(stored.ids), bool)
        for name, clips in self.filmed_by.items():
            kept &= (has_file := np.isin(stored.ids, [*clips.clips, *clips.faults]))
            if absent := stored.ids[~has_file].tolist():
                message = (
                    f"The camera {name} has no video for {len(absent):,} of {len(kept):,} "
                    f"episodes: episode_index {listed(absent)}."
                )
                findings.append(Finding("error", "incomplete", message, field=name))
        if not kept.any():
            raise StorageError(
                Message(
                    f"No episode has a video from each of {list(self.filmed_by)}. Fetch the "
                    "others, or choose cameras with $columns.",
                    columns={"observations": Blank.NAMES},
                )
            )
        return stored if kept.all() else stored.select(kept)

    def columns(self, episodes: Episodes) -> dict[str, Column]:
        """Each camera's frames, unread."""
        columns = {
            name: self.filmed_by[name].column(episodes.ids, self._levels[name])
            if name in self.filmed_by
            else self.images(name, _bytes(name, episodes))
            for name in self.sizes
        }
        for name, column in columns.items():
            stated = self._stated[name].of_rows
            column.statistics = functools.partial(
                stated, episodes.ids, offsets_of(episodes.lengths)
            )
        return columns

    def images(self, name: str, encoded: Column) -> Column:
        """Encoded images that are of the same size and kind as a camera's frames."""
        channels, dtype = _MODES.get(self._modes.get(name, "RGB"), (3, np.uint8))
        if (levels := self._levels.get(name)) is not None:
            channels, dtype = 1, levels.dtype
        shape = (*self.sizes[name], channels)
        return Images(encoded, name, "lerobot", shape, dtype=dtype, formats=IMAGE_FORMATS)

    def faulty(self) -> list[int]:
        """The episodes in which a row has no frame."""
        return [episode for clips in self.filmed_by.values() for episode in clips.faults]

    def faults(self, episodes: Episodes) -> list[Finding]:
        """The errors of the first episode. A faulty one is always taken alone."""
        found = []
        for name, clips in self.filmed_by.items():
            if fault := clips.faults.get(int(episodes.ids[0])):
                step, message = fault
                places = np.array([[0, step, step]])
                found.append(Finding("error", "missing-frames", message, places, name))
        return found

    def mismatches(self, episodes: Episodes) -> Iterator[Finding]:
        """The episodes that have more or fewer frames than rows, and the frames of no episode."""
        firsts = episodes.firsts()
        for name, clips in self.filmed_by.items():
            found = [clips.clips.get(episode) for episode in episodes.ids.tolist()]
            odd = {
                i: clip for i, clip in enumerate(found) if clip and clip.size != len(clip.frames)
            }
            if clip := next(iter(odd.values()), None):
                message = (
                    f"The camera {name} has {clip.size:,} frames for {len(clip.frames):,} rows. "
                    "Each row has the frame nearest to its timestamp."
                )
                yield from warning_at(
                    "frame-count", message, episodes.lengths, firsts[[*odd]], name
                )
            if clips.unclaimed:
                # Frames before or between episodes are what deleting one leaves behind.
                video = max(clips.unclaimed, key=lambda video: video.runs_on)
                message = (
                    f"{video.path} has {video.frames:,} frames, but its episodes claim "
                    f"{video.claimed:,}. Each has those between its stated times, as in lerobot."
                )
                severity: Severity = "warning" if video.runs_on else "note"
                yield Finding(severity, "unclaimed-frames", message, field=name)


def _first_image(name: str, episodes: Episodes) -> bytes | None:
    """The first of the episodes' first rows that has an image embedded."""
    firsts = episodes.firsts() if name in episodes.images else ()
    column = _bytes(name, episodes)
    images = (column.take(slice(row, row + 1))[0] for row in firsts)
    return next((x for x in images if x and isinstance(x, bytes)), None)


def _bytes(name: str, episodes: Episodes) -> ImageBytes:
    return ImageBytes(name, episodes.groups, episodes.places)
