"""Samples of 2 observations and 16 actions from LeRobot folders, which stay where they are.

Times are for one sample, with no loader workers. Ours come 64 at a time from a `WindowSampler` over
a `Dataset`, as tensors. lerobot 0.6.1's come from a torch `DataLoader` with the same batch size,
and its frames are decoded by torchcodec, its default. Both give them as bytes. Those rows need
`make bench-lerobot`.

- No camera: the states and actions of the 96 x 96 set, with its video undeclared.
- 96 x 96: 513 rows of PushT in one AV1 video, and the same with embedded PNG images.
- 640 x 480: 412 rows of a real arm in two AV1 videos. Bare PyAV keeps both open, on one thread,
  and for each sample seeks, decodes up to two neighbouring frames, and converts those to RGB. Ours
  come 8 at a time, so that few samples share a frame.
- Opening: 1,000 episodes in v2.1, each with a Parquet file and a video, against reading the
  Parquet files with pyarrow and opening the videos with PyAV.

All but the last need GARAGE_BATCHES_REAL_DATA.
"""

import contextlib
import importlib.util
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq

import garage_batches as gb
from benchmarks.harness import Row, best_times, race, report
from tests.formats.lerobot_files import edit_info, lerobot_set, video_file
from tests.lerobot import reference

SEEN, ACTED = [-1, 0], list(range(16))


def sampler_of(dataset, **options):
    offsets = {"observations": SEEN, "actions": ACTED}
    return gb.WindowSampler(dataset, offsets=offsets, padding="repeat", seed=0, **options)


def against_lerobot(work, folder, target, size=64):
    from torch.utils.data import DataLoader, RandomSampler

    with gb.Dataset(folder) as dataset:
        ours = sampler_of(dataset, device="cpu")
        seen = {f"observation.{key}": SEEN for key in dataset.env_spec.observation_space}
        offsets, fps = seen | {"action": ACTED}, dataset.metadata["fps"]
        theirs = reference.load(folder, offsets, fps, return_uint8=True)
        rows = RandomSampler(theirs, replacement=True, num_samples=1 << 30)
        batches = iter(DataLoader(theirs, size, sampler=rows))
        times = best_times(lambda: ours.sample(size), lambda: next(batches), rounds=5)
    return Row(work, times[0] / size, "lerobot", times[1] / size, target)


def bare_pair(container, rng):
    stream = container.streams.video[0]
    step = round(1 / (stream.average_rate * stream.time_base))
    first, frames = step * int(rng.integers(stream.frames - 1)), []
    container.seek(first, stream=stream)
    for frame in container.decode(stream):
        if frame.pts >= first:
            frames.append(frame.to_ndarray(format="rgb24"))
            if len(frames) == 2:
                return frames


def against_pyav(folder, size=8):
    with contextlib.ExitStack() as stack:
        dataset = stack.enter_context(gb.Dataset(folder, on_invalid="skip"))
        ours, rng = sampler_of(dataset), np.random.default_rng(0)
        videos = [stack.enter_context(av.open(str(path))) for path in folder.rglob("*.mp4")]
        for video in videos:
            video.streams.video[0].thread_count = 1
        times = best_times(
            lambda: ours.sample(size),
            lambda: [bare_pair(videos[i % 2], rng) for i in range(size)],
            round_seconds=0.3,
        )
    return Row("A LeRobot sample at 640 x 480", times[0] / size, "bare PyAV", times[1] / size, 1.3)


def opening(folder, episodes=1000):
    lerobot_set(folder, "v2.1", [50] * episodes, camera=None)
    one = lerobot_set(folder / "one", "v2.1", [50])
    video_file(folder, 0, "v2.1").parent.mkdir(parents=True)
    for episode in range(episodes):
        shutil.copy(video_file(one, 0, "v2.1"), video_file(folder, episode, "v2.1"))
    camera = {"observation.images.top": {"dtype": "video"}}
    edit_info(folder, lambda info: info["features"].update(camera))

    def bare():
        for path in folder.glob("data/*/*"):
            pq.ParquetFile(path).read()
        for path in folder.glob("videos/*/*/*"):
            av.open(str(path)).close()

    work = f"Open {episodes:,} episodes"
    return race(work, lambda: gb.Dataset(folder).close(), "pyarrow and PyAV", bare, None, rounds=1)


def run():
    real = os.environ.get("GARAGE_BATCHES_REAL_DATA")
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", gb.DataWarning)
        os.environ["HF_HOME"] = scratch
        if real and importlib.util.find_spec("lerobot"):
            video, images = (Path(real, f"lerobot/derived-v30-{x}") for x in ("video", "image"))
            plain = Path(
                shutil.copytree(video, Path(scratch, "plain"), copy_function=shutil.copyfile)
            )
            edit_info(plain, lambda info: info["features"].pop("observation.image"))
            yield against_lerobot("A LeRobot sample with no camera", plain, 1 / 100)
            yield against_lerobot("A LeRobot sample with a 96 x 96 video", video, 1 / 8)
            yield against_lerobot("A LeRobot sample with 96 x 96 embedded images", images, None)
        if real:
            yield against_pyav(Path(real, "lerobot/v21-cr5-part"))
        yield opening(Path(scratch, "many"))


if __name__ == "__main__":
    report(run())
