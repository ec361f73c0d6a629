"""Data sets on Ray Data, one row per episode. Needs the `ray` extra, and a cluster already joined.

Nothing here starts Ray or changes its settings.
"""

from garage_batches.ray.consuming import (
    audit,
    iter_batches,
    map_episodes,
    statistics,
    write_dataset,
)
from garage_batches.ray.producing import collect, read_dataset

__all__ = [
    "audit",
    "collect",
    "iter_batches",
    "map_episodes",
    "read_dataset",
    "statistics",
    "write_dataset",
]
