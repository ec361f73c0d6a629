"""What the formats with one row per step share: finding episodes by their flags."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.findings import Finding
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.core.arrays import Rows
from garage_batches.core.nest import Nest
from garage_batches.core.step_type import StepType
from garage_batches.formats.table import places_in

OWN_FIELDS = ("agent_infos", "episode_infos", "step_types", "from_reset")
"""The fields that flat formats have no place for."""


def split(rows: int, lasts: Rows, terminals: Rows, timeouts: Rows) -> tuple[Rows, NDArray[Any]]:
    """The lengths and endings of the episodes that stop at the rows `lasts` and at the last row."""
    lasts = np.union1d(lasts, np.arange(max(rows - 1, 0), rows))
    endings = StepType.from_flags(np.isin(lasts, terminals), np.isin(lasts, timeouts), False)
    return np.diff(lasts, prepend=-1), endings


def odd_flags(lengths: Rows, terminals: Rows, timeouts: Rows, vouched: Any = ()) -> list[Finding]:
    """Terminal flags on consecutive rows, unless `vouched` for, and flags that end nothing."""
    lasts = np.cumsum(lengths) - 1
    in_runs = terminals[np.isin(terminals + 1, terminals) | np.isin(terminals - 1, terminals)]
    cases = {
        "terminal-run": (
            "The terminal flag is set on consecutive rows. It may mark success, not an end.",
            np.setdiff1d(in_runs, vouched).astype(np.int64),
        ),
        "ignored-flag": (
            "An end flag in the middle of an episode is ignored.",
            np.setdiff1d(np.union1d(terminals, timeouts), lasts),
        ),
    }
    return [
        Finding("warning", kind, message, places_in(lengths, rows))
        for kind, (message, rows) in cases.items()
        if len(rows)
    ]


def by_step(batch: TrajectoryBatch[Any, Any, Any]) -> Mapping[str, Nest]:
    """`OWN_FIELDS`, each with a row for every step."""
    own = {name: getattr(batch, name) for name in OWN_FIELDS}
    return own | {"from_reset": np.repeat(batch.from_reset, np.diff(batch._offsets))}
