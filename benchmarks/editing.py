"""The memory that editing takes, against the same edits of a tenth of the data.

Each set loses an episode, and is cropped and resampled. The two LeRobot sets are written as LeRobot
sets again: by `convert`, by the same views in Python, and from a generator of their episodes.

- A 320 x 240 camera as H.264, 8 steps to an episode. It is also renamed, resized and encoded again.
  The episodes are short, so that what is kept for each one shows.
- A state of 2,048 floats, 200 steps to an episode.
- The D4RL file of `converting`, which `convert` writes as Parquet.

Each figure is the peak resident memory of a process of its own. Reading and writing have buffers of
up to 32 MiB, so the smaller sets must be large enough to fill them. `--scale` multiplies all sizes.
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.converting import peak, write_source
from benchmarks.harness import Row, report

_VIEWS = """
import json, sys
import garage_batches as gb

view = gb.Dataset(sys.argv[1]).select(slice(1, None)).crop(1, -1).resample(5, actions="sum")
options = {"format": "lerobot", "metadata": {"fps": 5}}
if "top" in view.env_spec.observation_space.keys():
    view = view.rename({"top": "base"}).map(observations={"base": lambda x: x[:, ::2, ::2]})
    options["compression"] = "h264"
gb.write(%s, sys.argv[2], **options)
with open(f"{sys.argv[2]}/meta/info.json") as file:
    print(f"Wrote {json.load(file)['total_frames']:,} steps")
"""
_OPTIONS = "--drop-episodes 0 --crop 1:-1 --resample 5 --actions sum"
_CAMERA_OPTIONS = "--rename top=base --resize 160x120 --compression h264"
_SOURCES = {
    "write a view of": "view",
    "write the episodes of": "map(view.__getitem__, range(len(view)))",
}


def write_robot_set(path, episodes, seen, compression=None):
    """One episode of these observations is encoded, and the others copy it."""
    steps = len(seen["state"]) - 1
    boxes = {key: spaces.Box(0, 255, x.shape[1:], x.dtype.type) for key, x in seen.items()}
    step_types = [gb.StepType.FIRST, *[gb.StepType.MID] * (steps - 2), gb.StepType.TERMINAL]
    episode = gb.EpisodeBatch.from_arrays(
        env_spec=gb.EnvSpec(spaces.Dict(boxes), spaces.Box(0, 255, (14,))),
        observations={key: x[:-1] for key, x in seen.items()},
        last_observations={key: x[-1:] for key, x in seen.items()},
        actions=seen["state"][1:, :14],
        rewards=np.zeros(steps),
        step_types=np.array(step_types, gb.StepType),
        lengths=[steps],
    )
    one = path.with_name("one")
    gb.write(episode, one, format="lerobot", compression=compression, metadata={"fps": 10})
    with gb.Dataset(one) as dataset:
        gb.write(dataset.select([0] * episodes), path, format="lerobot")


def robot_peaks(name, episodes, seen):
    has_camera, steps = "top" in seen, (episodes - 1) * (len(seen["state"]) - 3) // 2
    options = f"{_OPTIONS} --to lerobot {_CAMERA_OPTIONS * has_camera}".split()
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "source"), Path(folder, "out")
        write_robot_set(source, episodes, seen, "h264" if has_camera else None)
        yield f"convert {name}", peak(steps, "convert", source, out, *options)
        for work, runs in _SOURCES.items():
            shutil.rmtree(out)
            yield f"{work} {name}", peak(steps, source, out, program=("-c", _VIEWS % runs))


def filmed(scale):
    rng = np.random.default_rng(0)
    texture = rng.integers(0, 256, (30, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    seen = {
        "top": np.stack([np.roll(texture, step, 1) for step in range(9)]),
        "state": rng.random((9, 14), np.float32),
    }
    return list(robot_peaks("a filmed set", max(2, round(60 * scale)), seen))


def wide(scale):
    seen = {"state": np.random.default_rng(0).integers(256, size=(201, 2048)).astype(np.float32)}
    return list(robot_peaks("wide states", max(2, round(22 * scale)), seen))


def flat(scale):
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "source"), Path(folder, "out.parquet")
        steps = (write_source(source, 0.049 * scale) // 1000 - 1) * 998 // 2
        options = [*_OPTIONS.split(), "--fps", "10"]
        return [("convert a flat file", peak(steps, "convert", source, out, *options))]


def run(scale=1.0):
    with ThreadPoolExecutor(2) as pool:  # nothing is timed
        jobs = [[pool.submit(f, n * scale) for n in (10, 1)] for f in (filmed, wide, flat)]
        for larger, smaller in jobs:
            for (work, most), (_, least) in zip(larger.result(), smaller.result(), strict=True):
                yield Row(
                    f"Peak memory, with edits: {work}", most, "a tenth of it", least, 1.1, "B"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sets' sizes")
    report(run(parser.parse_args().scale))
