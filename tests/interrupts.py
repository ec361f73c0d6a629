"""Ctrl-C at every line of the package that a call runs. Outside `make test-slow`, at every fifth.

::

    for interrupt in at_every_line():
        buffer = make_buffer()
        with interrupt:
            buffer.add(steps)
        assert is_whole(buffer), interrupt
"""

import itertools
import os
import sys

import garage_batches

_PACKAGE = os.path.dirname(garage_batches.__file__) + os.sep
STRIDE = 1 if os.environ.get("GARAGE_BATCHES_EXHAUSTIVE") else 5


class Interrupt:
    """A block in which the package's `n`-th line, from 0, raises `KeyboardInterrupt` instead.

    The block catches that interrupt, and fails if the package swallows it. Only the calling
    thread is interrupted, and only once. `place` is the line, or None if the block ran too few.
    """

    def __init__(self, n, *within):
        self.n, self.place = n, None
        self._prefixes = tuple(_PACKAGE + path.replace("/", os.sep) for path in within) or _PACKAGE
        self._lines = 0

    def __repr__(self):
        return f"<interrupt {self.n} at {self.place}>"

    def __enter__(self):
        self._tracer = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._tracer)
        assert self.place is None or kind is not None, f"{self} was swallowed"
        return self.place is not None and kind is KeyboardInterrupt

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename.startswith(self._prefixes) else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            if self._lines == self.n:
                self.place = f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}"
                raise KeyboardInterrupt  # Python stops tracing when a tracer raises.
            self._lines += 1
        return self._on_line


def at_every_line(*within):
    """An `Interrupt` for each line in turn, and last, one that lets its block finish.

    Paths, such as "store/", count only the lines of the files whose paths start with one.
    """
    for n in itertools.count(0, STRIDE):
        interrupt = Interrupt(n, *within)
        yield interrupt
        if interrupt.place is None:
            assert n > 0, "the block ran no line of the package"
            return
