"""The rules for what a file leaves out or says twice, the same for every format.

They edit a table's run index and add run columns. The step columns stay as they are, so a row that
is dropped is only one that no run covers. Each rule reports what it changes. None guesses: what
neither the file nor the caller says stays unknown.
"""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding, Findings, Places, Severity, later, locate
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows, take
from garage_batches.core.columns import NO_ROWS, Column
from garage_batches.core.errors import KeyPath, StorageError, place
from garage_batches.core.images import is_image
from garage_batches.core.messages import Message
from garage_batches.core.nest import EMPTY, Nest, leaves, map_leaves
from garage_batches.core.nodes import Take, where
from garage_batches.core.run_index import ENDING_OF_NAME, MISSING_FINAL, Ending, RunIndex
from garage_batches.core.schema import REQUIRED, Field, schema
from garage_batches.core.step_type import FIRST, MID, TERMINAL
from garage_batches.core.table import Table, missing_finals
from garage_batches.core.unknown import FLAGS_FIELD, Flag
from garage_batches.datasets.loading import Piece
from garage_batches.tables.columns import among, changes, merged, without
from garage_batches.tables.raw import FIELDS, Pairing
from garage_batches.tables.source import Format, Options

_INFOS = "episode_infos_by_episode"
_ONE_ROW = "A run of one row holds no whole step, and is left out."


class Report(Findings):
    """What a pass has noticed, with the total of the rewards that it has dropped."""

    _lost_reward = 0.0

    def add_dropped(self, lost_reward: float, places: Places) -> None:
        """Record the last rows of runs that have no final observation."""
        self._lost_reward += lost_reward
        message = Message(
            "The final observation of a run that did not terminate was not recorded. Its last "
            "row is dropped, and that row's observation becomes the final one. The reward lost "
            f"is {self._lost_reward:,.10g} in all, which the default, $missing_final, keeps.",
            missing_final="repeat",
        )
        found = Finding("warning", "missing-final-observation", message, places, case="drop")
        self.add(found)
        self.by_key[found.key] = attrs.evolve(self.by_key[found.key], message=message)


_OPTIONAL_STEP_FIELDS = [
    x for x in schema(TrajectoryBatch) if x.axis == "step" and x.default is not REQUIRED
]


def repair(
    piece: Piece, options: Options, format: Format, pairing: Pairing, report: Report
) -> Piece:
    """A piece as it was loaded, as one that a batch could have."""
    table, runs = piece.table, _Runs(piece.table, piece.origins, report)
    runs.drop_empty("An episode has no steps, and is left out.", "stored")
    if runs.take_own_flags() or format.name == "dataset":
        options = options._replace(stated_limit=None)  # what that settles was settled before
    runs.report_tails()
    cuts = runs.cut_at_breaks(format.compares_images)
    runs.settle_endings(options)
    runs.collapse_repeated_fields()
    runs.settle_starts()
    runs.unmark_finals(cuts)
    runs.fill_nulls()
    if (options.pairing or pairing) == "after":
        runs.pair_with_next_actions()
    if "last_observations" not in runs.runs:
        runs.repeat_last_observations()
    if options.missing_final == "drop":
        runs.drop_last_rows()
    if options.zero_rewards:
        runs.index = runs.index.without(Flag.REWARDS)
    runs.add_step_types()
    before, after = dict(leaves(dict(table.steps))), dict(leaves(runs.steps))
    in_file = {path: x for path, x in piece.in_file.items() if after.get(path) is before[path]}
    absent = (field for field in _OPTIONAL_STEP_FIELDS if field.name not in runs.steps)
    steps = {x.name: x.default_for((runs.rows,)) for x in absent} | runs.steps
    table = Table(table.env_spec, runs.index, steps, {_INFOS: EMPTY, **runs.runs})
    return Piece(table, runs.origins, in_file)


class _Runs:
    """The parts of a table that is being repaired."""

    def __init__(self, table: Table, origins: Places, report: Report) -> None:
        self.index, self.steps, self.runs = table.index, dict(table.steps), dict(table.runs)
        self.origins, self.rows = origins, table.index.num_steps
        self.report = report

    def drop_empty(self, message: str, case: str) -> None:
        if not self.index.lengths.all():
            self._report(
                "empty-episode", message, self._at_ends(self.index.lengths == 0), case=case
            )
            self._select(self.index.lengths > 0)

    def report_tails(self) -> None:
        message = "An episode's last row has no end flag, so the run is cut."
        places = self._at_ends(self.index.endings == Ending.CUT)
        self._report("unflagged-tail", message, places, "note")

    def settle_endings(self, options: Options) -> None:
        """Decide the endings that the file does not give, as far as the caller has told them."""
        index, limit = self.index, options.max_episode_length or options.stated_limit
        if not (unknown := (index.endings >= Ending.COMPLETE) & ~index.has(Flag.UNFLAGGED)).any():
            return
        endings, rows = index.endings.copy(), index.lengths + index.has(Flag.DROPPED)
        if given := options.unknown_ending:
            endings[unknown] = ENDING_OF_NAME[given]
        elif limit:
            endings[unknown & (endings == Ending.COMPLETE) & (rows < limit)] = Ending.TERMINATED
        if limit:
            # An episode that passes the file's own limit shows that nothing enforced it.
            reached = rows >= limit if options.max_episode_length else rows == limit
            endings[unknown & reached] = Ending.TIMED_OUT
        self.index = index.with_endings(endings)

    def take_own_flags(self) -> bool:
        """Bring the `Flag` bits that we wrote with an export to the index, if it has any.

        An ending that the file states wins, since someone has then edited the file.
        """
        index = self.index
        if FLAGS_FIELD in self.steps:
            own = take(self.steps.pop(FLAGS_FIELD), index.lasts)
        elif FLAGS_FIELD in self.runs:
            own = take(self.runs.pop(FLAGS_FIELD), index.run_rows)
        else:
            return False
        own = np.ma.filled(own, 0).astype(np.int32)
        own[np.isin(index.endings, (Ending.TERMINATED, Ending.TIMED_OUT))] &= ~Flag.ENDING
        own |= 0 if index.flags is None else index.flags
        found = RunIndex.end_to_end(index.lengths, index.endings, flags=own)
        self._edit(endings=found.endings, flags=found.flags)
        return True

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
        cuts = merged(jumps, self._gaps(jumps, following is not None))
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
                doubtful = ~among(np.arange(self.rows), moves)
        return doubtful

    def _skips(self) -> Rows:
        step = take(self.steps["step"], slice(0, self.rows))
        return np.flatnonzero(step[1:] != step[:-1] + 1)

    def _gaps(self, jumps: Rows, has_following: bool) -> Rows:
        """The other rows after which the step numbers skip, unless the observations join up."""
        if "step" not in self.steps:
            return NO_ROWS
        gaps = without(self._skips(), merged(self.index.lasts, jumps))
        if len(gaps) and has_following:
            # An observation that never changes would join up whatever is missing.
            moves = self._changes(self.steps["observations"], self.steps["observations"])
            joined = among(self._run_at(gaps), self._run_at(moves))
            message = "The step numbers skip, but the observations join up, so the run stays whole."
            self._report("step-gap", message, self._at(gaps[joined]), "note")
            gaps = gaps[~joined]
        message = "The step numbers skip after a row, so rows are missing. The run is cut there."
        self._report("step-gap", message, self._at(gaps))
        return gaps

    def _cut(self, rows: Rows) -> None:
        firsts = merged(self.index.firsts, rows + 1)
        lengths = np.diff(firsts, append=self.rows)
        whole, self.origins = self.index.select(self._run_at(firsts)), self._at(firsts)
        endings = np.where(firsts + lengths > whole.lasts, whole.endings, Ending.CUT)
        self.index = attrs.evolve(
            whole.without(Flag.DROPPED * (endings == Ending.CUT)),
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
            marks = marks[self.index.run_rows] & ~among(self.index.lasts, cuts)
            self._edit(missing_finals=np.ma.filled(marks, False))
            if len(cuts):
                self._mark_finals()

    def fill_nulls(self) -> None:
        """Fill and mark the nulls of infos, and leave out the runs that have any elsewhere.

        They come as masked arrays, since integers and flags have no NaN. If all of a run's rewards
        are null, they are unknown.
        """
        if np.ma.is_masked(rewards := self.steps["rewards"]) and len(index := self.index):
            absent = ~np.logical_or.reduceat(_any_in_row(~rewards.mask), index.firsts)
            self.steps["rewards"] = rewards = rewards.copy()
            rewards[absent.repeat(index.lengths)] = 0
            self.index = index.with_flags(Flag.REWARDS * absent)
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

    def pair_with_next_actions(self) -> None:
        """Each row's observation followed its action, so it goes with the next row's."""
        if "last_observations" in self.runs:
            raise StorageError(
                Message(
                    "It has the observation before each action and the one after, so $pairing "
                    "cannot be right.",
                    pairing="after",
                )
            )
        seen = self.steps["observations"]
        self._add("last_observations", _selected(seen, self.index.lasts))
        self.steps["observations"] = _selected(seen, np.maximum(np.arange(self.rows) - 1, 0))
        paid = _any_in_row(take(self.steps["rewards"], self.index.firsts))
        message = "An episode's first row pays, but its observation was not recorded: no step."
        self._report("late-observations", message, self.origins[paid], field="rewards")
        # The first observation is lost, unless the first row is a reset's, with no action.
        taken = leaves(_selected(self.steps["actions"], self.index.firsts))
        acted = [_any_in_row(take(x, slice(None))) for _, x in taken]
        self._edit(from_reset=self.index.from_reset & ~np.any(acted, 0))
        self.index = self.index.trimmed(1, 0)
        self.drop_empty(_ONE_ROW, "dropped")

    def repeat_last_observations(self) -> None:
        """Take each run's last observation as the placeholder of its final one."""
        self._edit(missing_finals=np.ones(len(self.index), bool))
        self._mark_finals()
        self._add("last_observations", _selected(self.steps["observations"], self.index.lasts))

    def drop_last_rows(self) -> None:
        """End each run that may need a missing final observation at its last real one."""
        index = self.index
        if not (dropped := index.missing_finals & (index.endings != Ending.TERMINATED)).any():
            return
        lost = take(self.steps["rewards"], index.lasts[dropped])
        self.report.add_dropped(float(np.nansum(lost, dtype=np.float64)), self._at_ends(dropped))
        self._edit(missing_finals=index.missing_finals & ~dropped)
        self._mark_finals()
        seen = _selected(self.steps["observations"], index.lasts)
        either = functools.partial(_either, dropped)
        self._add("last_observations", map_leaves(either, self.runs["last_observations"], seen))
        flags = Flag.DROPPED * (
            dropped & ((index.endings >= Ending.COMPLETE) | index.has(Flag.BOUNDARY))
        )
        self.index = self.index.trimmed(0, dropped).with_flags(flags)
        self.drop_empty(_ONE_ROW, "dropped")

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

    def _edit(self, **changes: NDArray[Any] | None) -> None:
        self.index = attrs.evolve(self.index, **changes)  # type: ignore[arg-type]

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
            self.report.add(Finding(severity, kind, message, places, **more))


def _selected(nest: Nest, rows: Rows) -> Nest:
    """These rows of each column. What is still in a file stays unread."""
    return map_leaves(lambda x: take(x, rows) if isinstance(x, np.ndarray) else Take(x, rows), nest)


def _either(mask: NDArray[np.bool_], column: Column, replacement: Column) -> Column:
    """A column with some of its rows replaced. What is still in a file stays unread."""
    either = where(mask, replacement, column)
    in_memory = isinstance(column, np.ndarray) and isinstance(replacement, np.ndarray)
    return take(either, slice(None)) if in_memory else either


def _null_rows(x: NDArray[Any]) -> NDArray[np.bool_]:
    return _any_in_row(np.ma.getmaskarray(x))


def _any_in_row(x: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(x.any(tuple(range(1, x.ndim))))


def _with_marks(infos: Mapping[str, Nest]) -> dict[str, Nest]:
    """The infos, with a mark beside each that has nulls."""
    marked = {key: _with_marks(x) if isinstance(x, dict) else x for key, x in infos.items()}
    for key, x in infos.items():
        if np.ma.is_masked(x):
            marked[f"_{key}"] = ~_null_rows(x) & np.ma.filled(infos.get(f"_{key}", True), False)
    return marked
