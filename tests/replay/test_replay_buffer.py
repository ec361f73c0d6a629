import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import SCALAR_SPEC, assert_frozen, two_episodes
from tests.interrupts import at_every_line
from tests.sampling.plain import chi_square, numbered, segment


def filled(capacity, *batches, **options):
    ring = gb.ReplayBuffer(batches[0].env_spec, capacity, seed=0)
    for batch in batches:
        ring.add(batch, **options)
    return ring


def held(ring):
    """Each step that the ring holds, in the order of the observations."""
    sample = ring.sample_timesteps(50 * len(ring))
    return sample[np.unique(sample.observations, return_index=True)[1]]


@pytest.mark.parametrize(
    "batch",
    [two_episodes(), numbered([2, 1, 2]), segment(), gb.n_step(two_episodes(), 2, gamma=0.5)],
)
def test_any_batch_comes_back_with_all_its_step_types(batch):
    ring = filled(10, batch)
    assert (len(ring), ring.capacity, ring.env_spec) == (batch.num_steps, 10, SCALAR_SPEC)
    assert held(ring) == batch.to_time_steps()


@given(st.integers(1, 6), st.lists(st.integers(0, 9), max_size=6))
def test_the_latest_steps_are_held_across_the_seam(capacity, sizes):
    steps, ring, added = (
        numbered([60]).to_time_steps(),
        gb.ReplayBuffer(SCALAR_SPEC, capacity, seed=0),
        0,
    )
    for size in sizes:
        ring.add(steps[added : added + size])
        added += size
        assert len(ring) == min(added, capacity)
        assert not added or held(ring) == steps[added - len(ring) : added]


@given(gbst.time_step_batches(min_size=1, reward_shapes=gbst.reward_shapes()))
def test_any_spaces_and_infos(steps):
    steps = steps.with_agent_infos(position=np.arange(len(steps)))
    sample = filled(len(steps) + 1, steps, steps).sample_timesteps(10)
    assert sample == steps[sample.agent_infos["position"]]


def test_a_sample_does_not_change_when_the_ring_is_overwritten():
    ring = filled(1, numbered([1]))
    sample = ring.sample_timesteps(1)
    ring.add(two_episodes())
    assert sample.observations.tolist() == [1]
    assert ring.sample_timesteps(3).observations.tolist() == [103] * 3
    assert_frozen(sample)


def test_steps_are_equally_likely():
    drawn = filled(50, numbered([80])).sample_timesteps(50_000).observations
    assert 0.5 < chi_square(drawn, dict.fromkeys(range(31, 81), 1)) < 1.7


def test_a_wider_dtype_is_not_rounded():
    narrow = numbered([2]).evolve(rewards=np.int8([1, 2]))
    wide = two_episodes()[1].evolve(rewards=np.array([0.5, 16777217, 3]))
    assert held(filled(4, narrow, wide)).rewards.tolist() == [2, 0.5, 16777217, 3]
    assert held(filled(4, wide, narrow)).rewards.tolist() == [1, 2, 16777217, 3]


def test_infos_that_come_and_go_are_refused_or_marked():
    plain, rich = numbered([1]), two_episodes(env_infos={"cost": np.arange(7)})[1]
    ring = filled(10, plain)
    with pytest.raises(gb.BatchError, match=r"buffer.*env_infos\['cost'\].*fill_missing"):
        ring.add(rich)
    assert held(ring) == plain.to_time_steps()
    for order in ((plain, rich), (rich, plain), (rich, plain, rich, plain)):
        infos = held(filled(10, *order, fill_missing=True)).env_infos
        assert infos["cost"].tolist() == [0, 4, 5, 6]
        assert infos["_cost"].tolist() == [False, True, True, True]


def test_the_stream_and_the_whole_buffer_can_be_saved():
    ring = filled(5, two_episodes())
    state, copied = ring.state_dict(), pickle.loads(pickle.dumps(ring))
    first = ring.sample_timesteps(20)
    ring.load_state_dict(state)
    assert first == ring.sample_timesteps(20) == copied.sample_timesteps(20)
    copied.add(numbered([1]))
    assert held(copied).observations.tolist() == [1, 4, 101, 102, 103]


def test_the_first_batch_settles_where_the_ring_is(torch, device):
    a, b = two_episodes()
    steps = two_episodes().to_time_steps()
    assert held(filled(7, a, b.to(device))) == steps
    sample = filled(7, a.to(device), b).sample_timesteps(30)
    assert sample == steps[steps.observations.searchsorted(sample.observations.tolist())].to(device)


def test_bad_requests():
    ring = gb.ReplayBuffer(SCALAR_SPEC, 9)
    with pytest.raises(ValueError, match="buffer is empty"):
        ring.sample_timesteps(1)
    ring.add(two_episodes())
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        ring.sample_timesteps(0)
    with pytest.raises(gb.BatchError, match="discounts"):
        ring.add(gb.n_step(two_episodes(), 2, gamma=0.5))
    other = gb.EnvSpec(SCALAR_SPEC.observation_space, spaces.Discrete(3))
    with pytest.raises(gb.BatchError, match="action_space"):
        ring.add(two_episodes().evolve(env_spec=other))
    with pytest.raises(TypeError, match="got a dict"):
        ring.add({})
    assert len(ring) == 7
    with pytest.raises(ValueError, match="capacity must be a positive integer"):
        gb.ReplayBuffer(SCALAR_SPEC, 0)
    with pytest.raises(TypeError, match="must be an EnvSpec"):
        gb.ReplayBuffer(None, 1)


@pytest.mark.parametrize("capacity", [4, 9], ids=["wrapping", "with room"])
@pytest.mark.parametrize("infos", [{}, {"cost": np.arange(7)}], ids=["alike", "a new key"])
def test_an_interrupted_add_takes_all_of_its_batch_or_none(capacity, infos):
    first, second = numbered([3]), two_episodes(env_infos=infos)[1]
    outcomes = [
        held(filled(capacity, *parts, fill_missing=True)) for parts in ([first], [first, second])
    ]
    assert outcomes[1].rewards.tolist() == [1, 2, 3, 1, 1, 1][-capacity:]
    seen = set()
    for interrupt in at_every_line("replay/"):  # what it calls elsewhere changes nothing
        ring = filled(capacity, first)
        with interrupt:
            ring.add(second, fill_missing=True)
        seen.add(outcomes.index(held(ring)))
    assert seen == {0, 1}


def test_an_interrupted_first_add_leaves_a_buffer_that_works():
    for interrupt in at_every_line("replay/"):
        ring = gb.ReplayBuffer(SCALAR_SPEC, 7, seed=0)
        with interrupt:
            ring.add(numbered([3]))
        assert len(ring) in (0, 3)
        ring.add(two_episodes())
        assert held(ring) == two_episodes().to_time_steps()


def test_readers_in_threads_never_see_half_of_an_add():
    steps = numbered([20_000]).to_time_steps()
    ring, done = filled(500, steps[:500]), threading.Event()

    def add():
        try:
            for start in range(0, 200_000, 250):
                part = steps[start % 20_000 :][:250]
                late = {f"key {start // 50_000}": part.rewards}
                ring.add(part.with_agent_infos(**late), fill_missing=True)
        finally:
            done.set()

    def read(source):
        while True:
            sample = source().sample_timesteps(256)
            assert (sample.observations == sample.rewards).all()
            assert (sample.next_observations == sample.rewards + 1).all()
            if done.is_set():
                return

    sources = [lambda: ring, lambda: ring, lambda: pickle.loads(pickle.dumps(ring))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for job in [*(pool.submit(read, source) for source in sources), pool.submit(add)]:
                job.result()
    finally:
        sys.setswitchinterval(interval)
    assert held(ring).rewards.tolist() == list(range(19_501, 20_001))
