"""Sampling from 1,000,000 steps with 17 observation and 6 action floats, in 1,000 episodes.

Every timed call draws its own indices. Ours returns what the peer does: new arrays, or CPU tensors.

- Transitions: 256 from a `TransitionSampler` over the episodes and from a full `ReplayBuffer`.
  The peers' rings hold the same steps: cpprb's, Stable-Baselines3's (which returns tensors), and
  TorchRL's `TensorDictReplayBuffer` on a `LazyTensorStorage`.
- Windows: 256 of 20 steps with every field, next observations included. TorchRL's `SliceSampler`
  has `cache_values=True`. The bare gather is `take` at `start + arange(20)` on the same five
  arrays, with next observations stored, no masks and no regard for episodes.
- Stacks: 32 stacks of 4 frames of 84 x 84 bytes and their next stacks, from 20,000 steps, against
  two bare `take`s. Memory is the frames plus the peak of building the sampler and drawing once.
- Ten times the data: 10,000,000 steps against 1,000,000. Neither fits in the processor's cache,
  but the larger misses it more often, so a bare gather's own growth is given too.
"""

import functools
import logging

import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, best_times, episode_arguments, peak_bytes, race, report

FIELDS = ("observations", "actions", "rewards", "next_observations", "step_types")


def cpprb_sample(steps):
    import cpprb

    columns = {name: getattr(steps, name).astype(np.float32) for name in FIELDS}
    layout = {name: {"shape": x.shape[1:] or 1} for name, x in columns.items()}
    ring = cpprb.ReplayBuffer(len(steps), layout)
    ring.add(**columns)
    return lambda: ring.sample(256)


def sb3_sample(steps):
    from stable_baselines3.common.buffers import ReplayBuffer

    spec = steps.env_spec
    ring = ReplayBuffer(len(steps), spec.observation_space, spec.action_space, device="cpu")
    for name in FIELDS[:-1]:
        getattr(ring, name)[:, 0] = getattr(steps, name)
    ring.dones[:, 0], ring.timeouts[:, 0] = steps.terminals | steps.timeouts, steps.timeouts
    ring.full = True
    return lambda: ring.sample(256)


def torchrl_samples(episodes):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # it logs to stdout, amid the table
    count = episodes.num_steps
    columns = {name: torch.tensor(getattr(episodes, name)) for name in FIELDS}
    columns["episode"] = torch.tensor(np.repeat(np.arange(len(episodes)), episodes.lengths))
    slices = SliceSampler(slice_len=20, traj_key="episode", cache_values=True, truncated_key=None)
    rings = [
        TensorDictReplayBuffer(storage=LazyTensorStorage(count), **options)
        for options in ({}, {"sampler": slices})
    ]
    rings[0].extend(TensorDict({name: columns[name] for name in FIELDS}, count))
    rings[1].extend(TensorDict(columns, count))
    return lambda: rings[0].sample(256), lambda: rings[1].sample(256 * 20)


def bare_gather(arrays, offsets=None):
    rng = np.random.default_rng(0)

    def gather():
        rows = rng.integers(len(arrays[0]) - 20, size=256)
        rows = rows if offsets is None else rows[:, None] + offsets
        return [x.take(rows, 0) for x in arrays]

    return gather


def vectors():
    episodes = gb.EpisodeBatch(**episode_arguments())
    steps = episodes.to_time_steps()
    sampler = gb.TransitionSampler(episodes, seed=0)
    ring = gb.ReplayBuffer(episodes.env_spec, len(steps), seed=0)
    ring.add(episodes)
    torchrl_steps, torchrl_slices = torchrl_samples(episodes)
    tensors = gb.TransitionSampler(episodes, seed=0, device="cpu")
    cpprb, sb3 = ("cpprb", cpprb_sample(steps)), ("Stable-Baselines3", sb3_sample(steps))
    windows = gb.WindowSampler(episodes, 20, seed=0)
    tensor_windows = gb.WindowSampler(episodes, 20, seed=0, device="cpu")
    bare = "bare gather", bare_gather([getattr(steps, name) for name in FIELDS], np.arange(20))

    def ring_tensors(count):
        return ring.sample_timesteps(count).to("cpu")

    for work, sample, peer, target in (
        ("transitions from episodes, as arrays", sampler.sample, cpprb, 1),
        ("transitions from episodes, as tensors", tensors.sample, sb3, 0.7),
        ("transitions from episodes, as tensors", tensors.sample, ("TorchRL", torchrl_steps), 0.5),
        ("transitions from the ring, as arrays", ring.sample_timesteps, cpprb, 1),
        ("transitions from the ring, then `to()`", ring_tensors, sb3, None),
        ("windows of 20, as tensors", tensor_windows.sample, ("TorchRL", torchrl_slices), 0.4),
        ("windows of 20, as arrays", windows.sample, bare, 2),
    ):
        yield race(f"256 {work}", functools.partial(sample, 256), *peer, target, rounds=21)


def long_sums():
    def summing(steps):
        episode = gb.EpisodeBatch(**episode_arguments([steps]))
        return lambda: gb.n_step(episode, steps, gamma=1)

    work = "`n_step` over a whole run of 200,000 steps"
    yield race(work, summing(200_000), "of 20,000", summing(20_000), 15)


def stacks():
    arguments = episode_arguments((1000,) * 20)
    rng = np.random.default_rng(0)
    arguments |= {
        "env_spec": gb.EnvSpec(
            spaces.Box(0, 255, (84, 84), np.uint8), arguments["env_spec"].action_space
        ),
        "observations": rng.integers(256, size=(20_000, 84, 84), dtype=np.uint8),
        "last_observations": rng.integers(256, size=(20, 84, 84), dtype=np.uint8),
    }
    episodes = gb.EpisodeBatch(**arguments)
    frames, offsets = episodes.observations, np.arange(4)

    def make():
        return gb.TransitionSampler(episodes, frames=gb.FrameStack(4), seed=0)

    def bare():
        rows = rng.integers(len(frames) - 4, size=32)[:, None] + offsets
        return frames.take(rows, 0), frames.take(rows + 1, 0)

    sampler, work = make(), "32 stacks of 4, with next stacks"
    yield race(work, lambda: sampler.sample(32), "bare gather", bare, 1.5, rounds=21)
    raw = frames.nbytes + episodes.last_observations.nbytes
    used = raw + peak_bytes(lambda: make().sample(32))
    yield Row(f"{work}: memory", used, "raw frames", raw, 1.1, "B")


def growth():
    small, large = (gb.EpisodeBatch(**episode_arguments((1000,) * n)) for n in (1000, 10_000))

    def transitions(batch):
        sampler = gb.TransitionSampler(batch, seed=0)
        return lambda: sampler.sample(256)

    def windows(batch):
        sampler = gb.WindowSampler(batch, 20, seed=0)
        return lambda: sampler.sample(256)

    def bare(batch):
        return bare_gather([batch.observations, batch.actions, batch.rewards, batch.step_types])

    works = {"256 transitions": transitions, "256 windows of 20": windows, "Bare gather": bare}
    for work, make in works.items():
        ten, one = best_times(make(large), make(small), rounds=21)
        yield Row(f"{work}, ten times the data", ten, "1,000,000 steps", one, None)
        if make is not bare:
            ten, one = (peak_bytes(make(batch)) for batch in (large, small))
            yield Row(f"{work}, ten times the data: memory", ten, "1,000,000 steps", one, 1.1, "B")


def run():
    yield from vectors()
    yield from long_sums()
    yield from stacks()
    yield from growth()


if __name__ == "__main__":
    report(run())
