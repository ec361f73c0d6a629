"""Vector simulators that reset as real libraries do, and that keep a true record of their steps."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tests.collect.envs import NEXT, SAME, SCALAR, Counter, vector

LENGTHS = ([3, -2, 4], [-4, 2], [5])


class Recorded(Counter):
    """Pays the count that it reaches. Its record has each step's two counts and its ending."""

    def __init__(self, lengths, start):
        super().__init__(lengths, start, step_info=lambda count: {"count": count})
        self.record = []

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        self.record.append((self.count - 1, self.count, terminated, truncated))
        return observation, float(self.count), terminated, truncated, info


def members(lengths=LENGTHS):
    return [Recorded(own, 1000 * i + 1) for i, own in enumerate(lengths)]


def gymnasiums(mode):
    return vector([lambda env=env: env for env in members()], mode)


class Simulator(gym.vector.VectorEnv):
    """Resets within the ending call. A subclass says what it then reports."""

    mode = SAME

    def __init__(self, declared=False, lengths=LENGTHS):
        self.envs, self.num_envs = members(lengths), len(lengths)
        self.metadata = {"autoreset_mode": self.mode} if declared else {}
        self.single_observation_space, self.single_action_space = SCALAR, spaces.Discrete(2)
        self.observation_space = batch_space(SCALAR, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed=None, options=None):
        return np.array([env.reset()[0] for env in self.envs]), {}

    def step(self, actions):
        steps = [env.step(0) for env in self.envs]
        finals, rewards, terminated, truncated = (np.array(x) for x in list(zip(*steps))[:4])  # noqa: B905
        observations, ended = finals.copy(), terminated | truncated
        for i in np.flatnonzero(ended):
            observations[i] = self.envs[i].reset()[0]
        return observations, rewards, terminated, truncated, self.report(finals, ended)


class ManiSkill(Simulator):
    """A batch of all the observations before the reset, and the infos from then."""

    def report(self, finals, ended):
        infos = {"count": finals.astype(int)}
        if not ended.any():
            return infos
        reports = {"final_observation": finals, "final_info": infos}
        marks = {"_final_observation": ended, "_final_info": ended}
        return {"count": np.where(ended, -1, infos["count"]), **reports, **marks}


class Gymnasium029(Simulator):
    """An object for each environment, which is None unless it ended."""

    def report(self, finals, ended):
        infos = {"count": finals.astype(int), "_count": ~ended}
        if ended.any():
            final_infos = [{"count": int(count)} for count in finals]
            for key, values in (("final_observation", finals), ("final_info", final_infos)):
                infos[key], infos[f"_{key}"] = np.full(self.num_envs, None), ended
                for i in np.flatnonzero(ended):
                    infos[key][i] = values[i]
        return infos


class IsaacLab(Simulator):
    """No final observation."""

    def report(self, finals, ended):
        return {}


class IsaacLabWithFinals(Simulator):
    """With `compute_final_obs`: a batch with no mark, in a dict that lasts from call to call."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extras = {}

    def report(self, finals, ended):
        if ended.any():
            self.extras["final_obs"] = finals
        return self.extras


class StableBaselines(Simulator):
    """A dict for each environment, as a `VecEnv` gives."""

    def report(self, finals, ended):
        infos = [{"count": int(count)} for count in finals]
        for i in np.flatnonzero(ended):
            infos[i]["terminal_observation"] = finals[i]
            infos[i]["TimeLimit.truncated"] = self.envs[i].record[-1][3]
        return infos


class EnvPool(Simulator, gym.Env):
    """Both kinds of environment at once, with one member's spaces. It resets in the next call."""

    mode = NEXT

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.observation_space, self.action_space = SCALAR, self.single_action_space

    def reset(self, *, seed=None, options=None):
        self.ended = [False] * self.num_envs
        return super().reset()

    def step(self, actions):
        steps = [
            (env.reset()[0], 0.0, False, False) if ended else env.step(0)[:4]
            for env, ended in zip(self.envs, self.ended, strict=True)
        ]
        observations, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        self.ended = terminated | truncated
        return observations, rewards, terminated, truncated, {"count": observations.astype(int)}


def true_record(env):
    return [step for member in env.unwrapped.envs for step in member.record]


def record_of(batch):
    """A batch's steps in the form of a true record, once its rewards and infos are checked."""
    steps = batch.evolve().to_time_steps()
    assert steps.rewards.tolist() == steps.next_observations.tolist()
    assert set(steps.env_infos) <= {"count"}
    assert steps.env_infos.get("count", steps.rewards).tolist() == steps.rewards.tolist()
    fields = steps.observations, steps.next_observations, steps.terminals, steps.timeouts
    return list(zip(*(x.tolist() for x in fields), strict=True))
