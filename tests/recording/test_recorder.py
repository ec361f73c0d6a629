"""A `Recorder` with a writer stores what one without would keep."""

import gymnasium
import numpy as np
import pytest

import garage_batches as gb
from tests.recording.demos import FORMATS, open_writer

MAKERS = {
    "single": lambda: gymnasium.make("CartPole-v1", max_episode_steps=12),
    "autoreset": lambda: gymnasium.wrappers.Autoreset(MAKERS["single"]()),
    "vector": lambda: gymnasium.vector.SyncVectorEnv([MAKERS["single"]] * 2),
}


def drive(env, kind):
    env.action_space.seed(0)
    env.reset(seed=0)
    for t in range(22):
        action = env.action_space.sample()
        _, _, *ended, _ = env.step(gb.PolicyStep(action, {"t": 0 * action + t}))
        if t == 4 or (kind == "single" and any(ended)):
            env.reset()


def in_order(runs):
    return runs[np.argsort(runs.observations[runs.lengths.cumsum() - 1, 0])]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", MAKERS)
def test_the_folder_has_the_runs(tmp_path, kind, format):
    drive(plain := gb.Recorder(MAKERS[kind]()), kind)
    ended, cut = plain.drain(), plain.drain(cut=True)
    with open_writer(tmp_path, format, ended.env_spec) as writer:
        drive(env := gb.Recorder(MAKERS[kind](), writer=writer), kind)
        assert in_order(gb.read(tmp_path)) == in_order(ended)
        with pytest.raises(RuntimeError, match="keeps no runs"):
            env.drain()
        env.close()
        assert len(writer) == len(ended) + len(cut) > len(ended)
    env.close()
    assert in_order(gb.read(tmp_path)) == in_order(gb.TrajectoryBatch.concatenate(ended, cut))


@pytest.mark.parametrize("kind", ["single", "vector"])
def test_the_writer_may_be_closed_first(tmp_path, kind):
    drive(plain := gb.Recorder(MAKERS[kind]()), kind)
    runs = plain.drain(cut=True)
    with gb.DatasetWriter(tmp_path, runs.env_spec) as writer:
        drive(env := gb.Recorder(MAKERS[kind](), writer=writer), kind)
    env.close()
    assert in_order(gb.load(tmp_path)) == in_order(runs)


def test_a_run_is_discarded_through_the_writer(tmp_path):
    env = MAKERS["single"]()
    with gb.DatasetWriter(tmp_path, gb.EnvSpec.from_env(env)) as writer:
        recorder = gb.Recorder(env, writer=writer)
        recorder.reset(seed=0)
        recorder.step(0)
        state = env.unwrapped.state
        with pytest.raises(gb.BatchError, match="actions"):
            recorder.step(7)
        writer.discard()
        with pytest.raises(RuntimeError, match="No run is open"):
            recorder.step(0)
        assert env.unwrapped.state is state
        recorder.reset()
        recorder.step(1)
    assert gb.load(tmp_path).actions.tolist() == [1]


def test_arguments_that_contradict_the_writer_are_refused(tmp_path):
    env = MAKERS["single"]()
    with pytest.raises(TypeError, match="must be a DatasetWriter"):
        gb.Recorder(env, writer=tmp_path)
    with gb.DatasetWriter(tmp_path, gb.EnvSpec.from_env(env)) as writer:
        with pytest.raises(gb.BatchError, match="different specs"):
            gb.Recorder(env, writer=writer, env_spec=gb.EnvSpec(env.action_space, env.action_space))
        with pytest.raises(ValueError, match="float32"):
            gb.Recorder(env, writer=writer, reward_dtype=np.float64)
