"""Writing a LeRobot v3.0 folder, an episode at a time."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import member
from garage_batches.core.schema import contents
from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.arrow import to_arrow
from garage_batches.files.containers.images import encode_image
from garage_batches.files.containers.video import AV1, H264, LOSSLESS
from garage_batches.formats.lerobot import series
from garage_batches.formats.lerobot.endings import flag_column, restored
from garage_batches.formats.lerobot.features import array_feature, camera_feature, stored_shape
from garage_batches.formats.lerobot.folder import INFO, MODALITY, TASK, TASKS, TEMPLATES
from garage_batches.formats.lerobot.layout import Layout, Places
from garage_batches.formats.lerobot.own import (
    OWN_LAYOUT,
    OWN_RUNS,
    OWN_STEPS,
    VERSION,
    default_task,
    fingerprints,
)
from garage_batches.formats.lerobot.statistics import Statistics
from garage_batches.formats.lerobot.tasks import TEXT, TaskTable
from garage_batches.formats.lerobot.texts import LANGUAGE, language_column
from garage_batches.store.spec_json import spec_to_json
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.export import Export

_MIN_FPS, _MAX_FPS = 0.01, 1000
_CODECS = {"h264": H264, "av1": AV1}

_Batch = TrajectoryBatch[Any, Any]
_Arrays = dict[str, NDArray[Any]]


def write_lerobot(export: Export) -> None:
    """Every value is exact, unless `compression` asks for lossy cameras."""
    fps = export.metadata.get("fps")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not _MIN_FPS <= fps <= _MAX_FPS:
        raise ValueError(
            f"LeRobot needs the steps a second, from {_MIN_FPS} to {_MAX_FPS}, but fps is "
            f'{fps!r:.40}. Give them in the metadata, such as {{"fps": 30}}.'
        )
    writer = None
    with contextlib.ExitStack() as stack:
        for batch in filter(len, export.batches()):
            writer = writer or _Writer(export, Layout(batch, export), stack)
            writer.add(batch)
    if writer is None:
        raise StorageError("There are no runs to write, and lerobot cannot load an empty data set.")
    writer.write_metadata()


class _Writer:
    """The open files of a data set, and what its metadata will say."""

    def __init__(self, export: Export, layout: Layout, stack: contextlib.ExitStack) -> None:
        self._pa, root = require("pyarrow", "lerobot"), export.path
        self._export, self._layout = export, layout
        self._rate = Fraction(export.metadata["fps"]).limit_denominator(1001)
        self._codec = _CODECS.get(export.compression, LOSSLESS)
        self._data = series.Tables(root, TEMPLATES["data_path"], stack)
        self._episodes = series.Tables(root, "meta/episodes/chunk-000/file-000.parquet", stack)
        self._runs, self._steps = (series.Tables(root, x, stack) for x in (OWN_RUNS, OWN_STEPS))
        self._videos = defaultdict[str, series.Videos](
            lambda: series.Videos(root, TEMPLATES["video_path"], stack)
        )
        self._statistics = defaultdict[str, Statistics](Statistics)
        self._features: dict[str, dict[str, Any]] = {}
        # Another format's metadata may have entries of the same names.
        self._source = export.metadata if "codebase_version" in export.metadata else {}
        tasks: Any = self._source.get("tasks")
        is_table = isinstance(tasks, list) and all(isinstance(text, str) for text in tasks)
        self._tasks = TaskTable(tasks if is_table else [])
        self._fingerprinted = [
            name
            for name, (field, _) in layout.steps.items()
            if field in ("observations", "actions") and name not in layout.cameras
        ]
        self._num_episodes = self._num_rows = 0
        self._has_sources_episodes = True

    def add(self, batch: _Batch) -> None:
        """Append a batch's runs."""
        layout, lengths, offsets = self._layout, batch.lengths, batch._table.index.offsets
        steps, runs = self._arrays(batch, layout.steps), self._arrays(batch, layout.runs)
        tasks = self._task_texts(batch, steps.pop(TASK, None), runs.pop(TASK, None))
        self._steps.write(self._table({n: steps.pop(n) for n in [*steps] if n in layout.private}))
        steps |= self._flags(batch) | self._counters(batch, tasks)
        for name in layout.annotations:
            numbers = self._tasks.numbers(steps.pop(name + TEXT), steps[name])
            steps[name] = numbers.astype(np.result_type(steps[name], np.int32))
        self._features = self._features or {n: self._feature(n, x) for n, x in steps.items()}
        self._data.write(self._table(steps), series.DATA_MB)
        digests = np.array(fingerprints(lengths, map(steps.get, self._fingerprinted)))
        self._runs.write(self._table(runs | {"lengths": lengths, "fingerprint": digests}))
        episodes = [
            self._episode({name: x[rows] for name, x in steps.items()}, tasks[rows].tolist())
            for rows in map(slice, offsets[:-1], offsets[1:])
        ]
        self._episodes.write(self._pa.Table.from_pylist(episodes))

    def _arrays(self, batch: _Batch, places: Places) -> _Arrays:
        """Arrays by name, with the cameras channel-last."""
        fields = contents(batch)
        arrays = {name: member(fields[field], path) for name, (field, path) in places.items()}
        first = [name for name in arrays if self._layout.channels_first.get(name)]
        return arrays | {name: arrays[name].transpose(0, 2, 3, 1) for name in first}

    def _task_texts(self, batch: _Batch, of_steps: Any, of_runs: Any) -> NDArray[np.str_]:
        """Each row's own task, or else its episode's, or else that of the metadata."""
        if of_runs is None:
            of_runs = batch.episode_infos_by_episode.get(TASK)
        if getattr(of_runs, "ndim", 0) != 1 or of_runs.dtype.kind != "U":
            of_runs = np.full(len(batch), default_task(self._export.metadata))
        texts: NDArray[np.str_] = of_runs.repeat(batch.lengths)
        if of_steps is None:
            return texts
        return np.where(np.ravel(batch.env_infos.get(f"_{TASK}", True)), of_steps, texts)

    def _flags(self, batch: _Batch) -> _Arrays:
        lengths, endings = batch.lengths, batch._table.index.endings
        flags = {name: flag_column(name, lengths, endings) for name in self._layout.flags}
        for name in flags.keys() & self._layout.stated:
            source = batch.env_infos.get(name)
            if isinstance(source, np.ndarray) and source.dtype.kind == "b":
                flags[name] = restored(name, np.ravel(source), lengths, endings)
        return flags

    def _counters(self, batch: _Batch, tasks: NDArray[np.str_]) -> _Arrays:
        offsets, infos = batch._table.index.offsets, batch.env_infos
        steps = np.arange(batch.num_steps) - offsets[:-1].repeat(batch.lengths)
        episodes = self._num_episodes + np.arange(len(batch)).repeat(batch.lengths)
        self._has_sources_episodes &= np.array_equal(infos.get("episode_index", ()), episodes)
        # Annotations that keep their numbers need the tasks to keep theirs.
        former = infos.get("task_index") if self._layout.annotations else None
        return {
            "timestamp": (steps / float(self._rate)).astype(np.float32),
            "frame_index": steps,
            "episode_index": episodes,
            "index": self._num_rows + np.arange(batch.num_steps),
            "task_index": self._tasks.numbers(tasks, former),
        }

    def _table(self, arrays: Mapping[str, NDArray[Any]]) -> Any:
        cameras = self._layout.cameras
        stored = {name: x for name, x in arrays.items() if cameras.get(name) != "video"}
        return self._pa.table({name: self._column(name, x) for name, x in stored.items()})

    def _column(self, name: str, x: NDArray[Any]) -> Any:
        pa = self._pa
        if name in self._layout.cameras:
            jpeg = self._export.compression == "jpeg" and name in self._layout.colour
            images = [{"bytes": encode_image(frame, "lerobot", jpeg=jpeg)} for frame in x]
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

    def _episode(self, steps: Mapping[str, NDArray[Any]], tasks: list[str]) -> dict[str, Any]:
        """Write an episode's frames, and return its row of metadata."""
        check_interrupt()
        cameras = self._layout.cameras
        row: dict[str, Any] = {
            "episode_index": self._num_episodes,
            "tasks": list(dict.fromkeys(tasks)),
            "length": len(tasks),
            **{f"data/{key}": number for key, number in self._data.place.items()},
            "dataset_from_index": self._num_rows,
            "dataset_to_index": self._num_rows + len(tasks),
        }
        for name, x in steps.items():
            if cameras.get(name) == "video":
                where = self._videos[name].write(name, x, self._rate, self._codec)
                row |= {f"videos/{name}/{key}": value for key, value in where.items()}
            if x.dtype.kind != "U":
                rows = x.reshape(len(x), *stored_shape(x))
                # lerobot refuses to merge other statistics than a camera's under such a name.
                if is_pooled := "image" in name and name not in cameras and x.ndim > 2:
                    rows = x.reshape(len(x), -1, 1, 1).astype(np.float32)
                found = self._statistics[name].add(rows, is_camera=is_pooled or name in cameras)
                row |= {f"stats/{name}/{key}": value for key, value in found.items()}
        self._num_episodes, self._num_rows = self._num_episodes + 1, self._num_rows + len(tasks)
        return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _feature(self, name: str, x: NDArray[Any]) -> dict[str, Any]:
        stated, fps = self._layout.stated.get(name, {}), self._export.metadata["fps"]
        if kind := self._layout.cameras.get(name):
            return camera_feature(x, stated, self._codec if kind == "video" else None, fps)
        return array_feature(name, x, stated, fps)

    def write_metadata(self) -> None:
        """Write what is known only at the end."""
        metadata, source, tasks = self._export.metadata, self._source, self._tasks.texts()
        self._write_tasks(tasks)
        info = {
            "codebase_version": "v3.0",
            "robot_type": metadata.get("robot_type"),
            "total_episodes": self._num_episodes,
            "total_frames": self._num_rows,
            "total_tasks": len(tasks),
            "chunks_size": series.FILES_IN_CHUNK,
            "data_files_size_in_mb": series.DATA_MB,
            "video_files_size_in_mb": series.VIDEO_MB,
            "fps": metadata["fps"],
            "splits": self._splits(),
            "data_path": TEMPLATES["data_path"],
            "video_path": TEMPLATES["video_path"] if self._videos else None,
            "features": self._features,
        }
        info |= {"tools": source["tools"]} if "tools" in source else {}
        replaced = (*info, "tasks", "modality") if source else ("fps", "robot_type")
        statistics = {name: found.summary() for name, found in self._statistics.items()}
        files = {"meta/stats.json": statistics, INFO: info}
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
        for name, value in files.items():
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
        stop = max(map(int, re.findall(r":([0-9]{1,18})", str(splits))), default=0)
        if self._has_sources_episodes and stop == self._num_episodes:
            return splits
        return {"train": f"0:{self._num_episodes}"}

    def _keeps_shapes(self) -> bool:
        """Whether the vectors are still those that GR00T's modality.json slices."""
        shapes = {name: x.get("shape") for name, x in self._layout.stated.items()}
        return all(
            shapes.get(name) == self._features[name]["shape"] for name in self._fingerprinted
        )
