"""Estimators on a `Dataset`, and on runs that lack a final observation."""

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import two_episodes


@pytest.fixture
def dataset(tmp_path):
    gb.save(two_episodes(), tmp_path)
    with gb.Dataset(tmp_path) as opened:
        yield opened


def test_a_view_gives_the_targets_of_its_own_runs(dataset):
    view = dataset.select([1, 0]).with_rewards([1, 2, 4, 1, 1, 1, 1])
    assert gb.returns_to_go(view, gamma=0.5).tolist() == [3, 4, 4, 1.875, 1.75, 1.5, 1]
    advantages = gb.gae(dataset, np.full(7, 10.0), gamma=0.9, gae_lambda=1, last_values=[10, 10])
    np.testing.assert_allclose(advantages, [-6.561, -7.29, -8.1, -9, 0, 0, 0], atol=1e-12)
    with pytest.raises(gb.BatchError, match="run 0 did not terminate"):
        gb.td_errors(view, np.zeros(7), gamma=1)


def test_a_bootstrap_from_a_stand_in_is_refused(dataset, device):
    missing = {"last_observation_missing": np.array([True, True])}
    batch = two_episodes(episode_infos=missing)
    for source in (batch, batch.to(device), dataset.with_episode_infos(**missing)):
        with pytest.raises(gb.UnknownError, match="missing_final='drop'"):
            gb.bootstrapped_returns(source, gamma=1, last_values=[0, 0])
    # Neither of these needs that bootstrap.
    assert gb.returns_to_go(batch, gamma=1).tolist() == [4, 3, 2, 1, 3, 2, 1]
    assert gb.bootstrapped_returns(batch[0], gamma=1, last_values=[9]).tolist() == [4, 3, 2, 1]
