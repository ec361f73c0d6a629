"""The buffer in saved_buffer_1/, which every later release must open. Never write that again."""

import numpy as np
from gymnasium import spaces

import garage_batches as gb

SPEC = gb.EnvSpec(
    spaces.Dict(image=spaces.Box(0, 255, (8, 8), np.uint8), word=spaces.Text(3)), spaces.Discrete(9)
)


def observations(t):
    return {"image": np.uint8([np.full((8, 8), x) for x in (t, 100 + t)]), "word": [str(t), "b"]}


def step(buffer, t):
    """Environment 0 terminates at 2, and is reset at 3. Environment 1 times out at 5."""
    infos = {"t": np.array([t, t]), "_t": np.array([True, False])}
    buffer.add([t, 0], observations(t), [t != 3, t != 6], [t == 2, False], [False, t == 5], infos)


def make():
    buffer = gb.TrajectoryBuffer(
        SPEC, 10, num_envs=2, autoreset_mode="NextStep", compression="zstd"
    )
    buffer.start(observations(0))
    for t in range(1, 6):
        step(buffer, t)
    return buffer
