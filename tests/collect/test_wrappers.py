import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from tests.collect import envs
from tests.collect.envs import MODES, Counter, Sampled, constant, counters, seen, vector

SPACES = [
    (envs.SCALAR, 1),
    (spaces.Box(1, 2, (3,), np.float64), 1),
    (spaces.Discrete(3, start=2), 1),
    (spaces.Box(0, 255, (3, 2, 1), np.uint8), 3),
    (envs.IMAGE, 3),
    (envs.NESTED, 1),
    (spaces.Dict(red=spaces.Box(0, 1, (2, 3)), blue=spaces.MultiDiscrete([[2, 3]])), 2),
]


@st.composite
def stackings(draw):
    space, axes = draw(st.sampled_from(SPACES))
    axis = draw(st.sampled_from([None, *range(-axes, axes)]))
    return space, draw(st.integers(1, 5)), axis


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("padding", ["zero", "repeat"])
@given(stacking=stackings(), seed=st.integers(0, 99))
def test_what_the_policy_saw_equals_apply_on_the_raw_recording(mode, padding, stacking, seed):
    space, size, axis = stacking
    frames, make = gb.FrameStack(size, padding, axis), functools.partial(Sampled, space)
    raw = gb.Recorder(vector([make] * 2, mode) if mode else make())
    env = gb.Recorder(frames.wrap(raw))
    act = constant(env)

    def policy(observations):
        assert env.observation_space.contains(observations)
        return act(observations)

    gb.Collector(env, policy, seed).episodes(3)
    assert env.drain(cut=True) == frames.apply(raw.drain(cut=True)).evolve()


@pytest.mark.parametrize(("padding", "theirs"), [("zero", "zero"), ("repeat", "reset")])
@given(
    space=st.sampled_from(
        [envs.VECTOR, envs.IMAGE, spaces.Dict(a=envs.VECTOR, b=spaces.Discrete(3))]
    ),
    size=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_a_new_axis_equals_gymnasiums_stack(padding, theirs, space, size, seed):
    peer = gym.wrappers.FrameStackObservation(Sampled(space), size, padding_type=theirs)
    frames = gb.FrameStack(size, padding)
    expected = envs.played(peer, 0, seed, 2)
    assert envs.played(frames.wrap(Sampled(space)), 0, seed, 2) == expected
    assert frames.apply(envs.played(Sampled(space), 0, seed, 2)) == expected


@pytest.mark.parametrize("axis", range(-3, 3))
def test_an_axis_means_what_it_does_to_concatenate(axis):
    raw = gb.Recorder(Sampled(envs.IMAGE))
    env = gb.FrameStack(3, axis=axis).wrap(raw)
    env.reset(seed=0)
    stack, *_ = env.step(0)
    run = raw.drain(cut=True)
    first, second = run.observations[0], run.last_observations[0]
    assert np.array_equal(stack, np.concatenate([0 * first, first, second], axis))
    assert stack.flags.c_contiguous


@pytest.mark.parametrize("mode", MODES)
def test_each_environment_has_its_own_history(mode):
    env = gb.FrameStack(2, "repeat").wrap(counters([1], [2], mode=mode))
    assert seen(gb.Collector(env, constant(env)).episodes(3)) == [
        [[0, 0], [0, 1]],
        [[10, 10], [10, 11]],
        [[100, 100], [100, 101], [101, 102]],
    ]


def test_changing_a_stack_changes_no_later_one():
    env = gb.FrameStack(2).wrap(Counter([5], start=1))
    env.reset()[0][:] = -1
    kept, *_ = env.step(0)
    env.step(0)[0][:] = -1
    assert (kept.tolist(), env.step(0)[0].tolist()) == ([1, 2], [3, 4])


def test_a_frame_that_a_cast_would_change_is_refused():
    env = Counter(start=255)
    env.observation_space = spaces.Box(0, 255, (), np.uint8)
    env.observe = lambda: env.count
    stacked = gb.FrameStack(2).wrap(env)
    assert stacked.reset()[0].dtype == np.uint8
    with pytest.raises(gb.BatchError, match="At step 0 of environment 0: observations has 256"):
        stacked.step(0)
