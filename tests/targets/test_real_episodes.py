import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb


def test_recorded_door_demonstrations_match_a_plain_loop(real_data):
    h5py = pytest.importorskip("h5py")
    with h5py.File(real_data / "minari/door-human-v2/data/main_data.hdf5") as file:
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        episodes = [{key: file[f"episode_{i}"][key][:] for key in keys} for i in range(len(file))]
    joined = {key: np.concatenate([episode[key] for episode in episodes]) for key in keys[1:]}
    batch = gb.EpisodeBatch(
        env_spec=gb.EnvSpec(
            spaces.Box(-np.inf, np.inf, (39,), float), spaces.Box(-1, 1, (28,)), 200
        ),
        observations=np.concatenate([episode["observations"][:-1] for episode in episodes]),
        last_observations=np.stack([episode["observations"][-1] for episode in episodes]),
        actions=joined["actions"],
        rewards=joined["rewards"],
        step_types=gb.StepType.from_flags(joined["terminations"], joined["truncations"], False),
        lengths=np.array([len(episode["rewards"]) for episode in episodes]),
    )
    assert (len(batch), batch.num_steps, batch.timeouts.sum()) == (25, 6729, 25)
    assert batch.total_rewards.sum() == pytest.approx(20070.3308, abs=1e-4)

    returns, advantages = [], []
    for episode in reversed(episodes):
        values, total, advantage = episode["observations"].sum(1), 0, 0
        for t in reversed(range(len(episode["rewards"]))):
            reward = episode["rewards"][t]
            total = reward + 0.99 * total
            advantage = reward + 0.99 * values[t + 1] - values[t] + 0.99 * 0.95 * advantage
            returns.insert(0, total)
            advantages.insert(0, advantage)
    values, last = batch.observations.sum(1), batch.last_observations.sum(1)
    for backend in (None, "numpy"):
        options = {"gamma": 0.99, "backend": backend}
        np.testing.assert_allclose(gb.returns_to_go(batch, **options), returns, atol=1e-9)
        estimates = gb.gae(batch, values, gae_lambda=0.95, last_values=last, **options)
        np.testing.assert_allclose(estimates, advantages, atol=1e-9)
