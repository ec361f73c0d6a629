"""The one form that every reader gives: episodes as a file stores them, not yet read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, locate, origins_of
from garage_batches.core.arrays import offsets_of
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.nest import EMPTY, Nest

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


def places_in(lengths: NDArray[np.int64], rows: NDArray[np.int64]) -> Places:
    """The places of rows in a table whose episodes have so many rows each."""
    offsets = offsets_of(lengths)
    return locate(origins_of(offsets), offsets, rows)
