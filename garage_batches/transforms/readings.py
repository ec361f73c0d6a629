"""The values of a field that a normalizer is fitted to, read a chunk at a time."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.time_steps import TimeStepBatch
from garage_batches.batches.window_edits import mask_of
from garage_batches.batches.windows import WindowBatch
from garage_batches.core.arrays import Array, to_host
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import Nest, leaves, member
from garage_batches.core.schema import contents
from garage_batches.core.table import runs_of
from garage_batches.transforms.statistics import chunks

# A sampler is asked for about this many values at a time, counting all its fields.
_BATCH = 1 << 22


class Numbered:
    """A sampler, as far as a normalizer knows it: it has a length, and a slice gives a batch."""

    __slots__ = ()


class Stored:
    """A field of a batch or a `Dataset`, at every step.

    Attributes:
        specs: The leaves of its space.
        paths: Those that can be read.
    """

    def __init__(self, source: Any, field: str) -> None:
        if isinstance(source, TimeStepBatch):
            env_spec, self._columns, self._index = source.env_spec, getattr(source, field), None
        else:
            table = runs_of(source, "Normalizer.fit()")._table
            env_spec, self._columns, self._index = table.env_spec, table.steps[field], table.index
        self.steps = len(source) if self._index is None else self._index.num_steps
        if not self.steps:
            raise ValueError("The batch is empty, so there is nothing to fit a Normalizer to.")
        self.specs: Nest = getattr(env_spec, f"_{field[:-1]}_leaves")
        self.paths = [path for path, _ in leaves(self.specs)]

    def read(self, paths: Sequence[KeyPath]) -> Iterator[tuple[KeyPath, Array]]:
        """One pass over these leaves. The chunks of each come in order."""
        for path in paths:
            yield from ((path, x) for x in chunks(member(self._columns, path), self._index))


class Sampled:
    """As `Stored`, for the valid slots of each of a sampler's items."""

    def __init__(self, sampler: Any, field: str) -> None:
        self._sampler, self._field, self.steps = sampler, field, len(sampler)
        if not self.steps:
            raise ValueError(
                "The sampler has no items, so there is nothing to fit a Normalizer to."
            )
        first = contents(batch := sampler[:1])
        if first[field] is None:
            raise ValueError(f"The sampler's windows have no {field}. Name them in its offsets.")
        size = sum(math.prod(x.shape) for _, x in leaves(first) if x is not None)
        self._size = max(1, _BATCH // size)
        self.specs: Nest = getattr(batch.env_spec, f"_{field[:-1]}_leaves")
        self.paths = [path for path, _ in leaves(first[field])]
        self._checksums: dict[KeyPath, int] = {}

    def read(self, paths: Sequence[KeyPath]) -> Iterator[tuple[KeyPath, Array]]:
        """One pass over the items, each of which is gathered once for all these leaves."""
        checksums = dict.fromkeys(paths, 0)
        for start in range(0, self.steps if paths else 0, self._size):
            batch = self._sampler[start : start + self._size]
            for path in paths:
                for x in chunks(_valid_rows(batch, self._field, path), None):
                    checksums[path] = zlib.crc32(to_host(x).tobytes(), checksums[path])
                    yield path, x
        for path, checksum in checksums.items():
            if self._checksums.setdefault(path, checksum) != checksum:
                raise ValueError(
                    f"Quantiles take several passes, but the sampler's {place(self._field, path)} "
                    "changed between two. Fit before a random map, and while no steps are added."
                )


def _valid_rows(batch: Any, field: str, path: KeyPath) -> Array:
    x = member(getattr(batch, field), path)
    if isinstance(batch, WindowBatch):
        return x[mask_of(batch.valids[field], path)]
    return x[:, : batch.shape[1]][batch.valids] if isinstance(batch, SegmentBatch) else x
