"""The numbered files of a folder that is being written."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from garage_batches.core.errors import require
from garage_batches.files import system
from garage_batches.files.containers.video import LOSSLESS, Codec, Encoder

FILES_IN_CHUNK, DATA_MB, VIDEO_MB = 1000, 100, 200
# lerobot looks a frame up by its time in float32, which misses its tolerance after 1,024 seconds.
_VIDEO_SECONDS = 400


class Series:
    """The numbered files of one template. An episode is never split between two."""

    def __init__(self, root: Path, template: str, stack: contextlib.ExitStack) -> None:
        self._root, self._template, self._number = root, template, -1
        self._file: Any = None
        self.path = root
        stack.callback(self._close)

    @property
    def place(self) -> dict[str, int]:
        """The numbers of the current file."""
        chunk, file = divmod(self._number, FILES_IN_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _is_over(self, megabytes: int) -> bool:
        return self.path.exists() and self.path.stat().st_size > megabytes * 2**20

    def _next_path(self, **names: str) -> Path:
        self._close()
        self._number += 1
        self.path = self._root / self._template.format(**self.place, **names)
        system.make_folder(self.path.parent, parents=True)
        return self.path

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class Tables(Series):
    """Parquet files."""

    def write(self, table: Any, megabytes: int = 1 << 40) -> None:
        """Append rows, in a new file if this one has passed a size."""
        if self._file is None or self._is_over(megabytes):
            pq = require("pyarrow.parquet", "lerobot")
            self._file = pq.ParquetWriter(self._next_path(), table.schema, write_page_checksum=True)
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
        start = self._file.count
        self._file.add(frames)
        span = {"from_timestamp": start / rate, "to_timestamp": self._file.count / rate}
        return self.place | {key: float(time) for key, time in span.items()}
