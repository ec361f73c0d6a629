"""What each fixture of 0.3.0 holds: those of 0.2.0 in today's formats, and what is new.

`python -m tests.released.examples_0_3_0 FOLDER` wrote them, with that release. It is never run
again: a new release gets a new folder.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import attrs
import numpy as np

import garage_batches as gb
from tests.released import examples
from tests.released import examples_0_2_0 as earlier
from tests.released.examples import trajectories
from tests.released.examples_0_2_0 import METADATA, ROBOT_SPEC, filmed, four_runs


def with_costs():
    """Each reward has a second component, of ten less."""
    runs = four_runs(False)
    spec = attrs.evolve(runs.env_spec, reward_shape=(2,))
    return runs.evolve(env_spec=spec, rewards=runs.rewards[:, None] - np.float32([0, 10]))


def with_unknowns():
    """A table that has only `done`, and no rewards."""
    table = {"obs": np.float32([0, 1, 10, 11]), "action": np.array([0, 1, 0, 1])}
    return gb.read(table | {"done": np.bool_([0, 1, 0, 1])})


def stored():
    """Each folder or export: its format, and its batch."""
    ours = {name: ("dataset", x) for name, (x, _) in earlier.folders().items() if name != "jpeg"}
    exports = {name: x for name, x in earlier.exports().items() if name != "minari_missing"}
    return (
        ours
        | exports
        | {f"costs_{x}": (x, with_costs()) for x in ("dataset", "minari", "parquet")}
        | {f"unknown_{x}": (x, with_unknowns()) for x in ("dataset", "parquet")}
    )


def record(path, format, first):
    """One episode that shows `first` and the next two numbers, and terminates."""
    with gb.DatasetWriter(path, ROBOT_SPEC, format=format, metadata=METADATA) as writer:
        frames = [{key: x[0] for key, x in filmed([first + t]).items()} for t in range(3)]
        writer.start(frames[0], episode_infos={"task": "wipe"})
        for t in (1, 2):
            writer.add(np.float32([t]), frames[t], float(first + t), t == 2, False, {"t": t})


def buffers():
    costs = gb.TrajectoryBuffer(with_costs().env_spec, 16)
    costs.extend(with_costs())
    return earlier.buffers() | {"costs": costs}


def samplers():
    return {
        "segments": gb.SegmentSampler(trajectories(), 2, seed=1),
        "episodes": gb.EpisodeSampler(trajectories(), seed=2),
        "costs": gb.TransitionSampler(with_costs(), n_steps=2, gamma=0.5, seed=3),
    }


def values():
    replay = gb.ReplayBuffer(with_costs().env_spec, 16, seed=0)
    replay.add(with_costs())
    return examples.batches() | {"costs": with_costs(), "unknown": with_unknowns()}, replay


def edited(folder):
    dataset = gb.Dataset(folder / "zstd").select(observations=["state"])
    return dataset.crop(starts=1).rename({"state": "joints"})


def write(folder):
    folder.mkdir()
    with warnings.catch_warnings(action="ignore"):  # of cuts and placeholders
        for name, (format, batch) in stored().items():
            if format == "dataset":
                compression = "zstd" if name == "zstd" else None
                gb.save(batch, folder / name, metadata=METADATA, compression=compression)
            else:
                gb.write(batch, folder / name, format=format, metadata=METADATA)
    gb.save(four_runs(True, True), folder / "jpeg", compression="jpeg")
    for format in ("dataset", "lerobot"):
        for first in (1, 11):
            record(folder / f"recorded_{format}", format, first)
    for name, buffer in buffers().items():
        buffer.save(folder / f"buffer_{name}")
    pooled = gb.Normalizer.fit(with_costs(), "observations", axes=0)
    (folder / "normalizer.json").write_text(pooled.to_json(), encoding="utf-8")
    states = {}
    for name, sampler in samplers().items():
        sampler.sample(3)
        states[name] = {"state": sampler.state_dict(), "next": sampler.sample(4).rewards.tolist()}
    (folder / "states.json").write_text(json.dumps(states), encoding="utf-8")
    batches, replay = values()
    pickles = batches | {f"buffer_{name}": x for name, x in buffers().items()}
    (folder / "pickles").mkdir()
    for name, value in (pickles | {"replay": replay}).items():
        (folder / f"pickles/{name}.pickle").write_bytes(pickle.dumps(value))
    # With a placeholder for the path, which would tie it to one machine.
    pickled = pickle.dumps(edited(folder), 0).replace(b"V%s/" % bytes(folder), b"VFOLDER/")
    (folder / "pickles/edited.pickle").write_bytes(pickled)
    for lock in folder.rglob(".garage_batches.lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
