"""`BatchDataset`'s transform, and resuming in mid-epoch."""

import copy
import itertools
import os
import time

import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.sampling.plain import numbered
from tests.torch.test_dataset import (
    BatchDataset,
    dataset,
    epoch,
    forked,
    items,
    loader,
    needs_fork,
    torch,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
]


def epochs(count, *arguments, **options):
    data = dataset(*arguments, **options)
    return [epoch(data) for _ in range(count)]


@needs_fork
def test_the_transform_runs_in_the_workers():
    data = dataset(5, shuffle=False, transform=lambda x: (os.getpid(), x.observations.sum()))
    makers, sums = zip(*forked(data), strict=True)
    assert len({*makers, os.getpid()}) == 3
    assert [x.item() for x in sums] == [10, 35]


@needs_fork
def test_a_workers_batches_share_one_copy_of_each_spec():
    normalizer = gb.Normalizer.fit(dataset(1)._sampler[:])
    other = gb.EnvSpec(spaces.Discrete(7), spaces.Discrete(2))
    first, second = forked(dataset(5, transform=normalizer.apply), 1)
    assert first.env_spec is second.env_spec and first.env_spec == SCALAR_SPEC
    pairs = forked(dataset(5, transform=lambda batch: [batch.env_spec, other]), 1)
    assert list(pairs) == [[SCALAR_SPEC, other]] * 2


@needs_fork
def test_a_transforms_random_numbers_depend_only_on_the_batch():
    alone, shared = (dataset(2, transform=lambda _: torch.rand(()).item()) for _ in range(2))
    before = torch.get_rng_state()
    first, second = list(alone), list(alone)
    assert torch.equal(torch.get_rng_state(), before)
    assert len({*first, *second}) == 10
    shared.set_epoch(1, start_batch=2)
    assert list(forked(shared)) == second[2:]


@given(st.integers(1, 4), st.sampled_from([None, 3]), st.integers(0, 1), st.data())
def test_start_batch_leaves_out_that_many_batches_once(size, num_batches, rank, data):
    options = {"num_batches": num_batches, "rank": rank, "world_size": 2}
    whole, resumed = epochs(3, size, 11, **options), dataset(size, 11, **options)
    start = data.draw(st.integers(0, len(whole[1])))
    resumed.set_epoch(1, start_batch=start)
    restored = dataset(size, 11, seed=1, **options)
    restored.load_state_dict(resumed.state_dict())
    for batches in (resumed, restored):
        assert [epoch(batches), epoch(batches)] == [whole[1][start:], whole[2]]


def test_a_job_with_no_seed_resumes_where_it_stopped():
    taken = epoch(itertools.islice(dataset(4, 32, seed=None), 4))
    resumed = dataset(4, 32, seed=None)
    resumed.set_epoch(0, start_batch=4)
    assert items(taken + epoch(resumed)) == list(range(32))


def test_draws_with_no_seed_differ_between_jobs():
    assert epochs(1, 64, seed=None, num_batches=1) != epochs(1, 64, seed=None, num_batches=1)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batch_size": 3}, "batch_size 2, but here it is 3"),
        ({"steps": 21}, "num_items 20, but here it is 21"),
        ({"world_size": 3}, "world_size 2, but here it is 3"),
        ({"shuffle": False}, "shuffle 1, but here it is 0"),
        ({"rank": 1, "seed": 1}, "by rank 0, with another seed than rank 1"),
    ],
)
def test_a_pass_is_not_finished_with_other_batches(options, text):
    same = {"batch_size": 2, "steps": 20, "rank": 0, "world_size": 2}
    saved, other = dataset(**same), dataset(**same | options)
    other.load_state_dict(saved.state_dict())
    assert len(epoch(other)) == len(other)  # a whole epoch needs nothing of the one before
    next(batches := iter(saved))
    with pytest.raises(ValueError, match=text):
        iter(other).load_state_dict(batches.state_dict())
    saved.set_epoch(0, start_batch=1)
    other.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match=text):
        iter(other)
    other.set_epoch(1)
    assert len(epoch(other)) == len(other)


def test_a_state_from_within_an_epoch_gives_the_next_epochs_shares():
    whole = epochs(2, 2, 20, rank=0, world_size=2)
    saved, restored = (dataset(2, 20, rank=0, world_size=2) for _ in range(2))
    next(iter(saved))
    restored.load_state_dict(saved.state_dict())
    assert epoch(restored) == whole[1]


@needs_fork
@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, True), (3, True)])
def test_resuming_is_exact_with_any_workers(workers, persistent):
    whole, data = epochs(3, 1), dataset(1)
    batches = forked(data, workers, persistent_workers=persistent)
    assert epoch(batches) == whole[0]
    for start in (5, 9, 10):
        data.set_epoch(1, start_batch=start)
        assert epoch(batches) == whole[1][start:]
    assert epoch(batches) == whole[2]


@needs_fork
def test_a_loaded_state_reaches_workers_that_are_running():
    saved, data = dataset(2, seed=1), dataset(2)
    batches = forked(data, persistent_workers=True)
    epoch(batches), epoch(saved)
    data.load_state_dict(saved.state_dict())
    assert epoch(batches) == epoch(saved)


@needs_fork
@pytest.mark.parametrize("abandon", [False, True])
def test_a_worker_that_is_slow_to_start_joins_the_right_epoch(abandon):
    whole, data = epochs(4, 1), dataset(1)
    slow = {"persistent_workers": True, "worker_init_fn": lambda worker: time.sleep(0.3 * worker)}
    batches = forked(data, **slow)
    next(first := iter(batches))
    data.set_epoch(2, start_batch=3)
    assert abandon or epoch(next(first) for _ in range(9)) == whole[0][1:]
    assert [epoch(batches), epoch(batches)] == [whole[2][3:], whole[3]]


@needs_fork
@pytest.mark.parametrize(
    ("workers", "persistent", "taken"),
    [(0, False, n) for n in (0, 2, 5, 6)]
    + [(2, False, 3), (2, False, 6), (3, True, 1), (2, True, 6)],
)
def test_a_stateful_loader_goes_on_where_it_stood(workers, persistent, taken):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": workers, "persistent_workers": persistent, "batch_size": None}
    options["multiprocessing_context"] = "fork" if workers else None
    whole, broken = epochs(4, 2), stateful(data := dataset(2), **options)
    data.set_epoch(1)
    list(itertools.islice(broken, taken))
    resumed = stateful(dataset(2, seed=1), **options)
    resumed.load_state_dict(copy.deepcopy(broken.state_dict()))
    # Asking for a sixth batch ends the epoch.
    expected = whole[2:] if taken == 6 else [whole[1][taken:], whole[2]]
    assert [epoch(resumed), epoch(resumed)] == expected


@needs_fork
def test_only_the_main_process_serves_a_sampler_that_changes():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 12)
    live, fixed = gb.TransitionSampler(buffer), gb.TransitionSampler(numbered([1]))
    served = [
        BatchDataset(sampler, 2, num_batches=1)
        for sampler in (live, gb.Mixture([fixed, live], [1, 1]), gb.Prioritized(fixed))
    ]
    buffer.extend(numbered([1]))
    for data in served:
        assert epoch(loader(data)) == [[1, 1]]
        batches = iter(forked(data, 1))
        with pytest.raises(ValueError, match=r"would go stale\. Use num_workers=0"):
            next(batches)
        batches._shutdown_workers()  # left to the garbage collector, this takes 5 seconds


def test_a_pass_over_a_buffer_outlives_a_fall_in_its_size():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 12)
    data = BatchDataset(gb.TransitionSampler(buffer), 4, shuffle=False)
    assert epoch(data) == []
    buffer.extend(numbered([11]))
    assert next(batches := iter(data)).observations.tolist() == [1, 2, 3, 4]
    buffer.extend(numbered([1] * 6))
    assert epoch(batches) == [[4001, 5001, 1, 1001], [2001, 3001, 4001]]


@pytest.mark.parametrize("start", [-1, 6, 1.0, None])
def test_a_bad_start_batch_changes_nothing(start):
    data = dataset(2)
    with pytest.raises(ValueError, match="start_batch must be an integer from 0 to 5"):
        data.set_epoch(3, start_batch=start)
    assert data.state_dict()["epoch"] == 0


def test_a_transform_must_be_callable():
    with pytest.raises(TypeError, match=r"such as normalizer\.apply, but is a str"):
        dataset(1, transform="normalize")
