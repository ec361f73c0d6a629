"""A ring's arrays as the columns of a table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from garage_batches.core.arrays import (
    Array,
    Rows,
    numpy_dtype,
    take,
    to_device,
)
from garage_batches.core.columns import Column, as_rows
from garage_batches.core.errors import StorageError
from garage_batches.core.spaces import Leaf
from garage_batches.store.codecs import Codec


class RingColumn(Column):
    """A `Column` whose rows lie at the positions in an array that `find` gives."""

    def __init__(self, array: Array, find: Callable[[Rows], Rows], device: Any) -> None:
        self.shape, self.dtype = tuple(array.shape), numpy_dtype(array.dtype)
        self._array, self._find, self._device = array, find, device

    def take(self, rows: slice | Rows, /) -> Array:
        """These rows, in a new array."""
        return self._read(self._find(as_rows(rows)))

    def _read(self, slots: Rows) -> Array:
        x = take(self._array, slots)
        return x if self._device is None else to_device(x, self._device)


class FrameColumn(RingColumn):
    """One over a codec's records."""

    encoded = True

    def __init__(
        self, records: Array, find: Callable[[Rows], Rows], codec: Codec, leaf: Leaf
    ) -> None:
        super().__init__(records, find, None)
        self.shape, self.dtype = (len(records), *leaf.shape), leaf.dtype
        self._codec = codec

    def _read(self, slots: Rows) -> Array:
        frames = np.empty((slots.size, *self.shape[1:]), self.dtype)
        wanted = slots.ravel().tolist()
        places = dict(zip(wanted, range(len(wanted)), strict=True))  # where each frame is decoded
        records = self._array[list(places)].tolist()
        try:
            self._codec.decode_into(records, [0] * len(records), frames, places.values())
        except ValueError as error:
            raise StorageError(f"A frame that was loaded into the buffer {error}.") from None
        for position, slot in enumerate(wanted):
            if places[slot] != position:
                frames[position] = frames[places[slot]]
        return frames.reshape(slots.shape + self.shape[1:])
