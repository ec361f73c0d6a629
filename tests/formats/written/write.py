"""Writes the files beside it, with imitation 1.0.1 and ogbench 1.2.2 installed.

imitation saves its own folders. ogbench has no writer, so what its loader makes of a file is kept.
"""

from pathlib import Path

import numpy as np
from imitation.data import serialize, types
from ogbench.utils import load_dataset

HERE = Path(__file__).parent


def trajectory(first, steps, terminal):
    """The observations count up from `first`, and each reward is its step's number."""
    return types.TrajectoryWithRew(
        obs=np.float32(first + np.arange(steps + 1)[:, None] * [1, -1]),
        acts=np.arange(steps) % 2,
        rews=np.arange(steps, dtype=np.float32),
        infos=np.array([{"lives": 3 - step, "at": np.float32([step])} for step in range(steps)]),
        terminal=terminal,
    )


serialize.save(HERE / "imitation", [trajectory(0, 3, True), trajectory(10, 2, False)])
pixels = np.arange(3 * 4 * 4 * 3, dtype=np.uint8).reshape(3, 4, 4, 3)
plain = types.Trajectory(pixels, np.float32([[0.5], [-0.5]]), None, True)
serialize.save(HERE / "imitation_pixels", [plain])

np.savez_compressed(
    HERE / "ogbench.npz",
    observations=np.arange(14, dtype=np.float32).reshape(7, 2),
    actions=np.arange(7, dtype=np.float32)[:, None] / 8,
    terminals=np.isin(np.arange(7), [3, 6]),
    qpos=-np.arange(7, dtype=np.float32)[:, None],
)
np.savez_compressed(
    HERE / "ogbench_loaded.npz", **load_dataset(HERE / "ogbench.npz", add_info=True)
)
