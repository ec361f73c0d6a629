"""ALOHA's and ACT's folders of `episode_N.hdf5`."""

import re
from pathlib import Path

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.columns import Column
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.nest import Nest, map_with_paths
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import hdf5
from garage_batches.files.containers.images import Images
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import files_in, is_folder
from garage_batches.tables.episodes import HDF5_SUFFIXES, as_metadata, episode, usual_names
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.raw import RawTable
from garage_batches.tables.source import Format, Location, Options, RawData


def _is_episode(path: Path) -> bool:
    return bool(re.fullmatch("episode_[0-9]+", path.stem))


def _detect(location: Location) -> bool:
    """One episode's file will do. A D4RL file may have any extra keys, but has `terminals`."""
    if not location.start.startswith(hdf5.SIGNATURE):
        return any(map(_is_episode, files_in(location.path, *HDF5_SUFFIXES)))
    if not (location.has("action") and location.has("observations")) or location.has("terminals"):
        return False
    seen = location.keys["observations"]
    return isinstance(seen, dict) and ("qpos" in seen or "images" in seen)


def _open(location: Location, options: Options) -> RawData:
    found = files_in(location.path, *HDF5_SUFFIXES)
    paths = list(filter(_is_episode, found)) or found or [location.path.absolute()]
    if is_folder(paths[0]):
        raise StorageError("The folder has no episode_N.hdf5.")
    findings = []
    if others := [path.name for path in found if _is_episode(paths[0]) and not _is_episode(path)]:
        message = f"Only episode_N.hdf5 is read, so {others!s:.200} are left out."
        findings.append(Finding("warning", "skipped", message))
    with as_storage_error(first := paths[min(options.only or [0])]):
        metadata = as_metadata(getattr(Location(first, location.stack).keys, "attributes", {}))
    return RawData.by_episode(
        lambda path: _episode(path, location, options), paths, options
    )._replace(
        findings=findings,
        metadata=metadata,
    )


def _holds_bytes(column: Column) -> bool:
    """Whether each row is a string of bytes, or has more of them than a vector would."""
    if len(column.shape) == 1:
        return column.dtype.kind in "OS"
    return len(column.shape) == 2 and column.dtype == np.uint8 and column.shape[1] >= 64


def _episode(path: Path, location: Location, options: Options) -> RawTable:
    def decoded(at: KeyPath, x: Nest) -> Nest:
        name = "/".join(map(str, at))
        if "image" not in name or not _holds_bytes(x):
            return x
        # The cameras give RGB, which OpenCV's encoder takes for BGR.
        return Images(x, f"{name} in {path.name}", "hdf5", reverse_channels=True)

    with as_storage_error(path):
        named = dict(map_with_paths(decoded, dict(Location(path, location.stack).keys)))
        named.pop("compress_len", None)  # an image says itself where it ends
        defaults = usual_names(
            named,
            options.columns,
            observations=["observations"],
            actions=["action", "actions"],
            rewards=["reward", "rewards"],
        )
        return episode(map_columns(named, defaults, options.columns), Ending.UNKNOWN)


FORMAT = Format("aloha", _detect, _open, options=("columns",))
