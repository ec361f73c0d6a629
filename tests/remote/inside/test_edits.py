"""Edited views of data at a URL."""

import numpy as np

import garage_batches as gb
from tests.store.samples import write_shards
from tests.store.test_blocks import RUNS


def edited(dataset):
    view = dataset.with_metadata(fps=2).crop(2, -2).resample(1, actions="last")
    return gb.TransitionSampler(view.map(observations=np.negative, actions=np.negative))


def test_a_draw_through_edits_still_fetches_all_at_once(server, tmp_path):
    folder = write_shards(tmp_path / "data", [RUNS[[0, 1, 2] * 2]] * 4)
    url = server.put(folder, "http")
    sampler = edited(gb.Dataset(url, storage_options=server.options(url)))
    steps = [650, 1240, 1830]  # one in each shard but the first, from which `map` has read
    server.reset()
    server.latency = 0.1
    assert sampler[steps] == edited(gb.Dataset(folder))[steps]
    assert server.most_at_once >= 9
