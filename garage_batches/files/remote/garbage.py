"""Pausing the garbage collector while h5py reads a remote file.

h5py holds one lock for the whole process while it waits for bytes, and each of its objects takes
that lock when it is freed. A collection runs in whichever thread is busy. If that is the thread of
requests, and the garbage has such an object, each thread waits for the other for ever.
"""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 5


class _Pauses:
    def __init__(self) -> None:
        self._lock, self._count, self._was_enabled = threading.RLock(), 0, False
        self._collecting: dict[str, object] = {}

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """No collection is under way in this block. Any number of threads may be in it."""
        with self._lock:
            if self._finished not in gc.callbacks:
                # The first is not Python code, so no other thread can run before it has.
                gc.callbacks[:0] = self._collecting.__setitem__, self._finished
            if not self._count:
                self._was_enabled = gc.isenabled()
            self._count += 1
        try:
            gc.disable()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while self._collecting and time.monotonic() < deadline:
                time.sleep(0.001)
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count and self._was_enabled:
                    gc.enable()

    def _finished(self, phase: str, _: object) -> None:
        if phase == "stop":
            self._collecting.clear()

    def _after_fork(self) -> None:
        if self._count and self._was_enabled:
            gc.enable()
        self._lock, self._count = threading.RLock(), 0
        self._collecting.clear()


_PAUSES = _Pauses()
paused = _PAUSES.pause
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PAUSES._after_fork)
