"""The memory that editing takes, against the same edits of a tenth of the data.

The robot set is LeRobot's, with a 320 x 240 camera as H.264 and 8 steps to an episode. It loses
an episode, and is cropped, resampled, renamed, resized and written as H.264: by `convert`, by the
same views in Python, and from a generator of its episodes. The flat set is the D4RL file of
`converting`, which `convert` crops and resamples to Parquet. Each figure is the peak resident
memory of a process of its own.

The larger sets have 3,000 episodes and 0.7 GB. The episodes are short and many so that what is kept
for each episode shows. `--scale` multiplies those sizes.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.converting import peak, write_source
from benchmarks.harness import Row, report

_STEPS, _SIZE = 8, (240, 320)
_VIEWS = """
import sys
import garage_batches as gb

view = gb.Dataset(sys.argv[1]).select(slice(1, None)).crop(1, -1).resample(15, actions="sum")
view = view.rename({"top": "base"}).map(observations={"base": lambda x: x[:, ::2, ::2]})
options = {"format": "lerobot", "compression": "h264", "metadata": {"fps": 15}}
gb.write(%s, sys.argv[2], **options)
print(f"Wrote {gb.Dataset(sys.argv[2]).num_steps:,} steps")
"""
_OPTIONS = "--drop-episodes 0 --crop 1:-1 --resample 15 --actions sum"
_CAMERA_OPTIONS = "--rename top=base --resize 160x120 --to lerobot --compression h264"


def write_robot_set(path, episodes):
    """A texture that slides past the camera. One episode is encoded, and the others copy it."""
    rng = np.random.default_rng(0)
    texture = rng.integers(0, 256, (30, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    seen = {
        "top": np.stack([np.roll(texture, step, 1) for step in range(_STEPS + 1)]),
        "state": rng.random((_STEPS + 1, 14), np.float32),
    }
    joints = spaces.Box(0, 1, (14,))
    step_types = [gb.StepType.FIRST, *[gb.StepType.MID] * (_STEPS - 2), gb.StepType.TERMINAL]
    episode = gb.EpisodeBatch.from_arrays(
        env_spec=gb.EnvSpec(
            spaces.Dict(top=spaces.Box(0, 255, (*_SIZE, 3), np.uint8), state=joints), joints
        ),
        observations={key: x[:-1] for key, x in seen.items()},
        last_observations={key: x[-1:] for key, x in seen.items()},
        actions=seen["state"][1:],
        rewards=np.zeros(_STEPS),
        step_types=np.array(step_types, gb.StepType),
        lengths=[_STEPS],
    )
    one = path.with_name("one")
    gb.write(episode, one, format="lerobot", compression="h264", metadata={"fps": 30})
    with gb.Dataset(one) as dataset:
        gb.write(dataset.select([0] * episodes), path, format="lerobot")


def peaks(episodes, gigabytes):
    found = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_robot_set(robot := folder / "robot", episodes)
        steps = (episodes - 1) * (_STEPS - 2) // 2
        options = f"{_OPTIONS} {_CAMERA_OPTIONS}".split()
        found["convert a robot set"] = peak(steps, "convert", robot, folder / "a", *options)
        one_by_one = "(view[i] for i in range(len(view)))"
        for work, source in (("write a view of it", "view"), ("write its episodes", one_by_one)):
            found[work] = peak(steps, robot, folder / work, program=("-c", _VIEWS % source))
        steps = (write_source(flat := folder / "flat", gigabytes) // 1000 - 1) * 998 // 2
        options = [*_OPTIONS.split(), "--fps", "30"]
        found["convert a flat file"] = peak(steps, "convert", flat, folder / "b.parquet", *options)
    return found


def run(scale=1.0):
    small, large = (peaks(max(2, round(300 * scale)) * n, 0.066 * scale * n) for n in (1, 10))
    for work, most in large.items():
        yield Row(f"Peak memory, with edits: {work}", most, "a tenth of it", small[work], 1.1, "B")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sets' sizes")
    report(run(parser.parse_args().scale))
