"""The images that Minari stores as JPEG."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import StorageError, require
from garage_batches.core.spaces import Leaf


class Jpegs:
    """A column of JPEG images, decoded as it is read."""

    def __init__(self, column: Any, leaf: Leaf) -> None:
        self._column = column
        self.shape, self.dtype = (column.shape[0], *leaf.shape), leaf.dtype

    @staticmethod
    def hold(column: Any, leaf: Leaf) -> bool:
        """Whether a column has the bytes of images in place of their pixels."""
        image = leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3) and min(leaf.shape[:2]) >= 32
        if column.dtype.kind == "O":  # bytes, or arrays of differing lengths
            return image and len(column.shape) == 1
        return image and len(column.shape) == 2 and column.shape[1] != leaf.low.size

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        pillow = require("PIL.Image", "minari")
        encoded = self._column[rows]
        pixels = np.empty((len(encoded), *self.shape[1:]), self.dtype)
        for row, data in enumerate(encoded):
            with pillow.open(io.BytesIO(memoryview(data)), formats=["JPEG"]) as image:
                if (image.height, image.width) != self.shape[1:3]:
                    raise StorageError(f"An image has the size {image.size}, unlike its space.")
                pixels[row] = np.asarray(image).reshape(self.shape[1:])
        return pixels
