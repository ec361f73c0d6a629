"""The `garage-batches` command. docs/reference/command.md describes it."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from garage_batches.cli.arguments import parser
from garage_batches.cli.terminal import WrongCall, complain
from garage_batches.core.errors import BatchError, BoundsWarning, DataWarning, StorageError
from garage_batches.tables.errors import interruptible, note_interrupt

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Gives 0 for success, 1 for bad data or a failure, 2 for a wrong call."""
    try:
        arguments = parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    with warnings.catch_warnings():
        for category in (BoundsWarning, DataWarning):
            warnings.simplefilter("default", category)
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            with _noting_interrupts(), interruptible():
                status: int = arguments.run(arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `check | head`; Python would flush once more on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except KeyboardInterrupt:
            complain("error", "Interrupted.")
            return 130
        except (WrongCall, StorageError, BatchError, ImportError, OSError, MemoryError) as error:
            complain("error", str(error) or type(error).__name__)
            return 2 if isinstance(error, WrongCall) else 1
    return status


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[None]:
    """Stop at Ctrl-C even if a policy or an environment catches it. Another's handler stays."""

    def on_signal(*_: object) -> None:
        note_interrupt()
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_signal))
        yield
