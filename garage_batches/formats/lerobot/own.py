"""What our writer keeps in `OWN_FOLDER`, for which the format has no place, and reading it back.

Other programs remove, add and renumber episodes, so each is recognised by its contents.
"""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of, take
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.nodes import Recast, Take, where
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.files.containers.arrow import from_arrow
from garage_batches.files.containers.parquet import open_parquet, read_table
from garage_batches.files.containers.video import Video, VideoColumn
from garage_batches.files.file import File
from garage_batches.files.paths import exists
from garage_batches.formats.lerobot.cameras import Cameras
from garage_batches.formats.lerobot.folder import (
    COUNTERS,
    OWN_FOLDER,
    TASK,
    Folder,
)
from garage_batches.formats.lerobot.rows import Episodes, ImageBytes, RowGroup, row_groups
from garage_batches.formats.lerobot.texts import Texts
from garage_batches.store.metadata import SEEDS
from garage_batches.store.spec_json import expect, spec_from_json
from garage_batches.tables.own_fields import OWN
from garage_batches.tables.raw import BY_ARGUMENT, warning_at

OWN_LAYOUT, OWN_RUNS, OWN_STEPS = (
    f"{OWN_FOLDER}/{name}" for name in ("layout.json", "runs.parquet", "steps.parquet")
)
VERSION = 2
"""That of `OWN_LAYOUT`. The first was an entry of info.json, and had no fingerprints."""

UNRECOGNISED = -1

_FILES_IN_CHUNK = 1000


def fingerprints(lengths: Rows, columns: Iterable[Nest]) -> list[str]:
    """A digest of each episode's length and values, whatever dtypes and shapes hold them."""
    offsets = offsets_of(lengths).tolist()
    digests = [hashlib.sha256(b"%d" % length) for length in lengths.tolist()]
    for column in columns:
        for digest, rows in zip(digests, map(slice, offsets, offsets[1:]), strict=True):
            x = take(column, rows)
            if x.dtype.kind in "biuf":
                digest.update(np.ascontiguousarray(x, "<f8").tobytes())
            else:
                digest.update(ascii(x.ravel().tolist()).encode())
    return [digest.hexdigest()[:24] for digest in digests]


def own_file(name: str, number: int) -> str:
    """`OWN_RUNS` or `OWN_STEPS` of a later commit, or itself for the number 0."""
    chunk, file = divmod(number, _FILES_IN_CHUNK)
    later = name.replace(OWN_FOLDER, f"{OWN_FOLDER}/chunk-{chunk:03d}")
    return later.replace(".parquet", f"-{file:03d}.parquet") if number else name


def parts_in(stated: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of a layout. A folder that has grown has one for each change of its infos.

    Each has its "fields", the index of its "first" episode, and its number of "files" of runs.
    """
    keys = ("first", "files", "fields", "stop")
    parts = [stated, *expect(stated.get("later", []), list)]
    return [{"first": 0, "files": 1} | {k: part[k] for k in keys if k in part} for part in parts]


def has_counters(parts: Sequence[Mapping[str, Any]]) -> bool:
    """Whether lerobot's counters are infos, as in a folder that began as its own, or as a copy."""
    return bool(parts[0]["first"]) or parts[0]["fields"].get("env_infos", {}).keys() >= {*COUNTERS}


class Own:
    """The spec of a folder that we wrote, and which of its episodes are which of ours.

    Attributes:
        env_spec: The spec.
        parts: What was written.
        part_of: For each of the folder's episodes, its part. The first, if it is in none.
        numbers: For each, which it was of that part when written, or `UNRECOGNISED`.
        default_task: The task of the rows for which the batch had none. None if the folder began as
            another program's, whose tasks are always infos.
        has_counters: See the function.
    """

    def __init__(
        self, folder: Folder, stated: Mapping[str, Any], episodes: Episodes, cameras: Cameras
    ) -> None:
        self._folder, self._stated = folder, stated
        self.env_spec = spec_from_json(stated["env_spec"])
        task = default_task(expect(stated["metadata"], dict))
        self.default_task = None if parts_in(stated)[0]["first"] else task
        self.parts: list[OwnPart] = []
        written_as, file = [], 0
        for part in parts_in(stated):
            files = range(file, file := file + expect(part["files"], int))
            self.parts.append(own := OwnPart(folder, stated, part["fields"], files, cameras))
            written_as.append(expect(part["first"], int) + np.arange(len(own.runs["lengths"])))
        self._written_as = np.concatenate(written_as)
        self.has_counters = has_counters(parts_in(stated))
        self._overall, self._is_foreign = self._recognise(episodes)
        firsts = offsets_of(np.array(list(map(len, written_as))))
        self.part_of = (firsts.searchsorted(self._overall, "right") - 1).clip(0)
        self.numbers = self._overall - firsts[self.part_of]

    def _recognise(self, episodes: Episodes) -> tuple[Rows, NDArray[np.bool_]]:
        """By position if all are in their places, or else by a fingerprint that no other has.

        Also which episodes were another program's already when we added to the folder.
        """
        has_digests = "version" in self._stated
        key = "fingerprint" if has_digests else "lengths"
        written = [x for part in self.parts for x in part.runs[key].tolist()]
        found: Any = episodes.lengths.tolist()
        if has_digests:
            names = [name for name in self._stated["fingerprinted"] if name in episodes.arrays]
            found = fingerprints(episodes.lengths, map(episodes.arrays.get, names))
        ids, stop = episodes.ids.tolist(), self._written_as.max(initial=-1) + 1
        numbers = {index: i for i, index in enumerate(self._written_as.tolist())}
        pairs = zip(ids, found, strict=True)
        if (
            ids[0] >= 0
            and (self._folder.is_growing or max(len(self._folder.episodes), ids[-1] + 1) >= stop)
            and len(numbers) == len(written)
            and all(written[numbers[i]] == x for i, x in pairs if i in numbers)
        ):
            return np.array([numbers.get(i, UNRECOGNISED) for i in ids]), episodes.ids < stop
        before, now = Counter(written), Counter(found)
        numbers = {x: i for i, x in enumerate(written) if has_digests and before[x] == now[x] == 1}
        return np.array([numbers.get(x, UNRECOGNISED) for x in found]), np.zeros(len(ids), bool)

    def findings(self, episodes: Episodes) -> list[Finding]:
        """The episodes that are not recognised."""
        message = (
            f"An episode was added or changed after {OWN} wrote the folder, or cannot be told "
            "from another. It is read without a final observation or episode infos."
        )
        rows = episodes.firsts()[(self.numbers == UNRECOGNISED) & ~self._is_foreign]
        return warning_at("stale-metadata", message, episodes.lengths, rows, OWN)

    def metadata(self) -> dict[str, Any]:
        """The metadata that the writer was given, for the episodes that are there."""
        metadata = dict(self._stated["metadata"])
        if isinstance(seeds := metadata.get(SEEDS), list):
            numbers = self._overall.tolist()
            metadata[SEEDS] = [seeds[i] if 0 <= i < len(seeds) else None for i in numbers]
        return metadata

    def spaces(self, fields: Iterable[str]) -> dict[str, Space[Any]]:
        """The spaces of those among these fields that have one."""
        spec = self.env_spec
        both = {"observations": spec.observation_space, "actions": spec.action_space}
        return {field: both[field] for field in fields if field in both}


class OwnPart:
    """The nests and the extra fields of episodes that were written with the same infos.

    Attributes:
        names: Those of all the arrays that were written.
        runs: The arrays with a row for each of the episodes, by name.
    """

    def __init__(
        self, folder: Folder, stated: Mapping[str, Any], fields: Any, files: range, cameras: Cameras
    ) -> None:
        self._folder, self._cameras, self._files = folder, cameras, files
        self._is_first_version = "version" not in stated
        self._fields: dict[str, Nest] = expect(fields, dict)
        self._channels_first: dict[str, bool] = expect(stated["cameras"], dict)
        self.names = self.names_of(self._fields)
        self.runs = self._read(OWN_RUNS)
        self._steps = {} if self._is_first_version else self._read(OWN_STEPS)
        self._offsets = offsets_of(self.runs["lengths"])
        pairs = (leaves(self._fields[field]) for field in ("observations", "last_observations"))
        self._final_of = {a[0]: b[0] for (_, a), (_, b) in zip(*pairs, strict=True)}
        self._final_frames = {
            name: self._frames(name, final)
            for name, final in self._final_of.items()
            if name in self._channels_first and name in cameras.sizes
        }

    def _opened(self, name: str) -> Iterator[File]:
        return (self._folder.file(own_file(name, number)) for number in self._files)

    def _read(self, name: str) -> dict[str, Nest]:
        tables = [
            read_table(file, "lerobot", lambda f: f.name not in self._channels_first)
            for file in self._opened(name)
        ]
        table = require("pyarrow", "lerobot").concat_tables(tables)
        return {f.name: from_arrow(table[f.name], f) for f in table.schema}

    @functools.cached_property
    def _groups(self) -> list[RowGroup]:
        groups = []
        for file in self._opened(OWN_RUNS):
            with open_parquet(file, "lerobot") as opened:
                groups += row_groups(file, opened)
        return groups

    def _frames(self, camera: str, final: str) -> Column:
        """A camera's final frame of each episode that was written."""
        runs = np.arange(len(self._offsets) - 1)
        if not self._is_first_version:
            return self._cameras.images(camera, ImageBytes(final, self._groups, runs))
        if "/" in final or "\\" in final:
            raise StorageError(f"The name {final!r:.80} leads out of the folder.")
        video = Video(self._folder.file(f"{OWN_FOLDER}/{final}.mp4"))
        return VideoColumn([video], 0 * runs, runs, self._cameras.sizes[camera])

    def names_of(self, fields: Iterable[str]) -> set[str]:
        """The names of the arrays of these fields."""
        return {name for field in fields for _, (name, _) in leaves(self._fields[field])}

    def steps(self, episodes: Episodes, numbers: Rows) -> dict[str, Nest]:
        """The arrays with a row for each step that are not features, by name."""
        if numbers[0] == UNRECOGNISED:
            return {}
        rows = self._offsets[numbers].repeat(episodes.lengths) + episodes.step_numbers()
        return {name: x[rows] for name, x in self._steps.items()}

    def finals(
        self, episodes: Episodes, numbers: Rows, named: Mapping[str, Nest]
    ) -> dict[str, Nest]:
        """The final observations, each under the name of its feature."""
        if numbers[0] == UNRECOGNISED:
            return {}
        mark, _ = self._fields.get("episode_infos", {}).get(MISSING_FINAL, (None, None))
        is_missing = np.ravel(self.runs[mark][numbers] if mark else 0 * numbers).astype(bool)
        lasts, finals = offsets_of(episodes.lengths)[1:] - 1, {}
        for name, final in self._final_of.items():
            if (frames := self._final_frames.get(name)) is not None:
                finals[name] = where(is_missing, Take(named[name], lasts), Take(frames, numbers))
            elif final in self.runs:
                finals[name] = self.runs[final][numbers]
        return finals

    def columns(
        self, episodes: Episodes, numbers: Rows, named: Mapping[str, Nest]
    ) -> dict[str, Nest]:
        """The nest of each field whose arrays are all there, and those of the infos that are."""
        found = dict(named)
        if numbers[0] != UNRECOGNISED:
            found |= {name: x[numbers] for name, x in self.runs.items()}
            found |= {
                self._final_of[n]: x for n, x in self.finals(episodes, numbers, named).items()
            }
        return {
            argument: nest
            for argument, names in self._fields.items()
            if (nest := self._nest(argument, names, episodes, found)) is not None
        }

    def _nest(
        self, argument: str, names: Nest, episodes: Episodes, found: Mapping[str, Nest]
    ) -> Nest:
        field = BY_ARGUMENT[argument]

        def column(leaf: list[Any]) -> Nest:
            name, shape = leaf
            x = found.get(name)
            if name == TASK and episodes.tasks is not None:
                x = episodes.task(by_step=field.axis == "step")
                if field.axis == "step" and (mark := names.get(f"_{TASK}")) and mark[0] in found:
                    x = x.blanked(~found[mark[0]])  # those rows were given their episode's task
            if isinstance(x, Texts) and field.holds != "infos":
                x = x.take(slice(None))
            if self._channels_first.get(name) and x is not None:
                return channels_first(x)
            if isinstance(x, Column) and x.mapped and list(x.shape[1:]) != shape:
                x = x.take(slice(None))
            if isinstance(x, np.ndarray):
                fits = math.prod(x.shape[1:]) == math.prod(shape)
                return x.reshape(len(x), *shape) if fits else None
            return x

        nest = map_leaves(column, names)
        if field.holds == "infos":
            return _present(nest)
        return None if any(x is None for _, x in leaves(nest)) else nest


def _present(infos: Mapping[str, Nest]) -> dict[str, Nest]:
    return {k: _present(x) if isinstance(x, dict) else x for k, x in infos.items() if x is not None}


def default_task(metadata: Mapping[str, Any]) -> str:
    """The task of rows that have none of their own."""
    return task if isinstance(task := metadata.get(TASK), str) else ""


def own_layout(folder: Folder) -> dict[str, Any]:
    """What `OWN_LAYOUT` or its first version states. Another program's folder has nothing."""
    has_layout = exists(folder.path / OWN_LAYOUT)
    stated = folder.read_json(OWN_LAYOUT) if has_layout else folder.info.get(OWN) or {}
    if expect(stated, dict).get("version", VERSION) != VERSION:
        raise StorageError(f"{OWN_LAYOUT} is from a later release of {OWN}. Upgrade to read it.")
    return dict(stated)


def missing_own_file(folder: Folder, stated: Mapping[str, Any]) -> str | None:
    """The first of the files that a layout calls for which is not there, if any."""
    kinds = [OWN_RUNS, OWN_STEPS] if "version" in stated else [OWN_RUNS]
    count = sum(expect(part["files"], int) for part in parts_in(stated))
    names = (own_file(kind, number) for number in range(count) for kind in kinds)
    return next((name for name in names if not exists(folder.path / name)), None)


def open_own(
    folder: Folder,
    stated: Mapping[str, Any],
    episodes: Episodes,
    cameras: Cameras,
    findings: list[Finding],
) -> Own | None:
    """None for a folder that another program wrote. A growing one's layout may be ahead of it."""
    if stated and not missing_own_file(folder, stated):
        own = Own(folder, stated, episodes, cameras)
        findings += own.findings(episodes)
        return own
    if stated or (not folder.is_growing and exists(folder.path / OWN_FOLDER)):
        message = (
            f"Part of what {OWN} kept in meta/ is gone, so its spec, final observations and "
            "episode infos are left out. It is read as any other LeRobot folder."
        )
        findings.append(Finding("warning", "stale-metadata", message, field=OWN))
    return None


def channels_first(frames: Column) -> Column:
    """A camera's column, with its channels before its height and its width."""
    _, height, width, channels = frames.shape
    row_type = RowType(frames.dtype, (channels, height, width))
    return Recast(lambda x: np.ascontiguousarray(np.moveaxis(x, -1, 1)), row_type, frames)
