import gymnasium as gym
from hypothesis import given

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import map_leaves
from tests.collect.envs import without_infos

EPISODES = gbst.episode_batches(
    min_size=1, infos=False, exact_dtypes=True, reward_shapes=gbst.reward_shapes()
)


def row(nest, index):
    return map_leaves(lambda x: x[index], nest)


class Replay(gym.Env):
    """Plays the episodes of a batch, and knows the action that comes next."""

    def __init__(self, batch):
        self.observation_space = batch.env_spec.observation_space
        self.action_space = batch.env_spec.action_space
        self.batch, self.t = batch, 0

    def act(self, observation):
        return row(self.batch.actions, self.t)

    def reset(self, *, seed=None, options=None):
        return row(self.batch.observations, self.t % self.batch.num_steps), {}

    def step(self, action):
        batch, t = self.batch, self.t
        self.t += 1
        flags = batch.terminals[t], batch.timeouts[t]
        return row(batch.next_observations, t), batch.rewards[t], *flags, {}


def assert_same_steps(collected, batch):
    """A drawn episode may open with MID, which a collector never writes."""
    assert (collected.terminals == batch.terminals).all()
    assert without_infos(collected).evolve(step_types=batch.step_types) == batch


@given(EPISODES)
def test_episodes_of_any_space_come_back(batch):
    env = Replay(batch)
    collector = gb.Collector(env, env.act, env_spec=batch.env_spec, reward_dtype="f8")
    assert_same_steps(collector.episodes(len(batch)), batch)
    env.t = 0
    assert_same_steps(collector.segment(batch.num_steps).to_trajectories().to_episodes(), batch)
