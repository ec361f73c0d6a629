"""Episode boundaries that a flat file leaves in doubt, and settling them there or in a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, ranges, take
from garage_batches.core.columns import NO_ROWS, InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import map_leaves
from garage_batches.core.nodes import Take, where
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.table import Table
from garage_batches.core.unknown import Flag, Flags
from garage_batches.tables.columns import among, merged
from garage_batches.tables.joining import joined
from garage_batches.tables.source import Ends

# The multiples of Flag.NUMBER: one if more than a flag shows the run's end, and two for each run
# before it in the file. After _LAST_NUMBER the count starts again at 1.
_SHOWN, _COUNT = Flag.NUMBER, 2 * Flag.NUMBER
_LAST_NUMBER = 2**31 // _COUNT - 1
_DOUBTS = Flag.BOUNDARY | Flag.UNFLAGGED | Flag.BOTH_FLAGS | -Flag.NUMBER  # and every higher bit
_TERMINAL = (Ending.TERMINATED, Ending.COMPLETE)
_ORIGINAL = "Open the original file with that argument, and copy it again."


def contradicted(lengths: Rows, both: Rows, shown: Rows) -> Flags:
    """The `Flag` bits of all a file's runs, if its flags may not be the ends of its episodes.

    Args:
        lengths: The runs that end at any flag.
        both: The rows that have a terminal flag and a time-out flag.
        shown: The rows after which an id, a counter or the observations show a break.
    """
    lasts = np.cumsum(lengths) - 1
    numbers = (np.arange(len(lengths)) - 1) % _LAST_NUMBER + 1
    numbers[:1] = 0
    ends = Flag.BOTH_FLAGS * among(lasts, both) + _SHOWN * among(lasts, shown)
    return np.asarray(Flag.BOUNDARY + ends + _COUNT * numbers, np.int32)


def settle(
    index: RunIndex, ends: Ends | None, limit: int | None, breaks: Rows = NO_ROWS
) -> RunIndex:
    """Runs that lie end to end, with the doubtful ones joined or split as the caller has said.

    `limit` splits them only if no time-out is flagged. It counts from each end, and from `breaks`.
    """
    unflagged = index.has(Flag.UNFLAGGED)
    endings, goes_on, from_reset = _following(index, ends)
    endings[unflagged & bool(ends or limit)] = Ending.CUT
    lasts = index.lasts[~goes_on]
    timed_out = lasts[:0]
    if limit:
        if (lost := unflagged & ~index.from_reset).any():
            raise StorageError(
                f"Run {lost.argmax()} lacks its first rows in this copy, so max_episode_length "
                f"cannot say where its episodes end. {_ORIGINAL}"
            )
        flagged = (index.endings == Ending.TIMED_OUT) | index.has(Flag.BOTH_FLAGS)
        doubtful = index.has(Flag.BOUNDARY)
        may_split = unflagged if (flagged & doubtful).any() else doubtful
        timed_out = _at_limit(np.diff(merged(lasts, breaks), prepend=-1), limit)
        timed_out = timed_out[may_split[_run_at(index, timed_out)]]
        lasts = merged(lasts, timed_out)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - lengths
    heads, tails = _run_at(index, firsts), _run_at(index, lasts)
    endings = np.where(among(lasts, timed_out), Ending.TIMED_OUT, endings[tails])
    settled = bool(ends) | (unflagged[tails] & bool(limit))
    spent = Flag.DROPPED * ((lasts != index.lasts[tails]) | settled & (endings < Ending.COMPLETE))
    flags = index.select(tails).without(_DOUBTS * settled | spent).flags
    from_reset = from_reset[heads] | among(firsts - 1, timed_out)
    return RunIndex.end_to_end(lengths, endings, from_reset, index.missing_finals[tails], flags)


def _following(
    index: RunIndex, ends: Ends | None
) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[np.bool_]]:
    """For the flag that `ends` names: the endings, which runs go on, and which begin at a reset."""
    endings, doubtful = index.endings.copy(), index.has(Flag.BOUNDARY)
    if ends in (None, "both") or index.flags is None:
        return endings, np.zeros(len(index), bool), index.from_reset
    is_end = index.has(Flag.BOTH_FLAGS | _SHOWN)
    if ends == "timeouts":
        passed_over = doubtful & np.isin(endings, _TERMINAL)
        others = np.where(index.has(_SHOWN), Ending.UNKNOWN, Ending.CUT)
        others[index.has(Flag.BOTH_FLAGS)] = Ending.TIMED_OUT
        endings[passed_over] = others[passed_over]
    else:
        passed_over = doubtful & (endings == Ending.TIMED_OUT)
    numbers = index.flags // _COUNT
    following = np.append(numbers[1:], 0)  # 0 begins another file
    is_next = doubtful & (following == numbers % _LAST_NUMBER + 1)
    goes_on = passed_over & ~is_end & (following != 0)
    is_whole = is_next & np.roll(index.from_reset, -1) & ~index.has(Flag.DROPPED)
    if (parted := goes_on & ~is_whole).any():
        raise StorageError(
            Message(
                f"With $ends, run {parted.argmax()} goes on past its flag, but the rows that "
                f"followed were left out of this copy, or moved. {_ORIGINAL}",
                ends=ends,
            )
        )
    # Without the end of the run before it, nothing says that a run begins an episode.
    after_end = np.roll(is_next & (is_end | (index.endings != Ending.CUT)), 1)
    return endings, goes_on, index.from_reset & (after_end | (numbers == 0))


def _at_limit(lengths: Rows, limit: int) -> Rows:
    """The rows at which each of these stretches has gone another `limit` steps."""
    counts = lengths // limit
    steps = ranges(np.ones_like(counts), counts + 1) * limit
    return np.repeat(offsets_of(lengths)[:-1], counts) + steps - 1


def _run_at(index: RunIndex, rows: Rows) -> Rows:
    return np.searchsorted(index.lasts, rows)


def settle_boundaries(table: Table, ends: Ends | None, limit: int | None) -> Table:
    """A stored table with the runs that its source would give for these arguments."""
    if not table.index.has(Flag.BOUNDARY).any():
        _refuse_to_join(table.index, ends)
        return table
    if not (ends or limit):
        return table
    table = joined(False, table)
    old, new = table.index, settle(table.index, ends, limit)
    heads, tails = _run_at(old, new.firsts), _run_at(old, new.lasts)
    # What followed the last row of an unflagged run is of another episode, if that row timed out.
    is_old_end = new.lasts == old.lasts[tails]
    is_old_end &= ~old.has(Flag.UNFLAGGED)[tails] | (new.endings != Ending.TIMED_OUT)
    # At a new end, the next row has the final observation only if the file said that it does.
    lacks = old.missing_finals | old.has(Flag.UNFLAGGED | Flag.DROPPED)
    lacks_next = (lacks & old.has(Flag.BOUNDARY)).any()
    missing = np.where(is_old_end, new.missing_finals, lacks_next)
    finals = new.lasts + (~is_old_end & ~missing)
    runs = dict(map_leaves(lambda x: None if x is None else Take(x, heads), dict(table.runs)))
    runs["last_observations"] = map_leaves(
        lambda final, seen: where(is_old_end, Take(final, tails), Take(seen, finals)),
        table.runs["last_observations"],
        table.steps["observations"],
    )
    if lacks_next:
        name = "episode_infos_by_episode"
        runs[name] = {**runs[name], MISSING_FINAL: InMemory(missing)}
    doubtful = old.has(Flag.BOUNDARY).repeat(old.lengths)
    types = np.where(doubtful, new.step_types(), take(table.steps["step_types"], slice(None)))
    index = RunIndex.end_to_end(new.lengths, new.endings, new.from_reset, missing, new.flags)
    return Table(table.env_spec, index, {**table.steps, "step_types": InMemory(types)}, runs)


def _refuse_to_join(index: RunIndex, ends: Ends | None) -> None:
    """Runs whose boundaries were never in doubt do not record which run followed."""
    other = {"timeouts": _TERMINAL, "terminals": (Ending.TIMED_OUT,)}.get(ends or "", ())
    if np.isin(index.endings, other).any():
        raise StorageError(
            Message(
                f"Its runs were stored with known boundaries, so $ends cannot join them. "
                f"{_ORIGINAL}",
                ends=ends,
            )
        )
