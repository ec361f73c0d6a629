import functools

import gymnasium as gym
import numpy as np
import pytest

import garage_batches as gb
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, assert_frozen
from tests.collect.envs import (
    DISABLED,
    MODES,
    NEXT,
    Counter,
    constant,
    counters,
    lists,
    seen,
    vector,
)

GAMES = [("CartPole-v1", 0), ("Pendulum-v1", np.float32([0.5]))]


def started(mode, num_envs=1, length=3):
    builder = gb.SegmentBuilder(SCALAR_SPEC, num_envs, length, autoreset_mode=mode)
    builder.start([0] * num_envs)
    return builder


def assert_equals_replay(segment, make, action):
    """Each row holds what its environment gives when stepped alone."""
    for i, row in enumerate(segment.evolve().split()):
        env, steps = make(), row.to_time_steps()
        observation, _ = env.reset(seed=i)
        for step in steps:
            following, reward, terminated, truncated, _ = env.step(action)
            assert np.array_equal(step.observations[0], observation)
            assert np.array_equal(step.next_observations[0], following)
            assert step.rewards[0] == np.float32(reward)
            assert (step.terminals[0], step.timeouts[0]) == (
                terminated,
                truncated and not terminated,
            )
            observation = env.reset()[0] if terminated or truncated else following
    assert segment.dones.any()
    assert (segment.rewards.dtype, segment.masks.dtype, segment.dones.dtype) == ("f4", "f4", "?")


def test_a_call_that_only_resets_is_an_invalid_slot():
    env = counters([2], [99])
    segment = gb.Collector(env, constant(env)).segment(5)
    assert segment.observations[0].tolist() == [0, 1, 2, 10, 11, 12]
    assert segment.valids.tolist() == [[True, True, False, True, True], [True] * 5]
    assert segment.step_types[0].tolist() == [FIRST, TERMINAL, MID, FIRST, TERMINAL]
    assert seen(segment.to_trajectories()) == [[0, 1, 2], [10, 11, 12], list(range(100, 106))]
    assert segment.to_trajectories().total_rewards.tolist() == [2, 2, 5]
    assert_frozen(segment)


def test_an_invalid_slot_pays_nothing_whatever_a_wrapper_adds():
    builder = started(NEXT)
    builder.add([0], [1], [5], [True], [True])
    builder.add([0], [10], [5], [False], [False])
    segment = builder.build()
    assert segment.rewards.tolist() == [[5, 0]]
    assert segment.step_types.tolist() == [[TERMINAL, MID]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "action"), GAMES)
def test_a_segment_equals_its_environments_replayed(name, action, mode):
    make = functools.partial(gym.make, name, max_episode_steps=10)
    env = vector([make] * 3, mode)
    collector = gb.Collector(env, constant(env, action), seed=[0, 1, 2])
    assert_equals_replay(collector.segment(30), make, action)


@pytest.mark.parametrize(("name", "action"), GAMES)
def test_stable_baselines_vector_environments(name, action):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    make = functools.partial(gym.make, name, max_episode_steps=10)
    env = vec_env.DummyVecEnv([make] * 3)
    env.seed(0)
    builder = gb.SegmentBuilder(gb.EnvSpec.from_env(env), 3, 30)
    builder.start(env.reset())
    actions = np.array([action] * 3)
    for t in range(30):
        builder.add(actions, *env.step(actions), agent_infos={"V": [t] * 3})
    segment = builder.build()
    assert_equals_replay(segment, make, action)
    assert segment.timeouts.any() and segment.valids.all()
    assert lists(segment.agent_infos) == {"V": [list(range(30))] * 3}
    assert segment.env_infos == {}


def test_the_older_style_with_plain_lists():
    builder = started(NEXT, num_envs=3)
    infos = [
        {"terminal_observation": 1, "TimeLimit.truncated": True, "lives": 2},
        {"TimeLimit.truncated": True},
        {"terminal_observation": 3},
    ]
    with pytest.raises(gb.BatchError, match=r"environment 1 .* no 'terminal_observation'"):
        builder.add([0] * 3, [10, 2, 30], [1] * 3, [True] * 3, None, infos)
    with pytest.raises(gb.BatchError, match="a list of 3 dicts"):
        builder.add([0] * 3, [10, 2, 30], [1] * 3, [False] * 3, None)
    builder.add([0] * 3, [10, 2, 30], [1] * 3, [True, False, True], None, infos)
    segment = builder.build()
    assert segment.step_types.tolist() == [[TIMEOUT], [FIRST], [TERMINAL]]
    assert segment.last_observations.tolist() == [1, 2, 3]
    assert lists(segment.env_infos) == {
        "lives": [[2], [0], [0]],
        "_lives": [[True], [False], [False]],
    }


@pytest.mark.parametrize("mode", [None, *MODES])
def test_segments_go_on_where_the_last_one_stopped(mode):
    def collector():
        env = counters([2, -1], [3], mode=mode) if mode else Counter([2, -1])
        return gb.Collector(env, constant(env))

    whole, pieces = collector().segment(12), collector()
    parts = [pieces.segment(length).evolve() for length in (2, 1, 1, 3, 5)]
    for name in ("step_types", "rewards", "valids", "episode_starts"):
        assert np.array_equal(np.hstack([getattr(p, name) for p in parts]), getattr(whole, name))
    observed = np.hstack([part.observations[:, :-1] for part in parts])
    assert np.array_equal(observed, whole.observations[:, :-1])


def test_a_segment_resets_on_request_and_after_episodes():
    collector = gb.Collector(Counter([5]), lambda _: 0)
    segments = [collector.segment(2), collector.segment(2), collector.segment(2, reset=True)]
    collector.episodes(1)
    segments.append(collector.segment(2))
    assert [s.observations[0, 0] for s in segments] == [0, 2, 10, 30]
    assert [s.from_reset[0] for s in segments] == [True, False, True, True]


def test_the_builder_takes_masked_resets():
    env = counters([1], [9], mode=DISABLED)
    builder = gb.SegmentBuilder(gb.EnvSpec.from_env(env), 2, 2, autoreset_mode=DISABLED)
    builder.start(env.reset()[0])
    builder.add([0, 0], *env.step([0, 0]))
    with pytest.raises(gb.BatchError, match="environment 0 has ended, and must be reset"):
        builder.add([0, 0], [0, 0], [0, 0], [False] * 2, [False] * 2)
    mask = np.array([True, False])
    observations, _ = env.reset(options={"reset_mask": mask})
    with pytest.raises(gb.BatchError, match="Environment 1 is in mid-episode"):
        builder.start(observations)
    builder.start(observations, mask=mask)
    builder.add([0, 0], *env.step([0, 0]))
    assert seen(builder.build().to_trajectories()) == [[0, 1], [10, 11], [100, 101, 102]]


def test_the_builder_refuses_calls_out_of_turn():
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 1)
    step = ([0], [1], [1], [False], [False])
    with pytest.raises(RuntimeError, match="a reset must come before"):
        builder.add(*step)
    with pytest.raises(RuntimeError, match="all the environments"):
        builder.start([0], mask=[True])
    builder.start([0])
    with pytest.raises(RuntimeError, match="at least one step"):
        builder.build()
    builder.add(*step)
    assert len(builder) == 1
    with pytest.raises(RuntimeError, match=r"Call build\(\) first"):
        builder.add(*step)


@pytest.mark.parametrize(
    ("position", "value", "field"),
    [
        (0, [0.0], "actions"),
        (1, [1, 1], "observations"),
        (2, [np.nan], "rewards"),
        (2, [[1]], "rewards"),
        (3, [2], "terminated"),
        (4, [0.5], "truncated"),
    ],
)
def test_a_refused_call_changes_nothing(position, value, field):
    good = [[1], [5], [2], [False], [False]]
    builder, untouched = started(NEXT), started(NEXT)
    with pytest.raises(gb.BatchError) as caught:
        builder.add(*good[:position], value, *good[position + 1 :], {"stale": [1]})
    assert caught.value.field == field
    builder.add(*good)
    untouched.add(*good)
    assert builder.build() == untouched.build()
