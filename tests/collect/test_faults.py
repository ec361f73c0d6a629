import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import SCALAR_SPEC
from tests.collect.envs import MODES, NESTED, NEXT, SAME, Counter, constant, counters, seen

BYTE = spaces.Box(0, 255, (), np.uint8)


def failing(env, call, fault):
    """A policy that at one call raises `fault`, or returns it."""
    calls, usual = iter(range(10**6)), constant(env)

    def policy(observations):
        if next(calls) != call:
            return usual(observations)
        if isinstance(fault, BaseException):
            raise fault
        return fault

    return policy


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_action_is_named_and_never_reaches_the_environment(mode):
    env = counters([2], [9], mode=mode)
    collector = gb.Collector(env, failing(env, 3, [0, 2]))
    with pytest.raises(gb.BatchError, match="At step 3 of environment 1: actions has 2,") as caught:
        collector.episodes(4)
    assert (caught.value.field, caught.value.row) == ("actions", 1)
    assert "salvage()" in caught.value.__notes__[0]
    assert env.envs[1].count == 103
    assert seen(collector.salvage()) == [[0, 1, 2]]


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_final_observation_is_named(mode):
    env = counters([1], [3], mode=mode)
    spoiled = env.envs[1]
    spoiled.observe = lambda: np.array(np.nan if spoiled.count == 103 else 0, np.float32)
    with pytest.raises(gb.BatchError, match="At step 2 of environment 1: observations has NaN"):
        gb.Collector(env, constant(env)).episodes(2)


@pytest.mark.parametrize(
    ("space", "value", "phrase"),
    [
        (BYTE, 256, "has 256, but its Box values run from 0 to 255"),
        (BYTE, -1, "has -1,"),
        (BYTE, 1.5, "dtype float64, but must hold integers"),
        (spaces.Discrete(3, start=-1), 2, "from -1 to 1"),
        (spaces.MultiDiscrete([2, 5]), [2, 2], r"has 2, entry \[0\]"),
        (spaces.Box(-np.inf, np.inf, (2,)), [0, 1e300], "too large for float32"),
        (spaces.Box(0, 1, (2,)), [0, 0, 0], r"shape \(3,\)"),
        (spaces.Box(0, 1, (2,)), [0, [0]], "differ in shape"),
        (spaces.Box(0, 1, (2,)), None, r"shape \(\)"),
        (spaces.Text(2), "abc", "1 to 2 characters"),
        (spaces.Text(2), 12, "Text space"),
        (NESTED, {"pixels": 0}, r"\['arm'\] is missing"),
        (spaces.Dict(a=BYTE), {"a": 0, "b": 0}, r"\['b'\] is not in the space"),
        (spaces.Tuple([BYTE, BYTE]), [0, 300], r"observations\[1\] has 300"),
    ],
)
def test_an_observation_is_checked_before_it_is_cast(space, value, phrase):
    env = Counter([2])
    env.observation_space = space
    env.observe = lambda: value if env.count == 11 else space.sample()
    collector = gb.Collector(env, constant(env))
    with pytest.raises(gb.BatchError, match=f"At step 2 of environment 0: .*{phrase}"):
        collector.episodes(2)
    assert collector.salvage().evolve().lengths.tolist() == [2]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), ZeroDivisionError()])
@pytest.mark.parametrize("method", ["episodes", "segment"])
def test_finished_episodes_outlive_an_exception(fault, method):
    env = counters([2], [4], mode=SAME)
    collector = gb.Collector(env, failing(env, 5, fault))
    with pytest.raises(type(fault)):
        getattr(collector, method)(50)
    for _ in range(2):
        assert seen(collector.salvage()) == [[0, 1, 2], [10, 11, 12], [100, 101, 102, 103, 104]]
    assert collector.segment(2).observations.tolist() == [[30, 31, 40], [120, 121, 122]]
    with pytest.raises(RuntimeError, match="nothing to salvage"):
        collector.salvage()


def test_an_environment_that_fails_at_once_leaves_an_empty_batch():
    env = Counter(reset_info=lambda count: 1 / count)
    collector = gb.Collector(env, constant(env))
    with pytest.raises(ZeroDivisionError):
        collector.episodes(1)
    assert len(collector.salvage().evolve()) == 0


def test_values_outside_a_float_box_give_one_warning_or_are_refused():
    env = Counter([600])
    env.action_space = spaces.Box(-1, 1, (2,))
    collector = gb.Collector(env, constant(env, [0, 3]))
    with pytest.warns(
        gb.BoundsWarning, match="At step 0 of environment 0: actions has 3"
    ) as caught:
        assert collector.episodes(2).actions[-1].tolist() == [0, 3]
    assert [warning.filename for warning in caught] == [__file__]
    strict = gb.EnvSpec(env.observation_space, env.action_space, strict_bounds=True)
    with pytest.raises(gb.BatchError, match="actions has 3"):
        gb.Collector(env, constant(env, [0, 3]), env_spec=strict).episodes(1)


def test_nan_is_still_refused_after_a_warning_about_bounds():
    env = Counter([9])
    env.action_space = spaces.Box(-1, 1, ())
    actions = iter([3, np.inf, np.nan])
    with pytest.warns(gb.BoundsWarning), pytest.raises(gb.BatchError, match=r"step 2 .* NaN"):
        gb.Collector(env, lambda _: next(actions)).episodes(1)


def test_a_mode_that_is_declared_wrongly_is_noticed():
    env = counters([2], mode=SAME)
    builder = gb.SegmentBuilder(gb.EnvSpec.from_env(env), 1, 4, autoreset_mode=NEXT)
    builder.start(env.reset()[0])
    builder.add([0], *env.step([0]))
    with pytest.raises(gb.BatchError, match="environment 0 reports 'final_obs'"):
        builder.add([0], *env.step([0]))
    builder.add([0], [2], [1], [True], [False])
    with pytest.raises(gb.BatchError, match="ends in a call that only resets it"):
        builder.add([0], [2], [1], [True], [False])


def test_bad_arguments():
    collector = gb.Collector(Counter(), lambda _: 0)
    for method in (collector.episodes, collector.stream, collector.segment):
        for count in (0, 1.5, True):
            with pytest.raises(ValueError, match="positive integer"):
                method(count)
    with pytest.raises(TypeError, match="gymnasium Env or VectorEnv"):
        gb.Collector("CartPole-v1", lambda _: 0)
    with pytest.raises(TypeError, match="policy must be callable"):
        gb.Collector(Counter(), 0)
    with pytest.raises(TypeError, match="info must be a dict"):
        gb.Collector(Counter(), lambda _: gb.PolicyStep(0, np.zeros(2))).episodes(1)
    with pytest.raises(TypeError, match="reward_dtype must be a float"):
        gb.Collector(Counter(), lambda _: 0, reward_dtype=int)
    with pytest.raises(gb.BatchError, match="a row for each of the 2 environments"):
        gb.Collector(counters([1], [1]), lambda _: 0).episodes(1)


@pytest.mark.parametrize(
    ("dtype", "exact", "rounded"),
    [("f2", 4096, 2049), ("f4", -(2**40), 2**24 + 1), ("f8", 2**62, 2**53 + 1)],
)
def test_an_integer_that_a_float_box_rounds_gives_one_warning(dtype, exact, rounded):
    box = spaces.Box(-np.inf, np.inf, (), np.dtype(dtype).type)
    builder = gb.SegmentBuilder(gb.EnvSpec(box, spaces.Discrete(1)), 2, 2)
    builder.start([0, exact])
    with pytest.warns(gb.DataWarning, match=f"environment 1: observations has {rounded}, which"):
        builder.add([0, 0], [0, rounded], [0, 0], [False] * 2, [False] * 2)
    builder.add([0, 0], [rounded, 0], [0, 0], [False] * 2, [False] * 2)
    assert builder.build().observations[1].tolist() == [exact, rounded - 1, 0]


def test_an_integer_reward_that_is_rounded_names_reward_dtype():
    builder = gb.SegmentBuilder(SCALAR_SPEC, 1, 1)
    builder.start([0])
    with pytest.warns(gb.DataWarning, match="rewards has 16777217.*reward_dtype"):
        builder.add([0], [0], [2**24 + 1], [False], [False])


def test_a_masked_value_is_not_stored_as_what_lies_under_the_mask():
    with pytest.raises(gb.BatchError, match="observations has masked entries"):
        gb.SegmentBuilder(SCALAR_SPEC, 2, 1).start(np.ma.array([1.0, 2.0], mask=[False, True]))


def test_text_that_ends_in_nul_is_kept():
    env = Counter([2])
    env.observation_space = spaces.Text(3, charset="a\0")
    env.observe = lambda: "a" + "\0" * env.count
    episodes = gb.Collector(env, constant(env)).episodes(1).evolve()
    assert [*episodes.observations, *episodes.last_observations] == ["a", "a\0", "a\0\0"]


def test_an_episode_that_ignores_the_specs_limit_is_warned_of_and_then_given_up():
    env = counters([2], [10**9])
    spec = gb.EnvSpec(env.single_observation_space, env.single_action_space, 5)
    collector = gb.Collector(env, constant(env), env_spec=spec)
    with (
        pytest.warns(gb.DataWarning, match="environment 1 has run past max_episode_length=5"),
        pytest.raises(gb.BatchError, match=r"TimeLimit.*given up after 10,000 steps"),
    ):
        collector.episodes(2)
    assert seen(collector.salvage()) == [[0, 1, 2]]


def test_episodes_that_keep_to_the_limit_or_are_not_wanted_give_no_warning():
    env = counters([-150], [10**9])
    spec = gb.EnvSpec(env.single_observation_space, env.single_action_space, 150)
    assert gb.Collector(env, constant(env), env_spec=spec).episodes(1).num_steps == 150
    env = counters([-150])
    assert gb.Collector(env, constant(env), env_spec=spec).episodes(4).num_steps == 600


def test_a_reset_with_no_mask_serves_only_one_environment():
    class Forgetful:
        resets = 0

        def reset(self):
            self.resets += 1

        def __call__(self, observation):
            return 0

    gb.Collector(Counter(), policy := Forgetful()).episodes(3)
    assert policy.resets == 3
    with pytest.raises(TypeError, match=r"reset\(\) must take a mask"):
        gb.Collector(counters([1], [2]), policy)
