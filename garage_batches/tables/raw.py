"""Making a table of a file's episodes: finding them by their flags, and checking the sizes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, locate, origins_of
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, offsets_of
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.messages import Blank, Message
from garage_batches.core.nest import EMPTY, Nest, map_leaves
from garage_batches.core.nodes import Fill, Ranges, Take
from garage_batches.core.run_index import Ending, RunIndex
from garage_batches.core.schema import Field, schema
from garage_batches.core.spaces import make_leaf
from garage_batches.core.table import Table
from garage_batches.core.unknown import Flag, Flags
from garage_batches.tables.columns import among, merged, without
from garage_batches.tables.errors import refusal, wrong_size

FIELDS = (
    *schema(TrajectoryBatch),
    # What a file may have besides. The repair rules use these two up.
    Field("next_observations", "next_observations", "step", "observation"),
    Field("step", "step", "step", make_leaf("step number", np.float64, -np.inf, np.inf, "fiub")),
)
Pairing = Literal["before", "after"]

FLAGS = ("terminals", "timeouts")
BY_ARGUMENT = {field.argument: field for field in FIELDS}

# A file's table gets its spec from the reader, which may first have to infer one from the columns.
_NO_SPEC: Any = None


class RawTable(NamedTuple):
    """Consecutive episodes of a data set as it stores them, before any repair.

    Attributes:
        table: The episodes, unread. A run field among its `steps` is repeated for each step.
        origins: Where each episode begins. Like all places here, counted from this table's start.
        rows: The number of rows in the file, going by the rewards.
        stored: The columns with all their rows, from which spaces are inferred.
        findings: What was noticed. If any is an error, the table cannot be read.
        pairing: Whether a row's observation came before or after its action.
    """

    table: Table
    origins: Places
    rows: int
    stored: Mapping[str, Nest]
    findings: Sequence[Finding] = ()
    pairing: Pairing = "before"

    @classmethod
    def of(cls, table: Table) -> "RawTable":
        """A table that needs no checks, as that of a batch."""
        return cls(table, origins_of(table.index.offsets), table.index.num_steps, EMPTY)


def raw_table(
    lengths: Rows,
    endings: NDArray[Any],
    columns: Mapping[str, Nest],
    findings: Sequence[Finding] = (),
    *,
    extra_rows: Mapping[str, Literal["first", "last"]] = EMPTY,
    repeated: bool = False,
    flags: Flags | None = None,
) -> RawTable:
    """R episodes that lie end to end. An info that cannot be read is left out, with a finding.

    Args:
        lengths: [R] steps.
        endings: [R] of `Ending`.
        columns: Nests of columns, under the `argument` of one of `FIELDS`. Only observations
            and actions are required. Without rewards, those are unknown.
        findings: What the reader noticed.
        extra_rows: The columns that have one more row for each episode, and where it is. That of
            the observations is the final one. The others are padding.
        repeated: Whether the run fields have a row for each step.
        flags: [R] of `Flag` bits, for boundaries that are in doubt.
    """
    index = RunIndex.end_to_end(lengths, endings, flags=flags)
    offsets = offsets_of(lengths + ("rewards" in extra_rows))
    origins, found = origins_of(offsets), list(findings)
    if "rewards" not in columns:
        columns = {**columns, "rewards": Fill((int(offsets[-1]),), np.float32)}
        index = index.with_flags(Flag.REWARDS)
    steps: dict[str, Nest] = {}
    runs: dict[str, Nest] = {}
    if not _errors(found):
        for name, nest in columns.items():
            field = BY_ARGUMENT[name]
            by_run = field.axis == "run" and not repeated
            rows = len(index) if by_run else index.num_steps + len(index) * (name in extra_rows)
            readable = _readable(nest, field, (), rows, origins[:1], found)
            (runs if by_run else steps)[field.name] = readable
    if errors := _errors(found):
        if len(index) != 1:  # no single episode is at fault, so none can be skipped
            message = " ".join(error.message for error in errors)
            raise refusal(Finding("error", "lengths", message, field=errors[0].field))
    elif extra_rows:
        bounds = offsets_of(lengths + 1)
        if "observations" in extra_rows:
            runs["last_observations"] = _taken(steps["observations"], Ranges.of(bounds[1:] - 1))
        for name, where in extra_rows.items():
            steps[name] = _taken(steps[name], Ranges(bounds[:-1] + (where == "first"), lengths))
    return RawTable(Table(_NO_SPEC, index, steps, runs), origins, int(offsets[-1]), columns, found)


def _errors(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _taken(nest: Nest, rows: Ranges) -> Nest:
    return map_leaves(lambda column: Take(column, rows), nest)


def _readable(
    nest: Nest, field: Field, path: KeyPath, rows: int, at: Places, found: list[Finding]
) -> Nest:
    """The nest without the infos that cannot be read. Each fault is added to `found`."""
    if isinstance(nest, tuple):
        return tuple(_readable(x, field, (*path, i), rows, at, found) for i, x in enumerate(nest))
    if isinstance(nest, dict):
        subs = {key: _readable(x, field, (*path, key), rows, at, found) for key, x in nest.items()}
        return {key: sub for key, sub in subs.items() if sub is not None}
    name, is_info = field.argument, field.holds == "infos"
    size = nest.shape[0] if nest.shape else 0
    if nest.dtype.kind in "OV":
        where = place(name, path)
        message = f"{where} holds objects, which are never unpickled."
        if not is_info:
            other = "observations" if name == "last_observations" else name
            raise StorageError(
                Message(
                    f"{message} $columns can name others in its place.",
                    columns={other: Blank.NAMES},
                )
            )
        message += " It is left out."
        found.append(Finding("warning", "skipped", message, field=name, case=where))
    elif size != rows or not nest.shape:
        fault = wrong_size(name, path, rows, size, at)
        if not is_info:
            found.append(fault)
        elif nest.shape:
            message = f"{fault.message} It is left out."
            found.append(attrs.evolve(fault, severity="warning", message=message))
    elif path or not is_info:
        return nest
    return None if path else {}


def split(rows: int, lasts: Rows, terminals: Rows, timeouts: Rows) -> tuple[Rows, NDArray[Any]]:
    """The lengths and endings of the episodes that stop at the rows `lasts` and at the last row."""
    lasts = merged(lasts, np.arange(max(rows - 1, 0), rows))
    endings = np.full(len(lasts), Ending.CUT, np.int8)
    endings[among(lasts, timeouts)] = Ending.TIMED_OUT
    endings[among(lasts, terminals)] = Ending.TERMINATED
    return np.diff(lasts, prepend=-1), endings


def odd_flags(lengths: Rows, terminals: Rows, timeouts: Rows) -> list[Finding]:
    """The flags that end nothing."""
    lasts = np.cumsum(lengths) - 1
    if len(lasts) == 1 and (np.append(terminals, timeouts) == lasts[0]).all():
        return []  # spares the set operations, for formats that have a part for each episode
    message = "An end flag in the middle of an episode is ignored."
    ignored = without(merged(terminals, timeouts), lasts)
    return warning_at("ignored-flag", message, lengths, ignored)


def warning_at(
    kind: str, message: str, lengths: Rows, rows: Rows, field: str | None = None
) -> list[Finding]:
    """A finding at these rows of episodes that have so many rows each, unless there are none."""
    if not len(rows):
        return []
    offsets = offsets_of(lengths)
    return [Finding("warning", kind, message, locate(origins_of(offsets), offsets, rows), field)]
