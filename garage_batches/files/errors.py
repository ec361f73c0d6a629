"""The errors of the system and of other libraries, as a StorageError that names the file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.files.remote.ranges import forget_fetched
from garage_batches.files.remote.urls import Url


def damaged(path: Path, reason: object) -> StorageError:
    """The error for a file whose bytes are wrong. If they were fetched, they are not kept."""
    forget_fetched(path)
    return StorageError(f"{path} is damaged: {reason}.")


@contextlib.contextmanager
def failing_as(verb: str, path: Path | str) -> Iterator[None]:
    """Turn the system's errors into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def as_storage_error(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes a library raise into a StorageError that names it."""
    try:
        yield
    except (ImportError, Warning):
        raise
    except StorageError as error:
        if not str(error).startswith((str(path), str(path.absolute()))):
            error.args = (Message(f"{path}: ", str(error)),)
        raise
    except Exception as error:
        if isinstance(path, Url) and not path.place.failure:  # an outage is no sign of damage
            forget_fetched(path)
        reason = f"{error} is missing" if type(error) is KeyError else str(error)
        raise StorageError(
            f"{path} cannot be read: {reason or type(error).__name__:.500}"
        ) from error
