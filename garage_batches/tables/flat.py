"""The episodes of a file with a row for each step: what its marks say of them, and no more."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.audit.time_limits import piled_up
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import NO_ROWS, InMemory
from garage_batches.core.errors import StorageError
from garage_batches.core.images import is_image
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest, in_order_of, leaves, map_leaves
from garage_batches.core.nodes import where
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.unknown import Flag, Flags
from garage_batches.tables.boundaries import contradicted, settle
from garage_batches.tables.columns import (
    among,
    changes,
    flagged,
    is_numbers,
    merged,
    rows_in,
    without,
)
from garage_batches.tables.counters import Counters, read_counters
from garage_batches.tables.mapping import END_FLAGS
from garage_batches.tables.own_fields import stale_step_types
from garage_batches.tables.raw import split, warning_at
from garage_batches.tables.source import Options

_FINALS = ("terminal_observation", "final_observation", "final_obs")


class Runs(NamedTuple):
    """A flat file's runs, as `raw_table` takes them."""

    lengths: Rows
    endings: NDArray[Any]
    flags: Flags | None
    findings: list[Finding]


def count_rows(columns: Mapping[str, Nest]) -> int:
    """The number of rows, going by the rewards, or else by a flag or the actions."""
    for name in ("rewards", *END_FLAGS):
        if name in columns:
            return rows_in(columns[name], name)
    return int(max((x.shape[0] for _, x in leaves(columns["actions"]) if x.shape), default=0))


def add_time_limits(columns: dict[str, Nest], named: Mapping[str, Nest]) -> None:
    """Take gym's `TimeLimit.truncated`, among these columns or their groups, for `timeouts`.

    It says which `done` flags are no terminations, and is null where the info was absent.
    """
    for path, x in leaves(dict(named)):
        is_named = str(path[-1]).lower().endswith("timelimit.truncated")
        if is_named and is_numbers(x) and x.shape[0] == count_rows(columns):
            values = np.ma.filled(take(x, slice(0, x.shape[0])), 0)
            columns["timeouts"] = InMemory((values != 0) & (values == values))
            if "terminals" in columns and "dones" not in columns:
                columns["dones"] = columns.pop("terminals")
            return


def find_runs(
    columns: dict[str, Nest], options: Options, *, own: bool = False, cuts: Rows = NO_ROWS
) -> Runs:
    """Split a file at its marks, which are used up. Its other columns may be put in order.

    Args:
        columns: As for `raw_table`, and any of `mapping.BOUNDARIES`.
        options: `ends` and `max_episode_length` settle what the marks leave in doubt.
        own: Whether the layout is ours, whose step numbers count from 0 in every run.
        cuts: The rows at which a time-out flag stands for a cut.
    """
    rows = count_rows(columns)
    is_marked = own or bool(columns.keys() & {"episode", "step", "next_observations"})
    is_marked |= "episode" in (options.columns or {})
    counters = read_counters(columns, rows)
    flags = _Flags.pop(columns, rows, cuts)
    _restore_final_observations(columns, rows, flags.any)
    bare, findings = merged(counters.lasts, cuts), []
    is_shuffled = False
    ends_at_breaks = not len(bare) or (counters.is_sorted and "step" not in columns)
    if not flags.present and ends_at_breaks and "next_observations" in columns:
        bare = merged(bare, _all_breaks(columns, rows))
        is_shuffled = rows < 2 * len(bare)
    lengths, endings = flags.split(rows, bare)
    if "step_types" in columns:
        findings += stale_step_types(lengths, flags.terminals, flags.timeouts, columns)
    if not flags.tell_time_outs:
        endings[piled_up(lengths, endings == Ending.TERMINATED)] = Ending.COMPLETE

    shown = merged(bare, counters.breaks)
    if len(bare):  # which would mark the last row too
        shown = merged(shown, np.array([rows - 1]))
    passed = _gone_on_from(flags, shown, len(counters.lasts) > 0, columns, rows)
    mixed = without(counters.returns, flags.any)
    is_doubtful = bool(len(passed) or len(mixed) or is_shuffled)
    may_split = options.max_episode_length and not (flags.tell_time_outs or len(bare))
    may_split = may_split and bool(flags.present)
    if not (flags.tell_time_outs or is_doubtful or may_split):
        at_limit = (endings == Ending.TERMINATED) & (lengths == options.max_episode_length)
        endings[at_limit] = Ending.COMPLETE
    index = RunIndex.end_to_end(lengths, endings)
    if rows > 1 and not (is_marked or len(flags.any)):
        index = RunIndex.end_to_end(lengths, np.array([Ending.UNKNOWN]))
        index = index.with_flags(Flag.BOUNDARY | Flag.UNFLAGGED)
        index = settle(index, options.ends, options.max_episode_length)
    elif is_doubtful or options.ends or may_split:
        shown = merged(shown, _breaks_at(columns, rows, without(flags.any, shown), True))
        both = flags.terminals[among(flags.terminals, flags.timeouts)]
        index = index.with_flags(contradicted(lengths, both, shown))
        limit = options.max_episode_length if is_doubtful or may_split else None
        breaks = _breaks_at(columns, rows, np.arange(rows), False) if limit else NO_ROWS
        ends = options.ends or (None if is_doubtful else "both")
        index = settle(index, ends, limit, merged(breaks, counters.breaks))

    if not own:
        columns.pop("step", None)
        if (numbers := counters.numbers(index.lengths, is_doubtful)) is not None:
            columns["step"] = InMemory(numbers)  # so that missing rows are found
    if options.ends:
        message = "An end flag in the middle of an episode is ignored."
        findings += _note("ignored-flag", message, index, without(flags.any, index.lasts))
    else:
        message = "Steps go on from a row with a terminal flag, which may mark success, not an end."
        findings += _note("steps-after-end", message, index, passed)
        findings += _order_findings(index, mixed, is_shuffled)
    return Runs(index.lengths, index.endings, index.flags, findings + _sorting_note(counters))


def find_ends(columns: dict[str, Nest]) -> tuple[Rows, NDArray[Any], bool]:
    """The lengths and endings that the marks give to rows whose last is known to end a run.

    The marks are used up. Also says whether a time-out would be flagged as such.
    """
    rows = max(x.shape[0] for _, x in leaves(columns["actions"]))
    lasts = merged(read_counters(columns, rows).lasts, np.arange(rows)[-1:])
    columns.pop("step", None)
    flags = _Flags.pop(columns, rows, NO_ROWS)
    _restore_final_observations(columns, rows, flags.any)
    return *flags.split(rows, lasts), flags.tell_time_outs


class _Flags(NamedTuple):
    """The rows at which a file's flags are set.

    Attributes:
        present: The names of the flags that it has.
        terminals: The rows that are flagged as a termination, or as an end with no reason.
        timeouts: Those that are flagged as a time-out.
        reasonless: Those of `terminals` that have no reason.
    """

    present: frozenset[str]
    terminals: Rows
    timeouts: Rows
    reasonless: Rows

    @classmethod
    def pop(cls, columns: dict[str, Nest], rows: int, cuts: Rows) -> Self:
        """Beside one flag that gives a reason, a `done` without that flag has the other reason."""
        found = {
            name: flagged(columns.pop(name), name, rows) for name in END_FLAGS if name in columns
        }
        terminals, timeouts, dones = (found.get(name, NO_ROWS) for name in END_FLAGS)
        rest = without(dones, merged(terminals, timeouts)) if len(dones) else dones
        if "terminals" in found and "timeouts" not in found:
            timeouts, rest = rest, NO_ROWS
        reasonless = NO_ROWS if ("timeouts" in found) != ("terminals" in found) else rest
        terminals, timeouts = merged(terminals, rest), without(timeouts, cuts)
        return cls(frozenset(found), terminals, timeouts, reasonless)

    @property
    def any(self) -> Rows:
        """The rows at which any flag is set."""
        return merged(self.terminals, self.timeouts)

    @property
    def tell_time_outs(self) -> bool:
        """Whether a time-out would be flagged, other than as a termination."""
        return bool(self.present - {"terminals"})

    def split(self, rows: int, bare: Rows) -> tuple[Rows, NDArray[Any]]:
        """The lengths and endings of the runs that end at any flag, or at the rows `bare`."""
        lengths, endings = split(rows, np.append(bare, self.any), self.terminals, self.timeouts)
        endings[among(np.cumsum(lengths) - 1, self.reasonless)] = Ending.COMPLETE
        # The absence of a flag shows a cut only if every end of an episode would have one.
        flag_every_end = "dones" in self.present or len(self.present) > 1
        if not flag_every_end and (len(bare) or not self.present):
            endings[endings == Ending.CUT] = Ending.UNKNOWN
        return lengths, endings


def _restore_final_observations(columns: dict[str, Nest], rows: int, ends: Rows) -> None:
    """A vector environment that resets at once returns the final observation among its infos."""
    following = columns.get("next_observations", {})
    if isinstance(following, dict) or following.dtype.kind not in "biuf":
        return
    for path, x in leaves(columns.get("env_infos", {})):
        is_alike = x.shape == following.shape and x.shape[:1] == (rows,) and x.dtype.kind in "biuf"
        if path and path[-1] in _FINALS and is_alike:
            finals = take(x, ends)
            is_null = np.ma.filled(finals != finals, True).any(tuple(range(1, finals.ndim)))
            columns["next_observations"] = where(_mask(rows, ends[~is_null]), x, following)
            return


def _gone_on_from(
    flags: _Flags, shown: Rows, is_counted: bool, columns: Mapping[str, Nest], rows: int
) -> Rows:
    """The terminal rows from which the steps seem to go on.

    where the next row is terminal too, or ids or a counter that mark other ends go on, or the
    observations do although they break at other ends.
    """
    if len(flags.terminals) == rows:  # a bandit
        return NO_ROWS
    sure = [shown, flags.timeouts, np.array([rows - 1])]
    if "step_types" in columns:
        sure.append(flagged(columns["step_types"], "step_types", rows, TERMINAL))
    if not len(suspects := without(flags.terminals, np.concatenate(sure))):
        return NO_ROWS
    breaks = _breaks_at(columns, rows, flags.any, False)
    count, suspects = len(suspects), without(suspects, breaks)
    # Where nearly every terminal row breaks, as in Blackjack, the others join up by chance.
    repeated = among(suspects + 1, flags.terminals) & (10 * len(suspects) >= count)
    passed = suspects if is_counted else suspects[repeated]
    if len(breaks) and len(suspects) > len(passed):
        # Integers, or floats that stand still, may join up by chance across a reset.
        seen = [x for _, x in leaves(columns["observations"]) if x.dtype.kind == "f"]
        moves = changes(tuple(seen), tuple(seen), _mask(rows, suspects), _mask(rows, NO_ROWS))
        passed = merged(passed, moves)
    return without(passed, _breaks_at(columns, rows, passed, True))


def _breaks_at(columns: Mapping[str, Nest], rows: int, at: Rows, images: bool) -> Rows:
    """Those of the rows `at` whose next observation, if there is one, is not the next row's."""
    if not (len(at) and "next_observations" in columns and _are_alike(columns, rows)):
        return NO_ROWS
    seen, wanted = columns["observations"], _mask(rows, at)
    return changes(in_order_of(seen, columns["next_observations"]), seen, wanted, wanted & images)


def _all_breaks(columns: Mapping[str, Nest], rows: int) -> Rows:
    """The same for every row. Floats spare reading images."""
    if not _are_alike(columns, rows):
        following, seen = (_shapes(columns[name]) for name in ("next_observations", "observations"))
        raise StorageError(
            f"With {rows:,} rows, next_observations of {following} and observations of {seen} "
            "cannot tell where episodes end."
        )
    no_floats = all(is_image(x) or x.dtype.kind != "f" for _, x in leaves(columns["observations"]))
    return _breaks_at(columns, rows, np.arange(rows), no_floats)


def _are_alike(columns: Mapping[str, Nest], rows: int) -> bool:
    pair = columns["observations"], columns["next_observations"]
    is_readable = all(x.shape[:1] == (rows,) and x.dtype.kind not in "OV" for _, x in leaves(pair))
    return is_readable and bool(_shapes(pair[0]) == _shapes(pair[1]))


def _shapes(nest: Nest) -> Nest:
    return map_leaves(lambda x: x.shape, nest)


def _mask(rows: int, at: Rows) -> NDArray[np.bool_]:
    mask = np.zeros(rows, bool)
    mask[at] = True
    return mask


def _note(kind: str, message: str, index: RunIndex, rows: Rows) -> list[Finding]:
    found = warning_at(kind, message, index.lengths, rows)
    return [attrs.evolve(finding, severity="note") for finding in found]


def _order_findings(index: RunIndex, mixed: Rows, is_shuffled: bool) -> list[Finding]:
    message = Message(
        "An episode's id comes back after other rows, and no step numbers say whether it goes on, "
        "so the boundaries are unknown. If it does, sort the rows. If not, pass $ends.",
        ends="both",
    )
    findings = warning_at("unordered", message, index.lengths, mixed)
    if is_shuffled:
        message = Message(
            "Most rows do not lead to the next, so they may have been shuffled, and the "
            "boundaries are unknown. If the episodes are that short, pass $ends.",
            ends="both",
        )
        findings.append(Finding("warning", "unordered", message, case="breaks"))
    return findings


def _sorting_note(counters: Counters) -> list[Finding]:
    message = "Its rows are sorted by episode and step, and places count them in that order."
    return [Finding("note", "unordered-rows", message)] * counters.is_sorted
