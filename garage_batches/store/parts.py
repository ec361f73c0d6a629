"""Parts of a shard: batches that are ready to be written, and which of them share a shard."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import EpisodeBatch
from garage_batches.core.casts import holds
from garage_batches.core.errors import KeyPath
from garage_batches.core.layout import RowType, ShapeFill, filled
from garage_batches.core.nest import EMPTY, Nest, leaves
from garage_batches.core.run_index import RunIndex
from garage_batches.core.schema import contents
from garage_batches.store.files import FileSet, files_for, files_for_all


class Part(NamedTuple):
    """A numpy batch that can be stored, the files that would hold it, and its rows on each axis.

    Codecs come later, so sizes are those before compression. `text_bytes` is about the size of the
    strings that no fixed width accounts for. `codecs` are for the observations, in a nest like
    theirs. `encoded` has, by field and keys, an object for each row: bytes, if it has them in
    its codec already. The batch may then have only zeros there.
    """

    batch: Any
    files: FileSet
    rows: dict[str, int]
    text_bytes: int = 0
    codecs: Nest = None
    encoded: Mapping[KeyPath, NDArray[np.object_]] = EMPTY

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Refuse a batch that cannot be stored. Episodes are stored as trajectories."""
        batch = batch.to_trajectories() if isinstance(batch, EpisodeBatch) else batch
        files, values = files_for(batch), contents(batch)
        # A space may have no arrays, so an axis may have none either.
        rows: dict[str, int] = {field.axis: 0 for field in files.fields}
        rows |= {f.axis: len(x) for f, _ in files.by_field() for _, x in leaves(values[f.name])}
        part = cls(batch, files, rows)
        if not any(file.stored.dtype.hasobject for _, file in files):
            return part
        pairs = zip(files, part.arrays(files), strict=True)
        texts = (x.flat for (_, file), x in pairs if file.stored.dtype.hasobject)
        return part._replace(text_bytes=sum(len(text) for x in texts for text in x if text))

    @property
    def size(self) -> int:
        """The bytes that it takes in its files, before compression."""
        return size_of_rows(self.files.row_bytes, self.rows) + self.text_bytes

    def select(self, start: int, stop: int) -> Self:
        """Some of its runs."""
        if stop - start == len(self.batch):
            return self
        first, last = self.batch._offsets[[start, stop]]
        rows = {"observations": slice(first, last), "last_observations": slice(start, stop)}
        encoded = {path: x[rows[str(path[0])]] for path, x in self.encoded.items()}
        return self.of(self.batch[start:stop])._replace(codecs=self.codecs, encoded=encoded)

    def arrays(self, files: FileSet) -> list[Any]:
        """Its rows for each of these files, or a bool to fill with where it lacks an info."""
        values = contents(self.batch)
        nests = tuple(filled(values[field.name], nest) for field, nest in files.by_field())
        return [x for _, x in leaves(nests)]


def size_of_rows(row_bytes: Mapping[str, int], rows: Mapping[str, int]) -> int:
    """The bytes in so many rows on each axis."""
    return sum(row_bytes[axis] * count for axis, count in rows.items())


def split(batch: Any, row_bytes: Mapping[str, int], limit: float) -> list[slice]:
    """Slices of a run batch, each of one run or at most `limit` bytes, in rows of these sizes."""
    sizes = batch.lengths.astype(np.int64) * row_bytes["step"] + row_bytes["run"]
    in_bytes = RunIndex.end_to_end(sizes, np.zeros(len(sizes), np.int8))
    return list(in_bytes.spans(int(min(limit, in_bytes.num_steps))))


def group(parts: Sequence[Part], limit: float) -> Iterator[list[Part]]:
    """Consecutive parts that can be one shard of at most `limit` bytes, with no value changed.

    A part that is larger than that is split between its runs.
    """
    alike = (list(same) for _, same in itertools.groupby(parts, lambda part: part.codecs))
    for members in (x for same in alike for x in _group_by_size(same, limit)):
        if (first := members[0]).size <= limit:
            yield from _group_exactly(members)
        else:
            row_bytes = dict(first.files.row_bytes)
            row_bytes["step"] += first.text_bytes // first.rows["step"]
            yield from (
                [first.select(x.start, x.stop)] for x in split(first.batch, row_bytes, limit)
            )


def files_of(parts: Sequence[Part]) -> FileSet:
    """The files that would hold all these parts."""
    return files_for_all(list(dict.fromkeys(x.files for x in parts)), parts[0].batch.env_spec)


def _group_exactly(parts: list[Part]) -> Iterator[list[Part]]:
    """A part whose values the joined dtypes would change stays with those of its own dtypes."""
    joined = files_of(parts)

    def files_that_hold(part: Part) -> FileSet:
        if part.files == joined:
            return joined
        pairs = zip(joined, part.arrays(joined), strict=True)
        fits = all(type(x) is bool or _fits(x, file.row_type) for (_, file), x in pairs)
        return joined if fits else part.files

    return (list(alike) for _, alike in itertools.groupby(parts, files_that_hold))


def _fits(x: Any, row_type: RowType) -> bool:
    return type(x) is not ShapeFill and x.shape[1:] == row_type.shape and holds(row_type.dtype, x)


def _group_by_size(parts: Sequence[Part], limit: float) -> Iterator[list[Part]]:
    """One wide info widens every row of its shard, so the size is that of the joined rows."""
    members: list[Part] = []
    text_bytes = 0
    files, seen, rows = parts[0].files, {parts[0].files}, collections.Counter[str]()
    for part in parts:
        if part.files not in seen:
            files = files_for_all([files, part.files], part.batch.env_spec)
            seen.add(part.files)
        rows.update(part.rows)
        text_bytes += part.text_bytes
        if members and size_of_rows(files.row_bytes, rows) + text_bytes > limit:
            yield members
            members, files, seen = [], part.files, {part.files}
            rows, text_bytes = collections.Counter(part.rows), part.text_bytes
        members.append(part)
    yield members
