"""The one form that every reader gives: episodes as a file stores them, not yet read."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import offsets_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place
from garage_batches.core.nest import EMPTY, Nest
from garage_batches.io.findings import NOWHERE, Finding, Places, locate, origins_of

CHUNK_BYTES = 16 << 20
"""Streaming reads about this much at a time, or one episode if that is larger."""

COMPLETE, UNKNOWN = 4, 5
"""Endings with no reason given: an episode that did end, and one that may just have stopped."""

OWN = "garage_batches"
"""The key under which a file keeps what its format has no place for."""

Ends = Literal["terminals", "timeouts"] | None


class Options(NamedTuple):
    """What the caller knows about where a flat file's episodes end."""

    ends: Ends
    max_episode_length: int | None


class Column(Protocol):
    """An array that is read a slice at a time. A numpy array is one."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its dtype. Columns of objects or records are not read."""

    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@attrs.frozen
class Table:
    """R consecutive episodes of N steps in all.

    Attributes:
        lengths: [R] steps.
        endings: [R] of TERMINAL, TIMEOUT, MID (cut), COMPLETE or UNKNOWN.
        columns: Nests of columns, under the names that `TrajectoryBatch` takes, or
            `next_observations`. Only observations, actions and rewards are required.
        extra_rows: The columns that have N + R rows, and where each episode's extra row is.
            That of the observations is the final one. The others are padding.
        repeated: Whether `episode_infos` and `from_reset` have a row for each step.
        checked: Whether the columns come from a batch, so that their sizes are right.
        findings: What the reader noticed, at places counted from the table's start.
    """

    lengths: NDArray[np.int64]
    endings: NDArray[Any]
    columns: Mapping[str, Nest]
    extra_rows: Mapping[str, Literal["first", "last"]] = attrs.Factory(dict)
    repeated: bool = False
    checked: bool = False
    findings: Sequence[Finding] = ()

    @property
    def file_offsets(self) -> NDArray[np.int64]:
        """The row at which each episode's rewards begin, then the number of such rows."""
        return offsets_of(self.lengths + ("rewards" in self.extra_rows))


class Source(NamedTuple):
    """An open data set. `tables` starts a pass over it, and `episodes` is None if unknown.

    One with no whole `env_spec` may still know its time limit, or a space by its field's name.
    """

    tables: Callable[[], Iterator[Table]]
    episodes: int | None
    env_spec: EnvSpec | None = None
    max_episode_length: int | None = None
    spaces: Mapping[str, Any] = EMPTY

    @classmethod
    def of(cls, table: Table, env_spec: EnvSpec | None = None) -> "Source":
        """A data set that is one table."""
        return cls(lambda: iter([table]), len(table.lengths), env_spec)


class InvalidData(BatchError, StorageError):
    """A file whose contents cannot form a batch."""

    finding: Finding


def refusal(finding: Finding, advice: str = "") -> InvalidData:
    """The exception for a finding."""
    row = int(finding.places[0, 1]) if len(finding.places) else None
    error = InvalidData(f"{finding}{advice}", finding.field, finding.path, row)
    error.finding = finding
    return error


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes a library raise into a StorageError that names it."""
    try:
        yield
    except (ImportError, Warning):
        raise
    except StorageError as error:
        if not str(error).startswith(str(path)):
            error.args = (f"{path}: {error}",)
        raise
    except Exception as error:
        reason = f"{error} is missing" if type(error) is KeyError else str(error)
        raise StorageError(
            f"{path} cannot be read: {reason or type(error).__name__:.500}"
        ) from error


def wrong_size(name: str, path: KeyPath, wanted: int, got: int, at: Places = NOWHERE) -> Finding:
    """The finding for an array whose rows do not match the steps."""
    message = (
        f"{place(name, path)} has the wrong number of rows: {wanted:,} expected, {got:,} found."
    )
    return Finding("error", "lengths", message, at, name, path)


def size_of(column: Nest, name: str) -> int:
    """The number of rows of what must be a column with one value in each."""
    shape = getattr(column, "shape", ())
    if not shape or shape[1:] not in ((), (1,)) or column.dtype.kind not in "biuf":
        found = f"{column.dtype}{list(shape)}" if hasattr(column, "dtype") else "a group"
        raise StorageError(f"{name} must hold one number in each row, but is {found}.")
    return int(shape[0])


def row_bytes(column: Column) -> int:
    """The memory that one row takes, at a guess for text."""
    return math.prod(column.shape[1:]) * (column.dtype.itemsize or 1024)


def flagged(column: Column, name: str, rows: int, value: int | None = None) -> NDArray[np.int64]:
    """The rows at which a column of `rows` flags is set, or equals `value`."""
    if (size := size_of(column, name)) != rows:
        raise refusal(wrong_size(name, (), rows, size))
    found = [np.zeros(0, np.int64)]
    for start in range(0, rows, block := 1 << 20):
        x = column[start : start + block]
        if (x != x).any():
            raise StorageError(f"{name} has NaN at row {start + (x != x).argmax()}.")
        found.append(start + np.flatnonzero(x if value is None else x == value))
    return np.concatenate(found)


def places_in(lengths: NDArray[np.int64], rows: NDArray[np.int64]) -> Places:
    """The places of rows in a table whose episodes have so many rows each."""
    offsets = offsets_of(lengths)
    return locate(origins_of(offsets), offsets, rows)


def pick(keys: Mapping[str, Nest], *names: str) -> dict[str, Nest]:
    """The entries that a format requires."""
    if missing := [name for name in names if name not in keys]:
        raise StorageError(f"It lacks {', '.join(missing)}. Its keys are {list(keys)!s:.200}.")
    return {name: keys[name] for name in names}


def scalar(keys: Mapping[str, Nest], name: str) -> Any:
    """The one number or text that an entry holds."""
    column = pick(keys, name)[name]
    if getattr(column, "shape", None) not in ((), (1,)) or column.dtype.kind not in "biufSU":
        raise StorageError(f"{name} must be one value.")
    return column[:].item() if column.shape else column[()].item()
