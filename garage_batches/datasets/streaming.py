"""A table over a data set that may be larger than memory, for a writer's one pass."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Places
from garage_batches.audit.values import invalid_values
from garage_batches.batches.open_table import OpenTable, spans_of
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import Column, is_encoded, origin, stored_forms
from garage_batches.core.errors import KeyPath, StorageError
from garage_batches.core.images import is_image
from garage_batches.core.nest import leaves, map_with_paths, member
from garage_batches.core.table import Table
from garage_batches.datasets.loading import Piece, valid_images
from garage_batches.datasets.reading import OnInvalid, Reader, skippable
from garage_batches.store.metadata import metadata_of_runs
from garage_batches.tables.errors import check_interrupt
from garage_batches.tables.export import CHUNK_BYTES

WHOLE_BYTES = 1 << 25
"""A data set whose pieces take no more than this is held whole, and so is read only once."""

_OBSERVATIONS = ("observations", "last_observations")


class Streamed(OpenTable):
    """The runs of a reader that its owner will close. Only one piece of them is held at a time.

    A first pass checks them, and keeps their index and their layout. It reads no image, unless the
    values must decide what to skip. The columns then read on through a second pass, in a single
    thread. That loads raw images with their piece, so that a compressed stream never has to go
    back, and loads and checks those that could be invalid.

    With `chosen`, a mask of the stored episodes, the others are left out and may be invalid.

    Attributes:
        episodes: The stored episode of each run.
    """

    path: Path

    def __init__(
        self, reader: Reader, on_invalid: OnInvalid, chosen: NDArray[np.bool_] | None = None
    ) -> None:
        self._reader, is_valid = reader, valid_images(reader.env_spec)
        self._unread = lambda x: is_valid(x) and is_encoded(x)
        self._strict = on_invalid == "raise"
        self._chosen = None if chosen is None or chosen.all() else chosen
        self._sizes: list[tuple[int, int]] = []
        self._pieces: list[Table] = []
        self._unchecked: dict[int, set[KeyPath]] = {}
        self._held: dict[int, Piece] = {}
        self._pass: Iterator[Piece] = iter(())
        # Skipping must also find the nulls of images, which only those that are not encoded have.
        unread, size = is_image if self._strict else self._unread, 0
        policy = on_invalid if self._chosen is None else "skip"
        for piece in reader.checked(policy, unread, split_as=self._unread):
            self._refuse_errors()
            number, seen = len(self._pieces), leaves(piece.table.steps["observations"])
            if paths := {path for path, x in seen if isinstance(x, Column) and not is_valid(x)}:
                self._unchecked[number] = paths
            self._held[number] = piece
            self._sizes.append(_sizes(piece))
            self._pieces.append(self._reread(piece).select(self._kept(piece.origins)))
            if (size := size + piece.size) > WHOLE_BYTES or self._unchecked:
                self._held.clear()
            del piece, seen  # before the next is read
        self._refuse_errors()
        self._table, kept = reader.join(self._pieces), self._kept(reader.origins)
        self.path, self.env_spec, self.metadata = reader.path, reader.env_spec, reader.metadata
        self.episodes: Rows = reader.origins[kept, 0]
        if self._chosen is not None:
            self.metadata = metadata_of_runs(reader.metadata, len(reader.origins), kept)

    def table(self) -> Table:
        """The runs."""
        return self._table

    def spans(self, unread: Collection[KeyPath] = ()) -> Iterator[slice]:
        """None reaches into two pieces."""
        start = 0
        for table in self._pieces:
            for span in spans_of(table, CHUNK_BYTES) if len(table.index) else ():
                check_interrupt()
                yield slice(start + span.start, start + span.stop)
            start += len(table.index)

    def release(self) -> None:
        """Hold no piece until one is read again."""
        self._held, self._pass = {}, iter(())

    def _kept(self, origins: Places) -> slice | NDArray[np.bool_]:
        return slice(None) if self._chosen is None else self._chosen[origins[:, 0]]

    def _refuse_errors(self) -> None:
        """All but those that are known to lie only in episodes that are left out."""
        for finding in self._reader.findings if self._strict else ():
            if finding.severity == "error":
                places = finding.places[self._kept(finding.places)]
                if len(places) or not 0 < finding.count == len(finding.places):
                    count = finding.count - len(finding.places) + len(places)
                    raise skippable(attrs.evolve(finding, places=places, count=count))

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
        piece = self._held[number]
        if paths := self._unchecked.pop(number, None):
            found = invalid_values(piece.table, piece.origins)
            images = (x for x in found if x.path in paths and x.field in _OBSERVATIONS)
            self._reader.findings.add(*images)
            self._refuse_errors()
        return piece


class InTurn(OpenTable):
    """A view with a run for each run of some streams, which is read in an order that suits them.

    `tell` is called with the number of runs that are done.
    """

    def __init__(
        self, view: OpenTable, streams: Sequence[Streamed], tell: Callable[[int], object]
    ) -> None:
        self._view, self._streams, self._tell = view, streams, tell
        self.path, self.env_spec, self.metadata = view.path, view.env_spec, view.metadata

    def table(self) -> Table:
        """The runs."""
        return self._view.table()

    def spans(self, unread: Collection[KeyPath] = ()) -> Iterator[slice]:
        """Those of the streams, split again where the view has made them large."""
        done = 0
        for stream in self._streams:
            for span in stream.spans():
                runs = self.table().select(slice(done, done + span.stop - span.start))
                for part in spans_of(runs, CHUNK_BYTES):
                    yield slice(done + part.start, done + part.stop)
                    self._tell(done + part.stop)
                done += len(runs.index)
            stream.release()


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
