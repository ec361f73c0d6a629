"""A table over a data set that may be larger than memory, for a writer's one pass."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.open_table import OpenTable, spans_of
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import Column, is_encoded, origin, stored_forms
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.nest import leaves, map_with_paths, member
from garage_batches.core.table import Table
from garage_batches.datasets.loading import Piece, valid_images
from garage_batches.datasets.reading import OnInvalid, Reader
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.export import CHUNK_BYTES

WHOLE_BYTES = 1 << 25
"""A data set whose pieces take no more than this is held whole, and so is read only once."""


class Streamed(OpenTable):
    """The runs of a reader that its owner will close. Only one piece of them is held at a time.

    A first pass checks them, and keeps their index and their layout. It leaves unread the images
    that cannot be invalid. The columns then read on through a second pass, in a single thread.
    That loads raw images with their piece, so that a compressed stream never has to go back.
    """

    path: Path

    def __init__(self, reader: Reader, on_invalid: OnInvalid) -> None:
        self._reader, is_valid = reader, valid_images(reader.env_spec)
        self._unread = lambda x: is_valid(x) and is_encoded(x)
        # Skipping must also find the nulls of images, which only those that are not encoded have.
        unchecked = is_valid if on_invalid == "raise" else self._unread
        self._sizes: list[tuple[int, int]] = []
        self._pieces: list[tuple[Table, Rows]] = []
        self._held: dict[int, Piece] = {}
        self._pass: Iterator[Piece] = iter(())
        size = 0
        for piece in reader.checked(on_invalid, unchecked, split_as=self._unread):
            self._held[len(self._pieces)] = piece
            self._sizes.append(_sizes(piece))
            self._pieces.append((self._reread(piece), piece.origins[:, 0].copy()))
            if (size := size + piece.size) > WHOLE_BYTES:
                self._held.clear()
            del piece  # before the next is read
        self._table = reader.join([table for table, _ in self._pieces])
        self.path, self.env_spec, self.metadata = reader.path, reader.env_spec, reader.metadata

    def table(self) -> Table:
        """The runs."""
        return self._table

    def spans(self) -> Iterator[slice]:
        """None reaches into two pieces."""
        start = 0
        for table, episodes in self._pieces:
            for span in spans_of(table, CHUNK_BYTES) if len(episodes) else ():
                check_interrupt()
                yield slice(start + span.start, start + span.stop)
                self._reader.on_progress(episodes.item(span.stop - 1) + 1)
            start += len(episodes)

    def _reread(self, piece: Piece) -> Table:
        """The next piece's table, with columns that hold nothing."""
        find = functools.partial(self._piece, len(self._pieces))
        column = functools.partial(_Reread, find)
        table = piece.unloaded()
        steps, runs = (map_with_paths(column, dict(x)) for x in (table.steps, table.runs))
        return attrs.evolve(table, steps=steps, runs=runs)

    def _piece(self, number: int) -> Piece:
        """The piece with this number. Going back starts the pass again."""
        if number in self._held:
            return self._held[number]
        current = next(iter(self._held), number + 1)
        if current > number:
            current, self._pass = -1, self._reader.pieces_again(self._unread)
        for following in range(current + 1, number + 1):
            self._held.clear()
            self._held[following] = next(self._pass)
            if _sizes(self._held[following]) != self._sizes[following]:
                raise StorageError(f"{self.path} has other episodes when it is read again.")
        return self._held[number]


def _sizes(piece: Piece) -> tuple[int, int]:
    """The rows of its step and run columns, which skipping leaves as they are."""
    columns = piece.table.steps["rewards"], piece.table.runs["last_observations"]
    steps, runs = (next(leaves(nest))[1].shape[0] for nest in columns)
    return steps, runs


class _Reread(Column):
    """The column at `path`, which is like `model`, of the piece that `find` gives."""

    any_order = True

    def __init__(self, find: Callable[[], Piece], path: KeyPath, model: Any) -> None:
        self.shape, self.dtype, self.encoded = model.shape, model.dtype, is_encoded(model)
        self._find, self._path = find, path

    def gather(self, rows: Rows) -> NDArray[Any]:
        return take(self._column(), rows)  # type: ignore[no-any-return]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return take(self._column(), slice(start, stop))  # type: ignore[no-any-return]

    def stored_forms(self, rows: Rows) -> NDArray[np.object_]:
        return stored_forms(self._find().in_file.get(self._path, self._column()), rows)

    def origin(self, rows: Rows) -> tuple[Any, Rows]:
        return origin(self._column(), rows)

    def _column(self) -> Any:
        return member(self._find().columns, self._path)
