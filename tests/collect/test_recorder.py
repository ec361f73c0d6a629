import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from tests.builders import FIRST, MID, TERMINAL
from tests.collect.envs import DISABLED, MODES, Counter, counters, lists, seen, vector


def test_it_is_a_wrapper_of_the_right_kind():
    single, many = gb.Recorder(Counter()), gb.Recorder(counters([2], [2]))
    assert isinstance(single, gym.Wrapper) and isinstance(single, gb.Recorder)
    assert isinstance(many, gym.vector.VectorWrapper) and isinstance(many, gb.Recorder)
    assert many.num_envs == 2
    assert single.drain() == single.drain(cut=True)
    assert len(single.drain().evolve()) == len(many.drain(cut=True)) == 0


def test_an_early_reset_leaves_a_cut_run():
    env = gb.Recorder(Counter([5, 5, 1]))
    env.reset()
    env.step(0)
    env.step(gb.PolicyStep(1, {"value": 0.5}))
    env.reset()
    env.reset()
    assert env.step(0) == (21, 1, True, False, {})
    batch = env.drain().evolve()
    assert seen(batch) == [[0, 1, 2], [20, 21]]
    assert batch.step_types.tolist() == [FIRST, MID, TERMINAL]
    assert lists(batch.agent_infos) == {"value": [0, 0.5, 0], "_value": [False, True, False]}
    assert len(env.drain(cut=True)) == 0


def test_an_open_run_waits_unless_it_is_cut():
    env = gb.Recorder(Counter([3], start=5, reset_info=lambda count: {"start": count}))
    env.reset()
    env.step(0)
    assert len(env.drain()) == 0
    env.step(0)
    head = env.drain(cut=True)
    env.step(0)
    tail = env.drain()
    assert (seen(head), seen(tail)) == ([[5, 6, 7]], [[7, 8]])
    assert (head.from_reset.tolist(), tail.from_reset.tolist()) == ([True], [False])
    assert (
        lists(head.episode_infos_by_episode)
        == lists(tail.episode_infos_by_episode)
        == {"start": [5]}
    )


class Diary(Counter):
    """Keeps its own account of its runs."""

    def __init__(self, *arguments):
        super().__init__(*arguments, lambda count: {"at": count}, lambda count: {"start": count})
        self.runs = []

    def reset(self, **options):
        outcome = super().reset(**options)
        self.runs.append([self.count])
        return outcome

    def step(self, action):
        self.runs[-1].append(self.count + 1)
        return super().step(action)


@pytest.mark.parametrize("mode", MODES)
@given(moves=st.lists(st.sampled_from(["step"] * 6 + ["reset", 0, 1, "drain", "cut"]), min_size=8))
def test_any_mix_of_steps_resets_and_drains_keeps_every_step_once(mode, moves):
    makers = [functools.partial(Diary, [1, 3, -2], 0), functools.partial(Diary, [4], 5000)]
    env = gb.Recorder(vector(makers, mode))
    env.reset()
    batches = []
    for move in [*moves, "cut"]:
        if move == "step":
            _, _, terminated, truncated, _ = env.step([0, 1])
            if mode is DISABLED and (terminated | truncated).any():
                env.reset(options={"reset_mask": terminated | truncated})
        elif move in ("drain", "cut"):
            batches.append(env.drain(cut=move == "cut").evolve())
        else:
            env.reset(options=None if move == "reset" else {"reset_mask": np.arange(2) == move})
    runs = {}
    for run in (run for batch in batches for run in batch):
        (counts,), start = seen(run), run.episode_infos_by_episode["start"][0]
        assert run.env_infos["at"].tolist() == counts[1:]
        assert run.from_reset[0] == (start not in runs) == (counts[0] == start)
        runs.setdefault(start, [start]).extend(counts[1:])
    expected = [run for diary in env.unwrapped.envs for run in diary.runs if len(run) > 1]
    assert sorted(runs.values()) == expected


def test_a_bad_action_is_refused_and_the_run_goes_on():
    env = gb.Recorder(Counter([1]))
    env.reset()
    with pytest.raises(gb.BatchError, match="At step 0 of environment 0: actions has 5"):
        env.step(5)
    env.step(1)
    with pytest.raises(gb.BatchError, match="must be reset"):
        env.step(1)
    assert seen(env.drain()) == [[0, 1]]


def test_no_run_goes_on_across_a_call_that_failed():
    env = gb.Recorder(Counter([5], step_info=lambda count: {"x": 1 / (count - 2)}))
    env.reset()
    env.step(0)
    with pytest.raises(ZeroDivisionError):
        env.step(0)
    with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
        env.step(0)
    env.reset()
    env.step(0)
    assert seen(env.drain(cut=True)) == [[0, 1], [10, 11]]


def test_a_mask_that_the_environment_may_ignore_is_refused():
    env = gb.Recorder(gym.make_vec("CartPole-v1", 2))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="may ignore reset_mask"):
        env.reset(options={"reset_mask": np.array([True, False])})


def test_a_pickled_recorder_goes_on_by_itself():
    env = gb.Recorder(gym.make("CartPole-v1"))
    env.reset(seed=0)
    env.step(0)
    twin = pickle.loads(pickle.dumps(env))
    env.step(1)
    twin.step(1)
    batch = twin.drain(cut=True)
    assert batch.actions.tolist() == [0, 1]
    assert batch == env.drain(cut=True)


class Counting(gb.Recorder):
    def __init__(self, name, num_envs=None):
        super().__init__(gym.make_vec(name, num_envs) if num_envs else gym.make(name))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


@pytest.mark.parametrize(("num_envs", "kind"), [(None, gym.Wrapper), (2, gym.vector.VectorWrapper)])
def test_a_subclass_is_a_wrapper_too_and_pickles(num_envs, kind):
    env = Counting("CartPole-v1", num_envs)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    twin = pickle.loads(pickle.dumps(env))
    assert isinstance(twin, kind) and isinstance(twin, Counting)
    assert (twin.steps, twin.drain(cut=True).num_steps) == (1, num_envs or 1)
    twin.close()


def test_gymnasium_makes_the_wrappers_again_from_their_spec_in_json():
    recorder = gb.Recorder(gym.make("CartPole-v1"), reward_dtype=np.float64)
    env = gb.FrameStack(3, "repeat", axis=np.int64(0)).wrap(recorder)
    again = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert np.array_equal(again.reset(seed=0)[0], env.reset(seed=0)[0])
    again.step(0)
    assert again.env.drain(cut=True).rewards.dtype == np.float64


def test_gymnasium_makes_a_recorder_again_with_its_own_env_spec():
    env = gym.make("CartPole-v1")
    strict = gb.EnvSpec(env.observation_space, env.action_space, strict_bounds=True)
    assert gym.make(gb.Recorder(env, env_spec=strict).spec).drain().env_spec == strict


def test_a_long_run_stays_whole_while_others_are_drained_at_every_step():
    env = gb.Recorder(counters([1, 7], [150], step_info=lambda count: {"at": count}))
    env.reset()
    runs = []
    for _ in range(150):
        env.step([0, 0])
        runs += env.drain()
    assert seen(runs[-1]) == [list(range(100, 251))]
    assert runs[-1].env_infos["at"].tolist() == list(range(101, 251))
    assert [run.num_steps for run in runs[:-1]] == [1, 7] * 15
