"""`WindowBatch.evolve`: the spec and the masks follow the arrays, which are checked."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from tests.builders import assert_frozen
from tests.sampling.plain import numbered

RUN = numbered([3])
LINE, WIDE = spaces.Box(1, 9, ()), spaces.Box(-np.inf, np.inf, ())
KEYED = RUN.evolve(
    env_spec=gb.EnvSpec(spaces.Dict(a=LINE, b=LINE, c=LINE), spaces.Discrete(2)),
    observations=dict.fromkeys("abc", RUN.observations),
    last_observations=dict.fromkeys("abc", RUN.last_observations),
)


def by_key(**offsets):
    offsets = {"observations": offsets, "actions": [0, 1]}
    return gb.WindowSampler(KEYED, offsets=offsets, padding="zero")[[0, 2]]


def test_a_renamed_array_keeps_its_space_and_its_mask():
    windows = by_key(a=[-1, 0], b=[0, 1])
    seen = windows.observations
    swapped = windows.evolve(observations={"b": seen["a"], "z": seen["b"]})
    assert swapped.env_spec.observation_space == spaces.Dict(b=LINE, z=LINE)
    assert swapped.valids["observations"]["b"].tolist() == [[False, True], [True, True]]
    assert swapped.valids["observations"]["z"].tolist() == [[True, True], [True, False]]
    assert swapped.env_spec.action_space == spaces.Discrete(2)
    assert windows.evolve() == windows


def test_a_new_array_gets_the_widest_box_and_the_mask_of_its_steps():
    windows = by_key(a=[-1, 0], b=[-1, 0], c=[0])
    a, b, c = windows.observations.values()
    made = windows.evolve(observations={"ab": np.stack([a, b], -1), "c": c.astype(np.uint8)})
    assert made.env_spec.observation_space == spaces.Dict(
        ab=spaces.Box(-np.inf, np.inf, (2,)), c=spaces.Box(0, 255, (), np.uint8)
    )
    assert made.valids["observations"]["ab"].tolist() == [[False, True], [True, True]]
    assert_frozen(made.observations)
    assert windows.evolve(observations=-c).valids["observations"].tolist() == [[True], [True]]


def test_a_mask_that_cannot_be_told_must_be_given():
    windows = by_key(a=[-1, 0], b=[0, 1])
    seen, masks = {"z": -windows.observations["b"]}, {"z": windows.valids["observations"]["b"]}
    with pytest.raises(gb.BatchError, match=r"which steps of observations\['z'\]"):
        windows.evolve(observations=seen)
    made = windows.evolve(observations=seen, valids={"observations": masks})
    assert made.valids["observations"]["z"].tolist() == [[True, True], [True, False]]
    with pytest.raises(gb.BatchError, match="1 steps in each window, but its mask has 2"):
        windows.evolve(actions=windows.actions[:, 1:])
    last = {"actions": windows.valids["actions"][:, 1:]}
    made = windows.evolve(actions=windows.actions[:, 1:], valids=last)
    assert made.valids["actions"].tolist() == [[True], [False]]


def test_fields_are_added_and_dropped():
    windows = gb.WindowSampler(RUN, offsets={"actions": [0, 1]}, padding="zero")[2]
    made = windows.evolve(
        actions=None, rewards=np.ones((1, 2, 3)), env_infos={"n": np.ones((1, 2))}
    )
    assert made.actions is None and made.env_spec.reward_shape == (3,)
    assert list(made.valids) == ["rewards", "env_infos"]
    assert made.valids["rewards"].tolist() == [[True, False]]
    assert made.valids["env_infos"]["n"].tolist() == [[True, False]]


def test_next_observations_cannot_be_left_behind():
    windows = gb.WindowSampler(RUN, 2)[0]
    seen, following = windows.observations[..., None], windows.next_observations
    with pytest.raises(gb.BatchError, match="Pass next_observations too"):
        windows.evolve(observations=seen)
    with pytest.raises(gb.BatchError, match=r"next_observation has shape \(\)"):
        windows.evolve(observations=seen, next_observations=following)
    assert windows.evolve(observations=seen, next_observations=None).next_observations is None
    made = windows.evolve(observations=seen, next_observations=following[..., None])
    assert made.next_observations.tolist() == [[[2], [3]]]


def test_a_given_spec_holds_the_valid_slots_only():
    windows = by_key(a=[-1, 0])
    spec = gb.EnvSpec(KEYED.env_spec.observation_space, spaces.Discrete(2), strict_bounds=True)
    seen = windows.observations["a"]
    assert windows.evolve(env_spec=spec, observations={"a": 3 * seen}).env_spec is spec
    with pytest.raises(gb.BatchError, match=r"observations\['a'\] has 12"):
        windows.evolve(env_spec=spec, observations={"a": 4 * seen})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.full((2, 2), np.nan)}, "actions has NaN at row 0"),
        ({"actions": np.zeros((3, 2))}, r"must be \[2 windows, steps"),
        ({"actions": [[0, 0], [0, 0]]}, "must be an array or a tensor"),
        ({"actions": np.full((2, 2), "up")}, "Pass env_spec too"),
        ({"actions": None, "observations": None}, "no field"),
        ({"step_types": np.full((2, 2), 7)}, "step_types has 7"),
        ({"env_infos": np.zeros((2, 2))}, "must be a dict"),
        ({"valids": {"actions": np.ones((2, 2))}}, "bools"),
        ({"valids": {"rewards": np.ones((2, 2), bool)}}, "some of the fields"),
        ({"action": np.zeros((2, 2))}, "no field 'action'"),
    ],
)
def test_bad_changes_are_refused(changes, message):
    with pytest.raises((gb.BatchError, TypeError), match=message):
        by_key(a=[0, 1]).evolve(**changes)


def test_arrays_join_the_batchs_library(torch, device):
    windows, ones = by_key(a=[0]), np.ones((2, 2), np.float32)
    expected = windows.evolve(actions=ones.copy())
    assert expected.env_spec.action_space == WIDE
    assert windows.evolve(actions=torch.ones(2, 2)) == expected
    for given in (ones, torch.ones(2, 2, device=device)):
        assert windows.to(device).evolve(actions=given) == expected.to(device)
