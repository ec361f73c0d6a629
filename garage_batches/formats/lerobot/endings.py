"""How episodes end, by LeRobot's optional flags, and the flags for given endings."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.columns import NO_ROWS
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.tables.columns import flagged
from garage_batches.tables.raw import odd_flags

DONE, TERMINATED, TRUNCATED = "next.done", "next.terminated", "next.truncated"

FLAGS = {"terminals": TERMINATED, "timeouts": TRUNCATED, "dones": DONE}
"""The column of each flag, by its key in `columns`."""

_SET_BY = {
    DONE: (Ending.TERMINATED, Ending.TIMED_OUT, Ending.COMPLETE),
    TERMINATED: (Ending.TERMINATED,),
    TRUNCATED: (Ending.TIMED_OUT,),
}


def read_endings(
    lengths: Rows, flags: Mapping[str, Nest], found: list[Finding]
) -> NDArray[np.int8]:
    """How each episode ends, by its last row.

    It takes two of the flags to tell the three endings apart. One alone may mark only success, or
    never be set, so a row without it does not show that the episode went on.
    """
    rows, lasts = int(lengths.sum()), offsets_of(lengths)[1:] - 1
    terminals, timeouts, dones = (
        flagged(flags[field], field, rows) if field in flags else NO_ROWS for field in FLAGS
    )
    unstated = flags.keys() ^ FLAGS.keys()
    done = Ending.COMPLETE
    if len(unstated) == 1:
        done = Ending.TERMINATED if "terminals" in unstated else Ending.TIMED_OUT
    endings = np.full(len(lengths), Ending.CUT if len(flags) > 1 else Ending.UNKNOWN, np.int8)
    endings[np.isin(lasts, dones)] = done
    endings[np.isin(lasts, timeouts)] = Ending.TIMED_OUT
    endings[np.isin(lasts, terminals)] = Ending.TERMINATED
    found += odd_flags(lengths, NO_ROWS, np.concatenate([terminals, timeouts, dones]))
    return endings


def flag_column(name: str, lengths: Rows, endings: NDArray[Any]) -> NDArray[np.bool_]:
    """The flag that these endings imply, for each row."""
    column = np.zeros(lengths.sum(), bool)
    column[np.cumsum(lengths) - 1] = np.isin(endings, _SET_BY[name])
    return column


def flags_to_write(stated: Collection[str], endings_are_known: bool) -> list[str]:
    """The columns of a copy whose source has the `stated` ones. None states what is unknown."""
    flags = [name for name in _SET_BY if name in stated]
    if not endings_are_known:
        return flags if len(flags) == 1 else []
    return flags if len(flags) > 1 else list(dict.fromkeys([DONE, TRUNCATED, *flags]))


def suffice(stated: Collection[str], endings: NDArray[Any]) -> bool:
    """Whether a source's flags show every ending but a cut, which is all that trimming adds."""
    shown = [_SET_BY[name][0] for name in (TERMINATED, TRUNCATED) if name in stated]
    return bool(np.isin(endings, [Ending.CUT, *shown]).all())


def restored(
    name: str, source: NDArray[np.bool_], lengths: Rows, endings: NDArray[Any]
) -> NDArray[np.bool_]:
    """A source's own column of a flag, changed only where it would contradict an ending."""
    column, lasts = source.copy(), np.cumsum(lengths) - 1
    # Some recorders leave done unset on a time-out, which the other flag then shows.
    is_free = (endings == Ending.UNKNOWN) | ((endings == Ending.TIMED_OUT) & (name == DONE))
    column[lasts] = np.where(is_free, source[lasts], np.isin(endings, _SET_BY[name]))
    return column
