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


def test_tensors_keep_their_place_dtype_and_gradient(nested, torch, device):
    moved = nested.to(device)
    fitted = gb.Normalizer.fit(moved)
    assert fitted == gb.Normalizer.fit(nested)
    x = moved.observations["x"].requires_grad_()
    scaled = fitted.normalize(moved.observations)
    assert (scaled["x"].tolist(), scaled[7][0].tolist()) == ([[-1, 0], [1, 0]], [1, -1])
    assert scaled["x"].dtype == scaled[7][0].dtype == torch.float32
    scaled["x"].sum().backward()
    assert x.grad.tolist() == [[1, 1], [1, 1]]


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
    with pytest.raises(ValueError, match="different shapes"):
        fitted.merge(gb.Normalizer.fit(two_episodes()))
    with pytest.raises(TypeError, match=r"pass batch\.observations"):
        fitted.normalize(nested)
    with pytest.raises(gb.BatchError, match=r"observations\['x'\] has shape \(1,\)"):
        fitted.normalize({"x": [1.0], 7: (0, 1)})
