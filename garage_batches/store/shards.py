"""Writing and reading shards: folders with one `.npy` file for each array of a batch."""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.concatenate import join_all
from garage_batches.batches.constructor import adopt, check_arguments, report_strays
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError, StorageError
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import Field
from garage_batches.store import system
from garage_batches.store.layout import Layout, RowType, take_apart
from garage_batches.store.system import failing_as

SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[a-z_]+\.[0-9]+\.npy")


class Shard(NamedTuple):
    """One entry of the manifest: the rows on each axis, and each file's checksum by name."""

    name: str
    layout: Layout
    rows: dict[str, int]
    crc32: dict[str, int]


def write_shard(folder: Path, batch: Any) -> Shard:
    """Write a numpy batch durably under a new name. No reader sees it until it is committed."""
    layout, arrays = take_apart(batch)
    shard = Shard(f"shard-{system.random_name()}", layout, {}, {})
    target = folder / shard.name
    # A space may have no arrays, so an axis may have none either.
    shard.rows.update({field.axis: 0 for field in layout.fields})
    try:
        with failing_as("write", target):
            system.make_folder(target)
            for (name, field, row_type), x in zip(layout.files(), arrays, strict=True):
                parts = itertools.chain([row_type.header(len(x))], pieces(x))
                shard.crc32[name] = system.write_file(target / name, parts)
                shard.rows[field.axis] = len(x)
            system.sync(target)
            system.sync(folder)
    except BaseException:
        remove_shard(target)
        raise
    return shard


def remove_shard(target: Path) -> None:
    """Delete the files in a shard that have our kind of name, and then the shard if it is empty."""
    system.remove_folder(target, _FILE_NAME)


def bytes_of(x: NDArray[Any]) -> memoryview:
    """A contiguous array's memory, even in the dtypes that have no buffer format."""
    return x.reshape(-1).view(np.uint8).data if x.nbytes else memoryview(b"")


def pieces(x: NDArray[Any]) -> Iterator[memoryview]:
    """A contiguous array's memory, in pieces that stay in cache while their checksum is taken."""
    view = bytes_of(x)
    return (view[start : start + (1 << 20)] for start in range(0, len(view), 1 << 20))


def check_sizes(folder: Path, shards: Sequence[Shard]) -> None:
    """Refuse shards whose files are missing or of the wrong size, without opening any."""
    files = functools.cache(
        lambda layout: [(n, f.axis, len(t.header(0)), t.row_bytes) for n, f, t in layout.files()]
    )
    for shard in shards:
        for name, axis, header, row_bytes in files(shard.layout):
            with failing_as("read", path := f"{folder}/{shard.name}/{name}"):
                _check_size(path, system.size_of(path), header + row_bytes * shard.rows[axis])


def _check_size(path: str, found: int, size: int) -> None:
    if found != size:
        raise StorageError(
            f"{path} is damaged: it has {found:,} bytes, but the manifest calls for a "
            f"file of {size:,}."
        )


@contextlib.contextmanager
def open_array(path: str, row_type: RowType, rows: int) -> Iterator[FileIO]:
    """Open an array's file at its first row, if its size and header are the ones expected."""
    header = row_type.header(rows)
    with failing_as("read", path), system.open_file(path) as file:
        _check_size(path, system.size_of(file.fileno()), len(header) + rows * row_type.row_bytes)
        if file.read(len(header)) != header:
            raise StorageError(
                f"{path} is damaged: its header does not describe the {row_type.dtype} array of "
                f"shape {(rows, *row_type.shape)} that the manifest calls for."
            )
        yield file


def read_field(folder: Path, shards: Sequence[Shard], field: Field) -> Nest:
    """Read one field of shards that share its layout into new arrays, checking the checksums."""
    names = (name for name, owner, _ in shards[0].layout.files() if owner.name == field.name)

    def read(row_type: RowType) -> NDArray[Any]:
        name, start = next(names), 0
        x = row_type.empty(sum(shard.rows[field.axis] for shard in shards))
        for shard in shards:
            path, rows = f"{folder}/{shard.name}/{name}", shard.rows[field.axis]
            crc32 = zlib.crc32(row_type.header(rows))
            with open_array(path, row_type, rows) as file:
                for piece in pieces(x[start : start + rows]):
                    while count := file.readinto(piece):
                        crc32, piece = zlib.crc32(piece[:count], crc32), piece[count:]
            if crc32 != shard.crc32[name]:
                raise StorageError(f"{path} is damaged: it does not match its checksum.")
            start += rows
        return row_type.restore(x, path if len(shards) == 1 else folder)

    return map_leaves(read, shards[0].layout.fields[field])


def read_shards(
    folder: Path, cls: Any, env_spec: EnvSpec, shards: Sequence[Shard], *, warn: bool = False
) -> Any:
    """Read shards into one batch, with every check. `warn` reports values out of bounds."""
    check_sizes(folder, shards)
    parts, strays = [], list[BatchError]()
    for layout, alike in itertools.groupby(shards, lambda shard: shard.layout):
        group = list(alike)
        arguments = {field.argument: read_field(folder, group, field) for field in layout.fields}
        where = folder / group[0].name if len(group) == 1 else folder
        parts.append(checked(where, cls, arguments | {"env_spec": env_spec}, strays))
    report_strays(strays if warn else [])
    return join_all(parts)


def checked(
    where: Path | str, cls: Any, arguments: dict[str, Any], strays: list[BatchError]
) -> Any:
    """Make a batch of stored arrays. Values out of bounds are added to `strays`."""
    try:
        fields, found = check_arguments(cls, arguments)
    except BatchError as error:
        raise StorageError(f"{where} is damaged: {error}") from error
    strays += found
    batch = object.__new__(cls)
    adopt(batch, arguments["env_spec"], fields)
    return batch
