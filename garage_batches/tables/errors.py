"""How reading and writing stop: at invalid contents, or at Ctrl-C."""

import contextlib
import signal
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
    """Remember a Ctrl-C, for `check_interrupt` or the block's end to raise if it was discarded.

    Python discards an exception in a weakref callback, and h5py runs one for every object that it
    closes. Compiled code that calls back into Python may discard one too.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    handler, hook = signal.getsignal(signal.SIGINT), sys.unraisablehook

    def on_signal(*_: object) -> None:
        _main_thread.interrupted = True
        raise KeyboardInterrupt

    def on_discarded(discarded: "sys.UnraisableHookArgs") -> None:
        if issubclass(discarded.exc_type, KeyboardInterrupt):
            _main_thread.interrupted = True
        else:
            hook(discarded)

    is_default = handler is signal.default_int_handler  # a program's own handler stays
    try:
        sys.unraisablehook = on_discarded
        if is_default:
            signal.signal(signal.SIGINT, on_signal)
        yield
    finally:
        sys.unraisablehook = hook
        if is_default:
            signal.signal(signal.SIGINT, handler)
        check_interrupt()


def check_interrupt() -> None:
    """Raise the interrupt that `interruptible` has remembered, if there is one."""
    if getattr(_main_thread, "interrupted", False):
        _main_thread.interrupted = False
        raise KeyboardInterrupt
