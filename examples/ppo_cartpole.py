"""PPO on CartPole, from segments, `gae` and `minibatches`. Needs the `torch` extra.

It trains until 100 fresh episodes have a mean return of 475, or until it runs out of updates.
`--updates 2` makes a short run that only shows the loop working.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import garage_batches as gb
from garage_batches.torch import to_torch

NUM_ENVS, LENGTH, GOAL = 16, 128, 475


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(2), network(1)

    def distribution(self, observations):
        return torch.distributions.Categorical(logits=self.actor(observations))

    def value(self, observations):
        return self.critic(observations).squeeze(-1)

    @torch.no_grad()
    def act(self, observations):
        choices = self.distribution(torch.as_tensor(observations))
        actions = choices.sample()
        return gb.PolicyStep(actions, {"log_prob": choices.log_prob(actions)})


@torch.no_grad()
def with_targets(agent, segment):
    values = agent.value(segment.observations[:, :-1])
    advantages = gb.gae(
        segment,
        values,
        gamma=0.98,
        gae_lambda=0.9,
        last_values=agent.value(segment.last_observations),
        timeout_values=agent.value(segment.timeout_observations),  # a time limit is not a fall
    )
    return segment.with_agent_infos(advantage=advantages, target=advantages + values)


def loss(agent, steps):
    infos = steps.agent_infos
    advantages = gb.normalize_advantages(infos["advantage"])
    ratios = (
        agent.distribution(steps.observations).log_prob(steps.actions) - infos["log_prob"]
    ).exp()
    gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    return nn.functional.smooth_l1_loss(agent.value(steps.observations), infos["target"]) - gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=200, help="the most updates to make")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    rng = np.random.default_rng(options.seed)

    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    for_training, for_testing = np.random.SeedSequence(options.seed).spawn(2)
    training = gb.Collector(gym.make_vec("CartPole-v1", NUM_ENVS), agent.act, seed=for_training)
    testing = gb.Collector(gym.make_vec("CartPole-v1", 100), agent.act, seed=for_testing)

    for update in range(1, options.updates + 1):
        segment = with_targets(agent, to_torch(training.segment(LENGTH), device="cpu"))
        for _ in range(8):
            for steps in gb.minibatches(segment, 256, seed=rng):
                optimizer.zero_grad()
                loss(agent, steps).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
        if update % 5 == 0 or update == options.updates:
            mean_return = testing.episodes(100).total_rewards.mean()
            print(f"{update * NUM_ENVS * LENGTH} steps: mean return {mean_return:.1f}", flush=True)
            if mean_return >= GOAL:
                print(f"Reached {GOAL}.")
                return
    print(f"Stopped before reaching {GOAL}.")


if __name__ == "__main__":
    main()
