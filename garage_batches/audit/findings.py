"""What is odd about a data set, and where."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from garage_batches.batches.runs import RunBatch
from garage_batches.core.errors import BatchError, KeyPath, place
from garage_batches.core.nest import in_order_of, leaves
from garage_batches.core.schema import Field, schema
from garage_batches.core.spaces import Leaf
from garage_batches.core.values import check_leaf, is_text

MAX_PLACES = 10_000
"""A finding counts all its places, but lists at most this many."""

Places = NDArray[np.int64]
"""[K, 3]: the episode, the row counted through the whole file, and the step in the episode."""

NOWHERE: Places = np.zeros((0, 3), np.int64)


@attrs.frozen(eq=False)
class Finding:
    """One kind of oddity in one field, with the places where it occurs.

    Attributes:
        severity: `read` refuses an error, warns of a warning and passes over a note.
        kind: A short name that programs can match.
        message: What was found. It is the same for every place.
        places: The first `MAX_PLACES` places. There are none if the file as a whole is meant.
        field: The batch field or the file's key, if a single one is meant.
        path: The keys that lead to the array inside that field.
        count: The number of places, listed or not.
    """

    severity: Literal["error", "warning", "note"]
    kind: str
    message: str
    places: Places = NOWHERE
    field: str | None = None
    path: KeyPath = ()
    count: int = attrs.Factory(lambda self: len(self.places), takes_self=True)

    def __str__(self) -> str:
        return self.describe(5)

    def describe(self, most: int) -> str:
        """The message, and at most so many of the places."""
        shown = [f"episode {e} step {s} (row {r})" for e, r, s in self.places[:most].tolist()]
        more = " and others" * (self.count > len(shown))
        total = f": {self.count:,} in all" * (self.count > 1)
        return self.message + (f" At {', '.join(shown)}{more}{total}." if shown else "")

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        names = ("episode", "row", "step")
        return {
            "severity": self.severity,
            "kind": self.kind,
            "field": self.field and place(self.field, self.path),
            "message": self.message,
            "count": self.count,
            "places": [dict(zip(names, at, strict=True)) for at in self.places.tolist()],
        }


class Findings:
    """Findings, of which those with the same message become one."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.by_message: dict[str, Finding] = {}
        self.add(*findings)

    def add(self, *findings: Finding) -> None:
        """Record findings whose places come after those recorded so far."""
        for finding in findings:
            old = self.by_message.get(finding.message)
            places = old.places if old else NOWHERE
            if len(places) < MAX_PLACES:
                places = np.concatenate([places, finding.places[: MAX_PLACES - len(places)]])
            count = finding.count + (old.count if old else 0)
            self.by_message[finding.message] = attrs.evolve(finding, places=places, count=count)

    def __iter__(self) -> Iterator[Finding]:
        order = ["error", "warning", "note"]
        return iter(sorted(self.by_message.values(), key=lambda f: order.index(f.severity)))


def locate(origins: Places, offsets: NDArray[np.int64], rows: NDArray[np.int64]) -> Places:
    """The places of `rows`, where runs begin at the rows `offsets` and the places `origins`."""
    runs = np.searchsorted(offsets[:-1], rows, "right") - 1
    return later(origins[runs], rows - offsets[runs])


def later(places: Places, steps: ArrayLike) -> Places:
    """The places that lie so many steps further on in the same episodes."""
    return places + np.multiply.outer(steps, (0, 1, 1)).astype(np.int64)


def origins_of(offsets: NDArray[np.int64], episode: int = 0, row: int = 0) -> Places:
    """Where runs that begin at `offsets` lie, if the first is `episode` and begins at `row`."""
    runs = np.arange(len(offsets) - 1, dtype=np.int64)
    return np.stack([episode + runs, row + offsets[:-1], 0 * runs], 1)


class Chunk(NamedTuple):
    """Whole runs of a data set, and where each begins in it.

    The batch's shapes, dtypes and step types are right, but its values may be unchecked.
    """

    batch: RunBatch[Any, Any, Any]
    origins: Places

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any]) -> Self:
        """A batch that is a data set of its own."""
        return cls(batch, origins_of(batch._offsets))

    def at_steps(self, rows: NDArray[np.int64]) -> Places:
        """The places of steps of the batch."""
        return locate(self.origins, self.batch._offsets, rows)

    def at_ends(self, runs: Any) -> Places:
        """The places of these runs' last steps."""
        return later(self.origins[runs], self.batch.lengths[runs].astype(np.int64) - 1)


OUT_OF_BOUNDS = "out-of-bounds"


def misfits(chunk: Chunk) -> Iterator[Finding]:
    """NaN, and values outside the spaces. The errors are what a constructor would refuse."""
    strict = chunk.batch.env_spec.strict_bounds
    for field, path, leaf, x in recorded_leaves(chunk):
        try:
            if check_leaf(leaf, x, field.name, path) is None:
                continue
        except BatchError:
            pass
        where = place(field.name, path)
        if leaf.kind == "Text":
            outside = np.array([not is_text(leaf, text) for text in x.tolist()])
        else:
            message = f"{where} holds NaN."
            yield from marked(chunk, field, x != x, Finding("error", "nan", message, path=path))
            outside = (x < leaf.low[None]) | (x > leaf.high[None])
        lenient = leaf.dtype.kind == "f" and not strict
        message = f"{where} has values outside its space, {leaf}."
        found = Finding("warning" if lenient else "error", OUT_OF_BOUNDS, message, path=path)
        yield from marked(chunk, field, outside, found)


def recorded_leaves(chunk: Chunk) -> Iterator[tuple[Field, KeyPath, Leaf, NDArray[Any]]]:
    """Each array of observations, actions and rewards, with its field, path and leaf spec."""
    batch = chunk.batch
    for field in schema(type(batch)):
        if field.holds in ("observation", "action") or field.name == "rewards":
            specs = field.specs(batch.env_spec)
            arrays = in_order_of(specs, getattr(batch, field.name))
            for (path, leaf), (_, x) in zip(leaves(specs), leaves(arrays), strict=True):
                yield field, path, leaf, x


def marked(chunk: Chunk, field: Field, mask: NDArray[np.bool_], like: Finding) -> Iterator[Finding]:
    """A finding at the rows of `field` in which `mask` is set anywhere, if there are any."""
    if mask.any():
        rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
        places = chunk.at_steps(rows) if field.axis == "step" else chunk.at_ends(rows)
        yield Finding(like.severity, like.kind, like.message, places, field.name, like.path)


def missing_finals(chunk: Chunk) -> Iterator[Finding]:
    """The runs whose final observation is only their last one repeated."""
    missing = chunk.batch.episode_infos_by_episode.get("last_observation_missing")
    if isinstance(missing, np.ndarray) and missing.dtype == bool and missing.ndim == 1:
        message = (
            "The final observation of a terminated episode was not recorded. Its last one is "
            "repeated, and episode_infos['last_observation_missing'] is set."
        )
        if missing.any():
            yield Finding("warning", "missing-final-observation", message, chunk.at_ends(missing))
