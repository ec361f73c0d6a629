"""Observation and action types flow from a source through every sampler and transform."""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

import garage_batches as gb
from garage_batches.torch import from_tensordict, to_tensordict
from garage_batches.typing import Sampler
from typing_tests.usage import Choices, Seen

Steps = gb.TimeStepBatch[Seen, Choices]
Episodes = gb.EpisodeBatch[Seen, Choices]
Runs = gb.TrajectoryBatch[Seen, Choices]


def transitions(episodes: Episodes, segment: gb.SegmentBatch[Seen, Choices], steps: Steps) -> None:
    assert_type(gb.n_step(episodes, 3, gamma=0.9), Steps)
    assert_type(gb.n_step(segment, 3, gamma=0.9).rewards, NDArray[Any])
    assert_type(gb.TransitionSampler(episodes, weights=[1, 2]).sample(8), Steps)
    assert_type(gb.TransitionSampler(steps, frames=gb.FrameStack(2))[:3], Steps)
    assert_type(gb.TransitionSampler(segment, device="cuda").sample(8).rewards, torch.Tensor)
    assert_type(gb.TransitionSampler(episodes.to("cuda")).sample(8).rewards, torch.Tensor)
    assert_type(next(gb.minibatches(segment, 8)), Steps)
    assert_type(next(gb.sequence_minibatches(episodes, 8)), Episodes)
    gb.TransitionSampler([episodes])  # type: ignore[call-overload]


def windows(episodes: Episodes, steps: Steps) -> None:
    sampler = gb.WindowSampler(episodes, 3)
    assert_type(sampler.sample(8), gb.WindowBatch[Seen, Choices])
    assert_type(sampler.sample(8).rewards, NDArray[Any])
    assert_type(sampler.sample(8).to("cuda").valids["actions"], torch.Tensor)
    chunks = gb.WindowSampler(episodes, offsets={"actions": range(4)}, device="cuda")
    assert_type(chunks[0].rewards, torch.Tensor)
    gb.WindowSampler(steps, 3)  # type: ignore[call-overload]


def windows_by_key(episodes: Episodes) -> None:
    sampler = gb.WindowSampler(
        episodes,
        offsets={"observations": {"speed": [-1, 0]}, "actions": range(16)},
        padding="repeat",
        max_padding=(1, 7),
        weights=episodes.rewards,
    )
    assert_type(sampler[0], gb.WindowBatch[Seen, Choices])
    assert_type(gb.WindowBatch.concatenate(sampler[0], sampler[1]).rewards, NDArray[Any])
    gb.WindowSampler(episodes, 3, max_padding=7)  # type: ignore[call-overload]


def draws_and_mixtures(episodes: Episodes, steps: Steps) -> None:
    mixture = gb.Mixture([gb.TransitionSampler(episodes), gb.TransitionSampler(steps)], [1, 1])
    assert_type(mixture.sample(8), Steps)
    assert_type(mixture.draw(8).batch, Steps)
    assert_type(gb.WindowSampler(episodes, 3).draw(8).runs, NDArray[np.int64])
    gb.Mixture([episodes], [1])  # type: ignore[arg-type]


def maps(episodes: Episodes) -> None:
    windows = gb.WindowSampler(episodes, 3)
    mapped = windows.map(lambda batch: batch.evolve(rewards=-batch.rewards))
    mapped = mapped.map(gb.Normalizer.fit(mapped, "actions", axes=(0, 1)).apply)
    assert_type(gb.Mixture([mapped, windows], [1, 1]).sample(8), gb.WindowBatch[Seen, Choices])
    assert_type(gb.Prioritized(mapped).draw(8).batch, gb.WindowBatch[Seen, Choices])
    windows.map(3)  # type: ignore[arg-type]


def parts_of_runs(
    episodes: Episodes, segment: gb.SegmentBatch[Seen, Choices], steps: Steps
) -> None:
    assert_type(gb.crop(episodes, starts=1, stops=[5, 6]), Runs)
    assert_type(gb.step_numbers(episodes), NDArray[Any])
    assert_type(gb.step_numbers(segment.to("cuda")), torch.Tensor)
    assert_type(episodes.with_episode_infos(won=[True]), Episodes)
    assert_type(segment[:, 2:4], gb.SegmentBatch[Seen, Choices])
    gb.crop(steps)  # type: ignore[arg-type]


def any_sampler(sampler: Sampler[Steps], episodes: Episodes) -> None:
    assert_type(sampler.sample(1).observations, Seen)
    any_sampler(gb.TransitionSampler(episodes), episodes)


def transforms(episodes: Episodes, segment: gb.SegmentBatch[Seen, Choices]) -> None:
    assert_type(gb.train_val_split(episodes, 0.1, seed=0), tuple[Episodes, Episodes])
    assert_type(gb.train_val_split(segment, 0.1, seed=0), tuple[Runs, Runs])
    assert_type(gb.FrameStack(4).apply(episodes), Episodes)
    assert_type(gb.relabel_goals(episodes, lambda a, b, infos: a == b, strategy="final"), Steps)
    assert_type(episodes.evolve(rewards=episodes.rewards * 2).with_agent_infos(x=[1]), Episodes)
    assert_type(episodes.to("cuda"), gb.EpisodeBatch[Any, Any, torch.Tensor])
    assert_type(segment.to("cuda", dtype=torch.float32).masks, torch.Tensor)


def replay(episodes: Episodes) -> None:
    buffer = gb.ReplayBuffer(episodes.env_spec, 100)
    buffer.add(episodes)
    assert_type(buffer.sample_timesteps(8), Steps)
    on_device: gb.ReplayBuffer[Any, Any, torch.Tensor] = gb.ReplayBuffer(episodes.env_spec, 100)
    assert_type(on_device.sample_timesteps(8).rewards, torch.Tensor)


def segments_and_episodes(episodes: Episodes, steps: Steps) -> None:
    assert_type(gb.SegmentSampler(episodes, 64).sample(8), gb.SegmentBatch[Seen, Choices])
    assert_type(gb.SegmentSampler(episodes, 64, device="cuda").sample(8).masks, torch.Tensor)
    assert_type(gb.EpisodeSampler(episodes, complete=True).draw(8).batch, Runs)
    assert_type(gb.Prioritized(gb.EpisodeSampler(episodes)).sample(8), Runs)
    gb.SegmentSampler(steps, 64)  # type: ignore[call-overload]


def hindsight(episodes: Episodes) -> None:
    goals = gb.Hindsight(lambda achieved, desired, infos: achieved == desired, share=0.8)
    assert_type(gb.TransitionSampler(episodes, goals=goals).sample(8), Steps)
    gb.Hindsight(goals.reward_fn, strategy="past")  # type: ignore[arg-type]


def torchrl(episodes: Episodes) -> None:
    batch = from_tensordict(to_tensordict(episodes), episodes.env_spec)
    assert_type(batch, gb.TrajectoryBatch | gb.SegmentBatch)
