"""Goals that are chosen as transitions are drawn."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.batches.host import to_numpy
from tests.builders import FIRST, MID, TERMINAL, TIMEOUT, runs
from tests.sampling.plain import chi_square
from tests.sampling.test_segments_and_episodes import MISSING, sources

LINE = spaces.Box(-np.inf, np.inf, (), np.float32)
SPEC = gb.EnvSpec(spaces.Dict(achieved_goal=LINE, desired_goal=LINE), spaces.Discrete(2))


def with_goal(x, goal=-1):
    return {"achieved_goal": np.float32(x), "desired_goal": np.full(np.shape(x), goal, np.float32)}


def goal_runs(endings=(TIMEOUT, MID, TIMEOUT), goal=-1):
    batch = runs([[1, 2, 3, 4], [11, 12, 13], [21, 22]], endings, np.full(6, 7, np.float32))
    return batch.evolve(
        env_spec=SPEC,
        observations=with_goal(batch.observations, goal),
        last_observations=with_goal(batch.last_observations, goal),
        env_infos={"from": batch.observations},
    )


def gap(achieved, desired, infos):
    assert "from" not in infos or (infos["from"] == achieved - 1).all()
    return achieved - desired


def reached(achieved, desired, _):
    return achieved == desired


def pairs(batch):
    """Each transition's observation times 100, plus its goal."""
    assert np.array_equal(
        *(x["desired_goal"] for x in (batch.observations, batch.next_observations))
    )
    return batch.observations["achieved_goal"] * 100 + batch.observations["desired_goal"]


def plain_chances(batch, share, strategy):
    chances = {}
    for run in batch:
        seen = [*run.observations["achieved_goal"], *run.last_observations["achieved_goal"]]
        for t, x in enumerate(seen[:-1]):
            goals = seen[t + 1 :] if strategy == "future" else seen[-1:]
            chances |= {x * 100 + goal: share / len(goals) for goal in goals}
            chances |= {x * 100 - 1: 1 - share} if share < 1 else {}
    return chances


@pytest.mark.parametrize(("share", "strategy"), [(0.8, "future"), (0.5, "final"), (1, "future")])
def test_a_share_gets_goals_from_its_own_future(share, strategy, tmp_path, device):
    for source in sources(goal_runs(), tmp_path, device):
        goals = gb.Hindsight(gap, share=share, strategy=strategy)
        sampler = pickle.loads(pickle.dumps(gb.TransitionSampler(source, goals=goals, seed=0)))
        batch = to_numpy(sampler.sample(3000))
        assert chi_square(pairs(batch), plain_chances(goal_runs(), share, strategy)) < 3
        achieved, desired = batch.next_observations.values()
        assert np.array_equal(batch.rewards, np.where(desired == -1, 7, achieved - desired))
        assert batch.rewards.dtype == np.float32
        assert to_numpy(sampler[:]) == goal_runs().to_time_steps()


def test_steps_terminate_at_their_new_goals(device):
    goals = gb.Hindsight(gap, share=1, terminated_fn=reached)
    source = goal_runs([TERMINAL, MID, TERMINAL], goal=4)
    batch = gb.TransitionSampler(source, gamma=0.5, goals=goals, seed=0, device=device).sample(99)
    batch = to_numpy(batch)
    types = {102: TERMINAL, 103: FIRST, 104: FIRST, 203: TERMINAL, 204: MID, 304: TERMINAL}
    types |= {1112: TERMINAL, 1113: FIRST, 1213: TERMINAL, 2122: TERMINAL}
    assert dict(zip(pairs(batch).tolist(), batch.step_types.tolist(), strict=True)) == types
    assert np.array_equal(batch.discounts, np.where(batch.rewards == 0, 0, 0.5))


def test_a_task_that_ends_at_its_goal_needs_terminated_fn(tmp_path, device):
    for source in sources(goal_runs([TERMINAL, MID, MID], goal=4), tmp_path / "a", device):
        with pytest.raises(gb.BatchError, match="Pass terminated_fn"):
            gb.TransitionSampler(source, goals=gb.Hindsight(gap), seed=0).sample(99)
    for source in sources(goal_runs([TERMINAL, MID, MID], goal=12), tmp_path / "b", device):
        batch = gb.TransitionSampler(source, goals=gb.Hindsight(gap), seed=0).sample(99)
        assert (batch.terminals == (batch.observations["achieved_goal"] == 3)).all()


def test_no_placeholder_is_a_goal(tmp_path, device):
    batch = goal_runs([TERMINAL, MID, TIMEOUT]).with_episode_infos(**{MISSING: [True] * 3})
    goals = gb.Hindsight(gap, share=1, terminated_fn=reached)
    for source in sources(batch, tmp_path, device):
        drawn = to_numpy(gb.TransitionSampler(source, goals=goals, seed=0).sample(99))
        assert set(pairs(drawn)) == {102, 103, 203, 300 - 1, 1112}


def test_over_a_buffer_that_wraps_it_draws_what_it_would_over_its_runs():
    buffer = gb.TrajectoryBuffer(SPEC, 15, num_envs=2, autoreset_mode="Disabled")
    sampler = gb.TransitionSampler(buffer, goals=gb.Hindsight(gap), seed=0)
    others = gb.Prioritized(sampler, seed=0), gb.Mixture([sampler, sampler], [1, 1], seed=0)
    buffer.start(with_goal([1, 2]))
    for t in range(1, 20):
        ended = t % np.array([3, 7]) == 0
        buffer.add([0, 0], with_goal([4 * t + 1, 4 * t + 2]), [7, 7], [False] * 2, ended)
        buffer.start(with_goal([4 * t + 3, 4 * t + 4]), mask=ended)
        chances = plain_chances(buffer.to_trajectories(), 0.8, "future")
        for drawing in (sampler, *others):
            assert chi_square(pairs(drawing.sample(2000)), chances) < 4


@pytest.mark.parametrize("num_batches", [None, 2])
def test_a_loader_relabels_too(num_batches):
    pytest.importorskip("torch")
    from garage_batches.torch import BatchDataset

    sampler = gb.TransitionSampler(goal_runs(), goals=gb.Hindsight(gap, 1, "final"))
    for batch in BatchDataset(sampler, 3, num_batches=num_batches):
        assert set(pairs(to_numpy(batch))) <= {104, 204, 304, 1113, 1213, 2122}


def test_goals_keep_their_precision_and_must_fit_the_desired_space():
    def sample(desired, **options):
        space = spaces.Dict(at=spaces.Box(0, 9, (), np.float64), to=desired)
        batch = runs([[1, 2]], [TIMEOUT], np.ones(1, int)).evolve(
            env_spec=gb.EnvSpec(space, spaces.Discrete(2), **options),
            observations={"at": np.ones(1), "to": np.ones(1, desired.dtype)},
            last_observations={"at": np.array([2.1]), "to": np.ones(1, desired.dtype)},
        )
        goals = gb.Hindsight(lambda a, b, _: a - b - 0.5, 1, achieved_key="at", desired_key="to")
        return gb.TransitionSampler(batch, goals=goals).sample(1)

    batch = sample(LINE)
    assert (batch.observations["to"].tolist(), batch.rewards.tolist()) == ([2.1], [-0.5])
    with pytest.warns(gb.BoundsWarning, match=r"observations\['to'\]"):
        sample(spaces.Box(0, 1, ()))
    with pytest.raises(gb.BatchError, match=r"observations\['to'\]"):
        sample(spaces.Box(0, 1, ()), strict_bounds=True)
    with pytest.raises(gb.BatchError, match=r"observations\['to'\]"):
        sample(spaces.Discrete(3))


def test_refusals():
    batch, goals = goal_runs(), gb.Hindsight(gap)
    for options in ({"n_steps": 2, "gamma": 1}, {"frames": gb.FrameStack(2)}):
        with pytest.raises(ValueError, match="relabels single steps"):
            gb.TransitionSampler(batch, goals=goals, **options)
    with pytest.raises(TypeError, match="needs runs of steps"):
        gb.TransitionSampler(batch.to_time_steps(), goals=goals)
    with pytest.raises(TypeError, match="goals must be a Hindsight"):
        gb.TransitionSampler(batch, goals=gap)
    with pytest.raises(ValueError, match="Hindsight needs Dict observations"):
        gb.TransitionSampler(runs([[1, 2]], [MID]), goals=goals)
    with pytest.raises(ValueError, match="share"):
        gb.Hindsight(gap, share=4)
    with pytest.raises(ValueError, match="strategy"):
        gb.Hindsight(gap, strategy="past")
    with pytest.raises(TypeError, match="reward_fn must be a function"):
        gb.Hindsight(None)
    for reward_fn in (lambda *_: 0.0, lambda a, *_: a * np.nan):
        with pytest.raises(gb.BatchError, match="reward_fn"):
            gb.TransitionSampler(batch, goals=gb.Hindsight(reward_fn, 1)).sample(4)


def test_a_buffer_refuses_every_draw_once_a_run_has_ended_at_its_goal():
    buffer = gb.TrajectoryBuffer(SPEC, 999)
    sampler = gb.TransitionSampler(buffer, goals=gb.Hindsight(gap), seed=0)
    buffer.start(with_goal(0, 200))
    for x in range(1, 200):
        buffer.add(0, with_goal(x, 200), -1.0, False, False)
    assert len(sampler.sample(1)) == 1
    buffer.add(0, with_goal(200, 200), 0.0, True, False)
    for _ in range(3):
        with pytest.raises(gb.BatchError, match="Pass terminated_fn"):
            sampler.sample(1)
