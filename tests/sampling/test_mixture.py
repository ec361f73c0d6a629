import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import assert_frozen, two_episodes
from tests.sampling.plain import chi_square, numbered


def source(number, **fields):
    """Three steps that pay `number`."""
    return numbered([3], **fields).evolve(rewards=np.full(3, number))


def mixture(weights, seed=0):
    samplers = [gb.TransitionSampler(source(i)) for i in range(len(weights))]
    return gb.Mixture(samplers, weights, seed=seed)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any), st.integers(1, 60))
def test_each_share_is_rounded_up_or_down_and_exact_where_it_is_whole(weights, size):
    sampler = mixture(np.array(weights) / 10)
    for _ in range(5):
        counts = np.bincount(sampler.sample(size).rewards, minlength=len(weights)).tolist()
        for count, weight in zip(counts, weights, strict=True):
            assert abs(count * sum(weights) - weight * size) < sum(weights)


def test_a_share_that_is_not_whole_is_right_on_average():
    sampler = mixture([1, 2, 7])
    drawn = np.concatenate([sampler.sample(1).rewards for _ in range(3000)])
    assert chi_square(drawn, {0: 1, 1: 2, 2: 7}) < 4


def test_a_samplers_own_weights_hold_within_its_share():
    heavy = gb.TransitionSampler(two_episodes(), weights=[0, 0, 0, 0, 0, 0, 1])
    draw = gb.Mixture([gb.TransitionSampler(source(5)), heavy], [1, 1], seed=0).draw(8)
    assert draw.batch.rewards.tolist() == [5] * 4 + [1] * 4
    assert (draw.runs[4:].tolist(), draw.steps[4:].tolist()) == ([1] * 4, [2] * 4)
    assert draw.batch.observations[:4].tolist() == (draw.steps[:4] + 1).tolist()
    assert draw.weights.tolist() == [1] * 8


def test_the_seed_and_the_state_decide_the_samples():
    sampler = mixture([1, 2])
    assert sampler.sample(9) == mixture([1, 2]).sample(9) != mixture([1, 2], seed=1).sample(9)
    state, copied = sampler.state_dict(), pickle.loads(pickle.dumps(sampler))
    first = sampler.sample(9)
    sampler.load_state_dict(state)
    assert first == sampler.sample(9) == copied.sample(9)
    assert_frozen(first)


@given(gbst.trajectory_batches(min_size=1), st.data())
def test_indexing_counts_one_samplers_items_after_anothers(batch, data):
    both = gb.TrajectoryBatch.concatenate(batch, batch[::-1])
    items = data.draw(st.lists(st.integers(0, both.num_steps - 1), max_size=6))
    for make in (gb.TransitionSampler, lambda x: gb.WindowSampler(x, 2, padding="zero")):
        sampler = gb.Mixture([make(batch), make(batch[::-1])], [1, 1])
        assert len(sampler) == both.num_steps
        assert sampler[items] == make(both)[items]


def test_infos_are_filled_and_marked_in_every_batch():
    rich = source(1, env_infos={"cost": [7, 7, 7]})
    for make in (gb.TransitionSampler, lambda x: gb.WindowSampler(x, 1)):
        sampler = gb.Mixture([make(source(0)), make(rich)], [1, 1], seed=0)
        infos = sampler.sample(4).env_infos
        assert infos["cost"].ravel().tolist() == [0, 0, 7, 7]
        assert infos["_cost"].ravel().tolist() == [False, False, True, True]
        assert all(set(sampler.sample(1).env_infos) == {"cost", "_cost"} for _ in range(8))


def test_bounds_dtypes_and_limits_may_differ():
    narrow = gb.EnvSpec(spaces.Box(0, 9, (), np.float64), spaces.Discrete(3, start=-1), 5)
    wide = gb.EnvSpec(spaces.Box(1, 200, (), np.float32), spaces.Discrete(4), 8, strict_bounds=True)
    parts = source(0).evolve(env_spec=narrow), two_episodes().evolve(env_spec=wide)
    sample = gb.Mixture([gb.TransitionSampler(x) for x in parts], [1, 1], seed=0).sample(50)
    hull = gb.EnvSpec(spaces.Box(0, 200, (), np.float64), spaces.Discrete(5, start=-1), 8)
    assert sample.env_spec == hull
    assert gb.TimeStepBatch(**sample._arguments()) == sample


@given(gbst.time_step_batches(min_size=1))
def test_any_spaces_mix_with_themselves_under_another_limit(batch):
    spec = batch.env_spec
    other = batch.evolve(env_spec=gb.EnvSpec(spec.observation_space, spec.action_space, 99))
    sample = gb.Mixture([gb.TransitionSampler(x) for x in (batch, other)], [1, 1])[: len(batch)]
    assert gb.TimeStepBatch(**sample._arguments()).evolve(env_spec=spec) == batch


def test_a_source_on_the_host_mixes_with_one_on_a_device(device):
    expected = mixture([1, 1]).sample(8).to(device)
    for moved in (
        gb.TransitionSampler(source(1).to(device)),
        gb.TransitionSampler(source(1), device=device),
    ):
        sampler = gb.Mixture([gb.TransitionSampler(source(0)), moved], [1, 1], seed=0)
        draw = sampler.draw(8)
        assert draw.batch == expected
        assert draw.weights.device == device


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "weights has -1.0 at row 1"),
        ([np.nan, 1], "weights has nan at row 0"),
        ([0, 0], "all zero"),
        ([1], "there are 2 samplers"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        gb.Mixture([gb.TransitionSampler(source(0))] * 2, weights)


def test_samplers_that_differ_are_refused_by_name():
    batch = two_episodes()
    steps, windows = gb.TransitionSampler(batch), gb.WindowSampler(batch, 2)
    for first, other, message in (
        (steps, windows, "TimeStepBatch, but sampler 1 a WindowBatch"),
        (steps, gb.TransitionSampler(batch, gamma=1), "discounts is absent in sampler 0"),
        (steps, gb.TransitionSampler(batch, frames=gb.FrameStack(2)), r"observations.*\(2,\)"),
        (windows, gb.WindowSampler(batch, 3), r"observations is of shape \(2,\).*\(3,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            gb.Mixture([first, other], [1, 1])
    with pytest.raises(TypeError, match=r"samplers\[1\] is a EpisodeBatch"):
        gb.Mixture([steps, batch], [1, 1])
    with pytest.raises(TypeError, match="list of samplers"):
        gb.Mixture([], [])


def test_the_same_feature_names_in_another_order_are_refused(tmp_path):
    def named(*names, fps=10):
        metadata = {"fps": fps, "features": {"action": {"dtype": "float32", "names": names}}}
        gb.save(source(0), tmp_path / "-".join(names), metadata=metadata)
        return gb.TransitionSampler(gb.Dataset(tmp_path / "-".join(names)))

    first, swapped = named("elbow", "grip"), named("grip", "elbow")
    plain, other_robot = gb.TransitionSampler(source(1)), named("wheel", "mast", fps=50)
    assert len(gb.Mixture([first, plain, other_robot, first], [1] * 4).sample(4)) == 4
    for member in (swapped, gb.Prioritized(swapped), gb.Mixture([plain, swapped], [1, 1])):
        with pytest.raises(ValueError, match=r"in sampler 0, but .* in sampler 2.*another order"):
            gb.Mixture([first, plain, member], [1, 1, 1])
