"""What is still unknown about a batch after `evolve`, which settles the fields that it is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.core.arrays import to_host
from garage_batches.core.equality import equal_objects
from garage_batches.core.nest import map_leaves
from garage_batches.core.run_index import MISSING_FINAL, RunIndex
from garage_batches.core.unknown import ENDINGS, FINALS, REWARDS, Flag

_SETTLES = {
    "rewards": REWARDS,
    "step_types": ENDINGS,
    "terminals": ENDINGS,
    "next_observations": FINALS,
}


def carry_unknown(batch: Any, arguments: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Bring the arguments of the evolved batch up to date. They are not checked yet."""
    settled = {name for key, name in _SETTLES.items() if changes.get(key) is not None}
    if "unknown" in arguments:
        arguments["unknown"] -= settled
    if "lengths" not in arguments or not (batch.unknown or _marks(batch) is not None):
        return
    index: RunIndex = batch._table.index
    same_runs = equal_objects(arguments["lengths"], index.lengths)
    flags = index.all_flags()
    if REWARDS in settled:
        flags &= ~Flag.REWARDS
    if ENDINGS in settled:
        flags &= ~(Flag.ENDING | Flag.ENDED | Flag.DROPPED)
    if not same_runs:  # which settles the boundaries. Any new run may hold a part of the rest.
        rest = np.bitwise_or.reduce(flags) & (Flag.ENDING | Flag.REWARDS)
        flags = np.full(np.shape(arguments["lengths"]), rest, np.int32)
    arguments["unknown_flags"] = flags if flags.any() else None
    infos = arguments["episode_infos"] or {}
    if same_runs and _marks(batch) is not None and isinstance(infos, dict):
        if MISSING_FINAL not in infos:
            arguments["episode_infos"] = {**infos, MISSING_FINAL: index.missing_finals}
        if has_only_placeholders(batch) and "last_observations" not in changes:
            _repeat_last(arguments, index)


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
