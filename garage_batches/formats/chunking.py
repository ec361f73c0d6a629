"""Checking a table's sizes, and reading it a few episodes at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Chunk, Finding, Places
from garage_batches.batches.runs import TrajectoryBatch, spans
from garage_batches.core.arrays import offsets_of, take_rows
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.schema import schema
from garage_batches.formats.columns import Column, row_bytes
from garage_batches.formats.faults import refusal, wrong_size
from garage_batches.formats.fitting import fit
from garage_batches.formats.rules import RUN_FIELDS, Draft, apply_rules
from garage_batches.formats.table import Table

_FIELDS = {field.argument: field for field in schema(TrajectoryBatch)}
_FIELDS["next_observations"] = _FIELDS["observations"]


def read_table(
    table: Table, origins: Places, env_spec: EnvSpec, chunk_bytes: int
) -> Iterator[Finding | Chunk]:
    """The table's findings and runs. One episode that cannot form a run is only a finding."""
    found: list[Finding] = []
    columns = {
        name: nest
        if table.checked
        else _readable(nest, name, (), _rows_wanted(table, name), origins[:1], found)
        for name, nest in table.columns.items()
    }
    errors = [finding for finding in found if finding.severity == "error"]
    if errors and len(origins) != 1:
        message = " ".join(error.message for error in errors)
        raise refusal(Finding("error", "lengths", message, field=errors[0].field))
    yield from found
    if errors:
        return
    table, offsets = attrs.evolve(table, columns=columns), offsets_of(table.lengths)
    size = sum(row_bytes(column) for _, column in leaves(columns))
    for span in spans(offsets, chunk_bytes // max(size, 32)):
        try:
            runs = _load(table, offsets, span, origins[span], env_spec)
        except BatchError as error:
            yield Finding("error", "shape", str(error), origins[span], error.field, error.path)
        else:
            yield from apply_rules(runs, env_spec)


def _rows_wanted(table: Table, name: str) -> int:
    if name in RUN_FIELDS and not table.repeated:
        return len(table.lengths)
    return int(table.lengths.sum()) + len(table.lengths) * (name in table.extra_rows)


def _readable(
    nest: Nest, name: str, path: KeyPath, rows: int, at: Places, found: list[Finding]
) -> Nest:
    """The nest without the infos that cannot be read. Each fault is added to `found`."""
    if isinstance(nest, tuple):
        return tuple(_readable(x, name, (*path, i), rows, at, found) for i, x in enumerate(nest))
    if isinstance(nest, dict):
        subs = {key: _readable(x, name, (*path, key), rows, at, found) for key, x in nest.items()}
        return {key: sub for key, sub in subs.items() if sub is not None}
    where, info = place(name, path), _FIELDS[name].holds == "infos"
    size = nest.shape[0] if nest.shape else 0
    if nest.dtype.kind in "OV":
        message = f"{where} holds objects, which are never unpickled"
        if not info:
            raise StorageError(f"{message}.")
        found.append(Finding("warning", "skipped", f"{message}. It is left out.", field=name))
    elif size != rows or not nest.shape:
        fault = wrong_size(name, path, rows, size, at)
        if not info:
            found.append(fault)
        elif nest.shape:
            found.append(
                attrs.evolve(fault, severity="warning", message=f"{fault.message} It is left out.")
            )
    elif path or not info:
        return nest
    return None if path else {}


def _load(
    table: Table, offsets: NDArray[np.int64], span: slice, origins: Places, env_spec: EnvSpec
) -> Draft:
    lengths, start, stop = table.lengths[span], offsets.item(span.start), offsets.item(span.stop)
    runs = Draft(
        {}, {"from_reset": np.ones(len(lengths), bool)}, lengths, table.endings[span], origins
    )
    for name, nest in table.columns.items():
        extra, by_run = table.extra_rows.get(name), name in RUN_FIELDS
        rows = slice(start + span.start, stop + span.stop) if extra else slice(start, stop)
        nest = map_leaves(
            functools.partial(_read, span if by_run and not table.repeated else rows), nest
        )
        if (specs := _FIELDS[name].specs(env_spec)) is not None:
            nest = fit(specs, nest, name)
        if extra:
            bounds = offsets_of(lengths + 1)
            extras = bounds[:-1] if extra == "first" else bounds[1:] - 1
            if name == "observations":
                runs.runs["last_observations"] = take_rows(nest, extras)
            nest = take_rows(nest, np.delete(np.arange(bounds[-1]), extras))
        if by_run and table.repeated:
            nest = take_rows(nest, runs.offsets[:-1])
        (runs.runs if by_run else runs.steps)[name] = nest
    return runs


def _read(rows: slice, column: Column) -> NDArray[Any]:
    x = column[rows]
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
