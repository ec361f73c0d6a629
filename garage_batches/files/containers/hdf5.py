"""HDF5 files as nests of columns. Nothing that a file names outside itself is opened."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows, ranges
from garage_batches.core.columns import GAP_BYTES, RangeColumn, as_rows, row_bytes
from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.files.file import File, merged
from garage_batches.files.remote import garbage

SIGNATURE = b"\x89HDF"
_METADATA_CACHE_BYTES = 1 << 21
_CHUNK_CACHE_BYTES = 1 << 20
_MAX_OPEN_ARRAYS = 32
_READ_AHEAD_BYTES = 1 << 18  # smaller arrays of a remote file come with their neighbours


def _with_small_cache(file: Any) -> Any:
    """Stop the metadata cache from growing: it takes many times the memory that it counts."""
    config = file.id.get_mdc_config()
    config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


class _Handle:
    """An open file, and the arrays in it that were used last."""

    def __init__(self, file: File, stack: contextlib.ExitStack) -> None:
        self.h5py = require("h5py", "hdf5")
        root = self.h5py.File(file.source(), "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
        self.root = _with_small_cache(stack.enter_context(root))
        self.id = root.id
        self._arrays: dict[bytes, Any] = {}
        # Translating a type takes longer than reading a short array, and most are the same.
        self.memory_type = functools.cache(self.h5py.h5t.py_create)
        self._dtypes: dict[bytes, np.dtype[Any]] = {}

    def dtype_of(self, stored_type: Any) -> np.dtype[Any]:
        """numpy's dtype for one of HDF5's types."""
        if (key := stored_type.encode()) not in self._dtypes:
            self._dtypes[key] = stored_type.dtype
        return self._dtypes[key]

    def array(self, name: bytes) -> Any:
        """The array of this full name, which has been checked."""
        if (array := self._arrays.get(name)) is None:
            self.keep(name, array := self.h5py.h5o.open(self.id, name))
        return array

    def keep(self, name: bytes, array: Any) -> None:
        """Keep an array open, in place of the oldest, since each has a cache."""
        self._arrays[name] = array
        if len(self._arrays) > _MAX_OPEN_ARRAYS:
            del self._arrays[next(iter(self._arrays))]


def _opened(file: File) -> contextlib.AbstractContextManager[_Handle]:
    return _opened_remote(file) if file.is_remote else file.opened(_Handle)


@contextlib.contextmanager
def _opened_remote(file: File) -> Iterator[_Handle]:
    with garbage.paused(), file.opened(_Handle) as handle:
        yield handle


class Hdf5(Mapping[str, Nest]):
    """The top-level keys of a file. Each gives a column, or a dict for a group."""

    def __init__(self, file: File) -> None:
        self._h5py = require("h5py", "hdf5")
        self._file = file
        self._enter("")

    def _enter(self, prefix: str) -> None:
        self._prefix = prefix
        self.attributes: Mapping[str, Any] = _Attributes(self._file, f"/{prefix}")
        with _opened(self._file) as handle:
            self._names = dict.fromkeys(handle.root[f"/{prefix}"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Nest:
        if name not in self:
            raise KeyError(name)
        with _opened(self._file) as handle:
            where = self._checked(handle, name)
            return self._open(handle, handle.id, where.encode(), where, set())

    def group(self, name: str) -> "Hdf5":
        """One of its groups, of which nothing is opened yet."""
        if name not in self:
            raise KeyError(name)
        with _opened(self._file) as handle:
            where = self._checked(handle, name)
            member = self._h5py.h5o.open(handle.id, where.encode())
            if not isinstance(member, self._h5py.h5g.GroupID):
                raise StorageError(f"{where} is an array, where a group should be.")
        group = copy.copy(self)
        group._enter(f"{where}/")
        return group

    def attribute(self, name: str, key: str) -> Any:
        """An attribute of one of the top-level entries, or None."""
        with _opened(self._file) as handle:
            h5a, where = self._h5py.h5a, self._checked(handle, name)
            if not h5a.exists(handle.id, key.encode(), obj_name=where.encode()):
                return None
            stored = h5a.open(handle.id, key.encode(), obj_name=where.encode())
            dtype = handle.dtype_of(stored.get_type())
            if stored.shape != () or not (dtype.kind in "iuf" or _vlen(dtype) is str):
                return handle.root[where].attrs[key]
            stored.read(value := np.empty((), dtype))
        return value.item().decode(errors="surrogateescape") if _vlen(dtype) else value[()]

    def _checked(self, handle: _Handle, name: str) -> str:
        """The full name of a top-level entry that is not a link."""
        where = self._prefix + name
        self._refuse_link(handle.id.links.get_info(where.encode()).type, where)
        return where

    def _refuse_link(self, kind: int, where: str) -> None:
        if kind != self._h5py.h5l.TYPE_HARD:
            raise StorageError(f"{where} is a link, and links are not followed.")

    # h5py's own objects cost more to make than a short episode takes to read, hence the low level.
    def _open(self, handle: _Handle, group: Any, name: bytes, where: str, seen: set[Any]) -> Nest:
        member = self._h5py.h5o.open(group, name)
        if not isinstance(member, self._h5py.h5g.GroupID):
            shape, stored_type = member.get_space().shape or (), member.get_type()
            self._check_storage(member, shape, stored_type.get_size(), where)
            handle.keep(where.encode(), member)
            return _Column(self._file, where.encode(), shape, handle.dtype_of(stored_type))
        if where.count("/") > MAX_DEPTH or member in seen:
            raise StorageError(
                f"{where:.80} is in the file twice, or nests deeper than the limit of "
                f"{MAX_DEPTH} levels."
            )
        seen.add(member)
        members = {}
        for key in member:
            self._refuse_link(member.links.get_info(key).type, inner := f"{where}/{key.decode()}")
            members[key.decode()] = self._open(handle, member, key, inner, seen)
        return members

    def _check_storage(
        self, dataset: Any, shape: tuple[int, ...], itemsize: int, where: str
    ) -> None:
        """Refuse data that lies elsewhere, or that HDF5 would make up from a fill value."""
        options = dataset.get_create_plist()
        layout = options.get_layout()
        if layout == self._h5py.h5d.VIRTUAL or options.get_external_count():
            raise StorageError(f"{where} has virtual or external storage, which is not read.")
        if layout == self._h5py.h5d.CHUNKED:
            sizes = zip(shape, options.get_chunk(), strict=True)
            whole = dataset.get_num_chunks() >= math.prod(-(-size // part) for size, part in sizes)
        else:
            wanted = math.prod(shape) * itemsize
            whole = not shape or wanted <= dataset.get_storage_size() <= self._file.size
        if not whole:
            raise StorageError(f"{where} claims the shape {shape}, but the file holds less.")


class _Attributes(Mapping[str, Any]):
    def __init__(self, file: File, name: str) -> None:
        self._file, self._name = file, name

    def __iter__(self) -> Iterator[str]:
        with _opened(self._file) as handle:
            return iter(list(handle.root[self._name].attrs))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str) -> Any:
        with _opened(self._file) as handle:
            if key in (attributes := handle.root[self._name].attrs):
                return attributes[key]
        raise KeyError(key)


def _vlen(dtype: np.dtype[Any]) -> object:
    """The type of the items, if their length varies."""
    return dtype.metadata.get("vlen") if dtype.metadata else None


class _Column(RangeColumn):
    def __init__(
        self, file: File, name: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._file, self._name, self._text = file, name, _vlen(dtype) in (str, bytes)
        self.shape, self.dtype = shape, np.dtype(str) if self._text else dtype
        self.remote = file.is_remote and bool(shape) and dtype.kind in "biuf"
        self._chunks: Rows | None = None

    def prefetch(self, rows: slice | Rows) -> None:
        rows = as_rows(rows)
        with _opened(self._file) as handle:
            array = handle.array(self._name)
            if (offset := array.get_offset()) is not None:
                starts = offset + rows.astype(np.int64) * (size := row_bytes(self))
                self._file.prefetch(merged(starts, starts + size, GAP_BYTES))
            elif (options := array.get_create_plist()).get_layout() == handle.h5py.h5d.CHUNKED:
                firsts, starts, sizes = self._chunk_table(array)
                wanted = np.unique(rows - rows % options.get_chunk()[0])
                chunks = ranges(firsts.searchsorted(wanted), firsts.searchsorted(wanted, "right"))
                self._file.prefetch(merged(starts[chunks], starts[chunks] + sizes[chunks]))

    def _chunk_table(self, array: Any) -> Rows:
        """The first row of each chunk, in order, where it lies in the file, and its size."""
        if self._chunks is None:
            found: list[tuple[int, int, int]] = []
            array.chunk_iter(lambda x: found.append((x.chunk_offset[0], x.byte_offset, x.size)))
            self._chunks = np.array(sorted(found), np.int64).reshape(-1, 3).T.copy()
        return self._chunks

    def read(self, start: int, stop: int) -> NDArray[Any]:
        rows = slice(start, stop) if self.shape else ()
        if self.remote and (stop - start) * row_bytes(self) > _READ_AHEAD_BYTES:
            self.prefetch(slice(start, stop))
        with _opened(self._file) as handle:
            h5py, array = handle.h5py, handle.array(self._name)
            if self._text:
                return np.array(h5py.Dataset(array).asstr("utf-8")[rows], str)
            if not self.shape or self.dtype.kind not in "biuf":
                return np.asarray(h5py.Dataset(array)[rows])
            x = np.empty((stop - start, *self.shape[1:]), self.dtype)
            memory_type = handle.memory_type(self.dtype)
            if x.shape == self.shape:
                array.read(h5py.h5s.ALL, h5py.h5s.ALL, x, memory_type)
            elif x.size:
                wanted = array.get_space()
                wanted.select_hyperslab((start, *[0] * (x.ndim - 1)), x.shape)
                array.read(h5py.h5s.create_simple(x.shape), wanted, x, memory_type)
            return x


@contextlib.contextmanager
def create(path: Path) -> Iterator[Any]:
    """A new file that keeps its keys in the order of writing. A failed write is an OSError."""
    h5py = require("h5py", "hdf5")
    # HDF5 crashes the process if it cannot write what it has buffered when an array is closed. So
    # it gets no cache for chunks, and no sieve buffer for the arrays that have none.
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    slots, chunks, _, policy = access.get_cache()
    access.set_cache(slots, chunks, 0, policy)
    access.set_sieve_buf_size(0)
    access.set_libver_bounds(h5py.h5f.LIBVER_EARLIEST, h5py.h5f.LIBVER_LATEST)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_link_creation_order(h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED)
    creation.set_obj_track_times(False)
    try:
        made = h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_EXCL, creation, access)
        with h5py.File(made) as file:
            yield _with_small_cache(file)
    except (OSError, RuntimeError) as error:
        # h5py gives a failed write its errno, but not the failure to close that follows from it.
        cause: BaseException | None = error
        while cause is not None and not getattr(cause, "errno", None):
            cause = cause.__context__
        if not isinstance(cause, OSError) or not cause.errno:
            raise OSError(error) from error
        raise OSError(cause.errno, os.strerror(cause.errno)) from error


def append(group: Any, nest: Mapping[str, Nest], *, chunk_rows: int) -> None:
    """Add rows to the arrays of a nest of dicts, which are made at their first use."""
    for name, x in nest.items():
        if isinstance(x, dict):
            members = group[name] if name in group else group.create_group(name, track_order=True)
            append(members, x, chunk_rows=chunk_rows)
            continue
        if text := x.dtype.kind == "U":
            x = x.astype(require("h5py", "hdf5").string_dtype())
        if name not in group:
            rows = max(1, min(chunk_rows, (1 << 18) // (math.prod(x.shape[1:]) * x.itemsize or 1)))
            chunks = (rows, *(size or 1 for size in x.shape[1:]))
            group.create_dataset(
                name, data=x, maxshape=(None,) * x.ndim, chunks=chunks, fletcher32=not text
            )
            continue
        dataset = group[name]
        dataset.resize(len(dataset) + len(x), 0)
        if x.size:
            dataset[-len(x) :] = x
