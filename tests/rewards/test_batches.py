"""The spec's `reward_shape`, and batches that have one."""

import copy
import pickle

import attrs
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, find, settings
from hypothesis.errors import InvalidArgument

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import SCALAR_SPEC, two_episodes
from tests.rewards.samples import paying

PAIRS = paying((2,))


def test_the_shape_is_part_of_what_a_spec_is():
    spec = attrs.evolve(SCALAR_SPEC, reward_shape=[np.int64(2)])
    assert repr(spec.reward_shape) == "(2,)"
    assert len({spec, PAIRS.env_spec, SCALAR_SPEC}) == 2
    assert pickle.loads(pickle.dumps(PAIRS)) == copy.deepcopy(PAIRS) == PAIRS
    assert gb.EnvSpec.from_env(spec).reward_shape == (2,)
    with pytest.raises(gb.BatchError, match=r"reward_shape differs: \(2,\) and \(\)"):
        gb.TrajectoryBatch.concatenate(PAIRS, paying(()))


@pytest.mark.parametrize(
    "shape", [2, None, "2", (0,), (-1,), (2.0,), (True,), ((2,),), (1,) * 9, (2**40, 2**40)]
)
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(gb.BatchError, match="reward_shape must"):
        attrs.evolve(SCALAR_SPEC, reward_shape=shape)


def test_the_outermost_box_gives_the_shape():
    inner = gymnasium.make("CartPole-v1")
    assert gb.EnvSpec.from_env(inner).reward_shape == ()
    inner.unwrapped.reward_space = spaces.Box(0, 1, (3,))
    outer = gymnasium.Wrapper(inner)
    assert gb.EnvSpec.from_env(outer).reward_shape == (3,)
    outer.reward_space = spaces.Box(0, 1, ())
    assert gb.EnvSpec.from_env(outer).reward_shape == ()
    outer.reward_space = "IrInstructionCount"  # as some environments name their reward
    assert gb.EnvSpec.from_env(outer).reward_shape == ()


def test_rewards_of_another_shape_and_nan_are_refused_with_their_place():
    with pytest.raises(gb.BatchError, match=r"\(9,\), but must have shape \(9, 2\).*reward_shape"):
        PAIRS.evolve(rewards=np.ones(9))
    with pytest.raises(gb.BatchError, match=r"must have shape \(7,\).*reward_shape is \(\)"):
        two_episodes().evolve(rewards=np.ones((7, 2)))
    with pytest.raises(gb.BatchError, match=r"NaN at row 2, entry \[1\]"):
        PAIRS.evolve(rewards=np.where(PAIRS.rewards == 6, np.nan, 0))


def test_totals_padding_and_the_summary_have_each_component():
    assert PAIRS.total_rewards.tolist() == [[16, 20], [33, 36], [32, 34]]
    assert PAIRS.padded_rewards[2].tolist() == [[15, 16], [17, 18], [0, 0], [0, 0]]
    assert "total reward[1]    mean 30, min 20, max 36" in PAIRS.summary()
    assert "mean 9, min 1, max 17" in PAIRS.to_time_steps().summary()
    assert PAIRS.with_agent_infos(x=np.arange(9)).agent_infos["x"].shape == (9,)


def test_unknown_rewards_are_settled_in_the_specs_shape():
    paths = [{k: x for k, x in path.items() if k != "rewards"} for path in PAIRS.to_list()]
    unknown = gb.TrajectoryBatch.from_list(PAIRS.env_spec, paths)
    assert unknown.unknown == {"rewards"}
    assert unknown.evolve(rewards=PAIRS.rewards) == PAIRS
    dicts = unknown.to_time_steps().to_time_step_list()
    steps = gb.TimeStepBatch.from_time_step_list(PAIRS.env_spec, dicts)
    assert steps.evolve(rewards=PAIRS.rewards) == PAIRS.to_time_steps()


def test_transforms_keep_the_rewards():
    assert gb.Normalizer.fit(PAIRS).apply(PAIRS).env_spec.reward_shape == (2,)
    assert gb.FrameStack(2).apply(PAIRS).total_rewards.tolist() == PAIRS.total_rewards.tolist()
    assert gb.step_numbers(PAIRS).tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1]


def test_the_strategies_draw_vector_rewards_when_asked():
    batches = gbst.window_batches(min_size=1, infos=False, reward_shapes=gbst.reward_shapes())
    found = find(batches, lambda x: x.rewards.ndim > 3, settings=settings(phases=[Phase.generate]))
    assert found.rewards.shape[2:] == found.env_spec.reward_shape
    with pytest.raises(InvalidArgument, match="Give env_spec a reward_shape"):
        gbst.episode_batches(SCALAR_SPEC, reward_shapes=gbst.reward_shapes())


def test_tensors_have_the_same_totals(device):
    assert PAIRS.to(device).total_rewards.tolist() == [[16, 20], [33, 36], [32, 34]]


def test_a_jitted_function_takes_them():
    jax = pytest.importorskip("jax")
    from garage_batches.jax import to_jax

    sums = jax.jit(lambda steps: steps.rewards.sum(0))(to_jax(PAIRS.to_time_steps()))
    assert sums.tolist() == [81, 90]


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 3)])
def test_torchrl_has_the_rewards_own_axes(shape):
    pytest.importorskip("tensordict")
    from garage_batches.torch import from_tensordict, to_tensordict

    steps = to_tensordict(batch := paying(shape))
    assert steps["next", "reward"].shape == (9, *shape)
    assert steps["next", "done"].shape == (9, 1)
    assert from_tensordict(steps, batch.env_spec) == batch
    steps["next", "reward"] = steps["next", "reward"][..., None]  # as for a group of agents
    assert from_tensordict(steps, batch.env_spec) == batch
    with pytest.raises(gb.BatchError, match=r"reward_shape, \(3, 2\)"):
        from_tensordict(steps, paying((3, 2)).env_spec)
    unknown = from_tensordict(steps.exclude(("next", "reward")), batch.env_spec)
    assert unknown.evolve(rewards=batch.rewards) == batch


def test_stable_baselines_takes_only_scalars():
    pytest.importorskip("stable_baselines3")
    from garage_batches.sb3 import ReplayBuffer

    buffer = ReplayBuffer(10, spaces.Box(0, 1, (1,)), spaces.Discrete(2), "cpu")
    seen = np.zeros((1, 1), np.float32)
    with pytest.raises(gb.BatchError, match=r"rewards has shape \(1, 2\)"):
        buffer.add(seen, seen, np.array([0]), np.ones((1, 2)), np.array([False]), [{}])
