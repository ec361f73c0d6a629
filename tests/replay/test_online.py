"""What a learner asks of a buffer between two calls."""

import copy

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, two_episodes
from tests.collect.envs import DISABLED, MODES, NESTED, NEXT, counters, lists, seen
from tests.interrupts import at_every_line
from tests.replay.test_trajectory_buffer import counting, played


@pytest.mark.parametrize("capacity", [6, 7, 8, 40])
def test_it_measures_its_runs_as_their_copy_does(capacity):
    buffer = played(NESTED, capacity=capacity)[0]
    held = buffer.to_trajectories()
    assert len(buffer) == len(held)
    assert buffer.lengths.tolist() == held.lengths.tolist()
    assert buffer.total_rewards.tolist() == held.total_rewards.tolist()


def test_an_empty_buffer_has_no_runs():
    buffer = counting()
    assert len(buffer) == len(buffer.lengths) == len(buffer.total_rewards) == 0


@pytest.mark.parametrize("reads_every", [1, 2, 99])
@pytest.mark.parametrize("mode", MODES)
def test_each_run_has_the_infos_of_its_own_reset_and_steps(mode, reads_every, tmp_path):
    infos = {"step_info": lambda n: {"count": n}, "reset_info": lambda n: {"start": n}}
    env = counters([1, 5, -2, 1], [-7, 3], mode=mode, **infos)
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 24, num_envs=2, autoreset_mode=mode)
    buffer.start(*env.reset())
    for t in range(1, 41):
        buffer.add([0, 0], *(outcome := env.step([0, 0])))
        if mode is DISABLED and (ended := outcome[2] | outcome[3]).any():
            buffer.start(*env.reset(options={"reset_mask": ended}), mask=ended)
        if t in (1, 2, 9):
            buffer = copy.deepcopy(buffer)
        if t % reads_every == 0 or t == 40:
            steps = gb.TransitionSampler(buffer)[:]
            assert steps == buffer.to_trajectories().to_time_steps()
            assert lists(steps.episode_infos) == {"start": (steps.observations // 10 * 10).tolist()}
            assert lists(steps.env_infos) == {"count": steps.next_observations.tolist()}


def test_a_later_start_replaces_the_infos_of_a_run_with_no_step():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 20)
    for first, infos in ((1, {"mask": [1, 0]}), (2, None), (3, {"mask": [0, 1]})):
        buffer.start(9.0, {"mask": [1, 1]})
        buffer.start(first, infos)
        buffer.add(0, 0.0, 0.0, False, False)
    infos = lists(buffer.to_trajectories().episode_infos_by_episode)
    assert infos == {"mask": [[1, 0], [0, 0], [0, 1]], "_mask": [True, False, True]}


def test_reset_infos_and_copies_stay_on_the_device(torch, device):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9, num_envs=1, autoreset_mode=NEXT, device=device)
    buffer.start([1], {"mask": torch.tensor([7], device=device)})
    buffer = copy.deepcopy(buffer)
    buffer.add([0], [2], [0], [True], [False])
    buffer.add([0], [3], [0], [False], [False], {"mask": torch.tensor([8], device=device)})
    assert len(buffer) == 1
    buffer.add([0], [4], [0], [False], [False])
    masks = copy.deepcopy(buffer).to_trajectories().episode_infos_by_episode["mask"]
    assert (masks.tolist(), masks.device) == ([7, 8], device)


def recurrent(steps=5, device=None):
    """It holds the steps from `steps - 5` on, and each has its observation as its state."""
    buffer = counting(capacity=6, device=device)
    for t in range(steps):
        add_step(buffer, t)
    return buffer


def add_step(buffer, t):
    state = np.float32([t]), np.float32([-t])
    buffer.add(0, t + 1.0, 1.0, False, False, agent_infos={"state": state, "value": t})


def states(buffer):
    return buffer.to_trajectories().agent_infos["state"][..., 0].tolist()


def test_an_update_writes_to_the_steps_that_are_still_held():
    buffer = recurrent()
    sampler = gb.TransitionSampler(buffer, seed=0)
    draw = sampler.draw(60)
    add_step(buffer, 5)
    add_step(buffer, 6)
    new = draw.batch.observations.reshape(3, 20, 1) + np.float32(100)
    buffer.update(draw.ids.reshape(3, 20), agent_infos={"state": (new, 2 * new)})
    assert states(buffer) == [[102, 204], [103, 206], [104, 208], [5, -5], [6, -6]]
    assert sampler[:].agent_infos["value"].tolist() == [2, 3, 4, 5, 6]


def test_the_last_value_of_an_id_stays_and_is_not_rounded():
    buffer = recurrent()
    sampler = gb.TransitionSampler(buffer, seed=0)
    draw = sampler.draw(1)
    buffer.update([*draw.ids, *draw.ids, -1], agent_infos={"value": [9, 0.5, 7]})
    expected = [0.5 if t == draw.steps[0] else t for t in range(5)]
    assert sampler[:].agent_infos["value"].tolist() == expected


def test_an_update_takes_tensors_that_have_gradients(torch, device):
    for buffer in (recurrent(), recurrent(device=device)):
        ids = gb.TransitionSampler(buffer, seed=0).draw(60).ids
        new = torch.ones((60, 2, 1), device=device, requires_grad=True)
        buffer.update(ids, agent_infos={"state": new * 2})
        assert states(buffer) == [[2, 2]] * 5


@pytest.mark.parametrize(
    ("ids", "infos", "message"),
    [
        ([1], {"value": [7], "sate": [1]}, r"\['sate'\] is not in the buffer"),
        ([1], {"state": np.ones((1, 3))}, r"shape \(3,\) for each step, but .* \(2, 1\)"),
        ([1], {"value": ["a"]}, "has text"),
        ([1, 2], {"value": [7]}, r"has shape \(1,\), but ids has \(2,\)"),
        ([1.0], {"value": [7]}, "must be a draw's ids"),
        ([1, 6], {"value": [7, 7]}, "ids has 6, which no step"),
    ],
)
def test_a_refused_update_changes_nothing(ids, infos, message):
    buffer = recurrent()
    with pytest.raises(ValueError, match=message):
        buffer.update(ids, agent_infos=infos)
    assert buffer.to_trajectories() == recurrent().to_trajectories()


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: (add_step(buffer, 7), len(buffer)),
        lambda buffer: buffer.update([6, 7], agent_infos={"value": [0.5, 0.5]}),
    ],
)
def test_an_interrupt_leaves_all_of_a_learners_call_or_none(call):
    def make():
        len(buffer := recurrent(7))
        return buffer

    def outcome(buffer):
        buffer.add(0, 50.0, 1.0, False, False)
        steps = gb.TransitionSampler(buffer)[:]
        return seen(buffer.to_trajectories()), lists(steps.agent_infos)

    call(finished := make())
    allowed = outcome(make()), outcome(finished)
    for interrupt in at_every_line("replay/", "collect/step_storage"):
        buffer = make()
        with interrupt:
            call(buffer)
        assert outcome(buffer) in allowed, interrupt


def test_the_rewards_of_a_wider_batch_reach_a_sampler_that_was_made_before():
    buffer = counting(steps=1)
    sampler = gb.TransitionSampler(buffer, n_steps=2, gamma=1)
    assert sampler[:].rewards.tolist() == [1]
    buffer.extend(two_episodes().evolve(rewards=np.full(7, 2.0**-200)))
    assert sampler[1].rewards.tolist() == [2.0**-199]


def test_a_setting_that_would_do_nothing_is_refused():
    collector = gb.Collector(counters([1]), lambda _: [0])
    for target in (counting(), collector, gb.SegmentBuilder(SCALAR_SPEC, 1, 1)):
        with pytest.raises(AttributeError, match="would do nothing"):
            target.device = "cpu"


def with_states(first, dtype=np.float32):
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9)
    buffer.start(first)
    for t in range(3):
        buffer.add(0, first + t + 1, 1.0, False, False, agent_infos={"state": dtype(-1)})
    return buffer


@pytest.mark.parametrize("prioritized", [None, 0, 1, 2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_each_buffer_takes_only_its_own_of_a_mixtures_ids(prioritized, is_nested):
    sources = [with_states(10.0), with_states(20.0), with_states(30.0).to_trajectories()]
    members = [gb.TransitionSampler(x) for x in sources]
    if prioritized is not None:
        members[prioritized] = chosen = gb.Prioritized(members[prioritized], seed=0)
    members = [gb.Mixture(members[:2], [1, 1]), members[2]] if is_nested else members
    draw = gb.Mixture(members, [1] * len(members), seed=0).draw(200)
    seen = draw.batch.observations
    for first, buffer in zip((10, 20), sources, strict=False):
        buffer.update(draw.ids, agent_infos={"state": seen})
        assert (buffer.to_trajectories().agent_infos["state"] - first).tolist() == [0, 1, 2]
    if prioritized is not None:
        wanted = 10 * prioritized + 11
        chosen.update(draw.ids, seen == wanted)
        assert set(chosen.sample(50).observations.tolist()) == {wanted}


@pytest.mark.parametrize("value", [np.float64(0.1), np.int64(3)])
def test_an_update_keeps_the_dtype_of_stored_floats(value):
    buffer = with_states(0.0)
    ids = gb.TransitionSampler(buffer, seed=0).draw(50).ids
    buffer.update(ids, agent_infos={"state": np.full(50, value)})
    with pytest.raises(gb.BatchError, match="too large for the buffer's float32"):
        buffer.update(ids, agent_infos={"state": np.full(50, 1e39)})
    states = buffer.to_trajectories().agent_infos["state"]
    assert (states.dtype, states.tolist()) == (np.float32, [np.float32(value)] * 3)


@pytest.mark.parametrize("position", [0, 1])
def test_a_mixture_waits_to_see_whether_an_empty_ring_will_have_discounts(position):
    def mixed(ring):
        members = [gb.TransitionSampler(two_episodes(), n_steps=2, gamma=0.5)]
        members.insert(position, gb.TransitionSampler(ring))
        return gb.Mixture(members, [1, 1], seed=0)

    summed, plain = gb.ReplayBuffer(SCALAR_SPEC, 9), gb.ReplayBuffer(SCALAR_SPEC, 9)
    good, bad = mixed(summed), mixed(plain)
    summed.add(gb.n_step(two_episodes(), 2, gamma=0.5))
    plain.add(two_episodes())
    assert set(good.sample(200).discounts.tolist()) == {0, 0.25, 0.5}
    with pytest.raises(ValueError, match="discounts"):
        bad.sample(2)
