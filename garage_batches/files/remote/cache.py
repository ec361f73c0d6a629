"""The cache on disk: blocks of remote files, which any number of processes share.

Each entry holds what has been fetched of one stretch of one version of a file. It has a table of
where each block lies in it, with the block's checksum, and then the blocks as they came. Readers
take no lock: a block that is torn, cut short or of another file fails its checksum, and is fetched
again. Writers take turns, and count their bytes before they write them.
"""

import contextlib
import itertools
import os
import re
import shutil
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Literal, NamedTuple, Self

from garage_batches.files.locks import lock, unlock

BLOCK_BYTES = 4096
DEFAULT_GIGABYTES = 10
SPARE_BYTES = 1 << 30
"""Nothing is cached on a disk that has less than this free."""

_ROW_BYTES = 8  # a block's position in its entry, in blocks, and its checksum
_BLOCKS = BLOCK_BYTES // _ROW_BYTES  # to an entry, so that the table is one block
_ENTRY = re.compile(r"[0-9a-f]{32}-\d+\.blocks")
_COUNT = "garage_batches.count"
_PATIENCE_SECONDS = 2


class Cache(NamedTuple):
    """A folder whose entries take at most `limit` bytes. If it fails, nothing is cached."""

    folder: str
    limit: int

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | Literal[False] | None) -> Self | None:
        """The cache that a `cache` argument names."""
        if folder is False:
            return None
        if folder is None:
            home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            folder = os.environ.get("GARAGE_BATCHES_CACHE") or Path(home, "garage_batches")
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise TypeError("cache must be a local folder, None for the usual one, or False.")
        stated = os.environ.get("GARAGE_BATCHES_CACHE_GB") or DEFAULT_GIGABYTES
        try:
            limit = int(float(stated) * 1e9)
        except (ValueError, OverflowError):
            raise ValueError(f"GARAGE_BATCHES_CACHE_GB must be a number, not {stated!r}.") from None
        return cls(os.path.abspath(os.path.expanduser(folder)), limit)

    def get(self, file: str, blocks: range) -> list[tuple[int, bytes]]:
        """What it has of some blocks of a file, in runs: the number of the first, and the bytes."""
        found, seed = [], zlib.crc32(file.encode())
        for path, part in self._entries(file, blocks):
            with contextlib.suppress(OSError, struct.error), FileIO(path) as entry:
                entry.seek(part.start % _BLOCKS * _ROW_BYTES)
                rows = struct.unpack(f"<{2 * len(part)}I", entry.read(len(part) * _ROW_BYTES))
                places, checksums = rows[::2], list(rows[1::2])
                breaks = [i for i in range(1, len(part)) if places[i] != places[i - 1] + 1]
                for start, stop in itertools.pairwise([0, *breaks, len(part)]):
                    if places[start]:
                        entry.seek(places[start] * BLOCK_BYTES)
                        data = entry.read((stop - start) * BLOCK_BYTES)
                        if _checksums(data, seed + part[start]) == checksums[start:stop]:
                            found.append((part[start], data))
        return found

    def put(self, runs: Iterable[tuple[str, int, bytes]]) -> None:
        """Keep runs of blocks, each with its file and number, in place of the oldest entries."""
        parts, room = [], self.limit - BLOCK_BYTES  # less the count's own file
        for file, first, data in runs:
            count = -(-len(data) // BLOCK_BYTES)
            view = memoryview(data.ljust(count * BLOCK_BYTES, b"\0"))
            for path, part in self._entries(file, range(first, first + count)):
                span = slice((part.start - first) * BLOCK_BYTES, (part.stop - first) * BLOCK_BYTES)
                parts.append((path, zlib.crc32(file.encode()), part.start, view[span]))
        totals = itertools.accumulate(len(part[-1]) + BLOCK_BYTES for part in parts)
        if not (fitting := [total for total in totals if total <= room]):
            return
        with contextlib.suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            if shutil.disk_usage(self.folder).free >= SPARE_BYTES:
                with self._turn() as counter:
                    used = self._reserve(counter, fitting[-1], room)
                    _note(counter, used + sum(_append(*part) for part in parts[: len(fitting)]))

    def discard(self, file: str, size: int) -> None:
        """Delete what it has of a file of so many bytes. The next scan corrects the count."""
        for path, _ in self._entries(file, range(-(-size // BLOCK_BYTES))):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _entries(self, file: str, blocks: range) -> Iterator[tuple[str, range]]:
        for number in range(blocks.start // _BLOCKS, -(-blocks.stop // _BLOCKS)):
            start, stop = number * _BLOCKS, (number + 1) * _BLOCKS
            part = range(max(start, blocks.start), min(stop, blocks.stop))
            yield f"{self.folder}/{file}-{number}.blocks", part

    @contextlib.contextmanager
    def _turn(self) -> Iterator[FileIO]:
        """The locked file that counts the entries' bytes."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                count = lock(Path(self.folder, _COUNT))
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.001)
        try:
            yield count
        finally:
            unlock(count)

    def _reserve(self, count: FileIO, size: int, room: int) -> int:
        """Make room for so many bytes, and count them. Returns what the others take."""
        count.seek(0)
        used = int(text) if (text := count.read(32)).isdigit() else room + 1
        if used + size > room:
            with os.scandir(self.folder) as listing:
                found = [(x.stat(), x.path) for x in listing if _ENTRY.fullmatch(x.name)]
            used = sum(status.st_size for status, _ in found)
            for status, path in sorted(found, key=lambda entry: entry[0].st_mtime_ns):
                if used + size <= room * 0.9:  # so that the next scan is far off
                    break
                os.unlink(path)
                used -= status.st_size
        _note(count, used + size)
        return used


def _note(count: FileIO, used: int) -> None:
    """If this is cut off, the count is empty, and the next writer works it out."""
    count.truncate(0)
    count.seek(0)
    count.write(b"%d" % used)


def _append(path: str, seed: int, first: int, data: memoryview) -> int:
    """Add consecutive blocks to an entry. Returns by how much it grew."""
    with FileIO(path, "r+", opener=_creating) as entry:
        size = entry.seek(0, os.SEEK_END)
        place = max(size // BLOCK_BYTES, 1)
        rows = [x for row in enumerate(_checksums(data, seed + first), place) for x in row]
        entry.seek(place * BLOCK_BYTES)
        entry.write(data)
        entry.seek(first % _BLOCKS * _ROW_BYTES)
        entry.write(struct.pack(f"<{len(rows)}I", *rows))
    return place * BLOCK_BYTES + len(data) - size


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _checksums(data: bytes | memoryview, seed: int) -> list[int]:
    """That of each whole block. The seed tells its file and its number."""
    view, blocks = memoryview(data), range(len(data) // BLOCK_BYTES)
    return [zlib.crc32(view[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES], seed + i) for i in blocks]
