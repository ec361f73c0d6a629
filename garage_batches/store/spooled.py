"""The frames of a run that is being recorded, which are encoded as they come."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import Rows
from garage_batches.core.columns import Column
from garage_batches.core.layout import RowType
from garage_batches.files.spool import Spool
from garage_batches.store.codecs import Codec


class SpooledFrames(Column):
    """A sink, and then the column that stands in a `Part` for the array of its frames."""

    any_order = True

    def __init__(self, folder: Path | None, row_type: RowType, codec: Codec | None) -> None:
        self._spool, self._row_type, self._codec = Spool(folder), row_type, codec
        self.shape, self.dtype = (0, *row_type.shape), row_type.dtype

    def add(self, frame: NDArray[Any]) -> None:
        """Append a frame."""
        self._spool.add(self._codec.encode(frame) if self._codec else frame.tobytes())

    def close(self) -> None:
        """Count the frames."""
        self.shape = (*self._spool.shape, *self._row_type.shape)

    def column(self) -> Column:
        """Itself."""
        return self

    def records(self, first: int) -> Iterator[bytes]:
        """The frames as they were encoded, as the records from the number `first` on."""
        assert self._codec
        for row in range(len(self)):
            yield self._codec.record_of(self._spool.row(row)[:-4], first + row)

    def gather(self, rows: Rows) -> NDArray[Any]:
        """These frames."""
        x = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for frame, data in zip(x, self._spool.take(rows), strict=True):
            if self._codec:
                frame[...] = self._codec.decode(data, self._row_type)
            else:
                frame[...] = np.frombuffer(data, self.dtype).reshape(frame.shape)
        return x

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self.take(rows)
