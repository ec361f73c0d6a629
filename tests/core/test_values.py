import itertools

import numpy as np
from gymnasium import spaces

from garage_batches.core.arrays import to_device
from garage_batches.core.spaces import leaf_specs
from garage_batches.core.values import QuickCheck

SPACES = [
    spaces.Box(-np.inf, np.inf, (1,), np.float16),
    spaces.Box(-1.5, 2**30, (1,), np.float32),
    spaces.Box(-np.inf, -2.5, (1,), np.float16),
    spaces.Box(2**30, np.inf, (1,), np.float32),
    spaces.Box(np.array([-np.inf, 0]), np.array([np.inf, 2.5]), dtype=np.float64),
    spaces.Box(0, 255, (1,), np.uint8),
    spaces.Box(1, 2**63 + 2, (1,), np.uint64),
    spaces.MultiDiscrete([3, 300], start=[-2, 0]),
    spaces.MultiBinary(1),
]
EDGES = [0, 1, 2, 3, 255, 256, 2049, 70000, 2**24, 2**24 + 1, 2**30, 2**53 + 1, 2**63, 2**64 - 1]


def values_of(dtype):
    signed = [*EDGES, *(-n for n in EDGES)]
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([*map(float, signed), 2.5, 1e300, np.inf, np.nan]).astype(dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([n for n in signed if least <= n <= most], dtype)


def is_kept(space, value):
    """By Python's exact arithmetic: in bounds, and changed by no more than a float's rounding."""
    leaf = leaf_specs(space)
    if not all(
        low <= value <= high
        for low, high in zip(leaf.low.tolist(), leaf.high.tolist(), strict=True)
    ):
        return False
    if leaf.dtype.kind != "f":
        return type(value) is not float
    with np.errstate(over="ignore"):
        stored = float(leaf.dtype.type(value))
    return stored == value or (type(value) is float and np.isfinite(stored))


def assert_passes_only_what_is_kept_and_all_that_is_small(device):
    for space, dtype in itertools.product(SPACES, map(np.dtype, "?bBHiIqQefd")):
        check = QuickCheck(leaf_specs(space), 1)
        for value in values_of(dtype):
            x = np.full((1, *space.shape), value)
            passes = check.passing_rows(to_device(x, device))[0] if device else check.passes(x)
            kept = is_kept(space, value.item()) and dtype.kind in leaf_specs(space).dtype_kinds
            assert kept if passes else not (kept and abs(value.item()) < 300), (space, x)


def test_the_quick_check_of_arrays():
    assert_passes_only_what_is_kept_and_all_that_is_small(None)


def test_the_quick_check_of_tensors(device):
    assert_passes_only_what_is_kept_and_all_that_is_small(device)
