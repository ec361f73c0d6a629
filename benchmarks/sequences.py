"""What hindsight goals, segments and episodes cost to draw from a live buffer.

Hindsight: 256 transitions as CPU tensors, four fifths of them with a "future" goal, from 200,000
steps shaped as FetchPush's, in episodes of 50. The peer is Stable-Baselines3's `HerReplayBuffer`,
with the same reward function. Its row is skipped if that is not installed.

By size: the same draw from a full buffer of 1,000,000 steps and one of 10,000. Segments are
Dreamer's 16 rows of 64 steps, and episodes are drawn 32 at a time.
"""

import importlib.util

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import episode_arguments, race, report

BATCH, LENGTH = 256, 50
WIDTHS = {"achieved_goal": 3, "desired_goal": 3, "observation": 25}


class Push(gym.Env):
    observation_space = spaces.Dict(
        {k: spaces.Box(-np.inf, np.inf, (n,)) for k, n in WIDTHS.items()}
    )
    action_space = spaces.Box(-1, 1, (6,))

    @staticmethod
    def compute_reward(achieved, desired, infos):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goal_episodes(steps):
    """Episodes that all time out."""
    arguments, rng = episode_arguments([LENGTH] * (steps // LENGTH)), np.random.default_rng(0)
    for name, count in (("observations", steps), ("last_observations", steps // LENGTH)):
        arguments[name] = {k: rng.random((count, n), np.float32) for k, n in WIDTHS.items()}
    arguments["step_types"][LENGTH - 1 :: LENGTH] = gb.StepType.TIMEOUT
    return gb.EpisodeBatch(**arguments | {"env_spec": gb.EnvSpec.from_env(Push())})


def full_buffer(episodes, capacity):
    buffer = gb.TrajectoryBuffer(episodes.env_spec, capacity)
    for _ in range(capacity // episodes.num_steps + 1):
        buffer.extend(episodes)
    return buffer


def hindsight(buffer, **options):
    return gb.TransitionSampler(buffer, goals=gb.Hindsight(Push.compute_reward), **options)


def her_buffer(episodes):
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    steps, env = episodes.num_steps, DummyVecEnv([Push])
    buffer = HerReplayBuffer(steps, env.observation_space, env.action_space, env, "cpu")
    for key in WIDTHS:
        buffer.observations[key][:, 0] = episodes.observations[key]
        buffer.next_observations[key][:, 0] = episodes.next_observations[key]
    buffer.actions[:, 0], buffer.rewards[:, 0] = episodes.actions, episodes.rewards
    buffer.dones[:, 0] = buffer.timeouts[:, 0] = episodes.timeouts
    buffer.ep_start[:, 0], buffer.ep_length[:] = np.arange(steps) // LENGTH * LENGTH, LENGTH
    buffer.full = True
    return buffer


def run():
    episodes = goal_episodes(200_000)
    if importlib.util.find_spec("stable_baselines3"):
        ours = hindsight(full_buffer(episodes, episodes.num_steps), device="cpu")
        theirs = her_buffer(episodes)
        yield race(
            "256 transitions with hindsight goals, as tensors",
            lambda: ours.sample(BATCH),
            "`HerReplayBuffer`",
            lambda: theirs.sample(BATCH),
            0.5,
        )
    buffers = [full_buffer(episodes, capacity) for capacity in (1_000_000, 10_000)]
    for work, make, count in (
        ("256 transitions with hindsight goals", hindsight, BATCH),
        ("16 segments of 64 steps", lambda x: gb.SegmentSampler(x, 64), 16),
        ("32 episodes", gb.EpisodeSampler, 32),
    ):
        large, small = (lambda x=x, n=count: x.sample(n) for x in map(make, buffers))
        yield race(f"{work}, at 1,000,000 steps", large, "at 10,000", small, 2)


if __name__ == "__main__":
    report(run())
