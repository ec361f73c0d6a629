"""MO-Gymnasium's environments, against a plain log of what they returned."""

import contextlib
import json

import gymnasium
import numpy as np
import pytest

import garage_batches as gb

mo = pytest.importorskip("mo_gymnasium")
wrappers = pytest.importorskip("mo_gymnasium.wrappers")
vector = pytest.importorskip("mo_gymnasium.wrappers.vector")

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore:.* is set to None")

TREASURE = "deep-sea-treasure-v0"


class Log(gymnasium.Wrapper):
    """Keeps the rewards of each episode."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **options):
        self.episodes.append([])
        return super().reset(**options)

    def step(self, action):
        outcome = super().step(action)
        self.episodes[-1].append(np.float32(outcome[1]).tolist())
        return outcome


def make(name=TREASURE):
    return Log(mo.make(name, max_episode_steps=6))


def random_policy(env):
    env.action_space.seed(0)
    return lambda _: env.action_space.sample()


def rewards_of(batch):
    return [run.rewards.tolist() for run in batch]


@pytest.mark.parametrize(
    ("name", "size"), [(TREASURE, 2), ("fruit-tree-v0", 6), ("mo-mountaincarcontinuous-v0", 2)]
)
def test_one_environment_is_collected_replayed_saved_and_read_back(name, size, tmp_path):
    env = make(name)
    episodes = gb.Collector(env, random_policy(env), seed=0).episodes(5)
    assert episodes.env_spec.reward_shape == (size,)
    assert rewards_of(episodes) == env.episodes[:5]
    buffer = gb.TrajectoryBuffer(episodes.env_spec, 100)
    buffer.extend(episodes)
    draw = gb.TransitionSampler(buffer, n_steps=3, gamma=0.5, seed=0).draw(32)
    for sums, i, t in zip(draw.batch.rewards, draw.runs, draw.steps, strict=True):
        logged = env.episodes[i][t : t + 3]
        np.testing.assert_allclose(sums, 0.5 ** np.arange(len(logged)) @ logged, rtol=1e-6)
    gb.save(episodes, tmp_path / "a")
    assert gb.load(tmp_path / "a") == gb.read(tmp_path / "a") == episodes


@pytest.mark.parametrize("kind", ["MOSyncVectorEnv", "MOAsyncVectorEnv"])
def test_vector_environments_are_collected_and_recorded(kind, tmp_path):
    inner = getattr(vector, kind)([make] * 3)
    env = gb.Recorder(vector.MORecordEpisodeStatistics(inner))
    with contextlib.closing(env):
        segment = gb.Collector(env, random_policy(env), seed=0).segment(20)
        logs = [[x for x in log if x] for log in inner.get_attr("episodes")]
        gb.save(env.drain(cut=True), tmp_path / "a")
    assert segment.rewards.shape == (3, 20, 2)
    assert not segment.valids.all()
    assert [rewards_of(row.to_trajectories()) for row in segment] == logs
    assert sorted(rewards_of(gb.read(tmp_path / "a"))) == sorted(x for log in logs for x in log)
    gb.save(segment, tmp_path / "b")
    assert gb.load(tmp_path / "b") == segment


def test_a_buffer_takes_a_vector_environments_steps():
    env = vector.MOSyncVectorEnv([make] * 2)
    buffer, policy = (
        gb.TrajectoryBuffer(gb.EnvSpec.from_env(env), 99, num_envs=2),
        random_policy(env),
    )
    buffer.start(env.reset(seed=0)[0])
    for _ in range(20):
        buffer.add(actions := policy(None), *env.step(actions))
    logged = [x for member in env.envs for x in member.episodes if x]
    assert sorted(rewards_of(buffer.to_trajectories())) == sorted(logged)


def test_a_linear_reward_is_a_scalar():
    def scalarized():
        return gymnasium.Wrapper(wrappers.LinearReward(make(), np.array([0.0, 2.0])))

    for env in (scalarized(), gymnasium.vector.SyncVectorEnv([scalarized] * 2)):
        episodes = gb.Collector(env, random_policy(env), seed=0).episodes(2)
        assert episodes.total_rewards.tolist() == (-2 * episodes.lengths).tolist()


def test_a_reward_wrapper_gives_a_number_unless_it_clips_or_has_a_space():
    def rewards(env):
        return gb.Collector(env, random_policy(env), seed=0).episodes(2).rewards

    assert set(rewards(gymnasium.wrappers.TransformReward(make(), lambda x: x[1]))) == {-1}
    envs = vector.MOSyncVectorEnv([make] * 2)
    assert set(rewards(gymnasium.wrappers.vector.TransformReward(envs, lambda x: x[:, 1]))) == {-1}
    assert set(rewards(gymnasium.wrappers.ClipReward(make(), -0.5, 0))[:, 1]) == {-0.5}
    assert set(rewards(wrappers.MOClipReward(make(), 1, -0.5, 0))[:, 1]) == {-0.5}
    doubled = gymnasium.wrappers.TransformReward(make(), lambda x: 2 * x)
    with pytest.raises(gb.BatchError, match="outermost wrapper a reward_space"):
        rewards(doubled)
    doubled.reward_space = doubled.unwrapped.reward_space
    assert set(rewards(doubled)[:, 1]) == {-2}


def test_any_other_wrapper_must_state_a_new_shape():
    class TimeOnly(gymnasium.Wrapper):
        def step(self, action):
            seen, rewards, *rest = super().step(action)
            return seen, rewards[1], *rest

    env = TimeOnly(make())
    with pytest.raises(gb.BatchError, match="outermost wrapper a reward_space"):
        gb.Collector(env, random_policy(env), seed=0).episodes(1)
    env.reward_space = gymnasium.spaces.Box(-1, 0, ())
    assert set(gb.Collector(env, random_policy(env), seed=0).episodes(2).rewards) == {-1}


def test_minari_loads_ours_and_we_read_what_it_records(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(log := make())
    gb.write(
        gb.Collector(env, random_policy(env), seed=0).episodes(3),
        tmp_path / "a-v0",
        format="minari",
    )
    assert [x.rewards.tolist() for x in minari.load_dataset("a-v0")] == log.episodes[:3]
    env.create_dataset("b-v0", algorithm_name="random", description="Treasures.")
    assert rewards_of(gb.read(tmp_path / "b-v0")) == [x for x in log.episodes if x]


def test_torchrls_own_rollout_is_read():
    envs = pytest.importorskip("torchrl.envs")
    from garage_batches.torch import from_tensordict, to_tensordict

    rollout = envs.MOGymWrapper(log := make()).rollout(6)
    batch = from_tensordict(rollout, gb.EnvSpec.from_env(log))
    assert rewards_of(batch) == log.episodes[-1:]
    assert to_tensordict(batch)["next", "reward"].equal(rollout["next", "reward"])


def test_the_command_collects_them(run):
    assert run(f"collect mo_gymnasium:{TREASURE} --out a --episodes 3")[0] == 0
    facts = json.loads(run("info a --json")[1])
    assert facts["return"][1]["mean"] == -facts["length"]["mean"]  # each step costs 1
