"""What each fixture holds, built from literals through the public API alone.

`python -m tests.released.examples FOLDER` writes the fixtures with whichever garage_batches it
imports. A folder that a release wrote is never written again: a new release gets a new one.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import garage_batches as gb

FIRST, MID, TERMINAL, TIMEOUT = gb.StepType
LINE = spaces.Box(-1000, 1000, (2,), np.float32)
FLAT_SPEC = gb.EnvSpec(LINE, spaces.Discrete(3, start=-1), 4)
NESTED_SPEC = gb.EnvSpec(
    spaces.Dict([("seen", LINE), ("task", spaces.Tuple([spaces.Text(3), spaces.Discrete(9)]))]),
    spaces.Discrete(3, start=-1),
    4,
    strict_bounds=True,
)
EXPORTS = {"minari": "minari", "d4rl": "d4rl.hdf5", "parquet": "steps.parquet"}


def seen(numbers, nested):
    x = np.array(numbers)
    line = np.stack([x, -x], -1).astype(np.float32)
    return {"seen": line, "task": (x.astype("U3"), x % 9)} if nested else line


def trajectories(nested=True):
    """A run that terminates, one that times out, and one that begins and stops in mid-episode."""
    return gb.TrajectoryBatch.from_arrays(
        env_spec=NESTED_SPEC if nested else FLAT_SPEC,
        observations=seen([1, 2, 3, 11, 12, 13, 14, 21, 22], nested),
        last_observations=seen([4, 15, 23], nested),
        actions=np.arange(9) % 3 - 1,
        rewards=np.arange(9, dtype=np.float32) / 2,
        step_types=[FIRST, MID, TERMINAL, FIRST, MID, MID, TIMEOUT, MID, MID],
        lengths=[3, 4, 2],
        from_reset=[True, True, False],
        env_infos={"cost": np.arange(9.0), "a/b": {"name": list("abcdefghi")}},
        agent_infos={"hidden": np.arange(18, dtype=np.int16).reshape(9, 2)},
        episode_infos={"seed": [7, 8, 9]},
    )


def segment():
    return gb.SegmentBatch.from_arrays(
        env_spec=NESTED_SPEC,
        observations=seen([[1, 2, 3, 11], [21, 22, 31, 32]], True),
        final_observations=seen([3, 23], True),
        actions=[[0, 1, 0], [-1, 0, 1]],
        rewards=[[1.0, 2, 0], [3, 4, 5]],
        step_types=[[FIRST, TERMINAL, MID], [MID, TIMEOUT, FIRST]],
        valids=[[True, True, False], [True, True, True]],
        from_reset=[True, False],
        agent_infos={"value": [[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]]},
    )


def batches():
    return {
        "trajectories": trajectories(),
        "episodes": trajectories().to_episodes(),
        "time_steps": gb.n_step(trajectories(), 2, gamma=0.5),
        "segment": segment(),
    }


def values():
    """Whatever compares by value, by the name of its pickle."""
    step = FLAT_SPEC, 1, 0.5, seen(2, False), {"cost": 1}, FIRST
    return batches() | {
        "windows": gb.WindowSampler(trajectories(), 2, padding="zero")[:],
        "env_spec": NESTED_SPEC,
        "env_step": gb.EnvStep(*step),
        "time_step": gb.TimeStep.from_env_step(gb.EnvStep(*step), seen(1, False), {}, {}),
        "frame_stack": gb.FrameStack(3, "repeat", -1),
        "normalizer": gb.Normalizer.fit(trajectories()),
    }


def replay_buffer(adds=2, device=None):
    """With two adds it has wrapped round."""
    buffer = gb.ReplayBuffer(NESTED_SPEC, 7, seed=5)
    for part in (trajectories()[:2], trajectories()[2])[:adds]:
        buffer.add(part if device is None else part.to(device))
    return buffer


def samplers():
    """A function that draws from each seeded object, beside the object."""
    episodes, flat = trajectories().to_episodes(), trajectories(False).to_episodes()
    made = {
        "transitions": gb.TransitionSampler(trajectories(), seed=1),
        "n_step": gb.TransitionSampler(flat, seed=2, n_steps=3, gamma=0.5, frames=gb.FrameStack(2)),
        "weighted": gb.TransitionSampler(segment(), seed=3, weights=[1, 2, 3, 4, 0]),
        "windows": gb.WindowSampler(episodes, 3, seed=4),
        "padded": gb.WindowSampler(episodes, 3, padding="repeat", seed=5),
    }
    buffer = replay_buffer()
    pairs = {name: (sampler, sampler.sample) for name, sampler in made.items()}
    return pairs | {"replay": (buffer, buffer.sample_timesteps)}


def loader():
    from garage_batches.torch import BatchDataset

    return BatchDataset(gb.TransitionSampler(trajectories(), seed=6), 4)


def draws():
    """The rewards, which differ at every step, of what each seeded function gives."""
    runs = trajectories()
    return {
        "minibatches": [x.rewards.tolist() for x in gb.minibatches(runs, 4, seed=0)],
        "sequences": [x.rewards.tolist() for x in gb.sequence_minibatches(runs, 2, seed=0)],
        "split": [x.rewards.tolist() for x in gb.train_val_split(runs, 0.3, seed=0)],
    }


def write(folder):
    folder.mkdir()
    buffers = {f"replay_{adds}": replay_buffer(adds) for adds in range(3)}
    tensors = {"tensors": trajectories().to("cpu"), "replay_tensors": replay_buffer(device="cpu")}
    for name, value in (values() | buffers | tensors).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    states = {}
    for name, (sampler, draw) in samplers().items():
        first, state = draw(8).rewards.tolist(), sampler.state_dict()
        states[name] = {"first": first, "state": state, "next": draw(8).rewards.tolist()}
    dataset = loader()
    first, state = [x.rewards.tolist() for x in dataset], dataset.state_dict()
    states["loader"] = {"first": first, "state": state}
    states["loader"]["next"] = [x.rewards.tolist() for x in dataset]
    (folder / "states.json").write_text(json.dumps(states | {"draws": draws()}))
    (folder / "normalizer.json").write_text(values()["normalizer"].to_json())
    with warnings.catch_warnings(action="ignore"):  # D4RL's layout has no cut runs
        for format, name in EXPORTS.items():
            gb.write(trajectories(format != "d4rl"), folder / name, format=format)
    with gb.DatasetWriter(folder / "dataset", NESTED_SPEC, fill_missing=True) as writer:
        writer.append(trajectories()[:2])
        writer.flush()
        writer.append(trajectories()[2].evolve(agent_infos={}))
    (folder / "dataset/.garage_batches.lock").unlink(missing_ok=True)
    # With a stand-in for the path, which would tie it to one machine.
    with gb.Dataset(folder / "dataset") as dataset:
        pickled = pickle.dumps(dataset, 0).replace(bytes(dataset.path), b"dataset")
    (folder / "dataset.pickle").write_bytes(pickled)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
