import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb


def test_a_history_of_vectors_repeats_each_entrys_bounds():
    space = spaces.Box(np.float32([1, -2]), np.float32([3, -1]))
    stacked = gb.FrameStack(10, "repeat", axis=0).space(space)
    assert (stacked.low.tolist(), stacked.high.tolist()) == ([1, -2] * 10, [3, -1] * 10)
    widened = gb.FrameStack(2, "zero", axis=0).space(space)
    assert (widened.low.tolist(), widened.high.tolist()) == ([0, -2] * 2, [3, 0] * 2)


@pytest.mark.parametrize(
    ("axis", "shape"), [(None, (4, 8, 6, 1)), (0, (32, 6, 1)), (1, (8, 24, 1)), (-1, (8, 6, 4))]
)
def test_images_keep_their_dtype(axis, shape):
    stacked = gb.FrameStack(4, axis=axis).space(spaces.Box(0, 255, (8, 6, 1), np.uint8))
    assert stacked == spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "padding", "expected"),
    [
        (spaces.Discrete(3, start=2), "repeat", spaces.MultiDiscrete([3, 3], start=[2, 2])),
        (spaces.Discrete(3, start=2), "zero", spaces.MultiDiscrete([5, 5])),
        (spaces.Discrete(2, start=-4), "zero", spaces.MultiDiscrete([5, 5], start=[-4, -4])),
        (spaces.MultiDiscrete([2, 5]), "zero", spaces.MultiDiscrete([[2, 5], [2, 5]])),
        (
            spaces.MultiDiscrete([255], np.uint8, start=[1]),
            "zero",
            spaces.Box(0, 255, (2, 1), np.uint8),
        ),
        (spaces.MultiBinary(3), "zero", spaces.MultiBinary((2, 3))),
    ],
)
def test_integer_spaces(space, padding, expected):
    assert gb.FrameStack(2, padding).space(space) == expected


def test_agents_are_stacked_one_by_one_in_their_order():
    agents = spaces.Dict(
        [("red", spaces.Box(0, 1, (3,))), ("blue", spaces.Tuple([spaces.Discrete(2)]))]
    )
    stacked = gb.FrameStack(2, axis=-1).space(agents)
    assert list(stacked.spaces.items()) == [
        ("red", spaces.Box(0, 1, (6,))),
        ("blue", spaces.Tuple([spaces.MultiDiscrete([2, 2])])),
    ]


def test_what_cannot_be_stacked_is_named():
    with pytest.raises(gb.BatchError, match=r"\['goal'\] is Text"):
        gb.FrameStack(2).space(spaces.Dict(goal=spaces.Text(4)))
    with pytest.raises(gb.BatchError, match=r"\[0\] has shape \(3,\), so it has no axis 1"):
        gb.FrameStack(2, axis=1).space(spaces.Tuple([spaces.Box(0, 1, (3,))]))


@pytest.mark.parametrize("arguments", [(0,), (2.0,), (2, "reset"), (2, "zero", 0.5)])
def test_bad_arguments(arguments):
    with pytest.raises((ValueError, TypeError), match="must be"):
        gb.FrameStack(*arguments)
