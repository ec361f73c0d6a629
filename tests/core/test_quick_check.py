"""The quick check on several rows of several entries, and the check of casts behind it."""

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.arrays import to_device
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.values import QuickCheck, check_cast, check_leaf, where_checked

LOW, HIGH = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
BOUNDS = {
    "each its own": (LOW, HIGH),
    "one low": (LOW * 0, HIGH),
    "one high": (LOW, HIGH * 0 + 9),
    "one of each": (LOW * 0 + 1, HIGH * 0 + 9),
}


def verdicts(check, x, device):
    """One for all the rows of an array, or one for each row of a tensor."""
    return (
        [check.passes(x)] if device is None else check.passing_rows(to_device(x, device)).tolist()
    )


@pytest.fixture(params=["array", "tensor"])
def place(request):
    return None if request.param == "array" else request.getfixturevalue("torch").device("cpu")


@pytest.mark.parametrize("bounds", BOUNDS.values(), ids=BOUNDS)
@pytest.mark.parametrize("dtypes", ["ff", "fq", "qq", "qH", "QQ"], ids="in {}".format)
@pytest.mark.parametrize("rows", [1, 3, 4])
def test_one_entry_of_one_row_decides(bounds, dtypes, rows, place):
    check = QuickCheck(
        leaf_specs(spaces.Box(*(x.astype(dtypes[0]) for x in bounds), dtype=dtypes[0])), 4
    )
    for bound, beyond in zip(bounds, (-1, 1), strict=True):
        x = np.stack([bound] * rows).astype(dtypes[1])
        assert all(verdicts(check, x, place))
        for entry in np.ndindex(2, 2):
            wrong = x.astype(np.int64)
            wrong[(-1, *entry)] += beyond
            expected = [True] * (rows - 1) * (place is not None) + [False]
            assert verdicts(check, wrong.astype(dtypes[1]), place) == expected


def test_rows_of_another_shape_or_kind_never_pass(place):
    check = QuickCheck(leaf_specs(spaces.Box(0, 255, (2,), np.uint8)), 3)
    assert all(verdicts(check, np.zeros((3, 2), np.uint8), place))
    for x in (np.zeros((3, 3), np.uint8), np.zeros((3, 1), int), np.zeros((3, 2))):
        assert not any(verdicts(check, x, place))
    assert not QuickCheck(leaf_specs(spaces.Discrete(2)), 1).passes(np.zeros(0, int))
    assert not QuickCheck(leaf_specs(spaces.Text(2)), 1).passes(np.array(["a"]))
    empty = QuickCheck(leaf_specs(spaces.Box(0, 1, (0,))), 1)
    assert all(verdicts(empty, np.zeros((1, 0)), place))


def test_false_is_below_a_space_that_starts_at_one():
    check = QuickCheck(leaf_specs(spaces.Box(np.ones(1, bool), np.ones(1, bool), dtype=bool)), 1)
    assert [check.passes(np.array([[x]])) for x in (False, True)] == [False, True]


def test_wide_integers_on_a_device(place):
    def passes(low, high, dtype, value, given):
        space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        return verdicts(QuickCheck(leaf_specs(space), 1), np.array([value], given), place) == [True]

    assert passes([-(2**63)], [5], "i8", [-(2**63)], "i8")
    assert not passes([-(2**63)], [5], "i8", [2**64 - 1], "u8")
    assert passes([2**63 - 1], [2**64 - 1], "u8", [2**63 - 1], "u8")
    assert not passes([2**63, 0], [2**64 - 1, 9], "u8", [2**63 - 1, 0], "u8")


def test_each_allowance_lasts_and_allows_nothing_else():
    outside, rounded = np.array([[-1.0], [2**26]]), np.array([[2**24 + 1]])
    for first, then in (("out_of_bounds", "rounding"), ("rounding", "out_of_bounds")):
        check = QuickCheck(leaf_specs(spaces.Box(0, 2**25, (1,))), 2)
        values = {"out_of_bounds": outside, "rounding": rounded}
        assert not check.passes(outside) and not check.passes(rounded)
        check.allow(**{first: True})
        assert check.passes(values[first]) and not check.passes(values[then])
        check.allow(**{then: True})
        assert check.passes(outside) and check.passes(rounded)
        assert not check.passes(np.array([[np.nan]])) and not check.passes(np.array([[1e300]]))


def test_casts_that_overflow_are_refused_and_those_that_round_an_integer_returned():
    half = leaf_specs(spaces.Box(-np.inf, np.inf, (2,), np.float16))
    assert check_cast(half, np.array([[65504, -65504], [np.inf, 0.1]]), "x", ()) is None
    assert check_cast(half, np.array([[2048, -65504]]), "x", ()) is None
    assert check_cast(leaf_specs(spaces.Discrete(9)), np.array([8]), "x", ()) is None
    rounded = check_cast(half, np.array([[0, 1], [2, 3], [4, 2049]]), "x", ())
    assert (str(rounded), rounded.row) == ("x has 2049, which float16 cannot hold.", 2)
    for value in (65505, -65505):
        with pytest.raises(gb.BatchError, match=f"x has {value}, too large") as caught:
            check_cast(half, np.array([[0, 0], [value, 0]]), "x", ())
        assert caught.value.row == 1


def test_a_fault_in_a_segments_row_is_located():
    x = np.zeros((2, 3, 2), int)
    x[1, 2, 1] = 9
    with pytest.raises(gb.BatchError, match=r"9 at row 1, step 2, entry \[1\]"):
        check_leaf(leaf_specs(spaces.MultiDiscrete([2, 2])), x, "actions", leading=2)


def test_values_on_the_host_are_checked_there(torch):
    cpu, meta = torch.device("cpu"), torch.device("meta")
    assert all(isinstance(where_checked(torch.ones(1), to), np.ndarray) for to in (None, meta))
    assert where_checked(torch.ones(1), cpu).device == cpu
    assert where_checked(torch.ones(1, device=meta), meta).device == meta
