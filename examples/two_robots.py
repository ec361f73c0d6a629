"""Train one policy on different robots. Needs the `torch` extra, Pillow, and each set's reader.

    python examples/two_robots.py PATH PATH [PATH ...] [--updates N] [--workers N] [--seed N]

Each path is a data set, in any format, whose observations have a `state` and a camera, and whose
actions are targets for the first entries of that state. A LeRobot folder of a humanoid and PushT's
zarr store are such a pair. Their cameras may differ in name and size, and their states in length.
"""

import argparse

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import garage_batches as gb
from garage_batches.torch import BatchDataset

CHUNK, SIDE, WIDTH = 8, 32, 48


def resize(frames):
    return np.stack([Image.fromarray(frame).resize((SIDE, SIDE)) for frame in frames])


def relative(windows):
    """Count each action of a chunk from the state at which the chunk begins."""
    start = windows.observations["state"][..., : windows.actions.shape[-1]]
    return windows.evolve(actions=windows.actions - start)


def pad(windows):
    """Give states and actions one width. `joints` is 1 at the entries that this robot moves."""

    def wide(x):
        return np.pad(x.astype(np.float32), [(0, 0), (0, 0), (0, WIDTH - x.shape[-1])])

    seen, actions = windows.observations, windows.actions
    padded = {"state": wide(seen["state"]), "joints": wide(np.ones_like(actions[:, :1]))}
    return windows.evolve(observations=seen | padded, actions=wide(actions))


def chunks(runs, *keys):
    """Windows of these observations, and of the relative actions that follow them."""
    offsets = {"observations": {key: [0] for key in keys}, "actions": range(CHUNK)}
    return gb.WindowSampler(runs, offsets=offsets, padding="repeat").map(relative)


def robot(path, seed):
    """One robot's samplers, for training and for validation, and its two normalizers."""
    dataset = gb.Dataset(path)
    space = dataset.env_spec.observation_space
    if not dataset.env_spec.action_space.shape[0] <= space["state"].shape[0] <= WIDTH:
        raise ValueError(f"{path} needs a state as long as its actions, and of at most {WIDTH}.")
    camera = next(key for key in space if len(space[key].shape) == 3)
    dataset = dataset.rename({camera: "camera"}).map(observations={"camera": resize})
    parts = gb.train_val_split(dataset, 0.2, seed=seed, lazy=True)
    states = gb.Normalizer.fit(parts[0], keys=["state"])
    actions = gb.Normalizer.fit(chunks(parts[0], "state"), "actions")  # decodes no frame
    train, val = (
        chunks(runs, "camera", "state").map(states.apply).map(actions.apply).map(pad)
        for runs in parts
    )
    return train, val, states, actions


class Policy(nn.Module):
    """From a frame, a state and the robot's joints to a chunk of normalised, relative actions."""

    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(
            nn.Linear(8 * (SIDE // 8) ** 2 + 2 * WIDTH, 256),
            nn.ReLU(),
            nn.Linear(256, CHUNK * WIDTH),
            nn.Unflatten(1, (CHUNK, WIDTH)),
        )

    def forward(self, seen):
        sight = self.eye(seen["camera"][:, 0].permute(0, 3, 1, 2) / 255)
        return self.head(torch.cat([sight, seen["state"][:, 0], seen["joints"][:, 0]], 1))

    def loss(self, windows):
        """The mean absolute error of each window over its real steps and joints, averaged."""
        real = windows.valids["actions"][..., None] * windows.observations["joints"]
        errors = (self(windows.observations) - windows.actions).abs() * real
        return (errors.sum((1, 2)) / real.sum((1, 2))).mean()


def main(paths, updates=300, workers=2, seed=0):
    """Train with an equal share of each batch for each robot. Returns the policy."""
    trains, vals, *_ = zip(*(robot(path, seed) for path in paths), strict=True)
    mixture = gb.Mixture(trains, [1] * len(paths), seed=seed)
    held_out = [val[:: max(len(val) // 64, 1)].to("cpu") for val in vals]
    torch.manual_seed(seed)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3)

    def report(when):
        errors = ", ".join(f"{policy.loss(windows).item():.3f}" for windows in held_out)
        print(f"{when}: held-out errors {errors}")

    report("before")
    batches = BatchDataset(mixture, 32, num_batches=updates)
    for windows in DataLoader(batches, batch_size=None, num_workers=workers):
        optimizer.zero_grad()
        policy.loss(windows).backward()
        optimizer.step()
    report(f"after {updates} updates")
    return policy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="a data set of each robot")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2, help="processes that decode frames")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # the network is small, and the workers need the other cores
    main(**vars(parser.parse_args()))
