"""Recording two 640 x 480 cameras at 30 fps, as H.264, in real time on two cores.

python -m benchmarks.recording [--seconds 600] [--episode-seconds 600]

The loop is paced by the clock, as a robot's is, so it takes as long as the recording. Each camera
pans over a textured scene, with sensor noise in every frame. Memory is the process's peak, with
Python, the libraries and the scene. Afterwards every frame is counted in the videos.

Where lerobot is installed, its streaming recorder then does the same work, in its own process.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, report

FPS, SHAPE, CAMERAS = 30, (480, 640, 3), ("images.top", "images.wrist")
JOINTS = np.zeros(6, np.float32)


def scene():
    """A function from a step to an observation."""
    rng = np.random.default_rng(0)
    layers = ((40, 120), (8, 70), (2, 30))  # the side of a patch, and its contrast
    texture = sum(
        rng.integers(contrast, size=(640 // side, 800 // side, 3), dtype=np.uint8)
        .repeat(side, 0)
        .repeat(side, 1)
        for side, contrast in layers
    )
    noise = rng.integers(6, size=(7, *SHAPE), dtype=np.uint8)

    def frame(t):
        y, x = (int(80 + 79 * np.sin(t / period)) for period in (47, 29))
        return texture[y : y + SHAPE[0], x : x + SHAPE[1]] + noise[t % len(noise)]

    return lambda t: {x: frame(t + 100 * i) for i, x in enumerate(CAMERAS)} | {"state": JOINTS}


def ours(folder, options):
    """The functions that start an episode, add a step, end the episode, and close."""
    seen = dict.fromkeys(CAMERAS, spaces.Box(0, 255, SHAPE, np.uint8))
    joints = spaces.Box(-np.pi, np.pi, JOINTS.shape)
    writer = gb.DatasetWriter(
        folder,
        gb.EnvSpec(spaces.Dict(seen | {"state": joints}), joints),
        format=options.format,
        compression=options.compression,
        metadata={"fps": FPS, "task": "Stack the cubes."},
    )
    return writer.start, lambda x: writer.add(JOINTS, x, 0, False, False), writer.end, writer.close


def theirs(folder, options):
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets import LeRobotDataset

    camera = {"dtype": "video", "shape": SHAPE, "names": ["height", "width", "channels"]}
    joints = {"dtype": "float32", "shape": JOINTS.shape, "names": None}
    features = {f"observation.{name}": camera for name in CAMERAS}
    recording = LeRobotDataset.create(
        "local/set",
        FPS,
        features | {"observation.state": joints, "action": joints},
        folder,
        rgb_encoder=RGBEncoderConfig(vcodec="h264", crf=20, preset="veryfast"),  # as ours
        streaming_encoding=True,
    )

    def add(seen):
        frame = {f"observation.{key}": x for key, x in seen.items()}
        recording.add_frame(frame | {"action": JOINTS, "task": "Stack the cubes."})

    return lambda _: None, add, recording.save_episode, recording.finalize


def record(folder, options):
    """The figures of one recorder, in this process."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    observe, steps = scene(), options.seconds * FPS
    start, add, end, close = {"ours": ours, "lerobot": theirs}[options.recorder](folder, options)
    calls, pauses, filming, cpu = [], [], 0, time.process_time()
    for first in range(0, steps, options.episode_seconds * FPS):
        start(observe(first))
        began = time.perf_counter()
        for t in range(1, min(options.episode_seconds * FPS, steps - first) + 1):
            time.sleep(max(began + t / FPS - time.perf_counter(), 0))
            seen, before = observe(first + t), time.perf_counter()
            add(seen)
            calls.append((after := time.perf_counter()) - before)
        end()
        filming += after - began
        pauses.append(time.perf_counter() - after)
    close()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text("ascii"))
    return {
        "call": np.quantile(calls, 0.99),
        "filming": filming,
        "pause": max(pauses),
        "memory": 1024 * int(peak[1]),
        "cpu": time.process_time() - cpu,
    }


def measure(recorder, options):
    import av

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "set")
        command = [sys.executable, "-m", "benchmarks.recording", *sys.argv[1:]]
        printed = subprocess.check_output([*command, "--recorder", recorder, "--folder", folder])
        figures, frames = json.loads(printed.splitlines()[-1]), 0
        for path in folder.glob("videos/*/*/*.mp4"):
            with av.open(str(path)) as video:
                frames += video.streams.video[0].frames
        if recorder == "ours":
            assert gb.Dataset(folder).num_steps == options.seconds * FPS
            assert frames in (0, len(CAMERAS) * options.seconds * FPS), "frames were dropped"
    return figures


def run(options):
    work = f"Recording two cameras for {options.seconds} s"
    mine = measure("ours", options)
    yield Row(f"{work}: 99% of `add` calls", mine["call"], "a frame's time", 1 / FPS, 1 / 3)
    yield Row(f"{work}: the loop", mine["filming"], "real time", options.seconds, 1.005)
    yield Row(f"{work}: peak memory", mine["memory"], "the limit", 500e6, 1, "B")
    yield Row(f"{work}: CPU time", mine["cpu"], "two cores", 2 * options.seconds, None)
    episode = min(options.episode_seconds, options.seconds)
    yield Row(f"{work}: storing an episode", mine["pause"], "its length", episode, None)
    if importlib.util.find_spec("lerobot"):
        peer = measure("lerobot", options)
        names = {"call": "99% of `add` calls", "memory": "peak memory", "cpu": "CPU time"}
        for key, name in (names | {"pause": "storing an episode"}).items():
            unit = "B" if key == "memory" else "s"
            yield Row(f"{work}: {name}", mine[key], "lerobot", peer[key], None, unit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--episode-seconds", type=int, default=600)
    parser.add_argument("--format", default="lerobot")
    parser.add_argument("--compression", default="h264")
    parser.add_argument("--recorder", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.recorder:
        print(json.dumps(record(arguments.folder, arguments)))
    else:
        report(run(arguments))
