"""The rows of a LeRobot folder's Parquet files: arrays, and images that stay there."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import NO_ROWS, Column, is_mapped
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.nodes import Take
from garage_batches.files.containers.arrow import from_arrow
from garage_batches.files.containers.parquet import open_parquet, prefetch_columns, read_table
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File, with_ends_fetched
from garage_batches.files.paths import files_in
from garage_batches.formats.lerobot.folder import FileKey, Folder
from garage_batches.formats.lerobot.tasks import annotation_texts, read_tasks
from garage_batches.formats.lerobot.texts import LANGUAGE, Texts, as_json
from garage_batches.formats.lerobot.wide import unpacked, wide_type
from garage_batches.tables.columns import is_numbers
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.refusals import lance

_CACHE_BYTES = 128 << 20
# How the names of columns start that must hold numbers of one shape.
_NUMERIC = ("observation", "state", "action", "reward", "next.")


class RowGroup(NamedTuple):
    """The least that can be read of a Parquet column."""

    file: File
    number: int
    rows: int


class Episodes(NamedTuple):
    """R episodes of N rows in all, in the order of their indices and their frames.

    Attributes:
        ids: [R] the index of each.
        lengths: [R] its rows.
        arrays: Every column but the images and the tasks' text, by name.
        places: [N] where each row is among those of the groups.
        tasks: Each row's task, if the data set has any.
        images: The names of the columns of images.
        groups: The files' row groups.
    """

    ids: Rows
    lengths: Rows
    arrays: dict[str, Nest]
    places: Rows
    tasks: Texts | None
    images: list[str]
    groups: list[RowGroup]

    def select(self, runs: slice | NDArray[np.bool_]) -> "Episodes":
        """Some of the episodes."""
        rows: slice | Rows
        if isinstance(runs, slice):
            rows = slice(*offsets_of(self.lengths)[[runs.start, runs.stop]])
        else:
            rows = np.flatnonzero(runs.repeat(self.lengths))
        return self._replace(
            ids=self.ids[runs],
            lengths=self.lengths[runs],
            arrays=_rows_of(self.arrays, rows),
            places=self.places[rows],
            tasks=self.tasks and self.tasks[rows],
        )

    def times(self, fps: float) -> NDArray[np.float64]:
        """The time of each row in its episode."""
        if is_numbers(stamps := self.arrays.get("timestamp")):
            return np.asarray(stamps, np.float64).ravel()
        return self.step_numbers() / fps

    def step_numbers(self) -> Rows:
        """The place of each row in its episode."""
        return np.arange(len(self.places)) - self.firsts().repeat(self.lengths)

    def counter(self) -> NDArray[Any] | None:
        """The recorder's own count of each episode's rows, which shows where some are missing."""
        for name in ("frame_index", "index"):
            if is_numbers(x := self.arrays.get(name)) and not np.ma.is_masked(x):
                steps = np.asarray(x).ravel()
                counted = steps - steps[self.firsts()].repeat(self.lengths)
                if counted.any():  # or the column only fills a place
                    return steps if name == "frame_index" else counted
        return None

    def task_changes(self) -> bool:
        """Whether any episode has more than one task."""
        if self.tasks is None:
            return False
        codes = self.tasks.codes
        return bool((codes != codes[self.firsts()].repeat(self.lengths)).any())

    def task(self, *, by_step: bool) -> Nest:
        """The text of each row's task, or of each episode's first."""
        assert self.tasks is not None
        return self.tasks if by_step else self.tasks.take(self.firsts())

    def firsts(self) -> Rows:
        """The first row of each episode."""
        return offsets_of(self.lengths)[:-1]


def _rows_of(arrays: dict[str, Nest], rows: slice | Rows) -> dict[str, Nest]:
    return dict(map_leaves(lambda x: Take(x, rows) if is_mapped(x) else x[rows], arrays))


class _DataFile(NamedTuple):
    """A file's columns but its images, the episode of each row, and where its images are.

    Those that are `wide` are unread, and nulls hold their places in the table.
    """

    path: Path
    table: Any
    episodes: Rows
    images: list[str]
    groups: list[RowGroup]
    wide: dict[str, Any]


def read_episodes(
    folder: Folder, only: Collection[int] | None, findings: list[Finding]
) -> Episodes:
    """The episodes that the data files hold, whatever the metadata lists, or `only` some."""
    pa = require("pyarrow", "lerobot")
    files = _data_files(folder, findings) if only is None else _files_with(folder, only)
    if committed := folder.leave_out_commits():
        files = [file for file in files if file.episodes.min(initial=committed) < committed]
    shared = pa.schema([])
    if not files:
        message = f"It has no data files with rows in them, at {folder.looked_in('data_path')}."
        raise StorageError(lance(folder.path) or message)
    wide = dict(_wide_columns(folder, files))
    files = [_with_columns(file, file.wide.keys() - wide.keys()) for file in files]
    for file in files:
        with as_storage_error(file.path):  # so that a column of another type names its file
            shared = pa.unify_schemas([shared, file.table.schema], promote_options="permissive")
    table = pa.concat_tables([file.table for file in files], promote_options="permissive")
    arrays = dict(_arrays(table, wide, pa))
    episodes = np.concatenate([file.episodes for file in files])
    places = _order(episodes, arrays.get("frame_index"), files, findings)
    if (np.diff(places) != 1).any():
        arrays = _rows_of(arrays, places)
    tasks = read_tasks(folder, arrays, episodes[places], findings)
    arrays |= annotation_texts(folder, arrays)
    images = list(dict.fromkeys(name for file in files for name in file.images))
    groups = [group for file in files for group in file.groups]
    found = Episodes(
        *np.unique(episodes, return_counts=True), arrays, places, tasks, images, groups
    )
    return found if only is None else found.select(np.isin(found.ids, list(only)))


def _wide_columns(folder: Folder, files: list[_DataFile]) -> Iterator[tuple[str, Column]]:
    """Those that every file has as they are stated."""
    sources, rows = [x.groups[0].file for x in files if x.groups], sum(len(x.table) for x in files)
    for name in files[0].wide if rows else ():
        stated = wide_type(folder, name) if all(name in file.wide for file in files) else None
        if stated and (column := unpacked(name, stated, sources, rows)):
            yield name, column


def _with_columns(file: _DataFile, names: Collection[str]) -> _DataFile:
    """A file with some of its wide columns read after all."""
    table = file.table
    if names and file.groups:
        read = read_table(file.groups[0].file, "lerobot", lambda field: field.name in names)
        read = _plain(read, require("pyarrow", "lerobot"))
        with as_storage_error(file.path):
            for field, column in zip(read.schema, read.columns, strict=True):
                table = table.set_column(table.schema.get_field_index(field.name), field, column)
    return file._replace(table=table)


def _files_with(folder: Folder, episodes: Collection[int]) -> list[_DataFile]:
    """The files in which the metadata places these episodes."""
    return list(_opened(folder, folder.files("data_path"), folder.data_keys(episodes)).values())


def _opened(
    folder: Folder, paths: dict[FileKey, Path], keys: Collection[FileKey]
) -> dict[FileKey, _DataFile]:
    key_of = {path: key for key, path in paths.items() if key in keys}
    return {key_of[x]: _data_file(folder, key_of[x], x) for x in with_ends_fetched(key_of)}


def _data_files(folder: Folder, findings: list[Finding]) -> list[_DataFile]:
    """The files that have rows, less those of another schema that the metadata does not count."""
    paths, counted = folder.files("data_path"), folder.data_keys(folder.episodes)
    if counted.isdisjoint(paths):
        counted = set(paths)
    files = _opened(folder, paths, counted)
    schemas = [dict(_types(file)) for file in files.values()]
    lacking = folder.episodes.keys() - {e for f in files.values() for e in np.unique(f.episodes)}
    for key in paths.keys() - counted:
        with contextlib.suppress(StorageError):
            file = _data_file(folder, key, paths[key])
            if dict(_types(file)) in schemas or not lacking.isdisjoint(np.unique(file.episodes)):
                files[key] = file
    chunks = {path.parent for path in paths.values()}
    beside = {path for chunk in chunks for path in files_in(chunk, ".parquet")}
    if beside := beside - {file.path for file in files.values()}:  # some may be just recorded
        beside -= {path for key, path in folder.files("data_path").items() if key not in paths}
    if strays := sorted(beside):
        names = ", ".join(str(path.relative_to(folder.path)) for path in strays[:5])
        message = (
            f"{len(strays):,} Parquet files are not counted by the metadata and are not of this "
            f"data set's layout, so they are not read: {names}{' and others' * (len(strays) > 5)}."
        )
        findings.append(Finding("warning", "stray-files", message))
    return [files[key] for key in sorted(files) if len(files[key].table)]


def _types(file: _DataFile) -> Iterator[tuple[str, Any]]:
    return ((x.name, file.wide.get(x.name, x.type)) for x in file.table.schema)


def _data_file(folder: Folder, key: FileKey, path: Path) -> _DataFile:
    pa = require("pyarrow", "lerobot")
    check_interrupt()
    with open_parquet(file := File(path), "lerobot") as opened:
        schema = opened.schema_arrow
        images = [field.name for field in schema if _is_image(field, folder)]
        names = [name for name in schema.names if name not in (*images, "__index_level_0__")]
        kinds = {x.name: getattr(x.type, "storage_type", x.type) for x in schema if x.name in names}
        wide = {n: x for n, x in kinds.items() if x.num_fields and wide_type(folder, n)}
        narrow = [name for name in names if name not in wide]
        prefetch_columns(file, opened.metadata, narrow)
        table = opened.read(narrow, use_threads=False).select(narrow)
        table.validate(full=True)
        for name in wide:
            table = table.add_column(names.index(name), name, pa.nulls(len(table)))
        groups = row_groups(file, opened)
        if (rows := sum(group.rows for group in groups)) != len(table):
            raise StorageError(f"It claims {rows:,} rows, but holds {len(table):,}.")
        episodes = _episode_ids(table, key) if rows else NO_ROWS
        return _DataFile(path, _plain(table, pa) if rows else table, episodes, images, groups, wide)


def row_groups(file: File, opened: Any) -> list[RowGroup]:
    """Those of an open Parquet file that have rows."""
    sizes = (opened.metadata.row_group(i).num_rows for i in range(opened.num_row_groups))
    return [RowGroup(file, i, size) for i, size in enumerate(sizes) if size]


def _arrays(table: Any, wide: dict[str, Column], pa: Any) -> Iterator[tuple[str, Nest]]:
    """Each column. An info whose rows differ in size becomes JSON, and null text gets a mark."""
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.name in wide:
            yield field.name, wide[field.name]
            continue
        if field.type == pa.dictionary(pa.int32(), pa.string()):
            yield field.name, Texts.from_arrow(column)
            if column.null_count and f"_{field.name}" not in table.schema.names:
                yield f"_{field.name}", column.is_valid().to_numpy()
            continue
        x = from_arrow(column, field)
        if (
            isinstance(x, np.ndarray)
            and x.dtype.kind == "O"
            and not field.name.startswith(_NUMERIC)
        ):
            with contextlib.suppress(TypeError):  # bytes have no JSON
                x = Texts.from_arrow(pa.chunked_array([as_json(column)]))
        yield field.name, x


def _is_image(field: Any, folder: Folder) -> bool:
    """Whether a column is a struct of an image's bytes and path, or is declared a camera's."""
    if (declared := folder.features.get(field.name, {}).get("dtype")) == "video":
        return True
    if str(field.type).startswith("struct"):
        return declared in ("image", None) and field.type.get_field_index("bytes") >= 0
    return declared == "image" and str(field.type).endswith("binary")


def _plain(table: Any, pa: Any) -> Any:
    """The table with its text as dictionaries, and with types that every file can share."""
    for i, field in enumerate(table.schema):
        if field.name in LANGUAGE and hasattr(field.type, "value_type"):
            table = table.set_column(i, field.name, as_json(table[i]))
        elif field.type in (pa.string(), pa.large_string()):
            table = table.set_column(i, field.name, table[i].cast(pa.string()).dictionary_encode())
        elif isinstance(field.type, pa.BaseExtensionType):
            # Once `datasets` is imported, its arrays of several axes come as a type of its own.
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


def _order(episodes: Rows, frames: Any, files: list[_DataFile], findings: list[Finding]) -> Rows:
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
        episode = episodes[order[apart.argmax()]]
        names = " and ".join(file.path.name for file in files if episode in file.episodes)
        raise StorageError(
            f"episode_index {episode} is in two places in the data files, in {names:.200}. "
            "If a file is left over from another version of the data set, remove it."
        )
    return order


class ImageBytes(Column):
    """A column of encoded images. The row groups that it read last stay in memory, undecoded.

    A pass, which reads on from where it stopped, lets go of those that it has left behind.
    """

    dtype = np.dtype(object)

    def __init__(self, name: str, groups: Sequence[RowGroup], places: Rows) -> None:
        self._name, self._groups, self._places = name, groups, places
        self._offsets = offsets_of(np.array([group.rows for group in groups]))
        self._held: dict[int, Any] = {}
        self._last_groups: list[int] = []
        self.shape = (len(places),)
        self.remote = any(group.file.is_remote for group in groups[:1])
        self._footers: dict[File, Any] = {}

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch the row groups of these rows."""
        groups = self._offsets.searchsorted(self._places[rows], "right") - 1
        for group in set(groups.tolist()) - self._held.keys():
            file, number, _ = self._groups[group]
            if file not in self._footers:
                with open_parquet(file, "lerobot") as opened:
                    self._footers[file] = opened.metadata
            prefetch_columns(file, self._footers[file], [self._name], [number])

    def gather(self, rows: Rows) -> NDArray[Any]:
        """The bytes of these rows, or None for a row that has none."""
        if self.remote:
            self.prefetch(rows)
        places = self._places[rows]
        groups = self._offsets.searchsorted(places, "right") - 1
        found = np.empty(places.shape, object)
        last, wanted = self._last_groups, np.unique(groups).tolist()
        self._last_groups = last if {*last} >= {*wanted} else wanted
        if last and last[-1] <= wanted[0] and not self._held.keys() >= {*wanted}:
            behind = {*last} - {*wanted}
            self._held = {group: x for group, x in self._held.items() if group not in behind}
        for group in wanted:
            images, here = self._images(group), groups == group
            found[here] = [
                images[i].as_py() for i in (places[here] - self._offsets[group]).tolist()
            ]
        return found

    def _images(self, group: int) -> Any:
        file, number, _ = self._groups[group]
        file.check()
        if (images := self._held.get(group)) is None:
            with open_parquet(file, "lerobot") as opened:
                images = opened.read_row_group(number, [self._name], use_threads=False)[self._name]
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
