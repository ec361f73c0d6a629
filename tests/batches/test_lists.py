"""Step lists and path lists."""

import numpy as np
import pytest

import garage_batches as gb
from tests.batches.garage_data import episode_data, step_data
from tests.batches.test_operations import three_runs
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, assert_frozen, two_episodes

PATH = {"observations": [10, 11, 12], "actions": [0, 1], "rewards": [1, 2], "dones": [False, True]}


def read(*paths, cls=gb.TrajectoryBatch):
    return cls.from_list(SCALAR_SPEC, paths)


def test_a_step_list_keeps_a_leading_axis_and_round_trips():
    data = step_data()
    batch = gb.TimeStepBatch(**data)
    steps = batch.to_time_step_list()
    assert steps[1].keys() == data.keys() - {"env_spec"}
    assert steps[1]["actions"].tolist() == [[1, 1]]
    assert steps[1]["env_infos"]["goal"].tolist() == [[2, 3]]
    for original in (batch, batch.evolve(discounts=np.array([0.5, 0]))):
        dicts = original.to_time_step_list()
        assert gb.TimeStepBatch.from_time_step_list(batch.env_spec, dicts) == original


def test_a_step_list_may_hold_whole_batches_with_any_env_spec_key():
    data = step_data()
    batch = gb.TimeStepBatch.from_time_step_list(data["env_spec"], [data, data | {"env_spec": 0}])
    assert batch.rewards.tolist() == [0, 1, 0, 1]
    assert data["rewards"].flags.writeable
    assert_frozen(batch)


def test_paths_round_trip():
    episodes, cut = gb.EpisodeBatch(**episode_data()), three_runs()
    assert gb.EpisodeBatch.from_list(episodes.env_spec, episodes.to_list()) == episodes
    assert read(*cut.to_list()) == cut
    assert gb.TrajectoryBatch.from_trajectory_list(SCALAR_SPEC, cut.to_trajectory_list()) == cut


def test_what_a_path_holds():
    first, second = two_episodes().to_trajectories().to_trajectory_list()
    assert second["observations"].tolist() == [101, 102, 103]
    assert second["next_observations"].tolist() == [102, 103, 104]
    assert first["dones"].tolist() == [False, False, False, True]
    assert second["dones"].tolist() == [False] * 3


def test_both_ways_to_give_the_last_observation():
    batch = read(PATH)
    assert (batch.observations.tolist(), batch.last_observations.tolist()) == ([10, 11], [12])
    assert batch == read(PATH | {"observations": [10, 11], "next_observations": [11, 12]})
    assert batch == read(PATH | {"next_observations": [11, 12]})


def test_dones_alone():
    batch = read(PATH, PATH | {"dones": [False, False]})
    assert batch.step_types.tolist() == [FIRST, TERMINAL, FIRST, MID]


@pytest.mark.parametrize(
    ("changes", "field", "row"),
    [
        ({"observations": [10]}, "observations", None),
        ({"observations": [10, 11, 12, 13]}, "observations", None),
        ({"observations": [10, 11], "next_observations": [99, 12]}, "next_observations", 0),
        ({"next_observations": [11, 99]}, "next_observations", 1),
        ({"next_observations": [12]}, "next_observations", None),
        ({"actions": [0, 2]}, "actions", 1),
        ({"actions": [0]}, "actions", None),
        ({"rewards": [1]}, "rewards", None),
        ({"actions": None}, "actions", None),
        ({"dones": [True, False]}, "terminals", 0),
        ({"dones": [False, False]}, "terminals", 1),
        ({"from_reset": False}, "from_reset", None),
    ],
)
def test_a_bad_path_is_named(changes, field, row):
    with pytest.raises(gb.BatchError, match=r"^In path 1: ") as caught:
        read(PATH, PATH | changes, cls=gb.EpisodeBatch)
    assert (caught.value.field, caught.value.row) == (field, row)


def test_infos_that_some_paths_lack_are_filled_and_marked():
    batch = read(PATH, PATH | {"env_infos": {"x": [5, 6]}})
    assert batch.env_infos["x"].tolist() == [0, 0, 5, 6]
    assert batch.env_infos["_x"].tolist() == [False, False, True, True]


def test_episode_infos_may_be_bare_values():
    infos = [{"goal": np.array([i, 9]), "deep": {"name": f"n{i}"}} for i in range(2)]
    by_episode = read(*[PATH | {"episode_infos": info} for info in infos]).episode_infos_by_episode
    assert by_episode["goal"].tolist() == [[0, 9], [1, 9]]
    assert by_episode["deep"]["name"].tolist() == ["n0", "n1"]


def test_keys_that_are_not_fields_are_reported():
    with pytest.warns(gb.DataWarning, match="'returns'"):
        assert read(PATH | {"returns": [3, 2]}) == read(PATH)


def test_many_paths_out_of_bounds_warn_once():
    data = episode_data()
    path = gb.EpisodeBatch(**data).to_list()[0]
    path |= {name: -path[name] for name in ("observations", "next_observations")}
    with pytest.warns(gb.BoundsWarning, match="In path 0") as seen:
        gb.EpisodeBatch.from_list(data["env_spec"], [path] * 3)
    assert len(seen) == 1
