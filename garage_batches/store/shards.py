"""Writing and reading shards: folders with one `.npy` file for each array of a batch."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.concatenate import join_all
from garage_batches.batches.constructor import report_out_of_bounds
from garage_batches.batches.open_table import checked
from garage_batches.core.columns import RangeColumn
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import RowType, conform
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.schema import contents, schema, trusted
from garage_batches.core.unknown import KNOWN, Unknown
from garage_batches.files import writing
from garage_batches.files.errors import failing_as
from garage_batches.files.file import File, files_at
from garage_batches.files.paths import can_list, names_in, size_of
from garage_batches.files.remote import uploads
from garage_batches.files.remote.urls import Url
from garage_batches.store.blocks import (
    PIECE_BYTES,
    Marker,
    StoredArray,
    check_size,
    fetched_ahead,
    trailer_bytes,
)
from garage_batches.store.exactness import made_joinable
from garage_batches.store.fetching import AHEAD_BYTES, prefetch
from garage_batches.store.files import ArrayFile, Fields, FileSet, with_codecs
from garage_batches.store.parts import Part, files_of, size_of_rows, split
from garage_batches.store.records import RecordFile, write_records

SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}")
FILE_NAME = re.compile(r"[a-z_0-9]+\.[0-9]+\.(npy|bin)")
# However small a shard is, filling may grow it to this before it is given in several batches.
_WIDENED_BYTES = 1 << 24


class Shard(NamedTuple):
    """One entry of the manifest.

    Attributes:
        name: Its folder.
        files: Its layout.
        rows: The number on each axis.
        crc32: The checksum of each `.npy` file, by name.
        sizes: The size of each record file, by name.
        marked: Whether its `.npy` files have a checksum for each block.
    """

    name: str
    files: FileSet
    rows: dict[str, int]
    crc32: dict[str, int]
    sizes: dict[str, int]
    marked: bool

    def array(self, folder: Path, axis: str, file: ArrayFile) -> StoredArray:
        """One of its `.npy` files."""
        rows, crc32 = self.rows[axis], self.crc32[file.name]
        return StoredArray(folder / self.name, file, rows, crc32, self.marked)


def write_shard(folder: Path, parts: Sequence[Part], codecs: Nest = None) -> Shard:
    """Write parts durably, as one shard with a new name. No reader sees it until it is committed.

    They are filled, cast, joined and encoded on their way to the files, a piece at a time.
    """
    files = files_of(parts)
    by_part = zip(*(part.arrays(files) for part in parts), strict=True)
    columns = [
        [_rows(x, file.row_type, part.rows[field.axis]) for x, part in zip(xs, parts, strict=True)]
        for (field, file), xs in zip(files, by_part, strict=True)
    ]
    files = with_codecs(files, codecs, columns)
    rows = {axis: sum(part.rows[axis] for part in parts) for axis in parts[0].rows}
    shard = Shard(f"shard-{writing.random_name()}", files, rows, {}, {}, marked=True)
    with _new_shard(folder / shard.name) as target:
        paths = (path for f, nest in files.by_field() for path, _ in leaves(nest, (f.name,)))
        for (field, file), path, arrays in zip(files, paths, columns, strict=True):
            if file.codec:
                encoded = [part.encoded.get(path) for part in parts]
                spans = write_records(target / file.records_name, file, arrays, encoded)
                shard.sizes[file.records_name] = int(spans.max(initial=0))
                arrays = [spans]
            shard.crc32[file.name] = _write_array(target, file.npy, rows[field.axis], arrays)
    return shard


@contextlib.contextmanager
def _new_shard(target: Path) -> Iterator[Path]:
    """A local folder for a shard's files, which are durable at `target` when the block ends."""
    if isinstance(target, Url):
        with failing_as("write", target), writing.temporary_folder() as local:
            yield local
            uploads.upload({target / name: local / name for name in names_in(local)})
        return
    try:
        with failing_as("write", target):
            writing.make_folder(target)
            yield target
            writing.sync(target)
            writing.sync(target.parent)
    except BaseException:
        remove_shard(target)
        raise


def _write_array(folder: Path, file: ArrayFile, rows: int, arrays: Sequence[NDArray[Any]]) -> int:
    """Write a `.npy` file with its marks, and give its checksum."""
    header = file.header(rows)
    marker = Marker(header, file.stored.row_bytes)

    def pieces() -> Iterator[bytes | memoryview]:
        yield header
        for x in arrays:
            yield from map(marker.add, _pieces(file.stored, x))
        yield marker.trailer()

    writing.write_file(folder / file.name, pieces())
    return marker.crc32


def _rows(x: NDArray[Any] | bool, row_type: RowType, count: int) -> NDArray[Any]:
    """An array, or so many rows of the value that fills its place."""
    if not isinstance(x, bool):
        return x
    return np.broadcast_to(x or row_type.zeros(()), (count, *row_type.shape))


def _pieces(stored: RowType, x: NDArray[Any]) -> Iterator[memoryview]:
    step = PIECE_BYTES // max(stored.row_bytes, 1) + 1
    for start in range(0, len(x), step):
        yield bytes_of(x[start : start + step], stored.dtype)


def bytes_of(x: NDArray[Any], dtype: np.dtype[Any]) -> memoryview:
    """An array's values in `dtype` and in C order: its own memory, if it has them so."""
    x = np.ascontiguousarray(x, dtype)
    return x.reshape(-1).view(np.uint8).data if x.nbytes else memoryview(b"")


def remove_shard(target: Path) -> None:
    """Delete the files in a shard that have our kind of name, and then the shard if it is empty."""
    writing.remove_folder(target, FILE_NAME)


def check_sizes(folder: Path, shards: Sequence[Shard]) -> None:
    """Refuse shards whose files are missing or of the wrong size, without opening any."""
    if isinstance(folder, Url):
        if can_list(folder):  # after which no file needs a request of its own
            names_in(folder / shards[0].name if len(shards) == 1 else folder)
        for file, size in _remote_files(folder, shards):
            check_size(file.path, file.size, size)
        return
    for shard, sizes in zip(shards, file_sizes(shards), strict=True):
        for name, size in sizes.items():
            with failing_as("read", path := f"{folder}/{shard.name}/{name}"):
                check_size(path, size_of(path), size)


def _remote_files(folder: Url, shards: Sequence[Shard]) -> Iterator[tuple[File, int]]:
    sizes = {
        folder / shard.name / name: size
        for shard, sizes in zip(shards, file_sizes(shards), strict=True)
        for name, size in sizes.items()
    }
    return zip(files_at(list(sizes)), sizes.values(), strict=True)


def file_sizes(shards: Sequence[Shard]) -> Iterator[dict[str, int]]:
    """For each shard, the size that each of its files must have, by name."""

    @functools.cache
    def arrays(files: FileSet) -> list[tuple[str, str, int, int]]:
        return [(x.name, f.axis, len(x.npy.header(0)), x.npy.stored.row_bytes) for f, x in files]

    for shard in shards:
        sizes = {}
        for name, axis, header, row in arrays(shard.files):
            rows = shard.rows[axis]
            sizes[name] = header + row * rows + (trailer_bytes(rows, row) if shard.marked else 0)
        yield sizes | shard.sizes


def read_array(folder: Path, shards: Sequence[Shard], axis: str, file: ArrayFile) -> NDArray[Any]:
    """Read one file of shards that have the same files into a new array, checking checksums."""
    if file.codec:
        return _read_encoded(folder, shards, axis, file)
    x = np.empty((sum(s.rows[axis] for s in shards), *file.stored.shape), file.stored.dtype)
    start, arrays = 0, [shard.array(folder, axis, file) for shard in shards]
    for array in fetched_ahead(arrays) if isinstance(folder, Url) else arrays:
        array.read_into(bytes_of(x[start : start + array.rows], x.dtype))
        start += array.rows
    return file.restore(x, arrays[0].path if len(shards) == 1 else folder)


def _read_encoded(
    folder: Path, shards: Sequence[Shard], axis: str, file: ArrayFile
) -> NDArray[Any]:
    x = np.empty((sum(s.rows[axis] for s in shards), *file.stored.shape), file.row_type.dtype)
    start, all_spans = 0, read_array(folder, shards, axis, file.npy)
    for shard in shards:
        rows, spans = np.arange(shard.rows[axis]), all_spans[start : start + shard.rows[axis]]
        records = RecordFile(folder / shard.name, file, shard.sizes[file.records_name])
        records.decode(rows, spans, x, start + rows)
        start += len(rows)
    return x


def unread_fields(folder: Path, shard: Shard) -> Fields:
    """A shard's fields as columns, so that a join reads one shard's values at a time, if any."""
    return dict(shard.files.layout) | {
        field.name: map_leaves(functools.partial(_UnreadFile, folder, shard, field.axis), nest)
        for field, nest in shard.files.by_field()
    }


class _UnreadFile(RangeColumn):
    """One file of one shard, as a column."""

    def __init__(self, folder: Path, shard: Shard, axis: str, file: ArrayFile) -> None:
        self.shape, self.dtype = (shard.rows[axis], *file.stored.shape), file.row_type.dtype
        self.file, self._read = file, functools.partial(read_array, folder, [shard], axis, file)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._read()[start:stop]


def read_shards(
    folder: Path,
    cls: Any,
    env_spec: EnvSpec,
    shards: Sequence[Shard],
    *,
    warn: bool = False,
    unknown: Unknown = KNOWN,
) -> Any:
    """Read shards into one batch, with every check. `warn` reports values out of bounds.

    `unknown` is the manifest's.
    """
    check_sizes(folder, shards)
    if isinstance(folder, Url):  # small files cost the most time for their size
        by_size = sorted(_remote_files(folder, shards), key=lambda x: x[1])
        prefetch((file, 0, size) for file, size in by_size if size < AHEAD_BYTES)
    batches, out_of_bounds = [], list[BatchError]()
    for files, alike in itertools.groupby(shards, lambda shard: shard.files):
        group = list(alike)
        fields = {
            field.name: map_leaves(functools.partial(read_array, folder, group, field.axis), nest)
            for field, nest in files.by_field()
        }
        where = folder / group[0].name if len(group) == 1 else folder
        batches.append(checked(where, cls, env_spec, {**fields, "unknown": unknown}, out_of_bounds))
    report_out_of_bounds(out_of_bounds if warn else [])
    if len(batches) > 1:
        joinable = made_joinable(list(map(contents, batches)), np.ndarray.astype)
        batches = [
            trusted(cls, env_spec, x, b.unknown) for x, b in zip(joinable, batches, strict=True)
        ]
    return join_all(batches)


def read_widened(
    folder: Path, cls: Any, env_spec: EnvSpec, layout: Fields, shard: Shard
) -> Iterator[Any]:
    """A shard's runs, fully checked, in the layout of their whole data set.

    They are one batch, unless filling and widening would more than double their size.
    """
    batch, fields = read_shards(folder, cls, env_spec, [shard]), schema(cls)
    limit = max(size_of_rows(shard.files.row_bytes, shard.rows), _WIDENED_BYTES)
    widened = dict.fromkeys(shard.rows, 0)  # the bytes in a row
    for field in fields:
        widened[field.axis] += sum(x.row_bytes for _, x in leaves(layout[field.name]) if x)
    too_large = size_of_rows(widened, shard.rows) > 2 * limit
    for runs in map(batch.__getitem__, split(batch, widened, limit)) if too_large else [batch]:
        values, rows = contents(runs), {"step": runs.num_steps, "run": len(runs)}
        for field in fields:
            if (nest := values[field.name]) is not None:
                values[field.name] = conform(nest, layout[field.name], (rows[field.axis],))
        yield trusted(cls, env_spec, values, runs.unknown)
