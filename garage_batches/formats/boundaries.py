"""Episode boundaries that a flat file leaves in doubt, and settling them in a copy of that file."""

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, offsets_of, ranges
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import map_leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.table import Table
from garage_batches.core.unknown import Flag, Flags
from garage_batches.formats.columns import Either, InMemory, Selection
from garage_batches.formats.source import Ends
from garage_batches.store.views import joined

_NUMBERS = 2**31 // Flag.NUMBER
_DOUBTS = Flag.BOUNDARY | Flag.UNFLAGGED | Flag.BOTH_FLAGS | -Flag.NUMBER  # and every higher bit


def contradicted(lengths: Rows, terminals: Rows, timeouts: Rows) -> Flags:
    """The `Flag` bits of all a file's runs, if steps go on from a row that is flagged as an end."""
    lasts = np.cumsum(lengths) - 1
    both = np.isin(lasts, np.intersect1d(terminals, timeouts))
    numbers = np.arange(len(lengths)) % _NUMBERS
    return (Flag.BOUNDARY + Flag.BOTH_FLAGS * both + Flag.NUMBER * numbers).astype(np.int32)


def at_limit(lengths: Rows, limit: int) -> Rows:
    """The rows at which each of these stretches has gone another `limit` steps."""
    counts = lengths // limit
    steps = ranges(np.ones_like(counts), counts + 1) * limit
    return np.repeat(offsets_of(lengths)[:-1], counts) + steps - 1


def settle_boundaries(table: Table, ends: Ends | None, limit: int | None) -> Table:
    """A stored table with the runs that its source would give for these arguments."""
    unflagged = table.index.has(Flag.UNFLAGGED)
    if not (table.index.has(Flag.BOUNDARY).any() and (ends or (limit and unflagged.any()))):
        return table
    table = joined(False, table)
    old = table.index
    lasts = old.lasts[~_goes_on(old, ends)]
    timed_out = at_limit(old.lengths, limit) if limit else lasts[:0]
    timed_out = timed_out[unflagged[old.run_of_step[timed_out]]]
    lasts = np.union1d(lasts, timed_out)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - lengths
    heads, tails = (old.run_of_step[rows].astype(np.int64) for rows in (firsts, lasts))
    is_old_end = lasts == old.lasts[tails]
    endings = np.where(unflagged[tails], Ending.CUT, old.endings[tails])
    endings[np.isin(lasts, timed_out)] = Ending.TIMED_OUT
    flags = old.select(tails).without(_DOUBTS if ends else _DOUBTS * unflagged[tails]).flags
    from_reset = old.from_reset[heads] | (firsts != old.firsts[heads])
    missing = old.missing_finals[tails] | ~is_old_end
    runs = dict(map_leaves(lambda x: None if x is None else Selection(x, heads), dict(table.runs)))
    runs["last_observations"] = map_leaves(
        lambda final, seen: Either(is_old_end, Selection(final, tails), Selection(seen, lasts)),
        table.runs["last_observations"],
        table.steps["observations"],
    )
    if missing.any():
        name = "episode_infos_by_episode"
        runs[name] = {**runs[name], MISSING_FINAL: InMemory(missing)}
    index = RunIndex.end_to_end(lengths, endings, from_reset, missing, flags)
    return Table(table.env_spec, index, table.steps, runs)


def _goes_on(index: RunIndex, ends: Ends | None) -> NDArray[np.bool_]:
    """Where a run's end is not one of the flag that `ends` names, and the next run follows it."""
    if ends in (None, "both") or index.flags is None:
        return np.zeros(len(index), bool)
    ignored = Ending.TERMINATED if ends == "timeouts" else Ending.TIMED_OUT
    goes_on = index.has(Flag.BOUNDARY) & (index.endings == ignored) & ~index.has(Flag.BOTH_FLAGS)
    goes_on[-1] = False  # as the file's last row ends a run in any case
    numbers = index.flags // Flag.NUMBER
    follows = np.diff(numbers, append=0) % _NUMBERS == 1
    follows &= np.roll(index.has(Flag.BOUNDARY) & index.from_reset, -1)
    # The last run of one file may stand before the first of another.
    goes_on &= np.roll(numbers, -1) != 0
    if (parted := goes_on & ~follows).any():
        raise StorageError(
            f"Run {parted.argmax()} goes on past its flag, but the rows that followed it were left "
            "out of this copy or moved. Open the original file with ends=, and copy that."
        )
    return goes_on  # type: ignore[no-any-return]
