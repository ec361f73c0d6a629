"""Codecs for single frames and strings, and which leaves `compression=` gives one to.

What a codec makes is a *record*: the encoded value, and then a checksum of its own. So a damaged
record is an error even where nobody checks the file that it is in.
"""

import threading
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place, require
from garage_batches.core.layout import RowType
from garage_batches.core.nest import FrozenDict, Nest, leaves, map_leaves
from garage_batches.core.spaces import Leaf

Compression: TypeAlias = Union[Literal["zstd", "jpeg"], Mapping[Any, "Compression"], None]  # noqa: UP007
"""A codec for every image-like observation, or a dict that gives observation keys their own."""

JPEG_QUALITY = 95
_LONGEST_JPEG_SIDE = 65_500
# Smaller grids, such as MiniGrid's 7 by 7, hold symbols, which JPEG would turn into others.
_SHORTEST_PICTURE_SIDE = 8


class RecordError(ValueError):
    """A record that is damaged, or holds something other than was asked for."""


class Codec:
    """Turns one value into a record, and back. It has no state, so threads may share and pickle it.

    `number` is where a record starts its checksum, so that it cannot pass for another one.
    """

    name: ClassVar[str]

    def encode(self, value: Any, number: int = 0) -> bytes:
        """The record of one frame, or one string."""
        data = self._encode(value)
        return data + zlib.crc32(data, number).to_bytes(4, "little")

    def decode(self, record: bytes | memoryview, row_type: RowType, number: int = 0) -> Any:
        """The value that was encoded, which must be of `row_type`. An array may be read-only.

        Nothing larger than that is allocated.

        Raises:
            RecordError: With a reason that reads on from the record's name: "... is empty".
        """
        data = memoryview(record)[:-4]
        if not data or zlib.crc32(data, number).to_bytes(4, "little") != record[-4:]:
            raise RecordError("does not match its checksum")
        return self._decode(data, row_type)

    def __reduce__(self) -> str:
        return self.name.upper()  # the module's one instance

    def require(self) -> None:
        """Raise an ImportError that names the extra, if its library is missing."""

    def _encode(self, value: Any) -> bytes:
        raise NotImplementedError

    def _decode(self, data: memoryview, row_type: RowType) -> Any:
        raise NotImplementedError


class _ZstdContexts(threading.local):
    """zstandard's contexts are costly to make, and serve one thread each."""

    def __init__(self) -> None:
        self.library = require("zstandard", "compression")
        self.compress = self.library.ZstdCompressor().compress
        self.decompress = self.library.ZstdDecompressor().decompress


class _Zstd(Codec):
    """An array's bytes as one Zstandard frame. Exact."""

    name = "zstd"
    _contexts: ClassVar[_ZstdContexts | None] = None

    def require(self) -> None:
        self._zstd()

    def _zstd(self) -> _ZstdContexts:
        if _Zstd._contexts is None:
            _Zstd._contexts = _ZstdContexts()
        return _Zstd._contexts

    def _encode(self, value: NDArray[Any]) -> bytes:
        data: bytes = self._zstd().compress(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return data

    def _decode(self, data: memoryview, row_type: RowType) -> NDArray[Any]:
        zstd, size = self._zstd(), row_type.row_bytes
        try:
            if (stated := zstd.library.frame_content_size(data)) != size:
                raise RecordError(f"would decode to {stated:,} bytes, but a frame has {size:,}")
            decoded = zstd.decompress(data, allow_extra_data=False)
        except zstd.library.ZstdError as error:
            raise RecordError(f"is not a Zstandard frame ({error})") from None
        return np.ndarray(row_type.shape, row_type.dtype, decoded)


class _Jpeg(Codec):
    """A grey or colour image as a JPEG, with no subsampling. Lossy, and decodes to uint8."""

    name = "jpeg"

    def require(self) -> None:
        require("simplejpeg", "compression")

    def _encode(self, value: NDArray[Any]) -> bytes:
        image = np.ascontiguousarray(_channels_last(value), np.uint8)
        colours = ("GRAY", "Gray") if image.shape[2] == 1 else ("RGB", "444")
        library = require("simplejpeg", "compression")
        data: bytes = library.encode_jpeg(image, JPEG_QUALITY, *colours, fastdct=False)
        return data

    def _decode(self, data: memoryview, row_type: RowType) -> NDArray[Any]:
        library = require("simplejpeg", "compression")
        height, width, channels = image_size(row_type.shape) or (0, 0, 0)
        try:
            *size, colours, _ = library.decode_jpeg_header(data)
            stated = (*size, {"Gray": 1, "YCbCr": 3}.get(colours, colours))
            if stated == (height, width, channels):
                image = library.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
        except (ValueError, KeyError) as error:
            raise RecordError(f"is not a JPEG ({error})") from None
        if stated != (height, width, channels):
            raise RecordError(f"would decode to shape {stated}, but a frame has {row_type.shape}")
        if _has_channels_first(row_type.shape):
            image = image.transpose(2, 0, 1)
        return image.reshape(row_type.shape)  # type: ignore[no-any-return]


class _Text(Codec):
    """A `str` or `bytes`, or the 0 that fills an array of objects, after a byte that says which."""

    name = "text"

    def _encode(self, value: str | bytes | int) -> bytes:
        if isinstance(value, str):
            return b"s" + value.encode("utf-8", "surrogatepass")
        return b"b" + value if isinstance(value, bytes) else b"0"

    def _decode(self, data: memoryview, row_type: RowType) -> str | bytes | int:
        tag, kind = data[:1], row_type.dtype.kind
        if tag == b"s" and kind != "S":
            try:
                text = str(data[1:], "utf-8", "strict" if kind == "T" else "surrogatepass")
            except UnicodeError:
                raise RecordError("is not Unicode") from None
            if kind != "U" or 4 * len(text) <= row_type.dtype.itemsize:
                return text
        elif tag == b"b" and (kind == "O" or (kind == "S" and len(data) <= row_type.row_bytes + 1)):
            return bytes(data[1:])
        elif data == b"0" and kind == "O":
            return 0
        raise RecordError(f"is not a string that {row_type.dtype} holds")


ZSTD, JPEG, TEXT = _Zstd(), _Jpeg(), _Text()
CODECS = {codec.name: codec for codec in (ZSTD, JPEG, TEXT)}


def image_size(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The height, width and channels of a grey or colour image, or None for another shape."""
    if len(shape) not in (2, 3):
        return None
    if _has_channels_first(shape):
        shape = (*shape[1:], shape[0])
    height, width, channels = (*shape, 1)[:3]
    fits = channels in (1, 3) and min(shape) > 0 and max(shape) <= _LONGEST_JPEG_SIDE
    return (height, width, channels) if fits else None


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] not in (1, 3)


def _channels_last(image: NDArray[Any]) -> NDArray[Any]:
    return image.transpose(1, 2, 0) if _has_channels_first(image.shape) else np.atleast_3d(image)


def codecs_for(compression: Compression, env_spec: EnvSpec) -> Nest:
    """A `Codec` or None for each leaf of the observations, in a nest like theirs.

    A name that stands for one key applies to its leaf. Any other applies to the image-like leaves
    under it. There "jpeg" needs an 8-bit image, and gives zstd to the other image-like ones.

    Raises:
        ValueError: An unknown name or key, or a leaf that the codec cannot hold.
        ImportError: The `compression` extra is missing.
    """
    codecs = _resolve(compression, env_spec._observation_leaves, ())
    for _, codec in leaves(codecs):
        if codec:
            codec.require()
    return codecs


def _resolve(given: object, specs: Nest, path: KeyPath) -> Nest:
    where, target = place("compression", path), place("observations", path)
    if given is None:
        return map_leaves(lambda _: None, specs)
    if isinstance(given, Mapping):
        keys = [] if isinstance(specs, Leaf) else _keys(specs)
        for key in given:
            if key not in keys:
                has = f"the keys {keys}" if keys else "no keys"
                raise ValueError(f"{where} names {key!r}, but {target} has {has}.")
        if isinstance(specs, Leaf):
            return None
        members = {key: _resolve(given.get(key), specs[key], (*path, key)) for key in keys}
        return FrozenDict(members) if isinstance(specs, dict) else tuple(members.values())
    if not isinstance(given, str) or given not in ("zstd", "jpeg"):
        raise ValueError(
            f"{where} must be 'zstd', 'jpeg', None, or a dict from observation keys to those, but "
            f"is {given!r:.60}."
        )
    if path and isinstance(specs, Leaf):
        codecs = _for_named_leaf(given, specs)
    else:
        codecs = map_leaves(lambda leaf: _for_any_leaf(given, leaf), specs)
    if given == "jpeg" and not any(codec is JPEG for _, codec in leaves(codecs)):
        raise ValueError(
            f"{where} is 'jpeg', but {target} has no 8-bit image: a uint8 Box from 0 to 255, of "
            "shape (height, width), or with 1 or 3 channels. 'zstd' takes any numbers."
        )
    if path and codecs is None:
        raise ValueError(f"{where} is {given!r}, but {target} is text, which is not compressed.")
    return codecs


def _keys(specs: Nest) -> list[Any]:
    return list(specs if isinstance(specs, dict) else range(len(specs)))


def _for_named_leaf(name: str, leaf: Leaf) -> Codec | None:
    if name == "jpeg":
        return JPEG if _is_8_bit_image(leaf) else None
    return None if leaf.kind == "Text" else ZSTD


def _for_any_leaf(name: str, leaf: Leaf) -> Codec | None:
    size = image_size(leaf.shape) if name == "jpeg" and _is_8_bit_image(leaf) else None
    if size and min(size[:2]) >= _SHORTEST_PICTURE_SIDE:
        return JPEG
    return ZSTD if is_image_like(leaf) else None


def is_image_like(leaf: Leaf) -> bool:
    """Whether a leaf is a Box of several axes with 256 entries or more, or 64 if they are bytes."""
    least = 64 if leaf.dtype.itemsize == 1 else 256
    return leaf.kind == "Box" and len(leaf.shape) > 1 and leaf.low.size >= least


def _is_8_bit_image(leaf: Leaf) -> bool:
    """With narrower bounds, JPEG's errors would leave the space."""
    in_bytes = leaf.kind == "Box" and leaf.dtype == np.uint8
    return in_bytes and (leaf.floor, leaf.ceiling) == (0, 255) and bool(image_size(leaf.shape))
