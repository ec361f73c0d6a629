"""`Normalizer` by min-max and quantile, for chosen keys, and applied to whole batches."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.core.nest import leaves
from garage_batches.transforms import statistics
from tests.builders import TIMEOUT, assert_frozen, runs, two_episodes
from tests.sampling.plain import numbered, segment
from tests.sampling.test_window_options import Encoded, keyed
from tests.transforms.test_normalizer import locked_joint, steps_of

METHODS = ["standard", "minmax", "quantile"]


def test_minmax_maps_the_least_and_greatest_to_the_ends():
    values = np.float32([[1, -8], [2, 0], [5, -2]])
    fitted = gb.Normalizer.fit(steps_of(values), method="minmax")
    assert (fitted.low.tolist(), fitted.high.tolist()) == ([1, -8], [5, 0])
    assert fitted.normalize(values).tolist() == [[-1, -1], [-0.5, 1], [1, 0.5]]
    assert fitted.invert([2, 0]).tolist() == [7, -4]
    assert repr(fitted) == "Normalizer(observations of 3 steps, by minmax)"


@given(npst.arrays(np.float64, (4, 2), elements=st.floats(-1e9, 1e9)))
def test_minmax_never_rounds_past_the_ends(values):
    assert abs(gb.Normalizer.fit(steps_of(values), method="minmax").normalize(values)).max() <= 1


def test_quantile_maps_the_percentiles_to_the_ends_and_clips_nothing():
    values = np.float64([-1e6, *range(1, 100), 1e6])
    fitted = gb.Normalizer.fit(steps_of(values), method="quantile")
    assert (fitted.low, fitted.high) == (1, 99)
    assert fitted.normalize([1, 50, 99, 148]).tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "i8", "u8", "f2", ">f8"])
@given(data=st.data(), counts=st.sampled_from([1, 1 << 9]))
def test_quantiles_are_numpys_whatever_the_chunks_and_passes(dtype, data, counts):
    elements = {"allow_nan": False, "min_value": -(2**15), "max_value": 2**15}
    shapes = npst.array_shapes(min_dims=1, max_dims=3, max_side=4)
    values = data.draw(npst.arrays(dtype, shapes, elements=elements if "f" in dtype else None))
    levels, parts = [0, 0.3, 0.5, 1], [values[:1], values[1:]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_COUNTS", counts if values.itemsize < 4 else 1 << 15)
        found = statistics.quantiles(lambda: iter(parts), len(values), levels)
    wide = values.astype(np.float64)
    expected = np.quantile(wide, levels, axis=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-15 * abs(wide).max() + 1e-320)


@pytest.mark.parametrize("method", METHODS)
def test_a_dataset_is_read_in_chunks_that_cross_runs_and_shards(tmp_path, monkeypatch, method):
    rng = np.random.default_rng(0)
    batch = runs([rng.normal(size=n) for n in (3, 40, 2, 2, 19)], [TIMEOUT] * 5)
    with gb.DatasetWriter(tmp_path / "data", batch.env_spec) as writer:
        for run in batch:
            writer.append(run)
            writer.flush()
    monkeypatch.setattr(statistics, "_CHUNK", 14)
    values = batch.observations.astype(np.float64)
    with gb.Dataset(tmp_path / "data") as dataset:
        fitted = gb.Normalizer.fit(dataset, method=method)
    assert (fitted.count, fitted.mean, fitted.std) == pytest.approx(
        (61, values.mean(), values.std())
    )
    if method != "standard":
        levels = [0, 1] if method == "minmax" else [0.01, 0.99]
        assert [fitted.low, fitted.high] == pytest.approx(np.quantile(values, levels))


def test_chunks_follow_an_index_that_skips_and_reorders(monkeypatch):
    monkeypatch.setattr(statistics, "_CHUNK", 6)
    batch = numbered([2, 5, 1, 4])
    index = batch._table.index.select(np.array([3, 0, 1]))
    parts = [x.tolist() for x in statistics.chunks(np.arange(12), index)]
    assert parts == [[8, 9, 10], [11, 0, 1], [2, 3, 4], [5, 6]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [np.float32([0.3] * 3), locked_joint()], ids=["still", "locked"])
def test_an_entry_that_does_not_vary_is_only_shifted(method, values):
    fitted = gb.Normalizer.fit(steps_of(values), method=method)
    assert fitted.normalize(0.8) == pytest.approx(0.5)
    assert fitted.invert(0.5) == pytest.approx(0.8)


def test_an_entry_whose_percentiles_coincide_is_only_shifted():
    fitted = gb.Normalizer.fit(steps_of(np.float32([2] * 500 + [3])), method="quantile")
    assert fitted.normalize([2, 3]).tolist() == [0, 1]


@pytest.mark.parametrize("keys", [["arm"], "arm", [("arm", "state")]])
@pytest.mark.parametrize("method", METHODS)
def test_only_the_chosen_keys_are_read_and_changed(keys, method):
    batch = keyed(two_episodes())
    source = Encoded(batch)
    source.frames["image"].take = None
    source.frames["arm"]["state"].take = batch.observations["arm"]["state"].__getitem__
    fitted = gb.Normalizer.fit(source, method=method, keys=keys)
    alone = gb.Normalizer.fit(steps_of(batch.observations["arm"]["state"]), method=method)
    scaled = fitted.normalize(batch.observations)
    assert fitted.mean["image"] is None and scaled["image"] is batch.observations["image"]
    assert scaled["arm"]["state"].tolist() == alone.normalize(-scaled["image"]).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["imag"]}, r"names 'imag', but observations has the keys \['image', 'arm'\]"),
        ({"keys": [("arm", "x")]}, r"names 'x', but observations\['arm'\] has the keys \['state"),
        ({"keys": ["image"], "field": "actions"}, "actions has no keys"),
        ({"keys": []}, "keys is empty"),
        ({"method": "max"}, "method must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gb.Normalizer.fit(keyed(two_episodes()), **options)


def test_a_dict_may_have_only_some_keys():
    fitted = gb.Normalizer.fit(keyed(two_episodes()), method="minmax")
    assert fitted.normalize({"image": 103.0}) == {"image": 1}
    assert fitted.invert({"arm": {"state": -1.0}}) == {"arm": {"state": -103}}
    with pytest.raises(gb.BatchError, match=r"\['imag'\] is not in the space.*'image', 'arm'"):
        fitted.normalize({"imag": 1.0})
    with pytest.raises(gb.BatchError, match="is missing"):
        fitted.normalize({})


def test_minmax_merges_and_quantiles_do_not():
    batch = keyed(two_episodes())
    fits = {m: [gb.Normalizer.fit(x, method=m, keys=["image"]) for x in batch] for m in METHODS}
    merged = fits["minmax"][1].merge(fits["minmax"][0])
    assert (merged.count, merged.low["image"], merged.high["image"]) == (7, 1, 103)
    assert merged.normalize({"image": 103.0, "arm": {"state": 5}})["image"] == 1
    with pytest.raises(ValueError, match="by quantile cannot merge"):
        fits["quantile"][0].merge(fits["quantile"][1])
    with pytest.raises(ValueError, match="'standard' Normalizer cannot merge with a 'minmax'"):
        fits["standard"][0].merge(fits["minmax"][1])
    with pytest.raises(ValueError, match="different shapes"):
        merged.merge(gb.Normalizer.fit(batch, method="minmax"))


@pytest.mark.parametrize("method", METHODS)
def test_json_and_pickle_keep_the_method_and_the_keys(method):
    fitted = gb.Normalizer.fit(keyed(two_episodes()), method=method, keys=["image"])
    for same in (gb.Normalizer.from_json(fitted.to_json()), pickle.loads(pickle.dumps(fitted))):
        assert same == fitted and same.method == method
        assert same.normalize({"image": 7.0}) == fitted.normalize({"image": 7.0})
        assert_frozen(same)


def test_json_is_version_1_only_if_the_mean_and_variance_say_everything():
    fits = [gb.Normalizer.fit(two_episodes(), method=method) for method in METHODS]
    fits.append(gb.Normalizer.fit(steps_of(locked_joint())))
    assert [json.loads(fitted.to_json())["version"] for fitted in fits] == [1, 2, 2, 2]


@pytest.mark.parametrize(
    "change",
    [
        {"version": 3},
        {"method": "max"},
        {"low": None},
        {"high": {"shape": [], "values": [0]}},
        {"high": {"shape": [1], "values": [200]}},
    ],
)
def test_damaged_json_is_refused(change):
    saved = json.loads(gb.Normalizer.fit(two_episodes(), method="minmax").to_json())
    with pytest.raises(ValueError, match="not a saved Normalizer"):
        gb.Normalizer.from_json(json.dumps(saved | change))


HALVES = gb.Normalizer.fit(steps_of(np.float32([-1, 3])), method="minmax")  # (x - 1) / 2


def test_apply_changes_the_next_last_and_final_observations_too(device):
    scaled = HALVES.apply(two_episodes())
    assert scaled.observations.tolist() == [0, 0.5, 1, 1.5, 50, 50.5, 51]
    assert scaled.last_observations.tolist() == [2, 51.5]
    assert scaled.next_observations.tolist() == [0.5, 1, 1.5, 2, 50.5, 51, 51.5]
    assert_frozen(scaled)
    assert HALVES.apply(segment()).to_trajectories() == HALVES.apply(segment().to_trajectories())
    for batch in (two_episodes(), two_episodes().to_time_steps(), segment()):
        assert HALVES.apply(batch.to(device)) == HALVES.apply(batch).to(device)


@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
@given(
    st.one_of(gbst.trajectory_batches(min_size=1), gbst.segment_batches(min_size=1)),
    st.sampled_from(["observations", "actions"]),
    st.sampled_from(METHODS),
)
def test_what_apply_gives_fits_its_spec_and_is_what_normalize_gives(batch, field, method):
    steps = batch.to_time_steps()
    floats = [x for _, x in leaves(getattr(steps, field)) if x.dtype.kind == "f"]
    assume(len(steps) and all((abs(x.astype(float)) < 1e30).all() for x in floats))
    fitted = gb.Normalizer.fit(batch, field, method=method)
    with np.errstate(over="ignore"):
        scaled, expected = fitted.apply(batch), fitted.normalize(getattr(steps, field))
        assert type(batch)(**scaled._arguments()) == scaled
        assert scaled.to_time_steps() == fitted.apply(steps)
    np.testing.assert_equal(getattr(scaled.to_time_steps(), field), expected)


def test_the_new_spec_has_floats_without_bounds_and_the_rest_as_it_was():
    pixels, gear = spaces.Box(0, 255, (), np.uint8), spaces.Discrete(3)
    seen = {"b": np.uint8([0, 9]), "a": (np.uint8([0, 9]), np.array([0, 2]))}
    steps = steps_of(seen, spaces.Dict(b=pixels, a=spaces.Tuple([pixels, gear])))
    scaled = gb.Normalizer.fit(steps, keys=["a"]).apply(steps)
    free = spaces.Box(-np.inf, np.inf, (), np.float32)
    space = scaled.env_spec.observation_space
    assert list(space.items()) == [("b", pixels), ("a", spaces.Tuple([free, gear]))]
    assert scaled.env_spec.action_space == steps.env_spec.action_space


@pytest.mark.parametrize("padding", [None, "zero", "repeat"])
def test_normalised_windows_are_windows_of_normalised_runs(padding, device):
    batch = keyed(two_episodes())
    fitted = gb.Normalizer.fit(batch, method="quantile")
    offsets = {"observations": {"arm": [-1, 0, 1]}, "next_observations": [0, 1], "actions": [0]}
    windows, expected = (
        gb.WindowSampler(x, offsets=offsets, padding=padding)[:]
        for x in (batch, fitted.apply(batch))
    )
    assert fitted.apply(windows) == expected
    assert fitted.apply(windows.to(device)) == expected.to(device)
    assert fitted.apply(windows[:0]) == expected[:0]


def test_a_step_of_zeros_that_is_repeated_is_normalised():
    batch = runs([[3, 0, 9]], [TIMEOUT])
    windows = gb.WindowSampler(batch, offsets={"observations": range(3)}, padding="repeat")[0]
    assert HALVES.apply(windows).observations.tolist() == [[1, -0.5, -0.5]]


def test_apply_takes_frame_stacks_and_windows_without_the_field():
    stacks = gb.FrameStack(2, "repeat").apply(two_episodes())
    assert HALVES.apply(stacks) == gb.FrameStack(2, "repeat").apply(HALVES.apply(two_episodes()))
    windows = gb.WindowSampler(two_episodes(), offsets={"actions": [0]})[:]
    assert HALVES.apply(windows) == windows


def test_apply_never_makes_the_host_wait(device, waits):
    windows = gb.WindowSampler(two_episodes(), 3, padding="zero")[:].to(device)
    with waits() as waited:
        HALVES.apply(windows)
    assert waited == []


def test_apply_refuses_what_it_was_not_fitted_to():
    pairs = gb.Normalizer.fit(steps_of(np.zeros((2, 2))))
    with pytest.raises(gb.BatchError, match=r"shape \(2,\) at observations.*one of shape \(\)"):
        pairs.apply(two_episodes())
    with pytest.raises(gb.BatchError, match="at actions, but the batch has no Box"):
        gb.Normalizer.fit(steps_of(np.zeros(2)), "actions").apply(two_episodes())
    with pytest.raises(TypeError, match="needs a batch, but got a ndarray"):
        pairs.apply(np.zeros(2))


def quantile_fit(values):
    return gb.Normalizer.fit(steps_of(values), method="quantile")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("noise", [2.0**-23, 1e-6])
def test_an_entry_that_idles_in_noise_is_only_shifted(dtype, noise):
    values = np.tile([noise, -noise], 200).astype(dtype)
    values[[100, 301]] = 0.5
    fitted = quantile_fit(values)
    assert (fitted.low, fitted.high) == (0, 0)
    np.testing.assert_array_equal(fitted.normalize(values), values)
    assert gb.Normalizer.from_json(fitted.to_json()) == fitted


@pytest.mark.parametrize(("size", "outlier"), [(1e-9, 5e-9), (0.01, 1e9), (1, 1e9)])
def test_small_values_and_values_beside_a_glitch_are_still_scaled(size, outlier):
    values = np.tile(np.float32([size, -size]), 200)
    values[[100, 301]] = outlier
    assert quantile_fit(values).normalize(values[:2]).tolist() == [1, -1]


def test_json_that_was_fitted_to_noise_scales_as_when_it_was_saved():
    saved = json.loads(quantile_fit(np.float32([-1, 1])).to_json())
    saved["low"]["values"], saved["high"]["values"] = [-(2.0**-23)], [2.0**-23]
    assert gb.Normalizer.from_json(json.dumps(saved)).normalize(0.5) == 2**22
