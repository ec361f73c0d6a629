"""The `.npz` expert data of Stable-Baselines."""

from collections.abc import Mapping

import numpy as np

from garage_batches.core.nest import Nest
from garage_batches.formats.columns import flagged, pick, size_of
from garage_batches.formats.table import UNKNOWN, Options, Source, Table


def open_sb2(keys: Mapping[str, Nest], _: Options) -> Source:
    """The file marks where episodes start, and says nothing of how they end."""
    obs, actions, rewards, flags = pick(
        keys, "obs", "actions", "rewards", "episode_starts"
    ).values()
    rows = size_of(rewards, "rewards")
    starts = flagged(flags, "episode_starts", rows)
    bounds = np.union1d(starts, [0, rows])
    columns = {"observations": obs, "actions": actions, "rewards": rewards}
    columns["from_reset"] = np.isin(bounds[:-1], starts)
    return Source.of(Table(np.diff(bounds), np.full(len(bounds) - 1, UNKNOWN), columns))
