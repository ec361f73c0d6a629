"""Train an action-chunk policy on a LeRobot folder. Needs the `torch` and `lerobot` extras.

    python examples/action_chunks.py [FOLDER] [--output DIR] [--updates N] [--short] [--seed N]

The policy sees each camera's latest frame and the last two states, and gives the next 8 actions.
With no folder it records a small one of its own, and the clone is judged in that environment.
Run it again with the same `--output`, and it resumes exactly where the last checkpoint was taken.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.utils.data import DataLoader

import garage_batches as gb
from garage_batches.torch import BatchDataset

CHUNK, EXECUTED, SIDE = 8, 4, 32


def load(folder, seed):
    """All the data code: batches to train on, batches to validate on, and the two normalizers."""
    dataset = gb.Dataset(folder)
    train, val = gb.train_val_split(dataset, 0.1, seed=seed, lazy=True)
    states = gb.Normalizer.fit(train, keys=["state"])
    actions = gb.Normalizer.fit(train, "actions", method="minmax")
    space = dataset.env_spec.observation_space
    cameras = {key: [0] for key in space if len(space[key].shape) == 3}
    offsets = {"observations": cameras | {"state": [-1, 0]}, "actions": range(CHUNK)}
    windows = functools.partial(gb.WindowSampler, offsets=offsets, padding="repeat", seed=seed)
    transform = functools.partial(prepare, states, actions)
    train_batches = BatchDataset(windows(train), 32, transform=transform)
    val_batches = BatchDataset(windows(val), 32, transform=transform, num_batches=4)
    return train_batches, val_batches, states, actions


def prepare(states, actions, windows):
    """In a loader's worker: the policy's inputs, its targets, and which of those are real."""
    targets = actions.normalize(windows.actions).float()
    return inputs(states, windows.observations), targets, windows.valids["actions"]


def inputs(states, observations):
    """[B, numbers] normalised states, and a list of small [B, channels, SIDE, SIDE] images."""
    seen = dict(states.normalize(observations))
    state = seen.pop("state").flatten(1).float()
    frames = [x[:, -1].permute(0, 3, 1, 2) / 255 for x in seen.values()]
    return state, [nn.functional.adaptive_avg_pool2d(x, SIDE) for x in frames]


class Policy(nn.Module):
    """Finds 8 points in each image, by a softmax over its pixels, and maps all to a chunk."""

    def __init__(self, state, images, chunk_shape):
        super().__init__()
        self.eyes = nn.ModuleList(nn.Conv2d(x.shape[1], 8, 4, stride=2, padding=1) for x in images)
        self.register_buffer("grid", torch.cartesian_prod(*[torch.linspace(-2, 2, SIDE // 2)] * 2))
        self.head = nn.Sequential(
            nn.Linear(state.shape[1] + 16 * len(images), 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, chunk_shape.numel()),
            nn.Unflatten(1, chunk_shape),
        )

    def forward(self, state, images):
        maps = (10 * eye(x).flatten(2) for eye, x in zip(self.eyes, images, strict=True))
        points = [(x.softmax(-1) @ self.grid).flatten(1) for x in maps]
        return self.head(torch.cat([state, *points], 1))

    def loss(self, seen, targets, valids):
        return (self(*seen) - targets)[valids].abs().mean()


def train(folder, checkpoint, updates, seed):
    """The trained policy, and the normalizers that it needs."""
    batches, val_batches, states, actions = load(folder, seed)
    val = list(val_batches)
    torch.manual_seed(seed)
    policy = Policy(*val[0][0], chunk_shape=val[0][1].shape[1:])
    optimizer, done = torch.optim.Adam(policy.parameters(), lr=3e-3), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        policy.load_state_dict(saved["policy"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
        print(f"resuming after update {done}")
    batches.set_epoch(done // len(batches), start_batch=done % len(batches))
    loader = DataLoader(batches, batch_size=None, num_workers=2, persistent_workers=True)
    epochs = (batch for _ in range(updates) for batch in loader)
    for update, batch in zip(range(done + 1, updates + 1), epochs, strict=False):
        optimizer.zero_grad()
        policy.loss(*batch).backward()
        optimizer.step()
        if update % 100 == 0 or update == updates:
            saved = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
            saved |= {"done": update, "states": states.to_json(), "actions": actions.to_json()}
            torch.save(saved, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
            error = np.mean([policy.loss(*batch).item() for batch in val])
            print(f"update {update}: held-out error {error:.3f}")
    return policy, states, actions


class Reach(gym.Env):
    """Move a hand to a target. The hand is only in the state, and the target only in the image."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (64, 64, 3), np.uint8), state=spaces.Box(0, 64, (2,))
    )
    action_space = spaces.Box(-3, 3, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.target = self.np_random.uniform(6, 58, (2, 2)).astype(np.float32)
        self.image = np.zeros((64, 64, 3), np.uint8)
        self.image[np.hypot(*(np.indices((64, 64)) - self.target[:, None, None])) < 5] = 255, 60, 0
        return {"image": self.image, "state": self.hand}, {}

    def step(self, action):
        self.hand = np.clip(self.hand + action, 0, 64)
        reached = bool(np.hypot(*(self.hand - self.target)) < 4)
        return {"image": self.image, "state": self.hand}, float(reached), reached, False, {}


def play(policy, env, num_episodes, seed):
    return gb.Collector(gym.wrappers.TimeLimit(env, 40), policy, seed=seed).episodes(num_episodes)


def record(folder, num_episodes, seed):
    """Write the episodes of an expert, which knows where the target is, with an unsteady hand."""
    env, rng = Reach(), np.random.default_rng(seed)

    def expert(_):
        return np.clip((env.target - env.hand) / 4 + rng.normal(0, 0.5, 2), -3, 3)

    episodes = play(expert, env, num_episodes, seed)
    gb.write(episodes, folder, format="lerobot", metadata={"fps": 10})
    print(f"expert: mean return {episodes.total_rewards.mean():.2f}, {episodes.num_steps} steps")


class Clone:
    """Acts on the first actions of each chunk, and then looks again."""

    def __init__(self, policy, states, actions):
        self.policy, self.states, self.actions = policy, states, actions

    def reset(self):
        self.plan = []

    @torch.no_grad()
    def __call__(self, stacks):
        if not self.plan:
            seen = inputs(self.states, {key: torch.tensor(x)[None] for key, x in stacks.items()})
            self.plan = list(self.actions.invert(self.policy(*seen))[0, :EXECUTED].clamp(-3, 3))
        return self.plan.pop(0)


def main(folder=None, output=None, updates=None, short=False, seed=0):
    """Train, judge the clone if the environment is ours, and return the policy."""
    with tempfile.TemporaryDirectory() as scratch:
        (output := Path(output or scratch)).mkdir(parents=True, exist_ok=True)
        data = folder or output / "reach"
        if not folder and not data.exists():
            record(data, 60 if short else 300, seed)
        trained = train(data, output / "checkpoint.pt", updates or (200 if short else 1000), seed)
    if not folder:
        # This frame stack is what the windows' offsets and padding gave in training.
        env = gb.FrameStack(2, padding="repeat").wrap(Reach())
        returns = play(Clone(*trained), env, 20 if short else 100, seed + 1000).total_rewards
        print(f"clone: mean return {returns.mean():.2f} over {len(returns)} episodes")
    return trained[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="a LeRobot data set with observation.state")
    parser.add_argument("--output", help="the folder for the checkpoint; by default, none is kept")
    parser.add_argument("--updates", type=int, help="how many to make in all")
    parser.add_argument("--short", action="store_true", help="a few seconds of training")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # the network is small, and the workers need the other cores
    main(**vars(parser.parse_args()))
