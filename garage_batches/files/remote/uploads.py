"""Writing at a URL: files that appear whole, the swap of one file's contents, and deleting.

Every step can be repeated, so a request whose reply was lost is simply made again.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from garage_batches.core.errors import StorageError
from garage_batches.files.remote import requests
from garage_batches.files.remote.requests import Refused, retrying
from garage_batches.files.remote.services import S3, Service
from garage_batches.files.remote.urls import Url
from garage_batches.files.version import Version

PART_BYTES = 1 << 23
_MAX_PARTS = 10_000  # S3's limit
# Each must be sent within `requests.ATTEMPT_SECONDS`, and they share the line.
_AT_ONCE = 8
TIDYING_SECONDS = 5

T = TypeVar("T")


def require_writable(url: Url) -> None:
    """Refuse a place that is only read, and say what to do."""
    if not url.is_writable:
        tool = "hf upload" if str(url).startswith("hf:") else "its server's own tool"
        raise StorageError(
            f"{url} can be read, but not written. Write to a local path, and upload that with "
            f"{tool}."
        )


def upload(files: Mapping[Url, Path]) -> None:
    """Copy local files to URLs of one place, side by side."""
    if files:
        first = next(iter(files))
        writer = _writer(first)
        sends = (writer.send(url.key, file) for url, file in files.items())
        (first if len(files) == 1 else first.parent).run("write", _all(list(sends)))


def swap(url: Url, expected: Collection[bytes | None], new: bytes) -> bool:
    """Give a file new contents if it has some that are expected, and say whether it had.

    None stands for no file. `new` must be like nothing that anyone else writes, since finding it
    there means that an earlier attempt succeeded.
    """
    service, writer, key = url.place.service, _writer(url), url.key

    async def attempt() -> bool:
        version, found = await service.find(url.parts), None
        if isinstance(version, Version):
            size = version.size
            found = await service.fetch(url.parts, version, 0, size) if size else b""
        if found != new and found in expected:
            await writer.put(key, new, version if isinstance(version, Version) else None)
            return True
        return found == new

    async def attempts() -> bool:
        try:
            return await retrying(attempt)
        except (requests.Changed, FileNotFoundError) as error:
            if await service.find(url.parts) is None and None in expected:
                raise Refused(error) from None  # it is the bucket that is missing
            return False

    return url.run("write", attempts())


def remove(urls: Collection[Url]) -> None:
    """Delete files of one place, if they are there."""
    if urls:
        first = next(iter(urls))
        writer = _writer(first)
        first.parent.run("write", _all([writer.remove(url.key) for url in urls]))


async def _all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results of work done side by side. The first failure ends the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, works))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _writer(url: Url) -> "_Writer":
    require_writable(url)
    service = url.place.service
    return (_S3Writer if isinstance(service, S3) else _Writer)(service, url.filesystem)


class _Writer:
    """Writes through any of fsspec's file systems."""

    def __init__(self, service: Service, fs: Any) -> None:
        self._service, self._fs, self._turns = service, fs, asyncio.Semaphore(_AT_ONCE)
        self._call = service.call

    async def send(self, key: str, file: Path) -> None:
        async def attempt() -> None:
            parts = file.stat().st_size // PART_BYTES + 1
            async with asyncio.timeout(requests.ATTEMPT_SECONDS * parts):
                await self._whole(key, lambda name: self._call("put_file", str(file), name))

        async with self._turns:
            await retrying(attempt, timed=False)

    async def put(self, key: str, data: bytes, over: Version | None) -> None:
        """One attempt. fsspec has no condition but that a file is new, so `over` is not tested."""
        mode = "overwrite" if over else "create"
        await self._whole(key, lambda name: self._call("pipe_file", name, data, mode=mode))

    async def remove(self, key: str) -> None:
        async with self._turns:
            await self._service.remove(key)

    async def _whole(self, key: str, write: Callable[[str], Awaitable[None]]) -> None:
        """An object store shows an object only once it is complete. Others need a rename."""
        if self._fs.async_impl:
            return await write(key)
        folder = key.rpartition("/")[0]
        await self._call("makedirs", folder, exist_ok=True)
        await write(hidden := f"{folder}/.garage_batches-{os.urandom(8).hex()}")
        await self._call("mv", hidden, key)


class _S3Writer(_Writer):
    """Repeats only the part that failed, and lets the server test a put's condition."""

    async def send(self, key: str, file: Path) -> None:
        size = file.stat().st_size
        step = max(PART_BYTES, -(-size // _MAX_PARTS))

        async def part(method: str, start: int, **more: Any) -> Any:
            async with self._turns:
                with open(file, "rb") as opened:
                    opened.seek(start)
                    data = opened.read(step)
                return await retrying(lambda: self._request(method, key, Body=data, **more))

        if size <= step:
            await part("put_object", 0)
            return
        begun = await retrying(lambda: self._request("create_multipart_upload", key))
        named = {"UploadId": begun["UploadId"]}
        try:
            starts = enumerate(range(0, size, step), 1)
            sent = await _all(part("upload_part", at, PartNumber=n, **named) for n, at in starts)
            parts = [{"PartNumber": n, "ETag": x["ETag"]} for n, x in enumerate(sent, 1)]
            named_parts = named | {"MultipartUpload": {"Parts": parts}}
            await retrying(lambda: self._request("complete_multipart_upload", key, **named_parts))
        except BaseException:
            with contextlib.suppress(Exception):  # or its parts are kept, and charged for
                async with asyncio.timeout(TIDYING_SECONDS):
                    await self._request("abort_multipart_upload", key, **named)
            raise

    async def put(self, key: str, data: bytes, over: Version | None) -> None:
        condition = {"IfMatch": f'"{over.tag}"'} if over else {"IfNoneMatch": "*"}
        await self._request("put_object", key, Body=data, **condition)

    async def _request(self, method: str, key: str, **arguments: Any) -> Any:
        bucket, name, _ = self._fs.split_path(key)
        return await self._fs._call_s3(method, Bucket=bucket, Key=name, **arguments)
