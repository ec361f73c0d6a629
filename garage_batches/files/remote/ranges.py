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
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from garage_batches.files.remote import requests
from garage_batches.files.remote.cache import BLOCK_BYTES, Cache
from garage_batches.files.remote.services import IgnoredRange
from garage_batches.files.remote.urls import Url
from garage_batches.files.version import Version

MEMORY_BYTES = 1 << 27
MAX_WHOLE_BYTES = 1 << 26
"""The largest file that is read from a server that ignores ranges."""

_SMALL_BLOCKS, _REQUEST_BLOCKS = 256, 1024
_LEAST_AHEAD, _MOST_AHEAD = 1 << 14, 1 << 24
_NEAR_BYTES = 1 << 19  # fetching so much in vain takes about as long as another request

Span = tuple[int, int]


class _Piece:
    """Consecutive blocks of a file: their bytes, or the request that will bring those."""

    def __init__(self, blocks: range, source: bytes | Future[bytes]) -> None:
        self.blocks, self.source = blocks, source

    def between(self, start: int, stop: int) -> memoryview:
        """What it has of these bytes of the file, once they are here."""
        if isinstance(source := self.source, Future):
            source = self.source = source.result()
        offset = self.blocks.start * BLOCK_BYTES
        return memoryview(source)[start - offset : stop - offset]

    def has_failed(self) -> bool:
        source = self.source
        return isinstance(source, Future) and source.done() and source.exception() is not None


class _Memory:
    """The process's latest pieces.

    Attributes:
        files: The piece that has each block, by file and number.
        arrived: What is yet to be cached.
        ahead: How many blocks have been asked for since the last read.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget everything. A forked child must, since it would wait for requests in vain."""
        self.files: dict[str, dict[int, _Piece]] = {}
        self.arrived = collections.deque[tuple[Cache, tuple[str, int, bytes]]]()
        self._order = collections.deque[tuple[str, _Piece]]()
        self._lock, self._count, self.ahead = threading.Lock(), 0, 0

    def add(self, file: str, piece: _Piece) -> None:
        with self._lock:
            self.files.setdefault(file, {}).update(dict.fromkeys(piece.blocks, piece))
            self._order.append((file, piece))
            self._count += len(piece.blocks)
            while self._count * BLOCK_BYTES > MEMORY_BYTES:
                name, oldest = self._order.popleft()
                self._count -= len(oldest.blocks)
                held = self.files.get(name, {})
                for number in oldest.blocks:
                    if held.get(number) is oldest:
                        del held[number]
                if not held:
                    self.files.pop(name, None)

    def save(self) -> None:
        """Cache what has arrived. Readers do, so that no request waits for the disk."""
        runs = collections.defaultdict(list)
        with contextlib.suppress(IndexError):
            while True:
                cache, run = self.arrived.popleft()
                runs[cache].append(run)
        for cache, some in runs.items():
            cache.put(some)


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
        pieces: dict[int, _Piece] = {}
        for run in self._lacking(spans, pieces):
            if (room := MEMORY_BYTES // BLOCK_BYTES // 2 - MEMORY.ahead) <= 0:
                return
            MEMORY.ahead += len(run[:room])
            self._obtain(run[:room], pieces)

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """These bytes."""
        MEMORY.ahead = 0
        try:
            found = self._read(spans)
        except Exception as error:
            with self._url.failing("read"):
                if not isinstance(error, IgnoredRange):
                    raise
                found = self._read(spans)  # whole, this time
        if MEMORY.arrived:
            MEMORY.save()
        return found

    def forget(self) -> None:
        """Drop its bytes from memory and from the cache."""
        MEMORY.files.pop(self._name, None)
        if self._cache:
            self._cache.discard(self._name, self.size)

    def at_hand(self, start: int, stop: int) -> int:
        """Up to where the bytes from `start` on are in memory or on their way, `stop` at most."""
        held = MEMORY.files.get(self._name, {})
        while start < stop and (piece := held.get(start // BLOCK_BYTES)):
            start = min(piece.blocks.stop * BLOCK_BYTES, stop)
        return start

    def _read(self, spans: Sequence[Span]) -> list[bytes]:
        pieces: dict[int, _Piece] = {}  # which may leave memory meanwhile
        for run in self._lacking(spans, pieces):
            self._obtain(run, pieces)
        found = []
        for start, stop in spans:
            parts, stop = [], min(stop, self.size)
            while start < stop:
                parts.append(pieces[start // BLOCK_BYTES].between(start, stop))
                start += len(parts[-1])
            found.append(b"".join(parts))
        return found

    def _lacking(self, spans: Iterable[Span], pieces: dict[int, _Piece]) -> list[range]:
        """The runs of these bytes' blocks that are not in memory. The others go in `pieces`."""
        held, runs = MEMORY.files.get(self._name, {}), list[range]()
        is_whole, number = self._url.parts in self._service.whole, 0
        for start, stop in sorted(spans):
            stop = min(stop, self.size)
            number, end = max(number, start // BLOCK_BYTES), -(-stop // BLOCK_BYTES)
            while start < stop and number < end:
                piece = held.get(number)
                if piece and is_whole and isinstance(piece.source, Future):
                    piece = piece if len(piece.blocks) * BLOCK_BYTES >= self.size else None
                if piece and not piece.has_failed():
                    first, number = number, min(piece.blocks.stop, end)
                    pieces.update(dict.fromkeys(range(first, number), piece))
                    continue
                first = runs.pop().start if runs and runs[-1].stop == number else number
                number = next(filter(held.__contains__, range(number + 1, end)), end)
                runs.append(range(first, number))
        return runs

    def _obtain(self, run: range, pieces: dict[int, _Piece]) -> None:
        """Put these blocks in `pieces`: from the cache, or else as requests."""
        if run.start in pieces and run[-1] in pieces:  # the whole file is on its way
            return
        new, number = [], run.start
        cached = self._cache.get(self._name, run) if self._cache else []
        for first, data in [*cached, (run.stop, b"")]:
            for blocks in self._requests(range(number, first)):
                with self._url.failing("read"):
                    _ = self._service.client
                new.append(_Piece(blocks, requests.start(self._fetch(blocks))))
            number = first + len(data) // BLOCK_BYTES
            new += [_Piece(range(first, number), data)] if data else []
        for piece in new:
            pieces.update(dict.fromkeys(piece.blocks, piece))
            MEMORY.add(self._name, piece)

    def _requests(self, run: range) -> list[range]:
        """The blocks of each request for these."""
        if not run or self._url.parts not in self._service.whole:
            return [run[i : i + _REQUEST_BLOCKS] for i in range(0, len(run), _REQUEST_BLOCKS)]
        if self.size > MAX_WHOLE_BYTES:
            with self._url.failing("read"):
                raise requests.Refused(
                    "Its server ignores requests for ranges of bytes, and so only files of up to "
                    f"{MAX_WHOLE_BYTES:,} bytes are read from it. Download this one"
                )
        return [range(-(-self.size // BLOCK_BYTES))]

    async def _fetch(self, run: range) -> bytes:
        start, stop = run.start * BLOCK_BYTES, min(run.stop * BLOCK_BYTES, self.size)

        async def attempt() -> bytes:
            data = await self._service.fetch(self._url.parts, self._version, start, stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} bytes came in place of {stop - start:,}")
            return data

        client = self._service.client
        async with client.large_turns if len(run) > _SMALL_BLOCKS else client.turns:
            data = await requests.retrying(attempt)
        if self._cache:
            MEMORY.arrived.append((self._cache, (self._name, run.start, data)))
        return data


def forget_fetched(path: object) -> None:
    """Have the files at or under a URL fetched again. Nothing happens for a local path.

    Bytes can rot, be garbled on their way, or be mended, while their version stays the same.
    """
    if isinstance(path, Url):
        MEMORY.save()  # or what has just arrived would be cached afterwards
        for parts, found in list(path.place.seen.items()):
            if isinstance(found, Version) and parts[: len(path.parts)] == path.parts:
                Contents(Url(path.place, parts), found).forget()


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
            is_near = abs(held - self._fetched) <= max(self._ahead, _NEAR_BYTES)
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
