"""Telling the formats apart, by a file's first bytes and then by its keys."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.formats import hdf5, minari, npz, parquet
from garage_batches.formats.d3rlpy import open_d3rlpy
from garage_batches.formats.d4rl import open_d4rl
from garage_batches.formats.imitation import open_imitation
from garage_batches.formats.sb2 import open_sb2
from garage_batches.formats.stored import open_stored
from garage_batches.formats.table import Options, Source
from garage_batches.store.manifest import is_stored
from garage_batches.store.system import PathLike

_BY_PATH = {"dataset": open_stored, "minari": minari.open_minari, "parquet": parquet.open_parquet}
_BY_KEYS = {"d4rl": open_d4rl, "d3rlpy": open_d3rlpy, "imitation": open_imitation, "sb2": open_sb2}
# The first of these keys that a file has gives its format. A D4RL file may have any extra keys.
_MARKS = {
    "timeouts": "d4rl",
    "episode_terminals": "d3rlpy",
    "discrete_action": "d3rlpy",
    "observations": "d4rl",
    "num_episodes": "d3rlpy",
    "acts": "imitation",
    "episode_starts": "sb2",
    "episode_0": "minari",
}
FORMATS = (*_BY_PATH, *_BY_KEYS)


def find(path: PathLike) -> Path:
    """The file or folder at `path`, or else the local Minari data set of that id."""
    given = Path(path).expanduser()
    if os.path.exists(given):
        return given
    if ".." not in given.parts and os.path.isdir(minari.home() / given / "data"):
        return minari.home() / given
    raise StorageError(f"{given} does not exist, and is not the id of a local Minari data set.")


def open_source(
    path: Path, format: str | None, options: Options, stack: contextlib.ExitStack
) -> tuple[str, Source]:
    """Open a data set for as long as `stack` lasts, and name its format."""
    if not (path.is_dir() or path.is_file()):
        raise StorageError("It is neither a file nor a folder.")
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
    format = format or _by_path(path, start)
    if format in _BY_PATH:
        return format, _BY_PATH[format](path, stack)
    keys: Mapping[str, Nest]
    if start.startswith(hdf5.SIGNATURE):
        keys = hdf5.Hdf5(path, stack)
    elif start.startswith(npz.SIGNATURE):
        keys = npz.open_npz(path, stack)
    elif start.startswith(b"version https://git-lfs"):
        raise StorageError("It is a Git LFS pointer. Fetch the data with git lfs pull.")
    else:
        raise StorageError("It is not an HDF5, .npz or Parquet file. Pickles are never loaded.")
    format = format or next((name for mark, name in _MARKS.items() if mark in keys), None)
    if format is None:
        raise StorageError(f"Its keys, {list(keys)!s:.200}, are those of no known format.")
    if format in _BY_PATH:
        return format, _BY_PATH[format](path, stack)
    return format, _BY_KEYS[format](keys, options)


def _by_path(path: Path, start: bytes) -> str | None:
    if path.is_dir():
        if is_stored(path):
            return "dataset"
        if minari.data_folder(path):
            return "minari"
        raise StorageError(f"The folder has neither manifest.json nor Minari's {minari.METADATA}.")
    if path.name in (minari.METADATA, minari.MAIN_FILE):
        return "minari"
    return "parquet" if start.startswith(parquet.SIGNATURE) else None
