"""Encoding a camera's frames in a thread of its own, in bounded memory."""

import queue
import threading
from typing import Any, Protocol

from numpy.typing import NDArray

from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError

# The frames that may wait: a second of 640 x 480 at 30 fps, within these bounds on their number.
_BACKLOG_BYTES, _BACKLOG_FRAMES = 28 << 20, (2, 256)
# A signal that reaches another thread, or any on Windows, does not end a wait.
_PATIENCE_SECONDS = 0.2


class Sink(Protocol):
    """Where the frames of one leaf of one run go."""

    def add(self, frame: NDArray[Any]) -> None:
        """Encode the next frame."""

    def close(self) -> None:
        """Finish, or give up. It is called once, by the thread that added."""

    def column(self) -> Column:
        """The frames, unread, once it is closed."""


class _EncoderThread(threading.Thread):
    pass


def is_encoding() -> bool:
    """Whether this is the thread of a `Background`."""
    return isinstance(threading.current_thread(), _EncoderThread)


class Background:
    """Feeds a sink. Every method can be repeated after an interrupt.

    Args:
        sink: It is used only by the thread, until `finish` has returned.
        name: That of the leaf, for errors.
        frame_bytes: The size of one frame.
    """

    def __init__(self, sink: Sink, name: str, frame_bytes: int) -> None:
        self._sink, self._name = sink, name
        self._room = min(max(_BACKLOG_BYTES // frame_bytes, _BACKLOG_FRAMES[0]), _BACKLOG_FRAMES[1])
        self._frames = queue.SimpleQueue[tuple[int, NDArray[Any]] | None]()
        # Not an Event, whose lock an interrupt can leave held.
        self._progress = queue.SimpleQueue[None]()
        self._done, self._is_cancelled, self._is_over = 0, False, False
        self._error: BaseException | None = None
        # A daemon, since other threads are joined before the writer is closed at the program's end.
        _EncoderThread(target=self._work, name=f"encoder of {name}", daemon=True).start()

    @property
    def has_failed(self) -> bool:
        """Whether the sink has raised."""
        return self._error is not None

    def wait_for_room(self, number: int) -> None:
        """Wait until the frame of this number may be put, or raise the sink's error."""
        while number - self._done >= self._room and not self._is_over:
            self._wait()
        self._check()

    def put(self, number: int, frame: NDArray[Any]) -> None:
        """Hand over the next frame, which nobody will change. One that came before is ignored."""
        self._frames.put((number, frame))

    def finish(self) -> Column:
        """Wait for all the frames, and give them as they are encoded, or raise the sink's error."""
        self._stop()
        self._check()
        return self._sink.column()

    def cancel(self) -> None:
        """Stop, without encoding the frames that wait."""
        self._is_cancelled = True
        self._stop()

    def _stop(self) -> None:
        self._frames.put(None)
        while not self._is_over:
            self._wait()

    def _wait(self) -> None:
        try:
            self._progress.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            return

    def _check(self) -> None:
        if (error := self._error) is not None:
            reason = str(error).rstrip(".") or type(error).__name__
            message = f"Encoding {self._name} failed, so the open run is dropped: {reason}."
            raise StorageError(message) from error

    def _work(self) -> None:
        try:
            try:
                for number, frame in iter(self._frames.get, None):
                    if number == self._done and not self._is_cancelled:
                        self._sink.add(frame)
                        self._done += 1
                        if self._progress.empty():
                            self._progress.put(None)
            finally:
                self._sink.close()
        except BaseException as error:
            self._error = error
        self._is_over = True
        self._progress.put(None)
