"""A Normalizer tells zero padding from a repeated step, even one that is all zeros."""

import pickle

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import TERMINAL, runs

# The observations 4, 4, 0, 0 have a mean of 2 and a deviation of 2. The last window has one step.
RUN = runs([[4, 4, 0, 0, 9]], [TERMINAL])
NORMALIZER = gb.Normalizer.fit(RUN)
LAST = {"zero": [-1, 0, 0], "repeat": [-1, -1, -1]}


def sampler(padding):
    return gb.WindowSampler(RUN, 3, padding=padding, seed=0)


def normalised(windows):
    return NORMALIZER.apply(windows).observations.tolist()


@pytest.mark.parametrize("padding", LAST)
def test_padding_beside_a_step_of_zeros(padding):
    windows = sampler(padding)[:]
    assert normalised(windows)[3] == LAST[padding]
    assert normalised(pickle.loads(pickle.dumps(windows))[3]) == [LAST[padding]]


@pytest.mark.parametrize("padding", LAST)
def test_tensors_and_tree_maps_keep_the_kind(torch, device, padding):
    windows = torch.utils._pytree.tree_map(lambda x: x[3:], sampler(padding)[:].to(device))
    assert normalised(windows) == [LAST[padding]]


def test_each_window_of_a_join_keeps_its_own_kind():
    parts = sampler("zero")[3], sampler(None)[0], sampler("repeat")[3]
    wanted = [LAST["zero"], [1, 1, -1], LAST["repeat"]]
    assert normalised(gb.WindowBatch.concatenate(*parts)) == wanted
    assert normalised(gb.Mixture(list(map(sampler, LAST)), [1, 1])[[3, 7]]) == wanted[::2]


def test_a_repeated_step_that_lies_between_the_offsets():
    windows = gb.WindowSampler(RUN, offsets={"observations": [0, 9]}, padding="repeat")[0]
    assert normalised(windows) == [[1, -1]]


def test_windows_that_were_pickled_without_their_kind_give_what_they_gave():
    windows = gb.WindowSampler(runs([[0, 0, 4, 4, 9]], [TERMINAL]), 3, padding="zero")[3]
    state = {name: x for name, x in windows.__getstate__().items() if name != "_padding"}
    (old := object.__new__(gb.WindowBatch)).__setstate__(state)
    assert old == windows
    np.testing.assert_array_equal(normalised(old), [[1, 0, 0]])
