"""Samplers and buffers give each component what they would give it alone."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import TERMINAL
from tests.rewards.samples import add_step_by_step, component, paying, with_rewards


def live(batch, **options):
    buffer = gb.TrajectoryBuffer(batch.env_spec, batch.num_steps + 5, **options)
    add_step_by_step(buffer, batch)
    add_step_by_step(buffer, batch)  # which wraps the ring
    return buffer


def stored(batch, folder):
    gb.save(batch, folder)
    return gb.Dataset(folder)


def extended(batch, _):
    (buffer := gb.TrajectoryBuffer(batch.env_spec, 200)).extend(batch)
    return buffer


SOURCES = {
    "batch": lambda batch, _: batch,
    "live": lambda batch, _: live(batch),
    "extended": extended,
    "dataset": stored,
}
SAMPLERS = {
    "steps": gb.TransitionSampler,
    **{
        f"{n} steps": lambda x, n=n, **k: gb.TransitionSampler(x, n_steps=n, gamma=0.5, **k)
        for n in (3, 10, 40)
    },
    "stacks": lambda x, **k: gb.TransitionSampler(
        x, n_steps=3, gamma=0.5, frames=gb.FrameStack(2), **k
    ),
    "windows": lambda x, **k: gb.WindowSampler(x, 3, padding="zero", **k),
    "segments": lambda x, **k: gb.SegmentSampler(x, 3, **k),
    "episodes": gb.EpisodeSampler,
    "prioritized": lambda x, **k: gb.Prioritized(gb.TransitionSampler(x, gamma=0.5), **k),
    "mixture": lambda x, **k: gb.Mixture([gb.WindowSampler(x, 2)] * 2, [1, 1], **k),
}


@pytest.mark.parametrize("shape", [(3,), (2, 1)])
@pytest.mark.parametrize("source", SOURCES)
def test_each_component_is_sampled_as_it_would_be_alone(source, shape, tmp_path):
    batch = paying(shape, (45, 4, 3))
    together = SOURCES[source](batch, tmp_path / "all")
    for i, entry in enumerate(np.ndindex(shape)):
        alone = SOURCES[source](component(batch, entry), tmp_path / str(i))
        for name, sampler in SAMPLERS.items():
            ours, theirs = (sampler(x, seed=0).draw(3) for x in (together, alone))
            assert ours.batch.rewards.shape == (*theirs.batch.rewards.shape, *shape), name
            assert np.allclose(ours.batch.rewards[..., *entry], theirs.batch.rewards), name
            assert np.array_equal(ours.batch.step_types, theirs.batch.step_types), name
            assert ours.ids.shape == theirs.ids.shape, name


@pytest.mark.parametrize("n", [2, 10, 40])
def test_n_step_sums_equal_a_plain_loop(n):
    batch = paying((2, 3), (45, 4, 3))
    expected = [
        sum(0.9**i * x for i, x in enumerate(run.rewards[t : t + n]))
        for run in batch
        for t in range(run.num_steps)
    ]
    steps = gb.n_step(batch, n, gamma=0.9)
    np.testing.assert_allclose(steps.rewards, expected, rtol=1e-5)
    assert steps.discounts.shape == (52,)


def test_a_device_sums_and_stores_them_too(device):
    batch = paying((2,))
    sums = gb.n_step(batch.to(device), 2, gamma=0.5).rewards
    assert sums[2:5].tolist() == [[8.5, 10], [7, 8], [14.5, 16]]
    ours, theirs = (
        gb.TransitionSampler(buffer, n_steps=2, gamma=0.5, seed=0).sample(9).rewards.tolist()
        for buffer in (live(batch, device=device), live(batch))
    )
    assert ours == theirs


def test_a_builder_takes_tensors_and_zeroes_the_calls_that_reset(torch, device):
    builder = gb.SegmentBuilder(
        paying((3,)).env_spec, 2, 2, autoreset_mode="NextStep", device=device
    )
    seen, actions = torch.zeros(2, device=device), torch.zeros(2, dtype=int, device=device)
    ended = torch.tensor([[True, False], [False, False]], device=device)
    builder.start(seen)
    for terminated in ended:
        builder.add(actions, seen, torch.ones(2, 3, device=device), terminated, ended[1])
    assert builder.build().rewards.tolist() == [[[1] * 3, [0] * 3], [[1] * 3] * 2]


def test_one_component_paid_in_a_supposed_reset_is_noticed():
    builder = gb.SegmentBuilder(paying((3,)).env_spec, 2, 2)
    seen, no = np.zeros(2, np.float32), np.zeros(2, bool)
    builder.start(seen)
    builder.add([0, 0], seen, np.ones((2, 3)), [False, True], no)
    with pytest.raises(gb.BatchError, match=r"environment 1.*pays a reward"):
        builder.add([0, 0], seen, [[1, 1, 1], [0, 0, 1]], no, no)


def test_a_scalar_is_not_broadcast_to_a_vector():
    buffer = gb.TrajectoryBuffer(paying((2,)).env_spec, 10)
    buffer.start(0.0)
    with pytest.raises(gb.BatchError, match=r"At step 0.*reward_shape is \(2,\)"):
        buffer.add(0, 0.0, 1.0, False, False)


def test_buffers_are_saved_and_pickled_with_them(tmp_path):
    batch = paying((2,))
    buffer = live(batch)
    assert buffer.total_rewards[-3:].tolist() == batch.total_rewards.tolist()
    buffer.save(tmp_path / "runs")
    for copy in (gb.TrajectoryBuffer.load(tmp_path / "runs"), pickle.loads(pickle.dumps(buffer))):
        assert copy.to_trajectories() == buffer.to_trajectories()
    ring = gb.ReplayBuffer(batch.env_spec, 5)
    ring.add(batch)
    drawn = pickle.loads(pickle.dumps(ring)).sample_timesteps(200).rewards
    assert np.unique(drawn, axis=0).tolist() == batch.rewards[4:].tolist()


@pytest.mark.parametrize("sampler", ["steps", "windows", "segments", "episodes"])
def test_a_mixture_refuses_rewards_of_two_shapes(sampler):
    samplers = [SAMPLERS[sampler](paying(shape, (5, 4, 3))) for shape in ((2,), ())]
    with pytest.raises(ValueError, match="rewards"):
        gb.Mixture(samplers, [1, 1])


def test_hindsight_gives_every_component():
    goal = spaces.Box(0, 9, (1,))
    spec = gb.EnvSpec(spaces.Dict(achieved_goal=goal, desired_goal=goal), spaces.Discrete(1))
    seen = {"achieved_goal": [[0.0], [1.0], [2.0], [3.0]], "desired_goal": [[9.0]] * 4}
    path = {"observations": seen, "actions": [0] * 3, "rewards": [0] * 3, "step_types": [0, 1, 3]}
    batch = with_rewards(gb.EpisodeBatch.from_list(spec, [path]), np.zeros((3, 2)))

    def reward_fn(achieved, desired, _):
        return np.c_[achieved == desired, achieved - desired]

    expected = [[0, -2], [0, -1], [1, 0]]
    assert gb.relabel_goals(batch, reward_fn, strategy="final").rewards.tolist() == expected
    goals = gb.Hindsight(reward_fn, strategy="final", share=1)
    draw = gb.TransitionSampler(batch, goals=goals, seed=0).draw(8)
    assert draw.batch.rewards.tolist() == [expected[t] for t in draw.steps]
    assert TERMINAL not in draw.batch.step_types
    with pytest.raises(gb.BatchError, match=r"must return shape \(3, 2\)"):
        gb.relabel_goals(batch, lambda achieved, *_: achieved[:, 0], strategy="final")
