"""The rollouts of the imitation library: its HuggingFace folders, and its older `.npz` files."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.files.containers.arrow import Mapped, from_arrow, map_stream
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File, read_json
from garage_batches.files.paths import is_file, is_folder, names_in
from garage_batches.formats.imitation.infos import Kinds, as_columns, parse
from garage_batches.tables.columns import flagged, pick, size_of
from garage_batches.tables.episodes import absent, rows_of
from garage_batches.tables.raw import RawTable, raw_table
from garage_batches.tables.source import Format, Location, Options, RawData

_STATE = "state.json"


def _detect(location: Location) -> bool:
    is_npz = location.has("acts") and location.has("indices")
    return is_npz or is_file(location.path / _STATE)


def _open(location: Location, _: Options) -> RawData:
    return _open_folder(location) if is_folder(location.path) else _open_npz(location)


def _open_npz(location: Location) -> RawData:
    """`indices` divides `acts` into episodes, and `terminal` says only that one is complete."""
    keys = location.keys
    obs, acts, indices, terminal = pick(keys, "obs", "acts", "indices", "terminal").values()
    steps, episodes = acts.shape[0], size_of(terminal, "terminal")
    splits = indices.take(slice(size_of(indices, "indices"))).reshape(-1)
    lengths = np.diff(splits.astype(np.int64), prepend=0, append=steps)
    if len(lengths) != episodes or (lengths < 0).any() or (splits % 1).any():
        raise StorageError(
            f"indices must divide the {steps:,} rows of acts into the {episodes:,} episodes that "
            f"terminal has, but is {splits}."
        )
    endings = np.full(episodes, Ending.CUT)
    endings[flagged(terminal, "terminal", episodes)] = Ending.COMPLETE
    columns = {
        "observations": obs,
        "actions": acts,
        "env_infos": {"infos": keys["infos"]} if "infos" in keys else {},
    }
    if "rews" in keys:
        columns["rewards"] = keys["rews"]
    return RawData.of(raw_table(lengths, endings, columns, extra_rows={"observations": "last"}))


def _open_folder(location: Location) -> RawData:
    """Arrow streams with a row for each episode. They are mapped, and not read."""
    folder, findings = location.path, []
    batches: list[tuple[File, Any]] = []
    location.stack.callback(batches.clear)  # Windows lets nobody write to a file that is mapped
    for entry in read_json(folder / _STATE)["_data_files"]:
        if (name := entry["filename"]) not in names_in(folder):
            message = f"{_STATE} lists {name!r:.200}, which is not in the folder."
            findings.append(absent(message, _STATE))
            continue
        with as_storage_error(folder / name):
            file = File(folder / name)
            for batch in map_stream(file, "parquet"):
                if not {"obs", "acts", "terminal"} <= set(names := batch.schema.names):
                    raise StorageError(
                        f"It is a HuggingFace data set with the columns {names!s:.300}, and not "
                        "imitation's obs, acts and terminal. Load it with datasets.load_from_disk, "
                        "and pass that if a row is an episode, or its to_dict() if a row is a step."
                    )
                batch.validate(full=True)
                batches.append((file, batch))

    def parts() -> Iterator[RawTable]:
        kinds: Kinds = {}
        for file, batch in batches:
            file.check()
            for row in range(len(batch)):
                yield _episode(file, batch.slice(row, 1), kinds)

    return RawData(parts, sum(len(batch) for _, batch in batches), findings=findings)


def _episode(file: File, row: Any, kinds: Kinds) -> RawTable:
    fields = {
        field: _numbers(file, from_arrow(row[name].flatten(), row.schema.field(name)), name)
        for field, name in (("observations", "obs"), ("actions", "acts"), ("rewards", "rews"))
        if name in row.schema.names
    }
    texts = row["infos"][0].as_py() if "infos" in row.schema.names else None
    steps = list(map(parse, texts or ()))
    for step in steps:
        step.pop("terminal_observation", None)  # the last row of obs
    infos, findings = as_columns(steps, kinds)
    ending = Ending.COMPLETE if row["terminal"][0].as_py() else Ending.CUT
    truncated = steps[-1].get("TimeLimit.truncated") if steps else None
    if ending == Ending.COMPLETE and isinstance(truncated, int):
        ending = Ending.TIMED_OUT if truncated else Ending.TERMINATED
    lengths, columns = np.array([rows_of(fields["actions"])]), fields | {"env_infos": infos}
    return raw_table(
        lengths, np.array([ending]), columns, findings, extra_rows={"observations": "last"}
    )


def _numbers(file: File, x: Nest, name: str) -> Column:
    """An array that lies in a mapped file. What is taken is a copy, which outlives the file."""
    if isinstance(x, dict) or x.dtype.kind not in "biuf" or np.ma.is_masked(x):
        raise StorageError(f"{name} does not hold an array of numbers for each episode.")
    return Mapped(file, x)


FORMAT = Format("imitation", _detect, _open)
