"""What our writer keeps in `OWN_FOLDER`, for which the format has no place, and reading it back.

Other programs remove, add and renumber episodes, so each is recognised by its contents.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of, take
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError
from garage_batches.core.layout import RowType
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.nodes import Recast, Take, where
from garage_batches.core.run_index import MISSING_FINAL
from garage_batches.files.containers.arrow import from_arrow
from garage_batches.files.containers.parquet import open_parquet, read_table
from garage_batches.files.containers.video import Video, VideoColumn
from garage_batches.files.paths import exists
from garage_batches.formats.lerobot.cameras import Cameras
from garage_batches.formats.lerobot.folder import (
    OWN_FOLDER,
    TASK,
    Folder,
)
from garage_batches.formats.lerobot.rows import Episodes, ImageBytes, row_groups
from garage_batches.formats.lerobot.texts import Texts
from garage_batches.store.metadata import SEEDS
from garage_batches.store.spec_json import expect, spec_from_json
from garage_batches.tables.own_fields import OWN
from garage_batches.tables.raw import FIELDS, warning_at

OWN_LAYOUT, OWN_RUNS, OWN_STEPS = (
    f"{OWN_FOLDER}/{name}" for name in ("layout.json", "runs.parquet", "steps.parquet")
)
VERSION = 2
"""That of `OWN_LAYOUT`. The first was an entry of info.json, and had no fingerprints."""

UNRECOGNISED = -1

_BY_ARGUMENT = {field.argument: field for field in FIELDS}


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


class Own:
    """The spec, the nests and the extra fields of a folder that we wrote.

    Attributes:
        env_spec: The spec.
        numbers: For each of the folder's episodes, which it was when written, or `UNRECOGNISED`.
        names: Those of all the arrays that were written.
        default_task: The task of the rows for which the batch had none.
    """

    def __init__(
        self, folder: Folder, stated: Mapping[str, Any], episodes: Episodes, cameras: Cameras
    ) -> None:
        self._folder, self._cameras, self._stated = folder, cameras, stated
        self.env_spec = spec_from_json(stated["env_spec"])
        self._fields: dict[str, Nest] = expect(stated["fields"], dict)
        self._channels_first: dict[str, bool] = expect(stated["cameras"], dict)
        self.names = self.names_of(self._fields)
        self.default_task = default_task(expect(stated["metadata"], dict))
        self._runs = self._read(OWN_RUNS)
        self._steps = self._read(OWN_STEPS) if "version" in stated else {}
        self._offsets = offsets_of(self._runs["lengths"])
        self.numbers = self._recognise(episodes)
        pairs = (leaves(self._fields[field]) for field in ("observations", "last_observations"))
        self._final_of = {a[0]: b[0] for (_, a), (_, b) in zip(*pairs, strict=True)}
        self._final_frames = {
            name: self._frames(name, final)
            for name, final in self._final_of.items()
            if name in self._channels_first and name in cameras.sizes
        }

    def _read(self, name: str) -> dict[str, Nest]:
        table = read_table(
            self._folder.file(name), "lerobot", lambda f: f.name not in self._channels_first
        )
        return {f.name: from_arrow(table[f.name], f) for f in table.schema}

    def _recognise(self, episodes: Episodes) -> Rows:
        """By position if all are in their places, or else by a fingerprint that no other has."""
        if has_digests := "version" in self._stated:
            written = self._runs["fingerprint"].tolist()
            names = [name for name in self._stated["fingerprinted"] if name in episodes.arrays]
            found: Any = fingerprints(episodes.lengths, map(episodes.arrays.get, names))
        else:
            written, found = self._runs["lengths"].tolist(), episodes.lengths.tolist()
        ids, count = episodes.ids.tolist(), len(written)
        declared = max(len(self._folder.episodes), ids[-1] + 1)
        pairs = zip(ids, found, strict=True)
        if (
            ids[0] >= 0
            and declared >= count
            and all(written[i] == x for i, x in pairs if i < count)
        ):
            return np.where(episodes.ids < count, episodes.ids, UNRECOGNISED)
        before, now = Counter(written), Counter(found)
        numbers = {x: i for i, x in enumerate(written) if has_digests and before[x] == now[x] == 1}
        return np.array([numbers.get(x, UNRECOGNISED) for x in found], np.int64)

    def _frames(self, camera: str, final: str) -> Column:
        """A camera's final frame of each episode that was written."""
        runs = np.arange(len(self._offsets) - 1)
        if "version" in self._stated:
            with open_parquet(file := self._folder.file(OWN_RUNS), "lerobot") as opened:
                groups = row_groups(file, opened)
            return self._cameras.images(camera, ImageBytes(final, groups, runs))
        if "/" in final or "\\" in final:
            raise StorageError(f"The name {final!r:.80} leads out of the folder.")
        video = Video(self._folder.file(f"{OWN_FOLDER}/{final}.mp4"))
        return VideoColumn([video], 0 * runs, runs, self._cameras.sizes[camera])

    def findings(self, episodes: Episodes) -> list[Finding]:
        """The episodes that are not recognised."""
        message = (
            f"An episode was added or changed after {OWN} wrote the folder, or cannot be told "
            "from another. It is read without a final observation or episode infos."
        )
        rows = offsets_of(episodes.lengths)[:-1][self.numbers == UNRECOGNISED]
        return warning_at("stale-metadata", message, episodes.lengths, rows, OWN)

    def metadata(self) -> dict[str, Any]:
        """The metadata that the writer was given, for the episodes that are there."""
        metadata = dict(self._stated["metadata"])
        if isinstance(seeds := metadata.get(SEEDS), list):
            numbers = self.numbers.tolist()
            metadata[SEEDS] = [seeds[i] if 0 <= i < len(seeds) else None for i in numbers]
        return metadata

    def names_of(self, fields: Iterable[str]) -> set[str]:
        """The names of the arrays of these fields."""
        return {name for field in fields for _, (name, _) in leaves(self._fields[field])}

    def spaces(self, fields: Iterable[str]) -> dict[str, Space[Any]]:
        """The spaces of those among these fields that have one."""
        spec = self.env_spec
        both = {"observations": spec.observation_space, "actions": spec.action_space}
        return {field: both[field] for field in fields if field in both}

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
        is_missing = np.ravel(self._runs[mark][numbers] if mark else 0 * numbers).astype(bool)
        lasts, finals = offsets_of(episodes.lengths)[1:] - 1, {}
        for name, final in self._final_of.items():
            if (frames := self._final_frames.get(name)) is not None:
                finals[name] = where(is_missing, Take(named[name], lasts), Take(frames, numbers))
            elif final in self._runs:
                finals[name] = self._runs[final][numbers]
        return finals

    def columns(
        self, episodes: Episodes, numbers: Rows, named: Mapping[str, Nest]
    ) -> dict[str, Nest]:
        """The nest of each field whose arrays are all there, and those of the infos that are."""
        found = dict(named)
        if numbers[0] != UNRECOGNISED:
            found |= {name: x[numbers] for name, x in self._runs.items()}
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
        field = _BY_ARGUMENT[argument]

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
                return _channels_first(x)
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


def open_own(
    folder: Folder, episodes: Episodes, cameras: Cameras, findings: list[Finding]
) -> Own | None:
    """None for a folder that another program wrote."""
    has_layout = exists(folder.path / OWN_LAYOUT)
    stated = folder.read_json(OWN_LAYOUT) if has_layout else folder.info.get(OWN)
    if stated and expect(stated, dict).get("version", VERSION) != VERSION:
        raise StorageError(f"{OWN_LAYOUT} is from a later release of {OWN}. Upgrade to read it.")
    files = [OWN_RUNS, OWN_STEPS] if has_layout else [OWN_RUNS]
    if stated and all(exists(folder.path / name) for name in files):
        own = Own(folder, stated, episodes, cameras)
        findings += own.findings(episodes)
        return own
    if stated or exists(folder.path / OWN_FOLDER):
        message = (
            f"Part of what {OWN} kept in meta/ is gone, so its spec, final observations and "
            "episode infos are left out. It is read as any other LeRobot folder."
        )
        findings.append(Finding("warning", "stale-metadata", message, field=OWN))
    return None


def _channels_first(frames: Column) -> Column:
    _, height, width, channels = frames.shape
    row_type = RowType(frames.dtype, (channels, height, width))
    return Recast(lambda x: np.ascontiguousarray(np.moveaxis(x, -1, 1)), row_type, frames)
