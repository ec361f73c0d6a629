"""What a LeRobot folder must be for episodes to be added, and how they follow on from it."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.core.casts import holds
from garage_batches.core.errors import StorageError, require
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, leaves
from garage_batches.files import writing
from garage_batches.files.containers import parquet
from garage_batches.files.containers.arrow import from_arrow
from garage_batches.files.containers.video import Video
from garage_batches.files.containers.video_copy import coding_of
from garage_batches.files.file import File, read_json
from garage_batches.files.paths import exists, literal, matching
from garage_batches.formats.lerobot.folder import (
    COUNTERS,
    INFO,
    TASK,
    TASKS,
    TEMPLATES,
    UNFINISHED,
    Folder,
)
from garage_batches.formats.lerobot.layout import info_name
from garage_batches.formats.lerobot.own import (
    OWN_LAYOUT,
    OWN_RUNS,
    OWN_STEPS,
    has_counters,
    own_file,
    parts_in,
)
from garage_batches.formats.lerobot.series import FILES_IN_CHUNK
from garage_batches.formats.lerobot.statistics import Statistics
from garage_batches.formats.lerobot.writer import Start
from garage_batches.store.metadata import FEATURELESS, featureless
from garage_batches.tables.own_fields import OWN

STATISTICS, EPISODES = "meta/stats.json", "meta/episodes"
_NUMBERED = re.compile(r"chunk-([0-9]{1,9})/file-([0-9]{1,9})\.\w+$")
_NUMBER_TYPE = re.compile(r"bool|u?int[0-9]+|halffloat|float|double")
# A feature with more values than this is not read again: 44 hours of 14 joints at 30 Hz.
_MOST_MEASURED = 1 << 26
COPY_IT = Message(
    "Continue a copy, made with write(Dataset(folder), copy, $format).", format="lerobot"
)


def require_whole(folder: Folder) -> None:
    """Refuse a folder in which new episodes would take the numbers or the files of others."""
    info, episodes = folder.info, folder.episodes
    if info.get("codebase_version") != "v3.0" or OWN in info:
        raise StorageError(f"It is in an earlier layout than the one that is written. {COPY_IT}")
    for name, template in TEMPLATES.items():
        if info.get(name) not in (None, template):
            raise StorageError(f"Its {name} is not lerobot's usual one. {COPY_IT}")
    rows = sum(episode.get("length") or 0 for episode in episodes.values())
    counted = (len(episodes), rows) == (info.get("total_episodes"), info.get("total_frames"))
    if not counted or sorted(episodes) != [*range(len(episodes))]:
        raise StorageError(
            f"{INFO} states {info.get('total_episodes')!r:.20} episodes of "
            f"{info.get('total_frames')!r:.20} frames, but {EPISODES} does not list just those. A "
            f"recording or a download may have been cut short. {COPY_IT}"
        )
    if sorted(folder.tasks) != [*range(len(folder.tasks))]:
        raise StorageError(f"Its tasks are not numbered from 0 on. {COPY_IT}")
    for name in ("data", *(f"videos/{camera}" for camera in video_keys(folder.features))):
        stated = {
            (episode.get(f"{name}/chunk_index"), episode.get(f"{name}/file_index"))
            for episode in episodes.values()
        }
        found = _numbered(folder.path, name).keys()
        # lerobot reads every data file that it finds, but only the videos that are listed.
        if stated - found or (name == "data" and found - stated):
            raise StorageError(
                f"The files in {name} are not those that {EPISODES} lists. A recording or a "
                f"download may have been cut short. {COPY_IT}"
            )


def marked(info: bytes) -> bytes:
    """An info.json that lerobot refuses. It would resume half a commit with the wrong numbers."""
    return json.dumps(json.loads(info) | {"codebase_version": UNFINISHED}, indent=1).encode()


def video_keys(features: Mapping[str, Any]) -> list[str]:
    """The cameras that are in videos."""
    return [name for name, feature in features.items() if feature.get("dtype") == "video"]


def compression_of(folder: Path, camera: str) -> str | None:
    """The codec of a camera's first video, or "exact". None if it has no video."""
    if not (videos := [*_numbered(folder, f"videos/{camera}").values()]):
        return None
    codec, pixel_format = coding_of(Video(File(videos[0])))
    return "exact" if pixel_format == "gbrp" else codec


def start_of(folder: Path) -> Start:
    """What a whole folder has. Only files are read that do not grow with its episodes."""
    info = read_json(folder / INFO, finite=True)
    places = {"data": "data", "episodes": EPISODES}
    places |= {camera: f"videos/{camera}" for camera in video_keys(info["features"])}
    files = {
        name: max((c * FILES_IN_CHUNK + f + 1 for c, f in _numbered(folder, place)), default=0)
        for name, place in places.items()
    }
    has_tasks = exists(folder / TASKS)
    tasks = parquet.read_table(File(folder / TASKS), "lerobot").to_pylist() if has_tasks else []
    tasks.sort(key=lambda task: task.get("task_index", 0))
    texts = [next(x for x in task.values() if isinstance(x, str)) for task in tasks]
    stated = read_json(folder / STATISTICS) if exists(folder / STATISTICS) else {}
    # lerobot's count for a camera is that of the frames that it sampled.
    rows = info["total_frames"]
    statistics = {name: x | {"count": [rows]} for name, x in stated.items() if rows}
    return Start(info["total_episodes"], rows, files, texts, statistics, info)


def measured(folder: Path, start: Start) -> dict[str, Any]:
    """The folder's statistics, with those of its float features taken again from the rows.

    Stated quantiles could only be averaged with new ones, which pulls them towards the median.
    """
    shapes = {
        name: tuple(x["shape"])
        for name, x in start.info.get("features", {}).items()
        if name in start.statistics
        and str(x.get("dtype")).startswith("float")
        and start.rows * math.prod(x["shape"]) <= _MOST_MEASURED
    }
    found = {name: Statistics(name) for name in shapes}
    for path in _numbered(folder, "data").values() if found else ():
        table = parquet.read_table(File(path), "lerobot", lambda field: field.name in found)
        columns = {field.name: from_arrow(table[field.name], field) for field in table.schema}
        for name in [*found] if len(table) else ():
            x = np.asarray(columns.get(name))
            if x.dtype.kind == "f" and x[0].size == math.prod(shapes[name]):
                found[name].add(x.reshape(len(x), *shapes[name]))
            else:
                del found[name]
    return {**start.statistics, **found}


def _numbered(folder: Path, name: str) -> dict[tuple[Any, Any], Path]:
    """The files of a series in order, by their chunks and their numbers in those."""
    suffix = "mp4" if name.startswith("videos/") else "parquet"
    found = map(_NUMBERED.search, matching(folder, f"{literal(name)}/chunk-*/file-*.{suffix}"))
    return dict(sorted(((int(x[1]), int(x[2])), folder / x.string) for x in found if x))


def fit_episodes(folder: Path, staged: Path) -> None:
    """Give new rows of metadata the columns of the folder's, as lerobot needs to load them."""
    if not (before := [*_numbered(folder, EPISODES).values()]):
        return
    pa, schema = require("pyarrow", "lerobot"), _schema(before[0])
    for path in _numbered(staged, EPISODES).values():
        if not (new := parquet.read_table(File(path), "lerobot")).schema.equals(schema):
            columns = [_fitted(new, field) for field in schema]
            with parquet.create(path, schema, "lerobot") as writer:
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _fitted(table: Any, field: Any) -> Any:
    """Null for a column that the table lacks, and for statistics in another shape."""
    pa = require("pyarrow", "lerobot")
    if field.name in table.schema.names:
        try:
            return table[field.name].cast(field.type, safe=not field.name.startswith("stats/"))
        except pa.ArrowException as error:
            if not field.name.startswith("stats/"):
                message = f"{field.name} is of {field.type} in {EPISODES}. {COPY_IT}"
                raise StorageError(message) from error
    return pa.nulls(len(table), field.type)


def join_own_files(folder: Path, staged: Path, start: Start) -> None:
    """Make what a writer has put in our subfolder the next files of the folder's."""
    new = read_json(staged / OWN_LAYOUT)
    old = read_json(folder / OWN_LAYOUT) if exists(folder / OWN_LAYOUT) else None
    parts = parts_in(old) if old else []
    part = {"first": start.episodes, "files": 1, "fields": new["fields"]}
    schemas, number, is_alike = _own_schemas(staged, 0), 0, False
    for earlier in parts:
        numbers = range(number, number := number + earlier["files"])
        theirs = _own_schemas(folder, number - 1)
        for name, before, now in zip((OWN_RUNS, OWN_STEPS), theirs, schemas, strict=True):
            _require_joinable(before, now)
            _require_exact(before, (folder / own_file(name, n) for n in numbers), now)
            _require_exact(now, [staged / name], before)
        is_alike = theirs == schemas and earlier["fields"] == part["fields"]
    if has_counters([*parts, part]):  # an info of a counter's name takes its place
        counters = dict.fromkeys((f"info.{name}" for name in COUNTERS), "int64")
        _require_joinable(require("pyarrow", "lerobot").schema(counters), schemas[1])
    if is_alike and parts[-1].get("stop") == start.episodes:
        part = parts.pop()
        part["files"] += 1
    info = read_json(staged / INFO, finite=True)
    part["stop"] = info["total_episodes"]
    names = featureless(old["metadata"]) if old else []
    if names := [*names, *_featureless(new["fields"], info["features"])]:
        new["metadata"][FEATURELESS] = sorted({*names})
    for name in (OWN_RUNS, OWN_STEPS) if number else ():
        writing.make_folder((path := staged / own_file(name, number)).parent, parents=True)
        writing.replace(staged / name, path)
    first, *later = [*parts, part]
    stated = new | first | {"later": later}
    writing.write_file(staged / OWN_LAYOUT, [json.dumps(stated, indent=1).encode()])


def _featureless(fields: Mapping[str, Nest], features: Mapping[str, Any]) -> Iterator[str]:
    for field in ("env_infos", "agent_infos"):
        for key, nest in fields.get(field, {}).items():
            if any(name not in (*features, TASK) for _, (name, _) in leaves(nest)):
                yield info_name(field, key)


def _own_schemas(folder: Path, number: int) -> list[Any]:
    return [_schema(folder / own_file(name, number)) for name in (OWN_RUNS, OWN_STEPS)]


def _schema(path: Path) -> Any:
    with parquet.open_parquet(File(path), "lerobot") as opened:
        return opened.schema_arrow


def _require_joinable(old: Any, new: Any) -> None:
    """Refuse an info that could not be read in one array with those of earlier episodes."""
    for name in new.names:
        clashes = any(f"{x}.".startswith(f"{name}.") or name.startswith(f"{x}.") for x in old.names)
        if name in old.names:
            types = [_NUMBER_TYPE.sub("number", str(x.field(name).type)) for x in (old, new)]
            parent, dot, key = name.rpartition(".")
            is_padded = f"{parent}{dot}_{key}_shape" in (*old.names, *new.names)
            clashes = len({x.replace("element", "item") for x in types}) > 1 and not is_padded
        if clashes:
            raise _clash(name)


def _require_exact(schema: Any, paths: Iterable[Path], other: Any) -> None:
    """Likewise for integers in these files, if another schema has floats that would round them."""
    floats = {field.name for field in other if re.search("float|double", str(field.type))}
    names = {field.name for field in schema if "int64" in str(field.type)} & floats
    for path in paths if names else ():
        table = parquet.read_table(File(path), "lerobot", lambda field: field.name in names)
        for field in table.schema:
            if not holds(np.dtype(np.float64), from_arrow(table[field.name], field)):
                raise _clash(field.name)


def _clash(name: str) -> StorageError:
    return StorageError(
        f"The info {name} has another type or shape than in the folder's earlier episodes. Give it "
        "another name."
    )
