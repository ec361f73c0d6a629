"""What holds for every batch that can exist."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches.testing import assert_batches_equal
from tests.builders import assert_frozen
from tests.laws.model import (
    STRATEGIES,
    each_type,
    episode_batches,
    flattened,
    half_as_many,
    is_whole,
    runs_of,
    time_step_batches,
    trajectory_batches,
    transitions_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:None of the .* runs is a whole episode")

ANY_BATCH = st.one_of([batches() for batches in STRATEGIES])


def assert_sound(batch):
    """A derived batch is frozen, and the public constructor accepts its contents."""
    assert_frozen(batch)
    assert_batches_equal(type(batch)(**batch._arguments()), batch)


def keys(size):
    """Each way to index `size` items."""
    rows = st.integers(-size, size - 1) if size else st.nothing()
    masks = st.lists(st.booleans(), min_size=size, max_size=size).map(lambda x: np.array(x, bool))
    return st.one_of(rows, st.slices(size), st.lists(rows, max_size=5 * bool(size)), masks)


@each_type
@given(data=st.data())
def test_indexing_agrees_with_splitting_and_joining_undoes_both(batches, data):
    batch = data.draw(batches())
    parts, join = batch.split(), type(batch).concatenate
    assert parts == list(batch)
    assert [len(part) for part in parts] == [1] * len(batch)
    for part in parts:
        assert_sound(part)
    if parts:
        assert_batches_equal(join(*parts), batch)
    key = data.draw(keys(len(batch)))
    chosen = [parts[i] for i in np.atleast_1d(np.arange(len(batch))[key])]
    assert batch[key].split() == chosen
    assert_sound(batch[key])


@each_type
@half_as_many
@given(data=st.data())
def test_joining_is_associative(batches, data):
    a = data.draw(batches(max_size=2))
    alike = {}
    if isinstance(a, gb.SegmentBatch):
        alike = {"min_length": a.shape[1], "max_length": a.shape[1]}
    elif isinstance(a, gb.TimeStepBatch):
        alike = {"discounts": a.discounts is not None}
    b, c = (data.draw(batches(a.env_spec, max_size=2, **alike)) for _ in range(2))

    def join(*parts):
        return type(a).concatenate(*parts, fill_missing=True)

    whole = join(a, b, c)
    assert_batches_equal(join(join(a, b), c), whole)
    assert_batches_equal(join(a, join(b, c)), whole)
    assert whole.num_steps == a.num_steps + b.num_steps + c.num_steps
    assert_sound(whole)


@given(time_step_batches(min_size=1))
def test_step_lists_round_trip(batch):
    back = gb.TimeStepBatch.from_time_step_list(batch.env_spec, batch.to_time_step_list())
    assert_batches_equal(back, batch)
    assert_frozen(back)


@given(episode_batches(min_size=1) | trajectory_batches(min_size=1))
def test_path_lists_round_trip(batch):
    back = batch.from_list(batch.env_spec, batch.to_list())
    assert_batches_equal(back, batch)
    assert_frozen(back)
    if isinstance(batch, gb.TrajectoryBatch):
        back = batch.from_trajectory_list(batch.env_spec, batch.to_trajectory_list())
        assert_batches_equal(back, batch)


@given(ANY_BATCH)
def test_copies_are_equal_and_frozen(batch):
    copies = [copy.copy(batch), copy.deepcopy(batch), batch.evolve()]
    copies += [batch.from_arrays(**batch._arguments())]
    copies += [pickle.loads(pickle.dumps(batch, protocol)) for protocol in (2, 4, 5)]
    for other in copies:
        assert_batches_equal(other, batch)
        assert_frozen(other)


def test_tensors_round_trip_and_derive_what_arrays_do(device):
    from garage_batches.torch import to_numpy, to_torch

    @given(ANY_BATCH, st.data())
    def law(batch, data):
        tensors, key = to_torch(batch, device), data.draw(keys(len(batch)))
        assert_batches_equal(to_numpy(tensors), batch)
        assert_frozen(to_numpy(tensors))
        assert_batches_equal(to_numpy(tensors[key]), batch[key])
        assert_batches_equal(to_numpy(tensors.to_time_steps()), batch.to_time_steps())
        twice = to_numpy(tensors.concatenate(tensors, tensors))
        assert_batches_equal(twice, batch.concatenate(batch, batch))
        if isinstance(batch, gb.SegmentBatch):
            assert_batches_equal(to_numpy(tensors.to_trajectories()), batch.to_trajectories())

    law()


@pytest.mark.parametrize("batches", STRATEGIES[1:], ids=lambda fn: fn.__name__)
@given(data=st.data())
def test_conversions_keep_every_step_with_its_own_next_observation(batches, data):
    batch = data.draw(batches())
    runs = runs_of(batch)
    trajectories = batch if isinstance(batch, gb.TrajectoryBatch) else batch.to_trajectories()
    assert runs_of(trajectories) == runs
    assert runs_of(trajectories.to_episodes()) == [run for run in runs if is_whole(run)]
    assert transitions_of(batch.to_time_steps()) == flattened(runs)
    for derived in (trajectories, trajectories.to_episodes(), batch.to_time_steps()):
        assert_sound(derived)


def assert_contained(space, nest, t):
    if isinstance(space, gymnasium.spaces.Dict):
        assert nest.keys() == space.spaces.keys()
        for key in nest:
            assert_contained(space[key], nest[key], t)
    elif isinstance(space, gymnasium.spaces.Tuple):
        for member, sub in zip(space, nest, strict=True):
            assert_contained(member, sub, t)
    elif isinstance(space, gymnasium.spaces.Text):
        assert space.contains(nest[t])
    else:
        assert nest.dtype == space.dtype
        assert space.contains(nest[t, ...])


@given(st.one_of([batches(min_size=1, exact_dtypes=True, infos=False) for batches in STRATEGIES]))
def test_every_step_is_in_its_gymnasium_spaces(batch):
    steps, spec = batch.to_time_steps(), batch.env_spec
    for t in range(len(steps)):
        assert_contained(spec.observation_space, steps.observations, t)
        assert_contained(spec.observation_space, steps.next_observations, t)
        assert_contained(spec.action_space, steps.actions, t)
