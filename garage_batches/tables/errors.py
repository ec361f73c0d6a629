"""How reading and writing stop: at invalid contents, or at Ctrl-C."""

import contextlib
import sys
import threading
from collections.abc import Iterator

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


_main_thread = threading.local()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Remember a Ctrl-C that Python discards, for `check_interrupt` or the block's end to raise.

    It discards an exception in a weakref callback, and h5py runs one for every object that it
    closes. About one Ctrl-C in twenty would be lost while a Minari set is read.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    hook = sys.unraisablehook

    def on_discarded(discarded: "sys.UnraisableHookArgs") -> None:
        if issubclass(discarded.exc_type, KeyboardInterrupt):
            note_interrupt()
        else:
            hook(discarded)

    try:
        sys.unraisablehook = on_discarded
        yield
    finally:
        sys.unraisablehook = hook
        check_interrupt()


def note_interrupt() -> None:
    """Have the next `check_interrupt` raise."""
    _main_thread.interrupted = True


def check_interrupt() -> None:
    """Raise the interrupt that `interruptible` has remembered, if there is one."""
    if getattr(_main_thread, "interrupted", False):
        _main_thread.interrupted = False
        raise KeyboardInterrupt
