"""One Parquet file with a row for each step."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import require
from garage_batches.core.nest import Nest
from garage_batches.core.step_type import TERMINAL
from garage_batches.formats import flat
from garage_batches.formats.arrow import from_arrow, to_arrow
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.names import escaped, flattened, nested, unescaped
from garage_batches.formats.table import CHUNK_BYTES, OWN, Source, Table
from garage_batches.store.spec_json import spec_from_json, spec_to_json

SIGNATURE = b"PAR1"
_OPTIONAL = ("next_observations", "env_infos", *flat.OWN_FIELDS)


def open_file(path: Path, stack: contextlib.ExitStack) -> Any:
    """A local file, read a little at a time and checked against the checksums that it has."""
    file = stack.enter_context(require("pyarrow", "parquet").OSFile(str(path)))
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    return require("pyarrow.parquet", "parquet").ParquetFile(file, **options)


def open_parquet(path: Path, stack: contextlib.ExitStack) -> Source:
    """A file that `write_parquet` wrote, or that another program has filtered and saved again."""
    file = open_file(path, stack)
    own = json.loads((file.schema_arrow.metadata or {}).get(OWN.encode(), "{}"))
    empty: Nest = {name: {} for name in own.get("empty", ())}

    def tables() -> Iterator[Table]:
        for rows in _whole_episodes(file):
            arrays = {
                f.name: from_arrow(x, f) for f, x in zip(rows.schema, rows.columns, strict=True)
            }
            yield _table(unescaped(nested(arrays | empty)))

    return Source(tables, None, spec_from_json(own["env_spec"]) if own else None)


def _whole_episodes(file: Any) -> Iterator[Any]:
    pick(dict.fromkeys(file.schema_arrow.names), "episode")
    table_of = require("pyarrow", "parquet").Table.from_batches
    sample = next(file.iter_batches(16), None)
    rows = CHUNK_BYTES * len(sample) // max(sample.nbytes, 1) if sample else 1
    waiting: list[Any] = []
    previous, count = None, 0
    for part in file.iter_batches(max(1, min(rows, 1 << 20)), use_threads=False):
        episodes = part["episode"].to_numpy(zero_copy_only=False)
        changes = np.flatnonzero(episodes[1:] != episodes[:-1]) + 1
        count += len(part)
        if len(changes) or (waiting and episodes[0] != previous):
            start = int(changes.max(initial=0))
            yield table_of([*waiting, part[:start]])
            waiting, part = [], part[start:]
        waiting.append(part)
        previous = episodes[-1]
    if count != file.metadata.num_rows:
        raise ValueError(f"it claims {file.metadata.num_rows:,} rows, but holds {count:,}")
    yield table_of(waiting, file.schema_arrow)


def _table(keys: dict[str, Nest]) -> Table:
    columns = pick(keys, "observations", "actions", "rewards", "terminals", "timeouts")
    rows = size_of(columns["rewards"], "rewards")
    terminals, timeouts = (flagged(columns.pop(n), n, rows) for n in ("terminals", "timeouts"))
    changes = np.flatnonzero(keys["episode"][1:] != keys["episode"][:-1])
    lasts = np.concatenate([changes, terminals, timeouts])
    lengths, endings = flat.split(rows, lasts, terminals, timeouts)
    columns |= {name: keys[name] for name in _OPTIONAL if name in keys}
    if "step" in keys:  # a filter may have removed an episode's first rows
        columns["from_reset"] = columns.get("from_reset", True) & (keys["step"] == 0)
    vouched = np.flatnonzero(columns.get("step_types") == TERMINAL)
    findings = flat.odd_flags(lengths, terminals, timeouts, vouched)
    return Table(lengths, endings, columns, repeated=True, findings=findings)


def write_parquet(
    batches: Iterable[TrajectoryBatch[Any, Any, Any]], env_spec: EnvSpec, path: Path
) -> None:
    """A column for each array, named by its keys. The spec goes in the file's metadata."""
    pa, pq = (require(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    writer, episodes = None, 0
    with contextlib.ExitStack() as stack:
        for batch in batches:
            runs = batch._run_of_step()
            columns = {
                "episode": episodes + runs,
                "step": np.arange(batch.num_steps) - batch._offsets[runs],
                "observations": batch.observations,
                "actions": batch.actions,
                "rewards": batch.rewards,
                "terminals": batch.terminals,
                "timeouts": batch.timeouts,
                "next_observations": batch.next_observations,
                "env_infos": batch.env_infos,
                **flat.by_step(batch),
            }
            named = dict(flattened(escaped(columns)))
            empty = [name for name, x in named.items() if isinstance(x, dict)]
            pairs = [to_arrow(name, x) for name, x in named.items() if name not in empty]
            own = json.dumps({"env_spec": spec_to_json(env_spec), "empty": empty})
            schema = pa.schema([field for field, _ in pairs], {OWN: own})
            if writer is None:
                file = stack.enter_context(pa.OSFile(str(path), "wb"))
                options = {"use_dictionary": False, "write_page_checksum": True}
                writer = stack.enter_context(pq.ParquetWriter(file, schema, **options))
            writer.write_table(pa.Table.from_arrays([array for _, array in pairs], schema=schema))
            episodes += len(batch)
