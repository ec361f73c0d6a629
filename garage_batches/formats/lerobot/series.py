"""The numbered files of a folder that is being written."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.video import LOSSLESS, Codec, Encoder
from garage_batches.files.paths import exists, size_of

FILES_IN_CHUNK, DATA_MB, VIDEO_MB = 1000, 100, 200
# lerobot looks a frame up by its time in float32, which misses its tolerance after 1,024 seconds.
_VIDEO_SECONDS = 400


class Series:
    """The numbered files of one template. An episode is never split between two."""

    def __init__(self, root: Path, template: str, stack: contextlib.ExitStack) -> None:
        self._root, self._template, self._number = root, template, -1
        self._file: Any = None
        self.path = root
        self._opened = stack.enter_context(contextlib.ExitStack())

    @property
    def place(self) -> dict[str, int]:
        """The numbers of the current file."""
        chunk, file = divmod(self._number, FILES_IN_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _is_over(self, megabytes: int) -> bool:
        return exists(self.path) and size_of(self.path) > megabytes * 2**20

    def _next_path(self, **names: str) -> Path:
        self._opened.close()
        self._number += 1
        self.path = self._root / self._template.format(**self.place, **names)
        writing.make_folder(self.path.parent, parents=True)
        return self.path


class Tables(Series):
    """Parquet files."""

    def write(self, table: Any, megabytes: int = 1 << 40) -> None:
        """Append rows, in a new file if this one has passed a size."""
        if self._file is None or self._is_over(megabytes):
            created = parquet.create(self._next_path(), table.schema, "lerobot")
            self._file = self._opened.enter_context(created)
        self._file.write_table(table)


class Videos(Series):
    """A camera's videos."""

    def write(
        self, name: str, frames: NDArray[Any], rate: Fraction, codec: Codec
    ) -> dict[str, float]:
        """Append an episode's frames, and return where they are."""
        is_full = self._file and self._file.count + len(frames) > _VIDEO_SECONDS * rate
        # To delete an episode, lerobot encodes the rest of its file again, with some loss.
        if self._file is None or is_full or codec is LOSSLESS or self._is_over(VIDEO_MB):
            self._file = Encoder(self._next_path(video_key=name), frames.shape[1:3], rate, codec)
            self._opened.callback(self._file.close)
        start = self._file.count
        self._file.add(frames)
        span = {"from_timestamp": start / rate, "to_timestamp": self._file.count / rate}
        return self.place | {key: float(time) for key, time in span.items()}
