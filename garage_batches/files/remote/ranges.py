"""The bytes of a remote file: from memory, else from the cache, else by requests side by side.

All three go by blocks. A request is started as soon as its blocks are known to be needed, and is
waited for only when they are read. The blocks that came last stay in memory, so a draw can start
all its requests before it reads any, even with no cache.
"""

import collections
import contextlib
import hashlib
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from garage_batches.core.errors import StorageError
from garage_batches.files.remote import requests
from garage_batches.files.remote.cache import BLOCK_BYTES, Block, Cache
from garage_batches.files.remote.services import IgnoredRange
from garage_batches.files.remote.urls import Url
from garage_batches.files.version import Version

MEMORY_BYTES = 1 << 27
MAX_WHOLE_BYTES = 1 << 26
"""The largest file that is read from a server that ignores ranges."""

_REQUEST_BLOCKS = 1024
_LEAST_AHEAD, _MOST_AHEAD = 1 << 14, 1 << 24

Span = tuple[int, int]


class _Request:
    """Consecutive blocks on their way."""

    def __init__(self, first: int, future: Future[bytes]) -> None:
        self.first, self.future = first, future

    def block(self, number: int) -> Block:
        start = (number - self.first) * BLOCK_BYTES
        return memoryview(self.future.result())[start : start + BLOCK_BYTES]

    def has_failed(self) -> bool:
        return self.future.done() and self.future.exception() is not None


class _Memory:
    """The process's latest blocks, by file and number, and those that are yet to be cached."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget everything. A forked child must, since it would wait for requests in vain."""
        self.blocks: dict[tuple[str, int], Block | _Request] = {}
        self.arrived = collections.deque[tuple[Cache, str, int, bytes]]()
        self._order = collections.deque[tuple[str, int]]()
        self._lock = threading.RLock()

    def add(self, file: str, blocks: dict[int, Any]) -> None:
        keyed = {(file, number): block for number, block in blocks.items()}
        with self._lock:
            self._order.extend(key for key in keyed if key not in self.blocks)
            self.blocks.update(keyed)
            for _ in range(len(self._order) - MEMORY_BYTES // BLOCK_BYTES):
                del self.blocks[self._order.popleft()]

    def save(self) -> None:
        """Cache what has arrived. Readers do, so that no request waits for the disk."""
        caches: dict[Cache, dict[str, dict[int, Block]]] = {}
        with contextlib.suppress(IndexError):
            while True:
                cache, file, first, data = self.arrived.popleft()
                blocks, view = caches.setdefault(cache, {}).setdefault(file, {}), memoryview(data)
                for number, start in enumerate(range(0, len(data), BLOCK_BYTES), first):
                    block = view[start : start + BLOCK_BYTES]
                    blocks[number] = block if len(block) == BLOCK_BYTES else _padded(block)
        for cache, files in caches.items():
            cache.put(files)


MEMORY = _Memory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=MEMORY.clear)


class Contents:
    """One version of the file at a URL."""

    def __init__(self, url: Url, version: Version) -> None:
        self._url, self._version, self.size = url, version, version.size
        self._service, self._cache = url.place.service, url.place.cache
        identity = self._service.identity(url.parts), version.size, version.tag or url.place.nonce
        self._name = hashlib.blake2b(ascii(identity).encode(), digest_size=16).hexdigest()

    def prefetch(self, spans: Iterable[Span]) -> None:
        """Start to fetch these bytes, or as many of them as are sure to stay in memory."""
        self._blocks(self._numbers(spans)[: MEMORY_BYTES // BLOCK_BYTES // 2], keep=True)

    def read(self, spans: Sequence[Span], *, keep: bool = True) -> list[bytes]:
        """These bytes. Unless they are to be kept, they go to neither the cache nor memory."""
        numbers = self._numbers(spans)
        blocks = self._blocks(numbers, keep)
        if waiting := [n for n in numbers if type(blocks[n]) is _Request]:
            with self._url.failing("read"):
                try:
                    blocks |= {n: blocks[n].block(n) for n in waiting}
                except IgnoredRange:  # which is known now
                    for n in waiting:
                        blocks[n].future.exception()
                    blocks = self._blocks(numbers, keep)
                    blocks |= {n: x.block(n) for n, x in blocks.items() if type(x) is _Request}
        if MEMORY.arrived:
            MEMORY.save()
        return [_joined(blocks, start, min(stop, self.size)) for start, stop in spans]

    def at_hand(self, start: int, stop: int) -> int:
        """Up to where the bytes from `start` on are in memory or on their way, `stop` at most."""
        number = start // BLOCK_BYTES
        while number * BLOCK_BYTES < stop and (self._name, number) in MEMORY.blocks:
            number += 1
        return max(start, min(number * BLOCK_BYTES, stop))

    def _numbers(self, spans: Iterable[Span]) -> list[int]:
        numbers: set[int] = set()
        for start, stop in spans:
            if start < (stop := min(stop, self.size)):
                numbers.update(range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)))
        return sorted(numbers)

    def _blocks(self, numbers: list[int], keep: bool) -> dict[int, Any]:
        """Each block, or the request that will bring it."""
        held, name = MEMORY.blocks, self._name
        found: dict[int, Any] = {n: held.get((name, n)) for n in numbers}
        lacking = [
            n for n, x in found.items() if x is None or (type(x) is _Request and x.has_failed())
        ]
        if not lacking:
            return found
        new: dict[int, Any] = self._cache.get(name, lacking) if self._cache else {}
        for run in self._runs([n for n in lacking if n not in new]):
            with self._url.failing("read"):
                _ = self._service.client
            request = _Request(run.start, requests.start(self._fetch(run, keep)))
            new |= dict.fromkeys(run, request)
        if keep:
            MEMORY.add(name, new)
        return found | new

    def _runs(self, numbers: list[int]) -> Iterator[range]:
        """The blocks of each request."""
        if numbers and not self._service.serves_ranges:
            if self.size > MAX_WHOLE_BYTES:
                raise StorageError(
                    f"The server of {self._url} ignores requests for ranges of bytes, and so only "
                    f"files of up to {MAX_WHOLE_BYTES:,} bytes are read from it. Download this one."
                )
            yield range(-(-self.size // BLOCK_BYTES))
            return
        first = 0
        for end, number in enumerate(numbers, 1):
            if end == len(numbers) or numbers[end] != number + 1 or end - first == _REQUEST_BLOCKS:
                yield range(numbers[first], number + 1)
                first = end

    async def _fetch(self, run: range, keep: bool) -> bytes:
        start, stop = run.start * BLOCK_BYTES, min(run.stop * BLOCK_BYTES, self.size)

        async def attempt() -> bytes:
            data = await self._service.fetch(self._url.parts, self._version, start, stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} bytes came in place of {stop - start:,}")
            return data

        async with self._service.client.turns:
            data = await requests.retrying(attempt)
        if keep and self._cache:
            MEMORY.arrived.append((self._cache, self._name, run.start, data))
        return data


def _padded(block: Block) -> bytes:
    return bytes(block).ljust(BLOCK_BYTES, b"\0")


def _joined(blocks: dict[int, Block], start: int, stop: int) -> bytes:
    if stop <= start:
        return b""
    first, last = start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES
    pieces = [blocks[n] for n in range(first, last + 1)]
    pieces[-1] = pieces[-1][: stop - last * BLOCK_BYTES]
    pieces[0] = pieces[0][start - first * BLOCK_BYTES :]
    return b"".join(pieces)


class Stream(io.RawIOBase):
    """A remote file for a library. The further it is read in order, the more is fetched ahead.

    Args:
        contents: The file.
        check: Called before each read.
        short: Whether a read may stop at the end of what has been asked for already.
    """

    def __init__(self, contents: Contents, check: Callable[[], None], *, short: bool) -> None:
        self._contents, self._check, self._short = contents, check, short
        self._position, self._ahead, self._fetched = 0, _LEAST_AHEAD, 0

    def readable(self) -> bool:
        """True."""
        return True

    def seekable(self) -> bool:
        """True."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        """As a file's."""
        if (position := offset + (0, self._position, self._contents.size)[whence]) < 0:
            raise OSError("A position lies before the file's start.")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        """As a file's."""
        self._check()
        contents, start = self._contents, self._position
        stop = contents.size if size < 0 else min(start + size, contents.size)
        if (held := contents.at_hand(start, stop)) < stop and (held == start or not self._short):
            is_near = abs(held - self._fetched) <= self._ahead
            ahead = self._ahead * 2 if is_near else self._ahead // 8
            self._ahead = min(max(ahead, _LEAST_AHEAD), _MOST_AHEAD)
            stop = min(stop, start + self._ahead) if self._short else stop
            self._fetched = max(stop, held + self._ahead)
            contents.prefetch([(start, self._fetched)])
        else:
            stop = held
        data = contents.read([(start, stop)])[0]
        self._position = start + len(data)
        return data

    def readall(self) -> bytes:
        """As a file's."""
        return b"".join(iter(self.read, b""))

    def readinto(self, buffer: Any, /) -> int:
        """As a file's."""
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
