"""The `.npz` expert data of Stable-Baselines."""

import numpy as np

from garage_batches.core.run_index import Ending
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.parts import make_part
from garage_batches.formats.source import Format, Location, Options, Source


def _open(location: Location, _: Options) -> Source:
    """The file marks where episodes start, and says nothing of how they end."""
    columns = pick(location.keys, "obs", "actions", "rewards", "episode_starts")
    rows = size_of(columns["rewards"], "rewards")
    starts = flagged(columns.pop("episode_starts"), "episode_starts", rows)
    bounds = np.union1d(starts, [0, rows])
    columns = {"observations": columns.pop("obs"), **columns}
    columns["from_reset"] = np.isin(bounds[:-1], starts)
    return Source.of(make_part(np.diff(bounds), np.full(len(bounds) - 1, Ending.UNKNOWN), columns))


FORMAT = Format(
    "sb2",
    lambda location: location.has("episode_starts"),
    _open,
    missing_final="drop",
    guesses_endings=True,
)
