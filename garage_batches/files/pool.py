"""The process's open handles, of which only so many are kept, however many files are in use.

A handle is lent to one thread at a time, and a thread that finds none idle opens another. So no
read waits for another, and the pool's lock is held only to take a handle out or put one back.
"""

import contextlib
import os
import threading
from typing import Any, NamedTuple

MAX_OPEN = 64
"""Idle handles are closed, the one that was used longest ago first, beyond this total weight."""


class Handle(NamedTuple):
    """What `opener` made of `file`, what closes that, and its share of `MAX_OPEN`."""

    file: object
    opener: object
    value: Any
    stack: contextlib.ExitStack
    weight: int


class Pool:
    """The idle handles."""

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may close a data set at any point.
        self._lock = threading.RLock()
        self._idle: dict[int, Handle] = {}
        self._inherited: list[object] = []

    def take(self, file: object, opener: object) -> Handle | None:
        """Remove the handle of this kind that was used last, if there is one."""
        with self._lock:
            for handle in reversed([*self._idle.values()]):
                if handle.file is file and handle.opener == opener:
                    return self._idle.pop(id(handle), None)
        return None

    def put(self, handle: Handle) -> None:
        """Keep a handle for its next use. That may push out the oldest."""
        with self._lock:
            self._idle[id(handle)] = handle
            idle = [*self._idle.values()]
        excess = sum(other.weight for other in idle) - MAX_OPEN
        for oldest in idle:
            if excess <= 0:
                break
            excess -= oldest.weight
            self._close(oldest)

    def close(self, file: object = None) -> None:
        """Close the idle handles of a file, or all."""
        with self._lock:
            idle = [*self._idle.values()]
        for handle in idle:
            if file is None or handle.file is file:
                self._close(handle)

    def _close(self, handle: Handle) -> None:
        with self._lock:
            is_idle = self._idle.pop(id(handle), None) is not None
        if is_idle:
            handle.stack.close()

    def _after_fork(self) -> None:
        """A child shares the positions of its parent's files, so it opens its own."""
        # Those are never closed: a thread that the fork left behind may hold their library's lock.
        self._inherited.append(self._idle)
        self._lock, self._idle = threading.RLock(), {}


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._after_fork)
