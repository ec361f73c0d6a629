"""`JointEnv` and `by_agent`, against plain logs of the same play."""

import importlib
import pickle
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import garage_batches as gb
from garage_batches.pettingzoo import JointEnv, by_agent
from tests.agents.plain import (
    Logged,
    Relay,
    assert_logged,
    collector,
    generated,
    world_comm,
    zombies,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(pkg_resources|registry):DeprecationWarning")

each_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


def relay(episodes=1):
    return collector(JointEnv(Relay())).episodes(episodes)


def test_joint_steps_say_who_took_part():
    batch = relay()
    infos = batch.env_infos
    assert batch.env_spec.reward_shape == (4,)
    assert batch.rewards[1:4].tolist() == [[101, 201, 0, 0], [0, 202, 302, 0], [103, 0, 303, 0]]
    assert np.array_equal(infos["alive"], batch.rewards > 0)
    assert np.argwhere(infos["joined"]).tolist() == [[0, 0], [0, 1], [2, 2], [3, 0]]
    assert np.argwhere(infos["terminated"]).tolist() == [[1, 0], [5, 2]]
    assert np.argwhere(infos["truncated"]).tolist() == [[2, 1], [4, 0]]
    assert infos["state"][:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert infos["next_state"][:, 0].tolist() == [1, 2, 3, 4, 5, 6]
    assert batch.observations["amy"][:, 0].tolist() == [200, 201, 202, 203, 1, 1]
    assert batch.terminals.tolist() == [False] * 5 + [True]
    mixed = Relay({"a": [(0, 1, "terminated")], "b": [(0, 1, "timeout")]})
    batch = collector(JointEnv(mixed, state=False)).episodes(1)
    assert batch.timeouts.tolist() == [False, True] and "state" not in batch.env_infos


def test_a_life_has_its_own_steps_and_infos():
    batch = relay(2).with_episode_infos(score=[7, 8])
    values = {name: np.arange(12) + 20 * i for i, name in enumerate(("amy", "zed"))}
    agents = by_agent(batch.with_agent_infos(value=values, late={"x": np.ones(12)}, n=np.ones(12)))
    zed = agents["zed"]
    assert zed.observations[:4, 0].tolist() == [100, 101, 103, 104]
    assert zed.last_observations[:2, 0].tolist() == [102, 105]
    assert zed.step_types[:4].tolist() == [0, 2, 0, 3]
    assert set(zed.env_infos) == {"clock", "state", "next_state"}
    assert zed.env_infos["clock"][:4].tolist() == [101, 102, 104, 105]
    assert zed.agent_infos["value"][:4].tolist() == [20, 21, 23, 24]
    assert set(zed.agent_infos) == {"value", "n"} and set(agents["late"].agent_infos) == {"x", "n"}
    assert {key: x.tolist() for key, x in zed.episode_infos_by_episode.items()} == {
        "score": [7, 7, 8, 8],
        "joint_run": [0, 0, 1, 1],
        "joint_step": [0, 3, 0, 3],
    }
    assert len(agents["never"]) == 0
    assert all(x.evolve() == x for x in agents.values())  # which checks them in full


@pytest.mark.filterwarnings("ignore::garage_batches.BoundsWarning")
@pytest.mark.parametrize("make", [Relay, world_comm, generated, zombies])
def test_runs_are_collected_replayed_saved_and_read_back(make, tmp_path):
    env = Logged(make())
    batch = collector(JointEnv(env)).episodes(1 if make is zombies else 2)
    if make is not world_comm:
        assert batch.env_infos["terminated"][~batch.terminals & ~batch.timeouts].any()
    if make in (Relay, generated):
        assert batch.env_infos["joined"][batch.step_types != gb.StepType.FIRST].any()
    buffer = gb.TrajectoryBuffer(batch.env_spec, 512)
    buffer.extend(batch)
    gb.save(batch, tmp_path / "set")
    copies = gb.Dataset(tmp_path / "set"), gb.read(tmp_path / "set"), buffer
    for source in (batch, pickle.loads(pickle.dumps(batch)), *copies):
        assert_logged(by_agent(source), env)
    drawn = gb.TransitionSampler(buffer, n_steps=2, gamma=0.5)[0]
    np.testing.assert_allclose(drawn.rewards[0], batch.rewards[0] + batch.rewards[1] / 2, 1e-6)


@each_mode
@pytest.mark.parametrize("make", [Relay, world_comm])
def test_a_vector_of_copies_gives_each_ones_lives(make, mode):
    envs = [Logged(make()) for _ in range(2)]
    if make is Relay:
        envs[1].plan["late"] = [(1, 2, "timeout"), (4, 7, "timeout")]
    assert_logged(by_agent(collector(JointEnv(envs, autoreset_mode=mode)).segment(17)), *envs)


@each_mode
def test_a_buffer_that_is_fed_online_gives_the_same_lives(mode):
    logs = [Logged(Relay()), Logged(Relay())]
    env = JointEnv(logs, autoreset_mode=mode)
    buffer = gb.TrajectoryBuffer(gb.EnvSpec.from_env(env), 64, num_envs=2, autoreset_mode=mode)
    buffer.start(*env.reset())
    for _ in range(6 if mode is AutoresetMode.DISABLED else 15):
        buffer.add(action := env.action_space.sample(), *env.step(action))
    assert_logged(by_agent(buffer), *logs)


def test_a_life_is_cut_or_ended_with_its_joint_run():
    agents = by_agent(gb.crop(relay(), starts=1, stops=4))
    assert agents["zed"].from_reset.tolist() == [False, True]
    assert agents["zed"].step_types.tolist() == [gb.StepType.TERMINAL, gb.StepType.FIRST]
    assert agents["late"].last_observations.tolist() == [[304]]
    assert by_agent(gb.crop(relay(), starts=2))["late"].from_reset.tolist() == [True]
    limited = collector(gym.wrappers.TimeLimit(JointEnv(Relay()), 4)).episodes(2)
    assert by_agent(limited)["late"].timeouts.tolist() == [False, True] * 2


@pytest.mark.parametrize("name", ["minari", "parquet"])
def test_other_formats_keep_each_reward_with_its_agent(name, tmp_path):
    pytest.importorskip("pyarrow" if name == "parquet" else "h5py")
    env = Logged(Relay())
    gb.write(collector(JointEnv(env)).episodes(2), tmp_path / "set", format=name)
    assert_logged(by_agent(gb.read(tmp_path / "set", format=name)), env)


def test_the_order_of_the_spec_does_not_matter():
    batch = relay()
    by_name = [dict(x) for x in (batch.env_spec.observation_space, batch.env_spec.action_space)]
    spec = gb.EnvSpec(*(spaces.Dict(sorted(x.items())) for x in by_name), reward_shape=(4,))
    assert by_agent(batch.evolve(env_spec=spec)) == by_agent(batch)


def test_a_vector_of_copies_can_be_pickled():
    env = pickle.loads(pickle.dumps(JointEnv([Relay(), Relay()])))
    assert collector(env).episodes(2).rewards[[0, 6], 0].tolist() == [100, 100]


def test_agents_may_be_numbers():
    env = Logged(Relay({1: [(0, 1, "timeout")], 0: [(1, 2, "terminated")]}))
    assert_logged(by_agent(collector(JointEnv(env)).episodes(1)), env)


def test_tensors_give_the_same_lives(device):
    batch = relay(2)
    assert by_agent(batch.to(device)) == {k: x.to(device) for k, x in by_agent(batch).items()}
    frames = gb.FrameStack(3, "repeat")
    assert frames.apply(batch.to(device)) == frames.apply(batch).to(device)


def test_what_is_unknown_stays_unknown(tmp_path):
    gb.save(relay(), tmp_path / "set")
    cut = gb.crop(gb.Dataset(tmp_path / "set"), stops=3)
    agents = by_agent(cut.with_episode_infos(last_observation_missing=[True]))
    assert agents["late"].unknown == agents["amy"].unknown == {"final_observations"}
    assert not agents["zed"].unknown


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("frames", [gb.FrameStack(3), gb.FrameStack(3, "repeat", axis=0)])
def test_stacks_made_online_are_those_of_each_life(frames, mode):
    def make():
        other = Relay()
        other.plan["late"] = [(1, 2, "timeout"), (4, 7, "timeout")]
        return JointEnv([Relay(), other], autoreset_mode=mode) if mode else JointEnv(Relay())

    joint, online = (collector(x).episodes(4) for x in (make(), frames.wrap(make())))
    assert frames.apply(joint) == online
    buffer = gb.TrajectoryBuffer(joint.env_spec, 64)
    buffer.extend(joint)
    for source in (joint, buffer):
        assert gb.TransitionSampler(source, frames=frames)[:] == gb.TransitionSampler(online)[:]
    plain, stacked = by_agent(joint), by_agent(online)
    assert stacked == {name: frames.apply(runs) for name, runs in plain.items()}
    padded = [[0], [0], [302]] if frames.padding == "zero" else [302] * 3
    assert stacked["late"].observations[0].tolist() == padded


@pytest.mark.parametrize("frames", [gb.FrameStack(3), gb.FrameStack(3, "repeat")])
def test_a_stack_restarts_where_an_agent_joins_in_a_final_observation(frames):
    joint, online = (
        collector(wrap(gym.wrappers.TimeLimit(JointEnv(Relay()), 3))).episodes(1)
        for wrap in (gym.Wrapper, frames.wrap)
    )
    padding = 0 if frames.padding == "zero" else 103
    assert online.last_observations["zed"].ravel().tolist() == [padding, padding, 103]
    assert frames.apply(joint) == online


@pytest.mark.parametrize("as_list", [False, True])
def test_stacks_restart_in_another_librarys_vector_environment(as_list):
    vector = pytest.importorskip("mo_gymnasium.wrappers.vector")
    env = vector.MOSyncVectorEnv([lambda: JointEnv(Relay())] * 2)
    env = gb.FrameStack(3, "repeat").wrap(
        gym.wrappers.vector.DictInfoToList(env) if as_list else env
    )
    agents = by_agent(collector(env).episodes(2))
    assert agents["late"].observations[[0, 4]].reshape(2, 3).tolist() == [[302] * 3] * 2


class Altered(Relay):
    def __init__(self, alter):
        super().__init__()
        self.alter = alter

    def step(self, actions):
        outcome = super().step(actions)
        self.alter(self, *outcome[:4])
        return outcome


def test_a_terminal_observation_may_be_missing():
    env = Altered(lambda env, seen, *_: env.time == 2 and seen.pop("zed"))
    zed = by_agent(collector(JointEnv(env)).episodes(1))["zed"]
    assert zed.episode_infos_by_episode["last_observation_missing"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda env, seen, *_: env.time == 3 and seen.pop("amy"), "gave 'amy' no observation"),
        (lambda env, *_: env.agents.remove("amy"), "'amy' has left env.agents, but was neither"),
        (lambda env, *flags: flags[2].update(amy=True), "'amy' has ended, but is still in"),
        (lambda env, *_: env.agents.append("bob"), "'bob' is not among possible_agents"),
    ],
)
def test_an_environment_that_breaks_the_protocol_is_refused(alter, message):
    with pytest.raises(gb.BatchError, match=message):
        collector(JointEnv(Altered(alter))).episodes(1)


def test_a_turn_based_environment_is_refused_with_what_to_do():
    pytest.importorskip("pygame")
    game = pytest.importorskip("pettingzoo.classic.tictactoe_v3")
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    for env in (game.env(), [game.env()], turn_based_aec_to_parallel(game.env())):
        with pytest.raises(TypeError, match=r"turn-based.*parallel_env\(\).*TrajectoryBuffer"):
            JointEnv(env)


def test_other_mistakes_are_refused():
    with pytest.raises(TypeError, match="needs a PettingZoo environment"):
        JointEnv(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="its own call"):
        JointEnv([Relay()] * 2)
    with pytest.raises(ValueError, match="in one order"):
        JointEnv([Relay(), Relay(dict(reversed(Relay().plan.items())))])
    env = JointEnv(Relay())
    with pytest.raises(gym.error.ResetNeeded):
        env.step({})
    env.reset()
    with pytest.raises(gb.BatchError, match="actions lacks 'amy'"):
        env.step({"zed": 0})
    with pytest.raises(gb.BatchError, match="env_infos lacks 'alive'"):
        by_agent(relay().evolve(env_infos={}))
    with pytest.raises(TypeError, match="no order"):
        by_agent(relay().to_time_steps())


@pytest.mark.slow
def test_the_mappo_example_beats_random_play(monkeypatch, capsys, torch):
    pytest.importorskip("mpe2")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    importlib.import_module("mappo").main(updates=20)
    returns = re.findall(r"mean return (-[\d.]+)", capsys.readouterr().out)
    assert float(returns[-1]) > 0.6 * float(returns[0])
