"""Tables of dm_env's time steps, marked by `step_type`, as V-D4RL and TF-Agents store them.

An episode has a row more than it has steps. The action is padding on its first row or on its last.
Dreamer's and RLDS's rows are the same, but marked by `is_first` and `is_last`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.core.arrays import Rows, take
from garage_batches.core.errors import StorageError
from garage_batches.core.messages import Message
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import Ending
from garage_batches.files.containers import zips
from garage_batches.formats.episode_npz import has_reset_row
from garage_batches.tables.columns import among, flagged, is_numbers, merged, pick, size_of
from garage_batches.tables.episodes import are_zero, usual_names
from garage_batches.tables.mapping import END_FLAGS, map_columns
from garage_batches.tables.names import SPELLINGS, spelled_like
from garage_batches.tables.raw import RawTable, raw_table, warning_at
from garage_batches.tables.source import Format, Location, Options, RawData

_FIRST, _MID, _LAST = range(3)
_TYPES, _NEXT_TYPES = "step_type", "next_step_type"
_OF_TRANSITIONS = (*END_FLAGS, "next_observations")
_FLAGS = ("is_first", "is_last", "is_terminal")


def has_time_steps(named: Mapping[str, Nest]) -> bool:
    """Whether the columns have step types, and none of what a table of transitions has."""
    if _TYPES not in named or not is_numbers(named[_TYPES]):
        return False
    return not any(spelled_like(field, named) for field in _OF_TRANSITIONS)


def pads_flagged_rows(named: Mapping[str, Nest], flag: str) -> bool:
    """Whether it has RLDS's flags, and no action or reward in any row that has this one."""
    if not all(is_numbers(named.get(name)) for name in _FLAGS[:2]):
        return False
    if {x for field in _OF_TRANSITIONS for x in spelled_like(field, named)} - {"is_terminal"}:
        return False
    actions, rewards = (spelled_like(field, named) for field in ("actions", "rewards"))
    rows = flagged(named[flag], flag, size_of(named[flag], flag))
    return bool(actions and len(rows)) and are_zero(pick(named, *actions, *rewards), rows)


def time_steps(keys: Mapping[str, Nest], options: Options) -> RawTable:
    """The episodes in these columns."""
    types = _step_types(keys)
    marks = (_TYPES, _NEXT_TYPES) if _TYPES in keys else _FLAGS
    named = {name: x for name, x in keys.items() if name not in marks}
    spellings = {field: SPELLINGS[field] for field in ("observations", "actions", "rewards")}
    fields = map_columns(named, usual_names(named, options.columns, **spellings), options.columns)
    resets, ends = np.flatnonzero(types == _FIRST), np.flatnonzero(types == _LAST)
    lasts = merged(resets[resets > 0] - 1, ends, np.arange(len(types))[-1:])
    rows = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - rows

    is_trajectory = _NEXT_TYPES in keys  # a row has an action, and the reward and discount for it
    endings = np.where(among(lasts, ends), Ending.COMPLETE, Ending.CUT)
    stops = None
    if _TYPES in keys and "discount" in keys:
        stops = flagged(keys["discount"], "discount", len(types), 0) + is_trajectory
    elif "is_terminal" in keys:
        stops = flagged(keys["is_terminal"], "is_terminal", len(types))
    if stops is not None:
        endings[among(lasts, ends)] = Ending.TIMED_OUT
        endings[among(lasts, ends) & among(lasts, stops)] = Ending.TERMINATED
    fields["from_reset"] = types[firsts] == _FIRST
    if options.pairing == "after":  # which the repair rules see to
        return raw_table(rows, endings, fields)

    acted = "last"
    if not (is_trajectory or options.pairing):
        acted = _padded_row(fields["actions"], fields.get("rewards", {}), resets, ends)
    paid = acted
    is_time_step = _TYPES in keys and not is_trajectory
    if is_time_step and acted == "last" and are_zero(fields.get("rewards", {}), resets):
        paid = "first"  # as in a time step, whose reward came with its observation
    extra_rows: Any = dict.fromkeys(["rewards", *fields.keys() & {"env_infos"}], paid)
    extra_rows |= dict.fromkeys(fields.keys() & {"actions", "agent_infos"}, acted)
    lost = firsts[types[firsts] != _FIRST] if acted == "first" else lasts[types[lasts] != _LAST]
    message = "An episode is stored in part. An action at its edge lacks an observation: no step."
    findings = warning_at("partial-episode", message, rows, lost)
    padded = resets if paid == "first" else ends
    if not are_zero(fields.get("rewards", {}), padded):
        message = f"The {paid} row of an episode is no step, but has a reward. That is left out."
        findings.append(Finding("warning", "skipped", message, field="rewards"))
    extra_rows["observations"] = "last"
    return raw_table(rows - 1, endings, fields, findings, extra_rows=extra_rows)


def _step_types(keys: Mapping[str, Nest]) -> NDArray[Any]:
    def values(name: str) -> NDArray[Any]:
        (x,) = pick(keys, name).values()
        return np.ma.filled(take(x, slice(0, size_of(x, name))).astype(float), np.nan).ravel()

    if _TYPES not in keys and "is_first" in keys and "is_last" in keys:
        types = np.where(values("is_last"), _LAST, np.where(values("is_first"), _FIRST, _MID))
    else:
        types = values(_TYPES)
    odd = ~np.isin(types, (_FIRST, _MID, _LAST))
    odd[1:] |= (types[:-1] == _LAST) & (types[1:] != _FIRST)
    odd[1:] |= (types[:-1] == _FIRST) & (types[1:] == _FIRST)
    if _NEXT_TYPES in keys and len(following := values(_NEXT_TYPES)) == len(types):
        odd[1:] |= (following[:-1] != types[1:]) & (types[1:] != _FIRST)
    if odd.any():
        raise StorageError(
            Message(
                f"step_type is {types[odd.argmax()]:g} at row {odd.argmax():,}, but dm_env's goes "
                "0, 1, ..., 1, 2 in each episode. If several environments are mixed, put the rows "
                "of each together. If the column means something else, pass $format.",
                format="table",
            )
        )
    return types


def _padded_row(actions: Nest, rewards: Nest, resets: Rows, ends: Rows) -> str:
    """Zero is also a real action, above all a discrete one. A reset never comes with a reward."""
    first, last = (bool(len(rows)) and are_zero(actions, rows) for rows in (resets, ends))
    if last and not (first and are_zero(rewards, resets)):
        return "last"
    if first and not last:
        return "first"
    which = "Both the first and" if first else "Neither the first nor"
    raise StorageError(
        Message(
            Message(
                f"{which} the last action of its episodes {'are' if first else 'is'} zero, so it "
                "does not show which is padding. If each row has the action that led to it, pass "
                "$pairing.",
                pairing="after",
            ),
            Message(" If it has the one that was taken from it, pass $pairing.", pairing="before"),
        )
    )


def _detect(location: Location) -> bool:
    if not location.is_table():
        return False
    if has_time_steps(keys := location.keys):
        return True
    if location.start.startswith(zips.SIGNATURE) and has_reset_row(keys):  # Dreamer's own file
        return pads_flagged_rows(keys, "is_last") and not pads_flagged_rows(keys, "is_first")
    return pads_flagged_rows(keys, "is_first") or pads_flagged_rows(keys, "is_last")


def _open(location: Location, options: Options) -> RawData:
    return RawData.of(time_steps(location.keys, options))


FORMAT = Format("dm_env", _detect, _open, options=("columns",))
