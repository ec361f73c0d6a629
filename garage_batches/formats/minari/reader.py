"""Opening a Minari data set, in HDF5, arrow or parquet."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, origins_of
from garage_batches.core.arrays import take
from garage_batches.core.casts import holds
from garage_batches.core.columns import Column, InMemory
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import equal_values
from garage_batches.core.errors import BatchError, KeyPath, StorageError, place, require
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.core.spaces import Leaf
from garage_batches.files.containers import arrow, hdf5, parquet
from garage_batches.files.containers.images import Images
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import File, read_json
from garage_batches.files.paths import is_file, is_folder, names_in
from garage_batches.formats.minari.layout import (
    MAIN_FILE,
    METADATA,
    OWN_FILE,
    data_folder,
    fits_beside,
)
from garage_batches.formats.minari.metadata import from_minari
from garage_batches.formats.minari.spec import ROLES, read_spec
from garage_batches.store.spec_json import expect
from garage_batches.tables.columns import flagged, pick, rows_in, size_of
from garage_batches.tables.episodes import absent, early_flags, ending_of, left_out
from garage_batches.tables.errors import wrong_size
from garage_batches.tables.mapping import Columns, replaced
from garage_batches.tables.own_fields import OWN, flag_findings, own_columns, unescaped
from garage_batches.tables.raw import RawTable, raw_table
from garage_batches.tables.source import Location, Options, RawData
from garage_batches.tables.spaces import match_groups

_FLAGS = ("terminations", "truncations")


def open_minari(location: Location, options: Options) -> RawData:
    """A set's folder, its data folder, or a file in that. No environment is ever built."""
    path = location.path
    folder = data_folder(path) or (path if is_folder(path) else path.parent)
    main = path if is_file(path) and path.name != METADATA else folder / MAIN_FILE
    episodes, own_file = (_open_hdf5(file, location.stack) for file in (main, folder / OWN_FILE))
    with as_storage_error(folder / METADATA):
        # Before 0.4.3 the metadata was kept in the HDF5 file.
        metadata = dict(getattr(episodes, "attributes", {}))
        if is_file(folder / METADATA) or "total_episodes" not in metadata:
            metadata = read_json(folder / METADATA)
        env_spec, limit, spaces, findings = read_spec(metadata)
        count = expect(int(metadata["total_episodes"]), int)
        storage = metadata.get("data_format", "hdf5")
        if storage not in ("hdf5", "arrow", "parquet"):
            raise StorageError(f"The data_format {storage!r:.60} is not hdf5, arrow or parquet.")
    if storage == "hdf5" and not is_file(main):
        raise StorageError(f"{main} is missing.")
    names = episodes if storage == "hdf5" else (f"episode_{n}" for n in names_in(folder))
    ids = sorted(int(m[1]) for name in names if (m := re.fullmatch("episode_([0-9]+)", name)))
    if is_partial := len(ids) < count:
        message = f"{METADATA} claims {count:,} episodes, but there are {len(ids):,}."
        findings.append(absent(message, "total_episodes"))
    else:
        findings += _stale_total(metadata, "total_episodes", len(ids))
    ids = list(filter(options.wants, ids))

    def parts() -> Iterator[RawTable]:
        kinds: dict[KeyPath, Any] = {}
        steps = 0
        for i in ids:
            found: list[Finding] = []
            first_file = Path(str(i), f"part-0.{storage}")
            if storage != "hdf5" and not is_file(folder / first_file):
                yield left_out(absent(f"{first_file} is missing.", "episodes"))
                continue
            with as_storage_error(main if storage == "hdf5" else folder / str(i)):
                if storage == "hdf5":
                    keys = _hdf5_episode(episodes, f"episode_{i}", own_file, found)
                else:
                    keys = _arrow_episode(folder / str(i), storage)
                part = _part(keys, env_spec, options.columns, kinds, found)
            steps += part.rows
            is_total = i == ids[-1] and not is_partial
            stale = _stale_total(metadata, "total_steps", steps) if is_total else []
            yield part._replace(findings=[*part.findings, *stale])

    def seed(i: int) -> int | None:
        try:
            if storage == "hdf5":
                value = episodes.attribute(f"episode_{i}", "seed")
            else:
                file = folder / str(i) / METADATA
                value = read_json(file).get("seed") if is_file(file) else None
        except (OSError, KeyError, TypeError, RuntimeError, StorageError):
            message = f"The seed of episode {i} cannot be read, and is left out."
            findings.append(Finding("warning", "skipped", message, field="seed"))
            return None
        return int(value) if isinstance(value, int | np.integer) else None

    source = RawData(
        parts,
        len(ids),
        env_spec,
        limit,
        spaces,
        findings,
        ids=ids,
        states_reward_shape=OWN in metadata,
    )
    source = source._replace(metadata=from_minari(metadata), seeds=lambda: list(map(seed, ids)))
    return source.less_spaces(options.columns)


def _open_hdf5(path: Path, stack: contextlib.ExitStack) -> Any:
    with as_storage_error(path):
        return hdf5.Hdf5(File(path, stack)) if is_file(path) else {}


def _stale_total(metadata: Mapping[str, Any], key: str, found: int) -> list[Finding]:
    if metadata.get(key) is None or str(metadata[key]) in (str(found), str(float(found))):
        return []
    message = f"{key} is {metadata[key]!s:.60}, but there are {found:,}. All of them are read."
    return [Finding("warning", "conflict", message, field=key)]


def _hdf5_episode(
    file: hdf5.Hdf5, name: str, own_file: Mapping[str, Nest], found: list[Finding]
) -> Mapping[str, Nest]:
    """One episode's group, with our own fields under `OWN`, where release 0.1.0 wrote them."""
    keys: dict[str, Nest] = file[name]
    group = file.attribute(name, OWN)
    if group is None:
        return keys
    if group and group not in own_file:
        message = f"{OWN_FILE} is missing or lacks an episode, whose own fields are left out."
        found.append(_in_episode("skipped", message, OWN_FILE))
    return keys | {OWN: own_file.get(group, {})}


def _arrow_episode(folder: Path, storage: str) -> dict[str, Nest]:
    """One episode's folder. Every column has T + 1 rows, so all but two end in padding."""
    pa = require("pyarrow", "minari")
    read = parquet.read_table if storage == "parquet" else arrow.read_ipc
    files: list[Any] = []
    while is_file(path := folder / f"part-{len(files)}.{storage}"):
        with as_storage_error(path):
            files.append(read(File(path), "minari"))
    rows = pa.concat_tables(files)
    return {
        f.name: arrow.from_arrow(x if f.name in ("observations", "infos") else x[:-1], f)
        for f, x in zip(rows.schema, rows.columns, strict=True)
    }


def _part(
    keys: Mapping[str, Nest],
    env_spec: EnvSpec | None,
    chosen: Columns | None,
    kinds: dict[KeyPath, Any],
    found: list[Finding],
) -> RawTable:
    columns = pick(keys, "observations", "actions", "rewards", *_FLAGS)
    steps = rows_in(columns["rewards"], "rewards")
    lengths, own = np.array([steps]), unescaped(own_columns(keys.get(OWN, {})))
    flags = {name: columns.pop(name) for name in _FLAGS}
    sizes = {name: size_of(column, name) for name, column in flags.items()}
    terminals, timeouts = (flagged(flags[name], name, sizes[name]) for name in _FLAGS)
    ending = ending_of(steps, terminals, timeouts, Ending.CUT)
    if "step_types" in own:
        sizes["step_types"] = size_of(own["step_types"], "step_types")
    found += [
        wrong_size(name, (), steps, size, origins_of(np.array([0, steps])))
        for name, size in sizes.items()
        if size != steps
    ] or flag_findings(lengths, terminals, timeouts, own)
    for role in ROLES if env_spec else ():
        specs, name = getattr(env_spec, f"_{role}_leaves"), f"{role}s"
        with contextlib.suppress(BatchError):  # a wrong nest is reported when the table is read
            columns[name] = match_groups(specs, columns[name], name, _decoded)
    infos = keys.get("infos", {})
    infos = infos if isinstance(infos, dict) else {"infos": infos}
    infos = unescaped(infos) if OWN in keys else infos
    columns["env_infos"], at_reset = _split_infos(infos, steps, (), kinds, found)
    early, _ = early_flags(steps, terminations=terminals, truncations=timeouts)
    columns["env_infos"] = early | columns["env_infos"]
    if OWN in keys:
        at_reset = _reconciled(own.get("episode_infos", {}), at_reset, (), found)
    columns |= own | {"episode_infos": at_reset}
    if chosen:
        # An info has a row for the reset, which only the observations have a place for.
        named = {name: columns[name] for name in ("observations", "actions", "rewards")}
        for field, names in chosen.items():
            rows = infos if field == "observations" else columns["env_infos"]
            columns = replaced(columns, named | {"infos": rows}, {field: names})
    return raw_table(
        lengths, np.array([ending]), columns, found, extra_rows={"observations": "last"}
    )


def _in_episode(kind: str, message: str, field: str, path: KeyPath = ()) -> Finding:
    return Finding("warning", kind, message, np.zeros((1, 3), np.int64), field, path)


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
            found.append(_in_episode("skipped", message, "infos", here))
        elif isinstance(x, dict):
            of_steps[key], reset = _split_infos(x, steps, here, kinds, found)
            of_reset |= {key: reset} if reset else {}
        elif x.shape[:1] == (steps + 1,) and x.dtype.kind not in "OV":
            of_reset[key], of_steps[key] = np.split(take(x, slice(0, steps + 1)), [1])
        else:
            of_steps[key] = x
    return of_steps, of_reset


def _reconciled(own: Nest, at_reset: Nest, path: KeyPath, found: list[Finding]) -> Nest:
    """Our copy of the episode infos, but for those whose row in Minari's infos was edited."""
    if not isinstance(own, dict):
        return own
    infos = dict(own)
    for key, row in at_reset.items():
        here, ours = (*path, key), own.get(key)
        if isinstance(row, dict):
            if sub := _reconciled(own.get(key, {}), row, here, found):
                infos[key] = sub
        elif ours is None:
            if (row != np.zeros_like(row)).any():
                infos[key] = row
        elif fits_beside(ours, row) and not _stands_for(row, take(ours, slice(0, 1))):
            message = (
                f"The first row of {place('infos', here)} contradicts our copy of it, so one of "
                "them was edited. The row is used."
            )
            found.append(_in_episode("conflict", message, "infos", here))
            infos[key] = row
    return infos


def _stands_for(row: NDArray[Any], value: NDArray[Any]) -> bool:
    """Whether some release would write this row for an episode info: its value, or else zeros."""
    if row.dtype.kind == "U":
        return bool((row == value).all())
    is_exact = np.can_cast(value.dtype, row.dtype) and holds(row.dtype, value)
    with np.errstate(all="ignore"):
        return bool(equal_values(row, value.astype(row.dtype)).all()) or not (is_exact or row.any())


def _decoded(path: KeyPath, leaf: Leaf, column: Column) -> Column:
    """A column's pixels, if it has the bytes of images in their place."""
    is_image = leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3) and min(leaf.shape[:2]) >= 32
    if column.dtype.kind == "O":  # bytes, or arrays of differing lengths
        is_encoded = len(column.shape) == 1
    else:
        is_encoded = len(column.shape) == 2 and column.shape[1] != leaf.low.size
    if not (is_image and is_encoded):
        return column
    column = InMemory(column) if isinstance(column, np.ndarray) else column
    return Images(column, place("the images", path), "minari", leaf.shape)
