"""Hypothesis strategies for spaces, specs and batches. They need the `hypothesis` extra.

Importing this module also lets `st.from_type` draw an `EnvSpec` or any type of batch.
"""

from garage_batches.core.errors import require

require("hypothesis", "hypothesis")

from garage_batches.strategies.batches import (  # noqa: E402
    BatchOptions,
    episode_batches,
    segment_batches,
    time_step_batches,
    trajectory_batches,
    window_batches,
)
from garage_batches.strategies.faults import Corruption, corruptions  # noqa: E402
from garage_batches.strategies.specs import env_specs, reward_shapes, spaces  # noqa: E402

__all__ = [
    "BatchOptions",
    "Corruption",
    "corruptions",
    "env_specs",
    "episode_batches",
    "reward_shapes",
    "segment_batches",
    "spaces",
    "time_step_batches",
    "trajectory_batches",
    "window_batches",
]
