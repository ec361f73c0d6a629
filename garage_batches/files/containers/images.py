"""A column of encoded images, as the pixels that they stand for, and the encoding of one."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.errors import StorageError, require
from garage_batches.core.spaces import MAX_ENTRIES

# Pillow's modes, by the channels and the dtype that they give. Before 10.3, 16-bit grey was "I".
_MODES = {(1, "uint8"): "L", (2, "uint8"): "LA", (3, "uint8"): "RGB", (4, "uint8"): "RGBA"}
_MODES |= {(1, "uint16"): "I;16", (1, "float32"): "RGBA"}
# The modes that become each of those with no loss.
_WIDENS_TO = {"L": ("1",), "RGB": ("1", "L", "P"), "RGBA": ("1", "L", "P", "RGB"), "I;16": ("I",)}
_USUAL_FORMATS = ("PNG", "JPEG")
_JPEG_QUALITY = 95


class Images(Column):
    """One encoded image to a row, decoded when it is taken. It keeps no state between calls.

    An image is decoded only if its header states the column's size.

    Args:
        column: Gives each row as `bytes` or as an array of uint8. Padding after an image is
            ignored.
        name: The column's name, for errors.
        extra: The extra to name if Pillow is missing.
        shape: (height, width) or (height, width, channels). By default, the height and width in
            the first image's header, with three channels.
        dtype: uint8, uint16 for grey images, or float32 for a TIFF of floats or a PNG whose four
            channels are their bytes.
        reverse_channels: Whether the encoder took red for blue, as OpenCV does when given RGB.
        formats: Pillow's names for the formats that are decoded.
    """

    encoded = True

    def __init__(
        self,
        column: Column,
        name: str,
        extra: str,
        shape: tuple[int, ...] | None = None,
        *,
        dtype: DTypeLike = np.uint8,
        reverse_channels: bool = False,
        formats: tuple[str, ...] = _USUAL_FORMATS,
    ) -> None:
        self._column, self._name, self._extra = column, name, extra
        self._reverse_channels, self._formats = reverse_channels, formats
        if shape is None:
            shape = (*image_size(column, name, extra), 3)
        self.shape, self.dtype = (column.shape[0], *shape), np.dtype(dtype)
        mode = _MODES.get(((*shape, 1)[2], self.dtype.name)) if len(shape) in (2, 3) else None
        if mode is None or min(shape) < 1 or math.prod(shape) > MAX_ENTRIES:
            raise StorageError(
                f"{name} claims images of {self.dtype}{list(shape)}. An image has 1 to 4 channels "
                f"of uint8 or one of uint16 or float32, and at most {MAX_ENTRIES:,} values."
            )
        self._mode, self.remote = mode, column.remote

    def prefetch(self, rows: slice | Rows) -> None:
        """Start to fetch these images."""
        self._column.prefetch(rows)

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These images, and no others."""
        return self._decode_all(self._column.take(rows), rows)

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        """The bytes of each of these images that is a JPEG, without padding, and else True."""
        files = (bytes(data) for data in self._column.take(rows))
        return np.array([x.rstrip(b"\0") if x[:2] == b"\xff\xd8" else True for x in files], object)

    def files(self, rows: Rows, formats: tuple[str, ...]) -> list[bytes | None]:
        """Each image as it is stored, if any program would take it for this row. None is decoded.

        That needs one of these formats, the column's own mode and size, and no EXIF to turn it.
        """
        if self._reverse_channels:
            return [None] * len(rows)
        wanted = "F" if self.dtype.kind == "f" else self._mode, self.shape[2], self.shape[1]
        found: list[bytes | None] = []
        for row, data in zip(rows.tolist(), self._column.take(rows), strict=True):
            with open_image(data, f"Row {row:,} of {self._name}", self._extra, self._formats) as x:
                fits = x.format in formats and (x.mode, *x.size) == wanted and "exif" not in x.info
                padding = b"" if x.format == "TIFF" else b"\0"
            found.append(bytes(data).rstrip(padding) if fits else None)
        return found

    def _decode_all(self, encoded: NDArray[Any], rows: Rows) -> NDArray[Any]:
        pixels = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for frame, data, row in zip(pixels, encoded, rows.tolist(), strict=True):
            decoded = self._decode(data, f"Row {row:,} of {self._name}")
            if self.dtype.kind == "f":
                decoded = decoded.view("<f4")
            decoded = decoded.reshape(frame.shape)
            frame[...] = decoded[..., ::-1] if self._reverse_channels else decoded
        return pixels

    def _decode(self, data: Any, where: str) -> NDArray[Any]:
        with open_image(data, where, self._extra, self._formats) as image:
            is_floats = image.mode == "F" and self.dtype.kind == "f"
            fits = is_floats or image.mode in (self._mode, *_WIDENS_TO.get(self._mode, ()))
            if (image.height, image.width) != self.shape[1:3] or not fits:
                raise StorageError(
                    f"{where} is an image of {image.height} by {image.width} in {image.mode}, but "
                    f"its column has the shape {self.shape[1:]}."
                )
            try:
                is_ready = image.mode in (self._mode, "I", "F")
                pixels = np.asarray(image if is_ready else image.convert(self._mode))
            except (OSError, SyntaxError, ValueError) as error:
                raise StorageError(f"{where} is a damaged image: {error}.") from error
            if image.mode == "I" and (pixels != pixels.astype(np.uint16)).any():
                raise StorageError(f"{where} has values that do not fit 16 bits.")
            return pixels


def image_size(column: Column, name: str, extra: str) -> tuple[int, int]:
    """The height and width in the header of a column's first image. Nothing is decoded."""
    if not column.shape[0]:
        raise StorageError(f"{name} has no image from which to tell their size.")
    with open_image(column.take(slice(0, 1))[0], f"Row 0 of {name}", extra) as image:
        return image.height, image.width


def open_image(data: Any, where: str, extra: str, formats: tuple[str, ...] = _USUAL_FORMATS) -> Any:
    """An image of which only the header has been read."""
    pillow = require("PIL.Image", extra)
    if not isinstance(data, (bytes, memoryview, np.ndarray)) or not len(data):
        raise StorageError(f"{where} holds no image. File names are never followed.")
    try:
        file = io.BytesIO(data.tobytes() if isinstance(data, np.ndarray) else data)
        return pillow.open(file, formats=formats)
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        kinds = " or ".join(formats)
        raise StorageError(f"{where} is not a {kinds} image of a usable size.") from error


def encode_image(pixels: NDArray[Any], extra: str, *, jpeg: bool = False) -> bytes:
    """An [H, W, C] image as JPEG, or exactly: bytes as PNG, and uint16 or float32 as TIFF."""
    image = require("PIL.Image", extra).fromarray(
        np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    )
    file = io.BytesIO()
    if jpeg:
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
    elif pixels.dtype == np.uint8:
        image.save(file, "PNG", compress_level=3)
    else:
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()
