"""Refusing a folder where our format would hide other data, or would pass for it."""

import re
from pathlib import Path

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import StorageError
from garage_batches.files.errors import failing_as
from garage_batches.files.journal import COMMITTED
from garage_batches.files.paths import PathLike, is_file, locate, names_in
from garage_batches.files.remote.urls import Url
from garage_batches.files.staging import destination, require_finished
from garage_batches.store.manifest import is_stored
from garage_batches.store.remote_transaction import RemoteTransaction
from garage_batches.store.transaction import Transaction

_FILE_SUFFIX = re.compile(
    r"\.(arrow|bag|csv|feather|h5|hdf5|jsonl?|lance|mcap|mp4|np[yz]|parquet|pickle|pkl|pth?"
    r"|safetensors|tfrecord|tsv|zarr|zip)"
)


def begin(path: PathLike, env_spec: EnvSpec | None, *, overwrite: bool) -> Transaction:
    """Start to change a folder that is ours, or may become so."""
    if isinstance(folder := destination(path), Url):
        if is_file(folder):
            raise StorageError(f"Cannot write {folder}: it is a file. Name a folder.")
        require_finished(folder)
    with failing_as("write", folder):
        _require_own_kind(folder)
    kind = RemoteTransaction if isinstance(folder, Url) else Transaction
    return kind(folder, env_spec, overwrite=overwrite)


def is_lerobot(path: PathLike) -> bool:
    """Whether a folder is LeRobot's, or will be once a commit that was killed is finished."""
    with failing_as("write", folder := locate(path)):
        has_info = is_file(folder / "meta/info.json") or is_file(
            folder / COMMITTED / "meta/info.json"
        )
        return has_info and not is_stored(folder)


def _require_own_kind(folder: Path) -> None:
    """Refuse a folder that is in another format, or is named like a file of one. Ours passes."""
    if is_stored(folder):
        return
    if _FILE_SUFFIX.fullmatch(suffix := folder.suffix.lower()):
        raise StorageError(
            f"{folder} is named like a {suffix} file, but would be a folder in the format of "
            "garage_batches. Leave out the suffix, or use write(..., format=...) for another "
            "library's format."
        )
    if all(name.startswith(".") and name != COMMITTED for name in names_in(folder)):
        return
    from garage_batches.datasets.occupant import format_of  # which loads every format

    if name := "lerobot" if is_lerobot(folder) else format_of(folder):
        raise StorageError(
            f"{folder} holds data in the format {name!r}, which ours would hide. Name another "
            "folder. Dataset.concatenate() joins the two."
        )
