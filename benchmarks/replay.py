"""What live replay costs. Unless it says otherwise, in full buffers of 1,000,000 x (17 + 6) floats.

The learner's loop: `add`, then 256 transitions as CPU tensors, over the recorded calls of gymnasium
environments, in buffers of 100,000 and 1,000,000 steps that have wrapped round. Each row is the
median, by CPU time, of rounds that alternate with the peer. `--loop` runs only these.

`add`: one call of `env.step` from 1 environment (with no batch axis) or 1,024, in episodes of
1,000 steps that start at different times. We check every value, and Stable-Baselines3's
`ReplayBuffer` checks none. Each timing is of many calls, and includes all the work that we defer.

Transitions: 256 of three steps, as CPU tensors, against its `NStepReplayBuffer`.

Priorities: drawing 256 one-step transitions with their weights, then updating their priorities,
against cpprb's `PrioritizedReplayBuffer`.

Atari: frames of 84 x 84 from ale-py under random play, 2,000 steps a game (`--steps` sets that),
added ten times over.
Memory is what tracemalloc finds a full buffer to hold, over its steps. Sampling 32 transitions with
stacks of 4 is set against zstandard's decompression of as many distinct frames, 5 for each.

A row is skipped if its peer is not installed.
"""

import argparse
import importlib.util
import itertools
import time
import tracemalloc
from unittest import mock

import gymnasium as gym
import numpy as np

import garage_batches as gb
from benchmarks.harness import Row, best_times, episode_arguments, median_round, race, report
from garage_batches.sampling import sum_tree

STEPS, BATCH, LENGTH = 1_000_000, 256, 1000
GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman")


def has(*modules):
    return all(map(importlib.util.find_spec, modules))


def full_buffer(episodes, capacity=STEPS, **options):
    buffer = gb.TrajectoryBuffer(episodes.env_spec, capacity, **options)
    buffer.extend(episodes)
    return buffer


def calls_of(episodes, num_envs):
    """Endless arguments for `add`, under next-step autoreset for a vector."""
    envs = num_envs or 1
    observations, actions, rewards = (
        x[: 16 * envs].reshape(16, envs, *x.shape[1:]).copy()
        for x in (episodes.observations, episodes.actions, episodes.rewards)
    )
    calls, never = [], np.zeros(envs, bool)
    for t in range(LENGTH + 1):
        ended = (np.arange(envs) + t) % (LENGTH + 1) == LENGTH
        calls.append((actions[t % 16], observations[t % 16], rewards[t % 16], never, ended))
    if num_envs is None:
        calls = [(a[0], o[0], float(r[0]), False, bool(ended[0])) for a, o, r, _, ended in calls]
    return itertools.cycle(calls)


def adder(buffer, episodes, num_envs):
    calls = calls_of(episodes, num_envs)
    buffer.start(episodes.observations[:num_envs] if num_envs else episodes.observations[0])

    def add():
        buffer.add(*(call := next(calls)), {})
        if call[-1] is True:
            buffer.start(call[1])

    return add


def their_buffer(cls, episodes, num_envs, **options):
    """A full buffer of Stable-Baselines3's."""
    spaces = episodes.env_spec.observation_space, episodes.env_spec.action_space
    buffer = cls(STEPS, *spaces, "cpu", n_envs=num_envs, **options)
    for name, x in (
        ("observations", episodes.observations),
        ("next_observations", episodes.next_observations),
        ("actions", episodes.actions),
        ("rewards", episodes.rewards),
        ("dones", episodes.terminals | episodes.timeouts),
        ("timeouts", episodes.timeouts),
    ):
        target = getattr(buffer, name)
        target[...] = x[: target.shape[0] * num_envs].reshape(target.shape)
    buffer.full = True
    return buffer


def against_stable_baselines(episodes):
    from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

    for num_envs, work, target in ((None, "1 environment", 2.5), (1024, "1,024 environments", 1.2)):
        mode = num_envs and gym.vector.AutoresetMode.NEXT_STEP
        buffer = full_buffer(episodes, num_envs=num_envs, autoreset_mode=mode)
        envs = num_envs or 1
        theirs, calls = their_buffer(ReplayBuffer, episodes, envs), calls_of(episodes, envs)
        infos = [{"TimeLimit.truncated": False} for _ in range(envs)]

        def their_add(theirs=theirs, calls=calls, infos=infos):
            actions, observations, rewards, _, dones = next(calls)
            theirs.add(observations, observations, actions, rewards, dones, infos)

        count = 100 if num_envs else 2048
        adds = adder(buffer, episodes, num_envs), their_add
        ours, peer = best_times(*(repeated(add, count) for add in adds), rounds=15)
        yield Row(f"`add`, {work}", ours / count, "Stable-Baselines3", peer / count, target)

    sampler = gb.TransitionSampler(full_buffer(episodes), n_steps=3, gamma=0.99, device="cpu")
    theirs = their_buffer(NStepReplayBuffer, episodes, 1, n_steps=3, gamma=0.99)
    yield race(
        "256 three-step transitions, as tensors",
        lambda: sampler.sample(BATCH),
        "`NStepReplayBuffer`",
        lambda: theirs.sample(BATCH),
        0.7,
    )


def repeated(function, count):
    def many():
        for _ in range(count):
            function()

    return many


def against_cpprb(episodes):
    import cpprb

    shapes = {"obs": {"shape": 17}, "act": {"shape": 6}, "next_obs": {"shape": 17}}
    theirs = cpprb.PrioritizedReplayBuffer(STEPS, shapes | {"rew": {}, "done": {}}, alpha=0.6)
    theirs.add(
        obs=episodes.observations.copy(),
        act=episodes.actions.copy(),
        next_obs=episodes.next_observations.copy(),
        rew=episodes.rewards.copy(),
        done=episodes.terminals.copy(),
    )
    ours = gb.Prioritized(gb.TransitionSampler(full_buffer(episodes)), alpha=0.6)
    priorities = np.random.default_rng(0).random(BATCH)

    def our_round():
        ours.update(ours.draw(BATCH, beta=0.4).ids, priorities)

    def their_round():
        theirs.update_priorities(theirs.sample(BATCH, beta=0.4)["indexes"], priorities)

    work = "Drawing and updating 256 priorities"
    if has("numba"):
        yield race(work, our_round, "cpprb", their_round, 0.5)
    with mock.patch.object(sum_tree, "kernels", lambda: sum_tree.IN_NUMPY):
        yield race(f"{work}, without numba", our_round, "cpprb", their_round, 1)


class Recording:
    """Some episodes of a real environment, to play into buffers again and again."""

    def __init__(self, name, num_envs, statistics):
        env = gym.make_vec(name, num_envs, "sync") if num_envs else gym.make(name)
        wrappers = gym.wrappers.vector if num_envs else gym.wrappers
        env = wrappers.RecordEpisodeStatistics(env) if statistics else env
        env.action_space.seed(0)
        self.spec, self.num_envs = gb.EnvSpec.from_env(env), num_envs
        self.first, self.calls = env.reset(seed=0)[0], []
        for _ in range(201 if num_envs else 200):  # one episode of Pendulum, and its reset
            call = (action := env.action_space.sample(), *env.step(action))
            self.calls.append((call, None if num_envs or not any(call[3:5]) else env.reset()[0]))

    def play(self, buffer, learn=lambda: None):
        buffer.start(self.first)
        for call, reset in self.calls:
            buffer.add(*call)
            if reset is not None:
                buffer.start(reset)
            learn()

    def wrapped_buffer(self, capacity):
        def make(size):
            mode = self.num_envs and "NextStep"
            return gb.TrajectoryBuffer(self.spec, size, num_envs=self.num_envs, autoreset_mode=mode)

        buffer = make(capacity)
        if self.num_envs:  # a segment fills it as `add` would, but sooner
            builder = gb.SegmentBuilder(self.spec, self.num_envs, 201, autoreset_mode="NextStep")
            self.play(builder)
            batch = builder.build()
        else:
            self.play(once := make(1000))
            batch = gb.TrajectoryBatch.concatenate(*[once.to_trajectories()] * 50)
        for _ in range(capacity // batch.num_steps + 2):
            buffer.extend(batch)
        return buffer

    def as_transitions(self):
        """The arguments of Stable-Baselines3's `add`."""
        transitions, before = [], self.first
        for (action, after, reward, terminated, truncated, _), reset in self.calls:
            arrays = before, after, action, reward, terminated | truncated
            infos = [{"TimeLimit.truncated": x} for x in np.ravel(truncated).tolist()]
            transitions.append((*(np.array(x if self.num_envs else [x]) for x in arrays), infos))
            before = after if reset is None else reset
        return transitions


def stable_baselines_loop(recording, capacity, **n_step):
    from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

    spaces = recording.spec.observation_space, recording.spec.action_space
    cls = NStepReplayBuffer if n_step else ReplayBuffer
    buffer = cls(capacity, *spaces, "cpu", n_envs=recording.num_envs or 1, **n_step)
    for transition in (transitions := recording.as_transitions()):
        buffer.add(*transition)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        array[...] = np.resize(array[: len(transitions)], array.shape)
    buffer.full = True

    def loop():
        for transition in transitions:
            buffer.add(*transition)
            buffer.sample(BATCH)

    return loop


def cpprb_loop(recording, capacity, priorities):
    import cpprb
    import torch

    transitions, names = recording.as_transitions(), ("obs", "next_obs", "act", "rew", "done")
    calls = [dict(zip(names, transition, strict=False)) for transition in transitions]
    shapes = {name: {"shape": x.size} for name, x in calls[0].items()}
    buffer = cpprb.PrioritizedReplayBuffer(capacity, shapes, alpha=0.6)
    block = {name: np.concatenate([call[name] for call in calls] * 50) for name in names}
    for _ in range(capacity // len(block["rew"]) + 2):
        buffer.add(**block)

    def loop():
        for call in calls:
            buffer.add(**call)
            sample = buffer.sample(BATCH, beta=0.4)
            for name in (*names, "weights"):
                torch.from_numpy(sample[name])
            buffer.update_priorities(sample["indexes"], priorities)

    return loop


def our_loop(recording, capacity, priorities=None, **n_step):
    buffer = recording.wrapped_buffer(capacity)
    sampler = gb.TransitionSampler(buffer, device="cpu", **n_step)
    if priorities is None:
        return lambda: recording.play(buffer, lambda: sampler.sample(BATCH))
    sampler = gb.Prioritized(sampler, alpha=0.6)
    return lambda: recording.play(
        buffer, lambda: sampler.update(sampler.draw(BATCH).ids, priorities)
    )


def cpu_time(function):
    start = time.process_time()
    function()
    return time.process_time() - start


THREE_STEPS = {"n_steps": 3, "gamma": 0.99}
PRIORITIES = {"priorities": np.random.default_rng(0).random(BATCH)}
LOOPS = [  # the work, the recording, the options and the target
    ("1 environment", ("Pendulum-v1", None, False), {}, 1),
    ("1 environment with episode statistics", ("Pendulum-v1", None, True), {}, 1.3),
    ("8 environments with episode statistics", ("Pendulum-v1", 8, True), {}, 1.3),
    ("256 environments", ("Pendulum-v1", 256, False), {}, 1),
    ("three steps", ("Pendulum-v1", None, False), THREE_STEPS, 0.6),
    ("priorities drawn and updated", ("Pendulum-v1", None, False), PRIORITIES, 0.5),
    ("1 CartPole, in short episodes", ("CartPole-v1", None, False), {}, None),
    ("8 CartPoles with episode statistics", ("CartPole-v1", 8, True), {}, None),
    ("256 CartPoles, with ends in every call", ("CartPole-v1", 256, False), {}, None),
]


def learners_loop(loops=LOOPS, capacities=(STEPS // 10, STEPS)):
    for work, arguments, options, target in loops:
        if not has("cpprb" if options is PRIORITIES else "stable_baselines3", "torch"):
            continue
        recording = Recording(*arguments)
        make, peer = (
            stable_baselines_loop,
            "`NStepReplayBuffer`" if options else "Stable-Baselines3",
        )
        make, peer = (cpprb_loop, "cpprb") if options is PRIORITIES else (make, peer)
        for capacity in capacities:
            pair = [loop(recording, capacity, **options) for loop in (our_loop, make)]
            rounds = [[cpu_time(loop) / len(recording.calls) for loop in pair] for _ in range(16)]
            yield median_round(
                f"`add`, then a draw: {work}, at {capacity:,}", rounds[1:], peer, target
            )


def by_size(episodes):
    def add_and_sample(capacity, prioritized):
        buffer = full_buffer(episodes, capacity)
        add = adder(buffer, episodes, None)
        sampler = gb.TransitionSampler(buffer, n_steps=3, gamma=0.99)
        sampler = gb.Prioritized(sampler) if prioritized else sampler
        return lambda: (add(), sampler.sample(BATCH))

    for prioritized, work in ((False, "a sample"), (True, "a prioritised sample")):
        large, small = (add_and_sample(size, prioritized) for size in (STEPS, 10_000))
        yield race(f"`add`, then {work}, at 1,000,000 steps", large, "at 10,000", small, 2)


def played(game, steps):
    """Runs of grey frames, every fourth, shrunk to 84 x 84 by the means of their areas."""
    import ale_py
    from PIL import Image

    gym.register_envs(ale_py)
    env = gym.wrappers.TransformObservation(
        gym.make(f"ALE/{game}-v5", obs_type="grayscale"),
        lambda frame: np.asarray(Image.fromarray(frame).resize((84, 84), Image.Resampling.BOX)),
        gym.spaces.Box(0, 255, (84, 84), np.uint8),
    )
    env.action_space.seed(0)
    runs = gb.Collector(env, lambda _: env.action_space.sample(), seed=0).segment(steps)
    return runs.to_trajectories().evolve(env_infos={})


def bytes_per_step(runs, capacity, compression):
    tracemalloc.start()
    buffer = gb.TrajectoryBuffer(runs.env_spec, capacity, compression=compression)
    for _ in range(-(-capacity // runs.num_steps)):
        buffer.extend(runs)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / buffer.num_steps, buffer


def atari(steps):
    import zstandard

    sizes, times = [], []
    for game in GAMES:
        runs = played(game, steps)
        size, buffer = bytes_per_step(runs, 10 * steps, "zstd")
        sampler = gb.TransitionSampler(buffer, frames=gb.FrameStack(4))
        records = [zstandard.compress(frame) for frame in buffer.to_trajectories().observations]
        decompress, rng = zstandard.ZstdDecompressor().decompress, np.random.default_rng(0)

        def decode(records=records, decompress=decompress, rng=rng):
            starts = rng.integers(len(records) - 5, size=32).tolist()
            return [decompress(x) for start in starts for x in records[start : start + 5]]

        sizes.append(size)
        times.append(best_times(lambda sampler=sampler: sampler.sample(32), decode))
    raw, frame = bytes_per_step(runs, 10 * steps, None)[0], runs.observations[0].nbytes
    yield Row("Memory for an Atari step, stacks of 4", raw, "a frame", frame, 1.1, "B")
    yield Row(
        "Memory for an Atari step with zstd, mean of four games",
        np.mean(sizes),
        "a frame",
        frame,
        0.11,
        "B",
    )
    ours, peer = np.mean(times, 0)
    yield Row("32 Atari transitions, stacks of 4, with zstd", ours, "bare decoding", peer, 1.5)


def run(atari_steps=2000):
    yield from learners_loop()
    episodes = gb.EpisodeBatch(**episode_arguments((LENGTH,) * (STEPS // LENGTH)))
    if has("stable_baselines3"):
        yield from against_stable_baselines(episodes)
    if has("cpprb"):
        yield from against_cpprb(episodes)
    yield from by_size(episodes)
    if has("ale_py", "zstandard", "PIL"):
        yield from atari(atari_steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000, help="Atari steps to play in each game")
    parser.add_argument("--loop", action="store_true", help="only the learner's loop")
    arguments = parser.parse_args()
    report(learners_loop() if arguments.loop else run(arguments.steps))
