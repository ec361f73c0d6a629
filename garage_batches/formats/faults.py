"""How a reader says that a file is damaged or invalid."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from garage_batches.audit.findings import NOWHERE, Finding, Places
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place


class InvalidData(BatchError, StorageError):
    """A file whose contents cannot form a batch."""

    finding: Finding


def refusal(finding: Finding, advice: str = "") -> InvalidData:
    """The exception for a finding."""
    row = int(finding.places[0, 1]) if len(finding.places) else None
    error = InvalidData(f"{finding}{advice}", finding.field, finding.path, row)
    error.finding = finding
    return error


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes a library raise into a StorageError that names it."""
    try:
        yield
    except (ImportError, Warning):
        raise
    except StorageError as error:
        if not str(error).startswith(str(path)):
            error.args = (f"{path}: {error}",)
        raise
    except Exception as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error)
        raise StorageError(
            f"{path} cannot be read: {reason or type(error).__name__:.500}"
        ) from error


def wrong_size(name: str, path: KeyPath, wanted: int, got: int, at: Places = NOWHERE) -> Finding:
    """The finding for an array whose rows do not match the steps."""
    message = (
        f"{place(name, path)} has the wrong number of rows: {wanted:,} expected, {got:,} found."
    )
    return Finding("error", "lengths", message, at, name, path)
