"""Each back end against TorchRL, and against the plain loops at the sizes where blocks meet."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import garage_batches as gb
from garage_batches.testing import reference
from tests.builders import SCALAR_SPEC

FLAGS = ("terminated", "truncated")
ESTIMATORS = {
    "returns_to_go": (("rewards", *FLAGS), {}),
    "bootstrapped_returns": (("rewards", "next_values", *FLAGS), {}),
    "td_errors": (("rewards", "values", "next_values", *FLAGS), {}),
    "gae": (("rewards", "values", "next_values", *FLAGS), {"gae_lambda": 0.99}),
    "lambda_returns": (("rewards", "values", "next_values", *FLAGS), {"td_lambda": 0.99}),
    "retrace": (("rewards", "values", "next_values", *FLAGS, "log_rhos"), {"td_lambda": 0.9}),
    "vtrace": (
        ("rewards", "values", "next_values", *FLAGS, "log_rhos"),
        {"rho_clip": 1.2, "c_clip": 1.01},
    ),
}


def rollout(shape, ends=0.1, dtype=np.float64):
    rng = np.random.default_rng(0)
    data = {
        name: rng.normal(size=shape).astype(dtype) for name in ("rewards", "values", "next_values")
    }
    data["log_rhos"] = rng.normal(0.3, 0.3, shape).astype(dtype)
    return data | {name: rng.random(shape) < ends / 2 for name in FLAGS}


def compare(on_backend, name, data, axis=-1, tolerance=1e-9, **factors):
    names, options = ESTIMATORS[name]
    arrays, options = [data[key] for key in names], options | {"gamma": 0.999, "axis": axis}
    options |= {key: x for key, x in factors.items() if key in options}
    result = on_backend(getattr(gb.functional, name), *arrays, **options)
    with np.errstate(all="ignore"):
        expected = np.asarray(getattr(reference, name)(*arrays, **options))
    finite = np.isfinite(expected)
    assert (np.isfinite(result) == finite).all()
    assert_allclose(result[finite], expected[finite], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((1,), 0), ((5, 13), -1), ((13, 5), 0), ((1, 7), 0), ((2, 6, 3), 1)]
)
def test_every_estimator_on_every_layout(on_backend, name, shape, axis):
    compare(on_backend, name, rollout(shape), axis)


def block_size(on_backend):
    if on_backend.name not in ("numba", "triton"):
        return 64
    return pytest.importorskip(f"garage_batches.targets.backends.{on_backend.name}").TILE


@pytest.mark.parametrize(("blocks", "extra"), [(1, -1), (1, 0), (1, 1), (2, 2), (5, 3)])
@pytest.mark.parametrize("name", ["gae", "vtrace"])
def test_lengths_around_the_block_size(on_backend, name, blocks, extra):
    length = blocks * block_size(on_backend) + extra
    compare(on_backend, name, rollout((length,), ends=2 / length))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("side", [3, 37])
def test_rows_that_straddle_blocks(on_backend, axis, side):
    long = 2 * block_size(on_backend) // min(side, 12) + 5
    for shape in ((side, long), (long, side)):
        compare(on_backend, "gae", rollout(shape, 0.01, np.float32), axis, tolerance=1e-3)


def test_a_flat_batch_of_one_huge_episode_among_tiny_ones(on_backend):
    block = block_size(on_backend)
    lengths = np.array([1, 2, 4 * block, block - 1, 1])
    data, lasts = rollout((lengths.sum(),), ends=0), np.cumsum(lengths) - 1
    data["terminated"][lasts[::2]] = data["truncated"][lasts] = True
    last_values = data["next_values"][lasts]
    data["next_values"] = np.where(
        data["truncated"], data["next_values"], np.roll(data["values"], -1)
    )
    batch = gb.TrajectoryBatch(
        env_spec=SCALAR_SPEC,
        observations=data["rewards"],
        last_observations=last_values,
        actions=np.zeros(lengths.sum(), int),
        rewards=data["rewards"],
        terminals=data["terminated"],
        lengths=lengths,
    )
    options = {"gamma": 1, "gae_lambda": 1}
    result = on_backend(gb.gae, batch, data["values"], last_values=last_values, **options)
    assert_allclose(
        result, reference.gae(*map(data.get, ESTIMATORS["gae"][0]), **options), atol=1e-8
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("name", "key"), [("gae", "rewards"), ("gae", "values"), ("vtrace", "log_rhos")]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_what_is_not_finite_stays_in_its_episode(on_backend, name, key, axis, bad):
    data = rollout((12, 12), ends=0.3)
    data[key][[3, 7, 11], [9, 6, 2]] = bad
    data["next_values"][data["terminated"]] = bad
    compare(on_backend, name, data, axis)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_a_sum_that_overflows_stays_in_its_episode(on_backend):
    rewards, flags = np.float32([1, 1, 3e38, 3e38]), np.array([False, True, False, False])
    result = on_backend(gb.functional.returns_to_go, rewards, flags, flags, gamma=1)
    assert result[:3].tolist() == [2, 1, np.inf]


def test_arrays_that_are_not_contiguous_and_flags_that_are_floats(on_backend):
    data = {key: x.astype(float).T for key, x in rollout((9, 4)).items()}
    compare(on_backend, "gae", data)


@pytest.mark.parametrize("name", ["gae", "lambda_returns", "vtrace"])
def test_torchrl_agrees(on_backend, torch, name):
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    data = rollout((6, 20), ends=0.2)
    # TorchRL's V-trace reads the next value from the next step's, so they must be the same.
    goes_on = ~(data["terminated"] | data["truncated"])[:, :-1]
    data["next_values"][:, :-1][goes_on] = data["values"][:, 1:][goes_on]
    r, v, after, log_rhos, terminated, truncated = (
        torch.tensor(x)[..., None] for x in data.values()
    )
    rest = (after, r, terminated | truncated, terminated)
    gamma, decay = torch.tensor([0.9, 0.99], dtype=torch.float64)
    if name == "gae":
        expected = peer.generalized_advantage_estimate(gamma, decay, v, *rest)[0]
    elif name == "lambda_returns":
        expected = peer.td_lambda_return_estimate(gamma, decay, *rest)
    else:
        clips = {"rho_thresh": 1.2, "c_thresh": 1.01}
        pair = peer.vtrace_advantage_estimate(gamma, log_rhos, 0 * r, v, *rest, **clips)
        expected = torch.stack(pair[::-1])
    names, options = ESTIMATORS[name]
    result = on_backend(getattr(gb.functional, name), *map(data.get, names), gamma=0.9, **options)
    assert_allclose(result, expected[..., 0], atol=1e-5)
