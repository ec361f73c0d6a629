"""Rows that run across episodes, and whole runs, against plain lists."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.batches.host import to_numpy
from garage_batches.core.arrays import to_host
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, assert_frozen, runs
from tests.sampling.plain import chi_square, numbered

pytestmark = pytest.mark.filterwarnings("ignore:.*never goes past a cut")
MISSING = "last_observation_missing"


def plain_rows(batch, length, lookback=0):
    """By the run and step where it begins, each row's (run, step) pairs."""
    lengths, from_reset = batch.lengths.tolist(), batch.from_reset.tolist()
    ended = (batch.step_types[np.cumsum(lengths) - 1] >= TERMINAL).tolist()
    missing = batch.episode_infos_by_episode.get(MISSING, [False] * len(batch))
    steps = [(run, t) for run, size in enumerate(lengths) for t in range(size)]

    def fits(row):
        (run, t), (last_run, last_t) = row[0], row[-1]
        joins = all(ended[i] and from_reset[i + 1] for i in range(run, last_run))
        lost = last_t == lengths[last_run] - 1 and missing[last_run] and not ended[last_run]
        return joins and not lost and (from_reset[run] or t >= lookback)

    rows = (steps[i : i + length] for i in range(len(steps) - length + 1))
    return {row[0]: row for row in rows if fits(row)}


def plain_segment(batch, rows):
    """Rows of runs of scalars, as the constructor checks them."""
    paths = batch.split()
    seen = [[*x.observations.tolist(), x.last_observations.item()] for x in paths]

    def column(name):
        return np.array([[getattr(paths[run], name)[t] for run, t in row] for row in rows])

    types = column("step_types")
    ends = np.array(rows)[types >= TERMINAL].tolist()
    return gb.SegmentBatch.from_arrays(
        env_spec=batch.env_spec,
        observations=np.float32(
            [[*(seen[run][t] for run, t in row), seen[row[-1][0]][row[-1][1] + 1]] for row in rows]
        ),
        final_observations=np.float32([seen[run][-1] for run, _ in ends]),
        actions=column("actions"),
        rewards=column("rewards"),
        step_types=types,
        from_reset=[bool(batch.from_reset[row[0][0]]) and not row[0][1] for row in rows],
    )


def four_runs():
    seen = [[1, 2, 3], [11, 12], [21, 22, 23, 24], [31, 32, 33, 34]]
    rewards = np.float32([x for run in seen for x in run[:-1]])
    return runs(seen, [TERMINAL, TIMEOUT, MID, TERMINAL], rewards)


def sources(batch, tmp_path, device):
    gb.save(batch[::-1], tmp_path / "runs")
    buffer = gb.TrajectoryBuffer(batch.env_spec, 99)
    buffer.extend(batch)
    on_device = gb.TrajectoryBuffer(batch.env_spec, 99, device=device)
    on_device.extend(batch)
    view = gb.Dataset(tmp_path / "runs").select(np.arange(len(batch))[::-1])
    return batch, batch.to(device), view, buffer, on_device


def test_rows_cross_ends_and_stop_at_cuts(tmp_path, device):
    for source in sources(four_runs(), tmp_path, device):
        sampler = gb.SegmentSampler(source, 3, seed=0)
        rows = to_numpy(sampler[:])
        assert rows.observations.tolist() == [
            *([1, 2, 11, 12], [2, 11, 21, 22], [11, 21, 22, 23]),
            *([21, 22, 23, 24], [31, 32, 33, 34]),
        ]
        assert rows.final_observations.tolist() == [3, 12, 3, 12, 12, 34]
        assert rows.step_types[1].tolist() == [TERMINAL, TIMEOUT, FIRST]
        assert rows.from_reset.tolist() == [True, False, True, True, True]
        assert rows.valids.all()
        assert sampler[:0].shape == (0, 3)
        draw = pickle.loads(pickle.dumps(sampler)).draw(2000)
        drawn = to_numpy(draw.batch)
        assert chi_square(drawn.rewards[:, 0], dict.fromkeys([1, 2, 11, 21, 31], 1)) < 4
        assert (drawn.rewards[:, 0] == 1 + 10 * draw.runs + draw.steps).all()
        assert len(set(zip(draw.ids.ravel(), drawn.rewards.ravel(), strict=True))) == 9
        assert len(np.unique(draw.ids)) == 9


def test_episodes_are_equally_likely_and_whole(tmp_path, device):
    batch = four_runs()
    for source in sources(batch, tmp_path, device):
        for complete, kept in ((False, [0, 1, 2, 3]), (True, [0, 1, 3])):
            sampler = gb.EpisodeSampler(source, complete=complete, seed=0)
            assert to_numpy(sampler[:]) == batch[kept]
            assert not len(sampler[:0])
            draw = pickle.loads(pickle.dumps(sampler)).draw(1000)
            assert chi_square(draw.runs, dict.fromkeys(kept, 1)) < 4
            assert to_numpy(draw.batch) == batch[draw.runs]
            assert not draw.steps.any()
            pairs = set(zip(draw.ids, to_host(draw.batch.rewards), strict=True))
            assert len(pairs) == len(set(draw.ids)) == batch[kept].num_steps


@pytest.mark.parametrize("make", [gb.EpisodeSampler, lambda x, **k: gb.SegmentSampler(x, 3, **k)])
def test_a_sample_is_a_copy_on_the_device_asked_for(make, device, waits):
    batch = four_runs()
    assert_frozen(make(batch).sample(3))
    for source in (batch, batch.to(device)):
        sampler = make(source, seed=0, device=device)
        with waits() as waited:
            sample = sampler.draw(5).batch
        assert waited == []
        assert sample == make(batch, seed=0).sample(5).to(device)
        sampler[0].rewards.zero_()
        assert to_numpy(source) == four_runs()


def test_the_ids_of_a_fixed_source_number_its_steps():
    batch = four_runs()
    for sampler in (gb.SegmentSampler(batch, 3, seed=0), gb.EpisodeSampler(batch, seed=0)):
        draw = sampler.draw(20)
        assert np.array_equal(batch.rewards[draw.ids], draw.batch.rewards)


@given(gbst.trajectory_batches(min_size=1, reward_shapes=gbst.reward_shapes()), st.integers(1, 5))
def test_on_any_spaces_a_row_has_the_steps_of_its_runs(batch, length):
    rows = plain_rows(batch, length)
    if not rows:
        with pytest.raises(ValueError, match="nothing to sample"):
            gb.SegmentSampler(batch, length)
        return
    segment, firsts = gb.SegmentSampler(batch, length)[:], np.cumsum([0, *batch.lengths.tolist()])
    steps = [firsts[run] + t for row in rows.values() for run, t in row]
    assert segment.evolve().to_time_steps() == batch.to_time_steps().evolve(episode_infos={})[steps]


def test_the_estimators_take_sampled_segments():
    row = gb.SegmentSampler(four_runs(), 4)[0]  # sees 1, 2, (3), 11, (12), 21 and then 22
    values = {"last_values": row.last_observations, "timeout_values": row.timeout_observations}
    returns = gb.bootstrapped_returns(row, gamma=0.5, **values)
    assert returns.tolist() == [[1 + 2 / 2, 2, 11 + 12 / 2, 21 + 22 / 2]]
    advantages = gb.gae(row, row.observations[:, :-1], gamma=0.5, gae_lambda=1, **values)
    assert advantages.tolist() == [[1, 0, 6, 11]]


def test_frames_are_stacked_within_each_episode():
    row = gb.SegmentSampler(four_runs(), 4, frames=gb.FrameStack(2))[0].evolve()
    assert row.observations.tolist() == [[[0, 1], [1, 2], [0, 11], [0, 21], [21, 22]]]
    assert row.final_observations.tolist() == [[2, 3], [11, 12]]


def test_missing_final_observations(tmp_path, device):
    batch = four_runs().with_episode_infos(**{MISSING: [True, True, True, False]})
    for source in sources(batch, tmp_path, device):
        rows = to_numpy(gb.SegmentSampler(source, 3)[:])
        assert rows.rewards[:, 0].tolist() == [1, 2, 11, 31]  # the step from 23 leads nowhere
        assert [bool(row.unknown) for row in rows] == [True, True, True, False]
        marks = rows[0].to_trajectories().episode_infos_by_episode[MISSING]
        assert marks.tolist() == [True, True]
        with pytest.raises(gb.UnknownError):
            gb.bootstrapped_returns(rows, gamma=1, last_values=np.zeros(4))


def test_weights():
    weights = [1, 0, 3, 0, 99, 99, 2, 99, 99]
    rows = gb.SegmentSampler(four_runs(), 3, weights=weights, seed=0).sample(3000)
    assert chi_square(rows.rewards[:, 0], {1: 1, 11: 3, 31: 2}) < 4
    draw = gb.EpisodeSampler(four_runs(), complete=True, weights=[1, 0, 99, 3], seed=0).draw(3000)
    assert chi_square(draw.runs, {0: 1, 3: 3}) < 4


def test_priorities(tmp_path, device):
    for source in sources(four_runs(), tmp_path, device):
        rows = gb.Prioritized(gb.SegmentSampler(source, 3), alpha=1, seed=0)
        draw = rows.draw(99)
        rows.update(draw.ids, draw.batch.rewards[:, 0])
        rows.load_state_dict(rows.state_dict())
        firsts = to_host(rows.sample(3000).rewards)[:, 0]
        assert chi_square(firsts, {x: x for x in (1, 2, 11, 21, 31)}) < 4

        whole = gb.Prioritized(gb.EpisodeSampler(source), alpha=1, seed=0)
        draw = whole.draw(99)
        whole.update(draw.ids, np.repeat(draw.runs + 1, to_host(draw.batch.lengths)))
        whole.load_state_dict(whole.state_dict())
        draw = whole.draw(3000, beta=1)
        assert chi_square(draw.runs, {0: 1, 1: 2, 2: 3, 3: 4}) < 4
        np.testing.assert_allclose(to_host(draw.weights), 1 / (draw.runs + 1), rtol=1e-6)


@pytest.mark.parametrize("make", [gb.EpisodeSampler, lambda x: gb.SegmentSampler(x, 2)])
@pytest.mark.parametrize("is_live", [False, True])
def test_mixtures(make, is_live):
    first = four_runs()
    second = runs([[101, 102, 103]], [TERMINAL], np.float32([101, 102]))
    second = second.with_episode_infos(**{MISSING: [True]}).with_agent_infos(x=np.ones(2))
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9)
    buffer.extend(second)
    members = [make(first), make(buffer if is_live else second)]
    mixture = gb.Mixture(members, [3, 1], seed=0)
    draw = mixture.draw(8)
    assert [bool(x.rewards.max() > 100) for x in draw.batch.evolve()] == [False] * 6 + [True] * 2
    buffer.update(draw.ids, agent_infos={"x": to_host(draw.batch.rewards)})
    assert buffer.to_trajectories().agent_infos["x"].tolist() == ([101, 102] if is_live else [1, 1])
    assert len(mixture.sample(1).evolve()) == 1
    wanted = type(draw.batch).concatenate(members[1][0], members[0][[2, 0]], fill_missing=True)
    assert mixture[[len(mixture) - 1, 2, 0]] == wanted
    prioritized = gb.Prioritized(members[1])
    assert gb.Mixture([members[0], prioritized], [1, 1]).draw(6).weights.tolist() == [1] * 6


def test_a_loader_makes_passes_over_rows_and_runs():
    torch = pytest.importorskip("torch")
    from garage_batches.torch import BatchDataset

    for sampler in (gb.SegmentSampler(four_runs(), 3), gb.EpisodeSampler(four_runs())):
        dataset = BatchDataset(sampler, 2, shuffle=False)
        parts = list(torch.utils.data.DataLoader(dataset, batch_size=None))
        assert type(parts[0]).concatenate(*parts) == sampler[:].to("cpu")


def test_refusals():
    batch, empty = four_runs(), gb.TrajectoryBuffer(SCALAR_SPEC, 9)
    with pytest.raises(ValueError, match="a row has 7 steps, but at most 6 follow one another"):
        gb.SegmentSampler(batch, 7)
    with pytest.warns(gb.DataWarning, match=r"3 of the 9 steps \(the first is in run 3\)"):
        gb.SegmentSampler(batch, 4)
    with pytest.raises(ValueError, match="none of the 1 runs both begins at a reset and ends"):
        gb.EpisodeSampler(batch[2], complete=True)
    with pytest.raises(ValueError, match="the source has 4 runs"):
        gb.EpisodeSampler(batch, weights=np.ones(9))
    with pytest.raises(ValueError, match=r"rewards is of shape \(2,\) in sampler 0"):
        gb.Mixture([gb.SegmentSampler(batch, 2), gb.SegmentSampler(batch, 3)], [1, 1])
    for make in (gb.EpisodeSampler, lambda x, **k: gb.SegmentSampler(x, 2, **k)):
        with pytest.raises(ValueError, match="empty"):
            make(batch[:0])
        with pytest.raises(ValueError, match="empty"):
            make(empty).sample(1)
        with pytest.raises(ValueError, match="keep changing"):
            make(empty, weights=[1])
        for unordered in (batch.to_time_steps(), gb.ReplayBuffer(SCALAR_SPEC, 9)):
            with pytest.raises(TypeError, match="needs runs of steps"):
                make(unordered)


def live_calls(buffer, num_envs, rng, calls):
    """Add calls whose observations are all distinct, with ends and cuts, and yield after each."""
    numbers = iter(np.arange(1, 9 * calls * num_envs, dtype=np.float32).reshape(-1, 1))

    def fresh():
        return np.concatenate([next(numbers) for _ in range(num_envs)])

    buffer.start(fresh())
    for _ in range(calls):
        luck, seen = rng.random(num_envs), fresh()
        buffer.add(np.zeros(num_envs, int), seen, seen, luck < 0.15, luck < 0.3)
        yield
        if (luck < 0.36).any():
            buffer.start(fresh(), mask=luck < 0.36)


@pytest.mark.parametrize(("num_envs", "capacity"), [(1, 17), (3, 40), (2, 500)])
def test_over_a_buffer_they_draw_what_they_would_over_its_runs(num_envs, capacity):
    buffer = gb.TrajectoryBuffer(
        SCALAR_SPEC, capacity, num_envs=num_envs, autoreset_mode="Disabled"
    )
    rows = gb.SegmentSampler(buffer, 4, seed=0)
    stacked = gb.SegmentSampler(buffer, 4, frames=gb.FrameStack(3), seed=0)
    whole = [gb.EpisodeSampler(buffer, complete=x, seed=0) for x in (False, True)]
    twins = {x: gb.Prioritized(x, seed=0) for x in (rows, stacked, *whole)}

    def draws(sampler, places):
        """Those of a sampler and of its twin, each of which comes to every one of these places."""
        assert len(sampler) == len(places)
        for drawing in (sampler, twins[sampler]):
            if not places:
                with pytest.raises(ValueError, match="nothing to sample"):
                    drawing.sample(1)
                continue
            draw = drawing.draw(16 * len(places))
            found = list(zip(draw.runs.tolist(), draw.steps.tolist(), strict=True))
            assert set(found) == set(places)
            yield draw.batch[:12], found[:12]

    for _ in live_calls(buffer, num_envs, np.random.default_rng(1), 40):
        held = buffer.to_trajectories()
        wanted = plain_rows(held, 4)
        assert not wanted or rows[:] == plain_segment(held, list(wanted.values()))
        for batch, places in draws(rows, wanted):
            assert batch == plain_segment(held, [wanted[x] for x in places])
        for batch, places in draws(stacked, plain_rows(held, 4, lookback=2)):
            latest = plain_segment(held, [wanted[x] for x in places]).observations
            assert np.array_equal(batch.observations[..., -1], latest)
        is_whole = held.from_reset & (held.step_types[np.cumsum(held.lengths) - 1] >= TERMINAL)
        for sampler, kept in zip(whole, (range(len(held)), np.flatnonzero(is_whole)), strict=True):
            for batch, places in draws(sampler, [(run, 0) for run in kept]):
                assert batch == held[[run for run, _ in places]]


def test_a_buffer_of_long_runs_draws_each_equally():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 2000)
    buffer.extend(numbered([900, 3, 600]))
    sampler = gb.EpisodeSampler(buffer, seed=0)
    drawn = np.concatenate([sampler.draw(3).runs for _ in range(100)])
    assert chi_square(drawn, {0: 1, 1: 1, 2: 1}) < 4
