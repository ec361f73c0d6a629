"""The rules for what a file leaves out or says twice, the same for every format.

They edit a table's run index and add run columns. The step columns stay as they are, so a row that
is dropped is only one that no run covers. Each rule reports what it changes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Places, Remedy, Severity, later, locate
from garage_batches.audit.values import noted_finals, repeated_finals
from garage_batches.core.arrays import Rows, take
from garage_batches.core.equality import equal_values
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.nest import Nest, leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending
from garage_batches.core.schema import Field
from garage_batches.core.step_type import FIRST, MID, TERMINAL
from garage_batches.core.table import Table, missing_finals
from garage_batches.formats.columns import NO_ROWS, Selection, block_rows, is_image
from garage_batches.formats.parts import FIELDS
from garage_batches.formats.source import Format, MissingFinal, Options, UnknownEnding

_INFOS = "episode_infos_by_episode"
_SETTLE = Remedy("{} would settle it.", "max_episode_length")
_STATE = Remedy("If they terminated, read the data set with {}.", "unknown_ending", "terminated")
_OUTCOMES = {
    "cut": (Ending.CUT, "cut", "is cut"),
    "terminated": (Ending.TERMINATED, "terminated", "terminates"),
    "timeout": (Ending.TIMED_OUT, "timed out", "too"),
}


class Repaired(NamedTuple):
    """A file's table as one that a batch could have.

    Attributes:
        table: The runs.
        origins: Where each begins in the file.
        findings: What was changed.
        lost_reward: The sum of the rewards in the rows that `missing_final="drop"` dropped.
    """

    table: Table
    origins: Places
    findings: list[Finding]
    lost_reward: float


def repair(table: Table, origins: Places, options: Options, format: Format) -> Repaired:
    """The runs must fill the columns end to end, and the columns must have their spaces' shapes."""
    runs = _Runs(table, origins)
    runs.drop_empty("An episode has no steps, and is left out.", "stored")
    limit = table.env_spec.max_episode_length
    runs.settle_endings(limit, options.unknown_ending, format.guesses_endings)
    cuts = runs.cut_at_breaks(format.compares_images)
    runs.collapse_repeated_fields()
    runs.settle_starts()
    runs.unmark_finals(cuts)
    runs.fill_nulls()
    if "last_observations" not in runs.runs:
        runs.supply_finals(options.missing_final or format.missing_final)
    runs.add_step_types()
    table = Table(table.env_spec, runs.index, runs.steps, runs.runs)
    return Repaired(table, runs.origins, runs.findings, runs.lost_reward)


def dropped_rows(lost_reward: float, places: Places) -> Finding:
    """The finding for the last rows of runs that have no final observation."""
    message = (
        "The final observation of a run that did not terminate was not recorded. Its last row "
        "is dropped, and that row's observation becomes the final one. The reward lost is "
        f"{lost_reward:,.10g} in all, which missing_final='repeat' would keep."
    )
    return Finding("warning", "missing-final-observation", message, places, case="drop")


class _Runs:
    """The parts of a table that is being repaired."""

    def __init__(self, table: Table, origins: Places) -> None:
        self.index, self.steps, self.runs = table.index, dict(table.steps), dict(table.runs)
        self.origins, self.rows = origins, table.index.num_steps
        self.findings: list[Finding] = []
        self.lost_reward = 0.0

    def drop_empty(self, message: str, case: str) -> None:
        if not self.index.lengths.all():
            self._report(
                "empty-episode", message, self._at_ends(self.index.lengths == 0), case=case
            )
            self._select(self.index.lengths > 0)

    def settle_endings(self, limit: int | None, given: UnknownEnding | None, guess: bool) -> None:
        """Decide the endings for which the file gives no reason."""
        stored = self.index.endings
        message = "An episode's last row has no end flag, so the run is cut."
        self._report("unflagged-tail", message, self._at_ends(stored == Ending.CUT), "note")
        endings = stored.copy()
        for ending in (Ending.COMPLETE, Ending.UNKNOWN):
            if not (runs := stored == ending).any():
                continue
            is_guess = given is None and (guess or ending == Ending.COMPLETE)
            ended = is_guess and (ending == Ending.COMPLETE or limit)
            choice = given or ("terminated" if ended else "cut")
            endings[runs], outcome, verb = _OUTCOMES[choice]
            message, remedy = "The file does not say why an episode ended.", None
            if limit:
                endings[runs & (self.index.lengths >= limit)] = Ending.TIMED_OUT
                message += f" It times out if it has {limit:,} rows or more, and else {verb}."
            else:
                message += f" It is taken as {outcome}."
                remedy = None if given else _SETTLE if is_guess else _STATE
            severity: Severity = "warning" if is_guess else "note"
            places = self._at_ends(runs)
            self._report("unknown-ending", message, places, severity, case=choice, remedy=remedy)
        self._edit(endings=endings)

    def cut_at_breaks(self, compares_images: bool) -> Rows:
        """Cut runs where the next observations or the step numbers show that rows are missing.

        The next observations give the final ones. Returns the rows after which a run was cut.
        """
        following, jumps = self.steps.pop("next_observations", None), NO_ROWS
        if following is not None:
            seen = self.steps["observations"]
            images = self._doubtful(seen) if compares_images else np.zeros(self.rows, bool)
            jumps = self._changes(following, seen, images)
            message = "A row has no end flag, but its next observation is not that of the next row."
            self._report("unflagged-break", f"{message} The run is cut there.", self._at(jumps))
        cuts = np.union1d(jumps, self._gaps(jumps, following is not None))
        if len(cuts):
            self._cut(cuts)
        if following is not None:
            self._add("last_observations", _selected(following, self.index.lasts))
        return cuts

    def _doubtful(self, observations: Nest) -> NDArray[np.bool_]:
        """The rows at which only images could show a break: steps skip, or no float moves."""
        doubtful = np.zeros(self.rows, bool)
        if any(is_image(x) for _, x in leaves(observations)):
            if "step" in self.steps:
                doubtful[self._skips()] = True
            else:
                # Integers may join up by chance across a break, even as they move.
                floats = tuple(x for _, x in leaves(observations) if x.dtype.kind == "f")
                moves = self._changes(floats, floats, doubtful)
                doubtful = ~np.isin(np.arange(self.rows), moves)
        return doubtful

    def _skips(self) -> Rows:
        step = take(self.steps["step"], slice(0, self.rows))
        return np.flatnonzero(step[1:] != step[:-1] + 1)

    def _gaps(self, jumps: Rows, has_following: bool) -> Rows:
        """The other rows after which the step numbers skip, unless the observations join up."""
        if "step" not in self.steps:
            return NO_ROWS
        gaps = np.setdiff1d(self._skips(), np.union1d(self.index.lasts, jumps))
        if len(gaps) and has_following:
            # An observation that never changes would join up whatever is missing.
            moves = self._changes(self.steps["observations"], self.steps["observations"])
            joined = np.isin(self._run_at(gaps), self._run_at(moves))
            message = "The step numbers skip, but the observations join up, so the run stays whole."
            self._report("step-gap", message, self._at(gaps[joined]), "note")
            gaps = gaps[~joined]
        message = "The step numbers skip after a row, so rows are missing. The run is cut there."
        self._report("step-gap", message, self._at(gaps))
        return gaps

    def _cut(self, rows: Rows) -> None:
        firsts = np.union1d(self.index.firsts, rows + 1)
        lengths = np.diff(firsts, append=self.rows)
        whole, self.origins = self.index.select(self._run_at(firsts)), self._at(firsts)
        endings = np.where(firsts + lengths > whole.lasts, whole.endings, Ending.CUT)
        self.index = attrs.evolve(
            whole,
            firsts=firsts,
            lengths=lengths,
            endings=endings.astype(np.int8),
            from_reset=whole.from_reset & (firsts == whole.firsts),
        )

    def collapse_repeated_fields(self) -> None:
        """Take each run's value of a field that the file repeats for each step."""
        for field in FIELDS:
            if field.axis == "run" and field.name in self.steps:
                nest = self.steps.pop(field.name)
                for path, x in leaves(nest):
                    message = (
                        f"{place(field.argument, path)} changes within a run, but a run has one "
                        "value. That of its first row is used."
                    )
                    places = self._at(self._changes(x, x) + 1)
                    self._report("conflict", message, places, field=field.argument, path=path)
                self._add(field.name, _selected(nest, self.index.firsts))

    def settle_starts(self) -> None:
        """A run is from a reset only if all that the file says of its first row agrees."""
        index = self.index
        from_reset = index.from_reset
        if "step" in self.steps:  # a filter may have removed an episode's first rows
            from_reset = np.ma.filled(take(self.steps.pop("step"), index.firsts) == 0, False)
            if "step_types" in self.steps:
                from_reset |= take(self.steps["step_types"], index.firsts) == FIRST
        if "from_reset" in self.runs:
            stated = take(self.runs.pop("from_reset"), index.run_rows)
            from_reset = from_reset & np.ma.filled(stated, False)
        self._edit(from_reset=from_reset)

    def unmark_finals(self, cuts: Rows) -> None:
        """The mark of a missing final observation is about an episode's end, and not a cut."""
        infos = self.runs.get(_INFOS, {})
        if (marks := missing_finals(infos)) is not None:
            marks = marks[self.index.run_rows] & ~np.isin(self.index.lasts, cuts)
            self._edit(missing_finals=np.ma.filled(marks, False))
            if len(cuts):
                self._mark_finals()

    def fill_nulls(self) -> None:
        """Fill and mark the nulls of infos, and leave out the runs that have any elsewhere.

        They come as masked arrays, since integers and flags have no NaN.
        """
        valid = np.ones(len(self.index), bool)
        for field in FIELDS:
            columns = self.steps if field.axis == "step" else self.runs
            masked = [at for at in leaves(columns.get(field.name)) if np.ma.isMaskedArray(at[1])]
            for path, x in masked:
                runs = self._report_nulls(field, path, _null_rows(x))
                valid[runs] &= field.holds == "infos"
            if masked:
                nest = columns[field.name]
                nest = _with_marks(nest) if field.holds == "infos" else nest
                columns[field.name] = map_leaves(lambda x: np.ma.filled(x, 0), nest)
        if not valid.all():
            self._select(valid)

    def _report_nulls(self, field: Field, path: KeyPath, is_null: NDArray[np.bool_]) -> Rows:
        """Returns the runs that have them."""
        if field.axis == "step":
            rows = np.flatnonzero(is_null)
            runs, places = self._run_at(rows), self._at(rows)
        else:
            runs = np.flatnonzero(is_null[self.index.run_rows])
            places = self._at_ends(runs)
        message = f"{place(field.argument, path)} holds nulls."
        severity: Severity = "error"
        if field.holds == "infos":
            message += f" They are 0, and '_{path[-1]}' marks the rows that have a value."
            severity = "warning"
        self._report("null", message, places, severity, field=field.argument, path=path)
        return runs

    def supply_finals(self, rule: MissingFinal) -> None:
        """Take each run's last observation as its final one."""
        kept = (self.index.endings == Ending.TERMINATED) | (rule == "repeat")
        if not kept.all():
            lost = take(self.steps["rewards"], self.index.lasts[~kept])
            self.lost_reward = float(np.nansum(lost, dtype=np.float64))
            self.findings.append(dropped_rows(self.lost_reward, self._at_ends(~kept)))
        self._edit(missing_finals=kept)
        self._mark_finals()
        self._add("last_observations", _selected(self.steps["observations"], self.index.lasts))
        self._edit(lengths=self.index.lengths - ~kept)
        self.drop_empty("A run of one row holds no whole step, and is left out.", "dropped")
        places = self._at_ends(self.index.missing_finals)
        self.findings += (repeated_finals if rule == "drop" else noted_finals)(places)

    def add_step_types(self) -> None:
        """The flags decide the ends. Stored step types tell only a FIRST start from a MID one."""
        index = self.index
        if (stored := self.steps.get("step_types")) is not None:
            starts = take(stored, index.firsts)
            first = (starts == FIRST) | (index.from_reset & (starts >= TERMINAL))
            index = attrs.evolve(index, from_reset=first)
        self.steps["step_types"] = np.full(self.rows, MID, np.int8)
        self.steps["step_types"][index.rows()] = index.step_types()

    def _mark_finals(self) -> None:
        infos = _selected(self.runs.get(_INFOS, {}), self.index.run_rows)
        self._add(_INFOS, infos | {MISSING_FINAL: self.index.missing_finals})

    def _add(self, name: str, nest: Nest) -> None:
        """Set a run column that has a row for each run, as the others then have too."""
        self.runs = _selected(self.runs, self.index.run_rows) | {name: nest}
        self._edit(run_rows=np.arange(len(self.index)))

    def _changes(self, before: Nest, after: Nest, images: NDArray[np.bool_] | None = None) -> Rows:
        """The rows at which `before` is not what `after` is in the next row of the same run."""
        within = np.ones(self.rows, bool)
        within[self.index.lasts] = False
        return changes(before, after, within, within if images is None else within & images)

    def _edit(self, **changes: NDArray[Any]) -> None:
        self.index = attrs.evolve(self.index, **changes)

    def _select(self, runs: NDArray[np.bool_]) -> None:
        self.index, self.origins = self.index.select(runs), self.origins[runs]

    def _run_at(self, rows: Rows) -> Rows:
        return np.searchsorted(self.index.firsts, rows, "right") - 1

    def _at(self, rows: Rows) -> Places:
        return locate(self.origins, self.index.offsets, rows)

    def _at_ends(self, runs: NDArray[Any]) -> Places:
        return later(self.origins[runs], np.maximum(self.index.lengths[runs] - 1, 0))

    def _report(
        self, kind: str, message: str, places: Places, severity: Severity = "warning", **more: Any
    ) -> None:
        if len(places):
            self.findings.append(Finding(severity, kind, message, places, **more))


def changes(before: Nest, after: Nest, rows: NDArray[np.bool_], images: NDArray[np.bool_]) -> Rows:
    """Those `rows` at which `before` is not what `after` is in the next row.

    Images are compared only at the rows `images`.
    """
    changed = np.zeros(len(rows), bool)
    for (_, x), (_, y) in zip(leaves(before), leaves(after), strict=True):
        wanted = images if is_image(x) else rows
        for start in range(0, len(rows) - 1, size := block_rows(x)):
            if wanted[start : (stop := min(start + size, len(rows) - 1))].any():
                a, b = take(x, slice(start, stop)), take(y, slice(start + 1, stop + 1))
                changed[start:stop] |= _differ(a, b) & wanted[start:stop]
    return np.flatnonzero(changed)


def _selected(nest: Nest, rows: Rows) -> Nest:
    """These rows of each column. What is still in a file stays unread."""
    return map_leaves(
        lambda x: take(x, rows) if isinstance(x, np.ndarray) else Selection(x, rows), nest
    )


def _differ(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each row differs. A file may keep one value at two precisions."""
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    if (same := equal_values(a, b)).all():
        return np.zeros(len(a), bool)
    return np.asarray(~same.reshape(len(a), -1).all(1))


def _null_rows(x: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.ma.getmaskarray(x).any(tuple(range(1, x.ndim))))


def _with_marks(infos: Mapping[str, Nest]) -> dict[str, Nest]:
    """The infos, with a mark beside each that has nulls."""
    marked = {key: _with_marks(x) if isinstance(x, dict) else x for key, x in infos.items()}
    for key, x in infos.items():
        if np.ma.is_masked(x):
            marked[f"_{key}"] = ~_null_rows(x) & np.ma.filled(infos.get(f"_{key}", True), False)
    return marked
