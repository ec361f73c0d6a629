"""The `.npz` expert data of Stable-Baselines."""

from typing import Any

import numpy as np

from garage_batches.core.run_index import Ending
from garage_batches.tables.columns import flagged, is_numbers, pick, size_of
from garage_batches.tables.episodes import absent, rows_of
from garage_batches.tables.mapping import replaced
from garage_batches.tables.raw import raw_table
from garage_batches.tables.source import Format, Location, Options, RawData

_NAMES = {"observations": "obs", "actions": "actions", "rewards": "rewards"}


def _detect(location: Location) -> bool:
    """Others have an `episode_starts` too, often of row numbers. Those are tables."""
    if not all(map(location.has, (*_NAMES.values(), "episode_starts"))):
        return False
    marks = location.keys["episode_starts"]
    is_short = is_numbers(marks) and rows_of(marks) < rows_of(location.keys["rewards"])
    return not (is_short and marks.dtype.kind != "b")


def _open(location: Location, options: Options) -> RawData:
    """The file marks where episodes start, and not why they ended. Each that did has a return."""
    keys, chosen = location.keys, options.columns or {}
    names = {field: name for field, name in _NAMES.items() if field not in chosen}
    *values, marks = pick(keys, *names.values(), "episode_starts").values()
    columns = replaced(dict(zip(names, values, strict=True)), keys, chosen)
    rows = size_of(columns.get("rewards", marks), "rewards")
    starts = flagged(marks, "episode_starts", rows)
    bounds = np.union1d(starts, [0, rows])
    columns["from_reset"] = np.isin(bounds[:-1], starts)
    endings = np.full(len(bounds) - 1, Ending.COMPLETE)
    returns: Any = keys.get("episode_returns")
    ended = returns.shape[0] if is_numbers(returns) else 0
    if ended < len(endings):
        endings[-1] = Ending.UNKNOWN
    message = f"episode_returns has {ended:,} episodes, but there are {len(endings):,}."
    findings = [absent(message, "episode_returns")] if ended > len(endings) else []
    return RawData.of(raw_table(np.diff(bounds), endings, columns))._replace(findings=findings)


FORMAT = Format("sb2", _detect, _open, options=("columns",))
