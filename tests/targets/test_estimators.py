"""Every back end of every estimator against the reference, and the identities between them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.testing import reference
from tests.builders import SCALAR_SPEC
from tests.laws.model import half_as_many
from tests.targets.estimating import (
    as_arrays,
    assert_close,
    critic,
    each_backend,
    estimate,
    random_arrays,
)

FRACTIONS = st.sampled_from([0.0, 0.5, 0.9, 1.0]) | st.floats(0, 1)
CLIPS = st.sampled_from([1.0, 0.0, 0.7, 2.5, np.inf])
FACTORS = st.fixed_dictionaries(
    dict.fromkeys(["gamma", "gae_lambda", "td_lambda"], FRACTIONS),
    optional={"rho_clip": CLIPS, "c_clip": CLIPS},
)
RNGS = st.integers(0, 2**32).map(np.random.default_rng)
DTYPES = st.sampled_from([np.float64, np.float32])
ORDERED = st.one_of(
    batches(SCALAR_SPEC, infos=False, max_reward=10, max_length=9)
    for batches in (gbst.segment_batches, gbst.trajectory_batches, gbst.episode_batches)
)


@each_backend
@given(batch=ORDERED, rng=RNGS, dtype=DTYPES, factors=FACTORS)
def test_batch_forms_agree_with_the_reference(backend, batch, rng, dtype, factors):
    pytest.importorskip(backend)
    arguments = critic(batch, rng, dtype)
    expected = estimate(reference, **as_arrays(batch, **arguments), **factors)
    if isinstance(batch, gb.SegmentBatch):
        expected = {name: np.where(batch.valids, x, 0) for name, x in expected.items()}
    assert_close(
        estimate(gb, batch=batch, backend=backend, **arguments, **factors), expected, dtype
    )


@each_backend
@given(st.data(), RNGS, DTYPES, FACTORS, st.sampled_from([0.2, 0, 0.05, 0.6]))
def test_array_forms_agree_with_the_reference(backend, data, rng, dtype, factors, end_rate):
    pytest.importorskip(backend)
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5, 9, 0]), min_size=1, max_size=3))
    arguments = random_arrays(rng, shape, dtype, end_rate) | factors
    arguments["axis"] = data.draw(st.integers(-len(shape), len(shape) - 1))
    results = estimate(gb.functional, backend=backend, **arguments)
    assert_close(results, estimate(reference, **arguments), dtype)


@each_backend
@half_as_many
@given(batch=ORDERED, rng=RNGS, factors=FACTORS, data=st.data())
def test_changing_one_episode_never_changes_the_targets_of_another(
    backend, batch, rng, factors, data
):
    pytest.importorskip(backend)
    batch = batch.evolve(rewards=batch.rewards.astype(float))
    arguments = critic(batch, rng)
    arrays = as_arrays(batch, **arguments)
    ends = arrays["terminated"] | arrays["truncated"]
    ends[..., -1:] = True
    episodes = np.cumsum(ends).reshape(ends.shape) - ends
    changed = episodes == data.draw(st.integers(0, int(episodes.max(initial=0))))
    junk = data.draw(st.sampled_from([np.nan, np.inf, -1e300, 7.0]))
    owners = {"values": changed, "log_rhos": changed}
    if isinstance(batch, gb.SegmentBatch):
        owners |= {"last_values": changed[:, -1], "timeout_values": changed[batch.timeouts]}
    else:
        owners |= {"last_values": changed[ends]}
    spoiled = {name: np.where(owners[name], junk, x) for name, x in arguments.items()}
    other = batch.evolve(rewards=np.where(changed, -np.inf, batch.rewards))
    before = estimate(gb, batch=batch, backend=backend, **arguments, **factors)
    after = estimate(gb, batch=other, backend=backend, **spoiled, **factors)
    for name in before:
        np.testing.assert_array_equal(after[name][~changed], before[name][~changed], err_msg=name)


@given(ORDERED, RNGS, FRACTIONS)
def test_gae_runs_from_the_td_error_to_the_bootstrapped_return(batch, rng, gamma):
    arguments = critic(batch, rng) | {"batch": batch, "gamma": gamma}
    values = arguments["values"]
    if isinstance(batch, gb.SegmentBatch):
        values = np.where(batch.valids, values, 0)
    arguments["log_rhos"][:] = 0
    none, full = (estimate(gb, gae_lambda=x, td_lambda=x, **arguments) for x in (0, 1))
    np.testing.assert_allclose(none["gae"], none["td_errors"], atol=1e-10)
    np.testing.assert_allclose(full["gae"], full["bootstrapped_returns"] - values, atol=1e-10)
    np.testing.assert_allclose(full["vtrace targets"], full["lambda_returns"], atol=1e-10)
