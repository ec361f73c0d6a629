"""Copying the videos of a LeRobot set that is at a URL."""

import numpy as np
import pytest

import garage_batches as gb
from tests.formats.test_lerobot_copies import opened
from tests.formats.test_lerobot_cuts import filmed_set, packets_in
from tests.formats.test_lerobot_memory import states, wide_set


@pytest.mark.parametrize("starts", [0, 3])
def test_a_copy_is_as_that_of_a_local_set(tmp_path, server, starts):
    url = server.put(path := filmed_set(tmp_path / "set"), "hf")
    with opened(url, storage_options=server.options(url), cache=False) as remote:
        gb.write(remote.crop(starts), tmp_path / "a", format="lerobot")
    gb.write(local := opened(path).crop(starts), tmp_path / "b", format="lerobot")
    assert packets_in(tmp_path / "a") == packets_in(tmp_path / "b")
    assert gb.read(tmp_path / "a") == local[:]


def test_wide_columns_are_unpacked_from_a_url(tmp_path, server):
    path = wide_set(tmp_path / "set", (300, 300), make=lambda _, x: states(x, (2048,)))
    url = server.put(path, "hf")
    with opened(url, storage_options=server.options(url), cache=False) as remote:
        assert np.array_equal(remote[1].observations["state"], states(np.arange(100, 400), (2048,)))
