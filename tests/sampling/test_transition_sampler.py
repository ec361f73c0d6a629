import json
import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import TERMINAL, TIMEOUT, assert_frozen, runs, two_episodes
from tests.sampling.plain import chi_square, numbered, segment


def test_indexing_gives_the_steps_in_order():
    batch = numbered([3, 1, 2], episode_infos={"task": [7, 8, 9]})
    steps = batch.to_time_steps()
    for source in (batch, steps):
        sampler = gb.TransitionSampler(source)
        assert len(sampler) == 6
        for key in (slice(None), slice(None, None, -2), -1, [5, 0, 0], steps.rewards > 2, []):
            assert sampler[key] == steps[key]
        with pytest.raises(IndexError, match="out of range"):
            sampler[[6]]


def test_a_sample_is_frozen_and_as_large_as_asked_for():
    sample = gb.TransitionSampler(two_episodes()).sample(100)
    assert len(sample) == 100
    assert sample.discounts is None
    assert_frozen(sample)


def test_steps_are_equally_likely_whatever_the_length_of_their_run():
    batch = numbered([1, 100, 4])
    drawn = gb.TransitionSampler(batch, seed=0).sample(100_000).observations
    assert 0.6 < chi_square(drawn, dict.fromkeys(batch.observations, 1)) < 1.5


@pytest.mark.parametrize("scale", [1, 1e-320, 2e307])
def test_steps_are_drawn_in_proportion_to_their_weights(scale):
    weights = np.array([0, 1, 2, 0, 8, 4, 0]) * scale
    drawn = gb.TransitionSampler(two_episodes(), weights=weights, seed=0).sample(50_000)
    assert chi_square(drawn.observations, {2: 1, 3: 2, 101: 8, 102: 4}) < 4


def test_a_segment_takes_weights_in_its_own_shape():
    sampler = gb.TransitionSampler(segment(), weights=[[0, 0, 9, 1], [0, 0, 0, 0]])
    assert len(sampler) == 7
    assert set(sampler.sample(20).observations) == {11}


@pytest.mark.parametrize(
    ("weights", "text"),
    [
        ([1, -1, 1], "-1 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([np.inf, 1, 1], "inf at row 0"),
        ([0, 0, 0], "all zero"),
        ([1, 1], r"shape \(2,\), but the source has 3 steps"),
        (["a", "b", "c"], "real numbers"),
    ],
)
def test_bad_weights(weights, text):
    with pytest.raises(ValueError, match=text):
        gb.TransitionSampler(numbered([2, 1]), weights=weights)


def test_bad_requests():
    batch = two_episodes()
    for empty in (batch[:0], batch.to_time_steps()[:0], segment()[:0]):
        with pytest.raises(ValueError, match="source is empty"):
            gb.TransitionSampler(empty)
    with pytest.raises(ValueError, match="needs gamma"):
        gb.TransitionSampler(batch, n_steps=2)
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        gb.TransitionSampler(batch).sample(0)
    with pytest.raises(TypeError, match="got a list"):
        gb.TransitionSampler([batch])
    with pytest.raises(TypeError, match="no order"):
        gb.TransitionSampler(batch.to_time_steps(), frames=gb.FrameStack(2))


def test_ready_discounts_come_along():
    steps = gb.n_step(two_episodes(), 3, gamma=0.5)
    assert gb.TransitionSampler(steps)[[4, 5]].discounts.tolist() == [0.125, 0.25]


@pytest.mark.parametrize(
    "make", [gb.TransitionSampler, lambda b, seed: gb.WindowSampler(b, 2, seed=seed)]
)
def test_the_stream_is_seeded_and_can_be_restored(make):
    sampler, same, other = (make(two_episodes(), seed=seed) for seed in (1, 1, 2))
    first = sampler.sample(50)
    assert first == same.sample(50) != other.sample(50)
    other.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    copied = pickle.loads(pickle.dumps(sampler))
    assert sampler.sample(50) == other.sample(50) == copied.sample(50) != first


@pytest.mark.parametrize(
    ("padding", "wanted"),
    [("zero", [[0, 0, 7], [0, 7, 8], [7, 8, 9]]), ("repeat", [[7, 7, 7], [7, 7, 8], [7, 8, 9]])],
)
def test_stacks_stay_within_their_episode(padding, wanted):
    batch = runs([[1, 2, 3], [7, 8, 9]], [TIMEOUT, TERMINAL])
    steps = gb.TransitionSampler(batch, frames=gb.FrameStack(3, padding=padding))[:]
    assert steps.observations[2:].tolist() == wanted[:2]
    assert steps.next_observations[1:].tolist() == [[1, 2, 3], *wanted[1:]]
    assert steps.env_spec.observation_space.shape == (3,)


def test_the_next_stack_follows_the_last_of_several_steps():
    sampler = gb.TransitionSampler(two_episodes(), n_steps=3, gamma=1, frames=gb.FrameStack(2))
    assert sampler[[0, 2, 4]].next_observations.tolist() == [[3, 4], [4, 5], [103, 104]]


def test_a_run_that_begins_in_mid_episode_is_not_padded():
    with pytest.raises(gb.BatchError, match="Run 1 begins in mid-episode") as caught:
        gb.TransitionSampler(numbered([2, 2], from_reset=[True, False]), frames=gb.FrameStack(2))
    assert (caught.value.field, caught.value.row) == ("from_reset", 1)


def test_each_frame_is_stored_once():
    batch = runs([np.arange(1001)], [TIMEOUT]).evolve(
        env_spec=gb.EnvSpec(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)),
        observations=np.ones((1000, 84, 84), np.uint8),
        last_observations=np.ones((1, 84, 84), np.uint8),
    )
    assert batch.observations.nbytes + batch.last_observations.nbytes == 7_063_056
    frames = gb.FrameStack(4)
    tracemalloc.start()
    sample = gb.TransitionSampler(batch, frames=frames, seed=0).sample(32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample.observations.nbytes == sample.next_observations.nbytes == 903_168
    assert peak < 2 * 903_168 + 500_000


def test_a_last_observation_in_a_wider_dtype_is_not_rounded():
    batch = numbered([2]).evolve(last_observations=np.array([16777217.0]))
    sampler = gb.TransitionSampler(batch)
    assert sampler[:].next_observations.tolist() == [2, 16777217]
    assert sampler[0].next_observations.dtype == np.float64


def test_more_runs_than_a_byte_can_count():
    batch = numbered([1] * 300, episode_infos={"run": np.arange(300)})
    assert gb.TransitionSampler(batch)[:] == batch.to_time_steps()
