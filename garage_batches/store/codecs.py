"""Codecs for single frames and strings.

What a codec makes is a *record*: the encoded value, and then a checksum of its own. So a damaged
record is an error even where nobody checks the file that it is in.
"""

import functools
import threading
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import require
from garage_batches.core.layout import RowType

# The checksum of any bytes together with their own.
_SOUND = 0x2144DF1C

_SMALL_FRAME_BYTES = 1 << 16

JPEG_QUALITY = 95
_LONGEST_JPEG_SIDE = 65_500


class RecordError(ValueError):
    """A record that is damaged, or holds something other than was asked for.

    The message reads on from the record's name: "... is not a JPEG".

    Attributes:
        index: The record's position among those that were given.
    """

    def __init__(self, reason: str, index: int = 0) -> None:
        super().__init__(reason)
        self.index = index


def is_sound(record: bytes | memoryview, number: int) -> bool:
    """Whether a record matches its checksum."""
    return len(record) > 4 and zlib.crc32(record, number) == _SOUND


class Codec:
    """Turns one value into a record, and back. It has no state, so threads may share and pickle it.

    `number` is where a record starts its checksum, so that it cannot pass for another one.
    """

    name: ClassVar[str]

    def encode(self, value: Any, number: int = 0) -> bytes:
        """The record of one frame, or one string."""
        return self.record_of(self._encode(value), number)

    def record_of(self, data: bytes, number: int = 0) -> bytes:
        """The record of a value that is encoded already."""
        return data + zlib.crc32(data, number).to_bytes(4, "little")

    def decode(self, record: bytes, row_type: RowType, number: int = 0) -> NDArray[Any]:
        """The value that was encoded, which must be of `row_type`, in a new array."""
        x = np.empty((1, *row_type.shape), row_type.dtype)
        self.decode_into([record], [number], x, [0])
        return x[0, ...]

    def decode_into(
        self,
        records: Sequence[bytes | memoryview],
        numbers: Iterable[int],
        x: NDArray[Any],
        slots: Collection[int],
    ) -> None:
        """Decode records into `x[slots]`. `x` is contiguous, and nothing larger than a row is made.

        Raises:
            RecordError: A record is damaged, or does not hold a row of `x`.
        """
        checksums = list(map(zlib.crc32, records, numbers))
        if checksums.count(_SOUND) == len(records) and self._decode_all(records, x, slots):
            return
        decode, each = self._decode, zip(records, checksums, slots, strict=True)
        for index, (record, checksum, slot) in enumerate(each):
            if checksum != _SOUND or len(record) < 5:
                raise RecordError("does not match its checksum", index)
            if reason := decode(record[:-4], x[slot, ...]):
                raise RecordError(reason, index)

    def gives(self, data: bytes, value: NDArray[Any]) -> bool:
        """Whether bytes that anyone encoded decode to exactly this value."""
        decoded = np.empty(value.shape, value.dtype)
        return not self._decode(data, decoded) and np.array_equal(decoded, value)

    def __reduce__(self) -> str:
        return self.name.upper()  # the module's one instance

    def require(self) -> None:
        """Raise an ImportError that names the extra, if its library is missing."""

    def _encode(self, value: Any) -> bytes:
        raise NotImplementedError

    def _decode(self, data: bytes | memoryview, out: NDArray[Any]) -> str | None:
        """Fill `out`, or say what is wrong with the data."""
        raise NotImplementedError

    def _decode_all(
        self, records: Sequence[bytes | memoryview], x: NDArray[Any], slots: Collection[int]
    ) -> bool:
        """Whether a quicker way decoded them all. If not, they are taken one at a time."""
        return False


class _ZstdContexts(threading.local):
    """zstandard's contexts are costly to make, and serve one thread each."""

    def __init__(self) -> None:
        self.compress = _zstandard().ZstdCompressor().compress
        self.reader = _zstandard().ZstdDecompressor().stream_reader


_zstandard = functools.cache(lambda: require("zstandard", "compression"))
_simplejpeg = functools.cache(lambda: require("simplejpeg", "compression"))
_zstd_contexts = functools.cache(_ZstdContexts)


class _Zstd(Codec):
    """An array's bytes as one Zstandard frame. Exact."""

    name = "zstd"

    def require(self) -> None:
        _zstandard()

    def _encode(self, value: NDArray[Any]) -> bytes:
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        data: bytes = _zstd_contexts().compress(raw)
        return data

    def _decode(self, data: bytes | memoryview, out: NDArray[Any]) -> str | None:
        try:
            if (size := _zstandard().frame_content_size(data)) == out.nbytes and size:
                size = _zstd_contexts().reader(data).readinto(out)
        except _zstandard().ZstdError as error:
            return f"is not a Zstandard frame ({error})"
        if size != out.nbytes:
            return f"would decode to {size:,} bytes, but a frame has {out.nbytes:,}"
        return None

    def _decode_all(
        self, records: Sequence[bytes | memoryview], x: NDArray[Any], slots: Collection[int]
    ) -> bool:
        """Small frames go through one reader, since making one costs as much as decoding."""
        if not 0 < (size := x[:1].nbytes) <= _SMALL_FRAME_BYTES:
            return False
        data, rows = [record[:-4] for record in records], x.reshape(len(x), -1)
        try:
            if set(map(_zstandard().frame_content_size, data)) != {size}:
                return False
            reader = _zstd_contexts().reader(b"".join(data), read_across_frames=True)
            sizes = set(map(reader.readinto, map(rows.__getitem__, slots)))
            return sizes == {size} and not reader.read(1)
        except _zstandard().ZstdError:
            return False


class _Jpeg(Codec):
    """A grey or colour image as a JPEG, with no subsampling. Lossy."""

    name = "jpeg"

    def require(self) -> None:
        _simplejpeg()

    def _encode(self, value: NDArray[Any]) -> bytes:
        image = np.ascontiguousarray(_channels_last(value), np.uint8)
        colours = ("GRAY", "Gray") if image.shape[2] == 1 else ("RGB", "444")
        data: bytes = _simplejpeg().encode_jpeg(image, JPEG_QUALITY, *colours, fastdct=False)
        return data

    def _decode(self, data: bytes | memoryview, out: NDArray[Any]) -> str | None:
        image = _channels_last(out)
        direct = image.flags.c_contiguous and image.dtype == np.uint8
        try:
            *size, colours, _ = _simplejpeg().decode_jpeg_header(data)
            stated = (*size, {"Gray": 1, "YCbCr": 3}.get(colours, colours))
            if stated == image.shape:
                colours, buffer = "GRAY" if colours == "Gray" else "RGB", image if direct else None
                decoded = _simplejpeg().decode_jpeg(data, colours, buffer=buffer)
        except (ValueError, KeyError) as error:
            return f"is not a JPEG ({error})"
        if stated != image.shape:
            return f"would decode to shape {stated}, but a frame has {image.shape}"
        if not direct:
            image[...] = decoded
        return None


class _Text(Codec):
    """A `str` or `bytes`, or the 0 that fills an array of objects, after a byte that says which."""

    name = "text"

    def _encode(self, value: str | bytes | int) -> bytes:
        if isinstance(value, str):
            return b"s" + value.encode("utf-8", "surrogatepass")
        return b"b" + value if isinstance(value, bytes) else b"0"

    def _decode(self, data: bytes | memoryview, out: NDArray[Any]) -> str | None:
        tag, kind = data[:1], out.dtype.kind
        value: Any = 0
        if tag == b"s" and kind != "S":
            try:
                value = str(data[1:], "utf-8", "strict" if kind == "T" else "surrogatepass")
            except UnicodeError:
                return "is not Unicode"
        elif tag == b"b" and kind in "OS":
            value = bytes(data[1:])
        elif data != b"0" or kind != "O":
            return f"is not a string that {out.dtype} holds"
        if kind in "SU" and len(value) * (4 if kind == "U" else 1) > out.itemsize:
            return f"is longer than {out.dtype} holds"
        out[()] = value
        return None


ZSTD, JPEG, TEXT = _Zstd(), _Jpeg(), _Text()
CODECS = {codec.name: codec for codec in (ZSTD, JPEG, TEXT)}


@functools.cache
def can_compress() -> bool:
    """Whether the `compression` extra is installed."""
    try:
        ZSTD.require()
        JPEG.require()
    except ImportError:
        return False
    return True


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
