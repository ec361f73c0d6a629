"""What is asked of a place that holds files, and the answers of fsspec's file systems."""

import asyncio
import contextlib
import datetime
import os
from collections.abc import Mapping
from typing import Any, Literal

from garage_batches.core.errors import require
from garage_batches.files.remote import requests
from garage_batches.files.remote.requests import Changed, retrying
from garage_batches.files.version import Version

Parts = tuple[str, ...]
"""The names that lead from a URL's host to a file."""

Found = Version | Literal["folder"] | None

# What file systems call a file's version, the most telling first.
_TAGS = ("ETag", "etag", "generation", "sha", "mtime", "last_modified", "updated", "created")

_MOST_LARGE_AT_ONCE = 12

# fsspec keeps its file systems for good, except in a forked child, where collecting one would close
# the connections that the parent still uses.
_KEPT: dict[int, object] = {}


class Service:
    """Any of fsspec's file systems. A subclass knows more about its own.

    Args:
        url: The place that was named, whole.
        parts: Those of `url`.
        options: The file system's arguments.

    Attributes:
        whole: The files of which the server sends all, whatever range is asked for.
    """

    can_list = is_writable = True

    def __init__(self, url: str, parts: Parts, options: Mapping[str, Any]) -> None:
        self.url, self.parts, self.options = url, parts, options
        self.whole: set[Parts] = set()
        self._clients: dict[int, Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    @property
    def client(self) -> "Client":
        """This process's connection. It is made on first use, which is not in fsspec's thread."""
        if (client := self._clients.get(os.getpid())) is None:
            client = self._clients.setdefault(os.getpid(), Client(*self._connect()))
        return client

    def _connect(self) -> tuple[Any, str]:
        return require("fsspec", "remote").url_to_fs(self.url, **self.options)  # type: ignore[no-any-return]

    def key(self, parts: Parts) -> str:
        """The file system's own name for a path."""
        named = self.client.key
        if parts == self.parts:
            return named
        base = f"/{named.rstrip('/')}".rsplit("/", len(self.parts))[0]
        return "/".join([base, *parts])[1:]

    def identity(self, parts: Parts) -> object:
        """What tells a file from all others, with its `Version`. Only its hash is ever stored."""
        return self.url, parts, sorted(self.options.items())

    async def find(self, parts: Parts) -> Found:
        """What is at a path."""
        try:
            info = await retrying(lambda: self._info(parts))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return "folder" if info["type"] == "directory" else _version(info)

    async def list(self, parts: Parts) -> dict[Parts, Version]:
        """The files at any depth in a folder."""
        key = self.key(parts)
        self.client.fs.invalidate_cache()
        found = await retrying(lambda: self.call("find", key, detail=True), timed=False)
        prefix = f"{key.strip('/')}/".lstrip("/")
        return {
            (*parts, *name.removeprefix(prefix).split("/")): _version(info)
            for path, info in found.items()
            if (name := path.lstrip("/")).startswith(prefix) and not name.endswith("/")
        }

    async def fetch(self, parts: Parts, version: Version, start: int, stop: int) -> bytes:
        """One attempt at some bytes of one version of a file."""
        data: bytes = await self.call("cat_file", self.key(parts), start=start, end=stop)
        now = _version(await self._info(parts))  # afterwards, so that they were of this version
        if now.size != version.size or version.tag not in ("", now.tag):
            raise Changed
        return data

    async def remove(self, key: str) -> None:
        """Delete a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            await retrying(lambda: self.call("rm_file", key))

    def _require_range(self, parts: Parts, sent: tuple[int, int], wanted: tuple[int, int]) -> None:
        if sent != wanted:
            self.whole.add(parts)
            raise IgnoredRange("Its server ignores requests for ranges of bytes")

    async def _info(self, parts: Parts) -> Any:
        self.client.fs.invalidate_cache()
        return await self.call("info", self.key(parts))

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """What a method of the file system returns."""
        fs = self.client.fs
        if fs.async_impl:
            return await getattr(fs, f"_{method}")(*arguments, **options)
        async with self.client.lock():  # such as that of an archive, which has one position
            return await asyncio.to_thread(getattr(fs, method), *arguments, **options)


class Client:
    """A file system in one process, and what the requests to it share."""

    def __init__(self, fs: Any, key: str) -> None:
        self.fs, self.key = fs, key
        if fs.cachable:
            _KEPT[id(fs)] = fs
        self.turns = asyncio.Semaphore(requests.MAX_AT_ONCE)
        # Requests share the line, and on a slow one each must still end in time.
        self.large_turns = asyncio.Semaphore(_MOST_LARGE_AT_ONCE)
        self.redirects: dict[Parts, str] = {}
        self._locks: dict[object, asyncio.Lock] = {}

    def lock(self, name: object = None) -> asyncio.Lock:
        """The lock of this name."""
        return self._locks.setdefault(name, asyncio.Lock())


class S3(Service):
    """S3 and its like, where a request can name the version that it is for."""

    def _connect(self) -> tuple[Any, str]:
        config = {
            "max_pool_connections": requests.MAX_AT_ONCE,
            "read_timeout": requests.STALL_SECONDS,
            "retries": {"total_max_attempts": 2},  # s3fs tries again too, and so do we
            **self.options.get("config_kwargs", {}),
        }
        options = {**self.options, "config_kwargs": config}
        return require("fsspec", "remote").url_to_fs(self.url, **options)  # type: ignore[no-any-return]

    def identity(self, parts: Parts) -> object:
        """Credentials are no part of it, since they come and go."""
        stated = self.options.get("client_kwargs", {}) | dict(self.options)
        default = [os.environ.get(f"AWS_ENDPOINT_URL{suffix}") for suffix in ("", "_S3")]
        return "s3", stated.get("endpoint_url", default), self.url.split("/")[2], parts

    async def fetch(self, parts: Parts, version: Version, start: int, stop: int) -> bytes:
        """One attempt at some bytes of one version of a file."""
        fs = self.client.fs
        bucket, key, version_id = fs.split_path(self.key(parts))
        wanted = {"VersionId": version_id} if version_id else {}
        span = f"bytes={start}-{stop - 1}"
        try:
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **wanted)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise Changed from None
            raise
        try:
            first, size = content_range(reply.get("ContentRange"), reply["ContentLength"])
            if size != version.size or version.tag not in ("", reply.get("ETag", "").strip('"')):
                raise Changed
            self._require_range(parts, (first, first + reply["ContentLength"]), (start, stop))
            return await reply["Body"].read()  # type: ignore[no-any-return]
        finally:
            reply["Body"].close()


class IgnoredRange(requests.Refused):
    """The server would have sent more of a file than was asked for."""


def content_range(header: str | None, length: int | None) -> tuple[int, int | None]:
    """Where a reply's bytes start, and the size of the whole file if it states that."""
    if not header:
        return 0, length
    span, _, size = header.split()[-1].partition("/")
    return int(span.partition("-")[0].strip("*") or 0), int(size) if size.isdigit() else None


def _version(info: Mapping[str, Any]) -> Version:
    found = next((info[name] for name in _TAGS if info.get(name)), "")
    # A listing and a look-up may give the same time in different forms.
    tag = str(found.timestamp() if isinstance(found, datetime.datetime) else found)
    return Version(int(info["size"]), 0, tag.strip('"'))
