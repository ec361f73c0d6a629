"""Which format a folder is in already, before anything is stored there."""

import contextlib
from pathlib import Path

from garage_batches.core.errors import StorageError
from garage_batches.files.errors import as_storage_error
from garage_batches.formats import episode_npz, episodes
from garage_batches.formats.registry import detect
from garage_batches.tables.source import Location


def format_of(folder: Path) -> str | None:
    """The name of the format that `read` would find, or None if it holds no data set."""
    with (
        contextlib.suppress(StorageError, ImportError),
        as_storage_error(folder),
        contextlib.ExitStack() as stack,
    ):
        found = detect(Location(folder, stack))
        is_guess = found in (episode_npz.FORMAT, episodes.FORMAT)
        files = episodes.files_of(folder, []) if is_guess else []
        if not files or any(map(_has_actions, files)):
            return found.name
    return None


def _has_actions(file: Path) -> bool:
    """A file that is taken for an episode may as well hold a network's weights."""
    with contextlib.suppress(StorageError), as_storage_error(file), contextlib.ExitStack() as stack:
        return Location(file, stack).has("action", "actions")
    return False
