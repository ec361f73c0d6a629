"""The statistics that a folder states of each episode's frames, so that a copy decodes none."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError
from garage_batches.files.containers.parquet import read_table
from garage_batches.files.file import read_json_lines
from garage_batches.files.paths import matching
from garage_batches.formats.lerobot.folder import Folder
from garage_batches.formats.lerobot.statistics import MOMENTS, QUANTILES, Summary


class StatedStatistics:
    """Those of one camera. They are read when first asked for."""

    def __init__(self, folder: Folder, camera: str) -> None:
        self._folder, self._camera = folder, camera
        self._episodes: dict[int, NDArray[Any] | None] | None = None

    def of_rows(self, ids: Rows, offsets: Rows, start: int, stop: int) -> Summary | None:
        """`Column.statistics`, for a column of these episodes, which begin at these rows."""
        number = int(offsets.searchsorted(start))
        if offsets[number : number + 2].tolist() != [start, stop]:
            return None
        if self._episodes is None:
            found = {}
            with contextlib.suppress(StorageError, ValueError, TypeError, KeyError):
                found = {episode: _checked(stated) for episode, stated in self._read()}
            self._episodes = found
        if (values := self._episodes.get(int(ids[number]))) is None:
            return None
        summary = dict(zip((*MOMENTS, *QUANTILES), values[..., None, None], strict=False))
        return summary | {"count": np.array([stop - start])}

    def _read(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        folder, prefix = self._folder, f"stats/{self._camera}/"
        for name in matching(folder.path, "meta/episodes_stats.jsonl"):
            for line in read_json_lines(folder.path / name):
                yield line["episode_index"], line["stats"][self._camera]
        for name in matching(folder.path, "meta/episodes/*/*.parquet"):
            table = read_table(
                folder.file(name), "lerobot", lambda f: f.name.startswith(("episode_index", prefix))
            )
            for row in (row for block in table.to_batches(256) for row in block.to_pylist()):
                yield row["episode_index"], {k.removeprefix(prefix): x for k, x in row.items()}


def _checked(stated: Mapping[str, Any]) -> NDArray[Any] | None:
    """A row for each, if they can be true. Some versions of lerobot gave every deviation as 0."""
    keys = [*MOMENTS, *(QUANTILES if all(stated.get(q) for q in QUANTILES) else ())]
    values = np.array([stated[key] for key in keys], np.float64).reshape(len(keys), -1)
    low, high, mean, deviation = values[:4]
    is_sound = (low <= mean + 1e-6) & (mean <= high + 1e-6) & ((deviation > 0) | (low == high))
    return values.copy() if is_sound.all() else None
