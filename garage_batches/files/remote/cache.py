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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import FileIO
from pathlib import Path
from typing import Literal, NamedTuple, Self

from garage_batches.files.locks import lock, unlock

BLOCK_BYTES = 4096
DEFAULT_GIGABYTES = 10
SPARE_BYTES = 1 << 30
"""Nothing is cached on a disk that has less than this free."""

_ROW = struct.Struct("<II")  # a block's position in its entry, in blocks, and its checksum
_BLOCKS = BLOCK_BYTES // _ROW.size  # to an entry, so that the table is one block
_ENTRY = re.compile(r"[0-9a-f]{32}-\d+\.blocks")
_COUNT = "garage_batches.count"
_PATIENCE_SECONDS = 2

Block = bytes | memoryview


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

    def get(self, file: str, numbers: Iterable[int]) -> dict[int, Block]:
        """Those that it has of some blocks of a file, whose numbers ascend."""
        found: dict[int, Block] = {}
        for path, wanted in self._entries(file, numbers):
            with contextlib.suppress(OSError, struct.error), FileIO(path) as entry:
                table, seed = entry.read(BLOCK_BYTES), zlib.crc32(file.encode())
                rows = [(n, *_ROW.unpack_from(table, n % _BLOCKS * _ROW.size)) for n in wanted]
                for run in _side_by_side([row for row in rows if row[1]]):
                    entry.seek(run[0][1] * BLOCK_BYTES)
                    data = memoryview(entry.read(len(run) * BLOCK_BYTES))
                    for i, (number, _, checksum) in enumerate(run):
                        block = data[i * BLOCK_BYTES : (i + 1) * BLOCK_BYTES]
                        if zlib.crc32(block, seed + number) == checksum and len(block):
                            found[number] = block
        return found

    def put(self, files: Mapping[str, Mapping[int, Block]]) -> None:
        """Keep some blocks of some files, in place of those that were written longest ago."""
        if self.limit < 3 * BLOCK_BYTES:
            return
        with contextlib.suppress(OSError):
            os.makedirs(self.folder, 0o700, exist_ok=True)
            if shutil.disk_usage(self.folder).free < SPARE_BYTES:
                return
            entries = [
                (file, path, numbers)
                for file, blocks in files.items()
                for path, numbers in self._entries(file, sorted(blocks))
            ]
            with self._turn() as count:
                sizes = [(len(numbers) + 1) * BLOCK_BYTES for _, _, numbers in entries]
                room = self.limit - BLOCK_BYTES  # less the count's own file
                fitting = [x for x in itertools.accumulate(sizes) if x <= room]
                used = self._reserve(count, max(fitting, default=0), room)
                for file, path, numbers in entries[: len(fitting)]:
                    used += _append(path, file, {n: files[file][n] for n in numbers})
                _note(count, used)

    def _entries(self, file: str, numbers: Iterable[int]) -> Iterator[tuple[str, list[int]]]:
        for stretch, group in itertools.groupby(numbers, lambda number: number // _BLOCKS):
            yield f"{self.folder}/{file}-{stretch}.blocks", list(group)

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


def _append(path: str, file: str, blocks: Mapping[int, Block]) -> int:
    """Add blocks to an entry. Returns by how much it grew."""
    with FileIO(
        path, "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)
    ) as entry:
        table = bytearray(entry.read(BLOCK_BYTES).ljust(BLOCK_BYTES, b"\0"))
        size, seed = entry.seek(0, os.SEEK_END), zlib.crc32(file.encode())
        first = max(size // BLOCK_BYTES, 1)
        for position, (number, block) in enumerate(blocks.items(), first):
            checksum = zlib.crc32(block, seed + number)
            _ROW.pack_into(table, number % _BLOCKS * _ROW.size, position, checksum)
        entry.seek(first * BLOCK_BYTES)
        entry.write(b"".join(blocks.values()))
        entry.seek(0)
        entry.write(table)
    return (first + len(blocks)) * BLOCK_BYTES - size


def _side_by_side(rows: Sequence[tuple[int, ...]]) -> Iterator[Sequence[tuple[int, ...]]]:
    """Rows of a table, in runs whose blocks follow one another in the entry."""
    first = 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or rows[end][1] != rows[end - 1][1] + 1:
            yield rows[first:end]
            first = end
