"""The estimators against the reference at chosen places: defaults, tile edges and extremes."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import SCALAR_SPEC
from tests.laws.estimating import (
    as_arrays,
    assert_close,
    critic,
    each_backend,
    estimate,
    random_arrays,
)

FACTORS = {"gamma": 0.9, "gae_lambda": 0.8, "td_lambda": 0.7}
CLIPS = {"rho_clip": 1.5, "c_clip": 0.6}


@each_backend
def test_the_default_axis_and_clips_are_those_of_the_reference(backend):
    pytest.importorskip(backend)
    arguments = random_arrays(np.random.default_rng(0), (2, 3, 6), np.float64, 0.1) | FACTORS
    results = estimate(gb.functional, backend=backend, **arguments)
    assert_close(results, estimate(reference, **arguments), np.float64)


@pytest.fixture(params=[3, 10])
def small_tiles(request, monkeypatch):
    """The numba kernel's outer loop as plain Python, so that a few steps span many tiles."""
    pytest.importorskip("numba")
    from garage_batches.targets import numba_backend

    kernel = numba_backend._solve
    monkeypatch.setattr(numba_backend, "_solve", getattr(kernel, "py_func", kernel))
    monkeypatch.setattr(numba_backend, "TILE", request.param)


@pytest.mark.parametrize("end_rate", [0, 0.1])
@pytest.mark.parametrize(("shape", "axis"), [((3, 23), 1), ((2, 7, 2), 1), ((5, 13), 0)])
def test_sums_carry_across_tiles(small_tiles, shape, axis, end_rate):
    arguments = random_arrays(np.random.default_rng(1), shape, np.float64, end_rate)
    arguments |= FACTORS | CLIPS | {"axis": axis}
    results = estimate(gb.functional, backend="numba", **arguments)
    assert_close(results, estimate(reference, **arguments), np.float64)


def random_segment(rng, envs=4, length=17):
    step_types = rng.choice([1, 2, 3], (envs, length), p=[0.8, 0.1, 0.1])
    return gb.SegmentBatch(
        env_spec=SCALAR_SPEC,
        observations=np.zeros((envs, length + 1)),
        actions=np.zeros((envs, length), int),
        rewards=rng.normal(size=(envs, length)),
        step_types=step_types,
        final_observations=np.zeros(np.count_nonzero(step_types > 1)),
    )


@pytest.mark.parametrize("factors", [FACTORS, FACTORS | CLIPS])
def test_a_batch_reads_its_next_values_across_tiles(small_tiles, factors):
    rng = np.random.default_rng(2)
    for batch in (segment := random_segment(rng), segment.to_trajectories()):
        arguments = critic(batch, rng)
        expected = estimate(reference, **as_arrays(batch, **arguments), **factors)
        results = estimate(gb, batch=batch, backend="numba", **arguments, **factors)
        assert_close(results, expected, np.float64)


@pytest.mark.parametrize("factor", ["gamma", "gae_lambda", "td_lambda", "rho_clip", "c_clip"])
def test_a_bad_factor_is_named(factor):
    rng = np.random.default_rng(3)
    batch, factors = random_segment(rng), FACTORS | {factor: -1}
    arguments = critic(batch, rng)
    with pytest.raises(ValueError, match=f"^{factor} must"):
        estimate(gb, batch=batch, **arguments, **factors)
    with pytest.raises(ValueError, match=f"^{factor} must"):
        estimate(gb.functional, **as_arrays(batch, **arguments), **factors)
