"""What collecting and frame stacking cost.

Collecting: a policy that plays back random actions, so it costs next to nothing, against a bare
loop of the same policy and `env.step` that keeps nothing. Each is timed in CPU seconds per call
of `env.step`, over about 1,000 calls, in turn; the round with the median ratio is shown. Overhead
is the time per call beyond the bare loop's.

`drain`: a `Recorder` that is drained after every call, while one environment's episode stays open
and another's ends every ten steps. Ten times the calls should take ten times as long.

`apply`: against `.copy()` of a C-ordered array as large as the stacked observations. Stacks
joined on an inner axis are not C-ordered themselves: that axis is outermost in memory.

Memory: tracemalloc's peak while making a collector and one batch, against that batch's arrays.
"""

import functools
import itertools
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import garage_batches as gb
from benchmarks.harness import Row, episode_arguments, median_round, peak_bytes, race, report
from garage_batches.batches.runs import size_in_bytes

CALLS = 1024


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


def times_per_call(num_envs, vectorizer, rounds):
    """Seconds per `env.step`, [rounds, 3]: of the bare loop, of `segment` and of `episodes`."""
    envs = [gym.make_vec("CartPole-v1", num_envs, vectorizer) for _ in range(3)]
    envs[0].reset(seed=0)
    actions, calls = random_actions(num_envs), [0]

    def policy(observations):
        calls[0] += 1
        return actions[calls[0] % len(actions)]

    def bare():
        observations = None
        for _ in range(CALLS):
            observations, *_ = envs[0].step(policy(observations))

    def per_call(work):
        before, start = calls[0], time.process_time()
        work()
        return (time.process_time() - start) / (calls[0] - before)

    segments, episodes = (gb.Collector(env, policy, seed=0) for env in envs[1:])
    works = bare, lambda: segments.segment(CALLS), lambda: episodes.episodes(40 * num_envs)
    return np.array([[per_call(work) for work in works] for _ in range(rounds)])


def collecting():
    sync = times_per_call(8, "sync", 31)
    few, many = (times_per_call(n, "vector_entry_point", 11) for n in (8, 1024))
    for i, name in enumerate(("segment", "episodes"), 1):
        for work, times, target in (
            ("8 sync", sync, 1.25 if name == "segment" else 1.3),
            ("1,024 native", many, None),
        ):
            label = f"`{name}`, {work} CartPoles, per call"
            yield median_round(label, times[:, [i, 0]], "bare stepping", target)
        at_many, at_few = (np.median(times[:, i] - times[:, 0]) for times in (many, few))
        yield Row(f"`{name}`, overhead at 1,024 native CartPoles", at_many, "at 8", at_few, 2)


class Lasting(Screen):
    """Episodes of a fixed length."""

    def __init__(self, length):
        super().__init__(channels=1)
        self.length = length

    def reset(self, **options):
        outcome = super().reset(**options)
        self.left = self.length
        return outcome


def drain_time(calls):
    makers = [functools.partial(Lasting, length) for length in (10, calls)]
    recorder = gb.Recorder(gym.vector.SyncVectorEnv(makers))
    recorder.reset(seed=0)
    start = time.process_time()
    for _ in range(calls):
        recorder.step([0, 0])
        recorder.drain()
    return time.process_time() - start


def draining():
    rounds = [(drain_time(10_000), drain_time(1_000)) for _ in range(3)]
    yield median_round("`drain` after each of 10,000 calls", rounds, "of 1,000", 15)


def stacking():
    vectors = gb.EpisodeBatch(**episode_arguments((1000,) * 200))
    gray, colour = (
        gb.Collector(Screen(c), lambda _: 0, seed=0).episodes(n) for c, n in ((1, 40), (3, 12))
    )
    for work, batch, frames in (
        ("4 of 84 x 84, new axis", gray, gb.FrameStack(4)),
        ("4 of 84 x 84 x 1, last axis", gray, gb.FrameStack(4, axis=-1)),
        ("4 of 84 x 84 x 3, last axis", colour, gb.FrameStack(4, axis=-1)),
        ("4 of 17 floats, new axis", vectors, gb.FrameStack(4)),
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
        held = size_in_bytes(made[0])
        yield Row(f"Peak memory, `{method}`, 8 {name}", peak, "the batch", held, 2.2, "B")


def run():
    yield from collecting()
    yield from draining()
    yield from stacking()
    yield from memory()


if __name__ == "__main__":
    report(run())
