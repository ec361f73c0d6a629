"""An edit keeps two statements of one fact in step, or says that it has not."""

import inspect

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.schema import contents, unchecked
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes
from tests.sampling.plain import numbered, segment


@given(
    gbst.time_step_batches()
    | gbst.trajectory_batches(reward_shapes=gbst.reward_shapes())
    | gbst.episode_batches()
)
def test_the_same_terminals_change_nothing(batch):
    assert batch.evolve(terminals=batch.terminals) == batch


def test_new_terminals_change_only_the_steps_that_they_contradict(device):
    batch, terminals = numbered([2, 2, 2, 1]), np.array([0, 0, 0, 0, 0, 1, 0], bool)
    for source in (batch, batch.to(device)):
        expected = [FIRST, MID, FIRST, TIMEOUT, FIRST, TERMINAL, FIRST]
        assert source.evolve(terminals=terminals).step_types.tolist() == expected


def test_terminals_for_other_runs_cannot_keep_the_time_outs():
    runs, terminals = two_episodes().to_trajectories(), np.arange(7) == 1
    with pytest.raises(gb.BatchError, match="time-outs would be lost"):
        runs.evolve(terminals=terminals, lengths=np.array([2, 5]))
    moved = runs.evolve(terminals=terminals, lengths=np.array([2, 5]), step_types=None)
    assert moved.step_types.tolist() == [FIRST, TERMINAL, FIRST, MID, MID, MID, MID]
    assert runs.evolve(terminals=runs.terminals, lengths=runs.lengths) == runs


def test_a_run_that_no_longer_begins_at_a_reset_has_no_first_step():
    resumed = numbered([2, 1, 2]).evolve(from_reset=np.array([False, False, True]))
    assert resumed.step_types.tolist() == [MID, TERMINAL, TIMEOUT, FIRST, MID]
    rows = segment().evolve(from_reset=np.array([True, False]))
    assert rows.step_types[:, 0].tolist() == [FIRST, MID]


@pytest.mark.parametrize(
    ("batch", "other"),
    [
        (two_episodes(), "last_observations"),
        (two_episodes().to_time_steps(), "next_observations"),
        (segment(), "final_observations"),
    ],
)
def test_new_observations_with_the_old_final_ones(batch, other):
    with pytest.raises(gb.BatchError, match=f"{other} would still be the old ones"):
        batch.evolve(observations=batch.observations / 100)
    batch.evolve(observations=batch.observations / 100, **{other: getattr(batch, other)})
    assert batch.evolve(observations=batch.observations.astype(float)) == batch


def test_a_segment_with_no_end_has_no_final_observations_to_go_stale():
    row = segment()[1]
    assert row.evolve(observations=row.observations * 2).last_observations.tolist() == [50]


def test_new_endings_with_the_old_discounts():
    steps = gb.n_step(two_episodes(), 1, gamma=0.5)
    with pytest.raises(gb.BatchError, match="row 3 terminates, but discounts"):
        steps.evolve(terminals=np.zeros(7, bool))
    assert steps.evolve(terminals=np.zeros(7, bool), discounts=np.full(7, 0.5)).discounts[3] == 0.5


def test_bfloat16_stays_bfloat16(torch, device):
    batch = two_episodes(agent_infos={"value": np.ones(7)}).to(device, dtype=torch.bfloat16)
    evolved = batch.evolve(rewards=batch.rewards.float())
    leaves = evolved.observations, evolved.agent_infos["value"], evolved.rewards
    assert [x.dtype for x in leaves] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert batch.evolve(rewards=batch.rewards * 2).rewards.dtype == torch.bfloat16


def test_concatenating_several_onto_an_instance_is_refused():
    a, b, c = numbered([1, 2, 3])
    with pytest.raises(gb.BatchError, match="leaves out a"):
        a.concatenate(b, c)


def test_no_whole_episode_among_the_runs():
    cut = runs([[0, 1]] * 100, [MID] * 99 + [TERMINAL], from_reset=[True] * 98 + [False] * 2)
    with pytest.warns(gb.DataWarning, match="None of the 100 runs.*99 are cut, and 2 begin"):
        assert len(cut.to_episodes()) == 0
    assert len(cut[:0].to_episodes()) == 0


def test_dones_are_refused_by_their_own_name():
    path = {"observations": [0, 1], "actions": [0], "rewards": [0], "dones": [1]}
    with pytest.raises(gb.BatchError, match=r"dones has dtype int64.*bool") as caught:
        gb.TrajectoryBatch.from_list(SCALAR_SPEC, [path])
    assert caught.value.field == "dones"


def test_a_constructor_has_the_signature_that_its_fields_imply():
    parameters = inspect.signature(gb.TrajectoryBatch).parameters.values()
    required = {"env_spec", "observations", "last_observations", "actions", "rewards", "lengths"}
    optional = {
        "step_types",
        "terminals",
        "from_reset",
        "env_infos",
        "agent_infos",
        "episode_infos",
    }
    assert {p.name for p in parameters if p.default is p.empty} == required
    assert {p.name for p in parameters if p.default is None} == optional
    arguments = two_episodes()._arguments()
    with pytest.raises(TypeError, match=r"EpisodeBatch\(\).*from_reset"):
        gb.EpisodeBatch(**arguments, from_reset=np.ones(2, bool))
    with pytest.raises(TypeError, match=r"missing.*final_observations"):
        gb.SegmentBatch(**{k: x for k, x in segment()._arguments().items() if k[0] != "f"})


def test_a_required_field_may_not_be_none():
    for name in ("rewards", "observations", "lengths"):
        with pytest.raises(gb.BatchError, match=f"{name} is not of type"):
            gb.EpisodeBatch(**two_episodes()._arguments() | {name: None})
    with pytest.raises(gb.BatchError, match="env_spec must be an EnvSpec"):
        gb.EpisodeBatch.from_arrays(**two_episodes()._arguments() | {"env_spec": None})


def test_episodes_from_terminals_alone_open_with_first_steps():
    terminals = np.isin(np.arange(7), [3, 6])
    batch = two_episodes().evolve(step_types=None, terminals=terminals)
    assert batch.step_types.tolist() == [FIRST, MID, MID, TERMINAL, FIRST, MID, TERMINAL]


def test_boxed_step_types_become_int8_and_other_objects_are_refused():
    boxed = np.array(list(map(gb.StepType, two_episodes().step_types)), object)
    assert two_episodes().evolve(step_types=boxed).step_types.dtype == np.int8
    with pytest.raises(gb.BatchError, match="rewards has dtype object"):
        two_episodes().evolve(rewards=boxed)


def test_final_observations_are_counted_by_the_step_types_alone():
    spec = gb.EnvSpec(spaces.Tuple([SCALAR_SPEC.observation_space] * 2), spaces.Discrete(2))
    given = segment()._arguments()
    seen = {"observations": (given["observations"],) * 2, "final_observations": (np.ones(2),) * 2}
    with pytest.raises(gb.BatchError, match=r"must be 1 \(one for each step that ends"):
        gb.SegmentBatch(**given | seen | {"env_spec": spec})


def test_what_derives_from_a_mapped_batch_is_checked_before_it_is_saved(tmp_path):
    batch = two_episodes()
    fields = contents(batch) | {"actions": np.full(7, 9)}
    mapped = unchecked(gb.EpisodeBatch, SCALAR_SPEC, fields, batch.unknown)
    with pytest.raises(gb.BatchError, match="actions has 9"):
        gb.save(mapped[[1]], tmp_path)
