"""Stable-Baselines3's own learners on our buffer, and its own buffers beside it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb

sb3 = pytest.importorskip("stable_baselines3")
import torch  # noqa: E402
from stable_baselines3.common import buffers, vec_env  # noqa: E402

from garage_batches.sb3 import ReplayBuffer  # noqa: E402


class Walk(gym.Env):
    """No two observations are alike. A fifth of the steps terminate, and the fourth times out."""

    def __init__(self, keyed, action_space):
        self.keyed, self.action_space = keyed, action_space
        line = spaces.Box(0, 1, (2,))
        self.observation_space = spaces.Dict(at=line, side=spaces.Discrete(3)) if keyed else line

    def seen(self):
        at = self.np_random.random(2, np.float32)
        return {"at": at, "side": int(at[0] * 3)} if self.keyed else at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.seen(), {}

    def step(self, action):
        self.age += 1
        reward, chance = self.np_random.random(2)
        return self.seen(), reward, chance < 0.2, self.age == 4, {}


def learner(name, num_envs=1, keyed=False, normalized=False, cls=ReplayBuffer, **buffer_options):
    actions = spaces.Discrete(3) if name == "DQN" else spaces.Box(2, 7, (2,))
    env = vec_env.DummyVecEnv([lambda: Walk(keyed, actions)] * num_envs)
    if normalized:
        keys = ["at"] if keyed else None
        env = vec_env.VecNormalize(env, clip_reward=0.8, norm_obs_keys=keys)
    return getattr(sb3, name)(
        "MultiInputPolicy" if keyed else "MlpPolicy",
        env,
        buffer_size=200,
        batch_size=8,
        learning_starts=24,
        train_freq=4,
        policy_kwargs={"net_arch": [4]},
        replay_buffer_class=cls,
        replay_buffer_kwargs=buffer_options,
        seed=0,
        device="cpu",
    )


def with_twin(model, **options):
    """Their buffer, which is given whatever the model gives ours."""
    cls = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
    cls = buffers.DictReplayBuffer if isinstance(model.observation_space, spaces.Dict) else cls
    twin = cls(200, model.observation_space, model.action_space, "cpu", model.n_envs, **options)
    add = model.replay_buffer.add

    def both(obs, next_obs, *others):
        add(obs, next_obs, *others)
        twin.add(*(dict(x) if isinstance(x, dict) else x for x in (obs, next_obs)), *others)

    model.replay_buffer.add = both
    return twin


def columns(samples):
    found = {}
    for name, x in samples._asdict().items():
        members = x if isinstance(x, dict) else {} if x is None else {"": x}
        found |= {(name, key): member for key, member in members.items()}
    return found


def assert_same_transitions(ours, theirs):
    """Samples so large that each has every transition."""
    assert type(ours) is type(theirs)
    ours, theirs = columns(ours), columns(theirs)
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in theirs.items()
    }
    rows = [torch.cat([x[key].flatten(1).double() for key in ours], 1) for x in (ours, theirs)]
    np.testing.assert_allclose(*(np.unique(x.numpy(), axis=0) for x in rows), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "num_envs", "keyed", "normalized", "options"),
    [
        ("SAC", 1, False, False, {}),
        ("SAC", 3, True, True, {}),
        ("SAC", 2, False, True, {"n_steps": 3, "gamma": 0.9}),
        ("TD3", 3, False, True, {}),
        ("TD3", 1, True, False, {}),
        ("DQN", 1, False, False, {"n_steps": 3, "gamma": 0.9}),
        ("DQN", 3, True, False, {}),
        ("DQN", 2, False, False, {"handle_timeout_termination": False}),
    ],
)
def test_a_learner_trains_on_what_its_own_buffer_would_give(
    name, num_envs, keyed, normalized, options
):
    model = learner(name, num_envs, keyed, normalized, **options)
    twin, before = with_twin(model, **options), model.policy.parameters_to_vector()
    model.learn(48)
    assert not np.array_equal(before, model.policy.parameters_to_vector())
    ours, env = model.replay_buffer, model.get_vec_normalize_env()
    assert (ours.size(), ours.pos, ours.full) == (twin.size(), twin.pos, twin.full)
    held = ours.trajectories.to_trajectories()
    assert held.terminals.any()
    assert held.timeouts.any()
    assert_same_transitions(ours.sample(1500, env), twin.sample(1500, env))


def test_dict_observations_take_n_steps_too():
    options = {"n_steps": 3, "gamma": 0.9}
    keyed, plain = (learner("DQN", 2, keyed, **options) for keyed in (True, False))
    ours, theirs = (x.learn(40).replay_buffer.sample(64) for x in (keyed, plain))
    assert torch.equal(ours.next_observations["at"], theirs.next_observations)
    assert torch.equal(ours.rewards, theirs.rewards)
    assert torch.equal(ours.discounts, theirs.discounts)


def test_a_saved_buffer_goes_on_and_a_reset_cuts_its_runs(tmp_path):
    model = learner("SAC", 2, n_steps=2, gamma=0.5).learn(32)
    model.save_replay_buffer(tmp_path / "buffer")
    model.save(tmp_path / "model")
    other = sb3.SAC.load(tmp_path / "model", env=learner("SAC", 2).env, device="cpu")
    assert type(other.replay_buffer) is ReplayBuffer
    other.load_replay_buffer(tmp_path / "buffer")
    before = model.replay_buffer.trajectories.to_trajectories()
    assert other.replay_buffer.trajectories.to_trajectories() == before
    for ours, theirs in zip(*(x.replay_buffer.sample(9) for x in (model, other)), strict=True):
        assert torch.equal(ours, theirs)

    other.env.seed(7)
    after = other.learn(32).replay_buffer.trajectories.to_trajectories()
    assert after.num_steps == 64
    assert (before.terminals | before.timeouts).sum() < len(before)
    assert all(any(run == kept for kept in after) for run in before)


def test_it_wraps_and_resets():
    buffer = ReplayBuffer(6, spaces.Discrete(50), spaces.Discrete(2), "cpu")
    for t in range(20):
        buffer.add(np.array([t]), np.array([[t + 1]]), np.array([[1]]), np.ones(1), [False], [{}])
    assert (buffer.size(), buffer.full) == (6, True)
    assert buffer.sample(200).observations.unique().tolist() == [*range(14, 20)]
    buffer.reset()
    assert (buffer.size(), buffer.pos, buffer.full) == (0, 0, False)


def test_refusals():
    arguments = 9, spaces.Discrete(3), spaces.Discrete(2), "cpu"
    with pytest.raises(ValueError, match="Leave optimize_memory_usage off"):
        ReplayBuffer(*arguments, optimize_memory_usage=True)
    with pytest.raises(ValueError, match="needs the learner's gamma"):
        ReplayBuffer(*arguments, n_steps=3)
    with pytest.raises(gb.BatchError, match="observations"):
        ReplayBuffer(*arguments).add([0], [3], [0], [0.0], [False], [{}])
