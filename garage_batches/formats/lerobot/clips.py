"""Which frame of which video belongs to each row of a LeRobot folder."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError
from garage_batches.files.containers.video import NO_FRAME, Video, VideoColumn
from garage_batches.files.file import with_ends_fetched
from garage_batches.formats.lerobot.folder import FileKey, Folder
from garage_batches.tables.errors import check_interrupt

Times = NDArray[np.float64]


class Clip(NamedTuple):
    """An episode's part of a video.

    Attributes:
        file: The video's place among those of its camera.
        frames: The frame of each row, or `NO_FRAME`.
        size: The number of frames in that part.
    """

    file: int
    frames: Rows
    size: int


class Unclaimed(NamedTuple):
    """A video of which the episodes claim too few frames, and whether it goes on past the last."""

    path: Path
    frames: int
    claimed: int
    runs_on: bool


class Clips:
    """A camera's videos, and the clip of each episode that has one. Nothing is decoded.

    Args:
        folder: The data set.
        name: The camera's feature.
        timestamps: Those of each stored episode, by its index.

    Attributes:
        videos: Those that can be opened.
        clips: By episode.
        faults: By episode, the first step that has no frame, and why.
        size: The height and width of most of the videos.
        unclaimed: The videos that have frames outside all episodes.
    """

    def __init__(self, folder: Folder, name: str, timestamps: Mapping[int, Times]) -> None:
        self._folder, self._name, self._timestamps = folder, name, timestamps
        self.videos: list[Video] = []
        self.clips: dict[int, Clip] = {}
        self.faults: dict[int, tuple[int, str]] = {}
        self.unclaimed: list[Unclaimed] = []
        by_file = self._episodes_by_file()
        for path in with_ends_fetched(
            x for x in by_file if not timestamps.keys().isdisjoint(by_file[x])
        ):
            episodes = by_file[path]
            stored = [episode for episode in episodes if episode in timestamps]
            check_interrupt()
            file = folder.file(path)
            file.read(0, 0)  # a pointer is refused, and is not a fault of its episodes
            try:
                if (video := Video(file)).is_cut_short:
                    raise StorageError(f"{path} is cut short. Copy or fetch it again.")
                self.clips |= self._clips(video, episodes)
            except StorageError as error:
                self.faults |= dict.fromkeys(stored, (0, f"{str(error).rstrip('.')}."))
            else:
                self.videos.append(video)
        sizes = [video.size for video in self.videos] or [(0, 0)]
        self.size = max(dict.fromkeys(sizes), key=sizes.count)
        for episode, (number, frames, _) in self.clips.items():
            video = self.videos[number]
            if video.size != self.size:
                message = f"{video.path} has frames of {video.size}, but others have {self.size}."
                self.faults[episode] = 0, message
            elif (lacking := frames == NO_FRAME).any():
                message = f"{video.path} has no frame for some of its episode's rows."
                self.faults[episode] = int(lacking.argmax()), message

    def column(self, episodes: Rows, levels: NDArray[Any] | None) -> VideoColumn:
        """The frames of these episodes, end to end. `levels` are those of a video of depths."""
        clips = list(map(self._clip, episodes.tolist()))
        files = np.repeat([clip.file for clip in clips], [len(clip.frames) for clip in clips])
        frames = np.concatenate([clip.frames for clip in clips])
        return VideoColumn(self.videos, files, frames, self.size, levels=levels)

    def _clip(self, episode: int) -> Clip:
        return self.clips.get(episode) or Clip(0, np.full(self._length(episode), NO_FRAME), 0)

    def _episodes_by_file(self) -> dict[Path, list[int]]:
        """Each video's episodes, with those whose rows are absent."""
        files, found = self._folder.files("video_path", self._name), defaultdict(list)
        for episode in sorted({*self._timestamps, *self._folder.episodes}):
            key: FileKey = self._stated(episode, "chunk_index"), self._stated(episode, "file_index")
            if path := files.get((episode,)) or files.get(key):
                found[path].append(episode)
        return found

    def _stated(self, episode: int, what: str) -> Any:
        """Some converters leave out where the videos are, and number them as the data files."""
        stated = self._folder.episodes.get(episode, {})
        return stated.get(f"videos/{self._name}/{what}", stated.get(f"data/{what}"))

    def _length(self, episode: int) -> int:
        if episode in self._timestamps:
            return len(self._timestamps[episode])
        return int(self._folder.episodes[episode].get("length") or 0)

    def _clips(self, video: Video, episodes: list[int]) -> Iterator[tuple[int, Clip]]:
        """Rows and frames pair off in order where they are as many, and otherwise by time."""
        file, lengths = len(self.videos), np.array([self._length(e) for e in episodes])
        firsts = np.cumsum(lengths) - lengths
        starts, stops = (
            np.array([self._stated(episode, f"{end}_timestamp") for episode in episodes], float)
            for end in ("from", "to")
        )
        if lengths.sum() == video.count and len(np.unique(starts)) < len(starts):
            starts[:] = np.nan  # they are placeholders
        rates = np.array([[video.rate], [self._folder.fps]])
        in_place = np.isnan(starts) | (abs(starts * rates - firsts) < 0.5).any(0)
        bounds = np.stack([firsts, firsts + lengths], 1)
        starts = np.where(np.isnan(starts), firsts / self._folder.fps, starts)
        times: Any = None
        if lengths.sum() != video.count or not in_place.all():  # the header alone does not tell
            times = video.timeline.ticks * video.timeline.tick
            ordered = np.append(np.sort(starts), np.inf)
            following = ordered[ordered[:-1].searchsorted(starts, "right")]
            edges = np.stack([starts, np.fmin(stops, following)], 1)
            bounds = times.searchsorted(edges - self._period(times) / 2)
            if (claimed := int(np.diff(bounds).clip(0).sum())) < len(times):
                runs_on = bool(bounds.max() < len(times))
                self.unclaimed.append(Unclaimed(video.path, len(times), claimed, runs_on))
        for episode, start, (first, stop) in zip(episodes, starts, bounds.tolist(), strict=True):
            if (timestamps := self._timestamps.get(episode)) is not None:
                if stop - first == len(timestamps):
                    frames = np.arange(first, stop)
                else:
                    frames = self._by_time(times, first, stop, start, timestamps)
                yield episode, Clip(file, frames, max(stop - first, 0))

    def _by_time(self, times: Times, first: int, stop: int, start: float, rows: Times) -> Rows:
        """The nearest of the frames from `first` to `stop`, for each row within their span."""
        if first >= stop:
            return np.full(len(rows), NO_FRAME)
        own, wanted, period = times[first:stop], start + rows, self._period(times)
        # Of two frames that are as near, the earlier is the one that the recorder had seen.
        nearest = ((own[1:] + own[:-1]) / 2).searchsorted(wanted - period / 100)
        late = np.clip(rows[0], 0, 1 / self._folder.fps)  # some recorders stamp a row's end
        within = (wanted > own[0] - 0.99 * period) & (wanted - late < own[-1] + 0.99 * period)
        return np.where(within, first + nearest, NO_FRAME)

    def _period(self, times: Times) -> float:
        return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1 / self._folder.fps
