"""The real lerobot, on local folders."""

import subprocess
import sys

import numpy as np

DECODERS = ("torchcodec", "pyav")


def load(folder, offsets=None, fps=10, decoder="torchcodec", **options):
    """A `LeRobotDataset`. `offsets` has the steps to gather for each feature, by its name."""
    from lerobot.datasets import LeRobotDataset

    seconds = offsets and {name: [i / fps for i in steps] for name, steps in offsets.items()}
    return LeRobotDataset(
        "local/set", folder, delta_timestamps=seconds, video_backend=decoder, **options
    )


def record(folder, features, episodes, fps=10, **options):
    """Each episode is a list of dicts, with a value for each feature and a task."""
    from lerobot.datasets import LeRobotDataset

    recording = LeRobotDataset.create("local/set", fps, features, folder, **options)
    for episode in episodes:
        for step in episode:
            recording.add_frame(dict(step))
        recording.save_episode(parallel_encoding=False)
    recording.finalize()
    return folder


def run(command, *arguments):
    """What one of lerobot's commands, such as "train", prints."""
    line = [sys.executable, "-m", f"lerobot.scripts.lerobot_{command}", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def as_bytes(frames):
    """lerobot's channel-first floats as channel-last bytes."""
    return np.moveaxis(np.rint(frames.numpy() * 255).astype(np.uint8), -3, -1)


def column(dataset, name):
    """A feature at every row, with any camera channel-last, and colours as bytes."""
    values = [dataset[row][name] for row in range(len(dataset))]
    if name in dataset.meta.depth_keys:
        return np.moveaxis(np.stack(values), -3, -1)
    return np.stack(list(map(as_bytes, values)) if name in dataset.meta.camera_keys else values)
