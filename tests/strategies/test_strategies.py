"""The strategies reach what they promise, keep their bounds, and shrink."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import leaves
from garage_batches.core.spaces import leaf_specs
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, two_episodes
from tests.laws.model import each_type, time_step_batches


def assert_reaches(strategy, describe, wanted):
    """Draw until `describe` has named everything that is `wanted`."""
    missing = set(wanted)

    def complete(value):
        missing.difference_update(describe(value))
        return not missing

    find(strategy, complete, settings=settings(max_examples=3000, phases=[Phase.generate]))


def test_spaces_reach_every_kind_and_dtype_with_nesting_and_negative_starts():
    def describe(space):
        yield type(space).__name__
        for path, leaf in leaves(leaf_specs(space)):
            yield from (len(path), (leaf.kind, leaf.dtype.name), (leaf.kind, leaf.floor < 0))

    wanted = ["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple", 2]
    wanted += [("Box", np.dtype(code).name) for code in "efdbhiqBHIQ?"]
    assert_reaches(gbst.spaces(), describe, [*wanted, ("Discrete", True), ("MultiDiscrete", True)])


def test_runs_reach_every_ending_and_nested_infos():
    def describe(batch):
        yield from batch.step_types[batch._offsets[:-1][batch.lengths == 1]].tolist()
        yield "empty" * (not len(batch))
        yield "mid-episode" * (not batch.from_reset.all())
        yield "nested" * any(len(path) > 1 for path, _ in leaves(batch.env_infos))
        yield "other dtype" * (batch.actions.dtype != np.int64)

    wanted = [FIRST, MID, TERMINAL, TIMEOUT, "empty", "mid-episode", "nested", "other dtype"]
    assert_reaches(gbst.trajectory_batches(SCALAR_SPEC), describe, wanted)


def test_segments_reach_both_styles_of_reset():
    def describe(segment):
        yield from segment.valids[:, 1:][segment.dones[:, :-1]].tolist()
        yield "opens with a reset" * (not segment.valids[:, 0].all())

    segments = gbst.segment_batches(SCALAR_SPEC, infos=False)
    assert_reaches(segments, describe, [True, False, "opens with a reset"])


@given(gbst.segment_batches(SCALAR_SPEC, infos=False, min_size=2, min_length=4))
def test_a_reset_slot_pays_nothing_and_holds_the_final_observation(segment):
    assert not segment.rewards[~segment.valids].any()
    for end, (env, step) in enumerate(np.argwhere(segment.dones)):
        if not segment.valids[env, step + 1 : step + 2].all():
            assert segment.observations[env, step + 1] == segment.final_observations[end]


IMAGES = gb.EnvSpec(spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Box(-1, 1, (6,)))


@each_type
@settings(max_examples=10)
@given(data=st.data(), max_reward=st.sampled_from([0.1, 0, 1e300]))
def test_options_are_kept_even_for_images(batches, data, max_reward):
    lengths = {} if batches is time_step_batches else {"min_length": 2, "max_length": 2}
    options = {"infos": False, "exact_dtypes": True, "max_reward": max_reward}
    batch = data.draw(batches(env_spec=IMAGES, min_size=2, max_size=3, **lengths, **options))
    assert batch.env_spec is IMAGES
    assert len(batch) in (2, 3)
    assert batch.rewards.size == len(batch) * (2 if lengths else 1)
    assert batch.env_infos == batch.agent_infos == {}
    assert (batch.observations.dtype, batch.rewards.dtype) == (np.uint8, np.float32)
    assert np.abs(batch.rewards).max().item() <= max_reward


@given(gbst.spaces(kinds=["MultiBinary", "Tuple"], max_depth=1, max_dims=1, max_side=2))
def test_spaces_keep_their_bounds(space):
    members = space if isinstance(space, spaces.Tuple) else [space]
    assert all(type(m) is spaces.MultiBinary and m.shape in [(1,), (2,)] for m in members)


@settings(max_examples=15)
@given(gbst.window_batches(max_size=2, min_length=3, max_length=3))
def test_windows_have_their_length_and_begin_at_a_real_step(windows):
    assert windows.rewards.shape in [(0, 3), (1, 3), (2, 3)]
    assert windows.valids["rewards"][:, 0].all()


def test_a_failing_batch_shrinks_to_one_plain_step():
    shrinking = settings(phases=[Phase.generate, Phase.shrink])
    batch = find(st.from_type(gb.EpisodeBatch), lambda b: b.timeouts.any(), settings=shrinking)
    assert batch.step_types.tolist() == [TIMEOUT]
    assert batch.rewards.tolist() == [0]
    assert batch.env_infos == batch.agent_infos == batch.episode_infos == {}
    assert all(x.tolist() == [0] for _, x in leaves((batch.observations, batch.actions)))


@pytest.mark.parametrize(
    "cls",
    [gb.EnvSpec, gb.TimeStepBatch, gb.TrajectoryBatch, gb.SegmentBatch, gb.RunBatch, gb.Batch],
)
@settings(max_examples=3)
@given(data=st.data())
def test_from_type_knows_every_type(cls, data):
    assert isinstance(data.draw(st.from_type(cls)), cls)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: gbst.spaces(kinds=["Graph"]), "kinds"),
        (lambda: gbst.spaces(kinds=["Dict"]), "kinds"),
        (lambda: gbst.spaces(max_side=0), "max_side"),
        (lambda: gbst.episode_batches(min_size=3, max_size=2), "min_size"),
        (lambda: gbst.segment_batches(min_length=0), "min_length"),
        (lambda: gbst.time_step_batches(gbst.env_specs()), "env_spec.*flatmap"),
        (lambda: gbst.episode_batches(reward_shapes=(2,)), "reward_shapes.*st.just"),
        (lambda: gbst.env_specs(action_spaces=spaces.Discrete(2)), "action_spaces.*st.just"),
        (lambda: gbst.trajectory_batches(max_reward=math.nan), "max_reward"),
        (lambda: gbst.corruptions({}), "dict"),
    ],
)
def test_impossible_requests_are_refused_by_name(call, named):
    with pytest.raises(InvalidArgument, match=named):
        call()


def test_a_corruption_changes_one_argument_and_leaves_the_batch_alone():
    batch = two_episodes(env_infos={"x": np.arange(7)})
    original = batch._arguments()

    def describe(corruption):
        changed = [key for key, x in corruption.arguments.items() if x is not original.get(key)]
        assert changed == [corruption.field]
        return [corruption.fault]

    wanted = ["list for an array", "batch size", "row shape", "dtype", "NaN", "out of range"]
    wanted += ["end inside a run", "FIRST inside a run", "cut episode", "terminals disagree"]
    assert_reaches(gbst.corruptions(batch), describe, [*wanted, "lengths with the wrong sum"])
    assert batch == two_episodes(env_infos={"x": np.arange(7)})
