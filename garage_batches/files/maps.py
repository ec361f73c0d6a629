"""Memory maps of files."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from io import FileIO

import numpy as np
from numpy.typing import NDArray

from garage_batches.files.paths import size_of

PAGE_BYTES = mmap.PAGESIZE

MAX_MAPPED_FILES = 20_000
"""For the whole process. Linux allows 65,530 maps, and a file takes two with the gap after it."""

_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; the mmap module lacks it

# The address of each mapped file. Threads share it, and change it only by single, atomic calls.
_mapped: set[int] = set()


class AddressSpace:
    """A range of addresses, which `memory` views, to map files into side by side.

    Raises:
        OSError: The system has no room for it, or is Windows, where each file is mapped by itself.
    """

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":
            raise OSError("Windows cannot map files side by side")
        space = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory: NDArray[np.uint8] = np.frombuffer(space, np.uint8)
        self._addresses: list[int] = []
        weakref.finalize(self, _mapped.difference_update, self._addresses)

    def place(self, file: FileIO, offset: int) -> None:
        """Map a whole file at `offset`, a multiple of `PAGE_BYTES`. It may be closed afterwards."""
        address, size = self.memory.ctypes.data + offset, size_of(file.fileno())
        self._addresses.append(address)
        _mapped.add(address)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _c_mmap()(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def can_map() -> bool:
    """Whether the process may keep one more file mapped."""
    return len(_mapped) < MAX_MAPPED_FILES


def map_file(file: FileIO) -> mmap.mmap:
    """A read-only map of one file, wherever the system puts it. The file keeps its position."""
    position = file.tell()
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    file.seek(position)  # Windows rewinds it
    return mapped


@functools.cache
def _c_mmap() -> "ctypes._NamedFuncPointer":
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return call
