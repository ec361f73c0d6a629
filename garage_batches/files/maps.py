"""Memory maps of files."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import IO, TypeVar

import numpy as np
from numpy.typing import NDArray

PAGE_BYTES = mmap.PAGESIZE

_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; the mmap module lacks it

T = TypeVar("T")


class Allowance:
    """Something of which the process may use only so much."""

    def __init__(self, limit: int) -> None:
        # Threads share this, and change it only by single, atomic calls.
        self._limit, self._spent = limit, dict[int, int]()

    def has(self, amount: int) -> bool:
        """Whether so much is left."""
        return sum([*self._spent.values()]) + amount <= self._limit

    def spend(self, amount: int, owner: T) -> T:
        """Count so much as used until `owner` is collected, and give that back."""
        self._spent[id(owner)] = amount
        weakref.finalize(owner, self._spent.pop, id(owner))
        return owner


FILES = Allowance(40_000)
"""The files that may be mapped. Linux allows a process 65,530 maps."""


class AddressSpace:
    """A range of addresses, which `memory` views, to map files into side by side.

    Raises:
        OSError: The system has no room for it, or is Windows.
    """

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":
            raise OSError("Windows cannot map files side by side")
        self._space = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory: NDArray[np.uint8] = np.frombuffer(self._space, np.uint8)

    def release(self) -> None:
        """Have its pages no longer count as the process's. They stay mapped, and in the cache."""
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # the process has locked its memory
                self._space.madvise(mmap.MADV_DONTNEED)

    def place(self, file: IO[bytes], start: int, stop: int) -> None:
        """Map a file at `start`. It may be closed afterwards.

        Both bounds are multiples of `PAGE_BYTES`. The map goes on past the file's end, to `stop`,
        since a gap before the next file would count as another map.
        """
        address, flags = self.memory.ctypes.data + start, mmap.MAP_SHARED | _MAP_FIXED
        if _c_mmap()(address, stop - start, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _c_mmap() -> "ctypes._NamedFuncPointer":
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return call
