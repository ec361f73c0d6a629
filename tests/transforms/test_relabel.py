import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, assert_frozen, two_episodes
from tests.sampling.plain import chi_square

POINT = SCALAR_SPEC.observation_space


def with_goals(batch, achieved="achieved_goal", desired="desired_goal"):
    def observe(x):
        return {achieved: x, desired: np.full_like(x, -1)}

    return batch.evolve(
        env_spec=gb.EnvSpec(spaces.Dict({achieved: POINT, desired: POINT}), spaces.Discrete(2)),
        observations=observe(batch.observations),
        last_observations=observe(batch.last_observations),
    )


def distance(achieved, desired, infos):
    return -abs(achieved - desired)


def test_the_final_goal_is_that_of_the_last_observation():
    batch = with_goals(two_episodes())
    steps = gb.relabel_goals(batch, distance, strategy="final")
    assert steps.observations["desired_goal"].tolist() == [5] * 4 + [104] * 3
    assert steps.next_observations["desired_goal"].tolist() == [5] * 4 + [104] * 3
    assert steps.observations["achieved_goal"].tolist() == [1, 2, 3, 4, 101, 102, 103]
    assert steps.rewards.tolist() == [-3, -2, -1, 0, -2, -1, 0]
    assert steps.step_types.tolist() == batch.step_types.tolist()
    assert batch.next_observations["desired_goal"].tolist() == [-1] * 7
    assert_frozen(steps)


def test_future_goals_are_uniform_over_the_rest_of_the_run():
    batch = gb.EpisodeBatch.concatenate(*[with_goals(two_episodes())] * 2000)
    steps = gb.relabel_goals(batch, distance, strategy="future", seed=0)
    goals = steps.observations["desired_goal"].reshape(-1, 7)
    for step, futures in {0: (2, 3, 4, 5), 2: (4, 5), 4: (102, 103, 104)}.items():
        assert chi_square(goals[:, step], dict.fromkeys(futures, 1)) < 6
    assert set(goals[:, 3]) == {5} and set(goals[:, 6]) == {104}
    assert steps == gb.relabel_goals(batch, distance, strategy="future", seed=0)
    assert steps != gb.relabel_goals(batch, distance, strategy="future", seed=1)


def test_terminations_can_be_recomputed_for_the_new_goal():
    steps = gb.relabel_goals(
        with_goals(two_episodes()),
        distance,
        strategy="final",
        terminated_fn=lambda achieved, desired, _: (desired > 100) & (desired - achieved <= 1),
    )
    assert steps.step_types.tolist() == [FIRST, MID, MID, TIMEOUT, FIRST, TERMINAL, TERMINAL]


def test_other_keys_and_the_infos():
    batch = with_goals(two_episodes(env_infos={"cost": np.arange(7)}), "at", "to")
    keys = {"achieved_key": "at", "desired_key": "to"}
    steps = gb.relabel_goals(
        batch, lambda _, to, infos: to - infos["cost"], strategy="final", **keys
    )
    assert steps.rewards.tolist() == [5, 4, 3, 2, 100, 99, 98]


def test_on_a_device_and_when_empty(torch, device):
    for batch in (with_goals(two_episodes()), with_goals(two_episodes())[:0]):
        wanted = gb.relabel_goals(batch, distance, strategy="future", seed=0).to(device)
        assert gb.relabel_goals(batch.to(device), distance, strategy="future", seed=0) == wanted


def test_bad_requests():
    batch = with_goals(two_episodes())
    for source, reward_fn, strategy, text in [
        (batch, distance, "episode", "strategy must be"),
        (two_episodes(), distance, "final", "not a Dict"),
        (
            with_goals(two_episodes(), "at"),
            distance,
            "final",
            r"they have \['at', 'desired_goal'\]",
        ),
        (batch, lambda *_: 0.0, "final", r"reward_fn returned shape \(\)"),
        (batch, lambda *_: np.full(7, np.nan), "final", "rewards has NaN at row 0"),
    ]:
        with pytest.raises(ValueError, match=text):
            gb.relabel_goals(source, reward_fn, strategy=strategy)
    with pytest.raises(TypeError, match="no order"):
        gb.relabel_goals(batch.to_time_steps(), distance, strategy="final")
