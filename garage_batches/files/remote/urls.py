"""A URL as a path. What it leads to is asked once, so a data set is seen as it was when opened."""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar
from urllib.parse import quote, unquote

from garage_batches.core.errors import StorageError
from garage_batches.files.remote import requests
from garage_batches.files.remote.cache import Cache
from garage_batches.files.remote.services import S3, Found, Parts, Service
from garage_batches.files.remote.web import Hub, Web
from garage_batches.files.version import Version

StorageOptions = Mapping[str, Any] | None
CacheFolder = str | os.PathLike[str] | Literal[False] | None

# fsspec chains file systems with "::". The path is that of the first that has one.
_URL = re.compile(
    r"((?:[\w+.-]+::)*([\w+.-]+)://[^/?]*?(?=/|\?|::\w+://|$))([^?]*?)(\?.*?)?(::\w+://.*)?"
)
_SERVICES = {"http": Web, "https": Web, "s3": S3, "s3a": S3}

T = TypeVar("T")


class Place:
    """One opening of a URL: its service, its cache, and what has been seen there.

    Attributes:
        origin: The start of its URLs, with no secret.
        ending: The file systems that it lies in, if it is chained.
        nonce: Stands in for the tags of files that have none, which no other opening may trust.
        failure: The last request's that failed, until someone has seen to it.
    """

    def __init__(self, origin: str, ending: str, service: Service, cache: Cache | None) -> None:
        self.origin, self.ending, self.service, self.cache = origin, ending, service, cache
        self.nonce = os.urandom(16)
        self.failure: StorageError | None = None
        self.seen: dict[Parts, Found] = {}
        self.children: dict[Parts, list[str]] = {}  # of each folder that is listed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"failure": None}

    def known(self, parts: Parts) -> bool:
        """Whether no request is needed to tell what is at a path."""
        above = (parts[:end] for end in range(len(parts)))
        return parts in self.seen or any(
            x in self.children or isinstance(self.seen.get(x), Version) for x in above
        )

    def forget(self) -> None:
        """Ask again for whatever is next needed."""
        self.seen, self.children, self.failure = {}, {}, None

    def add_listing(self, folder: Parts, files: Mapping[Parts, Version]) -> None:
        """Remember a folder's files. Those that were seen earlier stay as they were."""
        children: dict[Parts, dict[str, None]] = {folder: {}}
        for parts, version in files.items():
            if {"", ".", ".."}.isdisjoint(parts) and self.seen.setdefault(parts, version):
                for end in range(len(folder), len(parts)):
                    children.setdefault(parts[:end], {})[parts[end]] = None
        self.seen.update(dict.fromkeys(children, "folder"))
        self.children.update({parts: list(names) for parts, names in children.items()})


# It goes wherever a path does, but the system's calls refuse it, since it has no `__fspath__`.
if TYPE_CHECKING:
    _Path = Path
else:
    _Path = object


@functools.total_ordering
class Url(_Path):
    """A path in a `Place`. It prints with no credentials, and pickles with them."""

    def __init__(self, place: Place, parts: Parts) -> None:
        self.place, self._names = place, parts

    @classmethod
    def parse(cls, text: str, options: StorageOptions, cache: CacheFolder) -> Self:
        """A new opening. Nothing is contacted yet."""
        if not (match := _URL.fullmatch(text)):
            raise StorageError(
                f"{requests.without_secrets(text.replace(':/', '://', 1))} has lost a slash, as a "
                "URL does in a pathlib.Path. Pass it as a string."
            )
        origin, scheme, path, ending = match[1], match[2], match[3], match[5] or ""
        kind = (
            Service
            if ending or "::" in origin.partition("://")[0]
            else _SERVICES.get(scheme, Service)
        )
        if hub := Hub.ORIGIN.match(text):
            kind, origin, path = Hub, hub[0], text[hub.end() :]
        elif kind is Web:
            path = unquote(path.partition("#")[0])
        parts = tuple(name for name in path.split("/") if name)
        origin, ending = map(requests.without_secrets, (origin, ending))
        service = kind(text, parts, dict(options or {}))
        return cls(Place(origin, ending, service, Cache.at(cache)), parts)

    def afresh(self, options: StorageOptions = None, cache: CacheFolder = None) -> Self:
        """The same URL in a new opening, with the same options and cache if none are given."""
        old, named = self.place, self.place.service
        service = type(named)(named.url, named.parts, dict(options or named.options))
        kept = old.cache if cache is None else Cache.at(cache)
        return type(self)(Place(old.origin, old.ending, service, kept), self._names)

    # As a path

    def __str__(self) -> str:
        names = map(quote, self._names) if type(self.place.service) is Web else self._names
        return "/".join([self.place.origin, *names]) + self.place.ending

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.place, self._names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __lt__(self, other: PurePath) -> bool:
        return self.parts < other.parts

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str | os.PathLike[str]) -> Self:
        if isinstance(name, type(self)):  # as an absolute path does
            return name
        parts = (name if isinstance(name, PurePath) else PurePosixPath(name)).parts
        return type(self)(self.place, self._names + parts)

    @property
    def parts(self) -> Parts:
        """The names that follow the host, the bucket or the repository."""
        return self._names

    @property
    def name(self) -> str:
        """The last part, or else the name of the host, the bucket or the repository."""
        return self._names[-1] if self._names else self.place.origin.split("@")[0].split("/")[-1]

    @property
    def suffix(self) -> str:
        """As a path's."""
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        """As a path's."""
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Self:
        """As a path's."""
        return type(self)(self.place, self._names[:-1])

    def with_name(self, name: str) -> Self:
        """As a path's."""
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        """As a path's."""
        return self.with_name(self.stem + suffix)

    def absolute(self) -> Self:
        """Itself."""
        return self

    def is_relative_to(self, other: Any) -> bool:  # type: ignore[override]
        """As a path's."""
        return isinstance(other, Url) and other == Url(self.place, self._names[: len(other.parts)])

    def relative_to(self, other: Any) -> Any:  # type: ignore[override]
        """As a path's."""
        return PurePosixPath(*self._names[len(other.parts) :])

    # What is there

    def find(self) -> Found:
        """A file's version, "folder" or None."""
        service = self.place.service
        if self._names[:-1][: len(service.parts)] == service.parts != self._names:
            look_up([Url(self.place, service.parts)])  # which may be a file, with nothing under it
        look_up([self])
        return self.place.seen.get(self._names)

    def names(self) -> list[str]:
        """The names in it, if it is a folder. All that is under it is listed at the same time."""
        place = self.place
        if self._names not in place.children and self.find() == "folder":
            place.add_listing(self._names, self.run("list", place.service.list(self._names)))
        return list(place.children.get(self._names, ()))

    def names_seen(self) -> set[str]:
        """The names in it under which a file has been found."""
        depth, seen = len(self._names), list(self.place.seen.items())
        return {x[depth] for x, found in seen if found and x[:-1][:depth] == self._names != x}

    def run(self, verb: str, work: Coroutine[Any, Any, T]) -> T:
        """The result of some requests, which an interrupt ends."""
        with self.failing(verb):
            try:
                _ = self.place.service.client
            except BaseException:
                work.close()
                raise
            future = requests.start(work)
            try:
                return future.result()
            finally:
                future.cancel()

    @contextlib.contextmanager
    def failing(self, verb: str) -> Iterator[None]:
        """Turn a client's errors into a StorageError that names this URL, and tells no secret."""
        try:
            with requests.explaining(verb, self, self.place.service.options):
                yield
        except StorageError as error:
            self.place.failure = StorageError(str(error))
            raise

    @property
    def can_list(self) -> bool:
        """Whether folders can be listed here."""
        return self.place.service.can_list

    @property
    def is_writable(self) -> bool:
        """Whether `filesystem` can write."""
        return self.place.service.is_writable

    @property
    def filesystem(self) -> Any:
        """fsspec's file system, for this process."""
        with self.failing("reach"):
            return self.place.service.client.fs

    @property
    def key(self) -> str:
        """Its name in `filesystem`."""
        with self.failing("reach"):
            return self.place.service.key(self._names)


def afresh(path: Path) -> Path:
    """A path without what it has seen, if it is a `Url`. One of the hub keeps its revision."""
    if not isinstance(path, Url):
        return path
    old = path.place
    return Url(Place(old.origin, old.ending, old.service, old.cache), path.parts)


def look_up(urls: Iterable[Url]) -> None:
    """Find what is at some paths of one place, all at once."""
    if not (unknown := [url for url in urls if not url.place.known(url.parts)]):
        return
    place = unknown[0].place

    async def find_all() -> list[Found | BaseException]:
        finds = (place.service.find(url.parts) for url in unknown)
        return await asyncio.gather(*finds, return_exceptions=True)

    for url, found in zip(unknown, unknown[0].run("read", find_all()), strict=True):
        if isinstance(found, BaseException):
            with url.failing("read"):
                raise found
        place.seen.setdefault(url.parts, found)
