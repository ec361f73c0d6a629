"""Sampling from a device, and to one."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import leaves
from garage_batches.core.schema import contents
from tests.sampling.plain import numbered, segment

SAMPLERS = {
    "transitions": gb.TransitionSampler,
    "unordered": lambda x, **options: gb.TransitionSampler(x.to_time_steps(), gamma=0.5, **options),
    "n-step": lambda x, **options: gb.TransitionSampler(x, n_steps=3, gamma=0.5, **options),
    "stacks": lambda x, **options: gb.TransitionSampler(x, frames=gb.FrameStack(3), **options),
    "windows": lambda x, **options: gb.WindowSampler(x, 2, **options),
    "zero": lambda x, **options: gb.WindowSampler(x, 4, padding="zero", **options),
    "repeat": lambda x, **options: gb.WindowSampler(x, 4, padding="repeat", **options),
}
each_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def depth_runs(dtype=np.uint16):
    """Runs that see the greatest values of an unsigned dtype, with text among their infos."""
    batch = numbered(
        [3, 2, 4], env_infos={"name": list("abcdefghi")}, episode_infos={"n": [1, 2, 3]}
    )
    top = np.iinfo(dtype).max
    space = spaces.Dict(depth=spaces.Box(0, top, (), dtype))
    seen = {
        name: {"depth": dtype(top) - getattr(batch, name).astype(dtype)}
        for name in ("observations", "last_observations")
    }
    return batch.evolve(env_spec=gb.EnvSpec(space, spaces.Discrete(2)), **seen)


@each_sampler
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_samples_are_the_same_wherever_the_source_is_and_wherever_they_go(make, dtype, device):
    batch = depth_runs(dtype)
    expected = make(batch, seed=0).sample(32).to(device)
    for source, target in ((batch, device), (batch.to(device), None), (batch.to("cpu"), device)):
        sample = make(source, seed=0, device=target).sample(32)
        assert sample == expected
        assert sample.observations["depth"].device == sample.rewards.device == device


@each_sampler
def test_no_sample_makes_the_host_wait(make, device, waits):
    samplers = make(depth_runs().to(device)), make(depth_runs(), device=device)
    with waits() as waited:
        for sampler in samplers:
            sampler.sample(32)
    assert waited == []


@each_sampler
def test_each_tensor_of_a_sample_is_its_own(make, torch, device):
    batch = numbered([3, 2, 4])
    for sampler in (make(batch, device=device), make(batch.to(device))):
        before, sample = sampler[:], sampler[:]
        tensors = [x for _, x in leaves(contents(sample)) if x is not None]
        for position, x in enumerate(tensors):
            others = [(y.tolist(), y._version) for y in tensors[position + 1 :]]
            x.zero_()
            assert others == [(y.tolist(), y._version) for y in tensors[position + 1 :]]
        assert sampler[:] == before


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_leaves_are_indexed_and_replayed(dtype, device):
    batch = depth_runs(dtype)
    moved = batch.to(device)
    assert moved[[2, 0]] == batch[[2, 0]].to(device)
    assert next(gb.minibatches(moved, 4, seed=0)) == next(gb.minibatches(batch, 4, seed=0)).to(
        device
    )
    assert (
        moved.padded_observations["depth"].tolist() == batch.padded_observations["depth"].tolist()
    )
    buffers = [gb.ReplayBuffer(batch.env_spec, 5, seed=0) for _ in range(2)]
    buffers[0].add(batch)
    buffers[1].add(moved)
    assert buffers[1].sample_timesteps(8) == buffers[0].sample_timesteps(8).to(device)


def test_a_replay_buffer_does_not_make_the_host_wait(device, waits):
    steps = depth_runs().to(device).to_time_steps()
    buffer = gb.ReplayBuffer(steps.env_spec, 12)
    with waits() as waited:
        buffer.add(steps)
        buffer.add(steps)
        buffer.sample_timesteps(8)
    assert waited == []


@pytest.mark.real_device
def test_a_replay_buffer_is_not_tied_to_inference_mode_or_to_a_graph(torch, device):
    batch = numbered([2])
    buffer = gb.ReplayBuffer(batch.env_spec, 2)
    with torch.inference_mode():
        buffer.add(batch.to(device))
    tracked = batch.to(device)
    tracked.rewards.requires_grad_()
    buffer.add(tracked)
    rewards = buffer.sample_timesteps(4).rewards
    assert not rewards.requires_grad and not rewards.is_inference()


def test_a_segments_endings_come_to_the_host_once(device, waits):
    moved = segment().to(device)
    with waits() as waited:
        results = moved.last_observations, moved.timeout_observations, moved.to_trajectories()
        assert moved.num_steps == len(moved.to_time_steps()) == 7
    assert len(waited) == 1
    assert results[0].tolist() == [12, 25]


def test_a_device_without_float64(torch, device_without_float64):
    batch = numbered([3, 2])
    moved = batch.to(device_without_float64, dtype=torch.float32)
    assert "mean 1004.5, min 6, max 2003" in moved.summary()
    assert moved.total_rewards.tolist() == [6, 2003]
    assert gb.n_step(moved, 2, gamma=0.5).rewards.tolist() == [2, 3.5, 3, 1502, 1002]
