import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.collect import simulators as sim
from tests.collect.envs import (
    DISABLED,
    MODES,
    NEXT,
    SAME,
    Counter,
    constant,
    counters,
    seen,
    vector,
)
from tests.collect.simulators import record_of, true_record

WRAPPERS = [lambda env: env, gb.Recorder, gb.FrameStack(2).wrap]
TRUTHFUL = [sim.ManiSkill, sim.Gymnasium029, sim.IsaacLabWithFinals, sim.EnvPool]
ENVIRONMENTS = {
    **{mode.name: functools.partial(sim.gymnasiums, mode) for mode in MODES},
    **{cls.__name__: cls for cls in TRUTHFUL},
    **{f"declared {cls.__name__}": functools.partial(cls, True) for cls in TRUTHFUL},
}
each_environment = pytest.mark.parametrize("make", ENVIRONMENTS.values(), ids=ENVIRONMENTS)


def built(env, mode=None, length=17, older_style=False):
    builder = gb.SegmentBuilder(SCALAR_SPEC, env.num_envs, length, autoreset_mode=mode)
    builder.start(env.reset()[0])
    actions = np.zeros(env.num_envs, int)
    for _ in range(length):
        observations, rewards, terminated, truncated, infos = env.step(actions)
        ended = terminated | truncated
        flags = (ended, None) if older_style else (terminated, truncated)
        builder.add(actions, observations, rewards, *flags, infos)
        if mode is DISABLED and ended.any():
            builder.start(env.reset(options={"reset_mask": ended})[0], mask=ended)
    return builder.build()


@each_environment
def test_a_segment_is_the_true_record(make):
    env = make()
    assert record_of(gb.Collector(env, constant(env)).segment(17)) == true_record(env)


@each_environment
def test_episodes_and_a_recording_of_them_are_the_true_record(make):
    env = gb.Recorder(make())
    assert seen(gb.Collector(env, constant(env)).episodes(4)) == [
        [1, 2, 3, 4],
        [11, 12, 13],
        [1001, 1002, 1003, 1004, 1005],
        [2001, 2002, 2003, 2004, 2005, 2006],
    ]
    assert record_of(env.drain(cut=True)) == true_record(env)


@each_environment
def test_frame_stacks_end_in_the_true_final_observation(make):
    env = gb.FrameStack(2, "repeat").wrap(make())
    assert seen(gb.Collector(env, constant(env)).episodes(4))[:2] == [
        [[1, 1], [1, 2], [2, 3], [3, 4]],
        [[11, 11], [11, 12], [12, 13]],
    ]


@each_environment
def test_a_builder_needs_to_be_told_only_of_disabled_resets(make):
    for told in (False, True):
        env = make()
        mode = env.autoreset_mode if hasattr(env, "autoreset_mode") else env.mode
        assert record_of(built(env, mode if told or mode is DISABLED else None)) == true_record(env)


@pytest.mark.parametrize("mode", [None, NEXT, SAME])
def test_the_older_style_is_the_true_record_in_any_mode(mode):
    env = sim.StableBaselines()
    assert record_of(built(env, mode, older_style=True)) == true_record(env)


@pytest.mark.parametrize("mode", [None, SAME])
def test_a_list_of_infos_beside_both_flags_has_the_final_observations(mode):
    env = sim.StableBaselines()
    assert record_of(built(env, mode).evolve(env_infos={})) == true_record(env)


@each_environment
def test_masks_clear_a_running_sum_at_each_episode(make):
    env = make()
    segment = gb.Collector(env, constant(env)).segment(7)[0]
    total, totals = 0, []
    for t in range(7):
        total += segment.observations[0, t]
        totals += [total] if segment.valids[0, t] else []
        total *= segment.masks[0, t]
    assert totals[:5] == [1, 3, 6, 11, 23]


@pytest.mark.parametrize("mode", [NEXT, DISABLED])
@pytest.mark.parametrize("cls", [sim.ManiSkill, sim.Gymnasium029, sim.StableBaselines])
def test_a_final_observation_that_differs_is_refused_in_other_modes(cls, mode):
    with pytest.raises(gb.BatchError, match=r"step 2, environment 0 reports '.*SAME_STEP"):
        built(cls(), mode)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("lengths", "found"),
    [([3], "step 3, environment 0 pays"), ([2, -1], "step 2, environment 0 ends")],
)
def test_with_no_mode_a_reset_that_pays_or_ends_is_refused(wrap, lengths, found):
    with pytest.raises(gb.BatchError, match=f"{found}.*autoreset_mode"):
        built(sim.IsaacLab(lengths=[lengths]))
    env = wrap(sim.IsaacLab(lengths=[lengths]))
    with pytest.raises(gb.BatchError, match=f"{found}.*autoreset_mode"):
        gb.Collector(env, constant(env)).episodes(3)


def test_a_buffer_that_refuses_a_call_for_want_of_a_mode_keeps_the_steps_before():
    env, buffer = sim.IsaacLab(lengths=[[3]]), gb.TrajectoryBuffer(SCALAR_SPEC, 99, num_envs=1)
    buffer.start(env.reset()[0])
    with pytest.raises(gb.BatchError, match=r"pays.*TrajectoryBuffer"):
        for _ in range(4):
            buffer.add([0], *env.step([0]))
    assert buffer.to_trajectories().rewards.tolist() == [2, 3, 4]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_with_no_mode_the_first_end_among_tensors_is_refused(torch, wrap):
    class Tensors(sim.IsaacLab):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return torch.tensor(observations), 0 * rewards, *rest

    with pytest.raises(gb.BatchError, match=r"step 2, environment 0 ends with no.*autoreset_mode"):
        built(Tensors())
    env = wrap(Tensors())
    collector = gb.Collector(env, constant(env))
    assert collector.segment(2).valids.all()
    with pytest.raises(gb.BatchError, match=r"step 2, environment 0 ends with no.*autoreset_mode"):
        collector.segment(1)


def test_done_at_the_time_limit_must_say_whether_it_timed_out():
    spec = gb.EnvSpec(SCALAR_SPEC.observation_space, SCALAR_SPEC.action_space, 2)
    builder, final = gb.SegmentBuilder(spec, 1, 5), {"terminal_observation": 9}
    builder.start([0])
    builder.add([0], [10], [1], [True], None, [final])
    builder.add([0], [11], [1], [False], None, [{}])
    with pytest.raises(gb.BatchError, match=r"step 2, environment 0 is done at max_episode_length"):
        builder.add([0], [20], [1], [True], None, [final])
    builder.add([0], [20], [1], [True], None, [final | {"TimeLimit.truncated": False}])
    builder.add([0], [30], [1], [True], None, [final])
    assert builder.build().terminals.tolist() == [[True, False, True, True]]


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("key", ["final_observation", "terminal_observation"])
def test_a_report_of_the_returned_observation_is_an_ordinary_info(mode, key):
    def make():
        return Counter([2], step_info=lambda count: {key: count} if count % 10 == 2 else {})

    for wrap in (lambda env: env, gb.FrameStack(1).wrap):
        env = wrap(vector([make] * 2, mode) if mode else make())
        episodes = gb.Collector(env, constant(env)).episodes(1)
        assert np.ravel(seen(episodes)).tolist() == [0, 1, 2]
        assert episodes.env_infos[key].ravel().tolist() == [0, 2]


def test_gymnasiums_marks_inside_a_reported_dict_observation_are_no_part_of_it():
    def make():
        env = Counter([1], step_info=lambda count: {"final_observation": {"x": count}})
        env.observation_space = spaces.Dict(x=spaces.Discrete(99))
        env.observe = lambda: {"x": env.count}
        return env

    env = vector([make] * 2)
    episodes = gb.Collector(env, constant(env)).episodes(2)
    assert episodes.env_infos["final_observation"]["x"].tolist() == [1, 1]


def test_a_mode_that_shows_itself_late_is_refused():
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 3)
    builder.start([0])
    builder.add([0], [0], [1], [True], [False], {"final_obs": np.zeros(1)})
    builder.add([0], [1], [0], [False], [False])
    with pytest.raises(gb.BatchError, match="earlier steps were mistaken for resets"):
        builder.add([0], [0], [1], [True], [False], {"final_obs": np.array([2])})
    assert len(builder) == 2


def test_an_autoreset_wrapper_around_a_single_environment():
    def make():
        return gym.wrappers.Autoreset(Counter([2], reset_info=lambda count: {"start": count}))

    raw = gb.Recorder(make())
    env = gb.Recorder(gb.FrameStack(2).wrap(raw))
    env.reset()
    for _ in range(5):
        env.step(0)
    runs = raw.drain()
    assert seen(runs) == [[0, 1, 2], [10, 11, 12]]
    assert runs.episode_infos_by_episode["start"].tolist() == [0, 10]
    assert env.drain() == gb.FrameStack(2).apply(runs)
    assert gb.Collector(make(), lambda _: 0).segment(5).valids.all()


def test_a_single_environment_that_resets_within_the_call():
    class Resetting(gym.Wrapper):
        def step(self, action):
            observation, *outcome, info = self.env.step(action)
            if outcome[1]:
                final, (observation, info) = observation, self.env.reset()
                info = {**info, "final_observation": final}
            return observation, *outcome, info

    env = gb.Recorder(Resetting(Counter([2], reset_info=lambda count: {"start": count})))
    env.reset()
    for _ in range(4):
        env.step(0)
    assert seen(env.drain()) == [[0, 1, 2], [10, 11, 12]]
    episodes = gb.Collector(env, lambda _: 0).episodes(2)
    assert seen(episodes) == [[30, 31, 32], [50, 51, 52]]
    assert episodes.episode_infos_by_episode["start"].tolist() == [30, 50]


@pytest.mark.parametrize("key", ["episode", "statistics"])
def test_statistics_of_a_vector_wrapper_belong_to_the_episode_that_ended(key):
    if gym.__version__.startswith("1.1."):
        pytest.skip("this gymnasium miscounts under SAME_STEP")
    inner = counters([3, 6, 9], [4], mode=SAME, reset_info=lambda count: {"start": count})
    env = gym.wrappers.vector.RecordEpisodeStatistics(inner, stats_key=key)
    episodes = gb.Collector(env, constant(env)).episodes(5)
    assert episodes.env_infos[key]["r"][episodes.terminals].tolist() == [3, 6, 9, 4, 4]
    assert np.array_equal(episodes.env_infos[f"_{key}"], episodes.terminals)
    assert list(episodes.episode_infos_by_episode) == ["start"]


def test_a_second_reset_without_shared_memory_is_expected_of_any_version(monkeypatch):
    monkeypatch.setattr(gym, "__version__", "9.0.0")
    env = vector([Counter], asynchronous=True, shared_memory=False)
    collector = gb.Collector(env, constant(env))
    batches = [seen(collector.episodes(1)) for _ in range(2)]
    env.close()
    assert batches == [[[0, 1, 2]], [[20, 21, 22]]]


def test_a_second_reset_that_turns_out_to_pay_is_refused():
    env = counters([3])
    env.shared_memory = False  # but it resets as a mended worker would
    collector = gb.Collector(env, constant(env))
    collector.episodes(1)
    with pytest.raises(gb.BatchError, match="with shared_memory=True"):
        collector.episodes(1)
