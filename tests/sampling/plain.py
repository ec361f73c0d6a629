"""Plain loops over one run at a time, and data, for the sampling tests to compare with."""

import numpy as np

import garage_batches as gb
from garage_batches.core.equality import equal_objects
from garage_batches.core.nest import leaves
from tests.builders import MID, SCALAR_SPEC, TERMINAL, TIMEOUT, runs


def numbered(lengths, **fields):
    """Runs in which step t of run r sees 1000 * r + t + 1 and pays as much. Endings take turns."""
    seen = [1000 * run + 1 + np.arange(length + 1) for run, length in enumerate(lengths)]
    endings = [(TERMINAL, TIMEOUT, MID)[run % 3] for run in range(len(lengths))]
    return runs(seen, endings, np.concatenate([x[:-1] for x in seen]).astype(float), **fields)


def segment():
    """Row 0 sees 1, 2, terminates at 3, is reset, and sees 11, 12. Row 1 sees 21 to 25."""
    return gb.SegmentBatch.from_arrays(
        env_spec=SCALAR_SPEC,
        observations=np.float32([[1, 2, 3, 11, 12], [21, 22, 23, 24, 25]]),
        actions=np.zeros((2, 4), int),
        rewards=np.float32([[1, 2, 0, 11], [21, 22, 23, 24]]),
        step_types=[[0, 2, 1, 0], [0, 1, 1, 1]],
        final_observations=np.float32([3]),
        valids=[[True, True, False, True], [True] * 4],
    )


def row(nest, *index):
    """One row of every leaf by path, as plain Python values."""
    return {path: x[(*index, ...)].tolist() for path, x in leaves(nest)}


def assert_same(got, wanted):
    assert equal_objects(got, wanted), (got, wanted)


def chi_square(values, chances):
    """Pearson's statistic per degree of freedom: near 1 if `values` were drawn by `chances`."""
    expected = len(values) * np.array(list(chances.values())) / sum(chances.values())
    counts = np.array([np.count_nonzero(values == value) for value in chances])
    assert counts.sum() == len(values)
    return ((counts - expected) ** 2 / expected).sum() / (len(chances) - 1)
