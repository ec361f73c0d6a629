"""Files that are opened when they are needed, so that any number can be in use at once.

One thread at a time works on them, and a forked process opens its own.
"""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from garage_batches.core.errors import StorageError
from garage_batches.tables.refusals import FETCH, LFS_POINTER

MAX_OPEN = 64
"""With more files open than this, the one that was used longest ago is closed."""

T = TypeVar("T")


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: OrderedDict[Handle[Any], tuple[Any, contextlib.ExitStack]] = OrderedDict()

    def close(self, handle: "Handle[Any]") -> None:
        with self.lock:
            if (entry := self.open.pop(handle, None)) is not None:
                entry[1].close()


# The last is this process's. Inherited ones are never closed, since a thread that the fork left
# behind may have been in the middle of one of their files.
_POOLS = [_Pool()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _POOLS.append(_Pool()))


class Handle(Generic[T]):
    """A file, as the object that `open(path, stack)` makes of it. `stack` closes it for good.

    Attributes:
        size: Its size in bytes.
    """

    def __init__(
        self,
        path: Path,
        open: Callable[[str, contextlib.ExitStack], T],
        stack: contextlib.ExitStack,
    ) -> None:
        self._path, self._open, self._closed = os.path.abspath(path), open, False
        self._identity = self._stat()
        self.size = self._identity[0]
        stack.callback(self._close)

    @contextlib.contextmanager
    def opened(self) -> Iterator[T]:
        """The open file, which is valid until the block ends."""
        pool = _POOLS[-1]
        with pool.lock:
            if self._closed:
                raise StorageError(f"{self._path} is closed.")
            if self._stat() != self._identity:
                raise StorageError(f"{self._path} has changed since it was opened. Open it again.")
            if self not in pool.open:
                if len(pool.open) >= MAX_OPEN:
                    pool.close(next(iter(pool.open)))
                self._refuse_pointer()
                with contextlib.ExitStack() as stack:
                    pool.open[self] = self._open(self._path, stack), stack.pop_all()
            pool.open.move_to_end(self)
            yield pool.open[self][0]

    def _refuse_pointer(self) -> None:
        if self.size < 1024 and Path(self._path).read_bytes().startswith(LFS_POINTER):
            raise StorageError(FETCH)

    def _stat(self) -> tuple[int, int]:
        status = os.stat(self._path)
        return status.st_size, status.st_mtime_ns

    def _close(self) -> None:
        self._closed = True
        _POOLS[-1].close(self)
