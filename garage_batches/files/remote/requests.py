"""Running requests: side by side, again after a fault, in bounded time, and with no secret told."""

import asyncio
import concurrent.futures
import contextlib
import random
import re
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar

from garage_batches.core.errors import StorageError, require

MAX_AT_ONCE = 128
"""The most requests that one process has under way to one place."""

STALL_SECONDS = 15.0
"""How long a connection may be silent."""

ATTEMPT_SECONDS = 120.0
PAUSES = (0.1, 0.3, 1.0, 3.0)
"""Before each further attempt. None starts once `RETRY_SECONDS` have passed."""

RETRY_SECONDS = 30.0
MAX_THROTTLED_SECONDS = 330.0  # the hub counts requests in windows of 300

_QUERY = re.compile(r"(?<=[^\s?])\?[^\s'\"]+")
_USER = re.compile(r"(:[/\\]+)[^\s/\\]*@")
_PUBLIC_OPTIONS = ("endpoint", "region", "host", "protocol", "profile", "project")

T = TypeVar("T")


class Changed(Exception):
    """The file is no longer the version that was asked for."""


class ChangedError(StorageError):
    """The same, as callers get it."""


class Refused(Exception):
    """An answer that another attempt would not change."""


class Throttled(Exception):
    """The server has asked for a pause of so many seconds."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"Its rate limit is reached, for another {seconds:.0f} seconds")
        self.seconds = seconds


_FINAL = (Changed, Refused, FileNotFoundError, PermissionError, ImportError, TypeError)


async def retrying(request: Callable[[], Awaitable[T]], *, timed: bool = True) -> T:
    """The result of the first attempt that succeeds. One that is not `timed` has many requests."""
    pauses, throttled, deadline = list(PAUSES), 0.0, time.monotonic() + RETRY_SECONDS
    while True:
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS if timed else None):
                return await request()
        except _FINAL:
            raise
        except Throttled as error:
            pause = max(error.seconds, 1)
            throttled, deadline = throttled + pause, deadline + pause
            if throttled > MAX_THROTTLED_SECONDS:
                raise
        except Exception:
            if not pauses or time.monotonic() > deadline:
                raise
            pause = pauses.pop(0) * random.SystemRandom().uniform(0.5, 1)
        await asyncio.sleep(pause)


def start(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Hand work to fsspec's thread, of which a forked process starts its own."""
    return asyncio.run_coroutine_threadsafe(work, require("fsspec.asyn", "remote").get_loop())


def is_serving() -> bool:
    """Whether this is a thread that requests run in, which therefore cannot wait for one."""
    return threading.current_thread().name.startswith(("fsspecIO", "asyncio_"))


def before_exit(work: Callable[[], object]) -> None:
    """Do work when the program ends, while requests still can be made.

    They need a pool of threads, if only to look up a host, and pools stop before `atexit` is run.
    """
    _ = concurrent.futures.ThreadPoolExecutor  # whose import registers that. The last goes first

    def guarded() -> None:
        try:
            work()
        except Exception:  # which would keep the program from waiting for its threads
            traceback.print_exc()

    with contextlib.suppress(RuntimeError):  # it is ending already
        threading._register_atexit(guarded)  # type: ignore[attr-defined]


@contextlib.contextmanager
def explaining(verb: str, name: object, options: Mapping[str, Any]) -> Iterator[None]:
    """Turn a client's errors, which quote URLs and headers, into a StorageError that has none."""
    try:
        yield
    except (StorageError, ImportError, Warning, MemoryError):
        raise
    except Changed:
        raise ChangedError(f"{name} has changed since it was opened. Open it again.") from None
    except Exception as error:
        if isinstance(error, FileNotFoundError) and verb == "read":
            raise StorageError(f"{name} is missing.") from None
        reason = "It did not answer in time" if isinstance(error, TimeoutError) else str(error)
        for secret in sorted(_secrets(options), key=len, reverse=True):
            reason = reason.replace(secret, "...")
        reason = without_secrets(reason).rstrip(".") or type(error).__name__
        try:
            raise StorageError(f"Cannot {verb} {name}: {reason:.500}.") from None
        except StorageError as told:
            told.__context__ = None  # which `from None` only hides from a printed traceback
            raise


def without_secrets(text: str) -> str:
    """A text whose URLs have no query, user or password."""
    return _USER.sub(r"\1", _QUERY.sub("", text))


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            if not any(word in str(key) for word in _PUBLIC_OPTIONS):
                yield from _secrets(member)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets(member)
    elif isinstance(value, str) and len(value) > 3:
        yield value
