"""Zarr stores, in a folder or a zip file, as columns.

A store names its own codecs, and one of those is pickle. So an array's description is checked here
first, and zarr is given that copy.
"""

import collections
import contextlib
import math
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column, as_rows
from garage_batches.core.errors import StorageError, require
from garage_batches.core.messages import Message
from garage_batches.files.containers.zips import Archive, sizes_in
from garage_batches.files.errors import as_storage_error
from garage_batches.files.file import MAX_JSON_BYTES, File, parse_json
from garage_batches.files.paths import is_folder, is_url, versions_in
from garage_batches.files.version import UNREADABLE, Version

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
_CHUNK_PATH = re.compile(rf"(.+?)/({_CHUNK.pattern})")
_MAX_CHUNK_BYTES = 1 << 31


class Store:
    """An open store. It is the files that were there when it was opened.

    Attributes:
        descriptions: The JSON of each array, by its path in the store.
        undescribed: The paths of the arrays that have lost theirs, or cannot be listed.
        attributes: Those of the root group.
        is_remote: Whether it is at a URL.
    """

    def __init__(self, path: Path, root: str, stack: contextlib.ExitStack) -> None:
        """`root` is the store's folder inside a zip file, with a slash at its end, or empty."""
        self._zarr, self.path, self._root = require("zarr", "zarr"), path, root
        self._zip = None if is_folder(path) else File(path, stack)
        self._closed, self.is_remote = False, is_url(path)
        stack.callback(setattr, self, "_closed", True)
        self._versions: dict[str, Version] = {} if self._zip else versions_in(path)
        sizes = sizes_in(self._zip) if self._zip else {n: v.size for n, v in self._versions.items()}
        self._sizes = {n.removeprefix(root): x for n, x in sizes.items() if n.startswith(root)}
        self.descriptions = {}
        if self.is_remote:
            self.prefetch(name for name in self._sizes if name.endswith(_DESCRIPTIONS))
        for name in sorted(self._sizes):
            folder, _, last = name.rpartition("/")
            if last in _DESCRIPTIONS and "shape" in (node := self._read_json(name)):
                self.descriptions[folder] = node
        self.undescribed = sorted(set(self._undescribed()))
        self.attributes = {}
        if ".zattrs" in self._sizes:
            self.attributes = self._read_json(".zattrs")
        elif "zarr.json" in self._sizes:
            self.attributes = self._read_json("zarr.json").get("attributes", {})

    def _undescribed(self) -> Iterator[str]:
        arrays = tuple(f"{name}/" for name in self.descriptions)
        for name in (name for name in self._sizes if not name.startswith(arrays)):
            if chunk := _CHUNK_PATH.fullmatch(name):
                yield chunk[1]
            elif self._versions.get(name) == UNREADABLE:
                yield name

    def _read(self, name: str, start: int, stop: int) -> bytes:
        if self._closed:
            raise StorageError(f"{self.path} is closed.")
        if self._zip is None:
            return File(self.path / name, version=self._versions[name]).read(start, stop)
        with self._zip.opened(Archive) as archive:
            return archive.read(self._root + name, start, stop)

    def prefetch(self, names: Iterable[str]) -> None:
        """Start to fetch some files of a remote store."""
        if self._zip is None:
            for name in names:
                File(self.path / name, version=self._versions[name]).prefetch(
                    [(0, self._sizes[name])]
                )
            return
        with self._zip.opened(Archive) as archive:
            self._zip.prefetch(archive.span(self._root + name) for name in names)

    def _read_json(self, name: str) -> dict[str, Any]:
        return parse_json(self._read(name, 0, MAX_JSON_BYTES), self.path / name)

    def column(self, name: str) -> "Array":
        """One of its arrays.

        Raises:
            StorageError: It is `undescribed`, is not numbers in the usual codecs, or has no data.
        """
        if name not in self.descriptions:
            if name in self._sizes:
                self._read(name, 0, 0)  # which says why
            raise StorageError(
                f"{name} has chunks, but no .zarray or zarr.json. If it is a copy, copy the hidden "
                "files too."
            )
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
        """Whether one of its arrays is described as one of strings."""
        node = self.descriptions.get(name, {})
        return bool(_TEXT.fullmatch(_dtype(node))) or "vlen-utf8" in _codecs(node)

    def chunk_files(self, name: str) -> dict[tuple[int, ...], str]:
        """The file of each chunk of an array that has one, by its coordinates."""
        keys = (n.removeprefix(f"{name}/") for n in self._sizes if n.startswith(f"{name}/"))
        chunks = filter(_CHUNK.fullmatch, keys)
        return {
            tuple(map(int, re.findall("[0-9]+", key))) or (0,): f"{name}/{key}" for key in chunks
        }

    def open(self, name: str) -> Any:
        """zarr's array, which keeps nothing open."""
        from garage_batches.files.containers.zarr_bridge import Bridge  # which needs zarr

        bridge = Bridge(self._sizes, self._read, is_remote=self.is_remote)
        at = self._zarr.storage.StorePath(bridge, name)
        return self._zarr.Array.from_dict(at, self.descriptions[name])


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
        self._array = array = store.open(name)
        self.shape, self.dtype = array.shape, np.dtype(array.dtype)
        self.encoded = len(self.shape) > 3
        if math.prod(array.chunks) * self.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise StorageError(f"{name} has chunks over the limit of {_MAX_CHUNK_BYTES:,} bytes.")
        file_shape = array.shards or array.chunks or (1,)
        grid = [-(-a // b) for a, b in zip(self.shape or (1,), file_shape, strict=True)]
        self.remote = store.is_remote and bool(self.shape) and not array.shards
        self._files: dict[int, list[str]] = {}  # by position along the rows, if it is remote
        files = collections.Counter[int]()
        for at, file in store.chunk_files(name).items():
            if len(at) == len(grid) and all(map(operator.lt, at, grid)):
                files[at[0]] += 1
                if self.remote:
                    self._files.setdefault(at[0], []).append(file)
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

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch the chunks of these rows."""
        positions = np.unique(as_rows(rows) // self._chunk_rows).tolist()
        self._store.prefetch(file for at in positions for file in self._files.get(at, ()))

    def _refuse_absent(self, rows: Rows) -> None:
        if len(lacking := rows[~np.isin(rows // self._chunk_rows, self._whole)]):
            raise StorageError(
                Message(
                    f"{self._name} has no file for the chunk of row {lacking[0]:,}, and lacks "
                    f"{self.absent:,} of its {self.chunks:,} chunks. Either the copy is "
                    "unfinished, or zarr left them out as they hold only the fill value. If so, "
                    "pass $missing_chunks.",
                    missing_chunks="fill",
                )
            )

    def _select(self, rows: Any) -> NDArray[Any]:
        with as_storage_error(self._store.path / self._name):
            if self.remote:
                self.prefetch(rows)
            return np.asarray(self._array.oindex[rows])
