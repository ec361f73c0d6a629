"""The fields that a format has no place for, and how the writers keep them.

They are found in the schema, so every writer carries a new field, and a file without it gives the
default.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.batches.runs import TrajectoryBatch, size_in_bytes
from garage_batches.core.arrays import Rows, take_rows
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import contents, schema
from garage_batches.core.step_type import TERMINAL, TIMEOUT
from garage_batches.tables.columns import flagged, merged, without
from garage_batches.tables.raw import odd_flags, warning_at

OWN = "garage_batches"
"""The key under which a file keeps what its format has no place for."""

_USUAL = ("observations", "last_observations", "actions", "rewards", "env_infos", "lengths")

OWN_FIELDS = sorted(
    (field for field in schema(TrajectoryBatch) if field.name not in _USUAL),
    key=lambda field: field.holds != "infos",
)

# The Parquet encoder takes about ten times the size of what it is given.
_PIECE_BYTES = 2 << 20

_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "\0": "%00"})


def own_columns(keys: Mapping[str, Nest]) -> dict[str, Nest]:
    """Those of a file's entries that are `OWN_FIELDS`."""
    return {field.argument: keys[field.argument] for field in OWN_FIELDS if field.argument in keys}


def flag_findings(
    lengths: Rows, terminals: Rows, timeouts: Rows, own: Mapping[str, Nest]
) -> list[Finding]:
    """`odd_flags`, and `stale_step_types` if any are stored."""
    stale = stale_step_types(lengths, terminals, timeouts, own) if "step_types" in own else []
    return odd_flags(lengths, terminals, timeouts) + stale


def stale_step_types(
    lengths: Rows, terminals: Rows, timeouts: Rows, own: Mapping[str, Nest]
) -> list[Finding]:
    """The rows at which the stored step types contradict the flags."""
    terminated, timed_out = (
        flagged(own["step_types"], "step_types", int(lengths.sum()), step_type)
        for step_type in (TERMINAL, TIMEOUT)
    )
    true_timeouts = without(timeouts, terminals)
    stale = merged(
        np.setxor1d(terminals, terminated, True), np.setxor1d(true_timeouts, timed_out, True)
    )
    message = "step_types contradicts the end flags, so one of them was edited. The flags are used."
    return warning_at("conflict", message, lengths, stale, "step_types")


def flat_rows(batch: TrajectoryBatch[Any, Any]) -> Iterator[dict[str, Nest]]:
    """A batch's columns with a row for each step, in at least one piece of a bounded size.

    `episode` counts the batch's runs, and `step` the steps of each.
    """
    table, fields = batch._table, contents(batch)
    size = max(1, _PIECE_BYTES * batch.num_steps // max(size_in_bytes(batch), 1))
    for start in range(0, max(batch.num_steps, 1), size):
        piece = slice(start, min(start + size, batch.num_steps))
        runs, rows = table.index.locate(np.arange(piece.start, piece.stop))
        steps = take_rows(dict(table.steps), piece)
        columns = {
            "episode": runs.astype(np.int64),
            "step": rows - table.index.firsts[runs],
            "observations": steps["observations"],
            "actions": steps["actions"],
            "rewards": steps["rewards"],
            "terminals": steps["step_types"] == TERMINAL,
            "timeouts": steps["step_types"] == TIMEOUT,
            # The final observations have the one dtype that the whole file's column is to have.
            "next_observations": map_leaves(
                lambda x, final: x if x.dtype.kind == "U" else x.astype(final.dtype, copy=False),
                table.next_observations(runs, rows),
                batch.last_observations,
            ),
            "env_infos": steps["env_infos"],
        }
        for field in OWN_FIELDS:
            if (nest := fields[field.name]) is not None:
                columns[field.argument] = take_rows(nest, piece if field.axis == "step" else runs)
        yield columns


def member_name(index: int) -> str:
    """The name of a tuple's member, as Minari spells it."""
    return f"_index_{index}"


def numbered(nest: Nest, rename: Callable[[Any], str] = str) -> Nest:
    """A nest of dicts alone, with text for keys."""
    if isinstance(nest, tuple):
        return {member_name(i): numbered(sub, rename) for i, sub in enumerate(nest)}
    if isinstance(nest, dict):
        return {rename(key): numbered(sub, rename) for key, sub in nest.items()}
    return nest


def escaped(nest: Nest) -> Nest:
    """A nest of dicts alone, whose keys are safe as names, in which a slash would start a group."""
    return numbered(
        nest, lambda key: {"": "%", ".": "%2E"}.get(key) or str(key).translate(_ESCAPES)
    )


def unescaped(nest: Nest) -> Nest:
    """The nest with the keys that it had before `escaped`."""
    if not isinstance(nest, dict):
        return nest
    return {"" if key == "%" else unquote(key): unescaped(sub) for key, sub in nest.items()}
