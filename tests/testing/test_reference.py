"""The reference against hand arithmetic."""

import inspect

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.testing import reference

# Three episodes of two steps: terminated, timed out, and cut by the end of the array.
ARRAYS = {
    "rewards": [1, 2, 1, 2, 1, 2],
    "values": [4, 2, 4, 2, 4, 2],
    "next_values": [2, np.nan, 2, 10, 2, 6],
    "terminated": [0, 1, 0, 0, 0, 0],
    "truncated": [0, 1, 0, 1, 0, 0],
    "log_rhos": np.log([4, 0.5, 4, 0.5, 0.5, 4]),
}


@pytest.mark.parametrize(
    ("name", "factors", "expected"),
    [
        ("returns_to_go", {}, [2, 2, 2, 2, 2, 2]),
        ("bootstrapped_returns", {}, [2, 2, 4.5, 7, 3.5, 5]),
        ("td_errors", {}, [-2, 0, -2, 5, -2, 3]),
        ("gae", {"gae_lambda": 0.5}, [-2, 0, -0.75, 5, -1.25, 3]),
        ("lambda_returns", {"td_lambda": 0.5}, [2, 2, 3.25, 7, 2.75, 5]),
        ("vtrace", {"rho_clip": 2}, [[0, 2, 1.25, 4.5, 4.5, 8], [-4, 0, -1.5, 2.5, 0.5, 6]]),
    ],
)
def test_each_estimator_along_either_axis(name, factors, expected):
    fn = getattr(reference, name)
    arrays = {key: x for key, x in ARRAYS.items() if key in inspect.signature(fn).parameters}
    np.testing.assert_allclose(fn(**arrays, gamma=0.5, **factors), expected, atol=1e-12)
    columns = {key: np.transpose([x, x]) for key, x in arrays.items()}
    by_column = fn(**columns, gamma=0.5, axis=0, **factors)
    np.testing.assert_allclose(by_column, np.stack([expected] * 2, -1), atol=1e-12)


@pytest.mark.parametrize("name", gb.functional.__all__)
def test_signatures_are_those_of_functional_less_the_backend(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (getattr(reference, name), getattr(gb.functional, name))
    )
    assert ours == [parameter for parameter in theirs if parameter[0] != "backend"]


def test_arrays_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"has shape \(3, 2\), but the result has \(2, 3\)"):
        reference.returns_to_go(np.ones((2, 3)), np.ones((3, 2)), np.ones((2, 3)), gamma=1)
