"""The files of a LeRobot folder: its metadata, and the data that its path templates lead to."""

import contextlib
import json
import math
import re
import string
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from garage_batches.core.errors import StorageError
from garage_batches.files.containers.parquet import read_table
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File, read_json, read_json_lines
from garage_batches.files.paths import exists, is_folder, is_url, literal, matching
from garage_batches.store.metadata import MAX_BYTES
from garage_batches.store.spec_json import expect
from garage_batches.tables.own_fields import OWN

INFO, TASKS, OWN_FOLDER = "meta/info.json", "meta/tasks.parquet", f"meta/{OWN}"
MODALITY = "meta/modality.json"

UNFINISHED = "v3.0, but a recording was cut short. Open it with garage_batches.DatasetWriter first"
"""The version in `INFO` while a commit's files are moved in. lerobot refuses it, and shows it."""

TEMPLATES = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_V2_TEMPLATES = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_NUMBERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")

COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
"""The columns that lerobot adds to every data set."""

REWARD, TASK = "next.reward", "task"

LAYOUT = (
    *TEMPLATES,
    *(f"total_{name}" for name in ("episodes", "frames", "tasks", "videos", "chunks")),
    "chunks_size",
    "data_files_size_in_mb",
    "video_files_size_in_mb",
    OWN,
)
"""The entries of `INFO` that are about the folder, and would be wrong for a subset or a copy."""

_VERSIONS = (
    "Only v2.0, v2.1 and v3.0 are read. For all but the videos, pass "
    "pandas.read_parquet(f'{path}/data'), and name its observations in columns."
)
_MAX_TEMPLATE_FIELDS = 8
_MAX_TASK_BYTES = MAX_BYTES // 2

FileKey = tuple[int, ...]
"""A file's episode, or in v3.0 its chunk and its number in that."""


def end_of_splits(splits: object) -> int:
    """The greatest stop among splits such as `{"train": "0:50"}`, or 0."""
    return max(map(int, re.findall(r":([0-9]{1,18})", str(splits))), default=0)


class Folder:
    """A data set's metadata.

    Attributes:
        path: Where it is.
        info: What `INFO` holds.
        fps: The stated rows a second.
        features: The stated dtype and shape of each column and camera.
        episodes: What is stated of each episode, by its index.
        tasks: The text of each task, by its index.
        is_growing: Whether `leave_out_commits` has found one.
    """

    is_growing = False

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self._stack = path.absolute(), stack
        if not exists(path / INFO) and is_folder(path / "meta_data"):
            raise StorageError(f"It is of LeRobot's version 1. {_VERSIONS}")
        self.info = self.read_json(INFO)
        if self.info.get("codebase_version") == UNFINISHED:
            self.info = self.info | {"codebase_version": "v3.0"}
        with as_storage_error(self.path / INFO):
            by_layout = "v3.0" if is_folder(path / "meta/episodes") else "v2.0"
            version = str(self.info.get("codebase_version") or by_layout)
            if not re.match(r"v?[23](\.|$)", version):
                raise StorageError(f"It is of LeRobot's version {version:.40}. {_VERSIONS}")
            self._templates = TEMPLATES if version.lstrip("v")[0] == "3" else _V2_TEMPLATES
            self.fps = float(self.info["fps"] or 0)
            if not 0 < self.fps < math.inf:
                raise StorageError(f"fps must be a positive number, but is {self.info['fps']}.")
            features = expect(self.info["features"], dict).items()
            self.features: dict[str, Any] = {name: expect(x, dict) for name, x in features}
        self.episodes = self._records("episode_index", "episodes", "episodes/*/*.parquet")
        tasks = self._records("task_index", "tasks", "tasks.parquet")
        # In tasks.parquet the text is pandas' index, whose column may have any name.
        self.tasks = {
            index: next((x for x in (task.get(TASK), *task.values()) if isinstance(x, str)), "")
            for index, task in tasks.items()
        }

    def leave_out_commits(self) -> int | None:
        """If a commit has been under way since `INFO` was read, keep to the episodes before it.

        Gives their number. Their files never change, and whatever else was read covers them.
        """
        total = self.info.get("total_episodes")
        if is_url(self.path) or type(total) is not int or total < 1:
            return None
        if self.read_json(INFO) == self.info:  # which never has the version `UNFINISHED`
            return None
        self.episodes = {index: x for index, x in self.episodes.items() if index < total}
        self.is_growing = True
        return total

    def metadata(self) -> dict[str, Any]:
        """What holds for any of its episodes, and so for a subset or a copy."""
        metadata = {key: value for key, value in self.info.items() if key not in LAYOUT}
        tasks = [self.tasks.get(index) for index in range(len(self.tasks))]
        if tasks and None not in tasks and len(json.dumps(tasks)) < _MAX_TASK_BYTES:
            metadata["tasks"] = tasks
        if exists(self.path / MODALITY):
            metadata["modality"] = self.read_json(MODALITY)
        return metadata

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of its files."""
        return read_json(self.path / name, finite=True)

    def file(self, name: str | Path) -> File:
        """One of its files, which is closed with the data set."""
        return File(self.path / name, self._stack)

    def data_keys(self, episodes: Collection[int]) -> set[FileKey]:
        """The data files in which the metadata places these episodes."""
        keys: set[FileKey] = {(episode,) for episode in episodes}
        places: Any = (self.episodes.get(episode, {}) for episode in episodes)
        return keys | {(x.get("data/chunk_index"), x.get("data/file_index")) for x in places}

    def template(self, name: str) -> str:
        """The template of the paths of one kind of file."""
        return str(self.info.get(name) or self._templates[name])

    def looked_in(self, template_name: str, camera: str = "") -> str:
        """Where `files` looks, for a message."""
        template = self.template(template_name).replace("{video_key}", camera)
        return f"{self.path}/{re.sub(r'{[^{}]*}', '*', template):.300}"

    def files(self, template_name: str, camera: str = "") -> dict[FileKey, Path]:
        """The files that fit a template, in order.

        They are looked for, and not named from the metadata, which may list more or fewer. Only
        the template's text is held to the folder: a download cache consists of links out of it.
        """
        template = self.template(template_name)
        pattern, expression, names = "", "", []
        for text, name, _, _ in string.Formatter().parse(template):
            text += camera * (name == "video_key")
            pattern, expression = pattern + literal(text), expression + re.escape(text)
            if name in _NUMBERS:
                pattern, expression = pattern + "[0-9]*", expression + "([0-9]{1,18})"
                names.append(name)
            elif name not in (None, "video_key"):
                raise StorageError(f"{template_name} has the unknown field {name!r:.60}.")
        if len(names) > _MAX_TEMPLATE_FIELDS:
            raise StorageError(f"{template_name} has over {_MAX_TEMPLATE_FIELDS} fields.")
        if (parsed := PureWindowsPath(pattern)).anchor or ".." in parsed.parts:
            raise StorageError(f"{template_name} leads out of the folder, to {pattern:.200}.")
        found = {}
        for relative in matching(self.path, pattern):
            if match := re.fullmatch(expression, relative, re.IGNORECASE):
                path = self.path / relative
                numbers = dict(zip(names, map(int, match.groups()), strict=True))
                key: FileKey = numbers.get("chunk_index", 0), numbers.get("file_index", 0)
                found[(numbers["episode_index"],) if "episode_index" in numbers else key] = path
        return dict(sorted(found.items()))

    def _records(self, key: str, stem: str, pattern: str) -> dict[int, dict[str, Any]]:
        """The rows of the Parquet files that fit a pattern, or else of a JSON Lines file."""
        records: dict[int, dict[str, Any]] = {}
        tables = matching(self.path, f"meta/{pattern}")
        for name in tables or matching(self.path, f"meta/{stem}.jsonl"):
            with as_storage_error(path := self.path / name):
                if tables:
                    table = read_table(File(path), "lerobot", lambda f: f.name[:6] != "stats/")
                rows = table.to_pylist() if tables else read_json_lines(path, finite=True)
                if len(tables) < 2 or all(key in row for row in rows):  # or the file is a stray
                    records |= {int(row.get(key, i)): row for i, row in enumerate(rows)}
        return records
