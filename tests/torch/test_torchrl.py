"""TorchRL's real rollouts, to batches and back."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes
from tests.sampling.plain import segment
from tests.unknown.sources import SOURCES

torch = pytest.importorskip("torch")
tensordict = pytest.importorskip("tensordict")
envs = pytest.importorskip("torchrl.envs")
from garage_batches.torch import from_tensordict, to_tensordict  # noqa: E402


class Kinds(gym.Env):
    observation_space = spaces.Dict(
        cell=spaces.Discrete(3), arm=spaces.Dict(at=spaces.Box(-1, 1, (2,)))
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        seen = self.observation_space.sample()
        return seen, float(action[1]), bool(seen["cell"] == 2), False, {}


def rollout(name, num_envs, *transforms, **options):
    def plain():
        return Kinds() if name == "Kinds" else gym.make(name, max_episode_steps=14)

    def make():
        return envs.GymWrapper(plain(), **options)

    torch.manual_seed(0)
    env = envs.SerialEnv(num_envs, make) if num_envs else make()
    env = envs.TransformedEnv(env, envs.Compose(*transforms)) if transforms else env
    env.set_seed(0)
    return env.rollout(50, break_when_any_done=False), gb.EnvSpec.from_env(plain())


def assert_equal(ours, theirs):
    theirs = theirs.clone()
    theirs["next", "truncated"] &= ~theirs["next", "terminated"]  # a termination wins
    assert ours.batch_size == theirs.batch_size
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, x in theirs.items(True, True):
        torch.testing.assert_close(ours[key], x, rtol=0, atol=0, msg=str(key))


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize(
    ("name", "one_hot"),
    [("CartPole-v1", True), ("CartPole-v1", False), ("Pendulum-v1", True), ("Kinds", True)],
)
def test_a_rollout_goes_to_a_batch_and_back(name, one_hot, num_envs):
    theirs, spec = rollout(name, num_envs, categorical_action_encoding=not one_hot)
    batch = from_tensordict(theirs, spec)
    assert type(batch) is (gb.SegmentBatch if num_envs else gb.TrajectoryBatch)
    assert batch.from_reset.all()
    assert batch.terminals.sum() == theirs["next", "terminated"].sum()
    assert (batch.terminals | batch.timeouts).sum() == theirs["next", "done"].sum() > 2
    assert_equal(to_tensordict(batch, one_hot=one_hot), theirs)


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("transform", ["StepCounter", "InitTracker"])
def test_other_entries_are_infos_and_say_where_episodes_begin(transform, num_envs):
    theirs, spec = rollout("Pendulum-v1", num_envs, getattr(envs, transform)(), envs.RewardSum())
    theirs = theirs[..., 3:]
    theirs["action_log_prob"] = torch.randn(theirs.batch_size)
    batch = from_tensordict(theirs, spec)
    assert not batch.from_reset[0]
    assert np.array_equal(batch.agent_infos["action_log_prob"], theirs["action_log_prob"])
    assert np.array_equal(batch.env_infos["episode_reward"], theirs["next", "episode_reward"])
    back = to_tensordict(batch)
    assert_equal(back.exclude(*{"is_init"} - set(theirs.keys())), theirs)


def their_gae(steps):
    from torchrl.objectives.value import GAE

    critic = tensordict.nn.TensorDictModule(
        lambda x: x.sum(-1, keepdim=True), ["observation"], ["state_value"]
    )
    estimate = GAE(gamma=0.9, lmbda=0.8, value_network=critic, deactivate_vmap=True)
    return estimate(steps.clone())["advantage"][..., 0].numpy()


def our_gae(batch):
    values, timeouts = batch.observations.sum(-1), {}
    if isinstance(batch, gb.SegmentBatch):
        values, timeouts = values[:, :-1], {"timeout_values": batch.timeout_observations.sum(-1)}
    last_values = batch.last_observations.sum(-1)
    return gb.gae(batch, values, gamma=0.9, gae_lambda=0.8, last_values=last_values, **timeouts)


@pytest.mark.parametrize("num_envs", [None, 3])
def test_torchrls_gae_agrees(num_envs):
    theirs, spec = rollout("CartPole-v1", num_envs)
    batch = from_tensordict(theirs, spec)
    assert batch.terminals.any()
    assert batch.timeouts.any()
    np.testing.assert_allclose(our_gae(batch), their_gae(theirs), atol=1e-4)
    flat = from_tensordict(theirs.reshape(-1), spec)  # whose rows are cut where they meet
    np.testing.assert_allclose(their_gae(to_tensordict(flat)), their_gae(theirs).ravel(), atol=1e-4)


def test_torchrls_gae_agrees_on_a_segment_with_slots_that_only_reset():
    env = gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", max_episode_steps=14)
    env.action_space.seed(0)
    ours = gb.Collector(env, lambda _: env.action_space.sample(), seed=0).segment(40)
    steps = to_tensordict(ours)
    assert np.array_equal(steps["collector", "mask"], ours.valids)
    np.testing.assert_allclose(their_gae(steps)[ours.valids], our_gae(ours)[ours.valids], atol=1e-4)
    assert from_tensordict(steps, ours.env_spec) == ours.to_trajectories()


def test_a_collectors_batches_join_into_its_episodes():
    from torchrl.collectors import Collector

    env = envs.GymWrapper(gym.make("Pendulum-v1", max_episode_steps=7))
    spec = gb.EnvSpec.from_env(gym.make("Pendulum-v1"))
    parts = [x.clone() for x in Collector(env, None, frames_per_batch=10, total_frames=20)]
    second = from_tensordict(parts[1], spec)
    assert (second.lengths.tolist(), second.from_reset.tolist()) == ([4, 6], [False, True])
    assert from_tensordict(torch.cat(parts), spec).lengths.tolist() == [7, 7, 6]


@pytest.mark.parametrize("from_reset", [[True] * 4, [False, False, True, False]])
def test_runs_keep_their_cuts_and_infos(from_reset, device):
    ours = runs(
        [[1, 2, 3], [3, 4], [7, 8], [9, 10, 11]],
        [MID, TERMINAL, TIMEOUT, MID],
        env_infos={"name": np.array(list("abcdef")), "deep": {"x": np.arange(6)}},
        episode_infos={"level": np.arange(4)},
    )
    types = np.where(
        (ours.step_types == 0) & ~np.repeat(from_reset, ours.lengths), 1, ours.step_types
    )
    ours = ours.evolve(from_reset=np.array(from_reset), step_types=types.astype(np.int8))
    steps = to_tensordict(ours.to(device), observation_key="pixels")
    assert steps["next", "pixels"].device.type == torch.device(device).type
    assert steps["next", "pixels"].cpu().tolist() == [2, 3, 4, 8, 10, 11]
    assert steps["next", "done"].cpu().ravel().tolist() == [0, 1, 1, 1, 0, 0]
    assert steps["next", "truncated"].cpu().ravel().tolist() == [0, 0, 0, 1, 0, 0]
    assert from_tensordict(steps, SCALAR_SPEC, observation_key="pixels") == ours


def test_transitions_in_any_order_stay_as_they_were():
    ours = two_episodes().to_time_steps()[[5, 3, 0, 6, 2]]
    back = from_tensordict(to_tensordict(ours), SCALAR_SPEC)
    assert back.lengths.tolist() == [1] * 5
    assert back.next_observations.tolist() == [103, 5, 2, 104, 4]
    sums = to_tensordict(gb.n_step(two_episodes(), 2, gamma=0.5))
    assert sums["discounts"].ravel().tolist() == [0.25, 0.25, 0, 0, 0.25, 0.25, 0.5]


def test_what_is_not_given_is_unknown():
    steps = to_tensordict(two_episodes())
    unsaid = from_tensordict(
        steps.exclude(("next", "terminated"), ("next", "truncated")), SCALAR_SPEC
    )
    assert (unsaid.unknown, unsaid.lengths.tolist()) == ({"endings"}, [4, 3])
    for flag in ("terminated", "truncated"):
        settled = from_tensordict(steps.exclude(("next", flag)), SCALAR_SPEC)
        assert settled == two_episodes().to_trajectories()
    unpaid = from_tensordict(steps.exclude(("next", "reward")), SCALAR_SPEC)
    assert unpaid.unknown == {"rewards"}
    assert "reward" not in to_tensordict(unpaid)["next"]


@pytest.mark.parametrize("name", SOURCES)
def test_an_unknown_is_never_stated(name):
    make, unknown, _ = SOURCES[name]
    if unknown == {"rewards"}:
        assert "reward" not in to_tensordict(make())["next"]
    else:
        with pytest.raises(gb.UnknownError):
            to_tensordict(make())


def test_refusals():
    steps = to_tensordict(two_episodes())
    with pytest.raises(gb.BatchError, match=r"\['pixels'\] is missing.*'observation'"):
        from_tensordict(steps, SCALAR_SPEC, observation_key="pixels")
    with pytest.raises(gb.BatchError, match=r"row 0 breaks off after step 0.*reshape"):
        from_tensordict(steps[torch.tensor([[0, 2], [4, 5]])], SCALAR_SPEC)
    with pytest.raises(gb.BatchError, match="actions"):
        from_tensordict(steps.clone().set("action", torch.full((7,), 2)), SCALAR_SPEC)
    with pytest.raises(gb.BatchError, match="not one-hot at step 0"):
        from_tensordict(steps.clone().set("action", torch.ones(7, 2)), SCALAR_SPEC)
    with pytest.raises(gb.BatchError, match="axis of steps"):
        from_tensordict(steps[0], SCALAR_SPEC)
    with pytest.raises(gb.BatchError, match="one entry 'action'"):
        to_tensordict(two_episodes().with_agent_infos(action=np.ones(7)))
    with pytest.raises(TypeError, match="needs a TensorDict"):
        from_tensordict({}, SCALAR_SPEC)
    with pytest.raises(TypeError, match="WindowBatch"):
        to_tensordict(gb.WindowSampler(segment(), 1)[:])


def test_rows_that_span_several_steps_are_not_taken_for_single_steps():
    from torchrl.data import MultiStep

    ours = to_tensordict(gb.n_step(two_episodes(), 2, gamma=0.5))
    theirs = MultiStep(gamma=0.5, n_steps=2)(to_tensordict(two_episodes()))
    for summed in (ours, theirs):
        with pytest.raises(gb.BatchError, match="may span several steps"):
            from_tensordict(summed, SCALAR_SPEC)
