"""Clone a scripted CartPole expert from a stream of its episodes. Needs the `torch` extra.

    python examples/behaviour_cloning.py [--short] [--seed N]

The clone is judged in the environment, where a mean return of 475 counts as solved.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import garage_batches as gb
from garage_batches.torch import BatchDataset, to_torch


def expert(observations):
    """Push the cart under the pole, and gently back towards the middle."""
    return (observations @ [0.1, 0.3, 3.0, 1.0] > 0).astype(np.int64)


def collector(policy, seed):
    return gb.Collector(gym.make_vec("CartPole-v1", 10), policy, seed=seed)


def demonstrations(num_steps, seed):
    batches = []
    for batch in collector(expert, seed).stream(10):
        batches.append(batch)
        if sum(batch.num_steps for batch in batches) >= num_steps:
            return gb.EpisodeBatch.concatenate(*batches)


def main(short=False, seed=0):
    """Train, and return the clone's mean return."""
    torch.manual_seed(seed)
    episodes = demonstrations(5_000 if short else 50_000, seed)
    print(f"expert: mean return {episodes.total_rewards.mean():.1f}, {episodes.num_steps} steps")
    train, val = gb.train_val_split(episodes, 0.1, seed=seed)
    val = to_torch(val)
    normalizer = gb.Normalizer.fit(train)
    network = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)

    def logits(observations):
        return network(normalizer.normalize(torch.as_tensor(observations)))

    @torch.no_grad()
    def clone(observations):
        return logits(observations).argmax(-1)

    dataset = BatchDataset(gb.TransitionSampler(train, seed=seed), 128)
    for epoch in range(10):
        for batch in DataLoader(dataset, batch_size=None):
            optimizer.zero_grad()
            cross_entropy(logits(batch.observations), batch.actions).backward()
            optimizer.step()
        agreement = (clone(val.observations) == val.actions).float().mean()
        print(f"epoch {epoch}: agrees with the expert on {agreement:.1%} of held-out steps")

    returns = collector(clone, seed + 1000).episodes(10 if short else 100).total_rewards
    print(f"clone: mean return {returns.mean():.1f} over {len(returns)} episodes")
    return returns.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="use a tenth of the data")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
