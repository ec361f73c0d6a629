"""HDF5 files as nests of columns. Nothing that a file names outside itself is opened."""

import contextlib
import copy
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError, require
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.formats.columns import FileColumn

SIGNATURE = b"\x89HDF"
_METADATA_CACHE_BYTES = 1 << 21


def _with_small_cache(file: Any) -> Any:
    """Stop the metadata cache from growing: it takes many times the memory that it counts."""
    config = file.id.get_mdc_config()
    config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
    return file


class Hdf5(Mapping[str, Nest]):
    """An open file's top-level keys. Each gives a column, or a dict for a group."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._h5py = require("h5py", "hdf5")
        self._file = _with_small_cache(stack.enter_context(self._h5py.File(path, "r")))
        self._names = dict.fromkeys(self._file)
        self._size = path.stat().st_size
        self.attributes: Mapping[str, Any] = self._file.attrs

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Nest:
        if name not in self:
            raise KeyError(name)
        return self._open(self._file.id, name.encode(), name, set())

    def group(self, name: str) -> "Hdf5":
        """One of its groups, of which nothing is opened yet."""
        if name not in self:
            raise KeyError(name)
        link = self._file.get(name, getlink=True)
        if type(link) is not self._h5py.HardLink or not hasattr(self._file[name], "keys"):
            raise StorageError(f"{name} is a link or an array, where a group should be.")
        group = copy.copy(self)
        group._file = self._file[name]
        group._names, group.attributes = dict.fromkeys(group._file), group._file.attrs
        return group

    def attribute(self, name: str, key: str) -> Any:
        """An attribute of one of the top-level entries, or None."""
        if not self._h5py.h5a.exists(self._file.id, key.encode(), obj_name=name.encode()):
            return None
        return self._file[name].attrs[key]

    # h5py's own objects cost more to make than a short episode takes to read, hence the low level.
    def _open(self, group: Any, name: bytes, where: str, seen: set[Any]) -> Nest:
        if group.links.get_info(name).type != self._h5py.h5l.TYPE_HARD:
            raise StorageError(f"{where} is a link, and links are not followed.")
        member = self._h5py.h5o.open(group, name)
        if not isinstance(member, self._h5py.h5g.GroupID):
            column = _Column(member, self._h5py)
            self._check_storage(member, column.shape, where)
            return column
        if where.count("/") > MAX_DEPTH or member in seen:
            raise StorageError(
                f"{where:.80} is in the file twice, or nests deeper than the limit of "
                f"{MAX_DEPTH} levels."
            )
        seen.add(member)
        return {k.decode(): self._open(member, k, f"{where}/{k.decode()}", seen) for k in member}

    def _check_storage(self, dataset: Any, shape: tuple[int, ...], where: str) -> None:
        """Refuse data that lies elsewhere, or that HDF5 would make up from a fill value."""
        options = dataset.get_create_plist()
        layout = options.get_layout()
        if layout == self._h5py.h5d.VIRTUAL or options.get_external_count():
            raise StorageError(f"{where} has virtual or external storage, which is not read.")
        if layout == self._h5py.h5d.CHUNKED:
            sizes = zip(shape, options.get_chunk(), strict=True)
            whole = dataset.get_num_chunks() >= math.prod(-(-size // part) for size, part in sizes)
        else:
            wanted = math.prod(shape) * dataset.get_type().get_size()
            whole = not shape or wanted <= dataset.get_storage_size() <= self._size
        if not whole:
            raise StorageError(f"{where} claims the shape {shape}, but the file holds less.")


class _Column(FileColumn):
    def __init__(self, dataset: Any, h5py: Any) -> None:
        dtype = dataset.dtype
        self._text = (dtype.metadata or {}).get("vlen") in (str, bytes)
        self._dataset, self._h5py = dataset, h5py
        self.shape = dataset.shape or ()
        self.dtype = np.dtype(str) if self._text else dtype

    def read(self, start: int, stop: int) -> NDArray[Any]:
        rows = slice(start, stop) if self.shape else ()
        if self._text:
            return np.array(self._h5py.Dataset(self._dataset).asstr("utf-8")[rows], str)
        if self.shape[:1] != (stop - start,) or self.dtype.kind not in "biuf":
            return np.asarray(self._h5py.Dataset(self._dataset)[rows])
        x = np.empty(self.shape, self.dtype)
        self._dataset.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, x)
        return x


@contextlib.contextmanager
def create(path: Path) -> Iterator[Any]:
    """A new file that keeps its keys in the order of writing. A failed write is an OSError."""
    try:
        # On a full disk, HDF5 crashes the process if its cache holds chunks that it cannot write.
        with require("h5py", "hdf5").File(path, "w-", track_order=True, rdcc_nbytes=0) as file:
            yield _with_small_cache(file)
    except (OSError, RuntimeError) as error:
        if not (found := re.search(r"errno = (\d+)", str(error))):
            raise OSError(error) from error
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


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
