"""No learner bootstraps from an observation that only stands in for a missing final one."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs


def batch():
    """Each final observation but the last is a repeat. A step pays what it sees."""
    seen = [[1, 2, 2], [11, 12, 13, 13], [21, 21], [31, 32]]
    return runs(
        seen,
        [TERMINAL, TIMEOUT, MID, TIMEOUT],
        rewards=[1, 2, 11, 12, 13, 21, 31],
        episode_infos={"last_observation_missing": [True, True, True, False]},
    )


def test_transitions_leave_out_a_last_step_that_did_not_terminate(device):
    steps = batch().to_time_steps()
    assert steps.observations.tolist() == [1, 2, 11, 12, 31]
    assert steps.next_observations.tolist() == [2, 2, 12, 13, 32]
    assert (
        gb.TransitionSampler(batch())[:] == steps == next(gb.minibatches(batch(), 9, shuffle=False))
    )
    assert batch().to(device).to_time_steps() == steps.to(device)
    buffer = gb.ReplayBuffer(SCALAR_SPEC, 9)
    buffer.add(batch())
    assert len(buffer) == 5


@pytest.mark.parametrize("padding", [0, 40], ids=["windows", "blocks"])
def test_n_step_sums_end_before_it(padding):
    long = runs([np.zeros(41)], [TERMINAL], episode_infos={"last_observation_missing": [False]})
    steps = gb.n_step(gb.TrajectoryBatch.concatenate(batch(), long), 3 + padding, gamma=0.5)[:5]
    assert steps.rewards.tolist() == [2, 2, 17, 12, 31]
    assert steps.next_observations.tolist() == [2, 2, 13, 13, 32]
    assert steps.discounts.tolist() == [0, 0, 0.25, 0.5, 0.5]


def test_weights_stay_one_for_each_step():
    sampler = gb.TransitionSampler(batch(), weights=[0, 0, 0, 0, 5, 5, 1], seed=0)
    draw = sampler.draw(4)
    assert (draw.batch.rewards.tolist(), draw.runs.tolist()) == ([31] * 4, [3] * 4)


def test_a_window_keeps_the_step_and_masks_its_next_observation():
    windows = gb.WindowSampler(batch(), 1)[:]
    assert windows.rewards[:, 0].tolist() == [1, 2, 11, 12, 13, 21, 31]
    assert windows.valids["rewards"].all()
    assert windows.valids["next_observations"][:, 0].tolist() == [1, 1, 1, 1, 0, 0, 1]


def reached(achieved, desired, _):
    return achieved == desired


def test_hindsight_goals_come_from_real_observations():
    plain, line = batch(), SCALAR_SPEC.observation_space
    seen = {
        name: dict.fromkeys(["achieved_goal", "desired_goal"], getattr(plain, name))
        for name in ("observations", "last_observations")
    }
    space = spaces.Dict(achieved_goal=line, desired_goal=line)
    goals = plain.evolve(env_spec=gb.EnvSpec(space, spaces.Discrete(2)), **seen)
    steps = gb.relabel_goals(goals, reached, strategy="final", terminated_fn=reached)
    assert steps.observations["desired_goal"].tolist() == [2, 13, 13, 32]
