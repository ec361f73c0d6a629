"""The files of a LeRobot folder: its metadata, and the data that its path templates lead to."""

import contextlib
import glob
import json
import math
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from garage_batches.core.errors import StorageError, require
from garage_batches.store.metadata import MAX_BYTES
from garage_batches.store.spec_json import expect
from garage_batches.tables.errors import as_storage_error
from garage_batches.tables.own_fields import OWN

INFO, TASKS, OWN_FOLDER = "meta/info.json", "meta/tasks.parquet", f"meta/{OWN}"
MODALITY = "meta/modality.json"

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

_VERSIONS = "Only v2.0, v2.1 and v3.0 are read. lerobot has scripts that convert between versions."
_MAX_JSON_BYTES = 1 << 28
_MAX_TEMPLATE_FIELDS = 8
_MAX_TASK_BYTES = MAX_BYTES // 2

FileKey = tuple[int, ...]
"""A file's episode, or in v3.0 its chunk and its number in that."""


class Folder:
    """A data set's metadata.

    Attributes:
        path: Where it is.
        info: What `INFO` holds.
        fps: The stated rows a second.
        features: The stated dtype and shape of each column and camera.
        episodes: What is stated of each episode, by its index.
        tasks: The text of each task, by its index.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        if not (path / INFO).exists() and (path / "meta_data").is_dir():
            raise StorageError(f"It is of LeRobot's version 1. {_VERSIONS}")
        self.info = self.read_json(INFO)
        with as_storage_error(self.path / INFO):
            by_layout = "v3.0" if (path / "meta/episodes").is_dir() else "v2.0"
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

    def metadata(self) -> dict[str, Any]:
        """What holds for any of its episodes, and so for a subset or a copy."""
        metadata = {key: value for key, value in self.info.items() if key not in LAYOUT}
        tasks = [self.tasks.get(index) for index in range(len(self.tasks))]
        if tasks and None not in tasks and len(json.dumps(tasks)) < _MAX_TASK_BYTES:
            metadata["tasks"] = tasks
        if (self.path / MODALITY).exists():
            metadata["modality"] = self.read_json(MODALITY)
        return metadata

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of its files."""
        with as_storage_error(self.path / name):
            parsed: dict[str, Any] = expect(_parse(self._read(name)), dict)
            return parsed

    def data_keys(self) -> set[FileKey]:
        """The data files in which the metadata places its episodes."""
        keys: set[FileKey] = {(episode,) for episode in self.episodes}
        places: Any = self.episodes.values()
        return keys | {(x.get("data/chunk_index"), x.get("data/file_index")) for x in places}

    def files(self, template_name: str, camera: str = "") -> dict[FileKey, Path]:
        """The files that fit a template, in order.

        They are looked for, and not named from the metadata, which may list more or fewer. Only
        the template's text is held to the folder: a download cache consists of links out of it.
        """
        template = self.info.get(template_name) or self._templates[template_name]
        pattern, expression, names = "", "", []
        for text, name, _, _ in string.Formatter().parse(str(template)):
            text += camera * (name == "video_key")
            pattern, expression = pattern + glob.escape(text), expression + re.escape(text)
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
        for relative in sorted(glob.glob(pattern, root_dir=self.path)):
            match = re.fullmatch(expression, relative)
            if match and (path := self.path / relative).is_file():
                numbers = dict(zip(names, map(int, match.groups()), strict=True))
                key: FileKey = numbers.get("chunk_index", 0), numbers.get("file_index", 0)
                found[(numbers["episode_index"],) if "episode_index" in numbers else key] = path
        return dict(sorted(found.items()))

    def _read(self, name: str) -> bytes:
        path = require_fetched(self.path / name)
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise StorageError(f"It is over the limit of {_MAX_JSON_BYTES:,} bytes.")
        return path.read_bytes()

    def _records(self, key: str, stem: str, pattern: str) -> dict[int, dict[str, Any]]:
        """The rows of the Parquet files that fit a pattern, or else of a JSON Lines file."""
        records: dict[int, dict[str, Any]] = {}
        tables = sorted(filter(Path.is_file, (self.path / "meta").glob(pattern)))
        for path in tables or filter(Path.is_file, [self.path / f"meta/{stem}.jsonl"]):
            with as_storage_error(path):
                if tables:
                    rows = read_table(path, lambda f: not f.name.startswith("stats/")).to_pylist()
                else:
                    lines = self._read(f"meta/{path.name}").splitlines()
                    rows = [_parse(line) for line in lines if line.strip()]
                if len(tables) < 2 or all(key in row for row in rows):  # or the file is a stray
                    records |= {int(row.get(key, i)): row for i, row in enumerate(rows)}
        return records


def _parse(text: bytes) -> Any:
    """JSON, with None for the NaN and the infinities that Python writes."""
    return json.loads(text, parse_constant=lambda _: None)


def require_fetched(path: Path) -> Path:
    """The path of a file that is more than a pointer to its contents."""
    with as_storage_error(path):
        if not path.is_file():
            raise StorageError("It is missing.")
        with path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise StorageError("It is a Git LFS pointer. Fetch the data with git lfs pull.")
    return path


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """pyarrow's `ParquetFile`. Any error meanwhile is a StorageError that names the file."""
    pa, pq = (require(module, "lerobot") for module in ("pyarrow", "pyarrow.parquet"))
    with as_storage_error(path), pa.OSFile(str(require_fetched(path))) as file:
        yield pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def read_table(path: Path, is_wanted: Callable[[Any], bool] = lambda field: True) -> Any:
    """Those columns of a Parquet file whose arrow fields are wanted."""
    with open_parquet(path) as file:
        names = [field.name for field in file.schema_arrow if is_wanted(field)]
        table = file.read(names, use_threads=False).select(names)
        table.validate(full=True)
        return table
