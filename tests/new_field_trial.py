"""What test_new_field.py runs on a package whose steps have `weights`, by default 1."""

import importlib.util
import pickle
import sys
from pathlib import Path

import gymnasium
import numpy as np

import garage_batches as gb

RELEASED = Path(sys.argv[1])
FORMATS = {"minari": "minari", "d4rl": "d4rl.hdf5", "parquet": "steps.parquet"}
if not all(map(importlib.util.find_spec, ["h5py", "pyarrow"])):
    FORMATS = {}


def has_default(batch):
    return batch.weights.shape == batch.rewards.shape and (batch.weights == 1).all()


def follows_its_step(batch):
    return (batch.weights == batch.observations[..., 0]).all()


envs = gymnasium.make_vec("CartPole-v1", 2)
collector = gb.Collector(envs, lambda _: [0, 1], seed=0)
episodes, segment = collector.episodes(4), collector.segment(20)
older = [episodes, segment, gb.load(RELEASED / "dataset"), gb.Dataset(RELEASED / "dataset")[:]]
older += [gb.TransitionSampler(gb.Dataset(RELEASED / "dataset")).sample(4)]
older += [gb.WindowSampler(gb.Dataset(RELEASED / "dataset"), 2).sample(4)]
older += [gb.read(RELEASED / name) for name in FORMATS.values()]
if np.__version__ >= "2":
    older += [pickle.loads((RELEASED / f"{x}.pickle").read_bytes()) for x in ("segment", "windows")]
    older += [pickle.loads((RELEASED / "replay_2.pickle").read_bytes()).sample_timesteps(4)]
older += [gb.TrajectoryBuffer.load(RELEASED.parent / "0.2.0/buffer_single").to_trajectories()]
for number, batch in enumerate(older):
    assert has_default(batch), number

episodes = episodes.evolve(weights=episodes.observations[:, 0])
segment = segment.evolve(weights=segment.observations[:, :-1, 0])
buffer = gb.ReplayBuffer(episodes.env_spec, 100)
buffer.add(episodes)
live = gb.TrajectoryBuffer(episodes.env_spec, 40, num_envs=2)
live.extend(episodes)
live.extend(segment[:, :9])
live.save("buffer")
gb.save(episodes, "folder")
for format, name in FORMATS.items():
    gb.write(episodes, name, format=format)
derived = [
    gb.EpisodeBatch.concatenate(*episodes.split())[::-1],
    gb.EpisodeBatch.from_list(episodes.env_spec, episodes.to_list()),
    segment.to_trajectories(),
    next(gb.minibatches(segment, 8)),
    gb.n_step(episodes, 3, gamma=0.9),
    gb.WindowSampler(gb.Dataset("folder"), 3).sample(8),
    buffer.sample_timesteps(8),
    gb.TransitionSampler(buffer).sample(8),
    live.to_trajectories(),
    gb.TransitionSampler(live).sample(8),
    gb.TransitionSampler(live, n_steps=3, gamma=0.9).sample(8),
    gb.TransitionSampler(live, n_steps=30, gamma=0.9).sample(8),
    gb.WindowSampler(live, 3).sample(8),
    gb.TrajectoryBuffer.load("buffer").to_trajectories(),
    pickle.loads(pickle.dumps(live)).to_trajectories(),
    gb.load("folder"),
    *map(gb.read, ["folder", *FORMATS.values()]),
]
for number, batch in enumerate(derived):
    assert follows_its_step(batch), number

live.start(envs.reset()[0])
for _ in range(20):  # over all that it held, with a read after each call
    live.add([0, 1], *envs.step(np.arange(2)))
    held = live.to_trajectories()
assert has_default(held)

try:
    episodes.evolve(weights=np.full(episodes.num_steps, np.nan))
except gb.BatchError as error:
    assert error.field == "weights"
else:
    raise AssertionError("the new field is not checked")
