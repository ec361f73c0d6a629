"""OGBench's flat `.npz`. It cannot be told from a faulty D4RL file, so is never detected."""

from typing import Any

import numpy as np

from garage_batches.core.columns import NO_ROWS
from garage_batches.core.run_index import Ending
from garage_batches.tables.columns import flagged, pick, size_of
from garage_batches.tables.episodes import usual_names
from garage_batches.tables.mapping import map_columns
from garage_batches.tables.raw import raw_table, split
from garage_batches.tables.source import Format, Location, Options, RawData


def _open(location: Location, options: Options) -> RawData:
    """`terminals` marks an end of any kind, on a row that only gives the final observation."""
    (flags,) = pick(location.keys, "terminals").values()
    named = {name: x for name, x in location.keys.items() if name != "terminals"}
    rows = size_of(flags, "terminals")
    lasts = flagged(flags, "terminals", rows)
    lengths, endings = split(rows, lasts, lasts, NO_ROWS)
    endings = np.where(endings == Ending.CUT, Ending.CUT, Ending.UNKNOWN)
    # OGBench's scripts take a step on the flagged row too, so their time limit counts that row.
    if lengths.max(initial=0) == options.max_episode_length:
        endings[(endings == Ending.UNKNOWN) & (lengths == lengths.max())] = Ending.TIMED_OUT
    defaults = usual_names(
        named,
        options.columns,
        observations=["observations"],
        actions=["actions"],
        rewards=["rewards"],
    )
    fields = map_columns(named, defaults, options.columns)
    extra_rows: Any = dict.fromkeys([*fields, "rewards"], "last")
    return RawData.of(raw_table(lengths - 1, endings, fields, extra_rows=extra_rows))


FORMAT = Format("ogbench", lambda _: False, _open, options=("columns",))
