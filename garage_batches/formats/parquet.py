"""One Parquet file with a row for each step."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import require
from garage_batches.core.nest import Nest, nested
from garage_batches.core.unknown import ENDINGS, FINALS, REWARDS
from garage_batches.files import writing
from garage_batches.files.containers import arrow, parquet
from garage_batches.files.errors import damaged
from garage_batches.files.file import File
from garage_batches.store.spec_json import spec_from_json, spec_to_json
from garage_batches.tables import nulls
from garage_batches.tables.columns import is_numbers, pick
from garage_batches.tables.export import Export
from garage_batches.tables.flat import find_runs
from garage_batches.tables.mapping import names_in, replaced, required
from garage_batches.tables.own_fields import OWN, escaped, flat_rows, own_columns, unescaped
from garage_batches.tables.raw import FLAGS, raw_table
from garage_batches.tables.source import Format, Location, Options, RawData

# Parquet has checksums for its pages, but none for the footer, which has the spec and the columns'
# names and types. Ours lies just before the footer, after this tag. Other readers pass over it,
# and a tool that saves the table again leaves it behind.
_TAG = b"garage_batches footer crc32"

_REQUIRED = ("observations", "actions", "rewards", *FLAGS)
_MARKS = {nulls.NO_NEXT, nulls.OWN_FLAGS}


def _detect(location: Location) -> bool:
    """Any other Parquet file is a table. So is a DataFrame, unless it has our marks of nulls."""
    if location.data is not None:
        return "episode" in location.keys and bool(_MARKS & location.keys.keys())
    if not location.start.startswith(parquet.SIGNATURE):
        return False
    schema = parquet.Parquet(location.file).schema
    _check_footer(location.file)
    groups = {name.partition("/")[0] for name in schema.names}
    return OWN.encode() in (schema.metadata or {}) or groups >= {"episode", *_REQUIRED}


def _open(location: Location, options: Options) -> RawData:
    """A file that we wrote, or that another program has filtered and saved again."""
    own, keys = _contents(location) if location.data is None else ({}, location.keys)
    keys = unescaped(keys)
    columns = pick(keys, "episode") | required(keys, options.columns, *_REQUIRED)
    optional = "next_observations", nulls.NO_NEXT, "env_infos"
    columns |= {name: keys[name] for name in optional if name in keys} | own_columns(keys)
    if is_numbers(keys.get("step")):
        columns["step"] = keys["step"]
    known = {*columns, *names_in(options.columns), *FLAGS, "__index_level_0__"}
    columns = replaced(columns, keys, options.columns, *FLAGS)
    nulls.fill_flags(columns, getattr(columns["episode"], "shape", (0,))[0])
    runs = find_runs(columns, options, own=True)
    endings = nulls.read_nulls(columns, runs)
    findings = runs.findings
    for name in keys:
        if name not in known:
            message = f"The column {name} is not read. As env_infos/{name} it would be."
            findings.append(Finding("note", "skipped", message, field=name))
    part = raw_table(runs.lengths, endings, columns, findings, repeated=True, flags=runs.flags)
    source = RawData.of(part, spec_from_json(own["env_spec"]) if own else None)
    return source._replace(metadata=own.get("metadata", {})).less_spaces(options.columns)


def _contents(location: Location) -> tuple[dict[str, Any], dict[str, Nest]]:
    """Our entry in a file's metadata, and its columns."""
    file = parquet.Parquet(location.file)
    _check_footer(location.file)
    own = json.loads((file.schema.metadata or {}).get(OWN.encode(), "{}"))
    following = [x for x in file.schema.names if x.partition("/")[0] == "next_observations"]
    nullable = following if nulls.NO_NEXT in file.schema.names else []
    if nulls.OWN_FLAGS in file.schema.names and "reward_shape" in own.get("env_spec", ()):
        nullable.append("rewards")
    named = file.columns(nullable=nullable)
    for empty in own.get("empty", ()):
        if not any(f"{name}/".startswith(f"{empty}/") for name in named):
            named[empty] = {}
    return own, nested(named)


def _write(export: Export) -> None:
    """A column for each array, named by its keys. The spec goes in the file's metadata."""
    pa = require("pyarrow", "parquet")
    spec, writer, episodes = spec_to_json(export.env_spec), None, 0
    with contextlib.ExitStack() as stack:
        for batch in export.batches():
            for rows in flat_rows(batch):
                columns = nulls.with_nulls(rows, batch._table.index, export.unknown)
                columns["episode"] += episodes
                named = dict(_flattened(escaped(columns)))
                empty = [name for name, x in named.items() if isinstance(x, dict)]
                pairs = [arrow.to_arrow(name, x) for name, x in named.items() if name not in empty]
                fields, arrays = zip(*pairs, strict=True)
                if writer is None:
                    described = {"metadata": export.metadata} if export.metadata else {}
                    own = json.dumps({"env_spec": spec, "empty": empty} | described)
                    schema = pa.schema(fields, {OWN: own})
                    created = parquet.create(export.path, schema, "parquet", use_dictionary=False)
                    writer = stack.enter_context(created)
                writer.write_table(pa.Table.from_arrays(arrays, schema=pa.schema(fields)))
            episodes += len(batch)
    start, footer = parquet.footer(File(export.path))
    writing.overwrite(export.path, start, _checksum(footer) + footer)


def _flattened(nest: Mapping[str, Nest], prefix: str = "") -> Iterator[tuple[str, Nest]]:
    """Each array, and each empty dict, under its keys joined by slashes."""
    for key, sub in nest.items():
        if isinstance(sub, dict) and sub:
            yield from _flattened(sub, f"{prefix}{key}/")
        else:
            yield prefix + key, sub


def _checksum(footer: bytes) -> bytes:
    return _TAG + zlib.crc32(footer).to_bytes(4, "little")


def _check_footer(file: File) -> None:
    start, footer = parquet.footer(file)
    expected = _checksum(footer)
    found = file.read(max(start - len(expected), 0), start)
    if found.startswith(_TAG) and found != expected:
        raise damaged(file.path, "its footer does not match its checksum")


FORMAT = Format(
    "parquet",
    _detect,
    _open,
    _write,
    options=("ends", "columns"),
    holds_unknown=(ENDINGS, REWARDS, FINALS),
    holds_reward_vectors=True,
    suffixes=(".parquet",),
    compares_images=True,
)
