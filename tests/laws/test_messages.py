"""A refusal says where, what came and what was wanted, and gets each of them right."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import MAX_DEPTH
from tests.builders import FIRST, MID, SCALAR_SPEC, TERMINAL, TIMEOUT, two_episodes

ZEROS = np.zeros(2, int)
ARM = spaces.Dict(arm=spaces.Discrete(3, start=-1))


def steps(space=SCALAR_SPEC.action_space, actions=ZEROS, strict=True, **changes):
    size = len(actions) if isinstance(actions, np.ndarray) else 2
    names = ("observations", "next_observations", "rewards", "step_types")
    spec = gb.EnvSpec(spaces.Discrete(1), space, strict_bounds=strict)
    arguments = dict.fromkeys(names, np.zeros(size, int)) | changes
    return gb.TimeStepBatch(env_spec=spec, actions=actions, **arguments)


def episodes(**changes):
    return two_episodes().evolve(**changes)


def segment(**changes):
    arguments = {
        "observations": np.zeros((2, 4)),
        "actions": np.zeros((2, 3), int),
        "rewards": np.zeros((2, 3)),
        "step_types": np.array([[FIRST, MID, MID], [TIMEOUT, FIRST, MID]]),
        "final_observations": np.zeros(1),
    }
    return gb.SegmentBatch(env_spec=SCALAR_SPEC, **arguments | changes)


def boxed(*values):
    return np.array(values, object)


REFUSALS = {
    "actions['arm'] is missing": lambda: steps(ARM, {}),
    "actions['leg'] is not in the space": lambda: steps(ARM, {"arm": ZEROS, "leg": ZEROS}),
    "actions has batch size 1 at actions['arm'], but": lambda: steps(ARM, {"arm": ZEROS[:1]}),
    "observations has batch size none, but": lambda: steps(observations=np.array(0)),
    "Entry 'b' in env_infos['a'] has": lambda: steps(env_infos={"a": {"b": ZEROS[:1]}}),
    "Each action has shape (1,) in actions['arm'], but": lambda: steps(
        ARM, {"arm": ZEROS[:, None]}
    ),
    "Each action has shape (1,), but": lambda: steps(actions=ZEROS[:, None]),
    "actions has dtype float64, but must hold integers.": lambda: steps(actions=np.zeros(2)),
    "has dtype complex128, but must hold real numbers.": lambda: steps(rewards=ZEROS * 1j),
    "actions['arm'] has 2 at row 0, but its Discrete values run from -1 to 1.": lambda: steps(
        ARM, {"arm": ZEROS + 2}
    ),
    "has 'ax' at row 0, but its Text space needs strings of 2 to 3 characters from 'ab'.": lambda: (
        steps(spaces.Text(3, min_length=2, charset="ab"), np.array(["ax"]))
    ),
    "lengths has 0 at row 1, but a run has from 1 to 1099511627776 steps.": lambda: episodes(
        lengths=np.array([4, 0])
    ),
    "step_types has dtype object": lambda: steps(step_types=boxed(0, 4)),
    "each of step_types must be a StepType": lambda: steps(step_types=boxed(0, 256)),
    "lengths has batch size 2, but": lambda: episodes(
        last_observations=np.zeros(3), episode_infos={"x": np.zeros(3)}
    ),
    "must be 1 (one for each step that ends an episode)": lambda: segment(
        final_observations=np.zeros(2)
    ),
    "env_spec must be an EnvSpec": lambda: gb.TimeStepBatch.from_arrays(
        env_spec=None, observations=[0], actions=[0], rewards=[0], next_observations=[0]
    ),
    "marks row 5 as FIRST, but only a run's first step can be that, and by lengths run 1 covers "
    "rows 4 to 6.": lambda: episodes(step_types=np.array([0, 1, 1, 2, 0, 0, 3])),
    "marks row 0 as TERMINAL, but only a run's last step can be that, and by lengths run 0 covers "
    "rows 0 to 3.": lambda: episodes(step_types=np.array([TERMINAL, 1, 1, 2, 0, 1, 3])),
    "lengths has dtype <U1": lambda: episodes(lengths=np.array(["4", "3"])),
    "lengths has shape (), but must be one-dimensional": lambda: episodes(lengths=np.array(7)),
    "terminals marks row 0 as TERMINAL": lambda: episodes(terminals=np.ones(7, bool)),
    "step_types has dtype <U1": lambda: segment(step_types=np.full((2, 3), "1")),
    "shape (2, 0), but must be [N, T] with T > 0": lambda: segment(
        step_types=np.zeros((2, 0), int)
    ),
    "rewards has shape (2, 1), but must have shape (2,).": lambda: steps(rewards=ZEROS[:, None]),
    "env_infos must be a dict, but is of type list.": lambda: steps(env_infos=[]),
    "actions is of type ndarray, but": lambda: steps(ARM, ZEROS),
    "actions has dtype object": lambda: steps(actions=boxed(0, 1)),
    "rewards has NaN at row 39999,": lambda: steps(
        actions=np.zeros(40_000, int), rewards=np.r_[np.zeros(39_999), np.nan]
    ),
    "valids is false at row 1, step 2, but": lambda: segment(
        valids=np.array([[1, 1, 1], [1, 1, 0]], bool)
    ),
}


@pytest.mark.parametrize("text", REFUSALS)
def test_the_message_has_the_facts(text):
    with pytest.raises(gb.BatchError) as caught:
        REFUSALS[text]()
    assert text in str(caught.value)
    assert caught.value.field in str(caught.value)


def test_from_terminals_only_a_run_from_a_reset_opens_with_first():
    terminals = two_episodes().terminals | two_episodes().timeouts
    assert episodes(terminals=terminals).step_types[[0, 4]].tolist() == [FIRST, FIRST]
    runs = two_episodes().to_trajectories()
    runs = runs.evolve(terminals=terminals, from_reset=np.array([True, False]))
    assert runs.step_types[[0, 4]].tolist() == [FIRST, MID]


def test_a_warning_about_one_field_mentions_no_other():
    with pytest.warns(gb.BoundsWarning, match=r"from 0.0 to 1.0. +They are kept"):
        steps(spaces.Box(0, 1, ()), ZEROS + 2, strict=False)


def test_infos_nest_to_the_limit_and_no_deeper():
    infos = ZEROS
    for _ in range(MAX_DEPTH):
        infos = {"a": infos}
    steps(env_infos=infos)
    with pytest.raises(gb.BatchError, match="deeper"):
        steps(env_infos={"a": infos})


def test_the_constructor_refuses_a_tensor_among_the_infos(torch):
    with pytest.raises(gb.BatchError, match="of type Tensor"):
        steps(env_infos={"a": torch.zeros(2)})


@pytest.mark.parametrize(
    ("low", "high", "bad"), [(0, 254, 255), (1, 255, 0), (255, 255, 0), (0, 0, 9)]
)
def test_a_large_array_is_read_unless_its_dtype_cannot_leave_the_space(low, high, bad):
    pixels = np.full((5, 10_000), low, np.uint8)
    pixels[3, 7] = bad
    with pytest.raises(gb.BatchError, match=r"at row 3, entry \[7\]"):
        steps(spaces.Box(low, high, (10_000,), np.uint8), pixels)


def test_a_bound_is_not_rounded_to_the_dtype_of_the_data():
    with pytest.raises(gb.BatchError, match="at row 0"):
        steps(spaces.Box(0.1, 1, (), np.float64), np.float16([0.1]))


def test_tuples_are_kept_only_if_nothing_in_them_can_change():
    pair = spaces.Tuple([spaces.Discrete(1), ARM])
    inner = {"arm": ZEROS.copy()}
    batch = steps(pair, (ZEROS.copy(), inner))
    inner["arm"] = None
    assert batch.actions[1]["arm"].tolist() == [0, 0]

    buffer = np.zeros(3, int)
    batch = steps(spaces.Tuple([spaces.Discrete(1)]), (buffer[:2],))
    buffer[0] = 9
    assert batch.actions[0].tolist() == [0, 0]

    empty = {}
    batch = steps(spaces.Dict(), empty)
    empty["late"] = ZEROS
    assert batch.actions == {}


def test_from_terminals_a_transition_is_terminal_or_mid():
    batch = steps(step_types=None, terminals=np.array([True, False]))
    assert batch.step_types.tolist() == [TERMINAL, MID]


@pytest.mark.parametrize(("value", "entry"), [(1, 1), (5, 0)])
def test_each_entry_meets_its_own_bounds_when_they_do_not_overlap(value, entry):
    with pytest.raises(gb.BatchError, match=rf"row 0, entry \[{entry}\]"):
        steps(spaces.MultiDiscrete([2, 2], start=[0, 5]), np.full((1, 2), value))
