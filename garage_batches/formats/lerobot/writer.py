"""Writing a LeRobot v3.0 folder, an episode at a time."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import take
from garage_batches.core.columns import row_bytes
from garage_batches.core.errors import KeyPath, StorageError, require
from garage_batches.core.nest import EMPTY, Nest, member
from garage_batches.core.run_index import RunIndex
from garage_batches.core.table import Table, missing_finals
from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.arrow import to_arrow
from garage_batches.formats.lerobot import series
from garage_batches.formats.lerobot.endings import flag_column, restored
from garage_batches.formats.lerobot.features import array_feature, camera_feature, stored_shape
from garage_batches.formats.lerobot.folder import (
    INFO,
    MODALITY,
    TASK,
    TASKS,
    TEMPLATES,
    end_of_splits,
)
from garage_batches.formats.lerobot.frames import Camera, Frames
from garage_batches.formats.lerobot.layout import Layout, Places, may_be_camera
from garage_batches.formats.lerobot.own import (
    OWN_LAYOUT,
    OWN_RUNS,
    OWN_STEPS,
    VERSION,
    default_task,
    fingerprints,
)
from garage_batches.formats.lerobot.statistics import Statistics, total
from garage_batches.formats.lerobot.tasks import TEXT, TaskTable, changes_in
from garage_batches.formats.lerobot.texts import LANGUAGE, TIMED, language_column, shifted
from garage_batches.store.spec_json import spec_to_json
from garage_batches.tables.columns import is_numbers
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.export import Export

_MIN_FPS, _MAX_FPS = 0.01, 1000
_EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_IMAGE_BYTES, _FINAL_BYTES = 1 << 24, 1 << 21
_COUNTED = ("total_episodes", "total_frames", "total_tasks", "splits")

_Arrays = dict[str, NDArray[Any]]
S = TypeVar("S", bound=series.Series)


def write_lerobot(export: Export) -> None:
    """Every value is exact, unless `compression` asks for lossy cameras."""
    with contextlib.ExitStack() as stack:
        writer = Writer(export, stack)
        if not export.source.rows["run"]:
            raise StorageError(
                "There are no runs to write, and lerobot cannot load an empty data set."
            )
        cameras = writer.begin(export.source.table())
        for table in export.tables(cameras):
            writer.add(table)
        writer.finish()


def rate_of(metadata: Mapping[str, Any]) -> Fraction:
    """The steps a second."""
    fps = metadata.get("fps")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not _MIN_FPS <= fps <= _MAX_FPS:
        raise ValueError(
            f"LeRobot needs the steps a second, from {_MIN_FPS} to {_MAX_FPS}, but fps is "
            f'{fps!r:.40}. Give them in the metadata, such as {{"fps": 30}}.'
        )
    return Fraction(fps).limit_denominator(1001)


class Start(NamedTuple):
    """What a folder has already, which the new files follow on from.

    Attributes:
        episodes: Their number.
        rows: Likewise.
        files: The number of the next file of "data", "episodes", "own" and each camera.
        tasks: The table of tasks.
        statistics: As in stats.json, or those of an earlier `Writer`, which are added to.
        info: As in info.json. Its features, and what else is not a total, stay as they are.
    """

    episodes: int = 0
    rows: int = 0
    files: Mapping[str, int] = EMPTY
    tasks: Sequence[str] = ()
    statistics: Mapping[str, Any] = EMPTY
    info: Mapping[str, Any] = EMPTY


class Writer:
    """The open files of a data set, and what its metadata will say. `stack` closes them.

    Attributes:
        statistics: Those of each feature so far.
    """

    def __init__(
        self, export: Export, stack: contextlib.ExitStack, start: Start | None = None
    ) -> None:
        self._rate, self._pa = rate_of(export.metadata), require("pyarrow", "lerobot")
        fps = export.metadata["fps"]
        self._fps = int(fps) if fps == int(fps) else fps  # lerobot cannot record at 30.0
        self._export, self._start = export, (start := start or Start())
        self._stack = stack.enter_context(contextlib.ExitStack())
        self._data = self._series(series.Tables, TEMPLATES["data_path"], "data")
        self._episodes = self._series(series.Records, _EPISODES, "episodes")
        self._runs = self._series(series.Tables, OWN_RUNS, "own")
        self._steps = self._series(series.Tables, OWN_STEPS, "own")
        self._cameras: dict[str, Camera] = {}
        self.statistics: dict[str, Statistics] = {}
        self._features: dict[str, dict[str, Any]] = {}
        # Another format's metadata may have entries of the same names.
        self._source = export.metadata if "codebase_version" in export.metadata else {}
        tasks: Any = start.tasks or self._source.get("tasks")
        is_table = isinstance(tasks, list | tuple) and all(isinstance(x, str) for x in tasks)
        self._tasks = TaskTable(tasks if is_table else [])
        self._num_episodes, self._num_rows = start.episodes, start.rows
        self._has_sources_episodes = True

    def _series(self, kind: type[S], template: str, name: str) -> S:
        return kind(self._export.path, template, self._start.files.get(name, 0), self._stack)

    def begin(self, table: Table) -> list[KeyPath]:
        """Choose the layout by a table's first run, and return the paths of its cameras."""
        self._layout = layout = Layout(table, self._export, fixed=bool(self._start.info))
        self._fingerprinted = [
            name
            for name, (field, _) in layout.steps.items()
            if field in ("observations", "actions") and name not in layout.cameras
        ]
        whole = self._export.source.table()
        times = whole.steps["env_infos"].get("timestamp")
        is_timed = TIMED in layout.steps.keys() - layout.private and is_numbers(times)
        self._shifts_language = is_timed and take(times, whole.index.firsts).any()
        for name in filter(layout.cameras.__contains__, layout.steps):
            template = TEMPLATES["video_path"].replace("{video_key}", name)
            compression = self._export.compression if name in layout.colour else None
            videos = self._series(series.Videos, template, name)
            self._cameras[name] = Camera(
                videos, self._rate, compression, layout.channels_first[name]
            )
        return [layout.steps[name][1] for name in self._cameras]

    def add(self, table: Table) -> None:
        """Append one run or more. Frames are read a few at a time, or copied as they are stored."""
        if "_layout" not in vars(self):
            self.begin(table)
        layout, index = self._layout, table.index
        fields = self._export.fields(table, may_be_camera)
        steps, runs = self._arrays(fields, layout.steps), self._arrays(fields, layout.runs)
        tasks = self._task_texts(fields, steps.pop(TASK, None), runs.pop(TASK, None))
        private = {name: steps.pop(name) for name in [*steps] if name in layout.private}
        kept = self._table(private)
        if self._shifts_language:  # our reader gives the source's times, so also its messages
            kept = kept.append_column(TIMED, self._pa.array(steps[TIMED].tolist()))
            starts = np.ravel(fields["env_infos"]["timestamp"])[index.offsets[:-1]]
            steps[TIMED] = shifted(steps[TIMED], starts.repeat(index.lengths))
        self._steps.write(kept)
        steps |= self._flags(index, fields["env_infos"])
        steps |= self._counters(index, fields["env_infos"], tasks)
        for name in layout.annotations:
            numbers = self._tasks.numbers(steps.pop(name + TEXT), steps[name])
            steps[name] = numbers.astype(np.result_type(steps[name], np.int32))
        digests = np.array(fingerprints(index.lengths, map(steps.get, self._fingerprinted)))
        missing = missing_finals(fields["episode_infos_by_episode"])
        self._write_runs(runs | {"lengths": fields["lengths"], "fingerprint": digests}, missing)
        self._data.turn(series.DATA_MB)
        records = self._records(index, tasks) | self._write_frames(steps, index)
        if "image" not in map(layout.cameras.get, steps):
            self._data.write(self._table(steps))
        for name, x in steps.items():
            if x.dtype.kind != "U" and name not in self._cameras:
                rows = x.reshape(len(x), *stored_shape(x))
                found = self._statistics_of(name).add(rows, index.lengths)
                records |= {f"stats/{name}/{key}": x for key, x in found.items()}
        self._episodes.add(records, self._data.place)
        self._features = self._features or {n: self._feature(n, x) for n, x in steps.items()}
        self._num_episodes += len(index)
        self._num_rows += index.num_steps

    def _arrays(self, fields: Mapping[str, Nest], places: Places) -> dict[str, Any]:
        """Arrays by name, and a column for each camera."""
        found = {name: member(fields[field], path) for name, (field, path) in places.items()}
        cameras = self._layout.cameras
        return {n: x if n in cameras else take(x, slice(None)) for n, x in found.items()}

    def _write_runs(self, runs: Mapping[str, Any], missing: Any) -> None:
        """A few at a time. A final frame that is missing reads as the last, and is not stored."""
        cameras, count = runs.keys() & self._layout.cameras, len(runs["lengths"])
        size = _FINAL_BYTES // max(sum(row_bytes(runs[name]) for name in cameras), 1) + 1

        def final(name: str, run: int) -> bytes | None:
            if missing is not None and missing[run]:
                return None
            frames = Frames(runs[name], np.array([run]), self._layout.channels_first[name])
            return frames.image_files()[0][0]

        for first in range(0, count, size):
            rows = range(first, min(first + size, count))
            block = {
                name: [final(name, run) for run in rows]
                if name in cameras
                else x[first : rows.stop]
                for name, x in runs.items()
            }
            self._runs.write(self._table(block))

    def _task_texts(
        self, fields: Mapping[str, Nest], of_steps: Any, of_runs: Any
    ) -> NDArray[np.str_]:
        """Each row's own task, or else its episode's, or else that of the metadata."""
        if of_runs is None:
            of_runs = fields["episode_infos_by_episode"].get(TASK)
        if getattr(of_runs, "ndim", 0) != 1 or of_runs.dtype.kind != "U":
            of_runs = np.full(len(fields["lengths"]), default_task(self._export.metadata))
        texts: NDArray[np.str_] = of_runs.repeat(fields["lengths"].astype(np.int64))
        if of_steps is None:
            return texts
        return np.where(np.ravel(fields["env_infos"].get(f"_{TASK}", True)), of_steps, texts)

    def _flags(self, index: RunIndex, infos: Mapping[str, Nest]) -> _Arrays:
        lengths, endings = index.lengths, index.endings
        flags = {name: flag_column(name, lengths, endings) for name in self._layout.flags}
        for name in flags.keys() & self._layout.stated:
            source = infos.get(name)
            if isinstance(source, np.ndarray) and source.dtype.kind == "b":
                flags[name] = restored(name, np.ravel(source), lengths, endings)
        return flags

    def _counters(
        self, index: RunIndex, infos: Mapping[str, Nest], tasks: NDArray[np.str_]
    ) -> _Arrays:
        steps = np.arange(index.num_steps) - index.offsets[:-1].repeat(index.lengths)
        episodes = self._num_episodes + np.arange(len(index)).repeat(index.lengths)
        self._has_sources_episodes &= np.array_equal(infos.get("episode_index", ()), episodes)
        # Annotations that keep their numbers need the tasks to keep theirs.
        former = infos.get("task_index") if self._layout.annotations else None
        return {
            "timestamp": (steps / float(self._rate)).astype(np.float32),
            "frame_index": steps,
            "episode_index": episodes,
            "index": self._num_rows + np.arange(index.num_steps),
            "task_index": self._tasks.numbers(tasks, former),
        }

    def _table(self, arrays: Mapping[str, Any]) -> Any:
        cameras = self._layout.cameras
        stored = {name: x for name, x in arrays.items() if cameras.get(name) != "video"}
        return self._pa.table({name: self._column(name, x) for name, x in stored.items()})

    def _column(self, name: str, x: Any) -> Any:
        pa = self._pa
        if name in self._layout.cameras:
            images = [{"bytes": file} for file in x]
            return pa.array(images, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
        if name in LANGUAGE:
            return language_column(name, x)
        if not x.size:  # the layout has the shape
            return to_arrow(name, x)[1]
        flat, shape = x.reshape(-1), stored_shape(x)
        column = pa.array(flat.tolist() if x.dtype.kind == "U" else flat)
        for size in reversed(shape if shape != (1,) else ()):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        return column

    def _records(self, index: RunIndex, tasks: NDArray[np.str_]) -> dict[str, Any]:
        """The first columns of meta/episodes."""
        changes = np.union1d(changes_in(tasks), index.offsets[:-1])
        texts, bounds = tasks[changes].tolist(), changes.searchsorted(index.offsets).tolist()
        return {
            "episode_index": self._num_episodes + np.arange(len(index)),
            "tasks": [[*dict.fromkeys(texts[a:b])] for a, b in itertools.pairwise(bounds)],
            "length": index.lengths,
            "dataset_from_index": self._num_rows + index.offsets[:-1],
            "dataset_to_index": self._num_rows + index.offsets[1:],
        }

    def _write_frames(self, steps: Mapping[str, Any], index: RunIndex) -> dict[str, Any]:
        """Write the cameras, and return their columns of meta/episodes.

        Images are among the rows, so those are written with them, a few at a time.
        """
        images = [name for name in self._cameras if self._layout.cameras[name] == "image"]
        size = max(_IMAGE_BYTES // max(sum(row_bytes(steps[name]) for name in images), 1), 1)
        arrays = {name: x for name, x in steps.items() if name not in self._cameras}
        for start, stop in itertools.pairwise(index.offsets.tolist() if self._cameras else ()):
            check_interrupt()
            for first in range(start, stop, size) if images else ():
                rows = slice(first, min(first + size, stop))
                block = {n: self._cameras[n].images(steps[n], rows) for n in images}
                block |= {name: x[rows] for name, x in arrays.items()}
                self._data.write(self._table({n: block[n] for n in steps if n in block}))
            for name, camera in self._cameras.items():
                (camera.end_images if name in images else camera.video)(steps[name], start, stop)
        records: dict[str, Any] = {}
        for name, camera in self._cameras.items():
            places, found = camera.records()
            self._statistics_of(name).merge(total(found))
            records |= {f"videos/{name}/{key}": x for key, x in places.items()}
            records |= {f"stats/{name}/{key}": x for key, x in found.items()}
        return records

    def _statistics_of(self, name: str) -> Statistics:
        if self._start.rows and name not in self._start.statistics:
            return Statistics(name)  # which are not kept, as they would pass for the whole folder's
        if name not in self.statistics:
            statistics = self._start.statistics.get(name) or Statistics(name)
            if not isinstance(statistics, Statistics):
                before, statistics = statistics, Statistics(name)
                statistics.merge(before)
            self.statistics[name] = statistics
        return self.statistics[name]

    def _feature(self, name: str, x: Any) -> dict[str, Any]:
        stated, fps = self._layout.stated.get(name, {}), self._fps
        if camera := self._cameras.get(name):
            shape = Frames(x, np.arange(1), self._layout.channels_first[name]).shape
            return camera_feature(shape, stated, camera.encoding, fps)
        return array_feature(name, x, stated, fps)

    def finish(self) -> None:
        """Close the files, and write what is known only at the end. The last is info.json."""
        self._episodes.flush()
        self._stack.close()
        metadata, source, tasks = self._export.metadata, self._source, self._tasks.texts()
        self._write_tasks(tasks)
        has_video = "video" in self._layout.cameras.values()
        info = {
            "codebase_version": "v3.0",
            "robot_type": metadata.get("robot_type"),
            "total_episodes": self._num_episodes,
            "total_frames": self._num_rows,
            "total_tasks": len(tasks),
            "chunks_size": series.FILES_IN_CHUNK,
            "data_files_size_in_mb": series.DATA_MB,
            "video_files_size_in_mb": series.VIDEO_MB,
            "fps": self._fps,
            "splits": self._splits(),
            "data_path": TEMPLATES["data_path"],
            "video_path": TEMPLATES["video_path"] if has_video else None,
            "features": self._features,
        }
        info |= {"tools": source["tools"]} if "tools" in source else {}
        replaced = (*info, "tasks", "modality") if source else ("fps", "robot_type")
        info |= {key: x for key, x in self._start.info.items() if key not in _COUNTED}
        statistics = {
            name: {key: x.tolist() for key, x in found.summary().items()}
            for name, found in self.statistics.items()
        }
        files: dict[str, Any] = {"meta/stats.json": statistics}
        if isinstance(source.get("modality"), dict) and self._keeps_shapes():
            files[MODALITY] = source["modality"]
        files[OWN_LAYOUT] = {
            "version": VERSION,
            "env_spec": spec_to_json(self._export.env_spec),
            "fields": self._layout.fields,
            "cameras": self._layout.channels_first,
            "fingerprinted": self._fingerprinted,
            "metadata": {key: value for key, value in metadata.items() if key not in replaced},
        }
        for name, value in (files | {INFO: info}).items():
            writing.write_file(self._export.path / name, [json.dumps(value, indent=1).encode()])

    def _write_tasks(self, texts: list[str]) -> None:
        tasks = self._pa.table({"task_index": np.arange(len(texts)), TASK: texts})
        # pandas makes the text its index, where lerobot looks for it.
        text = {"name": TASK, "field_name": TASK, "pandas_type": "unicode", "numpy_type": "object"}
        pandas = {"index_columns": [TASK], "columns": [text | {"metadata": None}]}
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(pandas)})
        with parquet.create(self._export.path / TASKS, tasks.schema, "lerobot") as writer:
            writer.write_table(tasks)

    def _splits(self) -> Any:
        """The source's, if they are still of the same episodes."""
        splits = self._source.get("splits")
        if self._has_sources_episodes and end_of_splits(splits) == self._num_episodes:
            return splits
        return {"train": f"0:{self._num_episodes}"}

    def _keeps_shapes(self) -> bool:
        """Whether the vectors are still those that GR00T's modality.json slices."""
        shapes = {name: x.get("shape") for name, x in self._layout.stated.items()}
        return all(
            shapes.get(name) == self._features[name]["shape"] for name in self._fingerprinted
        )
