"""Entries of continuous actions that never move, or that an observation gives away."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.cameras import is_picture
from garage_batches.audit.findings import Finding
from garage_batches.audit.values import recorded_leaves
from garage_batches.batches.runs import RunBatch
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import EMPTY

# What holds for fewer steps than this, or over fewer changes of an action, may be chance.
_EVIDENCE = 10
# An action and an observation with more pairs of entries than this are not compared.
_MAX_PAIRS = 1 << 18
# Most entries are told apart by so many rows, and only the rest are read in full.
_SAMPLE = 8


class _Copies(NamedTuple):
    """[A, O] whether two entries are equal in every row, and [A] the changes of those that are."""

    equal: NDArray[np.bool_]
    changes: NDArray[np.int64]


@attrs.frozen(eq=False)
class ActionEntries:
    """What holds in every step so far. It takes the same memory however many there were.

    Attributes:
        steps: Their number.
        constants: For each float action, the value of each entry that never moved, and else NaN.
        copies: By the paths of a float action and of a float observation.
    """

    steps: int = 0
    constants: Mapping[KeyPath, NDArray[Any]] = EMPTY
    copies: Mapping[tuple[KeyPath, KeyPath], _Copies] = EMPTY

    @classmethod
    def of(cls, batch: RunBatch[Any, Any, Any]) -> Self:
        """Those of a batch of numpy arrays."""
        if not batch.num_steps:
            return cls()
        floats = [
            (field.name, path, leaf, x)
            for field, path, leaf, x in recorded_leaves(batch._table)
            if leaf.kind == "Box" and leaf.dtype.kind == "f" and x.size and not is_picture(leaf)
        ]
        seen = {path: _flat(x) for name, path, _, x in floats if name == "observations"}
        constants, copies = {}, {}
        for _, path, leaf, x in (found for found in floats if found[0] == "actions"):
            # An entry whose bounds are equal is meant to stay.
            free = leaf.low != leaf.high
            constants[path] = np.where(free, _constants(_flat(x)).reshape(leaf.shape), np.nan)
            for at, y in seen.items():
                if leaf.low.size * y.shape[1] <= _MAX_PAIRS:
                    copies[path, at] = _copies(_flat(x), y, batch._table.index.firsts)
        return cls(batch.num_steps, constants, copies)

    def then(self, other: Self) -> Self:
        """What holds in the steps of both."""
        if not (self.steps and other.steps):
            return self if self.steps else other
        constants = {
            path: np.where(x == other.constants[path], x, np.nan)
            for path, x in self.constants.items()
        }
        copies = {
            paths: _Copies(equal & other.copies[paths].equal, changes + other.copies[paths].changes)
            for paths, (equal, changes) in self.copies.items()
        }
        return type(self)(self.steps + other.steps, constants, copies)

    def findings(self) -> Iterator[Finding]:
        """They are about the data set as a whole, and so have no places."""
        for path, x in self.constants.items():
            if self.steps >= _EVIDENCE and len(entries := np.flatnonzero(x == x)):
                values = _listed([f"{value + 0:.6g}" for value in x.ravel()[entries]])
                message = (
                    f"{_named('actions', path, entries, x.size)} never moves: it is {values} in "
                    f"all {self.steps:,} steps."
                )
                yield Finding("warning", "constant-action", message, field="actions", path=path)
        for (path, at), (equal, changes) in self.copies.items():
            acted, seen = map(np.unique, np.nonzero(equal & (changes >= _EVIDENCE)[:, None]))
            if len(acted):
                action = _named("actions", path, acted, len(equal))
                message = (
                    f"{_named('observations', at, seen, equal.shape[1])} is in every row a copy "
                    f"of that row's {action}. A policy would learn to read its action there."
                )
                kind = "action-in-observation"
                yield Finding("warning", kind, message, field="observations", path=at, case=action)


def _flat(x: NDArray[Any]) -> NDArray[Any]:
    return x.reshape(len(x), -1)


def _sample(x: NDArray[Any]) -> NDArray[Any]:
    return x[:: 1 + len(x) // _SAMPLE]


def _constants(x: NDArray[Any]) -> NDArray[np.float64]:
    constants = np.full(x.shape[1], np.nan)
    for entry in np.flatnonzero((_sample(x) == x[0]).all(0)):
        if (x[:, entry] == x[0, entry]).all():
            constants[entry] = x[0, entry]
    return constants


def _copies(actions: NDArray[Any], seen: NDArray[Any], firsts: NDArray[np.int64]) -> _Copies:
    """Only changes within a run count. Without them, the last action would equal this one."""
    equal = _same(_sample(actions)[:, :, None], _sample(seen)[:, None])
    changes = np.zeros(len(equal), np.int64)
    for entry in np.flatnonzero(equal.any(1)):
        column, others = actions[:, entry], np.flatnonzero(equal[entry])
        equal[entry, others] = _same(column[:, None], seen[:, others])
        changed = column[1:] != column[:-1]
        changes[entry] = changed.sum() - changed[firsts[1:] - 1].sum()
    return _Copies(equal, changes)


def _same(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether every row is equal in single precision, since a file may keep the copy at another."""
    with np.errstate(over="ignore"):
        return np.asarray((a.astype(np.float32) == b.astype(np.float32)).all(0))


def _named(field: str, path: KeyPath, entries: NDArray[Any], size: int) -> str:
    """`actions`, or `actions (entries 0, 3 to 6)` if that is not all of them."""
    if len(entries) == size:
        return place(field, path)
    groups = np.split(entries, np.flatnonzero(np.diff(entries) > 1) + 1)
    spans = [f"{g[0]} to {g[-1]}" if len(g) > 1 else str(g[0]) for g in groups]
    return f"{place(field, path)} ({'entries' if len(entries) > 1 else 'entry'} {_listed(spans)})"


def _listed(words: list[str]) -> str:
    words = list(dict.fromkeys(words))
    return ", ".join(words[:8]) + " and others" * (len(words) > 8)
