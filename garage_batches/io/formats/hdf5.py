"""HDF5 files as nests of columns. Nothing that a file names outside itself is opened."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError
from garage_batches.core.extras import require
from garage_batches.core.nest import MAX_DEPTH, Nest

SIGNATURE = b"\x89HDF"


class Hdf5(Mapping[str, Nest]):
    """An open file's top-level keys. Each gives a column, or a dict for a group."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._h5py = require("h5py", "hdf5")
        self._file = stack.enter_context(self._h5py.File(path, "r"))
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
        return self._open(self._file, name, set(), 0)

    def _open(self, group: Any, name: str, seen: set[Any], depth: int) -> Nest:
        if group.id.links.get_info(name.encode()).type != self._h5py.h5l.TYPE_HARD:
            raise StorageError(f"{name} in {group.name} is a link, and links are not followed.")
        member = group[name]
        if not isinstance(member, self._h5py.Group):
            self._check_storage(member)
            return _Column(member)
        if depth > MAX_DEPTH or member.id in seen:
            raise StorageError(
                f"{member.name:.80} is in the file twice, or nests deeper than the limit of "
                f"{MAX_DEPTH} levels."
            )
        seen.add(member.id)
        return {key: self._open(member, key, seen, depth + 1) for key in member}

    def _check_storage(self, dataset: Any) -> None:
        """Refuse data that lies elsewhere, or that HDF5 would make up from a fill value."""
        layout = dataset.id.get_create_plist()
        if layout.get_layout() == self._h5py.h5d.VIRTUAL or layout.get_external_count():
            raise StorageError(
                f"{dataset.name} has virtual or external storage, which is not read."
            )
        shape = dataset.shape or ()
        if chunks := dataset.chunks:
            wanted = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
            whole = dataset.id.get_num_chunks() >= wanted
        else:
            wanted = math.prod(shape) * dataset.id.get_type().get_size()
            whole = not shape or wanted <= dataset.id.get_storage_size() <= self._size
        if not whole:
            raise StorageError(f"{dataset.name} claims the shape {shape}, but the file holds less.")


class _Column:
    def __init__(self, dataset: Any) -> None:
        self._text = (dataset.dtype.metadata or {}).get("vlen") in (str, bytes)
        self._dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape or ()
        self.dtype: np.dtype[Any] = np.dtype(str) if self._text else dataset.dtype

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        if self._text:
            return np.array(self._dataset.asstr("utf-8")[rows], str)
        return np.asarray(self._dataset[rows])


def create(path: Path) -> Any:
    """A new file that keeps its keys in the order of writing."""
    return require("h5py", "hdf5").File(path, "w-", track_order=True)


def append(group: Any, nest: Mapping[str, Nest], *, chunk_rows: int = 1 << 16) -> None:
    """Add rows to the arrays of a nest of dicts, which are made at their first use."""
    for name, x in nest.items():
        if isinstance(x, dict):
            members = group[name] if name in group else group.create_group(name, track_order=True)
            append(members, x, chunk_rows=chunk_rows)
            continue
        text = x.dtype.kind == "U"
        if name not in group:
            rows = max(1, min(chunk_rows, (1 << 18) // (math.prod(x.shape[1:]) * x.itemsize or 1)))
            group.create_dataset(
                name,
                shape=(0, *x.shape[1:]),
                dtype=require("h5py", "hdf5").string_dtype() if text else x.dtype,
                maxshape=(None,) * x.ndim,
                chunks=(rows, *(size or 1 for size in x.shape[1:])),
                fletcher32=not text,
            )
        dataset = group[name]
        dataset.resize(len(dataset) + len(x), 0)
        if x.size:
            dataset[-len(x) :] = x.astype(object) if text else x
