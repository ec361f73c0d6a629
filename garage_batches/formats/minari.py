"""Reading Minari's data sets, in HDF5, arrow or parquet."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from garage_batches.audit.findings import Finding, origins_of
from garage_batches.core.env_spec import EnvSpec, episode_limit
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place, require
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.formats import flat, hdf5, parquet
from garage_batches.formats.arrow import from_arrow
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.faults import blaming, wrong_size
from garage_batches.formats.fitting import align
from garage_batches.formats.minari_images import Jpegs
from garage_batches.formats.minari_spaces import space_from_json
from garage_batches.formats.names import unescaped
from garage_batches.formats.table import OWN, Source, Table
from garage_batches.store.spec_json import expect, spec_from_json

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
_MAX_METADATA_BYTES = 1 << 27
_FLAGS = ("terminations", "truncations")
ROLES = ("observation", "action")


def home() -> Path:
    """Where Minari keeps the data sets that it knows by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def data_folder(path: Path) -> Path | None:
    """The folder that holds the data of the set at `path`, if there is one."""
    folders = (path / "data", path)
    return next((f for f in folders if (f / METADATA).is_file() or (f / MAIN_FILE).is_file()), None)


def open_minari(path: Path, stack: contextlib.ExitStack) -> Source:
    """A set's folder, its data folder, or a file in that. No environment is ever built."""
    folder = data_folder(path) or (path if path.is_dir() else path.parent)
    main = path if path.is_file() and path.name != METADATA else folder / MAIN_FILE
    episodes: Mapping[str, Nest]
    with blaming(main):
        episodes = hdf5.Hdf5(main, stack) if main.is_file() else {}
    with blaming(folder / METADATA):
        # Before 0.4.3 the metadata was kept in the HDF5 file.
        metadata = dict(getattr(episodes, "attributes", {}))
        if (folder / METADATA).is_file() or "total_episodes" not in metadata:
            metadata = _read_json(folder / METADATA)
        env_spec, limit, spaces = _spec(metadata)
        count = expect(int(metadata["total_episodes"]), int)
        kind = metadata.get("data_format", "hdf5")
        if kind not in ("hdf5", "arrow", "parquet"):
            raise StorageError(f"The data_format {kind!r:.60} is not hdf5, arrow or parquet.")
    if kind == "hdf5" and not main.is_file():
        raise StorageError(f"{main} is missing.")
    names = episodes if kind == "hdf5" else (f"episode_{name}" for name in os.listdir(folder))
    ids = sorted(int(m[1]) for name in names if (m := re.fullmatch("episode_([0-9]+)", name)))
    if len(ids) < count:
        raise StorageError(f"{METADATA} claims {count:,} episodes, but there are {len(ids):,}.")

    def tables() -> Iterator[Table]:
        kinds: dict[KeyPath, Any] = {}
        for i in ids:
            with blaming(main if kind == "hdf5" else folder / str(i)):
                keys = episodes[f"episode_{i}"] if kind == "hdf5" else _arrow(folder / str(i), kind)
                table = _table(keys, env_spec, kinds)
            yield table

    return Source(tables, len(ids), env_spec, limit, spaces)


def _read_json(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > _MAX_METADATA_BYTES:
        raise StorageError(f"It is missing, or over the limit of {_MAX_METADATA_BYTES:,} bytes.")
    try:
        return expect(json.loads(path.read_bytes()), dict)
    except ValueError as error:
        raise StorageError(f"It is not a valid JSON object: {error}.") from error


def _spec(metadata: Mapping[str, Any]) -> tuple[EnvSpec | None, int | None, dict[str, Any]]:
    if OWN in metadata:
        return spec_from_json(json.loads(metadata[OWN])), None, {}
    limit = episode_limit(json.loads(metadata.get("env_spec") or "{}").get("max_episode_steps"))
    texts = {f"{role}s": metadata.get(f"{role}_space") for role in ROLES}
    spaces = {name: space_from_json(json.loads(text)) for name, text in texts.items() if text}
    return EnvSpec(*spaces.values()) if len(spaces) == len(ROLES) else None, limit, spaces


def _arrow(folder: Path, kind: str) -> dict[str, Nest]:
    """One episode's folder. Every column has T + 1 rows, so all but two end in padding."""
    pa = require("pyarrow", "minari")
    parts: list[Any] = []
    with contextlib.ExitStack() as stack:
        while (path := folder / f"part-{len(parts)}.{kind}").is_file():
            with blaming(path):
                parts.append(
                    parquet.open_file(path, stack).read()
                    if kind == "parquet"
                    else pa.ipc.open_file(stack.enter_context(pa.OSFile(str(path)))).read_all()
                )
                parts[-1].validate(full=True)
    if not parts:
        raise StorageError(f"{path.name} is missing.")
    rows = pa.concat_tables(parts)
    return {
        field.name: from_arrow(x if field.name in ("observations", "infos") else x[:-1], field)
        for field, x in zip(rows.schema, rows.columns, strict=True)
    }


def _table(keys: Mapping[str, Nest], env_spec: EnvSpec | None, kinds: dict[KeyPath, Any]) -> Table:
    columns = pick(keys, "observations", "actions", "rewards", *_FLAGS)
    steps = size_of(columns["rewards"], "rewards")
    flags = {name: columns.pop(name) for name in _FLAGS}
    sizes = {name: size_of(column, name) for name, column in flags.items()}
    terminals, timeouts = (flagged(flags[name], name, sizes[name]) for name in _FLAGS)
    lengths, endings = flat.split(max(steps, 1), terminals[:0], terminals, timeouts)
    lengths[:] = steps
    found = [
        wrong_size(name, (), steps, size, origins_of(np.array([0, steps])))
        for name, size in sizes.items()
        if size != steps
    ] or flat.odd_flags(lengths, terminals, timeouts)
    for role in ROLES if env_spec else ():
        specs, name = getattr(env_spec, f"_{role}_leaves"), f"{role}s"
        with contextlib.suppress(BatchError):  # a wrong nest is reported when the table is read
            columns[name] = map_leaves(_decoded, specs, align(specs, columns[name], name))
    infos = keys.get("infos", {})
    infos = infos if isinstance(infos, dict) else {"infos": infos}
    columns["env_infos"], columns["episode_infos"] = _split_infos(infos, steps, (), kinds, found)
    if OWN in keys:
        own = {name: x for name, x in keys[OWN].items() if name in flat.OWN_FIELDS}
        columns |= unescaped({"env_infos": columns["env_infos"], "episode_infos": {}, **own})
    return Table(lengths, endings, columns, {"observations": "last"}, findings=found)


def _decoded(leaf: Any, column: Any) -> Any:
    return Jpegs(column, leaf) if Jpegs.hold(column, leaf) else column


def _split_infos(
    infos: Mapping[str, Nest],
    steps: int,
    path: KeyPath,
    kinds: dict[KeyPath, Any],
    found: list[Finding],
) -> tuple[dict[str, Nest], dict[str, Nest]]:
    """The steps' infos and the reset's. `kinds` has what each key held in earlier episodes."""
    of_steps: dict[str, Nest] = {}
    of_reset: dict[str, Nest] = {}
    for key, x in infos.items():
        here = (*path, key)
        kind = (
            None if isinstance(x, dict) else (x.shape[1:], x.dtype.kind in "biufc" or x.dtype.kind)
        )
        if kinds.setdefault(here, kind) != kind:
            message = f"{place('infos', here)} changes its shape or type, and is left out there."
            found.append(Finding("warning", "skipped", message, origins_of(np.array([0, steps]))))
        elif isinstance(x, dict):
            of_steps[key], reset = _split_infos(x, steps, here, kinds, found)
            of_reset |= {key: reset} if reset else {}
        elif x.shape[:1] == (steps + 1,) and x.dtype.kind not in "OV":
            of_reset[key], of_steps[key] = np.split(x[:], [1])
        else:
            of_steps[key] = x
    return of_steps, of_reset
