"""Web servers, and the Hugging Face hub, whose commits never change."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies

from garage_batches.core.errors import require
from garage_batches.files.remote import requests
from garage_batches.files.remote.requests import Changed, Refused, Throttled, retrying
from garage_batches.files.remote.services import (
    Found,
    Parts,
    Service,
    content_range,
)
from garage_batches.files.version import Version

MARKERS = ("manifest.json", "data/metadata.json", "metadata.json", "meta/info.json")
"""The files by which a folder that cannot be listed shows that it is there."""

NO_LISTING = (
    "Most formats need a list of a folder's files, and a web server gives none. Name it by a URL "
    "that can be listed, such as hf://datasets/OWNER/NAME or s3://BUCKET/KEY, or download it"
)

_UNQUOTED = "%/:=&?~+!$,;'@()*[]"
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_HUB = "https://huggingface.co"


class Web(Service):
    """Any web server. A query, which may be a signature, goes with every file under its URL."""

    can_list = is_writable = False

    def _connect(self) -> tuple[Any, str]:
        aiohttp = require("aiohttp", "remote")
        stall = requests.STALL_SECONDS
        options = dict(self._http_options())
        options["client_kwargs"] = {
            "timeout": aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall),
            "trust_env": bool(getproxies().keys() & {"http", "https"}),
            **options.get("client_kwargs", {}),
        }
        # Headers are kept out of the session, which would send them wherever it is redirected.
        self._private: dict[str, Any] = {}
        for name in ("headers", "auth", "cookies"):
            usual, stated = options["client_kwargs"].pop(name, None), options.pop(name, None)
            is_merged = usual and stated and name != "auth"
            self._private[name] = dict(usual) | dict(stated) if is_merged else stated or usual
        options.setdefault("get_client", _session)
        return require("fsspec", "remote").filesystem("https", **options), self.url

    def _http_options(self) -> Mapping[str, Any]:
        return self.options

    def key(self, parts: Parts) -> str:
        """A file's URL. A signature holds only for the path as it was spelt."""
        named = urlsplit(self.url)._replace(fragment="")
        if parts == self.parts:
            return quote(named.geturl(), safe=_UNQUOTED)
        return named._replace(path="/".join(["", *map(quote, parts)])).geturl()

    def identity(self, parts: Parts) -> object:
        """The query is part of it, since it may be what chooses the file."""
        return self.key(parts)

    async def find(self, parts: Parts) -> Found:
        """What is at a path. A folder shows only by its `MARKERS`."""
        try:
            found, refusal = await self._find_file(parts), None
        except PermissionError as error:  # which is also how a bucket hides that nothing is there
            found, refusal = None, error
        if found is None and "." not in "".join(parts[len(self.parts) :][-1:]):
            probes = (self._find_file((*parts, *name.split("/"))) for name in MARKERS)
            marks = await asyncio.gather(*probes, return_exceptions=True)
            if any(isinstance(mark, Version) for mark in marks):
                return "folder"
            for mark in marks:
                if isinstance(mark, Exception) and not isinstance(mark, PermissionError):
                    raise mark
        if refusal and parts[:-1][: len(self.parts)] != self.parts:  # unless it is in the folder
            raise refusal
        return found

    async def _find_file(self, parts: Parts) -> Version | None:
        async def attempt() -> Version | None:
            # Not HEAD, for which a signed URL does not hold.
            async with self._request(self.key(parts), Range="bytes=0-0") as reply:
                if reply.content_type == "text/html":  # a folder's index, or a page to log in at
                    return None
                _, size = content_range(reply.headers.get("Content-Range"), reply.content_length)
                if reply.status == 416:  # not even one byte
                    return Version(0, 0, _tag(reply))
                if size is None:
                    raise Refused("Its server does not state its size")
                if reply.status == 206:
                    await reply.read()  # which keeps the connection
                else:
                    self.whole.add(parts)
                return Version(size, 0, _tag(reply))

        async with self.client.turns:
            with contextlib.suppress(FileNotFoundError):
                return await retrying(attempt)
        return None

    async def list(self, parts: Parts) -> dict[Parts, Version]:
        """Refuse."""
        raise Refused(NO_LISTING)

    async def fetch(self, parts: Parts, version: Version, start: int, stop: int) -> bytes:
        """One attempt at some bytes of one version of a file."""
        return await self._fetch(self.key(parts), parts, version, (start, stop))

    async def _fetch(
        self, url: str, parts: Parts, version: Version, span: tuple[int, int]
    ) -> bytes:
        start, stop = span
        async with self._request(url, Range=f"bytes={start}-{stop - 1}") as reply:
            first, size = content_range(reply.headers.get("Content-Range"), reply.content_length)
            is_same = size in (None, version.size) and version.tag in ("", _tag(reply))
            if reply.status == 416 or not is_same:
                raise Changed
            length = stop - start if reply.status == 206 else version.size
            self._require_range(parts, (first, first + length), span)
            return await reply.content.readexactly(length)  # type: ignore[no-any-return]

    @contextlib.asynccontextmanager
    async def _request(
        self, url: str, method: str = "GET", form: Mapping[str, str] | None = None, **headers: str
    ) -> AsyncIterator[Any]:
        """The reply at the end of any redirects, which a HEAD does not follow to another host.

        Credentials go only to the host that was named.
        """
        fs, exact = self.client.fs, require("yarl", "remote").URL
        session, home = await fs.set_session(), urlsplit(self._home())[:2]
        for _ in range(_MAX_REDIRECTS):
            private = self._private if urlsplit(url)[:2] == home else {}
            sent = {**(private.get("headers") or {}), "Accept-Encoding": "identity", **headers}
            options = (
                fs.kwargs | private | {"headers": sent, "data": form, "allow_redirects": False}
            )
            async with session.request(method, exact(url, encoded=True), **options) as reply:
                scheme = urlsplit(url).scheme
                if reply.status in _REDIRECTS:
                    url = urljoin(url, quote(reply.headers["Location"], safe=_UNQUOTED))
                    if urlsplit(url).scheme not in ("https", scheme):
                        raise Refused("Its server redirects to a connection that is not encrypted")
                    if method != "HEAD" or urlsplit(url)[:2] == home:
                        continue
                else:
                    self._check(reply)
                yield reply
                return
        raise Refused(f"Its server redirects more than {_MAX_REDIRECTS} times")

    def _home(self) -> str:
        return self.url

    def _check(self, reply: Any) -> None:
        status, headers = reply.status, reply.headers
        answer = f"Its server answers {status} {reply.reason}"
        if status in (404, 410):
            raise FileNotFoundError(answer)
        if status in (401, 403):
            raise PermissionError(answer)
        wait = re.search(
            r"^\d+$|(?<=t=)\d+", headers.get("Retry-After", headers.get("RateLimit", ""))
        )
        if status == 429 and wait:
            raise Throttled(int(wait[0]))
        if status >= 500 or status in (408, 429):
            raise ConnectionError(answer)
        if status >= 300 and status != 416:
            raise Refused(answer)
        if (
            "Range" in reply.request_info.headers
            and headers.get("Content-Encoding", "identity") != "identity"
        ):
            raise Refused("Its server compresses it, so that its bytes have no positions")


class Hub(Web):
    """A repository on the hub, at the commit that it had when it was first asked for.

    The hub limits requests for files to some thousands in five minutes. So a file is looked up
    there once, and its ranges come straight from the server to which that leads.
    """

    can_list = True
    ORIGIN = re.compile(
        r"hf://(?!buckets/)(?:(datasets|spaces|models)/)?([^/@]+/[^/@]+)"
        r"(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?"
    )

    def __init__(self, url: str, parts: Parts, options: Mapping[str, Any]) -> None:
        super().__init__(url, parts, options)
        match: Any = self.ORIGIN.match(url)
        self._kind, self._name = match[1] or "models", match[2]
        self._revision = unquote(match[3] or options.get("revision") or "main")
        self._commit: str | None = None
        self._endpoint = (options.get("endpoint") or os.environ.get("HF_ENDPOINT", _HUB)).rstrip(
            "/"
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_private": {}}  # which may be the token of this machine

    def _http_options(self) -> Mapping[str, Any]:
        if unknown := self.options.keys() - {"token", "endpoint", "revision"}:
            raise Refused(f"Its options are token, endpoint and revision, and not {min(unknown)}")
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "TRUE", "YES"):
            raise Refused("HF_HUB_OFFLINE is set")
        if (token := self.options.get("token")) in (None, True):
            token = require("huggingface_hub", "remote").get_token()
        return {"headers": {"Authorization": f"Bearer {token}"} if token else {}}

    def _home(self) -> str:
        return self._endpoint

    def key(self, parts: Parts) -> str:
        """A file's URL at the commit."""
        repository = f"{self._kind}/{self._name}".removeprefix("models/")
        return "/".join(
            [self._endpoint, repository, "resolve", str(self._commit), *map(quote, parts)]
        )

    def identity(self, parts: Parts) -> object:
        """A file's tag is a hash of its contents, so commits share the files that they have."""
        return "hf", self._endpoint, self._name, parts

    async def find(self, parts: Parts) -> Found:
        """What is at a path."""
        if not parts:
            await self._pinned()
            return "folder"
        form = {"paths": "/".join(parts)}
        with contextlib.suppress(FileNotFoundError):
            entries, _ = await self._ask(f"paths-info/{await self._pinned()}", form)
            for entry in entries:
                return _version(entry) if entry["type"] == "file" else "folder"
        return None

    async def list(self, parts: Parts) -> dict[Parts, Version]:
        """The files at any depth in a folder."""
        folder = f"/{quote('/'.join(parts), safe='')}".rstrip("/")
        page: str | None = f"tree/{await self._pinned()}{folder}?recursive=true"
        found: dict[Parts, Version] = {}
        while page:
            entries, page = await self._ask(page)
            found |= {
                tuple(x["path"].split("/")): _version(x) for x in entries if x["type"] == "file"
            }
        return found

    async def _pinned(self) -> str:
        async with self.client.lock():
            if self._commit is None:
                try:
                    route = f"revision/{quote(self._revision, safe='')}?expand=sha"
                    self._commit = str((await self._ask(route))[0]["sha"])
                except (FileNotFoundError, PermissionError) as error:
                    raise Refused(
                        f"{error}. The hub has no such repository or revision, or it needs a token "
                        "that may read it, in HF_TOKEN"
                    ) from None
        return self._commit

    async def _ask(
        self, route: str, form: Mapping[str, str] | None = None
    ) -> tuple[Any, str | None]:
        """An answer of the hub's API, and the URL of its next page."""
        url = urljoin(f"{self._endpoint}/api/{self._kind}/{self._name}/", route)

        async def attempt() -> tuple[Any, str | None]:
            async with self._request(url, "POST" if form else "GET", form) as reply:
                following = reply.links.get("next")
                return await reply.json(), str(following["url"]) if following else None

        return await retrying(attempt)

    async def fetch(self, parts: Parts, version: Version, start: int, stop: int) -> bytes:
        """One attempt at some bytes of a file."""
        rest = parts, version._replace(tag=""), (start, stop)  # which the commit holds it to
        if stop - start == version.size and parts not in self.client.redirects:
            return await self._fetch(self.key(parts), *rest)
        url = await self._located(parts)
        try:
            return await self._fetch(url, *rest)
        except PermissionError:  # its signature has expired
            return await self._fetch(await self._located(parts, expired=url), *rest)

    async def _located(self, parts: Parts, expired: str | None = None) -> str:
        redirects = self.client.redirects
        async with self.client.lock(parts):
            if redirects.get(parts, expired) == expired:
                # With no range, which the signature could be tied to.
                async with self._request(self.key(parts), "HEAD") as reply:
                    redirects[parts] = urljoin(str(reply.url), reply.headers.get("Location", ""))
        return redirects[parts]


async def _session(**options: Any) -> Any:
    aiohttp = require("aiohttp", "remote")
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=requests.MAX_AT_ONCE)
    return aiohttp.ClientSession(**options)


def _tag(reply: Any) -> str:
    return str(reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")).strip('"')


def _version(entry: Mapping[str, Any]) -> Version:
    return Version(int(entry["size"]), 0, entry["oid"])
