"""The zarr replay buffers of Diffusion Policy and UMI: `data/*`, divided by `meta/episode_ends`."""

import re

import numpy as np

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows
from garage_batches.core.casts import holds
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.formats import npz
from garage_batches.formats.columns import nested, size_of
from garage_batches.formats.episodes import as_metadata, unclaimed, usual_names
from garage_batches.formats.mapping import map_columns
from garage_batches.formats.parts import make_part
from garage_batches.formats.source import Format, Location, Options, Source
from garage_batches.formats.zarr_store import Store, file_names

_ENDS = "meta/episode_ends"
_NOT_OBSERVED = re.compile("(done|terminal|timeout|reward)s?|terminated|truncated|success")


def _root(location: Location) -> str | None:
    """Where the store begins, if this is one. A zip file may hold its folder."""
    if location.path.is_dir():
        marks = (_ENDS, ".zgroup", ".zarray", "zarr.json")
        return "" if any((location.path / name).exists() for name in marks) else None
    names = file_names(location.path) if location.start.startswith(npz.SIGNATURE) else []
    tops = (re.fullmatch(r"(.*/|)(\.zgroup|zarr\.json)", name) for name in names)
    return min((top[1] for top in tops if top), key=len, default=None)


def _open(location: Location, options: Options) -> Source:
    if (root := _root(location)) is None:
        raise StorageError("It is not a zarr store, in a folder or a zip file.")
    store = Store(location.path.absolute(), root, location.stack)
    lengths = _lengths(store)
    findings: list[Finding] = []
    named, infos = (_group(store, name, findings) for name in ("data/", "meta/"))
    metadata = as_metadata(store.attributes)
    try:
        defaults = usual_names(
            named, options.columns, actions=["action", "actions"], rewards=["reward", "rewards"]
        )
        rest = unclaimed(named, defaults, options.columns)
        seen = {key: name for key, name in rest.items() if not _NOT_OBSERVED.fullmatch(key)}
        defaults["observations"] = seen or None
        fields = map_columns(named, defaults, options.columns)
        if "observations" not in fields:
            raise StorageError("It has no arrays to observe.")
    except StorageError as error:  # what is wanted may be among what was left out
        raise StorageError(" ".join(map(str, [error, *findings[:5]]))) from None
    endings = np.full(len(lengths), Ending.UNKNOWN)
    source = Source.of(make_part(lengths, endings, fields | {"episode_infos": infos}))
    return source._replace(findings=findings, metadata=metadata)


def _lengths(store: Store) -> Rows:
    if _ENDS not in store.descriptions:
        raise StorageError(
            f"It is a zarr store with no {_ENDS}, so not a replay buffer. Its arrays are "
            f"{list(store.descriptions)!s:.300}. If it is a copy, copy the hidden files too. "
            "Otherwise pass read a dict of its arrays."
        )
    column = store.column(_ENDS)
    if column.absent:
        raise StorageError(f"{_ENDS} lacks the files of {column.absent:,} chunks.")
    ends = column.take(slice(0, size_of(column, _ENDS))).reshape(-1)
    if not holds(np.dtype(np.int64), ends) or (ends[:1] < 0).any() or (ends[1:] < ends[:-1]).any():
        raise StorageError(f"{_ENDS} must be integers that never fall, but is {ends}.")
    return np.diff(ends.astype(np.int64), prepend=0).astype(np.int64)


def _group(store: Store, prefix: str, findings: list[Finding]) -> dict[str, Nest]:
    """The arrays in a group that can be read. The others are added to `findings`."""
    columns = {}
    for name in store.descriptions:
        if not name.startswith(prefix) or name == _ENDS:
            continue
        try:
            columns[name.removeprefix(prefix)] = column = store.column(name)
        except StorageError as error:
            findings.append(Finding("warning", "skipped", f"{error} It is left out.", field=name))
            continue
        if column.absent:
            message = (
                f"{column.absent:,} chunks of {name} have no file, and read as its fill value. "
                "zarr leaves out chunks that hold nothing else, but so does an unfinished copy."
            )
            findings.append(Finding("warning", "absent-chunks", message, field=name))
    return nested(columns)


FORMAT = Format("zarr", lambda location: _root(location) is not None, _open, options=("columns",))
