"""What is still unknown about a batch after `evolve`, which settles the fields that it is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.arrays import to_host
from garage_batches.core.casts import copy_to_numpy
from garage_batches.core.equality import equal_objects, equal_values
from garage_batches.core.nest import leaves, map_leaves
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.schema import stored
from garage_batches.core.step_type import TERMINAL
from garage_batches.core.unknown import ENDINGS, FINALS, REWARDS, Flag

_SETTLES = {
    "rewards": REWARDS,
    "step_types": ENDINGS,
    "terminals": ENDINGS,
    "next_observations": FINALS,
}
_SEEN = {"observations", "last_observations", "final_observations"}


def carry_unknown(batch: Any, arguments: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Bring the arguments of the evolved batch up to date. They are not checked yet."""
    settled = {name for key, name in _SETTLES.items() if changes.get(key) is not None}
    if "lengths" in arguments:
        if batch.unknown or _marks(batch) is not None:
            _carry_by_run(batch, arguments, changes, settled)
    elif "final_observations" not in arguments:
        _carry_by_step(batch, arguments, settled)
    elif (flags := arguments.get("unknown_flags")) is not None:
        arguments["unknown_flags"] = flags * ~_replaced(batch, "final_observations", changes)


def _carry_by_step(batch: Any, arguments: dict[str, Any], settled: set[str]) -> None:
    """A terminal step's next observation may be a placeholder, which matters once it is not one."""
    unknown, marks = batch.unknown - settled, batch.episode_infos.get(MISSING_FINAL)
    old, new = to_host(stored(batch)["step_types"]), arguments["step_types"]
    if marks is not None and FINALS not in settled and np.shape(new) == old.shape:
        _keep_marks(arguments, to_host(marks))
        if (to_host(marks) & (old == TERMINAL) & (new != TERMINAL)).any():
            unknown |= {FINALS}
    arguments["unknown"] = unknown


def _carry_by_run(
    batch: Any, arguments: dict[str, Any], changes: Mapping[str, Any], settled: set[str]
) -> None:
    index: RunIndex = batch._table.index
    same_runs = equal_objects(arguments["lengths"], index.lengths)
    if ENDINGS in settled and same_runs and np.shape(arguments["step_types"]) == (index.num_steps,):
        terminated = np.asarray(arguments["step_types"])[index.lasts] == TERMINAL
        index.with_endings(np.where(terminated, Ending.TERMINATED, Ending.CUT))  # which may refuse
    flags = index.all_flags()
    if REWARDS in settled:
        flags &= ~Flag.REWARDS
    if ENDINGS in settled:
        flags &= ~(Flag.ENDING | Flag.ENDED | Flag.DROPPED)
    if not same_runs:  # which settles the boundaries. Any new run may hold a part of the rest.
        rest = np.bitwise_or.reduce(flags) & (Flag.ENDING | Flag.REWARDS)
        flags = np.full(np.shape(arguments["lengths"]), rest, np.int32)
    arguments["unknown_flags"] = flags if flags.any() else None
    if not same_runs or _marks(batch) is None:
        return
    _keep_marks(arguments, index.missing_finals)
    if (real := _replaced(batch, "last_observations", changes) & index.missing_finals).any():
        marks = {MISSING_FINAL: index.missing_finals & ~real}
        arguments["episode_infos"] = {**arguments["episode_infos"], **marks}
    if has_only_placeholders(batch) and changes.keys() & _SEEN == {"observations"}:
        _repeat_last(arguments, index)


def _keep_marks(arguments: dict[str, Any], marks: NDArray[np.bool_]) -> None:
    infos = arguments["episode_infos"] or {}
    if isinstance(infos, dict) and MISSING_FINAL not in infos:
        arguments["episode_infos"] = {**infos, MISSING_FINAL: marks}


def _replaced(batch: Any, name: str, changes: Mapping[str, Any]) -> Any:
    """Which final observations are new. Beside new observations they may be new placeholders."""
    if changes.keys() & _SEEN != {name}:
        return np.False_
    old = dict(leaves(map_leaves(to_host, stored(batch)[name])))
    new = dict(leaves(copy_to_numpy(batch.env_spec._observation_leaves, changes[name], name)))
    if {path: x.shape for path, x in old.items()} != {path: x.shape for path, x in new.items()}:
        return np.False_
    rows = [equal_values(x, new[path]).all(tuple(range(1, x.ndim))) for path, x in old.items()]
    return ~np.all(rows, 0)


def has_only_placeholders(batch: Any) -> bool:
    """Whether a batch has runs, and none of them has a real final observation."""
    return (marks := _marks(batch)) is not None and bool(to_host(marks).all())


def _marks(batch: Any) -> Any:
    return getattr(batch, "episode_infos_by_episode", {}).get(MISSING_FINAL)


def _repeat_last(arguments: dict[str, Any], index: RunIndex) -> None:
    """Make the placeholders anew. What has the wrong size is left for the checks to refuse."""
    arguments["last_observations"] = map_leaves(
        lambda x: x[index.lasts] if getattr(x, "shape", ())[:1] == (index.num_steps,) else x,
        arguments["observations"],
    )
