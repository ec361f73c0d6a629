"""The manifest: the one file that says what a folder holds. See docs/reference/format.md."""

import collections
import contextlib
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from garage_batches.batches.constructor import check_arguments
from garage_batches.batches.runs import EpisodeBatch, RunBatch, TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError, place
from garage_batches.core.nest import leaves, map_leaves
from garage_batches.core.unknown import KNOWN, NAMES, Unknown
from garage_batches.files.errors import damaged, failing_as
from garage_batches.files.file import File, open_file
from garage_batches.files.paths import can_list, is_file, names_in, size_of
from garage_batches.files.remote.requests import ChangedError
from garage_batches.files.remote.urls import Url
from garage_batches.store.files import FileSet, files_from_json, union_of
from garage_batches.store.metadata import NO_METADATA, Metadata, check_metadata
from garage_batches.store.shards import SHARD_NAME, Shard, file_sizes
from garage_batches.store.spec_json import MALFORMED, expect, spec_from_json, spec_to_json

MANIFEST = "manifest.json"
BUFFER = "trajectory_buffer"
VERSION = 3
MAX_BYTES = 1 << 27
_COMMITS_OUTLASTED = 8
TYPES = {cls.__name__: cls for cls in (EpisodeBatch, TrajectoryBatch, TimeStepBatch, SegmentBatch)}


class NewerVersionError(StorageError):
    """A manifest that a later release wrote."""


class Manifest(NamedTuple):
    """The type of the stored batch, its spec, its shards in order, and the metadata.

    `unknown` is that of transitions. Runs and segments have their own in their fields.
    """

    cls: Any
    env_spec: EnvSpec
    shards: list[Shard]
    metadata: Metadata = NO_METADATA
    unknown: Unknown = KNOWN

    @property
    def is_buffer(self) -> bool:
        """Whether its shards are the tables of a saved `TrajectoryBuffer`, and not runs."""
        return BUFFER in self.metadata and not self.env_spec._observation_leaves

    def sizes_on_disk(self) -> dict[str, int]:
        """The bytes in the files of each array, by its place: `observations['image']`."""
        totals: dict[str, int] = collections.defaultdict(int)
        for shard, sizes in zip(self.shards, file_sizes(self.shards), strict=True):
            for field, nest in shard.files.by_field():
                for path, file in leaves(nest):
                    size = sizes[file.name] + sizes.get(file.records_name, 0)
                    totals[place(field.argument, path)] += size
        return dict(totals)

    def encode(self, **more: str) -> bytes:
        """The file's bytes, with any more entries, which readers ignore."""
        layouts = {files: index for index, files in enumerate(file_sets(self.shards))}
        document = {
            "format": "garage_batches",
            "version": VERSION,
            "type": self.cls.__name__,
            **more,
            "env_spec": spec_to_json(self.env_spec),
            **({"metadata": self.metadata} if self.metadata else {}),
            **({"unknown": sorted(self.unknown)} if self.unknown else {}),
            "layouts": [json.loads(files.text) for files in layouts],
            "shards": [
                {"name": s.name, "layout": layouts[s.files], "rows": s.rows, "crc32": s.crc32}
                | ({"bytes": s.sizes} if s.sizes else {})
                | ({"marked": True} if s.marked else {})
                for s in self.shards
            ],
        }
        data = seal(json.dumps(document, allow_nan=False).encode()[:-1])
        if len(data) > MAX_BYTES:
            raise StorageError(f"The manifest would pass the limit of {MAX_BYTES:,} bytes.")
        return data


def seal(body: bytes) -> bytes:
    """Close an open JSON object with the checksum of all that precedes it."""
    return body + b', "crc32": "%08x"}' % zlib.crc32(body)


def file_sets(shards: Iterable[Shard]) -> list[FileSet]:
    """The distinct sets of files, in order."""
    return list(dict.fromkeys(shard.files for shard in shards))


def require_runs(folder: Path, manifest: Manifest) -> None:
    """Refuse a folder that holds transitions or a segment."""
    if not issubclass(manifest.cls, RunBatch):
        has_runs = manifest.cls is SegmentBatch
        remedy = " To store a segment as runs, save its to_trajectories()." if has_runs else ""
        raise StorageError(
            f"{folder} holds a {manifest.cls.__name__}, but this needs runs: an EpisodeBatch or a "
            f"TrajectoryBatch. load() reads any type.{remedy}"
        )


def is_stored(path: Path) -> bool:
    """Whether `path` is a folder in the stored format, damaged or not."""
    with failing_as("read", path):
        if re.match(rb'\s*{\s*"format":\s*"garage_batches"', _first_bytes(path)):
            return True
        return can_list(path) and any(map(SHARD_NAME.fullmatch, names_in(path)))


def _first_bytes(folder: Path) -> bytes:
    if isinstance(folder, Url):  # where a failure does not mean that there is no manifest
        return _remote_bytes(folder, 100) if is_file(folder / MANIFEST) else b""
    with contextlib.suppress(OSError), open_file(folder / MANIFEST) as file:
        return file.read(100) or b""
    return b""


def manifest_bytes(folder: Path) -> bytes:
    """The contents of a folder's manifest."""
    with failing_as("read", path := folder / MANIFEST):
        if (size := size_of(path)) > MAX_BYTES:
            raise StorageError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        if isinstance(folder, Url):
            return _remote_bytes(folder, MAX_BYTES)
        with open_file(path) as file:
            return file.readall() if size else b""


def _remote_bytes(folder: Url, stop: int) -> bytes:
    """A writer may commit between the look-up and the read. The folder is then looked at anew."""
    for _ in range(_COMMITS_OUTLASTED):
        with contextlib.suppress(ChangedError):
            return File(folder / MANIFEST).read(0, stop)
        folder.place.forget()
    return File(folder / MANIFEST).read(0, stop)


def read_manifest(folder: Path) -> Manifest:
    """Read and check the manifest of a folder that is wanted for its batch."""
    if (manifest := read_any_manifest(folder)).is_buffer:
        raise StorageError(
            f"{folder} holds a saved TrajectoryBuffer. Open it with TrajectoryBuffer.load(), "
            "whose to_trajectories() gives its runs."
        )
    return manifest


def read_any_manifest(folder: Path) -> Manifest:
    """Read and check a folder's manifest. Nothing else is opened."""
    return parse_manifest(folder / MANIFEST, manifest_bytes(folder))


def parse_manifest(path: Path, data: bytes) -> Manifest:
    """Check the manifest that was read from `path`."""
    try:
        document = expect(json.loads(data), dict)
        if document.get("format") != "garage_batches":
            raise StorageError(f"{path} is not a garage_batches manifest.")
        if (version := expect(document["version"], int)) > VERSION:
            raise NewerVersionError(
                f"{path} has format version {version}, but this release of garage_batches reads "
                f"up to version {VERSION}. Upgrade the package."
            )
        # The second form undoes what an editor or a formatter does to white space.
        forms = (data, json.dumps(document).encode())
        if not version or not any(form == seal(form[: -len(seal(b""))]) for form in forms):
            raise ValueError("it does not match its checksum, so it was edited or altered")
        return _parse(document)
    except MALFORMED as error:
        reason = {KeyError: f"{error} is missing or unknown", RecursionError: "it nests too deeply"}
        raise damaged(path, reason.get(type(error), error)) from error


def _parse(document: dict[str, Any]) -> Manifest:
    cls, env_spec = TYPES[document["type"]], spec_from_json(document["env_spec"])
    unknown = frozenset(expect(document.get("unknown", []), list))
    if not unknown <= set(NAMES if cls is TimeStepBatch else ()):
        raise ValueError(f"{document['unknown']!r:.80} is not what can be unknown")
    layouts = [files_from_json(cls, node) for node in expect(document["layouts"], list)]
    for files in layouts:  # each must fit the spec, as the arrays of an empty batch would
        empty = {
            field.argument: map_leaves(lambda x: x.row_type.zeros((0,)), nest)
            for field, nest in files.by_field()
        }
        check_arguments(cls, empty | {"env_spec": env_spec, "unknown": unknown})
    if issubclass(cls, RunBatch) and len(layouts) > 1:
        union_of([files.layout for files in layouts], env_spec)
    names = [{file.name for _, file in files} for files in layouts]
    encoded = [{file.records_name for _, file in files if file.codec} for files in layouts]
    if any(encoded) and document["version"] < 2:
        raise ValueError("it names a codec, which version 1 lacks")
    axes: set[str] = {field.axis for field in layouts[0].fields}
    shards = []
    for node in expect(document["shards"], list):
        name, index = expect(node["name"], str), expect(node["layout"], int)
        if not SHARD_NAME.fullmatch(name):
            raise ValueError(f"{name!r:.80} is not the name of a shard inside this folder")
        rows = {axis: expect(node["rows"][axis], int) for axis in sorted(axes)}
        if expect(node["crc32"], dict).keys() != names[index]:
            raise ValueError(f"the checksums of {name} are not those of its layout's files")
        crc32 = {file: expect(number, int) for file, number in node["crc32"].items()}
        if expect(node.get("bytes", {}), dict).keys() != encoded[index]:
            raise ValueError(f"the sizes of {name} are not those of its layout's record files")
        sizes = {file: expect(node["bytes"][file], int) for file in encoded[index]}
        marked = expect(node.get("marked", False), bool)
        shards.append(Shard(name, layouts[index], rows, crc32, sizes, marked))
    if len({shard.name for shard in shards}) != len(shards) or not shards:
        raise ValueError("it lists a shard twice, or none")
    if len(shards) > 1 and not (issubclass(cls, RunBatch) and all(s.rows["run"] for s in shards)):
        raise ValueError("it lists several shards, but not all of them hold runs")
    return Manifest(cls, env_spec, shards, check_metadata(document.get("metadata")), unknown)
