"""The `.npz` expert data of Stable-Baselines."""

import numpy as np

from garage_batches.core.run_index import Ending
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.mapping import replaced
from garage_batches.formats.parts import make_part
from garage_batches.formats.source import Format, Location, Options, Source

_NAMES = {"observations": "obs", "actions": "actions", "rewards": "rewards"}


def _open(location: Location, options: Options) -> Source:
    """The file marks where episodes start, and says nothing of how they end."""
    keys, chosen = location.keys, options.columns or {}
    names = {field: name for field, name in _NAMES.items() if field not in chosen}
    *values, marks = pick(keys, *names.values(), "episode_starts").values()
    columns = replaced(dict(zip(names, values, strict=True)), keys, chosen)
    rows = size_of(columns.get("rewards", marks), "rewards")
    starts = flagged(marks, "episode_starts", rows)
    bounds = np.union1d(starts, [0, rows])
    columns["from_reset"] = np.isin(bounds[:-1], starts)
    return Source.of(make_part(np.diff(bounds), np.full(len(bounds) - 1, Ending.UNKNOWN), columns))


FORMAT = Format(
    "sb2",
    lambda location: location.has("episode_starts"),
    _open,
    options=("columns",),
)
