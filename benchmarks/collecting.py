"""What collecting and frame stacking cost.

Collecting: a policy that plays back random actions, so it costs next to nothing, against a bare
loop of the same policy and `env.step` that keeps nothing. `episodes` is timed per call of
`env.step`. Overhead is the time per call beyond the bare loop's.

`apply`: against `.copy()` of a C-ordered array as large as the stacked observations.

Memory: tracemalloc's peak while making a collector and one batch, against that batch's arrays.
"""

import functools
import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, best_times, episode_arguments, peak_bytes, race, report
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents

CALLS = 512


class Screen(gym.Env):
    """Episodes of 50 to 150 blank frames."""

    action_space = spaces.Discrete(2)

    def __init__(self, channels=3):
        self.observation_space = spaces.Box(0, 255, (84, 84, channels), np.uint8)
        self.frame = np.zeros((84, 84, channels), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(50, 151)
        return self.frame, {}

    def step(self, action):
        self.left -= 1
        return self.frame, 1.0, self.left == 0, False, {}


@functools.cache
def random_actions(num_envs):
    return list(np.random.default_rng(0).integers(2, size=(509, num_envs)))


def playback(env):
    actions = itertools.cycle(random_actions(env.num_envs))
    return lambda observations: next(actions)


def times_per_call(num_envs, vectorizer):
    """Seconds per `env.step` of the bare loop, of `segment` and of `episodes`."""
    envs = [gym.make_vec("CartPole-v1", num_envs, vectorizer) for _ in range(3)]
    policy = playback(envs[0])
    envs[0].reset(seed=0)
    segments = gb.Collector(envs[1], playback(envs[1]), seed=0)

    def bare():
        observations = None
        for _ in range(CALLS):
            observations, *_ = envs[0].step(policy(observations))

    calls = []

    def episodes():
        play = playback(envs[2])
        calls.clear()
        collector = gb.Collector(envs[2], lambda seen: calls.append(None) or play(seen), seed=0)
        collector.episodes(50 * num_envs)

    times = best_times(bare, lambda: segments.segment(CALLS), episodes, rounds=15)
    return np.divide(times, [CALLS, CALLS, len(calls)])


def collecting():
    bare, *ours = times_per_call(8, "sync")
    names = ("segment", "episodes")
    for name, time in zip(names, ours, strict=True):
        yield Row(f"`{name}`, 8 sync CartPoles, per call", time, "bare stepping", bare, 1.3)
    few, many = (times_per_call(n, "vector_entry_point") for n in (8, 1024))
    for i, name in enumerate(names, 1):
        work = f"`{name}`, 1,024 native CartPoles"
        yield Row(f"{work}, per call", many[i], "bare stepping", many[0], None)
        yield Row(f"{work}, overhead", many[i] - many[0], "overhead at 8", few[i] - few[0], 2)


def stacking():
    vectors = gb.EpisodeBatch(**episode_arguments((1000,) * 200))
    gray, colour = (
        gb.Collector(Screen(c), lambda _: 0, seed=0).episodes(n) for c, n in ((1, 40), (3, 12))
    )
    for work, batch, frames in (
        ("4 of 84 x 84, new axis", gray, gb.FrameStack(4)),
        ("4 of 84 x 84 x 1, last axis", gray, gb.FrameStack(4, axis=-1)),
        ("4 of 84 x 84 x 3, last axis", colour, gb.FrameStack(4, axis=-1)),
        ("10 of 17 floats, axis 0", vectors, gb.FrameStack(10, "repeat", 0)),
    ):
        result = frames.apply(batch).observations.copy(order="C")
        apply = functools.partial(frames.apply, batch)
        yield race(f"`apply`, {work}", apply, "copy of the result", result.copy, 1.5, rounds=5)


def memory():
    cartpoles = gym.make_vec("CartPole-v1", 8, "sync")
    screens = gym.vector.SyncVectorEnv([Screen] * 8)
    for name, env, method, size in (
        ("CartPoles", cartpoles, "episodes", 3000),
        ("CartPoles", cartpoles, "segment", 4096),
        ("image environments", screens, "episodes", 40),
        ("image environments", screens, "segment", 256),
    ):
        made, policy = [], playback(env)

        def collect(env=env, method=method, size=size, made=made, policy=policy):
            made.append(getattr(gb.Collector(env, policy, seed=0), method)(size))

        peak = peak_bytes(collect)
        held = sum(x.nbytes for _, x in leaves(contents(made[0])))
        yield Row(f"Peak memory, `{method}`, 8 {name}", peak, "the batch", held, 2.2, "B")


def run():
    yield from collecting()
    yield from stacking()
    yield from memory()


if __name__ == "__main__":
    report(run())
