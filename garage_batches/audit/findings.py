"""What is odd about a data set, and where."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from garage_batches.core.errors import KeyPath, place
from garage_batches.core.messages import Message, Option, sentences

MAX_PLACES = 10_000
"""A finding counts all its places, but lists at most this many."""

Places = NDArray[np.int64]
"""[K, 3]: the episode, the row counted through the whole file, and the step in the episode."""

NOWHERE: Places = np.zeros((0, 3), np.int64)

Severity = Literal["error", "warning", "note"]


class Remedy(NamedTuple):
    """Advice to use an option of `read`. In `text`, braces stand for the option and its value."""

    text: str
    option: str
    value: str | None = None

    def as_argument(self) -> str:
        """The advice for a caller of `read`."""
        before, _, after = self.text.partition("{}")
        return Message(before, Option(self.option, self.value), after)


@attrs.frozen(eq=False)
class Finding:
    """One kind of oddity in one field, with the places where it occurs.

    Attributes:
        severity: `read` refuses an error, warns of a warning and passes over a note.
        kind: A short name that programs can match.
        message: What was found. Any sizes in it are those at the first place.
        places: The first `MAX_PLACES` places. There are none if the file as a whole is meant.
        field: The batch field or the file's key, if a single one is meant.
        path: The keys that lead to the array inside that field.
        count: The number of places, listed or not.
        case: Tells apart the findings of one kind that had different outcomes.
        remedy: What would mend it.
    """

    severity: Severity
    kind: str
    message: str
    places: Places = NOWHERE
    field: str | None = None
    path: KeyPath = ()
    count: int = attrs.Factory(lambda self: len(self.places), takes_self=True)
    case: str = attrs.field(default="", kw_only=True)
    remedy: Remedy | None = attrs.field(default=None, kw_only=True)

    @property
    def key(self) -> tuple[object, ...]:
        """What two findings share if they are one finding at different places."""
        return self.kind, self.field, self.path, self.case, self.severity

    def __str__(self) -> str:
        return self.describe(5)

    def describe(self, most: int) -> str:
        """The message, at most so many of the places, and the remedy."""
        text = self.message
        if shown := [f"episode {e} step {s} (row {r})" for e, r, s in self.places[:most].tolist()]:
            more = " and others" * (self.count > len(shown))
            total = f": {self.count:,} in all" * (self.count > 1)
            text = sentences(text, f"At {', '.join(shown)}{more}{total}.")
        return sentences(text, self.remedy.as_argument()) if self.remedy else text

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        names = ("episode", "row", "step")
        return {
            "severity": self.severity,
            "kind": self.kind,
            "field": self.field and place(self.field, self.path),
            "message": self.describe(0),
            "count": self.count,
            "places": [dict(zip(names, at, strict=True)) for at in self.places.tolist()],
        }


class Findings:
    """Findings, of which those with the same `key` become one."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.by_key: dict[tuple[object, ...], Finding] = {}
        self.add(*findings)

    def add(self, *findings: Finding) -> None:
        """Record findings whose places come after those recorded so far."""
        for finding in findings:
            old = self.by_key.get(finding.key)
            places = old.places if old else NOWHERE
            if len(places) < MAX_PLACES:
                places = np.concatenate([places, finding.places[: MAX_PLACES - len(places)]])
            count = finding.count + (old.count if old else 0)
            self.by_key[finding.key] = attrs.evolve(old or finding, places=places, count=count)

    def __iter__(self) -> Iterator[Finding]:
        order = ["error", "warning", "note"]
        return iter(sorted(self.by_key.values(), key=lambda f: order.index(f.severity)))


def locate(origins: Places, offsets: NDArray[np.int64], rows: NDArray[np.int64]) -> Places:
    """The places of `rows`, where runs begin at the rows `offsets` and the places `origins`."""
    runs = np.searchsorted(offsets[:-1], rows, "right") - 1
    return later(origins[runs], rows - offsets[runs])


def later(places: Places, steps: ArrayLike) -> Places:
    """The places that lie so many steps further on in the same episodes."""
    return places + np.multiply.outer(steps, (0, 1, 1)).astype(np.int64)


def origins_of(offsets: NDArray[np.int64]) -> Places:
    """The places at which episodes begin, if they lie end to end from these rows."""
    runs = np.arange(len(offsets) - 1, dtype=np.int64)
    return np.stack([runs, offsets[:-1], 0 * runs], 1)
