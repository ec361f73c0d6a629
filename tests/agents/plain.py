"""Parallel environments, and a plain log of what each agent saw in them."""

import copy

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb


class Logged:
    """Keeps a dict for each life, by agent, from the raw calls of a parallel environment."""

    def __init__(self, env):
        self.env, self.lives, self._open = env, {}, {}

    def __getattr__(self, name):
        return getattr(self.env, name)

    def _begin(self, seen):
        for agent in self.env.agents:
            if agent not in self._open:
                life = {"seen": [copy.deepcopy(seen[agent])], "actions": [], "rewards": []}
                self._open[agent] = life | {"ending": "cut"}
                self.lives.setdefault(agent, []).append(self._open[agent])

    def reset(self, **options):
        seen, infos = self.env.reset(**options)
        self._open = {}
        self._begin(seen)
        return seen, infos

    def step(self, actions):
        assert list(actions) == list(self.env.agents)
        seen, rewards, terminated, truncated, _ = outcome = self.env.step(actions)
        for agent, action in actions.items():
            life = self._open[agent]
            life["seen"].append(copy.deepcopy(seen[agent]))
            life["actions"].append(action)
            life["rewards"].append(rewards[agent])
            if terminated[agent] or truncated[agent]:
                self._open.pop(agent)["ending"] = "terminated" if terminated[agent] else "timeout"
        self._begin(seen)
        return outcome


def assert_logged(agents, *envs):
    """Each agent's runs are the lives that these logged, in order."""
    assert set(agents) == set(envs[0].possible_agents)
    for agent, batch in agents.items():
        lives = [x for env in envs for x in env.lives.get(agent, ()) if x["actions"]]
        assert batch.lengths.tolist() == [len(life["actions"]) for life in lives]
        assert batch.from_reset.all() and not batch.unknown
        assert batch.env_spec.action_space == envs[0].action_space(agent)
        for run, life in zip(batch, lives, strict=True):
            seen = np.concatenate([run.observations, run.last_observations])
            np.testing.assert_array_equal(seen, np.array(life["seen"], seen.dtype))
            np.testing.assert_array_equal(run.actions, life["actions"])
            np.testing.assert_array_equal(run.rewards, np.float32(life["rewards"]))
            ending = "terminated" if run.terminals[-1] else "timeout" if run.timeouts[-1] else "cut"
            assert ending == life["ending"]


class Relay:
    """`plan` has each agent's lives as (first step, last step, ending). Each sees and earns its
    hundreds plus the time, and 0 is outside its space."""

    def __init__(self, plan=None):
        self.plan = plan or {
            "zed": [(0, 1, "terminated"), (3, 4, "timeout")],
            "amy": [(0, 2, "timeout")],
            "late": [(2, 5, "terminated")],
            "never": [],
        }
        self.possible_agents = list(self.plan)

    def observation_space(self, agent):
        return spaces.Box(1, 999, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2 + self.possible_agents.index(agent))

    def state(self):
        return np.array([self.time])

    def _value(self, agent):
        return 100 * (1 + self.possible_agents.index(agent)) + self.time

    def _move_to(self, time, leaving=()):
        self.time = time
        self.agents = [k for k, x in self.plan.items() if any(a <= time <= b for a, b, _ in x)]
        told = [*self.agents, *leaving]
        seen = {k: np.float32([self._value(k)]) for k in told}
        return seen, {k: {"clock": self._value(k)} for k in told}

    def reset(self, seed=None, options=None):
        return self._move_to(0)

    def step(self, actions):
        rewards = {agent: self._value(agent) for agent in self.agents}
        ends = {k: why for k, x in self.plan.items() for _, last, why in x if last == self.time}
        seen, infos = self._move_to(self.time + 1, ends)
        flags = [{k: ends.get(k) == why for k in seen} for why in ("terminated", "timeout")]
        return seen, rewards, *flags, infos

    def close(self):
        pass


def world_comm():
    """Six agents of three kinds, with different observation and action spaces."""
    return pytest.importorskip("mpe2.simple_world_comm_v3").parallel_env(max_cycles=5)


def zombies():
    """Knights and archers, whom the zombies kill one by one."""
    pytest.importorskip("pygame")
    module = pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies_v11")
    return module.parallel_env(spawn_delay=2, max_zombies=30, max_cycles=150)


def generated():
    """PettingZoo's own example of agents that join and die. It lists none beforehand, so one seed
    is played through to find them."""
    module = pytest.importorskip("pettingzoo.test.example_envs.generated_agents_parallel_v0")

    class Listed(module.parallel_env):
        def reset(self, seed=None, options=None):
            return super().reset(seed=3)

        def step(self, actions):
            self.num_steps += 1  # which it never does itself, and so would never end
            return super().step(actions)

    env = Listed(max_cycles=60)
    found = dict(env.reset()[0])
    while env.agents:
        found |= env.step(dict.fromkeys(env.agents, 0))[0]
    env.possible_agents = list(found)
    for name in ("observation_space", "action_space"):
        setattr(env, name, {agent: getattr(env, name)(agent) for agent in found}.__getitem__)
    return env


def collector(env):
    env.action_space.seed(0)
    return gb.Collector(env, lambda _: env.action_space.sample(), seed=0)
