"""An attribute that nothing would read cannot be set."""

import pickle
from unittest import mock

import pytest

import garage_batches as gb
from tests.builders import SCALAR_SPEC, two_episodes


def transitions(_=None):
    return gb.TransitionSampler(two_episodes(), gamma=0.99, seed=0)


def dataset(path):
    gb.save(two_episodes(), path)
    return gb.Dataset(path)


MAKERS = {
    "TransitionSampler": transitions,
    "WindowSampler": lambda _: gb.WindowSampler(two_episodes(), 2),
    "Prioritized": lambda _: gb.Prioritized(transitions()),
    "Mixture": lambda _: gb.Mixture([transitions()], [1]),
    "ReplayBuffer": lambda _: gb.ReplayBuffer(SCALAR_SPEC, 4),
    "Dataset": dataset,
    "DatasetWriter": lambda path: gb.DatasetWriter(path, SCALAR_SPEC),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_setting_cannot_be_assigned(tmp_path, name):
    with pytest.raises(AttributeError, match=f"gamma on a {name} would do nothing"):
        MAKERS[name](tmp_path).gamma = 0.9


def test_a_copy_is_as_strict():
    with pytest.raises(AttributeError, match="would do nothing"):
        pickle.loads(pickle.dumps(transitions())).n_step = 3


def test_a_method_can_be_patched_and_a_subclass_has_its_own_attributes():
    class Tagged(gb.TransitionSampler):
        def __init__(self):
            self.tag = "mine"
            super().__init__(two_episodes())

    with mock.patch.object(sampler := transitions(), "sample", return_value=7):
        assert sampler.sample(1) == 7
    assert (Tagged().tag, len(Tagged())) == ("mine", 7)
