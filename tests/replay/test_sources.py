"""Every kind of source answers a sampler's questions alike."""

import copy
import pickle

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.sampling.sources import Anchors
from tests.builders import SCALAR_SPEC, two_episodes
from tests.collect.envs import NESTED
from tests.replay.test_trajectory_buffer import PICTURES, counting, played
from tests.sampling.plain import numbered

COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


def wrapped_replay_buffer():
    """It holds the steps from 4 to 7, each of which leads to the next number."""
    buffer, steps = gb.ReplayBuffer(SCALAR_SPEC, 4), numbered([7]).to_time_steps()
    buffer.add(steps[:3])
    buffer.add(steps[3:])
    return buffer


def test_a_replay_buffers_items_count_from_the_oldest():
    sampler = gb.TransitionSampler(wrapped_replay_buffer(), gamma=0.5, seed=0)
    assert sampler[:].observations.tolist() == [4, 5, 6, 7]
    draw = sampler.draw(50)
    assert (draw.runs + 4).tolist() == (draw.ids + 1).tolist() == draw.batch.observations.tolist()
    assert set(draw.runs) == {0, 1, 2, 3}
    assert (draw.batch.discounts == 0.5 * ~draw.batch.terminals).all()


def test_priorities_follow_a_replay_buffers_steps():
    buffer = wrapped_replay_buffer()
    sampler = gb.Prioritized(gb.TransitionSampler(buffer), seed=0)
    draw = sampler.draw(50)
    buffer.add(numbered([1]))  # the step from 1, over that from 4
    sampler.update(draw.ids, draw.batch.observations == 6)
    assert set(sampler.sample(50).observations) == {1, 6}
    resumed = gb.Prioritized(gb.TransitionSampler(buffer))
    resumed.load_state_dict(sampler.state_dict())
    assert resumed.sample(9) == sampler.sample(9)


def test_a_mixture_follows_a_replay_buffer_that_was_empty():
    buffer = gb.ReplayBuffer(SCALAR_SPEC, 4)
    live = gb.TransitionSampler(buffer)
    mixture = gb.Mixture([gb.TransitionSampler(two_episodes()), live], [1, 1])
    assert len(live) == len(live[:]) == 0
    for sampler in (live, gb.Prioritized(live), mixture):
        with pytest.raises(ValueError, match="buffer is empty"):
            sampler.sample(2)
    buffer.add(numbered([9]).to_time_steps()[8:])
    assert mixture.sample(4).observations[2:].tolist() == [9, 9]


def test_a_replay_buffer_has_no_runs_and_its_discounts_are_kept():
    buffer = gb.ReplayBuffer(SCALAR_SPEC, 9)
    plain, discounting = gb.TransitionSampler(buffer), gb.TransitionSampler(buffer, gamma=0.9)
    buffer.add(steps := gb.n_step(two_episodes(), 2, gamma=0.5))
    assert plain[:] == steps
    with pytest.raises(ValueError, match="has discounts already"):
        discounting.sample(1)
    with pytest.raises(TypeError, match="An n-step sum needs runs"):
        gb.TransitionSampler(buffer, n_steps=2, gamma=0.5)


@pytest.mark.parametrize("capacity", [7, 8, 9, 40])
def test_the_run_after_each_is_the_next_of_to_trajectories(capacity):
    buffer = played(SCALAR_SPEC.observation_space, capacity=capacity)[0]
    held = buffer.to_trajectories()
    firsts = held.observations[held.lengths.cumsum() - held.lengths]
    for sampler in map(gb.TransitionSampler, (buffer, held)):
        source = sampler._items
        source.refresh()
        slots = source.locate(np.arange(source.count()))
        anchors, places = source.anchors(slots), source.places(slots)
        table, runs, rows = source.next_runs(anchors)
        found = table.take(["observations"], rows)["observations"]
        assert found.tolist() == firsts[(places.runs + 1) % len(held)].tolist()
        assert (table.index.firsts[runs] == rows).all()
        column = Anchors(anchors.table, anchors.runs[:, None], anchors.rows[:, None])
        assert source.step_ids(column)[:, 0].tolist() == places.ids.tolist()


@pytest.mark.parametrize("duplicate", COPIES)
def test_copies_of_a_buffer_and_its_samplers_go_on_together_and_apart_from_it(duplicate):
    buffer = counting(capacity=6, steps=9)
    sampler = gb.Prioritized(gb.TransitionSampler(buffer, n_steps=2, gamma=1), seed=0)
    draw = sampler.draw(20)
    sampler.update(draw.ids, draw.batch.observations)
    other, other_sampler = duplicate((buffer, sampler))
    assert other_sampler.sample(20) == sampler.sample(20)
    other.add(0, 10.0, 1.0, False, False)
    assert other_sampler[:].observations.tolist() == [5, 6, 7, 8, 9]
    assert sampler[:].observations.tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_has_every_field(duplicate):
    buffer = played(NESTED, capacity=40)[0]
    assert duplicate(buffer).to_trajectories() == buffer.to_trajectories()
    sampler = gb.TransitionSampler(wrapped_replay_buffer(), seed=0)
    assert duplicate(sampler).draw(9).ids.tolist() == sampler.draw(9).ids.tolist()


def test_a_copy_keeps_its_frames_compressed():
    pytest.importorskip("simplejpeg")
    buffer = played(PICTURES, compression="jpeg")[0]
    assert copy.deepcopy(buffer).to_trajectories() == buffer.to_trajectories()
