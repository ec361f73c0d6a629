"""The rollouts of the imitation library: its HuggingFace folders, and its older `.npz` files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.formats.arrow import from_arrow
from garage_batches.formats.columns import FileColumn, flagged, pick, size_of
from garage_batches.formats.episodes import LFS_POINTER, read_json, rows_of
from garage_batches.formats.errors import as_storage_error
from garage_batches.formats.parts import Part, make_part
from garage_batches.formats.source import Format, Location, Options, Source
from garage_batches.store import system

_STATE = "state.json"


def _detect(location: Location) -> bool:
    return location.has("acts") or (location.path / _STATE).is_file()


def _open(location: Location, _: Options) -> Source:
    return _open_folder(location.path) if location.path.is_dir() else _open_npz(location)


def _open_npz(location: Location) -> Source:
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
        "rewards": keys.get("rews", np.broadcast_to(np.float32(0), steps)),
        "env_infos": {"infos": keys["infos"]} if "infos" in keys else {},
    }
    absent = Finding("warning", "no-rewards", "The file has no rewards, so all are 0.")
    findings = [] if "rews" in keys else [absent]
    return Source.of(
        make_part(lengths, endings, columns, findings, extra_rows={"observations": "last"})
    )


def _open_folder(folder: Path) -> Source:
    """Arrow streams with a row for each episode. They are mapped, and not read."""
    pa = require("pyarrow", "parquet")
    batches = []
    for entry in read_json(folder / _STATE)["_data_files"]:
        if (name := entry["filename"]) not in system.names_in(folder):
            raise StorageError(f"{_STATE} lists {name!r:.200}, which is not in the folder.")
        with as_storage_error(folder / name), pa.memory_map(str(folder / name)) as file:
            if file.read_at(len(LFS_POINTER), 0) == LFS_POINTER:
                raise StorageError("It is a Git LFS pointer. Fetch the data with git lfs pull.")
            for batch in pa.ipc.open_stream(file):
                if not {"obs", "acts", "terminal"} <= set(names := batch.schema.names):
                    raise StorageError(
                        f"It is a HuggingFace data set with the columns {names!s:.300}, and not "
                        "imitation's obs, acts and terminal. Pass read a dict of its arrays."
                    )
                batch.validate(full=True)
                batches.append(batch)

    def parts() -> Iterator[Part]:
        return (_episode(batch.slice(row, 1)) for batch in batches for row in range(len(batch)))

    return Source(parts, sum(map(len, batches)))


def _episode(row: Any) -> Part:
    fields = {
        field: _Mapped(from_arrow(row[name].flatten(), row.schema.field(name)), name)
        for field, name in (("observations", "obs"), ("actions", "acts"), ("rewards", "rews"))
        if name in row.schema.names
    }
    texts = row["infos"][0].as_py() if "infos" in row.schema.names else None
    infos, findings = _infos(texts or [])
    ending = Ending.COMPLETE if row["terminal"][0].as_py() else Ending.CUT
    if ending == Ending.COMPLETE and "TimeLimit.truncated" in infos:
        ending = Ending.TIMED_OUT if infos["TimeLimit.truncated"][-1] else Ending.TERMINATED
    lengths, columns = np.array([rows_of(fields["actions"])]), fields | {"env_infos": infos}
    return make_part(
        lengths, np.array([ending]), columns, findings, extra_rows={"observations": "last"}
    )


def _infos(texts: list[str]) -> tuple[dict[str, Nest], list[Finding]]:
    """jsonpickle writes numbers as plain JSON. The rest names code to run, and is left out."""
    steps = [step if isinstance(step := json.loads(text), dict) else {} for text in texts]
    infos, findings = {}, []
    for key in dict.fromkeys(key for step in steps for key in step):
        values = [step.get(key) for step in steps]
        if all(isinstance(x, (int, float)) for x in values) and not key.startswith("py/"):
            infos[key] = np.array(values)
        elif key != "terminal_observation":  # the last row of obs
            message = (
                f"The info {key!r:.60} is not a plain number at every step, and is left out. "
                "Nothing is given to jsonpickle."
            )
            findings.append(Finding("warning", "skipped", message, field="infos", case=key))
    return infos, findings


class _Mapped(FileColumn):
    """An array that lies in a mapped file. What is taken is a copy, which outlives the file."""

    def __init__(self, x: Nest, name: str) -> None:
        if isinstance(x, dict) or x.dtype.kind not in "biuf" or np.ma.is_masked(x):
            raise StorageError(f"{name} does not hold an array of numbers for each episode.")
        self._x, self.shape, self.dtype = x, x.shape, x.dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.array(self._x[start:stop])


FORMAT = Format("imitation", _detect, _open)
