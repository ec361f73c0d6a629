import numpy as np
import pytest

import garage_batches as gb


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([], []),
        ([5], [0]),
        ([3, 3], [0, 0]),
        ([0.1] * 7, [0] * 7),
        ([1, 3], [-1, 1]),
        ([[0, 0], [0, 4]], np.array([[-1, -1], [-1, 3]]) / 3**0.5),
        ([1e-30, 3e-30], [-1, 1]),
        ([-3e38, 3e38], [-1, 1]),
        ([-3e38, 0, 3e38], [-(1.5**0.5), 0, 1.5**0.5]),
        ([16777215, 16777216], [-1, 1]),
    ],
)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_zero_mean_and_unit_spread(x, expected, library):
    x = pytest.importorskip(library).asarray(np.float32(x))
    result = gb.normalize_advantages(x)
    assert (type(result), result.dtype) == (type(x), x.dtype)
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-6)


def test_invalid_slots_take_no_part():
    result = gb.normalize_advantages(np.array([1, np.nan, 3]), valids=[True, False, True])
    assert result.tolist() == [-1, 0, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_cannot_be_normalised_is_an_error(bad):
    with pytest.raises(ValueError, match="NaN or infinity"):
        gb.normalize_advantages(np.array([1, bad]))
