import copy
import functools
import io
import itertools

import pytest

import garage_batches as gb
from tests.builders import TIMEOUT, runs

torch = pytest.importorskip("torch")
BatchDataset = pytest.importorskip("garage_batches.torch").BatchDataset
loader = functools.partial(torch.utils.data.DataLoader, batch_size=None)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
needs_fork = pytest.mark.skipif(
    "fork" not in torch.multiprocessing.get_all_start_methods(), reason="needs fork"
)


def dataset(batch_size, steps=10, seed=0, **options):
    """Step i sees i."""
    sampler = gb.TransitionSampler(runs([range(steps + 1)], [TIMEOUT]), seed=seed)
    return BatchDataset(sampler, batch_size, **options)


def epoch(batches):
    return [batch.observations.tolist() for batch in batches]


def forked(data, workers=2, **options):
    return loader(data, num_workers=workers, multiprocessing_context="fork", **options)


def items(batches):
    return sorted(itertools.chain(*batches))


def test_a_pass_gives_whole_tensor_batches():
    batches = loader(dataset(4, shuffle=False))
    assert len(batches) == 3
    assert epoch(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    first = next(iter(batches))
    assert isinstance(first, gb.TimeStepBatch) and torch.is_tensor(first.rewards)
    assert [len(batch) for batch in dataset(4, drop_last=True)] == [4, 4]


@needs_fork
def test_two_workers_give_each_step_once_in_a_new_order_each_epoch():
    batches = forked(dataset(1))
    first, second = epoch(batches), epoch(batches)
    assert items(first) == items(second) == list(range(10))
    assert first != second


@needs_fork
def test_random_streams_differ_by_worker_and_epoch_and_repeat_by_seed():
    def two_epochs(seed):
        batches = forked(dataset(100, num_batches=2, seed=seed))
        return epoch(batches) + epoch(batches)

    draws = two_epochs(0)
    assert len({tuple(batch) for batch in draws}) == 4
    assert draws == two_epochs(0) != two_epochs(1)


@needs_fork
@pytest.mark.parametrize("reseed_torch", [False, True])
def test_batches_do_not_depend_on_the_workers(reseed_torch):
    alone, shared = dataset(2), dataset(2)
    lasting = forked(shared, persistent_workers=True)
    for batches in (forked(shared, 1), forked(shared, 3), lasting, lasting, shared, lasting):
        if reseed_torch:
            torch.manual_seed(0)
        assert epoch(batches) == epoch(alone)


@needs_fork
def test_an_abandoned_epoch_does_not_spoil_the_next():
    batches = forked(dataset(2))
    next(iter(batches))
    assert items(epoch(batches)) == list(range(10))


def test_epochs_can_be_set_saved_and_copied():
    data, restored = dataset(10), dataset(10, seed=1)
    first = epoch(data)
    file = io.BytesIO()
    torch.save([data.state_dict(), data._sampler.state_dict()], file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True)[0])
    copied = copy.deepcopy(data)
    assert epoch(data) == epoch(restored) == epoch(copied) != first
    data.set_epoch(0)
    assert epoch(data) == first


@pytest.mark.parametrize(("steps", "size"), [(10, 2), (13, 2), (13, 4), (12, 1), (7, 100)])
def test_ranks_have_disjoint_shares_and_as_many_batches_whatever_their_seeds(steps, size):
    ranks = [dataset(size, steps, seed=rank, rank=rank, world_size=3) for rank in range(3)]
    shares = [epoch(data) for data in ranks]
    assert items(itertools.chain(*shares)) == list(range(steps))
    assert len({*map(len, shares), *map(len, ranks)}) == 1
    assert all(1 <= len(batch) <= size for share in shares for batch in share)


@pytest.mark.parametrize("steps", [30, 31, 32])
def test_shares_change_with_each_whole_epoch_and_stay_disjoint(steps):
    ranks = [dataset(4, steps, seed=rank, rank=rank, world_size=3) for rank in range(3)]
    firsts = set()
    for _ in range(4):
        next(iter(ranks[1]))  # one rank alone looks at a batch
        shares = [epoch(data) for data in ranks]
        assert items(itertools.chain(*shares)) == list(range(steps))
        assert {*map(len, shares)} == {3}
        firsts.add(tuple(items(shares[0])))
    assert len(firsts) == 4


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_shares_do_not_depend_on_the_workers(persistent):
    alone, shared = (dataset(2, 20, rank=1, world_size=2) for _ in range(2))
    batches = forked(shared, 3, persistent_workers=persistent)
    assert [epoch(batches) for _ in range(3)] == [epoch(alone) for _ in range(3)]


def test_unshuffled_shares_stay_in_order():
    data = dataset(3, shuffle=False, rank=1, world_size=2)
    assert epoch(data) == epoch(data) == [[1, 3, 5], [7, 9]]


def test_ranks_with_one_seed_draw_different_streams():
    first, second = (epoch(dataset(50, num_batches=1, rank=r, world_size=2)) for r in (0, 1))
    assert first != second


def run_rank(rank, data, results):
    # This back end gives a process its rank, and opens no sockets.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    batches = loader(data, **options) if rank else loader(data)
    results.put((rank, [epoch(batches), epoch(batches)]))


@needs_fork
@pytest.mark.slow
def test_ranks_come_from_torch_distributed_and_reach_spawned_workers():
    context, data = torch.multiprocessing.get_context("fork"), dataset(2)
    results = context.Queue()
    ranks = [context.Process(target=run_rank, args=(r, data, results)) for r in (0, 1)]
    for process in ranks:
        process.start()
    got = dict(results.get(timeout=200) for _ in ranks)
    for process in ranks:
        process.join()
    for rank in (0, 1):
        told = dataset(2, rank=rank, world_size=2)
        assert got[rank] == [epoch(told), epoch(told)]


@needs_fork
def test_windows_and_weights():
    batch = runs([range(6)], [TIMEOUT])
    windows = gb.WindowSampler(batch, offsets={"observations": [0, 1]})
    assert items(epoch(forked(BatchDataset(windows, 3)))) == [[t, t + 1] for t in range(5)]
    weighted = gb.TransitionSampler(batch, weights=[0, 0, 1, 0, 0])
    assert epoch(BatchDataset(weighted, 3, num_batches=1)) == [[2, 2, 2]]
    with pytest.raises(ValueError, match="ignore the sampler's weights"):
        BatchDataset(weighted, 3)


def test_a_source_on_a_device_stays_there(device):
    sampler = gb.TransitionSampler(runs([range(6)], [TIMEOUT]).to(device))
    assert next(iter(loader(BatchDataset(sampler, 2)))).rewards.device == device


def test_a_mixture_is_drawn_from():
    samplers = [gb.TransitionSampler(runs([[x, x]], [TIMEOUT])) for x in (1, 2)]
    mixture = gb.Mixture(samplers, [1, 3])
    assert epoch(BatchDataset(mixture, 4, num_batches=1)) == [[1, 2, 2, 2]]
    with pytest.raises(ValueError, match="ignore the sampler's weights"):
        BatchDataset(mixture, 4)


def test_batches_arrive_on_the_samplers_device(device):
    sampler = gb.TransitionSampler(runs([range(6)], [TIMEOUT]), device=device)
    assert next(iter(loader(BatchDataset(sampler, 2)))).rewards.device == device


@pytest.mark.parametrize("as_steps", [False, True])
def test_writing_to_a_batch_leaves_the_source_alone(as_steps):
    source = runs([range(6)], [TIMEOUT])
    sampler = gb.TransitionSampler(source.to_time_steps() if as_steps else source)
    (batch,) = BatchDataset(sampler, 5, shuffle=False)
    batch.observations.zero_()
    assert batch.next_observations.tolist() == [1, 2, 3, 4, 5]
    assert sampler[:].observations.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"num_batches": 0}, "num_batches must be"),
        ({"rank": 0}, "world_size must be"),
        ({"world_size": 2}, "rank must be from 0 to 1"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        dataset(**{"batch_size": 1} | options)


def test_a_batch_is_not_a_sampler():
    with pytest.raises(TypeError, match="needs a sampler"):
        BatchDataset(runs([range(6)], [TIMEOUT]), 2)
