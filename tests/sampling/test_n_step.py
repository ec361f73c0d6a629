import tracemalloc

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import MID, TERMINAL, TIMEOUT, assert_frozen, runs, two_episodes
from tests.sampling.plain import numbered, segment


def test_three_steps_over_a_termination_and_a_time_out():
    steps = gb.n_step(two_episodes(), 3, gamma=0.5)
    assert steps.rewards.tolist() == [1.75, 1.75, 1.5, 1, 1.75, 1.5, 1]
    assert steps.observations.tolist() == [1, 2, 3, 4, 101, 102, 103]
    assert steps.next_observations.tolist() == [4, 5, 5, 5, 104, 104, 104]
    targets = steps.rewards + steps.discounts * 100
    assert targets.tolist() == [14.25, 1.75, 1.5, 1, 14.25, 26.5, 51]
    assert steps.step_types.tolist() == [MID] + [TERMINAL] * 3 + [TIMEOUT] * 3
    assert_frozen(steps)


@pytest.mark.parametrize("ending", [TIMEOUT, MID])
def test_the_bootstrap_is_discounted_by_the_steps_really_taken(ending):
    batch = runs([[0, 1, 2], [7, 8, 9]], [ending, TERMINAL], [1, 2, 100, 100])
    steps = gb.n_step(batch, 3, gamma=0.5)[:2]
    assert steps.rewards.tolist() == [2, 2]
    assert steps.discounts.tolist() == [0.25, 0.5]
    assert (steps.rewards + steps.discounts * 8).tolist() == [4, 6]


def test_one_step_only_adds_discounts():
    batch = two_episodes()
    wanted = batch.to_time_steps().evolve(discounts=np.array([0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5]))
    assert gb.n_step(batch, 1, gamma=0.5) == wanted
    assert gb.n_step(batch.to_time_steps(), 1, gamma=0.5) == wanted


def test_more_steps_than_any_run_gives_the_returns():
    steps = gb.n_step(two_episodes(), 10**15, gamma=0.5)
    assert steps.rewards.tolist() == [1.875, 1.75, 1.5, 1, 1.75, 1.5, 1]
    assert steps.discounts.tolist() == [0, 0, 0, 0, 0.125, 0.25, 0.5]


@pytest.mark.parametrize(
    ("given", "wanted"), [("i1", "f4"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
)
def test_sums_are_in_at_least_float32(given, wanted):
    steps = gb.n_step(runs([[0, 1, 2]], [TERMINAL], np.array([100, 101], given)), 2, gamma=0.5)
    assert steps.rewards.tolist() == [150.5, 101]
    assert steps.rewards.dtype == steps.discounts.dtype == wanted


def test_an_infinite_reward_reaches_only_the_sums_that_count_it():
    batch = runs([[0, 1, 2], [7, 8]], [TIMEOUT, TIMEOUT], [1, -np.inf, 2])
    assert gb.n_step(batch, 3, gamma=0.5).rewards.tolist() == [-np.inf, -np.inf, 2]
    assert gb.n_step(batch, 3, gamma=0).rewards.tolist() == [1, -np.inf, 2]


def test_a_segment_gives_its_valid_steps():
    steps = gb.n_step(segment(), 2, gamma=1)
    assert steps.rewards.tolist() == [3, 2, 11, 43, 45, 47, 24]
    assert steps.next_observations.tolist() == [3, 3, 12, 23, 24, 25, 25]


def test_an_empty_batch_gives_an_empty_one():
    assert gb.n_step(two_episodes()[:0], 3, gamma=0.5).discounts.shape == (0,)


def test_memory_does_not_grow_with_the_number_of_steps_summed():
    batch = runs([np.arange(5001)], [TIMEOUT])
    tracemalloc.start()
    steps = gb.n_step(batch, 1000, gamma=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps.rewards.tolist() == [1000] * 4000 + list(range(1000, 0, -1))
    assert peak < 5000 * 1000 * 8 / 5


@pytest.mark.parametrize(
    ("n_steps", "gamma", "text"),
    [
        (0, 0.5, "n_steps must be a positive integer"),
        (2.0, 0.5, "n_steps must be a positive integer"),
        (True, 0.5, "n_steps must be a positive integer"),
        (2, 1.5, "gamma must be a number"),
        (1, None, "gamma must be a number"),
    ],
)
def test_bad_arguments(n_steps, gamma, text):
    with pytest.raises(ValueError, match=text):
        gb.n_step(numbered([2]), n_steps, gamma=gamma)


def test_transitions_cannot_be_extended_or_discounted_twice():
    with pytest.raises(TypeError, match="no order"):
        gb.n_step(two_episodes().to_time_steps(), 2, gamma=0.5)
    with pytest.raises(ValueError, match="discounts already"):
        gb.n_step(gb.n_step(two_episodes(), 3, gamma=0.5), 1, gamma=0.5)


@pytest.mark.parametrize("n_steps", [33, 50, 64, 10**9])
@pytest.mark.parametrize("gamma", [1, 0.9, 1e-9])
def test_long_sums_equal_a_plain_loop(n_steps, gamma):
    batch = numbered([130, 1, 50, 33, 100])
    expected = [
        sum(gamma**k * reward for k, reward in enumerate(run.rewards[t : t + n_steps].tolist()))
        for run in batch
        for t in range(run.num_steps)
    ]
    np.testing.assert_allclose(gb.n_step(batch, n_steps, gamma=gamma).rewards, expected, rtol=1e-12)


def test_an_infinite_reward_reaches_only_the_long_sums_that_hold_it(device):
    rewards = np.where(np.arange(100) == 60, np.inf, 1).astype(np.float32)
    batch = numbered([100]).evolve(rewards=rewards)
    for source in (batch, batch.to(device)):
        sums = gb.n_step(source, 40, gamma=1).rewards
        assert sums.dtype == source.rewards.dtype
        assert sums.tolist() == [40] * 21 + [np.inf] * 40 + list(range(39, 0, -1))


def test_fragments_that_are_all_shorter_than_n_are_reported():
    fragments = runs([[0, 1], [1, 2, 3], [3, 4]], [MID, MID, TERMINAL])
    with pytest.warns(gb.DataWarning, match="n_steps=3: the longest run has 2, and 2 of the 3"):
        gb.n_step(fragments, 3, gamma=0.5)
    with pytest.warns(gb.DataWarning, match="No transition spans"):
        gb.TransitionSampler(fragments, n_steps=3, gamma=0.5)
    assert gb.n_step(fragments, 2, gamma=0.5).rewards.tolist() == [1, 1.5, 1, 1]
