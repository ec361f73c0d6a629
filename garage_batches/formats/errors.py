"""How reading and writing stop: at a damaged file, at invalid contents, or at Ctrl-C."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from garage_batches.audit.findings import NOWHERE, Finding, Places
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place


class InvalidData(BatchError, StorageError):
    """A file whose contents cannot form a batch."""

    finding: Finding


def refusal(finding: Finding) -> InvalidData:
    """The exception for a finding."""
    row = int(finding.places[0, 1]) if len(finding.places) else None
    error = InvalidData(str(finding), finding.field, finding.path, row)
    error.finding = finding
    return error


def wrong_size(name: str, path: KeyPath, wanted: int, got: int, at: Places = NOWHERE) -> Finding:
    """The finding for an array whose rows do not match the steps."""
    message = (
        f"{place(name, path)} has the wrong number of rows: {wanted:,} expected, {got:,} found."
    )
    return Finding("error", "lengths", message, at, name, path)


@contextlib.contextmanager
def as_storage_error(path: Path) -> Iterator[None]:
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


_discarded = threading.local()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Keep a Ctrl-C that Python would discard, for `check_interrupt` or the block's end to raise.

    Python discards an exception in a finalizer or a weakref callback. h5py runs such a callback
    for every object that it closes, so with many small episodes an interrupt often lands in one.
    """
    usual = sys.unraisablehook

    def keep(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            _discarded.interrupt = True
        else:
            usual(unraisable)

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    try:
        sys.unraisablehook = keep
        yield
    finally:
        sys.unraisablehook = usual
        check_interrupt()


def check_interrupt() -> None:
    """Raise the interrupt that `interruptible` has kept, if there is one."""
    if getattr(_discarded, "interrupt", False):
        _discarded.interrupt = False
        raise KeyboardInterrupt
