import numpy as np
import pytest

import garage_batches as gb
from tests.collect.envs import DISABLED, NEXT, VECTOR, Counter, constant, lists, seen, vector


class Reusing(Counter):
    """Writes every observation and info into the same objects, and spoils its action."""

    observation_space = action_space = VECTOR

    def __init__(self, length=3):
        super().__init__([length])
        self.buffer, self.info = np.zeros(2, np.float32), {"player": {"lives": np.array(3)}}

    def observe(self):
        self.buffer[:] = self.count
        self.info["player"]["lives"][...] = self.last - self.count
        return self.buffer

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        action[:] = -1
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("mode", [None, NEXT, DISABLED])
def test_everything_is_copied_on_receipt(mode):
    env = Reusing() if mode is None else vector([Reusing], mode, copy=False)
    batch = gb.Collector(env, constant(env, np.float32([5, 6]))).episodes(2)
    assert np.array(seen(batch))[..., 0].tolist() == [[0, 1, 2, 3], [10, 11, 12, 13]]
    assert lists(batch.env_infos) == {"player": {"lives": [2, 1, 0, 2, 1, 0]}}
    assert lists(batch.episode_infos_by_episode) == {"player": {"lives": [3, 3]}}
    assert batch.actions.tolist() == [[5, 6]] * 6


def test_the_recorder_copies_the_action_first_and_leaves_the_buffers_writable():
    env = gb.Recorder(Reusing(1))
    env.reset()
    observation, *_ = env.step(np.float32([5, 6]))
    env.reset()
    batch = env.drain()
    assert seen(batch) == [[[0, 0], [1, 1]]]
    assert batch.actions.tolist() == [[5, 6]]
    assert observation is env.unwrapped.buffer
    assert observation.flags.writeable


def test_a_policy_that_changes_its_input_and_reuses_its_info_changes_no_data():
    state = np.zeros(1)

    def policy(observation):
        observation[:] = -7
        state[:] += 1
        return gb.PolicyStep(observation, {"state": state})

    batch = gb.Collector(Reusing(), policy).episodes(1)
    assert batch.observations[:, 0].tolist() == [0, 1, 2]
    assert lists(batch.agent_infos) == {"state": [[1], [2], [3]]}
