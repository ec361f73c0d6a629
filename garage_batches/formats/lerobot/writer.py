"""Writing a LeRobot v3.0 folder, an episode at a time.

Every array with a row for each step becomes a feature. Those with a row for each run, for which
the format has no place, go in `OWN_FOLDER`. Our entry in `INFO` has the spec, and says which array
is which.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.errors import DataWarning, KeyPath, StorageError, place, require, warn
from garage_batches.core.nest import Nest, member
from garage_batches.core.schema import Field, contents, schema
from garage_batches.core.spaces import Leaf
from garage_batches.formats.errors import check_interrupt
from garage_batches.formats.lerobot.folder import (
    COUNTERS,
    DONE,
    INFO,
    OWN_FOLDER,
    OWN_RUNS,
    REWARD,
    TASK,
    TASKS,
    TEMPLATES,
    TRUNCATED,
)
from garage_batches.formats.lerobot.statistics import Statistics
from garage_batches.formats.own_fields import OWN, numbered
from garage_batches.formats.source import Export
from garage_batches.formats.video import Encoder, pixel_format
from garage_batches.store import system
from garage_batches.store.spec_json import spec_to_json

_FILES_IN_CHUNK, _DATA_MB, _VIDEO_MB = 1000, 100, 200
# lerobot looks a frame up by its time in float32, which misses its tolerance after 1,024 seconds.
_VIDEO_SECONDS = 400
_MIN_FPS, _MAX_FPS = 0.01, 1000
_MIN_SIDE, _MAX_AXES = 16, 5

_RESERVED = (*COUNTERS, DONE, TRUNCATED, TASK, "subtask_index")

_Batch = TrajectoryBatch[Any, Any]


def write_lerobot(export: Export) -> None:
    """Cameras become H.264 videos, and all else is exact."""
    fps = export.metadata.get("fps")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not _MIN_FPS <= fps <= _MAX_FPS:
        raise ValueError(
            f"LeRobot needs the steps a second, from {_MIN_FPS} to {_MAX_FPS}, but fps is "
            f'{fps!r:.40}. Give them in the metadata, such as {{"fps": 30}}.'
        )
    writer = None
    with contextlib.ExitStack() as stack:
        for batch in filter(len, export.batches):
            writer = writer or _Writer(export, _Layout(batch), stack)
            writer.add(batch)
    if writer is None:
        raise StorageError("There are no runs to write, and lerobot cannot load an empty data set.")
    writer.write_metadata()
    for message in writer.layout.losses:
        warn(f"{export.destination}: {message}", DataWarning)


class _Layout:
    """The name under which each array of a batch is written.

    Attributes:
        fields: By field, a nest of [name, row shape].
        steps: By name, the field and the path of each array with a row for each step.
        runs: The same for the arrays with a row for each run.
        cameras: For the names of those that become videos, whether the channels come first.
        losses: What `read` will not give back.
    """

    def __init__(self, batch: _Batch) -> None:
        self.steps: dict[str, tuple[str, KeyPath]] = {}
        self.runs: dict[str, tuple[str, KeyPath]] = {}
        self.cameras: dict[str, bool] = {}
        self.losses: list[str] = []
        self._env_spec, self._has_task, arrays = batch.env_spec, False, contents(batch)
        self.fields = {
            field.argument: self._names(field, (), arrays[field.name])
            for field in schema(TrajectoryBatch)
            if field.name != "lengths" and arrays[field.name] is not None
        }
        if videos := [place(*at) for name, at in self.steps.items() if name in self.cameras]:
            self.losses.append(
                f"{', '.join(videos)} became video, so the pixels are close but not exact. "
                "save() keeps them exactly."
            )

    def _names(self, field: Field, path: KeyPath, nest: Nest) -> Nest:
        if isinstance(nest, dict | tuple):
            keys = nest if isinstance(nest, dict) else range(len(nest))
            spelled = zip(keys, numbered(nest), strict=True)
            names = {text: self._names(field, (*path, key), nest[key]) for key, text in spelled}
            return {text: sub for text, sub in names.items() if sub is not None}
        shape, is_text = nest.shape[1:], nest.dtype.kind == "U"
        if 0 in shape or (is_text and shape and field.axis == "step"):
            problem = f"{place(field.argument, path)} has rows of {nest.dtype}{list(shape)}"
            if field.holds != "infos":
                raise StorageError(f"{problem}, which lerobot cannot load.")
            self.losses.append(f"{problem}, which lerobot cannot load. It is left out.")
            return None
        is_task = field.argument in ("env_infos", "episode_infos") and path == (TASK,)
        is_task = is_task and is_text and not shape and not self._has_task
        self._has_task |= is_task
        is_camera = field.holds == "observation" and _is_camera(
            member(field.specs(self._env_spec), path), nest
        )
        name = TASK if is_task else _name(field, path, is_camera)
        while not is_task and (name in self.steps or name in self.runs):
            name += "_"
        (self.steps if field.axis == "step" else self.runs)[name] = field.name, path
        if is_camera:
            self.cameras[name] = shape[2] != 3
        return [name, list(shape)]


def _is_camera(leaf: Leaf, x: NDArray[Any]) -> bool:
    """With narrower bounds, or only a few pixels, the values are unlikely to be colours."""
    is_bytes = x.dtype == np.uint8 and (leaf.floor, leaf.ceiling) == (0, 255)
    sizes = sorted(leaf.shape)
    is_rgb = len(sizes) == 3 and sizes[0] == 3 and 3 in leaf.shape[::2]
    return leaf.kind == "Box" and is_bytes and is_rgb and sizes[1] >= _MIN_SIDE


def _name(field: Field, path: KeyPath, is_camera: bool) -> str:
    """lerobot's usual name for an array. It is safe as the name of a folder."""
    keys = [re.sub(r"[^\w.-]", "_", str(key)) for key in path]
    if field.name == "observations":
        keys.insert(0, "observation")
        keys += [] if path else ["image" if is_camera else "state"]
    elif field.name == "env_infos":
        # lerobot's policies take whatever starts like an observation or an action for one.
        if keys[0].startswith(("observation", "action")) or ".".join(keys) in ("", *_RESERVED):
            keys.insert(0, "info")
    else:
        keys.insert(0, {"actions": "action", "rewards": REWARD}.get(field.name, field.argument))
    return ".".join(keys).encode()[:200].decode(errors="ignore")


class _Series:
    """The numbered files of one template. An episode is never split between two."""

    def __init__(self, root: Path, template: str, stack: contextlib.ExitStack) -> None:
        self._root, self._template, self._number = root, template, -1
        self._file: Any = None
        self.path = root
        stack.callback(self._close)

    @property
    def place(self) -> dict[str, int]:
        chunk, file = divmod(self._number, _FILES_IN_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _is_over(self, megabytes: int) -> bool:
        return self.path.exists() and self.path.stat().st_size > megabytes << 20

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


class _Tables(_Series):
    def write(self, table: Any, megabytes: int = 1 << 40) -> None:
        """Append rows, in a new file if this one has passed a size."""
        if self._file is None or self._is_over(megabytes):
            pq = require("pyarrow.parquet", "lerobot")
            self._file = pq.ParquetWriter(self._next_path(), table.schema, write_page_checksum=True)
        self._file.write_table(table)


class _Videos(_Series):
    def write(self, name: str, frames: NDArray[Any], rate: Fraction) -> dict[str, float]:
        """Append an episode's frames, and return where they are."""
        is_full = self._file and self._file.count + len(frames) > _VIDEO_SECONDS * rate
        if self._file is None or is_full or self._is_over(_VIDEO_MB):
            self._file = Encoder(self._next_path(video_key=name), frames.shape[1:3], rate)
        start = self._file.count
        self._file.add(frames)
        span = {"from_timestamp": start / rate, "to_timestamp": self._file.count / rate}
        return self.place | {key: float(time) for key, time in span.items()}


class _Writer:
    """The open files of a data set, and what its metadata will say."""

    def __init__(self, export: Export, layout: _Layout, stack: contextlib.ExitStack) -> None:
        self._pa, root = require("pyarrow", "lerobot"), export.path
        self._export, self.layout, self._stack = export, layout, stack
        self._rate = Fraction(export.metadata["fps"]).limit_denominator(1001)
        self._data = _Tables(root, TEMPLATES["data_path"], stack)
        self._episodes = _Tables(root, "meta/episodes/chunk-000/file-000.parquet", stack)
        self._runs = _Tables(root, OWN_RUNS, stack)
        self._videos = defaultdict[str, _Videos](
            lambda: _Videos(root, TEMPLATES["video_path"], stack)
        )
        self._finals: dict[str, Encoder] = {}
        self._statistics = defaultdict[str, Statistics](Statistics)
        self._features: dict[str, dict[str, Any]] = {}
        self._tasks: dict[str, int] = {}
        self._num_episodes = self._num_rows = 0

    def add(self, batch: _Batch) -> None:
        """Append a batch's runs."""
        steps, runs = (self._arrays(batch, at) for at in (self.layout.steps, self.layout.runs))
        offsets, task = batch._table.index.offsets, self._export.metadata.get(TASK)
        of_runs = runs.pop(TASK, np.full(len(batch), task if isinstance(task, str) else ""))
        tasks = steps.pop(TASK, of_runs.repeat(batch.lengths)).tolist()
        numbers = np.arange(batch.num_steps) - offsets[:-1].repeat(batch.lengths)
        steps |= {
            DONE: batch.terminals | batch.timeouts,
            TRUNCATED: batch.timeouts,
            "timestamp": (numbers / float(self._rate)).astype(np.float32),
            "frame_index": numbers,
            "episode_index": self._num_episodes + np.arange(len(batch)).repeat(batch.lengths),
            "index": self._num_rows + np.arange(batch.num_steps),
            "task_index": np.array([self._tasks.setdefault(t, len(self._tasks)) for t in tasks]),
        }
        self._features = self._features or {n: self._feature(n, x) for n, x in steps.items()}
        self._data.write(self._table(steps), _DATA_MB)
        self._runs.write(self._table(runs | {"lengths": batch.lengths}))
        for name in runs.keys() & self.layout.cameras:
            self._final_frames(name, runs[name])
        episodes = [
            self._episode({name: x[rows] for name, x in steps.items()}, tasks[rows])
            for rows in map(slice, offsets[:-1], offsets[1:])
        ]
        self._episodes.write(self._pa.Table.from_pylist(episodes))

    def _arrays(self, batch: _Batch, at: Mapping[str, tuple[str, KeyPath]]) -> dict[str, Any]:
        """Arrays by name, with the cameras channel-last."""
        arrays = {name: member(getattr(batch, field), path) for name, (field, path) in at.items()}
        first = [name for name in arrays if self.layout.cameras.get(name)]
        return arrays | {name: arrays[name].transpose(0, 2, 3, 1) for name in first}

    def _table(self, arrays: Mapping[str, NDArray[Any]]) -> Any:
        pa, columns = self._pa, {}
        for name, x in arrays.items():
            if name not in self.layout.cameras:
                flat, shape = x.reshape(-1), _stored_shape(x)
                column = pa.array(flat.tolist() if x.dtype.kind == "U" else flat)
                for size in reversed(shape if shape != (1,) else ()):
                    column = pa.FixedSizeListArray.from_arrays(column, size)
                columns[name] = column
        return pa.table(columns)

    def _final_frames(self, name: str, frames: NDArray[Any]) -> None:
        if name not in self._finals:
            path = self._export.path / OWN_FOLDER / f"{name}.mp4"
            self._finals[name] = Encoder(path, frames.shape[1:3], self._rate)
            self._stack.callback(self._finals[name].close)
        self._finals[name].add(frames)

    def _episode(self, steps: Mapping[str, NDArray[Any]], tasks: list[str]) -> dict[str, Any]:
        """Write an episode's frames, and return its row of metadata."""
        check_interrupt()
        row: dict[str, Any] = {
            "episode_index": self._num_episodes,
            "tasks": list(dict.fromkeys(tasks)),
            "length": len(tasks),
            **{f"data/{key}": number for key, number in self._data.place.items()},
            "dataset_from_index": self._num_rows,
            "dataset_to_index": self._num_rows + len(tasks),
        }
        for name in filter(self.layout.cameras.__contains__, steps):
            where = self._videos[name].write(name, steps[name], self._rate)
            row |= {f"videos/{name}/{key}": value for key, value in where.items()}
        for name, x in steps.items():
            if x.dtype.kind != "U":
                rows = x.reshape(len(x), *_stored_shape(x))
                found = self._statistics[name].add(rows, is_camera=name in self.layout.cameras)
                row |= {f"stats/{name}/{key}": value for key, value in found.items()}
        self._num_episodes, self._num_rows = self._num_episodes + 1, self._num_rows + len(tasks)
        return row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _feature(self, name: str, x: NDArray[Any]) -> dict[str, Any]:
        shape = list(_stored_shape(x))
        if name in self.layout.cameras:
            names = ["height", "width", "channels"]
            video = dict(zip(names, shape, strict=True)) | {"fps": self._export.metadata["fps"]}
            video |= {"codec": "h264", "pix_fmt": pixel_format(x.shape[1:3]), "is_depth_map": False}
            info = {f"video.{key}": value for key, value in video.items()} | {"has_audio": False}
            return {"dtype": "video", "shape": shape, "names": names, "info": info}
        # The names of the entries, such as joints, carry over from another LeRobot data set.
        stated = self._export.metadata.get("features")
        stated = stated.get(name) if isinstance(stated, dict) else None
        if not isinstance(stated, dict) or stated.get("shape", shape) != shape:
            stated = {}
        dtype = "string" if x.dtype.kind == "U" else x.dtype.name
        return {"dtype": dtype, "shape": shape, "names": stated.get("names")}

    def write_metadata(self) -> None:
        """Write what is known only at the end."""
        root, metadata = self._export.path, self._export.metadata
        tasks = self._pa.table({"task_index": list(self._tasks.values()), TASK: list(self._tasks)})
        # pandas makes the text its index, where lerobot looks for it.
        text = {"name": TASK, "field_name": TASK, "pandas_type": "unicode", "numpy_type": "object"}
        pandas = {"index_columns": [TASK], "columns": [text | {"metadata": None}]}
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(pandas)})
        require("pyarrow.parquet", "lerobot").write_table(tasks, root / TASKS)
        info = {
            "codebase_version": "v3.0",
            "robot_type": metadata.get("robot_type"),
            "total_episodes": self._num_episodes,
            "total_frames": self._num_rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": metadata["fps"],
            "splits": {"train": f"0:{self._num_episodes}"},
            "data_path": TEMPLATES["data_path"],
            "video_path": TEMPLATES["video_path"] if self._videos else None,
            "features": self._features,
        }
        replaced = info if "codebase_version" in metadata else ("fps", "robot_type")
        info[OWN] = {
            "env_spec": spec_to_json(self._export.env_spec),
            "fields": self.layout.fields,
            "cameras": self.layout.cameras,
            "metadata": {key: value for key, value in metadata.items() if key not in replaced},
        }
        statistics = {name: found.summary() for name, found in self._statistics.items()}
        for name, value in (("meta/stats.json", statistics), (INFO, info)):
            system.write_file(root / name, [json.dumps(value, indent=1).encode()])


def _stored_shape(x: NDArray[Any]) -> tuple[int, ...]:
    """lerobot calls a scalar's shape (1,), and has a limit on the axes."""
    return x.shape[1:] if 1 < x.ndim <= _MAX_AXES + 1 else (x[0].size,)
