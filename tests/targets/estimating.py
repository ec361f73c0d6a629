"""Running every estimator at once, on random data, for comparison with the reference."""

import inspect

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import TERMINAL, TIMEOUT

each_backend = pytest.mark.parametrize("backend", ["numpy", "numba", "torch"])


def estimate(module, without=(), **arguments):
    """Every estimator's results by name. Each gets those of the arguments that it takes."""
    results = {}
    if "values" in arguments:
        arguments["q_values"] = arguments["values"]
    for name in reference.__all__:
        if name in without or not (fn := getattr(module, name, None)):  # retrace has no batch form
            continue
        taken = inspect.signature(fn).parameters.keys() & arguments.keys()
        results[name] = fn(**{key: arguments[key] for key in taken})
    results["vtrace targets"], results["vtrace advantages"] = results.pop("vtrace")
    return results


def assert_close(results, expected, dtype):
    assert results.keys() | {"retrace"} == expected.keys()
    for name, got in results.items():
        # Returns with no values take the dtype of the rewards, which may be as narrow as float16.
        wanted = expected[name]
        assert got.shape == wanted.shape
        assert got.dtype == dtype or name == "returns_to_go"
        tolerance = np.finfo(got.dtype).eps * (2 if got.itemsize == 2 else 200)
        scale = np.abs(wanted).max(initial=10)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=name)


def critic(batch, rng, dtype=np.float64, ensemble=()):
    """Random arguments for a batch's estimators."""
    steps, entry = batch.step_types.shape, batch.env_spec.reward_shape + ensemble
    shapes = {"values": steps + entry, "log_rhos": steps, "last_values": (len(batch), *entry)}
    if isinstance(batch, gb.SegmentBatch):
        shapes["timeout_values"] = (int(batch.timeouts.sum()), *entry)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def as_arrays(batch, values, log_rhos, last_values, timeout_values=None):
    """The same problem as the reference takes it."""
    next_values = np.roll(values, -1, batch.step_types.ndim - 1)
    truncated = batch.step_types == TIMEOUT
    if isinstance(batch, gb.SegmentBatch):
        next_values[:, -1] = last_values
        next_values[truncated] = timeout_values
    else:
        lasts = np.cumsum(batch.lengths.tolist(), dtype=int) - 1
        next_values[lasts], truncated[lasts] = last_values, True
    arrays = {"values": values, "next_values": next_values, "log_rhos": log_rhos}
    flags = {"terminated": batch.step_types == TERMINAL, "truncated": truncated}
    return {"rewards": batch.rewards, **arrays, **flags}


def random_arrays(rng, shape, dtype, end_rate):
    names = ("rewards", "values", "next_values", "log_rhos")
    arrays = {name: rng.normal(size=shape).astype(dtype) for name in names}
    arrays |= {name: rng.random(shape) < end_rate for name in ("terminated", "truncated")}
    arrays["next_values"][arrays["terminated"]] = np.nan
    for x in arrays.values():
        x.flags.writeable = False
    return arrays
