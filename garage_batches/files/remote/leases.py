"""One writer at a time at a URL, where there are no locks.

A writer puts a file with a name of its own, and then lists such files. If it finds another, it
withdraws. So of two, at least one sees the other, on any file system whose listings are up to date.
The holder keeps changing its file. One that stays the same is that of a writer that was killed.
No two machines' clocks are compared.
"""

import asyncio
import contextlib
import math
import os
import random
import time
import weakref
from typing import Any

from garage_batches.core.errors import StorageError
from garage_batches.files.remote import requests, uploads
from garage_batches.files.remote.requests import retrying
from garage_batches.files.remote.urls import Url

FOLDER = ".garage_batches-writers"

RENEWAL_SECONDS = 5.0
TRUSTED_SECONDS = 20.0
"""A holder that could not renew its lease for so long takes it anew."""

ABANDONED_SECONDS = 30.0
"""A lease that is watched for so long and is not renewed is deleted."""

_LOOKS = 10  # between two renewals


class Lease:
    """The sole right to write in a folder, from `hold` until `release` or until it is collected."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._claim = folder, _Claim(folder)
        self._process = os.getpid()
        self._stop: Any = None

    def hold(self) -> None:
        """Take it, or make sure that it is still held. Another writer's is a StorageError."""
        self._claim.is_wanted = True
        self._folder.run("write", self._claim.hold())
        if self._stop is None:
            self._stop = weakref.finalize(self, requests.start(self._claim.keep()).cancel)
            self._stop.atexit = False

    def release(self) -> None:
        """Let the next writer in. If that fails, it waits until the lease is abandoned."""
        if self._claim.is_wanted and self._process == os.getpid():
            self._claim.is_wanted = False
            with contextlib.suppress(StorageError):
                self._folder.run("write", self._claim.release())
            if stop := self._stop:
                self._stop = None
                stop()


class _Claim:
    """One writer's file. Its methods run in the thread of requests."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._service, self._fs = folder, folder.place.service, folder.filesystem
        self._own = folder / FOLDER / os.urandom(16).hex()
        self._key, self._turn = self._own.key, asyncio.Lock()
        # The time of day, which unlike a monotonic clock goes on while the machine sleeps.
        self._renewed, self.is_wanted = -math.inf, False

    async def hold(self) -> None:
        async with self._turn:
            if not self._is_trusted():
                await self._take()

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            async with self._turn:
                if not self.is_wanted:
                    return
                with contextlib.suppress(Exception):  # which the next `hold` meets again
                    async with asyncio.timeout(TRUSTED_SECONDS):
                        await (self._renew() if self._is_trusted() else self._take())

    async def release(self) -> None:
        async with asyncio.timeout(uploads.TIDYING_SECONDS), self._turn:
            self._renewed = -math.inf
            await self._service.remove(self._key)

    def _is_trusted(self) -> bool:
        return 0 <= time.time() - self._renewed < TRUSTED_SECONDS

    async def _renew(self) -> None:
        start = time.time()
        await self._put()
        if self._is_trusted():  # or another writer may have come in between
            self._renewed = start

    async def _take(self) -> None:
        abandoned = {self._key}
        while True:
            start = time.time()
            await self._put()
            listed = await self._service.list(self._own.parent.parts)
            if not (others := set(map(self._service.key, listed)) - abandoned):
                self._renewed = start
                return
            await self._service.remove(self._key)
            for key in await self._outlast(others):
                abandoned.add(key)
                with contextlib.suppress(PermissionError):
                    await self._service.remove(key)

    async def _outlast(self, keys: set[str]) -> list[str]:
        """Wait until each of these leases is gone or abandoned, and give the latter."""
        seen = {key: await self._read(key) for key in keys}
        deadline = time.monotonic() + ABANDONED_SECONDS
        while seen:
            is_last = time.monotonic() > deadline
            # At random, so that two writers that withdrew together do not meet again.
            await asyncio.sleep(RENEWAL_SECONDS / _LOOKS * random.SystemRandom().uniform(0, 2))
            for key, before in list(seen.items()):
                if (now := await self._read(key)) is None or before is None:
                    del seen[key]
                elif now != before:
                    raise StorageError(f"{self._folder} is in use by another writer.")
            if is_last:
                break
        return list(seen)

    async def _put(self) -> None:
        if not self._fs.async_impl:  # an object store has no folders
            await self._service.call("makedirs", self._key.rpartition("/")[0], exist_ok=True)
        await retrying(lambda: self._service.call("pipe_file", self._key, os.urandom(16)))

    async def _read(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            data: bytes = await retrying(lambda: self._service.call("cat_file", key))
            return data
        return None
