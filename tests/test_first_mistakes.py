"""The calls that people get wrong at first each say what to do instead."""

from types import SimpleNamespace

import gymnasium as gym
import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, two_episodes
from tests.sampling.plain import segment

BATCH = two_episodes()


def test_concatenating_onto_an_instance_is_refused_if_that_leaves_it_out():
    first, second = BATCH.split()
    with pytest.raises(gb.BatchError, match=r"EpisodeBatch\.concatenate\(a, b\)"):
        first.concatenate(second)
    assert first.concatenate(first, second, fill_missing=True) == BATCH
    assert first.concatenate(*first.split()) == first
    assert gb.EpisodeBatch.concatenate(second) == second


@pytest.mark.parametrize("second", [{"mean": 0.5}, None])
def test_a_policy_that_returns_a_pair_is_pointed_to_policy_step(second):
    collector = gb.Collector(gym.make("CartPole-v1"), lambda _: (0, second))
    with pytest.raises(gb.BatchError, match="go in a PolicyStep") as caught:
        collector.episodes(1)
    assert caught.value.field == "actions"


def test_a_wrong_action_that_is_no_pair_is_not():
    with pytest.raises(gb.BatchError) as caught:
        gb.Collector(gym.make("CartPole-v1"), lambda _: 7).episodes(1)
    assert "PolicyStep" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: gb.TransitionSampler(BATCH, frames=4), r"FrameStack\(4\)"),
        (lambda: gb.EnvSpec.from_env("CartPole-v1"), "needs an environment"),
        (lambda: gb.Collector(SimpleNamespace(possible_agents=["a"]), print), "JointEnv"),
        (lambda: gb.Collector(SimpleNamespace(num_envs=2), print), "SegmentBuilder"),
        (lambda: gb.TimeStepBatch.from_episode_batch([BATCH]), "needs a batch"),
        (lambda: gb.flatten(SCALAR_SPEC.observation_space, BATCH), r"batch\.observations"),
        (lambda: gb.Normalizer.fit(BATCH).merge(BATCH), "needs a Normalizer"),
        (lambda: gb.save(gb.WindowSampler(BATCH, 2)[:], "x"), "pass the runs"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, remedy):
    with pytest.raises(TypeError, match=remedy):
        call()


def test_a_saved_segment_is_told_how_to_be_a_data_set(tmp_path):
    gb.save(segment(), tmp_path / "rows")
    with pytest.raises(gb.StorageError, match=r"save its to_trajectories\(\)"):
        gb.Dataset(tmp_path / "rows")
    gb.save(segment().to_trajectories(), tmp_path / "runs")
    assert gb.Dataset(tmp_path / "runs").lengths.tolist() == [2, 1, 4]


def test_paths_need_a_spec_and_not_an_environment():
    with pytest.raises(gb.BatchError, match="env_spec must be an EnvSpec"):
        gb.EpisodeBatch.from_list(gym.make("CartPole-v1"), BATCH.to_list())


def test_a_batch_tells_garages_spec_from_ours():
    theirs = type("EnvSpec", (), {"__module__": "garage", "observation_space": None})()
    with pytest.raises(gb.BatchError, match=r"of type garage\.EnvSpec\..*from_env\(\)") as caught:
        BATCH.evolve(env_spec=theirs)
    assert caught.value.field == "env_spec"


@pytest.mark.parametrize(
    "call",
    [
        gb.FrameStack(2).apply,
        gb.TimeStepBatch.from_episode_batch,
        lambda dataset: gb.sequence_minibatches(dataset, 2),
    ],
)
def test_a_dataset_in_place_of_a_batch_is_told_how_to_become_one(call, tmp_path):
    gb.save(BATCH, tmp_path)
    with gb.Dataset(tmp_path) as dataset, pytest.raises(TypeError, match=r"dataset\[:\]"):
        call(dataset)
