"""Indexing, splitting, joining, padding, comparing and describing."""

import weakref

import attrs
import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.batches.garage_data import KINDS, episode_data, step_data
from tests.builders import (
    FIRST,
    MID,
    SCALAR_SPEC,
    TERMINAL,
    TIMEOUT,
    assert_frozen,
    runs,
    two_episodes,
)


def three_runs():
    return runs(
        [[1, 2, 3], [10, 11], [20, 21, 22, 23]],
        [TERMINAL, MID, TIMEOUT],
        rewards=[1, 2, 3, 4, 5, 6],
        from_reset=[True, True, False],
        episode_infos={"id": [7, 8, 9]},
        env_infos={"deep": {"t": [0, 1, 0, 0, 1, 2]}},
    )


@pytest.mark.parametrize(
    ("key", "ids"),
    [
        (1, [8]),
        (-1, [9]),
        (np.uint8(2), [9]),
        (np.array(0), [7]),
        (slice(1, None), [8, 9]),
        (slice(None, None, -2), [9, 7]),
        (slice(2, 1), []),
        (slice(None, None, 2**63), [7]),
        ([2, -3, 2], [9, 7, 9]),
        ([], []),
        (np.array([1], np.uint64), [8]),
        (np.array([-1], np.int8), [9]),
        ([True, False, True], [7, 9]),
    ],
)
def test_indexing_selects_whole_runs(key, ids):
    part = three_runs()[key]
    rewards, lasts = {7: [1, 2], 8: [3], 9: [4, 5, 6]}, {7: 3, 8: 11, 9: 23}
    assert part.episode_infos_by_episode["id"].tolist() == ids
    assert part.rewards.tolist() == [r for i in ids for r in rewards[i]]
    assert part.last_observations.tolist() == [lasts[i] for i in ids]
    assert part.total_rewards.tolist() == [sum(rewards[i]) for i in ids]
    assert attrs.evolve(part) == part


@pytest.mark.parametrize(
    "key", [3, -4, [0, 3], [-4], [True, False], np.array([2**64 - 1], np.uint64)]
)
def test_an_index_out_of_range(key):
    with pytest.raises(IndexError):
        three_runs()[key]


@pytest.mark.parametrize("key", [0.0, [0.5], "rewards", None, True, (0, 1), [[0]], ...])
def test_a_key_that_is_no_index(key):
    with pytest.raises(TypeError, match="indexed with"):
        three_runs()[key]


@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_split_gives_views_that_join_again(cls, make):
    batch = cls(**make())
    parts = batch.split()
    assert len(parts) == len(batch) == (2 if cls is gb.TimeStepBatch else 8)
    assert parts == list(batch)
    assert all(np.shares_memory(part.observations, batch.observations) for part in parts)
    assert cls.concatenate(*parts) == batch


@pytest.mark.parametrize(("cls", "make"), KINDS)
def test_an_empty_batch(cls, make):
    batch = cls(**make())
    empty = batch[:0].evolve(env_infos={})
    assert (len(empty), empty.num_steps, empty.split()) == (0, 0, [])
    assert empty.to_time_steps().next_observations.shape == (0, 4, 3, 2)
    assert cls.concatenate(empty, batch, empty) == batch
    assert cls.concatenate(empty, empty) == empty
    assert "0 steps" in empty.summary()


def test_numpy_takes_a_batch_for_one_object():
    parts = three_runs().split()
    assert np.array(parts, dtype=object).tolist() == parts
    assert np.random.default_rng(0).choice(parts) in parts


def test_run_members():
    batch = three_runs()
    assert (len(batch), batch.num_steps) == (3, 6)
    assert batch.next_observations.tolist() == [2, 3, 11, 21, 22, 23]
    assert batch.terminals.nonzero()[0].tolist() == [1]
    assert batch.timeouts.nonzero()[0].tolist() == [5]
    assert batch.episode_infos["id"].tolist() == [7, 7, 8, 9, 9, 9]
    assert [x.tolist() for x in batch.observations_list] == [[1, 2], [10], [20, 21, 22]]
    assert [x.tolist() for x in batch.actions_list] == [[0, 1], [0], [1, 0, 1]]
    assert batch.to_episodes() == runs(
        [[1, 2, 3]],
        [TERMINAL],
        [1, 2],
        gb.EpisodeBatch,
        episode_infos={"id": [7]},
        env_infos={"deep": {"t": [0, 1]}},
    )
    assert two_episodes().to_trajectories().from_reset.tolist() == [True, True]
    assert isinstance(batch, gb.RunBatch)
    assert isinstance(batch.to_time_steps(), gb.Batch)
    assert not isinstance(batch.to_time_steps(), gb.RunBatch)


def test_time_steps_leave_no_copy_behind():
    batch = three_runs()
    following = weakref.ref(batch.to_time_steps().next_observations)
    assert following() is None


def test_terminals_alone_give_first_steps_and_cuts():
    terminals = np.array([False, True, False, False, False, False])
    batch = three_runs().evolve(step_types=None, terminals=terminals)
    assert batch.step_types.tolist() == [FIRST, TERMINAL, FIRST, MID, MID, MID]


def test_small_integers_do_not_wrap_in_sums():
    batch = runs([[0, 1, 2]], [TERMINAL], np.uint8([200, 100]))
    assert batch.total_rewards.tolist() == [300]
    assert "mean 150," in batch.to_time_steps().summary()


def test_next_observations_hold_both_dtypes():
    batch = two_episodes().evolve(observations=np.arange(7), last_observations=np.array([0.5, 1.5]))
    assert batch.next_observations.tolist() == [1, 2, 3, 0.5, 5, 6, 1.5]


def test_padding():
    batch = three_runs().with_agent_infos(word=np.array(list("abcdef")))
    assert batch.valids.tolist() == [[True, True, False], [True, False, False], [True] * 3]
    assert batch.padded_observations.tolist() == [[1, 2, 0], [10, 0, 0], [20, 21, 22]]
    assert batch.padded_next_observations.tolist() == [[2, 3, 0], [11, 0, 0], [21, 22, 23]]
    assert batch.padded_rewards.tolist() == [[1, 2, 0], [3, 0, 0], [4, 5, 6]]
    assert batch.padded_actions.tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 1]]
    assert batch.padded_step_types.tolist() == [[0, 2, 0], [0, 0, 0], [0, 1, 3]]
    assert batch.padded_env_infos["deep"]["t"].tolist() == [[0, 1, 0], [0, 0, 0], [0, 1, 2]]
    assert batch.padded_agent_infos["word"][1].tolist() == ["c", "", ""]
    assert_frozen([batch.padded_env_infos, batch.valids])
    assert gb.EpisodeBatch(**episode_data()).padded_observations.shape == (8, 100, 4, 3, 2)
    assert batch[:0].padded_rewards.shape == (0, 0)


def test_missing_infos_are_refused_or_filled_and_marked():
    plain = runs([[0, 1, 2]], [TERMINAL])
    infos = {
        "cut": [False, False, True],
        "_cut": [False, False, True],
        "stats": {"score": [0, 0, 7]},
    }
    marked = runs([[0, 1, 2, 3]], [TERMINAL], env_infos=infos, episode_infos={"id": [4]})
    with pytest.raises(gb.BatchError, match=r"env_infos\['cut'\].*fill_missing"):
        gb.TrajectoryBatch.concatenate(plain, marked)
    joined = gb.TrajectoryBatch.concatenate(plain, marked, fill_missing=True)
    present = [False, False, True, True, True]
    assert joined == runs(
        [[0, 1, 2], [0, 1, 2, 3]],
        [TERMINAL] * 2,
        env_infos={
            "cut": [False] * 4 + [True],
            "_cut": [False] * 4 + [True],
            "stats": {"score": [0, 0, 0, 0, 7], "_score": present},
            "_stats": present,
        },
        episode_infos={"id": [0, 4], "_id": [False, True]},
    )
    assert_frozen(joined)


def test_a_key_without_its_companion_is_present_throughout():
    always = runs([[0, 1]], [MID], env_infos={"x": [5]})
    never = runs([[0, 1]], [MID], env_infos={"x": [0], "_x": [False]})
    joined = gb.TrajectoryBatch.concatenate(always, never, fill_missing=True)
    assert {k: x.tolist() for k, x in joined.env_infos.items()} == {
        "x": [5, 0],
        "_x": [True, False],
    }


@pytest.mark.parametrize("other", [{"x": ["a"]}, {"x": [[1, 2]]}, {"x": {"y": [1]}}, {"_x": [3]}])
def test_infos_that_cannot_be_joined_are_named(other):
    parts = [runs([[0, 1]], [MID], env_infos=infos) for infos in ({"x": [1]}, other)]
    with pytest.raises(gb.BatchError) as caught:
        gb.TrajectoryBatch.concatenate(*parts, fill_missing=True)
    assert (caught.value.field, caught.value.path) == ("env_infos", tuple(other))


def test_joining_differing_integer_dtypes_gives_the_spaces():
    batch = two_episodes()
    parts = [batch.evolve(actions=batch.actions.astype(t)) for t in (np.uint64, np.int8)]
    assert gb.EpisodeBatch.concatenate(*parts).actions.dtype == np.int64
    assert gb.EpisodeBatch.concatenate(parts[1], parts[1]).actions.dtype == np.int8


def test_unlike_batches_are_not_joined():
    batch = two_episodes()
    other = batch.evolve(env_spec=attrs.evolve(SCALAR_SPEC, action_space=spaces.Discrete(3)))
    with pytest.raises(gb.BatchError, match="action_space"):
        gb.EpisodeBatch.concatenate(batch, other)
    for wrong in ([batch], batch.to_trajectories()):
        with pytest.raises(TypeError, match=type(wrong).__name__):
            gb.EpisodeBatch.concatenate(wrong)
    steps = batch.to_time_steps()
    with pytest.raises(gb.BatchError, match="discounts"):
        gb.TimeStepBatch.concatenate(steps, steps.evolve(discounts=np.ones(7)))


def test_equality_ignores_dtype_and_key_order_and_takes_nan_as_equal():
    boxed = np.array([None, np.arange(2), {"a": np.nan}, "x", 1, 2.0, (1, 2)], object)
    infos = {"a": np.full(7, np.nan), "b": np.arange(7), "c": boxed}
    batch = two_episodes(env_infos=infos)
    assert batch == two_episodes(env_infos=dict(reversed(infos.items())), rewards=np.ones(7, int))
    assert batch == batch.to_trajectories() == batch
    assert batch != batch.to_trajectories()[::-1]
    assert batch != batch.to_time_steps()
    assert batch != "batch"
    assert batch != batch[:1]
    for changes in (
        {"rewards": np.array([1] * 6 + [2])},
        {"env_spec": attrs.evolve(SCALAR_SPEC, max_episode_length=9)},
        {"env_infos": infos | {"a": np.zeros(7)}},
        {"env_infos": infos | {"b": np.array(list("0123456"))}},
        {"env_infos": infos | {"b": {"b": infos["b"]}}},
        {"env_infos": infos | {"c": boxed[::-1]}},
        {"agent_infos": infos},
    ):
        assert batch != batch.evolve(**changes) != batch
    steps = batch.to_time_steps()
    assert steps != steps.evolve(discounts=np.ones(7))


def test_evolve_checks_what_it_is_given():
    batch = three_runs()
    assert batch.evolve(episode_infos={"id": np.arange(3)}).episode_infos["id"][-1] == 2
    assert batch.evolve(rewards=-batch.rewards).observations is batch.observations
    with pytest.raises(gb.BatchError, match="rewards"):
        batch.evolve(rewards=np.ones(2))
    with pytest.raises(TypeError, match="'reward'"):
        batch.evolve(reward=batch.rewards)


def test_with_agent_infos():
    batch = two_episodes(
        agent_infos={"old": np.zeros(7), "v": np.zeros(7), "_v": np.zeros(7, bool)}
    )
    values = np.arange(7)
    new = batch.with_agent_infos(v=values)
    assert list(new.agent_infos) == ["old", "v"]
    assert new.agent_infos["v"] is values
    assert batch.agent_infos["v"].sum() == 0
    for wrong in (np.ones(2), [0] * 7):
        with pytest.raises(gb.BatchError, match="Entry 'x' in agent_infos"):
            batch.with_agent_infos(x=wrong)


def test_from_arrays_takes_rows_of_dicts_and_tuples():
    choice = spaces.Discrete(9)
    spec = gb.EnvSpec(spaces.Dict(a=spaces.Tuple([choice, choice])), choice)
    rows = [{"a": (1, 2)}, {"a": (3, 4)}]
    data = step_data(spec) | {"observations": rows, "next_observations": rows, "actions": [0, 1]}
    batch = gb.TimeStepBatch.from_arrays(**data)
    assert [x.tolist() for x in batch.observations["a"]] == [[1, 3], [2, 4]]
    for wrong in ({"observations": [rows[0], {}]}, {"actions": [0, [1, 2]]}):
        with pytest.raises(gb.BatchError, match=next(iter(wrong))):
            gb.TimeStepBatch.from_arrays(**data | wrong)


def test_from_arrays_takes_empty_lists():
    names = ("observations", "last_observations", "actions", "rewards", "step_types", "lengths")
    batch = gb.EpisodeBatch.from_arrays(env_spec=step_data()["env_spec"], **{n: [] for n in names})
    assert batch.observations.shape == (0, 4, 3, 2)


def test_repr_and_summary():
    batch = three_runs()
    assert (
        repr(batch) == "TrajectoryBatch(3 runs, 6 steps, observations=float32[6], actions=int64[6])"
    )
    for text in (
        "1 terminated, 1 timed out, 1 cut",
        "mean 7, min 3, max 15",
        "env_infos['deep']['t']",
    ):
        assert text in batch.summary()
