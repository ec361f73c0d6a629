"""The package's exceptions and warnings, and the error for a missing extra."""

import importlib
import sys
import warnings
from collections.abc import Hashable
from types import FrameType
from typing import Any

KeyPath = tuple[Hashable, ...]


class BatchError(ValueError):
    """Data that cannot form a batch.

    Attributes:
        field: The argument at fault, or None if the call as a whole is.
        path: The keys and tuple positions that lead to the array inside that argument.
        row: The index on the array's first axis, or None if no single row is at fault.
    """

    def __init__(
        self, message: str, field: str | None = None, path: KeyPath = (), row: int | None = None
    ) -> None:
        super().__init__(message)
        self.field = field
        self.path = path
        self.row = row


class UnknownError(BatchError):
    """A result that depends on what the data's source does not say.

    The message names the argument that settles it. `field` is one of the source's `unknown`.
    """


class StorageError(Exception):
    """A file that is missing, damaged, in use, or not in a format that can be read."""


class BoundsWarning(UserWarning):
    """Values lie outside a float Box. They are kept as they are."""


class DataWarning(UserWarning):
    """Part of the input was left out or reinterpreted."""


def place(field: str, path: KeyPath = ()) -> str:
    """Spell a place as the user would index it: `observations['arm'][0]`."""
    return field + "".join(f"[{key!r}]" for key in path)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's own line, however deep in the package the cause was found."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "garage_batches":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Import `module`, or raise an ImportError that names the extra which provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}). It comes with the "
            f"'{extra}' extra: run pip install \".[{extra}]\" in a checkout of garage_batches."
        ) from error
