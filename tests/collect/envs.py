"""Small environments whose every value is known, and a plain loop to compare with."""

import copy
import functools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import garage_batches as gb

NEXT, SAME, DISABLED = MODES = tuple(
    AutoresetMode[name] for name in ("NEXT_STEP", "SAME_STEP", "DISABLED")
)
SCALAR = spaces.Box(-np.inf, np.inf, (), np.float32)
VECTOR = spaces.Box(-np.inf, np.inf, (2,), np.float32)
IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
NESTED = spaces.Dict(
    pixels=IMAGE,
    arm=spaces.Tuple([spaces.Discrete(7, start=-3), VECTOR]),
    switches=spaces.MultiBinary(2),
)


class Counter(gym.Env):
    """Episode k starts at `start + 10 * k` and counts up, paying 1, for its length in `lengths`.

    A negative length ends in a time-out. The infos are functions of the count.
    """

    observation_space = SCALAR
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(2,), start=0, step_info=None, reset_info=None):
        self.lengths, self.start, self.resets = list(lengths), start, 0
        self.step_info, self.reset_info = step_info, reset_info

    def observe(self):
        return np.array(self.count, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.lengths[self.resets % len(self.lengths)]
        self.count, self.resets = self.start + 10 * self.resets, self.resets + 1
        self.last = self.count + abs(self.length)
        return self.observe(), self.reset_info(self.count) if self.reset_info else {}

    def step(self, action):
        self.count += 1
        over = self.count == self.last
        info = self.step_info(self.count) if self.step_info else {}
        return self.observe(), 1.0, over and self.length > 0, over and self.length < 0, info


class Sampled(gym.Env):
    """Seeded samples of a space, in episodes that end either way, with infos that come and go."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space
        self.source = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.source.seed(int(self.np_random.integers(2**31)))
        return self.source.sample(), {"level": int(self.np_random.integers(9))}

    def step(self, action):
        luck = self.np_random.random()
        info = {"luck": luck, **({"rare": {"pair": np.full(2, luck)}} if luck > 0.8 else {})}
        return self.source.sample(), luck + action, luck < 0.15, 0.1 < luck < 0.3, info


def vector(makers, mode=NEXT, asynchronous=False, **options):
    return (AsyncVectorEnv if asynchronous else SyncVectorEnv)(
        makers, autoreset_mode=mode, **options
    )


def counters(*lengths, mode=NEXT, **options):
    """One Counter for each tuple of lengths. They start at 0, 100, 200 and so on."""
    makers = [functools.partial(Counter, own, 100 * i, **options) for i, own in enumerate(lengths)]
    return vector(makers, mode)


def constant(env, action=0):
    """A policy that always takes one action."""
    if isinstance(env, gym.vector.VectorEnv):
        action = np.array([action] * env.num_envs)
    return lambda observations: action


def seen(batch):
    """The T + 1 observations of each run, as lists."""
    runs = zip(batch.observations_list, batch.last_observations, strict=True)
    return [[*observations.tolist(), last.tolist()] for observations, last in runs]


def played(env, action, seed, count):
    """Episodes from a plain loop over a single environment, without infos."""
    paths = []
    for episode in range(count):
        observations, rewards, types = [env.reset(seed=None if episode else seed)[0]], [], []
        while not types or types[-1] < gb.StepType.TERMINAL:
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            rewards.append(np.float32(reward))
            types.append(2 if terminated else 3 if truncated else 1 if types else 0)
        actions = [action] * len(rewards)
        paths.append(
            {
                "observations": observations,
                "actions": actions,
                "rewards": rewards,
                "step_types": types,
            }
        )
    return gb.EpisodeBatch.from_list(gb.EnvSpec.from_env(env), paths)


def without_infos(batch):
    return batch.evolve(env_infos={}, agent_infos={}, episode_infos={})


def lists(infos):
    """Infos as nested dicts of lists."""
    return {key: lists(x) if isinstance(x, dict) else x.tolist() for key, x in infos.items()}
