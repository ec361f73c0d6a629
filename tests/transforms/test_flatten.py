import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import leaves, map_leaves

PAIR = spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.Box(0, 9, (2,)))])


@given(gbst.time_step_batches(min_size=1, exact_dtypes=True, infos=False))
def test_each_row_is_what_gymnasium_gives(steps):
    space, nest = steps.env_spec.observation_space, steps.observations
    assume(list(leaves(nest)))
    flat = gb.flatten(space, nest)
    for i, got in enumerate(flat):
        try:
            wanted = spaces.flatten(space, map_leaves(lambda x, i=i: x[i], nest))
        except (ValueError, IndexError, RuntimeWarning):  # empty members, and narrow dtypes
            assume(False)
        assert got.dtype == wanted.dtype
        assert got.tolist() == wanted.tolist()


def test_one_hot_codes_count_from_the_start():
    codes = gb.flatten(spaces.Discrete(3, start=-1), np.array([-1, 0, 1]))
    assert codes.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


def test_the_space_fixes_the_order_for_any_leading_axes():
    assert gb.flatten(PAIR, {"a": [4, 5], "z": 1}).tolist() == [0, 0, 1, 4, 5]
    for leading in ((0,), (2, 3)):
        nest = {"a": np.ones((*leading, 2)), "z": np.zeros(leading, int)}
        assert gb.flatten(PAIR, nest).shape == (*leading, 5)


def test_tensors_give_the_same(torch, device):
    @given(gbst.time_step_batches(infos=False))
    def check(steps):
        space, moved = steps.env_spec.observation_space, steps.to(device).observations
        assume(any(torch.is_tensor(x) for _, x in leaves(moved)))
        got, wanted = gb.flatten(space, moved), gb.flatten(space, steps.observations)
        assert got.device == device
        np.testing.assert_array_equal(got.cpu().numpy(), wanted, strict=True)

    check()


@pytest.mark.parametrize(
    ("nest", "text"),
    [
        ({"z": [0, 2], "a": np.ones((2, 2))}, r"nest\['z'\] has 2 at row 1"),
        ({"z": [0.5], "a": np.ones((1, 2))}, "must hold integers"),
        ({"z": [0]}, r"nest\['a'\] is missing"),
        ({"z": [0], "a": np.ones((1, 2)), "b": [0]}, r"nest\['b'\] is not in the space"),
        ({"z": [0], "a": np.ones((1, 3))}, r"must end in \(2,\)"),
        ({"z": [0], "a": np.ones((2, 2))}, r"leading shape \(2,\)"),
    ],
)
def test_what_does_not_fit_is_refused(nest, text):
    with pytest.raises(gb.BatchError, match=text):
        gb.flatten(PAIR, nest)


def test_bytes_do_not_wrap():
    with pytest.raises(gb.BatchError, match="256 at row 0"):
        gb.flatten(spaces.Box(0, 255, (), np.uint8), np.array([256]))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_tensors(torch, device, dtype):
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3], dtype), spaces.Box(0, 65535, (1,), dtype)])
    nest = [torch.tensor(np.array(x, dtype), device=device) for x in ([[1, 0]], [[65535]])]
    assert gb.flatten(space, tuple(nest)).tolist() == [[0, 1, 1, 0, 0, 65535]]


def test_a_device_without_float64_gets_float32(torch, device_without_float64):
    nest = {"a": torch.tensor([4.0, 5.0], device=device_without_float64), "z": 1}
    flat = gb.flatten(PAIR, nest)
    assert (flat.tolist(), flat.dtype) == ([0, 0, 1, 4, 5], torch.float32)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_casts_that_change_values_are_refused(library):
    array = pytest.importorskip(library).asarray
    space = spaces.Tuple([spaces.Box(0, 2**63 - 1, (), np.int64), spaces.Box(0, np.inf, ())])
    with pytest.raises(gb.BatchError, match=r"nest\[0\] has integers that float64"):
        gb.flatten(space, (array([1, 2**62 + 1]), array([0.5, 0.5])))
    with pytest.raises(gb.BatchError, match=r"nest\[1\] has 1e\+39 at row 0, which becomes inf"):
        gb.flatten(space, (array([1]), array(np.array([1e39]))))
    assert gb.flatten(space, (array([2**62]), array([0.5]))).tolist() == [[2**62, 0.5]]
    assert gb.flatten(space, (array([1]), array(np.array([1e-60])))).tolist() == [[1, 0]]
