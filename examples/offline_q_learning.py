"""Learn CartPole offline from episodes of mixed quality. Needs the `torch` extra.

    python examples/offline_q_learning.py [--short] [--seed N]

Double Q-learning on 5-step transitions. The learner acts in the environment only to be judged.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import garage_batches as gb
from garage_batches.torch import to_torch

GAMMA = 0.99


def play(policy, num_episodes, seed):
    return gb.Collector(gym.make_vec("CartPole-v1", 10), policy, seed=seed).episodes(num_episodes)


def mixed_episodes(num_each, seed):
    """Episodes of a controller that watches only the pole, and acts at random ever more often."""
    rng = np.random.default_rng(seed)

    def episodes(noise):
        def policy(observations):
            sensible = observations[:, 2] + 0.3 * observations[:, 3] > 0
            guesses = rng.integers(2, size=len(observations))
            return np.where(rng.random(len(observations)) < noise, guesses, sensible)

        return play(policy, num_each, int(rng.integers(2**31)))

    return gb.EpisodeBatch.concatenate(*map(episodes, (0.5, 0.7, 0.85, 1.0)))


def main(short=False, seed=0):
    """Train, and return the mean returns of the data and of the learned policy."""
    torch.manual_seed(seed)
    data = mixed_episodes(50 if short else 250, seed)
    print(f"data: mean return {data.total_rewards.mean():.1f}, {data.num_steps} steps")
    normalizer = gb.Normalizer.fit(data)
    sampler = gb.TransitionSampler(to_torch(data), n_steps=5, gamma=GAMMA, seed=seed)
    online = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    lagging = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3)

    for update in range(1, (600 if short else 10_000) + 1):
        batch = sampler.sample(256)
        with torch.no_grad():
            following = normalizer.normalize(batch.next_observations)
            values = lagging(following).gather(1, online(following).argmax(1, keepdim=True))[:, 0]
            # `discounts` is 0 after a fall, and GAMMA ** (steps taken) otherwise.
            targets = (1 - GAMMA) * batch.rewards + batch.discounts * values
        q = online(normalizer.normalize(batch.observations)).gather(1, batch.actions[:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.mse_loss(q, targets).backward()
        optimizer.step()
        if update % 100 == 0:
            lagging.load_state_dict(online.state_dict())

    @torch.no_grad()
    def greedy(observations):
        return online(torch.from_numpy(normalizer.normalize(observations))).argmax(1)

    returns = play(greedy, 10 if short else 100, seed + 1000).total_rewards
    print(f"learner: mean return {returns.mean():.1f} over {len(returns)} episodes")
    return data.total_rewards.mean(), returns.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="a few seconds of training")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
