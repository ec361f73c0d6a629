"""Unpadded windows whose observations reach one step further than the rest, as TD-MPC's do."""

from base64 import b64encode

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.arrays import to_host
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs, two_episodes
from tests.sampling.plain import chi_square

OFFSETS = {"observations": range(3), "rewards": range(2), "step_types": range(2)}


def sources(batch, tmp_path, device):
    gb.save(batch, tmp_path / "runs")
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 50)
    buffer.extend(batch)
    return batch, batch.to(device), gb.Dataset(tmp_path / "runs"), buffer


def test_the_last_window_ends_with_the_final_observation(tmp_path, device):
    for source in sources(two_episodes(), tmp_path, device):
        sampler = gb.WindowSampler(source, offsets=OFFSETS, seed=0)
        windows = sampler[:]
        seen = [[1, 2, 3], [2, 3, 4], [3, 4, 5], [101, 102, 103], [102, 103, 104]]
        assert to_host(windows.observations).tolist() == seen
        assert to_host(windows.step_types)[:, 1].tolist() == [MID, MID, TERMINAL, MID, TIMEOUT]
        assert to_host(windows.valids["observations"]).all()
        for drawing in (sampler, gb.Prioritized(sampler, seed=0)):
            assert np.unique(to_host(drawing.sample(99).observations), axis=0).tolist() == seen


def test_a_missing_final_observation_is_never_reached(tmp_path, device):
    batch = runs(
        [[1, 2, 3, 3], [11, 12, 13, 13], [21, 22, 23]],
        [TERMINAL, TIMEOUT, MID],
        episode_infos={"last_observation_missing": [True, True, False]},
    )
    for source in sources(batch, tmp_path, device):
        windows = gb.WindowSampler(source, offsets=OFFSETS)[:]
        assert to_host(windows.observations).tolist() == [[1, 2, 3], [11, 12, 13], [21, 22, 23]]


def test_nor_is_that_of_a_terminated_run(tmp_path, device):
    batch = runs([[1, 2, 2]], [TERMINAL], episode_infos={"last_observation_missing": [True]})
    for source in sources(batch, tmp_path, device):
        windows = gb.WindowSampler(source, offsets={"observations": [0, 1]}, seed=0).sample(20)
        assert to_host(windows.observations).tolist() == [[1, 2]] * 20


def test_priorities_from_0_2_0_load_and_the_last_windows_are_new():
    sampler = gb.Prioritized(gb.WindowSampler(two_episodes(), offsets=OFFSETS), alpha=1, seed=0)
    state = {"rng": sampler.state_dict()["rng"], "alpha": 1.0, "size": 3, "greatest": 4.0}
    state |= {"seen": 3, "waiting": [], "masses": "AAAAAAAA8D8AAAAAAAAAQAAAAAAAABBA"}  # 1, 2, 4
    sampler.load_state_dict(state)
    firsts = sampler.sample(3000).observations[:, 0]
    assert chi_square(firsts, {1: 1, 2: 2, 3: 4, 101: 4, 102: 4}) < 4


def test_other_fields_and_padding_stay_inside_the_run():
    level = gb.WindowSampler(two_episodes(), offsets={"observations": [0, 2], "actions": [2]})
    assert level[:].observations.tolist() == [[1, 3], [2, 4], [101, 103]]
    padded = gb.WindowSampler(two_episodes(), offsets=OFFSETS, padding="zero")
    assert padded[2].observations.tolist() == [[3, 4, 0]]
    with pytest.raises(ValueError, match="spans 5 steps, but the longest run has 4"):
        gb.WindowSampler(two_episodes(), offsets={"observations": [5]})


def test_priorities_over_a_buffer_from_0_2_0_make_the_last_windows_new():
    buffer = gb.TrajectoryBuffer(SCALAR_SPEC, 9)
    buffer.extend(runs([[1, 2, 3, 4, 5]], [TERMINAL], np.ones(4)))
    sampler = gb.Prioritized(gb.WindowSampler(buffer, offsets=OFFSETS), alpha=1, seed=0)
    masses = np.array([0, 1, 2, 0, 0], "<f8")  # the first slot holds the reset
    state = {"rng": sampler.state_dict()["rng"], "alpha": 1.0, "size": 9, "greatest": 4.0}
    sampler.load_state_dict(state | {"seen": 5, "waiting": [], "masses": b64encode(masses.data)})
    assert chi_square(sampler.sample(3000).observations[:, 0], {1: 1, 2: 2, 3: 4}) < 4
