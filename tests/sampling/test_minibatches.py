import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import leaves, map_leaves
from tests.builders import assert_frozen, two_episodes
from tests.sampling.plain import numbered, segment


def seen(parts):
    return [part.observations.tolist() for part in parts]


@pytest.mark.parametrize("batch", [two_episodes(), two_episodes().to_time_steps(), segment()])
def test_every_step_comes_once_with_what_was_attached(batch):
    batch = batch.with_agent_infos(double=batch.rewards * 2)
    parts = list(gb.minibatches(batch, 3, seed=0))
    assert [len(part) for part in parts] == [3, 3, 1]
    assert_frozen(parts)
    joined = gb.TimeStepBatch.concatenate(*parts)
    assert joined != batch.to_time_steps()
    assert joined[joined.observations.argsort()] == batch.to_time_steps()
    assert joined.agent_infos["double"].tolist() == (2 * joined.rewards).tolist()


def test_in_order_and_without_the_short_one():
    batch = two_episodes()
    assert seen(gb.minibatches(batch, 3, shuffle=False)) == [[1, 2, 3], [4, 101, 102], [103]]
    assert seen(gb.minibatches(batch, 4, shuffle=False, drop_last=True)) == [[1, 2, 3, 4]]
    assert [len(part) for part in gb.minibatches(batch, 7, drop_last=True)] == [7]
    assert list(gb.minibatches(batch[:0], 3)) == []


def test_a_seed_repeats_the_order_and_a_generator_goes_on():
    batch, rng = numbered([30]), np.random.default_rng(0)
    assert seen(gb.minibatches(batch, 8, seed=1)) == seen(gb.minibatches(batch, 8, seed=1))
    assert seen(gb.minibatches(batch, 8, seed=rng)) != seen(gb.minibatches(batch, 8, seed=rng))


def test_rows_of_a_segment_stay_whole():
    rows = gb.SegmentBatch.concatenate(*[segment()] * 3)
    rows = rows.with_agent_infos(env=np.arange(6).repeat(4).reshape(6, 4))
    parts = list(gb.sequence_minibatches(rows, 4, seed=0))
    assert [part.shape for part in parts] == [(4, 4), (2, 4)]
    joined = gb.SegmentBatch.concatenate(*parts)
    assert joined != rows
    assert joined[joined.agent_infos["env"][:, 0].argsort()] == rows


def test_runs_stay_whole():
    parts = gb.sequence_minibatches(two_episodes(), 1)
    assert sorted(seen(parts)) == [[1, 2, 3, 4], [101, 102, 103]]


BOTH = spaces.Discrete(4), spaces.Box(0, 1, (10, 2))


@pytest.mark.parametrize("shape", [(2, 1), (3, 4)])
@pytest.mark.parametrize(
    "space", [*BOTH, spaces.Tuple(BOTH), spaces.Dict(a=BOTH[0], b=BOTH[1])], ids=str
)
def test_nested_observations_on_a_device(space, shape, torch, device):
    spec, (envs, steps) = gb.EnvSpec(space, spaces.Discrete(2)), shape

    def filled(*leading):
        return map_leaves(
            lambda s: np.ones((*leading, *s.shape), s.dtype), spec._observation_leaves
        )

    rows = gb.SegmentBatch(
        env_spec=spec,
        observations=filled(envs, steps + 1),
        final_observations=filled(0),
        actions=np.zeros(shape, int),
        rewards=np.arange(envs * steps, dtype=np.float32).reshape(shape),
        step_types=np.ones(shape, np.int8),
    ).to(device)
    rows = rows.with_agent_infos(advantages=-rows.rewards)
    parts = list(gb.minibatches(rows, 2, seed=0))
    assert sorted(torch.cat([part.rewards for part in parts]).tolist()) == [*range(envs * steps)]
    for part in parts:
        assert torch.equal(part.agent_infos["advantages"], -part.rewards)
        for _, x in leaves(part.observations):
            assert (len(x), x.device) == (2, device)
            assert x.dtype == (torch.int64 if x.ndim == 1 else torch.float32)
    for part in gb.sequence_minibatches(rows, 1, seed=0):
        assert part == rows[int(part.rewards[0, 0]) // steps]


def test_bad_arguments_are_refused_before_the_first_minibatch():
    with pytest.raises(ValueError, match="batch_size must be a positive integer"):
        gb.minibatches(segment(), 0)
    with pytest.raises(ValueError, match="num_envs must be a positive integer"):
        gb.sequence_minibatches(segment(), -1)
    with pytest.raises(TypeError, match="got a dict"):
        gb.minibatches({}, 1)
    with pytest.raises(TypeError, match="steps in order"):
        gb.sequence_minibatches(segment().to_time_steps(), 1)
