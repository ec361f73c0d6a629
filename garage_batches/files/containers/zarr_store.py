"""Zarr stores, in a folder or a zip file, as columns.

A store names its own codecs, and one of those is pickle. So an array's description is checked here
first, and zarr is given that copy.
"""

import collections
import contextlib
import json
import math
import operator
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require
from garage_batches.files.system import files_in
from garage_batches.tables.errors import as_storage_error

# These only ever turn bytes into numbers.
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32"),
    *("bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("bytes", "sharding_indexed", "transpose"),
}
_NUMBERS = re.compile(r"[<>|][biuf]\d+|bool|(u?int|float)\d+")
_DESCRIPTIONS = (".zarray", "zarr.json")
_TEXT = re.compile(r"[<>|][SU]\d+|string|variable_length_utf8|fixed_length_utf32")
_CHUNK = re.compile(r"c|(c[./])?[0-9]+([./][0-9]+)*")
_MAX_DESCRIPTION_BYTES = 1 << 24
_MAX_CHUNK_BYTES = 1 << 31


class Store:
    """An open store.

    Attributes:
        descriptions: The JSON of each array, by its path in the store.
        attributes: Those of the root group.
    """

    def __init__(self, path: Path, root: str, stack: contextlib.ExitStack) -> None:
        """`root` is the store's folder inside a zip file, with a slash at its end, or empty."""
        self._zarr, self.path, self._root = require("zarr", "zarr"), path, root
        self._groups: dict[int, Any] = {}
        stack.callback(self._close)
        with contextlib.ExitStack() as files:
            top: Any = path
            if path.is_file():
                top = zipfile.Path(files.enter_context(zipfile.ZipFile(path)), root)
            self._names = [n.removeprefix(root) for n in file_names(path) if n.startswith(root)]
            self.descriptions = {}
            for name in sorted(self._names):
                folder, _, last = name.rpartition("/")
                if last in _DESCRIPTIONS and "shape" in (node := _read_json(top / name)):
                    self.descriptions[folder] = node
            self.attributes = {}
            if ".zattrs" in self._names:
                self.attributes = _read_json(top / ".zattrs")
            elif "zarr.json" in self._names:
                self.attributes = _read_json(top / "zarr.json").get("attributes", {})

    def column(self, name: str) -> "Array":
        """One of `descriptions`.

        Raises:
            StorageError: It is not numbers in the usual codecs, or has no data.
        """
        node = self.descriptions[name]
        for codec in _codecs(node):
            if codec.removeprefix("numcodecs.") not in _CODECS:
                why = "Pickles are never loaded" if "pickle" in codec else "That is never run"
                raise StorageError(
                    f"{name} needs the codec {codec!r:.60}. {why}. Rewrite it with Blosc or zstd."
                )
        dtype = _dtype(node)
        if not _NUMBERS.fullmatch(dtype) or node.get("storage_transformers"):
            raise StorageError(f"{name} holds {dtype:.60}, and not plain numbers.")
        return Array(self, name)

    def holds_text(self, name: str) -> bool:
        """Whether one of `descriptions` is an array of strings."""
        node = self.descriptions[name]
        return bool(_TEXT.fullmatch(_dtype(node))) or "vlen-utf8" in _codecs(node)

    def chunk_files(self, name: str) -> set[tuple[int, ...]]:
        """The coordinates of each chunk of an array that has a file."""
        keys = (n.removeprefix(f"{name}/") for n in self._names if n.startswith(f"{name}/"))
        chunks = filter(_CHUNK.fullmatch, keys)
        return {tuple(map(int, re.findall("[0-9]+", key))) or (0,) for key in chunks}

    def open(self, name: str) -> Any:
        """zarr's array. Each process has its own, as a forked zip file shares its position."""
        if (pid := os.getpid()) not in self._groups:
            stores = self._zarr.storage
            kind = stores.LocalStore if self.path.is_dir() else stores.ZipStore
            self._groups[pid] = self._zarr.open_group(
                kind(self.path, read_only=True), mode="r", path=self._root, use_consolidated=False
            )
        at = self._groups[pid].store_path / name
        return self._zarr.Array.from_dict(at, self.descriptions[name])

    def _close(self) -> None:
        if (group := self._groups.pop(os.getpid(), None)) is not None:
            group.store.close()


def file_names(path: Path) -> list[str]:
    """The paths of all the files in a folder or a zip file."""
    if path.is_file():
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    return list(files_in(path))


def _read_json(path: Any) -> Any:
    with path.open("rb") as file:
        return json.loads(file.read(_MAX_DESCRIPTION_BYTES))


def _dtype(node: Any) -> str:
    dtype = node.get("dtype", node.get("data_type"))
    return str(dtype.get("name") if isinstance(dtype, dict) else dtype)


def _codecs(node: Any) -> Iterator[str]:
    """The names of an array's codecs, in either version's spelling, and of those inside them."""
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        listed = node.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            codec = codec if isinstance(codec, dict) else {"name": codec}
            yield from (str(codec[key]) for key in ("id", "name") if key in codec)
            yield from _codecs(codec.get("configuration") or {})


class Array(Column):
    """A zarr array. A `take` decodes each chunk that it touches once.

    Attributes:
        chunks: The number of chunks, or of shards if it has those.
        absent: The number of those that have no file.
        fills: Whether they read as the fill value. Otherwise reading one is refused.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self.fills = store, name, True
        self._opened = os.getpid(), (array := store.open(name))
        self.shape, self.dtype = array.shape, np.dtype(array.dtype)
        self.encoded = len(self.shape) > 3
        if math.prod(array.chunks) * self.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise StorageError(f"{name} has chunks over the limit of {_MAX_CHUNK_BYTES:,} bytes.")
        file_shape = array.shards or array.chunks or (1,)
        grid = [-(-a // b) for a, b in zip(self.shape or (1,), file_shape, strict=True)]
        files = collections.Counter(
            at[0]
            for at in store.chunk_files(name)
            if len(at) == len(grid) and all(map(operator.lt, at, grid))
        )
        self.chunks = math.prod(grid)
        self.absent = self.chunks - files.total()
        self._chunk_rows = file_shape[0]
        # The positions along the rows at which every chunk has its file.
        self._whole = np.array([i for i, n in files.items() if n == math.prod(grid[1:])], np.int64)
        made_up = self.absent * math.prod(file_shape) * self.dtype.itemsize
        if made_up > _MAX_CHUNK_BYTES and not (self.encoded and self.absent == self.chunks):
            raise StorageError(
                f"{name} lacks the files of {self.absent:,} of its {self.chunks:,} chunks."
            )

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows."""
        if self.absent and not self.fills:
            self._refuse_absent(np.arange(start, stop))
        return self._select(slice(start, stop) if self.shape else ())

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These rows."""
        if self.absent and not self.fills:
            self._refuse_absent(rows)
        return self._select(rows)

    def _refuse_absent(self, rows: Rows) -> None:
        if len(lacking := rows[~np.isin(rows // self._chunk_rows, self._whole)]):
            raise StorageError(
                f"{self._name} has no file for the chunk of row {lacking[0]:,}, and lacks "
                f"{self.absent:,} of its {self.chunks:,} chunks. Either the copy is unfinished, or "
                "zarr left them out as they hold only the fill value. If so, pass "
                "missing_chunks='fill'."
            )

    def _select(self, rows: Any) -> NDArray[Any]:
        with as_storage_error(self._store.path / self._name):
            if self._opened[0] != os.getpid():
                self._opened = os.getpid(), self._store.open(self._name)
            return np.asarray(self._opened[1].oindex[rows])
