"""Solve CartPole with n-step, prioritised double DQN. Needs the `torch` extra.

    python examples/dqn_cartpole.py [--short] [--seed N]

Eight environments fill one `TrajectoryBuffer`, and the learner draws from it between their steps.
It stops once the greedy policy averages 475 over 100 episodes, which is CartPole-v1's mark.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import garage_batches as gb

GAMMA, NUM_ENVS, SOLVED = 0.99, 8, 475
SCALE = torch.tensor([1.0, 1.0, 10.0, 1.0])  # the pole's angle stays within 0.21


def judge(policy, num_episodes, seed):
    collector = gb.Collector(gym.make_vec("CartPole-v1", 10), policy, seed=seed)
    return collector.episodes(num_episodes).total_rewards.mean()


def main(short=False, seed=0):
    """Train, and return the greedy policy's mean return."""
    torch.manual_seed(seed)
    rng, calls = np.random.default_rng(seed), 500 if short else 20_000
    online = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    lagging = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3)

    @torch.no_grad()
    def greedy(observations):
        return online(torch.from_numpy(observations) * SCALE).argmax(1).numpy()

    def learn(draw):
        """One update. Returns each item's absolute error."""
        batch = draw.batch
        with torch.no_grad():
            following = batch.next_observations * SCALE
            values = lagging(following).gather(1, online(following).argmax(1, keepdim=True))[:, 0]
            # `discounts` is 0 after a fall, and GAMMA ** (steps taken) otherwise.
            targets = (1 - GAMMA) * batch.rewards + batch.discounts * values
        errors = (
            online(batch.observations * SCALE).gather(1, batch.actions[:, None])[:, 0] - targets
        )
        optimizer.zero_grad()
        (draw.weights * errors**2).mean().backward()
        optimizer.step()
        return errors.abs()

    env = gym.make_vec("CartPole-v1", NUM_ENVS, "sync")
    buffer = gb.TrajectoryBuffer(gb.EnvSpec.from_env(env), 50_000, num_envs=NUM_ENVS)
    sampler = gb.TransitionSampler(buffer, n_steps=5, gamma=GAMMA, device="cpu")
    prioritized = gb.Prioritized(sampler, alpha=0.6, seed=seed)

    observations, _ = env.reset(seed=seed)
    buffer.start(observations)
    for call in range(1, calls + 1):
        explores = rng.random(NUM_ENVS) < max(1 - call / 1000, 0.05)
        actions = np.where(explores, rng.integers(2, size=NUM_ENVS), greedy(observations))
        observations, *outcome = env.step(actions)
        buffer.add(actions, observations, *outcome)
        if call >= 50:
            draw = prioritized.draw(128, beta=0.4 + 0.6 * call / calls)
            prioritized.update(draw.ids, learn(draw) + 1e-4)
        if call % 50 == 0:
            lagging.load_state_dict(online.state_dict())
        if call % 500 == 0:
            score = judge(greedy, 10 if short else 100, seed + call)
            print(f"{call * NUM_ENVS:>7} steps: mean return {score:.1f}")
            if score >= SOLVED:
                break
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true", help="a few seconds of training")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
