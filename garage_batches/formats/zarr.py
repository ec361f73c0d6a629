"""The zarr replay buffers of Diffusion Policy and UMI: `data/*`, divided by `meta/episode_ends`."""

import re

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows
from garage_batches.core.casts import holds
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest, nested
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import zips
from garage_batches.files.containers.zarr_store import Array, Store
from garage_batches.files.paths import exists, is_folder
from garage_batches.tables.columns import size_of
from garage_batches.tables.episodes import as_metadata, unclaimed, usual_names
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.raw import raw_table
from garage_batches.tables.source import Format, Location, Options, RawData
from garage_batches.tables.undecoded import includes, undecoded, with_reasons

_ENDS = "meta/episode_ends"
_SPELLINGS = {"actions": ("action", "actions"), "rewards": ("reward", "rewards")}
_NOT_OBSERVED = re.compile("(done|terminal|timeout|reward)s?|terminated|truncated|success")


def _root(location: Location) -> str | None:
    """Where the store begins, if this is one. A zip file may hold its folder."""
    if is_folder(location.path):
        marks = (_ENDS, ".zgroup", ".zarray", "zarr.json")
        return "" if any(exists(location.path / name) for name in marks) else None
    names = zips.sizes_in(location.file) if location.start.startswith(zips.SIGNATURE) else {}
    tops = (re.fullmatch(r"(.*/|)(\.zgroup|zarr\.json)", name) for name in names)
    return min((top[1] for top in tops if top), key=len, default=None)


def _open(location: Location, options: Options) -> RawData:
    if (root := _root(location)) is None:
        raise StorageError("It is not a zarr store, in a folder or a zip file.")
    store = Store(location.path.absolute(), root, location.stack)
    lengths = _lengths(store)
    named, findings = _group(store, "data/", options)
    infos, of_infos = _group(store, "meta/", options)
    findings += of_infos
    with with_reasons(findings):
        fields = _fields(named, options)
    metadata = as_metadata(store.attributes)
    endings = np.full(len(lengths), Ending.UNKNOWN)
    source = RawData.of(raw_table(lengths, endings, fields | {"episode_infos": nested(infos)}))
    return source._replace(findings=findings, metadata=metadata)


def _fields(arrays: dict[str, Array], options: Options) -> dict[str, Nest]:
    """Rewards and infos are often all zero, so a chunk that zarr left out is usual only there."""
    named = nested(arrays)
    defaults = usual_names(named, options.columns, **_SPELLINGS)
    rest = unclaimed(named, defaults, options.columns)
    seen = {key: name for key, name in rest.items() if not _NOT_OBSERVED.fullmatch(key)}
    defaults["observations"] = seen or None
    fields = map_columns(named, defaults, options.columns)
    if "observations" not in fields:
        raise StorageError("It has no arrays to observe.")
    chosen = {**defaults, **(options.columns or {})}
    whole = [chosen.get(field) for field in ("observations", "next_observations", "actions")]
    for name, array in arrays.items():
        array.fills = options.missing_chunks == "fill" or not includes(whole, name)
    return fields


def _lengths(store: Store) -> Rows:
    if _ENDS not in store.descriptions:
        raise StorageError(
            f"It is a zarr store with no {_ENDS}, so not a replay buffer. Its arrays are "
            f"{list(store.descriptions)!s:.300}. If it is a copy, copy the hidden files too. "
            "Otherwise pass a dict of its arrays, as in dict(zarr.open_group(path).arrays())."
        )
    column = store.column(_ENDS)
    if column.absent:
        raise StorageError(f"{_ENDS} lacks the files of {column.absent:,} chunks.")
    ends = column.take(slice(0, size_of(column, _ENDS))).reshape(-1)
    if not holds(np.dtype(np.int64), ends) or (ends[:1] < 0).any() or (ends[1:] < ends[:-1]).any():
        raise StorageError(f"{_ENDS} must be integers that never fall, but is {ends}.")
    return np.diff(ends.astype(np.int64), prepend=0).astype(np.int64)


def _group(store: Store, prefix: str, options: Options) -> tuple[dict[str, Array], list[Finding]]:
    """The arrays in a group that can be read, and a finding for each of the others."""
    arrays, findings = {}, []
    for path in (*store.descriptions, *store.undescribed):
        if (name := path.removeprefix(prefix)) == path or path == _ENDS:
            continue
        try:
            array = store.column(path)
        except StorageError as error:
            is_info = prefix == "meta/" or store.holds_text(path)
            field = None if is_info else _default_field(name)
            findings.append(undecoded(str(error), name, field, options.columns))
            continue
        is_camera = array.encoded and _default_field(name) == "observations"
        if is_camera and array.absent == array.chunks > 0 and options.missing_chunks != "fill":
            message = f"{path} has a file for none of its {array.chunks:,} chunks. It is left out."
            findings.append(Finding("warning", "skipped", message, field=path))
        else:
            arrays[name] = array
    return arrays, findings


def _default_field(name: str) -> str | None:
    top = name.partition("/")[0]
    otherwise = None if _NOT_OBSERVED.fullmatch(top) else "observations"
    return next((field for field, names in _SPELLINGS.items() if top in names), otherwise)


FORMAT = Format(
    "zarr",
    lambda location: _root(location) is not None,
    _open,
    options=("columns", "missing_chunks"),
)
