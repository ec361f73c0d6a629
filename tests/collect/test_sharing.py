"""Several collectors: their seeds, and their turns on one environment."""

import copy

import gymnasium as gym
import numpy as np
import pytest

import garage_batches as gb
from tests.collect import envs
from tests.collect.envs import MODES, Counter, constant, counters, seen, vector


def first_observations(seed, num_envs=4, mode="sync"):
    env = gym.make_vec("CartPole-v1", num_envs, mode)
    batch = gb.Collector(env, constant(env), seed).episodes(num_envs)
    return [tuple(observations[0]) for observations in batch.observations_list]


def test_different_seeds_share_no_episode_whatever_the_number_of_environments():
    seeds = [*enumerate([4, 4, 1, 8, 2, 1]), *((x, 4) for x in np.random.SeedSequence(0).spawn(2))]
    firsts = [x for seed, num_envs in seeds for x in first_observations(seed, num_envs)]
    assert len(set(firsts)) == len(firsts) == 28
    assert first_observations(1) == first_observations(np.int64(1)) == firsts[4:8]


@pytest.mark.parametrize("seeds", [[3, 4, 5], (9, 2, 9), range(3), np.array([7, 1, 2])])
def test_a_list_gives_each_member_its_own_seed(seeds):
    expected = [tuple(gym.make("CartPole-v1").reset(seed=int(seed))[0]) for seed in seeds]
    assert first_observations(seeds, 3) == expected


def test_consecutive_seeds_suit_a_native_vector_environment_and_a_single_one():
    expected, _ = gym.make_vec("CartPole-v1", 3).reset(seed=5)
    assert first_observations([5, 6, 7], 3, "vector_entry_point") == list(map(tuple, expected))
    env = gym.make("CartPole-v1")
    assert gb.Collector(env, constant(env), [5]).episodes(2) == envs.played(env, 0, 5, 2)


@pytest.mark.parametrize("seeds", [[], [1], [1, 2, 3], [1, 2.0], "12"])
def test_a_list_needs_an_integer_for_each_member(seeds):
    with pytest.raises(ValueError, match="an integer for each of the 2 environments"):
        gb.Collector(counters([1], [1]), lambda _: [0, 0], seeds)


@pytest.mark.parametrize("wrap", [lambda env: env, gb.Recorder, gb.FrameStack(1).wrap])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_segment_after_another_collectors_turn_begins_at_a_reset(mode, wrap):
    env = counters([9], mode=mode) if mode else Counter([9])
    one, other = gb.Collector(wrap(env), constant(env)), gb.Collector(env, constant(env))
    segments = [collector.segment(2) for collector in (one, one, other, one, one, other)]
    assert [segment.observations.ravel().tolist() for segment in segments] == [
        [0, 1, 2],
        [2, 3, 4],
        [10, 11, 12],
        [20, 21, 22],
        [22, 23, 24],
        [30, 31, 32],
    ]
    assert [segment.from_reset[0] for segment in segments] == [1, 0, 1, 1, 0, 1]


def test_a_worker_that_resets_twice_after_another_collectors_episode_gives_no_false_step():
    env = vector([Counter], asynchronous=True, shared_memory=False)
    batches = [seen(gb.Collector(env, constant(env)).episodes(1)) for _ in range(2)]
    env.close()
    assert batches == [[[0, 1, 2]], [[20, 21, 22]]]


def test_a_recorder_refuses_to_step_across_anothers_reset():
    env = Counter([9])
    recorder = gb.Recorder(env)
    recorder.reset()
    recorder.step(0)
    gb.Collector(env, constant(env)).segment(1)
    with pytest.raises(RuntimeError, match=r"has reset the environment.*Call reset\(\)"):
        recorder.step(0)
    recorder.reset()
    recorder.step(0)
    assert seen(recorder.drain(cut=True)) == [[0, 1], [20, 21]]


def test_a_copied_collector_goes_on_in_its_own_environment():
    collector = gb.Collector(Counter([9]), lambda _: 0)
    collector.segment(2)
    copied = copy.deepcopy(collector)
    collector.episodes(1)
    assert copied.segment(2).observations.tolist() == [[2, 3, 4]]
