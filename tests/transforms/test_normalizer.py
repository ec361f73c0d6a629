import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.nest import leaves
from tests.builders import assert_frozen, two_episodes
from tests.sampling.plain import segment


def steps_of(observations, space=None):
    space = space or spaces.Box(-np.inf, np.inf, observations.shape[1:], observations.dtype)
    count = len(next(leaves(observations))[1])
    return gb.TimeStepBatch(
        env_spec=gb.EnvSpec(space, spaces.Box(0, np.inf, ())),
        observations=observations,
        next_observations=observations,
        actions=np.arange(count, dtype=np.float32),
        rewards=np.zeros(count),
        terminals=np.zeros(count, bool),
    )


@pytest.fixture
def nested():
    inner = spaces.Tuple([spaces.Box(0, 255, (), np.uint8), spaces.Discrete(3)])
    space = spaces.Dict([("x", spaces.Box(-9, 9, (2,))), (7, inner)])
    values = {"x": np.float32([[1, 5], [3, 5]]), 7: (np.uint8([200, 100]), np.array([0, 2]))}
    return steps_of(values, space)


def test_each_box_has_its_own_statistics_in_float64(nested):
    fitted = gb.Normalizer.fit(nested)
    assert fitted.count == 2
    assert (fitted.mean["x"].tolist(), fitted.std["x"].tolist()) == ([2, 5], [1, 0])
    assert (fitted.mean[7], fitted.std[7]) == ((150, None), (50, None))
    assert fitted.mean["x"].dtype == fitted.variance[7][0].dtype == np.float64
    assert gb.Normalizer.fit(nested, "actions").mean == 0.5
    assert_frozen(fitted)


def test_normalising_and_inverting(nested):
    fitted = gb.Normalizer.fit(nested)
    scaled = fitted.normalize(nested.observations)
    assert scaled["x"].tolist() == [[-1, 0], [1, 0]]
    assert [x.tolist() for x in scaled[7]] == [[1, -1], [0, 2]]
    assert scaled["x"].dtype == scaled[7][0].dtype == np.float32
    back = fitted.invert(scaled)
    assert (back["x"].tolist(), back[7][0].tolist()) == ([[1, 5], [3, 5]], [200, 100])
    single = fitted.normalize({7: (0, 1), "x": [4.0, 7.0]})
    assert (single["x"].tolist(), single[7]) == ([2, 2], (-3, 1))


def test_tensors_keep_their_device_and_dtype(nested, torch, device):
    moved = nested.to(device)
    fitted = gb.Normalizer.fit(moved)
    assert fitted == gb.Normalizer.fit(nested)
    scaled = fitted.normalize(moved.observations)
    assert (scaled["x"].tolist(), scaled[7][0].tolist()) == ([[-1, 0], [1, 0]], [1, -1])
    assert scaled["x"].dtype == scaled[7][0].dtype == torch.float32
    assert scaled["x"].device == device


@pytest.mark.real_device
def test_gradients_flow_even_after_a_first_use_under_inference_mode(nested, torch, device):
    fitted, seen = gb.Normalizer.fit(nested), nested.to(device).observations
    with torch.inference_mode():
        fitted.normalize(seen)
    x = seen["x"].requires_grad_()
    fitted.normalize(seen)["x"].sum().backward()
    assert x.grad.tolist() == [[1, 1], [1, 1]]


def test_the_host_never_waits(nested, device, waits):
    fitted, seen = gb.Normalizer.fit(nested), nested.to(device).observations
    with waits() as waited:
        back = fitted.invert(fitted.normalize(seen))
        fitted.normalize({**seen, "x": seen["x"].half()})
    assert waited == []
    assert back[7][0].tolist() == [200, 100]


def test_it_works_under_vmap_and_compile_and_afterwards(nested, torch):
    seen = nested.to("cpu").observations
    for transform in (torch.vmap, lambda f: torch.compile(f, fullgraph=True, backend="eager")):
        fitted = gb.Normalizer.fit(nested)
        assert transform(fitted.normalize)(seen)["x"].tolist() == [[-1, 0], [1, 0]]
        assert fitted.normalize(seen)["x"].tolist() == [[-1, 0], [1, 0]]


@pytest.mark.parametrize(
    "values",
    [np.float32([0, 0.5, 0.5]) + 2**20, np.array([0, 1, 1]) + 2**28],
    ids=["floats", "ints"],
)
def test_a_small_spread_round_a_large_mean_needs_no_float64(torch, device_without_float64, values):
    fitted = gb.Normalizer.fit(steps_of(values, spaces.Box(0, 2**41, (), values.dtype)))
    scaled = fitted.normalize(torch.tensor(values, device=device_without_float64))
    assert scaled.tolist() == pytest.approx([-(2**0.5), 2**-0.5, 2**-0.5], rel=1e-6)
    assert fitted.invert(scaled).tolist() == values.astype(np.float32).tolist()


def locked_joint(value=0.3, dtype=np.float32):
    """A value that varies only by one rounding step each way."""
    value = dtype(value)
    return np.array([np.nextafter(value, dtype(-9)), value, np.nextafter(value, dtype(9))])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("value", [0.3, 1, -2])
@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 2], [0, 0, 0, 2], [1, 2]])
def test_an_entry_that_varies_only_by_rounding_is_only_shifted(value, dtype, rows):
    fitted = gb.Normalizer.fit(steps_of(locked_joint(value, dtype)[rows]))
    assert fitted.normalize(value + 0.5) == pytest.approx(0.5, abs=0.002)
    assert fitted.invert(0.5) == pytest.approx(value + 0.5, abs=0.002)


def test_a_locked_joint_stays_locked_when_merged_saved_or_widened():
    parts = [gb.Normalizer.fit(step) for step in steps_of(locked_joint())]
    merged = parts[0].merge(parts[1]).merge(parts[2])
    widened = steps_of(locked_joint().astype(np.float64), spaces.Box(-1, 1, (), np.float32))
    saved = gb.Normalizer.from_json(merged.to_json()), pickle.loads(pickle.dumps(merged))
    for fitted in (merged, *saved, gb.Normalizer.fit(widened)):
        assert fitted.normalize(np.float32(0.301)) == pytest.approx(0.001, rel=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        np.float32([-0.125, 0.125]) + 10**6,
        np.array([-1e-3, 1e-3]) + 1e9,
        np.float32([1e-30, 3e-30]),
    ],
)
def test_a_small_real_spread_is_scaled(values):
    fitted = gb.Normalizer.fit(steps_of(values, spaces.Box(0, np.inf, (), np.float32)))
    assert fitted.normalize(values).tolist() == pytest.approx([-1, 1], rel=1e-3)


def test_json_with_no_precision_scales_as_when_it_was_saved():
    fitted = gb.Normalizer.fit(steps_of(locked_joint()))
    saved = json.loads(fitted.to_json())
    del saved["epsilon"]
    old = gb.Normalizer.from_json(json.dumps(saved))
    assert old.normalize(locked_joint()).tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])
    assert old == pickle.loads(pickle.dumps(old)) != fitted
    assert old.merge(fitted) == fitted.merge(old) == fitted.merge(fitted)


def test_large_integers_are_refused_only_where_rounding_would_show():
    def fit(*values):
        return gb.Normalizer.fit(steps_of(np.array(values), spaces.Box(0, 2**63 - 1, (), np.int64)))

    with pytest.raises(gb.BatchError, match="int64 values whose differences float64 rounds"):
        fit(2**62, 2**62 + 2)
    assert fit(0, 2**62 + 1).normalize(np.array([0, 2**62 + 1])).tolist() == [-1, 1]
    assert fit(2**62 + 1, 2**62 + 1).normalize(np.array(2**62 + 1)) == 0


def test_casts_that_change_values_are_refused():
    with pytest.raises(gb.BatchError, match="becomes inf in float32"):
        gb.Normalizer.fit(steps_of(np.float32([0, 1e30]))).invert(np.float32([1e30]))
    fitted = gb.Normalizer.fit(steps_of(np.float32([0, 140000])))
    with pytest.raises(gb.BatchError, match=r"70000\.0 at row 0, which becomes inf in float16"):
        fitted.invert(np.float16(0))
    with pytest.raises(gb.BatchError, match="real numbers"):
        fitted.normalize(["1"])


def test_a_tensor_that_overflows_is_refused(torch):
    fitted = gb.Normalizer.fit(steps_of(np.float32([0, 140000])))
    with pytest.raises(gb.BatchError, match="becomes inf in float16"):
        fitted.invert(torch.zeros(2, dtype=torch.float16))


def test_merging_and_chunks_equal_one_fit_far_from_zero():
    values = 1e9 + np.random.default_rng(0).normal(size=(3000, 200))
    values[:, 0] = 0.1
    steps = steps_of(values)
    merged = gb.Normalizer.fit(steps[:7]).merge(gb.Normalizer.fit(steps[7:]))
    for fitted in (merged, gb.Normalizer.fit(steps)):
        assert (fitted.count, fitted.mean[0], fitted.std[0]) == (3000, 0.1, 0)
        np.testing.assert_allclose(fitted.mean[1:] - 1e9, (values[:, 1:] - 1e9).mean(0), atol=1e-6)
        np.testing.assert_allclose(fitted.std[1:], (values[:, 1:] - 1e9).std(0), rtol=1e-6)


def test_only_real_steps_count():
    assert gb.Normalizer.fit(two_episodes()).mean == pytest.approx(316 / 7)
    assert gb.Normalizer.fit(segment()).mean == pytest.approx(104 / 7)


def test_json_and_pickle_give_it_back_exactly(nested):
    for fitted in (gb.Normalizer.fit(nested), gb.Normalizer.fit(two_episodes())):
        for same in (gb.Normalizer.from_json(fitted.to_json()), pickle.loads(pickle.dumps(fitted))):
            assert same == fitted != fitted.merge(fitted)
            assert_frozen(same)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"count": 0},
        {"mean": 5},
        {"mean": {"shape": [], "values": [float("nan")]}},
        {"variance": None},
        {"epsilon": {"shape": [], "values": [-1]}},
        {"variance": {"shape": [], "values": [-1]}},
        {"variance": {"shape": [2], "values": [1, 1]}},
    ],
)
def test_damaged_json_is_refused(change):
    saved = json.loads(gb.Normalizer.fit(two_episodes()).to_json())
    with pytest.raises(ValueError, match="not a saved Normalizer"):
        gb.Normalizer.from_json(json.dumps(saved | change))


@pytest.mark.parametrize("text", ["", "[]", "{}", "[" * 100_000], ids=len)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not a saved Normalizer"):
        gb.Normalizer.from_json(text)


def test_bad_requests(nested):
    fitted = gb.Normalizer.fit(nested)
    with pytest.raises(ValueError, match="empty"):
        gb.Normalizer.fit(nested[:0])
    with pytest.raises(ValueError, match="field must be"):
        gb.Normalizer.fit(nested, "infos")
    with pytest.raises(gb.BatchError, match="observations is infinite at row 1"):
        gb.Normalizer.fit(steps_of(np.array([[0, 0], [0, np.inf]])))
    with pytest.raises(gb.BatchError, match="variance overflows"):
        gb.Normalizer.fit(steps_of(np.array([-1e300, 1e300])))
    with pytest.raises(ValueError, match="different shapes"):
        fitted.merge(gb.Normalizer.fit(two_episodes()))
    with pytest.raises(TypeError, match=r"pass batch\.observations"):
        fitted.normalize(nested)
    with pytest.raises(gb.BatchError, match=r"observations\['x'\] has shape \(1,\)"):
        fitted.normalize({"x": [1.0], 7: (0, 1)})
