"""What a format gives a `DatasetWriter`, so that its folders can grow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from garage_batches.batches.runs import RunBatch
from garage_batches.collect.background import Sink
from garage_batches.core.errors import KeyPath
from garage_batches.core.spaces import Leaf


class Appender:
    """The sole right to add runs to a folder, from when it is made until `close`.

    Attributes:
        folder: The folder.
    """

    folder: Path

    @property
    def counts(self) -> tuple[int, int]:
        """The runs and the steps so far, flushed or not."""
        raise NotImplementedError

    def sink(self, path: KeyPath, leaf: Leaf) -> Sink:
        """Where to encode a run's frames of one leaf of the observations."""
        raise NotImplementedError

    def release_sinks(self) -> None:
        """Delete what the sinks so far have written, once their run is stored or dropped."""

    def check_infos(self, infos: Mapping[str, Any]) -> None:
        """Refuse at once the infos of a step or a reset, by field, if they could not be stored."""

    def append(self, batch: RunBatch[Any, Any, Any], *, recorded: bool = False) -> None:
        """Add the runs of a numpy batch: all, or none if it raises.

        One that was `recorded` may have the columns of sinks in place of arrays, and other infos
        than the runs before it.
        """
        raise NotImplementedError

    def flush(self) -> None:
        """Make the runs so far visible and durable. After a failure it may be tried again."""
        raise NotImplementedError

    def suspend(self) -> None:
        """Let the next writer in, after a flush that failed."""
        raise NotImplementedError

    def resume(self) -> None:
        """Take the folder again, to repeat that flush."""
        raise NotImplementedError

    def close(self) -> None:
        """Drop what is not flushed, and let the next writer in. It may be repeated."""
        raise NotImplementedError
