"""The features that TensorFlow Datasets describes in `features.json`, as columns of a record."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError
from garage_batches.core.nest import MAX_DEPTH, Nest
from garage_batches.core.spaces import MAX_ENTRIES
from garage_batches.files.containers.images import Images, image_size
from garage_batches.files.containers.tfrecord import Example, Strings
from garage_batches.tables.spaces import check_row_size

_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}


class Feature(NamedTuple):
    """One leaf of the tree.

    Attributes:
        key: Its key in a record.
        encoding: "none", "bytes", "zlib", "image" or "text". None if it cannot be read.
        shape: That of one row. Only an image's height and width may be unknown, as -1.
        dtype: The name of its dtype.
    """

    key: str
    encoding: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str = ""

    def column(self, example: Example) -> Nest:
        """Its values in a record, with as many rows as there are. Images stay in the file."""
        if self.encoding == "text":
            return self._text(example.strings(self.key))
        if self.encoding == "image":
            strings, shape = example.column(self.key), self.shape
            if -1 in shape[:2]:
                shape = (*image_size(strings, self.key, "rlds"), *shape[2:])
            return Images(strings, self.key, "rlds", shape, dtype=self.dtype)
        if self.encoding != "none":
            return _Tensors(example.column(self.key), self)
        is_float = np.dtype(self.dtype).kind == "f"
        values = example.floats(self.key) if is_float else example.integers(self.key)
        x = values.astype(self.dtype)
        is_exact = is_float or self.dtype == "uint64" or np.array_equal(x, values)
        if len(x) % math.prod(self.shape) or not is_exact:
            raise StorageError(f"{self.key} does not hold rows of {self.dtype}{list(self.shape)}.")
        return x.reshape(-1, *self.shape)

    def _text(self, strings: list[bytes]) -> NDArray[Any]:
        """Bytes that are not text, or are too long for an array of text, are objects."""
        if len(strings) * max(map(len, strings), default=0) <= MAX_ENTRIES:
            try:
                return np.array([string.decode() for string in strings], str)
            except UnicodeError:
                pass
        return np.empty(len(strings), object)


def features(node: Any, key: str = "") -> Iterator[Feature]:
    """The leaves under a node of `features.json`. Only `steps` may be a sequence."""
    if key.count("/") > MAX_DEPTH:
        raise StorageError(f"{key:.80} nests deeper than the limit of {MAX_DEPTH} levels.")
    if "featuresDict" in node:
        for name, member in sorted(node["featuresDict"].get("features", {}).items()):
            yield from features(member, f"{key}/{name}" if key else name)
    elif "sequence" in node and key == "steps":
        yield from features(node["sequence"]["feature"], key)
    else:
        yield _leaf(node, key)


def _leaf(node: Any, key: str) -> Feature:
    if "classLabel" in node:
        return Feature(key, "none", (), "int64")
    stated = node.get("image") or node.get("tensor") or {}
    shape = tuple(map(int, stated.get("shape", {}).get("dimensions", ())))
    dtype, encoding = stated.get("dtype"), stated.get("encoding", "none").lower()
    if "text" in node or (dtype in ("string", "object", "str") and not shape):
        return Feature(key, "text")
    if "image" in node:
        return Feature(key, "image", shape, dtype) if dtype in _DTYPES else Feature(key)
    if dtype in _DTYPES and encoding in ("none", "bytes", "zlib") and min(shape, default=1) > 0:
        check_row_size(shape, key)
        return Feature(key, encoding, shape, dtype)
    return Feature(key)


class _Tensors(Column):
    """The bytes of one array to a row, which zlib may have compressed."""

    encoded = True

    def __init__(self, strings: Strings, feature: Feature) -> None:
        self._strings, self._feature = strings, feature
        self.shape, self.dtype = (*strings.shape, *feature.shape), np.dtype(feature.dtype)
        self.remote = strings.remote

    def prefetch(self, rows: slice | Rows) -> None:
        self._strings.prefetch(rows)

    def gather(self, rows: Rows) -> NDArray[Any]:
        x = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for i, data in enumerate(self._strings.take(rows)):
            x[i] = np.frombuffer(self._decode(data), self.dtype).reshape(self.shape[1:])
        return x

    def _decode(self, data: bytes) -> bytes:
        key, encoding, shape, dtype = self._feature
        size = math.prod(shape) * self.dtype.itemsize
        try:
            data = zlib.decompressobj().decompress(data, size + 1) if encoding == "zlib" else data
        except zlib.error as error:
            raise StorageError(f"A row of {key} is damaged: {error}.") from error
        if len(data) != size:
            raise StorageError(f"A row of {key} does not hold a {dtype}{list(shape)}.")
        return data
