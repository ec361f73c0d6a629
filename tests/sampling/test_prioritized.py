import io
import json
from unittest import mock

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.sampling import sum_tree
from garage_batches.sampling.sum_tree import SumTree
from tests.builders import SCALAR_SPEC, two_episodes
from tests.replay.test_trajectory_buffer import counting
from tests.sampling.plain import chi_square, numbered


@pytest.fixture(params=["numba", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
    else:
        monkeypatch.setattr(sum_tree, "kernels", lambda: sum_tree.IN_NUMPY)


def ids_by_observation(prioritized):
    draw = prioritized.draw(3000)
    return dict(zip(draw.batch.observations.tolist(), draw.ids.tolist(), strict=True))


def source_of(kind):
    batch = numbered([9, 30, 1, 20])
    if kind == "live":
        (buffer := counting(capacity=5000)).extend(batch)
        return buffer
    return batch if kind == "runs" else batch.to_time_steps()


@pytest.mark.parametrize("kind", ["live", "runs", "steps"])
def test_chances_and_weights_follow_the_priorities(kind, kernels):
    prioritized = gb.Prioritized(gb.TransitionSampler(source_of(kind)), alpha=0.5, seed=0)
    ids = ids_by_observation(prioritized)
    roots = {x: 1 + x % 5 for x in ids}
    prioritized.update(list(ids.values()), [x**2 for x in roots.values()])
    draw = prioritized.draw(20_000, beta=0.7)
    assert len(roots) == 60
    assert 0.5 < chi_square(draw.batch.observations, roots) < 1.5
    chances = (1 + draw.batch.observations % 5) / sum(roots.values())
    weights = (60 * chances) ** -0.7
    assert draw.weights.dtype == np.float32
    np.testing.assert_allclose(draw.weights, weights / weights.max(), 1e-6)


def test_new_items_get_the_greatest_priority_so_far():
    buffer = counting(steps=2)
    prioritized = gb.Prioritized(gb.TransitionSampler(buffer), alpha=1, seed=0)
    ids = ids_by_observation(prioritized)
    buffer.add(0, 3.0, 1.0, False, False)
    prioritized.update([ids[0], ids[1]], [2, 8])
    prioritized.update([ids[1], ids[1]], [3, 4])
    buffer.add(0, 4.0, 1.0, False, False)
    draw = prioritized.draw(300, beta=1)
    weights = dict(zip(draw.batch.observations.tolist(), draw.weights.tolist(), strict=True))
    assert weights == {0: 1 / 2, 1: 1 / 4, 2: 1, 3: 1 / 8}


@pytest.mark.parametrize("more", [1, 2, 5])
def test_a_step_since_overwritten_is_ignored(more):
    buffer = counting(capacity=4, steps=3)
    prioritized = gb.Prioritized(gb.TransitionSampler(buffer), seed=0)
    oldest = ids_by_observation(prioritized)[0]
    for t in range(more):
        buffer.add(0, 4.0 + t, 1.0, False, False)
    prioritized.update([oldest], [1e9])
    buffer.add(0, 4.0 + more, 1.0, False, False)
    draw = prioritized.draw(100)
    assert set(draw.batch.observations.tolist()) == {more + 1, more + 2, more + 3}
    assert (draw.weights == 1).all()


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        ([0, 1], [9, np.nan], "has nan at row 1"),
        ([0, 1], [9, -1], "has -1.0 at row 1"),
        ([0, 1], [9, np.inf], "has inf at row 1"),
        ([0, 1], [9], "there are 2 ids"),
        ([0, 7], [9, 9], "has 7, which this sampler has never drawn"),
        ([0.5], [9], "must be a draw's ids"),
    ],
)
def test_a_bad_update_changes_nothing(ids, priorities, message):
    prioritized = gb.Prioritized(gb.TransitionSampler(two_episodes()))
    before = prioritized.state_dict()
    with pytest.raises(ValueError, match=message):
        prioritized.update(ids, priorities)
    assert prioritized.state_dict() == before


def test_what_cannot_be_prioritized():
    plain = gb.TransitionSampler(two_episodes())
    prioritized = gb.Prioritized(plain)
    with pytest.raises(TypeError, match="but got a Prioritized"):
        gb.Prioritized(prioritized)
    with pytest.raises(ValueError, match="has weights"):
        gb.Prioritized(gb.TransitionSampler(two_episodes(), weights=[1] * 7))
    with pytest.raises(ValueError, match="alpha must be"):
        gb.Prioritized(plain, alpha=-1)
    with pytest.raises(ValueError, match="beta must be"):
        prioritized.draw(1, beta=2)
    with pytest.raises(ValueError, match="at most one Prioritized"):
        gb.Mixture([prioritized, gb.Mixture([gb.Prioritized(plain)], [1])], [1, 1])
    prioritized.update(range(7), [0] * 7)
    with pytest.raises(ValueError, match="All priorities are 0"):
        prioritized.sample(1)


def test_in_a_mixture_it_takes_all_the_ids_and_updates_its_own():
    prioritized = gb.Prioritized(gb.TransitionSampler(counting(steps=2)), alpha=1)
    mixture = gb.Mixture([gb.TransitionSampler(numbered([9])), prioritized], [1, 1], seed=0)
    draw = mixture.draw(60)
    prioritized.update(draw.ids, np.r_[[99] * 30, 1 + 3 * draw.batch.observations[30:]])
    unshared = gb.Mixture([gb.TransitionSampler(numbered([2])), prioritized], [1, 0])
    prioritized.update(unshared.draw(9).ids, [99] * 9)
    draw = mixture.draw(60, beta=0.5)
    assert draw.weights.tolist() == [1] * 30 + (1 - draw.batch.observations[30:] / 2).tolist()


def through_torch(state):
    torch = pytest.importorskip("torch")
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stored", [lambda x: json.loads(json.dumps(x)), through_torch])
@pytest.mark.parametrize("kind", ["live", "runs"])
def test_a_state_brings_back_the_priorities_and_the_stream(stored, kind):
    source = source_of(kind)
    old, new = (gb.Prioritized(gb.WindowSampler(source, 1), seed=seed) for seed in (0, 1))
    old.update(ids := old.draw(40).ids, ids % 7)
    new.load_state_dict(stored(old.state_dict()))
    a, b = old.draw(99), new.draw(99)
    assert (a.batch, a.weights.tolist()) == (b.batch, b.weights.tolist())


def test_a_state_of_something_else_is_refused():
    def over(buffer, **options):
        return gb.Prioritized(gb.TransitionSampler(buffer), **options)

    state = over(counting(steps=5)).state_dict()
    for other, given, message in (
        (over(counting(steps=5), alpha=1), state, "alpha is 0.6, but here it is 1"),
        (over(counting(50, steps=5)), state, "size is 100, but here it is 50"),
        (over(gb.TrajectoryBuffer(SCALAR_SPEC, 100)), state, "has never had"),
        (over(counting(steps=5)), state | {"masses": ""}, "damaged"),
        (over(counting()), {"rng": state["rng"]}, "has no priorities"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(given)


def buffer_of(batch):
    (buffer := gb.TrajectoryBuffer(SCALAR_SPEC, 100)).extend(batch)
    return buffer


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.to_time_steps(), buffer_of])
@pytest.mark.parametrize("order", [[1, 0, 2], [0, 1, 3]])
def test_priorities_do_not_load_over_other_runs_or_another_order(make, order):
    batch = numbered([3] * 4)
    saved, same, other = (
        gb.Prioritized(gb.TransitionSampler(make(batch[runs])), seed=0)
        for runs in ([0, 1, 2], [0, 1, 2], order)
    )
    saved.update(ids := saved.draw(99).ids, ids % 3)
    state, before = json.loads(json.dumps(saved.state_dict())), other.state_dict()
    with pytest.raises(ValueError, match="of other steps, or of these in another order"):
        other.load_state_dict(state)
    assert other.state_dict() == before
    same.load_state_dict(state)
    assert same.sample(20) == saved.sample(20)


def test_priorities_load_over_a_stored_or_moved_copy(tmp_path, device):
    gb.save(batch := numbered([3, 2]), tmp_path)
    saved = gb.Prioritized(gb.TransitionSampler(batch[[1, 0]]))
    saved.update(np.arange(5), [0, 0, 0, 1, 0])
    for source in (gb.Dataset(tmp_path).select([1, 0]), batch[[1, 0]].to(device)):
        (other := gb.Prioritized(gb.TransitionSampler(source))).load_state_dict(saved.state_dict())
        assert other.sample(2).observations.tolist() == [2, 2]


def test_the_checksum_in_saved_states_never_changes():
    """It is pinned as released: with another, users' saved priorities would be refused."""
    state = gb.Prioritized(gb.TransitionSampler(two_episodes())).state_dict()
    assert state["checksum"] == 2784482021


@pytest.mark.parametrize("more", range(0, 40, 3))
def test_priorities_load_over_a_buffer_that_has_gone_on(more):
    batch, buffer = numbered([2, 1, 3] * 20), gb.TrajectoryBuffer(SCALAR_SPEC, 100)
    buffer.extend(batch[:20])
    saved = gb.Prioritized(gb.TransitionSampler(buffer), seed=0)
    saved.update(ids := saved.draw(99).ids, ids % 3)
    state = saved.state_dict()
    buffer.extend(batch[20 : 20 + more])
    (later := gb.Prioritized(gb.TransitionSampler(buffer))).load_state_dict(state)
    assert later.sample(50) == saved.sample(50)


def test_a_mixtures_state_has_its_members_priorities():
    def make(first=False):
        member = gb.Prioritized(gb.TransitionSampler(numbered([4])))
        pair = [gb.TransitionSampler(numbered([1])), gb.Mixture([member], [1])]
        return member, gb.Mixture(pair[::-1] if first else pair, [1, 1])

    (member, saved), (_, restored) = make(), make()
    member.update(np.arange(4), [0, 0, 1, 0])
    restored.load_state_dict(state := json.loads(json.dumps(saved.state_dict())))
    assert restored.sample(20).observations.tolist() == [1] * 10 + [3] * 10
    with pytest.raises(ValueError, match=r"priorities for samplers \[1\], but here samplers \[0\]"):
        make(first=True)[1].load_state_dict(state)


def test_priorities_may_be_tensors_with_gradients(torch, device):
    prioritized = gb.Prioritized(gb.TransitionSampler(two_episodes(), device=device), seed=0)
    errors = torch.tensor([[0.0]] * 6 + [[1.0]], requires_grad=True).to(device)
    prioritized.update(np.arange(7), errors)
    draw = prioritized.draw(3)
    assert (draw.batch.observations.tolist(), draw.weights.device) == ([103] * 3, device)


def uneven_tree(size):
    rng, tree = np.random.default_rng(0), SumTree(size)
    tree.set(np.arange(size), 1e30)
    tree.set(np.arange(size), 0.0)
    tree.set(rng.integers(size - 20, size=300), 10 ** rng.uniform(-20, 0, 300))
    return tree


@pytest.mark.parametrize("size", [100, 5000, 70_001])
def test_the_tree_draws_as_a_plain_running_sum_does(size, kernels):
    tree = uneven_tree(size)
    sums = tree.leaves.cumsum()
    expected = sums.searchsorted(np.random.default_rng(1).random(2000) * sums[-1], "right")
    assert tree.draw(np.random.default_rng(1), 2000).tolist() == expected.tolist()


def test_rounding_never_draws_a_leaf_of_no_weight(kernels):
    tree = uneven_tree(70_001)
    edges = np.unique(tree.leaves.cumsum() / tree.leaves.sum())
    luck = np.r_[edges, np.nextafter(edges, 0), np.nextafter(edges, 2)].clip(0, 1)
    drawn = tree.draw(mock.Mock(random=lambda _: luck.copy()), len(luck))
    assert (tree.leaves[drawn] > 0).all()
    with mock.patch.object(sum_tree, "kernels", lambda: sum_tree.IN_NUMPY):
        again = uneven_tree(70_001).draw(mock.Mock(random=lambda _: luck.copy()), len(luck))
    assert again.tolist() == drawn.tolist()
