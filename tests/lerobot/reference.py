"""The real lerobot, for local folders, with no network and no torchvision.

lerobot imports torchvision for two things, which a module of that name here supplies: a video's
frames from a time on, by PyAV as torchvision does it, and a picture as a tensor. The metadata, the
columns, the windows and the choice of each frame are lerobot's own.
"""

import functools
import os
import sys
import types

import numpy as np


class _Frames:
    def __init__(self, path, kind):
        import av

        self.container = av.open(path)

    def seek(self, seconds, keyframes_only):
        (stream,) = self.container.streams.video
        self.container.seek(round(seconds / stream.time_base), stream=stream)

    def __iter__(self):
        for frame in self.container.decode(video=0):
            yield {"pts": frame.time, "data": _channels_first(frame.to_ndarray(format="rgb24"))}


def _channels_first(pixels):
    return sys.modules["torch"].from_numpy(pixels).permute(2, 0, 1)


def _refuse_download(*args, **options):
    raise AssertionError("lerobot finds the folder incomplete, and would download the rest.")


@functools.cache
def _module():
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
    # These ask whether torchvision is installed, and must hear that it is not.
    import accelerate  # noqa: F401
    import datasets.formatting.torch_formatter  # noqa: F401

    sys.modules["torchvision"] = stand_in = types.ModuleType("torchvision")
    stand_in.set_video_backend = lambda name: None
    stand_in.io = types.SimpleNamespace(VideoReader=_Frames)
    stand_in.transforms = types.SimpleNamespace(
        ToTensor=lambda: lambda image: _channels_first(np.array(image)) / 255
    )
    from lerobot.datasets import lerobot_dataset as module

    module.snapshot_download = module.get_safe_version = _refuse_download
    return module


def load(folder, offsets=None, fps=10):
    """A `LeRobotDataset`. `offsets` has the steps to gather for each feature, by its name."""
    seconds = offsets and {name: [i / fps for i in steps] for name, steps in offsets.items()}
    dataset = _module().LeRobotDataset
    return dataset("local/set", folder, delta_timestamps=seconds, video_backend="pyav")


def create(folder, features, fps=10):
    """An empty `LeRobotDataset`, to be recorded into."""
    return _module().LeRobotDataset.create("local/set", fps, features, folder, video_backend="pyav")


def as_bytes(frames):
    """lerobot's channel-first floats as channel-last bytes."""
    return np.moveaxis(np.rint(frames.numpy() * 255).astype(np.uint8), -3, -1)
