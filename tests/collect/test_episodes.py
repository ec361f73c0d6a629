import functools
import itertools
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, assert_frozen
from tests.collect import envs
from tests.collect.envs import MODES, Counter, Sampled, constant, counters, lists, seen, vector

GAMES = {
    "CartPole": (functools.partial(gym.make, "CartPole-v1"), 1),
    "Pendulum": (functools.partial(gym.make, "Pendulum-v1", max_episode_steps=7), np.float32([1])),
    "FrozenLake": (functools.partial(gym.make, "FrozenLake-v1"), 2),
    "Blackjack": (functools.partial(gym.make, "Blackjack-v1"), 1),
    "image": (functools.partial(Sampled, envs.IMAGE), 1),
    "nested": (functools.partial(Sampled, envs.NESTED), 1),
}


def collect(env, n, action=0, **options):
    return gb.Collector(env, constant(env, action), **options).episodes(n)


def test_one_step_keeps_both_observations_through_saving(tmp_path):
    gb.save(collect(Counter([1], start=10), 1), tmp_path / "one")
    batch = gb.load(tmp_path / "one")
    assert seen(batch) == [[10, 11]]
    assert (batch.rewards.tolist(), batch.step_types.tolist()) == ([1], [TERMINAL])


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_is_never_a_step(mode):
    batch = collect(counters([2, -3], mode=mode), 2)
    assert seen(batch) == [[0, 1, 2], [10, 11, 12, 13]]
    assert batch.step_types.tolist() == [FIRST, TERMINAL, FIRST, MID, TIMEOUT]
    assert batch.total_rewards.tolist() == [2, 3]


@pytest.mark.parametrize("mode", MODES)
def test_shares_are_fixed_beforehand(mode):
    assert collect(counters([1], [10], mode=mode), 4).lengths.tolist() == [1, 1, 10, 10]
    assert collect(counters([5], [1], [2], mode=mode), 4).lengths.tolist() == [5, 5, 1, 2]
    assert collect(counters([5], [1], [2], mode=mode), 1).lengths.tolist() == [5]


@pytest.mark.parametrize("game", GAMES)
def test_a_single_environment_gives_what_a_plain_loop_gives(game):
    make, action = GAMES[game]
    batch = collect(make(), 4, action, seed=3)
    assert envs.without_infos(batch) == envs.played(make(), action, 3, 4)
    assert_frozen(batch)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("game", "asynchronous"),
    [
        *((game, False) for game in GAMES),
        *(pytest.param(x, True, marks=[pytest.mark.slow] * (x != "FrozenLake")) for x in GAMES),
    ],
)
def test_vector_environments_give_what_single_ones_give(game, mode, asynchronous):
    make, action = GAMES[game]
    env = vector([make] * 2, mode, asynchronous)
    batch = collect(env, 9, action, seed=[5, 6])
    env.close()
    singles = [collect(make(), share, action, seed=5 + i) for i, share in enumerate([5, 4])]
    expected = gb.EpisodeBatch.concatenate(*singles, fill_missing=True)
    if game == "FrozenLake":  # gymnasium rounds "prob" whenever a reset's integer comes first
        batch, expected = envs.without_infos(batch), envs.without_infos(expected)
    assert batch == expected


def test_a_native_vector_environment():
    batch = collect(gym.make_vec("CartPole-v1", 5), 12, seed=0).evolve()
    assert len(batch) == 12
    assert (batch.rewards == 1).all()  # a call that only resets pays 0
    assert (np.abs(batch.observations[batch.step_types == FIRST]) <= 0.05).all()
    assert (np.abs(batch.last_observations[:, 2]) > 0.2).all()
    assert batch.env_spec.max_episode_length == 500


@pytest.mark.parametrize("mode", MODES)
def test_long_episodes_are_whole(mode):
    info = {"step_info": lambda count: {"late": count} if count > 1100 else {}}
    batch = collect(counters([512, 1], [-1300], mode=mode, **info), 3).evolve()
    assert seen(batch) == [list(range(513)), [10, 11], list(range(100, 1401))]
    assert batch.step_types.tolist() == [0, *[1] * 510, 2, 2, 0, *[1] * 1298, 3]
    assert batch.env_infos["late"][batch.env_infos["_late"]].tolist() == list(range(1101, 1401))


def test_the_seed_is_used_once_and_the_stream_does_not_end():
    env = gym.make("CartPole-v1")
    stream = gb.Collector(env, constant(env), seed=1).stream(2)
    batches = list(itertools.islice(stream, 3))
    assert gb.EpisodeBatch.concatenate(*batches) == envs.played(env, 0, 1, 6)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_straight_after_an_end_leaves_no_false_step(shared_memory):
    env = vector([Counter], asynchronous=True, shared_memory=shared_memory)
    collector = gb.Collector(env, constant(env))
    batches = [collector.episodes(1) for _ in range(3)]
    env.close()
    for batch in batches:
        assert np.diff(seen(batch)).tolist() == [[1, 1]]


@pytest.mark.parametrize("mode", MODES)
def test_a_recurrent_policy_is_told_of_each_reset(mode):
    class Clock:
        steps = np.full(2, 99)

        def reset(self, mask):
            self.steps = np.where(mask, 0, self.steps)

        def __call__(self, observations):
            self.steps = self.steps + 1
            return gb.PolicyStep([0, 0], {"step": self.steps})

    batch = gb.Collector(counters([2], [3], mode=mode), Clock()).episodes(4)
    assert lists(batch.agent_infos) == {"step": [1, 2, 1, 2, 1, 2, 3, 1, 2, 3]}


@pytest.mark.parametrize("single", [True, False])
def test_a_policy_may_return_tensors(torch, device, single):
    weight = torch.tensor(2.0, requires_grad=True, device=device)

    def policy(observations):
        x = torch.tensor(observations, device=device)
        return gb.PolicyStep((x % 2).long(), {"value": weight * x})

    batch = gb.Collector(Counter([3]) if single else counters([3]), policy).episodes(1)
    assert batch.actions.tolist() == [0, 1, 0]
    assert lists(batch.agent_infos) == {"value": [0, 2, 4]}


def test_an_environment_of_tensors_is_given_tensors(torch):
    class Tensors(Counter):
        def observe(self):
            return torch.tensor(float(self.count))

        def step(self, action):
            assert isinstance(action, torch.Tensor)
            return super().step(action)

    assert seen(gb.Collector(Tensors(), lambda x: x.long() % 2).episodes(1)) == [[0, 1, 2]]


def test_nested_and_text_actions_reach_the_environment_as_it_takes_them():
    class Echo(Counter):
        action_space = observation_space = spaces.Dict(say=spaces.Text(5), to=spaces.Discrete(3))

        def reset(self, **options):
            super().reset(**options)
            return {"say": "hi", "to": 0}, {}

        def step(self, action):
            assert type(action) is dict and self.action_space.contains(action)
            return action, *super().step(action)[1:]

    batch = gb.Collector(Echo(), lambda x: {"say": x["say"] + "o", "to": x["to"] + 1}).episodes(1)
    assert lists(batch.evolve().actions) == {"say": ["hio", "hioo"], "to": [1, 2]}
    assert batch.last_observations["say"].tolist() == ["hioo"]


def test_values_are_stored_in_their_spaces_dtypes():
    env = Counter()
    env.action_space = spaces.Box(0, np.inf, (), np.float64)
    env.observe = lambda: env.count
    batch = collect(env, 1, 16777217)
    assert batch.actions.tolist() == [16777217] * 2
    assert [x.dtype for x in (batch.observations, batch.actions, batch.rewards)] == [
        "f4",
        "f8",
        "f4",
    ]
    assert collect(env, 1, reward_dtype=np.float64).rewards.dtype == np.float64


def test_progress_is_shown_only_on_request(capsys):
    pytest.importorskip("tqdm")
    collect(Counter(), 3)
    assert capsys.readouterr() == ("", "")
    collector = gb.Collector(Counter(), lambda _: 0, progress=True)
    collector.episodes(3)
    assert "3/3" in capsys.readouterr().err
    collector.segment(7)
    assert "7/7" in capsys.readouterr().err


def test_progress_without_tqdm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="'progress' extra"):
        gb.Collector(Counter(), lambda _: 0, progress=True)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 2)])
@pytest.mark.parametrize("length", [511, 512, 513])
def test_rows_of_any_shape_around_the_end_of_the_internal_storage(shape, length):
    env = Counter([length])
    env.observation_space = spaces.Box(0, 600, shape)
    env.observe = lambda: np.full(shape, env.count)
    assert seen(collect(env, 1)) == [[np.full(shape, t).tolist() for t in range(length + 1)]]
