"""The rows of a LeRobot folder's Parquet files: arrays in memory, and images that stay there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.formats.arrow import from_arrow
from garage_batches.formats.columns import is_numbers
from garage_batches.formats.errors import check_interrupt
from garage_batches.formats.lerobot.folder import TASK, FileKey, Folder, open_parquet

_CACHE_BYTES = 128 << 20


class RowGroup(NamedTuple):
    """The least that can be read of a Parquet column."""

    path: Path
    number: int
    rows: int


class Episodes(NamedTuple):
    """R episodes of N rows in all, in the order of their indices and their frames.

    Attributes:
        ids: [R] the index of each.
        lengths: [R] its rows.
        arrays: Every column but the images and the tasks' text, by name.
        places: [N] where each row is among those of the groups.
        tasks: [N] the place of each row's task in `texts`.
        texts: The tasks. There are none if the data set has none.
        images: The names of the columns of images.
        groups: The files' row groups.
    """

    ids: Rows
    lengths: Rows
    arrays: dict[str, Nest]
    places: Rows
    tasks: Rows
    texts: NDArray[np.str_]
    images: list[str]
    groups: list[RowGroup]

    def select(self, runs: slice | NDArray[np.bool_]) -> "Episodes":
        """Some of the episodes."""
        rows: slice | NDArray[np.bool_]
        if isinstance(runs, slice):
            rows = slice(*offsets_of(self.lengths)[[runs.start, runs.stop]])
        else:
            rows = runs.repeat(self.lengths)
        return self._replace(
            ids=self.ids[runs],
            lengths=self.lengths[runs],
            arrays=dict(map_leaves(lambda x: x[rows], self.arrays)),
            places=self.places[rows],
            tasks=self.tasks[rows],
        )

    def times(self, fps: float) -> NDArray[np.float64]:
        """The time of each row in its episode."""
        if is_numbers(stamps := self.arrays.get("timestamp")):
            return np.asarray(stamps, np.float64).ravel()
        return self.step_numbers() / fps

    def step_numbers(self) -> Rows:
        """The place of each row in its episode."""
        return np.arange(len(self.places)) - self._firsts().repeat(self.lengths)

    def task_changes(self) -> bool:
        """Whether any episode has more than one task."""
        return bool((self.tasks != self.tasks[self._firsts()].repeat(self.lengths)).any())

    def task(self, *, by_step: bool) -> NDArray[np.str_]:
        """The text of each row's task, or of each episode's first."""
        return self.texts[self.tasks if by_step else self.tasks[self._firsts()]]

    def _firsts(self) -> Rows:
        return offsets_of(self.lengths)[:-1]


def read_episodes(folder: Folder, findings: list[Finding]) -> Episodes:
    """The episodes that the data files hold, whatever the metadata lists."""
    pa = require("pyarrow", "lerobot")
    tables, ids, groups, images = [], [], [], dict[str, None]()
    shared = pa.schema([])
    for key, path in folder.files("data_path").items():
        check_interrupt()
        with open_parquet(path) as file:
            schema, footer = file.schema_arrow, file.metadata
            images |= dict.fromkeys(field.name for field in schema if _is_image(field, folder))
            names = [name for name in schema.names if name not in images]
            table = file.read(names, use_threads=False).select(names)
            table.validate(full=True)
            sizes = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
            if sum(sizes) != len(table):
                raise StorageError(f"It claims {sum(sizes):,} rows, but holds {len(table):,}.")
            if len(table):
                ids.append(_episode_ids(table, key))
                tables.append(_without_extensions(table, pa))
                # Here, so that the error for a column of another type names its file.
                shared = pa.unify_schemas([shared, tables[-1].schema], promote_options="permissive")
                groups += [RowGroup(path, i, size) for i, size in enumerate(sizes) if size]
    if not tables:
        raise StorageError("It has no data files with rows in them, where data_path says they are.")
    table = pa.concat_tables(tables, promote_options="permissive")
    arrays = {f.name: from_arrow(x, f) for f, x in zip(table.schema, table.columns, strict=True)}
    arrays.pop("__index_level_0__", None)
    episodes = np.concatenate(ids)
    places = _order(episodes, arrays.get("frame_index"), findings)
    if (np.diff(places) != 1).any():
        arrays = dict(map_leaves(lambda x: x[places], arrays))
    tasks, texts = _tasks(folder, arrays, episodes[places], findings)
    indices, lengths = np.unique(episodes, return_counts=True)
    return Episodes(indices, lengths, arrays, places, tasks, texts, list(images), groups)


def _tasks(
    folder: Folder, arrays: dict[str, Nest], episodes: Rows, findings: list[Finding]
) -> tuple[Rows, NDArray[np.str_]]:
    """By `task_index`, or else a column of text, or else what is stated of the episodes."""
    is_text = isinstance(x := arrays.get(TASK), np.ndarray) and (x.dtype.kind, x.ndim) == ("U", 1)
    column = arrays.pop(TASK) if is_text else None
    indices: Any = arrays.get("task_index")
    if is_numbers(indices) and (folder.tasks or column is None):
        keys, rows = np.unique(np.ma.filled(indices, -1).ravel(), return_inverse=True)
        texts = [folder.tasks.get(key) for key in keys.tolist()]
        if None in texts:
            message = f"The tasks lack task_index {keys[texts.index(None)]}, so its text is empty."
            findings.append(Finding("warning", "stale-metadata", message, field=TASK))
        texts = [text or "" for text in texts]
    elif column is not None:
        keys, rows = np.unique(column, return_inverse=True)
        texts = keys.tolist()
    else:
        keys, rows = np.unique(episodes, return_inverse=True)
        stated = (folder.episodes.get(key, {}).get("tasks") for key in keys.tolist())
        texts = [str(x[0]) if isinstance(x, list) and x else None for x in stated]
    distinct, order = np.unique([text or "" for text in texts], return_inverse=True)
    return order[rows], distinct if any(text is not None for text in texts) else distinct[:0]


def _is_image(field: Any, folder: Folder) -> bool:
    """Whether a column is a struct of an image's bytes and path, or is declared a camera's."""
    if (declared := folder.features.get(field.name, {}).get("dtype")) == "video":
        return True
    if str(field.type).startswith("struct"):
        return declared in ("image", None) and field.type.get_field_index("bytes") >= 0
    return declared == "image" and str(field.type).endswith("binary")


def _without_extensions(table: Any, pa: Any) -> Any:
    """Once `datasets` is imported, its arrays of several axes come as a type of its own."""
    for i, field in enumerate(table.schema):
        if isinstance(field.type, pa.BaseExtensionType):
            chunks = [chunk.storage for chunk in table[i].chunks]
            table = table.set_column(i, field.name, pa.chunked_array(chunks))
    return table


def _episode_ids(table: Any, key: FileKey) -> Rows:
    """The episode of each row. A file's name wins, since merging sets often leaves the column."""
    if len(key) == 1:
        return np.full(len(table), key[0], np.int64)
    if "episode_index" not in table.schema.names:
        raise StorageError("It has no column episode_index.")
    ids = from_arrow(table["episode_index"], table.field("episode_index"))
    if not is_numbers(ids) or np.ma.is_masked(ids) or not (abs(ids) < 2**53).all():
        raise StorageError("episode_index must hold one whole number in each row.")
    return np.asarray(ids, np.int64).ravel()


def _order(episodes: Rows, frames: Any, findings: list[Finding]) -> Rows:
    """The rows, by episode. Within one they go by `frame_index`, if that tells them all apart."""
    order = np.argsort(episodes, kind="stable")
    inside = np.diff(episodes[order]) == 0
    if is_numbers(frames):
        frames = np.asarray(frames).ravel()
        by_frame = np.lexsort((frames, episodes))
        if (frames[by_frame[1:]] != frames[by_frame[:-1]])[inside].all():
            if (np.diff(by_frame) != 1)[inside].any():
                message = "An episode's rows are out of order. They are sorted by frame_index."
                findings.append(Finding("warning", "unordered-rows", message, field="frame_index"))
            return by_frame
    if (apart := inside & (np.diff(order) != 1)).any():
        raise StorageError(
            f"episode_index {episodes[order[apart.argmax()]]} is in two places in the data files. "
            "If a file is left over from another version of the data set, remove it."
        )
    return order


class ImageBytes:
    """A column of encoded images. The row groups that it read last stay in memory, undecoded."""

    dtype = np.dtype(object)

    def __init__(self, name: str, groups: Sequence[RowGroup], places: Rows) -> None:
        self._name, self._groups, self._places = name, groups, places
        self._offsets = offsets_of(np.array([group.rows for group in groups]))
        self._held: dict[int, Any] = {}
        self.shape = (len(places),)

    def take(self, rows: slice | Rows, /) -> NDArray[Any]:
        """The bytes of these rows, or None for a row that has none."""
        places = self._places[rows]
        groups = self._offsets.searchsorted(places, "right") - 1
        found = np.empty(places.shape, object)
        for group in np.unique(groups).tolist():
            images, here = self._images(group), groups == group
            found[here] = [
                images[i].as_py() for i in (places[here] - self._offsets[group]).tolist()
            ]
        return found

    def _images(self, group: int) -> Any:
        if (images := self._held.get(group)) is None:
            path, number, _ = self._groups[group]
            with open_parquet(path) as file:
                images = file.read_row_group(number, [self._name], use_threads=False)[self._name]
                images.validate(full=True)
                if str(images.type).startswith("struct"):
                    images = images.flatten()[images.type.get_field_index("bytes")]
            # The dict is replaced and never changed, so threads need no lock.
            held, room = {group: images}, _CACHE_BYTES - images.nbytes
            for other, older in self._held.items():
                if (room := room - older.get_total_buffer_size()) >= 0:
                    held[other] = older
            self._held = held
        return images
