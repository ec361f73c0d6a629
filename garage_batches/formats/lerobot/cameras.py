"""The cameras of a LeRobot folder, in videos or among the rows, and what is wrong with them."""

import io
from collections.abc import Iterator

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import leaves
from garage_batches.core.table import Column
from garage_batches.formats.images import Images
from garage_batches.formats.lerobot.checks import listed
from garage_batches.formats.lerobot.clips import Clips
from garage_batches.formats.lerobot.folder import Folder
from garage_batches.formats.lerobot.rows import Episodes, ImageBytes
from garage_batches.formats.mapping import Columns
from garage_batches.formats.parts import warning_at
from garage_batches.formats.video import Video, close_decoders

# The channels and the dtype for each of Pillow's modes that does not become RGB.
_MODES = {"L": (1, np.uint8), "RGBA": (4, np.uint8), "I;16": (1, np.uint16), "I": (1, np.uint16)}


class Cameras:
    """The cameras that have files. If `columns` names the observations, only those that it names.

    Attributes:
        sizes: The height and width of each.
        filmed_by: The clips of those that have videos.
        videos: All that `close` is to close.
    """

    def __init__(
        self, folder: Folder, stored: Episodes, columns: Columns | None, findings: list[Finding]
    ) -> None:
        self.sizes: dict[str, tuple[int, int]] = {}
        self.filmed_by: dict[str, Clips] = {}
        self.videos: list[Video] = []
        self._modes: dict[str, str] = {}
        times = np.split(stored.times(folder.fps), np.cumsum(stored.lengths)[:-1])
        timestamps = dict(zip(stored.ids.tolist(), times, strict=True))
        names = [n for n, x in folder.features.items() if x.get("dtype") in ("video", "image")]
        names = list(dict.fromkeys(names + stored.images))
        if columns and "observations" in columns:
            chosen = [name for _, x in leaves(dict(columns)) for name in np.ravel(x).tolist()]
            names = [name for name in names if name in chosen]
        for name in names:
            data = _bytes(name, stored).take(slice(0, 1))[0] if name in stored.images else None
            if data and isinstance(data, bytes):
                self.sizes[name], self._modes[name] = _header(name, data)
            elif (clips := Clips(folder, name, timestamps)).videos:
                self.sizes[name], self.filmed_by[name] = clips.size, clips
                self.videos += clips.videos
                findings += _depth(name, folder)
            else:
                message = f"The camera {name} has no files or embedded images, and is left out."
                findings.append(Finding("warning", "missing-files", message, field=name))

    def close(self) -> None:
        """Close the decoders that are open."""
        close_decoders(self.videos)

    def filmed(self, stored: Episodes, findings: list[Finding]) -> Episodes:
        """The episodes that have a video from every camera."""
        kept = np.ones(len(stored.ids), bool)
        for name, clips in self.filmed_by.items():
            kept &= (has_file := np.isin(stored.ids, [*clips.clips, *clips.faults]))
            if absent := stored.ids[~has_file].tolist():
                message = (
                    f"The camera {name} has no video for {len(absent):,} of {len(kept):,} "
                    f"episodes, which are left out: episode_index {listed(absent)}."
                )
                findings.append(Finding("warning", "missing-files", message, field=name))
        if not kept.any():
            raise StorageError(
                f"No episode has a video from each of {list(self.filmed_by)}. Fetch the others, "
                'or choose cameras with columns={"observations": ...}.'
            )
        return stored if kept.all() else stored.select(kept)

    def columns(self, episodes: Episodes) -> dict[str, Column]:
        """Each camera's frames, unread."""
        columns: dict[str, Column] = {}
        for name, size in self.sizes.items():
            if name in self.filmed_by:
                columns[name] = self.filmed_by[name].column(episodes.ids)
            else:
                channels, dtype = _MODES.get(self._modes[name], (3, np.uint8))
                shape = (*size, channels)
                columns[name] = Images(_bytes(name, episodes), name, "lerobot", shape, dtype=dtype)
        return columns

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
        """The episodes that have more or fewer frames than rows."""
        firsts = np.cumsum(episodes.lengths) - episodes.lengths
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


def _bytes(name: str, episodes: Episodes) -> ImageBytes:
    return ImageBytes(name, episodes.groups, episodes.places)


def _header(name: str, data: bytes) -> tuple[tuple[int, int], str]:
    """The size and the mode of an image."""
    pillow = require("PIL.Image", "lerobot")
    try:
        with pillow.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as image:
            return (image.height, image.width), image.mode
    except OSError as error:
        raise StorageError(f"Row 0 of {name} is not a PNG or JPEG image.") from error


def _depth(name: str, folder: Folder) -> list[Finding]:
    stated = folder.features.get(name, {})
    info = stated.get("info") or stated.get("video_info")
    if isinstance(info, dict) and (info.get("video.is_depth_map") or info.get("is_depth_map")):
        message = f"{name} is a depth map, but is read as 8-bit colour, like any video."
        return [Finding("warning", "depth-video", message, field=name)]
    return []
