"""MAPPO on MPE's speaker and listener. Needs the `torch` extra and `mpe2`.

The speaker sees which landmark is the goal, and only the listener can move. Each has its own actor,
as their spaces differ. One critic sees the environment's state, and gives a value for each agent.
Yu et al. (2022), "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games".
"""

import argparse

import numpy as np
import torch
from mpe2 import simple_speaker_listener_v4
from torch import nn

import garage_batches as gb
from garage_batches.pettingzoo import JointEnv, by_agent

NUM_ENVS, EPISODES, REWARD_SCALE = 16, 48, 0.1


def make_env():
    return JointEnv([simple_speaker_listener_v4.parallel_env() for _ in range(NUM_ENVS)])


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Team(nn.Module):
    """Its arrays have an entry for each agent on their last axis, in the rewards' order."""

    def __init__(self, env):
        super().__init__()
        seen, acted = env.single_observation_space, env.single_action_space
        self.actors = nn.ModuleDict(
            {x: network(seen[x].shape[0], int(acted[x].n)) for x in env.possible_agents}
        )
        self.critic = network(env.reset()[1]["state"].shape[1], len(self.actors))

    def choices(self, observations):
        return {
            name: torch.distributions.Categorical(logits=actor(torch.as_tensor(observations[name])))
            for name, actor in self.actors.items()
        }

    @torch.no_grad()
    def act(self, observations):
        choices = self.choices(observations)
        actions = {name: x.sample() for name, x in choices.items()}
        return gb.PolicyStep(actions, {"log_probs": log_probs(choices, actions)})


def log_probs(choices, actions):
    return torch.stack([x.log_prob(actions[name]) for name, x in choices.items()], -1)


@torch.no_grad()
def with_targets(team, episodes):
    infos = episodes.env_infos
    values = team.critic(infos["state"])
    advantages = gb.gae(
        episodes.evolve(rewards=REWARD_SCALE * episodes.rewards),
        values,
        gamma=0.9 * ~infos["terminated"],  # an agent's sum stops where it dies
        gae_lambda=0.9 * ~infos["truncated"],
        last_values=team.critic(infos["next_state"][episodes.lengths.cumsum(0) - 1]),
    )
    return episodes.with_agent_infos(advantages=advantages, targets=advantages + values)


def loss(team, steps):
    infos, choices = steps.agent_infos, team.choices(steps.observations)
    advantages = gb.normalize_advantages(infos["advantages"])
    ratios = (log_probs(choices, steps.actions) - infos["log_probs"]).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    entropies = torch.stack([x.entropy() for x in choices.values()], -1)
    errors = (team.critic(steps.env_infos["state"]) - infos["targets"]).square()
    return (errors - gains - 0.01 * entropies)[steps.env_infos["alive"]].mean()


def report(who, env, policy, episodes, seed):
    runs = by_agent(gb.Collector(env, policy, seed=seed).episodes(episodes))["listener_0"]
    print(f"{who}: mean return {runs.total_rewards.mean():.1f}", flush=True)


def main(updates=100, episodes=200, seed=0):
    """Train, and judge random play and the team on the same starting positions."""
    torch.manual_seed(seed)
    rng, testing = np.random.default_rng(seed), make_env()
    testing.action_space.seed(seed)
    report("random play", testing, lambda _: testing.action_space.sample(), episodes, seed + 1)
    team = Team(env := make_env())
    optimizer = torch.optim.Adam(team.parameters(), lr=2e-3)
    collector = gb.Collector(env, team.act, seed=seed)
    for update in range(1, updates + 1):
        batch = with_targets(team, collector.episodes(EPISODES).to("cpu"))
        for _ in range(6):
            for steps in gb.minibatches(batch, 400, seed=rng):
                optimizer.zero_grad()
                loss(team, steps).backward()
                nn.utils.clip_grad_norm_(team.parameters(), 0.5)
                optimizer.step()
        if update % 20 == 0 or update == updates:
            report(f"after {update} updates", testing, team.act, episodes, seed + 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    main(**vars(parser.parse_args()))
