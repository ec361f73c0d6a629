"""Data sets on Ray Data, one row per episode. Needs the `ray` extra, and a cluster already joined.

Nothing here starts Ray or changes its settings.
"""

from garage_batches.core.errors import require

require("ray", "ray")
require("ray.data", "ray")

from garage_batches.ray.jobs import (  # noqa: E402
    audit,
    iter_batches,
    map_episodes,
    statistics,
    write_dataset,
)
from garage_batches.ray.sources import collect, read_dataset  # noqa: E402

__all__ = [
    "audit",
    "collect",
    "iter_batches",
    "map_episodes",
    "read_dataset",
    "statistics",
    "write_dataset",
]
