"""From a table to runs: the rules for what a file leaves out, the same for every format."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Chunk, Finding, Places, later, locate, missing_finals
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, offsets_of, ranges, take_rows
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.equality import equal_values
from garage_batches.core.nest import Nest, leaves
from garage_batches.core.schema import schema, trusted
from garage_batches.core.step_type import FIRST, MID, TERMINAL, TIMEOUT
from garage_batches.formats.table import COMPLETE, UNKNOWN

RUN_FIELDS = frozenset(f.argument for f in schema(TrajectoryBatch) if f.axis == "run")


@attrs.define
class Draft:
    """Episodes in memory, on their way to a batch. `steps` and `runs` hold the fields by axis."""

    steps: dict[str, Nest]
    runs: dict[str, Nest]
    lengths: NDArray[np.int64]
    endings: NDArray[Any]
    origins: Places

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The first step of each run, then the number of steps."""
        return offsets_of(self.lengths)

    def found(self, kind: str, message: str, runs: Any, severity: Any = "warning") -> list[Finding]:
        """A finding at the last steps of the runs in a mask, unless there are none."""
        places = later(self.origins[runs], np.maximum(self.lengths[runs] - 1, 0))
        return [Finding(severity, kind, message, places)] if len(places) else []

    def select(self, runs: Rows) -> None:
        """Keep these runs' entries. The steps are left alone."""
        self.runs = dict(take_rows(self.runs, runs))
        self.lengths, self.endings = self.lengths[runs], self.endings[runs]
        self.origins = self.origins[runs]


def apply_rules(runs: Draft, env_spec: EnvSpec) -> Iterator[Finding | Chunk]:
    """Report what the rules change, then give the runs that are left, their values unchecked."""
    yield from _drop_empty(runs, "An episode has no steps, and is left out.")
    yield from _settle_endings(runs, env_spec.max_episode_length)
    if "next_observations" in runs.steps:
        yield from _cut_at_jumps(runs)
    if supplied := "last_observations" not in runs.runs:
        yield from _supply_finals(runs)
        yield from _drop_empty(runs, "A run of one row holds no whole step, and is left out.")
    fields = runs.steps | runs.runs | {"lengths": runs.lengths, "step_types": _step_types(runs)}
    named = {field.name: fields.get(field.argument, {}) for field in schema(TrajectoryBatch)}
    chunk = Chunk(trusted(TrajectoryBatch, env_spec, named), runs.origins)
    yield from missing_finals(chunk) if supplied else ()
    yield chunk


def _drop_empty(runs: Draft, message: str) -> Iterator[Finding]:
    if not runs.lengths.all():
        yield from runs.found("empty-episode", message, runs.lengths == 0)
        runs.select(np.flatnonzero(runs.lengths))


def _settle_endings(runs: Draft, limit: int | None) -> Iterator[Finding]:
    stored = runs.endings
    message = "An episode's last row has no end flag, so the run is cut."
    yield from runs.found("unflagged-tail", message, stored == MID, "note")
    unsure = "The file does not say why an episode ended."
    if limit:
        message = f"{unsure} It times out if it has {limit:,} rows or more, and else terminates."
        yield from runs.found("unknown-ending", message, stored >= COMPLETE)
        guess = np.where(runs.lengths >= limit, TIMEOUT, TERMINAL)
    else:
        for ending, outcome in ((COMPLETE, "terminated"), (UNKNOWN, "cut")):
            message = f"{unsure} It is taken as {outcome}; max_episode_length would settle it."
            yield from runs.found("unknown-ending", message, stored == ending)
        guess = np.where(stored == COMPLETE, TERMINAL, MID)
    runs.endings = np.where(stored >= COMPLETE, guess, stored)


def _cut_at_jumps(runs: Draft) -> Iterator[Finding]:
    """Take the final observations from the next ones, and start a run wherever the two part."""
    following, offsets = runs.steps.pop("next_observations"), runs.offsets
    jumps = np.zeros(offsets[-1], bool)
    for (_, x), (_, y) in zip(leaves(runs.steps["observations"]), leaves(following), strict=True):
        if x.dtype.kind == y.dtype.kind == "f":  # a file may keep the two at different precisions
            dtype = min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
            x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
        if not (same := equal_values(x[1:], y[:-1])).all():
            jumps[:-1] |= ~same.reshape(len(same), -1).all(1)
    jumps[offsets[1:] - 1] = False
    if len(rows := np.flatnonzero(jumps)):
        message = "A row has no end flag, but its next observation is not that of the next row."
        places = locate(runs.origins, offsets, rows)
        yield Finding("warning", "unflagged-break", f"{message} The run is cut there.", places)
        bounds = np.union1d(offsets, rows + 1)
        origins = locate(runs.origins, offsets, bounds[:-1])
        runs.select(np.searchsorted(offsets, bounds[:-1], "right") - 1)
        runs.lengths, runs.origins = np.diff(bounds), origins
        runs.endings[jumps[bounds[1:] - 1]] = MID
        runs.runs["from_reset"] &= origins[:, 2] == 0
    runs.runs["last_observations"] = take_rows(following, runs.offsets[1:] - 1)


def _supply_finals(runs: Draft) -> Iterator[Finding]:
    offsets, terminated = runs.offsets, runs.endings == TERMINAL
    message = (
        "The final observation of a run that did not terminate was not recorded. Its last row is "
        "dropped, and that row's observation becomes the final one."
    )
    yield from runs.found("missing-final-observation", message, ~terminated)
    runs.runs["last_observations"] = take_rows(runs.steps["observations"], offsets[1:] - 1)
    infos = runs.runs.get("episode_infos", {})
    runs.runs["episode_infos"] = infos | {"last_observation_missing": terminated}
    if not terminated.all():
        runs.lengths = runs.lengths - ~terminated
        runs.steps = dict(take_rows(runs.steps, ranges(offsets[:-1], offsets[:-1] + runs.lengths)))


def _step_types(runs: Draft) -> NDArray[np.int8]:
    """Stored step types only refine the flags: a MID start, or a cut that had to be a time-out."""
    offsets, endings, first = runs.offsets, runs.endings, runs.runs["from_reset"]
    starts, lasts = offsets[:-1], offsets[1:] - 1
    if (stored := runs.steps.get("step_types")) is not None:
        first = (stored[starts] == FIRST) | (first & (stored[starts] >= TERMINAL))
        endings = np.where((endings == TIMEOUT) & (stored[lasts] < TERMINAL), MID, endings)
    step_types = np.full(offsets[-1], MID, np.int8)
    step_types[starts[first]] = FIRST
    step_types[lasts[endings != MID]] = endings[endings != MID]
    return step_types
