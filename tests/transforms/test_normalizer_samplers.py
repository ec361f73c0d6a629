"""Fitting a normalizer to a sampler, and pooling its axes."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.transforms import readings
from tests.sampling.plain import numbered

METHODS = pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
RNG = np.random.default_rng(0)
LENGTHS = [5, 2, 4]
IMAGES = RNG.integers(0, 256, (14, 4, 5, 3), np.uint8)
STATES, ACTIONS = RNG.normal(size=(14, 2)), RNG.normal(size=(11, 2))
PLANE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
ROBOT = gb.TrajectoryBatch.from_arrays(
    env_spec=gb.EnvSpec(
        spaces.Dict(image=spaces.Box(0, 255, (4, 5, 3), np.uint8), state=PLANE), PLANE
    ),
    observations={"image": IMAGES[:11], "state": STATES[:11]},
    last_observations={"image": IMAGES[11:], "state": STATES[11:]},
    actions=ACTIONS,
    rewards=np.zeros(11),
    terminals=np.isin(np.arange(11), [4, 6, 10]),
    lengths=LENGTHS,
)


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(readings, "_BATCH", 40)


def assert_measures(fitted, values, axis=0, key=None):
    expected = {"mean": values.mean(axis), "variance": values.var(axis)}
    if fitted.method != "standard":
        levels = (0, 1) if fitted.method == "minmax" else (0.01, 0.99)
        expected["low"], expected["high"] = np.quantile(values.astype(float), levels, axis)
    for name, wanted in expected.items():
        found = getattr(fitted, name) if key is None else getattr(fitted, name)[key]
        np.testing.assert_allclose(found.squeeze(), wanted, atol=1e-12)


@METHODS
@pytest.mark.parametrize("padding", ["zero", "repeat"])
def test_relative_chunks_are_measured_at_their_valid_slots(method, padding):
    offsets = {"observations": {"state": [0]}, "actions": range(3)}
    sampler = gb.WindowSampler(ROBOT, offsets=offsets, padding=padding, seed=0)
    relative = sampler.map(lambda x: x.evolve(actions=x.actions - x.observations["state"]))
    state = sampler.state_dict()
    fitted = gb.Normalizer.fit(relative, "actions", method=method)
    stops = np.repeat(np.cumsum(LENGTHS), LENGTHS)
    slots = [ACTIONS[k] - STATES[t] for t in range(11) for k in range(t, min(t + 3, stops[t]))]
    assert_measures(fitted, np.array(slots))
    assert fitted.count == 11 and sampler.state_dict() == state
    assert gb.Normalizer.from_json(fitted.to_json()) == fitted


@pytest.mark.parametrize(
    ("make", "seen"),
    [
        (gb.TransitionSampler, [1, 2, 3, 1001, 1002]),
        (gb.EpisodeSampler, [1, 2, 3, 1001, 1002]),
        (lambda x: gb.SegmentSampler(x, 4), [1, 2, 3, 1001, 2, 3, 1001, 1002]),
        (lambda x: gb.Prioritized(gb.WindowSampler(x, 2)), [1, 2, 2, 3, 1001, 1002]),
        (lambda x: gb.Mixture([gb.EpisodeSampler(x)] * 2, [1, 9]), [1, 2, 3, 1001, 1002]),
    ],
)
def test_every_sampler_and_source_is_measured(make, seen):
    runs = numbered([3, 2])
    buffer = gb.TrajectoryBuffer(runs.env_spec, 16)
    buffer.extend(runs)
    for source in (runs, buffer):
        assert_measures(gb.Normalizer.fit(make(source), method="minmax"), np.float64(seen))


def test_a_sampler_on_a_device_gives_the_same(device):
    ours, theirs = (gb.WindowSampler(ROBOT, 3, padding="zero", device=x) for x in (device, None))
    assert gb.Normalizer.fit(ours, axes=(0, 1)) == gb.Normalizer.fit(theirs, axes=(0, 1))


def test_one_pass_serves_every_key():
    sizes = []
    sampler = gb.TransitionSampler(ROBOT).map(lambda x: sizes.append(len(x)) or x)
    gb.Normalizer.fit(sampler)
    assert sum(sizes) == 11 + 2  # map() and fit() each look at the first item


def test_keys_with_their_own_offsets_merge_exactly():
    def fit(runs):
        offsets = {"observations": {"image": [0], "state": [-2, -1, 0]}}
        return gb.Normalizer.fit(gb.WindowSampler(runs, offsets=offsets, padding="zero"))

    merged, whole = pickle.loads(pickle.dumps(fit(ROBOT[:1]))).merge(fit(ROBOT[1:])), fit(ROBOT)
    for key in ("image", "state"):
        np.testing.assert_allclose(merged.mean[key], whole.mean[key])
        np.testing.assert_allclose(merged.variance[key], whole.variance[key])


def test_what_a_sampler_cannot_give_is_refused():
    states = gb.WindowSampler(ROBOT, offsets={"observations": {"state": [0]}})
    assert gb.Normalizer.fit(states).mean["image"] is None
    with pytest.raises(ValueError, match=r"do not name observations\['image'\]"):
        gb.Normalizer.fit(states, keys=["image"])
    with pytest.raises(ValueError, match="have no actions"):
        gb.Normalizer.fit(states, "actions")
    with pytest.raises(ValueError, match="no items"):
        gb.Normalizer.fit(gb.TransitionSampler(gb.TrajectoryBuffer(ROBOT.env_spec, 8)))
    far = gb.WindowSampler(ROBOT, offsets={"actions": [9]}, padding="zero")
    with pytest.raises(gb.BatchError, match="no valid slot"):
        gb.Normalizer.fit(far, "actions")
    rng = np.random.default_rng(0)
    noisy = gb.WindowSampler(ROBOT, 1).map(lambda x: x.evolve(actions=rng.random((len(x), 1))))
    with pytest.raises(ValueError, match="changed between two"):
        gb.Normalizer.fit(noisy, "actions", method="quantile")


@METHODS
@pytest.mark.parametrize("source", [ROBOT, gb.TransitionSampler(ROBOT)], ids=["batch", "sampler"])
def test_axes_give_a_statistic_for_each_channel(method, source):
    fitted = gb.Normalizer.fit(source, method=method, axes=(0, 1))
    assert fitted.mean["image"].shape == (1, 1, 3)
    assert_measures(fitted, IMAGES[:11], (0, 1, 2), "image")
    assert_measures(fitted, STATES[:11], 0, "state")
    by_key = gb.Normalizer.fit(source, method=method, axes={"image": [-1, 0], "state": 0})
    assert by_key.mean["image"].shape == (1, 5, 1)
    assert_measures(by_key, IMAGES[:11], (0, 1, 3), "image")
    assert_measures(by_key, STATES[:11], (0, 1), "state")


def test_pooled_statistics_serve_any_size_and_are_saved():
    fitted = pickle.loads(pickle.dumps(gb.Normalizer.fit(ROBOT, axes=(0, 1))))
    pixels = IMAGES[:11].reshape(-1, 3)
    expected = (IMAGES - pixels.mean(0)) / pixels.std(0)
    np.testing.assert_allclose(fitted.apply(ROBOT).observations["image"], expected[:11], atol=1e-6)
    corner = fitted.normalize({"image": IMAGES[0, :2, :2]})
    np.testing.assert_allclose(corner["image"], expected[0, :2, :2], atol=1e-6)
    np.testing.assert_allclose(fitted.invert(corner)["image"], IMAGES[0, :2, :2], atol=1e-4)
    with pytest.raises(gb.BatchError, match=r"must end in \(1, 1, 3\)"):
        fitted.normalize({"image": IMAGES[..., :1]})
    halves = [gb.Normalizer.fit(x, axes=(0, 1)) for x in (ROBOT[:1], ROBOT[1:])]
    assert_measures(halves[0].merge(halves[1]), pixels, 0, "image")


def test_a_pooled_constant_is_only_shifted():
    fitted = gb.Normalizer.fit(ROBOT.evolve(actions=np.full((11, 2), 0.1)), "actions", axes=0)
    assert fitted.variance.tolist() == [0] and fitted.normalize([1.1, 0.1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("axes", "message"),
    [(3, "no Box measured"), ("hw", "must be integers"), ({"depth": 0}, "axes names 'depth'")],
)
def test_bad_axes_are_refused(axes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gb.Normalizer.fit(ROBOT, axes=axes)
